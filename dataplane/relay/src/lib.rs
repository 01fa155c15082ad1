//! Runs a [`Session`] against real brokers, under the directions that `tandem-client` follows.
//!
//! The proxy gives it the frames of a client's socket, and the SDK frames of its own making. So
//! both fail over in the same way.

mod brokers;
mod descriptions;
mod early;
mod edge;
mod login;
mod route_table;
mod subscription;
mod upstream;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use amq_protocol::protocol::connection::StartOk;
use amq_protocol::types::{AMQPValue, FieldTable};
use brokers::{Broker, Stamp};
pub use early::EarlyLogin;
pub use edge::{DEFAULT_CONFIRM_TIMEOUT, Edge, crypto};
use route_table::parts;
pub use subscription::RouteSubscription;
use tandem_client::Lease;
use tandem_edge::{
    Action, Activity, Counters, Frame, QueueInfo, Refusal, Role, Session, SessionConfig, UpstreamId,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use upstream::{Event, Upstream};
pub use upstream::{PROTOCOL_HEADER, Stream, read_some};

/// What an edge supports, and so asks of brokers and offers to clients.
pub fn capabilities() -> AMQPValue {
    let mut all = FieldTable::default();
    for name in [
        "authentication_failure_close",
        "basic.nack",
        "connection.blocked",
        "consumer_cancel_notify",
        "consumer_priorities",
        "direct_reply_to",
        "exchange_exchange_bindings",
        "per_consumer_qos",
        "publisher_confirms",
    ] {
        all.insert(name.into(), AMQPValue::Boolean(true));
    }
    AMQPValue::FieldTable(all)
}

/// Makes `login` a plain one, of that user.
pub fn log_in_as(login: StartOk, user: &str, password: &str) -> StartOk {
    StartOk { mechanism: "PLAIN".into(), response: format!("\0{user}\0{password}").into(), ..login }
}

/// Whether the client says that it supports `what`.
pub fn has_capability(login: &StartOk, what: &str) -> bool {
    let all =
        login.client_properties.inner().get("capabilities").and_then(AMQPValue::as_field_table);
    all.and_then(|all| all.inner().get(what)) == Some(&AMQPValue::Boolean(true))
}

/// Makes the client's login that of one of its upstreams.
fn introduce(mut login: StartOk, name: &str, role: Role) -> StartOk {
    let purpose = if role == Role::Publishing { "publishing" } else { "consuming" };
    let name = AMQPValue::LongString(format!("tandem {name}, {purpose}").into());
    login
        .client_properties
        .insert("capabilities".into(), capabilities())
        .insert("connection_name".into(), name);
    login
}

/// The batches of frames that the upstreams in one role may have read ahead.
const READ_AHEAD: usize = 4;
/// A timer that is this late shows that the edge itself was held up.
const LATE_TIMER: Duration = Duration::from_millis(100);
/// A session's share of the edge's memory is counted in steps of this, so that it seldom changes.
const MEMORY_STEP: usize = 16 << 10;

type Events = (mpsc::Sender<(UpstreamId, Event)>, mpsc::Receiver<(UpstreamId, Event)>);

/// Whom a relay serves. It holds a password, and so has no `Debug`.
pub struct Peer {
    /// Its own login, which goes to the brokers.
    pub login: StartOk,
    /// What brokers show as the start of each connection's name.
    pub name: String,
    /// The highest channel that it may open.
    pub channel_max: u16,
    /// Its login to a broker, if that has begun.
    pub early: Option<EarlyLogin>,
}

struct Socket {
    frames: mpsc::UnboundedSender<Frame>,
    broker: Arc<Broker>,
    written: Arc<Stamp>,
    _task: AbortOnDropHandle<()>,
}

/// One session, with its sockets.
pub struct Relay {
    edge: Arc<Edge>,
    session: Session,
    next_timeout: Instant,
    /// Whether the last timeout was put off.
    was_late: bool,
    peer: Peer,
    subscription: RouteSubscription,
    is_resetting: bool,
    /// By pair.
    leases: BTreeMap<String, Arc<Lease>>,
    sockets: BTreeMap<UpstreamId, Socket>,
    /// Apart, so that a client that reads slowly holds up its deliveries and not its confirms.
    confirms: Events,
    deliveries: Events,
    descriptions: JoinSet<(String, Option<QueueInfo>)>,
    /// What it has added to the edge's count.
    held_bytes: usize,
    /// The frames for the client.
    pub outgoing: VecDeque<Frame>,
    /// What it has done so far.
    pub total: Counters,
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.edge.held_bytes.fetch_sub(self.held_bytes, Ordering::Relaxed);
    }
}

