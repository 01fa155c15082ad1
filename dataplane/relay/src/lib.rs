//! Runs a [`Session`] against real brokers, under the directions that `tandem-client` follows.
//!
//! The proxy gives it the frames of a client's socket, and the SDK frames of its own making. So
//! both fail over in the same way.

mod course;
mod edge;
mod guide;
mod leg;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use amq_protocol::protocol::connection::StartOk;
use amq_protocol::types::{AMQPValue, FieldTable};
pub use edge::{DEFAULT_PATIENCE, Edge, crypto};
pub use guide::Guide;
use leg::{Event, Leg};
pub use leg::{PROTOCOL_HEADER, Stream, read_some};
use tandem_client::Lease;
use tandem_edge::{Action, Figures, Frame, LegId, Refusal, Role, Session, Terms};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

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

/// The batches of frames that the legs in one role may have read ahead.
const READ_AHEAD: usize = 4;

type Events = (mpsc::Sender<(LegId, Event)>, mpsc::Receiver<(LegId, Event)>);

/// One session, with its sockets.
pub struct Relay {
    edge: Arc<Edge>,
    session: Session,
    began: Instant,
    next_tick: Instant,
    login: StartOk,
    /// What brokers show as the start of each connection's name.
    name: String,
    guide: Guide,
    is_resetting: bool,
    /// By pair.
    leases: BTreeMap<String, Arc<Lease>>,
    legs: BTreeMap<LegId, (mpsc::UnboundedSender<Frame>, AbortOnDropHandle<()>)>,
    /// Apart, so that a client that reads slowly holds up its deliveries and not its confirms.
    confirms: Events,
    deliveries: Events,
    /// The frames for the client.
    pub outgoing: VecDeque<Frame>,
    /// What it has done so far.
    pub total: Figures,
}

impl Relay {
    /// Begins to log in with the client's own `login`.
    pub fn start(
        edge: Arc<Edge>,
        mut guide: Guide,
        login: StartOk,
        name: String,
    ) -> Result<Self, Refusal> {
        let can = |what: &str| {
            let capabilities = login
                .client_properties
                .inner()
                .get("capabilities")
                .and_then(AMQPValue::as_field_table);
            capabilities.and_then(|all| all.inner().get(what)) == Some(&AMQPValue::Boolean(true))
        };
        let (notify_blocked, notify_cancel) =
            (can("connection.blocked"), can("consumer_cancel_notify"));
        let terms =
            Terms { patience: edge.patience, notify_blocked, notify_cancel, lot: rand::random() };
        let began = Instant::now();
        let mut this = Self {
            edge,
            session: Session::new(terms, guide.course()?, Default::default()),
            began,
            next_tick: began,
            login,
            name,
            guide,
            is_resetting: false,
            leases: BTreeMap::new(),
            legs: BTreeMap::new(),
            confirms: mpsc::channel(READ_AHEAD),
            deliveries: mpsc::channel(READ_AHEAD),
            outgoing: VecDeque::new(),
            total: Figures::default(),
        };
        this.act();
        Ok(this)
    }

    /// The session, to look at.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Does something to the session, and then what the session asks for.
    pub fn with<T>(&mut self, change: impl FnOnce(&mut Session) -> T) -> T {
        self.session.at(self.began.elapsed());
        let mut before = std::mem::take(&mut self.leases);
        self.session.set_leased(|pair, cluster| {
            let (pair, lease) = before
                .remove_entry(pair)
                .unwrap_or_else(|| (pair.to_owned(), self.edge.lease(course::parts(pair).0)));
            self.leases.entry(pair).or_insert(lease).permits(course::parts(cluster).0)
        });
        let result = change(&mut self.session);
        self.act();
        result
    }

    /// Waits for one thing to happen, and sees to it. It is safe to cancel.
    pub async fn turn(&mut self, takes_deliveries: bool) {
        tokio::select! {
            Some((leg, event)) = self.confirms.1.recv() => self.on_event(leg, event),
            Some((leg, event)) = self.deliveries.1.recv(), if takes_deliveries => self.on_event(leg, event),
            () = self.guide.news(), if self.session.is_serving() => self.on_news(),
            () = sleep_until(self.next_tick) => {
                self.next_tick += std::time::Duration::from_secs(3600);
                self.with(Session::tick);
            }
        }
    }

    fn on_event(&mut self, leg: LegId, event: Event) {
        self.with(|session| match event {
            Event::Opened(version) => session.leg_opened(leg, &version),
            Event::Frames(frames) => {
                frames.into_iter().for_each(|frame| session.from_leg(leg, frame))
            }
            Event::Lost(loss) => session.leg_lost(leg, &loss.detail, loss.refusal),
        });
    }

    fn on_news(&mut self) {
        match self.guide.course() {
            Ok(course) => self.with(|session| session.follow(course)),
            Err(refusal) if refusal.code == 403 => self.with(|session| session.abort(refusal)),
            Err(refusal) => self.with(|session| session.fail(refusal)),
        }
        if self.guide.takes_reset() {
            self.is_resetting = true;
            self.with(Session::reset);
        }
    }

    fn act(&mut self) {
        self.guide.admit(&mut self.session);
        for action in self.session.actions().collect::<Vec<_>>() {
            match action {
                Action::Client(frame) => self.outgoing.push_back(frame),
                Action::Leg(leg, frame) => {
                    if let Some((frames, _)) = self.legs.get(&leg) {
                        let _ = frames.send(frame);
                    }
                }
                Action::Connect { leg, cluster, endpoint, role } => {
                    self.connect(leg, &cluster, endpoint, role)
                }
                Action::Reset(leg) => _ = self.legs.remove(&leg),
                Action::Trouble { cluster, detail } => {
                    tracing::debug!(cluster, detail, "a cluster has failed a session");
                    self.edge.client.report_trouble(course::parts(&cluster).0, &detail);
                }
            }
        }
        let Figures { published, resent, consumed, uncopied } = self.guide.count(&mut self.session);
        self.total.published += published;
        self.total.resent += resent;
        self.total.consumed += consumed;
        self.total.uncopied += uncopied;
        if self.is_resetting && self.session.is_reset() {
            self.is_resetting = false;
            self.guide.reset_done();
        }
        self.next_tick = self.next_tick.min(Instant::now() + self.session.pause());
    }

    fn connect(&mut self, id: LegId, cluster: &str, endpoint: String, role: Role) {
        let (events, purpose) = match role {
            Role::Publishing => (self.confirms.0.clone(), "publishing"),
            Role::Consuming => (self.deliveries.0.clone(), "consuming"),
        };
        let mut login = self.login.clone();
        let name = AMQPValue::LongString(format!("tandem {}, {purpose}", self.name).into());
        login
            .client_properties
            .insert("capabilities".into(), capabilities())
            .insert("connection_name".into(), name);
        let leg = Leg {
            id,
            endpoint,
            vhost: course::parts(cluster).1.unwrap_or(&self.guide.vhost).to_owned(),
            login,
            tls: Arc::clone(&self.edge.tls),
            events,
        };
        // The session's window bounds what waits here.
        let (frames, waiting) = mpsc::unbounded_channel();
        self.legs.insert(id, (frames, AbortOnDropHandle::new(tokio::spawn(leg.run(waiting)))));
    }
}
