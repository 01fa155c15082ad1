//! The objects that a route takes along when it moves to another pair, and the ties between a topic and
//! the rest of its vhost that prevent a move.
//!
//! In this file, `members` are the exchanges and queues that make up a topic.

use std::collections::BTreeSet;

use serde_json::Value;

use super::compatibility::SupportedSettings;
use super::routing::binding_ends;
use super::shovel::is_shovel_within;
use super::survey::Survey;
use crate::base::limits;
use crate::objects::{Key, Kind, LINK, Objects, PLUGIN_PREFIX, exactly, policy, text};

/// The most ties that [`Survey::ties_to_outside`] returns.
const MAX_TIES: usize = 100;

impl Survey {
    /// Whether the cluster has an object with this key. Transient queues count too.
    pub(crate) fn has(&self, key: &Key) -> bool {
        self.objects.contains_key(key) || self.transient_queues.contains(key)
    }

    /// Returns the exchanges that have the name of a queue in `keys`, and the queues that have the name
    /// of an exchange in `keys`, except for `members`. A permission matches by name alone, so it would
    /// give access to these objects too.
    pub(crate) fn name_collisions<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a Key>,
        members: &BTreeSet<Key>,
    ) -> Vec<Key> {
        let namesake = |key: &Key| Key {
            kind: if key.kind == Kind::Queue { Kind::Exchange } else { Kind::Queue },
            ..key.clone()
        };
        keys.into_iter()
            .map(namesake)
            .filter(|namesake| self.has(namesake) && !members.contains(namesake))
            .collect()
    }

    /// Describes the bindings, dead-lettering and alternate exchanges that connect one of `members` to
    /// an object that is not a member. The objects of federation links do not count.
    pub(crate) fn ties_to_outside(&self, members: &BTreeSet<Key>) -> Vec<String> {
        let bindings = self
            .all(Kind::Binding)
            .map(|(key, settings)| ("a binding", binding_ends(key, settings)));
        let objects = self.all(Kind::Exchange).chain(self.all(Kind::Queue));
        let fallbacks = objects.filter_map(|(key, _)| {
            self.fallback_target(key).map(|(what, to)| (what, [key.clone(), to]))
        });
        let is_links =
            |key: &Key| key.name.starts_with(PLUGIN_PREFIX) || key.name.starts_with(LINK);
        let ties = bindings.chain(fallbacks).filter(|(_, [from, to])| {
            members.contains(from) != members.contains(to) && !is_links(from) && !is_links(to)
        });
        let name = |key: &Key| format!("{} {:?}", key.kind, key.name);
        ties.map(|(what, [from, to])| format!("{what} from {} to {}", name(&from), name(&to)))
            .take(MAX_TIES)
            .collect()
    }

    /// Returns the bindings that have both ends among `members`.
    fn within<'a>(
        &'a self,
        members: &'a BTreeSet<Key>,
    ) -> impl Iterator<Item = (&'a Key, &'a Value)> {
        let all = self.all(Kind::Binding);
        all.filter(|(key, settings)| {
            binding_ends(key, settings).iter().all(|end| members.contains(end))
        })
    }

    /// Returns the destination and the routing key of each binding between `members`.
    pub(crate) fn bindings_within(&self, members: &BTreeSet<Key>) -> Vec<(String, String)> {
        let both =
            |it: &Value| (text(it, "destination").to_owned(), text(it, "routing_key").to_owned());
        self.within(members)
            .map(|(_, settings)| both(settings))
            .take(limits::TOPIC_BINDINGS)
            .collect()
    }

    /// Returns the objects to create on the cluster that a topic moves to.
    ///
    /// Each member that has a policy gets a copy which names that member alone, because the original
    /// pattern could match other objects on the new cluster.
    pub(crate) fn topic_objects(
        &self,
        members: &BTreeSet<Key>,
        supported: SupportedSettings,
    ) -> Objects {
        let own = members.iter().filter_map(|key| self.objects.get_key_value(key));
        let own = own.chain(self.within(members));
        let mut objects: Objects =
            own.filter_map(|(key, it)| Some((key.clone(), supported.portable(key, it)?))).collect();
        for member in members {
            let found = self.policy_of(member).and_then(|(key, it)| supported.portable(key, it));
            let Some(found) = found else { continue };
            let (kind, priority) = (member.kind, found["priority"].as_i64().unwrap_or_default());
            let settings = policy(
                &exactly(&member.name),
                &format!("{kind}s"),
                priority,
                found["definition"].clone(),
            );
            objects.insert(
                Key::new(Kind::Policy, &member.vhost, &format!("moved.{kind}.{}", member.name)),
                settings,
            );
        }
        objects
    }

    /// Returns the objects to create on the cluster that a whole vhost moves to: everything in the
    /// vhost except `excluded`, and the users with permissions there except Tandem's own `login`.
    pub(crate) fn vhost_objects(
        &self,
        vhost: &str,
        login: &str,
        excluded: &BTreeSet<Key>,
        supported: SupportedSettings,
    ) -> Objects {
        self.portable_part(supported, |key| match key.kind {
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
}
