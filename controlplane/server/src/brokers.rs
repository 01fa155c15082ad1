//! Reaches a cluster's brokers, with the password that the state holds for it.

use std::time::Duration;

use base64::Engine;
use futures::future::join_all;
use ring::hmac;
use tandem_core::detach::Cleanup;
use tandem_core::fleet::{BrokerSpec, Federation};
use tandem_core::names::{ClusterName, PairName};
use tandem_core::state::{Cluster, State};
use tandem_core::topology::{Brief, LINK, LinkLogin, Survey};
use tandem_core::verdict::BrokerState;
use tandem_proto::v1::ListEdgesRequest;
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
            is_only_address: cluster.spec.brokers.len() == 1,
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
    pub(crate) fn link_logins(
        &self,
        pair: &PairName,
    ) -> Option<impl Fn(&str) -> LinkLogin + use<>> {
        let root = self.config.seal_key.as_ref()?.derive(&format!("link users of {pair}"))?;
        let root = hmac::Key::new(hmac::HMAC_SHA256, &root);
        Some(move |vhost: &str| {
            let secret = hmac::sign(&root, vhost.as_bytes());
            let (salt, password) = (&secret.as_ref()[..4], hex::encode(&secret.as_ref()[4..]));
            let hash = crate::keys::salted(salt, &password);
            // A vhost's name may be too long for a user's, or hold what a URL cannot.
            let user = format!("{LINK}.{}", hex::encode(&sha256(vhost.as_bytes())[..10]));
            LinkLogin { user, password, hash: base64::prelude::BASE64_STANDARD.encode(hash) }
        })
    }

    /// One survey for each of the pair's clusters, with the API that gave it. It also gives `brief`
    /// its edges.
    pub(crate) async fn survey(
        &self,
        brief: &mut Brief,
    ) -> (Vec<Result<Survey, String>>, Vec<Option<Api>>) {
        let (surveys, apis): (Vec<_>, _) = self.survey_clusters(brief).await.into_iter().unzip();
        if brief.needs_edges(&surveys) {
            let request =
                ListEdgesRequest { pair: brief.pair.name.to_string(), ..Default::default() };
            let edges = self.edges(&request).await.into_iter().filter(|edge| edge.connected);
            brief.edges = edges.map(|edge| (edge.name, edge.version)).collect();
        }
        (surveys, apis)
    }

    /// One survey of all the vhosts of each cluster of `cleanup`, with the API that gave it.
    pub(crate) async fn survey_whole(
        &self,
        cleanup: &Cleanup,
    ) -> (Vec<Result<Survey, String>>, Vec<Option<Api>>) {
        let survey = async |api: Api| match api.survey_where(|_| true).await {
            // A user that may only probe has made nothing else.
            Err(Trouble::Denied(_)) => {
                Ok((Survey { objects: api.own_queues().await?, ..Survey::default() }, api))
            }
            surveyed => Ok((surveyed?, api)),
        };
        let asked = cleanup.clusters.iter().map(|cluster| ask(self.accesses(cluster), survey));
        join_all(asked).await.into_iter().map(split).unzip()
    }

    async fn survey_clusters(&self, brief: &Brief) -> Vec<(Result<Survey, String>, Option<Api>)> {
        let links = if brief.pair.is_linked() { brief.pair.federation } else { Federation::None };
        let survey = async |cluster: &Cluster| {
            if let Some(cause) = brief.out_of_reach(cluster) {
                return (Err(cause), None);
            }
            let surveyed = ask(self.accesses(cluster), async |api: Api| {
                let mut survey = api.survey(&brief.vhosts).await?;
                api.survey_use(&brief.vhosts, links, &mut survey).await?;
                Ok((survey, api))
            });
            split(surveyed.await)
        };
        join_all(brief.clusters.iter().map(survey)).await
    }
}

fn split(surveyed: Result<(Survey, Api), Trouble>) -> (Result<Survey, String>, Option<Api>) {
    match surveyed {
        Ok((survey, api)) => (Ok(survey), Some(api)),
        Err(trouble) => (Err(trouble.to_string()), None),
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
