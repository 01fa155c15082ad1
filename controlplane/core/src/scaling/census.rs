//! Takes in the brokers that a cluster's name servers list, and where they run.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::inventory::{Inventories, Inventory};
use super::twins::COPYING;
use super::{Member, Roll, Stage, host};
use crate::event::{EventKind, Journal};
use crate::limits;
use crate::names::{BrokerName, ClusterName, check_name};
use crate::state::State;
use crate::words::{list, some};

/// The most servers on one host that draw no warning.
const SERVERS_PER_HOST: usize = 2;

/// A broker, as a name server lists it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Found {
    /// Its master, if that is up.
    pub master: Option<String>,
    /// Its slaves.
    pub slaves: Vec<String>,
    /// Whether it takes writes, if it has been asked.
    pub is_open: Option<bool>,
    /// Its ordered topics, if so.
    pub ordered: Vec<String>,
}

/// What a cluster's name servers say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// The brokers.
    pub found: BTreeMap<BrokerName, Found>,
    /// What is wrong.
    pub trouble: Option<String>,
}

impl Census {
    /// From each name server's list. They do not talk to each other, and one that has just started
    /// knows less.
    pub fn new(lists: &[Result<BTreeMap<BrokerName, Found>, String>], roll: &Roll) -> Self {
        let mut troubles: Vec<String> =
            lists.iter().filter_map(|list| list.clone().err()).collect();
        let mut found: BTreeMap<BrokerName, Found> = BTreeMap::new();
        for (name, one) in lists.iter().flatten().flatten() {
            let retired = roll.members.get(name).filter(|member| member.stage == Stage::Retired);
            if check_name(name.as_str()).is_err() {
                troubles.push("a broker is left out, since its name is not valid".into());
            } else if retired
                .is_some_and(|old| one.master.as_ref().is_some_and(|new| *new != old.master))
            {
                troubles
                    .push(format!("a broker is left out, since it has the retired name {name}"));
            } else if found.get(name).is_none_or(|first| first.master.is_none()) {
                found.insert(name.clone(), one.clone());
            }
        }
        let mut room = limits::ROCKETMQ_BROKERS.saturating_sub(roll.members.len());
        found.retain(|name, _| {
            roll.members.contains_key(name) || room.checked_sub(1).map(|left| room = left).is_some()
        });
        troubles.extend(
            (room == 0)
                .then(|| format!("it is at the limit of {} brokers", limits::ROCKETMQ_BROKERS)),
        );
        troubles.extend(
            (troubles.is_empty() && found.is_empty() && roll.members.is_empty())
                .then(|| "its name servers list no broker".to_owned()),
        );
        troubles.sort();
        troubles.dedup();
        Self { found, trouble: (!troubles.is_empty()).then(|| some(&troubles)) }
    }

    /// Adds which brokers take writes. One without topics, beside others that have some, is new. But one
    /// that serves may only be waiting for its copies, by the roll from before or after it was read.
    pub fn weigh(&mut self, inventories: &Inventories, [before, after]: [&Roll; 2]) {
        let is_copying =
            before.known != after.known || after.known.iter().any(|it| it.starts_with(COPYING));
        let is_in_use = inventories.values().any(|one| one.writable_topics().next().is_some());
        for (name, found) in &mut self.found {
            found.ordered = inventories
                .get(name)
                .into_iter()
                .flat_map(Inventory::ordered_topics)
                .cloned()
                .collect();
            found.is_open = inventories.get(name).map(|one| {
                one.settings.gates.is_open()
                    && (!is_in_use
                        || one.writable_topics().next().is_some()
                        || is_copying && before.is_serving(name))
            });
        }
    }
}

impl Roll {
    /// What it becomes with `census`, at `revision`. A broker that is not listed stays: it may hold messages.
    #[must_use]
    pub fn after(&self, census: &Census, revision: u64) -> Self {
        let mut members = self.members.clone();
        for (name, Found { master, slaves, is_open, ordered }) in &census.found {
            let Some(master) = master else { continue };
            let stage = is_open.map(|is_open| if is_open { Stage::Serving } else { Stage::Closed });
            let member = members.entry(name.clone()).or_insert_with(|| Member {
                master: master.clone(),
                slaves: Vec::new(),
                alias: None,
                ordered: Vec::new(),
                stage: stage.unwrap_or(Stage::Serving),
                since: revision,
                task: None,
            });
            (member.master, member.slaves) = (master.clone(), slaves.clone());
            if is_open.is_some() {
                member.ordered.clone_from(ordered);
            }
            if let Some(stage) =
                stage.filter(|stage| member.task.is_none() && *stage != member.stage)
            {
                (member.stage, member.since) = (stage, revision);
            }
        }
        Self { members, trouble: census.trouble.clone(), known: self.known.clone() }
    }
}

impl State {
    pub(super) fn take_census(
        &mut self,
        name: &ClusterName,
        census: &Census,
        journal: &mut Journal,
    ) {
        let subject = self.about(name, None);
        let Some(cluster) = self.clusters.get_mut(name) else { return };
        let after = Arc::new(cluster.roll.after(census, journal.revision));
        let before = std::mem::replace(&mut cluster.roll, Arc::clone(&after));
        journal.changed |= before != after;
        let mut say = |message: String| journal.record(EventKind::Broker, subject.clone(), message);
        for (broker, Member { master, stage, .. }) in &after.members {
            match before.members.get(broker) {
                None => say(format!("found {broker} of {name} at {master}, {stage}")),
                Some(old) if old.master != *master => {
                    say(format!("{broker} of {name} is at {master}; it was at {}", old.master))
                }
                Some(old) if old.stage != *stage => {
                    say(format!("{broker} of {name} is found {stage}"))
                }
                Some(_) => {}
            }
        }
        if before.trouble != after.trouble {
            say(format!(
                "the census of {name}: {}",
                after.trouble.as_deref().unwrap_or("all is well again")
            ));
        }
    }

    /// Gives each broker of a pair an alias that no other has had there: its own name, if that is free.
    pub(crate) fn name_brokers(&mut self) {
        for pair in self.pairs.values_mut() {
            for name in &pair.spec.clusters {
                let Some(cluster) = self.clusters.get_mut(name) else { continue };
                let is_named = |member: &Member| {
                    member.alias.as_ref().is_some_and(|alias| pair.aliases.get(alias) == Some(name))
                };
                if cluster.roll.members.values().all(is_named) {
                    continue;
                }
                for (broker, member) in &mut Arc::make_mut(&mut cluster.roll).members {
                    let mut alias = broker.to_string();
                    while pair.aliases.entry(alias.clone()).or_insert_with(|| name.clone()) != name
                    {
                        alias = format!("{alias}@{name}");
                    }
                    member.alias = Some(alias);
                }
            }
        }
    }

    /// A warning for each host of `cluster` whose loss would take too much along.
    pub fn crowded_hosts(&self, cluster: &ClusterName) -> Vec<String> {
        let mut hosts: BTreeMap<&str, Vec<(&ClusterName, &BrokerName)>> = BTreeMap::new();
        // Sites may use the same private addresses.
        let site = self.clusters.get(cluster).map(|own| &own.spec.site);
        for (name, other) in
            self.clusters.iter().filter(|(_, other)| Some(&other.spec.site) == site)
        {
            for (broker, member) in other.roll.live() {
                for address in member.slaves.iter().chain([&member.master]) {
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
}
