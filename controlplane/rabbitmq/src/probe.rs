//! The publish probe: it publishes through one broker in a loop, and records the broker's state.
//!
//! A confirm means that the broker works. While a confirm is late, the probe pings on a second channel, to
//! tell a stalled broker, which answers, from a silent one.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame};
use amq_protocol::protocol::{AMQPClass, basic, connection, queue};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tandem_core::health::BrokerState;
use tandem_core::objects::{OWN_VHOST, PROBE_QUEUE};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::BrokerAccess;
use crate::amqp::{Connection, ConnectionError, PING_CHANNEL, PUBLISH_CHANNEL, quorum_queue};
use crate::management_client::{ManagementClient, ManagementError};
use crate::tracker::ObservationTracker;

/// The length of the probe's queue. Nothing consumes from it, so it drops its oldest messages.
const QUEUE_LENGTH: i64 = 16;
/// The shortest pause between two probes, however many edges ask for one.
const LEAST_INTERVAL: Duration = Duration::from_millis(20);
/// How often the broker is pinged while a confirm is late.
const PING_INTERVAL: Duration = Duration::from_millis(250);
/// How often another message is published while a confirm is late, in case the first was lost.
const REPUBLISH_INTERVAL: Duration = Duration::from_secs(1);
/// How long a broker may leave every request unanswered before it counts as silent.
const SILENCE_LIMIT: Duration = Duration::from_secs(1);
/// A broker that recently took this long to answer is busy. Its silence limit grows by ten times its slowest
/// answer, up to `BUSY_SILENCE_LIMIT`.
const SLOW_ANSWER: Duration = Duration::from_millis(50);
const BUSY_SILENCE_LIMIT: Duration = Duration::from_secs(4);
/// How long a slow answer is remembered.
const BUSY_FOR: Duration = Duration::from_secs(5);
/// The silence limit of a blocked connection, which receives only a heartbeat every second or two.
const BLOCKED_SILENCE_LIMIT: Duration = Duration::from_secs(4);
/// After this much silence, the connection is replaced with a new one.
const ABANDON_AFTER: Duration = Duration::from_secs(5);
/// A connection that answers but does not confirm is replaced after this long.
const ABANDON_STALLED_AFTER: Duration = Duration::from_secs(15);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
/// The pause after a configuration error. Each refused login is logged by the broker, and may count against
/// the account.
const MISCONFIGURED_PAUSE: Duration = Duration::from_secs(2);
/// How long creating a vhost may take.
const VHOST_LIMIT: Duration = Duration::from_secs(10);
/// How many times the probe tries to log in to a new vhost, which may still be starting.
const VHOST_ATTEMPTS: u32 = 25;
/// How long the probe stays in the fallback vhost before it tries Tandem's own again, if creating that failed
/// for a reason other than permissions.
const VHOST_RETRY: Duration = Duration::from_secs(60);

/// When the probe publishes.
pub(crate) struct Pace {
    /// The pause between a confirm and the next publish. It bounds how soon an alarm is seen.
    pub(crate) interval: Mutex<Duration>,
    /// Cuts a pause short.
    pub(crate) probe_now: Notify,
}

