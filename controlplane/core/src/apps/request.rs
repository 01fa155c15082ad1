//! Access requests, and their approval or rejection.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Applications;
use super::access_spec::AccessSpec;
use super::grants::Grant;
use crate::base::{Attribution, PairName, Refusal, Revision, limits, list, short_list};
use crate::fleet::{Binding, Fleet, PairLoads, Route, Topic, split_rate};
use crate::history::{EventKind, Journal};
use crate::objects::{Key, Kind};
use crate::spec::{DEFAULT_VHOST, RouteSpec, Sealed, Spread};

/// How long a callback's id is remembered. This is far longer than its signature is valid, even if the nodes' clocks
/// differ.
const CALLBACK_RETENTION: Duration = Duration::from_secs(3600);

/// A stored access request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccessRequest {
    /// What the request asks for.
    pub spec: AccessSpec,
    /// Who asked, and why.
    pub asked: Attribution,
    /// The revision at which the request was made.
    pub revision: Revision,
    /// Whether the ticket system has received the request.
    pub notified: bool,
    /// The approval or rejection. It is `None` while the request is pending.
    pub decision: Option<Decision>,
}

/// An approval or a rejection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// Whether the request was approved.
    pub approved: bool,
    /// Who decided, and why.
    pub attribution: Attribution,
    /// A sentence for people that says where the topic was placed, and why.
    pub placement: String,
}

/// The command to approve a request, with what the proposing node read from the brokers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Approval {
    /// The request's id.
    pub id: u64,
    /// For a new topic, the pair that [`AccessSpec::place`] chose.
    pub pair: Option<PairName>,
    /// A sentence that explains the choice of pair.
    pub placement: String,
    /// The measured load of the topic's pairs. Capacity is checked again when the entry is applied, because another
    /// approval may be committed first.
    pub loads: PairLoads,
    /// What was found on the brokers, if the request adopts an existing exchange.
    pub adoption: Option<Adoption>,
}

/// An existing exchange and its queues, as they were found on the brokers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adoption {
    /// The exchange's type.
    pub exchange_type: String,
    /// The bindings from the exchange to the queues.
    pub bindings: Vec<Binding>,
    /// Descriptions of whatever connects the exchange or the queues to objects outside the topic.
    pub outside_dependencies: Vec<String>,
}

/// The webhook of a ticket system, which is notified of requests and may approve or reject them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Webhook {
    /// The URL that requests are sent to. It is sealed because it may contain a secret.
    pub sealed_url: Sealed,
    /// The URL in plain text, as the first release stored it. It is empty once the leader has sealed it.
    pub url: String,
    /// The secret that signs both the notifications and the ticket system's callbacks.
    pub secret: Sealed,
}

fn extend_unique<T: PartialEq + Clone>(to: &mut Vec<T>, items: &[T]) {
    for item in items {
        if !to.contains(item) {
            to.push(item.clone());
        }
    }
    to.shrink_to_fit();
}

impl Applications {
    /// Returns the request with that id.
    pub fn request(&self, id: u64) -> Result<&AccessRequest, Refusal> {
        let request = self.requests.get(&id);
        request.ok_or_else(|| Refusal::NotFound(format!("there is no request {id}")))
    }

    /// Returns what a pending request asks for. Refuses if the request has already been decided.
    pub fn pending_request(&self, id: u64) -> Result<&AccessSpec, Refusal> {
        let request = self.request(id)?;
        let Some(Decision { approved, attribution, .. }) = &request.decision else {
            return Ok(&request.spec);
        };
        let verb = if *approved { "approved" } else { "rejected" };
        Err(Refusal::Unsafe(format!("request {id} was {verb} {attribution}")))
    }

