//! Gives held deliveries back to their brokers, whose consumer timeout runs while they wait here.
//!
//! A classic queue counts no deliveries, and puts a message back in its place. So one that has waited is
//! **renewed**: given back and delivered again, just before the client gets it, with its whole timeout.

use std::collections::BTreeMap;
use std::time::Duration;

use super::balance::Reach;
use super::channel_pool::ChannelPool;
use super::consumer::{Consumer, State};
use super::held::Held;
use super::inbox::{GIVE_BACK, Inbox, Verb};
use crate::session::QueueType;
use crate::session::context::Context;
use crate::session::upstreams::ChannelId;

/// The most that waiting here takes from a delivery's timeout.
pub(super) const HOLD_LIMIT: Duration = Duration::from_secs(1);
/// How often one is renewed that would time out before any of the client's own.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// After this long, a count that overtakes a renewal shows that the message has gone elsewhere.
const RENEWAL_WAIT: Duration = Duration::from_millis(200);

impl Consumer {
    pub(super) fn give_back(
        &mut self,
        cx: &mut Context,
        pool: &mut ChannelPool,
        is_given: impl FnMut(&Held) -> bool,
    ) {
        // A stream keeps its messages, and takes an acknowledgement only as credit.
        let verb = if self.is_stream() { Verb::Ack } else { GIVE_BACK };
        for held in self.held.take_where(is_given).into_iter().filter(Held::is_unsettled) {
            self.note_settled(cx.now, held.subscription);
            pool.answer(cx, held.source, verb);
        }
    }

    /// Lets other consumers have what has waited, and came by a subscription that has ended.
    pub(super) fn give_back_stranded(
        &mut self,
        cx: &mut Context,
        pool: &mut ChannelPool,
        has_paused: bool,
    ) {
        let (is_classic, is_standby) = (self.queue_type() == QueueType::Classic, self.is_standby());
        let in_turn = self.held.in_turn().len();
        // By channel: the first delivery that goes back, and how many do. None may overtake it.
        let mut stranded = BTreeMap::<ChannelId, (u64, usize)>::new();
        for (place, held) in self.held.iter().enumerate() {
            // Only once where that is counted, so that a race costs a message no more than one attempt.
            let is_due =
                place >= in_turn || has_paused && (is_classic || !held.deliver.redelivered);
            let is_first = self.ended.contains_key(&held.subscription)
                && (is_standby || is_due && cx.now > held.at + HOLD_LIMIT);
            if is_first || stranded.contains_key(&held.source.0) {
                stranded.entry(held.source.0).or_insert((held.source.1, 0)).1 += 1;
            }
        }
        for (channel, (first, count)) in stranded {
            // Before 4.3 a quorum queue with no delivery limit puts a nacked message last, but a closed
            // channel's first.
            if is_classic || cx.upstreams[channel.upstream].is_at_least((4, 3)) {
                let mut is_behind = false;
                self.give_back(cx, pool, |held| {
                    is_behind |= held.source == (channel, first);
                    is_behind && held.source.0 == channel
                });
            } else if pool.close_if_left_with(cx, channel, count) {
                self.handle_channel_closed(cx.now, channel);
            }
        }
    }

    /// Renews those of the first `count` that came before `since`.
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
            // Without a limit it would have waited as long in the client.
            let own = self.subscriptions.get_mut(&held.subscription).filter(|it| {
                it.state == State::Active
                    && (it.prefetch > 0 || inbox.shared_prefetch > 0)
                    && !cx.upstreams.is_stalled(it.channel.upstream)
            });
            if let Some(own) = own {
                own.unsettled -= 1;
                (held.at, held.is_renewing, self.needs_attention) = (cx.now, true, true);
                pool.answer(cx, held.source, GIVE_BACK);
            }
        }
    }

    /// Renews what the client has room for, if it has waited.
    pub(super) fn renew_next(&mut self, cx: &mut Context, pool: &mut ChannelPool, inbox: &Inbox) {
        if !self.consume.no_ack {
            let count = self.free_slots(inbox).min(self.held.in_turn().len());
            self.renew(cx, pool, inbox, (count, cx.now.saturating_sub(HOLD_LIMIT)));
        }
    }

    /// Renews what may wait for longer than any job takes, and gives up the renewals that have failed.
    pub(super) fn advance_renewals(
        &mut self,
        cx: &mut Context,
        pool: &mut ChannelPool,
        inbox: &Inbox,
        reaches: &[Reach],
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
            self.needs_attention = true;
            let has_failed = match reaches.iter().any(|reach| reach.upstream == Some(upstream)) {
                true => self.count_since(cx, upstream, at + RENEWAL_WAIT).is_some(),
                // If a temporary queue goes with its connection, the edge has the only copy.
                false => !self.is_temporary(),
            };
            if has_failed {
                self.give_up_renewals(cx, pool, subscription);
            }
        }
    }

    /// The subscription's later deliveries go back too, so that none overtakes them.
    pub(super) fn give_up_renewals(
        &mut self,
        cx: &mut Context,
        pool: &mut ChannelPool,
        subscription: u64,
    ) {
        let mut is_behind = false;
        self.give_back(cx, pool, |held| {
            is_behind |= held.subscription == subscription && held.is_renewing;
            is_behind && held.subscription == subscription
        });
    }
}
