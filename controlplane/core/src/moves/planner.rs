//! Decides what the leader does next in each phase of a move, and when the phase is over.
//!
//! In each round the leader calls [`PhaseTracker::start_round`], and then [`MoveSnapshot::next_action`] in a
//! loop. It carries out each action, and adds what it reads to the [`MoveObservations`]. The round ends for
//! that move when the action is [`MoveAction::Wait`] or [`MoveAction::EndPhase`], or when a write fails. The
//! planner asks for a reading only when it needs one, so a move that is waiting costs the brokers little.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::snapshot::MoveSnapshot;
use super::usage::{QuietPeriod, Usage};
use crate::base::{ClusterName, Revision, RouteName, Tick, short_list};
use crate::fleet::{Cluster, MovePhase};
use crate::objects::Objects;
use crate::topology::{Step, Survey};

/// How long a phase waits for an edge that lags. The fence stops the edges that never catch up.
const EDGES_LIMIT: Duration = Duration::from_secs(10);
/// How long a broker may take to list a new connection.
const LISTING_LAG: Duration = Duration::from_secs(6);

/// What the leader has read in one round. All moves of the round share it. An `Err` says why a read failed.
#[derive(Default)]
pub struct MoveObservations {
    /// The topology of a vhost, by cluster and vhost.
    pub surveys: BTreeMap<(ClusterName, String), Result<Survey, String>>,
    /// The message counts and clients of a vhost, by cluster and vhost.
    pub usages: BTreeMap<(ClusterName, String), Result<Usage, String>>,
    /// The users and permissions of each cluster.
    pub permissions: BTreeMap<ClusterName, Result<Objects, String>>,
    /// For each route, the connected edges that do not follow its latest directions yet.
    pub lagging_edges: BTreeMap<RouteName, Vec<String>>,
}

