//! Which exchanges are linked under exchange federation, and the queues in which their messages wait.
//!
//! A message must cross once. So an exchange is linked unless it is an inner one, which a linked
//! exchange feeds. What is published straight to an inner exchange is carried by the edge, which
//! publishes it on both clusters.

use std::collections::{BTreeMap, BTreeSet};

use super::dialect::federates;
use super::links::{DEFAULT_POLICY, LINK, NO_LINKS};
use super::object::{OWN_PREFIX, PLUGIN_PREFIX};
use super::overrides::Family;
use super::plan::{Plan, Side};
use super::queue_links::LATELY;
use super::routing::Routing;
use super::{Brief, Demand, Key, Kind, Survey};
use crate::limits;
use crate::readiness::FindingKind;
use crate::time::Tick;

/// By vhost, the names of a pair's inner exchanges.
pub type InnerExchanges = BTreeMap<String, BTreeSet<String>>;

/// The first `edge_version` that publishes to an inner exchange on both clusters.
const COPYING_EDGE: u32 = 2;

/// These rank above the shadows.
pub(super) const INNER: Family =
    Family { prefix: "tandem.link.inner.", kind: Kind::Exchange, rise: 2, setting: NO_LINKS };

/// The parts of a link's objects on the cluster that messages leave.
pub(super) struct LinkBuffer<'a> {
    /// The exchange that is linked.
    pub(super) source: Key,
    /// The name that the cluster at the other end calls itself by.
    pub(super) reader: &'a str,
    /// The plugin's exchange in front of the queue.
    pub(super) exchange: &'a Key,
    pub(super) queue: Key,
    /// Whether messages of the user's wait in the queue, or may.
    pub(super) has_backlog: bool,
}

impl Survey {
    /// Those of Tandem's links. The plugin names them `federation: SOURCE -> READER`.
    pub(super) fn link_buffers(&self) -> impl Iterator<Item = LinkBuffer<'_>> {
        self.link_exchanges.iter().filter_map(|exchange| {
            let name = [" A", " B"].iter().find_map(|end| exchange.name.strip_suffix(end));
            let name = name.unwrap_or(&exchange.name);
            let (source, reader) =
                name.strip_prefix(PLUGIN_PREFIX)?.strip_prefix(' ')?.rsplit_once(" -> ")?;
            let queue = Key::new(Kind::Queue, &exchange.vhost, name);
            let has_backlog = !source.starts_with(OWN_PREFIX)
                && self.link_queues.get(&queue).is_some_and(|queue| queue.messages != Some(0));
            let source = Key::new(Kind::Exchange, &exchange.vhost, source);
            Some(LinkBuffer { source, reader, exchange, queue, has_backlog })
        })
    }

    /// Whether one of Tandem's links is bringing messages to `object`.
    pub(super) fn is_fed(&self, object: &Key) -> bool {
        let mut links = self.links.iter();
        links.any(|link| link.object == *object && link.upstream == LINK && link.error.is_none())
    }
}

