//! One Watch stream.
//!
//! It has no queue. When the transport has room for a message, the stream compares what it last
//! sent with the state as it is then, so a slow reader skips straight to the latest.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use prost::Message;

use tandem_core::names::RouteName;
use tandem_core::overlay::Overlay;
use tandem_core::state::State;
use tandem_core::time::Revision;
use tandem_proto::v1::{KeyAccess, ResetOrder, WatchRequest, WatchResponse};
use tokio::sync::OwnedSemaphorePermit;
use tonic::Status;

use super::auth::{Caller, sha256, unknown_token};
use super::quota::Quota;
use crate::audience::{Bell, Due, Seat};
use crate::node::Node;

/// A message is cut off past this size, well below the 4 MiB that gRPC clients take by default.
const MESSAGE_BYTES: usize = 256 << 10;

/// All that directions depend on, beside their route and site.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    epoch: u64,
    revision: Revision,
    quorum: bool,
    overlay: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sent {
    Nothing,
    Missing,
    Directions(Stamp),
}

pub(super) fn versioned(access: KeyAccess, state: &State) -> KeyAccess {
    KeyAccess {
        epoch: state.epoch.number,
        epoch_id: state.epoch.id.clone(),
        revision: state.revision,
        ..access
    }
}

/// Its part of the node's limit, and of its caller's quota, which is kept while anything holds it.
type Held = (Option<Arc<Quota>>, Vec<OwnedSemaphorePermit>);

pub(super) struct Watcher {
    node: Arc<Node>,
    caller: Caller,
    site: String,
    /// The edge's name and application. Either may be empty.
    edge: (String, String),
    /// The last reset that has been sent.
    reset: Revision,
    routes: Vec<(RouteName, Sent)>,
    /// Each with the hash of the access that has been sent.
    logins: Vec<(String, [u8; 32])>,
    /// How many routes are still to be looked at, from the cursor on. It goes round, so that busy routes
    /// cannot starve the rest.
    unswept: usize,
    cursor: usize,
    /// The places of routes that have changed by themselves.
    changed: BTreeSet<usize>,
    are_logins_sent: bool,
    /// The epoch, quorum and overlay at the last look. These can change with no word to the bell.
    basis: Option<(u64, bool, u64)>,
    seat: Seat,
    bell: Arc<Bell>,
    _held: Held,
}

impl Watcher {
    pub(super) fn new(
        node: Arc<Node>,
        caller: Caller,
        request: WatchRequest,
        connection: u64,
        held: Held,
    ) -> Self {
        let WatchRequest { site, mut routes, edge, application, logins, edge_version, .. } =
            request;
        let (edge, logins) =
            ((edge, application), logins.into_iter().map(|login| (login, [0; 32])).collect());
        if !edge.0.is_empty() {
            let quota = held.0.as_ref().map(|quota| &quota.edge_bytes);
            node.store.edges.connected((&edge.0, &edge.1), &site, edge_version.max(1), quota);
        }
        metrics::gauge!("tandem_watches").increment(1);
        routes.sort();
        routes.dedup();
        let routes: Vec<(RouteName, Sent)> =
            routes.into_iter().map(|route| (route.into(), Sent::Nothing)).collect();
        let (seat, bell) =
            node.store.audience.join(connection, routes.iter().map(|(route, _)| route));
        Self {
            node,
            caller,
            logins,
            site,
            edge,
            reset: 0,
            routes,
            unswept: 0,
            cursor: 0,
            changed: BTreeSet::new(),
            are_logins_sent: false,
            basis: None,
            seat,
            bell,
            _held: held,
        }
    }

