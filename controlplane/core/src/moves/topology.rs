//! What a move creates on the route's new clusters, and the fence that it puts on the old ones.

use std::collections::BTreeSet;

use serde_json::json;

use super::snapshot::MoveSnapshot;
use crate::base::short_list;
use crate::fleet::Cluster;
use crate::objects::{Key, Kind, Objects, granted_rights};
use crate::topology::{Fence, Step, SupportedSettings, Survey};

impl MoveSnapshot {
    fn members(&self) -> Option<BTreeSet<Key>> {
        Some(self.topic.as_ref()?.object_keys(&self.route).collect())
    }

    /// Returns the objects that the route needs on `target`.
    fn wanted_objects(&self, source: Option<&Survey>, target: &Survey) -> Objects {
        let supported = SupportedSettings::of([target]);
        let mut wanted = match (source.zip(self.source.as_ref()), self.members()) {
            (None, _) => Objects::new(),
            (Some((source, _)), Some(members)) => source.topic_objects(&members, supported),
            (Some((source, cluster)), None) => source.vhost_objects(
                &self.route.vhost,
                &cluster.spec.username,
                &self.excluded,
                supported,
            ),
        };
        wanted.extend(self.topic.iter().flat_map(|topic| topic.declared_objects(&self.route)));
        wanted
    }

    /// Describes the objects of an adopted topic that no longer exist on the cluster that it is copied from.
    /// Without them, the new pair would confirm messages and then drop them.
    pub(super) fn missing_on_source(
        &self,
        source: Option<&Survey>,
        target: &Survey,
    ) -> Option<String> {
        let (wanted, members) = (self.wanted_objects(Some(source?), target), self.members()?);
        let missing: Vec<&Key> = members.iter().filter(|key| !wanted.contains_key(key)).collect();
        let name = &self.source.as_ref()?.spec.name;
        (!missing.is_empty()).then(|| format!("{name} has no {}", short_list(&missing)))
    }

    /// Checks that the route can move to `target`, whose survey is `held`. The error says why the move must
    /// be abandoned.
    pub(super) fn check_target(
        &self,
        source: Option<&Survey>,
        target: &Cluster,
        held: &Survey,
    ) -> Result<(), String> {
        let name = &target.spec.name;
        let members = self.members();
        // A link between a vhost and a topic inside it keeps the vhost from moving, as it does the topic.
        let leaks =
            source.map(|source| source.ties_to_outside(members.as_ref().unwrap_or(&self.excluded)));
        if let Some(leaks) = leaks.filter(|leaks| !leaks.is_empty()) {
            return Err(format!("it has {}", short_list(&leaks)));
        }
        if let Some(missing) = self.missing_on_source(source, held) {
            return Err(missing);
        }
        let (wanted, own) = (
            self.wanted_objects(source, held),
            members.filter(|_| self.unclaimed.contains(name)).unwrap_or_default(),
        );
        let lookalikes = held.name_collisions(&own, &own);
        let taken = own.iter().filter(|key| held.has(key)).chain(&lookalikes);
        let taken = taken.chain(self.foreign.iter().filter(|key| wanted.contains_key(key)));
        let differing = wanted.iter().filter(|(key, settings)| {
            let is_fixed = matches!(key.kind, Kind::Exchange | Kind::Queue);
            is_fixed && held.objects.get(key).is_some_and(|held| held != *settings)
        });
        let clashes: Vec<&Key> = taken.chain(differing.map(|(key, _)| key)).collect();
        if clashes.is_empty() {
            Ok(())
        } else {
            Err(format!("{name} has another {}", short_list(&clashes)))
        }
    }

    /// Returns the steps, in order, that create what `target` still lacks. They also lift the fence that an
    /// earlier move left there.
    pub fn prepare_steps(
        &self,
        source: Option<&Survey>,
        target: &Cluster,
        held: &Survey,
    ) -> Vec<Step> {
        let (vhost, mut wanted) = (&self.route.vhost, self.wanted_objects(source, held));
        wanted.insert(Key::new(Kind::Vhost, vhost, ""), json!({}));
        if held.keeps_user(&target.spec.username) {
            wanted
                .insert(Key::new(Kind::Permission, vhost, &target.spec.username), granted_rights());
        }
        wanted.retain(|key, _| !held.objects.contains_key(key));
        wanted.extend(Fence::lift(self.fence.as_slice(), &held.objects));
        let step =
            |(key, settings)| Step::new(&target.spec.name, &key, Some(settings), &held.objects);
        wanted.into_iter().map(step).collect()
    }

    /// Returns the steps that take the right to publish away from the users that Tandem did not create.
    /// `held` is the cluster's users and permissions.
    pub fn fence_steps(&self, cluster: &Cluster, held: &Objects) -> Vec<Step> {
        let fenced = self.fence.iter().flat_map(|fence| fence.raise(held, &cluster.spec.username));
        fenced
            .map(|(key, rights)| Step::new(&cluster.spec.name, &key, Some(rights), held))
            .collect()
    }
}
