//! Plans the users, upstreams and policies that federate a pair, and removes those that are no longer
//! needed.
//!
//! `queue_links` and `exchange_links` choose what to link. This file turns that choice into objects on
//! the brokers.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use url::Url;

use super::direct_clients::DirectClientHistory;
use super::exchange_links::EXCHANGE_LINKS;
use super::input::{PassInput, SurveyedCluster};
use super::link_health::canary_name;
use super::link_policies::{LinkPolicies, LinkPolicyKind};
use super::plan::Plan;
use super::queue_links::QUEUE_LINKS;
use super::step::{Purpose, Step};
use super::survey::Survey;
use crate::base::{Tick, limits};
use crate::fleet::{ExchangeLinks, FindingKind, LinkState};
use crate::objects::{
    BACKLOG_BYTES, Key, Kind, LINK, OVERFLOW_LENGTH, OVERFLOW_QUEUE, OWN_PREFIX, OWN_VHOST,
    Objects, RESTART_COMMENT, escape, exactly, exchange, federates, is_link_name, no_links, policy,
    queue, text,
};
use crate::spec::{BindingSpec, Federation, Sync};

/// The most bytes that the overflow queue keeps.
const OVERFLOW_BYTES: u64 = 32 << 20;
/// Tandem's priorities are at least this far from zero, and so far from those that people choose. A new
/// policy of the user's then seldom forces Tandem's to change.
const PRIORITY_OFFSET: i64 = 1_000_000;

/// The login of one vhost's links. Whoever may set policies in that vhost can read it. It holds a
/// password, and so has no `Debug`.
#[derive(Clone)]
pub struct LinkLogin {
    /// The user name, which begins with [`LINK`] and a dot.
    pub user: String,
    /// The password, in characters that a URL can hold.
    pub password: String,
    /// The password's salted SHA-256, in RabbitMQ's format. It must be the same in every pass, or the
    /// user would be rewritten each time.
    pub hash: String,
}

/// A function that returns the links' login for a vhost.
pub type LinkLogins<'a> = &'a dyn Fn(&str) -> LinkLogin;