/// Connects and probes forever, reconnecting after each failure.
pub(crate) async fn run(
    access: &BrokerAccess,
    tls: &Arc<ClientConfig>,
    tracker: &ObservationTracker,
    pace: &Pace,
) {
    loop {
        let began = Instant::now();
        let failure = match connect_to_probe_vhost(access, tls, tracker).await {
            Ok((connection, limit)) => {
                match timeout(limit, ProbeSession::new(connection, tracker, pace).run()).await {
                    Err(_) => continue,
                    // Anyone may close a working connection. Only the next attempt shows whether the broker
                    // is down.
                    Ok(ConnectionError::Closed(_) | ConnectionError::Unreachable(_))
                        if tracker.had_working_connection(began) =>
                    {
                        sleep_until(began + LEAST_INTERVAL).await;
                        continue;
                    }
                    Ok(ConnectionError::Closed(detail)) => {
                        tracker.record_state(BrokerState::Stalled, detail, began);
                        sleep(RECONNECT_PAUSE).await;
                        continue;
                    }
                    Ok(failure) => failure,
                }
            }
            Err(failure) => failure,
        };
        match failure {
            ConnectionError::Closed(detail) => {
                tracker.record_connect_failure(BrokerState::Stopped, detail, began)
            }
            ConnectionError::Unreachable(detail) => {
                tracker.record_connect_failure(BrokerState::Silent, detail, began)
            }
            // Where DNS names follow processes, as on Kubernetes, a dead broker's name stops resolving.
            ConnectionError::Unresolved(detail) if tracker.has_logged_in() => {
                tracker.record_connect_failure(BrokerState::Stopped, detail, began)
            }
            ConnectionError::Misconfigured(error) | ConnectionError::Unresolved(error) => {
                tracker.record_config_error(error);
                sleep(MISCONFIGURED_PAUSE).await;
            }
        }
        sleep(LEAST_INTERVAL).await;
        let _ = timeout(RECONNECT_PAUSE, pace.probe_now.notified()).await;
    }
}

const NO_ANSWER: &str = "it does not answer";

/// Connects to the probe's vhost, creating Tandem's own if it is missing, or falling back to the configured
/// one. Also returns how long to keep the connection.
async fn connect_to_probe_vhost(
    access: &BrokerAccess,
    tls: &Arc<ClientConfig>,
    tracker: &ObservationTracker,
) -> Result<(Connection, Duration), ConnectionError> {
    let (mut vhost, mut limit) = (access.probe_vhost(), Duration::MAX);
    let (mut own_attempts, mut attempts, mut is_outside_user) = (0, 0, false);
    loop {
        match connect(access, vhost, tls, tracker).await {
            Ok(connection) => {
                tracker.record_login(vhost == OWN_VHOST);
                return Ok((connection, limit));
            }
            Err(failure) if vhost == OWN_VHOST && failure.is_own_vhost_refused() => {
                own_attempts += 1;
                let made = match own_attempts {
                    1 => {
                        async {
                            ManagementClient::new(access, VHOST_LIMIT).await?.make_own_vhost().await
                        }
                        .await
                    }
                    _ if is_outside_user => Err(ManagementError::Withheld(failure.to_string())),
                    VHOST_ATTEMPTS => return Err(failure),
                    _ => Ok(()),
                };
                match made {
                    // A user from LDAP or OAuth cannot be given permissions, but may have them already.
                    Err(ManagementError::Refused(_)) => is_outside_user = true,
                    Err(_) if access.vhost == OWN_VHOST => return Err(failure),
                    Err(ManagementError::Denied(_)) => vhost = &access.vhost,
                    // Several nodes create the vhost at once, and the broker may fail all but one of them.
                    Ok(()) | Err(ManagementError::Failing(_)) => sleep(RECONNECT_PAUSE).await,
                    Err(_) => (vhost, limit) = (&access.vhost, VHOST_RETRY),
                }
            }
            // A load balancer may pick a broker that has just died, and then one that works.
            Err(ConnectionError::Closed(_)) if attempts + 1 < tracker.brokers_behind_address() => {
                attempts += 1
            }
            Err(failure) => return Err(failure),
        }
    }
}

/// Logs in. A slow login is reported as silence but is allowed to continue, or a loaded broker would never
/// finish one.
async fn connect(
    access: &BrokerAccess,
    vhost: &str,
    tls: &Arc<ClientConfig>,
    tracker: &ObservationTracker,
) -> Result<Connection, ConnectionError> {
    let began = Instant::now();
    let mut opening = pin!(Connection::open(access, vhost, tls));
    // A login takes five round trips, or seven with TLS.
    if let Ok(opened) = timeout(SILENCE_LIMIT * 2, &mut opening).await {
        return opened;
    }
    tracker.record_connect_failure(BrokerState::Silent, NO_ANSWER.into(), began);
    timeout(ABANDON_AFTER, opening)
        .await
        .unwrap_or_else(|_| Err(ConnectionError::Unreachable(NO_ANSWER.into())))
}

