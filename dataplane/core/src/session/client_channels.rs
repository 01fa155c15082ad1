//! The client's channels. Each takes its frames in order, and gives each to the part that it is for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use amq_protocol::protocol::{AMQPClass, access, basic, channel, confirm, tx};

use super::consumers::Settlement;
use super::context::Context;
use super::parts::Parts;
use super::publisher::Publisher;
use crate::frame::method_bytes;
use crate::{Content, Frame, Refusal};

/// What a connection's transactions may hold.
const TRANSACTION_BYTES: usize = 128 << 20;
/// How many of the exchanges that a channel has published to are remembered.
const KNOWN_EXCHANGES: usize = 100;

#[derive(Debug, Default)]
pub(super) struct ClientChannels {
    all: BTreeMap<u16, ClientChannel>,
    /// The size of the frames that wait, and that of the open transactions.
    waiting_bytes: usize,
    transaction_bytes: usize,
}

#[derive(Debug, Default)]
struct ClientChannel {
    /// The frames that wait for an earlier method, or for the publishes before them.
    waiting: VecDeque<Frame>,
    /// Each waits for that many of the channel's publishes. A broker that refuses one of those ignores
    /// what follows, so a job whose result is lost must not have been acknowledged.
    settlements: VecDeque<(u64, Settlement)>,
    /// The exchanges that it has published to.
    exchanges: BTreeSet<String>,
    transaction: Option<Transaction>,
    /// What an empty queue name stands for.
    last_queue: String,
    closing: Option<Closing>,
}

/// The brokers see none of it until the commit, which can then fail over as any publish does.
#[derive(Debug, Default)]
struct Transaction {
    publishes: Vec<Frame>,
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

/// Roughly what a frame that waits takes up.
fn weight(frame: &Frame) -> usize {
    256 + frame.content.as_ref().map_or_else(|| method_bytes(&frame.method), Content::size)
}

impl ClientChannel {
    /// On one broker a channel's methods take effect in order. Here they use different connections.
    fn follows_publishes(&self, method: &AMQPClass) -> bool {
        use basic::AMQPMethod::{Ack, Nack, Publish, Reject};

        match method {
            // A first publish to an exchange may be refused. The confirms that an earlier settlement
            // waits for would then never come.
            AMQPClass::Basic(Publish(publish)) => {
                !self.settlements.is_empty() && !self.exchanges.contains(publish.exchange.as_str())
            }
            AMQPClass::Basic(Ack(_) | Nack(_) | Reject(_)) => false,
            _ => true,
        }
    }

    fn note_exchange(&mut self, exchange: &str) {
        if self.exchanges.len() < KNOWN_EXCHANGES && !self.exchanges.contains(exchange) {
            self.exchanges.insert(exchange.to_owned());
        }
    }
}

fn is_close(frame: &Frame) -> bool {
    matches!(frame.method, AMQPClass::Channel(channel::AMQPMethod::Close(_)))
}

fn precondition(text: &str) -> Refusal {
    Refusal::new(406, format!("PRECONDITION_FAILED - {text}"))
}

fn not_implemented(what: &str) -> Refusal {
    Refusal::new(540, format!("NOT_IMPLEMENTED - {what}"))
}

impl ClientChannels {
    pub(super) fn numbers(&self) -> impl Iterator<Item = u16> {
        self.all.keys().copied()
    }

    pub(super) fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }

    /// Whether none has anything left to do.
    pub(super) fn are_idle(&self, parts: &Parts) -> bool {
        self.all.iter().all(|(number, channel)| {
            channel.waiting.is_empty()
                && channel.settlements.is_empty()
                && !matches!(channel.closing, Some(Closing::Due(_)))
                && !parts.is_busy(*number)
        })
    }

    pub(super) fn have_open_transactions(&self) -> bool {
        let mut open = self.all.values().flat_map(|channel| &channel.transaction);
        open.any(|it| !it.publishes.is_empty() || !it.settlements.is_empty())
    }

    fn channel(&mut self, number: u16) -> &mut ClientChannel {
        self.all.get_mut(&number).expect("the channel is open")
    }

