//! Carries out one RocketMQ client's requests. `tandem_edge::rocketmq` decides where each one goes.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tandem_edge::rocketmq::{
    Broker, Dispatch, NextAttempt, SendAttempts, SendRequest, SendStatus, TopicRoutes, is_read,
    reply_for_client, reply_for_unanswered, request_for_broker, request_for_client, restore_alias,
};
use tandem_remoting::code::{self, reply};
use tandem_remoting::{Command, write_route};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::shared::{SharedState, View};
use super::upstreams::{BrokerRequest, Upstreams};
use crate::registry::Registration;

/// How old a topic's cached routes may be when they answer a client's look-up, and when they redirect a
/// send.
const LOOKUP_MAX_AGE: Duration = Duration::from_millis(500);
const SEND_MAX_AGE: Duration = Duration::from_secs(10);
/// How long a broker has to reply. It is longer than a client lets a broker hold a pull.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a pull from a retired broker waits for its empty reply.
const RETIRED_PULL_DELAY: Duration = Duration::from_secs(5);
/// The most brokers that are asked a question which any of them can answer.
const MAX_BROKERS_ASKED: usize = 8;
/// A client sends its heartbeat once for each broker, but the proxy has passed the first to all of them.
/// Repeats within this time are answered locally.
const HEARTBEAT_REPEAT_WINDOW: Duration = Duration::from_secs(1);
/// The most requests from brokers that can await the client's reply.
const MAX_AWAITED: usize = 256;

/// The state of one client's connection. Its requests are handled concurrently.
pub(super) struct Session<'a> {
    shared: &'a SharedState,
    entry: Registration,
    /// The proxy's address, which the client is given for every broker.
    address: String,
    upstreams: Upstreams,
    /// When a heartbeat last reached the brokers.
    last_broadcast: Mutex<Option<Instant>>,
    /// Maps the request id (`opaque`) that the client was given to the server that asked and its own id.
    awaited: Mutex<BTreeMap<i32, (String, i32)>>,
}

impl<'a> Session<'a> {
    pub(super) fn new(
        shared: &'a SharedState,
        entry: Registration,
        local: SocketAddr,
    ) -> (Self, mpsc::Receiver<BrokerRequest>) {
        let (upstreams, broker_requests) = Upstreams::new();
        let address = shared
            .advertise
            .clone()
            .unwrap_or_else(|| format!("{}:{}", local.ip().to_canonical(), local.port()));
        (
            Self {
                shared,
                entry,
                address,
                upstreams,
                last_broadcast: Mutex::default(),
                awaited: Mutex::default(),
            },
            broker_requests,
        )
    }

    /// Rewrites a broker's request for the client, and remembers where the reply must go.
    pub(super) fn handle_broker_request(
        &self,
        BrokerRequest { request, cluster, broker, address }: BrokerRequest,
    ) -> Command {
        let mut request =
            request_for_client(request, &broker, &self.shared.alias(&cluster, &broker));
        if request.wants_reply() {
            let mut awaited = self.awaited.lock();
            let opaque = awaited.last_key_value().map_or(0, |(last, _)| last.wrapping_add(1));
            awaited.insert(opaque, (address, std::mem::replace(&mut request.opaque, opaque)));
            if awaited.len() > MAX_AWAITED {
                awaited.pop_first();
            }
        }
        request
    }

    /// Handles a request or a reply from the client. Returns the reply to send back, if one is due.
    pub(super) async fn handle_client_command(&self, mut command: Command) -> Option<Command> {
        if command.is_reply() {
            let address;
            (address, command.opaque) = self.awaited.lock().remove(&command.opaque)?;
            let _ = timeout(REPLY_TIMEOUT, self.upstreams.existing(&address)?.send(&command)).await;
            return None;
        }
        let answer = match self.shared.view().await {
            Some(view) => self.answer(&view, &command).await,
            None => command.refuse(
                reply::ERROR,
                format!(
                    "this proxy has no directions for a RocketMQ route named {}",
                    self.shared.route
                ),
            ),
        };
        command.wants_reply().then(|| reply_for_client(&command, answer))
    }

