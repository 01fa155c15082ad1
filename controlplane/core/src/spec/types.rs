//! The contents of a fleet file, with every default filled in.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::declared::Topology;
use super::drill_schedule::DrillSchedule;
use super::protect::{ProtectRule, RecoverAfter};
use crate::base::{BrokerName, ClusterName, PairName, RouteName, SiteName, matches_word};

/// One fleet file. The lists keep the file's order, so that a problem can name its line.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FleetSpec {
    /// Additional sites, which have no nodes.
    pub sites: Vec<SiteName>,
    /// The clusters.
    pub clusters: Vec<ClusterSpec>,
    /// The pairs.
    pub pairs: Vec<PairSpec>,
    /// The routes.
    pub routes: Vec<RouteSpec>,
    /// The passwords to set. A cluster that is not listed keeps its stored password.
    pub passwords: BTreeMap<ClusterName, Sealed>,
}

/// An encrypted password. The encryption is deterministic, so equal bytes mean an unchanged password.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Sealed(pub Vec<u8>);

impl fmt::Debug for Sealed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sealed")
    }
}

/// The broker software.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClusterKind {
    /// RabbitMQ.
    #[default]
    Rabbitmq,
    /// RocketMQ.
    Rocketmq,
}

/// How a RocketMQ cluster's servers are reached.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsMode {
    /// Without TLS.
    #[default]
    Off,
    /// A trusted CA must have signed the server's certificate, for the server's address.
    VerifyFull,
    /// A trusted CA must have signed the server's certificate, for any name.
    VerifyCa,
    /// The connection is encrypted, but any certificate is accepted.
    Unverified,
}

/// What a cluster does when a network partition separates its brokers.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SplitBrain {
    /// The brokers in the minority pause.
    #[default]
    PauseMinority,
    /// All brokers keep running. When the partition ends, those on the losing side restart.
    Autoheal,
    /// All brokers keep running.
    Ignore,
}

/// How a pair's clusters share its traffic.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// Each site publishes to its own cluster.
    #[default]
    ActiveActive,
    /// Every site publishes to the same cluster.
    SingleActive,
}

/// How a pair's clusters are linked.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Federation {
    /// Queue federation: a message moves to the cluster that has a consumer for it.
    #[default]
    Queue,
    /// Exchange federation: each site gets a copy of every message.
    Exchange,
    /// The clusters are not linked.
    None,
}

/// What Tandem does about a pair's topology and links.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sync {
    /// Tandem makes the clusters equal, and links them.
    #[default]
    Full,
    /// Tandem reports the differences, and changes nothing.
    ReportOnly,
    /// Tandem does not check the topology or the links.
    Off,
}

/// What a fleet file says about a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterSpec {
    /// The cluster's name.
    pub name: ClusterName,
    /// The broker software that the cluster runs.
    pub kind: ClusterKind,
    /// The site that the cluster is in.
    pub site: SiteName,
    /// What the cluster does when a network partition separates its brokers.
    pub split_brain: SplitBrain,
    /// The user that Tandem logs in as, or the access key on RocketMQ.
    pub username: String,
    /// The vhost of the probe's queue. With the default value, Tandem uses a vhost of its own if its
    /// user is allowed to create one.
    pub probe_vhost: String,
    /// The CA certificates for the cluster's TLS listeners, as PEM. If it is empty, the system's are
    /// used.
    pub ca_pem: String,
    /// The load that the cluster can carry.
    pub capacity: Capacity,
    /// Whether Tandem rebalances the cluster's queue leaders automatically.
    pub auto_balance: bool,
    /// The query string of the URIs with which this cluster's links connect to the other cluster, or
    /// empty.
    pub link_options: String,
    /// The brokers of a RabbitMQ cluster.
    pub brokers: Vec<BrokerSpec>,
    /// The name servers of a RocketMQ cluster, as `host:port`.
    pub name_servers: Vec<String>,
    /// The `brokerClusterName` of a RocketMQ cluster. If it is empty, the cluster is every broker that
    /// the name servers know.
    pub broker_cluster: String,
    /// How long a RocketMQ cluster's clients take to learn of a changed topic route.
    pub route_refresh: Duration,
    /// How a RocketMQ cluster's servers are reached.
    pub tls: TlsMode,
    /// Whether durable classic queues become quorum queues on this cluster.
    pub makes_quorum_queues: bool,
}

