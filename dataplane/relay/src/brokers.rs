//! What an edge has seen of each broker, in any of its sessions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use amq_protocol::types::{AMQPValue, FieldTable};
use parking_lot::Mutex;

/// With this many, those that no session is connected to are forgotten.
const BROKERS: usize = 10_000;

/// A reading of the edge's clock that many tasks may set.
#[derive(Default)]
pub(crate) struct Stamp(AtomicU64);

impl Stamp {
    pub(crate) fn set(&self, now: Duration) {
        self.0.store(now.as_millis() as u64, Ordering::Relaxed);
    }

    pub(crate) fn get(&self) -> Duration {
        Duration::from_millis(self.0.load(Ordering::Relaxed))
    }
}

#[derive(Default)]
pub(crate) struct Broker {
    pub(crate) heard: Stamp,
    pub(crate) confirmed: Stamp,
    pub(crate) doubted: Stamp,
    /// Held while the control plane is asked about it.
    pub(crate) check: Arc<tokio::sync::Mutex<()>>,
    /// What it last said of itself.
    pub(crate) properties: Mutex<Option<FieldTable>>,
}

/// By endpoint.
#[derive(Default)]
pub(crate) struct Brokers(Mutex<BTreeMap<String, Arc<Broker>>>);

/// The major and minor version in a broker's properties.
pub(crate) fn version(properties: &FieldTable) -> (u32, u32) {
    let text = properties.inner().get("version").and_then(AMQPValue::as_long_string);
    let text = text.map(ToString::to_string).unwrap_or_default();
    let mut numbers = text.split(['.', '-', '+']).map(|part| part.parse().unwrap_or_default());
    (numbers.next().unwrap_or_default(), numbers.next().unwrap_or_default())
}

impl Brokers {
    pub(crate) fn get(&self, endpoint: &str) -> Arc<Broker> {
        let mut all = self.0.lock();
        if all.len() >= BROKERS {
            all.retain(|_, broker| Arc::strong_count(broker) > 1);
        }
        Arc::clone(all.entry(endpoint.to_owned()).or_default())
    }

    /// The properties of the oldest release among those brokers.
    pub(crate) fn oldest(&self, is_wanted: impl Fn(&String) -> bool) -> Option<FieldTable> {
        let all = self.0.lock();
        let wanted = all.iter().filter(|(endpoint, _)| is_wanted(endpoint));
        wanted.filter_map(|(_, broker)| broker.properties.lock().clone()).min_by_key(version)
    }
}
