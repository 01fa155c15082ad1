//! The handles that an edge holds.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use tandem_proto::v1::{
    CheckBrokerRequest, CheckKeyRequest, DescribeQueueRequest, DescribeQueueResponse, Directions,
    FindRoutesRequest,
};
use tokio::sync::{Notify, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::board::{Board, Shown, Slot};
use crate::cache::Cache;
use crate::follower::Done;
use crate::meter::Meters;
use crate::scout::{Found, promptly};
use crate::{Context, Error, Follower, KeyWatch, Lease, Meter, cache, follow, keys, meter};

/// Clusters in one report of trouble.
const TROUBLES: usize = 100;
/// How long a question waits for a node, as just after the start.
const FIND_LIMIT: std::time::Duration = std::time::Duration::from_secs(3);

pub(crate) struct Shared {
    pub(crate) context: Context,
    pub(crate) site: String,
    pub(crate) edge: Option<String>,
    pub(crate) application: String,
    pub(crate) cache_file: Option<PathBuf>,
    pub(crate) board: Mutex<Board>,
    pub(crate) node: Mutex<Option<Found>>,
    pub(crate) route_added: Notify,
    pub(crate) meters: Meters,
    pub(crate) troubles: Mutex<BTreeMap<String, String>>,
    /// Asks for a report ahead of its time.
    pub(crate) news: Arc<Notify>,
    /// Counts of the changes to save, and of those saved.
    pub(crate) unsaved: watch::Sender<u64>,
    pub(crate) saved: watch::Sender<u64>,
}

/// Sets up a [`Client`].
#[derive(Debug)]
#[must_use]
pub struct Builder {
    context: Context,
    site: String,
    edge: Option<String>,
    application: String,
    cache_file: Option<PathBuf>,
}

impl Builder {
    /// Keeps the last directions in this file, so that a restart needs no control plane. Give each
    /// edge a file of its own.
    pub fn cache_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.cache_file = Some(path.into());
        self
    }

    /// Reports figures and troubles under this name. Without one, nothing is reported.
    pub fn report_as(mut self, edge: impl Into<String>) -> Self {
        self.edge = Some(edge.into());
        self
    }

    /// Says which application it is part of, so that its instances can be reset together.
    pub fn application(mut self, name: impl Into<String>) -> Self {
        self.application = name.into();
        self
    }

    /// Starts to follow the control plane, on the current Tokio runtime. It waits for no node.
    pub fn start(self) -> Result<Client, Error> {
        let runtime = tokio::runtime::Handle::try_current()
            .map_err(|error| Error::Context(error.to_string()))?;
        let Self { context, site, edge, application, cache_file } = self;
        let mut board = Board::default();
        match cache_file.as_deref().map(|path| (path, cache::read(path))) {
            Some((_, Ok(Cache { mut held, keys }))) => {
                held.directions.retain(|directions| directions.site == site);
                board.take(held);
                keys.into_iter().for_each(|key| _ = board.keys.add(key.fingerprint, key.access));
                board.follow_topics();
            }
            Some((path, Err(error))) if error.kind() != std::io::ErrorKind::NotFound => {
                tracing::warn!(path = %path.display(), %error, "starting without the saved directions");
            }
            _ => {}
        }
        let (node, route_added, meters, troubles, news, unsaved, saved) = Default::default();
        let board = Mutex::new(board);
        let shared = Arc::new(Shared {
            context,
            site,
            edge,
            application,
            cache_file,
            board,
            node,
            route_added,
            meters,
            troubles,
            news,
            unsaved,
            saved,
        });
        let closed = CancellationToken::new();
        runtime.spawn(closed.clone().run_until_cancelled_owned(follow::run(Arc::clone(&shared))));
        runtime.spawn(closed.clone().run_until_cancelled_owned(follow::save(Arc::clone(&shared))));
        runtime.spawn(closed.clone().run_until_cancelled_owned(meter::share(Arc::clone(&shared))));
        Ok(Client {
            shared,
            runtime,
            closed: closed.clone(),
            _running: Arc::new(closed.drop_guard()),
        })
    }
}

