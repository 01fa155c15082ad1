//! A session's connections to brokers, and their channels.
//!
//! This part knows nothing of messages. What the brokers say, and what is lost with a channel, goes
//! to the other parts as an [`Event`].

mod channels;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Index;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};
use channels::UpstreamChannel;
pub(super) use channels::{Answer, ChannelId, Purpose, Requester};

use super::backoff::Backoff;
use super::{Action, Activity, BrokerInfo, Role, SessionConfig, UpstreamId};
use crate::{Frame, Refusal, RouteTable};

/// The first pause before a broker is tried again.
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Active,
    /// It gets no new work, and is closed when it has finished what it has.
    Retiring,
    Closing,
}

/// Why an upstream is to be replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Departure {
    Reset,
    Maintenance,
    Failure,
}

#[derive(Debug)]
pub(super) struct Upstream {
    pub(super) cluster: String,
    pub(super) pair: String,
    pub(super) endpoint: String,
    pub(super) role: Role,
    pub(super) state: State,
    /// Set once the broker has let it in.
    pub(super) broker: Option<BrokerInfo>,
    /// When it was begun, opened, or asked to close.
    pub(super) since: Duration,
    /// Since when it is to be replaced, and why.
    pub(super) departure: Option<(Duration, Departure)>,
    /// The broker's reason, while it is blocked.
    pub(super) blocked: Option<String>,
    /// When it last brought a frame.
    heard: Duration,
    /// What the driver has seen of its broker, on this connection and on those of other sessions.
    pub(super) activity: Activity,
    channels: BTreeMap<u16, UpstreamChannel>,
}

impl Upstream {
    pub(super) fn is_open(&self) -> bool {
        self.broker.is_some()
    }

    pub(super) fn is_at_least(&self, version: (u32, u32)) -> bool {
        self.broker.is_some_and(|broker| broker.version >= version)
    }
}

#[derive(Debug)]
pub(super) enum Event {
    /// The outcome of a request.
    Answer(ChannelId, Requester, Answer),
    /// A frame that no request asked for: a delivery, a confirm, a return or a cancel.
    Frame(ChannelId, Purpose, Frame),
    /// It follows the answers to the channel's requests. The refusal is the broker's, if no request
    /// caused it.
    ChannelClosed(ChannelId, Purpose, Option<Refusal>),
    /// A broker has taken back what a closed channel had.
    ChannelFree,
    /// It follows the closing of the upstream's channels.
    Closed { id: UpstreamId, was_active: bool, was_silent: bool },
}

#[derive(Debug)]
pub(super) struct Upstreams {
    config: SessionConfig,
    pub(super) now: Duration,
    all: BTreeMap<UpstreamId, Upstream>,
    /// The endpoints that have failed lately.
    failed: BTreeMap<String, Backoff>,
    /// The last number given to an upstream or a channel.
    serial: u64,
    actions: VecDeque<Action>,
    events: VecDeque<Event>,
    /// Those whose sockets have ended. They can be looked at until the last event has been taken.
    gone: Vec<UpstreamId>,
    /// The client's last `connection.update-secret`, which each new upstream repeats.
    secret: Option<Frame>,
}

impl Index<UpstreamId> for Upstreams {
    type Output = Upstream;

    fn index(&self, id: UpstreamId) -> &Upstream {
        &self.all[&id]
    }
}

impl Upstreams {
    pub(super) fn new(config: SessionConfig, now: Duration) -> Self {
        let (all, failed, actions, events, gone, secret) = Default::default();
        Self { config, now, all, failed, serial: 0, actions, events, gone, secret }
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(super) fn has_events(&self) -> bool {
        !self.events.is_empty() || !self.gone.is_empty()
    }

    pub(super) fn poll_event(&mut self) -> Option<Event> {
        if self.events.is_empty() {
            self.gone.drain(..).for_each(|id| _ = self.all.remove(&id));
        }
        self.events.pop_front()
    }

    pub(super) fn get(&self, id: UpstreamId) -> Option<&Upstream> {
        self.all.get(&id)
    }

    fn get_mut(&mut self, id: UpstreamId) -> &mut Upstream {
        self.all.get_mut(&id).expect("the upstream exists")
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (UpstreamId, &Upstream)> {
        self.all.iter().map(|(id, upstream)| (*id, upstream))
    }

    pub(super) fn ids(&self, is_wanted: impl Fn(&Upstream) -> bool) -> Vec<UpstreamId> {
        self.iter().filter(|(_, upstream)| is_wanted(upstream)).map(|(id, _)| id).collect()
    }

    /// The one that takes the cluster's new work in that role.
    pub(super) fn active(&self, cluster: &str, role: Role) -> Option<UpstreamId> {
        let mut active = self.iter().filter(|(_, it)| it.state == State::Active && it.role == role);
        active.find(|(_, it)| it.cluster == cluster).map(|(id, _)| id)
    }

    /// A broker of the cluster that may be tried now.
    pub(super) fn endpoint<'a>(&self, routes: &'a RouteTable, cluster: &str) -> Option<&'a String> {
        let mut all = routes.cluster(cluster)?.endpoints_from(self.config.seed);
        all.find(|it| !self.failed.get(*it).is_some_and(|backoff| backoff.holds(self.now)))
    }

