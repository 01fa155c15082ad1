//! Reads which clients use a pair's vhosts. The core decides from that what needs a federation link.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::frame::AMQPFrame;
use amq_protocol::protocol::{AMQPClass, queue};
use serde_json::Value;
use tandem_core::objects::{Key, Kind};
use tandem_core::spec::Federation;
use tandem_core::topology::{ClientConnection, ConsumerCounts, Survey};
use tokio::time::timeout;

use crate::amqp::{Connection, ConnectionError, PUBLISH_CHANNEL};
use crate::management_client::{ManagementClient, ManagementError, text};

/// How long a login and the answer about one queue may take.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// How many queues of one vhost may fail to answer in one pass. Each failure costs a new connection.
const MAX_FAILURES: usize = 5;

impl ManagementClient {
    /// Adds the cluster's clients and consumers to `survey`, if its limits or the kind of federation in
    /// `links` depend on them.
    pub async fn survey_use(
        &self,
        vhosts: &BTreeSet<String>,
        links: Federation,
        survey: &mut Survey,
    ) -> Result<(), ManagementError> {
        // Read the publish counts before the clients, so that the list has each counted publisher that is
        // still connected.
        if links == Federation::Exchange && survey.has_statistics {
            self.read_published(survey).await?;
        }
        let has_limits =
            survey.all(Kind::VhostLimit).chain(survey.all(Kind::UserLimit)).count() > 0;
        if has_limits || links != Federation::None {
            survey.clients = self.clients().await?;
        }
        let used = survey.clients.iter().filter(|client| !client.is_link());
        let used: BTreeSet<String> = used.map(|client| client.vhost.clone()).collect();
        match (links, survey.has_statistics) {
            (Federation::Queue, true) if !used.is_disjoint(vhosts) => {
                self.read_consumers(survey).await?
            }
            (Federation::Queue, false) => {
                for vhost in used.intersection(vhosts) {
                    self.count_consumers(vhost, survey).await;
                }
            }
            _ => {}
        }
        Ok(())
    }

    async fn read_published(&self, survey: &mut Survey) -> Result<(), ManagementError> {
        let columns = "columns=vhost,name,message_stats.publish_in";
        let exchanges = self.pages(&["exchanges"], columns).await?;
        survey.published.extend(exchanges.iter().filter_map(|exchange| {
            let key = Key::new(Kind::Exchange, text(exchange, "vhost"), text(exchange, "name"));
            Some((key, exchange["message_stats"]["publish_in"].as_u64()?))
        }));
        Ok(())
    }

    /// Counts each queue's consumers from the statistics. A plugin's consumers, such as a shovel's, have no
    /// listed connection and are not counted.
    async fn read_consumers(&self, survey: &mut Survey) -> Result<(), ManagementError> {
        let columns = "columns=queue,channel_details.connection_name";
        let consumers: Vec<Value> = self.get(&["consumers"], columns).await?;
        let clients: BTreeMap<&str, &ClientConnection> =
            survey.clients.iter().map(|client| (client.connection.as_str(), client)).collect();
        for consumer in &consumers {
            let connection = text(&consumer["channel_details"], "connection_name");
            let Some(client) = clients.get(connection) else { continue };
            let queue = &consumer["queue"];
            let key = Key::new(Kind::Queue, text(queue, "vhost"), text(queue, "name"));
            let readers = survey.consumers.entry(key).or_default();
            readers.direct += u32::from(client.is_direct());
            readers.edges += u32::from(client.is_edge());
        }
        Ok(())
    }

    /// Counts each queue's consumers with a passive declare, the only way without statistics. A passive
    /// declare counts as a use of the queue, so queues that expire when idle are skipped.
    async fn count_consumers(&self, vhost: &str, survey: &mut Survey) {
        let queues = survey.all(Kind::Queue).filter(|(key, settings)| {
            let is_stream = settings["arguments"]["x-queue-type"] == "stream";
            key.vhost == vhost && !is_stream && !survey.expiring_queues.contains(key)
        });
        let queues: Vec<Key> = queues.map(|(key, _)| key.clone()).collect();
        let (mut connection, mut failures) = (None, 0);
        for key in queues {
            match timeout(ANSWER_LIMIT, self.declare_passively(&key, &mut connection)).await {
                Ok(Ok(queue::DeclareOk { consumer_count: unknown, .. })) => {
                    _ = survey
                        .consumers
                        .insert(key, ConsumerCounts { unknown, ..ConsumerCounts::default() })
                }
                _ if failures == MAX_FAILURES => {
                    survey.uncounted.insert(vhost.to_owned());
                    return;
                }
                _ => (connection, failures) = (None, failures + 1),
            }
        }
        if let Some(connection) = connection {
            let _ = timeout(ANSWER_LIMIT, connection.close()).await;
        }
    }

    /// Returns how many messages each of `queues` holds, where that is known. The API's count of a quorum queue is up to
    /// 5 s old, so with `asks_queues` one that it shows as empty is asked for its ready messages too.
    pub async fn recent_counts(
        &self,
        queues: &BTreeSet<&Key>,
        asks_queues: bool,
    ) -> Result<BTreeMap<Key, Option<u64>>, ManagementError> {
        let mut counts =
            self.message_counts(&queues.iter().map(|key| key.vhost.clone()).collect()).await?;
        counts.retain(|key, _| queues.contains(key));
        let mut connections = BTreeMap::new();
        for (key, count) in counts.iter_mut().filter(|(_, count)| asks_queues && **count == Some(0))
        {
            let slot = connections.entry(&key.vhost).or_default();
            let found = timeout(ANSWER_LIMIT, self.declare_passively(key, slot)).await;
            *count = found.ok().and_then(Result::ok).map(|it| it.message_count.into());
            slot.take_if(|_| count.is_none());
        }
        for connection in connections.into_values().flatten() {
            let _ = timeout(ANSWER_LIMIT, connection.close()).await;
        }
        Ok(counts)
    }

    async fn declare_passively(
        &self,
        key: &Key,
        slot: &mut Option<Connection>,
    ) -> Result<queue::DeclareOk, ConnectionError> {
        let connection = match slot {
            Some(connection) => connection,
            None => {
                let tls = self.access.tls().await.map_err(ConnectionError::Misconfigured)?;
                slot.insert(Connection::open(&self.access, &key.vhost, &tls).await?)
            }
        };
        let declare =
            queue::Declare { queue: key.name.as_str().into(), passive: true, ..Default::default() };
        let declare = AMQPClass::Queue(queue::AMQPMethod::Declare(declare));
        connection.send(&[AMQPFrame::Method(PUBLISH_CHANNEL, declare)]).await?;
        loop {
            if let Some(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok))) =
                connection.receive().await?
            {
                return Ok(ok);
            }
        }
    }
}