/// Follows any number of routes for one site, over one stream. It stops when its last clone is
/// dropped.
///
/// It prefers a node with a quorum, and among those one in its own site. It leaves a dead node at
/// once and a silent one after two seconds, and never goes back to a lower version.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    closed: CancellationToken,
    runtime: tokio::runtime::Handle,
    _running: Arc<DropGuard>,
}

impl Client {
    /// Sets up a client for an edge in `site`.
    pub fn builder(context: Context, site: impl Into<String>) -> Builder {
        Builder {
            context,
            site: site.into(),
            edge: None,
            application: String::new(),
            cache_file: None,
        }
    }

    /// Follows `route`.
    pub fn watch(&self, route: &str) -> RouteWatch {
        let (slot, is_new) = self.shared.board.lock().slot(route);
        if is_new {
            self.shared.route_added.notify_one();
        }
        let mut shown = slot.shown.subscribe();
        shown.mark_changed();
        RouteWatch { slot, shown, closed: self.closed.clone(), news: Arc::clone(&self.shared.news) }
    }

    /// What kind of queue one of a route's is. It waits for no node.
    pub async fn describe_queue(
        &self,
        route: &str,
        queue: &str,
    ) -> Result<DescribeQueueResponse, Error> {
        let mut node = self.current_node()?;
        let (route, site, queue) = (route.to_owned(), self.shared.site.clone(), queue.to_owned());
        let answer = node.routing.describe_queue(DescribeQueueRequest { route, site, queue });
        Ok(promptly(&node.address, answer).await?.into_inner())
    }

    /// Whether the node's probe suggests that a broker is cut off from its cluster. It waits for no node.
    pub async fn may_be_cut_off(&self, cluster: &str, endpoint: &str) -> Result<bool, Error> {
        let mut node = self.current_node()?;
        let (cluster, endpoint) = (cluster.to_owned(), endpoint.to_owned());
        let answer = node.routing.check_broker(CheckBrokerRequest { cluster, endpoint });
        Ok(promptly(&node.address, answer).await?.into_inner().may_be_cut_off)
    }

    fn current_node(&self) -> Result<Found, Error> {
        let node = self.shared.node.lock().clone();
        node.ok_or_else(|| Error::Unreachable("none has been reached".into()))
    }

    /// The routes that a vhost may stand for: the one of that name, or else up to ten that are in
    /// it. With no node to ask, it goes by the directions that it holds.
    pub async fn find_routes(&self, vhost: &str) -> Result<Vec<String>, Error> {
        let held = self.shared.board.lock().find(vhost);
        let began = tokio::time::Instant::now();
        loop {
            let node = self.shared.node.lock().clone();
            let answer = match node {
                Some(mut node) => {
                    let request = FindRoutesRequest { vhost: vhost.to_owned() };
                    promptly(&node.address, node.routing.find_routes(request)).await
                }
                None => Err(Error::Unreachable("none has been reached".into())),
            };
            match answer {
                Ok(found) => return Ok(found.into_inner().routes),
                Err(_) if !held.is_empty() => return Ok(held),
                Err(error) if began.elapsed() >= FIND_LIMIT => {
                    return Err(self.shared.board.lock().outage.clone().unwrap_or(error));
                }
                Err(_) => tokio::time::sleep(FIND_LIMIT / 100).await,
            }
        }
    }

    /// Verifies an application's key, and follows what it may do. One that has been verified before
    /// needs no node. [`Error::Refused`] means that it is wrong, or has been revoked.
    pub async fn check_key(&self, topic_key: &str, secret_key: &str) -> Result<KeyWatch, Error> {
        let (shared, fingerprint) = (&self.shared, keys::fingerprint(topic_key, secret_key));
        if let Some(known) = shared.board.lock().keys.find(&fingerprint) {
            return Ok(known);
        }
        let request =
            CheckKeyRequest { topic_key: topic_key.to_owned(), secret_key: secret_key.to_owned() };
        let began = tokio::time::Instant::now();
        let access = loop {
            let node = shared.node.lock().clone();
            let answer = match node {
                Some(mut node) => {
                    promptly(&node.address, node.routing.check_key(request.clone())).await
                }
                None => Err(shared
                    .board
                    .lock()
                    .outage
                    .clone()
                    .unwrap_or(Error::Unreachable("none has been reached".into()))),
            };
            match answer {
                Err(Error::Unreachable(_)) if began.elapsed() < FIND_LIMIT => {
                    tokio::time::sleep(FIND_LIMIT / 30).await
                }
                answer => break answer?.into_inner().access.unwrap_or_default(),
            }
        };
        let found = {
            let mut board = shared.board.lock();
            if !board.keys.add(fingerprint.clone(), access) {
                return Err(Error::Unreachable("this edge is at its limit of keys in use".into()));
            }
            board.follow_topics();
            board.keys.find(&fingerprint)
        };
        shared.route_added.notify_one();
        follow::save_and_show(shared, &[], true).await;
        found.ok_or_else(|| Error::Refused("the key has been revoked".into()))
    }