/// The probe's state on one connection.
struct ProbeSession<'a> {
    connection: Connection,
    tracker: &'a ObservationTracker,
    pace: &'a Pace,
    last_published: Instant,
    /// When the oldest message since the last confirm was sent.
    unconfirmed_since: Option<Instant>,
    /// When the oldest request since the last received frame was sent.
    unanswered_since: Option<Instant>,
    last_heard: Instant,
    /// How long the slowest recent answer took, and when it came.
    slowest: (Duration, Instant),
    /// The alarm that the broker has announced.
    alarm: Option<String>,
    /// Set between a returned message and its confirm. That confirm proves nothing, since no queue took part.
    returned: bool,
}

impl<'a> ProbeSession<'a> {
    fn new(connection: Connection, tracker: &'a ObservationTracker, pace: &'a Pace) -> Self {
        let now = Instant::now();
        let (unconfirmed_since, unanswered_since) = (None, None);
        Self {
            connection,
            tracker,
            pace,
            last_published: now,
            unconfirmed_since,
            unanswered_since,
            last_heard: now,
            slowest: (Duration::ZERO, now),
            alarm: None,
            returned: false,
        }
    }

    async fn run(mut self) -> ConnectionError {
        let mut wake = Instant::now();
        loop {
            let idle = self.unconfirmed_since.is_none() && self.alarm.is_none();
            // Read first: after a pause of this process, the answer may have arrived long ago.
            let step = tokio::select! {
                biased;
                frame = self.connection.receive() => match frame {
                    Ok(method) => self.on_frame(method).await,
                    Err(failure) => Err(failure),
                },
                () = sleep_until(wake) => self.on_timer().await.map(|()| Some(PING_INTERVAL)),
                () = self.pace.probe_now.notified(), if idle => {
                    wake = wake.min(self.last_published + LEAST_INTERVAL);
                    Ok(None)
                }
            };
            match step {
                Ok(Some(pause)) => wake = Instant::now() + pause,
                Ok(None) => {}
                Err(failure) => return failure,
            }
        }
    }

