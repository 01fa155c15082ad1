//! What nodes observe of brokers, and the verdicts on clusters that follow from that.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{BrokerName, ClusterName, SiteName, Timestamp};

/// The condition of a cluster, as one site sees it.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// Every broker confirms.
    Healthy,
    /// Some brokers are unavailable or hang on declarations, and the rest confirm.
    Degraded,
    /// A memory or disk alarm blocks publishers.
    Blocked,
    /// A broker is cut off or silent.
    Partitioned,
    /// No broker confirms.
    Down,
    /// The cluster's health cannot be determined. This is not an outage.
    #[default]
    Unknown,
}

/// The condition of a broker.
///
/// When the nodes of one site disagree, the variant that is listed first wins. An alarm comes from
/// the broker itself, and a failure that only one node sees is not an outage.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum BrokerState {
    /// The broker has announced an alarm.
    Blocked,
    /// The broker confirms the probe's messages.
    Confirming,
    /// The broker answers, but does not confirm.
    Stalled,
    /// The broker refuses connections, because it was stopped or killed.
    Stopped,
    /// The broker does not answer, because it is frozen or unreachable.
    Silent,
    /// The broker has not been probed yet, or cannot be probed with this configuration.
    #[default]
    Unknown,
}

/// A broker's state, with its cause and what else the probe has learned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BrokerStatus {
    /// The broker's condition.
    pub state: BrokerState,
    /// The cause, in a few words that stay the same while the condition lasts.
    pub detail: String,
    /// What is wrong with the broker's entry in the fleet, or with its set-up.
    pub config_error: Option<String>,
    /// The broker's software version.
    pub version: Option<String>,
}

impl BrokerStatus {
    /// Whether the broker confirms, but fails at something else that applications need.
    pub(crate) fn is_impaired(&self) -> bool {
        self.state == BrokerState::Confirming && !self.detail.is_empty()
    }
}

/// What one node saw of one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observation {
    /// The broker's status as the node saw it.
    pub status: BrokerStatus,
    /// How long the broker had been in that state when the observation was sent.
    pub lasted: Duration,
    /// How long ago the broker last stopped or came back, if this node saw it do so.
    pub since_restart: Option<Duration>,
}

/// One node's observations of every broker, by cluster.
pub type Observations = BTreeMap<ClusterName, BTreeMap<BrokerName, Observation>>;

/// The conclusion about one cluster, for one observing site.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// The cluster's condition.
    pub health: Health,
    /// The cause of that condition. It may be empty.
    pub detail: String,
    /// Each broker's condition.
    pub brokers: BTreeMap<BrokerName, BrokerStatus>,
}

impl Verdict {
    /// Returns the state of `broker`.
    pub fn broker(&self, broker: &BrokerName) -> BrokerState {
        self.brokers.get(broker).map_or(BrokerState::Unknown, |status| status.state)
    }

    /// Returns the verdict for a site whose nodes do not report, on a cluster that the other sites
    /// cannot reach.
    pub(crate) fn unobserved(site: &SiteName) -> Self {
        Self { detail: format!("no node in {site} reports"), ..Self::default() }
    }

    pub(crate) fn is_unobserved(&self) -> bool {
        self.brokers.is_empty() && !self.detail.is_empty()
    }

    /// Returns each configuration error, with its broker's name.
    pub fn config_errors(&self) -> impl Iterator<Item = String> {
        self.brokers.iter().filter_map(|(broker, status)| {
            status.config_error.as_ref().map(|error| format!("broker {broker}: {error}"))
        })
    }

    /// Returns the health and its cause, such as "blocked (memory alarm)".
    pub fn summary(&self) -> String {
        if self.detail.is_empty() {
            self.health.to_string()
        } else {
            format!("{} ({})", self.health, self.detail)
        }
    }
}

/// A verdict that has been committed to the log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommittedVerdict {
    /// The verdict.
    pub verdict: Verdict,
    /// When the verdict's health last changed.
    pub since: Timestamp,
}

/// A verdict that is to replace the committed one.
#[derive(Clone, Debug, PartialEq)]
pub struct VerdictChange {
    /// The cluster that the verdict is about.
    pub cluster: ClusterName,
    /// The observing site.
    pub site: SiteName,
    /// The new verdict.
    pub verdict: Verdict,
}