impl Relay {
    /// Begins to log in.
    pub fn start(
        edge: Arc<Edge>,
        mut subscription: RouteSubscription,
        peer: Peer,
    ) -> Result<Self, Refusal> {
        let routes = edge.date_moves(subscription.route_table()?);
        let (now, unix_time) = (edge.now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let config = SessionConfig {
            confirm_timeout: edge.confirm_timeout,
            notify_blocked: has_capability(&peer.login, "connection.blocked"),
            notify_cancel: has_capability(&peer.login, "consumer_cancel_notify"),
            channel_max: peer.channel_max,
            seed: peer.early.as_ref().map_or_else(rand::random, |early| early.seed),
            started_at: unix_time.saturating_sub(now),
        };
        let mut this = Self {
            edge,
            session: Session::new(config, routes, now),
            next_timeout: Instant::now(),
            was_late: false,
            peer,
            subscription,
            is_resetting: false,
            leases: BTreeMap::new(),
            sockets: BTreeMap::new(),
            confirms: mpsc::channel(READ_AHEAD),
            deliveries: mpsc::channel(READ_AHEAD),
            descriptions: JoinSet::new(),
            held_bytes: 0,
            outgoing: VecDeque::new(),
            total: Counters::default(),
        };
        this.act();
        this.peer.early = None;
        Ok(this)
    }

    /// The session, to look at.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Does something to the session, and then what the session asks for.
    pub fn with<T>(&mut self, change: impl FnOnce(&mut Session) -> T) -> T {
        self.session.at(self.edge.now()).handle_memory(self.edge.is_memory_short());
        for (id, Socket { broker, written, .. }) in &self.sockets {
            let (heard, confirmed) = (broker.heard.get(), broker.confirmed.get());
            let (written, doubted) = (written.get(), broker.doubted.get());
            let activity = Activity { heard, confirmed, written, doubted };
            self.session.handle_upstream_activity(*id, activity);
        }
        let mut before = std::mem::take(&mut self.leases);
        self.session.handle_leases(|pair, cluster| {
            let (pair, lease) = before
                .remove_entry(pair)
                .unwrap_or_else(|| (pair.to_owned(), self.edge.lease(parts(pair).0)));
            self.leases.entry(pair).or_insert(lease).permits(parts(cluster).0)
        });
        let result = change(&mut self.session);
        self.act();
        result
    }

    /// Waits for one thing to happen, and sees to it. It is safe to cancel.
    pub async fn turn(&mut self, takes_deliveries: bool) {
        tokio::select! {
            Some((id, event)) = self.confirms.1.recv() => self.handle_event(id, event),
            Some((id, event)) = self.deliveries.1.recv(), if takes_deliveries => self.handle_event(id, event),
            Some(Ok((queue, info))) = self.descriptions.join_next() => {
                self.with(|session| session.handle_description(&queue, info));
            }
            () = self.subscription.news(), if self.session.is_serving() => self.handle_news(),
            () = sleep_until(self.next_timeout) => self.handle_timeout(),
        }
    }

    fn handle_timeout(&mut self) {
        // The sockets are read first, or the edge's own delay would be taken for a broker's silence.
        self.was_late = !self.was_late && self.next_timeout.elapsed() > LATE_TIMER;
        self.next_timeout = Instant::now()
            + if self.was_late { LATE_TIMER / 4 } else { Duration::from_secs(3_600) };
        if !self.was_late {
            self.with(Session::handle_timeout);
        }
    }

    fn handle_event(&mut self, id: UpstreamId, event: Event) {
        self.with(|session| match event {
            Event::Opened(broker) => session.handle_upstream_opened(id, broker),
            Event::Frames(frames) => {
                frames.into_iter().for_each(|it| session.handle_upstream_frame(id, it))
            }
            Event::Lost(loss) => session.handle_upstream_lost(id, &loss),
        });
    }

    fn handle_news(&mut self) {
        match self.subscription.route_table() {
            Ok(routes) => {
                let routes = self.edge.date_moves(routes);
                self.with(|session| session.handle_routes(routes))
            }
            Err(refusal) if refusal.code == 403 => {
                self.with(|session| session.handle_fatal_error(refusal))
            }
            Err(refusal) => self.with(|session| session.handle_error(refusal)),
        }
        if self.subscription.takes_reset() {
            self.is_resetting = true;
            self.with(Session::handle_reset);
        }
    }

    fn act(&mut self) {
        self.subscription.admit(&mut self.session);
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Client(frame) => self.outgoing.push_back(frame),
                // A socket that has ended is about to be reported.
                Action::Upstream(id, frame) => {
                    _ = self.sockets.get(&id).is_some_and(|it| it.frames.send(frame).is_ok())
                }
                Action::Connect { upstream, cluster, endpoint, role } => {
                    self.connect(upstream, &cluster, endpoint, role)
                }
                Action::Reset(id) => _ = self.sockets.remove(&id),
                Action::ReportFailure { cluster, detail } => {
                    tracing::debug!(cluster, detail, "a cluster has failed a session");
                    self.edge.client.report_trouble(parts(&cluster).0, &detail);
                }
                Action::CheckBroker { cluster, endpoint } => {
                    self.edge.check_broker(parts(&cluster).0, endpoint)
                }
                Action::Describe { queue } => self.describe(queue),
            }
        }
        let Counters { published, resent, consumed, uncopied } =
            self.subscription.count(&mut self.session);
        self.total.published += published;
        self.total.resent += resent;
        self.total.consumed += consumed;
        self.total.uncopied += uncopied;
        let held = self.session.held_bytes() / MEMORY_STEP * MEMORY_STEP;
        if held != self.held_bytes {
            let change = held.wrapping_sub(std::mem::replace(&mut self.held_bytes, held));
            self.edge.held_bytes.fetch_add(change, Ordering::Relaxed);
        }
        if self.is_resetting && self.session.is_reset() {
            self.is_resetting = false;
            self.subscription.reset_done();
        }
        self.next_timeout = self.next_timeout.min(Instant::now() + self.session.poll_timeout());
    }

    fn describe(&mut self, queue: String) {
        let (edge, route) = (Arc::clone(&self.edge), self.subscription.route_name().cloned());
        self.descriptions.spawn(async move {
            let info =
                edge.descriptions.get(&edge.client, &route.unwrap_or_default(), &queue).await;
            (queue, info)
        });
    }

    fn connect(&mut self, id: UpstreamId, cluster: &str, endpoint: String, role: Role) {
        let early = self
            .peer
            .early
            .as_mut()
            .filter(|it| it.endpoint == endpoint && role == Role::Consuming);
        let begun = early.and_then(|early| early.login.take()).map(Box::new);
        let (broker, written) = (self.edge.brokers.get(&endpoint), Arc::<Stamp>::default());
        let upstream = Upstream {
            edge: Arc::clone(&self.edge),
            id,
            endpoint,
            vhost: parts(cluster).1.unwrap_or(&self.subscription.vhost).to_owned(),
            login: introduce(self.peer.login.clone(), &self.peer.name, role),
            events: if role == Role::Publishing { &self.confirms } else { &self.deliveries }
                .0
                .clone(),
            broker: Arc::clone(&broker),
            written: Arc::clone(&written),
        };
        // The session's window bounds what waits here.
        let (frames, waiting) = mpsc::unbounded_channel();
        let task = AbortOnDropHandle::new(tokio::spawn(upstream.run(begun, waiting)));
        self.sockets.insert(id, Socket { frames, broker, written, _task: task });
    }
}
