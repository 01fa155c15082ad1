//! One client's socket.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};
use bytes::BytesMut;
use tandem_edge::{Decoder, FRAME_BYTES, Frame, Refusal, Session, put_heartbeat};
use tandem_relay::{Guide, PROTOCOL_HEADER, Relay, Stream, log_in_as, read_some};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep_until, timeout};

use crate::Proxy;
use crate::greeting::Greeting;
use crate::keys::key_of;
use crate::roster::{Entry, Subject};

/// How long a client has to ask for its vhost, and how much it may send until then.
pub(crate) const GREETING_LIMIT: Duration = Duration::from_secs(10);
const GREETING_BYTES: usize = 64 << 10;
/// How long a client may leave what it is sent unread. It is RabbitMQ's default.
const WRITE_LIMIT: Duration = Duration::from_secs(30);
/// How long it has to read a close, and to answer it.
const CLOSE_LIMIT: Duration = Duration::from_secs(2);
/// With this much unread by the client, nothing more is delivered to it.
const OUT_BYTES: usize = 256 << 10;
const ROUND: Duration = Duration::from_millis(250);

struct Socket {
    reader: ReadHalf<Box<dyn Stream>>,
    writer: WriteHalf<Box<dyn Stream>>,
    decoder: Decoder,
    unread: BytesMut,
    out: BytesMut,
    /// Whether TLS may still hold some of what was written.
    is_unflushed: bool,
}

/// Why a connection ends before it has a session. Without a refusal, there is nobody to tell.
struct Turned(Option<Refusal>);

impl From<std::io::Error> for Turned {
    fn from(_: std::io::Error) -> Self {
        Self(None)
    }
}

impl From<Refusal> for Turned {
    fn from(refusal: Refusal) -> Self {
        Self(Some(refusal))
    }
}

/// `is_admitted` is false past the limit of connections.
pub(crate) async fn serve(
    proxy: Arc<Proxy>,
    stream: Box<dyn Stream>,
    peer: SocketAddr,
    is_admitted: bool,
) {
    let ((reader, writer), (decoder, unread, out)) = (tokio::io::split(stream), Default::default());
    let mut socket = Socket { reader, writer, decoder, unread, out, is_unflushed: false };
    match Box::pin(socket.open(&proxy, peer, is_admitted)).await {
        Ok((relay, entry, heartbeat)) => socket.relay(&proxy, relay, entry, heartbeat).await,
        Err(Turned(Some(refusal))) => socket.put(&Frame::new(0, refusal.close_connection()), peer),
        Err(Turned(None)) => {}
    }
    let _ = timeout(CLOSE_LIMIT, socket.close()).await;
}

/// What the client's session follows, and its login for the brokers. A key reaches its topics in any vhost.
async fn guide(
    proxy: &Proxy,
    peer: SocketAddr,
    login: connection::StartOk,
    vhost: &str,
) -> Result<(Guide, connection::StartOk, Subject), Refusal> {
    let client = proxy.edge.client.clone();
    let Some((topic_key, secret)) = key_of(&login) else {
        let (route, directions) = proxy.routes.find(vhost).await?;
        return Ok((
            Guide::route(client, route, &directions)?,
            login,
            Subject::Route(directions.route.clone()),
        ));
    };
    let key = proxy.keys.check(peer.ip(), &topic_key, &secret).await?;
    let (access, only) = (key.current(), proxy.routes.bound.clone());
    if let Some(only) =
        only.as_ref().filter(|only| access.topics.iter().all(|one| one.topic != **only))
    {
        let application = &access.application;
        let text = format!(
            "ACCESS_REFUSED - this listener serves '{only}', which application '{application}' may not use"
        );
        return Err(Refusal::new(403, text));
    }
    let login = log_in_as(login, &access.broker_user, &secret);
    Ok((Guide::key(client, key, only), login, Subject::Application(access.application.clone())))
}

impl Socket {
    fn put(&mut self, frame: &Frame, peer: SocketAddr) {
        if let Some(Refusal { code, text, .. }) =
            Refusal::in_close(&frame.method).filter(|_| frame.channel == 0)
        {
            tracing::info!(%peer, code, text, "closed a client's connection");
            metrics::counter!("tandem_proxy_closed_total", "code" => code.to_string()).increment(1);
        }
        // What was read from a broker or made here can be written.
        let _ = frame.encode(self.decoder.frame_max, &mut self.out);
    }

    /// Waits for the client's answer or its hang-up, so that a reset does not overtake the close.
    async fn close(&mut self) -> std::io::Result<()> {
        self.writer.write_all_buf(&mut self.out).await?;
        self.writer.flush().await?;
        // Some clients take a hang-up that comes with the last word for an error.
        let _ = timeout(CLOSE_LIMIT / 2, self.await_close_ok()).await;
        self.writer.shutdown().await?;
        tokio::io::copy(&mut self.reader, &mut tokio::io::sink()).await.map(drop)
    }

    /// What the client had on its way is dropped.
    async fn await_close_ok(&mut self) -> std::io::Result<()> {
        loop {
            match self.decoder.next(&mut self.unread) {
                Ok(Some(Frame {
                    method: AMQPClass::Connection(connection::AMQPMethod::CloseOk(_)),
                    ..
                }))
                | Err(_) => return Ok(()),
                Ok(Some(_)) => {}
                Ok(None) => read_some(&mut self.reader, &mut self.unread).await?,
            }
        }
    }

