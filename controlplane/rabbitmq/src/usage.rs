//! What a cluster holds and carries, and who uses it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use tandem_core::balance::Leaders;
use tandem_core::load::Load;
use tandem_core::moves::{Consumer, QueueUse, Usage};
use tandem_core::topology::{Client, Inspection, OWN_PREFIX};

use crate::api::{Api, Trouble, text};
use crate::printable;

impl Api {
    /// The messages, ready or unacknowledged, in the queues of `vhosts` but Tandem's own. `None`
    /// if that cannot be told yet.
    pub async fn backlog(&self, vhosts: &BTreeSet<String>) -> Result<Option<u64>, Trouble> {
        let (queues, shifted) = self.pages(&["queues"], "columns=vhost,name,messages").await?;
        let counted = queues.iter().filter(|queue| {
            let name = text(queue, "name");
            let is_own = name.starts_with(OWN_PREFIX) || name.starts_with("federation: tandem.");
            vhosts.contains(text(queue, "vhost")) && !is_own
        });
        let messages: Option<u64> = counted.map(|queue| queue["messages"].as_u64()).sum();
        Ok(messages.filter(|_| !shifted))
    }

    /// The name of the node that answers.
    pub async fn node(&self) -> Result<String, Trouble> {
        Ok(printable(text(&self.get(&["overview"], "columns=node").await?, "node")))
    }

    /// The cluster's members and connections.
    pub async fn inspect(&self) -> Result<Inspection, Trouble> {
        let nodes: Vec<Value> = self.get(&["nodes"], "columns=name").await?;
        let members = nodes.iter().map(|node| printable(text(node, "name"))).collect();
        Ok(Inspection { members, brokers: Vec::new(), clients: self.clients().await? })
    }

    /// The cluster's connections. One may take five seconds to be listed.
    pub async fn clients(&self) -> Result<Vec<Client>, Trouble> {
        let columns = "columns=name,vhost,user,peer_host,protocol,client_properties";
        let (connections, _) = self.pages(&["connections"], columns).await?;
        // Plugins connect directly, from inside the broker.
        let outside =
            connections.iter().filter(|client| !text(client, "protocol").starts_with("Direct"));
        let clients = outside.map(|client| Client {
            connection: text(client, "name").to_owned(),
            vhost: text(client, "vhost").to_owned(),
            user: text(client, "user").to_owned(),
            host: printable(text(client, "peer_host")),
            name: text(&client["client_properties"], "connection_name").to_owned(),
        });
        Ok(clients.collect())
    }

    /// The queues of `vhost`, and who uses them.
    pub async fn usage(&self, vhost: &str) -> Result<Usage, Trouble> {
        let (queues, shifted) =
            self.pages(&["queues", vhost], "columns=name,messages,message_stats").await?;
        if shifted {
            return Err(Trouble::Failing("lists queues that come and go".into()));
        }
        let queues = queues.iter().map(|queue| QueueUse {
            name: text(queue, "name").to_owned(),
            messages: queue["messages"].as_u64(),
            published: queue["message_stats"]["publish"].as_u64().unwrap_or_default(),
        });
        let mut clients = self.clients().await?;
        clients.retain(|client| client.vhost == vhost);
        let by_name: BTreeMap<&str, &Client> =
            clients.iter().map(|client| (client.connection.as_str(), client)).collect();
        let consumers: Vec<Value> = self.get(&["consumers", vhost], "").await?;
        let consumers = consumers.iter().filter_map(|consumer| {
            let client = *by_name.get(text(&consumer["channel_details"], "connection_name"))?;
            Some(Consumer {
                queue: text(&consumer["queue"], "name").to_owned(),
                client: client.clone(),
            })
        });
        Ok(Usage { queues: queues.collect(), consumers: consumers.collect(), clients })
    }

    /// The queues that each running broker leads.
    pub async fn leaders(&self) -> Result<BTreeMap<String, Leaders>, Trouble> {
        let nodes: Vec<Value> = self.get(&["nodes"], "columns=name,running").await?;
        let running = nodes.iter().filter(|node| node["running"] == true);
        let mut spread: BTreeMap<String, Leaders> =
            running.map(|node| (printable(text(node, "name")), Leaders::default())).collect();
        let (queues, _) = self.pages(&["queues"], "columns=node,leader,type,slave_nodes").await?;
        for queue in &queues {
            let leader = queue["leader"].as_str().unwrap_or(text(queue, "node"));
            let Some(leaders) = spread.get_mut(leader) else { continue };
            let is_mirrored = queue["slave_nodes"].as_array().is_some_and(|all| !all.is_empty());
            match queue["type"] != "classic" || is_mirrored {
                true => leaders.replicated += 1,
                false => leaders.fixed += 1,
            }
        }
        Ok(spread)
    }

    /// The messages in all its queues, from statistics that are up to ten seconds old.
    pub async fn messages(&self) -> Result<Option<u64>, Trouble> {
        let overview: Value = self.get(&["overview"], "columns=queue_totals").await?;
        Ok(overview["queue_totals"]["messages"].as_u64())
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
