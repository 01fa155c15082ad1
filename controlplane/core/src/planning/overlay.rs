//! Alters a node's directions from its own probes, when the log cannot be relied on to do so.
//!
//! The overlay covers every site while the node has no quorum. It also covers a site whose nodes
//! have stopped reporting: an edge in that site which still reaches this node is not cut off from
//! it, so this node's probes are the best evidence that the edge has.
//!
//! The node runs the ordinary judge and failover on a private copy of the pairs. The result does
//! not change the version of the directions, and is dropped when the log takes over.

use std::collections::BTreeMap;
use std::time::Duration;

use super::judge::{FIRST_REPORT_LIMIT, Judge};
use super::return_timers::ReturnTimers;
use crate::base::{NodeName, PairName, Refusal, Revision, SiteName, Tick, Timestamp, limits};
use crate::failover::{Directions, PairDirections};
use crate::fleet::Cluster;
use crate::health::{BrokerState, Health, Observations, Verdict};
use crate::history::markers::node_actor;
use crate::history::{Event, EventKind, Subject};
use crate::spec::Mode;
use crate::state::{Command, Proposal, State};

/// How long the overlay lasts after the quorum is back, so that the leader can commit the same
/// verdicts first. Without this, edges would go back to a bad cluster for a moment.
const GRACE_PERIOD: Duration = FIRST_REPORT_LIMIT.saturating_add(Duration::from_secs(2));

/// What a node knows without the log.
#[derive(Clone, Debug, Default)]
pub struct LocalEvidence {
    /// The observations of the node's own probes.
    pub observations: Observations,
    /// Whether the node is in touch with a majority of the nodes.
    pub has_quorum: bool,
    /// The time on the node's monotonic clock.
    pub now: Tick,
    /// The time on the node's wall clock.
    pub at: Timestamp,
}

impl LocalEvidence {
    /// Whether a broker of `cluster` has confirmed this node's probes without a break since before the log
    /// lost sight of the cluster. If so, the cluster cannot have been wiped meanwhile.
    fn has_stayed_up(&self, cluster: &Cluster) -> bool {
        /// Covers the time that a verdict takes, and the difference between two nodes' clocks.
        const MARGIN: Duration = Duration::from_secs(10);
        let lost = cluster.verdicts.values().filter(|committed| {
            committed.verdict.is_unobserved() || committed.verdict.health == Health::Down
        });
        let lost_at = lost.map(|committed| committed.since).min();
        let Some(lost_at) = lost_at.filter(|lost_at| *lost_at <= self.at) else { return false };
        let seen = self.observations.get(&cluster.spec.name);
        seen.into_iter().flat_map(BTreeMap::values).any(|seen| {
            seen.status.state == BrokerState::Confirming
                && seen.lasted > self.at.since(lost_at) + MARGIN
        })
    }
}

/// The node's private copy of the state, and the committed pairs that it was made from.
#[derive(Debug)]
struct LocalState {
    base: State,
    state: State,
    returns: ReturnTimers,
}

/// One node's alterations to the committed directions.
#[derive(Debug)]
pub struct Overlay {
    node: NodeName,
    evidence: LocalEvidence,
    /// The time until which the overlay covers every site.
    covers_all_sites_until: Tick,
    has_probed_all_brokers: bool,
    local: Option<LocalState>,
    /// The committed revision that `overrides` was compared with.
    revision: Revision,
    /// The directions that differ from the committed ones, each with the generation that made it.
    overrides: BTreeMap<(PairName, SiteName), (PairDirections, u64)>,
    generation: u64,
    unrecorded_events: Vec<Event>,
}

impl Overlay {
    /// Creates an empty overlay for `node`.
    pub fn new(node: NodeName) -> Self {
        let (evidence, covers_all_sites_until, local, overrides, unrecorded_events) =
            Default::default();
        Self {
            node,
            evidence,
            covers_all_sites_until,
            has_probed_all_brokers: false,
            local,
            revision: 0,
            overrides,
            generation: 0,
            unrecorded_events,
        }
    }

    /// Whether the node's probes have seen every broker since it started.
    pub fn has_probed_all_brokers(&self) -> bool {
        self.has_probed_all_brokers
    }