/// The next thing that the leader must do for a move.
pub enum MoveAction<'a> {
    /// Read the route's vhost on this cluster into [`MoveObservations::surveys`].
    ReadTopology(&'a Cluster),
    /// Read the route's vhost on this cluster into [`MoveObservations::usages`].
    ReadUsage(&'a Cluster),
    /// Read this cluster into [`MoveObservations::permissions`].
    ReadPermissions(&'a Cluster),
    /// Ask the nodes for the route's [`MoveObservations::lagging_edges`].
    ListLaggingEdges,
    /// Take these steps in order, to create the route's objects on a new cluster.
    Prepare(&'a Cluster, Vec<Step>),
    /// Take these steps in order, to fence an old cluster. Remove the cluster from
    /// [`MoveObservations::permissions`] too, since the next route's fence must wrap this one.
    Fence(&'a Cluster, Vec<Step>),
    /// Close the connections on this cluster for which [`MoveSnapshot::must_close`] holds.
    Disconnect(&'a Cluster),
    /// Do nothing more in this round. The text says what the move is waiting for.
    Wait(String),
    /// Commit this as an entry of `MoveCommand::Advance`. With a cause, the move is abandoned.
    EndPhase((RouteName, Revision, Option<String>)),
}

/// What the leader remembers about one phase of one move. None of it is replicated: a new leader starts with
/// a new tracker, and so waits out each period again.
#[derive(Debug)]
pub struct PhaseTracker {
    /// The revision that began the phase.
    since: Revision,
    began: Tick,
    /// When the fence was first seen to stand on every old cluster.
    fenced_at: Option<Tick>,
    quiet: QuietPeriod,
    /// The connections that the brokers' statistics have yet to name.
    unlisted: Option<BTreeSet<String>>,
    /// The clusters that have been prepared or fenced in this round.
    written: BTreeSet<ClusterName>,
    /// The clusters whose clients have been disconnected in this round.
    disconnected: BTreeSet<ClusterName>,
}

impl PhaseTracker {
    /// Starts to track the phase that began at revision `since`.
    pub fn new(since: Revision, now: Tick) -> Self {
        let (fenced_at, quiet, unlisted, written, disconnected) = Default::default();
        Self { since, began: now, fenced_at, quiet, unlisted, written, disconnected }
    }

    /// Returns the revision that began the tracked phase.
    pub fn since(&self) -> Revision {
        self.since
    }

    /// Forgets the last round's writes, which may have failed or been undone since.
    pub fn start_round(&mut self) {
        self.written.clear();
        self.disconnected.clear();
    }
}

/// `Ok` if a precondition for ending the phase is met. Otherwise, the action that it calls for.
type Precondition<'a, T = ()> = Result<T, MoveAction<'a>>;

fn wait_for<'a>(what: Option<String>) -> Precondition<'a> {
    what.map_or(Ok(()), |what| Err(MoveAction::Wait(what)))
}

/// Returns a reading of `cluster`, or asks for `read` if there is none yet.
fn require<'a, 'o, T>(
    cluster: &Cluster,
    reading: Option<&'o Result<T, String>>,
    read: MoveAction<'a>,
) -> Precondition<'a, &'o T> {
    let name = &cluster.spec.name;
    wait_for(cluster.is_down().then(|| format!("{name}, which is down")))?;
    reading.ok_or(read)?.as_ref().map_err(|error| MoveAction::Wait(format!("{name}: {error}")))
}

impl MoveSnapshot {
    /// Returns the next action for this move. A write is returned once in a round, and is then taken as done.
    pub fn next_action(
        &self,
        observed: &MoveObservations,
        tracker: &mut PhaseTracker,
        now: Tick,
    ) -> MoveAction<'_> {
        self.check_phase(observed, tracker, now).err().unwrap_or_else(|| self.end_phase(None))
    }

    fn end_phase(&self, cause: Option<String>) -> MoveAction<'_> {
        MoveAction::EndPhase((self.route.name.clone(), self.moving.since, cause))
    }

    /// Goes through the preconditions for ending the current phase, in order.
    fn check_phase(
        &self,
        observed: &MoveObservations,
        tracker: &mut PhaseTracker,
        now: Tick,
    ) -> Precondition<'_> {
        match self.moving.phase {
            MovePhase::Checking => self.check_targets(observed),
            MovePhase::Preparing => self.prepare_targets(observed, tracker),
            MovePhase::Attaching => {
                self.await_permissions()?;
                self.await_edges(observed, tracker, now)
            }
            MovePhase::Shifting => {
                self.await_edges(observed, tracker, now)?;
                let old = self.old_usages(observed, |cluster| !cluster.is_down())?;
                wait_for(self.wait_for_client_names(&old, &mut tracker.unlisted))?;
                wait_for(self.wait_for_direct_clients(&old))?;
                wait_for(self.wait_for_old_producers(&old, &mut tracker.quiet, now))
            }
            MovePhase::Fencing => {
                self.raise_fence(observed, tracker)?;
                self.await_permissions()?;
                let is_early = now < *tracker.fenced_at.get_or_insert(now) + LISTING_LAG;
                wait_for(
                    is_early.then(|| {
                        "the brokers to list the connections from before the fence".into()
                    }),
                )?;
                let next =
                    self.old.iter().find(|it| tracker.disconnected.insert(it.spec.name.clone()));
                next.map_or(Ok(()), |cluster| Err(MoveAction::Disconnect(cluster)))
            }
            MovePhase::Draining => {
                // A user may have been added since the fence was raised.
                self.raise_fence(observed, tracker)?;
                let old = self.old_usages(observed, |_| true)?;
                wait_for(self.wait_for_direct_clients(&old))?;
                wait_for(self.wait_for_drain(&old, &mut tracker.quiet, now))
            }
        }
    }

    fn vhost_on(&self, cluster: &Cluster) -> (ClusterName, String) {
        (cluster.spec.name.clone(), self.route.vhost.clone())
    }

    fn survey<'a, 'o>(
        &self,
        observed: &'o MoveObservations,
        cluster: &'a Cluster,
    ) -> Precondition<'a, &'o Survey> {
        let reading = observed.surveys.get(&self.vhost_on(cluster));
        let survey = require(cluster, reading, MoveAction::ReadTopology(cluster))?;
        wait_for(
            survey
                .may_be_incomplete
                .then(|| format!("{} to list its queues whole", cluster.spec.name)),
        )?;
        Ok(survey)
    }

    fn old_usages(
        &self,
        observed: &MoveObservations,
        is_wanted: fn(&Cluster) -> bool,
    ) -> Precondition<'_, Vec<Usage>> {
        let usages = self.old.iter().filter(|cluster| is_wanted(cluster)).map(|cluster| {
            let reading = observed.usages.get(&self.vhost_on(cluster));
            require(cluster, reading, MoveAction::ReadUsage(cluster)).cloned()
        });
        usages.collect()
    }

    fn check_targets(&self, observed: &MoveObservations) -> Precondition<'_> {
        let source = self.source.as_ref().map(|it| self.survey(observed, it)).transpose()?;
        for target in &self.targets {
            let held = self.survey(observed, target)?;
            self.check_target(source, target, held).map_err(|cause| self.end_phase(Some(cause)))?;
        }
        Ok(())
    }

    fn prepare_targets(
        &self,
        observed: &MoveObservations,
        tracker: &mut PhaseTracker,
    ) -> Precondition<'_> {
        let source = self.source.as_ref().map(|it| self.survey(observed, it)).transpose()?;
        for target in &self.targets {
            if tracker.written.contains(&target.spec.name) {
                continue;
            }
            let held = self.survey(observed, target)?;
            let missing = self.missing_on_source(source, held);
            wait_for(missing.map(|missing| {
                format!("missing exchanges or queues to be declared again: {missing}")
            }))?;
            tracker.written.insert(target.spec.name.clone());
            let steps = self.prepare_steps(source, target, held);
            if !steps.is_empty() {
                return Err(MoveAction::Prepare(target, steps));
            }
        }
        Ok(())
    }

    fn await_permissions(&self) -> Precondition<'_> {
        let clusters = &self.unsynced;
        wait_for((!clusters.is_empty()).then(|| format!("permissions on {}", short_list(clusters))))
    }

    fn await_edges(
        &self,
        observed: &MoveObservations,
        tracker: &PhaseTracker,
        now: Tick,
    ) -> Precondition<'_> {
        // No edge follows a new topic yet.
        if self.moving.before.is_empty() || now > tracker.began + EDGES_LIMIT {
            return Ok(());
        }
        let lagging =
            observed.lagging_edges.get(&self.route.name).ok_or(MoveAction::ListLaggingEdges)?;
        wait_for((!lagging.is_empty()).then(|| format!("edges to follow: {}", short_list(lagging))))
    }

    /// Fences the users that Tandem did not create. The users of keys are fenced by their own permissions.
    fn raise_fence(
        &self,
        observed: &MoveObservations,
        tracker: &mut PhaseTracker,
    ) -> Precondition<'_> {
        for cluster in self.old.iter().filter(|_| self.fence.is_some()) {
            let name = &cluster.spec.name;
            if tracker.written.contains(name) {
                continue;
            }
            let held = require(
                cluster,
                observed.permissions.get(name),
                MoveAction::ReadPermissions(cluster),
            )?;
            tracker.written.insert(name.clone());
            let steps = self.fence_steps(cluster, held);
            if !steps.is_empty() {
                return Err(MoveAction::Fence(cluster, steps));
            }
        }
        Ok(())
    }
}
