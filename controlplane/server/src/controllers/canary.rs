//! Sends test messages ("canaries") across a pair's links and notes when they arrive, to prove that the links
//! work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::base::{ClusterName, Tick};
use tandem_core::objects::OWN_VHOST;
use tandem_core::topology::{Canary, CanaryStatus};
use tandem_rabbitmq::{BrokerAccess, MessageClient};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::clock;
use crate::node::Node;

/// The pause between two test messages. They also serve as the sender's heartbeat.
const INTERVAL: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

struct RunningCanary {
    started: Tick,
    arrived: Arc<Mutex<Option<Tick>>>,
    _task: AbortOnDropHandle<()>,
}

/// The canaries of one pair. Dropping this stops them.
pub(super) struct Canaries {
    node: Arc<Node>,
    running: BTreeMap<Canary, RunningCanary>,
    /// What [`Self::crossings`] last returned.
    reported: BTreeMap<Canary, CanaryStatus>,
}

impl Canaries {
    pub(super) fn new(node: &Arc<Node>) -> Self {
        Self { node: Arc::clone(node), running: BTreeMap::new(), reported: BTreeMap::new() }
    }

    /// Starts and stops canaries to match `wanted`. One that is already running keeps running.
    pub(super) fn sync(&mut self, wanted: Vec<Canary>) {
        self.running.retain(|canary, _| wanted.contains(canary));
        for canary in wanted {
            self.running.entry(canary).or_insert_with_key(|canary| {
                let arrived = Arc::default();
                let task = tokio::spawn(exchange_messages(
                    Arc::clone(&self.node),
                    canary.clone(),
                    Arc::clone(&arrived),
                ));
                RunningCanary {
                    started: clock::tick(),
                    arrived,
                    _task: AbortOnDropHandle::new(task),
                }
            });
        }
    }

    fn current(&self) -> BTreeMap<Canary, CanaryStatus> {
        let crossing = |running: &RunningCanary| {
            CanaryStatus::of(running.started, *running.arrived.lock(), clock::tick())
        };
        self.running.iter().map(|(canary, running)| (canary.clone(), crossing(running))).collect()
    }

    /// Returns whether each canary's messages are arriving.
    pub(super) fn crossings(&mut self) -> BTreeMap<Canary, CanaryStatus> {
        self.reported = self.current();
        self.reported.clone()
    }

    /// Resolves when the crossings differ from those last returned.
    pub(super) async fn changed(&mut self) {
        while self.current() == self.reported {
            sleep(POLL_INTERVAL).await;
        }
        self.crossings();
    }
}

async fn exchange_messages(node: Arc<Node>, canary: Canary, arrived: Arc<Mutex<Option<Tick>>>) {
    // The body is unique, because a message that an earlier leader left in the queue proves nothing.
    let body = format!("{:016x}", rand::random::<u64>());
    let access = |cluster: &ClusterName| {
        let access = node
            .rabbitmq_accesses_of(cluster)
            .into_iter()
            .next()
            .ok_or("it is not in the fleet")?;
        Ok::<_, String>(BrokerAccess { vhost: OWN_VHOST.into(), ..access })
    };
    let send = async || {
        let mut mailbox = MessageClient::sender(&access(&canary.from)?).await?;
        loop {
            mailbox.send(&canary.exchange, &canary.queue, &body).await?;
            sleep(INTERVAL).await;
        }
    };
    let receive = async || {
        let mut mailbox =
            MessageClient::receiver(&access(&canary.to)?, &canary.queue, false).await?;
        loop {
            if mailbox.receive().await? == body {
                *arrived.lock() = Some(clock::tick());
            }
        }
    };
    tokio::join!(retry_for_ever(send), retry_for_ever(receive));
}

async fn retry_for_ever<F: Future<Output = Result<(), String>>>(attempt: impl Fn() -> F) {
    loop {
        if let Err(error) = attempt().await {
            tracing::debug!(error, "a link's test messages are interrupted");
        }
        sleep(INTERVAL * 2).await;
    }
}
