//! Chooses the leg that takes the client's messages: by the directions, and by what it sees itself.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};
use amq_protocol::types::ShortString;

use super::legs::State;
use super::{Action, LegId, Role, Session};

/// How long a cluster that has blocked or stalled is passed over at first. The directions have
/// caught up by then, if there is a control plane.
const SUSPICION: Duration = Duration::from_secs(2);

impl Session {
    /// The single-active pair that it publishes to, and the cluster for which it needs the lease.
    pub fn needs_lease(&self) -> Option<(&str, &str)> {
        self.outbox.lease.as_ref().map(|(pair, cluster, _)| (pair.as_str(), cluster.as_str()))
    }

    /// Says whether that lease is held. Call it before each batch of frames.
    pub fn set_leased(&mut self, is_held: bool) {
        if self
            .outbox
            .lease
            .as_mut()
            .is_some_and(|(.., was)| std::mem::replace(was, is_held) != is_held)
        {
            self.tick();
        }
    }

    /// The cluster that takes its messages.
    pub fn publishes_to(&self) -> Option<&str> {
        self.legs.get(&self.outbox.route?).map(|leg| leg.cluster.as_str())
    }

    /// The messages that no broker has confirmed yet.
    pub fn unconfirmed(&self) -> usize {
        self.outbox.size().0
    }

    /// The clusters that it may publish to, the best first.
    fn candidates(&mut self) -> Vec<String> {
        let way = self.course.way(self.terms.lot).filter(|way| !way.clusters.is_empty());
        let Some(way) = way else { return Vec::new() };
        let mut clusters = way.clusters.clone();
        let lease = clusters
            .first()
            .filter(|_| way.leased)
            .map(|open| (way.pair.clone(), open.clone(), false));
        if self.needs_lease()
            != lease.as_ref().map(|(pair, open, _)| (pair.as_str(), open.as_str()))
        {
            self.outbox.lease = lease;
        }
        let current = self.outbox.route.and_then(|id| self.legs.get(&id));
        if let Some(leg) = current.filter(|leg| {
            self.course.overlay && !way.leased && self.now < leg.progress + self.terms.patience
        }) {
            clusters.insert(0, leg.cluster.clone());
        }
        clusters
    }

    fn is_usable(&self, cluster: &str) -> bool {
        let is_suspect =
            self.outbox.suspects.get(cluster).is_some_and(|penalty| penalty.holds(self.now));
        !is_suspect
            && (self.leg(cluster, Role::Publishing).is_some() || self.endpoint(cluster).is_some())
    }

    fn suspect(&mut self, cluster: &str, detail: &str) {
        self.outbox.suspects.entry(cluster.to_owned()).or_default().add(self.now, SUSPICION);
        self.actions
            .push(Action::Trouble { cluster: cluster.to_owned(), detail: detail.to_owned() });
    }

    /// Gives up each leg that is blocked or does not confirm, if its messages have a better place.
    fn leave_troubled(&mut self, candidates: &[String]) {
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
            let is_late = silent_for >= self.terms.patience;
            let Some(detail) =
                leg.blocked.clone().or(is_late.then(|| "it does not confirm".to_owned()))
            else {
                continue;
            };
            let (cluster, is_blocked, is_retiring) =
                (leg.cluster.clone(), leg.blocked.is_some(), leg.state == State::Retiring);
            let has_brokers =
                self.course.place(&cluster).is_some_and(|place| place.endpoints.len() > 1);
            if candidates.iter().any(|other| *other != cluster && self.is_usable(other)) {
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

    fn ready_leg(&self, cluster: &str) -> Option<LegId> {
        let (id, leg) = self.leg(cluster, Role::Publishing)?;
        (leg.is_open && self.has_declarations(cluster)).then_some(id)
    }

    pub(super) fn steer(&mut self) {
        self.reap();
        let candidates = self.candidates();
        self.release_unleased();
        self.leave_troubled(&candidates);
        if self.outbox.is_empty() && self.outbox.last_cluster.is_none() {
            return;
        }
        let mut usable: Vec<&String> =
            candidates.iter().filter(|cluster| self.is_usable(cluster)).collect();
        if let [slow, _, ..] = usable[..]
            && self.outbox.stuck_since.is_some_and(|since| self.now >= since + self.terms.patience)
        {
            self.suspect(slow, "it does not answer");
            self.outbox.stuck_since = None;
            usable.remove(0);
        }
        // With nothing better, a suspect is as good as any.
        let last =
            candidates.iter().find(|cluster| self.outbox.last_cluster.as_ref() == Some(cluster));
        let wanted = usable.first().copied().or(last).or(candidates.first());
        wanted.into_iter().for_each(|cluster| _ = self.connect(cluster, Role::Publishing));
        // The old leg goes on until the new one is ready.
        let meanwhile = last.filter(|last| usable.contains(last));
        self.outbox.route =
            wanted.into_iter().chain(meanwhile).find_map(|cluster| self.ready_leg(cluster));
        if let Some(cluster) = self.publishes_to() {
            self.outbox.last_cluster = Some(cluster.to_owned());
        }
        self.pump();
        let since = self.outbox.stuck_since.unwrap_or(self.now);
        self.outbox.stuck_since = self.outbox.has_unsent().then_some(since);
        self.tell_if_blocked();
    }

    /// With nowhere to go, the client is blocked as a broker would block it.
    fn tell_if_blocked(&mut self) {
        let alarm = self.outbox.route.and_then(|id| self.legs.get(&id)?.blocked.clone());
        let is_stuck = self.outbox.stuck_since.is_some_and(|since| {
            self.outbox.is_blocked || self.now >= since + self.terms.patience * 2
        });
        let reason = alarm.or(is_stuck.then(|| self.course.reason.clone()));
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
