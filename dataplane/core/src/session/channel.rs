//! The client's channels. Each takes its frames in order, one operation at a time.

use std::collections::VecDeque;

use amq_protocol::protocol::{AMQPClass, access, basic, channel, confirm, tx};

use super::deliver::{Inbox, Settlement};
use super::ops::Op;
use super::publish::Sending;
use super::{CHANNELS, Session};
use crate::frame::method_bytes;
use crate::{Frame, Refusal};

/// What a connection's transactions may hold.
const TRANSACTION_BYTES: usize = 128 << 20;

#[derive(Debug, Default)]
pub(super) struct Channel {
    /// The frames that wait for the operation, or for the publishes before them.
    waiting: VecDeque<Frame>,
    pub(super) op: Option<Op>,
    pub(super) sending: Sending,
    pub(super) inbox: Inbox,
    transaction: Option<Transaction>,
    /// What an empty queue name stands for.
    pub(super) last_queue: String,
    closing: Option<Closing>,
}

/// The brokers see none of it until the commit, which is then as safe as any publish.
#[derive(Debug, Default)]
struct Transaction {
    publishes: Vec<Frame>,
    bytes: usize,
    settlements: Vec<Settlement>,
    is_committing: bool,
}

#[derive(Debug)]
enum Closing {
    /// The client is told when its earlier publishes are safe.
    Due(Refusal),
    /// It has been told, and has yet to answer.
    Told,
}

impl Channel {
    /// Whether the client has answered for all its deliveries, and has no transaction under way.
    pub(super) fn is_settled(&self) -> bool {
        let is_empty =
            |open: &Transaction| open.publishes.is_empty() && open.settlements.is_empty();
        self.inbox.is_settled() && self.transaction.as_ref().is_none_or(is_empty)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.op.is_none()
    }
}

/// Roughly what a frame that waits takes up.
fn weight(frame: &Frame) -> usize {
    256 + frame.content.as_ref().map_or_else(|| method_bytes(&frame.method), crate::Content::size)
}

/// On one broker a channel's methods take effect in order. Here they use different connections.
fn follows_publishes(method: &AMQPClass) -> bool {
    matches!(
        method,
        AMQPClass::Queue(_)
            | AMQPClass::Exchange(_)
            | AMQPClass::Channel(_)
            | AMQPClass::Confirm(_)
            | AMQPClass::Tx(_)
            | AMQPClass::Basic(basic::AMQPMethod::Get(_))
    )
}

fn precondition(text: &str, method: &AMQPClass) -> Refusal {
    Refusal::new(406, format!("PRECONDITION_FAILED - {text}")).of(method)
}

impl Session {
    pub(super) fn on_channel_frame(&mut self, frame: Frame) {
        use channel::AMQPMethod::{Close, CloseOk, Open, OpenOk};

        let number = frame.channel;
        let refuse = |code: u16, text: &str| Refusal::new(code, text).of(&frame.method);
        match (&frame.method, self.channels.get_mut(&number)) {
            _ if number > CHANNELS => {
                self.fail(refuse(530, "NOT_ALLOWED - that is above the negotiated channel_max"))
            }
            (AMQPClass::Channel(Open(_)), None) => {
                self.channels.insert(number, Channel::default());
                self.tell(number, AMQPClass::Channel(OpenOk(channel::OpenOk {})));
            }
            // Both sides closed it at once.
            (AMQPClass::Channel(CloseOk(_)), None) => {}
            (_, None) => self.fail(refuse(504, "CHANNEL_ERROR - expected 'channel.open'")),
            (
                AMQPClass::Channel(CloseOk(_)),
                Some(Channel { closing: Some(Closing::Told), .. }),
            ) => _ = self.channels.remove(&number),
            (AMQPClass::Channel(Close(_)), Some(Channel { closing: Some(Closing::Told), .. })) => {
                self.channels.remove(&number);
                self.tell(number, AMQPClass::Channel(CloseOk(channel::CloseOk {})));
            }
            (_, Some(Channel { closing: Some(Closing::Told), .. })) => {}
            (AMQPClass::Channel(Open(_)), Some(_)) => {
                self.fail(refuse(503, "COMMAND_INVALID - second 'channel.open' seen"))
            }
            (_, Some(channel)) => {
                self.waiting_bytes += weight(&frame);
                channel.waiting.push_back(frame);
                self.work(number);
            }
        }
    }

