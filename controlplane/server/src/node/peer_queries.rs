//! Sends queries to the other nodes outside the log, and merges their answers. `store::peer_queries` is the
//! side that answers.

use std::collections::BTreeMap;

use prost::Message;
use tandem_core::base::{AppName, ClusterName, RouteName};
use tandem_proto::v1 as api;

use super::Node;
use crate::store::copies::CopyFigures;
use crate::store::edges::StaleLogins;
use crate::store::peer_queries::{
    ALERT_SENT, ANNOUNCE, BACKLOG, BROKER_PROGRESS, COPIES, EDGES, HOLDS_SEAL_KEY, MOVE_PROGRESS,
    PROXIED_CLIENTS, SHARES, STALE_LOGINS, StaleLoginsList, UNROUTABLE, USAGE, query,
};
use crate::store::proxies::{Announcement, ProxiedClients};

/// Returns the sum of one rate, chosen by `of`, over all `instances`.
pub(crate) fn rate(instances: &[api::Instance], of: fn(&api::UsageReport) -> f64) -> f64 {
    instances.iter().filter_map(|one| one.usage.as_ref()).map(of).fold(0.0, |sum, rate| sum + rate)
}

/// The edges that admit one key.
#[derive(Default)]
pub(crate) struct KeyEdges {
    /// Those that admit a secret which has ended.
    pub(crate) stale: Vec<String>,
    pub(crate) using: Vec<String>,
}

impl Node {
    async fn ask_all<A: Message + Default>(
        &self,
        kind: u8,
        message: &impl Message,
    ) -> impl Iterator<Item = A> {
        let answers = self.consensus.ask_all(query(kind, message)).await;
        answers.into_iter().filter_map(|answer| A::decode(answer).ok())
    }

    /// Returns the edges of every node that answers. An edge that has changed nodes is listed once, as the
    /// node that heard from it last sees it.
    pub(crate) async fn gather_edges(&self, request: &api::ListEdgesRequest) -> Vec<api::Edge> {
        let answers = self.ask_all::<api::ListEdgesResponse>(EDGES, request).await;
        let mut edges: Vec<api::Edge> = answers.flat_map(|answer| answer.edges).collect();
        edges.sort_by_cached_key(|edge| (edge.name.clone(), !edge.connected, edge.silent_ms));
        edges.dedup_by(|one, other| one.name == other.name);
        edges
    }

    /// Returns, for each grant, the edges that use it or have lately used it.
    pub(crate) async fn instances(
        &self,
        request: &api::GetUsageRequest,
    ) -> BTreeMap<(AppName, RouteName), Vec<api::Instance>> {
        let mut grants: BTreeMap<_, Vec<api::Instance>> = BTreeMap::new();
        let answers = self.ask_all::<api::GrantUsage>(USAGE, request).await;
        for instance in answers.flat_map(|answer| answer.instances) {
            let Some(usage) = &instance.usage else { continue };
            let grant = (usage.application.as_str().into(), usage.topic.as_str().into());
            grants.entry(grant).or_default().push(instance);
        }
        for instances in grants.values_mut() {
            instances.sort_by_cached_key(|one| {
                (one.edge.clone(), one.usage.as_ref().is_none_or(|it| it.connections == 0))
            });
            instances.dedup_by(|one, other| one.edge == other.edge);
        }
        grants
    }

    /// Returns, for each grant that has any, how many messages have reached no queue.
    pub(crate) async fn unroutable(&self) -> BTreeMap<(AppName, RouteName), u64> {
        let mut counts = BTreeMap::<_, u64>::new();
        for it in self.ask_all::<api::ReportRequest>(UNROUTABLE, &()).await.flat_map(|it| it.usage)
        {
            let count = counts.entry((it.application.into(), it.topic.into())).or_default();
            *count = count.saturating_add(it.unroutable);
        }
        counts
    }

