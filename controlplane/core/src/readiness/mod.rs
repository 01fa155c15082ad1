//! Whether a pair's standby could take the traffic: what the leader's passes have committed.

mod finding;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

pub use finding::{Finding, FindingKind};

use crate::event::{EventKind, Journal, Subject};
use crate::fleet::{PairSpec, Sync};
use crate::names::{ClusterName, PairName};
use crate::state::{Pair, State};
use crate::time::Revision;
use crate::topology::{ExchangeLinks, Key, Mark, Stage};
use crate::words::{some, words};

words! {
    /// The condition of one direction of a pair's federation.
    LinkState {
        /// Messages cross it.
        Up = "up",
        /// They do not, or the broker reports an error.
        Broken = "broken",
        /// Nobody can tell.
        Unknown = "unknown",
    }
}

/// One direction of a pair's federation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    /// Where messages leave.
    pub from: ClusterName,
    /// Where they arrive.
    pub to: ClusterName,
    /// Its condition.
    pub state: LinkState,
    /// The cause, or empty.
    pub detail: String,
    /// About how many messages its queues have dropped, since their overflow was last purged.
    pub dropped: u64,
    /// Whether that is only the least number, since the broker cannot say.
    pub dropped_unknown: bool,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the link from {} to {} is {}", self.from, self.to, self.state)?;
        if self.detail.is_empty() { Ok(()) } else { write!(f, " ({})", self.detail) }
    }
}

/// What is known of a pair beyond its clusters' health.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    /// The clusters that need a pass which begins at or after that revision.
    pub unchecked: BTreeMap<ClusterName, Revision>,
    /// Those that were found wiped, and do not have all back.
    pub unfilled: BTreeSet<ClusterName>,
    /// What the last pass found.
    pub findings: Vec<Finding>,
    /// Its links.
    pub links: Vec<Link>,
}

/// What a pass commits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pass {
    /// The pair.
    pub pair: PairName,
    /// The revision at which it began. If a cluster has come back since, nothing happens.
    pub as_of: Revision,
    /// How far it has got.
    pub part: PassPart,
}

/// See [`Pass`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PassPart {
    /// Before any step is taken.
    Planned {
        /// The changes to the record.
        marks: Vec<(Key, Option<Mark>)>,
        /// The clusters that lack a vhost's mark.
        wiped: Vec<ClusterName>,
        /// Those that have lost the vhost's objects with it, and are to be filled anew.
        unfilled: Vec<ClusterName>,
    },
    /// Before any step is taken, if what edges are told of the exchanges has changed.
    ExchangeLinks(ExchangeLinks),
    /// After the steps.
    Done {
        /// Whether every cluster was surveyed.
        complete: bool,
        /// What is still wrong.
        findings: Vec<Finding>,
        /// The links.
        links: Vec<Link>,
        /// What was done to each cluster, for the history.
        changes: BTreeMap<ClusterName, String>,
    },
}

impl Pass {
    /// The machine version that a node needs to apply it.
    pub(crate) fn machine_version(&self) -> u32 {
        let newest = match &self.part {
            PassPart::Planned { unfilled, .. } if !unfilled.is_empty() => Some(2),
            PassPart::Planned { marks, .. } => {
                marks.iter().map(|(key, _)| key.kind.machine_version()).max()
            }
            PassPart::ExchangeLinks(_) => Some(2),
            PassPart::Done { findings, .. } => {
                findings.iter().map(|it| it.kind.machine_version()).max()
            }
        };
        newest.unwrap_or(1)
    }
}

impl Pair {
    /// They are part of every site's directions.
    pub(crate) fn set_exchange_links(&mut self, exchanges: ExchangeLinks, journal: &mut Journal) {
        if *self.exchange_links != exchanges {
            (self.exchange_links, journal.changed) = (Arc::new(exchanges), true);
            self.steering.values_mut().for_each(|steering| steering.revision = journal.revision);
        }
    }
}

impl Readiness {
    /// Whether the pair has changed, or a cluster has come back, after a pass began at `as_of`.
    pub(crate) fn has_news_since(&self, as_of: Revision) -> bool {
        self.unchecked.values().any(|since| *since > as_of)
    }