    /// Gets on with the channel as far as it can.
    pub(super) fn work(&mut self, number: u16) {
        while self.is_serving() {
            self.advance_op(number);
            let Some(channel) =
                self.channels.get_mut(&number).filter(|channel| channel.op.is_none())
            else {
                return;
            };
            let is_safe = channel.sending.in_flight == 0;
            if let Some(Closing::Due(refusal)) = &channel.closing {
                let refusal = refusal.clone();
                if is_safe {
                    self.close_with(number, &refusal);
                }
                return;
            }
            if channel.transaction.as_ref().is_some_and(|transaction| transaction.is_committing) {
                if !is_safe {
                    return;
                }
                self.finish_commit(number);
                continue;
            }
            if channel
                .waiting
                .front()
                .is_some_and(|frame| !is_safe && follows_publishes(&frame.method))
            {
                return;
            }
            let Some(frame) = channel.waiting.pop_front() else { return };
            self.waiting_bytes -= weight(&frame);
            match self.run(frame) {
                Ok(Some(reply)) => self.tell(number, reply),
                Ok(None) => {}
                Err(refusal) if refusal.code >= 500 => self.fail(refusal),
                Err(refusal) => self.fail_channel(number, refusal, false),
            }
        }
    }

    fn transactions_are_full(&self, number: u16) -> bool {
        let bytes =
            self.channels.values().filter_map(|channel| Some(channel.transaction.as_ref()?.bytes));
        self.channels.get(&number).is_some_and(|channel| channel.transaction.is_some())
            && bytes.sum::<usize>() > TRANSACTION_BYTES
    }

    /// A commit publishes too, and its grants may have gone since its messages came.
    fn check_publishes(&self, frame: &Frame) -> Result<(), Refusal> {
        let Some(access) = &self.course.access else { return Ok(()) };
        let transaction =
            self.channels.get(&frame.channel).and_then(|channel| channel.transaction.as_ref());
        let committed = transaction
            .filter(|_| matches!(frame.method, AMQPClass::Tx(tx::AMQPMethod::Commit(_))));
        let own = frame.content.as_ref().map(|_| frame);
        let mut publishes = committed.into_iter().flat_map(|open| &open.publishes).chain(own);
        publishes.try_for_each(|publish| access.check(&publish.method).map(drop))
    }

    /// Gives the reply, if there is one at once.
    fn run(&mut self, frame: Frame) -> Result<Option<AMQPClass>, Refusal> {
        use AMQPClass::{Access, Basic, Channel, Confirm, Tx};
        use basic::AMQPMethod as B;
        use channel::AMQPMethod as C;

        let (number, method) = (frame.channel, &frame.method);
        let is_full = self.transactions_are_full(number);
        self.check_publishes(&frame)?;
        let Some(channel) = self.channels.get_mut(&number) else { return Ok(None) };
        let not_implemented =
            |what: &str| Refusal::new(540, format!("NOT_IMPLEMENTED - {what}")).of(method);
        match method {
            Basic(B::Publish(publish)) if publish.immediate => {
                return Err(not_implemented("immediate=true"));
            }
            Basic(B::Publish(_)) => match &mut channel.transaction {
                Some(_) if is_full => {
                    return Err(precondition("the transaction is too large", method));
                }
                Some(transaction) => {
                    transaction.bytes += weight(&frame);
                    transaction.publishes.push(frame);
                }
                None => self.publish(frame),
            },
            Basic(B::Ack(_) | B::Nack(_) | B::Reject(_)) => {
                let settlement =
                    channel.inbox.take(method).map_err(|text| precondition(&text, method))?;
                match &mut channel.transaction {
                    Some(transaction) => transaction.settlements.push(settlement),
                    None => self.settle(number, settlement),
                }
            }
            Basic(
                B::Recover(basic::Recover { requeue })
                | B::RecoverAsync(basic::RecoverAsync { requeue }),
            ) => {
                let settlement = requeue
                    .then(|| channel.inbox.take_all())
                    .ok_or_else(|| not_implemented("requeue=false"))?;
                self.settle(number, settlement);
                return Ok(matches!(method, Basic(B::Recover(_)))
                    .then_some(Basic(B::RecoverOk(basic::RecoverOk {}))));
            }
            Basic(B::Qos(qos)) => self.set_prefetch(number, qos),
            Confirm(confirm::AMQPMethod::Select(_)) if channel.transaction.is_some() => {
                return Err(precondition("cannot switch from tx to confirm mode", method));
            }
            Confirm(confirm::AMQPMethod::Select(select)) => {
                channel.sending.start_confirms();
                return Ok((!select.nowait)
                    .then_some(Confirm(confirm::AMQPMethod::SelectOk(confirm::SelectOk {}))));
            }
            Tx(_) => return self.transact(number, method),
            Channel(C::Flow(flow)) if !flow.active => return Err(not_implemented("active=false")),
            Channel(C::Flow(_)) => {
                return Ok(Some(Channel(C::FlowOk(channel::FlowOk { active: true }))));
            }
            Channel(C::Close(_)) => {
                self.clear(number);
                self.channels.remove(&number);
                return Ok(Some(Channel(C::CloseOk(channel::CloseOk {}))));
            }
            Access(access::AMQPMethod::Request(_)) => {
                return Ok(Some(Access(access::AMQPMethod::RequestOk(access::RequestOk {}))));
            }
            // Some clients answer a cancel notice.
            Basic(B::CancelOk(_)) => {}
            _ => return self.start_op(number, frame.method),
        }
        Ok(None)
    }

