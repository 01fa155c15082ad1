//! Reads from the [`State`] what a pass needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::fence::Fence;
use super::input::PassInput;
use crate::base::{PairName, RouteName, SiteName};
use crate::spec::RouteSpec;
use crate::state::State;

impl PassInput {
    /// Returns the input for a pass over `pair` by a node in `site`, or `None` if there is no such
    /// pair. `vhosts` is the pair's entry in [`Fleet::vhosts`].
    pub fn new(
        state: &State,
        pair: &PairName,
        vhosts: BTreeSet<String>,
        site: SiteName,
    ) -> Option<Self> {
        let fleet = state.fleet();
        let record = fleet.sync_records().get(pair).cloned().unwrap_or_default();
        let placed = fleet.routes_on(pair).values();
        let topics = placed.clone().flat_map(|vhost| &vhost.topics);
        let is_still = |name: &&RouteName| !fleet.moves().contains_key(*name);
        // The routes that are a whole vhost all have the same fence.
        let still = placed
            .filter_map(|vhost| vhost.whole_vhost.iter().find(is_still))
            .chain(topics.clone().filter(is_still));
        let fences = still.filter_map(|name| Fence::of(fleet.routes().get(name)?)).collect();
        let topics = topics.filter_map(|name| {
            let route = fleet.routes().get(name)?;
            // Leave out the weights: a pass does not use them, and a pair may have many topics.
            let (name, vhost) = (route.spec.name.clone(), route.spec.vhost.clone());
            Some((
                RouteSpec { name, vhost, pairs: BTreeMap::new(), only_topic: None, ..route.spec },
                route.topic.clone()?,
            ))
        });
        let pair = fleet.pairs().get(pair)?;
        Some(Self {
            as_of: state.revision(),
            pair: pair.spec.clone(),
            clusters: pair
                .spec
                .clusters
                .iter()
                .filter_map(|name| fleet.clusters().get(name))
                .cloned()
                .collect(),
            vhosts,
            readiness: pair.readiness.clone(),
            exchange_links: Arc::clone(&pair.exchange_links),
            protection: Arc::clone(&pair.protection),
            copies: pair.copies.clone(),
            edges: Vec::new(),
            digest_key: [0; 16],
            machine_version: fleet.machine_version(),
            record,
            topics: topics.collect(),
            fences,
            site,
        })
    }

    /// Whether steps that were planned from this input may still be carried out in `vhost`.
    pub fn is_current(&self, state: &State, vhost: &str) -> bool {
        let fleet = state.fleet();
        let Some(pair) = fleet.pairs().get(&self.pair.name) else { return false };
        let is_placed = || {
            fleet.routes_on(&pair.spec.name).contains_key(vhost)
                || pair.spec.topology.vhosts().any(|declared| declared == vhost)
        };
        pair.spec == self.pair
            && !pair.readiness.has_changed_since(self.as_of)
            && fleet
                .clusters_of([&pair.spec.name])
                .map(|it| &it.spec)
                .eq(self.clusters.iter().map(|it| &it.spec))
            && (!self.vhosts.contains(vhost) || is_placed())
    }
}