    /// The cluster's upstream in that role, which is begun if there is none and a broker can be tried.
    pub(super) fn connect(
        &mut self,
        routes: &RouteTable,
        cluster: &str,
        role: Role,
    ) -> Option<UpstreamId> {
        if let Some(id) = self.active(cluster, role) {
            return Some(id);
        }
        let endpoint = self.endpoint(routes, cluster)?.clone();
        self.serial += 1;
        let upstream = Upstream {
            cluster: cluster.to_owned(),
            pair: routes.cluster(cluster)?.pair.clone(),
            endpoint: endpoint.clone(),
            role,
            state: State::Active,
            broker: None,
            since: self.now,
            departure: None,
            blocked: None,
            heard: self.now,
            activity: Activity::default(),
            channels: BTreeMap::new(),
        };
        let (id, cluster) = (self.serial, cluster.to_owned());
        self.actions.push_back(Action::Connect { upstream: id, cluster, endpoint, role });
        self.all.insert(id, upstream);
        Some(id)
    }

    pub(super) fn handle_opened(&mut self, id: UpstreamId, broker: BrokerInfo) {
        let now = self.now;
        let upstream = self.get_mut(id);
        (upstream.broker, upstream.since, upstream.heard) = (Some(broker), now, now);
        self.actions.extend(self.secret.clone().map(|update| Action::Upstream(id, update)));
    }

    /// Passes a new secret on. Gives whether any broker is going to answer.
    pub(super) fn update_secret(&mut self, update: Frame) -> bool {
        let open = self.ids(|it| it.is_open() && it.state != State::Closing);
        self.actions.extend(open.iter().map(|id| Action::Upstream(*id, update.clone())));
        self.secret = Some(update);
        !open.is_empty()
    }

    pub(super) fn handle_activity(&mut self, id: UpstreamId, activity: Activity) {
        self.get_mut(id).activity = activity;
    }

    pub(super) fn handle_frame(&mut self, id: UpstreamId, frame: Frame) {
        use connection::AMQPMethod::{Blocked, Unblocked};

        let now = self.now;
        let upstream = self.get_mut(id);
        upstream.heard = now;
        match frame.method {
            _ if upstream.state == State::Closing => {}
            AMQPClass::Connection(Blocked(it)) => upstream.blocked = Some(it.reason.into()),
            AMQPClass::Connection(Unblocked(_)) => upstream.blocked = None,
            _ => self.handle_channel_frame(id, frame),
        }
    }

    /// The socket has ended. `refusal` is the broker's, if it gave one.
    pub(super) fn handle_lost(&mut self, id: UpstreamId, loss: &super::Loss) {
        let upstream = &self[id];
        // Anyone may close a connection that has worked. Only the next attempt shows more.
        if upstream.is_open() && self.now >= upstream.since + self.config.confirm_timeout {
            self.failed.remove(&upstream.endpoint.clone());
        } else if upstream.state != State::Closing {
            self.avoid(id, &loss.detail);
        }
        self.end(id, loss.refusal.as_ref(), loss.was_silent);
        self.gone.push(id);
        self.actions.push_back(Action::Reset(id));
    }

    /// Keeps the upstream's broker from being tried for a while, and reports it.
    pub(super) fn avoid(&mut self, id: UpstreamId, detail: &str) {
        let Upstream { endpoint, cluster, .. } = &self.all[&id];
        self.failed.entry(endpoint.clone()).or_default().add(self.now, RECONNECT_PAUSE);
        let (cluster, detail) = (cluster.clone(), detail.to_owned());
        self.actions.push_back(Action::ReportFailure { cluster, detail });
    }

