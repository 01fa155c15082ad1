//! Chooses the upstream that takes each pair's messages, and decides when to fail over.
//!
//! The routes give the order of the clusters, but the session does not wait for new routes to act on what
//! it sees itself. When a broker sends `connection.blocked` or stops confirming, the session resets that
//! upstream, avoids the cluster for a while, and resends the unconfirmed messages to the next one. With
//! nowhere to go, it sends the client `connection.blocked`.
//!
//! A resend makes a duplicate if the broker was only slow, and adds to the load that slowed it. So late
//! confirms alone are not a failure: the broker must also be silent, be failing according to the control
//! plane, or confirm nothing for any client.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};
use amq_protocol::types::ShortString;

use super::{ChannelUse, Publisher};
use crate::Refusal;
use crate::session::backoff::RETRY_PAUSE;
use crate::session::context::Context;
use crate::session::declarations::DeclarationLog;
use crate::session::upstreams::UpstreamState;
use crate::session::{Action, Role, UpstreamId};

/// How long a cluster that has blocked or stalled is avoided at first. By then the routes have caught up,
/// if the control plane is running.
const SUSPECT_PAUSE: Duration = Duration::from_secs(2);
/// For this many confirm timeouts, a broker that still answers may confirm nothing for any client.
const STALL_TIMEOUTS: u32 = 5;
/// For this many confirm timeouts, one message may wait while the broker confirms others. Its upstream or
/// its queue is then taken to be stuck.
const STUCK_TIMEOUTS: u32 = 30;
/// With this much unconfirmed, in messages or in bytes, a broker may be too busy to answer.
const BACKLOG: (usize, usize) = (100, 256 << 10);
/// A broker that has confirmed promptly this many times in a row is not overloaded.
const PROMPT_CONFIRMS: usize = 100;
/// How many times a message may be resent only because its confirm is late.
const MAX_LATE_RESENDS: u32 = 3;

impl Publisher {
    /// Updates which leases are held. Returns whether any has been gained or lost.
    pub(in crate::session) fn handle_leases(
        &mut self,
        mut is_held: impl FnMut(&str, &str) -> bool,
    ) -> bool {
        let mut has_changed = false;
        for (pair, queue) in &mut self.outbox.queues {
            if let Some((cluster, was)) = &mut queue.lease {
                has_changed |= std::mem::replace(was, is_held(pair, cluster)) != *was;
            }
        }
        has_changed
    }

    pub(in crate::session) fn handle_routes(&mut self, cx: &mut Context) {
        self.enforce_grants(cx);
        self.outbox.reassign_unsent(cx);
        self.give_up_replies(cx);
    }

    /// Returns the upstreams that take new messages, one for each pair.
    pub(in crate::session) fn upstreams(&self) -> impl Iterator<Item = UpstreamId> {
        self.outbox.queues.values().filter_map(|queue| queue.upstream)
    }

    /// Whether messages wait for a single-active pair to open.
    pub(in crate::session) fn is_paused(&self, cx: &Context) -> bool {
        let mut queues = self.outbox.queues.iter();
        !self.outbox.unleased.is_empty()
            || queues.any(|(pair, queue)| {
                let lacks_lease = queue.lease.as_ref().is_some_and(|(_, is_held)| !is_held);
                !queue.unsent.is_empty() && (lacks_lease || cx.routes.publish_order(pair).is_none())
            })
    }

    /// Returns the clusters of `pair` that may be published to, the best first.
    fn candidates(&self, cx: &Context, pair: &str) -> Vec<String> {
        let Some(order) = cx.routes.publish_order(pair) else { return Vec::new() };
        let mut clusters = order.clusters.clone();
        let current = self.outbox.queues.get(pair).and_then(|queue| queue.upstream);
        let works = |id: &UpstreamId| {
            let at = self.progress.get(id).map_or(cx.upstreams[*id].since, |progress| progress.at);
            !cx.has_passed(at, cx.config.confirm_timeout)
        };
        if let Some(id) = current.filter(|id| cx.routes.overlay && !order.leased && works(id)) {
            clusters.insert(0, cx.upstreams[id].cluster.clone());
        }
        clusters
    }

