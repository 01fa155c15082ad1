//! What can be wrong with a pair, and the remedy for each.

use std::fmt;

use crate::base::ClusterName;

/// What a finding is about. The kinds up to and including `Room` make a pair unready, and the rest
/// are advice. "The cluster" is the one that the [`Finding`] names.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FindingKind {
    /// The pair has no standby, is frozen, or has a cluster that is not healthy.
    Health,
    /// The cluster has not been compared with the other one since it came back.
    Unchecked,
    /// The cluster's management API could not be read.
    Unreadable,
    /// The cluster has lost an object, which has not been restored yet.
    Lost,
    /// The cluster lacks an object that has not been created yet, or could not be.
    Missing,
    /// An object was deleted from the cluster, and may still be in use on the other one.
    Deleted,
    /// So many objects were deleted from the cluster that the deletions wait for an operator.
    Held,
    /// An object's settings differ between the two clusters, or from the fleet file.
    Conflict,
    /// The cluster's version does not support an object that the fleet file declares.
    Unsupported,
    /// The link that brings messages to the cluster is broken, or not known to work.
    Link,
    /// The users, upstreams or policies of Tandem's links on the cluster need changes.
    LinkDrift,
    /// Many messages wait for a link in a queue on the cluster.
    Backlog,
    /// A queue that cannot be linked has only direct consumers.
    Unlinked,
    /// Clients publish to an unlinked exchange on only one of the clusters.
    Uncopied,
    /// The cluster lacks a shovel or an upstream that Tandem cannot safely copy.
    OneSided,
    /// The cluster lacks a plugin that the other cluster's traffic needs.
    Plugin,
    /// Some edges are too old for a feature that the cluster uses.
    OldEdges,
    /// The cluster cannot hold the copies of some protected queues yet.
    NoCopies,
    /// The cluster could not carry both sites' load.
    Room,
    /// A link's queue on the cluster has dropped messages.
    Overflow,
    /// The cluster still has the copy of an object whose original was deleted.
    Leftover,
    /// A policy of the user's federates with every upstream, so Tandem adds no links.
    OwnLinks,
    /// Something about the cluster could not be checked.
    Unknown,
    /// The cluster's version has different default limits from the other cluster's.
    Versions,
    /// The cluster has fewer than three brokers.
    FewBrokers,
    /// The cluster's members are not the brokers that the fleet file lists.
    Brokers,
    /// The cluster has queues that live on only one broker.
    Unreplicated,
    /// The cluster has queues that are not durable.
    Transient,
    /// The cluster has single-active-consumer queues in an active-active pair, where each cluster
    /// picks its own active consumer.
    SingleConsumer,
    /// The cluster has more queues than its capacity, or than a default if it states none.
    ManyQueues,
    /// Applications connect to the cluster directly, not through an edge.
    DirectClients,
    /// The cluster's real split-brain policy cannot be read through its API.
    SplitBrain,
    /// Some of a RocketMQ cluster's name servers do not answer, or they list something unusable.
    NameServers,
    /// A RocketMQ cluster has too many servers on one host.
    Crowded,
    /// A RocketMQ cluster has brokers that take no writes.
    Closed,
    /// A RocketMQ cluster has brokers without a slave.
    NoSlave,
    /// The cluster has messages in the queue of a link that no longer exists.
    Unread,
    /// An operator policy may limit the cluster's link queues.
    LinkLimit,
    /// The cluster lacks a plugin, a feature or a limit that the other cluster has.
    Features,
    /// The cluster does not accept a setting that the other cluster uses.
    Obsolete,
    /// The cluster's brokers are behind one address, such as a load balancer's.
    Balanced,
    /// The cluster's management API has no statistics.
    NoStatistics,
    /// With a broker out, the cluster would confirm messages that reach only some of their queues.
    PartlyRouted,
    /// After a switch, an ordered topic's sends would be held for good, or a group would see them reordered.
    Order,
    /// A queue, a policy or a client would not work in the same way with the cluster's quorum queues.
    Untranslated,
    /// Something keeps messages of a protected queue from getting copies, or their copies from being removed.
    Unprotected,
}

impl FindingKind {
    /// Whether a finding of this kind makes the pair unready.
    pub fn blocks_readiness(self) -> bool {
        self <= Self::Room
    }

    /// The lowest machine version that knows this kind.
    #[rustfmt::skip]
    pub(super) fn machine_version(self) -> u32 {
        use FindingKind::*;
        match self {
            Health | Unchecked | Unreadable | Lost | Missing | Deleted | Conflict | Unsupported
            | Link | LinkDrift | Backlog | Room | Overflow | Leftover | OwnLinks | Unknown
            | Versions | FewBrokers | Brokers | Unreplicated | Transient | SingleConsumer
            | ManyQueues | DirectClients | SplitBrain | NameServers | Crowded | Closed | NoSlave
            => 1,
            Unlinked | Uncopied | OneSided | Plugin | Unread | LinkLimit | Features | Obsolete
            | Balanced | NoStatistics | PartlyRouted | Order | OldEdges | Held | Untranslated
            | NoCopies | Unprotected => 2,
        }
    }

