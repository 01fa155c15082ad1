//! A session's connections to brokers: making them, and what their loss means.

use std::collections::BTreeMap;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};

use super::ending::Phase;
use super::lanes::{Job, Lane};
use super::{Action, LegId, Role, Session};
use crate::{Frame, Place, Refusal};

/// Keeps something from being tried for a time that doubles with each failure in a row.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Penalty {
    until: Duration,
    strikes: u32,
}

impl Penalty {
    pub(super) fn add(&mut self, now: Duration, first: Duration) {
        self.until = now + first * (1 << self.strikes.min(4));
        self.strikes = self.strikes.saturating_add(1);
    }

    pub(super) fn holds(&self, now: Duration) -> bool {
        now < self.until
    }
}

/// The first pause before a broker is tried again.
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Wanted,
    /// It gets no more messages, and is closed when it has confirmed those that it has.
    Retiring,
    Closing,
}

#[derive(Debug)]
pub(super) struct Leg {
    pub(super) cluster: String,
    pub(super) pair: String,
    pub(super) endpoint: String,
    pub(super) role: Role,
    pub(super) state: State,
    pub(super) is_open: bool,
    /// When it was begun, or opened.
    pub(super) since: Duration,
    pub(super) lanes: BTreeMap<u16, Lane>,
    /// The lane that does each job now.
    pub(super) jobs: BTreeMap<Job, u16>,
    /// Keep a declaration, and a consumer, that it has refused from being tried again at once.
    pub(super) rest: Penalty,
    pub(super) consumer_rest: Penalty,
    /// The broker's reason, while it is blocked.
    pub(super) blocked: Option<String>,
    /// The messages that it has yet to confirm.
    pub(super) unconfirmed: usize,
    /// When it last confirmed one, or was given one with none before it.
    pub(super) progress: Duration,
    /// When the newest message that it has confirmed was sent.
    pub(super) confirmed_up_to: Duration,
}

impl Session {
    pub(super) fn leg_ids(&self) -> Vec<LegId> {
        self.legs.keys().copied().collect()
    }

    pub(super) fn leg(&self, cluster: &str, role: Role) -> Option<(LegId, &Leg)> {
        let mut wanted = self.legs.iter().filter(|(_, leg)| leg.state == State::Wanted);
        wanted
            .find(|(_, leg)| leg.role == role && leg.cluster == cluster)
            .map(|(id, leg)| (*id, leg))
    }

    /// The clusters that it is connected to in that role.
    pub fn clusters(&self, role: Role) -> impl Iterator<Item = &str> {
        let legs = self.legs.values().filter(move |leg| leg.role == role && leg.is_open);
        legs.map(|leg| leg.cluster.as_str())
    }

    pub(super) fn endpoint(&self, cluster: &str) -> Option<&String> {
        let endpoints = &self.course.place(cluster)?.endpoints;
        let first = (self.terms.lot >> 32).checked_rem(endpoints.len() as u64)? as usize;
        let mut all = endpoints[first..].iter().chain(&endpoints[..first]);
        all.find(|endpoint| {
            !self.failed.get(*endpoint).is_some_and(|penalty| penalty.holds(self.now))
        })
    }

    /// The cluster's leg in that role, which is begun if there is none and a broker can be tried.
    pub(super) fn connect(&mut self, cluster: &str, role: Role) -> Option<LegId> {
        if let Some((id, _)) = self.leg(cluster, role) {
            return Some(id);
        }
        let (endpoint, id) = (self.endpoint(cluster)?.clone(), self.next_serial());
        let pair = self.course.place(cluster)?.pair.clone();
        self.actions.push(Action::Connect {
            leg: id,
            cluster: cluster.to_owned(),
            endpoint: endpoint.clone(),
            role,
        });
        let leg = Leg {
            cluster: cluster.to_owned(),
            pair,
            confirmed_up_to: Duration::ZERO,
            endpoint,
            role,
            state: State::Wanted,
            is_open: false,
            since: self.now,
            lanes: BTreeMap::new(),
            jobs: BTreeMap::new(),
            rest: Penalty::default(),
            consumer_rest: Penalty::default(),
            blocked: None,
            unconfirmed: 0,
            progress: self.now,
        };
        self.legs.insert(id, leg);
        Some(id)
    }

    pub(super) fn connect_everywhere(&mut self) {
        let (course, queues) = (&self.course, &self.queues);
        let is_needed = |place: &&Place| match course.access {
            Some(_) => queues.iter().any(|queue| course.has_queue(place, queue)),
            None => self.everywhere,
        };
        let needed: Vec<String> =
            course.places.iter().filter(is_needed).map(|place| place.name.clone()).collect();
        for cluster in needed {
            // The old connection must let go of its exclusive queues first.
            let mut closing = self.legs.values().filter(|leg| leg.state == State::Closing);
            if !closing.any(|leg| leg.cluster == cluster && leg.role == Role::Consuming) {
                self.connect(&cluster, Role::Consuming);
            }
        }
    }

    /// A broker of that `version` has let the leg in.
    pub fn leg_opened(&mut self, id: LegId, version: &str) {
        let Some(leg) = self.legs.get_mut(&id) else { return };
        self.priorities.note_version(&leg.cluster, version);
        self.timeouts.note_version(&leg.cluster, version);
        (leg.is_open, leg.since) = (true, self.now);
        self.let_in();
        self.tick();
    }

