//! Decides what happens to a message that no queue took: one that a cluster returned or nacked.
//!
//! A broker confirms a message that matches no queue, and drops it. That is correct if the message really
//! has no binding, but loses it if this cluster merely lacks a binding or a queue that the pair's other
//! cluster has. So every message is published as `mandatory`, which makes the broker send `basic.return`
//! first.
//!
//! The return or nack is the final answer only if the other cluster would have done no better. Otherwise
//! the message is **offered** to that cluster. If that is not possible, the message is **held**: published
//! again at intervals, and in the end nacked.

use std::collections::BTreeSet;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};

use super::outbox::{Message, address};
use super::routing_history::RoutingOutcome;
use super::{PublishChannel, Publisher};
use crate::session::context::Context;
use crate::session::copier::remove_id;
use crate::session::declarations::DeclarationLog;
use crate::session::upstreams::ChannelId;
use crate::session::{Role, UpstreamId};
use crate::{Frame, Health, Refusal, RouteCluster};

/// The longest that a message is held. For the same time after publishing moves, the previous cluster may
/// have a binding that the control plane has not seen.
const HOLD_LIMIT: Duration = Duration::from_secs(15);
/// How long the control plane takes to copy a binding between two working clusters.
const SYNC_TIME: Duration = Duration::from_secs(6);
/// The pause before a held message is published again.
const OFFER_PAUSE: Duration = Duration::from_millis(500);
/// For how long a routed message is taken as proof that its binding exists.
const ROUTED_FOR: Duration = Duration::from_secs(60);
/// After waiting in vain for a verdict, the session does not wait for one again for this long. A full queue
/// nacks every message, and each would be delayed.
const VERDICT_COOLDOWN: Duration = Duration::from_secs(10);

/// What is known about a message that has been returned or nacked.
#[derive(Debug)]
pub(super) struct Unqueued {
    /// The cluster that last returned or nacked the message, and its pair.
    cluster: String,
    pair: String,
    /// Every cluster that has failed to queue the message.
    tried: BTreeSet<String>,
    /// The `basic.return`, or `None` once any cluster has nacked the message.
    returned: Option<Frame>,
    /// When the message was first returned or nacked.
    since: Duration,
    /// Whether the cluster would answer the same for a queue whose broker has stopped. In that case
    /// RabbitMQ 3 returns the message, and RabbitMQ 4 nacks it.
    may_be_outage: bool,
    /// Whether the message has been held since this answer, so that the cluster may be able to route it by
    /// now.
    is_stale: bool,
}

enum UnqueuedAction {
    /// Accept the cluster's answer as final. `is_conclusive` says whether to record it in the routing
    /// history.
    Answer { is_conclusive: bool },
    /// Wait briefly, since the control plane may be about to report that a broker has stopped.
    AwaitVerdict,
    /// Publish the message to this other cluster.
    Offer(String),
    /// Publish the message again after a pause, wherever the client's messages go then.
    Hold,
    /// Nack the message to the client.
    Refuse,
}

fn is_mandatory(frame: &Frame) -> bool {
    matches!(&frame.method, AMQPClass::Basic(basic::AMQPMethod::Publish(it)) if it.mandatory)
}

/// Returns `None` if `returned` cannot be this message, and otherwise whether even the properties are
/// identical. They may differ, because a broker removes `BCC` and may encode other properties differently.
fn compare(message: &Message, returned: &Frame) -> Option<bool> {
    let AMQPClass::Basic(basic::AMQPMethod::Return(to)) = &returned.method else { return None };
    let (sent, back) = message.frame.content.as_ref().zip(returned.content.as_ref())?;
    let is_alike = address(&message.frame) == (to.exchange.as_str(), to.routing_key.as_str());
    (is_alike && sent.body == back.body).then(|| sent.properties == back.properties)
}

