//! Whether a pair's standby could take the traffic, according to the passes that the leader has
//! committed. A pass is one round of comparing and repairing the pair's topology.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::finding::{Finding, FindingKind};
use super::sync_record::{ExchangeLinks, SyncEntry, SyncStage};
use super::{Fleet, Protection, QueueCheck};
use crate::base::{ClusterName, PairName, Revision, short_list};
use crate::history::{EventKind, Journal, Subject};
use crate::objects::Key;
use crate::spec::{PairSpec, Sync};

/// The condition of one direction of a pair's federation.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkState {
    /// Messages cross the link.
    Up,
    /// Messages do not cross the link, or the broker reports an error.
    Broken,
    /// Tandem cannot tell whether the link works.
    Unknown,
}

/// One direction of a pair's federation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    /// The cluster that messages come from.
    pub from: ClusterName,
    /// The cluster that messages go to.
    pub to: ClusterName,
    /// The link's condition.
    pub state: LinkState,
    /// The reason for that condition, or empty.
    pub detail: String,
    /// Roughly how many messages the link's queues have dropped since their overflow queue was last
    /// purged.
    pub dropped: u64,
    /// Whether `dropped` is only a lower bound, because the broker cannot report the full number.
    pub dropped_unknown: bool,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the link from {} to {} is {}", self.from, self.to, self.state)?;
        if self.detail.is_empty() { Ok(()) } else { write!(f, " ({})", self.detail) }
    }
}

/// What is known about a pair's topology and links. Its clusters' health is stored separately.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    /// The clusters that must be checked again, each by a pass that begins at or after the given
    /// revision.
    pub unchecked: BTreeMap<ClusterName, Revision>,
    /// The clusters that were found wiped, and have not had all their objects restored yet.
    pub unfilled: BTreeSet<ClusterName>,
    /// What the last pass found.
    pub findings: Vec<Finding>,
    /// The pair's links.
    pub links: Vec<Link>,
}

/// The command with which a pass commits one part of its results.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pass {
    /// The pair.
    pub pair: PairName,
    /// The revision at which the pass began. The command is ignored if a cluster has come back since
    /// then.
    pub as_of: Revision,
    /// The results to commit.
    pub part: PassPart,
}

/// The parts of a pass's results. Each is committed in its own log entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PassPart {
    /// The results of planning, which are committed before any step is carried out.
    Planned {
        /// The changes to the sync record. `None` removes an entry.
        record_changes: Vec<(Key, Option<SyncEntry>)>,
        /// The clusters that lack a vhost's marker exchange.
        wiped: Vec<ClusterName>,
        /// The clusters that have lost the vhost's objects along with the marker, and must be filled
        /// again.
        unfilled: Vec<ClusterName>,
    },
    /// The exchange links that edges are told about. If they have changed, they are committed before
    /// any step is carried out.
    ExchangeLinks(ExchangeLinks),
    /// What the pass has found out about the protected queues of one cluster. It is committed before any step is
    /// carried out, so that a wiped queue is known as one before it is made again.
    QueueChecks(ClusterName, BTreeMap<Key, QueueCheck>),
    /// The protected queues. If they have changed, they are committed after the steps have been carried out.
    Protection(Protection),
    /// The final results, which are committed after the steps have been carried out.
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

impl PassPart {
    /// Returns the part that changes only the sync record.
    pub fn recording(record_changes: Vec<(Key, Option<SyncEntry>)>) -> Self {
        Self::Planned { record_changes, wiped: Vec::new(), unfilled: Vec::new() }
    }
}

impl Pass {
    /// Returns the machine version that a node needs to apply this command.
    pub(crate) fn machine_version(&self) -> u32 {
        let newest = match &self.part {
            PassPart::Planned { unfilled, .. } if !unfilled.is_empty() => Some(2),
            PassPart::Planned { record_changes, .. } => {
                let entries = record_changes.iter().flat_map(|(_, entry)| entry);
                let keys = record_changes.iter().map(|(key, _)| key.kind.machine_version());
                keys.chain(entries.map(SyncEntry::machine_version)).max()
            }
            PassPart::ExchangeLinks(_) | PassPart::QueueChecks(..) | PassPart::Protection(_) => {
                Some(2)
            }
            PassPart::Done { findings, .. } => {
                findings.iter().map(|it| it.kind.machine_version()).max()
            }
        };
        newest.unwrap_or(1)
    }
}

impl Readiness {
    /// Whether the pair has changed, or a cluster has come back, after a pass began at `as_of`.
    pub(crate) fn has_changed_since(&self, as_of: Revision) -> bool {
        self.unchecked.values().any(|since| *since > as_of)
    }

    /// Returns the readiness of a pair about which nothing is known at `revision`. Every cluster is
    /// unchecked, unless the pair's sync is off.
    pub(crate) fn all_unchecked(pair: &PairSpec, revision: Revision) -> Self {
        let clusters = pair.clusters.iter().filter(|_| pair.sync != Sync::Off);
        Self {
            unchecked: clusters.map(|name| (name.clone(), revision)).collect(),
            ..Self::default()
        }
    }

