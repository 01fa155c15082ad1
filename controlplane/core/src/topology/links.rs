//! The user, upstreams and policies that federate a pair.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use url::Url;

use super::declared::{BindingSpec, exchange, policy, queue};
use super::dialect::federates;
use super::exchange_links::{EXCHANGE_LINKS, ExchangeLinks};
use super::object::{OWN_PREFIX, text};
use super::overrides::{Family, Overrides};
use super::pattern::{escape, exactly};
use super::plan::{Plan, Purpose, Side, Step};
use super::queue_links::QUEUE_LINKS;
use super::{Brief, Demand, Key, Kind, OWN_VHOST, Objects, Survey};
use crate::fleet::{ClusterSpec, Federation, Sync};
use crate::limits;
use crate::readiness::{FindingKind, LinkState};
use crate::time::Tick;

/// The links' upstream, and the start of every other name here.
pub const LINK: &str = "tandem.link";
/// Keeps the last messages that overflowed a link's queue.
pub const OVERFLOW_QUEUE: &str = "tandem.link.overflow";
pub(super) const OVERFLOW_LENGTH: u64 = 1_000;
const OVERFLOW_BYTES: u64 = 32 << 20;
/// What a link's queue may hold under a `link_backlog`, however few messages that is.
pub(super) const BACKLOG_BYTES: u64 = 256 << 20;
/// Changes a pattern, but not what it matches.
pub(super) const RESTART_COMMENT: &str = "(?#restart)";
/// Far from the priorities that people give, so that a new policy seldom moves Tandem's.
const FAR: i64 = 1_000_000;

/// What the links of one vhost log in with, which its policymakers can see. It has no `Debug`.
#[derive(Clone)]
pub struct LinkLogin {
    /// It begins with [`LINK`] and a dot.
    pub user: String,
    /// The password, in characters that a URL can hold.
    pub password: String,
    /// RabbitMQ's salted SHA-256 of it. It must be the same each time, or it would seem to drift.
    pub hash: String,
}

/// Gives each vhost's.
pub type LinkLogins<'a> = &'a dyn Fn(&str) -> LinkLogin;

