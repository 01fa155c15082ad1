//! What every part of a session may use: the time, the routes, the upstreams and the outputs.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::types::ShortString;

use super::access_policy::AccessPolicy;
use super::upstreams::Upstreams;
use super::{Action, Counters, Role, SessionConfig};
use crate::{Cluster, Frame, Health, Refusal, RouteTable};

#[derive(Debug)]
pub(super) struct Context {
    pub(super) config: SessionConfig,
    pub(super) routes: RouteTable,
    /// A reading of the driver's monotonic clock.
    pub(super) now: Duration,
    pub(super) upstreams: Upstreams,
    pub(super) access: AccessPolicy,
    pub(super) out: Output,
    /// The last number given to a round, a consumer, a subscription or a name.
    pub(super) serial: u64,
}

/// What a part asks of the session as a whole.
#[derive(Debug)]
pub(super) enum Failure {
    /// The channel closes once its publishes are safe.
    Channel(u16, Refusal),
    /// A publish was refused. The channel's later publishes go with it, as they would on a broker.
    Publish(u16, Refusal),
    Connection(Refusal),
}

#[derive(Debug, Default)]
pub(super) struct Output {
    pub(super) actions: VecDeque<Action>,
    pub(super) counters: Counters,
    pub(super) failures: VecDeque<Failure>,
    /// The client's channels that may now be able to go on.
    pub(super) woken: BTreeSet<u16>,
}

impl Output {
    pub(super) fn send(&mut self, frame: Frame) {
        self.actions.push_back(Action::Client(frame));
    }

    pub(super) fn tell(&mut self, channel: u16, method: AMQPClass) {
        self.send(Frame::new(channel, method));
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        self.failures.push_back(failure);
    }

    /// A refusal from 500 up ends the whole connection.
    pub(super) fn refuse(&mut self, channel: u16, refusal: Refusal) {
        self.fail(match refusal.code {
            500.. => Failure::Connection(refusal),
            _ => Failure::Channel(channel, refusal),
        });
    }
}

impl Context {
    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// A name that is the same on every cluster.
    pub(super) fn new_name(&mut self, prefix: &str) -> ShortString {
        let serial = self.next_serial();
        ShortString::truncated(format!("{prefix}-{:016x}-{serial}", self.config.seed))
    }

    pub(super) fn has_passed(&self, since: Duration, wait: Duration) -> bool {
        self.now >= since + wait
    }

    pub(super) fn no_cluster(&self) -> Refusal {
        let reason = &self.routes.reason;
        Refusal::new(320, format!("CONNECTION_FORCED - no cluster can be reached; {reason}"))
    }

    /// Whether the cluster has a say in the client's login. Directions that are not current must not keep
    /// it out for one that the session cannot reach.
    pub(super) fn decides_login(&self, cluster: &str) -> bool {
        let Some(cluster) = self.routes.cluster(cluster) else { return false };
        let is_out_of_reach =
            |other: &Cluster| match self.upstreams.active(&other.name, Role::Consuming) {
                Some(id) => self.upstreams.is_stalled(id),
                None => self.upstreams.endpoint(&self.routes, &other.name).is_none(),
            };
        let other = self.routes.other(cluster).filter(|other| other.health == Health::Unknown);
        self.routes.decides_logins(cluster)
            || !cluster.is_incomplete && other.is_some_and(is_out_of_reach)
    }

    /// Whether consumers read it. With none of its pair's listed clusters in reach, they read any.
    pub(super) fn reads(&self, cluster: &Cluster) -> bool {
        let listed = self.routes.clusters.iter().filter(|it| it.consume && it.pair == cluster.pair);
        let mut upstreams =
            listed.filter_map(|it| self.upstreams.active(&it.name, Role::Consuming));
        cluster.consume
            || !upstreams.any(|id| self.upstreams[id].is_open() || !self.upstreams.is_stalled(id))
    }

    /// Whether it holds the other site's copies under exchange federation.
    pub(super) fn is_far(&self, cluster: &str) -> bool {
        self.routes.cluster(cluster).is_some_and(|it| it.has_copies && !self.reads(it))
    }
}
