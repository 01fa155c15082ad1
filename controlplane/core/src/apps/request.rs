//! Requests for access, and what their approval does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::topic::split;
use super::{Binding, Grant, Loads, Topic, Wish};
use crate::command::Refusal;
use crate::event::{EventKind, Journal};
use crate::fleet::{DEFAULT_VHOST, RouteSpec, Sealed, Spread};
use crate::limits;
use crate::moves::{Move, Phase};
use crate::names::PairName;
use crate::state::{Order, Route, State};
use crate::time::Revision;
use crate::topology::{Key, Kind};
use crate::words::{list, some};

/// Far longer than a callback's signature is good for, whatever the nodes' clocks say.
const CALLBACK_MEMORY: Duration = Duration::from_secs(3600);

/// A request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// What is asked for.
    pub wish: Wish,
    /// Who asked, and why.
    pub asked: Order,
    /// The entry that asked.
    pub revision: Revision,
    /// Whether the ticket system has taken it.
    pub notified: bool,
    /// What came of it.
    pub decision: Option<Decision>,
}

/// An approval or a rejection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// Which of the two.
    pub approved: bool,
    /// Who decided, and why.
    pub order: Order,
    /// Where the topic went and why, for people.
    pub placement: String,
}

/// See [`super::AppOrder::Approve`]. The proposing node has looked at the brokers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Approval {
    /// The request.
    pub id: u64,
    /// For a new topic, the pair that [`State::place`] chose.
    pub pair: Option<PairName>,
    /// Why it did.
    pub placement: String,
    /// What the topic's pairs carry. Room is checked again, since another approval may come between.
    pub loads: Loads,
    /// What was found, if the request adopts.
    pub adoption: Option<Adoption>,
}

/// An exchange and queues that exist.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adoption {
    /// The exchange's type.
    pub exchange_type: String,
    /// The bindings between them.
    pub bindings: Vec<Binding>,
    /// What ties them to anything else.
    pub leaks: Vec<String>,
}

/// A ticket system that is told of requests, and may decide them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Webhook {
    /// Where they are sent, which may hold a secret too.
    pub sealed_url: Sealed,
    /// The same as the first release stored it, until the leader has sealed it. Otherwise empty.
    pub url: String,
    /// What signs them, and its callbacks.
    pub secret: Sealed,
}

fn add_new<T: PartialEq + Clone>(to: &mut Vec<T>, more: &[T]) {
    for item in more {
        if !to.contains(item) {
            to.push(item.clone());
        }
    }
    to.shrink_to_fit();
}

impl State {
    /// Finds a request.
    pub fn request(&self, id: u64) -> Result<&Request, Refusal> {
        let request = self.apps.requests.get(&id);
        request.ok_or_else(|| Refusal::NotFound(format!("there is no request {id}")))
    }

    /// Finds one that has not been decided.
    pub fn pending(&self, id: u64) -> Result<&Wish, Refusal> {
        let request = self.request(id)?;
        let Some(Decision { approved, order, .. }) = &request.decision else {
            return Ok(&request.wish);
        };
        let verb = if *approved { "approved" } else { "rejected" };
        Err(Refusal::Unsafe(format!("request {id} was {verb} {order}")))
    }

