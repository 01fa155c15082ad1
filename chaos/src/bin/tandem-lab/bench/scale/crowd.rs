//! Stand-in edges. Each has a connection of its own, and watches and reports as the client library does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use tandem_proto::v1::{ReportRequest, RouteReport, WatchRequest};
use tokio::sync::{Notify, Semaphore, SemaphorePermit, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::bench::grpc::{Call, Line, Target};
use crate::bench::routes;

// These four are the client library's.
const CONNECT_LIMIT: Duration = Duration::from_secs(2);
const SILENCE_LIMIT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(400);
const REPORT_INTERVAL: Duration = Duration::from_secs(5);
const ROUTES_PER_REPORT: usize = 10_000;

/// The fields of a `WatchResponse` that are looked at.
#[derive(Message)]
struct News {
    #[prost(message, repeated, tag = 1)]
    directions: Vec<Directions>,
}

#[derive(Message)]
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

/// The watched routes, once for each edge that watches them.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// Those whose directions have come on a stream that is still open.
    pub(super) known: usize,
    /// Those of them that have lost a cluster.
    pub(super) failed_over: usize,
}

/// An edge's part of the tally, which goes with its stream.
struct Share<'a> {
    tally: &'a watch::Sender<Tally>,
    /// Each route's version, and whether it has lost a cluster.
    routes: BTreeMap<String, (u64, u64, bool)>,
}

impl Share<'_> {
    fn take(&mut self, news: Vec<Directions>) {
        self.tally.send_modify(|tally| {
            for Directions { route, consume, epoch, revision } in news {
                let (route, has_lost) =
                    (String::from_utf8_lossy(&route).into_owned(), consume.len() == 1);
                let before = self.routes.insert(route, (epoch, revision, has_lost));
                tally.known += usize::from(before.is_none());
                tally.failed_over += usize::from(has_lost);
                tally.failed_over -= usize::from(before.is_some_and(|(.., had_lost)| had_lost));
            }
        });
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.tally.send_modify(|tally| {
            tally.known -= self.routes.len();
            tally.failed_over -= self.routes.values().filter(|(.., has_lost)| *has_lost).count();
        });
    }
}

struct Edge {
    request: WatchRequest,
    tally: watch::Sender<Tally>,
    turns: Arc<Semaphore>,
}

impl Edge {
    async fn run(self, nodes: Arc<[Target]>, first: usize) {
        for node in nodes.iter().cycle().skip(first) {
            let turn = self.turns.acquire().await.ok();
            if let Ok(Ok(line)) = timeout(CONNECT_LIMIT, node.connect()).await {
                let _ = self.follow(&line, turn).await;
            }
            sleep(RETRY_PAUSE.mul_f64(rand::random_range(0.5..1.5))).await;
        }
    }

    async fn follow(&self, line: &Line, turn: Option<SemaphorePermit<'_>>) -> anyhow::Result<()> {
        let call = Call::new(routes::WATCH, &self.request);
        let mut answers = timeout(SILENCE_LIMIT, line.open(&call, 1, true)).await??;
        drop(turn);
        let share = parking_lot::Mutex::new(Share { tally: &self.tally, routes: BTreeMap::new() });
        let changed = Notify::new();
        let read = async {
            loop {
                let news = News::decode(timeout(SILENCE_LIMIT, answers.next()).await??)?;
                if !news.directions.is_empty() {
                    share.lock().take(news.directions);
                    changed.notify_one();
                }
            }
        };
        let report = async {
            loop {
                let _ = timeout(REPORT_INTERVAL, changed.notified()).await;
                sleep(REPORT_INTERVAL.mul_f64(rand::random_range(0.01..0.1))).await;
                let report = self.report(&share.lock());
                let _ = line.call(&report).await;
            }
        };
        tokio::select! { ended = read => ended, ended = report => ended }
    }

    fn report(&self, share: &Share<'_>) -> Call {
        let routes =
            share.routes.iter().take(ROUTES_PER_REPORT).map(|(route, (epoch, revision, _))| {
                RouteReport {
                    route: route.clone(),
                    epoch: *epoch,
                    revision: *revision,
                    ..RouteReport::default()
                }
            });
        let (edge, site) = (self.request.edge.clone(), self.request.site.clone());
        Call::new(
            "/tandem.v1.Routing/Report",
            &ReportRequest { edge, site, routes: routes.collect(), ..Default::default() },
        )
    }
}

/// The edges. They hang up when it is dropped.
pub(super) struct Crowd {
    tally: watch::Receiver<Tally>,
    watched: usize,
    _edges: JoinSet<()>,
}

impl Crowd {
    /// Starts an edge for each list of routes, in dc1 and dc2 by turns, of which so many connect `at_once`.
    /// `nodes` has two of each site.
    pub(super) fn start(
        nodes: &[Target],
        lists: impl Iterator<Item = Vec<usize>>,
        at_once: usize,
    ) -> Self {
        let turns = Arc::new(Semaphore::new(at_once));
        let ((tell, tally), mut watched, mut edges) =
            (watch::channel(Tally::default()), 0, JoinSet::new());
        let sites: [Arc<[Target]>; 2] = [nodes[..2].into(), nodes[2..4].into()];
        for (i, list) in lists.enumerate() {
            watched += list.len();
            let (edge, site, routes) = (
                format!("edge-{i}"),
                format!("dc{}", i % 2 + 1),
                list.into_iter().map(routes::name).collect(),
            );
            let edge = Edge {
                request: WatchRequest { edge, site, routes, ..Default::default() },
                tally: tell.clone(),
                turns: Arc::clone(&turns),
            };
            edges.spawn(edge.run(Arc::clone(&sites[i % 2]), i / 2 % 2));
        }
        Self { tally, watched, _edges: edges }
    }

    /// The percentage of the watched routes that edges have directions for.
    pub(super) fn known(&self) -> f64 {
        self.tally.borrow().known as f64 * 100.0 / self.watched as f64
    }

    /// Waits until every edge has all its directions, and that many of them have lost a cluster.
    pub(super) async fn until_failed_over(&mut self, count: usize) -> anyhow::Result<()> {
        let wait =
            self.tally.wait_for(|tally| tally.known == self.watched && tally.failed_over == count);
        let is_done = timeout(tandem_lab::PATIENCE, wait).await.is_ok_and(|done| done.is_ok());
        let (Tally { known, failed_over }, all) = (*self.tally.borrow(), self.watched);
        anyhow::ensure!(
            is_done,
            "the edges know {known} of {all} routes, and {failed_over} have failed over, not {count}"
        );
        Ok(())
    }
}
