//! Works out how a pair is federated, by telling the federation upstreams that lead to its other cluster
//! from those that lead elsewhere.
//!
//! Host names are never resolved, because they may mean something else here than on a broker.

use std::collections::{BTreeMap, BTreeSet};

use tandem_core::base::short_list;
use tandem_core::objects::{LINK, OWN_PREFIX};
use tandem_core::spec::Federation;
use tandem_rabbitmq::{Endpoint, FederationSource};

use super::source::SourceCluster;

/// Returns whether two host names are the same, apart from a domain that one of them may lack.
fn is_same_host(a: &str, b: &str) -> bool {
    let extends =
        |long: &str, short| long.strip_prefix(short).is_some_and(|it| it.starts_with('.'));
    a == b || extends(a, b) || extends(b, a)
}

fn listed<'a>(endpoints: impl IntoIterator<Item = &'a Endpoint>) -> String {
    short_list(&Vec::from_iter(endpoints))
}

impl SourceCluster {
    fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.addresses.brokers.iter().map(|(amqp, _)| amqp)
    }

    /// Returns whether `feed` comes from a known address of this cluster.
    fn is_at(&self, feed: &FederationSource) -> bool {
        let mut known = self.endpoints().chain(&self.addresses.aliases);
        known.any(|known| feed.endpoints.iter().any(|endpoint| endpoint.is(known)))
    }

    /// Returns whether `feed` comes from a host whose name resembles that of one of this cluster's brokers.
    fn seems_at(&self, feed: &FederationSource) -> bool {
        self.endpoints().any(|known| {
            feed.endpoints
                .iter()
                .any(|it| is_same_host(&it.host, &known.host) && it.shares_port(known))
        })
    }

    /// Returns the federation that the user has set up on this cluster, except from the cluster to itself.
    fn users_feeds(&self) -> Vec<FederationSource<'_>> {
        let mut feeds = self.definitions.federation_sources();
        feeds.retain(|feed| {
            !feed.policy.starts_with(OWN_PREFIX) && feed.upstream != LINK && !self.is_at(feed)
        });
        feeds
    }
}

/// Returns how the clusters of the pair `name` are federated with each other.
pub(super) fn detect(name: &str, pair: &[SourceCluster]) -> Federation {
    let mut kinds = BTreeSet::new();
    for found in pair {
        kinds.extend(users_kinds(found, pair.iter().find(|peer| peer.site != found.site)));
    }
    // If Tandem has linked the pair before, its own link shows which kind was chosen.
    if pair.iter().any(|found| !found.definitions.upstreams(LINK).is_empty()) {
        let feeds = pair.iter().flat_map(|found| found.definitions.federation_sources());
        let mut own = feeds.filter(|it| it.upstream == LINK && it.policy.starts_with(OWN_PREFIX));
        let by_exchange = own.any(|feed| feed.kinds == [Federation::Exchange]);
        return if by_exchange { Federation::Exchange } else { Federation::Queue };
    }
    if kinds.len() > 1 {
        eprintln!(
            "warning: {name} federates both queues and exchanges; it is imported as exchange federation"
        );
    }
    kinds.last().copied().unwrap_or(Federation::None)
}

/// Returns the kinds of federation by which the user's policies feed `found` from `peer`. Prints a warning
/// for each upstream whose origin is uncertain.
fn users_kinds(found: &SourceCluster, peer: Option<&SourceCluster>) -> BTreeSet<Federation> {
    let mut kinds = BTreeSet::new();
    let mut warnings: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for feed in found.users_feeds() {
        let is_sure = peer.is_some_and(|peer| peer.is_at(&feed));
        let is_likely = peer.is_some_and(|peer| peer.seems_at(&feed));
        if is_sure || is_likely {
            kinds.extend(feed.kinds);
        }
        let from = listed(&feed.endpoints);
        let warning = if is_sure {
            continue;
        } else if is_likely {
            format!("{from} is assumed to be the pair's other cluster, whose name is like it")
        } else if feed.endpoints.is_empty() {
            format!(
                "it cannot be told where the upstream {:?} leads, so that upstream is ignored",
                feed.upstream
            )
        } else {
            format!(
                "{from} is no known address of the pair's other cluster, so it is taken for an outside broker"
            )
        };
        warnings.entry(warning).or_default().insert(format!("{:?}", feed.policy));
    }
    for (warning, policies) in warnings {
        found.warn(&format!(
            "{warning} (policy {}). If that is wrong, correct the pair's federation",
            short_list(&Vec::from_iter(policies))
        ));
    }
    kinds
}
