//! What a session follows: one route, or a key and all its topics.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_client::{Client, Directions, Error, Follower, KeyAccess, KeyWatch, Meter, RouteWatch};
use tandem_edge::{Counters, Refusal, RouteTable, Session};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::route_table::{KEY_VHOST, key_route_table, route_table};

struct Followed {
    watch: RouteWatch,
    follower: Follower,
    /// A reset that has been ordered, and then the one that is being carried out.
    ordered: Arc<Mutex<Option<u64>>>,
    resetting: Option<u64>,
    /// From the first use of a topic.
    meter: Option<Meter>,
    _task: AbortOnDropHandle<()>,
}

impl Followed {
    fn new(watch: RouteWatch, news: &Arc<Notify>) -> Self {
        let (follower, ordered) = (watch.follower(), Arc::new(Mutex::new(None)));
        let (mut changes, mut resets) = (watch.clone(), follower.clone());
        let (news, order) = (Arc::clone(news), Arc::clone(&ordered));
        let task = tokio::spawn(async move {
            loop {
                tokio::select! {
                    next = changes.next() => if next == Err(Error::Closed) { return },
                    reset = resets.reset_ordered() => *order.lock() = Some(reset),
                }
                news.notify_one();
            }
        });
        Self {
            watch,
            follower,
            ordered,
            resetting: None,
            meter: None,
            _task: AbortOnDropHandle::new(task),
        }
    }
}

struct Key {
    watch: KeyWatch,
    access: Arc<KeyAccess>,
    /// The one topic that the session is kept to, if it is.
    only: Option<String>,
}

/// The directions that one session follows, kept up to date.
pub struct RouteSubscription {
    client: Client,
    key: Option<Key>,
    routes: BTreeMap<String, Followed>,
    pub(crate) vhost: String,
    news: Arc<Notify>,
}

impl RouteSubscription {
    /// For a whole vhost, of which those are the current `directions`.
    pub fn route(
        client: Client,
        watch: RouteWatch,
        directions: &Directions,
    ) -> Result<Self, Refusal> {
        let (name, news) = (&directions.route, Arc::default());
        if directions.topic {
            return Err(Refusal::new(
                403,
                format!("ACCESS_REFUSED - {name} is a topic, which needs an application's key"),
            ));
        }
        if directions.kind() == tandem_proto::v1::ClusterKind::Rocketmq {
            return Err(Refusal::new(
                530,
                format!("NOT_ALLOWED - {name} is on RocketMQ, which does not speak AMQP"),
            ));
        }
        let routes = [(name.clone(), Followed::new(watch, &news))].into();
        Ok(Self { client, key: None, routes, vhost: directions.vhost.clone(), news })
    }

    /// For the topics of a key, or `only` one of them.
    pub fn key(client: Client, watch: KeyWatch, only: Option<String>) -> Self {
        let key = Some(Key { access: watch.current(), watch, only });
        Self {
            client,
            key,
            routes: BTreeMap::new(),
            vhost: KEY_VHOST.to_owned(),
            news: Arc::default(),
        }
    }

    /// Waits until there may be something new. It is safe to cancel.
    pub(crate) async fn news(&mut self) {
        match &mut self.key {
            Some(key) => {
                tokio::select! { () = key.watch.changed() => {}, () = self.news.notified() => {} }
            }
            None => self.news.notified().await,
        }
    }

    /// The route table as it is now, which is then reported as applied. Or why the session must end.
    pub(crate) fn route_table(&mut self) -> Result<RouteTable, Refusal> {
        if let Some(key) = &mut self.key {
            key.access = key.watch.current();
            let topics = key.access.topics.iter().map(|one| &one.topic);
            let topics: Vec<&String> = topics
                .filter(|topic| key.only.as_ref().is_none_or(|only| only == *topic))
                .collect();
            self.routes.retain(|name, _| topics.contains(&name));
            for topic in topics {
                self.routes
                    .entry(topic.clone())
                    .or_insert_with(|| Followed::new(self.client.watch(topic), &self.news));
            }
        }
        let current = self.routes.values().filter_map(|route| {
            route.watch.current().inspect(|directions| route.follower.applied(directions))
        });
        let current: Vec<Arc<Directions>> = current.collect();
        match (&self.key, current.first()) {
            (Some(key), _) if key.access.revoked => {
                Err(Refusal::new(403, "ACCESS_REFUSED - the key has been revoked, or has run out"))
            }
            (Some(key), _) => {
                Ok(key_route_table(&key.access, current, |topic| self.routes.contains_key(topic)))
            }
            (None, Some(directions)) if directions.vhost == self.vhost => {
                Ok(route_table(directions))
            }
            (None, _) => Err(Refusal::new(
                320,
                "CONNECTION_FORCED - the route has been removed, or given another vhost",
            )),
        }
    }

    /// Its one route, unless it follows a key.
    pub(crate) fn route_name(&self) -> Option<&String> {
        self.routes.keys().next().filter(|_| self.key.is_none())
    }

    /// Whether a reset has been ordered since the last call.
    pub(crate) fn takes_reset(&mut self) -> bool {
        let mut is_ordered = false;
        for route in self.routes.values_mut() {
            if let Some(order) = route.ordered.lock().take() {
                (route.resetting, is_ordered) = (Some(order), true);
            }
        }
        is_ordered
    }

    pub(crate) fn reset_done(&mut self) {
        for route in self.routes.values_mut() {
            route.resetting.take().into_iter().for_each(|order| route.follower.reset_done(order));
        }
    }

    fn meter(&mut self, topic: &str) -> Option<&Meter> {
        let (key, route) = self.key.as_ref().zip(self.routes.get_mut(topic))?;
        Some(route.meter.get_or_insert_with(|| self.client.meter(&key.access.application, topic)))
    }

    /// Lets the session send what its rate limits allow.
    pub(crate) fn admit(&mut self, session: &mut Session) {
        for (topic, waiting) in session.throttled() {
            let mut topics = self.key.iter().flat_map(|key| &key.access.topics);
            let limit =
                topics.find(|one| one.topic == topic).and_then(|one| one.limit).unwrap_or_default();
            let count = self.meter(&topic).map_or(0, |meter| meter.admit(limit, waiting));
            if count > 0 {
                session.handle_allowance(&topic, count);
            }
        }
    }

    /// Takes the session's counters, for the next report, and gives them.
    pub(crate) fn count(&mut self, session: &mut Session) -> Counters {
        let add = |route: &Followed, counters: Counters| {
            route.watch.count_published(counters.published);
            route.watch.count_consumed(counters.consumed);
        };
        for (topic, counters) in session.poll_usage() {
            self.routes.get(&topic).into_iter().for_each(|route| add(route, counters));
            self.meter(&topic)
                .into_iter()
                .for_each(|meter| meter.count(counters.published, counters.consumed));
        }
        let total = session.poll_counters();
        self.routes
            .values()
            .take(usize::from(self.key.is_none()))
            .for_each(|route| add(route, total));
        total
    }
}
