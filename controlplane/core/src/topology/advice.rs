//! What would hurt in a failover without barring one. Only `tandem check` looks for it.

use std::collections::{BTreeMap, BTreeSet};

use super::plan::{Plan, Side};
use super::{Brief, Dialect, Key, Kind, Survey, is_link_name};
use crate::fleet::Mode;
use crate::names::BrokerName;
use crate::readiness::{Finding, FindingKind};
use crate::state::Cluster;

/// Past this, a broker's restart and each policy change get slow. A stated capacity replaces it.
const MANY_QUEUES: u64 = 5_000;

/// What a cluster's brokers say of themselves and their clients.
#[derive(Clone, Debug, Default)]
pub struct Inspection {
    /// The names of the cluster's nodes.
    pub members: BTreeSet<String>,
    /// For each broker of the fleet file that answered, the node that it is.
    pub brokers: Vec<(BrokerName, String)>,
    /// The connections.
    pub clients: Vec<Client>,
    /// Whether each feature flag is enabled.
    pub feature_flags: BTreeMap<String, bool>,
}

/// A connection to a broker.
#[derive(Clone, Debug, Default)]
pub struct Client {
    /// Its vhost.
    pub vhost: String,
    /// Its user.
    pub user: String,
    /// Where it comes from.
    pub host: String,
    /// The name that it gave itself, or empty. `None` if the broker does not say: it keeps no
    /// statistics, or has not put the connection in them yet.
    pub name: Option<String>,
    /// Its channels, or zero if the broker does not say.
    pub channels: u64,
    /// The name that its broker knows it by.
    pub connection: String,
}

impl Client {
    fn own_name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    /// Whether it says that it is an edge's or a node's.
    pub fn is_edge(&self) -> bool {
        self.own_name().starts_with("tandem ")
    }

    /// Whether it says that it is a node's.
    pub fn is_node(&self) -> bool {
        self.own_name().starts_with("tandem node")
    }

    pub(crate) fn only_consumes(&self) -> bool {
        self.is_edge() && self.own_name().ends_with(", consuming")
    }

    pub(crate) fn only_publishes(&self) -> bool {
        self.is_edge() && self.own_name().ends_with(", publishing")
    }

    /// Whether it is a federation link's.
    pub fn is_link(&self) -> bool {
        is_link_name(&self.user) || self.own_name().starts_with("Federation link")
    }

    /// Whether it is known to be an application's own.
    pub fn is_direct(&self) -> bool {
        self.name.is_some() && !self.is_edge() && !self.is_link()
    }
}

impl std::fmt::Display for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "user {:?} from {}", self.user, self.host)?;
        let name: String = self.own_name().chars().take(100).collect();
        if name.is_empty() { Ok(()) } else { write!(f, " as {name:?}") }
    }
}

impl Brief {
    /// The advice, from one survey and one inspection for each cluster.
    pub fn advise(
        &self,
        surveys: &[Result<Survey, String>],
        inspections: &[Option<Inspection>],
    ) -> Vec<Finding> {
        let (sides, mut plan) = (self.sides(surveys), Plan::default());
        for (cluster, inspection) in self.clusters.iter().zip(inspections) {
            let members = inspection.as_ref().map_or(0, |inspection| inspection.members.len());
            let (name, brokers) = (&cluster.spec.name, cluster.spec.brokers.len().max(members));
            if brokers < 3 {
                plan.note(FindingKind::FewBrokers, name, brokers);
            }
            if cluster.spec.capacity.messages_per_second.is_none() {
                plan.note(FindingKind::Unknown, name, "room for both sites' messages");
            }
            plan.note(FindingKind::SplitBrain, name, cluster.spec.split_brain);
            match inspection {
                Some(inspection) => self.advise_on(cluster, inspection, &mut plan),
                None => {
                    plan.note(FindingKind::Unknown, &cluster.spec.name, "its members and clients")
                }
            }
        }
        if let ([one, other], [Some(own), Some(others)]) = (self.clusters.as_slice(), inspections) {
            flags(one, own, others, &mut plan);
            flags(other, others, own, &mut plan);
        }
        for side in &sides {
            queues(side, &mut plan);
            self.advise_on_statistics(side, &mut plan);
            for other in sides.iter().filter(|other| other.name() != side.name()) {
                self.advise_on_differences(side, other, &mut plan);
            }
            for (key, settings) in &side.survey.objects {
                let is_single = settings["arguments"]["x-single-active-consumer"] == true;
                if is_single && self.pair.mode == Mode::ActiveActive {
                    plan.note(FindingKind::SingleConsumer, side.name(), key);
                }
            }
            if side.survey.version >= (4, 0)
                && sides.iter().any(|other| other.survey.version < (4, 0))
            {
                let limits = "messages of 16 MiB, not 128; frames of 8 KiB or more; 20 deliveries from a quorum queue; no mirrored queues";
                plan.note(FindingKind::Versions, side.name(), limits);
            }
        }
        plan.findings([])
    }

