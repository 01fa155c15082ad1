//! Asks the control plane for the type of a consumer's queue, and caches the answer briefly.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_client::Client;
use tandem_edge::{QueueInfo, QueueType};
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::Instant;

/// How long an answer is reused. It is short, because a queue can be deleted and declared as another type.
const MAX_AGE: Duration = Duration::from_secs(1);
/// The most requests at once. Each one causes a call to a broker's management API.
const MAX_CONCURRENT: usize = 4;

type Answer = Arc<OnceCell<QueueInfo>>;

pub(crate) struct QueueInfoCache {
    /// By route and queue.
    recent: Mutex<BTreeMap<(String, String), (Instant, Answer)>>,
    permits: Semaphore,
}

impl QueueInfoCache {
    pub(crate) fn new() -> Self {
        Self { recent: Mutex::default(), permits: Semaphore::new(MAX_CONCURRENT) }
    }

    pub(crate) async fn get(&self, client: &Client, route: &str, queue: &str) -> Option<QueueInfo> {
        let answer = {
            let mut recent = self.recent.lock();
            recent.retain(|_, (asked, _)| asked.elapsed() < MAX_AGE);
            let entry = recent.entry((route.to_owned(), queue.to_owned()));
            Arc::clone(&entry.or_insert_with(|| (Instant::now(), Answer::default())).1)
        };
        let ask = async || {
            let _permit = self.permits.acquire().await;
            client.describe_queue(route, queue).await.map(|found| QueueInfo {
                queue_type: QueueType::named(found.queue_type.as_bytes()),
                is_temporary: found.temporary,
                is_single_active: found.single_active_consumer,
            })
        };
        answer.get_or_try_init(ask).await.ok().copied()
    }
}
