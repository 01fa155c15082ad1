//! Stand-in edges. Each has a connection of its own, and watches and reports as the client library does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use tandem_edge::NodeBackoff;
use tandem_proto::v1::{ReportRequest, RouteReport, SimilarDirections, WatchRequest};
use tokio::sync::{Notify, Semaphore, SemaphorePermit, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::bench::grpc::{Call, GrpcConnection, Target};
use crate::bench::routes;

// These constants match the client library's, for an edge that has no messages to count.
const SILENCE_LIMIT: Duration = Duration::from_millis(2_750);
const REPORT_INTERVAL: Duration = Duration::from_secs(15);
const ROUTES_PER_REPORT: usize = 10_000;

/// The fields of a `WatchResponse` that are looked at.
#[derive(Message)]
struct WatchUpdate {
    #[prost(message, repeated, tag = 1)]
    directions: Vec<Directions>,
    #[prost(message, repeated, tag = 11)]
    similar: Vec<SimilarDirections>,
    #[prost(uint32, tag = 12)]
    report_spread_ms: u32,
}

#[derive(Clone, Message)]
struct Directions {
    #[prost(bytes = "bytes", tag = 1)]
    route: Bytes,
    #[prost(bytes = "bytes", repeated, tag = 6)]
    consume: Vec<Bytes>,
    #[prost(uint64, tag = 8)]
    epoch: u64,
    #[prost(uint64, tag = 10)]
    revision: u64,
}

/// Counts of watched routes. A route counts once for each edge that watches it.
#[derive(Clone, Copy, Default)]
pub(super) struct RouteCounts {
    /// Routes whose directions have arrived on a stream that is still open.
    pub(super) known: usize,
    /// Known routes that have lost a cluster.
    pub(super) failed_over: usize,
}

/// The routes that one edge knows. They leave the counts when its stream ends.
struct EdgeRoutes<'a> {
    counts: &'a watch::Sender<RouteCounts>,
    /// Each route's version, and whether it has lost a cluster.
    routes: BTreeMap<String, (u64, u64, bool)>,
}

impl EdgeRoutes<'_> {
    fn take(&mut self, WatchUpdate { mut directions, similar, .. }: WatchUpdate) {
        for SimilarDirections { index, route, revision, .. } in similar {
            let others = directions[index as usize].clone();
            directions.push(Directions { route: route.into(), revision, ..others });
        }
        self.counts.send_modify(|counts| {
            for Directions { route, consume, epoch, revision } in directions {
                let (route, has_lost) =
                    (String::from_utf8_lossy(&route).into_owned(), consume.len() == 1);
                let before = self.routes.insert(route, (epoch, revision, has_lost));
                counts.known += usize::from(before.is_none());
                counts.failed_over += usize::from(has_lost);
                counts.failed_over -= usize::from(before.is_some_and(|(.., had_lost)| had_lost));
            }
        });
    }
}

impl Drop for EdgeRoutes<'_> {
    fn drop(&mut self) {
        self.counts.send_modify(|counts| {
            counts.known -= self.routes.len();
            counts.failed_over -= self.routes.values().filter(|(.., has_lost)| *has_lost).count();
        });
    }
}

struct Edge {
    request: WatchRequest,
    counts: watch::Sender<RouteCounts>,
    connect_permits: Arc<Semaphore>,
}

impl Edge {
    async fn run(self, nodes: Arc<[Target]>, first: usize) {
        let mut backoff = NodeBackoff::RECONNECT;
        for node in nodes.iter().cycle().skip(first) {
            let permit = self.connect_permits.acquire().await.ok();
            if let Ok(Ok(connection)) = timeout(NodeBackoff::PATIENCE, node.connect()).await {
                let _ = self.follow(&connection, permit).await;
            }
            sleep(backoff.pause(rand::random())).await;
        }
    }

