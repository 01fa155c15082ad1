//! What a node tells edges on its own evidence, where the log cannot help.
//!
//! That is so for every site while the node has no quorum, and for a site whose nodes have gone
//! quiet: an edge of that site which still reaches this node is not cut off from it, so what this
//! node sees is the best guide that it has. The node runs the ordinary judge and failover on a
//! private copy of the pairs. The result is outside the version, and ends when the log takes over.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::command::{Command, Proposal, Refusal};
use crate::directions::{Directions, Heading};
use crate::event::{Event, EventKind, Subject};
use crate::fleet::{Mode, Sync};
use crate::judge::{FIRST_REPORT_LIMIT, Judge};
use crate::limits;
use crate::names::{NodeName, PairName, SiteName};
use crate::returns::Returns;
use crate::state::{Cluster, State};
use crate::time::{Revision, Tick, Timestamp};
use crate::verdict::{Observations, Verdict};

/// How long findings outlast the lack of a quorum, so that the leader can commit them first.
/// Without this, edges would go back to a bad cluster for a moment.
const LINGER: Duration = FIRST_REPORT_LIMIT.saturating_add(Duration::from_secs(2));

/// What a node knows by itself.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// Its probes' observations.
    pub observations: Observations,
    /// Whether it is in touch with a majority.
    pub quorum: bool,
    /// Its monotonic clock.
    pub now: Tick,
    /// Its wall clock.
    pub at: Timestamp,
}

/// The private copy, and the committed pairs that it was made from.
#[derive(Debug)]
struct Copy {
    base: State,
    state: State,
    returns: Returns,
}

/// One node's findings, on top of the committed directions.
#[derive(Debug)]
pub struct Overlay {
    node: NodeName,
    evidence: Evidence,
    /// Until when every site is covered.
    everywhere_until: Tick,
    has_looked: bool,
    copy: Option<Copy>,
    /// The committed revision that `headings` was compared with.
    revision: Revision,
    /// Those that differ from the committed ones, each with the generation that made it.
    headings: BTreeMap<(PairName, SiteName), (Heading, u64)>,
    generation: u64,
    unrecorded: Vec<Event>,
}

impl Overlay {
    /// An empty overlay for `node`.
    pub fn new(node: NodeName) -> Self {
        let (evidence, everywhere_until, copy, headings, unrecorded) = Default::default();
        Self {
            node,
            evidence,
            everywhere_until,
            has_looked: false,
            copy,
            revision: 0,
            headings,
            generation: 0,
            unrecorded,
        }
    }

    /// Whether the node's probes have seen every broker since it started.
    pub fn has_looked(&self) -> bool {
        self.has_looked
    }

    /// Rises whenever the overlay changes.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Moves that are not in the history yet, oldest first.
    pub fn unrecorded(&self) -> &[Event] {
        &self.unrecorded
    }

    /// The first `count` of those are in the history now.
    pub fn recorded(&mut self, count: usize) {
        self.unrecorded.drain(..count.min(self.unrecorded.len()));
    }

    /// Takes the node's latest evidence.
    pub fn update(&mut self, state: &State, evidence: Evidence) {
        // A node that starts has not seen what it saw before, and may be about to lead.
        if !evidence.quorum || !self.has_looked {
            self.everywhere_until = evidence.now + LINGER;
        } else if self.headings.is_empty() {
            self.everywhere_until = Tick::ZERO;
        }
        self.has_looked |= state.is_founded()
            && state.watched().all(|cluster| {
                let seen = evidence.observations.get(&cluster.spec.name);
                cluster.brokers().all(|broker| seen.is_some_and(|seen| seen.contains_key(broker)))
            });
        self.evidence = evidence;
        self.conclude(state);
    }

