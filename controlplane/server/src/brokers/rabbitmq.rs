//! Calls the management API of a RabbitMQ cluster's brokers, with the password that the state holds for it.

use std::cmp::Reverse;
use std::time::Duration;

use base64::Engine;
use futures::future::join_all;
use ring::hmac;
use tandem_core::base::{ClusterName, PairName};
use tandem_core::fleet::{Cleanup, Cluster};
use tandem_core::health::BrokerState;
use tandem_core::objects::{LINK, is_own_queue};
use tandem_core::spec::{BrokerSpec, Federation};
use tandem_core::state::State;
use tandem_core::topology::{LinkLogin, PassInput, Survey};
use tandem_proto::v1::{ClusterBacklog, ListEdgesRequest, QueueBacklog};
use tandem_rabbitmq::{BrokerAccess, ManagementClient, ManagementError};

use crate::crypto::hash::{rabbitmq_password_hash, sha256};
use crate::crypto::seal::SealKey;
use crate::node::Node;
use crate::node::sealing::digest_key;

/// How long one call to a management API may take. Listing 10,000 bindings takes a second or two.
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
/// The most queues of one cluster whose backlog is kept.
const QUEUES_KEPT: usize = 10_000;

impl Node {
    /// Returns how to reach one broker, or `None` if this node cannot unseal the cluster's password.
    pub(crate) fn rabbitmq_access(
        &self,
        cluster: &Cluster,
        broker: &BrokerSpec,
    ) -> Option<BrokerAccess> {
        Some(BrokerAccess {
            node: self.me().name.clone(),
            amqp: broker.amqp.clone(),
            management: broker.management.clone(),
            username: cluster.spec.username.clone(),
            password: self.unseal(&cluster.spec.name, &cluster.password)?,
            vhost: cluster.spec.probe_vhost.clone(),
            ca_pem: cluster.spec.ca_pem.clone(),
            certificate: self.config.broker_certificate.clone(),
            is_only_address: cluster.spec.brokers.len() == 1,
            needs_federation: false,
        })
    }

    /// Returns how to reach each of the cluster's brokers. Those that are confirming publishes come first.
    pub(crate) fn rabbitmq_accesses(&self, cluster: &Cluster) -> Vec<BrokerAccess> {
        let verdict = cluster.verdict(&self.me().site.as_str().into());
        let mut brokers: Vec<&BrokerSpec> = cluster.spec.brokers.iter().collect();
        brokers.sort_by_key(|broker| verdict.broker(&broker.name) != BrokerState::Confirming);
        brokers.into_iter().filter_map(|broker| self.rabbitmq_access(cluster, broker)).collect()
    }

    /// Like [`Self::rabbitmq_accesses`], for the cluster of that name in the current state.
    pub(crate) fn rabbitmq_accesses_of(&self, cluster: &ClusterName) -> Vec<BrokerAccess> {
        let state = self.store.state();
        state
            .fleet()
            .clusters()
            .get(cluster)
            .map(|cluster| self.rabbitmq_accesses(cluster))
            .unwrap_or_default()
    }

    /// Returns the pair's [`link_logins`] under the seal key in use.
    pub(crate) fn link_logins(
        &self,
        pair: &PairName,
    ) -> Option<impl Fn(&str) -> LinkLogin + use<>> {
        link_logins(&self.seal_key()?, pair)
    }

    /// Surveys each cluster of the pair, and returns the surveys with the clients of the brokers that
    /// answered. It also fills in `input.digest_key`, and `input.edges` if the plan will need them.
    pub(crate) async fn survey(
        &self,
        input: &mut PassInput,
    ) -> (Vec<Result<Survey, String>>, Vec<Option<ManagementClient>>) {
        let key = self.seal_keys().and_then(|keys| digest_key(&keys, &self.store.state()));
        input.digest_key = key.and_then(|key| key.first_chunk().copied()).unwrap_or_default();
        let (surveys, apis): (Vec<_>, _) = self.survey_clusters(input).await.into_iter().unzip();
        if input.needs_edges(&surveys) {
            let request =
                ListEdgesRequest { pair: input.pair.name.to_string(), ..Default::default() };
            let edges = self.gather_edges(&request).await.into_iter().filter(|edge| edge.connected);
            input.edges = edges.map(|edge| (edge.name, edge.version)).collect();
        }
        (surveys, apis)
    }

    /// Counts the messages in the users' queues on `cluster`, and keeps the figures for when it is down.
    pub(crate) async fn read_backlog(
        &self,
        cluster: &Cluster,
    ) -> Result<ClusterBacklog, ManagementError> {
        let (name, at) = (&cluster.spec.name, crate::clock::timestamp());
        let vhosts = self.store.state().fleet().vhosts_on(name);
        let count = async |api: ManagementClient| api.message_counts(&vhosts).await;
        let counts = call_any_broker(self.rabbitmq_accesses(cluster), count).await?.into_iter();
        let mut queues: Vec<QueueBacklog> = counts
            .filter(|(key, _)| !is_own_queue(&key.name))
            .map(|(key, messages)| QueueBacklog {
                vhost: key.vhost,
                queue: key.name,
                messages,
                protection: None,
            })
            .collect();
        queues.sort_by_key(|queue| Reverse(queue.messages.unwrap_or(1)));
        let mut backlog = ClusterBacklog {
            cluster: name.to_string(),
            read_unix_ms: Some(at.0),
            messages: queues.iter().filter_map(|queue| queue.messages).fold(0, u64::saturating_add),
            uncounted_queues: queues.iter().filter(|queue| queue.messages.is_none()).count() as u64,
            queues,
            ..Default::default()
        };
        shorten(&mut backlog, QUEUES_KEPT);
        self.store.queue_backlogs.lock().insert(name.clone(), backlog.clone());
        Ok(backlog)
    }

