//! One caller that sends as many requests as it can, and ignores refusals.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tandem_proto::v1::ListEventsRequest;
use tokio::task::JoinSet;

use crate::bench::grpc::{Call, Target};
use crate::bench::routes;

const CONNECTIONS: usize = 16;
const CALLS_PER_CONNECTION: usize = 256;
const TIME: Duration = Duration::from_secs(5);

/// Returns a random call: a read or change of one of the first `count` routes, or one of the costliest reads.
fn any_call(count: usize) -> Call {
    let events = ListEventsRequest { limit: 10_000, ..Default::default() };
    // The even routes are those of the pair p0.
    let route = rand::random_range(0..count / 2) * 2;
    match rand::random_range(0..100) {
        0 => Call::new("/tandem.v1.Admin/Export", &()),
        1 => Call::new("/tandem.v1.Admin/ListEvents", &events),
        2 => Call::new("/tandem.v1.Admin/ListEdges", &()),
        3 => Call::new("/tandem.v1.Admin/Status", &()),
        4..40 => routes::set(route, "p0", rand::random_range(1..1_000_000)),
        _ => routes::resolve(route),
    }
}

pub(super) async fn run(target: &Target, routes: usize) -> anyhow::Result<()> {
    let (mut callers, answered) = (JoinSet::new(), Arc::new(AtomicUsize::new(0)));
    for _ in 0..CONNECTIONS {
        let connection = target.connect().await?;
        for connection in std::iter::repeat_n(connection, CALLS_PER_CONNECTION) {
            let answered = Arc::clone(&answered);
            callers.spawn(async move {
                loop {
                    let is_answered = connection.call(&any_call(routes)).await.is_ok();
                    answered.fetch_add(is_answered.into(), Ordering::Relaxed);
                    tokio::task::yield_now().await;
                }
            });
        }
    }
    tokio::time::sleep(TIME).await;
    callers.shutdown().await;
    anyhow::ensure!(answered.load(Ordering::Relaxed) > 0, "no call of the flood was answered");
    Ok(())
}
