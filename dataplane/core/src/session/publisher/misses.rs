//! A broker confirms a message that matches no queue, and drops it. So every message is sent as
//! mandatory. A return or a nack is a **miss**, and is the client's answer only if the pair's other
//! cluster would have done no better. Otherwise that cluster is offered the message. If it cannot be,
//! the message is held and offered again, and in the end refused.

use std::collections::BTreeSet;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};

use super::outbox::{Message, address};
use super::outcomes::Outcome;
use super::{PublishChannel, Publisher};
use crate::session::context::Context;
use crate::session::declarations::DeclarationLog;
use crate::session::upstreams::ChannelId;
use crate::session::{Role, UpstreamId};
use crate::{Cluster, Frame, Health, Refusal};

/// How long a message is held. For as long after a move, the cluster that was left may have a binding
/// which nobody has seen.
const HOLD_LIMIT: Duration = Duration::from_secs(15);
/// How long the control plane takes to copy a binding between two clusters that answer.
const SYNC_TIME: Duration = Duration::from_secs(6);
/// The pause before a held message is offered again.
const OFFER_PAUSE: Duration = Duration::from_millis(500);
/// How long a message that was routed shows that a binding exists.
const ROUTED_FOR: Duration = Duration::from_secs(60);
/// After a verdict was awaited in vain, how long none is. A full queue nacks again and again.
const CALM: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Miss {
    /// The cluster that missed it last, and its pair.
    cluster: String,
    pair: String,
    missed_by: BTreeSet<String>,
    /// `None` once any cluster has nacked it.
    returned: Option<Frame>,
    since: Duration,
    /// Whether the cluster says the same of a queue whose broker has stopped. RabbitMQ 4 nacks those.
    may_be_outage: bool,
    /// Whether it has been held since, so that the cluster may route it by now.
    is_stale: bool,
}

enum Step {
    /// The miss is the client's answer. It says whether that is news of the address.
    Answer {
        is_news: bool,
    },
    /// The control plane may be about to say that a broker has stopped.
    AwaitVerdict,
    Offer(String),
    /// It is offered again where the client's messages go.
    Hold,
    Refuse,
}

fn is_mandatory(frame: &Frame) -> bool {
    matches!(&frame.method, AMQPClass::Basic(basic::AMQPMethod::Publish(it)) if it.mandatory)
}

/// Whether `returned` may be of that message, and whether it is so to the last byte. A broker takes off
/// `BCC`, and may write other properties anew.
fn compare(message: &Message, returned: &Frame) -> Option<bool> {
    let AMQPClass::Basic(basic::AMQPMethod::Return(to)) = &returned.method else { return None };
    let (sent, back) = message.frame.content.as_ref().zip(returned.content.as_ref())?;
    let is_alike = address(&message.frame) == (to.exchange.as_str(), to.routing_key.as_str());
    (is_alike && sent.body == back.body).then(|| sent.properties == back.properties)
}

impl Publisher {
    /// A return names no tag. But returns keep their order, and each comes before its confirm.
    pub(super) fn handle_return(&mut self, cx: &mut Context, id: ChannelId, returned: Frame) {
        let own = self.channels.get_mut(&id).expect("a channel is known until it closes");
        let mut alike = own.unconfirmed.range(own.last_returned + 1..).filter_map(|(tag, id)| {
            let message = self.outbox.messages.get(id)?;
            Some((*tag, message.only_to.is_some(), compare(message, &returned)?))
        });
        // Without one, the message has gone with its channel.
        let Some(first) = alike.next() else { return };
        let exact = std::iter::once(first).chain(alike).find(|(.., is_exact)| *is_exact);
        let (tag, is_reply, _) = exact.unwrap_or(first);
        own.last_returned = tag;
        match is_reply {
            true => cx.out.send(returned),
            false => _ = own.returns.insert(tag, returned),
        }
    }

    /// `returned` is `None` for a nack.
    pub(super) fn handle_missed(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        id: u64,
        upstream: UpstreamId,
        returned: Option<Frame>,
    ) {
        let (cluster, pair) = (&cx.upstreams[upstream].cluster, &cx.upstreams[upstream].pair);
        let message = self.outbox.messages.get_mut(&id).expect("it was in the outbox");
        let (mut missed_by, returned, since) = match message.miss.take() {
            Some(before) => (before.missed_by, before.returned.and(returned), before.since),
            None => (BTreeSet::new(), returned, cx.now),
        };
        missed_by.insert(cluster.clone());
        let (cluster, pair) = (cluster.clone(), pair.clone());
        let may_be_outage = returned.is_none() || !cx.upstreams[upstream].is_at_least((4, 0));
        message.miss = Some(
            Miss { cluster, pair, missed_by, returned, since, may_be_outage, is_stale: false }
                .into(),
        );
        self.outbox.missed.insert(id);
        let offer = self.advance_miss(cx, log, id, true);
        self.transmit_all(cx, offer.into_iter().collect());
    }

