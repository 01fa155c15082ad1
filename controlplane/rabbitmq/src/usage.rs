//! What a cluster holds and carries, and who uses it.

use std::collections::BTreeMap;

use serde_json::Value;
use tandem_core::balance::Leaders;
use tandem_core::load::Load;
use tandem_core::moves::{Consumer, QueueUse, Usage};
use tandem_core::topology::{Client, Inspection};

use crate::api::{Api, Trouble, text};
use crate::printable;

/// Has the queues count their messages now. The statistics may be off, or two long intervals old.
pub(crate) const LIVE_COUNTS: &str =
    "disable_stats=true&enable_queue_totals=true&columns=name,type,state,messages";

/// Its messages, ready or unacknowledged. A quorum queue without a leader shows zero, and a stream shows none.
pub(crate) fn live_count(queue: &Value) -> Option<u64> {
    queue["messages"]
        .as_u64()
        .filter(|_| ["running", "idle", "flow"].contains(&text(queue, "state")))
}

impl Api {
    /// The name of the node that answers.
    pub async fn node(&self) -> Result<String, Trouble> {
        Ok(printable(text(&self.get(&["overview"], "columns=node").await?, "node")))
    }

    /// The cluster's members and connections.
    pub async fn inspect(&self) -> Result<Inspection, Trouble> {
        let nodes: Vec<Value> = self.get(&["nodes"], "columns=name").await?;
        let members = nodes.iter().map(|node| printable(text(node, "name"))).collect();
        let flags = self.optional_list(&["feature-flags"], "columns=name,state").await?;
        let flags = flags.iter().map(|it| (printable(text(it, "name")), it["state"] == "enabled"));
        let (feature_flags, clients) = (flags.collect(), self.clients().await?);
        Ok(Inspection { members, brokers: Vec::new(), clients, feature_flags })
    }

    /// The cluster's connections. One may take an interval of the statistics to be listed.
    pub async fn clients(&self) -> Result<Vec<Client>, Trouble> {
        let properties = "client_properties.connection_name";
        self.list_clients(&format!(
            "columns=name,vhost,user,peer_host,protocol,channels,{properties}"
        ))
        .await
    }

    /// The same with those that the statistics do not have yet, whose names are not known.
    pub(crate) async fn all_clients(&self) -> Result<Vec<Client>, Trouble> {
        let open = self.list_clients("disable_stats=true").await?;
        let described = self.clients().await?.into_iter();
        let mut described: BTreeMap<String, Client> =
            described.map(|it| (it.connection.clone(), it)).collect();
        Ok(open.into_iter().map(|it| described.remove(&it.connection).unwrap_or(it)).collect())
    }

    async fn list_clients(&self, query: &str) -> Result<Vec<Client>, Trouble> {
        let (connections, _) = self.pages(&["connections"], query).await?;
        // Plugins connect directly, from inside the broker.
        let outside = connections.iter().filter(|client| {
            !text(client, "protocol").starts_with("Direct")
                && !text(client, "name").starts_with('<')
        });
        let clients = outside.map(|client| {
            // Without statistics, there is only its name: "HOST:PORT -> HOST:PORT".
            let peer = text(client, "name").split(' ').next().and_then(|it| it.rsplit_once(':'));
            let own_name = text(&client["client_properties"], "connection_name");
            Client {
                connection: text(client, "name").to_owned(),
                vhost: text(client, "vhost").to_owned(),
                channels: client["channels"].as_u64().unwrap_or_default(),
                user: text(client, "user").to_owned(),
                host: printable(
                    client["peer_host"].as_str().or(peer.unzip().0).unwrap_or_default(),
                ),
                name: client["protocol"].is_string().then(|| own_name.to_owned()),
            }
        });
        Ok(clients.collect())
    }

    /// The queues of `vhost`, and who uses them.
    pub async fn usage(&self, vhost: &str) -> Result<Usage, Trouble> {
        let (queues, shifted) = self.pages(&["queues", vhost], LIVE_COUNTS).await?;
        if shifted {
            return Err(Trouble::Failing("lists queues that come and go".into()));
        }
        let queues = queues.iter().map(|queue| QueueUse {
            name: text(queue, "name").to_owned(),
            messages: live_count(queue),
            published: 0,
        });
        let overview: Value = self.get(&["overview"], "columns=disable_stats").await?;
        let mut usage = Usage {
            queues: queues.collect(),
            clients: self.all_clients().await?,
            has_statistics: overview["disable_stats"] != true,
            ..Usage::default()
        };
        usage.clients.retain(|client| client.vhost == vhost);
        if usage.has_statistics {
            self.add_statistics(vhost, &mut usage).await?;
        }
        Ok(usage)
    }

    async fn add_statistics(&self, vhost: &str, usage: &mut Usage) -> Result<(), Trouble> {
        // The oldest probe's bytes change with each refresh. They are read first, so that the rest
        // is at least as new.
        let columns = "columns=connected_at,recv_oct,client_properties.connection_name";
        let (connections, _) = self.pages(&["connections"], columns).await?;
        let probes = connections.iter().filter(|connection| {
            text(&connection["client_properties"], "connection_name").starts_with("tandem node")
        });
        let oldest = probes.min_by_key(|connection| connection["connected_at"].as_u64());
        usage.refresh =
            oldest.map(|connection| connection["recv_oct"].as_u64().unwrap_or_default());

        let (queues, _) =
            self.pages(&["queues", vhost], "columns=name,type,messages,message_stats").await?;
        let queues: BTreeMap<&str, &Value> =
            queues.iter().map(|it| (text(it, "name"), it)).collect();
        for queue in &mut usage.queues {
            let Some(stats) = queues.get(queue.name.as_str()) else { continue };
            queue.published = stats["message_stats"]["publish"].as_u64().unwrap_or_default();
            if stats["type"] == "stream" {
                queue.messages = stats["messages"].as_u64();
            }
        }
        let by_name: BTreeMap<&str, &Client> =
            usage.clients.iter().map(|client| (client.connection.as_str(), client)).collect();
        let consumers: Vec<Value> = self.get(&["consumers", vhost], "").await?;
        usage.consumers.extend(consumers.iter().filter_map(|consumer| {
            let client = *by_name.get(text(&consumer["channel_details"], "connection_name"))?;
            Some(Consumer {
                queue: text(&consumer["queue"], "name").to_owned(),
                client: client.clone(),
            })
        }));
        Ok(())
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
            self.get(&["overview"], "columns=message_stats,object_totals,disable_stats,rates_mode"),
            self.get(&["nodes"], "columns=fd_total,fd_used")
        )?;
        let spare = |node: &Value| {
            Some(node["fd_total"].as_u64()?.saturating_sub(node["fd_used"].as_u64()?))
        };
        let rate = overview["message_stats"]["publish_details"]["rate"].as_f64();
        let has_rates = overview["disable_stats"] != true && overview["rates_mode"] != "none";
        Ok(Load {
            messages_per_second: has_rates.then_some(rate.unwrap_or_default() as u64),
            queues: overview["object_totals"]["queues"].as_u64().unwrap_or_default(),
            connections: overview["object_totals"]["connections"].as_u64().unwrap_or_default(),
            spare_descriptors: nodes.iter().filter_map(spare).reduce(u64::saturating_add),
        })
    }
}