    /// The route and the topic as they would be with `wish`, if nothing stored stands against it.
    pub(super) fn draft(&self, wish: &Wish) -> Result<(RouteSpec, Topic), Refusal> {
        let name = &wish.topic;
        let (spec, mut topic) = match self.routes.get(name) {
            Some(Route { topic: None, .. }) => {
                return Err(Refusal::Exists(format!(
                    "the route {name} is a whole vhost, not a topic"
                )));
            }
            Some(Route { spec, topic: Some(topic), .. }) => (spec.clone(), Topic::clone(topic)),
            None if wish.queues.is_empty() => {
                return Err(Refusal::invalid("queue", format!("the new topic {name} needs one")));
            }
            None if self.routes.len() >= limits::ROUTES => {
                return Err(Refusal::invalid(
                    "topic",
                    format!("the limit is {} routes", limits::ROUTES),
                ));
            }
            None => {
                let vhost = wish.vhost.as_deref().unwrap_or(DEFAULT_VHOST).to_owned();
                let exchange_type = wish.exchange_type.as_deref().unwrap_or("topic").to_owned();
                let (pairs, spread) = (BTreeMap::new(), Spread::default());
                let topic = Topic { exchange_type, adopted: wish.adopt, ..Topic::default() };
                (RouteSpec { name: name.clone(), vhost, pairs, spread, only_topic: None }, topic)
            }
        };
        if let Some(other) =
            self.apps.index.queues.get(name.as_str()).filter(|other| *other != name)
        {
            return Err(Refusal::Exists(format!(
                "the name {:?} belongs to topic {other}",
                name.as_str()
            )));
        }
        let before = (topic.queues.len(), topic.bindings.len());
        for queue in wish.queues.iter().filter(|queue| !topic.queues.contains(queue)) {
            // A permission goes by the name alone, and would reach an exchange of that name too.
            let namesake = self.routes.get(queue.as_str()).filter(|route| route.topic.is_some());
            let namesake = namesake.map(|route| &route.spec.name).filter(|other| *other != name);
            if let Some(other) = self.apps.index.queues.get(queue).or(namesake) {
                return Err(Refusal::Exists(format!(
                    "the name {queue:?} belongs to topic {other}"
                )));
            }
            if !wish.adopt && wish.bindings.iter().all(|binding| binding.queue != *queue) {
                add_new(
                    &mut topic.bindings,
                    &[Binding { queue: queue.clone(), routing_key: queue.clone() }],
                );
            }
        }
        add_new(&mut topic.queues, &wish.queues);
        add_new(&mut topic.bindings, &wish.bindings);
        if self.routes.contains_key(name) {
            self.check_addition(
                wish,
                &spec,
                &topic,
                before != (topic.queues.len(), topic.bindings.len()),
            )?;
        }
        if !wish.producers.is_empty() {
            topic.rate = topic.rate.saturating_add(wish.rate);
        }
        for application in wish.applications() {
            let grants = &self.application(application.as_str())?.grants;
            if !grants.contains_key(name) && grants.len() >= limits::GRANTS {
                let message = format!("{application} is at the limit of {} topics", limits::GRANTS);
                return Err(Refusal::invalid("", message));
            }
        }
        match wish.pair.as_ref().filter(|pair| !self.pairs.contains_key(*pair)) {
            Some(pair) => Err(Refusal::missing("pair", pair)),
            None => Ok((spec, topic)),
        }
    }

    fn check_addition(
        &self,
        wish: &Wish,
        spec: &RouteSpec,
        topic: &Topic,
        grows: bool,
    ) -> Result<(), Refusal> {
        let (name, pairs) = (&spec.name, self.destination(spec));
        let is_moving = self.moves.get(name).is_some_and(|moving| moving.before != moving.goal);
        let obstacle = if wish.pair.as_ref().is_some_and(|pair| !pairs.contains_key(pair)) {
            format!("is on {}; `tandem route move` moves it", list(pairs.keys()))
        } else if wish.vhost.as_ref().is_some_and(|vhost| *vhost != spec.vhost) {
            format!("is in the vhost {:?}", spec.vhost)
        } else if wish.exchange_type.as_ref().is_some_and(|kind| *kind != topic.exchange_type) {
            format!("has an exchange of type {}", topic.exchange_type)
        } else if grows && topic.adopted && !wish.adopt {
            "was adopted: make the queue or the binding yourself, and request it with --adopt"
                .into()
        } else if wish.adopt && !topic.adopted {
            "was made by Tandem, and so adopts nothing".into()
        } else if (grows || wish.adopt) && is_moving {
            "is being made or moved; try again when that is done".into()
        } else if topic.queues.len() > limits::TOPIC_QUEUES {
            format!("may have {} queues", limits::TOPIC_QUEUES)
        } else if topic.bindings.len() > limits::TOPIC_BINDINGS {
            format!("may have {} bindings", limits::TOPIC_BINDINGS)
        } else {
            return Ok(());
        };
        Err(Refusal::Unsafe(format!("topic {name} {obstacle}")))
    }

