//! Reaches a RocketMQ cluster's brokers, with the keys that the state holds for it.

use std::collections::BTreeMap;

use futures::future::join_all;
use tandem_core::names::BrokerName;
use tandem_core::scaling::{Holdings, Inventories, Inventory, Provision};
use tandem_core::state::Cluster;
use tandem_rocketmq::{Broker, BrokerAccess, Trouble};

use crate::node::Node;

impl Node {
    /// `None` if this node cannot open the cluster's secret key.
    pub(crate) fn master(
        &self,
        cluster: &Cluster,
        name: &BrokerName,
        address: &str,
    ) -> Option<BrokerAccess> {
        let keys = match cluster.spec.username.clone() {
            none if none.is_empty() => None,
            access_key => Some((
                access_key,
                self.config.seal_key.as_ref()?.open(&cluster.spec.name, &cluster.password)?,
            )),
        };
        Some(BrokerAccess { name: name.clone(), address: address.to_owned(), keys })
    }

    pub(crate) async fn open_at(
        &self,
        cluster: &Cluster,
        name: &BrokerName,
        address: &str,
    ) -> Result<Broker, Trouble> {
        let access = self.master(cluster, name, address);
        Broker::open(
            &access
                .ok_or_else(|| Trouble::Refused("this node does not have its secret key".into()))?,
        )
        .await
    }

    pub(crate) async fn open(
        &self,
        cluster: &Cluster,
        name: &BrokerName,
    ) -> Result<Broker, Trouble> {
        self.open_at(
            cluster,
            name,
            cluster.roll.members.get(name).map_or("", |member| &member.master),
        )
        .await
    }

    /// Of those brokers that answer and are not retired.
    pub(crate) async fn inventories(&self, cluster: &Cluster) -> Inventories {
        let masters =
            cluster.roll.live().map(|(name, member)| (name.clone(), member.master.clone()));
        self.inventories_at(cluster, masters.collect()).await
    }

    pub(crate) async fn inventories_at(
        &self,
        cluster: &Cluster,
        masters: BTreeMap<BrokerName, String>,
    ) -> Inventories {
        let all = masters.into_iter().map(|(name, address)| async move {
            let inventory =
                self.open_at(cluster, &name, &address).await.ok()?.inventory().await.ok()?;
            Some((name, inventory))
        });
        join_all(all).await.into_iter().flatten().collect()
    }

    pub(crate) async fn provide(
        &self,
        cluster: &Cluster,
        name: &BrokerName,
        steps: &[Provision],
    ) -> Result<(), Trouble> {
        let broker = self.open(cluster, name).await?;
        for step in steps {
            metrics::counter!("tandem_broker_writes_total").increment(1);
            broker.provide(step).await?;
        }
        Ok(())
    }

    /// The messages that wait for consumers, if every broker answers.
    pub(crate) async fn lag(&self, cluster: &Cluster) -> Option<u64> {
        let all = cluster
            .brokers()
            .map(|name| async move { self.open(cluster, name).await?.holdings().await });
        let lag = |holdings: Holdings| -> u64 {
            holdings
                .remains(&[])
                .iter()
                .filter(|remain| remain.is_lag)
                .map(|remain| remain.count)
                .sum()
        };
        join_all(all).await.into_iter().map(|holdings| holdings.ok().map(lag)).sum()
    }
}

/// Those of the brokers beside `name`.
pub(crate) fn others<'a>(inventories: &'a Inventories, name: &BrokerName) -> Vec<&'a Inventory> {
    inventories.iter().filter(|(other, _)| *other != name).map(|(_, inventory)| inventory).collect()
}