    async fn greet(&mut self, peer: SocketAddr) -> Result<Greeting, Turned> {
        let mut header = [0; 8];
        self.reader.read_exact(&mut header).await?;
        if header != *PROTOCOL_HEADER {
            self.out.extend(PROTOCOL_HEADER);
            return Err(Turned(None));
        }
        self.put(&Frame::new(0, Greeting::start()), peer);
        let (mut greeting, mut read) = (Greeting::default(), 0);
        while greeting.vhost.is_none() {
            if let Some(frame) = self.decoder.next(&mut self.unread)? {
                greeting
                    .take(frame)?
                    .into_iter()
                    .for_each(|reply| self.put(&Frame::new(0, reply), peer));
                continue;
            }
            if read > GREETING_BYTES {
                return Err(Refusal::new(501, "FRAME_ERROR - the login is too large").into());
            }
            self.writer.write_all_buf(&mut self.out).await?;
            self.writer.flush().await?;
            let before = self.unread.len();
            read_some(&mut self.reader, &mut self.unread).await?;
            read += self.unread.len() - before;
        }
        Ok(greeting)
    }

    /// Gives the session, its line in the list of connections, and the client's heartbeat.
    async fn open(
        &mut self,
        proxy: &Proxy,
        peer: SocketAddr,
        is_admitted: bool,
    ) -> Result<(Relay, Entry, Duration), Turned> {
        let slow = |_| Refusal::new(320, "CONNECTION_FORCED - the login took too long");
        let Greeting { login, tuning, vhost } =
            timeout(GREETING_LIMIT, self.greet(peer)).await.map_err(slow)??;
        let (login, vhost) = (login.unwrap_or_default(), vhost.unwrap_or_default());
        if !is_admitted {
            let text = format!(
                "NOT_ALLOWED - this proxy's limit of {} connections is reached",
                proxy.most_connections
            );
            return Err(Refusal::new(530, text).into());
        }
        let (guide, login, subject) = guide(proxy, peer, login, &vhost).await?;
        let connection::TuneOk { frame_max, heartbeat, .. } = tuning.unwrap_or_default();
        self.decoder.frame_max = frame_max.min(FRAME_BYTES);
        let entry = proxy.roster.enter(peer, &login, subject);
        let relay = Relay::start(Arc::clone(&proxy.edge), guide, login, entry.label())?;
        Ok((relay, entry, Duration::from_secs(heartbeat.into())))
    }

    async fn write_some(
        writer: &mut WriteHalf<Box<dyn Stream>>,
        out: &mut BytesMut,
    ) -> std::io::Result<bool> {
        if out.is_empty() {
            writer.flush().await.map(|()| false)
        } else {
            writer.write_buf(out).await.map(|_| true)
        }
    }

    /// Gives the session what has come, as far as it wants it.
    fn feed(&mut self, session: &mut Session) {
        while session.wants_frames() {
            match self.decoder.next(&mut self.unread) {
                Ok(Some(frame)) => session.from_client(frame),
                Ok(None) => return,
                Err(refusal) => session.fail(refusal),
            }
        }
    }

    async fn relay(
        &mut self,
        proxy: &Proxy,
        mut relay: Relay,
        mut entry: Entry,
        heartbeat: Duration,
    ) {
        let now = Instant::now();
        let (mut heard, mut wrote, mut round) = (now, now, now);
        let (mut is_draining, mut can_write) = (false, true);
        let mut stopping = std::pin::pin!(proxy.stopping.cancelled());
        loop {
            if !self.unread.is_empty() {
                relay.with(|session| self.feed(session));
            }
            for frame in relay.outgoing.drain(..).filter(|_| can_write) {
                entry.is_open |= matches!(
                    frame.method,
                    AMQPClass::Connection(connection::AMQPMethod::OpenOk(_))
                );
                wrote = if self.out.is_empty() { Instant::now() } else { wrote };
                self.put(&frame, entry.peer);
            }
            if relay.session().is_done() {
                return entry.update(&relay);
            }
            let has_room = self.out.len() < OUT_BYTES;
            // Some clients read nothing while they write, so they are read for longer.
            let reads = relay.session().wants_frames() && self.out.len() < OUT_BYTES * 16;
            let mut is_lost = false;
            tokio::select! {
                () = relay.turn(has_room) => {}
                read = read_some(&mut self.reader, &mut self.unread), if reads => match read {
                    Ok(()) => heard = Instant::now(),
                    Err(_) => relay.with(Session::client_gone),
                },
                written = Self::write_some(&mut self.writer, &mut self.out), if can_write && (self.is_unflushed || !self.out.is_empty()) => {
                    (self.is_unflushed, is_lost, wrote) = (*written.as_ref().unwrap_or(&false), written.is_err(), Instant::now());
                }
                () = &mut stopping, if !is_draining => {
                    is_draining = true;
                    relay.with(Session::drain);
                }
                () = sleep_until(round) => {
                    let now = Instant::now();
                    (round, heard) = (now + ROUND, if reads { heard } else { now });
                    entry.update(&relay);
                    is_lost = !self.out.is_empty() && now > wrote + WRITE_LIMIT;
                    if !heartbeat.is_zero() && can_write && self.out.is_empty() && now >= wrote + heartbeat / 2 {
                        put_heartbeat(&mut self.out);
                        wrote = now;
                    }
                    if is_lost || !heartbeat.is_zero() && now > heard + heartbeat * 2 + ROUND * 2 {
                        let text = "CONNECTION_FORCED - the client has missed its heartbeats, or does not read";
                        relay.with(|session| session.fail(Refusal::new(320, text)));
                    }
                }
            }
            if is_lost {
                // What it has sent is still read, up to the end of the socket.
                (can_write, self.out) = (false, BytesMut::new());
                relay.with(Session::drain);
            }
        }
    }
}
