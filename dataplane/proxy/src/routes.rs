//! Finds the route that a client's vhost stands for.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tandem_client::{Client, Directions, RouteWatch};
use tandem_edge::Refusal;
use tokio::time::{Instant, sleep, timeout};

/// How long a client waits for a route's first directions.
const DIRECTIONS_LIMIT: Duration = Duration::from_secs(5);
/// How long an answer is used before a node is asked again.
const FRESH: Duration = Duration::from_secs(2);
const LOOK_AHEAD: Duration = Duration::from_secs(5);
/// The routes that are kept up to date while no client is on them.
const KEPT: usize = 10_000;

/// A list of routes that is this long may have been cut short.
const LISTED: usize = 1_000;

/// The pair that an AMQP client with a login of its own gets to first.
fn first_pair(directions: &Directions) -> Option<&String> {
    let is_for_logins =
        !directions.topic && directions.kind() != tandem_proto::v1::ClusterKind::Rocketmq;
    directions.clusters.first().map(|cluster| &cluster.pair).filter(|_| is_for_logins)
}

pub(crate) struct Routes {
    client: Client,
    /// The listener's one route, if it has one.
    pub(crate) bound: Option<String>,
    /// Whether a node has said that there is no route but topics, which are followed with their keys.
    has_none: AtomicBool,
    /// By the vhost that clients give.
    known: Mutex<BTreeMap<String, (Instant, RouteWatch)>>,
    /// One of those for each pair that they start with, and when they were chosen.
    samples: Mutex<Option<(Instant, Vec<RouteWatch>)>>,
}

impl Routes {
    pub(crate) fn new(client: Client, bound: Option<String>) -> Self {
        // What it was using before a restart is not left to go out of date.
        let watches = bound.iter().cloned().chain(client.saved_routes()).collect();
        let this = Self {
            client,
            bound,
            has_none: AtomicBool::default(),
            known: Mutex::default(),
            samples: Mutex::default(),
        };
        this.follow(watches);
        this
    }

    fn follow(&self, routes: Vec<String>) {
        let (long_ago, mut known) =
            (Instant::now().checked_sub(FRESH).unwrap_or_else(Instant::now), self.known.lock());
        let room = KEPT.saturating_sub(known.len());
        for route in routes.into_iter().take(room) {
            known.entry(route).or_insert_with_key(|route| (long_ago, self.client.watch(route)));
        }
    }

    /// Follows routes before their first client, who may come when the control plane has gone.
    pub(crate) async fn look_ahead(&self) -> Infallible {
        loop {
            if self.bound.is_none()
                && let Ok(routes) = self.client.find_routes("").await
            {
                self.has_none.store(routes.is_empty(), Ordering::Relaxed);
                self.follow(routes);
            }
            sleep(if self.are_ready() { LOOK_AHEAD } else { LOOK_AHEAD / 20 }).await;
        }
    }

    /// The directions of one route for each pair that the listener serves.
    pub(crate) fn one_for_each_pair(&self) -> Vec<Arc<Directions>> {
        let mut samples = self.samples.lock();
        samples.take_if(|(chosen, routes)| chosen.elapsed() >= FRESH || routes.is_empty());
        let (_, routes) = samples.get_or_insert_with(|| {
            let known = self.known.lock();
            let own =
                known.iter().filter(|(name, _)| self.bound.as_ref().is_none_or(|it| it == *name));
            let by_pair = own.filter_map(|(_, (_, it))| {
                Some((first_pair(&*it.current()?)?.clone(), it.clone()))
            });
            (Instant::now(), BTreeMap::from_iter(by_pair).into_values().collect())
        });
        routes.iter().filter_map(RouteWatch::current).collect()
    }

    /// Whether no route that a client could name starts with another pair than that one does.
    pub(crate) async fn are_all_like(&self, sample: &Directions) -> bool {
        if self.bound.is_some() {
            return true;
        }
        let Ok(routes) = self.client.find_routes("").await else { return false };
        let known = self.known.lock();
        let is_like = |route: &String| {
            let directions = known.get(route).and_then(|(_, route)| route.current());
            directions.is_some_and(|it| {
                first_pair(&it).is_none_or(|pair| first_pair(sample) == Some(pair))
            })
        };
        routes.len() < LISTED && routes.iter().all(is_like)
    }

    /// Whether a client could be served now.
    pub(crate) fn are_ready(&self) -> bool {
        self.has_none.load(Ordering::Relaxed)
            || self.known.lock().values().any(|(_, route)| route.current().is_some())
    }

    pub(crate) async fn find(&self, vhost: &str) -> Result<(RouteWatch, Arc<Directions>), Refusal> {
        let not_allowed = |text: String| Refusal::new(530, format!("NOT_ALLOWED - {text}"));
        let unavailable = |text: String| {
            Refusal::new(
                320,
                format!("CONNECTION_FORCED - there are no directions for vhost {vhost:?}: {text}"),
            )
        };
        let fresh = self
            .known
            .lock()
            .get(vhost)
            .filter(|(asked, _)| asked.elapsed() < FRESH)
            .map(|(_, route)| route.clone());
        let (is_fresh, mut route) = match (&self.bound, fresh) {
            (Some(route), _) => (true, self.client.watch(route)),
            (None, Some(route)) => (true, route),
            (None, None) => match self
                .client
                .find_routes(vhost)
                .await
                .map_err(|error| unavailable(error.to_string()))?
                .as_slice()
            {
                [] => {
                    return Err(not_allowed(format!(
                        "vhost {vhost:?} not found: no route has that name or vhost"
                    )));
                }
                [route] => (false, self.client.watch(route)),
                several => {
                    let text = format!(
                        "vhost {vhost:?} is ambiguous; give one of these routes as the vhost: {}",
                        several.join(", ")
                    );
                    return Err(not_allowed(text));
                }
            },
        };
        let directions = match route.current() {
            Some(directions) => directions,
            None => timeout(DIRECTIONS_LIMIT, route.next())
                .await
                .map_err(|_| unavailable("no node has answered".into()))?
                .map_err(|error| unavailable(error.to_string()))?,
        };
        if ![&directions.route, &directions.vhost].contains(&&vhost.to_owned()) {
            let Directions { route, vhost: own, .. } = &*directions;
            return Err(not_allowed(format!(
                "vhost {vhost:?} not found: this listener serves route {route}, in {own:?}"
            )));
        }
        let mut known = self.known.lock();
        if !is_fresh && (known.len() < KEPT || known.contains_key(vhost)) {
            known.insert(vhost.to_owned(), (Instant::now(), route.clone()));
        }
        Ok((route, directions))
    }
}
