//! Passes each method that needs a broker's reply to the right handler.
//!
//! First it fills in whatever a broker would choose by itself, such as the name of a server-named queue, so
//! that every cluster gets the same method.

use std::collections::BTreeMap;

use amq_protocol::protocol::{AMQPClass, basic, exchange, queue};
use amq_protocol::types::ShortString;
use tandem_names::GENERATED_QUEUE_PREFIX;

use super::Role;
use super::consumers::Consumers;
use super::context::Context;
use super::declarations::Declarations;
use super::publisher::{Publisher, REPLY_TO};
use super::short_lived::can_be_known;
use super::upstreams::{Upstream, UpstreamState};
use crate::Refusal;

/// The three handlers that do the work of the client's channels.
#[derive(Debug, Default)]
pub(super) struct Handlers {
    pub(super) publisher: Publisher,
    pub(super) consumers: Consumers,
    pub(super) declarations: Declarations,
    /// When each channel's latest declaration began, in microseconds since 1970.
    pub(super) declared_at: BTreeMap<u16, u64>,
}

/// Returns a method's `nowait` flag and queue name, where it has them. `None` if a client may not send the
/// method.
fn nowait_and_queue(
    method: &mut AMQPClass,
) -> Option<(Option<&mut bool>, Option<&mut ShortString>)> {
    use AMQPClass::{Basic, Exchange, Queue};
    use {basic::AMQPMethod as B, exchange::AMQPMethod as E, queue::AMQPMethod as Q};

    Some(match method {
        Exchange(E::Declare(declare)) => (Some(&mut declare.nowait), None),
        Exchange(E::Delete(delete)) => (Some(&mut delete.nowait), None),
        Exchange(E::Bind(bind)) => (Some(&mut bind.nowait), None),
        Exchange(E::Unbind(unbind)) => (Some(&mut unbind.nowait), None),
        Queue(Q::Declare(declare)) => {
            (Some(&mut declare.nowait), declare.passive.then_some(&mut declare.queue))
        }
        Queue(Q::Bind(bind)) => (Some(&mut bind.nowait), Some(&mut bind.queue)),
        Queue(Q::Unbind(unbind)) => (None, Some(&mut unbind.queue)),
        Queue(Q::Purge(purge)) => (Some(&mut purge.nowait), Some(&mut purge.queue)),
        Queue(Q::Delete(delete)) => (Some(&mut delete.nowait), Some(&mut delete.queue)),
        Basic(B::Consume(consume)) => (Some(&mut consume.nowait), Some(&mut consume.queue)),
        Basic(B::Cancel(cancel)) => (Some(&mut cancel.nowait), None),
        Basic(B::Get(get)) => (None, Some(&mut get.queue)),
        _ => return None,
    })
}

/// Fills in the names that a broker would, and clears `nowait`. Returns whether that was set.
///
/// An empty queue name stands for the channel's last declared queue. In a binding, an empty routing key
/// beside an empty queue name does too.
fn fill_defaults(
    cx: &mut Context,
    method: &mut AMQPClass,
    last_queue: &str,
) -> Result<bool, Refusal> {
    use queue::AMQPMethod::{Bind, Declare, Unbind};

    let unexpected = Refusal::new(503, "COMMAND_INVALID - only a broker sends that method");
    let (nowait, queue) = nowait_and_queue(method).ok_or(unexpected)?;
    let (is_nowait, unnamed) =
        (nowait.is_some_and(std::mem::take), queue.filter(|it| it.is_empty()));
    let is_unnamed = unnamed.map(|queue| *queue = ShortString::truncated(last_queue)).is_some();
    match method {
        _ if is_unnamed && last_queue.is_empty() => {
            return Err(Refusal::new(404, "NOT_FOUND - no previously declared queue"));
        }
        AMQPClass::Queue(
            Bind(queue::Bind { routing_key, .. }) | Unbind(queue::Unbind { routing_key, .. }),
        ) if is_unnamed && routing_key.is_empty() => {
            *routing_key = ShortString::truncated(last_queue);
        }
        // Brokers reserve queue names that start with `amq.`.
        AMQPClass::Queue(Declare(declare)) if declare.queue.is_empty() => {
            declare.queue = cx.new_name(GENERATED_QUEUE_PREFIX)
        }
        AMQPClass::Basic(basic::AMQPMethod::Consume(consume))
            if consume.consumer_tag.is_empty() =>
        {
            consume.consumer_tag = cx.new_name("amq.ctag-");
        }
        _ => {}
    }
    Ok(is_nowait)
}