    /// Decides whether a refused publish should be retried later, and if so backs off and returns true.
    ///
    /// A broker may refuse what the routes or the grants allow. It may not have the permissions yet, or a
    /// move that this edge has not heard of may have fenced it.
    pub(super) fn defer_refused(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        refusal: &Refusal,
    ) -> bool {
        let (pair, cluster) =
            (&cx.upstreams[upstream].pair, cx.upstreams[upstream].cluster.clone());
        let is_left = cx.routes.split.weights.get(pair) == Some(&0);
        if ![403, 404].contains(&refusal.code) || cx.routes.access.is_none() && !is_left {
            return false;
        }
        self.outbox.queues.entry(pair.clone()).or_default().backoff.add(cx.now, RETRY_PAUSE);
        self.suspect(cx, &cluster, &refusal.text);
        true
    }

    pub(super) fn is_suspect(&self, cx: &Context, cluster: &str) -> bool {
        self.suspects.get(cluster).is_some_and(|backoff| backoff.is_waiting(cx.now))
    }

    pub(super) fn is_usable(&self, cx: &Context, cluster: &str) -> bool {
        !self.is_suspect(cx, cluster)
            && (cx.upstreams.active(cluster, Role::Publishing).is_some()
                || cx.upstreams.endpoint(&cx.routes, cluster).is_some())
    }

    fn suspect(&mut self, cx: &mut Context, cluster: &str, detail: &str) {
        self.suspects.entry(cluster.to_owned()).or_default().add(cx.now, SUSPECT_PAUSE);
        let (cluster, detail) = (cluster.to_owned(), detail.to_owned());
        cx.out.actions.push_back(Action::ReportFailure { cluster, detail });
    }

    /// Whether a client with that many waiting `messages` may be keeping its broker too busy to answer. Under a
    /// memory limit, most of a backlog waits unread.
    fn has_backlog(&self, messages: usize) -> bool {
        messages >= BACKLOG.0 || self.size().1 >= BACKLOG.1 || self.has_unread
    }

    /// Whether the upstream's confirms are late for a reason other than load. While that is unclear, pings
    /// the broker and asks the control plane about it.
    pub(super) fn has_failed(&self, cx: &mut Context, id: UpstreamId) -> bool {
        let Some(progress) = self.progress.get(&id).filter(|it| it.unconfirmed > 0) else {
            return false;
        };
        let (upstream, timeout) = (&cx.upstreams[id], cx.config.confirm_timeout);
        let moved = progress.at.max(upstream.activity.written);
        let heard = moved.max(cx.upstreams.broker_heard(id));
        let is_loaded = self.has_backlog(progress.unconfirmed);
        let channels = self.channels.iter().filter(|(own, it)| {
            own.upstream == id && matches!(it.used_for, ChannelUse::Messages { .. })
        });
        let oldest = channels
            .filter_map(|(_, it)| self.outbox.messages.get(it.unconfirmed.values().next()?));
        let (sent, resends) = oldest.fold((progress.at, 0), |(sent, resends), message| {
            (sent.min(message.sent), resends.max(message.resends))
        });
        let cluster = cx.routes.cluster(&upstream.cluster);
        let is_failing = cluster.is_some_and(|it| it.is_failing(&upstream.endpoint));
        // A broker in a minority still answers, just like one with a busy queue. The control plane can tell
        // them apart, because the queue of its probe is not busy.
        let may_be_cut_off = !is_loaded && cluster.is_some_and(|it| it.endpoints.len() > 1);
        let doubted = upstream.activity.doubted;
        let is_doubted = may_be_cut_off && doubted > moved && !cx.has_passed(doubted, timeout / 2);
        let was_prompt = cx.config.leaves_prompt_brokers_sooner
            && !is_loaded
            && progress.prompt_confirms >= PROMPT_CONFIRMS;
        // Counted from the ping, so that a pause of the edge's own is not taken for the broker's.
        let ping = cx.upstreams.pinged_at(id).filter(|_| was_prompt);
        let is_late = cx.has_passed(heard, timeout * if is_loaded { STALL_TIMEOUTS } else { 1 })
            || ping.is_some_and(|at| at > heard && cx.has_passed(at, timeout * 3 / 8))
            || is_doubted && cx.has_passed(moved, timeout)
            || cx.has_passed(moved.max(upstream.activity.confirmed), timeout * STALL_TIMEOUTS)
            || cx.has_passed(moved, timeout * STUCK_TIMEOUTS)
            || !is_loaded
                && cx.has_passed(sent.max(upstream.activity.written), timeout * STUCK_TIMEOUTS);
        let has_failed =
            is_failing && cx.has_passed(sent, timeout) || is_late && resends < MAX_LATE_RESENDS;
        if !has_failed && may_be_cut_off && cx.has_passed(moved, timeout * 3 / 4) {
            let (cluster, endpoint) = (upstream.cluster.clone(), upstream.endpoint.clone());
            cx.out.actions.push_back(Action::CheckBroker { cluster, endpoint });
        }
        if !has_failed && cx.has_passed(heard, timeout / if was_prompt { 8 } else { 4 }) {
            let cluster = upstream.cluster.clone();
            let other =
                is_loaded.then(|| cx.upstreams.connect(&cx.routes, &cluster, Role::Consuming));
            other.flatten().into_iter().chain([id]).for_each(|id| cx.upstreams.ping(id));
        }
        has_failed
    }

