//! What a route takes along to another pair, and what ties a topic to the rest of its vhost.

use std::collections::BTreeSet;

use serde_json::Value;

use super::declared::policy;
use super::links::LINK;
use super::object::{PLUGIN_PREFIX, text};
use super::parity::is_shovel_within;
use super::pattern::exactly;
use super::routing::ends;
use super::{Dialect, Key, Kind, Objects, Survey};

/// The leaks that are named.
const LEAKS: usize = 100;

impl Survey {
    /// Whether the name is in use, be it by something that is not durable.
    pub(crate) fn has(&self, key: &Key) -> bool {
        self.objects.contains_key(key) || self.transient_queues.contains(key)
    }

    /// What has the name of one of `keys` but is of the other kind, and not among `members`. A
    /// permission goes by the name alone, so it would reach that too.
    pub(crate) fn twins<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a Key>,
        members: &BTreeSet<Key>,
    ) -> Vec<Key> {
        let twin = |key: &Key| Key {
            kind: if key.kind == Kind::Queue { Kind::Exchange } else { Kind::Queue },
            ..key.clone()
        };
        keys.into_iter()
            .map(twin)
            .filter(|twin| self.has(twin) && !members.contains(twin))
            .collect()
    }

    /// The bindings, dead-lettering and alternate exchanges that have one end among `members`.
    pub(crate) fn leaks(&self, members: &BTreeSet<Key>) -> Vec<String> {
        let bindings =
            self.all(Kind::Binding).map(|(key, settings)| ("a binding", ends(key, settings)));
        let objects = self.all(Kind::Exchange).chain(self.all(Kind::Queue));
        let outlets = objects
            .filter_map(|(key, _)| self.outlet(key).map(|(what, to)| (what, [key.clone(), to])));
        let is_links =
            |key: &Key| key.name.starts_with(PLUGIN_PREFIX) || key.name.starts_with(LINK);
        let leaks = bindings.chain(outlets).filter(|(_, [from, to])| {
            members.contains(from) != members.contains(to) && !is_links(from) && !is_links(to)
        });
        let name = |key: &Key| format!("{} {:?}", key.kind, key.name);
        leaks
            .map(|(what, [from, to])| format!("{what} from {} to {}", name(&from), name(&to)))
            .take(LEAKS)
            .collect()
    }

    fn within<'a>(
        &'a self,
        members: &'a BTreeSet<Key>,
    ) -> impl Iterator<Item = (&'a Key, &'a Value)> {
        let all = self.all(Kind::Binding);
        all.filter(|(key, settings)| ends(key, settings).iter().all(|end| members.contains(end)))
    }

    /// The queue and the routing key of each binding between `members`.
    pub(crate) fn bindings_within(&self, members: &BTreeSet<Key>) -> Vec<(String, String)> {
        let both =
            |it: &Value| (text(it, "destination").to_owned(), text(it, "routing_key").to_owned());
        self.within(members)
            .map(|(_, settings)| both(settings))
            .take(crate::limits::TOPIC_BINDINGS)
            .collect()
    }

    /// A topic's objects. Each gets a policy of its own, since a pattern would take in others there.
    pub(crate) fn topic_cargo(&self, members: &BTreeSet<Key>, dialect: Dialect) -> Objects {
        let own = members.iter().filter_map(|key| self.objects.get_key_value(key));
        let own = own.chain(self.within(members));
        let mut cargo: Objects =
            own.filter_map(|(key, it)| Some((key.clone(), dialect.portable(key, it)?))).collect();
        for member in members {
            let found = self.policy_of(member).and_then(|(key, it)| dialect.portable(key, it));
            let Some(found) = found else { continue };
            let (kind, priority) = (member.kind, found["priority"].as_i64().unwrap_or_default());
            let settings = policy(
                &exactly(&member.name),
                &format!("{kind}s"),
                priority,
                found["definition"].clone(),
            );
            cargo.insert(
                Key::new(Kind::Policy, &member.vhost, &format!("moved.{kind}.{}", member.name)),
                settings,
            );
        }
        cargo
    }

    /// All that is in a vhost but `excluded`, with the users that have rights there but Tandem's `login`.
    pub(crate) fn vhost_cargo(
        &self,
        vhost: &str,
        login: &str,
        excluded: &BTreeSet<Key>,
        dialect: Dialect,
    ) -> Objects {
        self.portable_part(dialect, |key| match key.kind {
            Kind::User => {
                key.name != login
                    && self.objects.contains_key(&Key::new(Kind::Permission, vhost, &key.name))
            }
            Kind::UserLimit => true,
            Kind::Shovel => {
                key.vhost == vhost && is_shovel_within(&self.objects[key], |it| it == vhost)
            }
            _ => key.vhost == vhost && !excluded.contains(key),
        })
    }

    /// The `wanted` objects that are neither Tandem's nor the broker's, as another cluster can have them.
    pub(super) fn portable_part(&self, dialect: Dialect, wanted: impl Fn(&Key) -> bool) -> Objects {
        let mut part = Objects::new();
        for (key, settings) in &self.objects {
            // A wiped broker comes back with guest, an administrator whose password all know.
            let is_guest = key.kind == Kind::User && key.name == "guest";
            let is_barred = is_guest || key.kind == Kind::Upstream || key.is_reserved();
            if !is_barred
                && wanted(key)
                && key.needs(settings).iter().all(|key| part.contains_key(key))
            {
                part.extend(
                    dialect.portable(key, settings).map(|settings| (key.clone(), settings)),
                );
            }
        }
        part
    }
}