impl Publisher {
    /// Matches a `basic.return` with its message. A return has no tag, but returns arrive in publishing
    /// order, each before its message's confirm.
    pub(super) fn handle_return(&mut self, cx: &mut Context, id: ChannelId, mut returned: Frame) {
        returned.content.iter_mut().for_each(|content| _ = remove_id(content));
        let own = self.channels.get_mut(&id).expect("a channel is known until it closes");
        let mut alike = own.unconfirmed.range(own.last_returned + 1..).filter_map(|(tag, id)| {
            let message = self.outbox.messages.get(id)?;
            Some((*tag, message.only_to.is_some(), compare(message, &returned)?))
        });
        // If nothing matches, the message was dropped with its client channel.
        let Some(first) = alike.next() else { return };
        let exact = std::iter::once(first).chain(alike).find(|(.., is_exact)| *is_exact);
        let (tag, is_reply, _) = exact.unwrap_or(first);
        own.last_returned = tag;
        match is_reply {
            true => cx.out.send(returned),
            false => _ = own.returns.insert(tag, returned),
        }
    }

    /// Handles a message that a cluster has returned, or has nacked if `returned` is `None`.
    pub(super) fn handle_unqueued(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        id: u64,
        upstream: UpstreamId,
        returned: Option<Frame>,
    ) {
        let (cluster, pair) = (&cx.upstreams[upstream].cluster, &cx.upstreams[upstream].pair);
        let message = self.outbox.messages.get_mut(&id).expect("it was in the outbox");
        let (mut tried, returned, since) = match message.unqueued.take() {
            Some(before) => (before.tried, before.returned.and(returned), before.since),
            None => (BTreeSet::new(), returned, cx.now),
        };
        tried.insert(cluster.clone());
        let (cluster, pair) = (cluster.clone(), pair.clone());
        let may_be_outage = returned.is_none() || !cx.upstreams[upstream].is_at_least((4, 0));
        message.unqueued = Some(
            Unqueued { cluster, pair, tried, returned, since, may_be_outage, is_stale: false }
                .into(),
        );
        self.outbox.unqueued.insert(id);
        let offer = self.advance_unqueued(cx, log, id, true);
        self.transmit_all(cx, offer.into_iter().collect());
    }

    /// Handles a refusal that closed a channel on which messages were offered. A cluster that lacks the
    /// exchange, or the client's permission for it, has failed to queue them too.
    ///
    /// Returns false if the channel had other messages, for which the refusal must go to the client.
    pub(super) fn take_back_offers(
        &mut self,
        cx: &Context,
        upstream: UpstreamId,
        channel: &PublishChannel,
        refusal: &Refusal,
    ) -> bool {
        let cluster = &cx.upstreams[upstream].cluster;
        let messages = || {
            channel.unconfirmed.values().filter_map(|id| Some((*id, self.outbox.messages.get(id)?)))
        };
        if messages()
            .any(|(_, it)| it.unqueued.as_ref().is_none_or(|unqueued| unqueued.cluster == *cluster))
        {
            return false;
        }
        let is_named = |it: &Message| refusal.text.contains(&format!("'{}'", address(&it.frame).0));
        let names_any = messages().any(|(_, it)| is_named(it));
        let ids = Vec::from_iter(messages().map(|(id, it)| (id, !names_any || is_named(it))));
        for &(id, is_refused) in &ids {
            let unqueued = self.outbox.messages.get_mut(&id).and_then(|it| it.unqueued.as_mut());
            unqueued.expect("it is an offer").tried.extend(is_refused.then(|| cluster.clone()));
            self.outbox.unqueued.insert(id);
        }
        !ids.is_empty()
    }

    pub(super) fn advance_all_unqueued(&mut self, cx: &mut Context, log: &DeclarationLog) {
        let unqueued = self.outbox.unqueued.clone().into_iter();
        let offers =
            Vec::from_iter(unqueued.filter_map(|id| self.advance_unqueued(cx, log, id, false)));
        self.transmit_all(cx, offers);
    }