    async fn answer(&self, view: &View, request: &Command) -> Command {
        self.upstreams.reset(view.reset);
        match view.table.dispatch(request) {
            Dispatch::Reply(answer) => answer,
            Dispatch::DelayedReply(answer) => {
                sleep(RETIRED_PULL_DELAY).await;
                answer
            }
            Dispatch::Route(topic) => {
                let routes = self.shared.routes(&view.table, &topic, LOOKUP_MAX_AGE).await;
                match view.table.route(&routes) {
                    none if none.is_empty() => request.refuse(
                        reply::NO_TOPIC,
                        "no broker of this proxy's route is known to have that topic",
                    ),
                    queues => request.reply(reply::OK).with_body(write_route(
                        &queues,
                        &self.shared.route,
                        &self.address,
                    )),
                }
            }
            Dispatch::Send(named, send) => self.send(view, request, named, &send).await,
            Dispatch::Forward(broker) => {
                let address = if is_read(request.code) { &broker.reader } else { &broker.master };
                self.forward(broker, address, &request_for_broker(request, broker), REPLY_TIMEOUT)
                    .await
                    .map(|answer| restore_alias(request, broker, answer))
                    .unwrap_or_else(|error| reply_for_unanswered(request, broker, &error))
            }
            Dispatch::Broadcast => self.broadcast(view, request).await,
            Dispatch::AnyBroker => self
                .ask_any(view.table.readable_brokers().collect(), request)
                .await
                .unwrap_or_else(|| request.refuse(reply::ERROR, "no broker answers")),
            Dispatch::EachCluster => self.assign(view, request).await,
            Dispatch::EndTransaction => {
                let holder = self.shared.half_messages.lock().holder(&view.table, request);
                let Some(broker) = holder else {
                    // The producer expects no reply, so only this shows why its message is late.
                    tracing::warn!(
                        "left a transaction to its broker's check: its half message is unknown"
                    );
                    return request.refuse(
                        reply::ERROR,
                        "this proxy does not know that half message; its broker will check the transaction",
                    );
                };
                self.forward(broker, &broker.master, request, REPLY_TIMEOUT)
                    .await
                    .unwrap_or_else(|error| reply_for_unanswered(request, broker, &error))
            }
        }
    }

    /// Asks `brokers` in turn until one succeeds. Returns the last reply, or `None` if none answers.
    async fn ask_any(&self, mut brokers: Vec<&Broker>, request: &Command) -> Option<Command> {
        let mut last = None;
        brokers.sort_by_key(|broker| self.shared.is_suspect(&broker.reader));
        for broker in brokers.into_iter().take(MAX_BROKERS_ASKED) {
            match self.forward(broker, &broker.reader, request, self.shared.confirm_timeout).await {
                Ok(answer) if answer.code == reply::OK => return Some(answer),
                answer => last = answer.ok().or(last),
            }
        }
        last
    }

    /// Answers a consumer's request for its queues, with those of every cluster that answers.
    async fn assign(&self, View { table, .. }: &View, request: &Command) -> Command {
        let answers = join_all(table.clusters.keys().map(async |cluster| {
            let brokers = table.readable_brokers().filter(|broker| broker.cluster == *cluster);
            Some((cluster.as_str(), self.ask_any(brokers.collect(), request).await?))
        }));
        let answers: Vec<_> = answers.await.into_iter().flatten().collect();
        table.merge_assignments(request, &answers).unwrap_or_else(|cause| {
            // A client shows this only in its own log.
            tracing::error!(cause, "a consumer gets no queues");
            request.refuse(reply::ERROR, cause)
        })
    }

