//! Reaches a cluster's brokers, with the password that the state holds for it.

use std::time::Duration;

use base64::Engine;
use futures::future::join_all;
use tandem_core::fleet::BrokerSpec;
use tandem_core::names::{ClusterName, PairName};
use tandem_core::state::{Cluster, State};
use tandem_core::topology::{Brief, LinkLogin, Survey};
use tandem_core::verdict::BrokerState;
use tandem_rabbitmq::{Api, BrokerAccess, Trouble};

use crate::api::auth::sha256;
use crate::node::Node;

/// How long one call to a management API may take. Listing 10,000 bindings takes a second or two.
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

impl Node {
    /// `None` if this node cannot open the cluster's password.
    pub(crate) fn access(&self, cluster: &Cluster, broker: &BrokerSpec) -> Option<BrokerAccess> {
        Some(BrokerAccess {
            node: self.me().name.clone(),
            amqp: broker.amqp.clone(),
            management: broker.management.clone(),
            username: cluster.spec.username.clone(),
            password: self.config.seal_key.as_ref()?.open(&cluster.spec.name, &cluster.password)?,
            vhost: cluster.spec.probe_vhost.clone(),
            ca_pem: cluster.spec.ca_pem.clone(),
            cluster_size: cluster.spec.brokers.len(),
            needs_federation: false,
        })
    }

    /// The same for each of its brokers, those that confirm first.
    pub(crate) fn accesses(&self, cluster: &Cluster) -> Vec<BrokerAccess> {
        let verdict = cluster.verdict(&self.me().site.as_str().into());
        let mut brokers: Vec<&BrokerSpec> = cluster.spec.brokers.iter().collect();
        brokers.sort_by_key(|broker| verdict.broker(&broker.name) != BrokerState::Confirming);
        brokers.into_iter().filter_map(|broker| self.access(cluster, broker)).collect()
    }

    /// The same, for a cluster as it is stored now.
    pub(crate) fn accesses_of(&self, cluster: &ClusterName) -> Vec<BrokerAccess> {
        let state = self.store.state();
        state.clusters.get(cluster).map(|cluster| self.accesses(cluster)).unwrap_or_default()
    }

    /// Derived from the seal key, so that every node has it and no store does.
    pub(crate) fn link_login(&self, pair: &PairName) -> Option<LinkLogin> {
        let secret = self.config.seal_key.as_ref()?.derive(&format!("link user of {pair}"))?;
        let secret = sha256(&secret);
        let (salt, password) = (&secret[..4], hex::encode(&secret[4..]));
        let hash = [salt, &sha256(&[salt, password.as_bytes()].concat())].concat();
        Some(LinkLogin { password, hash: base64::prelude::BASE64_STANDARD.encode(hash) })
    }

    /// One survey for each of the pair's clusters, with the API that gave it.
    pub(crate) async fn survey(
        &self,
        brief: &Brief,
    ) -> (Vec<Result<Survey, String>>, Vec<Option<Api>>) {
        let survey = async |cluster: &Cluster| {
            let surveyed = match brief.out_of_reach(cluster) {
                Some(cause) => Err(cause),
                None => ask(self.accesses(cluster), async |api: Api| {
                    Ok((api.survey(&brief.vhosts).await?, api))
                })
                .await
                .map_err(|trouble| trouble.to_string()),
            };
            let api = surveyed.as_ref().ok().map(|(_, api)| api.clone());
            (surveyed.map(|(survey, _)| survey), api)
        };
        join_all(brief.clusters.iter().map(survey)).await.into_iter().unzip()
    }
}

/// Those of `clusters` that are worth waiting for.
pub(crate) fn reachable(state: &State, mut clusters: Vec<ClusterName>) -> Vec<ClusterName> {
    clusters.retain(|name| state.clusters.get(name).is_some_and(|cluster| !cluster.is_down()));
    clusters
}

/// Asks the management API of each broker in turn, until one answers.
pub(crate) async fn ask<T, F: Future<Output = Result<T, Trouble>>>(
    accesses: Vec<BrokerAccess>,
    question: impl Fn(Api) -> F,
) -> Result<T, Trouble> {
    let mut trouble = Trouble::Closed("this node does not have its password".into());
    for access in accesses {
        match question(Api::new(&access, ANSWER_LIMIT).await?).await {
            Err(next @ (Trouble::Closed(_) | Trouble::Failing(_))) => trouble = next,
            answer => return answer,
        }
    }
    Err(trouble)
}