    /// Returns the route and the topic as they would be once `access` is approved. Refuses if `access` conflicts
    /// with the state.
    pub(super) fn draft(
        &self,
        fleet: &Fleet,
        access: &AccessSpec,
    ) -> Result<(RouteSpec, Topic), Refusal> {
        let name = &access.topic;
        let (spec, mut topic) = match fleet.routes().get(name) {
            Some(Route { topic: None, .. }) => {
                return Err(Refusal::Exists(format!(
                    "the route {name} is a whole vhost, not a topic"
                )));
            }
            Some(Route { spec, topic: Some(topic), .. }) => (spec.clone(), Topic::clone(topic)),
            None if access.queues.is_empty() => {
                return Err(Refusal::invalid(
                    "queue",
                    format!("the new topic {name} needs at least one queue"),
                ));
            }
            None if fleet.routes().len() >= limits::ROUTES => {
                return Err(Refusal::invalid(
                    "topic",
                    format!("the limit is {} routes", limits::ROUTES),
                ));
            }
            None => {
                let vhost = access.vhost.as_deref().unwrap_or(DEFAULT_VHOST).to_owned();
                let exchange_type = access.exchange_type.as_deref().unwrap_or("topic").to_owned();
                let (pairs, spread) = (BTreeMap::new(), Spread::default());
                let topic = Topic { exchange_type, adopted: access.adopt, ..Topic::default() };
                (RouteSpec { name: name.clone(), vhost, pairs, spread, only_topic: None }, topic)
            }
        };
        if let Some(other) = fleet.topic_of_queue(name.as_str()).filter(|other| *other != name) {
            return Err(Refusal::Exists(format!(
                "the name {:?} belongs to topic {other}",
                name.as_str()
            )));
        }
        let before = (topic.queues.len(), topic.bindings.len());
        for queue in access.queues.iter().filter(|queue| !topic.queues.contains(queue)) {
            // A RabbitMQ permission matches by name alone, so it would also cover an exchange with the queue's name.
            let same_named_topic =
                fleet.routes().get(queue.as_str()).filter(|route| route.topic.is_some());
            let same_named_topic =
                same_named_topic.map(|route| &route.spec.name).filter(|other| *other != name);
            if let Some(other) = fleet.topic_of_queue(queue).or(same_named_topic) {
                return Err(Refusal::Exists(format!(
                    "the name {queue:?} belongs to topic {other}"
                )));
            }
            if !access.adopt && access.bindings.iter().all(|binding| binding.queue != *queue) {
                extend_unique(
                    &mut topic.bindings,
                    &[Binding { queue: queue.clone(), routing_key: queue.clone() }],
                );
            }
        }
        extend_unique(&mut topic.queues, &access.queues);
        extend_unique(&mut topic.bindings, &access.bindings);
        if fleet.routes().contains_key(name) {
            self.check_addition(
                fleet,
                access,
                &spec,
                &topic,
                before != (topic.queues.len(), topic.bindings.len()),
            )?;
        }
        if !access.producers.is_empty() {
            topic.rate = topic.rate.saturating_add(access.rate);
        }
        for application in access.applications() {
            let grants = &self.application(application.as_str())?.grants;
            if !grants.contains_key(name) && grants.len() >= limits::GRANTS {
                let message = format!("{application} is at the limit of {} topics", limits::GRANTS);
                return Err(Refusal::invalid("", message));
            }
        }
        match access.pair.as_ref().filter(|pair| !fleet.pairs().contains_key(*pair)) {
            Some(pair) => Err(Refusal::missing("pair", pair)),
            None => Ok((spec, topic)),
        }
    }

