//! Reports an edge's message counts, applied versions and cluster failures to the node that it follows.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tandem_proto::v1::{ReportRequest, RouteReport, Trouble};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::client::Shared;
use crate::discovery::{ConnectedNode, with_timeout};
use crate::follower::Progress;

const INTERVAL: Duration = Duration::from_secs(5);
/// A report that says nothing new is sent only this often.
const IDLE_INTERVAL: Duration = Duration::from_secs(15);
const USAGE_INTERVAL: Duration = Duration::from_secs(2);
/// The shortest pause between two reports, however many failures there are.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
const ROUTES_PER_REPORT: usize = 10_000;

/// Lets the rest of the client ask for a report before the next is due.
#[derive(Debug, Default)]
pub(crate) struct ReportRequests {
    pub(crate) now: Notify,
    /// For a report that only tells of new versions. It first waits a random part of the node's `spread_ms`.
    pub(crate) soon: Notify,
    pub(crate) spread_ms: AtomicU32,
}

impl ReportRequests {
    async fn asked(&self) {
        let soon = async {
            self.soon.notified().await;
            let pause = rand::random_range(0..=self.spread_ms.load(Ordering::Relaxed));
            sleep(Duration::from_millis(pause.into())).await;
        };
        tokio::select! { () = self.now.notified() => {}, () = soon => {} }
    }
}

pub(crate) async fn run(shared: &Shared, node: &ConnectedNode) -> Infallible {
    let Some(edge) = &shared.edge else { return std::future::pending().await };
    // The routes of the last report, if the node has taken it and it held nothing else.
    let mut reported: Option<(Instant, Vec<RouteReport>)> = None;
    loop {
        let interval = if shared.meters.is_empty() { INTERVAL } else { USAGE_INTERVAL };
        let is_asked = timeout(interval, shared.reports.asked()).await.is_ok();
        let failures = std::mem::take(&mut *shared.failures.lock());
        let mut failures: Vec<Trouble> =
            failures.into_iter().map(|(cluster, detail)| Trouble { cluster, detail }).collect();
        let mut copies = Vec::from_iter(std::mem::take(&mut *shared.copies.lock()).into_values());
        let (mut routes, mut usage) = (route_reports(shared), shared.meters.report());
        let logins: Vec<String> =
            shared.store.lock().keys.live().iter().map(|key| key.login.clone()).collect();
        let used_logins = shared.store.lock().keys.used_logins(std::time::Instant::now());
        let is_idle = failures.is_empty()
            && copies.is_empty()
            && usage.is_empty()
            && logins.is_empty()
            && routes.iter().all(|it| it.published == 0 && it.consumed == 0);
        let is_known = |(at, last): &(Instant, _)| at.elapsed() < IDLE_INTERVAL && *last == routes;
        if is_idle && !is_asked && reported.as_ref().is_some_and(is_known) {
            continue;
        }
        reported = is_idle.then(|| (Instant::now(), routes.clone()));
        loop {
            let rest = routes.split_off(routes.len().min(ROUTES_PER_REPORT));
            let report = ReportRequest {
                edge: edge.clone(),
                site: shared.site.clone(),
                routes,
                troubles: std::mem::take(&mut failures),
                copies: std::mem::take(&mut copies),
                usage: usage.clone(),
                logins: logins.clone(),
                used_logins: used_logins.clone(),
                url: shared.url.clone(),
            };
            usage.iter_mut().for_each(|it| it.unroutable = 0);
            // Only a failure to copy is reported again. The counts only feed graphs, and the nodes' probes find other
            // failures too.
            let failed =
                Vec::from_iter(report.copies.iter().filter(|it| !it.cause.is_empty()).cloned());
            if let Err(error) =
                with_timeout(&node.address, node.routing.clone().report(report)).await
            {
                tracing::warn!(%error, "cannot send a report to the node");
                reported = None;
                shared.copies.lock().extend(failed.into_iter().map(|it| (it.cluster.clone(), it)));
            }
            if rest.is_empty() {
                break;
            }
            routes = rest;
        }
        sleep(MIN_INTERVAL).await;
    }
}

fn route_reports(shared: &Shared) -> Vec<RouteReport> {
    let mut store = shared.store.lock();
    let routes = store.watched().filter_map(|(route, slot)| {
        let directions = slot.state.borrow().directions.clone()?;
        let progress: Vec<Progress> = slot
            .followers
            .lock()
            .iter()
            .filter_map(|progress| Some(*progress.upgrade()?.lock()))
            .collect();
        let (epoch, revision) = progress
            .iter()
            .map(|progress| progress.version)
            .min()
            .unwrap_or((directions.epoch, directions.revision));
        Some(RouteReport {
            route: route.clone(),
            epoch,
            revision,
            // A route without followers has no connections to rebuild, so its reset is already done.
            reset: progress
                .iter()
                .map(|progress| progress.reset)
                .min()
                .unwrap_or(*slot.reset.borrow()),
            published: slot.published.swap(0, Ordering::Relaxed),
            consumed: slot.consumed.swap(0, Ordering::Relaxed),
        })
    });
    routes.collect()
}
