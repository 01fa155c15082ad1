//! The client's channels. Each runs its methods in order, and passes them to the right handler.
//!
//! On one broker, a channel's methods take effect in the order in which they were sent. Here, publishes and
//! other methods travel over different upstreams and could overtake each other. So a method waits until
//! brokers have answered for the channel's earlier publishes. An ack, nack or reject waits too, but without
//! holding up the publishes behind it.
//!
//! Transactions are buffered here until `tx.commit`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use amq_protocol::protocol::{AMQPClass, access, basic, channel, confirm, tx};

use super::consumers::Settlement;
use super::context::Context;
use super::handlers::Handlers;
use super::publisher::Publisher;
use crate::frame::method_bytes;
use crate::{Frame, Refusal};

/// The limit on the total size of a connection's open transactions.
const MAX_TRANSACTION_BYTES: usize = 128 << 20;
/// How many of the exchanges that a channel has published to are remembered.
const KNOWN_EXCHANGES: usize = 100;

#[derive(Debug, Default)]
pub(super) struct ClientChannels {
    all: BTreeMap<u16, ClientChannel>,
    /// The total size of the waiting frames, and of the open transactions.
    waiting_bytes: usize,
    transaction_bytes: usize,
}

#[derive(Debug, Default)]
struct ClientChannel {
    /// The frames that wait for an earlier method, or for the publishes before them.
    waiting: VecDeque<Frame>,
    /// Acks, nacks and rejects, each waiting for that many of the channel's publishes. A broker that
    /// refuses a publish ignores what follows it, so a job whose result was refused must not be
    /// acknowledged.
    settlements: VecDeque<(u64, Settlement)>,
    /// The exchanges that the channel has published to.
    exchanges: BTreeSet<String>,
    transaction: Option<Transaction>,
    /// The last queue declared on the channel, which an empty queue name stands for.
    last_queue: String,
    closing: Option<Closing>,
}

/// An open transaction. The brokers see none of it until the commit, which can then fail over like any
/// publish.
#[derive(Debug, Default)]
struct Transaction {
    publishes: Vec<Frame>,
    settlements: Vec<Settlement>,
    is_committing: bool,
}

#[derive(Debug)]
enum Closing {
    /// The client will be sent `channel.close` once its earlier publishes are finished.
    Due(Refusal),
    /// The client has been sent `channel.close`, and has not replied.
    Sent,
}

/// Returns roughly how much memory a waiting frame takes.
fn buffered_size(frame: &Frame) -> usize {
    256 + match (&frame.content, &frame.method) {
        (Some(content), _) => content.size(),
        (None, AMQPClass::Basic(basic::AMQPMethod::Ack(_))) => 0,
        (None, method) => method_bytes(method),
    }
}

