//! The contents of an access request: its validation, and the choice of a pair for a new topic.

use std::collections::BTreeSet;

use crate::base::{
    AppName, PairName, Problem, Refusal, RouteName, check_length, check_name, check_text, limits,
};
use crate::fleet::{Binding, Fleet, PairLoads};
use crate::objects::{Key, Kind};
use crate::spec::Sync;

const EXCHANGE_TYPES: [&str; 3] = ["topic", "direct", "fanout"];

/// What an access request asks for: a new topic, or more access to an existing one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccessSpec {
    /// The topic's name, which is also the name of its exchange.
    pub topic: RouteName,
    /// The pair that the topic should be on, if the requester chose one.
    pub pair: Option<PairName>,
    /// The topic's vhost, if the requester chose one.
    pub vhost: Option<String>,
    /// The type of the topic's exchange, if the requester chose one.
    pub exchange_type: Option<String>,
    /// The queues that the topic should have, and that the consumers may read. An empty list means all its queues.
    pub queues: Vec<String>,
    /// The bindings of those queues. A new queue with no binding is bound by its own name.
    pub bindings: Vec<Binding>,
    /// The applications that may publish.
    pub producers: Vec<AppName>,
    /// The applications that may consume.
    pub consumers: Vec<AppName>,
    /// The total number of messages a second that the producers expect to send.
    pub rate: u64,
    /// Whether the exchange and the queues already exist, and Tandem should adopt them unchanged.
    pub adopt: bool,
}

fn check_short_text(text: &str) -> Result<(), String> {
    check_length(text, limits::SHORT_TEXT_BYTES).and(check_text(text, limits::SHORT_TEXT_BYTES))
}

/// Checks the name of an exchange or a queue. The names `.` and `..` are refused because a URL would treat them as
/// steps in its path.
fn check_object_name(name: &str) -> Result<(), String> {
    check_short_text(name)?;
    match Key::new(Kind::Queue, "", name).is_reserved() || [".", ".."].contains(&name) {
        true => Err("must not be . or .., or start with amq., tandem. or federation:".into()),
        false => Ok(()),
    }
}

impl AccessSpec {
    /// Returns the producers and the consumers.
    pub fn applications(&self) -> BTreeSet<&AppName> {
        self.producers.iter().chain(&self.consumers).collect()
    }

    /// Validates the request by itself, without looking at the state.
    pub fn check(&self) -> Result<(), Refusal> {
        let require = |holds: bool, message: String| if holds { Ok(()) } else { Err(message) };
        let at_most =
            |count: usize, most: usize| require(count <= most, format!("the limit is {most}"));
        let names = |names: &[AppName]| names.iter().try_for_each(|name| check_name(name.as_str()));
        let (topic, kind) = (self.topic.as_str(), self.exchange_type.as_deref());
        let binding = |binding: &Binding| {
            let is_known = self.queues.contains(&binding.queue);
            require(is_known, "names a queue that is not in the request".into())
                .and(check_text(&binding.routing_key, limits::SHORT_TEXT_BYTES))
        };
        let checks = [
            ("topic", check_name(topic).and(check_object_name(topic))),
            ("pair", self.pair.iter().try_for_each(|pair| check_name(pair.as_str()))),
            ("vhost", self.vhost.iter().try_for_each(|vhost| check_short_text(vhost))),
            (
                "type",
                require(
                    kind.is_none_or(|kind| EXCHANGE_TYPES.contains(&kind)),
                    format!("must be one of {}", EXCHANGE_TYPES.join(", ")),
                ),
            ),
            ("queue", at_most(self.queues.len(), limits::TOPIC_QUEUES)),
            ("queue", self.queues.iter().try_for_each(|queue| check_object_name(queue))),
            ("binding", at_most(self.bindings.len(), limits::TOPIC_BINDINGS)),
            ("binding", self.bindings.iter().take(limits::TOPIC_BINDINGS).try_for_each(binding)),
            ("producer", at_most(self.producers.len(), limits::REQUEST_APPLICATIONS)),
            ("producer", names(&self.producers)),
            ("consumer", at_most(self.consumers.len(), limits::REQUEST_APPLICATIONS)),
            ("consumer", names(&self.consumers)),
            ("", require(!self.applications().is_empty(), "name a producer or a consumer".into())),
            ("rate", require(self.rate <= limits::RATE, format!("the limit is {}", limits::RATE))),
            (
                "rate",
                require(
                    self.rate > 0 || self.producers.is_empty(),
                    "a request for a producer needs the number of messages a second that it will publish".into(),
                ),
            ),
            (
                "adopt",
                require(
                    !self.adopt || self.bindings.is_empty() && kind.is_none(),
                    "keeps the existing type and bindings, so the request must not give any".into(),
                ),
            ),
        ];
        let problems = checks.into_iter().filter_map(|(at, result)| Some((at, result.err()?)));
        let problems: Vec<Problem> = problems.map(|(at, text)| Problem::new(at, text)).collect();
        if problems.is_empty() { Ok(()) } else { Err(Refusal::Invalid(problems)) }
    }
}

impl AccessSpec {
    /// Chooses the pair for a new topic. Returns the pair and a sentence that explains the choice.
    pub fn place(&self, fleet: &Fleet, loads: &PairLoads) -> Result<(PairName, String), Refusal> {
        if self.adopt {
            let only = fleet.pairs().keys().next().filter(|_| fleet.pairs().len() == 1);
            let pair = self.pair.as_ref().or(only);
            let pair = pair
                .ok_or_else(|| Refusal::invalid("pair", "name the pair that has the exchange"))?;
            return match fleet.pairs().get(pair).map(|pair| pair.spec.sync) {
                Some(Sync::Full) => Ok((pair.clone(), format!("adopted on {pair}"))),
                _ => Err(Refusal::Unsafe(format!(r#"{pair} needs sync = "full""#))),
            };
        }
        let rooms =
            fleet.headrooms(loads, |name| self.pair.as_ref().is_none_or(|pair| pair == name));
        let rate = if self.producers.is_empty() { 0 } else { self.rate };
        let (pair, room, choices) =
            fleet.best_pair(&rooms, rate, self.queues.len() as u64).map_err(|why| {
                Refusal::Unsafe(format!("no pair has room, so nothing has changed: {why}"))
            })?;
        let why = match (&self.pair, choices) {
            (Some(_), _) => "as requested".to_owned(),
            (None, 1) => "the only pair with room".to_owned(),
            (None, _) => format!("the best of {choices} pairs with room"),
        };
        Ok((pair.clone(), format!("placed on {pair}, {why}; it then has {room}")))
    }

    /// Returns the pairs that the topic is on or is moving to, or `None` if the topic is new.
    pub fn existing_pairs(&self, fleet: &Fleet) -> Option<Vec<PairName>> {
        Some(fleet.target_weights(&fleet.routes().get(&self.topic)?.spec).keys().cloned().collect())
    }
}