    /// For a pair of which nothing is known at `revision`.
    pub(crate) fn anew(pair: &PairSpec, revision: Revision) -> Self {
        let clusters = pair.clusters.iter().filter(|_| pair.sync != Sync::Off);
        Self {
            unchecked: clusters.map(|name| (name.clone(), revision)).collect(),
            ..Self::default()
        }
    }

    /// What it becomes with a pass's results. One that could not compare the clusters leaves what is
    /// known of their topology: that matters most when one of them has died.
    pub fn after(&self, complete: bool, mut findings: Vec<Finding>, links: Vec<Link>) -> Self {
        let kept =
            self.findings.iter().filter(|finding| !complete && finding.kind.is_of_topology());
        findings.extend(kept.cloned());
        findings.sort();
        let unchecked = if complete { BTreeMap::new() } else { self.unchecked.clone() };
        let mut unfilled = self.unfilled.clone();
        unfilled.retain(|name| {
            !complete
                || findings.iter().any(|it| it.kind == FindingKind::Lost && it.cluster == *name)
        });
        Self { unchecked, unfilled, findings, links }
    }

    /// Every finding, with those that follow from the links and from not having looked.
    pub fn all(&self) -> Vec<Finding> {
        let finding = |kind: FindingKind, cluster: &ClusterName, detail: String| Finding {
            kind,
            cluster: cluster.clone(),
            detail,
        };
        let mut all = self.findings.clone();
        all.extend(
            self.unchecked.keys().map(|name| finding(FindingKind::Unchecked, name, String::new())),
        );
        for link in &self.links {
            all.extend(
                (link.state != LinkState::Up)
                    .then(|| finding(FindingKind::Link, &link.to, link.to_string())),
            );
            let count = format!(
                "{} {}",
                if link.dropped_unknown { "at least" } else { "about" },
                link.dropped
            );
            all.extend(
                (link.dropped > 0).then(|| finding(FindingKind::Overflow, &link.from, count)),
            );
        }
        all.sort();
        all
    }

    /// Why `cluster` is not ready to take more traffic, if it is not.
    pub(crate) fn against(&self, cluster: &ClusterName) -> Option<Finding> {
        let concerns = |finding: &Finding| {
            finding.cluster == *cluster || finding.kind == FindingKind::Conflict
        };
        self.all().into_iter().find(|finding| finding.kind.blocks() && concerns(finding))
    }

    /// Why publishers on `cluster` could lose messages, if they could: a broker confirms one that
    /// matches no queue.
    pub(crate) fn doubt(&self, cluster: &ClusterName) -> Option<Finding> {
        use FindingKind::{Deleted, Lost, Missing, Unchecked};

        let is_doubt =
            |finding: &Finding| matches!(finding.kind, Unchecked | Lost | Missing | Deleted);
        self.all().into_iter().find(|finding| finding.cluster == *cluster && is_doubt(finding))
    }

    /// Whether the last comparison found such a thing on `cluster`.
    pub(crate) fn has(&self, cluster: &ClusterName, kind: FindingKind) -> bool {
        self.findings.iter().any(|finding| finding.kind == kind && finding.cluster == *cluster)
    }

    /// Whether publishers may return to `cluster` by themselves. They did without the rest before.
    pub(crate) fn admits_return(&self, cluster: &ClusterName) -> bool {
        !(self.unchecked.contains_key(cluster)
            || self.unfilled.contains(cluster)
            || self.has(cluster, FindingKind::Lost))
    }
}

impl State {
    /// A cluster that was down or split, or had a broker out, may have lost things.
    pub(crate) fn needs_check(&mut self, cluster: &ClusterName, revision: Revision) {
        let pair = self.pairs.values_mut().find(|pair| pair.spec.clusters.contains(cluster));
        if let Some(pair) = pair.filter(|pair| pair.spec.sync != Sync::Off) {
            pair.readiness.unchecked.insert(cluster.clone(), revision);
        }
    }

    pub(crate) fn take_for_wiped(&mut self, cluster: &ClusterName, journal: &mut Journal) {
        let (subject, is_upgraded) = (self.about(cluster, None), self.is_upgraded());
        let pair = self.pairs.values_mut().find(|pair| pair.spec.clusters.contains(cluster));
        if let Some(pair) = pair.filter(|pair| pair.spec.sync == Sync::Full && is_upgraded)
            && pair.readiness.unfilled.insert(cluster.clone())
        {
            let message =
                format!("{cluster} has been wiped, it seems: it is back without Tandem's user");
            journal.record(EventKind::Topology, subject, message);
        }
    }