    /// For [`Wish::check_on`]: the vhost, the objects that `wish` adds, and all the topic would have.
    pub fn additions(&self, wish: &Wish) -> Result<(String, Vec<Key>, BTreeSet<Key>), Refusal> {
        let (spec, topic) = self.draft(wish)?;
        let is_new = |key: &&Key| match key.kind {
            Kind::Queue => !self.apps.index.queues.contains_key(&key.name),
            _ => !self.routes.contains_key(&wish.topic),
        };
        let members: BTreeSet<Key> = topic.members(&spec).collect();
        Ok((spec.vhost.clone(), members.iter().filter(is_new).cloned().collect(), members))
    }

    /// The pairs of a topic that exists.
    pub fn home_of(&self, wish: &Wish) -> Option<Vec<PairName>> {
        Some(self.destination(&self.routes.get(&wish.topic)?.spec).keys().cloned().collect())
    }

    pub(super) fn ask(&mut self, wish: Wish, journal: &mut Journal) -> Result<(), Refusal> {
        self.draft(&wish)?;
        if self.apps.requests.len() >= limits::REQUESTS {
            let mut all = self.apps.requests.iter();
            let oldest = all.find(|(_, request)| request.decision.is_some()).map(|(id, _)| *id);
            let full = || Refusal::Unsafe(format!("{} requests wait already", limits::REQUESTS));
            self.apps.requests.remove(&oldest.ok_or_else(full)?);
        }
        self.apps.last_request += 1;
        let (id, asked, revision) =
            (self.apps.last_request, journal.order.clone(), journal.revision);
        let message = format!(
            "made request {id} for {}, with the producers {} and the consumers {}",
            wish.topic,
            some(&wish.producers),
            some(&wish.consumers)
        );
        journal.record_access(EventKind::Access, Some(&wish.topic), message);
        self.apps
            .requests
            .insert(id, Request { wish, asked, revision, notified: false, decision: None });
        Ok(())
    }

    fn decide(&mut self, id: u64, approved: bool, placement: String, journal: &mut Journal) {
        let Some(request) = self.apps.requests.get_mut(&id) else { return };
        let (verb, topic) = (if approved { "approved" } else { "rejected" }, &request.wish.topic);
        let why = if placement.is_empty() { String::new() } else { format!(" ({placement})") };
        let message = format!("{verb} request {id} for {topic}{why}");
        journal.record_access(EventKind::Access, Some(topic), message);
        request.decision = Some(Decision { approved, order: journal.order.clone(), placement });
    }

    pub(super) fn reject(&mut self, id: u64, journal: &mut Journal) -> Result<(), Refusal> {
        self.pending(id)?;
        self.decide(id, false, String::new(), journal);
        Ok(())
    }

