//! Sites and clusters, and the verdicts that are committed about them.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::{BacklogMove, Fleet};
use crate::base::{Attribution, BrokerName, ClusterName, Refusal, SiteName, list};
use crate::health::{
    ACCESS_REFUSED, BrokerState, CommittedVerdict, Health, Verdict, VerdictChange,
};
use crate::history::{EventKind, Journal};
use crate::scaling::BrokerRegistry;
use crate::spec::{ClusterKind, ClusterSpec, Sealed};

/// The part that a site plays in the control plane.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SiteRole {
    /// The site has nodes that probe brokers.
    Nodes,
    /// The site has a node that only votes. It has no brokers or edges.
    Witness,
    /// A fleet file declared the site. It has no nodes, so it uses the other sites' verdicts.
    Declared,
}

/// A cluster's spec and status. Applying a fleet file sets only `spec` and `password`.
#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    /// What the fleet file says.
    pub spec: ClusterSpec,
    /// The password that Tandem logs in with.
    pub password: Sealed,
    /// Who started the maintenance, while the whole cluster is in maintenance.
    pub maintenance: Option<Attribution>,
    /// The brokers that are in maintenance, each with who started it.
    pub broker_maintenance: BTreeMap<BrokerName, Attribution>,
    /// The brokers of a RocketMQ cluster. They are in an `Arc` because clusters are cloned often.
    pub registry: Arc<BrokerRegistry>,
    /// Each site's verdict on the cluster.
    pub verdicts: BTreeMap<SiteName, CommittedVerdict>,
    /// The latest move of the cluster's backlog.
    pub backlog_move: Option<BacklogMove>,
}

impl Cluster {
    /// Returns the verdict of `site`. Its health is unknown until that site has committed one.
    pub fn verdict(&self, site: &SiteName) -> &Verdict {
        static UNKNOWN: LazyLock<Verdict> = LazyLock::new(Verdict::default);
        self.verdicts.get(site).map_or(&UNKNOWN, |committed| &committed.verdict)
    }

    /// Returns the verdict of the cluster's own site, or that of another site if the health in its own
    /// is unknown.
    pub fn overall_verdict(&self) -> &Verdict {
        let own = self.verdict(&self.spec.site);
        let others = self.verdicts.values().map(|committed| &committed.verdict);
        let mut all = std::iter::once(own).chain(others);
        all.find(|verdict| verdict.health != Health::Unknown).unwrap_or(own)
    }

    /// Whether no broker works, according to the overall verdict.
    pub fn is_down(&self) -> bool {
        self.overall_verdict().health == Health::Down
    }

    /// Whether a broker is stopped or silent, according to the overall verdict.
    pub(crate) fn has_broker_out(&self) -> bool {
        let mut states = self.overall_verdict().brokers.values().map(|finding| finding.state);
        states.any(|state| matches!(state, BrokerState::Stopped | BrokerState::Silent))
    }

    /// Whether the cluster, or every one of its brokers, is in maintenance.
    pub fn is_in_maintenance(&self) -> bool {
        let is_out = |broker: &BrokerName| self.broker_maintenance.contains_key(broker);
        self.maintenance.is_some() || self.brokers().any(is_out) && self.brokers().all(is_out)
    }

    /// Returns the names of the cluster's brokers. On RabbitMQ they come from the fleet file. On
    /// RocketMQ they are the brokers that have been discovered and not retired.
    pub fn brokers(&self) -> impl Iterator<Item = &BrokerName> {
        self.spec
            .brokers
            .iter()
            .map(|broker| &broker.name)
            .chain(self.registry.live().map(|(name, _)| name))
    }

    /// Whether the cluster runs RocketMQ.
    pub fn is_rocketmq(&self) -> bool {
        self.spec.kind == ClusterKind::Rocketmq
    }
}

