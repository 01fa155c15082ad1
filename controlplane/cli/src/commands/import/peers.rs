//! Tells the upstreams that lead to a pair's other cluster from those that lead elsewhere.
//!
//! No name is looked up: it need not mean here what it means on a broker.

use std::collections::{BTreeMap, BTreeSet};

use tandem_core::fleet::Federation;
use tandem_core::some;
use tandem_core::topology::OWN_PREFIX;
use tandem_rabbitmq::{Endpoint, Feed};

use super::source::Found;

/// Tandem's own upstream.
const LINK: &str = "tandem.link";

/// Whether one is the other, with or without its domain.
fn alike(a: &str, b: &str) -> bool {
    let extends =
        |long: &str, short| long.strip_prefix(short).is_some_and(|it| it.starts_with('.'));
    a == b || extends(a, b) || extends(b, a)
}

fn listed<'a>(endpoints: impl IntoIterator<Item = &'a Endpoint>) -> String {
    some(&Vec::from_iter(endpoints))
}

impl Found {
    fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.whereabouts.brokers.iter().map(|(amqp, _)| amqp)
    }

    fn is_at(&self, feed: &Feed) -> bool {
        let mut known = self.endpoints().chain(&self.whereabouts.aliases);
        known.any(|known| feed.endpoints.iter().any(|endpoint| endpoint.is(known)))
    }

    fn seems_at(&self, feed: &Feed) -> bool {
        self.endpoints().any(|known| {
            feed.endpoints.iter().any(|it| alike(&it.host, &known.host) && it.shares_port(known))
        })
    }

    /// The user's feeds, but for those from this very cluster.
    fn users_feeds(&self) -> Vec<Feed<'_>> {
        let mut feeds = self.definitions.feeds();
        feeds.retain(|feed| {
            !feed.policy.starts_with(OWN_PREFIX) && feed.upstream != LINK && !self.is_at(feed)
        });
        feeds
    }
}

/// How the clusters of the pair `name` are linked with each other.
pub(super) fn federation(name: &str, pair: &[Found]) -> Federation {
    let mut kinds = BTreeSet::new();
    for found in pair {
        kinds.extend(users_kinds(found, pair.iter().find(|peer| peer.site != found.site)));
    }
    // What Tandem has linked shows the choice that was made.
    if pair.iter().any(|found| !found.definitions.upstreams(LINK).is_empty()) {
        let feeds = pair.iter().flat_map(|found| found.definitions.feeds());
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

/// What the user's policies on `found` federate from `peer`. It warns of each doubt.
fn users_kinds(found: &Found, peer: Option<&Found>) -> BTreeSet<Federation> {
    let mut kinds = BTreeSet::new();
    let mut doubts: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for feed in found.users_feeds() {
        let is_sure = peer.is_some_and(|peer| peer.is_at(&feed));
        let is_likely = peer.is_some_and(|peer| peer.seems_at(&feed));
        if is_sure || is_likely {
            kinds.extend(feed.kinds);
        }
        let from = listed(&feed.endpoints);
        let doubt = if is_sure {
            continue;
        } else if is_likely {
            format!("{from} is taken for the pair's other cluster, whose name is like it")
        } else if feed.endpoints.is_empty() {
            format!(
                "it cannot be told where the upstream {:?} leads, so it does not count",
                feed.upstream
            )
        } else {
            format!(
                "{from} is no known address of the pair's other cluster, so it is taken for an outside broker"
            )
        };
        doubts.entry(doubt).or_default().insert(format!("{:?}", feed.policy));
    }
    for (doubt, policies) in doubts {
        found.warn(&format!(
            "{doubt} (policy {}). If that is wrong, correct the pair's federation",
            some(&Vec::from_iter(policies))
        ));
    }
    kinds
}
