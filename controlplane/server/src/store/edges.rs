//! The edges that are connected to this node, and what they last reported. None of this enters the log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::Message;
use tandem_core::state::State;
use tandem_proto::v1 as api;
use tokio::sync::OwnedSemaphorePermit;
use tonic::Status;

use crate::limit::Limit;

const EDGES: usize = 100_000;
/// How long an edge stays listed after it has disconnected.
const REMEMBERED: Duration = Duration::from_secs(30);
/// A route is dropped from an edge's entry once the edge's reports have not named it for this long.
const ROUTE_LIFETIME: Duration = Duration::from_secs(3);
/// How long a silent edge is remembered if it admits keys. It may be cut off rather than gone, and so still
/// be admitting a key that has been revoked.
const KEYS_REMEMBERED: Duration = Duration::from_secs(3600);
/// How long reported usage counts as current: the time of three reports.
const USAGE_LIFETIME: Duration = Duration::from_secs(6);
/// The bytes that a caller's quota is charged for an edge, and for each entry in its report. A login is also
/// charged its length.
const EDGE_BYTES: usize = 2 << 10;
const ENTRY_BYTES: usize = 256;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const LAGGING_SHOWN: usize = 10;

/// The topic keys for which one edge still admits a secret that has ended, and those that its clients use.
#[derive(Message)]
pub(crate) struct StaleLogins {
    #[prost(string, tag = 1)]
    pub(crate) edge: String,
    #[prost(uint64, tag = 2)]
    pub(crate) silent_ms: u64,
    #[prost(string, repeated, tag = 3)]
    pub(crate) ended: Vec<String>,
    #[prost(string, repeated, tag = 4)]
    pub(crate) in_use: Vec<String>,
}

struct Edge {
    site: String,
    application: String,
    url: String,
    version: u32,
    /// How many Watch streams the edge has open. They close if its process dies, but not if it is frozen.
    streams: usize,
    heard: Instant,
    routes: BTreeMap<String, (Instant, api::RouteReport)>,
    usage: Vec<api::UsageReport>,
    /// Each login that the edge accepts, and whether a client has lately used it.
    logins: Vec<(String, bool)>,
    /// The parts of its caller's quota that the edge holds: for this entry, and for its last report.
    _held: Option<OwnedSemaphorePermit>,
    reported: Option<OwnedSemaphorePermit>,
}

impl Edge {
    fn is_listed(&self) -> bool {
        self.streams > 0 || self.heard.elapsed() < REMEMBERED
    }

    fn is_current(&self) -> bool {
        self.streams > 0 && self.heard.elapsed() <= USAGE_LIFETIME
    }

    fn has_keys(&self) -> bool {
        !self.logins.is_empty() && self.heard.elapsed() < KEYS_REMEMBERED
    }
}

#[derive(Default)]
pub(crate) struct Edges {
    all: Mutex<BTreeMap<String, Edge>>,
    swept: Mutex<Option<Instant>>,
    /// By application and topic, the messages that reached no queue.
    unroutable: Mutex<BTreeMap<(String, String), u64>>,
}

impl Edges {
    /// Forgets the edges that have long been gone.
    fn sweep(&self) {
        let mut swept = self.swept.lock();
        if swept.is_none_or(|at| at.elapsed() >= SWEEP_INTERVAL) {
            *swept = Some(Instant::now());
            self.all.lock().retain(|_, edge| edge.is_listed() || edge.has_keys());
        }
    }

    /// Records that an edge has opened a Watch stream. If the node or the caller's `quota` has no room for
    /// another edge, the edge is still served, but is not listed.
    pub(crate) fn connected(
        &self,
        (name, application): (&str, &str),
        site: &str,
        version: u32,
        quota: Option<&Limit>,
    ) {
        self.sweep();
        let mut edges = self.all.lock();
        if !edges.contains_key(name)
            && edges.len() < EDGES
            && let Ok(_held) = quota.map(|quota| quota.enter_many(EDGE_BYTES)).transpose()
        {
            let (site, application, streams, routes, usage, logins, reported) = Default::default();
            let heard = Instant::now();
            let new = Edge {
                site,
                application,
                url: String::new(),
                version,
                streams,
                heard,
                routes,
                usage,
                logins,
                _held,
                reported,
            };
            edges.insert(name.to_owned(), new);
        }
        if let Some(edge) = edges.get_mut(name) {
            (edge.site, edge.application) = (site.to_owned(), application.to_owned());
            (edge.streams, edge.heard, edge.version) = (edge.streams + 1, Instant::now(), version);
        }
    }

    /// Whether an edge of that name exists, and belongs to another application or to a proxy.
    pub(crate) fn is_foreign(&self, name: &str, application: &str) -> bool {
        self.all.lock().get(name).is_some_and(|edge| edge.application != application)
    }

    pub(crate) fn disconnected(&self, name: &str) {
        if let Some(edge) = self.all.lock().get_mut(name) {
            edge.streams = edge.streams.saturating_sub(1);
        }
    }