    /// The directions for `route` and `site`, with this node's findings.
    pub fn directions<'a>(
        &'a mut self,
        state: &'a State,
        route: &str,
        site: &str,
    ) -> Result<Directions<'a>, Refusal> {
        // A heading must never go out under the revision of an order that it does not reflect.
        if self.copy.is_some() && self.revision != state.revision {
            self.conclude(state);
        }
        let mut directions = state.directions(route, site)?;
        for leg in directions.legs.iter_mut().filter(|_| !self.headings.is_empty()) {
            if let Some((heading, generation)) =
                self.headings.get(&(leg.pair.clone(), directions.site.clone()))
            {
                leg.heading = heading;
                directions.overlay = directions.overlay.max(Some(*generation));
            }
        }
        Ok(directions)
    }

    /// The heading that edges of `site` get for `pair`, if it is not the committed one.
    pub fn heading(&self, pair: &PairName, site: &SiteName) -> Option<&Heading> {
        self.headings.get(&(pair.clone(), site.clone())).map(|(heading, _)| heading)
    }

    /// Where to read the clusters' verdicts and the pairs' readiness. Without a quorum nothing is
    /// committed, so that is this node's own copy, which has no routes.
    pub fn seen<'a>(&'a self, state: &'a State) -> &'a State {
        self.copy.as_ref().filter(|_| !self.evidence.quorum).map_or(state, |copy| &copy.state)
    }

    /// What this node's own probes make of `cluster`, if it lacks a quorum and has seen all its brokers.
    pub fn own_verdict(&self, cluster: &Cluster, site: &SiteName) -> Option<&Verdict> {
        let seen = self.evidence.observations.get(&cluster.spec.name)?;
        let copy = self.copy.as_ref().filter(|_| !self.evidence.quorum)?;
        let own = copy.state.clusters.get(&cluster.spec.name)?.verdict(site);
        cluster.brokers().all(|broker| seen.contains_key(broker)).then_some(own)
    }

    fn conclude(&mut self, state: &State) {
        let everywhere = self.evidence.now < self.everywhere_until;
        let unobserved = |site: &SiteName| {
            state.clusters.values().any(|cluster| cluster.verdict(site).is_unobserved())
        };
        let sites: Vec<&SiteName> = state
            .traffic_sites()
            .map(|(site, _)| site)
            .filter(|site| everywhere || unobserved(site))
            .collect();
        self.revision = state.revision;
        let mut headings = BTreeMap::new();
        if sites.is_empty() {
            self.copy = None;
        } else {
            let copy = self.judge(state, &sites);
            // Only a quorum may open a cluster of a single-active pair.
            for (name, pair) in
                copy.state.pairs.iter().filter(|(_, pair)| pair.spec.mode == Mode::ActiveActive)
            {
                for (site, steering) in
                    pair.steering.iter().filter(|(site, _)| sites.contains(site))
                {
                    if committed(state, name, site) != Some(&steering.heading) {
                        headings.insert((name.clone(), site.clone()), steering.heading.clone());
                    }
                }
            }
            self.copy = Some(copy);
        }
        self.adopt(state, headings);
    }

    fn judge(&mut self, state: &State, sites: &[&SiteName]) -> Copy {
        let mut base = State {
            machine_version: state.machine_version,
            sites: state.sites.clone(),
            clusters: state.clusters.clone(),
            pairs: state.pairs.clone(),
            freeze: state.freeze.clone(),
            ..State::default()
        };
        // The log has not moved a quiet site's publishers, so no return would wait for the check.
        for pair in base.pairs.values_mut() {
            let unchecked = state.clusters_of([&pair.spec.name]).filter(|cluster| {
                let is_quiet = cluster.verdicts.values().any(|it| it.verdict.is_unobserved());
                let is_back = !pair.readiness.admits_return(&cluster.spec.name);
                is_quiet && (is_back || cluster.is_down() && pair.spec.sync != Sync::Off)
            });
            let unchecked = Vec::from_iter(unchecked.map(|cluster| cluster.spec.name.clone()));
            pair.readiness.unfilled.extend(unchecked);
        }
        let mut copy = self.copy.take().filter(|copy| copy.base == base).unwrap_or_else(|| Copy {
            state: State { revision: state.revision, ..base.clone() },
            base,
            returns: Returns::default(),
        });
        let Evidence { observations, now, at, .. } = &self.evidence;
        let mut judge = Judge::new(*now);
        for site in sites {
            judge.hear(site.as_str().into(), (*site).clone(), observations.clone(), *now);
        }
        let run = |state: &mut State, command: Command| {
            let proposal = Proposal {
                actor: String::new(),
                at: *at,
                note: String::new(),
                ticket: None,
                if_revision: None,
                command,
            };
            // Neither a verdict nor a return is ever refused.
            let _ = state.apply(state.revision + 1, proposal);
        };
        let rulings = judge.verdicts(&copy.state, *now);
        run(&mut copy.state, Command::Judge(rulings));
        for due in copy.returns.due(&copy.state, *now) {
            run(&mut copy.state, Command::Return(due));
        }
        copy
    }

    fn adopt(&mut self, state: &State, headings: BTreeMap<(PairName, SiteName), Heading>) {
        if headings.iter().eq(self.headings.iter().map(|(key, (heading, _))| (key, heading))) {
            return;
        }
        self.generation += 1;
        let before = std::mem::take(&mut self.headings);
        for (key, heading) in headings {
            let kept = before
                .get(&key)
                .filter(|(old, _)| *old == heading)
                .map(|(_, generation)| *generation);
            self.headings.insert(key, (heading, kept.unwrap_or(self.generation)));
        }
        let keys: std::collections::BTreeSet<_> =
            before.keys().chain(self.headings.keys()).collect();
        for key @ (pair, site) in keys {
            let [old, new] = [&before, &self.headings].map(|headings| {
                headings.get(key).map(|(heading, _)| heading).or(committed(state, pair, site))
            });
            let [from, to] = [old, new].map(|heading| {
                heading.and_then(|heading| heading.publish.as_ref()).map(|target| &target.cluster)
            });
            let (Some(from), Some(to), Some(new)) = (from, to, new) else { continue };
            if from != to && self.unrecorded.len() < limits::UNRECORDED_EVENTS {
                let message = format!(
                    "publishers of {pair} in {site} that ask {} moved from {from} to {to}, outside the log: {}",
                    self.node, new.reason
                );
                let subject =
                    Subject { cluster: Some(to.clone()), ..Subject::pair(pair, Some(site)) };
                let actor = format!("node {}", self.node);
                self.unrecorded.push(Event {
                    revision: state.revision,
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

fn committed<'a>(state: &'a State, pair: &PairName, site: &SiteName) -> Option<&'a Heading> {
    Some(&state.pairs.get(pair)?.steering.get(site)?.heading)
}
