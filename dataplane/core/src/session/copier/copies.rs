//! The copies of one cluster's messages that the holder has not confirmed yet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use tandem_message::{MessageCopy, MessageId};

use super::confirm_channel::ConfirmChannel;
use super::stream::wait_limit;
use super::{CopyOutcome, mode_of};
use crate::session::backoff::RETRY_PAUSE;
use crate::session::context::Context;
use crate::session::publisher::address;
use crate::session::upstreams::ChannelId;
use crate::session::{CopyReport, UpstreamId};
use crate::{Content, CopyMode, Frame, Refusal};

/// How long nothing is sent to an exchange that keeps refusing copies. Each refusal costs the others a resend.
const REFUSAL_PAUSE: Duration = Duration::from_secs(2);
/// How many such exchanges are remembered.
const MAX_REFUSALS: usize = 1_000;

/// The original's id in the outbox, which gives the order, and the id that it was sent with.
type CopyKey = (u64, MessageId);

#[derive(Debug)]
struct PendingCopy {
    frame: Frame,
    is_awaited: bool,
    /// When the original was confirmed, by the session's clock and in microseconds since 1970.
    since: Duration,
    confirmed_at: u64,
}

/// An exchange of the copy vhost that has taken no copy since it first refused one.
#[derive(Debug)]
struct RefusingExchange {
    first: Duration,
    last: Duration,
    cause: String,
}

#[derive(Debug, Default)]
pub(super) struct Copies {
    all: BTreeMap<CopyKey, PendingCopy>,
    bytes: usize,
    unsent: BTreeSet<CopyKey>,
    /// The copies for strict queues that have failed and are tried again, each with the cause.
    stuck: BTreeMap<CopyKey, String>,
    channel: ConfirmChannel<CopyKey>,
    paused_until: Duration,
    refusing: BTreeMap<String, RefusingExchange>,
    pub(super) outcomes: Vec<CopyOutcome>,
    /// What has happened since the last report. Its `cluster` has the originals.
    pub(super) report: CopyReport,
}

impl Copies {
    pub(super) fn size(&self) -> (usize, usize) {
        (self.all.len(), self.bytes)
    }

    pub(super) fn waiting_since(&self) -> Option<Duration> {
        self.channel.waiting_since()
    }

    pub(super) fn awaited(&self) -> impl Iterator<Item = u64> {
        let pending = self.all.iter().filter(|(_, copy)| copy.is_awaited).map(|(key, _)| key.0);
        pending.chain(self.outcomes.iter().map(|it| it.message))
    }

    pub(super) fn stuck_on(&self) -> Option<&String> {
        self.stuck.values().next()
    }

    /// Returns how long the first copy has waited.
    pub(super) fn lag(&self, now: Duration) -> Duration {
        self.all.values().next().map_or(Duration::ZERO, |it| now.saturating_sub(it.since))
    }

    pub(super) fn add(&mut self, cx: &Context, key: CopyKey, frame: Frame, is_awaited: bool) {
        self.bytes += frame.content.as_ref().map_or(0, Content::size);
        let (since, confirmed_at) = (cx.now, cx.unix_micros());
        self.all.insert(key, PendingCopy { frame, is_awaited, since, confirmed_at });
        self.unsent.insert(key);
    }

    pub(super) fn note_failure(&mut self, cause: &str, uncopied: u64) {
        cause.clone_into(&mut self.report.cause);
        self.report.uncopied += uncopied;
    }

    fn end(&mut self, key: CopyKey, is_ack: bool) -> PendingCopy {
        self.unsent.remove(&key);
        self.stuck.remove(&key);
        let copy = self.all.remove(&key).expect("a copy ends once");
        self.bytes -= copy.frame.content.as_ref().map_or(0, Content::size);
        if copy.is_awaited {
            let cluster = self.report.cluster.clone();
            self.outcomes.push(CopyOutcome { message: key.0, cluster, is_ack });
        }
        copy
    }

    /// The mode is looked up anew, so that an operator can release publishers by changing it.
    fn is_strict(&self, cx: &Context, key: CopyKey) -> bool {
        let copy = &self.all[&key];
        copy.is_awaited
            && mode_of(&cx.routes, &self.report.cluster, &copy.frame) == Some(CopyMode::Strict)
    }

    /// Gives up a copy, or keeps it for another try if it is for a strict queue.
    fn fail(&mut self, cx: &Context, key: CopyKey, cause: &str) {
        let is_strict = self.is_strict(cx, key);
        self.note_failure(cause, u64::from(!is_strict));
        if is_strict {
            self.unsent.insert(key);
            self.stuck.insert(key, cause.to_owned());
        } else {
            self.end(key, true);
        }
    }

