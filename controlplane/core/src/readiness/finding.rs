//! What can be wrong with a pair, and the remedy for each.

use std::fmt;

use crate::names::ClusterName;
use crate::words::words;

words! {
    /// What a finding is about. Those up to `Room` make a pair unready.
    FindingKind {
        /// The pair has no standby, is frozen, or has a cluster that is not well.
        Health = "health",
        /// A cluster has not been compared with the other since it came back.
        Unchecked = "unchecked",
        /// Its management API could not be read.
        Unreadable = "unreadable",
        /// It has lost something that it had, and has not got it back.
        Lost = "lost",
        /// It lacks something that has not been made, or could not be.
        Missing = "missing",
        /// It lacks something that was deleted from it, and may be in use on the other.
        Deleted = "deleted",
        /// Something has different settings on the two clusters, or in the fleet file.
        Conflict = "conflict",
        /// Its version cannot have something that the fleet file declares.
        Unsupported = "unsupported",
        /// The link that feeds it is broken, or not known to work.
        Link = "link",
        /// The links' own objects on it are not as they should be.
        LinkDrift = "link-drift",
        /// A link's queue on it is over half full.
        Backlog = "backlog",
        /// It could not carry both sites' load.
        Room = "room",
        /// A link's queue on it has dropped messages.
        Overflow = "overflow",
        /// It has the copy of something that was deleted where it began.
        Leftover = "leftover",
        /// A policy federates with every upstream, so Tandem adds none.
        OwnLinks = "own-links",
        /// Something about it cannot be told.
        Unknown = "unknown",
        /// Its version has other limits than the other cluster's.
        Versions = "versions",
        /// It has fewer than three brokers.
        FewBrokers = "few-brokers",
        /// Its members are not those of the fleet file.
        Brokers = "brokers",
        /// It has queues that live on one broker.
        Unreplicated = "unreplicated",
        /// It has queues that are not durable.
        Transient = "transient",
        /// It has queues for one consumer at a time, in a pair on which each cluster picks its own.
        SingleConsumer = "single-consumer",
        /// It has a great many queues.
        ManyQueues = "many-queues",
        /// Applications connect straight to it.
        DirectClients = "direct-clients",
        /// Its policy for a split cannot be read from outside.
        SplitBrain = "split-brain",
        /// Not all its name servers answer, or they list what cannot be used.
        NameServers = "name-servers",
        /// It has too many servers on one host.
        Crowded = "crowded",
        /// It has brokers that take no writes.
        Closed = "closed",
        /// It has brokers without a slave.
        NoSlave = "no-slave",
    }
}

impl FindingKind {
    /// Whether it makes the pair unready.
    pub fn blocks(self) -> bool {
        self <= Self::Room
    }

    /// Whether it takes a survey of both clusters to tell.
    pub(super) fn is_of_topology(self) -> bool {
        matches!(
            self,
            Self::Lost
                | Self::Missing
                | Self::Deleted
                | Self::Conflict
                | Self::Unsupported
                | Self::Leftover
        )
    }