    /// Stores an edge's report. If the caller's `quota` has no room for it, it is refused and the last one
    /// stays.
    pub(crate) fn reported(
        &self,
        report: &api::ReportRequest,
        state: &State,
        quota: Option<&Limit>,
    ) -> Result<(), Status> {
        self.sweep();
        let mut edges = self.all.lock();
        let Some(edge) = edges.get_mut(&report.edge) else { return Ok(()) };
        edge.routes.retain(|_, (named, _)| named.elapsed() < ROUTE_LIFETIME);
        let known = report
            .routes
            .iter()
            .filter(|route| state.fleet().routes().contains_key(route.route.as_str()));
        let new = known.clone().filter(|route| !edge.routes.contains_key(&route.route)).count();
        let entries = edge.routes.len() + new + report.usage.len() + report.logins.len();
        let bytes = entries * ENTRY_BYTES + report.logins.iter().map(String::len).sum::<usize>();
        edge.reported = quota.map(|quota| quota.enter_many(bytes)).transpose()?;
        (edge.heard, edge.url) = (Instant::now(), report.url.clone());
        let used = std::collections::BTreeSet::from_iter(&report.used_logins);
        edge.logins = report.logins.iter().map(|it| (it.clone(), used.contains(it))).collect();
        edge.usage = report.usage.clone();
        edge.routes.extend(known.map(|route| (route.route.clone(), (edge.heard, route.clone()))));
        Ok(())
    }

    /// Returns the usage that this node's edges have reported. An edge that has fallen silent is shown with
    /// no connections and no traffic.
    pub(crate) fn instances(&self, request: &api::GetUsageRequest) -> Vec<api::Instance> {
        let is = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
        let (edges, mut instances) = (self.all.lock(), Vec::new());
        for (name, edge) in edges.iter().filter(|(_, edge)| edge.is_listed()) {
            let wanted = edge.usage.iter().filter(|one| {
                is(&request.application, &one.application) && is(&request.topic, &one.topic)
            });
            for mut usage in wanted.cloned() {
                if !edge.is_current() {
                    (usage.connections, usage.publish_rate, usage.consume_rate) = (0, 0.0, 0.0);
                }
                instances.push(api::Instance {
                    edge: name.clone(),
                    site: edge.site.clone(),
                    usage: Some(usage),
                });
            }
        }
        instances
    }

    /// Adds what an edge has reported to a grant's count of messages that reached no queue.
    pub(crate) fn count_unroutable(&self, usage: &api::UsageReport) {
        let mut all = self.unroutable.lock();
        let count = all.entry((usage.application.clone(), usage.topic.clone())).or_default();
        *count = count.saturating_add(usage.unroutable);
    }

    /// Returns those counts, and forgets the ones of grants that have ended.
    pub(crate) fn unroutable(&self, state: &State) -> Vec<api::UsageReport> {
        let mut all = self.unroutable.lock();
        all.retain(|(application, topic), _| state.apps().grant(application, topic).is_ok());
        let counts = all.clone().into_iter();
        counts
            .map(|((application, topic), unroutable)| api::UsageReport {
                application,
                topic,
                unroutable,
                ..Default::default()
            })
            .collect()
    }

    pub(crate) fn stale_logins(&self, state: &State) -> Vec<StaleLogins> {
        let edges = self.all.lock();
        let stale_logins = edges
            .iter()
            .filter(|(_, edge)| edge.is_listed() || edge.has_keys())
            .map(|(name, edge)| {
                let keys = |is_wanted: &dyn Fn(bool, bool) -> bool| {
                    let logins = edge.logins.iter().filter(|(it, is_used)| {
                        is_wanted(state.apps().find_login(it).is_some(), *is_used)
                    });
                    let mut keys = Vec::from_iter(
                        logins.filter_map(|(it, _)| Some(it.split_once('/')?.0.to_owned())),
                    );
                    keys.dedup();
                    keys
                };
                StaleLogins {
                    edge: name.clone(),
                    silent_ms: edge.heard.elapsed().as_millis() as u64,
                    ended: keys(&|is_valid, _| !is_valid),
                    in_use: keys(&|is_valid, is_used| is_valid && is_used && edge.is_current()),
                }
            });
        stale_logins.collect()
    }

    /// Forgets the logins of an edge whose own key has ended. It has been told so, and can send no more
    /// reports.
    pub(crate) fn forget_logins(&self, name: &str) {
        self.all.lock().get_mut(name).into_iter().for_each(|edge| edge.logins.clear());
    }

    /// Returns the edges on this node that match `request`.
    pub(crate) fn list(&self, request: &api::ListEdgesRequest, state: &State) -> Vec<api::Edge> {
        let is = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
        let is_wanted = |route: &&api::RouteReport| {
            let is_on_pair = state
                .fleet()
                .route(&route.route)
                .is_ok_and(|route| route.spec.pairs.contains_key(request.pair.as_str()));
            is(&request.route, &route.route) && (request.pair.is_empty() || is_on_pair)
        };
        let edges = self.all.lock();
        let rows = edges.iter().filter_map(|(name, edge)| {
            let routes: Vec<&api::RouteReport> =
                edge.routes.values().map(|(_, route)| route).filter(is_wanted).collect();
            let lagging = routes.iter().filter(|route| {
                let current = state.directions(&route.route, &edge.site);
                current.is_ok_and(|current| {
                    (route.epoch, route.revision) < (state.epoch().number, current.revision)
                })
            });
            let is_listed = is(&request.edge, name)
                && is(&request.application, &edge.application)
                && edge.is_listed()
                && (!routes.is_empty() || request.route.is_empty() && request.pair.is_empty());
            let (epoch, revision) =
                routes.iter().map(|route| (route.epoch, route.revision)).max().unwrap_or_default();
            is_listed.then(|| api::Edge {
                name: name.clone(),
                site: edge.site.clone(),
                application: edge.application.clone(),
                connected: edge.streams > 0,
                silent_ms: edge.heard.elapsed().as_millis() as u64,
                route_count: routes.len() as u64,
                epoch,
                revision,
                lagging_routes: lagging
                    .take(LAGGING_SHOWN)
                    .map(|route| route.route.clone())
                    .collect(),
                reset: routes.iter().map(|route| route.reset).min(),
                version: edge.version,
                url: edge.url.clone(),
            })
        });
        rows.collect()
    }
}