/// One server of a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BrokerSpec {
    /// The broker's name. The default is the host and port of `amqp`.
    pub name: BrokerName,
    /// The AMQP URL that edges connect to.
    pub amqp: String,
    /// The URL of the management API.
    pub management: String,
}

/// The load that a cluster can carry. A limit is `None` if the fleet file does not state it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Messages published per second.
    pub messages_per_second: Option<u64>,
    /// The number of queues.
    pub queues: Option<u64>,
    /// The number of client connections.
    pub connections: Option<u64>,
}

/// What a fleet file says about a pair.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PairSpec {
    /// The pair's name.
    pub name: PairName,
    /// One cluster, or two in different sites.
    pub clusters: Vec<ClusterName>,
    /// How the clusters share the traffic.
    pub mode: Mode,
    /// How the clusters are linked.
    pub federation: Federation,
    /// When publishers return to a cluster that has recovered.
    pub failback: Failback,
    /// When drills run automatically, and when none may start.
    pub drill: DrillSchedule,
    /// What Tandem does about the pair's topology and links.
    pub sync: Sync,
    /// How many messages each link queue of exchange federation holds before it drops its oldest. With
    /// `None`, it drops nothing.
    pub link_backlog: Option<u64>,
    /// The RocketMQ topics that are ordered, whatever their settings and their consumers show.
    pub ordered_topics: Vec<String>,
    /// Which queues have a copy of each message on the other cluster.
    pub protect: Vec<ProtectRule>,
    /// When a dead cluster's protected queues are recovered.
    pub recover_after: RecoverAfter,
    /// The objects that must exist on both clusters. They are in an `Arc` because pairs are cloned
    /// often.
    pub topology: Arc<Topology>,
}

impl PairSpec {
    /// Whether the pair's clusters should have links. A single-active pair gets no queue federation,
    /// because that would reorder its messages.
    pub fn is_federated(&self) -> bool {
        let has_links = match self.federation {
            Federation::Queue => self.mode == Mode::ActiveActive,
            federation => federation == Federation::Exchange,
        };
        self.clusters.len() == 2 && has_links
    }

    /// Whether the pair has links whose state Tandem checks.
    pub fn has_monitored_links(&self) -> bool {
        self.is_federated() && self.sync != Sync::Off
    }
}

/// When publishers return to a cluster that has recovered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failback {
    /// After the cluster has been stable for this long, or for longer if it has been flapping.
    After(Duration),
    /// Only when an operator gives the command.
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
        if matches_word(text, "never") {
            return Ok(Self::Never);
        }
        let period = humantime::parse_duration(text);
        period
            .map(Self::After)
            .map_err(|_| r#"must be a time such as "30s" or "5m", or "never""#.into())
    }
}

/// What a fleet file says about a route.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteSpec {
    /// The name that clients ask for.
    pub name: RouteName,
    /// The vhost on the brokers.
    pub vhost: String,
    /// The pairs that carry the route, each with its weight.
    pub pairs: BTreeMap<PairName, u32>,
    /// How the route's messages are shared among its pairs.
    pub spread: Spread,
    /// The RocketMQ topic that the route is limited to. With `None`, the route covers the whole
    /// cluster.
    pub only_topic: Option<String>,
}

/// How a route's messages are shared among its pairs.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spread {
    /// Each message may go to any pair, chosen by weight.
    #[default]
    Message,
    /// Routing keys are shared out by weight, and all messages with the same key go to the same pair.
    RoutingKey,
}

/// The default `route_refresh`. It is longer than a remoting client behind RocketMQ's own proxy takes
/// to learn of a changed topic route.
pub const DEFAULT_ROUTE_REFRESH: Duration = Duration::from_secs(80);

/// The options for applying a fleet file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ApplyOptions {
    /// Remove the objects that an earlier file created and this file does not list.
    pub prune: bool,
    /// Undo later live changes instead of reporting a conflict.
    pub overwrite: bool,
}

crate::base::impl_from_word!(ClusterKind, SplitBrain, Mode, Federation, Sync, Spread, TlsMode);
