//! Under exchange federation, what is published to an exchange without a link is published a second
//! time, to the pair's other cluster. That second message is a **twin**.
//!
//! A twin is made once a cluster has answered for the original. Only then is it known which cluster
//! lacks the message, so an original that fails over does not join its own twin.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};

use super::outbox::address;
use super::{PublishChannel, Publisher, Use};
use crate::properties::Properties;
use crate::session::context::Context;
use crate::session::declarations::DeclarationLog;
use crate::session::{Role, UpstreamId};
use crate::{Cluster, Content, Frame, Refusal, RouteTable};

/// How long no twin is sent to a cluster that has blocked or stalled, or an exchange that has refused.
const REST: Duration = Duration::from_secs(2);
/// How many times the confirm timeout a twin waits for an earlier original, or for a busy broker.
const LONG_WAIT: u32 = 5;
/// The header `x-received-from` with one empty entry. A link takes no message that has made a hop.
const ONE_HOP: &[u8] = b"\x0fx-received-fromA\0\0\0\x05F\0\0\0\0";
/// Properties of this size fit in the smallest frame that a broker may ask for.
const SMALL_PROPERTIES: usize = 4_000;

/// What was to take a message to the other site when the client published it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Carrier {
    Link,
    /// It has been given a header that no link lets through.
    Twin,
    Either,
}

/// While a link starts or stops, nobody knows whether it would carry a message. So the message is
/// kept off it.
pub(super) fn choose_carrier(routes: &RouteTable, frame: &mut Frame) -> Carrier {
    let (pairs, exchange) = (|| routes.exchange_links.values(), address(frame).0);
    if !pairs().any(|links| links.changing.contains(exchange)) {
        let is_linked = pairs().any(|links| links.linked.contains(exchange));
        return if is_linked { Carrier::Link } else { Carrier::Either };
    }
    let content = frame.content.as_mut().expect("a publish has content");
    let properties = Properties::read(&content.properties).filter(|it| it.hops() == 0);
    let marked = properties.and_then(|it| it.with_headers(&[it.headers, ONE_HOP].concat()));
    match marked.filter(|marked| marked.len() <= SMALL_PROPERTIES) {
        Some(marked) => content.properties = marked.into(),
        None => return Carrier::Either,
    }
    Carrier::Twin
}

#[derive(Debug)]
struct Twin {
    frame: Frame,
    cluster: String,
    /// The original's answer, while the client is kept waiting for it.
    answer: Option<bool>,
    made: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Twins {
    /// By the original's id.
    all: BTreeMap<u64, Twin>,
    bytes: usize,
    unsent: BTreeSet<u64>,
    /// The clusters that have missed a twin and confirmed none since, each with the end of its rest.
    doubted: BTreeMap<String, Duration>,
    /// The end of each rest, by cluster and exchange.
    refused: BTreeMap<(String, String), Duration>,
}

impl Twins {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// In messages, and in bytes.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.all.len(), self.bytes)
    }

    /// The originals that wait for their twins.
    pub(super) fn awaited(&self) -> impl Iterator<Item = u64> {
        self.all.iter().filter(|(_, twin)| twin.answer.is_some()).map(|(id, _)| *id)
    }

    fn rests(&self, twin: &Twin, now: Duration) -> bool {
        let exchange = address(&twin.frame).0;
        self.doubted.get(&twin.cluster).is_some_and(|until| now < *until)
            || self.refused.keys().any(|(cluster, own)| *cluster == twin.cluster && own == exchange)
    }
}

/// What is to be done with an unsent twin.
enum Step {
    Send(UpstreamId),
    Wait,
    GiveUp,
}

