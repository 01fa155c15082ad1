//! One Watch stream.
//!
//! It has no queue. When the transport has room for a message, the stream compares what it last
//! sent with the state as it is then, so a slow reader skips straight to the latest.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use prost::Message;

use tandem_core::overlay::Overlay;
use tandem_core::state::State;
use tandem_core::time::Revision;
use tandem_proto::v1::{KeyAccess, ResetOrder, WatchRequest, WatchResponse};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Instant, sleep_until};
use tonic::Status;

use super::auth::{Caller, sha256, unknown_token};
use crate::node::Node;

/// The longest pause between two messages.
const HEARTBEAT: Duration = Duration::from_millis(450);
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

pub(super) struct Watcher {
    node: Arc<Node>,
    caller: Caller,
    site: String,
    /// The edge's name and application. Either may be empty.
    edge: (String, String),
    /// The last reset that has been sent.
    reset: Revision,
    routes: Vec<(String, Sent)>,
    /// Each with the hash of the access that has been sent.
    logins: Vec<(String, [u8; 32])>,
    /// Where the next scan starts, so that busy routes cannot starve the rest.
    cursor: usize,
    /// The state for which every route has been sent.
    complete: Option<Stamp>,
    changes: watch::Receiver<()>,
    heartbeat: Instant,
    _permit: OwnedSemaphorePermit,
}

impl Watcher {
    pub(super) fn new(
        node: Arc<Node>,
        caller: Caller,
        request: WatchRequest,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let WatchRequest { site, mut routes, edge, application, logins, .. } = request;
        let (edge, logins) =
            ((edge, application), logins.into_iter().map(|login| (login, [0; 32])).collect());
        if !edge.0.is_empty() {
            node.store.edges.connected(&edge.0, &edge.1, &site);
        }
        metrics::gauge!("tandem_watches").increment(1);
        routes.sort();
        routes.dedup();
        let routes = routes.into_iter().map(|route| (route, Sent::Nothing)).collect();
        let (changes, heartbeat) = (node.store.subscribe(), Instant::now());
        Self {
            node,
            caller,
            logins,
            site,
            edge,
            reset: 0,
            routes,
            cursor: 0,
            complete: None,
            changes,
            heartbeat,
            _permit: permit,
        }
    }

    pub(super) fn into_stream(self) -> BoxStream<'static, Result<WatchResponse, Status>> {
        futures::stream::try_unfold(self, async |mut watcher| {
            Ok(Some((watcher.next().await?, watcher)))
        })
        .boxed()
    }

    async fn next(&mut self) -> Result<WatchResponse, Status> {
        let node = Arc::clone(&self.node);
        loop {
            if node.draining.is_cancelled() {
                return Err(Status::unavailable("this node is stopping"));
            }
            self.changes.mark_unchanged();
            let response = self.news(&node.store.state())?;
            let now = Instant::now();
            if !response.directions.is_empty()
                || !response.missing_routes.is_empty()
                || !response.resets.is_empty()
                || !response.accesses.is_empty()
                || now >= self.heartbeat
            {
                self.heartbeat = now + HEARTBEAT;
                return Ok(response);
            }
            tokio::select! {
                _ = self.changes.changed() => {}
                () = sleep_until(self.heartbeat) => {}
                () = node.draining.cancelled() => {}
            }
        }
    }

    fn news(&mut self, state: &State) -> Result<WatchResponse, Status> {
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
        let (node, quorum) = (Arc::clone(&self.node), self.node.consensus.has_quorum());
        let mut overlay = node.overlay.lock();
        let now = Stamp {
            epoch: state.epoch.number,
            revision: state.revision,
            quorum,
            overlay: Some(overlay.generation()),
        };
        let mut response = WatchResponse {
            epoch: now.epoch,
            epoch_id: state.epoch.id.clone(),
            revision: now.revision,
            quorum: now.quorum,
            node: self.node.me().name.clone(),
            node_site: self.node.me().site.clone(),
            ..WatchResponse::default()
        };
        if self.complete != Some(now) {
            let resets = state
                .resets_for(&self.edge.0, &self.edge.1, self.reset)
                .filter(|_| !self.edge.0.is_empty());
            response.resets.extend(resets.map(|(revision, route)| ResetOrder {
                revision,
                route: route.map(ToString::to_string).unwrap_or_default(),
            }));
            self.reset = state.revision;
            let is_whole = self.scan(state, &mut overlay, now, &mut response);
            drop(overlay);
            self.complete = (self.scan_logins(state, &mut response) && is_whole).then_some(now);
        }
        Ok(response)
    }

    /// As [`Self::scan`], for the logins.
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

    /// Adds what has changed to `response`. False if it did not all fit.
    fn scan(
        &mut self,
        state: &State,
        overlay: &mut Overlay,
        now: Stamp,
        response: &mut WatchResponse,
    ) -> bool {
        let (count, mut bytes) = (self.routes.len(), 0);
        for _ in 0..count {
            if bytes > MESSAGE_BYTES {
                return false;
            }
            let (route, sent) = &mut self.routes[self.cursor];
            self.cursor = (self.cursor + 1) % count;
            let directions = overlay.directions(state, route, &self.site).ok();
            let directions = directions.filter(|_| self.caller.reaches(state, route));
            let current = directions.as_ref().map_or(Sent::Missing, |found| {
                Sent::Directions(Stamp { revision: found.revision, overlay: found.overlay, ..now })
            });
            if std::mem::replace(sent, current) == current {
                continue;
            }
            if let Some(directions) = directions {
                let directions = tandem_wire::directions(&directions, &state.epoch, now.quorum);
                bytes += directions.encoded_len();
                response.directions.push(directions);
            } else {
                bytes += route.len();
                response.missing_routes.push(route.clone());
            }
        }
        true
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.node.store.edges.disconnected(&self.edge.0);
        metrics::gauge!("tandem_watches").decrement(1);
    }
}
