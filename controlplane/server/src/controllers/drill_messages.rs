//! Sends and reads a drill's messages, on either kind of cluster.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tandem_core::base::{BrokerName, ClusterName};
use tandem_core::failover::ClusterTarget;
use tandem_core::fleet::Cluster;
use tandem_core::objects::DRILL_QUEUE;
use tandem_rabbitmq::MessageClient;
use tandem_rocketmq::{Broker, DrillReader, RemotingError};
use tokio::time::sleep;

use crate::node::Node;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// A cluster, and the brokers of it that a drill publishes to.
#[derive(PartialEq)]
pub(super) struct Destination {
    pub(super) cluster: ClusterName,
    brokers: Brokers,
}

#[derive(PartialEq)]
enum Brokers {
    /// Any one broker reaches the drill's queue.
    Rabbitmq(tandem_rabbitmq::BrokerAccess),
    /// Each broker stores its own messages, so each is tried.
    Rocketmq(Vec<tandem_rocketmq::BrokerAccess>),
}

pub(super) enum Sender {
    Rabbitmq(Box<MessageClient>),
    Rocketmq(VecDeque<Broker>),
}

impl Destination {
    pub(super) fn of(node: &Node, cluster: &Cluster, target: &ClusterTarget) -> Option<Self> {
        let brokers = if cluster.is_rocketmq() {
            let access = |name| {
                node.rocketmq_access(cluster, name, &cluster.registry.brokers().get(name)?.master)
            };
            Brokers::Rocketmq(target.brokers.iter().map(access).collect::<Option<_>>()?)
        } else {
            let broker =
                cluster.spec.brokers.iter().find(|it| target.endpoints.contains(&it.amqp))?;
            Brokers::Rabbitmq(node.rabbitmq_access(cluster, broker)?)
        };
        Some(Self { cluster: target.cluster.clone(), brokers })
    }

    pub(super) async fn connect(&self) -> Result<Sender, String> {
        Ok(match &self.brokers {
            Brokers::Rabbitmq(access) => {
                Sender::Rabbitmq(Box::new(MessageClient::sender(access).await?))
            }
            Brokers::Rocketmq(all) => {
                let brokers = try_join_all(all.iter().map(Broker::open)).await;
                Sender::Rocketmq(brokers.map_err(|error| error.to_string())?.into())
            }
        })
    }
}

impl Sender {
    /// Sends one message, and returns once it is confirmed.
    pub(super) async fn send(&mut self, body: &str) -> Result<(), String> {
        match self {
            Self::Rabbitmq(client) => {
                let is_routed = client.send("", DRILL_QUEUE, body).await?;
                is_routed.then_some(()).ok_or_else(|| format!("{DRILL_QUEUE} is missing"))
            }
            Self::Rocketmq(brokers) => {
                let broker = brokers.pop_front().ok_or("no broker takes writes")?;
                broker.send_drill_message(body).await.map_err(|error| error.to_string())?;
                brokers.push_back(broker);
                Ok(())
            }
        }
    }
}

/// Reads a drill's messages from `cluster` until it is dropped. `on_state` is told whether reading works, first when
/// a message that is sent from then on would be read.
pub(super) async fn read(
    node: &Node,
    cluster: &ClusterName,
    on_state: impl Fn(Result<(), String>),
    on_message: impl Fn(&str),
) {
    let stored = node.store.state().fleet().clusters().get(cluster).cloned();
    if let Some(cluster) = stored.filter(Cluster::is_rocketmq) {
        return read_rocketmq(node, &cluster, on_state, on_message).await;
    }
    for attempt in 0.. {
        let accesses = node.rabbitmq_accesses_of(cluster);
        let reading = async {
            let access = accesses.iter().cycle().nth(attempt).ok_or("it is not watched")?;
            let mut client = MessageClient::receiver(access, DRILL_QUEUE, true).await?;
            on_state(Ok(()));
            loop {
                on_message(&client.receive().await?);
            }
        };
        on_state(reading.await);
        sleep(RETRY_INTERVAL).await;
    }
}

async fn read_rocketmq(
    node: &Node,
    cluster: &Cluster,
    on_state: impl Fn(Result<(), String>),
    on_message: impl Fn(&str),
) {
    let names: Vec<&BrokerName> = cluster.brokers().collect();
    let states = Mutex::new(BTreeMap::new());
    let record = |name: &BrokerName, state: Result<(), String>| {
        let mut states = states.lock();
        states.insert(name.clone(), state);
        if states.len() == names.len() {
            on_state(states.values().cloned().collect());
        }
    };
    let (record, on_message) = (&record, &on_message);
    let read_one = |name: BrokerName| async move {
        let mut reader = DrillReader::default();
        loop {
            let Err::<Infallible, RemotingError>(error) = async {
                let broker = node.connect_rocketmq(cluster, &name).await?;
                loop {
                    reader.read(&broker).await?.iter().for_each(|body| on_message(body));
                    record(&name, Ok(()));
                }
            }
            .await;
            record(&name, Err(format!("{name}: {error}")));
            sleep(RETRY_INTERVAL).await;
        }
    };
    let readers: Vec<_> = names.iter().map(|name| read_one((*name).clone())).collect();
    join_all(readers).await;
}