impl Fleet {
    /// Stores a site's new verdict on a cluster. `lost_sites` are the sites whose nodes a recovery has removed.
    pub(crate) fn record_verdict(
        &mut self,
        VerdictChange { cluster: name, site, verdict }: VerdictChange,
        lost_sites: &[&str],
        journal: &mut Journal,
    ) {
        let subject = self.cluster_subject(&name, Some(&site));
        // The fleet may have changed since the leader reached this verdict.
        let is_monitored = self.sites.contains_key(&site) && !self.is_detached(&name);
        let Some(cluster) = self.clusters.get_mut(&name).filter(|_| is_monitored) else {
            return;
        };
        let previous_health = cluster.overall_verdict().health;
        let committed = cluster.verdicts.entry(site.clone()).or_default();
        let before = std::mem::replace(&mut committed.verdict, verdict);
        let now = &committed.verdict;
        journal.has_changed |= before != *now;
        if before.health != now.health || committed.since.0 == 0 {
            committed.since = journal.attribution.at;
        }
        if before.summary() != now.summary() {
            let message = format!("{site} sees {name} {}; it was {}", now.summary(), before.health);
            journal.record(EventKind::Verdict, subject.clone(), message);
        }
        if !before.config_errors().eq(now.config_errors()) {
            let message = format!(
                "{site} sees configuration errors on {name}: {}",
                list(now.config_errors())
            );
            journal.record(EventKind::Verdict, subject, message);
        }
        let came_back = match (previous_health, cluster.overall_verdict().health) {
            (Health::Healthy | Health::Blocked, _) => false,
            (Health::Degraded, now) => now == Health::Healthy,
            (before, now) => before != now,
        };
        // A wiped cluster no longer has Tandem's user, so no pass could log in and find that it is
        // empty.
        let refuses_login = cluster.overall_verdict().health == Health::Unknown
            && cluster
                .overall_verdict()
                .config_errors()
                .any(|error| error.contains(ACCESS_REFUSED));
        let was_lost =
            previous_health == Health::Down || lost_sites.contains(&cluster.spec.site.as_str());
        if refuses_login && was_lost {
            self.mark_unfilled(&name, journal);
        }
        if came_back {
            self.mark_unchecked(&name, journal.revision);
        }
    }

    /// Starts or ends maintenance. Unless the command is forced, `check` may refuse a start. It
    /// receives the cluster as it would be after the change.
    pub(crate) fn set_maintenance(
        &mut self,
        command: &MaintenanceCommand,
        check: impl FnOnce(&Self, &Cluster) -> Result<(), Refusal>,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let before = self.cluster(command.cluster.as_str())?;
        let mut after = before.clone();
        let (what, was_on) = match &command.broker {
            None => {
                after.maintenance = command.on.then(|| journal.attribution.clone());
                (format!("cluster {}", command.cluster), before.maintenance.is_some())
            }
            Some(broker) => {
                let names = || before.brokers();
                if !names().any(|name| name == broker) {
                    let message = format!(
                        "{} has no broker {:?}; it has {}",
                        command.cluster,
                        broker.as_str(),
                        list(names())
                    );
                    return Err(Refusal::NotFound(message));
                }
                let old = after.broker_maintenance.remove(broker);
                after
                    .broker_maintenance
                    .extend(command.on.then(|| (broker.clone(), journal.attribution.clone())));
                (format!("broker {broker} of {}", command.cluster), old.is_some())
            }
        };
        if was_on == command.on {
            return Ok(());
        }
        if command.on && !command.force {
            check(self, &after)?;
        }
        self.clusters.insert(command.cluster.clone(), after);
        let verb = if command.on { "started" } else { "ended" };
        let forced = if command.on && command.force { ", with force" } else { "" };
        let message = format!("{verb} maintenance of {what}{forced}");
        journal.record_with_note(
            EventKind::Maintenance,
            self.cluster_subject(&command.cluster, None),
            message,
        );
        Ok(())
    }
}

/// The command that starts or ends maintenance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MaintenanceCommand {
    /// The cluster.
    pub cluster: ClusterName,
    /// The broker, or `None` for the whole cluster.
    pub broker: Option<BrokerName>,
    /// True to start maintenance, and false to end it.
    pub on: bool,
    /// Start maintenance even if no usable cluster is left.
    pub force: bool,
}
