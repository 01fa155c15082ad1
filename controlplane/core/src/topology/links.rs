//! The user, upstreams and policies that federate a pair.
//!
//! Only one policy applies to a queue or an exchange. So each of the user's policies gets a shadow:
//! a copy with the federation key added, one priority higher. The shadows rank as their originals
//! do, so the winner is always the shadow of the policy that would have won.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use url::Url;

use super::declared::{BindingSpec, exchange, policy, queue};
use super::equal::FEDERATION_KEYS;
use super::object::text;
use super::plan::{Plan, Purpose, Side, Step};
use super::{Brief, Key, Kind, Objects, Survey};
use crate::fleet::{ClusterSpec, Federation, Sync};
use crate::readiness::{FindingKind, LinkState};

/// The link's user and upstream, and the start of every other name here.
pub(super) const LINK: &str = "tandem.link";
/// Keeps the last messages that overflowed a link's queue.
pub const OVERFLOW_QUEUE: &str = "tandem.link.overflow";
const OVERFLOW_LENGTH: u64 = 1_000;
const OVERFLOW_BYTES: u64 = 32 << 20;
/// What a link's queue may hold, however few messages that is.
pub(super) const BACKLOG_BYTES: u64 = 256 << 20;
/// Far from the priorities that people give, so that a new policy seldom moves Tandem's.
const FAR: i64 = 1_000_000;

/// What the link's user logs in with. It has no `Debug`.
#[derive(Clone)]
pub struct LinkLogin {
    /// The password, in characters that a URL can hold.
    pub password: String,
    /// RabbitMQ's salted SHA-256 of it. It must be the same each time, or it would seem to drift.
    pub hash: String,
}

fn escape(name: &str) -> String {
    name.chars()
        .flat_map(|c| c.is_ascii_punctuation().then_some('\\').into_iter().chain([c]))
        .collect()
}

/// A pattern for that name alone.
pub(super) fn exactly(name: &str) -> String {
    format!("^{}\\z", escape(name))
}

/// A pattern for those names alone.
pub(crate) fn any_of(names: &[&str]) -> String {
    let patterns: Vec<String> = names.iter().map(|name| exactly(name)).collect();
    if patterns.is_empty() { "^$".to_owned() } else { patterns.join("|") }
}

/// The queue or exchange that carries the test messages which leave `cluster`.
pub(super) fn canary_name(cluster: &ClusterSpec) -> String {
    format!("{LINK}.from.{}", cluster.site)
}

fn federates(policy: &Value) -> bool {
    FEDERATION_KEYS.iter().any(|key| !policy["definition"][key].is_null())
}

impl Survey {
    /// Exchanges that another feeds. Were both federated, a message would cross twice.
    pub(super) fn inner_exchanges(&self, vhost: &str) -> BTreeSet<&str> {
        let bindings = self.all(Kind::Binding).filter(|(key, _)| key.vhost == vhost);
        let inner = bindings.filter(|(key, settings)| {
            text(settings, "destination_type") == "exchange"
                && key.needs(settings).iter().all(|end| !end.is_reserved())
        });
        inner.map(|(_, settings)| text(settings, "destination")).collect()
    }
}