    /// Fails the copies that are not on their way. Those that are stuck already are looked at only now and then.
    pub(super) fn fail_unsent(&mut self, cx: &Context, cause: &str) {
        if self.unsent.len() > self.stuck.len() || cx.now >= self.paused_until {
            self.paused_until =
                cx.now + if self.stuck.is_empty() { Duration::ZERO } else { RETRY_PAUSE };
            self.unsent.clone().into_iter().for_each(|key| self.fail(cx, key, cause));
        }
    }

    /// Nacks every message that waits, since its cluster has left the routes.
    pub(super) fn abandon(&mut self) {
        Vec::from_iter(self.all.keys().copied())
            .into_iter()
            .for_each(|key| _ = self.end(key, false));
    }

    /// Sends the copies that are ready. Brokers confirm out of order, and the copies must stay in order, so each waits
    /// for the earlier originals of its channel.
    pub(super) fn send(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        first_unconfirmed: &impl Fn() -> BTreeMap<u16, u64>,
    ) {
        if self.unsent.is_empty() || cx.now < self.paused_until {
            return;
        } else if !self.channel.open(cx, upstream) {
            return self.fail_unsent(cx, "the broker allows too few channels");
        }
        let firsts = first_unconfirmed();
        for key in self.unsent.clone() {
            let PendingCopy { frame, since, confirmed_at, .. } = &self.all[&key];
            let is_behind = firsts.get(&frame.channel).is_some_and(|first| *first < key.0);
            if is_behind && !cx.has_passed(*since, wait_limit(cx)) {
                continue;
            }
            let (exchange, routing_key) = address(frame);
            let refusing = self.refusing.get(exchange).filter(|it| {
                it.last >= it.first + wait_limit(cx) && !cx.has_passed(it.last, REFUSAL_PAUSE)
            });
            if let Some(cause) = refusing.map(|it| it.cause.clone()) {
                self.fail(cx, key, &cause);
                continue;
            }
            let Content { properties, body } =
                frame.content.as_ref().expect("a publish has content");
            let (id, confirmed_at) = (key.1, *confirmed_at);
            let copy = MessageCopy { id, confirmed_at, exchange, routing_key, properties, body };
            let properties = copy.outer_properties().expect("they have taken an id").into();
            let content = Content { properties, body: copy.encode().into() };
            self.channel.publish(cx, (exchange, routing_key), content, key);
            self.unsent.remove(&key);
        }
    }

    /// Returns whether `method` was a confirm of copies.
    pub(super) fn handle_confirm(
        &mut self,
        cx: &Context,
        id: ChannelId,
        method: &AMQPClass,
    ) -> bool {
        let Some((keys, is_ack)) = self.channel.take_confirmed(id, method) else { return false };
        for key in keys {
            if is_ack {
                let copy = self.end(key, true);
                self.refusing.remove(address(&copy.frame).0);
                self.report.lag = self.report.lag.max(cx.now.saturating_sub(copy.since));
            } else {
                self.fail(cx, key, "the copies of a queue have reached their max_bytes");
                if self.stuck.contains_key(&key) {
                    self.paused_until = cx.now + RETRY_PAUSE;
                }
            }
        }
        true
    }

    /// Takes back what a closed channel had not confirmed. A refusal is tried again for a while, because the control
    /// plane mirrors a new permission a little after it is given.
    pub(super) fn handle_channel_closed(
        &mut self,
        cx: &Context,
        id: ChannelId,
        refusal: Option<&Refusal>,
    ) {
        let keys = self.channel.take_closed(id);
        self.unsent.extend(&keys);
        let Some(refusal) = refusal.filter(|_| !keys.is_empty()) else { return };
        let size = |key: &&CopyKey| self.all[*key].frame.content.as_ref().map(Content::size);
        // A copy is a little larger than its original, and so can be over the broker's limit.
        if let Some(&key) = keys.iter().max_by_key(size).filter(|_| refusal.code == 406) {
            let is_strict = self.is_strict(cx, key);
            self.note_failure(&refusal.text, 1);
            self.end(key, !is_strict);
            return;
        }
        self.paused_until = cx.now + RETRY_PAUSE;
        let exchanges = BTreeSet::from_iter(keys.iter().map(|key| address(&self.all[key].frame).0));
        let is_named = |name: &&str| {
            refusal
                .text
                .contains(&format!("'{}'", if name.is_empty() { "amq.default" } else { name }))
        };
        let names_any = exchanges.iter().any(is_named);
        for exchange in exchanges.into_iter().filter(|it| !names_any || is_named(it)) {
            if self.refusing.len() == MAX_REFUSALS {
                self.refusing.pop_first();
            }
            let first = self.refusing.get(exchange).map_or(cx.now, |it| it.first);
            let (last, cause) = (cx.now, refusal.text.clone());
            self.refusing.insert(exchange.to_owned(), RefusingExchange { first, last, cause });
        }
    }
}