    fn transact(&mut self, number: u16, method: &AMQPClass) -> Result<Option<AMQPClass>, Refusal> {
        use tx::AMQPMethod::{Commit, Rollback, RollbackOk, Select, SelectOk};

        let (Some(channel), AMQPClass::Tx(step)) = (self.channels.get_mut(&number), method) else {
            return Ok(None);
        };
        match (step, &mut channel.transaction) {
            (Select(_), _) if channel.sending.confirms() => {
                Err(precondition("cannot switch from confirm to tx mode", method))
            }
            (Select(_), transaction) => {
                transaction.get_or_insert_default();
                Ok(Some(AMQPClass::Tx(SelectOk(tx::SelectOk {}))))
            }
            (Rollback(_), Some(transaction)) => {
                std::mem::take(transaction)
                    .settlements
                    .into_iter()
                    .for_each(|settlement| channel.inbox.put_back(settlement));
                Ok(Some(AMQPClass::Tx(RollbackOk(tx::RollbackOk {}))))
            }
            (Commit(_), Some(transaction)) => {
                (transaction.is_committing, channel.sending.was_refused) = (true, false);
                std::mem::take(&mut transaction.publishes)
                    .into_iter()
                    .for_each(|frame| self.publish(frame));
                Ok(None)
            }
            _ => Err(precondition("channel is not transactional", method)),
        }
    }

    fn finish_commit(&mut self, number: u16) {
        let Some(channel) = self.channels.get_mut(&number) else { return };
        let transaction = channel.transaction.replace(Transaction::default()).unwrap_or_default();
        if channel.sending.was_refused {
            let commit = AMQPClass::Tx(tx::AMQPMethod::Commit(tx::Commit {}));
            return self.fail_channel(
                number,
                precondition("partial tx completion", &commit),
                false,
            );
        }
        transaction.settlements.into_iter().for_each(|settlement| self.settle(number, settlement));
        self.tell(number, AMQPClass::Tx(tx::AMQPMethod::CommitOk(tx::CommitOk {})));
    }

    /// Closes the channel with an error. If that was a publish's, the later ones go with it, as they
    /// would on a broker.
    pub(super) fn fail_channel(&mut self, number: u16, refusal: Refusal, with_publishes: bool) {
        let Some(channel) = self.channels.get_mut(&number) else { return };
        channel.closing.get_or_insert(Closing::Due(refusal));
        channel.op = None;
        if with_publishes {
            self.discard_publishes(number);
        }
    }

    fn close_with(&mut self, number: u16, refusal: &Refusal) {
        let is_close = |frame: &Frame| {
            matches!(frame.method, AMQPClass::Channel(channel::AMQPMethod::Close(_)))
        };
        let close = self
            .channels
            .get(&number)
            .and_then(|channel| channel.waiting.iter().find(|frame| is_close(frame)).cloned());
        self.clear(number);
        self.channels
            .insert(number, Channel { closing: Some(Closing::Told), ..Channel::default() });
        self.tell(number, refusal.close_channel());
        close.into_iter().for_each(|close| self.on_channel_frame(close));
    }

    /// Forgets what the channel has yet to do.
    pub(super) fn abandon(&mut self, number: u16) {
        let Some(channel) = self.channels.get_mut(&number) else { return };
        self.waiting_bytes -= channel.waiting.drain(..).map(|frame| weight(&frame)).sum::<usize>();
        channel.op = None;
        self.discard_publishes(number);
    }

    fn clear(&mut self, number: u16) {
        self.abandon(number);
        self.end_consumers(number);
        for lane in self.lanes(|job| job.channel() == Some(number)) {
            self.close_lane(lane);
        }
    }
}