    /// Returns, by topic key, the edges whose last report shows that they admit it.
    pub(crate) async fn key_edges(&self) -> BTreeMap<String, KeyEdges> {
        let answers = self.ask_all::<StaleLoginsList>(STALE_LOGINS, &()).await;
        let mut edges: Vec<StaleLogins> = answers.flat_map(|answer| answer.edges).collect();
        edges.sort_by_cached_key(|one| (one.edge.clone(), one.silent_ms));
        edges.dedup_by(|one, other| one.edge == other.edge);
        let mut keys = BTreeMap::<String, KeyEdges>::new();
        for StaleLogins { edge, ended, in_use, .. } in edges {
            ended.into_iter().for_each(|key| keys.entry(key).or_default().stale.push(edge.clone()));
            in_use
                .into_iter()
                .for_each(|key| keys.entry(key).or_default().using.push(edge.clone()));
        }
        keys
    }

    /// Asks the leader what each route's move is waiting for.
    pub(crate) async fn move_progress(&self) -> BTreeMap<String, String> {
        let answer = self.consensus.ask_leader(query(MOVE_PROGRESS, &())).await;
        let answer = api::ListMovesResponse::decode(answer.unwrap_or_default()).unwrap_or_default();
        answer.moves.into_iter().map(|one| (one.route, one.waiting_for)).collect()
    }

    /// Asks the leader for the progress of each operation on a broker, by cluster and broker.
    pub(crate) async fn broker_progress(&self) -> BTreeMap<(String, String), api::BrokerProgress> {
        let answer = self.consensus.ask_leader(query(BROKER_PROGRESS, &())).await;
        let answer =
            api::ListBrokersResponse::decode(answer.unwrap_or_default()).unwrap_or_default();
        answer
            .brokers
            .into_iter()
            .filter_map(|one| Some(((one.cluster, one.name), one.progress?)))
            .collect()
    }

    /// Returns the latest figures that any node has read of the queues on `cluster`.
    pub(crate) async fn last_backlog(&self, cluster: &ClusterName) -> api::ClusterBacklog {
        let name = cluster.to_string();
        let answers = self.ask_all::<api::ClusterBacklog>(BACKLOG, &name).await;
        answers.max_by_key(|backlog| backlog.read_unix_ms).unwrap_or_default()
    }

    /// Returns what the nodes know about the copies of the messages on `cluster`.
    pub(crate) async fn copy_figures(&self, cluster: &ClusterName) -> CopyFigures {
        let name = cluster.to_string();
        self.ask_all(COPIES, &name).await.fold(CopyFigures::default(), CopyFigures::merged)
    }

    /// Whether any node says that it has sent the alert with this id.
    pub(crate) async fn any_has_sent(&self, alert: &String) -> bool {
        self.ask_all::<bool>(ALERT_SENT, alert).await.any(|has| has)
    }

    /// Returns the members, apart from witnesses, that do not say that they hold the seal key with this id.
    pub(crate) async fn members_without_seal_key(&self, id: u64) -> Vec<String> {
        let holders = Vec::from_iter(self.ask_all::<String>(HOLDS_SEAL_KEY, &id).await);
        let members = self.consensus.members().await.into_iter().map(|it| it.member);
        members.filter(|it| !it.witness && !holders.contains(&it.name)).map(|it| it.name).collect()
    }

    /// Passes a proxy's announcement to the leader. Returns `None` if no leader answers.
    pub(crate) async fn announce(&self, proxy: &Announcement) -> Option<api::AnnounceResponse> {
        api::AnnounceResponse::decode(self.consensus.ask_leader(query(ANNOUNCE, proxy)).await?).ok()
    }

    /// Asks the leader what the proxies of `cluster` serve. Without an answer, they serve nothing.
    pub(crate) async fn proxied_clients(&self, cluster: &ClusterName) -> ProxiedClients {
        let answer = self.consensus.ask_leader(query(PROXIED_CLIENTS, &cluster.to_string())).await;
        ProxiedClients::decode(answer.unwrap_or_default()).unwrap_or_default()
    }

    /// Passes an edge's claims on rate limits to the leader. Returns `None` if no leader answers.
    pub(crate) async fn claim_shares(
        &self,
        request: &api::ShareRequest,
    ) -> Option<api::ShareResponse> {
        api::ShareResponse::decode(self.consensus.ask_leader(query(SHARES, request)).await?).ok()
    }
}
