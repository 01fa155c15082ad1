//! Reads how one queue was declared.

use serde::Deserialize;
use serde_json::Value;

use crate::management_client::{ManagementClient, ManagementError};

/// A queue's declaration, as the management API returns it.
#[derive(Debug, Deserialize)]
pub struct QueueDescription {
    /// "classic", "quorum" or "stream".
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether the queue belongs to one connection.
    pub exclusive: bool,
    /// Whether the queue is deleted when its last consumer leaves.
    pub auto_delete: bool,
    /// The queue's optional arguments.
    pub arguments: Value,
}

impl ManagementClient {
    /// Returns a queue's declaration. The broker computes no statistics for this call.
    pub async fn describe_queue(
        &self,
        vhost: &str,
        queue: &str,
    ) -> Result<QueueDescription, ManagementError> {
        let query = "disable_stats=true&columns=type,exclusive,auto_delete,arguments";
        self.get(&["queues", vhost, queue], query).await
    }
}