    /// Meters one connection's use of a topic, until it is dropped.
    pub fn meter(&self, application: &str, topic: &str) -> Meter {
        let (meter, is_first) = self.shared.meters.meter(application, topic);
        if is_first {
            self.shared.news.notify_one();
        }
        meter
    }

    /// The routes for which it holds directions, also from its cache file.
    pub fn saved_routes(&self) -> Vec<String> {
        self.shared.board.lock().directions().map(|directions| directions.route.clone()).collect()
    }

    /// Keeps the lease of the single-active pair `pair`.
    pub fn lease(&self, pair: &str) -> Lease {
        Lease::start(Arc::clone(&self.shared), &self.runtime, pair.to_owned())
    }

    /// Tells a node that `cluster` has failed this edge, so that it is probed at once.
    pub fn report_trouble(&self, cluster: &str, detail: &str) {
        let mut troubles = self.shared.troubles.lock();
        if troubles.len() < TROUBLES {
            troubles.insert(cluster.to_owned(), detail.chars().take(200).collect());
        }
        self.shared.news.notify_one();
    }

    /// The name of the node being listened to.
    pub fn node(&self) -> Option<String> {
        self.shared.node.lock().as_ref().map(|node| node.name.clone())
    }
}

/// One route's directions, as they change.
#[derive(Clone, Debug)]
pub struct RouteWatch {
    slot: Arc<Slot>,
    shown: watch::Receiver<Shown>,
    news: Arc<Notify>,
    closed: CancellationToken,
}

impl RouteWatch {
    /// The latest directions, if there are any. They may come from the cache file.
    pub fn current(&self) -> Option<Arc<Directions>> {
        self.shown.borrow().directions.clone()
    }

    /// Gives the current directions, and after that waits for the next. Any in between are skipped.
    ///
    /// Only [`Error::Closed`] is final: after any other error, call again. While there are
    /// directions, the loss of every node is not an error; it shows as `quorum` being false.
    pub async fn next(&mut self) -> Result<Arc<Directions>, Error> {
        loop {
            self.closed
                .run_until_cancelled(self.shown.changed())
                .await
                .and_then(Result::ok)
                .ok_or(Error::Closed)?;
            match self.shown.borrow_and_update().clone() {
                Shown { error: Some(error), .. } => return Err(error),
                Shown { directions: Some(directions), .. } => return Ok(directions),
                Shown { .. } => {}
            }
        }
    }

    /// From now on, the edge is reported to have applied only what this follower says that it has.
    pub fn follower(&self) -> Follower {
        let resets = self.slot.reset.subscribe();
        let done = Arc::new(Mutex::new(Done { reset: *resets.borrow(), ..Done::default() }));
        let mut followers = self.slot.followers.lock();
        if followers.len() == followers.capacity() {
            followers.retain(|done| done.strong_count() > 0);
        }
        followers.push(Arc::downgrade(&done));
        Follower { done, resets, news: Arc::clone(&self.news) }
    }

    /// Counts confirmed messages, for the next report.
    pub fn count_published(&self, messages: u64) {
        self.slot.published.fetch_add(messages, Ordering::Relaxed);
    }

    /// Counts consumed messages, for the next report.
    pub fn count_consumed(&self, messages: u64) {
        self.slot.consumed.fetch_add(messages, Ordering::Relaxed);
    }
}
