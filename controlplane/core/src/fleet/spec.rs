//! What a fleet file says, with every default filled in.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::drill::DrillSchedule;
use crate::names::{BrokerName, ClusterName, PairName, RouteName, SiteName};
use crate::topology::Topology;
use crate::words::words;

/// One fleet file. The lists keep the file's order, so that a problem can name its line.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FleetSpec {
    /// Sites beside those that have nodes.
    pub sites: Vec<SiteName>,
    /// The clusters.
    pub clusters: Vec<ClusterSpec>,
    /// The pairs.
    pub pairs: Vec<PairSpec>,
    /// The routes.
    pub routes: Vec<RouteSpec>,
    /// Passwords to set. A cluster without one keeps what is stored.
    pub passwords: BTreeMap<ClusterName, Sealed>,
}

/// An encrypted password. Sealing is deterministic, so equal bytes mean an unchanged password.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Sealed(pub Vec<u8>);

impl fmt::Debug for Sealed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sealed")
    }
}

words! {
    /// The broker software.
    #[derive(Default)]
    ClusterKind {
        /// RabbitMQ.
        #[default]
        Rabbitmq = "rabbitmq",
        /// RocketMQ.
        Rocketmq = "rocketmq",
    }
}

words! {
    /// What a cluster does when its brokers lose sight of each other.
    #[derive(Default)]
    SplitBrain {
        /// The minority stops.
        #[default]
        PauseMinority = "pause-minority",
        /// All go on, and the losers restart when the split ends.
        Autoheal = "autoheal",
        /// All go on.
        Ignore = "ignore",
    }
}

words! {
    /// How a pair's clusters share its traffic.
    #[derive(Default)]
    Mode {
        /// Each site publishes to its own cluster.
        #[default]
        ActiveActive = "active-active",
        /// All publish to one cluster.
        SingleActive = "single-active",
    }
}

words! {
    /// How a pair's clusters are linked.
    #[derive(Default)]
    Federation {
        /// A message moves to where a consumer is.
        #[default]
        Queue = "queue",
        /// Each site gets a copy.
        Exchange = "exchange",
        /// They are not.
        None = "none",
    }
}

words! {
    /// What Tandem does about a pair's topology and links.
    #[derive(Default)]
    Sync {
        /// It makes the clusters equal, and links them.
        #[default]
        Full = "full",
        /// It reports what differs, and changes nothing.
        ReportOnly = "report-only",
        /// It does not look.
        Off = "off",
    }
}

/// A cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterSpec {
    /// Its name.
    pub name: ClusterName,
    /// Its software.
    pub kind: ClusterKind,
    /// Where it is.
    pub site: SiteName,
    /// Its policy for a split between its brokers.
    pub split_brain: SplitBrain,
    /// The probe's user, or RocketMQ's access key.
    pub username: String,
    /// Where the probe's queue lives. The default stands for Tandem's own vhost, if its user may
    /// make one.
    pub probe_vhost: String,
    /// The CAs of its TLS listeners as PEM, or empty for the system's.
    pub ca_pem: String,
    /// What it can carry.
    pub capacity: Capacity,
    /// Whether its queue leaders are spread evenly unasked.
    pub auto_balance: bool,
    /// The query of the URIs with which its links connect to the other cluster, or empty.
    pub link_options: String,
    /// Its servers, if it is RabbitMQ.
    pub brokers: Vec<BrokerSpec>,
    /// Its name servers as `host:port`, if it is RocketMQ.
    pub name_servers: Vec<String>,
    /// Its `brokerClusterName`, or empty for all that those know.
    pub broker_cluster: String,
    /// How long its clients take to learn a route.
    pub route_refresh: Duration,
}

/// One server of a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerSpec {
    /// By default, the host and port of `amqp`.
    pub name: BrokerName,
    /// The endpoint that edges are given.
    pub amqp: String,
    /// The management API.
    pub management: String,
}

/// What a cluster can carry, as far as its owner has said.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Messages published per second.
    pub messages_per_second: Option<u64>,
    /// Queues.
    pub queues: Option<u64>,
    /// Client connections.
    pub connections: Option<u64>,
}

/// A pair.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PairSpec {
    /// Its name.
    pub name: PairName,
    /// One cluster, or two in different sites.
    pub clusters: Vec<ClusterName>,
    /// How they share the traffic.
    pub mode: Mode,
    /// How they are linked.
    pub federation: Federation,
    /// When traffic returns.
    pub failback: Failback,
    /// When it is drilled, and when not.
    pub drill: DrillSchedule,
    /// What is done about its topology and links.
    pub sync: Sync,
    /// The messages that each queue of exchange federation holds before it drops its oldest.
    /// With none, it drops nothing.
    pub link_backlog: Option<u64>,
    /// What must be on both clusters. It is shared, since pairs are copied often.
    pub topology: Arc<Topology>,
}

impl PairSpec {
    /// Whether its clusters are meant to have links. A queue's would reorder a single-active pair.
    pub fn is_federated(&self) -> bool {
        let has_links = match self.federation {
            Federation::Queue => self.mode == Mode::ActiveActive,
            federation => federation == Federation::Exchange,
        };
        self.clusters.len() == 2 && has_links
    }

    /// Whether it has links to judge.
    pub fn is_linked(&self) -> bool {
        self.is_federated() && self.sync != Sync::Off
    }
}

/// When publishers return to a cluster that has recovered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failback {
    /// After it has been stable for this long, or longer if it flaps.
    After(Duration),
    /// When an operator says so.
    Never,
}

impl Default for Failback {
    fn default() -> Self {
        Self::After(Duration::from_secs(30))
    }
}

impl fmt::Display for Failback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::After(period) => humantime::format_duration(*period).fmt(f),
            Self::Never => f.write_str("never"),
        }
    }
}

impl std::str::FromStr for Failback {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if crate::words::spells(text, "never") {
            return Ok(Self::Never);
        }
        let period = humantime::parse_duration(text);
        period
            .map(Self::After)
            .map_err(|_| r#"must be a time such as "30s" or "5m", or "never""#.into())
    }
}

/// A route.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteSpec {
    /// What clients ask for.
    pub name: RouteName,
    /// The vhost on the brokers.
    pub vhost: String,
    /// The pairs that carry it, by weight.
    pub pairs: BTreeMap<PairName, u32>,
    /// How its messages are shared among those.
    pub spread: Spread,
    /// The one RocketMQ topic that it is, if it is not a whole cluster.
    pub only_topic: Option<String>,
}

words! {
    /// How a route's messages are shared among its pairs.
    #[derive(Default)]
    Spread {
        /// Each goes to any pair, by weight.
        #[default]
        Message = "message",
        /// Routing keys are shared by weight, and each stays on one pair.
        RoutingKey = "routing-key",
    }
}

/// The vhost of a route or probe that names none.
pub const DEFAULT_VHOST: &str = "/";
