//! The edges that listen to this node, and what they last reported. None of it enters the log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use tandem_core::state::State;
use tandem_proto::v1 as api;
use tokio::sync::OwnedSemaphorePermit;
use tonic::Status;

use crate::api::Limit;
use crate::questions::Admission;

const EDGES: usize = 100_000;
/// How long an edge is listed after it has hung up.
const REMEMBERED: Duration = Duration::from_secs(30);
/// A route that an edge has not named for this long, while it reports, is no longer its concern.
const ROUTE_LIFETIME: Duration = Duration::from_secs(3);
/// One that lets keys in may be cut off rather than gone, and go on letting a revoked one in.
const KEYS_REMEMBERED: Duration = Duration::from_secs(3600);
/// Three reports.
const USAGE_LIFETIME: Duration = Duration::from_secs(6);
/// What a caller's quota is charged for an edge, and for each entry in its report. A login adds its length.
const EDGE_BYTES: usize = 2 << 10;
const ENTRY_BYTES: usize = 256;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const LAGGING_SHOWN: usize = 10;

struct Edge {
    site: String,
    application: String,
    version: u32,
    /// Its open Watch streams. A process that dies ends them, and one that is frozen does not.
    streams: usize,
    heard: Instant,
    routes: BTreeMap<String, (Instant, api::RouteReport)>,
    usage: Vec<api::UsageReport>,
    logins: Vec<String>,
    /// What it holds of a quota: for itself, and for its last report.
    _held: Option<OwnedSemaphorePermit>,
    reported: Option<OwnedSemaphorePermit>,
}

impl Edge {
    fn is_listed(&self) -> bool {
        self.streams > 0 || self.heard.elapsed() < REMEMBERED
    }

    fn has_keys(&self) -> bool {
        !self.logins.is_empty() && self.heard.elapsed() < KEYS_REMEMBERED
    }
}

#[derive(Default)]
pub(crate) struct Edges {
    all: Mutex<BTreeMap<String, Edge>>,
    swept: Mutex<Option<Instant>>,
}

impl Edges {
    /// Forgets those that have long been gone.
    fn sweep(&self) {
        let mut swept = self.swept.lock();
        if swept.is_none_or(|at| at.elapsed() >= SWEEP_INTERVAL) {
            *swept = Some(Instant::now());
            self.all.lock().retain(|_, edge| edge.is_listed() || edge.has_keys());
        }
    }

    /// An edge that the node or its caller's `quota` has no room for is served, but not listed.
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

    /// Whether that name is another application's, or a proxy's.
    pub(crate) fn is_foreign(&self, name: &str, application: &str) -> bool {
        self.all.lock().get(name).is_some_and(|edge| edge.application != application)
    }

    pub(crate) fn disconnected(&self, name: &str) {
        if let Some(edge) = self.all.lock().get_mut(name) {
            edge.streams = edge.streams.saturating_sub(1);
        }
    }

    /// A report that its caller's `quota` has no room for is refused, and the edge's last one stands.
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
        let known =
            report.routes.iter().filter(|route| state.routes.contains_key(route.route.as_str()));
        let new = known.clone().filter(|route| !edge.routes.contains_key(&route.route)).count();
        let entries = edge.routes.len() + new + report.usage.len() + report.logins.len();
        let bytes = entries * ENTRY_BYTES + report.logins.iter().map(String::len).sum::<usize>();
        edge.reported = quota.map(|quota| quota.enter_many(bytes)).transpose()?;
        edge.heard = Instant::now();
        (edge.usage, edge.logins) = (report.usage.clone(), report.logins.clone());
        edge.routes.extend(known.map(|route| (route.route.clone(), (edge.heard, route.clone()))));
        Ok(())
    }

    /// An edge that has fallen silent shows what it has used, with no connections.
    pub(crate) fn instances(&self, request: &api::GetUsageRequest) -> Vec<api::Instance> {
        let is = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
        let (edges, mut instances) = (self.all.lock(), Vec::new());
        for (name, edge) in edges.iter().filter(|(_, edge)| edge.is_listed()) {
            let wanted = edge.usage.iter().filter(|one| {
                is(&request.application, &one.application) && is(&request.topic, &one.topic)
            });
            for mut usage in wanted.cloned() {
                if edge.streams == 0 || edge.heard.elapsed() > USAGE_LIFETIME {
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

    pub(crate) fn admissions(&self, state: &State) -> Vec<Admission> {
        let edges = self.all.lock();
        let admissions = edges.iter().filter(|(_, edge)| edge.is_listed() || edge.has_keys()).map(
            |(name, edge)| {
                let ended = edge.logins.iter().filter(|login| state.login(login).is_none());
                let mut ended: Vec<String> =
                    ended.filter_map(|login| Some(login.split_once('/')?.0.to_owned())).collect();
                ended.dedup();
                Admission {
                    edge: name.clone(),
                    silent_ms: edge.heard.elapsed().as_millis() as u64,
                    ended,
                }
            },
        );
        admissions.collect()
    }

    /// The edge has been told that its own key has ended, and can report no more.
    pub(crate) fn turned_away(&self, name: &str) {
        self.all.lock().get_mut(name).into_iter().for_each(|edge| edge.logins.clear());
    }

    /// This node's part of the answer.
    pub(crate) fn list(&self, request: &api::ListEdgesRequest, state: &State) -> Vec<api::Edge> {
        let is = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
        let is_wanted = |route: &&api::RouteReport| {
            let is_on_pair = state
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
                    (route.epoch, route.revision) < (state.epoch.number, current.revision)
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
            })
        });
        rows.collect()
    }
}
