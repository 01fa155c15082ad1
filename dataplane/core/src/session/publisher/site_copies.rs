//! Gives each site its copy of a message when no federation link does.
//!
//! Under exchange federation, both clusters of a pair should get every message, but not every exchange has
//! a link. The session publishes a message for such an exchange a second time, to the pair's other cluster.
//! That second message is a **site copy**. The client's confirm waits for the copy only while the other
//! cluster is working. A copy that fails is counted in [`Counters::uncopied`](crate::Counters::uncopied).
//!
//! The copy is made after a cluster has answered for the original. Only then is it known which cluster
//! lacks the message, so an original that fails over does not end up beside its own copy.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use tandem_message::properties::Properties;

use super::outbox::address;
use super::{ChannelUse, PublishChannel, Publisher};
use crate::session::context::Context;
use crate::session::declarations::DeclarationLog;
use crate::session::{Role, UpstreamId};
use crate::{Content, Frame, Refusal, RouteCluster, RouteTable};

/// How long no copies are sent to a cluster that has blocked or stalled, or to an exchange that has refused
/// one.
const COPY_PAUSE: Duration = Duration::from_secs(2);
/// For this many confirm timeouts, a copy waits for an earlier original or for a busy broker.
const WAIT_TIMEOUTS: u32 = 5;
/// The header `x-received-from` with one empty entry. A link does not forward a message that has already
/// made a hop.
const ONE_HOP: &[u8] = b"\x0fx-received-fromA\0\0\0\x05F\0\0\0\0";
/// Properties of this size fit in the smallest frame that a broker may ask for.
const SMALL_PROPERTIES: usize = 4_000;

/// How a message was meant to reach the other site, at the time when the client published it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CopyMethod {
    /// The exchange had a running link.
    Link,
    /// The edge makes the copy. The message has been given a header that keeps it off any link.
    Edge,
    /// Decided by whether the exchange has a link when the original is confirmed.
    Either,
}

/// Chooses how the message reaches the other site. While a link starts or stops, nobody knows whether it
/// would carry the message, so a header is added that keeps the message off it.
pub(super) fn choose_copy_method(routes: &RouteTable, frame: &mut Frame) -> CopyMethod {
    let (pairs, exchange) = (|| routes.exchange_links.values(), address(frame).0);
    if !pairs().any(|links| links.changing.contains(exchange)) {
        let is_linked = pairs().any(|links| links.linked.contains(exchange));
        return if is_linked { CopyMethod::Link } else { CopyMethod::Either };
    }
    let content = frame.content.as_mut().expect("a publish has content");
    let properties = Properties::read(&content.properties).filter(|it| it.hops() == 0);
    let marked = properties.and_then(|it| it.with_headers(&[it.headers, ONE_HOP].concat()));
    match marked.filter(|marked| marked.len() <= SMALL_PROPERTIES) {
        Some(marked) => content.properties = marked.into(),
        None => return CopyMethod::Either,
    }
    CopyMethod::Edge
}

#[derive(Debug)]
struct SiteCopy {
    frame: Frame,
    cluster: String,
    /// Whether the original was acked or nacked. Set only if the client's answer waits for this copy.
    answer: Option<bool>,
    made: Duration,
}

#[derive(Debug, Default)]
pub(super) struct SiteCopies {
    /// By the original's id.
    all: BTreeMap<u64, SiteCopy>,
    bytes: usize,
    unsent: BTreeSet<u64>,
    /// The clusters that have failed to take a copy and confirmed none since, each with the end of its
    /// pause.
    unreliable: BTreeMap<String, Duration>,
    /// The end of the pause after a refused copy, by cluster and exchange.
    refused: BTreeMap<(String, String), Duration>,
}

impl SiteCopies {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Returns the size, in messages and in bytes.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.all.len(), self.bytes)
    }

    /// Returns the ids of the originals that wait for their copies.
    pub(super) fn awaited(&self) -> impl Iterator<Item = u64> {
        self.all.iter().filter(|(_, copy)| copy.answer.is_some()).map(|(id, _)| *id)
    }

    fn is_paused(&self, copy: &SiteCopy, now: Duration) -> bool {
        let exchange = address(&copy.frame).0;
        self.unreliable.get(&copy.cluster).is_some_and(|until| now < *until)
            || self.refused.keys().any(|(cluster, own)| *cluster == copy.cluster && own == exchange)
    }
}