    /// A cluster that lacks the exchange, or the client's right to it, routes nothing either. Gives false
    /// if the channel had messages for which the refusal is the client's answer.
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
        if messages().any(|(_, it)| it.miss.as_ref().is_none_or(|miss| miss.cluster == *cluster)) {
            return false;
        }
        let is_named = |it: &Message| refusal.text.contains(&format!("'{}'", address(&it.frame).0));
        let names_any = messages().any(|(_, it)| is_named(it));
        let ids = Vec::from_iter(messages().map(|(id, it)| (id, !names_any || is_named(it))));
        for &(id, is_refused) in &ids {
            let miss = self.outbox.messages.get_mut(&id).and_then(|it| it.miss.as_mut());
            miss.expect("it is an offer").missed_by.extend(is_refused.then(|| cluster.clone()));
            self.outbox.missed.insert(id);
        }
        !ids.is_empty()
    }

    pub(super) fn advance_misses(&mut self, cx: &mut Context, log: &DeclarationLog) {
        let missed = self.outbox.missed.clone().into_iter();
        let offers = Vec::from_iter(missed.filter_map(|id| self.advance_miss(cx, log, id, false)));
        self.transmit_all(cx, offers);
    }

    /// Gives where the message is to be sent now. `is_fresh` says that the miss has just come.
    fn advance_miss(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        id: u64,
        is_fresh: bool,
    ) -> Option<(UpstreamId, u64)> {
        let message = &self.outbox.messages[&id];
        let miss = message.miss.as_deref().expect("it was missed");
        let (cluster, pair, is_returned) =
            (miss.cluster.clone(), miss.pair.clone(), miss.returned.is_some());
        let has_waited = !is_fresh && miss.missed_by.len() == 1;
        let step = match self.judge(cx, log, message, miss) {
            Step::Answer { .. } if miss.is_stale && is_returned && miss.missed_by.len() == 1 => {
                Step::Hold
            }
            step => step,
        };
        let message = self.outbox.messages.get_mut(&id).expect("it is in the outbox");
        let miss = message.miss.as_deref_mut().expect("it was missed");
        miss.is_stale |= matches!(step, Step::Offer(_) | Step::Hold);
        match step {
            Step::AwaitVerdict => {}
            Step::Offer(other) => {
                cx.upstreams.connect(&cx.routes, &other, Role::Publishing);
                let upstream = Self::ready_upstream(cx, log, &other);
                let upstream = upstream.filter(|id| cx.upstreams[*id].blocked.is_none())?;
                self.outbox.missed.remove(&id);
                return Some((upstream, id));
            }
            Step::Hold if cx.has_passed(message.sent, OFFER_PAUSE) => {
                self.outbox.missed.remove(&id);
                self.outbox.enqueue(cx, id);
            }
            Step::Hold => {}
            Step::Refuse => {
                self.outcomes.note(&message.frame, Outcome::Refused, cx.now);
                self.finish(cx, id, false);
            }
            Step::Answer { is_news } => {
                if let Some(returned) =
                    miss.returned.as_ref().filter(|_| is_mandatory(&message.frame))
                {
                    cx.out.send(returned.clone());
                }
                if is_news && is_returned {
                    self.outcomes.note(&message.frame, Outcome::Unrouted, cx.now);
                }
                if has_waited {
                    self.outcomes.calm_until = cx.now + CALM;
                }
                self.outbox.missed.remove(&id);
                self.answer(cx, id, (&pair, &cluster), is_returned);
            }
        }
        None
    }

    /// When the client's messages last began to go to another cluster of the pair.
    fn moved_at(&self, cx: &Context, pair: &str) -> Option<Duration> {
        let own = self.outbox.queues.get(pair).and_then(|queue| queue.moved_at);
        own.max(cx.routes.publish_order(pair).and_then(|order| order.moved_at))
    }

    /// One in maintenance can still keep a message, and is still read.
    fn can_offer(&self, cx: &Context, other: &Cluster) -> bool {
        cx.routes.publish_order(&other.pair).is_some_and(|order| {
            let is_spare =
                other.is_in_maintenance && other.health == Health::Up && !other.is_unchecked;
            !order.leased && (order.clusters.contains(&other.name) || is_spare)
        }) && !other.blocked
            && self.is_usable(cx, &other.name)
    }

    fn judge(&self, cx: &Context, log: &DeclarationLog, message: &Message, miss: &Miss) -> Step {
        let (answer, is_late) =
            (Step::Answer { is_news: true }, cx.has_passed(miss.since, HOLD_LIMIT));
        let own = cx.routes.cluster(&miss.cluster);
        let other = own.and_then(|own| cx.routes.other(own));
        let Some((own, other)) = own.zip(other.filter(|it| !miss.missed_by.contains(&it.name)))
        else {
            return answer;
        };
        let (last, can_offer) =
            (self.outcomes.of_address(&message.frame), self.can_offer(cx, other));
        let has_broker_out = own.is_degraded || own.health == Health::Failing;
        let moved_at = self.moved_at(cx, &own.pair);
        let may_lack = miss.returned.is_some()
            && (own.is_unchecked
                || own.is_incomplete
                || log.is_refused_by(&own.name)
                || moved_at.is_some_and(|at| miss.since < at + HOLD_LIMIT)
                || [own, other].iter().any(|it| it.health != Health::Up)
                || other.is_unchecked);
        match last {
            _ if !has_broker_out && !may_lack => {
                if self.may_be_first_sign(cx, message, miss, own) {
                    Step::AwaitVerdict
                } else {
                    answer
                }
            }
            _ if can_offer && !is_late => Step::Offer(other.name.clone()),
            Some((Outcome::Unrouted, _)) => Step::Answer { is_news: false },
            // The client is told, and so nothing is dropped in silence.
            _ if miss.returned.is_none() || is_mandatory(&message.frame) => {
                Step::Answer { is_news: false }
            }
            _ => self.judge_alone(cx, message, miss, [own, other]),
        }
    }

    /// Whether the miss may be the first sign that a broker has stopped, and its own queues with it.
    fn may_be_first_sign(
        &self,
        cx: &Context,
        message: &Message,
        miss: &Miss,
        own: &Cluster,
    ) -> bool {
        let timeout = cx.config.confirm_timeout;
        let has_routed = || self.outcomes.has_exchange_routed(&message.frame) == Some(true);
        let wait = match self.outcomes.of_address(&message.frame) {
            _ if miss.since < self.outcomes.calm_until => return false,
            _ if miss.returned.is_some() && is_mandatory(&message.frame) => return false,
            Some((Outcome::Routed(_), _)) if miss.returned.is_some() => timeout,
            // A nack that is passed on too soon loses nothing, and a new key may well match no queue.
            Some((Outcome::Routed(_), _)) => timeout / 2,
            None if has_routed() => timeout / 4,
            _ => return false,
        };
        miss.may_be_outage && own.endpoints.len() > 1 && !cx.has_passed(miss.since, wait)
    }

    /// For a return, while the other cluster cannot be asked.
    fn judge_alone(
        &self,
        cx: &Context,
        message: &Message,
        miss: &Miss,
        [own, other]: [&Cluster; 2],
    ) -> Step {
        // The control plane then copies what this cluster lacks, or says that it cannot.
        let is_compared = other.health == Health::Up && !other.is_unchecked;
        let moved_at = self.moved_at(cx, &own.pair);
        let is_lacked = match self.outcomes.of_address(&message.frame) {
            Some((Outcome::Refused, at)) if !is_compared && Some(at) >= moved_at => {
                return Step::Refuse;
            }
            Some((routed, at)) if routed == Outcome::routed_by(&own.name) => {
                own.is_degraded && miss.since < at + ROUTED_FOR
            }
            Some((Outcome::Routed(_), at)) => !is_compared && moved_at < Some(at + ROUTED_FOR),
            None if self.outcomes.has_exchange_routed(&message.frame) == Some(false) => {
                return Step::Answer { is_news: false };
            }
            _ => false,
        };
        let unseen_until = moved_at.map(|at| at + if is_compared { SYNC_TIME } else { HOLD_LIMIT });
        let (end, is_refused) = match unseen_until {
            _ if is_lacked || own.is_incomplete && !cx.routes.is_near(&own.name) => {
                (miss.since + HOLD_LIMIT, true)
            }
            Some(until) if miss.since < until => (until, !is_compared),
            _ if self.may_be_first_sign(cx, message, miss, own) => return Step::AwaitVerdict,
            _ => return Step::Answer { is_news: true },
        };
        match is_refused {
            true if cx.now >= end => Step::Refuse,
            // Only a return from after that time shows that there is no binding.
            false if message.sent >= end => Step::Answer { is_news: true },
            _ => Step::Hold,
        }
    }
}
