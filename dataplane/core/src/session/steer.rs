//! Chooses the leg that takes the client's messages: by the directions, and by what it sees itself.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};
use amq_protocol::types::ShortString;

use super::lanes::Job;
use super::legs::{Leg, State};
use super::memory::RETRY_PAUSE;
use super::{Action, LegId, Role, Session};
use crate::Refusal;

/// How long a cluster that has blocked or stalled is passed over at first. The directions have
/// caught up by then, if there is a control plane.
const SUSPICION: Duration = Duration::from_secs(2);

impl Session {
    /// Says, for each single-active pair that it publishes to, whether the lease on its open cluster is
    /// held. Call it before each batch of frames.
    pub fn set_leased(&mut self, mut is_held: impl FnMut(&str, &str) -> bool) {
        let mut has_changed = false;
        for (pair, track) in &mut self.outbox.tracks {
            if let Some((cluster, was)) = &mut track.lease {
                has_changed |= std::mem::replace(was, is_held(pair, cluster)) != *was;
            }
        }
        if has_changed {
            self.tick();
        }
    }

    /// The clusters that take its messages, one for each pair.
    pub fn publishes_to(&self) -> impl Iterator<Item = &str> {
        let legs = self.outbox.tracks.values().filter_map(|track| self.legs.get(&track.route?));
        legs.map(|leg| leg.cluster.as_str())
    }

    /// The messages that no broker has confirmed yet.
    pub fn unconfirmed(&self) -> usize {
        self.outbox.size().0
    }

    /// The clusters of `pair` that it may publish to, the best first.
    fn candidates(&self, pair: &str) -> Vec<String> {
        let Some(way) = self.course.way(pair) else { return Vec::new() };
        let mut clusters = way.clusters.clone();
        let current = self.outbox.tracks.get(pair).and_then(|track| self.legs.get(&track.route?));
        if let Some(leg) = current.filter(|leg| {
            self.course.overlay && !way.leased && self.now < leg.progress + self.terms.patience
        }) {
            clusters.insert(0, leg.cluster.clone());
        }
        clusters
    }

    /// A paused pair keeps the lease that it had, which is no longer renewed.
    fn follow_leases(&mut self) {
        let course = &self.course;
        let has_leg = |pair: &str| self.legs.values().any(|leg| leg.pair == pair);
        self.outbox.tracks.retain(|pair, track| {
            !track.unsent.is_empty()
                || has_leg(pair)
                || course.places.iter().any(|place| place.pair == *pair)
        });
        for (pair, track) in &mut self.outbox.tracks {
            let Some(way) = course.way(pair) else { continue };
            let open = way.clusters.first().filter(|_| way.leased);
            if track.lease.as_ref().map(|(cluster, _)| cluster) != open {
                track.lease = open.map(|open| (open.clone(), false));
            }
        }
    }

    /// A broker has refused a publish that the directions or the grants allow. It may not have its
    /// permissions yet, or be fenced by a move that this edge has not heard of.
    pub(super) fn put_off(&mut self, leg: LegId, refusal: &Refusal) -> bool {
        let Some(Leg { pair, cluster, .. }) = self.legs.get(&leg) else { return false };
        let is_left = self.course.split.weights.get(pair) == Some(&0);
        if ![403, 404].contains(&refusal.code) || self.course.access.is_none() && !is_left {
            return false;
        }
        let (pair, cluster) = (pair.clone(), cluster.clone());
        self.outbox.tracks.entry(pair).or_default().rest.add(self.now, RETRY_PAUSE);
        self.suspect(&cluster, &refusal.text);
        true
    }

    pub(super) fn is_suspect(&self, cluster: &str) -> bool {
        self.outbox.suspects.get(cluster).is_some_and(|penalty| penalty.holds(self.now))
    }

    pub(super) fn is_usable(&self, cluster: &str) -> bool {
        !self.is_suspect(cluster)
            && (self.leg(cluster, Role::Publishing).is_some() || self.endpoint(cluster).is_some())
    }

    fn suspect(&mut self, cluster: &str, detail: &str) {
        self.outbox.suspects.entry(cluster.to_owned()).or_default().add(self.now, SUSPICION);
        self.actions
            .push(Action::Trouble { cluster: cluster.to_owned(), detail: detail.to_owned() });
    }

    /// Gives up each leg that is blocked or does not confirm, if its messages have a better place.
    fn leave_troubled(&mut self) {
        for id in self.leg_ids() {
            let Some(leg) = self
                .legs
                .get(&id)
                .filter(|leg| leg.role == Role::Publishing && leg.state != State::Closing)
            else {
                continue;
            };
            let silent_for = if leg.unconfirmed > 0 {
                self.now.saturating_sub(leg.progress)
            } else {
                Duration::ZERO
            };
            // One queue may stall while the others on the leg confirm.
            let mut oldest = leg
                .lanes
                .values()
                .filter(|lane| matches!(lane.job, Job::Publish(..)))
                .filter_map(|lane| self.outbox.messages.get(lane.sent.1.values().next()?));
            let is_overtaken =
                oldest.any(|message| message.sent + self.terms.patience * 3 <= leg.confirmed_up_to);
            let is_late = silent_for >= self.terms.patience || is_overtaken;
            let Some(detail) =
                leg.blocked.clone().or(is_late.then(|| "it does not confirm".to_owned()))
            else {
                continue;
            };
            let (cluster, is_blocked, is_retiring) =
                (leg.cluster.clone(), leg.blocked.is_some(), leg.state == State::Retiring);
            let has_brokers =
                self.course.place(&cluster).is_some_and(|place| place.endpoints.len() > 1);
            if self
                .candidates(&leg.pair)
                .iter()
                .any(|other| *other != cluster && self.is_usable(other))
            {
                self.suspect(&cluster, &detail);
            } else if is_retiring
                || !is_blocked && has_brokers && silent_for >= self.terms.patience * 5
            {
                self.shun(id, &detail);
            } else {
                continue;
            }
            self.drop_leg(id);
        }
    }

