//! What a cluster holds and carries.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;
use tandem_core::load::Load;

use crate::api::{Api, Trouble};

impl Api {
    /// The messages, ready or unacknowledged, in the queues of `vhosts` but Tandem's own. `None`
    /// if a queue has no statistics yet.
    pub async fn backlog(&self, vhosts: &BTreeSet<String>) -> Result<Option<u64>, Trouble> {
        #[derive(Deserialize)]
        struct Queue {
            vhost: String,
            name: String,
            messages: Option<u64>,
        }

        let queues: Vec<Queue> = self.get(&["queues"], "columns=vhost,name,messages").await?;
        let counted = |queue: &&Queue| {
            vhosts.contains(&queue.vhost) && !queue.name.starts_with(crate::OWN_PREFIX)
        };
        Ok(queues.iter().filter(counted).map(|queue| queue.messages).sum())
    }

    /// The cluster's load, from statistics that are up to ten seconds old.
    pub async fn load(&self) -> Result<Load, Trouble> {
        let (overview, nodes): (Value, Vec<Value>) = tokio::try_join!(
            self.get(&["overview"], "columns=message_stats,object_totals"),
            self.get(&["nodes"], "columns=fd_total,fd_used")
        )?;
        let spare = |node: &Value| {
            Some(node["fd_total"].as_u64()?.saturating_sub(node["fd_used"].as_u64()?))
        };
        let rate = overview["message_stats"]["publish_details"]["rate"].as_f64();
        Ok(Load {
            messages_per_second: rate.unwrap_or_default() as u64,
            queues: overview["object_totals"]["queues"].as_u64().unwrap_or_default(),
            connections: overview["object_totals"]["connections"].as_u64().unwrap_or_default(),
            spare_descriptors: nodes.iter().filter_map(spare).reduce(u64::saturating_add),
        })
    }
}
