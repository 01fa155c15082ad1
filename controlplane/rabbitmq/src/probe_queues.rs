//! Creates Tandem's own vhost, and lists Tandem's own queues so that they can be repaired.

use reqwest::Method;
use serde_json::{Value, json};
use tandem_core::objects::{
    Key, Kind, OVERFLOW_QUEUE, OWN_PREFIX, OWN_VHOST, Objects, spans_cluster,
};

use crate::management_client::{ManagementClient, ManagementError, pick, text};
use crate::usage::{LIVE_COUNTS, live_count};

impl ManagementClient {
    /// Creates Tandem's own vhost, and gives this user every permission in it. Needs the administrator tag,
    /// and is safe to repeat.
    pub(crate) async fn make_own_vhost(&self) -> Result<(), ManagementError> {
        let about = json!({ "description": "Tandem's test messages" });
        self.call(Method::PUT, &["vhosts", OWN_VHOST], "", Some(&about)).await?;
        let all = json!({ "configure": ".*", "write": ".*", "read": ".*" });
        let path = ["permissions", OWN_VHOST, &self.access.username];
        self.call(Method::PUT, &path, "", Some(&all)).await.map(drop)
    }

    /// Returns Tandem's own quorum queues in every vhost, each with its `arguments` and `members`. An
    /// overflow queue also has its `messages`.
    pub async fn own_queues(&self) -> Result<Objects, ManagementError> {
        let query =
            format!("disable_stats=true&name={OWN_PREFIX}&columns=vhost,name,arguments,members");
        let queues = self.pages(&["queues"], &query).await?;
        let key = |queue: &Value| Key::new(Kind::Queue, text(queue, "vhost"), text(queue, "name"));
        let own = queues.iter().filter(|it| spans_cluster(text(it, "vhost"), text(it, "name")));
        let own = own.map(|queue| (key(queue), pick(queue, &["arguments", "members"]).into()));
        let mut objects: Objects = own.collect();
        for (key, queue) in objects.iter_mut().filter(|(key, _)| key.name == OVERFLOW_QUEUE) {
            let query = format!("name={OVERFLOW_QUEUE}&{LIVE_COUNTS}");
            let counted = self.pages(&["queues", &key.vhost], &query).await?;
            let own = counted.iter().find(|it| it["name"] == OVERFLOW_QUEUE);
            queue["messages"] = own.and_then(live_count).into();
        }
        Ok(objects)
    }

    /// Returns whether each of the cluster's brokers is running.
    pub async fn running(&self) -> Result<Vec<bool>, ManagementError> {
        let nodes: Vec<Value> = self.get(&["nodes"], "disable_stats=true").await?;
        Ok(nodes.iter().map(|node| node["running"] == true).collect())
    }
}
