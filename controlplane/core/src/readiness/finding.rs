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
        /// Many messages wait for a link in a queue on it.
        Backlog = "backlog",
        /// A queue that cannot be linked has only direct consumers.
        Unlinked = "unlinked",
        /// Clients publish to an exchange without a link on one cluster alone.
        Uncopied = "uncopied",
        /// It lacks a shovel or an upstream that Tandem must not copy.
        OneSided = "one-sided",
        /// It lacks a plugin that the other cluster's traffic needs.
        Plugin = "plugin",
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
        /// It has the queue of a link that has gone, with messages in it.
        Unread = "unread",
        /// An operator policy may limit the queues of its links.
        LinkLimit = "link-limit",
        /// It lacks a plugin, a feature or a limit that the other cluster has.
        Features = "features",
        /// It does not accept a setting that the other cluster has.
        Obsolete = "obsolete",
        /// Its brokers stand behind one address.
        Balanced = "balanced",
        /// Its management API has no statistics.
        NoStatistics = "no-statistics",
        /// With a broker out, it would confirm messages that reach only some of their queues.
        PartlyRouted = "partly-routed",
    }
}

impl FindingKind {
    /// Whether it makes the pair unready.
    pub fn blocks(self) -> bool {
        self <= Self::Room
    }

    /// The machine version that a node needs to know it.
    pub(super) fn machine_version(self) -> u32 {
        if (Self::Unlinked..=Self::Plugin).contains(&self) || self > Self::NoSlave { 2 } else { 1 }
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
                | Self::OneSided
                | Self::Plugin
                | Self::PartlyRouted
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
                "mend the link before the queue fills the broker, or reaches the pair's link_backlog"
            }
            Self::Unlinked => {
                "put a consumer of it on the proxy or the SDK; or give it a dead-letter-routing-key, replicate it, or raise the limit"
            }
            Self::Uncopied => {
                "put those publishers on this release's proxy or SDK, which publishes to both clusters"
            }
            Self::OneSided => {
                "make one of the same name there, with that cluster's addresses; a shovel whose URIs are amqp:// with no host is copied"
            }
            Self::Plugin => "enable the plugin there, with rabbitmq-plugins enable",
            Self::Unread => "take the messages out, or delete the queue",
            Self::LinkLimit => {
                "if its pattern matches names that start with `federation: `, exclude those, or the other site's copies may be dropped"
            }
            Self::Features => "make both clusters alike, or see that no application depends on it",
            Self::Obsolete => {
                "Tandem copies the rest; see that no application declares or needs it"
            }
            Self::Balanced => "list each broker's own address, if they have any",
            Self::NoStatistics => "check those by hand, or set management.disable_stats = false",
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
            Self::PartlyRouted => "use quorum queues, or publishers leave when a broker stops",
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

impl Finding {
    /// As every node of `machine_version` can store it. Advice that some do not know is left out.
    pub fn for_version(self, machine_version: u32) -> Option<Self> {
        if self.kind.machine_version() <= machine_version {
            return Some(self);
        }
        let detail = self.to_string();
        self.kind.blocks().then_some(Self { kind: FindingKind::Health, detail, ..self })
    }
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
            Kind::Backlog => "holds many messages for a link in ",
            Kind::Unlinked => {
                "has only direct consumers, which would not drain the other cluster, for "
            }
            Kind::Uncopied => "and the other cluster do not both get what is published to ",
            Kind::OneSided => "lacks what Tandem cannot safely copy: ",
            Kind::Plugin => "lacks the plugin for ",
            Kind::Unread => "holds messages that no link will take, in ",
            Kind::LinkLimit => "may limit the queues of its links by ",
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
            Kind::OwnLinks => "is left to your own links, since the upstream set all is used by ",
            Kind::Unknown => "could not be checked for ",
            Kind::Versions => {
                "runs RabbitMQ 4, whose default limits differ from the other cluster's: "
            }
            Kind::FewBrokers => "has too few brokers: ",
            Kind::Brokers => "has other brokers than the fleet file says: ",
            Kind::Unreplicated => "does not replicate ",
            Kind::PartlyRouted => {
                "would confirm a message without its unreplicated queue while that one's broker is out, for "
            }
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
