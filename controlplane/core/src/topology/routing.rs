//! Where messages can go inside one cluster: by bindings, alternate exchanges, dead-lettering and
//! shovels.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::shovel::is_shovel_within;
use super::survey::Survey;
use crate::objects::{Key, Kind, text};

/// A binding's source and destination.
pub(super) fn binding_ends(binding: &Key, settings: &Value) -> [Key; 2] {
    let kind = if settings["destination_type"] == "queue" { Kind::Queue } else { Kind::Exchange };
    [(Kind::Exchange, "source"), (kind, "destination")]
        .map(|(kind, field)| Key::new(kind, &binding.vhost, text(settings, field)))
}

impl Survey {
    /// Returns a setting of a queue or an exchange: from its arguments if it is there, otherwise from
    /// its policy.
    fn setting<'a>(&'a self, key: &Key, argument: &str) -> Option<&'a str> {
        let settings = self.objects.get(key).or_else(|| self.transient_queue_settings.get(key))?;
        let given = settings["arguments"][argument].as_str();
        given.or_else(|| {
            self.policy_of(key)?.1["definition"][argument.trim_start_matches("x-")].as_str()
        })
    }

    /// Returns an exchange's alternate exchange or a queue's dead-letter target, with a description for
    /// messages.
    pub(super) fn fallback_target(&self, key: &Key) -> Option<(&'static str, Key)> {
        let to = |kind: Kind, name: &str| Key::new(kind, &key.vhost, name);
        if key.kind == Kind::Exchange {
            let alternate = self.setting(key, "alternate-exchange")?;
            return Some(("an alternate exchange", to(Kind::Exchange, alternate)));
        }
        let exchange = self.setting(key, "x-dead-letter-exchange")?;
        let queue = self.setting(key, "x-dead-letter-routing-key").filter(|_| exchange.is_empty());
        Some((
            "dead-lettering",
            queue.map_or(to(Kind::Exchange, exchange), |name| to(Kind::Queue, name)),
        ))
    }
}

/// A shovel's source or destination, for `end` "src" or "dest".
pub(super) fn shovel_end(vhost: &str, settings: &Value, end: &str) -> Option<Key> {
    [Kind::Queue, Kind::Exchange].into_iter().find_map(|kind| {
        let name = settings["value"][format!("{end}-{kind}")].as_str()?;
        Some(Key::new(kind, vhost, name))
    })
}

/// The graph of where messages can go within one vhost.
pub(super) struct Routing<'a> {
    survey: &'a Survey,
    vhost: &'a str,
    /// What each exchange or queue hands messages to.
    next: BTreeMap<Key, Vec<Key>>,
    /// The queues that can get a message whose routing key is not their own name.
    keyed: BTreeSet<Key>,
}

impl<'a> Routing<'a> {
    pub(super) fn of(survey: &'a Survey, vhost: &'a str) -> Self {
        let (mut next, mut keyed) = (BTreeMap::<Key, Vec<Key>>::new(), BTreeSet::new());
        for (key, settings) in survey.all_in(Kind::Binding, vhost) {
            let [from, to] = binding_ends(key, settings);
            let is_direct = survey.objects.get(&from).is_some_and(|it| it["type"] == "direct");
            if !is_direct || text(settings, "routing_key") != to.name {
                keyed.insert(to.clone());
            }
            next.entry(from).or_default().push(to);
        }
        for key in survey
            .all_in(Kind::Exchange, vhost)
            .map(|(key, _)| key)
            .chain(survey.every_queue(vhost))
        {
            next.entry(key.clone())
                .or_default()
                .extend(survey.fallback_target(key).map(|(_, to)| to));
        }
        for (_, settings) in survey.all(Kind::Shovel) {
            if let [Some(from), Some(to)] =
                ["src", "dest"].map(|end| shovel_end(vhost, settings, end))
                && is_shovel_within(settings, |within| within == vhost)
            {
                next.entry(from).or_default().push(to);
            }
        }
        Self { survey, vhost, next, keyed }
    }

    /// Whether clients can publish to this exchange, which makes it a candidate for a link.
    fn is_publishable(&self, key: &Key) -> bool {
        let is_builtin = key.name.starts_with("amq.") && !key.name.starts_with("amq.rabbitmq.");
        let is_open = self.survey.objects.get(key).is_some_and(|it| it["internal"] != true);
        key.kind == Kind::Exchange && is_open && (is_builtin || !key.is_reserved())
    }

    /// Returns the exchanges that clients can publish to.
    pub(super) fn publishable_exchanges(&self) -> impl Iterator<Item = &'a Key> {
        self.survey
            .all_in(Kind::Exchange, self.vhost)
            .map(|(key, _)| key)
            .filter(|key| self.is_publishable(key))
    }

    /// Returns the exchanges that a message can reach after it has passed a linked exchange. Each
    /// cluster routes its own copy of the message to them, so linking them too would duplicate it.
    pub(super) fn inner_exchanges(&self) -> BTreeSet<&str> {
        let mut open: Vec<&Key> = self.publishable_exchanges().collect();
        let mut reached: BTreeSet<&Key> = BTreeSet::new();
        while let Some(from) = open.pop() {
            open.extend(self.next.get(from).into_iter().flatten().filter(|to| reached.insert(to)));
        }
        let inner = reached.into_iter().filter(|key| self.is_publishable(key));
        inner.map(|key| key.name.as_str()).collect()
    }

    /// Returns the dead-letter exchange of `queue`, if its dead letters keep their original routing
    /// key.
    fn dead_letters_by_key(&self, queue: &Key) -> Option<&str> {
        let exchange = self.survey.setting(queue, "x-dead-letter-exchange")?;
        self.survey.setting(queue, "x-dead-letter-routing-key").is_none().then_some(exchange)
    }

    /// Whether a link would misroute the dead letters of `queue`. A message that crosses a link gets
    /// the queue's name as its routing key.
    pub(super) fn needs_routing_keys(&self, queue: &Key) -> bool {
        let Some(name) = self.dead_letters_by_key(queue).filter(|_| self.keyed.contains(queue))
        else {
            return false;
        };
        let exchange = Key::new(Kind::Exchange, self.vhost, name);
        let is_fanout = self.survey.objects.get(&exchange).is_some_and(|it| it["type"] == "fanout");
        let mut beyond = self.next.get(&exchange).into_iter().flatten();
        !is_fanout
            || beyond.any(|to| to.kind == Kind::Exchange || self.dead_letters_by_key(to).is_some())
    }
}