impl PassInput {
    /// Returns the user's policies that show that the user manages the pair's links. Under full sync,
    /// those are the policies that use every upstream, and so would use Tandem's too. Otherwise they
    /// are all that federate.
    pub(super) fn foreign_links<'a>(&self, survey: &'a Survey) -> Vec<&'a Key> {
        let policies = self.vhosts.iter().flat_map(|vhost| survey.user_policies(vhost));
        let foreign = policies.filter(|(_, policy)| match self.pair.sync {
            Sync::Full => policy["definition"]["federation-upstream-set"] == "all",
            _ => federates(policy),
        });
        foreign.map(|(key, _)| key).collect()
    }

    /// Plans the steps that create, correct and remove the objects of Tandem's links.
    pub(super) fn plan_links(
        &self,
        sides: &[SurveyedCluster<'_>],
        logins: LinkLogins<'_>,
        (direct_clients, now): (&mut DirectClientHistory, Tick),
        plan: &mut Plan,
    ) {
        plan.linked = self.pair.has_monitored_links();
        for side in sides {
            for key in self.foreign_links(side.survey) {
                plan.linked = false;
                if self.pair.sync == Sync::Full && self.pair.has_monitored_links() {
                    plan.note(FindingKind::OwnLinks, side.name(), key);
                }
            }
        }
        if self.may_miss_an_exchange(sides) {
            return;
        }
        let (mut wanted, mut exchanges) = (vec![Objects::new(); sides.len()], BTreeSet::new());
        plan.exchange_links = Some(ExchangeLinks::new());
        if let ([one, other], true) = (sides, plan.linked) {
            let both = [one, other];
            let linked = if self.pair.federation == Federation::Exchange {
                // A link's queue is named after the downstream cluster, as the broker that runs the
                // link knows that name. So all of its brokers must agree on one.
                let unnamed =
                    sides.iter().filter(|it| !it.survey.is_named && it.survey.brokers > 1);
                plan.cluster_names
                    .extend(unnamed.map(|it| (it.name().clone(), it.survey.cluster_name.clone())));
                let chosen = self.choose_exchanges(both, plan);
                self.check_unlinked_publishers(both, &chosen, (direct_clients, now), plan);
                exchanges = chosen.linked;
                [exchanges.clone(), exchanges.clone()]
            } else {
                self.choose_queues(both, direct_clients, now, plan)
            };
            for (i, wanted) in wanted.iter_mut().enumerate() {
                let (side, peer) = (both[i], both[1 - i]);
                for vhost in self.vhosts.iter().map(String::as_str).chain([OWN_VHOST]) {
                    DesiredLinks { input: self, side, peer, vhost, wanted }
                        .add_all(&logins(vhost), &linked[i]);
                }
            }
        }
        if !self.retire_buffers(sides, &exchanges, plan) {
            return;
        }
        for (side, wanted) in sides.iter().zip(&wanted) {
            let held = &side.survey.objects;
            for (key, settings) in wanted {
                // Exchanges, queues and bindings cannot be changed in place, so their settings cannot
                // drift.
                let can_drift = key.kind < Kind::Exchange;
                if held.get(key).is_none_or(|held| can_drift && held != settings) {
                    plan.steps.push(Step::put(side, key, settings.clone(), Purpose::Link));
                }
            }
            let stale = held.keys().filter(|key| {
                let overflow = side.survey.link_queues.get(key);
                let holds_messages = overflow.is_some_and(|queue| queue.messages != Some(0));
                key.kind <= Kind::Queue
                    && is_link_name(&key.name)
                    && !holds_messages
                    && !wanted.contains_key(key)
            });
            plan.steps.extend(stale.map(|key| Step::delete(side, key)));
        }
    }

    /// Plans the removal of the buffers of unwanted exchange links, once they are empty. Returns false
    /// while such a link is still emptying its queue, in which case no link may be changed yet.
    fn retire_buffers(
        &self,
        sides: &[SurveyedCluster<'_>],
        linked: &BTreeSet<Key>,
        plan: &mut Plan,
    ) -> bool {
        let (mut steps, mut is_free) = (Vec::new(), true);
        for side in sides {
            let peer = sides.iter().find(|peer| peer.name() != side.name());
            for buffer in side.survey.link_buffers() {
                let Key { vhost, name, .. } = &buffer.source;
                let reader = peer.filter(|peer| peer.survey.cluster_name == buffer.reader);
                let is_wanted = match name.starts_with(OWN_PREFIX) {
                    true => vhost == OWN_VHOST,
                    false => linked.contains(&buffer.source),
                };
                let is_read =
                    reader.is_some_and(|peer| peer.survey.objects.contains_key(&buffer.source));
                if plan.linked
                    && self.pair.federation == Federation::Exchange
                    && is_wanted
                    && is_read
                {
                    continue;
                }
                if !buffer.has_backlog {
                    let held = [buffer.exchange, &buffer.queue].into_iter();
                    let held = held.filter(|key| side.survey.objects.contains_key(key));
                    steps.extend(held.map(|key| Step::delete(side, key)));
                } else if reader.is_some_and(|peer| peer.survey.is_fed(&buffer.source)) {
                    plan.note(
                        FindingKind::LinkDrift,
                        side.name(),
                        format!("wait for {} to empty", buffer.queue),
                    );
                    is_free = false;
                } else {
                    plan.note(FindingKind::Unread, side.name(), &buffer.queue);
                }
            }
        }
        plan.steps.extend(steps.into_iter().filter(|_| is_free));
        is_free
    }
}

/// Collects in `wanted` the link objects that one cluster should have in one vhost.
struct DesiredLinks<'a> {
    input: &'a PassInput,
    side: &'a SurveyedCluster<'a>,
    peer: &'a SurveyedCluster<'a>,
    vhost: &'a str,
    wanted: &'a mut Objects,
}

