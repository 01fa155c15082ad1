//! The exchanges, queues, bindings and policies of a copy vhost.
//!
//! It has the exchanges and bindings that lead to protected queues, under their own names. The broker so routes a copy
//! just as it routed the message.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};
use tandem_names::{SETTLE_EXCHANGE, copy_vhost, quorum};

use super::routing::binding_ends;
use super::step::Step;
use super::survey::Survey;
use crate::base::{ClusterName, limits};
use crate::objects::{
    CopyNames, KEEPER_EXCHANGE, KEEPER_QUEUE, Key, Kind, Objects, Part, RECOVERY_DRILL_QUEUE,
    exactly, exchange, policy, queue, text,
};
use crate::spec::DEFAULT_COPY_BYTES;

/// An exchange without bindings. A copy that goes there counts as routed, and so misses the alternate exchange.
pub(super) const SINK_EXCHANGE: &str = "tandem.sink";
/// The exchange types that route a message by its key and headers alone, and so route its copy alike.
const MIRRORED_TYPES: [&str; 4] = ["direct", "topic", "fanout", "headers"];

/// The bindings and alternate exchanges of one vhost on one cluster, by where they lead.
pub(super) struct Paths<'a> {
    survey: &'a Survey,
    vhost: &'a str,
    sources: BTreeMap<Key, Vec<Key>>,
}

/// The exchanges from which messages can reach one queue.
#[derive(Default)]
pub(super) struct Upstream {
    /// Those that a copy vhost can have too.
    pub(super) mirrored: BTreeSet<String>,
    /// Those that it cannot, each with its type.
    pub(super) others: BTreeMap<String, String>,
}

impl<'a> Paths<'a> {
    pub(super) fn of(survey: &'a Survey, vhost: &'a str) -> Self {
        let bindings = survey.all_in(Kind::Binding, vhost).map(|(key, it)| binding_ends(key, it));
        let exchanges = survey.all_in(Kind::Exchange, vhost);
        let alternates =
            exchanges.filter_map(|(key, _)| Some([key.clone(), survey.fallback_target(key)?.1]));
        let mut sources = BTreeMap::<Key, Vec<Key>>::new();
        for [from, to] in bindings.chain(alternates) {
            sources.entry(to).or_default().push(from);
        }
        Self { survey, vhost, sources }
    }

    pub(super) fn upstream_of(&self, queue: &Key) -> Upstream {
        let (mut found, mut open) = (Upstream::default(), vec![queue]);
        while let Some(to) = open.pop() {
            for from in self.sources.get(to).into_iter().flatten() {
                let Some(settings) = self.survey.objects.get(from) else { continue };
                let is_builtin =
                    from.name.starts_with("amq.") && !from.name.starts_with("amq.rabbitmq.");
                if from.is_reserved() && !is_builtin {
                    continue;
                } else if !MIRRORED_TYPES.contains(&text(settings, "type")) {
                    found.others.insert(from.name.clone(), text(settings, "type").to_owned());
                } else if found.mirrored.insert(from.name.clone()) {
                    open.push(from);
                }
            }
        }
        found
    }

    /// Adds `exchanges` to `objects`, with their bindings to each other and to `queues`.
    pub(super) fn mirror(
        &self,
        exchanges: &BTreeSet<&str>,
        queues: &BTreeSet<&str>,
        objects: &mut Objects,
    ) {
        let (vhost, mut with_alternate) = (copy_vhost(self.vhost), BTreeSet::new());
        let all = self.survey.all_in(Kind::Exchange, self.vhost);
        for (key, settings) in all.filter(|(key, _)| exchanges.contains(key.name.as_str())) {
            let mut own = exchange(text(settings, "type"), Map::new());
            own["internal"] = (settings["internal"] == true).into();
            objects.entry(Key { vhost: vhost.clone(), ..key.clone() }).or_insert(own);
            // A policy can be changed, and applies to the built-in exchanges too.
            if let Some((_, to)) = self
                .survey
                .fallback_target(key)
                .filter(|(_, to)| exchanges.contains(to.name.as_str()))
            {
                let name = format!("tandem.alternate.{}", CopyNames::of(&key.name).digest);
                let settings = policy(
                    &exactly(&key.name),
                    "exchanges",
                    0,
                    json!({ "alternate-exchange": to.name }),
                );
                objects.entry(Key::new(Kind::Policy, &vhost, &name)).or_insert(settings);
                with_alternate.insert(key.name.as_str());
            }
        }
        for (key, settings) in self.survey.all_in(Kind::Binding, self.vhost) {
            let ([from, to], mut own) = (binding_ends(key, settings), settings.clone());
            let leads_on =
                if to.kind == Kind::Queue { queues } else { exchanges }.contains(to.name.as_str());
            if !leads_on {
                (own["destination_type"], own["destination"]) =
                    ("exchange".into(), SINK_EXCHANGE.into());
            }
            if if leads_on { exchanges } else { &with_alternate }.contains(from.name.as_str()) {
                objects.insert(Key::of_binding(&vhost, &own), own);
            }
        }
    }
}

