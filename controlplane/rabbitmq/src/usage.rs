//! Reads a cluster's clients, message counts, queue leaders and load.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use tandem_core::health::Load;
use tandem_core::moves::{Consumer, QueueUse, Usage};
use tandem_core::objects::{Key, Kind};
use tandem_core::planning::LeaderCounts;
use tandem_core::topology::{ClientConnection, Inspection};
use tandem_names::ConnectionKind;

use crate::management_client::{ManagementClient, ManagementError, text};
use crate::printable;

/// The query that makes queues count their messages at once. The statistics may be off, or up to two long
/// intervals old.
pub(crate) const LIVE_COUNTS: &str =
    "disable_stats=true&enable_queue_totals=true&columns=name,type,state,messages";

/// Returns a queue's ready and unacknowledged messages, or `None` if the count is unknown. A quorum queue
/// without a leader wrongly shows zero, and a stream shows no count.
pub(crate) fn live_count(queue: &Value) -> Option<u64> {
    queue["messages"]
        .as_u64()
        .filter(|_| ["running", "idle", "flow"].contains(&text(queue, "state")))
}

fn has_rates(overview: &Value) -> bool {
    overview["disable_stats"] != true && overview["rates_mode"] != "none"
}

impl ManagementClient {
    /// Returns the name of the RabbitMQ node that answers.
    pub async fn node(&self) -> Result<String, ManagementError> {
        Ok(printable(text(&self.get(&["overview"], "columns=node").await?, "node")))
    }

    /// Returns the cluster's members, feature flags and connections.
    pub async fn inspect(&self) -> Result<Inspection, ManagementError> {
        let nodes: Vec<Value> = self.get(&["nodes"], "columns=name").await?;
        let members = nodes.iter().map(|node| printable(text(node, "name"))).collect();
        let flags = self.optional_list(&["feature-flags"], "columns=name,state").await?;
        let flags = flags.iter().map(|it| (printable(text(it, "name")), it["state"] == "enabled"));
        let (feature_flags, clients) = (flags.collect(), self.clients().await?);
        let consumers = self.optional_list(&["consumers"], "columns=queue,exclusive").await?;
        let exclusive =
            consumers.iter().filter(|it| it["exclusive"] == true).map(|it| &it["queue"]);
        let exclusively_read = exclusive
            .map(|it| Key::new(Kind::Queue, text(it, "vhost"), text(it, "name")))
            .collect();
        let columns = "columns=global_prefetch_count,connection_details.name";
        let channels = self.optional_list(&["channels"], columns).await?;
        let shared = channels.iter().filter(|it| it["global_prefetch_count"].as_u64() > Some(0));
        let with_shared_prefetch =
            shared.map(|it| text(&it["connection_details"], "name").to_owned()).collect();
        let brokers = Vec::new();
        Ok(Inspection {
            members,
            brokers,
            clients,
            feature_flags,
            exclusively_read,
            with_shared_prefetch,
        })
    }

    /// Returns the cluster's connections. A new one may take one statistics interval to be listed.
    pub async fn clients(&self) -> Result<Vec<ClientConnection>, ManagementError> {
        let properties = "client_properties.connection_name";
        self.list_clients(&format!(
            "columns=name,vhost,user,peer_host,protocol,channels,{properties}"
        ))
        .await
    }

    /// Like [`Self::clients`], but includes connections that are not in the statistics yet, whose client
    /// names are unknown.
    pub(crate) async fn all_clients(&self) -> Result<Vec<ClientConnection>, ManagementError> {
        let open = self.list_clients("disable_stats=true").await?;
        let described = self.clients().await?.into_iter();
        let mut described: BTreeMap<String, ClientConnection> =
            described.map(|it| (it.connection.clone(), it)).collect();
        Ok(open.into_iter().map(|it| described.remove(&it.connection).unwrap_or(it)).collect())
    }