    pub(super) fn handle_frame(&mut self, cx: &mut Context, parts: &mut Parts, frame: Frame) {
        use AMQPClass::Channel;
        use channel::AMQPMethod::{Close, CloseOk, Open, OpenOk};

        let (number, method) = (frame.channel, &frame.method);
        let mut refuse =
            |code: u16, text: &str| cx.out.refuse(0, Refusal::new(code, text).of(method));
        let channel = self.all.get_mut(&number);
        let is_told = matches!(channel, Some(ClientChannel { closing: Some(Closing::Told), .. }));
        match (method, channel) {
            _ if number > cx.config.channel_max => {
                refuse(530, "NOT_ALLOWED - that is above the negotiated channel_max")
            }
            (Channel(Open(_)), None) => {
                self.all.insert(number, ClientChannel::default());
                parts.consumers.open_channel(number);
                cx.out.tell(number, Channel(OpenOk(channel::OpenOk {})));
            }
            // Both sides closed it at once.
            (Channel(CloseOk(_)), None) => {}
            (_, None) => refuse(504, "CHANNEL_ERROR - expected 'channel.open'"),
            (Channel(CloseOk(_)), _) if is_told => _ = self.all.remove(&number),
            (Channel(Close(_)), _) if is_told => {
                self.all.remove(&number);
                cx.out.tell(number, Channel(CloseOk(channel::CloseOk {})));
            }
            _ if is_told => {}
            (Channel(Open(_)), Some(_)) => {
                refuse(504, "CHANNEL_ERROR - second 'channel.open' seen")
            }
            (_, Some(channel)) => {
                self.waiting_bytes += weight(&frame);
                channel.waiting.push_back(frame);
                cx.out.woken.insert(number);
            }
        }
    }

    /// Takes the channel one step on. Gives whether it may be able to take another.
    pub(super) fn step(&mut self, cx: &mut Context, parts: &mut Parts, number: u16) -> bool {
        // It may have closed since it was woken.
        let Some(channel) = self.all.get_mut(&number) else { return false };
        let is_due = |(count, _): &(u64, Settlement)| parts.publisher.has_finished(number, *count);
        if channel.settlements.front().is_some_and(is_due)
            && let Some((_, settlement)) = channel.settlements.pop_front()
        {
            parts.consumers.settle(cx, number, settlement);
            return true;
        }
        if parts.is_busy(number) {
            parts.advance(cx, number, &mut channel.last_queue);
            return !parts.is_busy(number);
        }
        let is_committing = channel.transaction.as_ref().is_some_and(|it| it.is_committing);
        let is_next_in_order =
            channel.waiting.front().is_some_and(|it| !channel.follows_publishes(&it.method));
        let is_held = is_committing || channel.closing.is_some() || !is_next_in_order;
        if is_held && !parts.publisher.has_finished(number, u64::MAX) {
            return false;
        }
        if matches!(channel.closing, Some(Closing::Due(_)))
            && !parts.consumers.flush_channel(cx, number)
        {
            return false;
        }
        if let Some(Closing::Due(refusal)) =
            channel.closing.take_if(|it| matches!(it, Closing::Due(_)))
        {
            self.close_with(cx, parts, number, &refusal);
        } else if is_committing {
            self.finish_commit(cx, parts, number);
        } else if let Some(frame) = channel.waiting.pop_front() {
            self.waiting_bytes -= weight(&frame);
            let cause = (frame.method.get_amqp_class_id(), frame.method.get_amqp_method_id());
            match self.run(cx, parts, frame) {
                Ok(reply) => reply.into_iter().for_each(|reply| cx.out.tell(number, reply)),
                Err(refusal) => cx.out.refuse(number, Refusal { cause, ..refusal }),
            }
        } else {
            return false;
        }
        true
    }

