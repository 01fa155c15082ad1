//! Publishes through a broker, again and again, and notes what comes of it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame};
use amq_protocol::protocol::{AMQPClass, basic, connection, queue};
use rustls::ClientConfig;
use tandem_core::topology::{OWN_VHOST, PROBE_QUEUE};
use tandem_core::verdict::BrokerState;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::BrokerAccess;
use crate::amqp::{Connection, Failure, PINGING, PUBLISHING, quorum_queue};
use crate::api::{Api, Trouble};
use crate::sightings::Sightings;

/// Nobody consumes the probe's messages: the queue drops its oldest.
const QUEUE_LENGTH: i64 = 16;
/// The pause between a confirm and the next publish. It bounds how soon an alarm is seen.
const INTERVAL: Duration = Duration::from_millis(100);
/// The least pause between two probes, however many edges ask for one.
const LEAST_INTERVAL: Duration = Duration::from_millis(20);
/// While a confirm is late, how often the broker is asked whether it is there at all.
const PING_INTERVAL: Duration = Duration::from_millis(250);
/// While a confirm is late, how often another message follows, in case that one was lost.
const REPUBLISH_INTERVAL: Duration = Duration::from_secs(1);
/// How long a broker may leave every question unanswered.
const SILENCE_LIMIT: Duration = Duration::from_secs(1);
/// A broker that has lately taken this long to answer is busy. It may be silent for ten times its slowest
/// answer longer, up to `BUSY_SILENCE_LIMIT`.
const SLOW_ANSWER: Duration = Duration::from_millis(50);
const BUSY_SILENCE_LIMIT: Duration = Duration::from_secs(4);
/// How long a slow answer is remembered.
const BUSY_FOR: Duration = Duration::from_secs(5);
/// How long a blocked connection may be silent, which gets only a heartbeat every second or two.
const BLOCKED_SILENCE_LIMIT: Duration = Duration::from_secs(4);
/// When a silent connection is given up for a new one.
const ABANDON_AFTER: Duration = Duration::from_secs(5);
/// When a connection that answers but does not confirm is given up.
const ABANDON_STALLED_AFTER: Duration = Duration::from_secs(15);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
/// Each refused login fills the broker's log, and may count against the account.
const MISCONFIGURED_PAUSE: Duration = Duration::from_secs(2);
/// How long the making of a vhost may take.
const VHOST_LIMIT: Duration = Duration::from_secs(10);
/// How often a vhost that has just been made is tried. Another node's may still be starting.
const VHOST_ATTEMPTS: u32 = 25;
/// When Tandem's own vhost is tried again, after its making has failed for want of an answer.
const VHOST_RETRY: Duration = Duration::from_secs(60);

pub(crate) async fn run(
    access: &BrokerAccess,
    tls: &Arc<ClientConfig>,
    sightings: &Sightings,
    nudge: &Notify,
) {
    loop {
        let began = Instant::now();
        let failure = match connect_anywhere(access, tls, sightings).await {
            Ok((connection, limit)) => {
                match timeout(limit, Session::new(connection, sightings).run(nudge)).await {
                    Err(_) => continue,
                    // Anyone may close a connection. Only the next attempt shows what became of the broker.
                    Ok(Failure::Closed(_) | Failure::Unreachable(_))
                        if sightings.lost_connection(began) =>
                    {
                        sleep_until(began + LEAST_INTERVAL).await;
                        continue;
                    }
                    Ok(Failure::Closed(detail)) => {
                        sightings.saw(BrokerState::Stalled, detail, began);
                        sleep(RECONNECT_PAUSE).await;
                        continue;
                    }
                    Ok(failure) => failure,
                }
            }
            Err(failure) => failure,
        };
        match failure {
            Failure::Closed(detail) => sightings.no_connection(BrokerState::Stopped, detail, began),
            Failure::Unreachable(detail) => {
                sightings.no_connection(BrokerState::Silent, detail, began)
            }
            // Where names follow processes, as in a container platform, a dead broker loses its name.
            Failure::Unresolved(detail) if sightings.has_logged_in() => {
                sightings.no_connection(BrokerState::Stopped, detail, began)
            }
            Failure::Misconfigured(error) | Failure::Unresolved(error) => {
                sightings.misconfigured(error);
                sleep(MISCONFIGURED_PAUSE).await;
            }
        }
        sleep(LEAST_INTERVAL).await;
        let _ = timeout(RECONNECT_PAUSE, nudge.notified()).await;
    }
}

