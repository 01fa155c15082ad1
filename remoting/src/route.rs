//! Parses and writes a topic's route, as a name server returns it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Malformed;

/// The permission bit that lets consumers read.
pub const READ: u32 = 4;
/// The permission bit that lets producers write.
pub const WRITE: u32 = 2;

/// A topic's queues on one broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Queues {
    /// How many queues consumers read from.
    pub read_queue_nums: u32,
    /// How many queues producers write to.
    pub write_queue_nums: u32,
    /// The permission bits, [`READ`] and [`WRITE`].
    pub perm: u32,
    topic_sys_flag: u32,
}

impl Queues {
    /// Returns `count` queues that producers can write to, and that no consumer reads.
    pub fn write_only(count: u32) -> Self {
        Self { write_queue_nums: count, perm: WRITE, ..Self::default() }
    }

    /// Whether producers can write to any of these queues.
    pub fn is_writable(&self) -> bool {
        self.perm & WRITE != 0 && self.write_queue_nums > 0
    }
}

/// Parses a route, and returns its queues by broker name.
pub fn read_route(body: &[u8]) -> Result<BTreeMap<String, Queues>, Malformed> {
    let route = crate::json::read(body)?;
    let queues = |one: &Value| {
        Some((one["brokerName"].as_str()?.to_owned(), Queues::deserialize(one).ok()?))
    };
    let all = route["queueDatas"].as_array().and_then(|all| all.iter().map(queues).collect());
    all.ok_or(Malformed("its body is no route"))
}

/// Returns the body of a route. `address_of` gives the address of each broker's master.
pub fn write_route(
    queues: &BTreeMap<String, Queues>,
    cluster: &str,
    address_of: impl Fn(&str) -> String,
) -> String {
    let brokers = queues.keys().map(|name| {
        json!({ "brokerName": name, "cluster": cluster, "brokerAddrs": { "0": address_of(name) } })
    });
    let queues = queues.iter().map(|(name, queues)| {
        let mut queues = json!(queues);
        queues["brokerName"] = json!(name);
        queues
    });
    let (brokers, queues): (Value, Value) = (brokers.collect(), queues.collect());
    json!({ "brokerDatas": brokers, "filterServerTable": {}, "queueDatas": queues }).to_string()
}