    /// Sends `request` to one server, and returns its reply. A server that fails is marked as suspect.
    async fn forward(
        &self,
        broker: &Broker,
        address: &str,
        request: &Command,
        limit: Duration,
    ) -> io::Result<Command> {
        let call = async {
            let connection = self.upstreams.get_or_connect(broker, address).await?;
            if request.wants_reply() {
                connection.call(request.clone()).await
            } else {
                connection.send(request).await.map(|()| request.reply(reply::OK))
            }
        };
        let answer = timeout(limit, call).await.unwrap_or_else(|late| Err(late.into()));
        answer.inspect_err(|error| self.shared.mark_suspect(broker, address, &error.to_string()))
    }

    /// Sends a heartbeat or an unregistration to every readable broker. Succeeds if any of them does.
    async fn broadcast(&self, view: &View, request: &Command) -> Command {
        let heartbeat = (request.code == code::HEARTBEAT).then(|| request.clone());
        let is_same = self
            .upstreams
            .heartbeat
            .lock()
            .as_ref()
            .is_some_and(|last| heartbeat.is_some() && last.body == request.body);
        if is_same
            && self.last_broadcast.lock().is_some_and(|at| at.elapsed() < HEARTBEAT_REPEAT_WINDOW)
        {
            return request.reply(reply::OK);
        }
        *self.upstreams.heartbeat.lock() = heartbeat;
        let answers = join_all(view.table.readable_brokers().map(|broker| {
            self.forward(broker, &broker.reader, request, self.shared.confirm_timeout)
        }))
        .await;
        let best = answers.into_iter().flatten().min_by_key(|answer| answer.code != reply::OK);
        *self.last_broadcast.lock() =
            best.as_ref().filter(|best| best.code == reply::OK).map(|_| Instant::now());
        // Drop the reply's fields. They could make the client shorten its heartbeats, and the proxy needs a
        // full one for each new connection.
        best.map_or_else(
            || request.refuse(reply::ERROR, "no broker answers"),
            |best| request.refuse(best.code, best.remark.unwrap_or_default()),
        )
    }

    /// Tries a send on one broker after another, as [`SendAttempts`] decides.
    async fn send(
        &self,
        view: &View,
        request: &Command,
        named: &Broker,
        send: &SendRequest,
    ) -> Command {
        let mut attempts = SendAttempts::new(request, named, send);
        let is_suspect = |address: &str| self.shared.is_suspect(address);
        loop {
            let latest = self.shared.view().await;
            let View { table, lease, .. } = latest.as_deref().unwrap_or(view);
            let may_publish =
                |cluster: &str| lease.as_ref().is_none_or(|lease| lease.permits(cluster));
            let routes = if attempts.needs_routes(table, is_suspect) {
                self.shared.routes(table, &send.topic, SEND_MAX_AGE).await
            } else {
                TopicRoutes::new().into()
            };
            let (broker, result) =
                match attempts.next_attempt(table, &routes, is_suspect, may_publish) {
                    NextAttempt::Try { broker, request, may_time_out } => {
                        let limit =
                            if may_time_out { self.shared.confirm_timeout } else { REPLY_TIMEOUT };
                        (broker, self.forward(broker, &broker.master, &request, limit).await)
                    }
                    NextAttempt::GiveUp(reply) => return reply,
                };
            if send.is_half
                && let Ok(reply) = &result
            {
                self.shared.half_messages.lock().record(send, broker, reply);
            }
            let outcome = attempts.handle_result(broker, result, may_publish(&broker.cluster));
            if outcome.is_broker_unavailable {
                self.shared.mark_suspect(broker, &broker.master, "it refuses sends");
            }
            match outcome.status {
                SendStatus::Confirmed { reply, resent } => {
                    self.entry.confirmed(&broker.cluster, resent);
                    self.shared.watch.count_published(1);
                    return reply;
                }
                SendStatus::Unconfirmed(reply) => return reply,
                SendStatus::Retry => {}
            }
        }
    }
}
