//! Which exchanges are linked under exchange federation, and the queues in which their messages wait.
//!
//! Edges publish to an exchange without a link on both clusters. An exchange has none if it is:
//! - inner, which means that another feeds it, since a message must cross only once;
//! - auto-delete. If both links take its last binding away at once, each broker waits for its own link
//!   to stop, and each link for the other broker. Neither can declare an exchange for five minutes;
//! - linked to an outside broker by a policy of the user's, since only one policy applies;
//! - new, since only a pass can tell that it is none of those.

use std::collections::{BTreeMap, BTreeSet};

use super::dialect::federates;
use super::links::LINK;
use super::object::{OWN_PREFIX, PLUGIN_PREFIX, text};
use super::overrides::Family;
use super::parity::{leads_to, room_for_exchange_links};
use super::plan::{Plan, Side};
use super::queue_links::LATELY;
use super::routing::Routing;
use super::{Brief, Demand, Key, Kind, Survey};
use crate::fleet::Sync;
use crate::limits;
use crate::readiness::FindingKind;
use crate::time::Tick;

/// What edges are told of the exchanges in each vhost of a pair under exchange federation.
pub type ExchangeLinks = BTreeMap<String, Carried>;

/// Which exchanges of a vhost have links. Edges publish to any other on both clusters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Carried {
    /// Those that links carry, Tandem's or the user's.
    pub linked: BTreeSet<String>,
    /// Those whose links are starting or stopping. Edges keep their messages off the links.
    pub changing: BTreeSet<String>,
}

/// The exchanges that clients can publish to, but for those that the user links on both clusters.
#[derive(Default)]
pub(super) struct Exchanges {
    /// Those that have Tandem's link after this pass.
    pub(super) linked: BTreeSet<Key>,
    /// Those that are to have none. One whose link is about to go is in both.
    unlinked: BTreeSet<Key>,
}

/// The first `edge_version` that publishes on both clusters what no link carries.
const COPYING_EDGE: u32 = 2;

pub(super) const EXCHANGE_LINKS: Family =
    Family { prefix: "tandem.link.exchanges.", kind: Kind::Exchange };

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

    /// Whether the policy of `exchange` gives it links, and if so whether they are Tandem's.
    fn is_linked_by_tandem(&self, exchange: &Key) -> Option<bool> {
        let (_, policy) = self.policy_of(exchange).filter(|(_, policy)| federates(policy))?;
        Some(policy["definition"]["federation-upstream"] == LINK)
    }

    /// Whether a link that is not Tandem's reads an exchange of `vhost`.
    fn has_other_readers(&self, vhost: &str) -> bool {
        let mut all = self.all_in(Kind::Exchange, vhost).map(|(key, _)| key);
        all.any(|key| key.name.starts_with(PLUGIN_PREFIX) && !self.link_exchanges.contains(key))
    }
}

/// Whether a link that the user gives `exchange` on `side` leads elsewhere than to `peer`.
fn is_fed_from_outside(side: &Side<'_>, peer: &Side<'_>, exchange: &Key) -> bool {
    let Some((_, policy)) = side.survey.policy_of(exchange) else { return false };
    let upstream = text(&policy["definition"], "federation-upstream");
    let upstream = side.survey.objects.get(&Key::new(Kind::Upstream, &exchange.vhost, upstream));
    // The upstream may know the peer by another address than the fleet does.
    let buffer = format!("{PLUGIN_PREFIX} {} -> {}", exchange.name, side.survey.cluster_name);
    side.survey.is_linked_by_tandem(exchange) == Some(false)
        && !upstream.is_some_and(|upstream| leads_to(upstream, peer))
        && !peer.survey.objects.contains_key(&Key::new(Kind::Queue, &exchange.vhost, &buffer))
}

