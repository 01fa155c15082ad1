//! The upstream channels on which messages are delivered.
//!
//! A broker's refusal closes a channel, and requeues all its unacknowledged deliveries. To limit that
//! damage, each consumer has a channel of its own, and so do the gets from each queue. Channels are shared
//! only when they run short, or when the client has set a channel-wide prefetch.

use std::collections::BTreeMap;

use amq_protocol::protocol::{AMQPClass, basic};

use super::inbox::{REQUEUE, SettleKind, Source};
use crate::Refusal;
use crate::session::UpstreamId;
use crate::session::context::Context;
use crate::session::upstreams::{ChannelId, Purpose, Requester};

/// Channels are shared once an upstream has this many, or a quarter of the number that its broker allows.
const MAX_UNSHARED: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ChannelUser {
    Consumer(u64),
    /// The gets from that queue.
    Get(String),
}

#[derive(Debug, Default)]
struct DeliveryChannel {
    /// The client channel that this one serves.
    client: u16,
    users: usize,
    /// The consumer id and subscription id for each consumer tag.
    tags: BTreeMap<String, (u64, u64)>,
    has_had_tags: bool,
    /// Whether the channel has had a `no-ack` or stream consumer, for which a nack is an error.
    refuses_nacks: bool,
    /// The prefetch last set on the broker: for each new consumer, and for the whole channel.
    prefetch: (u16, u16),
    /// How many deliveries have not been acknowledged or requeued.
    unsettled: usize,
    /// How many deliveries have been settled, and the highest tag among them.
    settled: (u64, u64),
}

#[derive(Debug, Default)]
pub(super) struct ChannelPool {
    channels: BTreeMap<ChannelId, DeliveryChannel>,
    by_user: BTreeMap<(UpstreamId, u16, ChannelUser), ChannelId>,
}

fn set_qos(cx: &mut Context, id: ChannelId, prefetch_count: u16, global: bool) {
    let qos = basic::Qos { prefetch_count, global };
    cx.upstreams.request(id, Requester::Nobody, AMQPClass::Basic(basic::AMQPMethod::Qos(qos)));
}

impl ChannelPool {
    /// Returns the existing channel that `user` would have to share, if any. A broker can enforce the
    /// client's channel-wide prefetch (`has_limit`) only if the consumers share one channel.
    pub(super) fn to_share(
        &self,
        cx: &Context,
        upstream: UpstreamId,
        client: u16,
        user: &ChannelUser,
        has_limit: bool,
    ) -> Option<ChannelId> {
        let (used, most) = cx.upstreams.channel_count_and_limit(upstream);
        let is_short = used >= MAX_UNSHARED.min(usize::from(most) / 4);
        if !(is_short || has_limit) || self.by_user.contains_key(&(upstream, client, user.clone()))
        {
            return None;
        }
        let (key, id) =
            self.by_user.range((upstream, client, ChannelUser::Consumer(0))..).next()?;
        let may_share = is_short || matches!(key.2, ChannelUser::Consumer(_));
        ((key.0, key.1) == (upstream, client) && may_share).then_some(*id)
    }

    pub(super) fn acquire(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        client: u16,
        user: ChannelUser,
        has_limit: bool,
    ) -> Result<ChannelId, Refusal> {
        let (shared, key) =
            (self.to_share(cx, upstream, client, &user, has_limit), (upstream, client, user));
        if let Some(id) = self.by_user.get(&key) {
            return Ok(*id);
        }
        let id =
            shared.map_or_else(|| cx.upstreams.open_channel(upstream, Purpose::Deliver), Ok)?;
        self.channels
            .entry(id)
            .or_insert_with(|| DeliveryChannel { client, ..Default::default() })
            .users += 1;
        self.by_user.insert(key, id);
        Ok(id)
    }