/// Opens the consuming upstreams that the session needs, and replays the client's declarations on them. Closes
/// the publishing upstream of a client that was expected to publish, and has not.
pub(super) fn connect_everywhere(cx: &mut Context, handlers: &mut Handlers) {
    cx.connect_consuming();
    handlers.declarations.log.replay(cx);
    if cx.short_life.was_mistaken() && cx.upstreams.iter().any(|(_, it)| it.role == Role::Consuming)
    {
        let is_spare =
            |it: &Upstream| it.role == Role::Publishing && it.state == UpstreamState::Active;
        cx.upstreams.ids(is_spare).into_iter().for_each(|id| cx.upstreams.close(id));
    }
}

impl Handlers {
    pub(super) fn is_busy(&self, channel: u16) -> bool {
        self.declarations.is_busy(channel) || self.consumers.is_busy(channel)
    }

    pub(super) fn abandon(&mut self, cx: &mut Context, channel: u16) {
        self.declarations.abandon(cx, channel);
        self.consumers.abandon(cx, &mut self.declarations.log, channel);
    }

    /// Starts a method that the brokers must answer. Returns the reply, if that is ready at once.
    pub(super) fn start(
        &mut self,
        cx: &mut Context,
        channel: u16,
        mut method: AMQPClass,
        last_queue: &str,
    ) -> Result<Option<AMQPClass>, Refusal> {
        use basic::AMQPMethod::{Cancel, CancelOk, Consume, ConsumeOk, Get};

        let is_nowait = fill_defaults(cx, &mut method, last_queue)?;
        let can_be_known = can_be_known(&method);
        if matches!(method, AMQPClass::Basic(Consume(_) | Get(_))) {
            cx.short_life.rule_out();
        }
        let known = cx.access.admit(cx.routes.access.as_ref(), &mut method)?;
        let is_reply_tag = |tag: &ShortString| self.publisher.reply_tag(channel) == Some(tag);
        let reply = match method {
            AMQPClass::Basic(Consume(basic::Consume { consumer_tag: tag, .. }))
                if is_reply_tag(&tag) || self.consumers.has_tag(channel, tag.as_str()) =>
            {
                return Err(Refusal::new(
                    530,
                    format!("NOT_ALLOWED - attempt to reuse consumer tag '{tag}'"),
                ));
            }
            AMQPClass::Basic(Consume(consume)) if consume.queue.as_str() == REPLY_TO => {
                self.publisher.consume_replies(cx, channel, &consume)?;
                Some(AMQPClass::Basic(ConsumeOk(basic::ConsumeOk {
                    consumer_tag: consume.consumer_tag,
                })))
            }
            AMQPClass::Basic(Consume(consume)) => {
                self.consumers.start(cx, &self.declarations.log, channel, consume, is_nowait);
                None
            }
            AMQPClass::Basic(Cancel(cancel))
                if self.consumers.has_tag(channel, cancel.consumer_tag.as_str()) =>
            {
                self.consumers.cancel(cx, channel, cancel.consumer_tag.as_str(), is_nowait);
                None
            }
            AMQPClass::Basic(Cancel(basic::Cancel { consumer_tag, .. })) => {
                if is_reply_tag(&consumer_tag) {
                    self.publisher.cancel_replies(cx, channel);
                }
                Some(AMQPClass::Basic(CancelOk(basic::CancelOk { consumer_tag })))
            }
            AMQPClass::Basic(Get(get)) => {
                self.consumers.start_get(cx, channel, get);
                None
            }
            // With a key, a `queue.declare` has a known reply, which is used if no cluster returns the
            // counts.
            method
                if known.is_none()
                    || matches!(method, AMQPClass::Queue(queue::AMQPMethod::Declare(_))) =>
            {
                self.declared_at.insert(channel, cx.unix_micros());
                self.declarations.start(cx, channel, method, (is_nowait, can_be_known), known);
                None
            }
            _ => known,
        };
        connect_everywhere(cx, self);
        Ok(reply.filter(|_| !is_nowait))
    }

    /// Continues the method that the channel has started.
    pub(super) fn advance(&mut self, cx: &mut Context, channel: u16, last_queue: &mut String) {
        use queue::AMQPMethod::{Bind, Declare, Delete, Purge};

        self.consumers.advance_channel(cx, &mut self.declarations.log, channel);
        let Some(done) = self.declarations.advance(cx, channel) else { return };
        match &done {
            AMQPClass::Queue(Declare(declare)) => *last_queue = declare.queue.to_string(),
            AMQPClass::Queue(Bind(bind)) => self.consumers.note_bound(cx, bind.queue.as_str()),
            AMQPClass::Queue(
                Purge(queue::Purge { queue, .. }) | Delete(queue::Delete { queue, .. }),
            ) => {
                self.declarations.temporary.handle_emptied(queue.as_str());
                // That queue was empty only on the clusters that could be asked.
                if !matches!(done, AMQPClass::Queue(Delete(queue::Delete { if_empty: true, .. }))) {
                    self.publisher.copier.handle_purged(cx, queue, self.declared_at[&channel]);
                }
            }
            _ => {}
        }
        self.publisher.handle_declared(cx, &self.declarations.log);
    }
}
