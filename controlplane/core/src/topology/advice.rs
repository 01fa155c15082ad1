//! What would hurt in a failover without barring one. Only `tandem check` looks for it.

use std::collections::BTreeSet;

use super::plan::{Plan, Side};
use super::{Brief, Key, Survey};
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
    /// The name that it gave itself.
    pub name: String,
    /// The name that its broker knows it by.
    pub connection: String,
}

impl Client {
    /// Whether it says that it is an edge's or a node's.
    pub fn is_edge(&self) -> bool {
        self.name.starts_with("tandem ")
    }
}

impl std::fmt::Display for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "user {:?} from {}", self.user, self.host)?;
        let name: String = self.name.chars().take(100).collect();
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
        for cluster in &self.clusters {
            let (name, brokers) = (&cluster.spec.name, cluster.spec.brokers.len());
            if brokers < 3 {
                plan.note(FindingKind::FewBrokers, name, brokers);
            }
            if cluster.spec.capacity.messages_per_second.is_none() {
                plan.note(FindingKind::Unknown, name, "room for both sites' messages");
            }
            plan.note(FindingKind::SplitBrain, name, cluster.spec.split_brain);
        }
        for (cluster, inspection) in self.clusters.iter().zip(inspections) {
            match inspection {
                Some(inspection) => self.advise_on(cluster, inspection, &mut plan),
                None => {
                    plan.note(FindingKind::Unknown, &cluster.spec.name, "its members and clients")
                }
            }
        }
        for side in &sides {
            queues(side, &mut plan);
            for (key, settings) in &side.survey.objects {
                let is_single = settings["arguments"]["x-single-active-consumer"] == true;
                if is_single && self.pair.mode == Mode::ActiveActive {
                    plan.note(FindingKind::SingleConsumer, side.name(), key);
                }
            }
            if side.survey.major_version >= 4
                && sides.iter().any(|other| other.survey.major_version < 4)
            {
                let limits = "messages of 16 MiB, not 128; frames of 8 KiB or more; 20 deliveries from a quorum queue; no mirrored queues";
                plan.note(FindingKind::Versions, side.name(), limits);
            }
        }
        plan.findings([])
    }

    fn advise_on(&self, cluster: &Cluster, inspection: &Inspection, plan: &mut Plan) {
        let name = &cluster.spec.name;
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
        let direct = inspection.clients.iter().filter(|client| {
            let is_known =
                ["tandem ", "Federation link"].iter().any(|start| client.name.starts_with(start));
            self.vhosts.contains(&client.vhost) && !is_known
        });
        let direct: BTreeSet<String> =
            direct.map(|client| format!("user {:?} from {}", client.user, client.host)).collect();
        direct.into_iter().for_each(|client| plan.note(FindingKind::DirectClients, name, client));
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
