//! What a name server knows. It asks for no keys.

use std::collections::BTreeMap;

use tandem_core::names::BrokerName;
use tandem_core::scaling::Found;
use tandem_remoting::code::{self, reply};
use tandem_remoting::{Command, WRITE, json, read_route};

use crate::Trouble;
use crate::server::{Server, printable, table};

/// The brokers with that `brokerClusterName`, or all if it is empty.
pub async fn list_brokers(
    name_server: &str,
    cluster: &str,
) -> Result<BTreeMap<BrokerName, Found>, Trouble> {
    let body =
        Server::open(name_server, None).await?.read(Command::request(code::CLUSTERS), &[]).await?;
    let brokers = table(&body, "brokerAddrTable")?
        .filter(|(_, broker)| cluster.is_empty() || broker["cluster"] == cluster);
    let found = brokers.map(|(name, broker)| {
        let addresses = json::members(&broker["brokerAddrs"])
            .filter_map(|(id, address)| Some((id, printable(address.as_str()?))));
        let mut addresses: BTreeMap<&String, String> = addresses.collect();
        let master = addresses.remove(&"0".to_owned());
        (
            name.as_str().into(),
            Found { master, slaves: addresses.into_values().collect(), ..Found::default() },
        )
    });
    Ok(found.collect())
}

/// Whether its route for `topic` offers `broker` to producers.
pub async fn offers_writes(
    name_server: &str,
    topic: &str,
    broker: &BrokerName,
) -> Result<bool, Trouble> {
    let request = Command::request(code::ROUTE).with("topic", topic);
    let answer = Server::open(name_server, None).await?.call(request, &[reply::NO_TOPIC]).await?;
    if answer.code == reply::NO_TOPIC {
        return Ok(false);
    }
    let route = read_route(&answer.body).map_err(|error| Trouble::Refused(error.to_string()))?;
    Ok(route.get(broker.as_str()).is_some_and(|queues| queues.perm & WRITE != 0))
}
