//! One client's AMQP connection, spread over a route's clusters so that they look like one broker.
//!
//! For each cluster a session opens up to two **legs**: a consuming connection, which owns the
//! queues and never publishes, and a publishing one, always with confirms. Each channel of a leg is
//! a **lane** with one job, so that an error on one cluster costs only that job there.
//!
//! The driver feeds it frames and the time, and does what [`Session::actions`] gives.

mod channel;
mod copies;
mod crossed;
mod deliver;
mod ending;
mod grants;
mod lanes;
mod legs;
mod memory;
mod ops;
mod outbox;
mod priority;
mod properties;
mod publish;
mod replies;
mod steer;
mod timeouts;
mod twins;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};

use crate::{Course, Frame, Refusal};
use channel::Channel;
use ending::Phase;
use legs::{Leg, Penalty};
use memory::Memory;
use outbox::Outbox;
use priority::Priorities;
use timeouts::Timeouts;
use twins::Twins;

/// The channels that a client may open. It is RabbitMQ's default.
pub const CHANNELS: u16 = 2_047;

/// Names a leg. One is never used again.
pub type LegId = u64;

/// What a leg is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It declares, gets and consumes.
    Consuming,
    /// It publishes.
    Publishing,
}

/// What the driver is to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Send this to the client.
    Client(Frame),
    /// Connect and log in. Frames for the leg may follow at once, and wait for that.
    Connect {
        /// The new leg.
        leg: LegId,
        /// The cluster.
        cluster: String,
        /// The broker's URL.
        endpoint: String,
        /// What it is for.
        role: Role,
    },
    /// Send this on a leg. After a close of its connection, wait for the answer and hang up.
    Leg(LegId, Frame),
    /// Reset a leg's socket. An ordinary close would let a blocked broker read what is in it later.
    Reset(LegId),
    /// Tell the control plane that a cluster has failed this edge.
    Trouble {
        /// The cluster.
        cluster: String,
        /// What happened.
        detail: String,
    },
}

/// What a session is started with.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// How long a cluster may leave a publish or a declaration unanswered, if there is another.
    pub patience: Duration,
    /// Whether the client wants to be told that it is blocked.
    pub notify_blocked: bool,
    /// Whether it wants to be told that a consumer has been cancelled.
    pub notify_cancel: bool,
    /// A random number, which names its queues and spreads it over brokers.
    pub lot: u64,
}

/// What a session has done since it was last asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Figures {
    /// Messages that a broker confirmed.
    pub published: u64,
    /// Messages that were sent again.
    pub resent: u64,
    /// Messages handed to the client.
    pub consumed: u64,
    /// Messages for an exchange without a link, whose copy the other cluster did not confirm.
    pub uncopied: u64,
}

/// See the module.
#[derive(Debug)]
pub struct Session {
    terms: Terms,
    course: Course,
    /// A reading of the driver's monotonic clock.
    now: Duration,
    phase: Phase,
    /// When the client last sent a frame, or could not.
    heard: Duration,
    channels: BTreeMap<u16, Channel>,
    /// The size of the frames that wait on those.
    waiting_bytes: usize,
    legs: BTreeMap<LegId, Leg>,
    /// The endpoints that have failed lately.
    failed: BTreeMap<String, Penalty>,
    /// Whether the client has needed more than to publish, and so needs every cluster.
    everywhere: bool,
    /// With a key, it needs only those that have these queues.
    queues: BTreeSet<String>,
    /// With a key, what it has done with each topic since it was last asked.
    usage: BTreeMap<String, Figures>,
    memory: Memory,
    /// The queues that are known to be fed by an exchange, under exchange federation.
    bound: BTreeSet<String>,
    priorities: Priorities,
    timeouts: Timeouts,
    outbox: Outbox,
    twins: Twins,
    /// The last number given to a leg, a lane, an operation or a name.
    serial: u64,
    /// Legs up to this one are from before a reset.
    reset_at: LegId,
    figures: Figures,
    actions: Vec<Action>,
}

impl Session {
    /// Begins to log in. The client is sent `connection.open-ok` once a broker has let it in.
    pub fn new(terms: Terms, course: Course, now: Duration) -> Self {
        let mut this = Self {
            terms,
            course: Course::default(),
            now,
            phase: Phase::Opening(now),
            heard: now,
            channels: BTreeMap::new(),
            waiting_bytes: 0,
            legs: BTreeMap::new(),
            failed: BTreeMap::new(),
            everywhere: false,
            queues: BTreeSet::new(),
            usage: BTreeMap::new(),
            memory: Memory::default(),
            bound: BTreeSet::new(),
            priorities: Priorities::default(),
            timeouts: Timeouts::default(),
            outbox: Outbox::default(),
            twins: Twins::default(),
            serial: 0,
            reset_at: 0,
            figures: Figures::default(),
            actions: Vec::new(),
        };
        this.follow(course);
        this
    }

    /// Sets the time for the calls that follow.
    pub fn at(&mut self, now: Duration) -> &mut Self {
        self.now = now;
        self
    }

    /// What is to be done, in order.
    pub fn actions(&mut self) -> std::vec::Drain<'_, Action> {
        self.actions.drain(..)
    }

    /// Takes the figures.
    pub fn figures(&mut self) -> Figures {
        std::mem::take(&mut self.figures)
    }

    /// Takes new directions.
    pub fn follow(&mut self, course: Course) {
        self.course = course;
        self.enforce_grants();
        self.sort_unsent();
        self.leave_withdrawn();
        self.give_up_replies();
        self.tick();
    }

    /// Does whatever is due. It is also how the session gets on after anything but a message.
    pub fn tick(&mut self) {
        if self.is_serving() {
            self.connect_everywhere();
            self.recall();
            self.attach_consumers();
            self.steer();
            self.see_to_twins();
            for number in self.channels.keys().copied().collect::<Vec<_>>() {
                self.work(number);
            }
        }
        self.see_to_phase();
    }

    /// How soon [`Self::tick`] is wanted.
    pub fn pause(&self) -> Duration {
        let is_idle = self.phase == Phase::Open
            && self.outbox.is_empty()
            && self.twins.is_empty()
            && self.legs.values().all(|leg| leg.is_open)
            && self.channels.values().all(Channel::is_idle);
        match is_idle {
            true => Duration::from_millis(500),
            false if self.outbox.held.is_empty() => self.terms.patience / 40,
            false => Duration::from_millis(10).min(self.terms.patience / 40),
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn tell(&mut self, channel: u16, method: AMQPClass) {
        self.actions.push(Action::Client(Frame::new(channel, method)));
    }

    /// Takes a frame from the client. Give it none unless [`Self::wants_frames`].
    pub fn from_client(&mut self, frame: Frame) {
        use connection::AMQPMethod::{Close, CloseOk, UpdateSecret};

        self.heard = self.now;
        match (&frame.method, frame.channel) {
            (AMQPClass::Connection(Close(_)), 0) => {
                self.end(Some(AMQPClass::Connection(CloseOk(connection::CloseOk {}))))
            }
            _ if !self.takes_frames() => {}
            (AMQPClass::Connection(UpdateSecret(_)), 0) => self.fail(
                Refusal::new(540, "NOT_IMPLEMENTED - a secret cannot be updated; connect again")
                    .of(&frame.method),
            ),
            (AMQPClass::Connection(_), _) | (_, 0) => self.fail(
                Refusal::new(503, "COMMAND_INVALID - that method does not belong on that channel")
                    .of(&frame.method),
            ),
            _ => self.on_channel_frame(frame),
        }
    }
}