impl Brief {
    /// Those of either cluster, since both must leave the same exchanges without a link.
    pub(super) fn inner_exchanges(&self, sides: [&Side<'_>; 2]) -> InnerExchanges {
        let (mut all, mut room) = (InnerExchanges::new(), limits::INNER_EXCHANGES);
        for vhost in &self.vhosts {
            let routings = sides.map(|side| Routing::of(side.survey, vhost));
            let is_theirs = |name: &str| {
                let key = Key::new(Kind::Exchange, vhost, name);
                let mut policies = sides.iter().filter_map(|side| side.survey.policy_of(&key));
                policies.any(|(key, policy)| {
                    let is_tandems = key.name.starts_with(INNER.prefix)
                        || policy["definition"]["federation-upstream"] == LINK;
                    federates(policy) && !is_tandems
                })
            };
            let inner = routings.iter().flat_map(Routing::inner_exchanges);
            let inner: BTreeSet<&str> = inner.filter(|name| !is_theirs(name)).collect();
            let inner: BTreeSet<String> = inner.into_iter().take(room).map(str::to_owned).collect();
            room -= inner.len();
            all.extend((!inner.is_empty()).then(|| (vhost.clone(), inner)));
        }
        all
    }

    /// Whether linking the exchanges of `vhost` would leave its applications too little of its
    /// limits. Links that are there stay, since their copies would be lost.
    pub(super) fn lacks_room(sides: [&Side<'_>; 2], vhost: &str, inner: &InnerExchanges) -> bool {
        let default = Key::new(Kind::Policy, vhost, DEFAULT_POLICY);
        let entrances = sides.map(|side| Routing::of(side.survey, vhost).entrances().count());
        let links = entrances[0]
            .max(entrances[1])
            .saturating_sub(inner.get(vhost).map_or(0, BTreeSet::len));
        links as u64 > super::parity::room_for_exchange_links(sides, vhost)
            && sides.iter().all(|side| !side.survey.objects.contains_key(&default))
    }

    /// What edges are told: `inner`, and the exchanges that have not got their link back yet.
    pub(super) fn unlinked_exchanges(
        sides: [&Side<'_>; 2],
        inner: &InnerExchanges,
    ) -> InnerExchanges {
        let mut all = inner.clone();
        for (key, policy) in sides.iter().flat_map(|side| &side.survey.policies) {
            if policy.starts_with(INNER.prefix) {
                all.entry(key.vhost.clone()).or_default().insert(key.name.clone());
            }
        }
        all
    }

    /// Reports the inner exchanges to which somebody may publish on one cluster alone.
    pub(super) fn check_copies(
        &self,
        sides: [&Side<'_>; 2],
        inner: &InnerExchanges,
        (demand, now): (&mut Demand, Tick),
        plan: &mut Plan,
    ) {
        let clients = sides.iter().flat_map(|side| &side.survey.clients);
        demand
            .connected
            .extend(clients.filter(|it| it.is_direct()).map(|it| (it.vhost.clone(), now)));
        demand.connected.retain(|_, at| now < *at + LATELY);
        let (before, name) = (std::mem::take(&mut demand.published), sides[0].name());
        let is_blind = sides.iter().any(|side| !side.survey.has_rates());
        let has_clients = |vhost: &String| {
            let mut clients = sides.iter().flat_map(|side| &side.survey.clients);
            clients.any(|client| client.vhost == *vhost && !client.is_link())
        };
        let old_edges = self.edges.iter().filter(|(_, version)| *version < COPYING_EDGE);
        let old_edges: Vec<&String> = old_edges.map(|(edge, _)| edge).collect();
        for (vhost, exchange) in
            inner.iter().flat_map(|(vhost, all)| all.iter().map(move |it| (vhost, it)))
        {
            let key = Key::new(Kind::Exchange, vhost, exchange);
            let count: u64 = sides.iter().filter_map(|side| side.survey.published.get(&key)).sum();
            // A client that came and went between two passes shows only by its messages.
            if self.edges.is_empty() && before.get(&key).is_some_and(|before| count > *before) {
                demand.connected.insert(vhost.clone(), now);
            }
            if count > 0 && demand.connected.contains_key(vhost) {
                plan.note(FindingKind::Uncopied, name, format!("{key}, by direct clients"));
            } else if count > 0 && !old_edges.is_empty() {
                let edges = crate::some(&old_edges);
                plan.note(FindingKind::Uncopied, name, format!("{key}, by the old edges {edges}"));
            } else if is_blind && self.edges.is_empty() && has_clients(vhost) {
                plan.note(
                    FindingKind::Uncopied,
                    name,
                    format!("{key}, if its direct clients publish to it"),
                );
            } else if is_blind {
                let what = format!("whether direct clients publish to {key}, which has no link");
                plan.note(FindingKind::NoStatistics, name, what);
            }
            demand.published.insert(key, count);
        }
    }
}