/// What to do with an unsent copy.
enum CopyAction {
    Send(UpstreamId),
    Wait,
    GiveUp,
}

impl Publisher {
    /// Finishes a message that `cluster` has answered for, under the lease if it needs one. Makes a site
    /// copy first, if the other cluster needs one.
    pub(super) fn finish_or_copy(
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
        // A single-active pair lists only its open cluster, so its confirms never wait for a copy. The
        // lease could end during that wait.
        let is_awaited = cx
            .routes
            .publish_order(&other.pair)
            .is_some_and(|it| it.clusters.contains(&other.name))
            && !self.copies.unreliable.contains_key(&other.name)
            && self.is_usable(cx, &other.name);
        let (answer, cluster) = (is_awaited.then_some(is_ack), other.name.clone());
        self.copies.bytes += frame.content.as_ref().map_or(0, Content::size);
        self.copies.all.insert(id, SiteCopy { frame, cluster, answer, made: cx.now });
        self.copies.unsent.insert(id);
        if !is_awaited {
            self.finish(cx, id, is_ack);
        }
    }

    /// Returns the pair's other cluster, if the message will not get there without a site copy.
    fn lacking_cluster<'a>(
        &self,
        routes: &'a RouteTable,
        id: u64,
        cluster: &str,
    ) -> Option<&'a RouteCluster> {
        let (pair, message) = (&routes.cluster(cluster)?.pair, &self.outbox.messages[&id]);
        let (links, exchange) = (routes.exchange_links.get(pair)?, address(&message.frame).0);
        let is_carried = match message.copy_method {
            CopyMethod::Edge => false,
            // A link keeps running for a while after edges are told that it will be removed.
            CopyMethod::Link => {
                links.linked.contains(exchange) || links.changing.contains(exchange)
            }
            CopyMethod::Either => exchange.is_empty() || links.linked.contains(exchange),
        };
        routes.clusters.iter().filter(|_| !is_carried).find(|other| {
            other.pair == *pair && other.name != cluster && !message.taken_by.contains(&other.name)
        })
    }

    /// Sends the copies that are ready, and gives up on those that cannot be sent.
    pub(super) fn send_copies(&mut self, cx: &mut Context, log: &DeclarationLog) {
        if self.copies.is_empty() {
            return;
        }
        self.copies.refused.retain(|_, until| cx.now < *until);
        self.copies.unreliable.retain(|cluster, _| cx.routes.cluster(cluster).is_some());
        self.close_late_copy_channels(cx);
        for id in self.copies.unsent.clone() {
            match self.next_copy_action(cx, log, id) {
                CopyAction::Send(upstream) => self.send_copy(cx, upstream, id),
                CopyAction::Wait => {}
                CopyAction::GiveUp => self.end_copy(cx, id, false),
            }
        }
    }

    fn next_copy_action(&mut self, cx: &mut Context, log: &DeclarationLog, id: u64) -> CopyAction {
        let (copy, timeout) = (&self.copies.all[&id], cx.config.confirm_timeout);
        if self.copies.is_paused(copy, cx.now) {
            return CopyAction::GiveUp;
        }
        let (cluster, age) = (copy.cluster.clone(), cx.now.saturating_sub(copy.made));
        let must_wait = age < timeout * WAIT_TIMEOUTS && self.follows_original(cx, id, copy);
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
            Some(Some(_)) if must_wait => CopyAction::Wait,
            Some(Some(upstream)) => CopyAction::Send(upstream),
            Some(None) if (must_wait || age < timeout) && can_catch_up() => CopyAction::Wait,
            _ => {
                self.copies.unreliable.entry(cluster).or_default();
                CopyAction::GiveUp
            }
        }
    }

    /// Whether an earlier message of the same client channel is unconfirmed. Brokers confirm out of order,
    /// and the copies must stay in order.
    fn follows_original(&self, cx: &Context, id: u64, copy: &SiteCopy) -> bool {
        let pair = cx.routes.cluster(&copy.cluster).map(|cluster| &cluster.pair);
        let mut channels = self.channels.iter().filter(|(own, it)| {
            matches!(it.used_for, ChannelUse::Messages { channel, .. } if channel == copy.frame.channel)
                && Some(&cx.upstreams[own.upstream].pair) == pair
        });
        channels.any(|(_, it)| it.unconfirmed.values().next().is_some_and(|first| *first < id))
    }

    fn send_copy(&mut self, cx: &mut Context, upstream: UpstreamId, id: u64) {
        let frame = self.copies.all[&id].frame.clone();
        // A broker accepts a direct reply-to request only on a channel that consumes the replies.
        let used_for = ChannelUse::SiteCopies(self.reply_tag(frame.channel).map(|_| frame.channel));
        match self.channel_for(cx, upstream, used_for) {
            Some(channel) => self.publish_on(cx, channel, id, frame),
            None => self.end_copy(cx, id, false),
        }
        self.copies.unsent.remove(&id);
    }

    /// Closes the copy channels of upstreams that are blocked or have failed. Unlike an original, a copy
    /// may be given up even though it has nowhere else to go.
    fn close_late_copy_channels(&mut self, cx: &mut Context) {
        let waiting = self.channels.iter().filter(|(_, it)| {
            matches!(it.used_for, ChannelUse::SiteCopies(_)) && !it.unconfirmed.is_empty()
        });
        for id in Vec::from_iter(waiting.map(|(id, _)| *id)) {
            if cx.upstreams[id.upstream].blocked.is_some() || self.has_failed(cx, id.upstream) {
                self.copies
                    .unreliable
                    .insert(cx.upstreams[id.upstream].cluster.clone(), cx.now + COPY_PAUSE);
                self.by_use.retain(|_, other| *other != id);
                cx.upstreams.close_channel(id);
            }
        }
    }

    pub(super) fn handle_copies_confirmed(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        ids: Vec<u64>,
        is_ack: bool,
    ) {
        self.copies.unreliable.remove(&cx.upstreams[upstream].cluster);
        ids.into_iter().for_each(|id| self.end_copy(cx, id, is_ack));
    }

    /// Handles the unconfirmed copies of a channel that has closed.
    ///
    /// If the broker refused a copy, its error names that copy's exchange, and it ignored all later ones.
    /// So the later copies for other exchanges are sent again.
    pub(super) fn take_back_copies(
        &mut self,
        cx: &mut Context,
        channel: PublishChannel,
        refusal: Option<&Refusal>,
    ) {
        // A copy channel that serves one client channel is closed with it. The broker has then read all its
        // copies, so they are not sent again.
        let (is_shared, mut is_past) = (channel.used_for.channel().is_none(), refusal.is_none());
        for id in channel.unconfirmed.into_values() {
            let SiteCopy { cluster, made, frame, .. } = &self.copies.all[&id];
            let (cluster, exchange) = (cluster.clone(), address(frame).0.to_owned());
            let is_fresh = !cx.has_passed(*made, cx.config.confirm_timeout * WAIT_TIMEOUTS);
            let is_named =
                refusal.is_some_and(|it| it.text.contains(&format!("exchange '{exchange}'")));
            if self.is_suspect(cx, &cluster) {
                self.copies.unreliable.insert(cluster.clone(), cx.now + COPY_PAUSE);
            }
            if is_named {
                self.copies.refused.insert((cluster, exchange), cx.now + COPY_PAUSE);
            }
            if is_past && !is_named && is_shared && is_fresh {
                self.copies.unsent.insert(id);
            } else {
                self.end_copy(cx, id, false);
            }
            is_past |= is_named;
        }
    }

    fn end_copy(&mut self, cx: &mut Context, id: u64, is_made: bool) {
        self.copies.unsent.remove(&id);
        let SiteCopy { frame, answer, .. } = self.copies.all.remove(&id).expect("a copy ends once");
        self.copies.bytes -= frame.content.as_ref().map_or(0, Content::size);
        cx.out.counters.uncopied += u64::from(!is_made);
        // The original may have been dropped with its client channel.
        if let Some(is_ack) = answer.filter(|_| self.outbox.messages.contains_key(&id)) {
            self.finish(cx, id, is_ack);
        }
    }
}
