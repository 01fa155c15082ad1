//! What nodes see of brokers, and what is concluded about clusters.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::names::{BrokerName, ClusterName, SiteName};
use crate::time::Timestamp;
use crate::words::words;

words! {
    /// The condition of a cluster, as one site sees it.
    #[derive(Default)]
    Health {
        /// Every broker confirms.
        Healthy = "healthy",
        /// Some brokers are out or hang on declarations, and the rest confirm.
        Degraded = "degraded",
        /// A memory or disk alarm blocks publishers.
        Blocked = "blocked",
        /// A broker is cut off or silent.
        Partitioned = "partitioned",
        /// No broker confirms.
        Down = "down",
        /// Nobody can tell. This is not an outage.
        #[default]
        Unknown = "unknown",
    }
}

words! {
    /// The condition of a broker. When nodes of one site disagree, the earlier variant is
    /// believed: an alarm is the broker's own word, and one node's trouble is not an outage.
    #[derive(Default)]
    BrokerState {
        /// It announced an alarm.
        Blocked = "blocked",
        /// It confirms the probe's messages.
        Confirming = "confirming",
        /// It answers, but does not confirm.
        Stalled = "stalled",
        /// It refuses connections: it was stopped or killed.
        Stopped = "stopped",
        /// It does not answer: it is frozen or out of reach.
        Silent = "silent",
        /// It has not been probed yet, or cannot be with this configuration.
        #[default]
        Unknown = "unknown",
    }
}

/// A broker's state, with what is known around it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Finding {
    /// Its condition.
    pub state: BrokerState,
    /// The cause, in a few words that stay the same while the condition lasts.
    pub detail: String,
    /// What is wrong with its entry in the fleet, or with its set-up.
    pub config_error: Option<String>,
    /// The broker's software version.
    pub version: Option<String>,
}

impl Finding {
    /// Whether it confirms, but fails at something else that applications need.
    pub(crate) fn is_impaired(&self) -> bool {
        self.state == BrokerState::Confirming && !self.detail.is_empty()
    }
}

/// What one node saw of one broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observation {
    /// What it saw.
    pub finding: Finding,
    /// How long the broker had been in that state when this was sent.
    pub lasted: Duration,
    /// How long ago the broker last stopped or came back, if this node saw it do so.
    pub since_restart: Option<Duration>,
}

/// All that one node sees.
pub type Observations = BTreeMap<ClusterName, BTreeMap<BrokerName, Observation>>;

/// The conclusion about one cluster, for one observing site.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// The cluster's condition.
    pub health: Health,
    /// The cause, or empty.
    pub detail: String,
    /// Each broker's condition.
    pub brokers: BTreeMap<BrokerName, Finding>,
}

impl Verdict {
    /// The state of `broker`.
    pub fn broker(&self, broker: &BrokerName) -> BrokerState {
        self.brokers.get(broker).map_or(BrokerState::Unknown, |finding| finding.state)
    }

    /// The verdict of a site whose nodes do not report, on a cluster that the others cannot reach.
    pub(crate) fn unobserved(site: &SiteName) -> Self {
        Self { detail: format!("no node in {site} reports"), ..Self::default() }
    }

    pub(crate) fn is_unobserved(&self) -> bool {
        self.brokers.is_empty() && !self.detail.is_empty()
    }

    /// Each configuration error, with its broker's name.
    pub fn config_errors(&self) -> impl Iterator<Item = String> {
        self.brokers.iter().filter_map(|(broker, finding)| {
            finding.config_error.as_ref().map(|error| format!("broker {broker}: {error}"))
        })
    }

    /// The health and its cause, such as "blocked (memory alarm)".
    pub fn summary(&self) -> String {
        if self.detail.is_empty() {
            self.health.to_string()
        } else {
            format!("{} ({})", self.health, self.detail)
        }
    }
}

/// A verdict in the log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Committed {
    /// The verdict.
    pub verdict: Verdict,
    /// When its health last changed.
    pub since: Timestamp,
}