    /// Returns the readiness with a pass's results applied. A pass that could not compare the clusters
    /// keeps the earlier topology findings, because those matter most when one cluster is down.
    pub fn after_pass(&self, complete: bool, mut findings: Vec<Finding>, links: Vec<Link>) -> Self {
        let kept =
            self.findings.iter().filter(|finding| !complete && finding.kind.is_about_topology());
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

    /// Returns the stored findings, plus those derived from the links and from unchecked clusters.
    pub fn all_findings(&self) -> Vec<Finding> {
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

    /// Returns a finding that makes `cluster` unready to take more traffic, if there is one.
    pub(crate) fn blocking_finding(&self, cluster: &ClusterName) -> Option<Finding> {
        let concerns = |finding: &Finding| {
            finding.cluster == *cluster || finding.kind == FindingKind::Conflict
        };
        self.all_findings()
            .into_iter()
            .find(|finding| finding.kind.blocks_readiness() && concerns(finding))
    }

    /// Returns a finding that means publishers on `cluster` could lose messages, if there is one. A
    /// missing object is such a risk, because a broker confirms a message that matches no queue.
    pub(crate) fn message_loss_risk(&self, cluster: &ClusterName) -> Option<Finding> {
        use FindingKind::{Deleted, Held, Lost, Missing, Unchecked};

        let is_risk =
            |finding: &Finding| matches!(finding.kind, Unchecked | Lost | Missing | Deleted | Held);
        self.all_findings()
            .into_iter()
            .find(|finding| finding.cluster == *cluster && is_risk(finding))
    }

    /// Whether the last pass left a finding of `kind` on `cluster`.
    pub(crate) fn has_finding(&self, cluster: &ClusterName, kind: FindingKind) -> bool {
        self.findings.iter().any(|finding| finding.kind == kind && finding.cluster == *cluster)
    }

    /// Whether publishers may return to `cluster` automatically. Other findings do not prevent a
    /// return, because publishers used the cluster despite them before.
    pub(crate) fn allows_return(&self, cluster: &ClusterName) -> bool {
        !(self.unchecked.contains_key(cluster)
            || self.unfilled.contains(cluster)
            || self.has_finding(cluster, FindingKind::Lost))
    }
}

impl Fleet {
    /// Requires a new pass over `cluster`. A cluster that was down, was split or had a broker out may
    /// have lost objects.
    pub(crate) fn mark_unchecked(&mut self, cluster: &ClusterName, revision: Revision) {
        let pair = self.pairs.values_mut().find(|pair| pair.spec.clusters.contains(cluster));
        if let Some(pair) = pair.filter(|pair| pair.spec.sync != Sync::Off) {
            pair.readiness.unchecked.insert(cluster.clone(), revision);
        }
    }

    /// Marks `cluster` as unfilled, because it has come back without Tandem's user and so was probably
    /// wiped.
    pub(crate) fn mark_unfilled(&mut self, cluster: &ClusterName, journal: &mut Journal) {
        let (subject, is_upgraded) = (self.cluster_subject(cluster, None), self.is_upgraded());
        let pair = self.pairs.values_mut().find(|pair| pair.spec.clusters.contains(cluster));
        if let Some(pair) = pair.filter(|pair| pair.spec.sync == Sync::Full && is_upgraded)
            && pair.readiness.unfilled.insert(cluster.clone())
        {
            let message =
                format!("{cluster} has been wiped, it seems: it is back without Tandem's user");
            journal.record(EventKind::Topology, subject, message);
        }
    }

    pub(crate) fn apply_pass(
        &mut self,
        Pass { pair: name, as_of, part }: Pass,
        journal: &mut Journal,
    ) {
        let Some(pair) = self.pairs.get_mut(&name).filter(|pair| pair.spec.sync != Sync::Off)
        else {
            return;
        };
        let readiness = &mut pair.readiness;
        if readiness.has_changed_since(as_of) {
            return;
        }
        let subject_of = |cluster: &ClusterName| Subject {
            cluster: Some(cluster.clone()),
            ..Subject::pair(&name, None)
        };
        match part {
            PassPart::Planned { record_changes, wiped, unfilled } => {
                let record = Arc::make_mut(self.sync_records.entry(name.clone()).or_default());
                let mut events: BTreeMap<(ClusterName, &str), Vec<String>> = BTreeMap::new();
                for (key, entry) in record_changes {
                    let stage = entry.as_ref().map(|entry| &entry.stage);
                    let is_new = record.get(&key).map(|entry| &entry.stage) != stage;
                    if let Some(event) = stage.filter(|_| is_new).and_then(stage_event) {
                        events.entry(event).or_default().push(key.to_string());
                    }
                    match entry {
                        Some(entry) => record.insert(key, entry),
                        None => record.remove(&key),
                    };
                }
                for ((cluster, what), keys) in events {
                    let message = format!("{what} {cluster}: {}", short_list(&keys));
                    journal.record_with_note(EventKind::Topology, subject_of(&cluster), message);
                }
                for cluster in unfilled.iter().filter(|it| readiness.unfilled.insert((*it).clone()))
                {
                    let message = format!("{cluster} has been wiped, and is to be filled again");
                    journal.record(EventKind::Topology, subject_of(cluster), message);
                }
                for cluster in wiped {
                    journal.has_changed |= readiness.unchecked.insert(cluster, as_of).is_none();
                }
            }
            PassPart::ExchangeLinks(exchanges) => pair.set_exchange_links(exchanges, journal),
            PassPart::QueueChecks(cluster, checks) => pair.apply_checks(&cluster, checks, journal),
            PassPart::Protection(protection) => pair.set_protection(protection, journal),
            PassPart::Done { complete, findings, links, changes } => {
                for (cluster, what) in changes {
                    journal.record(
                        EventKind::Topology,
                        subject_of(&cluster),
                        format!("done on {cluster}: {what}"),
                    );
                }
                let before =
                    std::mem::replace(readiness, readiness.after_pass(complete, findings, links));
                journal.has_changed |= before != *readiness;
                for (kind, cluster, message) in change_events(&before, readiness) {
                    journal.record(kind, subject_of(cluster), message);
                }
            }
        }
    }
}

/// Returns the cluster and the words for the history, if an object's coming into `stage` belongs there.
fn stage_event(stage: &SyncStage) -> Option<(ClusterName, &'static str)> {
    let (cluster, what) = match stage {
        SyncStage::Deleted(on) => (on, "deleted from"),
        SyncStage::Held(on) => (on, "held for an operator, after many deletions from"),
        SyncStage::Ordered { to, discards: false } => (to, "ordered to be changed on"),
        SyncStage::Ordered { to, .. } => (to, "ordered to be changed, discarding its messages, on"),
        _ => return None,
    };
    Some((cluster.clone(), what))
}

/// Returns the events that describe the change from `before` to `now`.
fn change_events<'a>(
    before: &'a Readiness,
    now: &'a Readiness,
) -> Vec<(EventKind, &'a ClusterName, String)> {
    let mut events = Vec::new();
    for link in &now.links {
        let old = before.links.iter().find(|old| old.from == link.from);
        if old.map_or(LinkState::Unknown, |old| old.state) != link.state {
            events.push((EventKind::Link, &link.to, link.to_string()));
        }
        if link.dropped > 0 && old.is_none_or(|old| old.dropped == 0) {
            let message =
                format!("the link from {} to {} has begun to drop messages", link.from, link.to);
            events.push((EventKind::Link, &link.from, message));
        }
    }
    let lacks = |readiness: &Readiness, wanted: &Finding| {
        readiness
            .findings
            .iter()
            .all(|finding| (finding.kind, &finding.cluster) != (wanted.kind, &wanted.cluster))
    };
    for finding in now.findings.iter().filter(|finding| lacks(before, finding)) {
        events.push((EventKind::Readiness, &finding.cluster, finding.to_string()));
    }
    for finding in before.findings.iter().filter(|finding| lacks(now, finding)) {
        events.push((EventKind::Readiness, &finding.cluster, format!("no longer so: {finding}")));
    }
    for cluster in before.unfilled.difference(&now.unfilled) {
        events.push((EventKind::Topology, cluster, format!("{cluster} has been filled again")));
    }
    for cluster in before.unchecked.keys().filter(|cluster| !now.unchecked.contains_key(*cluster)) {
        events.push((
            EventKind::Readiness,
            cluster,
            format!("{cluster} has had its topology checked"),
        ));
    }
    events
}

impl Fleet {
    /// Marks a cluster as unfilled if it may have been wiped while some site's nodes are not reporting.
    /// The log has not moved that site's publishers away, so there is no pending return that would wait
    /// for the cluster to be checked.
    pub(crate) fn mark_unobserved_unfilled(
        &mut self,
        has_stayed_up: impl Fn(&super::Cluster) -> bool,
    ) {
        for pair in self.pairs.values_mut() {
            let clusters = pair.spec.clusters.iter().filter_map(|name| self.clusters.get(name));
            let unchecked = clusters.filter(|cluster| {
                let is_unobserved = cluster.verdicts.values().any(|it| it.verdict.is_unobserved());
                let awaits_check = !pair.readiness.allows_return(&cluster.spec.name);
                is_unobserved
                    && !has_stayed_up(cluster)
                    && (awaits_check || cluster.is_down() && pair.spec.sync != Sync::Off)
            });
            let unchecked = Vec::from_iter(unchecked.map(|cluster| cluster.spec.name.clone()));
            pair.readiness.unfilled.extend(unchecked);
        }
    }
}