/// Returns what every copy vhost has.
pub(super) fn shared_objects(vhost: &str) -> Objects {
    let exchanges =
        [(SETTLE_EXCHANGE, "topic"), (KEEPER_EXCHANGE, "topic"), (SINK_EXCHANGE, "fanout")];
    let exchanges = exchanges
        .map(|(name, kind)| (Key::new(Kind::Exchange, vhost, name), exchange(kind, Map::new())));
    let turns = queue(json!({ quorum::TYPE: "quorum", "x-max-length": 1 }));
    let others = [
        (Key::new(Kind::Vhost, vhost, ""), json!({})),
        (Key::new(Kind::Queue, vhost, KEEPER_QUEUE), turns),
    ];
    exchanges.into_iter().chain(others).collect()
}

/// Returns what the copy vhost `vhost` has for the protected queue `name`.
pub(super) fn queue_objects(vhost: &str, name: &str, max_bytes: u64) -> Objects {
    let (names, mut objects) = (CopyNames::of(name), Objects::new());
    // With a single active consumer, a node's next channel gets nothing until the broker has put back what its last
    // one held. With a delivery limit, the broker puts that back in front.
    let arguments = json!({
        quorum::TYPE: "quorum", "x-single-active-consumer": true, "x-delivery-limit": quorum::DELIVERY_LIMIT,
        "x-overflow": "reject-publish",
    });
    let keys = Part::ALL.map(|part| (KEEPER_EXCHANGE, names.routing_key(part, "*"), part));
    for (source, key, part) in
        keys.into_iter().chain([(SETTLE_EXCHANGE, name.to_owned(), Part::Settlements)])
    {
        let binding = json!({
            "source": source, "destination": names.queue(part), "destination_type": "queue", "routing_key": key,
            "arguments": {},
        });
        objects.insert(Key::of_binding(vhost, &binding), binding);
        objects.insert(Key::new(Kind::Queue, vhost, &names.queue(part)), queue(arguments.clone()));
    }
    // The older copies are limited by the node that moves them, which must always be able to.
    let pattern = [Part::New, Part::Settlements].map(|part| exactly(&names.queue(part))).join("|");
    let limit = json!({ "max-length-bytes": max_bytes, "max-length": limits::COPIES });
    let key = Key::new(Kind::Policy, vhost, &format!("tandem.limit.{}", names.digest));
    objects.insert(key, policy(&pattern, "queues", 0, limit));
    objects
}

/// Whether a drill has made the object, and will delete it.
pub(super) fn belongs_to_drill(key: &Key) -> bool {
    key.name.contains(RECOVERY_DRILL_QUEUE)
        || key.name.contains(&CopyNames::of(RECOVERY_DRILL_QUEUE).digest)
}

/// Returns the steps that create a drill's protected queue in `vhost` on `cluster`, and those that delete it.
pub fn recovery_drill_steps(cluster: &ClusterName, vhost: &str) -> [Vec<Step>; 2] {
    let mut objects = queue_objects(&copy_vhost(vhost), RECOVERY_DRILL_QUEUE, DEFAULT_COPY_BYTES);
    let own = queue(json!({ quorum::TYPE: "quorum" }));
    objects.insert(Key::new(Kind::Queue, vhost, RECOVERY_DRILL_QUEUE), own);
    let step = |key: &Key, settings: Option<&Value>| {
        Step::new(cluster, key, settings.cloned(), &Objects::new())
    };
    let deleted = objects.keys().filter(|key| key.kind != Kind::Binding);
    [
        objects.iter().map(|(key, it)| step(key, Some(it))).collect(),
        deleted.map(|key| step(key, None)).collect(),
    ]
}
