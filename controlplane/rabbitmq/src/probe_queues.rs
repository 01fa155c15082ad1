//! Makes Tandem's own vhost, and lists the probe's queues so that they can be repaired.

use reqwest::Method;
use serde_json::{Value, json};
use tandem_core::topology::{Key, Kind, OWN_VHOST, Objects, is_probe_queue};

use crate::api::{Api, Trouble, pick, text};

impl Api {
    /// It needs the administrator tag, and is safe to repeat.
    pub(crate) async fn make_own_vhost(&self) -> Result<(), Trouble> {
        let about = json!({ "description": "Tandem's test messages" });
        self.call(Method::PUT, &["vhosts", OWN_VHOST], "", Some(&about)).await?;
        let all = json!({ "configure": ".*", "write": ".*", "read": ".*" });
        let path = ["permissions", OWN_VHOST, &self.access.username];
        self.call(Method::PUT, &path, "", Some(&all)).await.map(drop)
    }

    /// The queues of probes and drills in any vhost, each with its `arguments` and `members`.
    pub async fn probe_queues(&self) -> Result<Objects, Trouble> {
        let query = "disable_stats=true&name=tandem.&columns=vhost,name,arguments,members";
        let (queues, _) = self.pages(&["queues"], query).await?;
        let own = queues.iter().filter(|queue| is_probe_queue(text(queue, "name")));
        let objects = own.map(|queue| {
            let key = Key::new(Kind::Queue, text(queue, "vhost"), text(queue, "name"));
            (key, pick(queue, &["arguments", "members"]).into())
        });
        Ok(objects.collect())
    }

    /// For each of the cluster's brokers, whether it runs.
    pub async fn running(&self) -> Result<Vec<bool>, Trouble> {
        let nodes: Vec<Value> = self.get(&["nodes"], "disable_stats=true").await?;
        Ok(nodes.iter().map(|node| node["running"] == true).collect())
    }
}
