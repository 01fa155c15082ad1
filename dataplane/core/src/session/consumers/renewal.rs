//! Requeues held deliveries, because the broker's consumer timeout runs while they wait here.
//!
//! A classic queue does not count deliveries, and puts a requeued message back in its old position. So a
//! delivery that has waited is **renewed**: just before the client gets it, it is requeued and delivered
//! again, with a fresh timeout.
//!
//! Other queue types are not renewed. A delivery from a subscription that has ended is **stranded**, and is
//! requeued after a while so that other consumers can have it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::balance::ReadTarget;
use super::channel_pool::ChannelPool;
use super::consumer::{Consumer, SubscriptionState};
use super::held::HeldDelivery;
use super::inbox::{Inbox, REQUEUE, SettleKind};
use crate::session::QueueType;
use crate::session::context::Context;
use crate::session::upstreams::ChannelId;

/// The most of a delivery's consumer timeout that may be spent waiting here.
pub(super) const HOLD_LIMIT: Duration = Duration::from_secs(1);
/// How often a held delivery is renewed if it would otherwise time out before any that the client has.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// If a count requested this long after a renewal arrives before the redelivery, the message has gone
/// elsewhere.
const RENEWAL_WAIT: Duration = Duration::from_millis(200);

impl Consumer {
    pub(super) fn requeue_held(
        &mut self,
        cx: &mut Context,
        pool: &mut ChannelPool,
        is_requeued: impl FnMut(&HeldDelivery) -> bool,
    ) {
        // A stream keeps its messages, and takes an acknowledgement only as credit.
        let kind = if self.is_stream() { SettleKind::Ack } else { REQUEUE };
        for held in self.held.take_where(is_requeued).into_iter().filter(HeldDelivery::is_unsettled)
        {
            self.note_settled(cx.now, held.subscription);
            pool.settle(cx, held.source, kind);
        }
    }

    /// Requeues the deliveries that have waited too long and whose subscription has ended, so that other
    /// consumers can have them.
    pub(super) fn requeue_stranded(
        &mut self,
        cx: &mut Context,
        pool: &mut ChannelPool,
        has_paused: bool,
    ) {
        let (is_classic, is_standby) = (self.queue_type() == QueueType::Classic, self.is_standby());
        let in_turn = self.held.in_turn().len();
        // For each channel: the first delivery to requeue, and how many in all. All later ones go too, so
        // that none overtakes it.
        let mut stranded = BTreeMap::<ChannelId, (u64, usize)>::new();
        for (place, held) in self.held.iter().enumerate() {
            // Where deliveries are counted, requeue a message only once, so that a race costs it at most
            // one attempt.
            let is_due =
                place >= in_turn || has_paused && (is_classic || !held.deliver.redelivered);
            let is_first = self.ended.contains_key(&held.subscription)
                && (is_standby || is_due && cx.now > held.at + HOLD_LIMIT);
            if is_first || stranded.contains_key(&held.source.0) {
                stranded.entry(held.source.0).or_insert((held.source.1, 0)).1 += 1;
            }
        }
        for (channel, (first, count)) in stranded {
            // Before RabbitMQ 4.3, a quorum queue with no delivery limit puts a nacked message at the back.
            // Closing the channel puts it at the front.
            if is_classic || cx.upstreams[channel.upstream].is_at_least((4, 3)) {
                let mut is_behind = false;
                self.requeue_held(cx, pool, |held| {
                    is_behind |= held.source == (channel, first);
                    is_behind && held.source.0 == channel
                });
            } else if pool.close_if_left_with(cx, channel, count) {
                self.handle_channel_closed(cx.now, channel);
            }
        }
    }

    /// Renews those of the first `count` held deliveries that arrived before `since`.
    fn renew(
        &mut self,
        cx: &mut Context,
        pool: &mut ChannelPool,
        inbox: &Inbox,
        (count, since): (usize, Duration),
    ) {
        if self.queue_type() != QueueType::Classic {
            return;
        }
        for held in self.held.iter_mut().take(count).filter(|it| it.at < since && it.is_unsettled())
        {
            // Without a prefetch limit, the message would have waited just as long in the client.
            let own = self.subscriptions.get_mut(&held.subscription).filter(|it| {
                it.state == SubscriptionState::Active
                    && (it.prefetch > 0 || inbox.shared_prefetch > 0)
                    && !cx.upstreams.is_stalled(it.channel.upstream)
            });
            if let Some(own) = own {
                own.unsettled -= 1;
                (held.at, held.is_renewing, self.needs_poll) = (cx.now, true, true);
                pool.settle(cx, held.source, REQUEUE);
            }
        }
    }

    /// Renews the deliveries that the client now has room for, if they have waited too long.
    pub(super) fn renew_next(&mut self, cx: &mut Context, pool: &mut ChannelPool, inbox: &Inbox) {
        if !self.consume.no_ack {
            let count = self.free_slots(inbox).min(self.held.in_turn().len());
            self.renew(cx, pool, inbox, (count, cx.now.saturating_sub(HOLD_LIMIT)));
        }
    }

    /// Renews the deliveries that have waited longer than any that the client has, and gives up the
    /// renewals that have failed.
    pub(super) fn advance_renewals(
        &mut self,
        cx: &mut Context,
        pool: &mut ChannelPool,
        inbox: &Inbox,
        targets: &[ReadTarget],
    ) {
        if self.queue_type() == QueueType::Unknown
            && self.held.iter().any(|held| cx.has_passed(held.at, RENEWAL_WAIT))
        {
            self.describe(cx);
        }
        let since = cx.now.saturating_sub(RENEWAL_INTERVAL).min(inbox.oldest().unwrap_or(cx.now));
        self.renew(cx, pool, inbox, (usize::MAX, since));
        let mut first = BTreeMap::new();
        for held in self.held.iter().filter(|held| held.is_renewing) {
            first.entry(held.subscription).or_insert((held.source.0.upstream, held.at));
        }
        for (subscription, (upstream, at)) in first {
            self.needs_poll = true;
            let has_failed = match targets.iter().any(|target| target.upstream == Some(upstream)) {
                true => self.count_since(cx, upstream, at + RENEWAL_WAIT).is_some(),
                // If a temporary queue is deleted with its connection, the edge has the only copy, so keep
                // it.
                false => !self.is_temporary(),
            };
            if has_failed {
                self.give_up_renewals(cx, pool, subscription);
            }
        }
    }

    /// Gives up a subscription's renewals. Its later deliveries are requeued too, so that none overtakes
    /// them.
    pub(super) fn give_up_renewals(
        &mut self,
        cx: &mut Context,
        pool: &mut ChannelPool,
        subscription: u64,
    ) {
        let mut is_behind = false;
        self.requeue_held(cx, pool, |held| {
            is_behind |= held.subscription == subscription && held.is_renewing;
            is_behind && held.subscription == subscription
        });
    }
}