    fn advise_on_statistics(&self, side: &Side<'_>, plan: &mut Plan) {
        if !side.survey.has_statistics {
            let what = "which clients are direct, the rate of messages, the plugins";
            plan.note(FindingKind::NoStatistics, side.name(), what);
            let expiring = side.survey.expiring_queues.iter().filter(|key| !key.is_reserved());
            for key in expiring.filter(|_| self.pair.is_linked()) {
                plan.note(FindingKind::NoStatistics, side.name(), format!("who consumes {key}"));
            }
        }
    }

    /// What `side` lacks or refuses of what `other` has.
    fn advise_on_differences(&self, side: &Side<'_>, other: &Side<'_>, plan: &mut Plan) {
        let (own, others, name) = (side.survey, other.survey, side.name());
        if let Some((own, others)) = own.plugins.as_ref().zip(others.plugins.as_ref()) {
            for plugin in others.difference(own) {
                plan.note(FindingKind::Features, name, format!("the plugin {plugin}"));
            }
        }
        for kind in others.exchange_types.difference(&own.exchange_types) {
            plan.note(FindingKind::Features, name, format!("the exchange type {kind:?}"));
        }
        // RabbitMQ 3.10 lists none, and `versions` covers mirroring.
        let denied = own.denied_features.difference(&others.denied_features);
        for feature in denied.filter(|feature| *feature != "classic_queue_mirroring") {
            plan.note(FindingKind::Features, name, format!("the deprecated feature {feature}"));
        }
        let dialect = Dialect::of([own]);
        for (key, settings) in
            others.objects.iter().filter(|(key, _)| self.vhosts.contains(&key.vhost))
        {
            let refused = dialect.refused(key, settings);
            if !refused.is_empty() && !key.is_reserved() {
                plan.note(
                    FindingKind::Obsolete,
                    name,
                    format!("{} of {key}", crate::some(&refused)),
                );
            }
        }
        let limits =
            others.all(Kind::VhostLimit).filter(|(key, _)| self.vhosts.contains(&key.vhost));
        for (key, settings) in limits.chain(others.all(Kind::UserLimit)) {
            if own.objects.get(key).is_some_and(|own| own != settings) {
                plan.note(FindingKind::Features, name, format!("the same {key}"));
            }
        }
    }

    fn advise_on(&self, cluster: &Cluster, inspection: &Inspection, plan: &mut Plan) {
        let name = &cluster.spec.name;
        let direct = inspection
            .clients
            .iter()
            .filter(|client| self.vhosts.contains(&client.vhost) && client.is_direct());
        let direct: BTreeSet<String> =
            direct.map(|client| format!("user {:?} from {}", client.user, client.host)).collect();
        direct.into_iter().for_each(|client| plan.note(FindingKind::DirectClients, name, client));
        if let ([_], members @ 2..) = (cluster.spec.brokers.as_slice(), inspection.members.len()) {
            return plan.note(FindingKind::Balanced, name, members);
        }
        let mut listed = BTreeSet::new();
        for (broker, node) in &inspection.brokers {
            if !inspection.members.contains(node) {
                plan.note(FindingKind::Brokers, name, format!("{broker} is in another cluster"));
            } else if !listed.insert(node) {
                plan.note(FindingKind::Brokers, name, format!("{node} is listed twice"));
            }
        }
        // One that does not answer may be any of them.
        let silent = cluster.spec.brokers.len().saturating_sub(inspection.brokers.len());
        let unlisted: Vec<&String> =
            inspection.members.iter().filter(|node| !listed.contains(node)).collect();
        for node in unlisted.iter().filter(|_| unlisted.len() > silent) {
            plan.note(FindingKind::Brokers, name, format!("{node} is not listed"));
        }
        if silent > unlisted.len() {
            plan.note(
                FindingKind::Brokers,
                name,
                format!("it has only {} members", inspection.members.len()),
            );
        }
    }
}

/// The feature flags that `cluster` has, and has not enabled though the other has.
fn flags(cluster: &Cluster, own: &Inspection, others: &Inspection, plan: &mut Plan) {
    for (flag, _) in others.feature_flags.iter().filter(|(_, is_enabled)| **is_enabled) {
        if own.feature_flags.get(flag) == Some(&false) {
            plan.note(
                FindingKind::Features,
                &cluster.spec.name,
                format!("the feature flag {flag}"),
            );
        }
    }
}

fn queues(side: &Side<'_>, plan: &mut Plan) {
    let Survey { transient_queues, unreplicated_queues, load, .. } = side.survey;
    let lists: [(FindingKind, &[Key]); 2] = [
        (FindingKind::Transient, transient_queues),
        (FindingKind::Unreplicated, unreplicated_queues),
    ];
    for (kind, keys) in lists {
        keys.iter()
            .filter(|key| !key.is_reserved())
            .for_each(|key| plan.note(kind, side.name(), key));
    }
    let most = side.cluster.spec.capacity.queues.unwrap_or(MANY_QUEUES);
    if load.queues > most {
        plan.note(
            FindingKind::ManyQueues,
            side.name(),
            format!("{}, which is over {most}", load.queues),
        );
    }
}