    /// When the upstream's broker last showed that it runs.
    pub(super) fn broker_heard(&self, id: UpstreamId) -> Duration {
        let same = self.all.values().filter(|it| it.endpoint == self[id].endpoint && it.is_open());
        same.map(|it| it.heard.max(it.activity.heard)).max().unwrap_or_default()
    }

    /// When the upstream itself last brought a frame.
    pub(super) fn heard(&self, id: UpstreamId) -> Duration {
        self[id].heard
    }

    /// Ends it at once, by a reset of its socket.
    pub(super) fn abort(&mut self, id: UpstreamId) {
        self.end(id, None, false);
        self.gone.push(id);
        self.actions.push_back(Action::Reset(id));
    }

    /// Ends it in the ordinary way, so that the broker sees what it has been sent.
    pub(super) fn close(&mut self, id: UpstreamId) {
        let upstream = &self[id];
        if !upstream.is_open() || upstream.blocked.is_some() {
            return self.abort(id);
        }
        self.end(id, None, false);
        let close = Frame::new(0, Refusal::new(200, "Goodbye").close_connection());
        self.actions.push_back(Action::Upstream(id, close));
    }

    fn end(&mut self, id: UpstreamId, refusal: Option<&Refusal>, was_silent: bool) {
        let now = self.now;
        let upstream = self.get_mut(id);
        let before = std::mem::replace(&mut upstream.state, State::Closing);
        if before == State::Closing {
            return;
        }
        upstream.since = now;
        self.end_channels(id, refusal);
        let was_active = before == State::Active;
        self.events.push_back(Event::Closed { id, was_active, was_silent });
    }

    pub(super) fn retire(&mut self, id: UpstreamId) {
        self.get_mut(id).state = State::Retiring;
    }

    /// Whether it is finishing its work after a reset or for maintenance, with nothing wrong with it.
    pub(super) fn is_retiring_by_plan(&self, id: UpstreamId) -> bool {
        self.get(id).is_some_and(|it| {
            it.state == State::Retiring
                && it.departure.is_some_and(|(_, why)| why != Departure::Failure)
        })
    }

    pub(super) fn set_departure(&mut self, id: UpstreamId, why: Option<Departure>) {
        let now = self.now;
        let departure = &mut self.get_mut(id).departure;
        if departure.map(|(_, why)| why) != why {
            *departure = why.map(|why| (now, why));
        }
    }

    /// Marks those whose brokers the routes no longer name. One that is open stays if its cluster has
    /// no other broker, since it may still work, and its temporary queues would go with it.
    pub(super) fn follow(&mut self, routes: &RouteTable) {
        for id in self.ids(|it| it.state == State::Active) {
            let upstream = &self[id];
            let cluster = routes.cluster(&upstream.cluster);
            let is_kept = cluster.is_some_and(|cluster| {
                cluster.endpoints.contains(&upstream.endpoint)
                    || upstream.is_open() && (routes.overlay || cluster.endpoints.is_empty())
            });
            let why = match cluster {
                _ if is_kept => {
                    upstream.departure.map(|it| it.1).filter(|it| *it == Departure::Reset)
                }
                Some(cluster) if !cluster.is_failing(&upstream.endpoint) => {
                    Some(Departure::Maintenance)
                }
                _ => Some(Departure::Failure),
            };
            self.set_departure(id, why);
        }
    }

    /// Ends those that take too long to close.
    pub(super) fn handle_timeout(&mut self) {
        let late = self.now.checked_sub(self.config.confirm_timeout);
        for id in self.ids(|it| it.state == State::Closing && Some(it.since) <= late) {
            self.abort(id);
        }
    }

    pub(super) fn check_invariants(&self) {
        assert!(self.events.is_empty(), "an event was left undispatched");
        for (id, upstream) in self.iter() {
            let active = self.active(&upstream.cluster, upstream.role);
            assert!(upstream.state != State::Active || active == Some(id), "two are active");
            assert!(upstream.state != State::Closing || upstream.channels.is_empty());
            upstream.channels.values().for_each(|channel| channel.check_invariants(upstream.role));
        }
    }
}