    async fn follow(
        &self,
        connection: &GrpcConnection,
        permit: Option<SemaphorePermit<'_>>,
    ) -> anyhow::Result<()> {
        let call = Call::new(routes::WATCH, &self.request);
        let mut answers = timeout(SILENCE_LIMIT, connection.open(&call, 1, true)).await??;
        drop(permit);
        let known_routes =
            parking_lot::Mutex::new(EdgeRoutes { counts: &self.counts, routes: BTreeMap::new() });
        let (changed, spread) = (Notify::new(), AtomicU32::new(0));
        let read = async {
            loop {
                let update = WatchUpdate::decode(timeout(SILENCE_LIMIT, answers.next()).await??)?;
                if !update.directions.is_empty() {
                    spread.store(update.report_spread_ms, Ordering::Relaxed);
                    known_routes.lock().take(update);
                    changed.notify_one();
                }
            }
        };
        let report = async {
            loop {
                if timeout(REPORT_INTERVAL, changed.notified()).await.is_ok() {
                    let pause = rand::random_range(0..=spread.load(Ordering::Relaxed));
                    sleep(Duration::from_millis(pause.into())).await;
                }
                let report = self.report(&known_routes.lock());
                let _ = connection.call(&report).await;
            }
        };
        tokio::select! { ended = read => ended, ended = report => ended }
    }

    fn report(&self, known_routes: &EdgeRoutes<'_>) -> Call {
        let routes = known_routes.routes.iter().take(ROUTES_PER_REPORT).map(
            |(route, (epoch, revision, _))| RouteReport {
                route: route.clone(),
                epoch: *epoch,
                revision: *revision,
                ..RouteReport::default()
            },
        );
        let (edge, site) = (self.request.edge.clone(), self.request.site.clone());
        Call::new(
            "/tandem.v1.Routing/Report",
            &ReportRequest { edge, site, routes: routes.collect(), ..Default::default() },
        )
    }
}

/// Many stand-in edges. They disconnect when this value is dropped.
pub(super) struct StandInEdges {
    counts: watch::Receiver<RouteCounts>,
    watched: usize,
    _edges: JoinSet<()>,
}

impl StandInEdges {
    /// Starts an edge for each list of routes, alternating between dc1 and dc2. At most `at_once` edges
    /// connect at a time. `nodes` has the two nodes of dc1, and then the two of dc2.
    pub(super) fn start(
        nodes: &[Target],
        lists: impl Iterator<Item = Vec<usize>>,
        at_once: usize,
    ) -> Self {
        let connect_permits = Arc::new(Semaphore::new(at_once));
        let ((sender, counts), mut watched, mut edges) =
            (watch::channel(RouteCounts::default()), 0, JoinSet::new());
        let sites: [Arc<[Target]>; 2] = [nodes[..2].into(), nodes[2..4].into()];
        for (i, list) in lists.enumerate() {
            watched += list.len();
            let (edge, site, routes) = (
                format!("edge-{i}"),
                format!("dc{}", i % 2 + 1),
                list.into_iter().map(routes::name).collect(),
            );
            let edge = Edge {
                request: WatchRequest {
                    edge,
                    site,
                    routes,
                    slow_heartbeat: true,
                    accepts_similar: true,
                    ..Default::default()
                },
                counts: sender.clone(),
                connect_permits: Arc::clone(&connect_permits),
            };
            edges.spawn(edge.run(Arc::clone(&sites[i % 2]), i / 2 % 2));
        }
        Self { counts, watched, _edges: edges }
    }

    /// The percentage of the watched routes that edges have directions for.
    pub(super) fn known(&self) -> f64 {
        self.counts.borrow().known as f64 * 100.0 / self.watched as f64
    }

    /// Waits until every edge has all its directions, and exactly `count` watched routes have lost a cluster.
    pub(super) async fn until_failed_over(&mut self, count: usize) -> anyhow::Result<()> {
        let wait = self
            .counts
            .wait_for(|counts| counts.known == self.watched && counts.failed_over == count);
        let is_done = timeout(tandem_lab::WAIT_LIMIT, wait).await.is_ok_and(|done| done.is_ok());
        let (RouteCounts { known, failed_over }, all) = (*self.counts.borrow(), self.watched);
        anyhow::ensure!(
            is_done,
            "the edges know {known} of {all} routes, and {failed_over} have failed over, not {count}"
        );
        Ok(())
    }
}
