//! Chooses the exchanges to link under exchange federation.
//!
//! If an exchange has no link, edges publish to it on both clusters. An exchange gets no link if it is:
//! - inner, which means that another exchange feeds it. A message must cross between the clusters only
//!   once;
//! - auto-delete. If both links remove its last binding at once, each broker waits for its own link to
//!   stop, and each link waits for the other broker. Neither broker can then declare an exchange for
//!   five minutes;
//! - linked to an outside broker by a policy of the user's, since only one policy applies to an
//!   exchange;
//! - new, since it takes a pass to rule out the other cases.

use std::collections::BTreeSet;

use super::direct_clients::{CLIENT_MEMORY, DirectClientHistory};
use super::headroom::room_for_exchange_links;
use super::input::{PassInput, SurveyedCluster};
use super::link_policies::LinkPolicyKind;
use super::plan::Plan;
use super::routing::Routing;
use super::shovel::leads_to;
use super::survey::Survey;
use crate::base::{Tick, limits, short_list};
use crate::fleet::{ExchangeLinks, FindingKind, VhostExchangeLinks};
use crate::objects::{Key, Kind, LINK, PLUGIN_PREFIX, federates, text};
use crate::spec::Sync;

/// The choice for each exchange that clients can publish to, except those that the user links on both
/// clusters.
#[derive(Default)]
pub(super) struct ChosenExchanges {
    /// The exchanges that have Tandem's link after this pass.
    pub(super) linked: BTreeSet<Key>,
    /// The exchanges that should have no link. One whose link is about to be removed is in both sets.
    unlinked: BTreeSet<Key>,
}

/// The first `edge_version` that publishes to an unlinked exchange on both clusters.
const COPYING_EDGE_VERSION: u32 = 2;

/// The policies that link exchanges.
pub(super) const EXCHANGE_LINKS: LinkPolicyKind =
    LinkPolicyKind { prefix: "tandem.link.exchanges.", kind: Kind::Exchange };