/// Whether it is a name of the links' users, or of their other objects.
pub fn is_link_name(name: &str) -> bool {
    name.strip_prefix(LINK).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The queue or exchange that carries the test messages which leave `cluster`.
pub(super) fn canary_name(cluster: &ClusterSpec) -> String {
    format!("{LINK}.from.{}", cluster.site)
}

/// A policy must have a setting. This one names a set of upstreams that does not exist.
pub(super) fn no_links() -> Value {
    json!({ "federation-upstream-set": "tandem.none" })
}

impl Brief {
    /// The user's policies that leave the pair to links of the user's own: any that federates, if
    /// the pair is only reported on, and otherwise those that would take in Tandem's upstream too.
    pub(super) fn foreign_links<'a>(&self, survey: &'a Survey) -> Vec<&'a Key> {
        let policies = self.vhosts.iter().flat_map(|vhost| survey.user_policies(vhost));
        let foreign = policies.filter(|(_, policy)| match self.pair.sync {
            Sync::Full => policy["definition"]["federation-upstream-set"] == "all",
            _ => federates(policy),
        });
        foreign.map(|(key, _)| key).collect()
    }

    /// Plans all that makes the links as they should be, and removes those that should not be.
    pub(super) fn link(
        &self,
        sides: &[Side<'_>],
        logins: LinkLogins<'_>,
        (demand, now): (&mut Demand, Tick),
        plan: &mut Plan,
    ) {
        plan.linked = self.pair.is_linked();
        for side in sides {
            for key in self.foreign_links(side.survey) {
                plan.linked = false;
                if self.pair.sync == Sync::Full && self.pair.is_linked() {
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
                // A link's queue is named for the cluster, as the broker that runs the link knows it.
                let unnamed =
                    sides.iter().filter(|it| !it.survey.is_named && it.survey.brokers > 1);
                plan.names
                    .extend(unnamed.map(|it| (it.name().clone(), it.survey.cluster_name.clone())));
                let chosen = self.exchanges(both, plan);
                self.check_copies(both, &chosen, (demand, now), plan);
                exchanges = chosen.linked;
                [exchanges.clone(), exchanges.clone()]
            } else {
                self.linked_queues(both, demand, now, plan)
            };
            for (i, wanted) in wanted.iter_mut().enumerate() {
                let (side, peer) = (both[i], both[1 - i]);
                for vhost in self.vhosts.iter().map(String::as_str).chain([OWN_VHOST]) {
                    Linking { brief: self, side, peer, vhost, wanted }
                        .all(&logins(vhost), &linked[i]);
                }
            }
        }
        if !self.retire_buffers(sides, &exchanges, plan) {
            return;
        }
        for (side, wanted) in sides.iter().zip(&wanted) {
            let held = &side.survey.objects;
            for (key, settings) in wanted {
                // Only these can be changed in place, and so only these can drift.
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

    /// Removes the queues of exchange links that are to go, once they are empty. False while such
    /// a link is still taking messages away, and so must stay.
    fn retire_buffers(&self, sides: &[Side<'_>], linked: &BTreeSet<Key>, plan: &mut Plan) -> bool {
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

/// What one cluster needs in one vhost.
struct Linking<'a> {
    brief: &'a Brief,
    side: &'a Side<'a>,
    peer: &'a Side<'a>,
    vhost: &'a str,
    wanted: &'a mut Objects,
}

impl Linking<'_> {
    fn want(&mut self, kind: Kind, name: &str, settings: Value) {
        let vhost = if kind == Kind::User { "" } else { self.vhost };
        self.wanted.insert(Key::new(kind, vhost, name), settings);
    }

    fn by_exchange(&self) -> bool {
        self.brief.pair.federation == Federation::Exchange
    }

    fn all(&mut self, login: &LinkLogin, linked: &BTreeSet<Key>) {
        self.upstream(login);
        let names = linked.iter().filter(|key| key.vhost == self.vhost);
        let names = names.map(|key| key.name.as_str()).collect();
        if self.vhost == OWN_VHOST {
            self.canaries();
        } else if self.by_exchange() {
            self.cover(&EXCHANGE_LINKS, &names);
            self.backlog();
        } else {
            self.cover(&QUEUE_LINKS, &names);
        }
        self.restart_forgotten();
    }

    fn upstream(&mut self, login: &LinkLogin) {
        let algorithm = "rabbit_password_hashing_sha256";
        let user =
            json!({ "password_hash": login.hash, "hashing_algorithm": algorithm, "tags": "" });
        self.want(Kind::User, &login.user, user);
        // A link whose upstream lacks this deletes its queue, backlog and all, when it is restarted.
        // Putting that right restarts it, so until then it has no right to delete.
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

    fn cover(&mut self, family: &Family, names: &BTreeSet<&str>) {
        let overrides =
            Overrides::new(family, self.side.survey, self.vhost, self.lowest_priority());
        self.wanted.extend(overrides.cover(names));
    }

    /// RabbitMQ 3.10 starts no link for the quorum queues that it recovers, until their policy
    /// changes. So such a policy gets a comment in its pattern, which the next pass takes out again.
    /// An exchange's policy is left out for a pass instead: a change begins by stopping the link, and
    /// goes no further if there is none.
    fn restart_forgotten(&mut self) {
        let (survey, mut links) = (self.side.survey, self.brief.readiness.links.iter());
        if !links.any(|link| link.to == *self.side.name() && link.state == LinkState::Broken) {
            return;
        }
        for object in survey.lacking_links(self.vhost) {
            let Some((key, held)) = survey.policy_of(object) else { continue };
            let Some(policy) = self.wanted.get_mut(key).filter(|it| *it == held) else { continue };
            if object.kind == Kind::Queue {
                policy["pattern"] = format!("{}{RESTART_COMMENT}", text(held, "pattern")).into();
            } else if self.peer.survey.objects.contains_key(object) {
                self.wanted.remove(key);
            }
        }
    }

    fn uri(&self, endpoint: &str, login: &LinkLogin) -> Option<String> {
        let mut uri = Url::parse(endpoint).ok()?;
        uri.set_username(&login.user).ok()?;
        uri.set_password(Some(&login.password)).ok()?;
        uri.path_segments_mut().ok()?.pop_if_empty().push(self.vhost);
        let options = &self.side.cluster.spec.link_options;
        uri.set_query(Some(options.as_str()).filter(|options| !options.is_empty()));
        // Unless it is told to, RabbitMQ 3.10 gives the password to whoever shows a certificate.
        if uri.scheme() == "amqps" && uri.query_pairs().all(|(name, _)| name != "verify") {
            uri.query_pairs_mut().append_pair("verify", "verify_peer");
        }
        Some(uri.into())
    }

    fn priorities(&self) -> impl Iterator<Item = i64> {
        let policies = self.side.survey.user_policies(self.vhost);
        policies.filter_map(|(_, policy)| policy["priority"].as_i64())
    }

    fn top_priority(&self) -> i64 {
        self.priorities().map(|priority| priority.saturating_add(2)).fold(FAR, i64::max)
    }

    /// With room above it for an override.
    fn lowest_priority(&self) -> i64 {
        self.priorities().map(|priority| priority.saturating_sub(2)).fold(-FAR, i64::min)
    }

    /// A link's queue is classic. While its broker is out, RabbitMQ 3 would drop the other site's copies.
    fn mirrored(&self, mut definition: Value) -> Value {
        if self.side.survey.is_version_3_cluster() {
            definition["ha-mode"] = "all".into();
            definition["ha-sync-mode"] = "automatic".into();
        }
        definition
    }

    fn canaries(&mut self) {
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

    /// The peer's links leave messages in queues here while they cannot take them. This policy
    /// keeps the user's off those, whose limits would drop the messages or refuse their publishers.
    fn backlog(&mut self) {
        let mut definition = json!({ "overflow": "drop-head" });
        if let Some(length) = self.brief.pair.link_backlog {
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
        // The exchange in front of such a queue turns away what has crossed already. A policy's
        // alternate exchange would take that to the user's queues.
        let front =
            policy(&format!(r"{name}( [AB])?\z"), "exchanges", self.top_priority(), no_links());
        self.want(Kind::Policy, &format!("{LINK}.backlog-exchanges"), front);
    }
}