impl Publisher {
    /// `cluster` has answered for a message, under the lease if it needs one.
    pub(super) fn finish_or_twin(
        &mut self,
        cx: &mut Context,
        id: u64,
        cluster: &str,
        is_ack: bool,
    ) {
        let Some(other) = self.lacking_cluster(&cx.routes, id, cluster) else {
            return self.finish(cx, id, is_ack);
        };
        let mut frame = self.outbox.messages[&id].frame.clone();
        if let AMQPClass::Basic(basic::AMQPMethod::Publish(publish)) = &mut frame.method {
            publish.mandatory = false;
        }
        // A single-active pair lists only its open cluster, and so never waits: the lease could end meanwhile.
        let is_awaited = cx
            .routes
            .publish_order(&other.pair)
            .is_some_and(|it| it.clusters.contains(&other.name))
            && !self.twins.doubted.contains_key(&other.name)
            && self.is_usable(cx, &other.name);
        let (answer, cluster) = (is_awaited.then_some(is_ack), other.name.clone());
        self.twins.bytes += frame.content.as_ref().map_or(0, Content::size);
        self.twins.all.insert(id, Twin { frame, cluster, answer, made: cx.now });
        self.twins.unsent.insert(id);
        if !is_awaited {
            self.finish(cx, id, is_ack);
        }
    }