    /// Takes the next step for one message. Returns an upstream and the id if the message is to be sent
    /// now. `is_fresh` means that the return or nack has just arrived.
    fn advance_unqueued(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        id: u64,
        is_fresh: bool,
    ) -> Option<(UpstreamId, u64)> {
        let message = &self.outbox.messages[&id];
        let unqueued = message.unqueued.as_deref().expect("the message was returned or nacked");
        let (cluster, pair, is_returned) =
            (unqueued.cluster.clone(), unqueued.pair.clone(), unqueued.returned.is_some());
        let has_waited = !is_fresh && unqueued.tried.len() == 1;
        let action = match self.decide(cx, log, message, unqueued) {
            UnqueuedAction::Answer { .. }
                if unqueued.is_stale && is_returned && unqueued.tried.len() == 1 =>
            {
                UnqueuedAction::Hold
            }
            action => action,
        };
        let message = self.outbox.messages.get_mut(&id).expect("it is in the outbox");
        let unqueued = message.unqueued.as_deref_mut().expect("the message was returned or nacked");
        unqueued.is_stale |= matches!(action, UnqueuedAction::Offer(_) | UnqueuedAction::Hold);
        match action {
            UnqueuedAction::AwaitVerdict => {}
            UnqueuedAction::Offer(other) => {
                cx.upstreams.connect(&cx.routes, &other, Role::Publishing);
                let upstream = Self::ready_upstream(cx, log, &other);
                let upstream = upstream.filter(|id| cx.upstreams[*id].blocked.is_none())?;
                self.outbox.unqueued.remove(&id);
                return Some((upstream, id));
            }
            UnqueuedAction::Hold if cx.has_passed(message.sent, OFFER_PAUSE) => {
                self.outbox.unqueued.remove(&id);
                self.outbox.enqueue(cx, id);
            }
            UnqueuedAction::Hold => {}
            UnqueuedAction::Refuse => {
                self.history.note(&message.frame, RoutingOutcome::Refused, cx.now);
                self.finish(cx, id, false);
            }
            UnqueuedAction::Answer { is_conclusive } => {
                if let Some(returned) =
                    unqueued.returned.as_ref().filter(|_| is_mandatory(&message.frame))
                {
                    cx.out.send(returned.clone());
                }
                if is_returned {
                    cx.access
                        .count_unroutable(cx.routes.access.as_ref(), address(&message.frame).0);
                }
                if is_conclusive && is_returned {
                    self.history.note(&message.frame, RoutingOutcome::Unrouted, cx.now);
                }
                if has_waited {
                    self.history.skip_verdict_until = cx.now + VERDICT_COOLDOWN;
                }
                self.outbox.unqueued.remove(&id);
                self.answer(cx, id, (&pair, &cluster), is_returned);
            }
        }
        None
    }

    /// Returns when publishing last moved from one cluster of the pair to the other.
    fn moved_at(&self, cx: &Context, pair: &str) -> Option<Duration> {
        let own = self.outbox.queues.get(pair).and_then(|queue| queue.moved_at);
        own.max(cx.routes.publish_order(pair).and_then(|order| order.moved_at))
    }

    /// Whether a message can be offered to `other`. A cluster in maintenance qualifies, since it can still
    /// store messages and is still consumed from.
    fn can_offer(&self, cx: &Context, other: &RouteCluster) -> bool {
        cx.routes.publish_order(&other.pair).is_some_and(|order| {
            let is_spare =
                other.is_in_maintenance && other.health == Health::Up && !other.is_unchecked;
            !order.leased && (order.clusters.contains(&other.name) || is_spare)
        }) && !other.blocked
            && self.is_usable(cx, &other.name)
    }

    fn decide(
        &self,
        cx: &Context,
        log: &DeclarationLog,
        message: &Message,
        unqueued: &Unqueued,
    ) -> UnqueuedAction {
        let (answer, is_late) = (
            UnqueuedAction::Answer { is_conclusive: true },
            cx.has_passed(unqueued.since, HOLD_LIMIT),
        );
        let own = cx.routes.cluster(&unqueued.cluster);
        let other = own.and_then(|own| cx.routes.other(own));
        let Some((own, other)) = own.zip(other.filter(|it| !unqueued.tried.contains(&it.name)))
        else {
            return answer;
        };
        let (last, can_offer) =
            (self.history.of_address(&message.frame), self.can_offer(cx, other));
        let has_broker_out = own.is_degraded || own.health == Health::Failing;
        let moved_at = self.moved_at(cx, &own.pair);
        let may_lack = unqueued.returned.is_some()
            && (own.is_unchecked
                || own.is_incomplete
                || log.is_refused_by(&own.name)
                || moved_at.is_some_and(|at| unqueued.since < at + HOLD_LIMIT)
                || [own, other].iter().any(|it| it.health != Health::Up)
                || other.is_unchecked);
        match last {
            _ if !has_broker_out && !may_lack => {
                if self.may_signal_outage(cx, message, unqueued, own) {
                    UnqueuedAction::AwaitVerdict
                } else {
                    answer
                }
            }
            _ if can_offer && !is_late => UnqueuedAction::Offer(other.name.clone()),
            Some((RoutingOutcome::Unrouted, _)) => UnqueuedAction::Answer { is_conclusive: false },
            // The client will see the nack or the return, so nothing is dropped silently.
            _ if unqueued.returned.is_none() || is_mandatory(&message.frame) => {
                UnqueuedAction::Answer { is_conclusive: false }
            }
            _ => self.decide_without_other(cx, message, unqueued, [own, other]),
        }
    }

