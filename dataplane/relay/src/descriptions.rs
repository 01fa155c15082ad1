//! Asks the control plane what kind of queue a consumer reads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_client::Client;
use tandem_edge::{QueueInfo, QueueType};
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::Instant;

/// How long an answer serves other consumers. It is short, since a queue can be made anew as another kind.
const FRESH: Duration = Duration::from_secs(1);
/// Each costs a broker's management API a call.
const AT_ONCE: usize = 4;

type Answer = Arc<OnceCell<QueueInfo>>;

pub(crate) struct Descriptions {
    /// By route and queue.
    recent: Mutex<BTreeMap<(String, String), (Instant, Answer)>>,
    turns: Semaphore,
}

impl Descriptions {
    pub(crate) fn new() -> Self {
        Self { recent: Mutex::default(), turns: Semaphore::new(AT_ONCE) }
    }

    pub(crate) async fn get(&self, client: &Client, route: &str, queue: &str) -> Option<QueueInfo> {
        let answer = {
            let mut recent = self.recent.lock();
            recent.retain(|_, (asked, _)| asked.elapsed() < FRESH);
            let entry = recent.entry((route.to_owned(), queue.to_owned()));
            Arc::clone(&entry.or_insert_with(|| (Instant::now(), Answer::default())).1)
        };
        let ask = async || {
            let _turn = self.turns.acquire().await;
            client.describe_queue(route, queue).await.map(|found| QueueInfo {
                queue_type: QueueType::named(found.queue_type.as_bytes()),
                is_temporary: found.temporary,
                is_single_active: found.single_active_consumer,
            })
        };
        answer.get_or_try_init(ask).await.ok().copied()
    }
}