    pub(super) fn gets(&self, upstream: UpstreamId, client: u16) -> usize {
        let all = self.by_user.range((upstream, client, ChannelUser::Get(String::new()))..);
        all.take_while(|(key, _)| (key.0, key.1) == (upstream, client)).count()
    }

    /// Releases the channels of the matching users. Each is closed once the client has settled its
    /// deliveries.
    pub(super) fn release_where(
        &mut self,
        cx: &mut Context,
        is_released: impl Fn(UpstreamId, u16, &ChannelUser) -> bool,
    ) {
        let released = self.by_user.extract_if(.., |key, _| is_released(key.0, key.1, &key.2));
        for (_, id) in Vec::from_iter(released) {
            self.channels.get_mut(&id).expect("a user's channel is open").users -= 1;
            self.close_if_unused(cx, id);
        }
    }

    pub(super) fn close_if_unused(&mut self, cx: &mut Context, id: ChannelId) {
        let is_unused =
            |it: &DeliveryChannel| it.users == 0 && it.tags.is_empty() && it.unsettled == 0;
        if self.channels.get(&id).is_some_and(is_unused) && cx.upstreams.is_idle(id) {
            self.channels.remove(&id);
            cx.upstreams.close_channel(id);
        }
    }

    /// Closes a channel if nothing is left on it but `count` unsettled deliveries. Returns whether it did.
    pub(super) fn close_if_left_with(
        &mut self,
        cx: &mut Context,
        id: ChannelId,
        count: usize,
    ) -> bool {
        let channel = &self.channels[&id];
        let is_left = channel.users <= 1 && channel.tags.is_empty() && channel.unsettled == count;
        if is_left && cx.upstreams.is_idle(id) {
            self.handle_closed(id);
            cx.upstreams.close_channel(id);
        }
        !self.channels.contains_key(&id)
    }

    pub(super) fn close_all(&mut self, cx: &mut Context, client: u16) {
        self.by_user.retain(|key, _| key.1 != client);
        for (id, _) in self.channels.extract_if(.., |_, channel| channel.client == client) {
            cx.upstreams.close_channel(id);
        }
    }

    /// Forgets a channel. Returns the client channel that it served.
    pub(super) fn handle_closed(&mut self, id: ChannelId) -> Option<u16> {
        let channel = self.channels.remove(&id)?;
        self.by_user.retain(|_, own| *own != id);
        Some(channel.client)
    }

    pub(super) fn is_open(&self, id: ChannelId) -> bool {
        self.channels.contains_key(&id)
    }

    pub(super) fn has_channels_on(&self, upstream: UpstreamId) -> bool {
        self.channels.keys().any(|id| id.upstream == upstream)
    }

    fn channel(&mut self, id: ChannelId) -> &mut DeliveryChannel {
        self.channels.get_mut(&id).expect("the channel is open")
    }

    /// Registers a subscription, and returns its consumer tag. The client's own tag is used only for a
    /// channel's first subscription, so that a late delivery for an earlier one cannot be mistaken for this
    /// one's.
    pub(super) fn add_tag(
        &mut self,
        id: ChannelId,
        wanted: &str,
        ids: (u64, u64),
        refuses_nacks: bool,
    ) -> String {
        let channel = self.channel(id);
        let tag = match std::mem::replace(&mut channel.has_had_tags, true) {
            true => format!("{}.{}", &wanted[..wanted.floor_char_boundary(200)], ids.1),
            false => wanted.to_owned(),
        };
        channel.tags.insert(tag.clone(), ids);
        channel.refuses_nacks |= refuses_nacks;
        tag
    }

    pub(super) fn remove_tag(&mut self, id: ChannelId, tag: &str) {
        self.channels.entry(id).and_modify(|channel| _ = channel.tags.remove(tag));
    }

    pub(super) fn subscription(&self, id: ChannelId, tag: &str) -> Option<(u64, u64)> {
        self.channels.get(&id)?.tags.get(tag).copied()
    }