    /// Returns a number that rises whenever the overlay changes.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Returns the moves that are not in the history yet, oldest first.
    pub fn unrecorded_events(&self) -> &[Event] {
        &self.unrecorded_events
    }

    /// Forgets the first `count` unrecorded events, which are in the history now.
    pub fn mark_recorded(&mut self, count: usize) {
        self.unrecorded_events.drain(..count.min(self.unrecorded_events.len()));
    }

    /// Recomputes the overlay from the node's latest evidence.
    pub fn update(&mut self, state: &State, evidence: LocalEvidence) {
        // A node that has just started has lost its earlier observations, and may be about to lead.
        if !evidence.has_quorum || !self.has_probed_all_brokers {
            self.covers_all_sites_until = evidence.now + GRACE_PERIOD;
        } else if self.overrides.is_empty() {
            self.covers_all_sites_until = Tick::ZERO;
        }
        self.has_probed_all_brokers |= state.is_bootstrapped()
            && state.fleet().monitored_clusters().all(|cluster| {
                let seen = evidence.observations.get(&cluster.spec.name);
                cluster.brokers().all(|broker| seen.is_some_and(|seen| seen.contains_key(broker)))
            });
        self.evidence = evidence;
        self.recompute(state);
    }

    /// Returns the directions for `route` and `site`, with this node's alterations.
    pub fn directions<'a>(
        &'a mut self,
        state: &'a State,
        route: &str,
        site: &str,
    ) -> Result<Directions<'a>, Refusal> {
        // Directions must never be sent with the revision of a command that they do not reflect.
        if self.local.is_some() && self.revision != state.revision() {
            self.recompute(state);
        }
        let mut directions = state.directions(route, site)?;
        for weighted in directions.pairs.iter_mut().filter(|_| !self.overrides.is_empty()) {
            if let Some((pair_directions, generation)) =
                self.overrides.get(&(weighted.pair.clone(), directions.site.clone()))
            {
                weighted.directions = pair_directions;
                directions.overlay = directions.overlay.max(Some(*generation));
            }
        }
        Ok(directions)
    }

    /// Returns the directions that edges in `site` get for `pair`, if they differ from the
    /// committed ones.
    pub fn pair_directions(&self, pair: &PairName, site: &SiteName) -> Option<&PairDirections> {
        self.overrides
            .get(&(pair.clone(), site.clone()))
            .map(|(pair_directions, _)| pair_directions)
    }

    /// Returns the state from which to read the clusters' verdicts and the pairs' readiness.
    /// Without a quorum nothing is committed, so it is then this node's private copy, which has no
    /// routes.
    pub fn effective_state<'a>(&'a self, state: &'a State) -> &'a State {
        self.local
            .as_ref()
            .filter(|_| !self.evidence.has_quorum)
            .map_or(state, |local| &local.state)
    }

    /// Returns the verdict on `cluster` from this node's own probes, if the node has no quorum and
    /// has probed all of the cluster's brokers.
    pub fn own_verdict(&self, cluster: &Cluster, site: &SiteName) -> Option<&Verdict> {
        let seen = self.evidence.observations.get(&cluster.spec.name)?;
        let local = self.local.as_ref().filter(|_| !self.evidence.has_quorum)?;
        let own = local.state.fleet().clusters().get(&cluster.spec.name)?.verdict(site);
        cluster.brokers().all(|broker| seen.contains_key(broker)).then_some(own)
    }

    fn recompute(&mut self, state: &State) {
        let covers_all_sites = self.evidence.now < self.covers_all_sites_until;
        let is_unobserved = |site: &SiteName| {
            state.fleet().clusters().values().any(|cluster| cluster.verdict(site).is_unobserved())
        };
        let sites: Vec<&SiteName> = state
            .fleet()
            .traffic_sites()
            .map(|(site, _)| site)
            .filter(|site| covers_all_sites || is_unobserved(site))
            .collect();
        self.revision = state.revision();
        let mut overrides = BTreeMap::new();
        if sites.is_empty() {
            self.local = None;
        } else {
            let local = self.evaluate_locally(state, &sites);
            // Only a quorum may open a cluster of a single-active pair.
            for (name, pair) in local
                .state
                .fleet()
                .pairs()
                .iter()
                .filter(|(_, pair)| pair.spec.mode == Mode::ActiveActive)
            {
                for (site, site_failover) in local
                    .state
                    .failover()
                    .for_pair(pair)
                    .sites
                    .iter()
                    .filter(|(site, _)| sites.contains(site))
                {
                    if committed_directions(state, name, site) != Some(&site_failover.directions) {
                        overrides
                            .insert((name.clone(), site.clone()), site_failover.directions.clone());
                    }
                }
            }
            self.local = Some(local);
        }
        self.replace_overrides(state, overrides);
    }

    /// Returns the private copy, with verdicts from this node's probes applied for `sites`.
    fn evaluate_locally(&mut self, state: &State, sites: &[&SiteName]) -> LocalState {
        let base = state.overlay_copy(|cluster| self.evidence.has_stayed_up(cluster));
        let kept = self.local.take().filter(|local| local.base.has_same_pairs(&base));
        let mut local = kept.unwrap_or_else(|| LocalState {
            state: base.clone(),
            base,
            returns: ReturnTimers::default(),
        });
        let LocalEvidence { observations, now, at, .. } = &self.evidence;
        let mut judge = Judge::new(*now);
        for site in sites {
            judge.record_report(site.as_str().into(), (*site).clone(), observations.clone(), *now);
        }
        let run = |state: &mut State, command: Command| {
            let proposal = Proposal {
                actor: String::new(),
                at: *at,
                note: String::new(),
                request_id: None,
                if_revision: None,
                command,
            };
            // Neither a verdict nor a return is ever refused.
            let _ = state.apply(state.revision() + 1, proposal);
        };
        let changes = judge.verdicts(&local.state, *now);
        run(&mut local.state, Command::RecordVerdicts(changes));
        for due in local.returns.due(&local.state, *now) {
            run(&mut local.state, Command::Return(due));
        }
        local
    }

    /// Replaces the overrides, and notes an event for each site whose publishers move as a result.
    fn replace_overrides(
        &mut self,
        state: &State,
        overrides: BTreeMap<(PairName, SiteName), PairDirections>,
    ) {
        if overrides
            .iter()
            .eq(self.overrides.iter().map(|(key, (pair_directions, _))| (key, pair_directions)))
        {
            return;
        }
        self.generation += 1;
        let before = std::mem::take(&mut self.overrides);
        for (key, pair_directions) in overrides {
            let kept = before
                .get(&key)
                .filter(|(old, _)| *old == pair_directions)
                .map(|(_, generation)| *generation);
            self.overrides.insert(key, (pair_directions, kept.unwrap_or(self.generation)));
        }
        let keys: std::collections::BTreeSet<_> =
            before.keys().chain(self.overrides.keys()).collect();
        for key @ (pair, site) in keys {
            let [old, new] = [&before, &self.overrides].map(|overrides| {
                overrides
                    .get(key)
                    .map(|(pair_directions, _)| pair_directions)
                    .or(committed_directions(state, pair, site))
            });
            let [from, to] = [old, new].map(|pair_directions| {
                pair_directions
                    .and_then(|pair_directions| pair_directions.publish.as_ref())
                    .map(|target| &target.cluster)
            });
            let (Some(from), Some(to), Some(new)) = (from, to, new) else { continue };
            if from != to && self.unrecorded_events.len() < limits::UNRECORDED_EVENTS {
                let message = format!(
                    "publishers of {pair} in {site} that ask {} moved from {from} to {to}, outside the log: {}",
                    self.node, new.reason
                );
                let subject =
                    Subject { cluster: Some(to.clone()), ..Subject::pair(pair, Some(site)) };
                let actor = node_actor(&self.node);
                self.unrecorded_events.push(Event {
                    revision: state.revision(),
                    at: self.evidence.at,
                    actor,
                    kind: EventKind::Moved,
                    subject,
                    message,
                    drill: None,
                });
            }
        }
    }
}

fn committed_directions<'a>(
    state: &'a State,
    pair: &PairName,
    site: &SiteName,
) -> Option<&'a PairDirections> {
    Some(&state.failover().pairs().get(pair)?.sites.get(site)?.directions)
}
