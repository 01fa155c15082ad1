//! Calls a RocketMQ cluster's brokers, with the keys that the state holds for the cluster.

use std::collections::BTreeMap;

use futures::future::join_all;
use tandem_core::base::BrokerName;
use tandem_core::fleet::Cluster;
use tandem_core::scaling::{BrokerContents, Inventories, Inventory, ProvisionStep};
use tandem_rocketmq::{Broker, BrokerAccess, RemotingError};

use crate::node::Node;

impl Node {
    /// Returns how to reach the broker at `address`, or `None` if this node cannot unseal the cluster's
    /// secret key.
    pub(crate) fn rocketmq_access(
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

    pub(crate) async fn connect_rocketmq_at(
        &self,
        cluster: &Cluster,
        name: &BrokerName,
        address: &str,
    ) -> Result<Broker, RemotingError> {
        let access = self.rocketmq_access(cluster, name, address);
        Broker::open(&access.ok_or_else(|| {
            RemotingError::Refused("this node cannot unseal the cluster's secret key".into())
        })?)
        .await
    }

    pub(crate) async fn connect_rocketmq(
        &self,
        cluster: &Cluster,
        name: &BrokerName,
    ) -> Result<Broker, RemotingError> {
        self.connect_rocketmq_at(
            cluster,
            name,
            cluster.registry.brokers().get(name).map_or("", |registered| &registered.master),
        )
        .await
    }

    /// Returns the inventory of each broker that is not retired and that answers.
    pub(crate) async fn inventories(&self, cluster: &Cluster) -> Inventories {
        let masters = cluster
            .registry
            .live()
            .map(|(name, registered)| (name.clone(), registered.master.clone()));
        self.inventories_at(cluster, masters.collect()).await
    }

    pub(crate) async fn inventories_at(
        &self,
        cluster: &Cluster,
        masters: BTreeMap<BrokerName, String>,
    ) -> Inventories {
        let all = masters.into_iter().map(|(name, address)| async move {
            let inventory = self
                .connect_rocketmq_at(cluster, &name, &address)
                .await
                .ok()?
                .inventory()
                .await
                .ok()?;
            Some((name, inventory))
        });
        join_all(all).await.into_iter().flatten().collect()
    }

    pub(crate) async fn provision(
        &self,
        cluster: &Cluster,
        name: &BrokerName,
        steps: &[ProvisionStep],
    ) -> Result<(), RemotingError> {
        let broker = self.connect_rocketmq(cluster, name).await?;
        for step in steps {
            metrics::counter!("tandem_broker_writes_total").increment(1);
            broker.apply_step(step).await?;
        }
        Ok(())
    }

    /// Returns how many messages wait for consumers on the cluster, or `None` if any broker does not answer.
    pub(crate) async fn rocketmq_lag(&self, cluster: &Cluster) -> Option<u64> {
        let all = cluster.brokers().map(|name| async move {
            self.connect_rocketmq(cluster, name).await?.contents().await
        });
        let lag = |contents: BrokerContents| -> u64 {
            contents
                .remainders(&[])
                .iter()
                .filter(|remainder| remainder.is_lag)
                .map(|remainder| remainder.count)
                .sum()
        };
        join_all(all).await.into_iter().map(|contents| contents.ok().map(lag)).sum()
    }
}

/// Returns the inventories of all brokers but `name`.
pub(crate) fn others<'a>(inventories: &'a Inventories, name: &BrokerName) -> Vec<&'a Inventory> {
    inventories.iter().filter(|(other, _)| *other != name).map(|(_, inventory)| inventory).collect()
}
