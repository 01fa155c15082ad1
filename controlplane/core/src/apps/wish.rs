//! What a request asks for, and what is wrong with that on its own or on a cluster.

use std::collections::BTreeSet;

use super::Adoption;
use crate::command::Refusal;
use crate::fleet::Problem;
use crate::limits;
use crate::names::{
    AppName, ClusterName, PairName, RouteName, check_length, check_name, check_text,
};
use crate::topology::{Key, Kind, Survey};
use crate::words::some;

const EXCHANGE_TYPES: [&str; 3] = ["topic", "direct", "fanout"];

/// Binds a queue to its topic's exchange.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The queue.
    pub queue: String,
    /// The routing key, or the pattern.
    pub routing_key: String,
}

/// A new topic, or more access to one that exists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wish {
    /// The topic, and so the exchange.
    pub topic: RouteName,
    /// Where it is to be, if the requester minds.
    pub pair: Option<PairName>,
    /// Its vhost, if that is given.
    pub vhost: Option<String>,
    /// Its exchange's type, if that is given.
    pub exchange_type: Option<String>,
    /// The queues that it is to have, and that the consumers may read. None stands for all.
    pub queues: Vec<String>,
    /// Their bindings. A new queue that has none is bound by its own name.
    pub bindings: Vec<Binding>,
    /// Who may publish.
    pub producers: Vec<AppName>,
    /// Who may consume.
    pub consumers: Vec<AppName>,
    /// The messages a second that the producers expect to send, together.
    pub rate: u64,
    /// Whether the exchange and the queues exist, and are to be taken as they are.
    pub adopt: bool,
}

fn short_text(text: &str) -> Result<(), String> {
    check_length(text, limits::SHORT_TEXT_BYTES).and(check_text(text, limits::SHORT_TEXT_BYTES))
}

/// A URL cannot hold the last two, which it would take for steps along its path.
fn object_name(name: &str) -> Result<(), String> {
    short_text(name)?;
    match Key::new(Kind::Queue, "", name).is_reserved() || [".", ".."].contains(&name) {
        true => Err("must not be . or .., or start with amq., tandem. or federation:".into()),
        false => Ok(()),
    }
}

impl Wish {
    /// The applications that it names.
    pub fn applications(&self) -> BTreeSet<&AppName> {
        self.producers.iter().chain(&self.consumers).collect()
    }

    /// Finds the mistakes that it has on its own.
    pub fn check(&self) -> Result<(), Refusal> {
        let unless = |holds: bool, message: String| if holds { Ok(()) } else { Err(message) };
        let few = |count: usize, most: usize| unless(count <= most, format!("the limit is {most}"));
        let names = |names: &[AppName]| names.iter().try_for_each(|name| check_name(name.as_str()));
        let (topic, kind) = (self.topic.as_str(), self.exchange_type.as_deref());
        let binding = |binding: &Binding| {
            let is_known = self.queues.contains(&binding.queue);
            unless(is_known, "names a queue that the request does not".into())
                .and(check_text(&binding.routing_key, limits::SHORT_TEXT_BYTES))
        };
        let checks = [
            ("topic", check_name(topic).and(object_name(topic))),
            ("pair", self.pair.iter().try_for_each(|pair| check_name(pair.as_str()))),
            ("vhost", self.vhost.iter().try_for_each(|vhost| short_text(vhost))),
            (
                "type",
                unless(
                    kind.is_none_or(|kind| EXCHANGE_TYPES.contains(&kind)),
                    format!("must be one of {}", EXCHANGE_TYPES.join(", ")),
                ),
            ),
            ("queue", few(self.queues.len(), limits::TOPIC_QUEUES)),
            ("queue", self.queues.iter().try_for_each(|queue| object_name(queue))),
            ("binding", few(self.bindings.len(), limits::TOPIC_BINDINGS)),
            ("binding", self.bindings.iter().take(limits::TOPIC_BINDINGS).try_for_each(binding)),
            ("producer", few(self.producers.len(), limits::REQUEST_APPLICATIONS)),
            ("producer", names(&self.producers)),
            ("consumer", few(self.consumers.len(), limits::REQUEST_APPLICATIONS)),
            ("consumer", names(&self.consumers)),
            ("", unless(!self.applications().is_empty(), "name a producer or a consumer".into())),
            ("rate", unless(self.rate <= limits::RATE, format!("the limit is {}", limits::RATE))),
            (
                "rate",
                unless(
                    self.rate > 0 || self.producers.is_empty(),
                    "a request for a producer needs its messages a second".into(),
                ),
            ),
            (
                "adopt",
                unless(
                    !self.adopt || self.bindings.is_empty() && kind.is_none(),
                    "takes the type and the bindings as they are, so give none".into(),
                ),
            ),
        ];
        let problems = checks.into_iter().filter_map(|(at, result)| Some((at, result.err()?)));
        let problems: Vec<Problem> = problems.map(|(at, text)| Problem::new(at, text)).collect();
        if problems.is_empty() { Ok(()) } else { Err(Refusal::Invalid(problems)) }
    }

    /// Holds `new`, the objects that it adds to the topic's `members`, against a cluster. What is
    /// to be made must not be there, since it would be another team's. What is adopted must be.
    pub fn check_on(
        &self,
        cluster: &ClusterName,
        survey: &Survey,
        new: &[Key],
        members: &BTreeSet<Key>,
    ) -> Result<Option<Adoption>, Refusal> {
        let twins = survey.twins(new, members);
        if !twins.is_empty() {
            let why = "which a permission for that name would reach too";
            return Err(Refusal::Unsafe(format!("{cluster} has {}, {why}", some(&twins))));
        }
        let is_there = |key: &&Key| survey.has(key);
        if !self.adopt {
            let taken: Vec<&Key> = new.iter().filter(is_there).collect();
            let remedy = "choose other names, or request it with --adopt";
            return match taken.is_empty() {
                true => Ok(None),
                false => Err(Refusal::Exists(format!("{cluster} has {}; {remedy}", some(&taken)))),
            };
        }
        let lacking: Vec<&Key> = new
            .iter()
            .filter(|key| survey.objects.get(key).is_none_or(|it| it["durable"] != true))
            .collect();
        if !lacking.is_empty() {
            return Err(Refusal::NotFound(format!("{cluster} has no durable {}", some(&lacking))));
        }
        let exchange = members.first().and_then(|key| survey.objects.get(key));
        let bindings = survey.bindings_within(members).into_iter();
        Ok(Some(Adoption {
            exchange_type: exchange.and_then(|it| it["type"].as_str()).unwrap_or_default().into(),
            bindings: bindings.map(|(queue, routing_key)| Binding { queue, routing_key }).collect(),
            leaks: survey.leaks(members),
        }))
    }
}