    pub(super) fn into_stream(self) -> BoxStream<'static, Result<WatchResponse, Status>> {
        // Boxed, or each state of the stream's future would have room for it.
        futures::stream::try_unfold(Box::new(self), async |mut watcher| {
            Ok(Some((watcher.next().await?, watcher)))
        })
        .boxed()
    }

    async fn next(&mut self) -> Result<WatchResponse, Status> {
        let node = Arc::clone(&self.node);
        loop {
            let is_behind = self.unswept > 0 || !self.changed.is_empty() || !self.are_logins_sent;
            if !is_behind {
                self.bell.rung().await;
            }
            if node.draining.is_cancelled() {
                return Err(Status::unavailable("this node is stopping"));
            }
            let due = self.bell.take();
            let must_speak = due.heartbeat || self.basis.is_none();
            let response = self.news(&node, due)?;
            if must_speak
                || !response.directions.is_empty()
                || !response.missing_routes.is_empty()
                || !response.resets.is_empty()
                || !response.accesses.is_empty()
            {
                return Ok(response);
            }
        }
    }

    fn news(&mut self, node: &Node, due: Due) -> Result<WatchResponse, Status> {
        let state = &*node.store.state();
        match &self.caller {
            Caller::Token(token) if !state.tokens.contains_key(&token.hash) => {
                return Err(unknown_token());
            }
            Caller::Key(holder) if state.login(&holder.login).is_none() => {
                self.node.store.edges.turned_away(&self.edge.0);
                return Err(self.node.unknown_key());
            }
            _ => {}
        }
        state.traffic_site(&self.site).map_err(super::refuse)?;
        let (quorum, mut overlay) = (node.consensus.has_quorum(), node.overlay.lock());
        let basis = (state.epoch.number, quorum, overlay.generation());
        if self.basis.replace(basis) != Some(basis) || due.everything {
            (self.unswept, self.are_logins_sent) = (self.routes.len(), false);
        }
        self.changed.extend(due.routes);
        let mut response = WatchResponse {
            epoch: state.epoch.number,
            epoch_id: state.epoch.id.clone(),
            revision: state.revision,
            quorum,
            node: self.node.me().name.clone(),
            node_site: self.node.me().site.clone(),
            ..WatchResponse::default()
        };
        // With every message, since an edge ignores a reset from before the last revision that it was told.
        let resets = state
            .resets_for(&self.edge.0, &self.edge.1, self.reset)
            .filter(|_| !self.edge.0.is_empty());
        response.resets.extend(resets.map(|(revision, route)| ResetOrder {
            revision,
            route: route.map(ToString::to_string).unwrap_or_default(),
        }));
        self.reset = state.revision;
        self.scan(state, &mut overlay, &mut response);
        drop(overlay);
        self.are_logins_sent = self.are_logins_sent || self.scan_logins(state, &mut response);
        Ok(response)
    }

    /// Adds the logins that have changed to `response`. False if they did not all fit.
    fn scan_logins(&mut self, state: &State, response: &mut WatchResponse) -> bool {
        let mut bytes = 0;
        for (login, sent) in &mut self.logins {
            if bytes > MESSAGE_BYTES {
                return false;
            }
            let access = tandem_wire::key_access(state, login);
            let hash = sha256(&access.encode_to_vec());
            if std::mem::replace(sent, hash) != hash {
                bytes += access.encoded_len();
                response.accesses.push(versioned(access, state));
            }
        }
        true
    }

    /// The place of the next route to look at.
    fn next_place(&mut self) -> Option<usize> {
        if self.unswept == 0 {
            return self.changed.pop_first();
        }
        self.unswept -= 1;
        let next = (self.cursor + 1) % self.routes.len();
        Some(std::mem::replace(&mut self.cursor, next))
    }

    /// Adds the routes that have changed to `response`, as far as they fit.
    fn scan(&mut self, state: &State, overlay: &mut Overlay, response: &mut WatchResponse) {
        let (epoch, quorum, mut bytes) = (response.epoch, response.quorum, 0);
        while bytes <= MESSAGE_BYTES
            && let Some(place) = self.next_place()
        {
            let (route, sent) = &mut self.routes[place];
            let directions = overlay.directions(state, route.as_str(), &self.site).ok();
            let directions = directions.filter(|_| self.caller.reaches(state, route.as_str()));
            let current = directions.as_ref().map_or(Sent::Missing, |found| {
                Sent::Directions(Stamp {
                    epoch,
                    revision: found.revision,
                    quorum,
                    overlay: found.overlay,
                })
            });
            if std::mem::replace(sent, current) == current {
                continue;
            }
            if let Some(directions) = directions {
                let directions = tandem_wire::directions(&directions, &state.epoch, quorum);
                bytes += directions.encoded_len();
                response.directions.push(directions);
            } else {
                bytes += route.as_str().len();
                response.missing_routes.push(route.to_string());
            }
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.node.store.audience.leave(self.seat, self.routes.drain(..).map(|(route, _)| route));
        self.node.store.edges.disconnected(&self.edge.0);
        metrics::gauge!("tandem_watches").decrement(1);
    }
}