    async fn list_clients(&self, query: &str) -> Result<Vec<ClientConnection>, ManagementError> {
        let connections = self.pages(&["connections"], query).await?;
        // Leave out plugins, which connect directly from inside the broker.
        let outside = connections.iter().filter(|client| {
            !text(client, "protocol").starts_with("Direct")
                && !text(client, "name").starts_with('<')
        });
        let clients = outside.map(|client| {
            // Without statistics, the peer's host is only in the connection's name: "HOST:PORT -> HOST:PORT".
            let peer = text(client, "name").split(' ').next().and_then(|it| it.rsplit_once(':'));
            let own_name = text(&client["client_properties"], "connection_name");
            ClientConnection {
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

    /// Returns how many messages each queue of `vhosts` holds, where that is known.
    pub async fn message_counts(
        &self,
        vhosts: &BTreeSet<String>,
    ) -> Result<BTreeMap<Key, Option<u64>>, ManagementError> {
        let mut counts = BTreeMap::new();
        for vhost in vhosts {
            let queues: Vec<Value> = match self.get(&["queues", vhost], LIVE_COUNTS).await {
                Err(error) if error.is_not_found() => continue,
                queues => queues?,
            };
            let key = |queue: &Value| Key::new(Kind::Queue, vhost, text(queue, "name"));
            counts.extend(queues.iter().map(|queue| (key(queue), live_count(queue))));
        }
        Ok(counts)
    }

    /// Returns the queues of `vhost`, with its clients and consumers.
    pub async fn usage(&self, vhost: &str) -> Result<Usage, ManagementError> {
        let queues: Vec<Value> = self.get(&["queues", vhost], LIVE_COUNTS).await?;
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

    async fn add_statistics(&self, vhost: &str, usage: &mut Usage) -> Result<(), ManagementError> {
        // The byte count of the oldest probe connection changes whenever the statistics are refreshed. Read
        // it first, so that the other statistics are at least as new.
        let columns = "columns=connected_at,recv_oct,client_properties.connection_name";
        let connections = self.pages(&["connections"], columns).await?;
        let probes = connections.iter().filter(|connection| {
            ConnectionKind::of(text(&connection["client_properties"], "connection_name"))
                == Some(ConnectionKind::Node)
        });
        let oldest = probes.min_by_key(|connection| connection["connected_at"].as_u64());
        usage.refresh =
            oldest.map(|connection| connection["recv_oct"].as_u64().unwrap_or_default());

        let queues =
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
        let by_name: BTreeMap<&str, &ClientConnection> =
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

    /// Returns how many queues each running broker leads.
    pub async fn leaders(&self) -> Result<BTreeMap<String, LeaderCounts>, ManagementError> {
        let nodes: Vec<Value> = self.get(&["nodes"], "columns=name,running").await?;
        let running = nodes.iter().filter(|node| node["running"] == true);
        let mut spread: BTreeMap<String, LeaderCounts> =
            running.map(|node| (printable(text(node, "name")), LeaderCounts::default())).collect();
        let queues = self.pages(&["queues"], "columns=node,leader,type,slave_nodes").await?;
        for queue in &queues {
            let leader = queue["leader"].as_str().unwrap_or(text(queue, "node"));
            let Some(leaders) = spread.get_mut(leader) else { continue };
            let is_mirrored = queue["slave_nodes"].as_array().is_some_and(|all| !all.is_empty());
            match queue["type"] != "classic" || is_mirrored {
                true => leaders.replicated += 1,
                false => leaders.unreplicated += 1,
            }
        }
        Ok(spread)
    }

    /// Returns how many messages a second are published in `vhosts`, if the brokers measure that.
    pub async fn publish_rate(
        &self,
        vhosts: &BTreeSet<String>,
    ) -> Result<Option<u64>, ManagementError> {
        let (overview, all): (Value, Vec<Value>) = tokio::try_join!(
            self.get(&["overview"], "columns=disable_stats,rates_mode"),
            self.get(&["vhosts"], "columns=name,message_stats.publish_details.rate")
        )?;
        let own = all.iter().filter(|it| vhosts.contains(text(it, "name")));
        let rate: f64 =
            own.filter_map(|it| it["message_stats"]["publish_details"]["rate"].as_f64()).sum();
        Ok(has_rates(&overview).then_some(rate.round() as u64))
    }

    /// Returns the cluster's load, from statistics that are up to ten seconds old.
    pub async fn load(&self) -> Result<Load, ManagementError> {
        let (overview, nodes): (Value, Vec<Value>) = tokio::try_join!(
            self.get(&["overview"], "columns=message_stats,object_totals,disable_stats,rates_mode"),
            self.get(&["nodes"], "columns=fd_total,fd_used")
        )?;
        let spare = |node: &Value| {
            Some(node["fd_total"].as_u64()?.saturating_sub(node["fd_used"].as_u64()?))
        };
        let rate = overview["message_stats"]["publish_details"]["rate"].as_f64();
        Ok(Load {
            messages_per_second: has_rates(&overview).then_some(rate.unwrap_or_default() as u64),
            queues: overview["object_totals"]["queues"].as_u64().unwrap_or_default(),
            connections: overview["object_totals"]["connections"].as_u64().unwrap_or_default(),
            spare_descriptors: nodes.iter().filter_map(spare).reduce(u64::saturating_add),
        })
    }
}