fn has_policy(sides: [&Side<'_>; 2], exchange: &Key) -> bool {
    sides.iter().any(|side| side.survey.is_linked_by_tandem(exchange) == Some(true))
}

impl Brief {
    /// Whether edges leave `exchange` to its links.
    fn is_told_linked(&self, exchange: &Key) -> bool {
        let carried = self.exchange_links.get(&exchange.vhost);
        carried.is_some_and(|carried| carried.linked.contains(&exchange.name))
    }

    /// Whether a linked exchange is missing from a list that changed while it was read.
    pub(super) fn may_miss_an_exchange(&self, sides: &[Side<'_>]) -> bool {
        let mut linked = self.exchange_links.iter().flat_map(|(vhost, carried)| {
            carried.linked.iter().map(|name| Key::new(Kind::Exchange, vhost, name))
        });
        let shifted = || sides.iter().filter(|side| side.survey.shifted);
        let others_have =
            |key: &Key| sides.iter().any(|side| side.survey.objects.contains_key(key));
        linked.any(|key| {
            shifted().any(|side| !side.survey.objects.contains_key(&key)) && others_have(&key)
        })
    }

    /// Chooses the exchanges to link, the same on both clusters, and what edges are told of them.
    pub(super) fn exchanges(&self, sides: [&Side<'_>; 2], plan: &mut Plan) -> Exchanges {
        let copied = plan.steps.iter().filter(|step| step.key.kind == Kind::Exchange);
        let copied: BTreeSet<Key> = copied.map(|step| step.key.clone()).collect();
        let buffers = sides.iter().flat_map(|side| side.survey.link_buffers());
        let backlogs: BTreeSet<Key> =
            buffers.filter(|buffer| buffer.has_backlog).map(|buffer| buffer.source).collect();
        let has_link = |key: &Key| has_policy(sides, key) || self.is_told_linked(key);
        let is_outside =
            |key: &Key| [0, 1].iter().any(|&i| is_fed_from_outside(sides[i], sides[1 - i], key));
        let (mut exchanges, mut told) = (Exchanges::default(), ExchangeLinks::new());
        for vhost in &self.vhosts {
            let routings = sides.map(|side| Routing::of(side.survey, vhost));
            let inner: BTreeSet<&str> =
                routings.iter().flat_map(Routing::inner_exchanges).collect();
            let all: BTreeSet<&Key> = routings.iter().flat_map(Routing::entrances).collect();
            let (theirs, mut ours): (Vec<&Key>, Vec<&Key>) = all.into_iter().partition(|key| {
                sides.iter().all(|side| side.survey.is_linked_by_tandem(key) == Some(false))
                    && !is_outside(key)
            });
            // Where room is short, links stay where they are, and the broker's own exchanges come last.
            ours.sort_by_key(|key| (!has_link(key), key.is_reserved()));
            let mut room = room_for_exchange_links(sides, vhost);
            for &key in &ours {
                let held = sides.map(|side| side.survey.objects.get(key));
                let is_on_both = held.iter().all(Option::is_some) || copied.contains(key);
                let can_link = is_on_both
                    && !inner.contains(key.name.as_str())
                    && held.iter().flatten().all(|settings| settings["auto_delete"] != true)
                    && !is_outside(key);
                let has_room = (room > 0 || has_link(key))
                    && exchanges.linked.len() < limits::LINKED_EXCHANGES;
                if can_link && has_room {
                    room = room.saturating_sub(1);
                    exchanges.linked.insert(key.clone());
                    continue;
                }
                if can_link {
                    plan.note(FindingKind::Room, sides[0].name(), format!("links of {key}"));
                }
                exchanges.unlinked.insert(key.clone());
                // A link goes a pass after edges are told, and once it has carried what waits for it.
                if is_on_both && (self.is_told_linked(key) || backlogs.contains(key)) {
                    exchanges.linked.insert(key.clone());
                }
            }
            let mut carried = self.carried(sides, vhost, &ours, &exchanges);
            carried.linked.extend(theirs.into_iter().map(|key| key.name.clone()));
            told.insert(vhost.clone(), carried);
        }
        if self.pair.sync == Sync::Full {
            plan.exchange_links = Some(told);
        }
        exchanges
    }

    fn carried(
        &self,
        sides: [&Side<'_>; 2],
        vhost: &str,
        all: &[&Key],
        exchanges: &Exchanges,
    ) -> Carried {
        let running = sides.map(|side| {
            let links = side.survey.links.iter();
            let running = links.filter(|link| link.upstream == LINK && link.is_running);
            running.map(|link| &link.object).collect::<BTreeSet<&Key>>()
        });
        // What keeps a message off Tandem's link would keep it off theirs. A duplicate is the lesser harm.
        let may_keep_off = sides.iter().all(|side| !side.survey.has_other_readers(vhost));
        let mut carried = Carried::default();
        for &key in all {
            // Once a link has run, its queue takes the messages while it is stopped.
            let has_run = self.is_told_linked(key)
                || sides.iter().zip(&running).all(|(side, running)| {
                    running.contains(key) || side.survey.is_linked_by_tandem(key) == Some(false)
                });
            if has_run && !exchanges.unlinked.contains(key) {
                carried.linked.insert(key.name.clone());
            } else if may_keep_off && (exchanges.linked.contains(key) || has_policy(sides, key)) {
                carried.changing.insert(key.name.clone());
            }
        }
        carried
    }

    /// Reports the exchanges without a link to which somebody may publish on one cluster alone.
    pub(super) fn check_copies(
        &self,
        sides: [&Side<'_>; 2],
        exchanges: &Exchanges,
        (demand, now): (&mut Demand, Tick),
        plan: &mut Plan,
    ) {
        let clients = sides.iter().flat_map(|side| &side.survey.clients);
        demand
            .connected
            .extend(clients.filter(|it| it.is_direct()).map(|it| (it.vhost.clone(), now)));
        demand.connected.retain(|_, at| now < *at + LATELY);
        let (before, name) = (std::mem::take(&mut demand.published), sides[0].name());
        let uncopied = std::mem::take(&mut demand.uncopied);
        let is_blind = sides.iter().any(|side| !side.survey.has_rates());
        let has_clients = |vhost: &String| {
            let mut clients = sides.iter().flat_map(|side| &side.survey.clients);
            clients.any(|client| client.vhost == *vhost && !client.is_link())
        };
        let old_edges = self.edges.iter().filter(|(_, version)| *version < COPYING_EDGE);
        let old_edges: Vec<&String> = old_edges.map(|(edge, _)| edge).collect();
        for key in &exchanges.unlinked {
            let vhost = &key.vhost;
            let count: u64 = sides.iter().filter_map(|side| side.survey.published.get(key)).sum();
            // A client that came and went between two passes shows only by its messages.
            if self.edges.is_empty() && before.get(key).is_some_and(|before| count > *before) {
                demand.connected.insert(vhost.clone(), now);
            }
            // A broker does not tell who published, only that somebody has since the last pass.
            let has_publishes = count > 0 && before.get(key) != Some(&count);
            if (has_publishes || uncopied.contains(key)) && demand.connected.contains_key(vhost) {
                demand.uncopied.insert(key.clone());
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
            demand.published.insert(key.clone(), count);
        }
    }
}