    /// Sets the prefetch of the next subscription, and that of the whole channel.
    pub(super) fn set_prefetch(&mut self, cx: &mut Context, id: ChannelId, own: u16, shared: u16) {
        let before = std::mem::replace(&mut self.channel(id).prefetch, (own, shared));
        if own != before.0 {
            set_qos(cx, id, own, false);
        }
        // The broker removes the channel-wide prefetch whenever the per-consumer one is set.
        if shared != if own == before.0 { before.1 } else { 0 } {
            set_qos(cx, id, shared, true);
        }
    }

    pub(super) fn set_shared_prefetch(&mut self, cx: &mut Context, client: u16, shared: u16) {
        let own = self.channels.iter().filter(|(_, it)| it.client == client && it.has_had_tags);
        let own = own.filter(|(id, it)| {
            let has_own_limit = cx.routes.access.is_some() || matches!(it.prefetch, (1.., 0));
            cx.upstreams.get(id.upstream).is_some()
                && !(has_own_limit && cx.may_have_quorum_copies(id.upstream))
        });
        for (id, prefetch) in Vec::from_iter(own.map(|(id, it)| (*id, it.prefetch.0))) {
            self.set_prefetch(cx, id, prefetch, shared);
        }
    }

    pub(super) fn note_delivered(&mut self, id: ChannelId, has_acks: bool) {
        self.channel(id).unsettled += usize::from(has_acks);
    }

    /// Requeues a delivery that no consumer or get is waiting for.
    pub(super) fn requeue_unwanted(&mut self, cx: &mut Context, source: Source) {
        if self.channels.get(&source.0).is_some_and(|channel| !channel.refuses_nacks) {
            self.note_delivered(source.0, true);
            self.settle(cx, source, REQUEUE);
        }
    }

    pub(super) fn settle(&mut self, cx: &mut Context, (id, tag): Source, kind: SettleKind) {
        self.settle_all(cx, id, &[tag], kind);
    }

    /// Settles deliveries on their upstream channel. If that has closed, the tags are void and nothing is
    /// sent.
    pub(super) fn settle_all(
        &mut self,
        cx: &mut Context,
        id: ChannelId,
        tags: &[u64],
        kind: SettleKind,
    ) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        // One ack with `multiple` costs a broker far less, but is only safe if it covers exactly these
        // tags.
        let (count, highest) = channel.settled;
        let multiple = kind == SettleKind::Ack
            && tags.len() > 1
            && count == highest
            && tags.iter().zip(count + 1..).all(|(tag, next)| *tag == next);
        for &delivery_tag in if multiple { &tags[tags.len() - 1..] } else { tags } {
            let method = match kind {
                SettleKind::Ack => basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple }),
                SettleKind::Nack { requeue } => {
                    basic::AMQPMethod::Nack(basic::Nack { delivery_tag, multiple, requeue })
                }
                SettleKind::Reject { requeue } => {
                    basic::AMQPMethod::Reject(basic::Reject { delivery_tag, requeue })
                }
            };
            cx.upstreams.send(id, AMQPClass::Basic(method));
        }
        channel.unsettled -= tags.len();
        channel.settled = (count + tags.len() as u64, tags.iter().copied().fold(highest, u64::max));
        if channel.unsettled == 0 {
            self.close_if_unused(cx, id);
        }
    }

    pub(super) fn check_invariants(&self, cx: &Context, is_consumer: impl Fn(u64) -> bool) {
        for (id, channel) in &self.channels {
            assert!(cx.upstreams.get(id.upstream).is_some(), "a channel outlasts its upstream");
            assert_eq!(channel.users, self.by_user.values().filter(|own| *own == id).count());
            assert!(channel.tags.values().all(|(consumer, _)| is_consumer(*consumer)));
            let is_used = channel.users > 0 || !channel.tags.is_empty() || channel.unsettled > 0;
            assert!(is_used || !cx.upstreams.is_idle(*id), "a spent channel was left open");
        }
    }
}