    /// What to do about it.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Health => "see `tandem status`",
            Self::Unchecked => "wait a few seconds",
            Self::Unreadable => {
                r#"Tandem's user needs the administrator tag, or on RocketMQ to be a super user, unless the pair has sync = "off""#
            }
            Self::Lost | Self::Missing | Self::LinkDrift => {
                r#"Tandem sees to it within seconds if the pair has sync = "full" and the broker lets it; or do it by hand"#
            }
            Self::Deleted => "delete it from the other cluster too, or make it again",
            Self::Conflict => {
                "make both alike by hand; or delete the wrong one, and declare it in the fleet file"
            }
            Self::Unsupported => r#"give the queue type = "quorum""#,
            Self::Link => {
                "check that the brokers reach each other's amqp URLs, and see `rabbitmqctl federation_status`"
            }
            Self::Backlog => {
                "mend the link before the queue is full, or raise the pair's link_backlog"
            }
            Self::Room => {
                "add brokers or raise their limits, and bring the cluster's capacity up to date"
            }
            Self::Overflow => {
                "the queue tandem.link.overflow has the last of them; purge it to clear this"
            }
            Self::Leftover => "delete it here too",
            Self::OwnLinks => {
                "name your upstreams in that policy, if Tandem is to link the rest and send test messages"
            }
            Self::Unknown => {
                "state its capacity in the fleet file, and see that its management API answers"
            }
            Self::Versions => "keep within both versions' limits, or run one version on both",
            Self::FewBrokers => "run three, so that the loss of one is not the loss of the cluster",
            Self::Brokers => "list each of the cluster's brokers once in the fleet file",
            Self::Unreplicated => "use quorum queues",
            Self::NameServers => {
                "check its name_servers and broker_cluster against `mqadmin clusterList`"
            }
            Self::Crowded => "spread them with `tandem broker relocate`",
            Self::Closed => "see `tandem broker list`",
            Self::NoSlave => "give each a slave, or a lost disk is the loss of its messages",
            Self::Transient => {
                "declare them durable, or have the applications declare them whenever they connect"
            }
            Self::SingleConsumer => {
                r#"put queues that need one consumer, or strict order, on a pair with mode = "single-active""#
            }
            Self::ManyQueues => {
                "spread the routes over more pairs, or state a higher capacity.queues"
            }
            Self::DirectClients => {
                r#"put them on the proxy or the SDK; or have them follow Tandem's directions, and start their connections' names with "tandem ""#
            }
            Self::SplitBrain => {
                "verify it on each broker: rabbitmqctl eval 'application:get_env(rabbit, cluster_partition_handling).'"
            }
        }
    }
}

/// Something wrong with one cluster of a pair.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    /// What it is about.
    pub kind: FindingKind,
    /// The cluster.
    pub cluster: ClusterName,
    /// The particulars, in words that stay the same while it lasts.
    pub detail: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use FindingKind as Kind;

        let Self { kind, cluster, detail } = self;
        let says = match kind {
            Kind::Health | Kind::Link => return f.write_str(detail),
            Kind::Unchecked => "has not had its topology checked since it came back",
            Kind::Unreadable => "cannot be checked: ",
            Kind::Lost => "has lost ",
            Kind::Missing => "lacks ",
            Kind::Deleted => "lacks what was deleted from it alone: ",
            Kind::Conflict => "differs from the other cluster, or from the fleet file, in ",
            Kind::Unsupported => "has no mirrored queues, and so cannot have ",
            Kind::LinkDrift => "needs changes to its links: ",
            Kind::Backlog => "holds messages for a link, and is over half full in ",
            Kind::Room => "has too little room for both sites' ",
            Kind::Overflow => "has dropped messages that waited for a link: about ",
            Kind::Leftover => "still has what was deleted from the other cluster: ",
            Kind::OwnLinks => "is left to your own links, since the upstream set all is used by ",
            Kind::Unknown => "could not be checked for ",
            Kind::Versions => {
                "runs RabbitMQ 4, whose default limits differ from the other cluster's: "
            }
            Kind::FewBrokers => "has too few brokers: ",
            Kind::Brokers => "has other brokers than the fleet file says: ",
            Kind::Unreplicated => "does not replicate ",
            Kind::NameServers => "cannot be listed whole: ",
            Kind::Crowded => "has crowded hosts: ",
            Kind::Closed => "has brokers that take no writes: ",
            Kind::NoSlave => "has no slave for ",
            Kind::Transient => "does not keep, and Tandem does not copy, ",
            Kind::SingleConsumer => {
                "picks its own active consumer, and so does the other cluster, for "
            }
            Kind::ManyQueues => "has too many queues: ",
            Kind::DirectClients => "has applications that would not follow a failover: ",
            Kind::SplitBrain => "has a split_brain policy that the API cannot show, declared as ",
        };
        write!(f, "{cluster} {says}{detail}")
    }
}