impl Brief {
    /// The user's policies that leave the pair to links of the user's own: any that federates, if
    /// the pair is only reported on, and otherwise those that would take in Tandem's upstream too.
    pub(super) fn foreign_links<'a>(&self, survey: &'a Survey) -> Vec<&'a Key> {
        let policies = survey
            .all(Kind::Policy)
            .filter(|(key, _)| self.vhosts.contains(&key.vhost) && !key.is_reserved());
        let foreign = policies.filter(|(_, policy)| match self.pair.sync {
            Sync::Full => policy["definition"]["federation-upstream-set"] == "all",
            _ => federates(policy),
        });
        foreign.map(|(key, _)| key).collect()
    }

    /// Plans all that makes the links as they should be, and removes those that should not be.
    pub(super) fn link(&self, sides: &[Side<'_>], login: &LinkLogin, plan: &mut Plan) {
        let mut linked = self.pair.federation != Federation::None;
        for side in sides {
            for key in self.foreign_links(side.survey) {
                linked = false;
                if self.pair.sync == Sync::Full && self.pair.is_linked() {
                    plan.note(FindingKind::OwnLinks, side.name(), key);
                }
            }
        }
        plan.linked = linked;
        for side in sides {
            let mut wanted = Objects::new();
            if let Some(peer) = sides.iter().find(|peer| linked && peer.name() != side.name()) {
                for vhost in &self.vhosts {
                    Linking { brief: self, side, peer, vhost, wanted: &mut wanted }.all(login);
                }
            }
            let held = &side.survey.objects;
            for (key, settings) in &wanted {
                // Only these can be changed in place, and so only these can drift.
                let can_drift = key.kind < Kind::Exchange;
                if held.get(key).is_none_or(|held| can_drift && held != settings) {
                    plan.steps.push(Step::put(side, key, settings.clone(), Purpose::Link));
                }
            }
            // Queues are left, since they may hold messages.
            let stale = held.keys().filter(|key| {
                let is_own = key
                    .name
                    .strip_prefix(LINK)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
                key.kind < Kind::Queue && is_own && !wanted.contains_key(key)
            });
            plan.steps.extend(stale.map(|key| Step::delete(side, key)));
        }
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

    fn all(&mut self, login: &LinkLogin) {
        let algorithm = "rabbit_password_hashing_sha256";
        let user =
            json!({ "password_hash": login.hash, "hashing_algorithm": algorithm, "tags": "" });
        self.want(Kind::User, LINK, user);
        // Without the right to declare, a link cannot bring back a queue that was deleted.
        let own = if self.by_exchange() { "^federation:" } else { "^$" };
        self.want(Kind::Permission, LINK, json!({ "configure": own, "write": own, "read": ".*" }));
        let brokers = self.peer.cluster.spec.brokers.iter();
        let uris: Vec<String> =
            brokers.filter_map(|broker| self.uri(&broker.amqp, login)).collect();
        let upstream = json!({ "uri": uris, "ack-mode": "on-confirm", "max-hops": 1, "reconnect-delay": 2, "prefetch-count": 100 });
        self.want(Kind::Upstream, LINK, json!({ "value": upstream }));
        self.policies();
        self.canaries();
        if self.by_exchange() {
            self.bound_backlog();
        } else {
            self.restart_forgotten();
        }
    }

    /// RabbitMQ 3.10 starts no link for the quorum queues that it recovers, until their policy
    /// changes. So each policy gets a comment in its pattern, which the next pass takes out again.
    fn restart_forgotten(&mut self) {
        let canary = Key::new(Kind::Queue, self.vhost, &canary_name(&self.peer.cluster.spec));
        let mut links = self.brief.readiness.links.iter();
        let is_broken =
            links.any(|link| link.to == *self.side.name() && link.state == LinkState::Broken);
        if !is_broken || self.side.survey.links.iter().any(|link| link.object == canary) {
            return;
        }
        for (key, policy) in self.wanted.iter_mut().filter(|(key, _)| key.vhost == self.vhost) {
            if key.kind == Kind::Policy && self.side.survey.objects.get(key) == Some(policy) {
                policy["pattern"] = format!("{}(?#restart)", text(policy, "pattern")).into();
            }
        }
    }

    fn uri(&self, endpoint: &str, login: &LinkLogin) -> Option<String> {
        let mut uri = Url::parse(endpoint).ok()?;
        uri.set_username(LINK).ok()?;
        uri.set_password(Some(&login.password)).ok()?;
        uri.path_segments_mut().ok()?.pop_if_empty().push(self.vhost);
        let options = &self.side.cluster.spec.link_options;
        uri.set_query(Some(options.as_str()).filter(|options| !options.is_empty()));
        Some(uri.into())
    }

    fn priorities(&self) -> impl Iterator<Item = i64> {
        let policies = self.side.survey.user_policies(self.vhost);
        policies.filter_map(|(_, policy)| policy["priority"].as_i64())
    }

    fn top_priority(&self) -> i64 {
        self.priorities().map(|priority| priority.saturating_add(2)).fold(FAR, i64::max)
    }

    fn policies(&mut self) {
        let survey = self.side.survey;
        let (kind, eligible) = if self.by_exchange() {
            let inner = survey.inner_exchanges(self.vhost).into_iter();
            let inner: String = inner.map(|name| format!("|{}\\z", escape(name))).collect();
            ("exchanges", format!(r"^(?!\z|amq\.rabbitmq\.|tandem\.|federation:{inner})"))
        } else {
            ("queues", r"^(?!amq\.|tandem\.|federation:)".to_owned())
        };
        let lowest =
            self.priorities().map(|priority| priority.saturating_sub(1)).fold(-FAR, i64::min);
        let definition = json!({ "federation-upstream": LINK });
        self.want(
            Kind::Policy,
            &format!("{LINK}.default"),
            policy(&eligible, kind, lowest, definition),
        );
        for (key, original) in survey.user_policies(self.vhost) {
            let apply_to = match text(original, "apply-to") {
                "all" => kind,
                narrower if (narrower == "exchanges") == self.by_exchange() => narrower,
                _ => continue,
            };
            let mut definition = original["definition"].as_object().cloned().unwrap_or_default();
            if !federates(original) && apply_to != "streams" {
                definition.insert("federation-upstream".into(), LINK.into());
            }
            let pattern = format!(r"{eligible}[\s\S]*?(?:{})", text(original, "pattern"));
            let priority = original["priority"].as_i64().unwrap_or_default().saturating_add(1);
            let shadow = policy(&pattern, apply_to, priority, definition.into());
            self.want(Kind::Policy, &format!("{LINK}.over.{}", key.name), shadow);
        }
    }

    fn canaries(&mut self) {
        let [outgoing, incoming] =
            [self.side, self.peer].map(|side| canary_name(&side.cluster.spec));
        let small = queue(json!({ "x-queue-type": "quorum", "x-max-length": 16 }));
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
    }

    /// The peer's links leave messages in queues here while they cannot take them.
    fn bound_backlog(&mut self) {
        let arguments = json!({ "x-queue-type": "quorum", "x-max-length": OVERFLOW_LENGTH, "x-max-length-bytes": OVERFLOW_BYTES });
        self.want(Kind::Queue, OVERFLOW_QUEUE, queue(arguments));
        let mut definition = json!({
            "max-length": self.brief.pair.link_backlog,
            "max-length-bytes": BACKLOG_BYTES,
            "dead-letter-exchange": "",
            "dead-letter-routing-key": OVERFLOW_QUEUE,
        });
        if self.side.survey.major_version < 4 {
            definition["queue-mode"] = "lazy".into();
        }
        let (peer, priority) = (escape(&self.peer.survey.cluster_name), self.top_priority());
        let pattern = format!(r"^federation: (?!tandem\.)[\s\S]* -> {peer}\z");
        self.want(
            Kind::Policy,
            &format!("{LINK}.backlog"),
            policy(&pattern, "queues", priority, definition),
        );
        let small =
            policy(r"^federation: tandem\.", "queues", priority, json!({ "max-length": 16 }));
        self.want(Kind::Policy, &format!("{LINK}.canary-backlog"), small);
    }
}