    fn check_addition(
        &self,
        fleet: &Fleet,
        access: &AccessSpec,
        spec: &RouteSpec,
        topic: &Topic,
        grows: bool,
    ) -> Result<(), Refusal> {
        let (name, pairs) = (&spec.name, fleet.target_weights(spec));
        let is_moving = fleet.moves().get(name).is_some_and(|moving| moving.before != moving.goal);
        let obstacle = if access.pair.as_ref().is_some_and(|pair| !pairs.contains_key(pair)) {
            format!("is on {}; `tandem route move` moves it", list(pairs.keys()))
        } else if access.vhost.as_ref().is_some_and(|vhost| *vhost != spec.vhost) {
            format!("is in the vhost {:?}", spec.vhost)
        } else if access.exchange_type.as_ref().is_some_and(|kind| *kind != topic.exchange_type) {
            format!("has an exchange of type {}", topic.exchange_type)
        } else if grows && topic.adopted && !access.adopt {
            "was adopted, so create the queue or the binding yourself, and then request it with --adopt"
                .into()
        } else if access.adopt && !topic.adopted {
            "was created by Tandem, so --adopt cannot be used with it".into()
        } else if (grows || access.adopt) && is_moving {
            "is being created or moved; try again when that is done".into()
        } else if topic.queues.len() > limits::TOPIC_QUEUES {
            format!("may have at most {} queues", limits::TOPIC_QUEUES)
        } else if topic.bindings.len() > limits::TOPIC_BINDINGS {
            format!("may have at most {} bindings", limits::TOPIC_BINDINGS)
        } else {
            return Ok(());
        };
        Err(Refusal::Unsafe(format!("topic {name} {obstacle}")))
    }

    /// Returns the input for [`AccessSpec::check_on`]: the vhost, the objects that `access` adds, and all the
    /// objects that the topic would then have.
    pub fn additions(
        &self,
        fleet: &Fleet,
        access: &AccessSpec,
    ) -> Result<(String, Vec<Key>, BTreeSet<Key>), Refusal> {
        let (spec, topic) = self.draft(fleet, access)?;
        let is_new = |key: &&Key| match key.kind {
            Kind::Queue => fleet.topic_of_queue(&key.name).is_none(),
            _ => !fleet.routes().contains_key(&access.topic),
        };
        let members: BTreeSet<Key> = topic.object_keys(&spec).collect();
        Ok((spec.vhost.clone(), members.iter().filter(is_new).cloned().collect(), members))
    }

    pub(super) fn create_request(
        &mut self,
        fleet: &Fleet,
        access: AccessSpec,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        self.draft(fleet, &access)?;
        if self.requests.len() >= limits::REQUESTS {
            let mut all = self.requests.iter();
            let oldest = all.find(|(_, request)| request.decision.is_some()).map(|(id, _)| *id);
            let full = || {
                Refusal::Unsafe(format!(
                    "{} requests are already pending, which is the limit",
                    limits::REQUESTS
                ))
            };
            self.requests.remove(&oldest.ok_or_else(full)?);
        }
        self.last_request_id += 1;
        let (id, asked, revision) =
            (self.last_request_id, journal.attribution.clone(), journal.revision);
        let message = format!(
            "made request {id} for {}, with the producers {} and the consumers {}",
            access.topic,
            short_list(&access.producers),
            short_list(&access.consumers)
        );
        journal.record_access(EventKind::Access, Some(&access.topic), message);
        self.requests.insert(
            id,
            AccessRequest { spec: access, asked, revision, notified: false, decision: None },
        );
        Ok(())
    }

