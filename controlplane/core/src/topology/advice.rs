//! Advice: findings that would hurt in a failover, but do not make the pair unready. Only `tandem
//! check` looks for them.

use std::collections::{BTreeMap, BTreeSet};

use super::client::ClientConnection;
use super::compatibility::SupportedSettings;
use super::input::{PassInput, SurveyedCluster};
use super::plan::Plan;
use super::survey::Survey;
use crate::base::{BrokerName, short_list};
use crate::fleet::{Cluster, Finding, FindingKind};
use crate::objects::{Key, Kind};
use crate::spec::Mode;

/// With more queues than this, a broker's restart and each policy change get slow. A cluster's
/// `capacity.queues` replaces this number.
const MANY_QUEUES: u64 = 5_000;

/// What a cluster's brokers report about themselves and their clients. Advice needs this in addition to
/// a [`Survey`].
#[derive(Clone, Debug, Default)]
pub struct Inspection {
    /// The names of the cluster's RabbitMQ nodes.
    pub members: BTreeSet<String>,
    /// The RabbitMQ node name of each broker in the fleet file that answered.
    pub brokers: Vec<(BrokerName, String)>,
    /// The open client connections.
    pub clients: Vec<ClientConnection>,
    /// Whether each feature flag is enabled.
    pub feature_flags: BTreeMap<String, bool>,
    /// The queues that have an exclusive consumer.
    pub exclusively_read: BTreeSet<Key>,
    /// The connections that have a channel with a prefetch for all its consumers together.
    pub with_shared_prefetch: BTreeSet<String>,
}

impl PassInput {
    /// Returns the advice for the pair. `surveys` and `inspections` have one entry for each cluster.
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
                Some(inspection) => self.advise_on_members(cluster, inspection, &mut plan),
                None => {
                    plan.note(FindingKind::Unknown, &cluster.spec.name, "its members and clients")
                }
            }
        }
        if let ([one, other], [Some(own), Some(others)]) = (self.clusters.as_slice(), inspections) {
            advise_on_flags(one, own, others, &mut plan);
            advise_on_flags(other, others, own, &mut plan);
        }
        if let [one, other] = sides.as_slice() {
            self.advise_on_passwords([one, other], &mut plan);
        }
        self.advise_on_protection(&sides, inspections, &mut plan);
        self.advise_on_translation(&sides, inspections, &mut plan);
        for side in &sides {
            advise_on_queues(side, &mut plan);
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

    /// Reports the users whose passwords were set on each cluster by itself. Salted hashes cannot be compared.
    fn advise_on_passwords(&self, [one, other]: [&SurveyedCluster<'_>; 2], plan: &mut Plan) {
        for (key, own) in
            one.survey.all(Kind::User).filter(|(key, _)| self.record.contains_key(key))
        {
            if other
                .survey
                .objects
                .get(key)
                .is_some_and(|it| it["password_hash"] != own["password_hash"])
            {
                plan.note(FindingKind::Unknown, other.name(), format!("the password of {key}"));
            }
        }
    }

    /// Reports what cannot be known about a cluster that keeps no statistics.
    fn advise_on_statistics(&self, side: &SurveyedCluster<'_>, plan: &mut Plan) {
        if !side.survey.has_statistics {
            let what = "which clients are direct, the rate of messages, the plugins";
            plan.note(FindingKind::NoStatistics, side.name(), what);
            let expiring = side.survey.expiring_queues.iter().filter(|key| !key.is_reserved());
            for key in expiring.filter(|_| self.pair.has_monitored_links()) {
                plan.note(FindingKind::NoStatistics, side.name(), format!("who consumes {key}"));
            }
        }
    }

    /// Reports the features, settings and limits of `other` that `side` lacks or refuses.
    fn advise_on_differences(
        &self,
        side: &SurveyedCluster<'_>,
        other: &SurveyedCluster<'_>,
        plan: &mut Plan,
    ) {
        let (own, others, name) = (side.survey, other.survey, side.name());
        if let Some((own, others)) = own.plugins.as_ref().zip(others.plugins.as_ref()) {
            for plugin in others.difference(own) {
                plan.note(FindingKind::Features, name, format!("the plugin {plugin}"));
            }
        }
        for kind in others.exchange_types.difference(&own.exchange_types) {
            plan.note(FindingKind::Features, name, format!("the exchange type {kind:?}"));
        }
        // RabbitMQ 3.10 lists no denied features. Mirroring is left to the `versions` finding.
        let denied = own.denied_features.difference(&others.denied_features);
        for feature in denied.filter(|feature| *feature != "classic_queue_mirroring") {
            plan.note(FindingKind::Features, name, format!("the deprecated feature {feature}"));
        }
        let supported = SupportedSettings::of([own]);
        for (key, settings) in
            others.objects.iter().filter(|(key, _)| self.vhosts.contains(&key.vhost))
        {
            let refused = supported.refused(key, settings);
            if !refused.is_empty() && !key.is_reserved() {
                plan.note(
                    FindingKind::Obsolete,
                    name,
                    format!("{} of {key}", short_list(&refused)),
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

    /// Reports direct clients, and differences between the cluster's members and the fleet file's
    /// brokers.
    fn advise_on_members(&self, cluster: &Cluster, inspection: &Inspection, plan: &mut Plan) {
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
        // A broker that did not answer may be any of the members that seem to be unlisted.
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

/// Reports the feature flags that are disabled on `cluster` and enabled on the other cluster.
fn advise_on_flags(cluster: &Cluster, own: &Inspection, others: &Inspection, plan: &mut Plan) {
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

/// Reports transient queues, unreplicated queues, and too many queues.
fn advise_on_queues(side: &SurveyedCluster<'_>, plan: &mut Plan) {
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
