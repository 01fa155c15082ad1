//! Answers the queries that nodes send each other outside the log: what their edges report, and what only
//! the leader knows. A query is one byte for its kind, followed by a protobuf message.

use bytes::Bytes;
use prost::Message;
use tandem_core::planning::ShareClaim;
use tandem_proto::v1 as api;

use super::Store;
use super::edges::StaleLogins;
use crate::clock;

pub(crate) const EDGES: u8 = 1;
pub(crate) const USAGE: u8 = 2;
pub(crate) const STALE_LOGINS: u8 = 3;
pub(crate) const MOVE_PROGRESS: u8 = 4;
pub(crate) const SHARES: u8 = 5;
pub(crate) const BROKER_PROGRESS: u8 = 6;
pub(crate) const ALERT_SENT: u8 = 7;
pub(crate) const ANNOUNCE: u8 = 8;
pub(crate) const PROXIED_CLIENTS: u8 = 9;
pub(crate) const BACKLOG: u8 = 10;
pub(crate) const COPIES: u8 = 11;
pub(crate) const UNROUTABLE: u8 = 12;
pub(crate) const HOLDS_SEAL_KEY: u8 = 13;

#[derive(Message)]
pub(crate) struct StaleLoginsList {
    #[prost(message, repeated, tag = 1)]
    pub(crate) edges: Vec<StaleLogins>,
}

pub(crate) fn query(kind: u8, message: &impl Message) -> Bytes {
    [vec![kind], message.encode_to_vec()].concat().into()
}

fn reply<Q: Message + Default, A: Message>(query: &[u8], answer: impl FnOnce(Q) -> A) -> Vec<u8> {
    Q::decode(query).map(|query| answer(query).encode_to_vec()).unwrap_or_default()
}

impl Store {
    fn broker_progress(&self) -> api::ListBrokersResponse {
        let all = self.broker_progress.lock();
        let brokers = all.iter().map(|((cluster, name), progress)| api::BrokerStatus {
            cluster: cluster.to_string(),
            name: name.to_string(),
            progress: Some(progress.clone()),
            ..Default::default()
        });
        api::ListBrokersResponse { brokers: brokers.collect(), ..Default::default() }
    }

    /// Returns the encoded answer, which is empty if the query is unknown or cannot be read.
    pub(crate) fn answer_query(&self, query: &[u8]) -> Vec<u8> {
        match query.split_first() {
            Some((&EDGES, body)) => reply(body, |request| api::ListEdgesResponse {
                edges: self.edges.list(&request, &self.state()),
                quorum: false,
            }),
            Some((&USAGE, body)) => reply(body, |request| api::GrantUsage {
                instances: self.edges.instances(&request),
                ..Default::default()
            }),
            Some((&UNROUTABLE, body)) => reply(body, |()| api::ReportRequest {
                usage: self.edges.unroutable(&self.state()),
                ..Default::default()
            }),
            Some((&STALE_LOGINS, body)) => {
                reply(body, |()| StaleLoginsList { edges: self.edges.stale_logins(&self.state()) })
            }
            Some((&MOVE_PROGRESS, body)) => reply(body, |()| {
                let move_progress = self.move_progress.lock();
                let moves = move_progress.iter().map(|(route, what)| api::Move {
                    route: route.to_string(),
                    waiting_for: what.clone(),
                    ..Default::default()
                });
                api::ListMovesResponse { moves: moves.collect(), ..Default::default() }
            }),
            Some((&BROKER_PROGRESS, body)) => reply(body, |()| self.broker_progress()),
            Some((&ALERT_SENT, body)) => reply(body, |id: String| self.alerts.has_sent(&id)),
            Some((&HOLDS_SEAL_KEY, body)) => reply(body, |id: u64| {
                let (name, keys) = &self.node;
                let holds = keys.as_ref().is_some_and(|keys| keys.get().find(id).is_some());
                if holds { name.clone() } else { String::new() }
            }),
            Some((&BACKLOG, body)) => reply(body, |cluster: String| {
                self.queue_backlogs.lock().get(cluster.as_str()).cloned().unwrap_or_default()
            }),
            Some((&COPIES, body)) => reply(body, |cluster: String| self.copies.figures(&cluster)),
            Some((&ANNOUNCE, body)) => reply(body, |proxy| self.proxies.announce(proxy)),
            Some((&PROXIED_CLIENTS, body)) => reply(body, |cluster: String| {
                let state = self.state();
                let pair = state.fleet().pair_of(&cluster.into());
                self.proxies.clients(|route| {
                    let route = state.fleet().routes().get(route).zip(pair);
                    route
                        .is_some_and(|(route, pair)| route.spec.pairs.contains_key(&pair.spec.name))
                })
            }),
            Some((&SHARES, body)) => reply(body, |api::ShareRequest { edge, claims }| {
                // The state's lock is released first, because no entry can be applied while it is held.
                let are_granted: Vec<bool> = {
                    let state = self.state();
                    claims
                        .iter()
                        .map(|it| state.apps().grant(&it.application, &it.topic).is_ok())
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
                        ShareClaim { wanted, held },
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