    /// Aborts each publishing upstream that is blocked or has failed, if its messages have a better place
    /// to go. Also closes those that have finished retiring.
    pub(in crate::session) fn leave_upstreams(&mut self, cx: &mut Context) {
        self.follow_leases(cx);
        for id in
            cx.upstreams.ids(|it| it.role == Role::Publishing && it.state != UpstreamState::Closing)
        {
            if cx.upstreams[id].replacement.is_some() {
                cx.upstreams.retire(id);
                self.outbox.leave(id);
            }
            let is_retiring = cx.upstreams[id].state == UpstreamState::Retiring;
            if is_retiring && !self.is_sending(id) && !self.awaits_replies(cx, id) {
                cx.upstreams.close(id);
                continue;
            }
            let late =
                self.has_failed(cx, id).then(|| "the broker does not confirm publishes".to_owned());
            let upstream = &cx.upstreams[id];
            let Some(detail) = upstream.blocked.clone().or(late) else { continue };
            let (cluster, is_blocked) = (upstream.cluster.clone(), upstream.blocked.is_some());
            let has_brokers = cx.routes.cluster(&cluster).is_some_and(|it| it.endpoints.len() > 1);
            let since = self.progress.get(&id).map_or(cx.now, |progress| progress.at);
            let others = self.candidates(cx, &upstream.pair);
            if others.iter().any(|other| *other != cluster && self.is_usable(cx, other)) {
                self.suspect(cx, &cluster, &detail);
            } else if is_retiring
                || cx.routes.cluster(&cluster).is_some_and(|it| it.endpoints.is_empty())
                || !is_blocked
                    && has_brokers
                    && cx.has_passed(since, cx.config.confirm_timeout * STALL_TIMEOUTS)
            {
                cx.upstreams.avoid(id, &detail);
            } else {
                continue;
            }
            cx.upstreams.abort(id);
        }
    }

    /// Whether the upstream has unconfirmed messages.
    pub(in crate::session) fn is_sending(&self, upstream: UpstreamId) -> bool {
        self.progress.get(&upstream).is_some_and(|progress| progress.unconfirmed > 0)
    }

    /// Records which cluster each single-active pair needs a lease for. A paused pair keeps its last lease,
    /// which is no longer renewed.
    fn follow_leases(&mut self, cx: &Context) {
        self.outbox.queues.retain(|pair, queue| {
            !queue.unsent.is_empty()
                || cx.upstreams.iter().any(|(_, upstream)| upstream.pair == *pair)
                || cx.routes.clusters.iter().any(|cluster| cluster.pair == *pair)
        });
        for (pair, queue) in &mut self.outbox.queues {
            let Some(order) = cx.routes.publish_order(pair) else { continue };
            let open = order.clusters.first().filter(|_| order.leased);
            if queue.lease.as_ref().map(|(cluster, _)| cluster) != open {
                queue.lease = open.map(|open| (open.clone(), false));
            }
        }
    }

    /// Passes on the held confirms whose cluster is leased again. Resends the messages whose cluster is no
    /// longer the open one.
    fn release_unleased(&mut self, cx: &mut Context) {
        for (id, (pair, cluster)) in self.outbox.unleased.clone() {
            let queue = self.outbox.queues.get(&pair);
            if queue.is_some_and(|queue| queue.permits(&cluster)) {
                self.outbox.unleased.remove(&id);
                self.finish_or_copy(cx, id, &cluster, true);
            } else if queue
                .and_then(|it| it.lease.as_ref())
                .is_none_or(|(open, _)| *open != cluster)
            {
                self.outbox.unleased.remove(&id);
                self.outbox.messages.entry(id).and_modify(|own| _ = own.taken_by.insert(cluster));
                self.outbox.enqueue(cx, id);
                cx.out.counters.resent += 1;
            }
        }
    }

