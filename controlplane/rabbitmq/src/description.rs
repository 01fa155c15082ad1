//! What one queue was declared as.

use serde::Deserialize;
use serde_json::Value;

use crate::api::{Api, Trouble};

/// A queue's declaration, as the management API gives it.
#[derive(Debug, Deserialize)]
pub struct Description {
    /// "classic", "quorum" or "stream".
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether it belongs to one connection.
    pub exclusive: bool,
    /// Whether it goes with its last consumer.
    pub auto_delete: bool,
    /// Its optional arguments.
    pub arguments: Value,
}

impl Api {
    /// It costs the broker no statistics.
    pub async fn describe_queue(&self, vhost: &str, queue: &str) -> Result<Description, Trouble> {
        let query = "disable_stats=true&columns=type,exclusive,auto_delete,arguments";
        self.get(&["queues", vhost, queue], query).await
    }
}