    /// Whether the return or nack may be the first sign that a broker has stopped, taking its queues with
    /// it. It is then worth waiting a little for the control plane's verdict.
    fn may_signal_outage(
        &self,
        cx: &Context,
        message: &Message,
        unqueued: &Unqueued,
        own: &RouteCluster,
    ) -> bool {
        let timeout = cx.config.confirm_timeout;
        let has_routed = || self.history.has_exchange_routed(&message.frame) == Some(true);
        let wait = match self.history.of_address(&message.frame) {
            _ if unqueued.since < self.history.skip_verdict_until => return false,
            _ if unqueued.returned.is_some() && is_mandatory(&message.frame) => return false,
            Some((RoutingOutcome::Routed(_), _)) if unqueued.returned.is_some() => timeout,
            // Wait less in these two cases: an early nack loses nothing, and a new routing key may well
            // match no queue.
            Some((RoutingOutcome::Routed(_), _)) => timeout / 2,
            None if has_routed() => timeout / 4,
            _ => return false,
        };
        unqueued.may_be_outage && own.endpoints.len() > 1 && !cx.has_passed(unqueued.since, wait)
    }

    /// Decides about a returned message while the pair's other cluster cannot be asked.
    fn decide_without_other(
        &self,
        cx: &Context,
        message: &Message,
        unqueued: &Unqueued,
        [own, other]: [&RouteCluster; 2],
    ) -> UnqueuedAction {
        // If the other cluster is up and checked, the control plane copies what this one lacks, or reports
        // that it cannot.
        let is_compared = other.health == Health::Up && !other.is_unchecked;
        let moved_at = self.moved_at(cx, &own.pair);
        let is_lacked = match self.history.of_address(&message.frame) {
            Some((RoutingOutcome::Refused, at)) if !is_compared && Some(at) >= moved_at => {
                return UnqueuedAction::Refuse;
            }
            Some((routed, at)) if routed == RoutingOutcome::routed_by(&own.name) => {
                own.is_degraded && unqueued.since < at + ROUTED_FOR
            }
            Some((RoutingOutcome::Routed(_), at)) => {
                !is_compared && moved_at < Some(at + ROUTED_FOR)
            }
            None if self.history.has_exchange_routed(&message.frame) == Some(false) => {
                return UnqueuedAction::Answer { is_conclusive: false };
            }
            _ => false,
        };
        let unseen_until = moved_at.map(|at| at + if is_compared { SYNC_TIME } else { HOLD_LIMIT });
        let (end, is_refused) = match unseen_until {
            _ if is_lacked || own.is_incomplete && !cx.routes.is_preferred(&own.name) => {
                (unqueued.since + HOLD_LIMIT, true)
            }
            Some(until) if unqueued.since < until => (until, !is_compared),
            _ if self.may_signal_outage(cx, message, unqueued, own) => {
                return UnqueuedAction::AwaitVerdict;
            }
            _ => return UnqueuedAction::Answer { is_conclusive: true },
        };
        match is_refused {
            true if cx.now >= end => UnqueuedAction::Refuse,
            // Only a return of a publish sent after `end` proves that there is no binding.
            false if message.sent >= end => UnqueuedAction::Answer { is_conclusive: true },
            _ => UnqueuedAction::Hold,
        }
    }
}