    /// Whether a pass must survey both clusters to find this kind, or to clear it.
    pub(super) fn is_about_topology(self) -> bool {
        matches!(
            self,
            Self::Lost
                | Self::Missing
                | Self::Deleted
                | Self::Held
                | Self::Conflict
                | Self::Unsupported
                | Self::Leftover
                | Self::OneSided
                | Self::Plugin
                | Self::PartlyRouted
        )
    }

    /// Returns what an operator should do about a finding of this kind.
    #[rustfmt::skip]
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Health => "finish the upgrade of the nodes, which then say more",
            Self::Unchecked => "wait a few seconds, until the leader has compared the two clusters",
            Self::Unreadable => r#"check that its management API answers, and that Tandem's user has the administrator tag (on RocketMQ, is a super user); or set sync = "off" on the pair"#,
            Self::Lost | Self::Missing | Self::LinkDrift => r#"Tandem sees to it within seconds if the pair has sync = "full" and the broker allows the change; otherwise create or change these objects by hand"#,
            Self::Deleted | Self::Held => "run `tandem sync PAIR --from CLUSTER --dry-run`: from this cluster to pass the deletions on, or from the other to undo them; on RocketMQ, delete or create the object by hand",
            Self::Conflict => "run `tandem sync PAIR --from CLUSTER --dry-run` with the cluster that is right; change the object by hand if it is in the fleet file, or on RocketMQ",
            Self::Untranslated => "change the queue, policy or client as shown, or accept the difference, before traffic moves to this cluster",
            Self::NoCopies => "Tandem sees to it within seconds, if the broker allows the change; otherwise remove the cause shown",
            Self::Unprotected => "connect the queue's publishers and consumers through this release's proxy or SDK, and feed it through direct, topic, fanout or headers exchanges; or accept what is shown",
            Self::Unsupported => r#"set type = "quorum" on the queue in the fleet file"#,
            Self::Link => "check that each cluster's brokers can reach the other's amqp URLs, and run `rabbitmqctl federation_status` to see the link's error",
            Self::Backlog => "repair the link before its queue fills the broker, or reaches the pair's link_backlog and drops messages",
            Self::Unlinked => "connect one of the queue's consumers through the proxy or the SDK; or remove the cause shown: set a dead-letter-routing-key, replicate the queue, or raise the vhost's max-connections",
            Self::Uncopied => "connect the exchange's publishers through this release's proxy or SDK, which publishes to both clusters",
            Self::OneSided => "make one of the same name there (a shovel or an upstream, as shown), with that cluster's addresses; Tandem copies a shovel only if all its URIs are amqp:// with no host",
            Self::Plugin => "enable the plugin on this cluster's brokers with `rabbitmq-plugins enable`",
            Self::Unread => "consume or move the messages in that queue, or delete the queue",
            Self::LinkLimit => "if the operator policy's pattern matches names that start with `federation: `, change it to exclude them; otherwise messages for the other site may be dropped",
            Self::Features => "give both clusters the same features and limits, or make sure that no application depends on the difference",
            Self::Obsolete => "make sure that no application declares or needs these settings; Tandem copies the objects without them",
            Self::Balanced => "if the brokers have addresses of their own, list each one in the fleet file",
            Self::NoStatistics => "check the listed values by hand, or set management.disable_stats = false on the brokers",
            Self::Room => "add brokers or raise the limit shown, and update the cluster's capacity in the fleet file",
            Self::Overflow => "the last dropped messages are in the queue tandem.link.overflow; purge that queue to clear this finding",
            Self::Leftover => "run `tandem sync PAIR --from CLUSTER --dry-run` with the other cluster, or delete the object from this one",
            Self::OwnLinks => "to let Tandem add its links and send test messages, make that policy name your own upstreams instead of the set `all`",
            Self::Unknown => "state the cluster's capacity in the fleet file, and check that its management API answers; `tandem sync` makes sure of a password",
            Self::Versions => "keep applications within both versions' limits, or run the same version on both clusters",
            Self::FewBrokers => "run at least three brokers, so that the cluster survives the loss of one",
            Self::Brokers => "list each of the cluster's brokers once in the fleet file",
            Self::Unreplicated => "use quorum queues, which survive the loss of a broker",
            Self::PartlyRouted => "use quorum queues behind these exchanges; otherwise Tandem moves publishers off the cluster whenever one of its brokers stops",
            Self::Order => "start a consumer in each group shown, or delete the group with `mqadmin deleteSubGroup -r true`; pause the topic's producers during a switch if a broadcast group needs its order",
            Self::OldEdges => "upgrade these proxies and SDKs",
            Self::NameServers => "compare the cluster's name_servers and broker_cluster in the fleet file with the output of `mqadmin clusterList`",
            Self::Crowded => "move brokers to other hosts with `tandem broker relocate`",
            Self::Closed => "run `tandem broker list` to see the state of each broker",
            Self::NoSlave => "give each of these brokers a slave; without one, a lost disk loses the broker's messages",
            Self::Transient => "declare the queues as durable, or have the applications declare them each time they connect",
            Self::SingleConsumer => r#"put queues that need one consumer, or strict order, on a pair with mode = "single-active""#,
            Self::ManyQueues => "spread the routes over more pairs, or state a higher capacity.queues",
            Self::DirectClients => r#"connect these applications through the proxy or the SDK; or have them follow Tandem's directions themselves, and start their connections' names with "tandem ""#,
            Self::SplitBrain => "check the setting on each broker: rabbitmqctl eval 'application:get_env(rabbit, cluster_partition_handling).'",
        }
    }
}