impl Survey {
    /// Whether the policy that federates `exchange` uses Tandem's upstream. `None` if no policy
    /// federates it.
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

/// Whether the user links `exchange` on `side` to a broker that is not in `peer`.
fn is_fed_from_outside(
    side: &SurveyedCluster<'_>,
    peer: &SurveyedCluster<'_>,
    exchange: &Key,
) -> bool {
    let Some((_, policy)) = side.survey.policy_of(exchange) else { return false };
    let upstream = text(&policy["definition"], "federation-upstream");
    let upstream = side.survey.objects.get(&Key::new(Kind::Upstream, &exchange.vhost, upstream));
    // The upstream may use another address for the peer than the fleet file does. A buffer on the peer
    // shows that the link leads there all the same.
    let buffer = format!("{PLUGIN_PREFIX} {} -> {}", exchange.name, side.survey.cluster_name);
    side.survey.is_linked_by_tandem(exchange) == Some(false)
        && !upstream.is_some_and(|upstream| leads_to(upstream, peer))
        && !peer.survey.objects.contains_key(&Key::new(Kind::Queue, &exchange.vhost, &buffer))
}

/// Whether a policy on either cluster gives `exchange` Tandem's link.
fn has_policy(sides: [&SurveyedCluster<'_>; 2], exchange: &Key) -> bool {
    sides.iter().any(|side| side.survey.is_linked_by_tandem(exchange) == Some(true))
}

impl PassInput {
    /// Whether edges have been told that `exchange` is linked, so that they publish to one cluster
    /// only.
    fn is_told_linked(&self, exchange: &Key) -> bool {
        let vhost_links = self.exchange_links.get(&exchange.vhost);
        vhost_links.is_some_and(|vhost_links| vhost_links.linked.contains(&exchange.name))
    }

    /// Whether a linked exchange is missing from a list that changed while it was read.
    pub(super) fn may_miss_an_exchange(&self, sides: &[SurveyedCluster<'_>]) -> bool {
        let mut linked = self.exchange_links.iter().flat_map(|(vhost, vhost_links)| {
            vhost_links.linked.iter().map(|name| Key::new(Kind::Exchange, vhost, name))
        });
        let incomplete = || sides.iter().filter(|side| side.survey.may_be_incomplete);
        let others_have =
            |key: &Key| sides.iter().any(|side| side.survey.objects.contains_key(key));
        linked.any(|key| {
            incomplete().any(|side| !side.survey.objects.contains_key(&key)) && others_have(&key)
        })
    }

    /// Chooses the exchanges to link, which are the same on both clusters, and plans what edges are
    /// told about them.
    pub(super) fn choose_exchanges(
        &self,
        sides: [&SurveyedCluster<'_>; 2],
        plan: &mut Plan,
    ) -> ChosenExchanges {
        let copied = plan.steps.iter().filter(|step| step.key.kind == Kind::Exchange);
        let copied: BTreeSet<Key> = copied.map(|step| step.key.clone()).collect();
        let buffers = sides.iter().flat_map(|side| side.survey.link_buffers());
        let backlogs: BTreeSet<Key> =
            buffers.filter(|buffer| buffer.has_backlog).map(|buffer| buffer.source).collect();
        let has_link = |key: &Key| has_policy(sides, key) || self.is_told_linked(key);
        let is_outside =
            |key: &Key| [0, 1].iter().any(|&i| is_fed_from_outside(sides[i], sides[1 - i], key));
        let (mut exchanges, mut told) = (ChosenExchanges::default(), ExchangeLinks::new());
        for vhost in &self.vhosts {
            let routings = sides.map(|side| Routing::of(side.survey, vhost));
            let inner: BTreeSet<&str> =
                routings.iter().flat_map(Routing::inner_exchanges).collect();
            let all: BTreeSet<&Key> =
                routings.iter().flat_map(Routing::publishable_exchanges).collect();
            let (theirs, mut ours): (Vec<&Key>, Vec<&Key>) = all.into_iter().partition(|key| {
                sides.iter().all(|side| side.survey.is_linked_by_tandem(key) == Some(false))
                    && !is_outside(key)
            });
            // If limits leave too little room, existing links come first and the broker's built-in
            // exchanges last.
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
                // A link is removed one pass after edges are told, and only once its queue is empty.
                if is_on_both && (self.is_told_linked(key) || backlogs.contains(key)) {
                    exchanges.linked.insert(key.clone());
                }
            }
            let mut vhost_links = self.vhost_links(sides, vhost, &ours, &exchanges);
            vhost_links.linked.extend(theirs.into_iter().map(|key| key.name.clone()));
            told.insert(vhost.clone(), vhost_links);
        }
        if self.pair.sync == Sync::Full {
            plan.exchange_links = Some(told);
        }
        exchanges
    }

    /// Works out what to tell edges about the exchanges `all` of one vhost.
    fn vhost_links(
        &self,
        sides: [&SurveyedCluster<'_>; 2],
        vhost: &str,
        all: &[&Key],
        exchanges: &ChosenExchanges,
    ) -> VhostExchangeLinks {
        let running = sides.map(|side| {
            let links = side.survey.links.iter();
            let running = links.filter(|link| link.upstream == LINK && link.is_running);
            running.map(|link| &link.object).collect::<BTreeSet<&Key>>()
        });
        // The header that keeps a message off Tandem's link would also keep it off the user's links. If
        // the user has any, a duplicate is the lesser harm.
        let may_keep_off = sides.iter().all(|side| !side.survey.has_other_readers(vhost));
        let mut vhost_links = VhostExchangeLinks::default();
        for &key in all {
            // Once a link has run, its queue takes the messages while it is stopped.
            let has_run = self.is_told_linked(key)
                || sides.iter().zip(&running).all(|(side, running)| {
                    running.contains(key) || side.survey.is_linked_by_tandem(key) == Some(false)
                });
            if has_run && !exchanges.unlinked.contains(key) {
                vhost_links.linked.insert(key.name.clone());
            } else if may_keep_off && (exchanges.linked.contains(key) || has_policy(sides, key)) {
                vhost_links.changing.insert(key.name.clone());
            }
        }
        vhost_links
    }

    /// Reports the unlinked exchanges to which a direct client or an old edge may publish. Such a
    /// message reaches only one cluster.
    pub(super) fn check_unlinked_publishers(
        &self,
        sides: [&SurveyedCluster<'_>; 2],
        exchanges: &ChosenExchanges,
        (direct_clients, now): (&mut DirectClientHistory, Tick),
        plan: &mut Plan,
    ) {
        let clients = sides.iter().flat_map(|side| &side.survey.clients);
        direct_clients
            .connected
            .extend(clients.filter(|it| it.is_direct()).map(|it| (it.vhost.clone(), now)));
        direct_clients.connected.retain(|_, at| now < *at + CLIENT_MEMORY);
        let (before, name) = (std::mem::take(&mut direct_clients.published), sides[0].name());
        let uncopied = std::mem::take(&mut direct_clients.uncopied);
        let lacks_rates = sides.iter().any(|side| !side.survey.has_rates());
        let has_clients = |vhost: &String| {
            let mut clients = sides.iter().flat_map(|side| &side.survey.clients);
            clients.any(|client| client.vhost == *vhost && !client.is_link())
        };
        let old_edges = self.edges.iter().filter(|(_, version)| *version < COPYING_EDGE_VERSION);
        let old_edges: Vec<&String> = old_edges.map(|(edge, _)| edge).collect();
        for key in &exchanges.unlinked {
            let vhost = &key.vhost;
            let count: u64 = sides.iter().filter_map(|side| side.survey.published.get(key)).sum();
            // A client that came and went between two passes shows only in the count of publishes.
            if self.edges.is_empty() && before.get(key).is_some_and(|before| count > *before) {
                direct_clients.connected.insert(vhost.clone(), now);
            }
            // A broker does not tell who published, only that somebody has since the last pass.
            let has_publishes = count > 0 && before.get(key) != Some(&count);
            if (has_publishes || uncopied.contains(key))
                && direct_clients.connected.contains_key(vhost)
            {
                direct_clients.uncopied.insert(key.clone());
                plan.note(FindingKind::Uncopied, name, format!("{key}, by direct clients"));
            } else if count > 0 && !old_edges.is_empty() {
                let edges = short_list(&old_edges);
                plan.note(FindingKind::Uncopied, name, format!("{key}, by the old edges {edges}"));
            } else if lacks_rates && self.edges.is_empty() && has_clients(vhost) {
                plan.note(
                    FindingKind::Uncopied,
                    name,
                    format!("{key}, if its direct clients publish to it"),
                );
            } else if lacks_rates {
                let what = format!("whether direct clients publish to {key}, which has no link");
                plan.note(FindingKind::NoStatistics, name, what);
            }
            direct_clients.published.insert(key.clone(), count);
        }
    }
}
