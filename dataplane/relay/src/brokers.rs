//! What an edge has observed of each broker, across all its sessions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use amq_protocol::types::{AMQPValue, FieldTable};
use parking_lot::Mutex;

/// When this many brokers are known, those that no session is connected to are forgotten.
const MAX_BROKERS: usize = 10_000;

/// A time on the edge's clock, which many tasks may set and read without a lock.
#[derive(Default)]
pub(crate) struct SharedTime(AtomicU64);

impl SharedTime {
    pub(crate) fn set(&self, now: Duration) {
        self.0.store(now.as_millis() as u64, Ordering::Relaxed);
    }

    pub(crate) fn get(&self) -> Duration {
        Duration::from_millis(self.0.load(Ordering::Relaxed))
    }
}

#[derive(Default)]
pub(crate) struct BrokerRecord {
    /// When the broker last sent anything.
    pub(crate) heard: SharedTime,
    /// When the broker last confirmed a publish or a transaction.
    pub(crate) confirmed: SharedTime,
    /// When the control plane last said that the broker may be cut off from its cluster.
    pub(crate) doubted: SharedTime,
    /// Locked while the control plane is being asked about the broker.
    pub(crate) check: Arc<tokio::sync::Mutex<()>>,
    /// The server properties from the broker's latest handshake.
    pub(crate) properties: Mutex<Option<FieldTable>>,
}

/// The record of each broker, by endpoint.
#[derive(Default)]
pub(crate) struct BrokerRegistry(Mutex<BTreeMap<String, Arc<BrokerRecord>>>);

/// Returns the major and minor version from a broker's server properties.
pub(crate) fn version(properties: &FieldTable) -> (u32, u32) {
    let text = properties.inner().get("version").and_then(AMQPValue::as_long_string);
    let text = text.map(ToString::to_string).unwrap_or_default();
    let mut numbers = text.split(['.', '-', '+']).map(|part| part.parse().unwrap_or_default());
    (numbers.next().unwrap_or_default(), numbers.next().unwrap_or_default())
}

impl BrokerRegistry {
    pub(crate) fn get(&self, endpoint: &str) -> Arc<BrokerRecord> {
        let mut all = self.0.lock();
        if all.len() >= MAX_BROKERS {
            all.retain(|_, broker| Arc::strong_count(broker) > 1);
        }
        Arc::clone(all.entry(endpoint.to_owned()).or_default())
    }

    /// Returns the server properties of the oldest release among the brokers whose endpoint `is_wanted`.
    pub(crate) fn oldest(&self, is_wanted: impl Fn(&String) -> bool) -> Option<FieldTable> {
        let all = self.0.lock();
        let wanted = all.iter().filter(|(endpoint, _)| is_wanted(endpoint));
        wanted.filter_map(|(_, broker)| broker.properties.lock().clone()).min_by_key(version)
    }
}