const NO_ANSWER: &str = "it does not answer";

/// Connects to the probe's vhost, and makes Tandem's own if it is missing. Also gives how long the
/// connection is to be kept.
async fn connect_anywhere(
    access: &BrokerAccess,
    tls: &Arc<ClientConfig>,
    sightings: &Sightings,
) -> Result<(Connection, Duration), Failure> {
    let (mut vhost, mut limit) = (access.probe_vhost(), Duration::MAX);
    let (mut own_attempts, mut attempts) = (0, 0);
    loop {
        match connect(access, vhost, tls, sightings).await {
            Ok(connection) => {
                sightings.logged_in(vhost == OWN_VHOST);
                return Ok((connection, limit));
            }
            Err(failure) if vhost == OWN_VHOST && failure.is_of_own_vhost() => {
                own_attempts += 1;
                let made = match own_attempts {
                    1 => {
                        async { Api::new(access, VHOST_LIMIT).await?.make_own_vhost().await }.await
                    }
                    VHOST_ATTEMPTS => return Err(failure),
                    _ => Ok(()),
                };
                match made {
                    Err(_) if access.vhost == OWN_VHOST => return Err(failure),
                    Err(Trouble::Denied(_)) => vhost = &access.vhost,
                    // Several nodes make it at once, and the broker may fail all but one.
                    Ok(()) | Err(Trouble::Failing(_)) => sleep(RECONNECT_PAUSE).await,
                    Err(_) => (vhost, limit) = (&access.vhost, VHOST_RETRY),
                }
            }
            // A load balancer may pick a broker that has just died, and then one that works.
            Err(Failure::Closed(_)) if attempts + 1 < sightings.brokers_behind_address() => {
                attempts += 1
            }
            Err(failure) => return Err(failure),
        }
    }
}

/// A slow login is reported as silence but not given up, or a loaded broker would never finish one.
async fn connect(
    access: &BrokerAccess,
    vhost: &str,
    tls: &Arc<ClientConfig>,
    sightings: &Sightings,
) -> Result<Connection, Failure> {
    let began = Instant::now();
    let mut opening = pin!(Connection::open(access, vhost, tls));
    // A login takes five round trips, or seven with TLS.
    if let Ok(opened) = timeout(SILENCE_LIMIT * 2, &mut opening).await {
        return opened;
    }
    sightings.no_connection(BrokerState::Silent, NO_ANSWER.into(), began);
    timeout(ABANDON_AFTER, opening)
        .await
        .unwrap_or_else(|_| Err(Failure::Unreachable(NO_ANSWER.into())))
}

struct Session<'a> {
    connection: Connection,
    sightings: &'a Sightings,
    last_published: Instant,
    /// When the oldest message was sent that no confirm has followed.
    unconfirmed_since: Option<Instant>,
    /// When the oldest question was sent that no frame has followed.
    unanswered_since: Option<Instant>,
    last_heard: Instant,
    /// How long its slowest answer of late took, and when that came.
    slowest: (Duration, Instant),
    /// The alarm that the broker has announced.
    alarm: Option<String>,
    /// Set from a return until its confirm, which proves nothing.
    returned: bool,
}

impl<'a> Session<'a> {
    fn new(connection: Connection, sightings: &'a Sightings) -> Self {
        let now = Instant::now();
        let (unconfirmed_since, unanswered_since) = (None, None);
        Self {
            connection,
            sightings,
            last_published: now,
            unconfirmed_since,
            unanswered_since,
            last_heard: now,
            slowest: (Duration::ZERO, now),
            alarm: None,
            returned: false,
        }
    }