impl DesiredLinks<'_> {
    fn want(&mut self, kind: Kind, name: &str, settings: Value) {
        let vhost = if kind == Kind::User { "" } else { self.vhost };
        self.wanted.insert(Key::new(kind, vhost, name), settings);
    }

    fn by_exchange(&self) -> bool {
        self.input.pair.federation == Federation::Exchange
    }

    /// Adds everything that the vhost needs to link the queues or exchanges in `linked`.
    fn add_all(&mut self, login: &LinkLogin, linked: &BTreeSet<Key>) {
        self.add_upstream(login);
        let names = linked.iter().filter(|key| key.vhost == self.vhost);
        let names = names.map(|key| key.name.as_str()).collect();
        if self.vhost == OWN_VHOST {
            self.add_canaries();
        } else if self.by_exchange() {
            self.add_policies(&EXCHANGE_LINKS, &names);
            self.add_backlog_policies();
        } else {
            self.add_policies(&QUEUE_LINKS, &names);
        }
        self.restart_forgotten();
    }

    /// Adds the upstream that points at the peer, and the user that the peer's links log in with.
    fn add_upstream(&mut self, login: &LinkLogin) {
        let algorithm = "rabbit_password_hashing_sha256";
        let user =
            json!({ "password_hash": login.hash, "hashing_algorithm": algorithm, "tags": "" });
        self.want(Kind::User, &login.user, user);
        // Unless its upstream has `resource-cleanup-mode = never`, a link deletes its queue and backlog
        // when it is restarted. Correcting the upstream restarts the link, so until then its user may
        // not delete.
        let peers = self.peer.survey.objects.get(&Key::new(Kind::Upstream, self.vhost, LINK));
        let would_delete = peers.is_some_and(|it| it["value"]["resource-cleanup-mode"] != "never");
        // Without the right to declare, a link cannot bring back a queue that was deleted.
        let own = if self.by_exchange() { "^federation:" } else { "^$" };
        let configure = if would_delete { "^$" } else { own };
        let rights = json!({ "configure": configure, "write": own, "read": ".*" });
        // The first release's links share one user, which goes after they have been restarted.
        let shared = Key::new(Kind::Permission, self.vhost, LINK);
        if would_delete && self.side.survey.objects.contains_key(&shared) {
            self.wanted.insert(shared, rights.clone());
        }
        self.want(Kind::Permission, &login.user, rights);
        let brokers = self.peer.cluster.spec.brokers.iter();
        let uris: Vec<String> =
            brokers.filter_map(|broker| self.uri(&broker.amqp, login)).collect();
        let upstream = json!({
            "uri": uris,
            "ack-mode": "on-confirm",
            "max-hops": 1,
            "reconnect-delay": 2,
            "prefetch-count": 100,
            "trust-user-id": true,
            "resource-cleanup-mode": "never",
        });
        self.want(Kind::Upstream, LINK, json!({ "value": upstream }));
    }

    /// Adds the policies that link `names`.
    fn add_policies(&mut self, policy_kind: &LinkPolicyKind, names: &BTreeSet<&str>) {
        let overrides =
            LinkPolicies::new(policy_kind, self.side.survey, self.vhost, self.lowest_priority());
        self.wanted.extend(overrides.cover(names));
    }

    /// Makes the broker start the links that it has forgotten, if this direction is broken.
    ///
    /// RabbitMQ 3.10 starts no link for a quorum queue that it recovers, until the queue's policy
    /// changes. So that policy gets a comment in its pattern, which the next pass takes out again. An
    /// exchange's policy is removed for one pass instead, because a change begins by stopping the link
    /// and goes no further if there is none.
    fn restart_forgotten(&mut self) {
        let (survey, mut links) = (self.side.survey, self.input.readiness.links.iter());
        if !links.any(|link| link.to == *self.side.name() && link.state == LinkState::Broken) {
            return;
        }
        for object in survey.missing_links(self.vhost) {
            let Some((key, held)) = survey.policy_of(object) else { continue };
            let Some(policy) = self.wanted.get_mut(key).filter(|it| *it == held) else { continue };
            if object.kind == Kind::Queue {
                policy["pattern"] = format!("{}{RESTART_COMMENT}", text(held, "pattern")).into();
            } else if self.peer.survey.objects.contains_key(object) {
                self.wanted.remove(key);
            }
        }
    }

    /// Returns the URI by which a link logs in to `endpoint`, a broker of the peer.
    fn uri(&self, endpoint: &str, login: &LinkLogin) -> Option<String> {
        let mut uri = Url::parse(endpoint).ok()?;
        uri.set_username(&login.user).ok()?;
        uri.set_password(Some(&login.password)).ok()?;
        uri.path_segments_mut().ok()?.pop_if_empty().push(self.vhost);
        let options = &self.side.cluster.spec.link_options;
        uri.set_query(Some(options.as_str()).filter(|options| !options.is_empty()));
        // Unless it is told to verify, RabbitMQ 3.10 sends the password to any server that has a
        // certificate.
        if uri.scheme() == "amqps" && uri.query_pairs().all(|(name, _)| name != "verify") {
            uri.query_pairs_mut().append_pair("verify", "verify_peer");
        }
        Some(uri.into())
    }

    /// The priorities of the user's policies in the vhost.
    fn priorities(&self) -> impl Iterator<Item = i64> {
        let policies = self.side.survey.user_policies(self.vhost);
        policies.filter_map(|(_, policy)| policy["priority"].as_i64())
    }

    /// A priority above all of the user's policies and their overrides.
    fn top_priority(&self) -> i64 {
        self.priorities().map(|priority| priority.saturating_add(2)).fold(PRIORITY_OFFSET, i64::max)
    }

    /// A priority below all of the user's policies, with room for an override in between.
    fn lowest_priority(&self) -> i64 {
        self.priorities()
            .map(|priority| priority.saturating_sub(2))
            .fold(-PRIORITY_OFFSET, i64::min)
    }

    /// Adds mirroring to a policy for link queues, on a RabbitMQ 3 cluster. Those queues are classic,
    /// and RabbitMQ 3 would drop the other site's copies while such a queue's broker is out.
    fn mirrored(&self, mut definition: Value) -> Value {
        if self.side.survey.is_version_3_cluster() {
            definition["ha-mode"] = "all".into();
            definition["ha-sync-mode"] = "automatic".into();
        }
        definition
    }

    /// Adds the queues, exchanges and policies that the test messages pass through.
    fn add_canaries(&mut self) {
        let [outgoing, incoming] =
            [self.side, self.peer].map(|side| canary_name(&side.cluster.spec));
        let small = queue(json!({
            "x-queue-type": "quorum",
            "x-max-length": 16,
            "x-quorum-initial-group-size": limits::BROKERS,
        }));
        self.want(Kind::Queue, &incoming, small.clone());
        let kind = if self.by_exchange() { "exchanges" } else { "queues" };
        let definition = json!({ "federation-upstream": LINK });
        let federated = policy(&exactly(&incoming), kind, self.top_priority(), definition);
        self.want(Kind::Policy, &format!("{LINK}.canary"), federated);
        if !self.by_exchange() {
            return self.want(Kind::Queue, &outgoing, small);
        }
        self.want(Kind::Exchange, &outgoing, exchange("fanout", Map::new()));
        self.want(Kind::Exchange, &incoming, exchange("fanout", Map::new()));
        let (vhost, routing_key, arguments) = (self.vhost.to_owned(), String::new(), Map::new());
        let binding = BindingSpec {
            vhost,
            exchange: incoming.clone(),
            queue: incoming,
            routing_key,
            arguments,
        };
        self.wanted.extend([binding.object()]);
        let small = self.mirrored(json!({ "max-length": 16 }));
        let small = policy("^federation: ", "queues", self.top_priority(), small);
        self.want(Kind::Policy, &format!("{LINK}.backlog"), small);
    }

    /// Adds the policies for the queues here in which messages wait for the peer's links. They keep the
    /// user's policies off those queues, since a limit of the user's would drop the messages or refuse
    /// their publishers.
    fn add_backlog_policies(&mut self) {
        let mut definition = json!({ "overflow": "drop-head" });
        if let Some(length) = self.input.pair.link_backlog {
            let arguments = json!({ "x-queue-type": "quorum", "x-max-length": OVERFLOW_LENGTH, "x-max-length-bytes": OVERFLOW_BYTES });
            self.want(Kind::Queue, OVERFLOW_QUEUE, queue(arguments));
            let own = policy(&exactly(OVERFLOW_QUEUE), "queues", self.top_priority(), definition);
            self.want(Kind::Policy, OVERFLOW_QUEUE, own);
            definition = json!({
                "max-length": length,
                "max-length-bytes": BACKLOG_BYTES,
                "dead-letter-exchange": "",
                "dead-letter-routing-key": OVERFLOW_QUEUE,
            });
        }
        if self.side.survey.version < (4, 0) {
            definition["queue-mode"] = "lazy".into();
        }
        let name = format!(r"^federation: [\s\S]* -> {}", escape(&self.peer.survey.cluster_name));
        let backlog =
            policy(&format!(r"{name}\z"), "queues", self.top_priority(), self.mirrored(definition));
        self.want(Kind::Policy, &format!("{LINK}.backlog"), backlog);
        // The exchange in front of such a queue does not route a message that has crossed already. An
        // alternate exchange from a user's policy would send that message to the user's queues.
        let front =
            policy(&format!(r"{name}( [AB])?\z"), "exchanges", self.top_priority(), no_links());
        self.want(Kind::Policy, &format!("{LINK}.backlog-exchanges"), front);
    }
}