    /// Surveys every vhost of each cluster of `cleanup`, and returns the surveys with the clients of the
    /// brokers that answered.
    pub(crate) async fn survey_all_vhosts(
        &self,
        cleanup: &Cleanup,
    ) -> (Vec<Result<Survey, String>>, Vec<Option<ManagementClient>>) {
        let survey = async |api: ManagementClient| match api.survey_where(|_| true).await {
            // If Tandem's user may only probe, it has created nothing but its own queues.
            Err(ManagementError::Denied(_)) => {
                Ok((Survey { objects: api.own_queues().await?, ..Survey::default() }, api))
            }
            surveyed => Ok((surveyed?, api)),
        };
        let asked = cleanup
            .clusters
            .iter()
            .map(|cluster| call_any_broker(self.rabbitmq_accesses(cluster), survey));
        join_all(asked).await.into_iter().map(split).unzip()
    }

    async fn survey_clusters(
        &self,
        input: &PassInput,
    ) -> Vec<(Result<Survey, String>, Option<ManagementClient>)> {
        let links = match input.pair.has_monitored_links() {
            // The consumers of protected queues are read like those of queues that may need a link.
            _ if !input.protection.is_empty() && input.pair.federation != Federation::Exchange => {
                Federation::Queue
            }
            true => input.pair.federation,
            false => Federation::None,
        };
        let counted = input.vhosts_to_count();
        let survey = async |cluster: &Cluster| {
            if let Some(cause) = input.reason_to_skip(cluster) {
                return (Err(cause), None);
            }
            let surveyed =
                call_any_broker(self.rabbitmq_accesses(cluster), async |api: ManagementClient| {
                    let mut survey = api.survey(&input.vhosts).await?;
                    api.survey_use(&input.vhosts, links, &mut survey).await?;
                    survey.counts = api.message_counts(&counted).await?;
                    Ok((survey, api))
                });
            split(surveyed.await)
        };
        join_all(input.clusters.iter().map(survey)).await
    }
}

/// Returns a function from a vhost to the login of the pair's links in it. The logins are derived from
/// the seal key, so every node can compute them and none is stored.
pub(crate) fn link_logins(
    key: &SealKey,
    pair: &PairName,
) -> Option<impl Fn(&str) -> LinkLogin + use<>> {
    let root = hmac::Key::new(hmac::HMAC_SHA256, &key.derive(&format!("link users of {pair}"))?);
    Some(move |vhost: &str| {
        let secret = hmac::sign(&root, vhost.as_bytes());
        let (salt, password) = (&secret.as_ref()[..4], hex::encode(&secret.as_ref()[4..]));
        let hash = rabbitmq_password_hash(salt, &password);
        // A vhost's name may be too long for a user's, or hold what a URL cannot.
        let user = format!("{LINK}.{}", hex::encode(&sha256(vhost.as_bytes())[..10]));
        LinkLogin { user, password, hash: base64::prelude::BASE64_STANDARD.encode(hash) }
    })
}

/// Leaves all but the first `most` queues out of `backlog`.
pub(crate) fn shorten(backlog: &mut ClusterBacklog, most: usize) {
    backlog.unlisted_queues += backlog.queues.len().saturating_sub(most) as u64;
    backlog.queues.truncate(most);
}

fn split(
    surveyed: Result<(Survey, ManagementClient), ManagementError>,
) -> (Result<Survey, String>, Option<ManagementClient>) {
    match surveyed {
        Ok((survey, api)) => (Ok(survey), Some(api)),
        Err(error) => (Err(error.to_string()), None),
    }
}

/// Returns `clusters` without those that are down, and so are not worth waiting for.
pub(crate) fn reachable(state: &State, mut clusters: Vec<ClusterName>) -> Vec<ClusterName> {
    clusters.retain(|name| {
        state.fleet().clusters().get(name).is_some_and(|cluster| !cluster.is_down())
    });
    clusters
}

/// Makes `call` on the management API of each broker in turn, until one answers.
pub(crate) async fn call_any_broker<T, F: Future<Output = Result<T, ManagementError>>>(
    accesses: Vec<BrokerAccess>,
    call: impl Fn(ManagementClient) -> F,
) -> Result<T, ManagementError> {
    let mut error =
        ManagementError::Closed("this node cannot unseal the cluster's password".into());
    for access in accesses {
        match call(ManagementClient::new(&access, ANSWER_LIMIT).await?).await {
            Err(next @ (ManagementError::Closed(_) | ManagementError::Failing(_))) => error = next,
            answer => return answer,
        }
    }
    Err(error)
}