    /// Handles a received frame. Returns the pause until the next publish, if this frame calls for one.
    async fn on_frame(
        &mut self,
        method: Option<AMQPClass>,
    ) -> Result<Option<Duration>, ConnectionError> {
        self.last_heard = Instant::now();
        let took = self.unanswered_since.take().map_or(Duration::ZERO, |since| since.elapsed());
        if took >= self.slowest.0 || self.slowest.1.elapsed() >= BUSY_FOR {
            self.slowest = (took, self.last_heard);
        }
        match method {
            Some(AMQPClass::Basic(basic::AMQPMethod::Ack(_)))
                if std::mem::take(&mut self.returned) => {}
            Some(AMQPClass::Basic(basic::AMQPMethod::Ack(_))) if self.alarm.is_none() => {
                return Ok(Some(self.confirmed()));
            }
            // Declare the queue only when it is missing, since a declaration hangs during a partition.
            Some(AMQPClass::Basic(basic::AMQPMethod::Return(_))) => {
                self.returned = true;
                self.connection.send(&[quorum_queue(PROBE_QUEUE, QUEUE_LENGTH)]).await?;
            }
            // A policy makes the full queue reject messages, which the broker does without asking the other
            // brokers. A purge makes room, and needs a majority just as a confirm does.
            Some(AMQPClass::Basic(basic::AMQPMethod::Nack(_))) => {
                let purge = queue::Purge { queue: PROBE_QUEUE.into(), nowait: false };
                let purge = AMQPClass::Queue(queue::AMQPMethod::Purge(purge));
                self.connection.send(&[AMQPFrame::Method(PUBLISH_CHANNEL, purge)]).await?;
            }
            Some(AMQPClass::Queue(queue::AMQPMethod::PurgeOk(_))) if self.alarm.is_none() => {
                return Ok(Some(self.confirmed()));
            }
            Some(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(_))) => self.publish().await?,
            Some(AMQPClass::Connection(connection::AMQPMethod::Blocked(blocked))) => {
                self.alarm = Some(crate::tracker::describe_alarm(blocked.reason.as_str()));
            }
            Some(AMQPClass::Connection(connection::AMQPMethod::Unblocked(_))) => {
                (self.alarm, self.unconfirmed_since) = (None, None);
                return Ok(Some(Duration::ZERO));
            }
            _ => {}
        }
        if let Some(alarm) = &self.alarm {
            self.tracker.record_state(BrokerState::Blocked, alarm.clone(), self.last_heard);
        }
        Ok(None)
    }

    /// Records that the broker works, and returns the pause until the next publish.
    fn confirmed(&mut self) -> Duration {
        self.unconfirmed_since = None;
        self.tracker.record_state(BrokerState::Confirming, String::new(), self.last_heard);
        *self.pace.interval.lock()
    }

    fn silence_limit(&self) -> Duration {
        let slowest = Some(self.slowest.0).filter(|slowest| *slowest >= SLOW_ANSWER);
        (SILENCE_LIMIT + slowest.unwrap_or_default() * 10).min(BUSY_SILENCE_LIMIT)
    }

    async fn on_timer(&mut self) -> Result<(), ConnectionError> {
        let (silence, limit) = match self.alarm {
            Some(_) => (self.last_heard.elapsed(), BLOCKED_SILENCE_LIMIT),
            None => (
                self.unanswered_since.map_or(Duration::ZERO, |since| since.elapsed()),
                self.silence_limit(),
            ),
        };
        if silence >= ABANDON_AFTER {
            return Err(ConnectionError::Unreachable(NO_ANSWER.into()));
        }
        if silence >= limit {
            self.tracker.record_state(BrokerState::Silent, NO_ANSWER.into(), Instant::now());
            return Ok(());
        }
        // The broker does not read from a blocked connection, so anything written would only pile up.
        if self.alarm.is_some() {
            return Ok(());
        }
        let Some(since) = self.unconfirmed_since else { return self.publish().await };
        const NO_CONFIRM: &str = "it answers, but does not confirm";
        self.tracker.record_state(BrokerState::Stalled, NO_CONFIRM.into(), since);
        if since.elapsed() >= ABANDON_STALLED_AFTER {
            return Err(ConnectionError::Closed(NO_CONFIRM.into()));
        }
        if self.last_published.elapsed() >= REPUBLISH_INTERVAL {
            self.publish().await?;
        }
        self.unanswered_since.get_or_insert_with(Instant::now);
        let ping = basic::AMQPMethod::Qos(basic::Qos { prefetch_count: 1, global: false });
        self.connection.send(&[AMQPFrame::Method(PING_CHANNEL, AMQPClass::Basic(ping))]).await
    }

    async fn publish(&mut self) -> Result<(), ConnectionError> {
        self.last_published = Instant::now();
        self.unconfirmed_since.get_or_insert(self.last_published);
        self.unanswered_since.get_or_insert(self.last_published);
        let publish = basic::Publish {
            exchange: "".into(),
            routing_key: PROBE_QUEUE.into(),
            mandatory: true,
            immediate: false,
        };
        let header = AMQPContentHeader {
            class_id: basic::CLASS_ID,
            body_size: 0,
            properties: Default::default(),
        };
        let publish = AMQPFrame::Method(
            PUBLISH_CHANNEL,
            AMQPClass::Basic(basic::AMQPMethod::Publish(publish)),
        );
        self.connection.send(&[publish, AMQPFrame::Header(PUBLISH_CHANNEL, header)]).await
    }
}