impl ClientChannel {
    /// Whether `method` must wait until the channel's earlier publishes are finished.
    fn follows_publishes(&self, method: &AMQPClass) -> bool {
        use basic::AMQPMethod::{Ack, Nack, Publish, Reject};

        match method {
            // The first publish to an exchange may be refused, which closes the upstream channel. The
            // confirms that an earlier settlement waits for would then never come.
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

    pub(super) fn hold_transactions(&self) -> bool {
        self.transaction_bytes > 0
    }

    /// Whether no channel has any work left.
    pub(super) fn are_idle(&self, handlers: &Handlers) -> bool {
        self.all.iter().all(|(number, channel)| {
            channel.waiting.is_empty()
                && channel.settlements.is_empty()
                && !matches!(channel.closing, Some(Closing::Due(_)))
                && !handlers.is_busy(*number)
        })
    }

    pub(super) fn have_open_transactions(&self) -> bool {
        let mut open = self.all.values().flat_map(|channel| &channel.transaction);
        open.any(|it| !it.publishes.is_empty() || !it.settlements.is_empty())
    }

    fn channel(&mut self, number: u16) -> &mut ClientChannel {
        self.all.get_mut(&number).expect("the channel is open")
    }

    pub(super) fn handle_frame(&mut self, cx: &mut Context, handlers: &mut Handlers, frame: Frame) {
        use AMQPClass::Channel;
        use channel::AMQPMethod::{Close, CloseOk, Open, OpenOk};

        let (number, method) = (frame.channel, &frame.method);
        let mut refuse =
            |code: u16, text: &str| cx.out.refuse(0, Refusal::new(code, text).caused_by(method));
        let channel = self.all.get_mut(&number);
        let is_close_sent =
            matches!(channel, Some(ClientChannel { closing: Some(Closing::Sent), .. }));
        match (method, channel) {
            _ if number > cx.config.channel_max => {
                refuse(530, "NOT_ALLOWED - the channel number is above the negotiated channel_max")
            }
            (Channel(Open(_)), None) => {
                self.all.insert(number, ClientChannel::default());
                handlers.consumers.open_channel(number);
                cx.out.send_method(number, Channel(OpenOk(channel::OpenOk {})));
            }
            // Both sides closed the channel at once.
            (Channel(CloseOk(_)), None) => {}
            (_, None) => refuse(504, "CHANNEL_ERROR - expected 'channel.open'"),
            (Channel(CloseOk(_)), _) if is_close_sent => _ = self.all.remove(&number),
            (Channel(Close(_)), _) if is_close_sent => {
                self.all.remove(&number);
                cx.out.send_method(number, Channel(CloseOk(channel::CloseOk {})));
            }
            _ if is_close_sent => {}
            (Channel(Open(_)), Some(_)) => {
                refuse(504, "CHANNEL_ERROR - second 'channel.open' seen")
            }
            (_, Some(channel)) => {
                self.waiting_bytes += buffered_size(&frame);
                channel.waiting.push_back(frame);
                cx.out.runnable.insert(number);
            }
        }
    }

    /// Does the channel's next piece of work. Returns whether there may be more.
    pub(super) fn step(&mut self, cx: &mut Context, handlers: &mut Handlers, number: u16) -> bool {
        // The channel may have closed since it was marked runnable.
        let Some(channel) = self.all.get_mut(&number) else { return false };
        let is_due =
            |(count, _): &(u64, Settlement)| handlers.publisher.has_finished(number, *count);
        if channel.settlements.front().is_some_and(is_due)
            && let Some((_, settlement)) = channel.settlements.pop_front()
        {
            handlers.consumers.settle(cx, number, settlement);
            return true;
        }
        if handlers.is_busy(number) {
            handlers.advance(cx, number, &mut channel.last_queue);
            return !handlers.is_busy(number);
        }
        let is_committing = channel.transaction.as_ref().is_some_and(|it| it.is_committing);
        let is_next_in_order =
            channel.waiting.front().is_some_and(|it| !channel.follows_publishes(&it.method));
        let is_held = is_committing || channel.closing.is_some() || !is_next_in_order;
        if is_held && !handlers.publisher.has_finished(number, u64::MAX) {
            return false;
        }
        if matches!(channel.closing, Some(Closing::Due(_)))
            && !handlers.consumers.flush_channel(cx, number)
        {
            return false;
        }
        if let Some(Closing::Due(refusal)) =
            channel.closing.take_if(|it| matches!(it, Closing::Due(_)))
        {
            self.close_with(cx, handlers, number, &refusal);
        } else if is_committing {
            self.finish_commit(cx, handlers, number);
        } else if let Some(frame) = channel.waiting.pop_front() {
            self.waiting_bytes -= buffered_size(&frame);
            let cause = (frame.method.get_amqp_class_id(), frame.method.get_amqp_method_id());
            match self.run(cx, handlers, frame) {
                Ok(reply) => reply.into_iter().for_each(|reply| cx.out.send_method(number, reply)),
                Err(refusal) => cx.out.refuse(number, Refusal { cause, ..refusal }),
            }
        } else {
            return false;
        }
        true
    }

    /// Runs one method. Returns its reply, if that is ready at once.
    fn run(
        &mut self,
        cx: &mut Context,
        handlers: &mut Handlers,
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
                self.publish(cx, &mut handlers.publisher, frame)?;
                None
            }
            Basic(method @ (B::Ack(_) | B::Nack(_) | B::Reject(_))) => {
                let settlement = handlers
                    .consumers
                    .take_settlement(number, method)
                    .map_err(|text| precondition(&text))?;
                match &mut channel.transaction {
                    _ if settlement.is_empty() => {}
                    Some(transaction) => transaction.settlements.push(settlement),
                    None => channel
                        .settlements
                        .push_back((handlers.publisher.count(number), settlement)),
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
                let all =
                    handlers.consumers.take_settlement(number, method).expect("it names no tag");
                channel.settlements.extend((!all.is_empty()).then_some((0, all)));
                matches!(method, B::Recover(_)).then_some(Basic(B::RecoverOk(basic::RecoverOk {})))
            }
            Basic(B::Qos(qos)) => {
                handlers.consumers.set_prefetch(cx, number, qos);
                None
            }
            Confirm(confirm::AMQPMethod::Select(_)) if channel.transaction.is_some() => {
                return Err(precondition("cannot switch from tx to confirm mode"));
            }
            Confirm(confirm::AMQPMethod::Select(select)) => {
                handlers.publisher.select_confirms(number);
                (!select.nowait)
                    .then_some(Confirm(confirm::AMQPMethod::SelectOk(confirm::SelectOk {})))
            }
            Tx(method) => self.transact(cx, handlers, number, method)?.map(Tx),
            Channel(C::Flow(flow)) if !flow.active => return Err(not_implemented("active=false")),
            Channel(C::Flow(_)) => Some(Channel(C::FlowOk(channel::FlowOk { active: true }))),
            Channel(C::Close(_)) => {
                self.clear(cx, handlers, number);
                Some(Channel(C::CloseOk(channel::CloseOk {})))
            }
            Access(access::AMQPMethod::Request(_)) => {
                Some(Access(access::AMQPMethod::RequestOk(access::RequestOk {})))
            }
            // Some clients reply to a broker's `basic.cancel`.
            Basic(B::CancelOk(_)) => None,
            _ => handlers.start(cx, number, frame.method, &channel.last_queue)?,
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
            Some(_) if self.transaction_bytes > MAX_TRANSACTION_BYTES => {
                return Err(precondition("the transaction is too large"));
            }
            Some(transaction) => {
                self.transaction_bytes += buffered_size(&frame);
                transaction.publishes.push(frame);
            }
            None => publisher.add(cx, frame, false),
        }
        Ok(())
    }

    fn take_publishes(&mut self, number: u16) -> Vec<Frame> {
        let open = self.channel(number).transaction.as_mut();
        let publishes = open.map(|it| std::mem::take(&mut it.publishes)).unwrap_or_default();
        self.transaction_bytes -= publishes.iter().map(buffered_size).sum::<usize>();
        publishes
    }

    fn transact(
        &mut self,
        cx: &mut Context,
        handlers: &mut Handlers,
        number: u16,
        method: &tx::AMQPMethod,
    ) -> Result<Option<tx::AMQPMethod>, Refusal> {
        use tx::AMQPMethod::{Commit, Rollback, RollbackOk, Select, SelectOk};

        match (method, &mut self.channel(number).transaction) {
            (Select(_), _) if handlers.publisher.has_confirms(number) => {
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
                    .for_each(|it| handlers.consumers.put_back(number, it));
                self.take_publishes(number);
                Ok(Some(RollbackOk(tx::RollbackOk {})))
            }
            (Commit(_), Some(transaction)) => {
                // A grant may have been revoked since the messages were published.
                let publishes = transaction.publishes.iter();
                let checks = publishes
                    .flat_map(|it| cx.routes.access.iter().map(|access| access.check(&it.method)));
                checks.into_iter().try_for_each(|check| check.map(drop))?;
                transaction.is_committing = true;
                handlers.publisher.take_refused(number);
                self.take_publishes(number)
                    .into_iter()
                    .for_each(|it| handlers.publisher.add(cx, it, true));
                Ok(None)
            }
            _ => Err(precondition("channel is not transactional")),
        }
    }

    fn finish_commit(&mut self, cx: &mut Context, handlers: &mut Handlers, number: u16) {
        let transaction = self.channel(number).transaction.replace(Transaction::default());
        if handlers.publisher.take_refused(number) {
            let commit = AMQPClass::Tx(tx::AMQPMethod::Commit(tx::Commit {}));
            return cx.out.refuse(number, precondition("partial tx completion").caused_by(&commit));
        }
        cx.out.send_method(number, AMQPClass::Tx(tx::AMQPMethod::CommitOk(tx::CommitOk {})));
        for settlement in transaction.expect("it is committing").settlements {
            handlers.consumers.settle(cx, number, settlement);
        }
    }

    /// Closes the channel with an error. If a publish caused it, the channel's unconfirmed publishes and
    /// waiting settlements are dropped.
    pub(super) fn fail(
        &mut self,
        cx: &mut Context,
        handlers: &mut Handlers,
        number: u16,
        refusal: Refusal,
        is_publish: bool,
    ) {
        // The client may have closed the channel meanwhile.
        let Some(channel) = self.all.get_mut(&number) else { return };
        channel.closing.get_or_insert(Closing::Due(refusal));
        handlers.abandon(cx, number);
        if is_publish {
            channel.settlements.clear();
            handlers.publisher.discard(number);
        }
        cx.out.runnable.insert(number);
    }

    fn close_with(
        &mut self,
        cx: &mut Context,
        handlers: &mut Handlers,
        number: u16,
        refusal: &Refusal,
    ) {
        let close = self.channel(number).waiting.iter().find(|frame| is_close(frame)).cloned();
        self.clear(cx, handlers, number);
        self.all
            .insert(number, ClientChannel { closing: Some(Closing::Sent), ..Default::default() });
        cx.out.send_method(number, refusal.close_channel());
        close.into_iter().for_each(|close| self.handle_frame(cx, handlers, close));
    }

    /// Drops all of the channel's pending work.
    pub(super) fn abandon(&mut self, cx: &mut Context, handlers: &mut Handlers, number: u16) {
        self.forget_waiting(number);
        let channel = self.channel(number);
        channel.settlements.clear();
        channel.transaction.iter_mut().for_each(|transaction| transaction.is_committing = false);
        handlers.abandon(cx, number);
        handlers.publisher.discard(number);
    }

    /// Drops the frames that the channel has not started on.
    pub(super) fn forget_waiting(&mut self, number: u16) {
        let waiting = std::mem::take(&mut self.channel(number).waiting);
        self.waiting_bytes -= waiting.iter().map(buffered_size).sum::<usize>();
    }

    fn clear(&mut self, cx: &mut Context, handlers: &mut Handlers, number: u16) {
        self.abandon(cx, handlers, number);
        self.take_publishes(number);
        handlers.consumers.close_channel(cx, &mut handlers.declarations.log, number);
        handlers.publisher.close_channel(cx, number);
        self.all.remove(&number);
    }

    pub(super) fn check_invariants(&self) {
        let waiting = self.all.values().flat_map(|channel| &channel.waiting);
        assert_eq!(self.waiting_bytes, waiting.map(buffered_size).sum::<usize>());
        let open = self.all.values().flat_map(|channel| &channel.transaction);
        assert_eq!(
            self.transaction_bytes,
            open.flat_map(|it| &it.publishes).map(buffered_size).sum::<usize>()
        );
    }
}