    fn lacking_cluster<'a>(
        &self,
        routes: &'a RouteTable,
        id: u64,
        cluster: &str,
    ) -> Option<&'a Cluster> {
        let (pair, message) = (&routes.cluster(cluster)?.pair, &self.outbox.messages[&id]);
        let (links, exchange) = (routes.exchange_links.get(pair)?, address(&message.frame).0);
        let is_carried = match message.carrier {
            Carrier::Twin => false,
            // A link outlasts the news that it is to go.
            Carrier::Link => links.linked.contains(exchange) || links.changing.contains(exchange),
            Carrier::Either => exchange.is_empty() || links.linked.contains(exchange),
        };
        routes.clusters.iter().filter(|_| !is_carried).find(|other| {
            other.pair == *pair && other.name != cluster && !message.taken_by.contains(&other.name)
        })
    }

    /// Sends the twins that can go, and gives up those that cannot.
    pub(super) fn send_twins(&mut self, cx: &mut Context, log: &DeclarationLog) {
        if self.twins.is_empty() {
            return;
        }
        self.twins.refused.retain(|_, until| cx.now < *until);
        self.twins.doubted.retain(|cluster, _| cx.routes.cluster(cluster).is_some());
        self.close_late_twin_channels(cx);
        for id in self.twins.unsent.clone() {
            match self.next_step(cx, log, id) {
                Step::Send(upstream) => self.send_twin(cx, upstream, id),
                Step::Wait => {}
                Step::GiveUp => self.end_twin(cx, id, false),
            }
        }
    }

    fn next_step(&mut self, cx: &mut Context, log: &DeclarationLog, id: u64) -> Step {
        let (twin, timeout) = (&self.twins.all[&id], cx.config.confirm_timeout);
        if self.twins.rests(twin, cx.now) {
            return Step::GiveUp;
        }
        let (cluster, age) = (twin.cluster.clone(), cx.now.saturating_sub(twin.made));
        let must_wait = age < timeout * LONG_WAIT && self.follows_original(cx, id, twin);
        let is_open =
            cx.routes.cluster(&cluster).is_some_and(|it| !it.blocked && !it.endpoints.is_empty());
        let upstream =
            is_open.then(|| cx.upstreams.connect(&cx.routes, &cluster, Role::Publishing)).flatten();
        let upstream = upstream.filter(|id| {
            let upstream = &cx.upstreams[*id];
            upstream.blocked.is_none() && (upstream.is_open() || !cx.upstreams.is_stalled(*id))
        });
        let can_catch_up = || {
            let consuming = cx.upstreams.active(&cluster, Role::Consuming);
            log.is_applied(cx, &cluster) || consuming.is_some_and(|id| !cx.upstreams.is_stalled(id))
        };
        match upstream.map(|_| Self::ready_upstream(cx, log, &cluster)) {
            Some(Some(_)) if must_wait => Step::Wait,
            Some(Some(upstream)) => Step::Send(upstream),
            Some(None) if (must_wait || age < timeout) && can_catch_up() => Step::Wait,
            _ => {
                self.twins.doubted.entry(cluster).or_default();
                Step::GiveUp
            }
        }
    }

    /// Whether an earlier message of its channel is unconfirmed. A broker confirms out of order.
    fn follows_original(&self, cx: &Context, id: u64, twin: &Twin) -> bool {
        let pair = cx.routes.cluster(&twin.cluster).map(|cluster| &cluster.pair);
        let mut channels = self.channels.iter().filter(|(own, it)| {
            matches!(it.used_for, Use::Messages { channel, .. } if channel == twin.frame.channel)
                && Some(&cx.upstreams[own.upstream].pair) == pair
        });
        channels.any(|(_, it)| it.unconfirmed.values().next().is_some_and(|first| *first < id))
    }

    fn send_twin(&mut self, cx: &mut Context, upstream: UpstreamId, id: u64) {
        let frame = self.twins.all[&id].frame.clone();
        // A broker takes a direct request only on a channel that consumes the replies.
        let used_for = Use::Twins(self.reply_tag(frame.channel).map(|_| frame.channel));
        match self.channel_for(cx, upstream, used_for) {
            Some(channel) => self.put_on(cx, channel, id, frame),
            None => self.end_twin(cx, id, false),
        }
        self.twins.unsent.remove(&id);
    }

    /// Its cluster is not the client's own, so it may be given up where there is nowhere else to go.
    fn close_late_twin_channels(&mut self, cx: &mut Context) {
        let waiting = self
            .channels
            .iter()
            .filter(|(_, it)| matches!(it.used_for, Use::Twins(_)) && !it.unconfirmed.is_empty());
        for id in Vec::from_iter(waiting.map(|(id, _)| *id)) {
            if cx.upstreams[id.upstream].blocked.is_some() || self.has_failed(cx, id.upstream) {
                self.twins.doubted.insert(cx.upstreams[id.upstream].cluster.clone(), cx.now + REST);
                self.by_use.retain(|_, other| *other != id);
                cx.upstreams.close_channel(id);
            }
        }
    }

    pub(super) fn handle_twins_confirmed(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        ids: Vec<u64>,
        is_ack: bool,
    ) {
        self.twins.doubted.remove(&cx.upstreams[upstream].cluster);
        ids.into_iter().for_each(|id| self.end_twin(cx, id, is_ack));
    }

    /// A channel has gone with twins unconfirmed. The broker took none after one that it refused, and
    /// its text names that one's exchange. So the later ones for other exchanges are sent again.
    pub(super) fn take_back_twins(
        &mut self,
        cx: &mut Context,
        channel: PublishChannel,
        refusal: Option<&Refusal>,
    ) {
        // The channel of a client's channel closes with that, and the broker has then read it all.
        let (is_shared, mut is_past) = (channel.used_for.channel().is_none(), refusal.is_none());
        for id in channel.unconfirmed.into_values() {
            let Twin { cluster, made, frame, .. } = &self.twins.all[&id];
            let (cluster, exchange) = (cluster.clone(), address(frame).0.to_owned());
            let is_fresh = !cx.has_passed(*made, cx.config.confirm_timeout * LONG_WAIT);
            let is_named =
                refusal.is_some_and(|it| it.text.contains(&format!("exchange '{exchange}'")));
            if self.is_suspect(cx, &cluster) {
                self.twins.doubted.insert(cluster.clone(), cx.now + REST);
            }
            if is_named {
                self.twins.refused.insert((cluster, exchange), cx.now + REST);
            }
            if is_past && !is_named && is_shared && is_fresh {
                self.twins.unsent.insert(id);
            } else {
                self.end_twin(cx, id, false);
            }
            is_past |= is_named;
        }
    }

    fn end_twin(&mut self, cx: &mut Context, id: u64, is_made: bool) {
        self.twins.unsent.remove(&id);
        let Twin { frame, answer, .. } = self.twins.all.remove(&id).expect("a twin ends once");
        self.twins.bytes -= frame.content.as_ref().map_or(0, Content::size);
        cx.out.counters.uncopied += u64::from(!is_made);
        // The original may have gone with its channel.
        if let Some(is_ack) = answer.filter(|_| self.outbox.messages.contains_key(&id)) {
            self.finish(cx, id, is_ack);
        }
    }
}