    /// The leg has ended, or could not be made. `refusal` is the broker's, if it gave one.
    pub fn leg_lost(&mut self, id: LegId, detail: &str, refusal: Option<Refusal>) {
        let Some(leg) = self.legs.get(&id) else { return };
        if leg.state != State::Closing {
            let is_last = self.legs.values().all(|other| !other.is_open);
            // A broker that is stopping or has crashed says nothing about the client.
            let refusal = refusal.filter(|refusal| ![320, 541].contains(&refusal.code));
            let is_offence = refusal.is_some() && leg.is_open;
            let verdict = refusal.filter(|_| match leg.is_open {
                true => leg.role == Role::Publishing || self.is_asked(id),
                // A key has been verified, and the cluster may yet get its user.
                false => is_last && self.course.access.is_none(),
            });
            // Anyone may close a connection that has worked. Only the next attempt shows more.
            if leg.is_open && self.now >= leg.since + self.terms.patience {
                self.failed.remove(&leg.endpoint);
            } else {
                self.shun(id, detail);
            }
            if let Some(refusal) = verdict {
                // Whatever the broker took offence at must not be sent again.
                self.abort(refusal);
            }
            if is_offence {
                self.excuse_recall(id);
            }
        }
        self.drop_leg(id);
        self.tick();
    }

    /// Keeps the leg's broker from being tried for a while, and reports it.
    pub(super) fn shun(&mut self, id: LegId, detail: &str) {
        let Some(leg) = self.legs.get(&id) else { return };
        self.failed.entry(leg.endpoint.clone()).or_default().add(self.now, RECONNECT_PAUSE);
        self.actions
            .push(Action::Trouble { cluster: leg.cluster.clone(), detail: detail.to_owned() });
    }

    /// Takes a frame from a broker.
    pub fn from_leg(&mut self, id: LegId, frame: Frame) {
        use connection::AMQPMethod::{Blocked, Unblocked};

        let Some(leg) = self.legs.get_mut(&id).filter(|leg| leg.state != State::Closing) else {
            return;
        };
        match frame.method {
            AMQPClass::Connection(Blocked(blocked)) => leg.blocked = Some(blocked.reason.into()),
            AMQPClass::Connection(Unblocked(_)) => (leg.blocked, leg.progress) = (None, self.now),
            _ => return self.on_lane_frame(id, frame),
        }
        self.tick();
    }

    /// Ends the leg at once. What it had not confirmed is sent again.
    pub(super) fn drop_leg(&mut self, id: LegId) {
        self.forsake(id);
        if self.legs.remove(&id).is_some() {
            self.actions.push(Action::Reset(id));
        }
    }

    /// Ends it in the ordinary way, so that the broker sees what it has been sent.
    pub(super) fn close_leg(&mut self, id: LegId) {
        let Some(leg) = self.legs.get(&id).filter(|leg| leg.state != State::Closing) else {
            return;
        };
        if !leg.is_open || leg.blocked.is_some() || leg.unconfirmed > 0 {
            return self.drop_leg(id);
        }
        self.forsake(id);
        self.actions
            .push(Action::Leg(id, Frame::new(0, Refusal::new(200, "Goodbye").close_connection())));
        self.legs.entry(id).and_modify(|leg| (leg.state, leg.since) = (State::Closing, self.now));
    }

    fn forsake(&mut self, id: LegId) {
        let Some(leg) = self.legs.get_mut(&id).filter(|leg| leg.state != State::Closing) else {
            return;
        };
        let (lanes, cluster) = (std::mem::take(&mut leg.lanes), leg.cluster.clone());
        leg.jobs.clear();
        if leg.role == Role::Consuming {
            self.memory.lose(&cluster, None);
        }
        lanes.into_values().for_each(|lane| self.on_lane_lost(id, lane));
        self.outbox.leave(id);
    }

    pub(super) fn retire(&mut self, id: LegId) {
        match self.legs.get_mut(&id).filter(|leg| leg.state == State::Wanted) {
            Some(leg) if leg.unconfirmed > 0 => {
                leg.state = State::Retiring;
                self.outbox.leave(id);
            }
            Some(_) => self.close_leg(id),
            None => {}
        }
    }

    /// Leaves the brokers that the directions no longer name. An overlay takes no leg that works.
    pub(super) fn leave_withdrawn(&mut self) {
        for id in self.leg_ids() {
            let Some(leg) = self.legs.get(&id) else { continue };
            let place = self.course.place(&leg.cluster);
            let is_named = place.is_some_and(|place| place.endpoints.contains(&leg.endpoint));
            if !(is_named || self.course.overlay && leg.is_open) {
                self.retire(id);
            }
        }
    }

    /// Ends the legs that have finished retiring, or take too long to close.
    pub(super) fn reap(&mut self) {
        for id in self.leg_ids() {
            match self.legs.get(&id).map(|leg| (leg.state, leg.unconfirmed, leg.since)) {
                Some((State::Retiring, 0, _)) => self.close_leg(id),
                Some((State::Closing, _, since)) if self.now >= since + self.terms.patience => {
                    self.drop_leg(id)
                }
                _ => {}
            }
        }
    }

    pub(super) fn is_draining(&self) -> bool {
        self.phase != Phase::Open
    }
}