    /// Returns the cluster's publishing upstream, if it is open and the cluster has the client's
    /// declarations.
    pub(super) fn ready_upstream(
        cx: &Context,
        log: &DeclarationLog,
        cluster: &str,
    ) -> Option<UpstreamId> {
        let id = cx.upstreams.active(cluster, Role::Publishing)?;
        (cx.upstreams[id].is_open() && log.is_applied(cx, cluster)).then_some(id)
    }

    /// Chooses each pair's upstream, and sends the waiting messages.
    pub(in crate::session) fn route(&mut self, cx: &mut Context, log: &DeclarationLog) {
        self.follow_leases(cx);
        self.release_unleased(cx);
        // A message that is to be resent may have created a pair's queue, which needs its lease recorded.
        self.follow_leases(cx);
        for pair in Vec::from_iter(self.outbox.queues.keys().cloned()) {
            self.choose_upstream(cx, log, &pair);
        }
        self.advance_all_unqueued(cx, log);
        self.dispatch(cx);
        let mut spills = false;
        for queue in self.outbox.queues.values_mut() {
            let is_waiting =
                !queue.unsent.is_empty() && !queue.is_behind && queue.awaits_copies.is_none();
            queue.stuck_since = is_waiting.then(|| queue.stuck_since.unwrap_or(cx.now));
            let upstream = queue.upstream.map(|id| &cx.upstreams[id]);
            let is_blocked = upstream.is_some_and(|it| it.blocked.is_some());
            let flows = !is_blocked && upstream.is_some_and(|it| queue.permits(&it.cluster));
            let is_stuck = queue
                .stuck_since
                .is_some_and(|since| cx.has_passed(since, cx.config.confirm_timeout * 2));
            let is_spilling = !flows && (queue.is_spilling || is_stuck || is_blocked);
            spills |= std::mem::replace(&mut queue.is_spilling, is_spilling) != is_spilling;
        }
        if spills {
            self.outbox.reassign_unsent(cx);
        }
        self.send_copies(cx, log);
        // Sending messages to a broker does not show that it will accept them, so that alone does not
        // unblock the client.
        let reason = self.block_reason(cx);
        if reason.is_some() || self.outbox.is_empty() {
            self.set_blocked(cx, reason);
        }
    }

    /// Whether messages that have had no upstream since `since` should stop waiting for `cluster`. With a
    /// backlog they wait longer, because load slows a login just as it slows a confirm.
    fn is_too_slow(&self, cx: &mut Context, cluster: &str, since: Duration) -> bool {
        let timeout = cx.config.confirm_timeout;
        let opening = cx.upstreams.active(cluster, Role::Publishing).filter(|id| {
            let endpoint = &cx.upstreams[*id].endpoint;
            cx.routes.cluster(cluster).is_some_and(|it| !it.is_failing(endpoint))
        });
        let Some(id) = opening.filter(|_| self.has_backlog(self.size().0)) else {
            // The load may be other clients'. While the broker answers them, only the login's own limit counts.
            let upstream = opening.map(|id| &cx.upstreams[id]);
            let moved = upstream.map(|it| if it.is_open() { it.since } else { it.activity.heard });
            return cx.has_passed(since.max(moved.unwrap_or_default()), timeout);
        };
        let heard = since.max(cx.upstreams.broker_heard(id));
        if cx.has_passed(heard, timeout)
            && let Some(other) = cx.upstreams.active(cluster, Role::Consuming)
        {
            cx.upstreams.ping(other);
        }
        cx.has_passed(heard, timeout * STALL_TIMEOUTS)
            || cx.has_passed(since, timeout * STUCK_TIMEOUTS)
    }

    /// Whether a message on a new upstream could overtake one on the upstream that it replaces.
    fn is_finishing_on(&self, cx: &Context, cluster: &str) -> bool {
        cx.upstreams.iter().any(|(id, it)| {
            it.cluster == cluster && cx.upstreams.is_retiring_by_plan(id) && self.is_sending(id)
        })
    }

