//! Queries to a name server, which needs no access key.

use std::collections::BTreeMap;

use tandem_core::base::BrokerName;
use tandem_core::scaling::DiscoveredBroker;
use tandem_remoting::code::{self, reply};
use tandem_remoting::{Command, WRITE, json, read_route};

use crate::client::{Client, parse, printable, table};
use crate::{RemotingError, Transport};

/// Returns the brokers whose `brokerClusterName` is `cluster`, or all brokers if `cluster` is empty.
pub async fn list_brokers(
    name_server: &str,
    transport: &Transport,
    cluster: &str,
) -> Result<BTreeMap<BrokerName, DiscoveredBroker>, RemotingError> {
    let request = Command::request(code::CLUSTERS);
    let body =
        parse(&Client::open_and_call((name_server, transport), None, request, &[]).await?.1)?;
    let brokers = table(&body, "brokerAddrTable")?
        .filter(|(_, broker)| cluster.is_empty() || broker["cluster"] == cluster);
    let found = brokers.map(|(name, broker)| {
        let addresses = json::members(&broker["brokerAddrs"])
            .filter_map(|(id, address)| Some((id, printable(address.as_str()?))));
        let mut addresses: BTreeMap<&String, String> = addresses.collect();
        let master = addresses.remove(&"0".to_owned());
        (
            name.as_str().into(),
            DiscoveredBroker {
                master,
                slaves: addresses.into_values().collect(),
                ..DiscoveredBroker::default()
            },
        )
    });
    Ok(found.collect())
}

/// Whether the name server's route for `topic` lists `broker` as writable.
pub async fn offers_writes(
    name_server: &str,
    transport: &Transport,
    topic: &str,
    broker: &BrokerName,
) -> Result<bool, RemotingError> {
    let request = Command::request(code::ROUTE).with("topic", topic);
    let (_, answer) =
        Client::open_and_call((name_server, transport), None, request, &[reply::NO_TOPIC]).await?;
    if answer.code == reply::NO_TOPIC {
        return Ok(false);
    }
    let route =
        read_route(&answer.body).map_err(|error| RemotingError::Refused(error.to_string()))?;
    Ok(route.get(broker.as_str()).is_some_and(|queues| queues.perm & WRITE != 0))
}
