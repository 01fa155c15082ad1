//! The edges that listen to this node, and what they last reported. None of it enters the log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::Message;
use tandem_core::state::State;
use tandem_proto::v1 as api;

use crate::node::Node;

const EDGES: usize = 100_000;
/// How long an edge is listed after it has hung up.
const REMEMBERED: Duration = Duration::from_secs(30);
/// A route that an edge has not named for this long, while it reports, is no longer its concern.
const ROUTE_LIFETIME: Duration = Duration::from_secs(3);
const LAGGING_SHOWN: usize = 10;

struct Edge {
    site: String,
    application: String,
    /// Its open Watch streams. A process that dies ends them, and one that is frozen does not.
    streams: usize,
    heard: Instant,
    routes: BTreeMap<String, (Instant, api::RouteReport)>,
}

#[derive(Default)]
pub(crate) struct Edges(Mutex<BTreeMap<String, Edge>>);

impl Edges {
    pub(crate) fn connected(&self, name: &str, application: &str, site: &str) {
        let mut edges = self.0.lock();
        if edges.len() >= EDGES || edges.len().is_power_of_two() {
            edges.retain(|_, edge| edge.streams > 0 || edge.heard.elapsed() < REMEMBERED);
        }
        if edges.len() < EDGES || edges.contains_key(name) {
            let (site, application, heard) =
                (site.to_owned(), application.to_owned(), Instant::now());
            let (streams, routes) =
                edges.remove(name).map(|old| (old.streams, old.routes)).unwrap_or_default();
            edges.insert(
                name.to_owned(),
                Edge { site, application, streams: streams + 1, heard, routes },
            );
        }
    }

    pub(crate) fn disconnected(&self, name: &str) {
        if let Some(edge) = self.0.lock().get_mut(name) {
            edge.streams = edge.streams.saturating_sub(1);
        }
    }

    pub(crate) fn reported(&self, report: &api::ReportRequest, state: &State) {
        let mut edges = self.0.lock();
        let Some(edge) = edges.get_mut(&report.edge) else { return };
        edge.heard = Instant::now();
        edge.routes.retain(|_, (named, _)| named.elapsed() < ROUTE_LIFETIME);
        let known =
            report.routes.iter().filter(|route| state.routes.contains_key(route.route.as_str()));
        edge.routes.extend(known.map(|route| (route.route.clone(), (edge.heard, route.clone()))));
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
        let edges = self.0.lock();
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
                && (edge.streams > 0 || edge.heard.elapsed() < REMEMBERED)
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
            })
        });
        rows.collect()
    }
}

impl Node {
    /// The edges of every node that answers. One that has changed nodes counts where it was heard last.
    pub(crate) async fn edges(&self, request: &api::ListEdgesRequest) -> Vec<api::Edge> {
        let answers = self.consensus.ask_all(request.encode_to_vec().into()).await;
        let answers =
            answers.into_iter().filter_map(|answer| api::ListEdgesResponse::decode(answer).ok());
        let mut edges: Vec<api::Edge> = answers.flat_map(|answer| answer.edges).collect();
        edges.sort_by(|one, other| {
            (&one.name, !one.connected, one.silent_ms).cmp(&(
                &other.name,
                !other.connected,
                other.silent_ms,
            ))
        });
        edges.dedup_by(|one, other| one.name == other.name);
        edges
    }
}