    /// Gives the reply, if there is one at once.
    fn run(
        &mut self,
        cx: &mut Context,
        parts: &mut Parts,
        frame: Frame,
    ) -> Result<Option<AMQPClass>, Refusal> {
        use AMQPClass::{Access, Basic, Channel, Confirm, Tx};
        use {basic::AMQPMethod as B, channel::AMQPMethod as C};

        let number = frame.channel;
        let channel = self.all.get_mut(&number).expect("the channel is open");
        Ok(match &frame.method {
            Basic(B::Publish(publish)) if publish.immediate => {
                return Err(not_implemented("immediate=true"));
            }
            Basic(B::Publish(publish)) => {
                cx.routes
                    .access
                    .iter()
                    .try_for_each(|it| it.check_publish(publish.exchange.as_str()))?;
                channel.note_exchange(publish.exchange.as_str());
                self.publish(cx, &mut parts.publisher, frame)?;
                None
            }
            Basic(method @ (B::Ack(_) | B::Nack(_) | B::Reject(_))) => {
                let settlement = parts
                    .consumers
                    .take_settlement(number, method)
                    .map_err(|text| precondition(&text))?;
                match &mut channel.transaction {
                    _ if settlement.is_empty() => {}
                    Some(transaction) => transaction.settlements.push(settlement),
                    None => {
                        channel.settlements.push_back((parts.publisher.count(number), settlement))
                    }
                }
                None
            }
            Basic(
                B::Recover(basic::Recover { requeue: false })
                | B::RecoverAsync(basic::RecoverAsync { requeue: false }),
            ) => {
                return Err(not_implemented("requeue=false"));
            }
            Basic(method @ (B::Recover(_) | B::RecoverAsync(_))) => {
                let all = parts.consumers.take_settlement(number, method).expect("it names no tag");
                channel.settlements.extend((!all.is_empty()).then_some((0, all)));
                matches!(method, B::Recover(_)).then_some(Basic(B::RecoverOk(basic::RecoverOk {})))
            }
            Basic(B::Qos(qos)) => {
                parts.consumers.set_prefetch(cx, number, qos);
                None
            }
            Confirm(confirm::AMQPMethod::Select(_)) if channel.transaction.is_some() => {
                return Err(precondition("cannot switch from tx to confirm mode"));
            }
            Confirm(confirm::AMQPMethod::Select(select)) => {
                parts.publisher.select_confirms(number);
                (!select.nowait)
                    .then_some(Confirm(confirm::AMQPMethod::SelectOk(confirm::SelectOk {})))
            }
            Tx(method) => self.transact(cx, parts, number, method)?.map(Tx),
            Channel(C::Flow(flow)) if !flow.active => return Err(not_implemented("active=false")),
            Channel(C::Flow(_)) => Some(Channel(C::FlowOk(channel::FlowOk { active: true }))),
            Channel(C::Close(_)) => {
                self.clear(cx, parts, number);
                Some(Channel(C::CloseOk(channel::CloseOk {})))
            }
            Access(access::AMQPMethod::Request(_)) => {
                Some(Access(access::AMQPMethod::RequestOk(access::RequestOk {})))
            }
            // Some clients answer a cancel notice.
            Basic(B::CancelOk(_)) => None,
            _ => parts.start(cx, number, frame.method, &channel.last_queue)?,
        })
    }

    fn publish(
        &mut self,
        cx: &mut Context,
        publisher: &mut Publisher,
        frame: Frame,
    ) -> Result<(), Refusal> {
        let channel = self.all.get_mut(&frame.channel).expect("the channel is open");
        match &mut channel.transaction {
            Some(_) if self.transaction_bytes > TRANSACTION_BYTES => {
                return Err(precondition("the transaction is too large"));
            }
            Some(transaction) => {
                self.transaction_bytes += weight(&frame);
                transaction.publishes.push(frame);
            }
            None => publisher.add(cx, frame, false),
        }
        Ok(())
    }

    fn take_publishes(&mut self, number: u16) -> Vec<Frame> {
        let open = self.channel(number).transaction.as_mut();
        let publishes = open.map(|it| std::mem::take(&mut it.publishes)).unwrap_or_default();
        self.transaction_bytes -= publishes.iter().map(weight).sum::<usize>();
        publishes
    }