    fn choose_upstream(&mut self, cx: &mut Context, log: &DeclarationLog, pair: &str) {
        let (candidates, queue) = (self.candidates(cx, pair), &self.outbox.queues[pair]);
        let last = candidates.iter().find(|cluster| queue.last_cluster.as_ref() == Some(cluster));
        let mut usable: Vec<&String> =
            candidates.iter().filter(|it| self.is_usable(cx, it)).collect();
        // Prefer a cluster that has all the client's declarations. One that lacks a queue would drop its
        // messages.
        usable.sort_by_key(|cluster| log.is_refused_by(cluster));
        let gives_up = usable.len() > 1
            && queue.stuck_since.is_some_and(|since| self.is_too_slow(cx, usable[0], since));
        if gives_up {
            self.suspect(cx, usable.remove(0), "the cluster does not answer");
        }
        // With no usable cluster, a suspect one is as good as any.
        let wanted = usable.first().copied().or(last).or(candidates.first());
        // Connect to the fallback too, so that a failover does not wait for a login.
        let fallback = usable.get(1).copied().filter(|_| !cx.short_life.is_active());
        for cluster in wanted.into_iter().chain(fallback) {
            cx.upstreams.connect(&cx.routes, cluster, Role::Publishing);
        }
        // The old upstream stays in use until the new one is ready.
        let meanwhile = last.filter(|last| usable.contains(last) && !log.is_refused_by(last));
        let mut choices = wanted.into_iter().chain(meanwhile);
        let ready = choices.find_map(|it| Some((Self::ready_upstream(cx, log, it)?, it)));
        let is_behind = ready.is_some_and(|(_, cluster)| self.is_finishing_on(cx, cluster));
        let queue = self.outbox.queues.get_mut(pair).expect("it was there above");
        queue.upstream = ready.map(|(id, _)| id).filter(|_| !is_behind);
        queue.is_behind = is_behind;
        queue.stuck_since.take_if(|_| gives_up);
        if let Some((_, cluster)) = ready {
            let before = queue.last_cluster.replace(cluster.clone());
            if before.as_ref().or(candidates.first()) != Some(cluster) {
                queue.moved_at = Some(cx.now);
            }
        }
    }

    /// Stops publishing to each cluster that has not yet answered for a new declaration. Without the queue,
    /// it would confirm the next message and drop it.
    pub(in crate::session) fn handle_declared(&mut self, cx: &Context, log: &DeclarationLog) {
        for queue in self.outbox.queues.values_mut() {
            queue.upstream.take_if(|id| !log.is_applied(cx, &cx.upstreams[*id].cluster));
        }
    }

    /// Returns why the client's messages cannot flow, if they cannot.
    pub(super) fn block_reason(&self, cx: &Context) -> Option<String> {
        let alarm = self.upstreams().find_map(|id| cx.upstreams[id].blocked.clone());
        let waiting = self.outbox.queues.values().filter(|queue| !queue.unsent.is_empty());
        let is_stuck = waiting
            .filter_map(|queue| queue.stuck_since)
            .any(|since| self.is_blocked || cx.has_passed(since, cx.config.confirm_timeout * 2));
        let is_stuck = is_stuck || self.has_unread && cx.routes.has_nowhere_to_publish();
        let stopped = || {
            let access = cx.routes.access.as_ref()?;
            let mut topics = self.outbox.throttled.keys();
            let topic = topics.find(|it| access.topics.get(*it).is_some_and(|it| it.is_stopped))?;
            Some(format!("application '{}' is stopped on exchange '{topic}'", access.application))
        };
        let uncopied = || {
            let held = self.outbox.queues.values().find_map(|queue| queue.awaits_copies.as_ref());
            Some(format!(
                "no copy can be made for a strict queue: {}",
                held.or(self.copier.stuck_on())?
            ))
        };
        alarm.or(is_stuck.then(|| cx.routes.reason.clone())).or_else(stopped).or_else(uncopied)
    }

    /// Sends the client `connection.blocked` or `connection.unblocked` when that state changes, as a broker
    /// would.
    pub(super) fn set_blocked(&mut self, cx: &mut Context, reason: Option<String>) {
        use connection::AMQPMethod::{Blocked, Unblocked};

        let has_changed =
            std::mem::replace(&mut self.is_blocked, reason.is_some()) != reason.is_some();
        if has_changed && cx.config.notify_blocked {
            let method = match reason {
                Some(reason) => {
                    Blocked(connection::Blocked { reason: ShortString::truncated(reason) })
                }
                None => Unblocked(connection::Unblocked {}),
            };
            cx.out.send_method(0, AMQPClass::Connection(method));
        }
    }
}
