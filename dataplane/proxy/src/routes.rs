//! Finds the route that a client means by its vhost.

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
const DIRECTIONS_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a vhost's route is cached before a node is asked again.
const MAX_AGE: Duration = Duration::from_secs(2);
const PREFETCH_INTERVAL: Duration = Duration::from_secs(5);
/// The most routes that are kept up to date while no client uses them.
const MAX_WATCHED: usize = 10_000;

/// A node's list of routes may have been truncated if it is this long.
const MAX_LISTED: usize = 1_000;

/// Returns the route's first pair, which checks a client's broker login. Returns `None` for a topic or a
/// RocketMQ route, since they take no such login.
fn first_pair(directions: &Directions) -> Option<&String> {
    let is_for_logins =
        !directions.topic && directions.kind() != tandem_proto::v1::ClusterKind::Rocketmq;
    directions.clusters.first().map(|cluster| &cluster.pair).filter(|_| is_for_logins)
}

/// Maps vhosts to routes, and keeps the routes' directions up to date.
pub(crate) struct RouteResolver {
    client: Client,
    /// The only route that this proxy serves, if `--route` was given.
    pub(crate) bound: Option<String>,
    /// Whether a node has said that the only routes are topics. Those are followed through their keys.
    has_none: AtomicBool,
    /// When each route was looked up, and its watch, by the vhost that clients give.
    known: Mutex<BTreeMap<String, (Instant, RouteWatch)>>,
    /// When the samples were chosen, and one sample route for each first pair.
    samples: Mutex<Option<(Instant, Vec<RouteWatch>)>>,
}

impl RouteResolver {
    pub(crate) fn new(client: Client, bound: Option<String>) -> Self {
        // Watch the routes from the cache file too, so that their directions do not go stale.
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
            (Instant::now().checked_sub(MAX_AGE).unwrap_or_else(Instant::now), self.known.lock());
        let room = MAX_WATCHED.saturating_sub(known.len());
        for route in routes.into_iter().take(room) {
            known.entry(route).or_insert_with_key(|route| (long_ago, self.client.watch(route)));
        }
    }

    /// Keeps watching routes that have no client yet, since the first may arrive while the control plane is
    /// down.
    pub(crate) async fn prefetch(&self) -> Infallible {
        loop {
            if self.bound.is_none()
                && let Ok(routes) = self.client.find_routes("").await
            {
                self.has_none.store(routes.is_empty(), Ordering::Relaxed);
                self.follow(routes);
            }
            sleep(if self.are_ready() { PREFETCH_INTERVAL } else { PREFETCH_INTERVAL / 20 }).await;
        }
    }

    /// Returns the directions of one route for each pair that this proxy serves.
    pub(crate) fn one_for_each_pair(&self) -> Vec<Arc<Directions>> {
        let mut samples = self.samples.lock();
        samples.take_if(|(chosen, routes)| chosen.elapsed() >= MAX_AGE || routes.is_empty());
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

    /// Returns the directions of every RabbitMQ vhost that this proxy serves.
    pub(crate) fn served(&self) -> Vec<Arc<Directions>> {
        let known = self.known.lock();
        let own = known.iter().filter(|(name, _)| self.bound.as_ref().is_none_or(|it| it == *name));
        own.filter_map(|(_, (_, route))| route.current())
            .filter(|it| first_pair(it).is_some())
            .collect()
    }

    /// Returns whether every route that a client could name has the same first pair as `sample`.
    pub(crate) async fn all_share_first_pair(&self, sample: &Directions) -> bool {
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
        routes.len() < MAX_LISTED && routes.iter().all(is_like)
    }

    /// Returns whether a client could be served now.
    pub(crate) fn are_ready(&self) -> bool {
        self.has_none.load(Ordering::Relaxed)
            || self.known.lock().values().any(|(_, route)| route.current().is_some())
    }

    /// Returns the route for `vhost` and its directions, or the refusal to send to the client.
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
            .filter(|(asked, _)| asked.elapsed() < MAX_AGE)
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
            None => timeout(DIRECTIONS_TIMEOUT, route.next())
                .await
                .map_err(|_| unavailable("no control plane node has answered".into()))?
                .map_err(|error| unavailable(error.to_string()))?,
        };
        if ![&directions.route, &directions.vhost].contains(&&vhost.to_owned()) {
            let Directions { route, vhost: own, .. } = &*directions;
            return Err(not_allowed(format!(
                "vhost {vhost:?} not found: this listener serves route {route}, in {own:?}"
            )));
        }
        let mut known = self.known.lock();
        if !is_fresh && (known.len() < MAX_WATCHED || known.contains_key(vhost)) {
            known.insert(vhost.to_owned(), (Instant::now(), route.clone()));
        }
        Ok((route, directions))
    }
}