    fn decide(&mut self, id: u64, approved: bool, placement: String, journal: &mut Journal) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        let (verb, topic) = (if approved { "approved" } else { "rejected" }, &request.spec.topic);
        let why = if placement.is_empty() { String::new() } else { format!(" ({placement})") };
        let message = format!("{verb} request {id} for {topic}{why}");
        journal.record_access(EventKind::Access, Some(topic), message);
        request.decision =
            Some(Decision { approved, attribution: journal.attribution.clone(), placement });
    }

    pub(super) fn reject(&mut self, id: u64, journal: &mut Journal) -> Result<(), Refusal> {
        self.pending_request(id)?;
        self.decide(id, false, String::new(), journal);
        Ok(())
    }

    pub(super) fn approve(
        &mut self,
        fleet: &mut Fleet,
        approval: Approval,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let Approval { id, pair, mut placement, loads, adoption } = approval;
        let access = self.pending_request(id)?.clone();
        let ((spec, mut topic), name) = (self.draft(fleet, &access)?, &access.topic);
        let old = fleet.routes().get(name).and_then(|route| route.topic.clone());
        let goal = match (&old, pair) {
            (Some(_), None) => fleet.target_weights(&spec).clone(),
            (None, Some(pair)) if fleet.pairs().contains_key(&pair) => [(pair, 100)].into(),
            _ => return Err(Refusal::Unsafe(format!("topic {name} has just changed; try again"))),
        };
        let (rate, queues) = old.as_ref().map_or((0, 0), |old| (old.rate, old.queues.len()));
        let added = (topic.rate - rate, (topic.queues.len() - queues) as u64);
        // An adopted topic needs no spare capacity, because the pair already carries its load.
        for (pair, part) in split_rate(added.0, &goal).filter(|_| added != (0, 0) && !access.adopt)
        {
            let room = fleet.headroom(pair, &loads).and_then(|room| room.reserve(part, added.1));
            room.map_err(|why| Refusal::Unsafe(format!("there is no room on {pair}: {why}")))?;
        }
        if let Some(Adoption { exchange_type, bindings, outside_dependencies: leaks }) = adoption {
            (topic.exchange_type, topic.bindings) = (exchange_type, bindings);
            if !leaks.is_empty() {
                placement += &format!("; it cannot be moved while it has {}", short_list(&leaks));
            }
        }
        extend_unique(&mut topic.known_on, &goal.keys().cloned().collect::<Vec<_>>());
        let grows =
            old.is_none_or(|old| old.bindings != topic.bindings || old.queues != topic.queues);
        self.add_grants(&access, &topic, journal);
        fleet.put_topic(spec, topic, grows.then_some(goal), journal);
        self.decide(id, true, placement, journal);
        Ok(())
    }

    fn add_grants(&mut self, access: &AccessSpec, topic: &Topic, journal: &Journal) {
        let producers = access.producers.iter().collect::<BTreeSet<_>>().len() as u64;
        for name in access.applications() {
            let Some(application) = self.applications.get_mut(name) else { continue };
            let grant: &mut Grant = application.grants.entry(access.topic.clone()).or_default();
            if !grant.has_rights() {
                grant.granted_at = journal.attribution.at;
            }
            if access.producers.contains(name) {
                let promised = grant.declared_rate.saturating_add(access.rate / producers);
                (grant.produces, grant.declared_rate) = (true, promised);
            }
            if access.consumers.contains(name) {
                let queues = if access.queues.is_empty() { &topic.queues } else { &access.queues };
                extend_unique(&mut grant.queues, queues);
            }
        }
    }

    pub(super) fn set_webhook(&mut self, webhook: Option<Webhook>, journal: &mut Journal) {
        if self.webhook != webhook {
            // The URL may contain a token, so it stays out of the history.
            let verb = if webhook.is_some() { "set" } else { "removed" };
            journal.record_access(EventKind::Access, None, format!("{verb} the ticket system"));
            self.webhook = webhook;
        }
    }

    pub(super) fn mark_notified(&mut self, id: u64, journal: &mut Journal) {
        if let Some(request) = self.requests.get_mut(&id).filter(|request| !request.notified) {
            request.notified = true;
            let message = format!("the ticket system has taken request {id}");
            journal.record_access(EventKind::Access, Some(&request.spec.topic), message);
        }
    }

    pub(super) fn record_callback(
        &mut self,
        id: String,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let (callbacks, now) = (&mut self.callbacks, journal.attribution.at);
        if callbacks.contains_key(&id) {
            return Err(Refusal::Exists("a callback with that id has been taken before".into()));
        }
        if callbacks.values().filter(|at| now.since(**at) < CALLBACK_RETENTION).count()
            >= limits::REQUESTS
        {
            return Err(Refusal::Unsafe(format!(
                "the limit is {} callbacks an hour",
                limits::REQUESTS
            )));
        }
        callbacks.retain(|_, at| now.since(*at) < CALLBACK_RETENTION);
        callbacks.insert(id, now);
        journal.has_changed = true;
        Ok(())
    }
}
