//! Sends an edge's figures and troubles to the node that it listens to.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tandem_proto::v1::{ReportRequest, RouteReport, Trouble};
use tokio::time::{sleep, timeout};

use crate::client::Shared;
use crate::follower::Done;
use crate::scout::{Found, promptly};

const INTERVAL: Duration = Duration::from_secs(5);
const USAGE_INTERVAL: Duration = Duration::from_secs(2);
/// The least pause between two reports, however much trouble there is.
const LEAST_INTERVAL: Duration = Duration::from_millis(50);
const ROUTES_PER_REPORT: usize = 10_000;

pub(crate) async fn run(shared: &Shared, node: &Found) -> Infallible {
    let Some(edge) = &shared.edge else { return std::future::pending().await };
    loop {
        let interval = if shared.meters.is_empty() { INTERVAL } else { USAGE_INTERVAL };
        let _ = timeout(interval, shared.news.notified()).await;
        let troubles = std::mem::take(&mut *shared.troubles.lock());
        let mut troubles: Vec<Trouble> =
            troubles.into_iter().map(|(cluster, detail)| Trouble { cluster, detail }).collect();
        let (mut routes, usage) = (figures(shared), shared.meters.report());
        let logins: Vec<String> =
            shared.board.lock().keys.live().iter().map(|key| key.login.clone()).collect();
        loop {
            let rest = routes.split_off(routes.len().min(ROUTES_PER_REPORT));
            let report = ReportRequest {
                edge: edge.clone(),
                site: shared.site.clone(),
                routes,
                troubles: std::mem::take(&mut troubles),
                usage: usage.clone(),
                logins: logins.clone(),
            };
            // Not sent again: figures are for graphs, and the nodes' own probes find the trouble.
            if let Err(error) = promptly(&node.address, node.routing.clone().report(report)).await {
                tracing::warn!(%error, "a report was not taken");
            }
            if rest.is_empty() {
                break;
            }
            routes = rest;
        }
        sleep(LEAST_INTERVAL).await;
    }
}

fn figures(shared: &Shared) -> Vec<RouteReport> {
    let mut board = shared.board.lock();
    let routes = board.watched().filter_map(|(route, slot)| {
        let directions = slot.shown.borrow().directions.clone()?;
        let done: Vec<Done> =
            slot.followers.lock().iter().filter_map(|done| Some(*done.upgrade()?.lock())).collect();
        let (epoch, revision) = done
            .iter()
            .map(|done| done.version)
            .min()
            .unwrap_or((directions.epoch, directions.revision));
        Some(RouteReport {
            route: route.clone(),
            epoch,
            revision,
            // With no follower, there is nothing to rebuild.
            reset: done.iter().map(|done| done.reset).min().unwrap_or(*slot.reset.borrow()),
            published: slot.published.swap(0, Ordering::Relaxed),
            consumed: slot.consumed.swap(0, Ordering::Relaxed),
        })
    });
    routes.collect()
}