    pub(super) fn ready_leg(&self, cluster: &str) -> Option<LegId> {
        let (id, leg) = self.leg(cluster, Role::Publishing)?;
        (leg.is_open && self.has_declarations(cluster)).then_some(id)
    }

    pub(super) fn steer(&mut self) {
        self.reap();
        self.follow_leases();
        self.release_unleased();
        self.leave_troubled();
        self.choose_legs();
        self.pump();
        let (now, mut spills) = (self.now, false);
        for track in self.outbox.tracks.values_mut() {
            let since = track.stuck_since.unwrap_or(now);
            track.stuck_since = (!track.unsent.is_empty()).then_some(since);
            let leg = track.route.and_then(|id| self.legs.get(&id));
            let flows = leg.is_some_and(|leg| leg.blocked.is_none() && track.permits(&leg.cluster));
            let is_stuck =
                track.stuck_since.is_some_and(|since| now >= since + self.terms.patience * 2);
            let is_spilling = !flows
                && (track.is_spilling || is_stuck || leg.is_some_and(|leg| leg.blocked.is_some()));
            spills |= std::mem::replace(&mut track.is_spilling, is_spilling) != is_spilling;
        }
        if spills {
            self.sort_unsent();
        }
        self.tell_if_blocked();
    }

    fn choose_legs(&mut self) {
        // A message that was taken back may have begun a track.
        self.follow_leases();
        for pair in self.outbox.tracks.keys().cloned().collect::<Vec<_>>() {
            self.choose_leg(&pair);
        }
    }

    fn choose_leg(&mut self, pair: &str) {
        let candidates = self.candidates(pair);
        let Some(track) = self.outbox.tracks.get(pair) else { return };
        let last = candidates.iter().find(|cluster| track.last_cluster.as_ref() == Some(cluster));
        let is_slow =
            track.stuck_since.is_some_and(|since| self.now >= since + self.terms.patience);
        let mut usable: Vec<&String> =
            candidates.iter().filter(|cluster| self.is_usable(cluster)).collect();
        let gives_up = is_slow && usable.len() > 1;
        if gives_up {
            self.suspect(usable.remove(0), "it does not answer");
        }
        // With nothing better, a suspect is as good as any.
        let wanted = usable.first().copied().or(last).or(candidates.first());
        // The next is connected too, so that a failover does not wait for a login.
        for cluster in wanted.into_iter().chain(usable.get(1).copied()) {
            self.connect(cluster, Role::Publishing);
        }
        // The old leg goes on until the new one is ready.
        let meanwhile = last.filter(|last| usable.contains(last));
        let ready = wanted
            .into_iter()
            .chain(meanwhile)
            .find_map(|cluster| Some((self.ready_leg(cluster)?, cluster)));
        let Some(track) = self.outbox.tracks.get_mut(pair) else { return };
        track.route = ready.map(|(leg, _)| leg);
        track.stuck_since.take_if(|_| gives_up);
        if let Some((_, cluster)) = ready {
            track.last_cluster = Some(cluster.clone());
        }
    }

    pub(super) fn block_reason(&self) -> Option<String> {
        let tracks = || self.outbox.tracks.values();
        let alarm = tracks().find_map(|track| self.legs.get(&track.route?)?.blocked.clone());
        let is_stuck = tracks()
            .filter(|track| !track.unsent.is_empty())
            .filter_map(|track| track.stuck_since)
            .any(|since| self.outbox.is_blocked || self.now >= since + self.terms.patience * 2);
        alarm.or(is_stuck.then(|| self.course.reason.clone())).or_else(|| self.stop_reason())
    }

    /// With nowhere to go, the client is blocked as a broker would block it.
    fn tell_if_blocked(&mut self) {
        let reason = self.block_reason();
        // That a broker has been sent the messages does not show that it will take them.
        if reason.is_some() || self.outbox.is_empty() {
            self.set_blocked(reason);
        }
    }

    pub(super) fn set_blocked(&mut self, reason: Option<String>) {
        use connection::AMQPMethod::{Blocked, Unblocked};

        if std::mem::replace(&mut self.outbox.is_blocked, reason.is_some()) != reason.is_some()
            && self.terms.notify_blocked
        {
            let method = match reason {
                Some(reason) => {
                    Blocked(connection::Blocked { reason: ShortString::truncated(reason) })
                }
                None => Unblocked(connection::Unblocked {}),
            };
            self.tell(0, AMQPClass::Connection(method));
        }
    }
}