/// Something wrong with one cluster of a pair.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    /// The kind of problem.
    pub kind: FindingKind,
    /// The cluster that has the problem.
    pub cluster: ClusterName,
    /// The details, such as the objects concerned. The text must stay the same while the problem lasts,
    /// because each change is committed to the log.
    pub detail: String,
}

impl Finding {
    /// Returns the finding in a form that nodes of `machine_version` can store. If they do not know its
    /// kind, a finding that makes the pair unready becomes a `Health` finding, and advice is dropped.
    pub fn for_version(self, machine_version: u32) -> Option<Self> {
        if self.kind.machine_version() <= machine_version {
            return Some(self);
        }
        let detail = self.to_string();
        self.kind.blocks_readiness().then_some(Self { kind: FindingKind::Health, detail, ..self })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use FindingKind as Kind;

        let Self { kind, cluster, detail } = self;
        let predicate = match kind {
            Kind::Health | Kind::Link => return f.write_str(detail),
            Kind::Unchecked => "has not had its topology checked since it came back",
            Kind::Unreadable => "cannot be checked: ",
            Kind::Lost => "has lost ",
            Kind::Missing => "lacks ",
            Kind::Deleted => "lacks what was deleted from it alone: ",
            Kind::Held => "has had many objects deleted at once, which wait for `tandem sync`: ",
            Kind::Untranslated => "has quorum queues, and cannot translate ",
            Kind::Conflict => "differs from the other cluster, or from the fleet file, in ",
            Kind::NoCopies => "is not ready to hold copies: ",
            Kind::Unprotected => "has gaps in its protection: ",
            Kind::Unsupported => "has no mirrored queues, and so cannot have ",
            Kind::LinkDrift => "needs changes to its links: ",
            Kind::Backlog => "holds many messages for a link in ",
            Kind::Unlinked => {
                "has no link for these queues, whose direct consumers would miss the messages on the other cluster: "
            }
            Kind::Uncopied => "and the other cluster do not both get what is published to ",
            Kind::OneSided => "lacks what Tandem cannot safely copy: ",
            Kind::Plugin => "lacks the plugin for ",
            Kind::Unread => "holds messages that no link will take, in ",
            Kind::LinkLimit => "may limit the queues in which messages wait for a link, by ",
            Kind::Features => "does not have what the other cluster has: ",
            Kind::Obsolete => "does not accept ",
            Kind::Balanced => {
                return write!(
                    f,
                    "{cluster} has {detail} brokers behind one address, so Tandem cannot see which of them is out, or cut off from the others"
                );
            }
            Kind::NoStatistics => "keeps no statistics, so these are unknown: ",
            Kind::Room => "has too little room for both sites' ",
            Kind::Overflow => "has dropped messages that waited for a link: ",
            Kind::Leftover => "still has what was deleted from the other cluster: ",
            Kind::OwnLinks => "is left to your own links, since the upstream set `all` is used by ",
            Kind::Unknown => "could not be checked for ",
            Kind::Versions => {
                "runs RabbitMQ 4, whose default limits differ from the other cluster's: "
            }
            Kind::FewBrokers => "has too few brokers: ",
            Kind::Brokers => "has other brokers than the fleet file says: ",
            Kind::Unreplicated => "does not replicate ",
            Kind::PartlyRouted => {
                "could confirm a message that misses an unreplicated queue while the queue's broker is out, if it is published to "
            }
            Kind::Order => "has ordered topics that could not move in order: ",
            Kind::OldEdges => "uses a feature for which these edges are too old: ",
            Kind::NameServers => "cannot be listed completely: ",
            Kind::Crowded => "has crowded hosts: ",
            Kind::Closed => "has brokers that take no writes: ",
            Kind::NoSlave => "has no slave for ",
            Kind::Transient => "has transient queues, which Tandem does not copy: ",
            Kind::SingleConsumer => {
                "and the other cluster each pick their own active consumer for "
            }
            Kind::ManyQueues => "has too many queues: ",
            Kind::DirectClients => "has applications that would not follow a failover: ",
            Kind::SplitBrain => "has a split_brain policy that the API cannot show, declared as ",
        };
        write!(f, "{cluster} {predicate}{detail}")
    }
}
