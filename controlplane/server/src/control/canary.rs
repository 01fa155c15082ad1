//! Sends test messages across a pair's links, and notes when they arrive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::names::ClusterName;
use tandem_core::time::Tick;
use tandem_core::topology::{Canary, Crossing, OWN_VHOST};
use tandem_rabbitmq::{BrokerAccess, Mailbox};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::clock;
use crate::node::Node;

/// Also the sender's heartbeat.
const INTERVAL: Duration = Duration::from_millis(500);
const ROUND: Duration = Duration::from_millis(100);

struct Flight {
    started: Tick,
    arrived: Arc<Mutex<Option<Tick>>>,
    _task: AbortOnDropHandle<()>,
}

/// One pair's canaries.
pub(super) struct Canaries {
    node: Arc<Node>,
    flights: BTreeMap<Canary, Flight>,
    /// What was last given out.
    told: BTreeMap<Canary, Crossing>,
}

impl Canaries {
    pub(super) fn new(node: &Arc<Node>) -> Self {
        Self { node: Arc::clone(node), flights: BTreeMap::new(), told: BTreeMap::new() }
    }

    /// Starts and stops canaries to match. One that is running goes on.
    pub(super) fn keep(&mut self, wanted: Vec<Canary>) {
        self.flights.retain(|canary, _| wanted.contains(canary));
        for canary in wanted {
            self.flights.entry(canary).or_insert_with_key(|canary| {
                let arrived = Arc::default();
                let task =
                    tokio::spawn(fly(Arc::clone(&self.node), canary.clone(), Arc::clone(&arrived)));
                Flight { started: clock::tick(), arrived, _task: AbortOnDropHandle::new(task) }
            });
        }
    }

    fn now(&self) -> BTreeMap<Canary, Crossing> {
        let crossing =
            |flight: &Flight| Crossing::of(flight.started, *flight.arrived.lock(), clock::tick());
        self.flights.iter().map(|(canary, flight)| (canary.clone(), crossing(flight))).collect()
    }

    pub(super) fn crossings(&mut self) -> BTreeMap<Canary, Crossing> {
        self.told = self.now();
        self.told.clone()
    }

    /// Resolves when they are no longer as they were last given out.
    pub(super) async fn changed(&mut self) {
        while self.now() == self.told {
            sleep(ROUND).await;
        }
        self.crossings();
    }
}

async fn fly(node: Arc<Node>, canary: Canary, arrived: Arc<Mutex<Option<Tick>>>) {
    // What an earlier leader left in the queue proves nothing.
    let body = format!("{:016x}", rand::random::<u64>());
    let access = |cluster: &ClusterName| {
        let access =
            node.accesses_of(cluster).into_iter().next().ok_or("it is not in the fleet")?;
        Ok::<_, String>(BrokerAccess { vhost: OWN_VHOST.into(), ..access })
    };
    let send = async || {
        let mut mailbox = Mailbox::sender(&access(&canary.from)?).await?;
        loop {
            mailbox.send(&canary.exchange, &canary.queue, &body).await?;
            sleep(INTERVAL).await;
        }
    };
    let receive = async || {
        let mut mailbox = Mailbox::receiver(&access(&canary.to)?, &canary.queue, false).await?;
        loop {
            if mailbox.receive().await? == body {
                *arrived.lock() = Some(clock::tick());
            }
        }
    };
    tokio::join!(again(send), again(receive));
}

async fn again<F: Future<Output = Result<(), String>>>(attempt: impl Fn() -> F) {
    loop {
        if let Err(error) = attempt().await {
            tracing::debug!(error, "a link's test messages are interrupted");
        }
        sleep(INTERVAL * 2).await;
    }
}