    fn transact(
        &mut self,
        cx: &mut Context,
        parts: &mut Parts,
        number: u16,
        method: &tx::AMQPMethod,
    ) -> Result<Option<tx::AMQPMethod>, Refusal> {
        use tx::AMQPMethod::{Commit, Rollback, RollbackOk, Select, SelectOk};

        match (method, &mut self.channel(number).transaction) {
            (Select(_), _) if parts.publisher.has_confirms(number) => {
                Err(precondition("cannot switch from confirm to tx mode"))
            }
            (Select(_), transaction) => {
                transaction.get_or_insert_default();
                Ok(Some(SelectOk(tx::SelectOk {})))
            }
            (Rollback(_), Some(transaction)) => {
                transaction
                    .settlements
                    .drain(..)
                    .for_each(|it| parts.consumers.put_back(number, it));
                self.take_publishes(number);
                Ok(Some(RollbackOk(tx::RollbackOk {})))
            }
            (Commit(_), Some(transaction)) => {
                // Its grants may have gone since its messages came.
                let publishes = transaction.publishes.iter();
                let checks = publishes
                    .flat_map(|it| cx.routes.access.iter().map(|access| access.check(&it.method)));
                checks.into_iter().try_for_each(|check| check.map(drop))?;
                transaction.is_committing = true;
                parts.publisher.take_refused(number);
                self.take_publishes(number)
                    .into_iter()
                    .for_each(|it| parts.publisher.add(cx, it, true));
                Ok(None)
            }
            _ => Err(precondition("channel is not transactional")),
        }
    }

    fn finish_commit(&mut self, cx: &mut Context, parts: &mut Parts, number: u16) {
        let transaction = self.channel(number).transaction.replace(Transaction::default());
        if parts.publisher.take_refused(number) {
            let commit = AMQPClass::Tx(tx::AMQPMethod::Commit(tx::Commit {}));
            return cx.out.refuse(number, precondition("partial tx completion").of(&commit));
        }
        cx.out.tell(number, AMQPClass::Tx(tx::AMQPMethod::CommitOk(tx::CommitOk {})));
        for settlement in transaction.expect("it is committing").settlements {
            parts.consumers.settle(cx, number, settlement);
        }
    }

    /// Closes the channel with an error. If that was a publish's, what came after goes with it.
    pub(super) fn fail(
        &mut self,
        cx: &mut Context,
        parts: &mut Parts,
        number: u16,
        refusal: Refusal,
        is_publish: bool,
    ) {
        // The client may have closed it meanwhile.
        let Some(channel) = self.all.get_mut(&number) else { return };
        channel.closing.get_or_insert(Closing::Due(refusal));
        parts.abandon(cx, number);
        if is_publish {
            channel.settlements.clear();
            parts.publisher.discard(number);
        }
        cx.out.woken.insert(number);
    }

    fn close_with(&mut self, cx: &mut Context, parts: &mut Parts, number: u16, refusal: &Refusal) {
        let close = self.channel(number).waiting.iter().find(|frame| is_close(frame)).cloned();
        self.clear(cx, parts, number);
        self.all
            .insert(number, ClientChannel { closing: Some(Closing::Told), ..Default::default() });
        cx.out.tell(number, refusal.close_channel());
        close.into_iter().for_each(|close| self.handle_frame(cx, parts, close));
    }

    /// Forgets what the channel has yet to do.
    pub(super) fn abandon(&mut self, cx: &mut Context, parts: &mut Parts, number: u16) {
        self.forget_waiting(number);
        let channel = self.channel(number);
        channel.settlements.clear();
        channel.transaction.iter_mut().for_each(|transaction| transaction.is_committing = false);
        parts.abandon(cx, number);
        parts.publisher.discard(number);
    }

    /// Forgets the frames that the channel has not begun on.
    pub(super) fn forget_waiting(&mut self, number: u16) {
        let waiting = std::mem::take(&mut self.channel(number).waiting);
        self.waiting_bytes -= waiting.iter().map(weight).sum::<usize>();
    }

    fn clear(&mut self, cx: &mut Context, parts: &mut Parts, number: u16) {
        self.abandon(cx, parts, number);
        self.take_publishes(number);
        parts.consumers.close_channel(cx, &mut parts.declarations.log, number);
        parts.publisher.close_channel(cx, number);
        self.all.remove(&number);
    }

    pub(super) fn check_invariants(&self) {
        let waiting = self.all.values().flat_map(|channel| &channel.waiting);
        assert_eq!(self.waiting_bytes, waiting.map(weight).sum::<usize>());
        let open = self.all.values().flat_map(|channel| &channel.transaction);
        assert_eq!(
            self.transaction_bytes,
            open.flat_map(|it| &it.publishes).map(weight).sum::<usize>()
        );
    }
}
