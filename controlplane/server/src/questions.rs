//! What nodes ask each other outside the log: what their edges report, and what the leader alone
//! knows. A question is a byte for its kind, and then a message.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use tandem_core::apps::Claim;
use tandem_core::names::{AppName, RouteName};
use tandem_proto::v1 as api;

use crate::clock;
use crate::node::Node;
use crate::store::Store;

const EDGES: u8 = 1;
const USAGE: u8 = 2;
const STALE_LOGINS: u8 = 3;
const PROGRESS: u8 = 4;
const SHARES: u8 = 5;
const BROKER_PROGRESS: u8 = 6;
const ALERT_SENT: u8 = 7;

/// The topic keys of which an edge lets in a secret that has ended.
#[derive(Message)]
pub(crate) struct Admission {
    #[prost(string, tag = 1)]
    pub(crate) edge: String,
    #[prost(uint64, tag = 2)]
    pub(crate) silent_ms: u64,
    #[prost(string, repeated, tag = 3)]
    pub(crate) ended: Vec<String>,
}

#[derive(Message)]
struct Admissions {
    #[prost(message, repeated, tag = 1)]
    edges: Vec<Admission>,
}

fn question(kind: u8, message: &impl Message) -> Bytes {
    [vec![kind], message.encode_to_vec()].concat().into()
}

fn reply<Q: Message + Default, A: Message>(
    question: &[u8],
    answer: impl FnOnce(Q) -> A,
) -> Vec<u8> {
    Q::decode(question).map(|question| answer(question).encode_to_vec()).unwrap_or_default()
}

/// One of the rates of all `instances` together.
pub(crate) fn rate(instances: &[api::Instance], of: fn(&api::UsageReport) -> f64) -> f64 {
    instances.iter().filter_map(|one| one.usage.as_ref()).map(of).fold(0.0, |sum, rate| sum + rate)
}

impl Store {
    fn broker_progress(&self) -> api::ListBrokersResponse {
        let progress = self.broker_progress.lock();
        let brokers = progress.iter().map(|((cluster, name), progress)| api::BrokerStatus {
            cluster: cluster.to_string(),
            name: name.to_string(),
            progress: Some(progress.clone()),
            ..Default::default()
        });
        api::ListBrokersResponse { brokers: brokers.collect(), ..Default::default() }
    }

    pub(crate) fn answer_question(&self, question: &[u8]) -> Vec<u8> {
        match question.split_first() {
            Some((&EDGES, body)) => reply(body, |asked| api::ListEdgesResponse {
                edges: self.edges.list(&asked, &self.state()),
                quorum: false,
            }),
            Some((&USAGE, body)) => reply(body, |asked| api::GrantUsage {
                instances: self.edges.instances(&asked),
                ..Default::default()
            }),
            Some((&STALE_LOGINS, body)) => {
                reply(body, |()| Admissions { edges: self.edges.admissions(&self.state()) })
            }
            Some((&PROGRESS, body)) => reply(body, |()| {
                let progress = self.progress.lock();
                let moves = progress.iter().map(|(route, what)| api::Move {
                    route: route.to_string(),
                    waiting_for: what.clone(),
                    ..Default::default()
                });
                api::ListMovesResponse { moves: moves.collect(), ..Default::default() }
            }),
            Some((&BROKER_PROGRESS, body)) => reply(body, |()| self.broker_progress()),
            Some((&ALERT_SENT, body)) => reply(body, |id: String| self.alerts.has_sent(&id)),
            Some((&SHARES, body)) => reply(body, |api::ShareRequest { edge, claims }| {
                // The state is let go of first, since entries cannot be applied while it is read.
                let are_granted: Vec<bool> = {
                    let state = self.state();
                    claims
                        .iter()
                        .map(|it| state.grant(&it.application, &it.topic).is_ok())
                        .collect()
                };
                let (mut shares, now) = (self.shares.lock(), clock::tick());
                let shares = claims.into_iter().zip(are_granted).map(|(claim, is_granted)| {
                    let api::Claim { application, topic, wanted, held } = claim;
                    if !is_granted {
                        return api::LimitShare::default();
                    }
                    let (fraction, edges) = shares.claim(
                        (application.into(), topic.into()),
                        &edge,
                        Claim { wanted, held },
                        now,
                    );
                    api::LimitShare { fraction, edges: edges as u32 }
                });
                api::ShareResponse { shares: shares.collect() }
            }),
            _ => Vec::new(),
        }
    }
}

impl Node {
    async fn ask_all<A: Message + Default>(
        &self,
        kind: u8,
        message: &impl Message,
    ) -> impl Iterator<Item = A> {
        let answers = self.consensus.ask_all(question(kind, message)).await;
        answers.into_iter().filter_map(|answer| A::decode(answer).ok())
    }

    /// The edges of every node that answers. One that has changed nodes counts where it was heard last.
    pub(crate) async fn edges(&self, request: &api::ListEdgesRequest) -> Vec<api::Edge> {
        let answers = self.ask_all::<api::ListEdgesResponse>(EDGES, request).await;
        let mut edges: Vec<api::Edge> = answers.flat_map(|answer| answer.edges).collect();
        edges.sort_by_cached_key(|edge| (edge.name.clone(), !edge.connected, edge.silent_ms));
        edges.dedup_by(|one, other| one.name == other.name);
        edges
    }

    /// Where each grant is in use, or has lately been.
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

    /// By topic key, the edges that were last heard to let in a secret which has ended.
    pub(crate) async fn stale_logins(&self) -> BTreeMap<String, Vec<String>> {
        let answers = self.ask_all::<Admissions>(STALE_LOGINS, &()).await;
        let mut edges: Vec<Admission> = answers.flat_map(|answer| answer.edges).collect();
        edges.sort_by_cached_key(|one| (one.edge.clone(), one.silent_ms));
        edges.dedup_by(|one, other| one.edge == other.edge);
        let mut stale: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for Admission { edge, ended, .. } in edges {
            ended.into_iter().for_each(|key| stale.entry(key).or_default().push(edge.clone()));
        }
        stale
    }

    /// By route, what its move waits for.
    pub(crate) async fn progress(&self) -> BTreeMap<String, String> {
        let answer = self.consensus.ask_the_leader(question(PROGRESS, &())).await;
        let answer = api::ListMovesResponse::decode(answer.unwrap_or_default()).unwrap_or_default();
        answer.moves.into_iter().map(|one| (one.route, one.waiting_for)).collect()
    }

    /// The same for the operations on brokers, by cluster and broker.
    pub(crate) async fn broker_progress(&self) -> BTreeMap<(String, String), api::BrokerProgress> {
        let answer = self.consensus.ask_the_leader(question(BROKER_PROGRESS, &())).await;
        let answer =
            api::ListBrokersResponse::decode(answer.unwrap_or_default()).unwrap_or_default();
        answer
            .brokers
            .into_iter()
            .filter_map(|one| Some(((one.cluster, one.name), one.progress?)))
            .collect()
    }

    pub(crate) async fn any_has_sent(&self, alert: &String) -> bool {
        self.ask_all::<bool>(ALERT_SENT, alert).await.any(|has| has)
    }

    pub(crate) async fn shares(&self, request: &api::ShareRequest) -> Option<api::ShareResponse> {
        api::ShareResponse::decode(self.consensus.ask_the_leader(question(SHARES, request)).await?)
            .ok()
    }
}
