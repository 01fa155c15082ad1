//! Keeps the lease of a single-active pair.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_proto::v1::LeaseRequest;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::client::Shared;

/// Short enough that the lease survives an election, or the loss of the node being followed.
const RENEW_INTERVAL: Duration = Duration::from_millis(400);
/// The pause between requests while no lease is held. It bounds how late the end of a switchover is
/// noticed.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// The right to publish to a single-active pair. The lease is renewed until this value is dropped.
///
/// For a [`crate::Target`] that is `leased`, check [`Self::permits`] before each publish, and again before
/// passing its confirm on. Treat a confirm that arrives after the lease has expired as no confirm.
#[derive(Debug)]
pub struct Lease {
    held: Arc<Mutex<tandem_edge::Lease>>,
    origin: Instant,
    _renewal: AbortOnDropHandle<()>,
}

impl Lease {
    pub(crate) fn start(
        shared: Arc<Shared>,
        runtime: &tokio::runtime::Handle,
        pair: String,
    ) -> Self {
        let (held, origin) = (Arc::default(), Instant::now());
        Self {
            _renewal: AbortOnDropHandle::new(runtime.spawn(renew(
                shared,
                pair,
                Arc::clone(&held),
                origin,
            ))),
            held,
            origin,
        }
    }

    /// Returns whether this edge holds an unexpired lease for `cluster`.
    pub fn permits(&self, cluster: &str) -> bool {
        self.held.lock().permits(cluster, self.origin.elapsed())
    }
}

async fn renew(
    shared: Arc<Shared>,
    pair: String,
    held: Arc<Mutex<tandem_edge::Lease>>,
    origin: Instant,
) {
    loop {
        let (node, asked) = (shared.node.lock().clone(), origin.elapsed());
        let mut pause = RETRY_INTERVAL;
        if let Some(mut node) = node
            && let Ok(Ok(answer)) =
                timeout(CALL_TIMEOUT, node.routing.lease(LeaseRequest { pair: pair.clone() })).await
        {
            let answer = answer.into_inner();
            if !answer.cluster.is_empty() {
                pause = RENEW_INTERVAL;
            }
            held.lock().renew(asked, answer.cluster, Duration::from_millis(answer.length_ms));
        }
        sleep(pause).await;
    }
}
