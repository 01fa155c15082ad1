//! The invariants that the fleet must satisfy after every log entry.

use std::collections::BTreeSet;

use super::Fleet;
use crate::base::SiteName;
use crate::spec::Sync;

impl Fleet {
    /// Panics if the fleet is in a state that no command should lead to.
    pub(crate) fn check_invariants(&self) {
        for (name, cluster) in &self.clusters {
            assert_eq!(*name, cluster.spec.name);
            assert!(self.sites.contains_key(&cluster.spec.site), "{name} is in an unknown site");
            let is_known = |site: &SiteName| self.sites.contains_key(site);
            assert!(
                cluster.verdicts.keys().all(is_known),
                "an unknown site has a verdict on {name}"
            );
            cluster.registry.check_invariants(name);
        }
        let mut paired = BTreeSet::new();
        for (name, pair) in &self.pairs {
            assert_eq!(*name, pair.spec.name);
            let sites = BTreeSet::from_iter(self.clusters_of([name]).map(|it| &it.spec.site));
            assert_eq!(
                sites.len(),
                pair.spec.clusters.len(),
                "{name} needs a different site for each cluster"
            );
            assert!(
                pair.spec.clusters.iter().all(|it| paired.insert(it)),
                "{name} shares a cluster with another pair"
            );
            assert!(
                pair.detached.is_none() || pair.spec.sync == Sync::Off,
                "{name} is detached, but its sync is not off"
            );
        }
        for (name, route) in &self.routes {
            assert_eq!(*name, route.spec.name);
            assert!(
                !route.spec.pairs.is_empty() || self.moves.contains_key(name),
                "{name} is on no pair"
            );
        }
        assert!(
            self.moves.keys().all(|name| self.routes.contains_key(name)),
            "a move refers to a route that does not exist"
        );
        let placed = self.routes.values().flat_map(|route| route.spec.pairs.keys());
        let goals = self.moves.values().flat_map(|moving| moving.goal.keys());
        for name in placed.chain(goals).chain(&self.closed_pairs).chain(self.sync_records.keys()) {
            assert!(self.pairs.contains_key(name), "the removed pair {name} is still referred to");
        }
        assert!(self.index == self.build_index(), "the index of routes is out of date");
    }
}