    pub(crate) fn take_pass(
        &mut self,
        Pass { pair: name, as_of, part }: Pass,
        journal: &mut Journal,
    ) {
        let Some(pair) = self.pairs.get_mut(&name).filter(|pair| pair.spec.sync != Sync::Off)
        else {
            return;
        };
        let readiness = &mut pair.readiness;
        if readiness.has_news_since(as_of) {
            return;
        }
        let about = |cluster: &ClusterName| Subject {
            cluster: Some(cluster.clone()),
            ..Subject::pair(&name, None)
        };
        match part {
            PassPart::Planned { marks, wiped, unfilled } => {
                let record = Arc::make_mut(self.records.entry(name.clone()).or_default());
                let mut deleted: BTreeMap<ClusterName, Vec<String>> = BTreeMap::new();
                for (key, mark) in marks {
                    if let Some(Mark { stage: Stage::Deleted(on), .. }) = &mark {
                        deleted.entry(on.clone()).or_default().push(key.to_string());
                    }
                    match mark {
                        Some(mark) => record.insert(key, mark),
                        None => record.remove(&key),
                    };
                }
                for (cluster, keys) in deleted {
                    let message =
                        format!("deleted from {cluster}, and so not copied back: {}", some(&keys));
                    journal.record(EventKind::Topology, about(&cluster), message);
                }
                for cluster in unfilled.iter().filter(|it| readiness.unfilled.insert((*it).clone()))
                {
                    let message = format!("{cluster} has been wiped, and is to be filled again");
                    journal.record(EventKind::Topology, about(cluster), message);
                }
                for cluster in wiped {
                    journal.changed |= readiness.unchecked.insert(cluster, as_of).is_none();
                }
            }
            PassPart::ExchangeLinks(exchanges) => pair.set_exchange_links(exchanges, journal),
            PassPart::Done { complete, findings, links, changes } => {
                for (cluster, what) in changes {
                    journal.record(
                        EventKind::Topology,
                        about(&cluster),
                        format!("done on {cluster}: {what}"),
                    );
                }
                let before =
                    std::mem::replace(readiness, readiness.after(complete, findings, links));
                journal.changed |= before != *readiness;
                for (kind, cluster, message) in news(&before, readiness) {
                    journal.record(kind, about(cluster), message);
                }
            }
        }
    }
}

/// What the history is told of a change.
fn news<'a>(
    before: &'a Readiness,
    now: &'a Readiness,
) -> Vec<(EventKind, &'a ClusterName, String)> {
    let mut news = Vec::new();
    for link in &now.links {
        let old = before.links.iter().find(|old| old.from == link.from);
        if old.map_or(LinkState::Unknown, |old| old.state) != link.state {
            news.push((EventKind::Link, &link.to, link.to_string()));
        }
        if link.dropped > 0 && old.is_none_or(|old| old.dropped == 0) {
            let message =
                format!("the link from {} to {} has begun to drop messages", link.from, link.to);
            news.push((EventKind::Link, &link.from, message));
        }
    }
    let lacks = |readiness: &Readiness, wanted: &Finding| {
        readiness
            .findings
            .iter()
            .all(|finding| (finding.kind, &finding.cluster) != (wanted.kind, &wanted.cluster))
    };
    for finding in now.findings.iter().filter(|finding| lacks(before, finding)) {
        news.push((EventKind::Readiness, &finding.cluster, finding.to_string()));
    }
    for finding in before.findings.iter().filter(|finding| lacks(now, finding)) {
        news.push((EventKind::Readiness, &finding.cluster, format!("no longer so: {finding}")));
    }
    for cluster in before.unfilled.difference(&now.unfilled) {
        news.push((EventKind::Topology, cluster, format!("{cluster} has been filled again")));
    }
    for cluster in before.unchecked.keys().filter(|cluster| !now.unchecked.contains_key(*cluster)) {
        news.push((
            EventKind::Readiness,
            cluster,
            format!("{cluster} has had its topology checked"),
        ));
    }
    news
}