    pub(super) fn approve(
        &mut self,
        approval: Approval,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let Approval { id, pair, mut placement, loads, adoption } = approval;
        let wish = self.pending(id)?.clone();
        let ((spec, mut topic), name) = (self.draft(&wish)?, &wish.topic);
        let old = self.routes.get(name).and_then(|route| route.topic.clone());
        let goal = match (&old, pair) {
            (Some(_), None) => self.destination(&spec).clone(),
            (None, Some(pair)) if self.pairs.contains_key(&pair) => [(pair, 100)].into(),
            _ => return Err(Refusal::Unsafe(format!("topic {name} has just changed; try again"))),
        };
        let (rate, queues) = old.as_ref().map_or((0, 0), |old| (old.rate, old.queues.len()));
        let more = (topic.rate - rate, (topic.queues.len() - queues) as u64);
        // What is adopted is carried already.
        for (pair, part) in split(more.0, &goal).filter(|_| more != (0, 0) && !wish.adopt) {
            let room = self.room(pair, &loads).and_then(|room| room.take(part, more.1));
            room.map_err(|why| Refusal::Unsafe(format!("there is no room on {pair}: {why}")))?;
        }
        if let Some(Adoption { exchange_type, bindings, leaks }) = adoption {
            (topic.exchange_type, topic.bindings) = (exchange_type, bindings);
            if !leaks.is_empty() {
                placement += &format!("; it cannot be moved while it has {}", some(&leaks));
            }
        }
        add_new(&mut topic.known_on, &goal.keys().cloned().collect::<Vec<_>>());
        let grows =
            old.is_none_or(|old| old.bindings != topic.bindings || old.queues != topic.queues);
        self.give_grants(&wish, &topic, journal);
        self.reindexing(name, |state| {
            let (before, revision) = (spec.pairs.clone(), journal.revision);
            let new = Route { spec, revision, from_file: false, live_change: None, topic: None };
            state.routes.entry(name.clone()).or_insert(new).topic = Some(Arc::new(topic));
            if grows {
                state
                    .moves
                    .insert(name.clone(), Move::new(before, goal, Phase::Preparing, journal));
            }
        });
        self.touch_logins_on(name, journal.revision);
        self.decide(id, true, placement, journal);
        Ok(())
    }

    fn give_grants(&mut self, wish: &Wish, topic: &Topic, journal: &Journal) {
        let producers = wish.producers.iter().collect::<BTreeSet<_>>().len() as u64;
        for name in wish.applications() {
            let Some(application) = self.apps.applications.get_mut(name) else { continue };
            let grant: &mut Grant = application.grants.entry(wish.topic.clone()).or_default();
            if !grant.has_rights() {
                grant.granted = journal.order.at;
            }
            if wish.producers.contains(name) {
                let promised = grant.promised.saturating_add(wish.rate / producers);
                (grant.produces, grant.promised) = (true, promised);
            }
            if wish.consumers.contains(name) {
                let queues = if wish.queues.is_empty() { &topic.queues } else { &wish.queues };
                add_new(&mut grant.queues, queues);
            }
        }
    }

    pub(super) fn set_webhook(&mut self, webhook: Option<Webhook>, journal: &mut Journal) {
        if self.apps.webhook != webhook {
            // Its URL may hold a token.
            let verb = if webhook.is_some() { "set" } else { "removed" };
            journal.record_access(EventKind::Access, None, format!("{verb} the ticket system"));
            self.apps.webhook = webhook;
        }
    }

    pub(super) fn notified(&mut self, id: u64, journal: &mut Journal) {
        if let Some(request) = self.apps.requests.get_mut(&id).filter(|request| !request.notified) {
            request.notified = true;
            let message = format!("the ticket system has taken request {id}");
            journal.record_access(EventKind::Access, Some(&request.wish.topic), message);
        }
    }

    pub(super) fn take_callback(
        &mut self,
        id: String,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let (callbacks, now) = (&mut self.apps.callbacks, journal.order.at);
        if callbacks.contains_key(&id) {
            return Err(Refusal::Exists("a callback with that id has been taken before".into()));
        }
        if callbacks.values().filter(|at| now.since(**at) < CALLBACK_MEMORY).count()
            >= limits::REQUESTS
        {
            return Err(Refusal::Unsafe(format!(
                "the limit is {} callbacks an hour",
                limits::REQUESTS
            )));
        }
        callbacks.retain(|_, at| now.since(*at) < CALLBACK_MEMORY);
        callbacks.insert(id, now);
        journal.changed = true;
        Ok(())
    }
}