    async fn run(mut self, nudge: &Notify) -> Failure {
        let mut wake = Instant::now();
        loop {
            let idle = self.unconfirmed_since.is_none() && self.alarm.is_none();
            // Reading comes first: after a pause of this process, the answer may have long been here.
            let step = tokio::select! {
                biased;
                frame = self.connection.receive() => match frame {
                    Ok(method) => self.on_frame(method).await,
                    Err(failure) => Err(failure),
                },
                () = sleep_until(wake) => self.on_timer().await.map(|()| Some(PING_INTERVAL)),
                () = nudge.notified(), if idle => {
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

    /// Gives the pause until the next publish, if this frame calls for one.
    async fn on_frame(&mut self, method: Option<AMQPClass>) -> Result<Option<Duration>, Failure> {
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
            // Declared only when it is missing, since a declaration hangs during a partition.
            Some(AMQPClass::Basic(basic::AMQPMethod::Return(_))) => {
                self.returned = true;
                self.connection.send(&[quorum_queue(PROBE_QUEUE, QUEUE_LENGTH)]).await?;
            }
            // A policy has the full queue refuse messages, which the broker does without asking the
            // others. A purge needs their majority, as a confirm does, and makes room.
            Some(AMQPClass::Basic(basic::AMQPMethod::Nack(_))) => {
                let purge = queue::Purge { queue: PROBE_QUEUE.into(), nowait: false };
                let purge = AMQPClass::Queue(queue::AMQPMethod::Purge(purge));
                self.connection.send(&[AMQPFrame::Method(PUBLISHING, purge)]).await?;
            }
            Some(AMQPClass::Queue(queue::AMQPMethod::PurgeOk(_))) if self.alarm.is_none() => {
                return Ok(Some(self.confirmed()));
            }
            Some(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(_))) => self.publish().await?,
            Some(AMQPClass::Connection(connection::AMQPMethod::Blocked(blocked))) => {
                self.alarm = Some(crate::sightings::alarm(blocked.reason.as_str()));
            }
            Some(AMQPClass::Connection(connection::AMQPMethod::Unblocked(_))) => {
                (self.alarm, self.unconfirmed_since) = (None, None);
                return Ok(Some(Duration::ZERO));
            }
            _ => {}
        }
        if let Some(alarm) = &self.alarm {
            self.sightings.saw(BrokerState::Blocked, alarm.clone(), self.last_heard);
        }
        Ok(None)
    }

    /// Gives the pause until the next publish.
    fn confirmed(&mut self) -> Duration {
        self.unconfirmed_since = None;
        self.sightings.saw(BrokerState::Confirming, String::new(), self.last_heard);
        INTERVAL
    }

    fn silence_limit(&self) -> Duration {
        let slowest = Some(self.slowest.0).filter(|slowest| *slowest >= SLOW_ANSWER);
        (SILENCE_LIMIT + slowest.unwrap_or_default() * 10).min(BUSY_SILENCE_LIMIT)
    }

    async fn on_timer(&mut self) -> Result<(), Failure> {
        let (silence, limit) = match self.alarm {
            Some(_) => (self.last_heard.elapsed(), BLOCKED_SILENCE_LIMIT),
            None => (
                self.unanswered_since.map_or(Duration::ZERO, |since| since.elapsed()),
                self.silence_limit(),
            ),
        };
        if silence >= ABANDON_AFTER {
            return Err(Failure::Unreachable(NO_ANSWER.into()));
        }
        if silence >= limit {
            self.sightings.saw(BrokerState::Silent, NO_ANSWER.into(), Instant::now());
            return Ok(());
        }
        // A blocked connection is not read, and what is written to it would only pile up.
        if self.alarm.is_some() {
            return Ok(());
        }
        let Some(since) = self.unconfirmed_since else { return self.publish().await };
        const NO_CONFIRM: &str = "it answers, but does not confirm";
        self.sightings.saw(BrokerState::Stalled, NO_CONFIRM.into(), since);
        if since.elapsed() >= ABANDON_STALLED_AFTER {
            return Err(Failure::Closed(NO_CONFIRM.into()));
        }
        if self.last_published.elapsed() >= REPUBLISH_INTERVAL {
            self.publish().await?;
        }
        self.unanswered_since.get_or_insert_with(Instant::now);
        let ping = basic::AMQPMethod::Qos(basic::Qos { prefetch_count: 1, global: false });
        self.connection.send(&[AMQPFrame::Method(PINGING, AMQPClass::Basic(ping))]).await
    }

    async fn publish(&mut self) -> Result<(), Failure> {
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
        let publish =
            AMQPFrame::Method(PUBLISHING, AMQPClass::Basic(basic::AMQPMethod::Publish(publish)));
        self.connection.send(&[publish, AMQPFrame::Header(PUBLISHING, header)]).await
    }
}
