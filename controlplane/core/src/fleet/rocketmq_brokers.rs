//! Applies commands to a RocketMQ cluster's registry of brokers.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Fleet;
use crate::base::{BrokerName, ClusterName, Problem, Refusal, list};
use crate::history::{EventKind, Journal};
use crate::scaling::{
    BrokerEdit, BrokerRegistry, Discovery, RegisteredBroker, ScaleCommand, ScaleStep, host,
};
use crate::spec::ClusterKind;

/// A host with more RocketMQ servers than this gets a warning.
const SERVERS_PER_HOST: usize = 2;

impl Fleet {
    /// Finds a broker of a RocketMQ cluster.
    pub fn rocketmq_broker(
        &self,
        cluster: &str,
        broker: &str,
    ) -> Result<(&BrokerName, &RegisteredBroker), Refusal> {
        let found = self.cluster(cluster)?;
        if found.spec.kind != ClusterKind::Rocketmq {
            return Err(Refusal::Unsafe(format!("{cluster} is not a RocketMQ cluster")));
        }
        let brokers = found.registry.brokers();
        brokers.get_key_value(broker).ok_or_else(|| {
            Refusal::NotFound(format!(
                "the name servers of {cluster} have not listed a broker named {broker:?}; the known brokers are: {}",
                list(brokers.keys())
            ))
        })
    }

    /// Applies a command to a cluster's registry of brokers, and returns any warnings.
    pub(crate) fn apply_scale_command(
        &mut self,
        ScaleCommand { cluster, step }: ScaleCommand,
        journal: &mut Journal,
    ) -> Result<Vec<Problem>, Refusal> {
        match step {
            ScaleStep::RecordDiscovery(discovery) => {
                self.apply_discovery(&cluster, &discovery, journal);
                self.assign_broker_aliases();
                Ok(Vec::new())
            }
            ScaleStep::UpdateKnown(added, removed) => {
                if let Some(cluster) = self.clusters.get_mut(&cluster) {
                    Arc::make_mut(&mut cluster.registry).update_known_objects(added, &removed);
                }
                Ok(Vec::new())
            }
            ScaleStep::Begin(broker, spec, assessment) => {
                self.edit_broker(&cluster, broker, journal, |edit| {
                    edit.begin(spec, assessment).map_err(|why| format!("cannot be {why}"))
                })
            }
            ScaleStep::Cancel(broker, force) => {
                self.edit_broker(&cluster, broker, journal, |edit| edit.cancel(force))
            }
            ScaleStep::Retire { broker, log_end, discard } => {
                self.edit_broker(&cluster, broker, journal, |edit| edit.retire(log_end, discard))
            }
            ScaleStep::Advance { broker, since, to, marks, given_up } => {
                self.edit_broker(&cluster, broker, journal, |edit| {
                    edit.advance(since, to, marks, given_up);
                    Ok(())
                })
            }
        }
    }

    /// Updates a cluster's registry with what its name servers list, and records an event for each
    /// change.
    pub(super) fn apply_discovery(
        &mut self,
        name: &ClusterName,
        discovery: &Discovery,
        journal: &mut Journal,
    ) {
        let subject = self.cluster_subject(name, None);
        let Some(cluster) = self.clusters.get_mut(name) else { return };
        let after = Arc::new(cluster.registry.with_discovery(discovery, journal.revision));
        let before = std::mem::replace(&mut cluster.registry, Arc::clone(&after));
        journal.has_changed |= before != after;
        let mut record =
            |message: String| journal.record(EventKind::Broker, subject.clone(), message);
        for (broker, RegisteredBroker { master, stage, .. }) in after.brokers() {
            match before.brokers().get(broker) {
                None => record(format!("found {broker} of {name} at {master}, {stage}")),
                Some(old) if old.master != *master => {
                    record(format!("{broker} of {name} is at {master}; it was at {}", old.master))
                }
                Some(old) if old.stage != *stage => {
                    record(format!("{broker} of {name} is found {stage}"))
                }
                Some(_) => {}
            }
        }
        if before.problem() != after.problem() {
            record(format!(
                "the census of {name}: {}",
                after.problem().map_or("all is well again", String::as_str)
            ));
        }
    }

    /// Returns a warning for each host of `cluster` whose failure would stop too many servers at once.
    pub fn crowded_hosts(&self, cluster: &ClusterName) -> Vec<String> {
        let mut hosts: BTreeMap<&str, Vec<(&ClusterName, &BrokerName)>> = BTreeMap::new();
        // Compare hosts within one site only, because different sites may use the same private
        // addresses.
        let site = self.clusters.get(cluster).map(|own| &own.spec.site);
        for (name, other) in
            self.clusters.iter().filter(|(_, other)| Some(&other.spec.site) == site)
        {
            for (broker, registered) in other.registry.live() {
                for address in registered.slaves.iter().chain([&registered.master]) {
                    hosts.entry(host(address)).or_default().push((name, broker));
                }
            }
        }
        hosts.retain(|_, servers| servers.iter().any(|(name, _)| *name == cluster));
        let crowded = hosts.iter().filter_map(|(host, servers)| match servers.as_slice() {
            [one, other] if one == other => Some(format!("{host} has two servers of {}", one.1)),
            all => (all.len() > SERVERS_PER_HOST).then(|| {
                format!(
                    "{host} has {}",
                    list(all.iter().map(|(name, broker)| format!("{broker} of {name}")))
                )
            }),
        });
        crowded.collect()
    }

    fn edit_broker(
        &mut self,
        cluster: &ClusterName,
        name: BrokerName,
        journal: &mut Journal,
        change: impl FnOnce(&mut BrokerEdit<'_>) -> Result<(), String>,
    ) -> Result<Vec<Problem>, Refusal> {
        let registered = self.rocketmq_broker(cluster.as_str(), name.as_str())?.1.clone();
        let registry = BrokerRegistry::clone(&self.cluster(cluster.as_str())?.registry);
        let mut edit = BrokerEdit::new(registry, name.clone(), registered, journal);
        change(&mut edit).map_err(|why| Refusal::Unsafe(format!("{name} of {cluster} {why}")))?;
        let (registry, events, warnings) = edit.finish();
        for what in events {
            journal.record_with_note(
                EventKind::Broker,
                self.cluster_subject(cluster, None),
                format!("{name} of {cluster} {what}"),
            );
        }
        self.clusters
            .entry(cluster.clone())
            .and_modify(|cluster| cluster.registry = Arc::new(registry));
        Ok(warnings.into_iter().map(|message| Problem::new("", message)).collect())
    }

    /// Assigns an alias to each RocketMQ broker of each pair.
    pub(crate) fn assign_broker_aliases(&mut self) {
        for pair in self.pairs.values_mut() {
            for name in &pair.spec.clusters {
                if let Some(cluster) = self.clusters.get_mut(name) {
                    cluster.registry.assign_aliases(name, &mut pair.aliases);
                }
            }
        }
    }
}
