//! Serves one AMQP client: runs the handshake, and then moves frames between its socket and its [`Relay`].

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};
use bytes::BytesMut;
use tandem_client::KeyWatch;
use tandem_edge::{CHANNELS, Decoder, Encoder, Frame, Refusal, Session};
use tandem_relay::{
    ClientIdentity, EarlyLogin, PROTOCOL_HEADER, Relay, RouteSubscription, Stream, has_capability,
    log_in_as, read_some, write_all, write_some,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep, timeout};

use crate::certificate_logins::CertificateLogin;
use crate::keys::parse_key;
use crate::registry::{Registration, Subject, label};
use crate::{Proxy, handshake};

/// How long a client has to finish the handshake, and how many bytes it may send during it.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKE_BYTES: usize = 64 << 10;
/// How long a client may leave data unread before it is disconnected. RabbitMQ's default is the same.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a client has to read and answer a `connection.close`.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Deliveries pause while this many bytes wait to be written to the client.
const MAX_UNSENT_BYTES: usize = 256 << 10;
/// After handling this many bytes from its client, a task yields to the others.
const YIELD_BYTES: usize = 16 << 10;
/// How often heartbeats and write timeouts are checked, the connection's counters are updated, and a
/// message that waits for memory is tried again.
const TICK: Duration = Duration::from_millis(250);

struct Socket {
    reader: ReadHalf<Box<dyn Stream>>,
    writer: WriteHalf<Box<dyn Stream>>,
    decoder: Decoder,
    unread: BytesMut,
    out: Encoder,
    /// Whether the TLS layer may still buffer some of what was written.
    is_unflushed: bool,
}

/// Why a connection ended before it had a session. With `None`, the socket is closed without a reply.
struct HandshakeError(Option<Refusal>);

impl From<std::io::Error> for HandshakeError {
    fn from(_: std::io::Error) -> Self {
        Self(None)
    }
}

impl From<Refusal> for HandshakeError {
    fn from(refusal: Refusal) -> Self {
        Self(Some(refusal))
    }
}

/// What is known of a client before its AMQP handshake.
pub(crate) struct Caller {
    pub(crate) peer: SocketAddr,
    pub(crate) login: CertificateLogin,
    /// False if the proxy is at its connection limit. The client is then refused after the handshake.
    pub(crate) is_admitted: bool,
}

/// Serves one client until it disconnects.
pub(crate) async fn serve(proxy: Arc<Proxy>, stream: Box<dyn Stream>, caller: Caller) {
    let peer = caller.peer;
    let ((reader, writer), (decoder, unread, out)) = (tokio::io::split(stream), Default::default());
    let mut socket = Socket { reader, writer, decoder, unread, out, is_unflushed: false };
    let opened = Box::pin(socket.open(&proxy, caller)).await;
    let may_answer = !matches!(opened, Err(HandshakeError(None)));
    match opened {
        Ok((relay, entry, heartbeat)) => socket.relay(&proxy, relay, entry, heartbeat).await,
        Err(HandshakeError(Some(refusal))) => {
            socket.queue_frame(Frame::new(0, refusal.close_connection()), peer)
        }
        Err(HandshakeError(None)) => {}
    }
    let _ = timeout(CLOSE_TIMEOUT, socket.close(may_answer)).await;
}

/// What a client sent in its handshake. It holds a password, and so has no `Debug`.
struct Handshake {
    login: connection::StartOk,
    authentication: Authentication,
    tuning: connection::TuneOk,
    vhost: String,
}

/// The result of checking a client's credentials, before it has named its vhost.
enum Authentication {
    /// A verified application key, and its secret.
    Key(KeyWatch, String),
    /// A broker's user name and password. Holds the login if a broker has accepted it already.
    Login(Option<EarlyLogin>),
}

async fn authenticate(
    proxy: &Proxy,
    peer: SocketAddr,
    login: &connection::StartOk,
) -> Result<Authentication, Refusal> {
    if let Some((topic_key, secret)) = parse_key(login) {
        return Ok(Authentication::Key(
            proxy.keys.check(peer.ip(), &topic_key, &secret).await?,
            secret,
        ));
    }
    // With several pairs, the vhost is needed first: the password could reach brokers that it is not meant
    // for.
    let [route] = &proxy.routes.one_for_each_pair()[..] else {
        return Ok(Authentication::Login(None));
    };
    match proxy.edge.log_in_early(route, login, &label(peer, login)).await {
        Err(_) if !proxy.routes.all_share_first_pair(route).await => {
            Ok(Authentication::Login(None))
        }
        early => early.map(Authentication::Login),
    }
}

/// Returns the directions that the client's session follows, its identity on the brokers, and what
/// `/connections` lists it under. A key reaches its topics whichever vhost the client names.
async fn subscribe(
    proxy: &Proxy,
    peer: SocketAddr,
    handshake: Handshake,
) -> Result<(RouteSubscription, ClientIdentity, Subject), Refusal> {
    let (Handshake { login, authentication, tuning, vhost }, client) =
        (handshake, proxy.edge.client.clone());
    let mut identity = ClientIdentity {
        name: label(peer, &login),
        login,
        channel_max: tuning.channel_max,
        early: None,
        secrets: None,
    };
    let (key, secret) = match authentication {
        Authentication::Key(key, secret) => (key, secret),
        Authentication::Login(early) => {
            let (route, directions) = proxy.routes.find(&vhost).await?;
            let subscription = RouteSubscription::route(client, route, &directions)?;
            return Ok((
                subscription,
                ClientIdentity { early, ..identity },
                Subject::Route(directions.route.clone()),
            ));
        }
    };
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
    identity.login = log_in_as(identity.login, &access.broker_user, &secret);
    Ok((
        RouteSubscription::key(client, key, only),
        identity,
        Subject::Application(access.application.clone()),
    ))
}

impl Socket {
    fn queue_frame(&mut self, frame: Frame, peer: SocketAddr) {
        if let Some(Refusal { code, text, .. }) =
            Refusal::in_close(&frame.method).filter(|_| frame.channel == 0)
        {
            tracing::info!(%peer, code, text, "closed a client's connection");
            metrics::counter!("tandem_proxy_closed_total", "code" => code.to_string()).increment(1);
        }
        self.out.push(frame);
    }

    /// Flushes, and waits for the client to answer or disconnect, so that a TCP reset cannot overtake the
    /// close frame.
    async fn close(&mut self, may_answer: bool) -> std::io::Result<()> {
        write_all(&mut self.writer, &mut self.out).await?;
        // Some clients report an error if the socket closes right after the last frame.
        if may_answer {
            let _ = timeout(CLOSE_TIMEOUT / 2, self.await_close_ok()).await;
        }
        self.writer.shutdown().await?;
        tokio::io::copy(&mut self.reader, &mut tokio::io::sink()).await.map(drop)
    }

    /// Reads until `connection.close-ok`, and discards the frames before it.
    async fn await_close_ok(&mut self) -> std::io::Result<()> {
        loop {
            match self.decoder.next(&mut self.unread) {
                Ok(Some(Frame {
                    method: AMQPClass::Connection(connection::AMQPMethod::CloseOk(_)),
                    ..
                }))
                | Err(_) => return Ok(()),
                Ok(Some(_)) => {}
                Ok(None) if self.decoder.is_waiting() => return Ok(()),
                Ok(None) => read_some(&mut self.reader, &mut self.unread).await?,
            }
        }
    }

    /// Writes what is buffered, and returns the client's next frame. `read` counts the handshake's bytes.
    async fn exchange(&mut self, read: &mut usize) -> Result<Frame, HandshakeError> {
        loop {
            if let Some(frame) = self.decoder.next(&mut self.unread)? {
                return Ok(frame);
            }
            if *read > MAX_HANDSHAKE_BYTES {
                return Err(Refusal::new(501, "FRAME_ERROR - the login is too large").into());
            }
            write_all(&mut self.writer, &mut self.out).await?;
            let before = self.unread.len();
            read_some(&mut self.reader, &mut self.unread).await?;
            *read += self.unread.len() - before;
        }
    }

    /// Runs the handshake up to `connection.open`. For a client over the connection limit, no login is
    /// tried on a broker.
    async fn handshake(
        &mut self,
        proxy: &Proxy,
        caller: Caller,
    ) -> Result<Handshake, HandshakeError> {
        let Caller { peer, is_admitted, .. } = caller;
        let (mut header, mut read) = ([0; 8], 0);
        self.reader.read_exact(&mut header).await?;
        if header != *PROTOCOL_HEADER {
            self.writer.write_all(PROTOCOL_HEADER).await?;
            return Err(HandshakeError(None));
        }
        let properties = proxy.edge.server_properties(&proxy.routes.one_for_each_pair()).await;
        self.queue_frame(
            Frame::new(0, handshake::start(properties, caller.login.is_offered())),
            peer,
        );
        let login = caller.login.apply(handshake::parse_login(self.exchange(&mut read).await?)?)?;
        let authentication = match is_admitted {
            // Like a broker, tell only clients that support it why their login failed, and just disconnect
            // the others.
            true => authenticate(proxy, peer, &login).await.map_err(|refusal| {
                let is_told = refusal.code != 403
                    || parse_key(&login).is_some()
                    || has_capability(&login, "authentication_failure_close");
                HandshakeError(is_told.then_some(refusal))
            })?,
            false => Authentication::Login(None),
        };
        let channel_max = match &authentication {
            Authentication::Login(Some(early)) => early.channel_max().unwrap_or(CHANNELS),
            _ => CHANNELS,
        };
        self.queue_frame(Frame::new(0, handshake::tune(channel_max)), peer);
        let tuning = handshake::parse_tuning(self.exchange(&mut read).await?, channel_max)?;
        let vhost = handshake::parse_vhost(self.exchange(&mut read).await?)?;
        Ok(Handshake { login, authentication, tuning, vhost })
    }

    /// Runs the handshake and starts the session. Returns the relay, the connection's entry in
    /// `/connections`, and the client's heartbeat interval.
    async fn open(
        &mut self,
        proxy: &Proxy,
        caller: Caller,
    ) -> Result<(Relay, Registration, Duration), HandshakeError> {
        let Caller { peer, is_admitted, .. } = caller;
        let slow = |_| Refusal::new(320, "CONNECTION_FORCED - the login took too long");
        let handshake =
            timeout(HANDSHAKE_TIMEOUT, self.handshake(proxy, caller)).await.map_err(slow)??;
        if !is_admitted {
            let text = format!(
                "NOT_ALLOWED - this proxy's limit of {} connections is reached",
                proxy.max_connections
            );
            return Err(Refusal::new(530, text).into());
        }
        let connection::TuneOk { frame_max, heartbeat, .. } = handshake.tuning;
        let (subscription, identity, subject) = subscribe(proxy, peer, handshake).await?;
        (self.decoder.frame_max, self.out.frame_max) = (frame_max, frame_max);
        self.decoder.account = Some(proxy.edge.memory.publishes.account());
        let entry = proxy.registry.register(peer, &identity.login, subject);
        let relay = Relay::start(Arc::clone(&proxy.edge), subscription, identity)?;
        Ok((relay, entry, Duration::from_secs(heartbeat.into())))
    }

    async fn write_some(
        writer: &mut WriteHalf<Box<dyn Stream>>,
        out: &mut Encoder,
    ) -> std::io::Result<bool> {
        if out.is_empty() {
            writer.flush().await.map(|()| false)
        } else {
            write_some(writer, out).await.map(|()| true)
        }
    }

    /// Returns whether the next frame is a publish that the session cannot take yet. Frames before a
    /// publish are always read, so that a consumer on the same connection can go on.
    fn is_held_at_publish(&self, session: &Session) -> bool {
        Decoder::is_at_publish(&self.unread) && !session.wants_publishes()
    }

    /// Passes the buffered frames to the session, for as long as it accepts them.
    fn feed(&mut self, session: &mut Session) {
        self.decoder.is_copied = session.makes_copies();
        while session.wants_frames() {
            if self.is_held_at_publish(session) {
                return session.handle_unread_publish();
            }
            self.decoder.is_urgent = session.holds_transaction();
            match self.decoder.next(&mut self.unread) {
                Ok(Some(frame)) => session.handle_client_frame(frame),
                Ok(None) if self.decoder.is_waiting() => return session.handle_unread_publish(),
                Ok(None) => return,
                Err(refusal) => session.handle_error(refusal),
            }
        }
    }

    /// Moves frames in both directions, and keeps the heartbeat, until the session ends.
    async fn relay(
        &mut self,
        proxy: &Proxy,
        mut relay: Relay,
        mut entry: Registration,
        heartbeat: Duration,
    ) {
        let now = Instant::now();
        let (mut last_read, mut last_write, mut tick) = (now, now, pin!(sleep(Duration::ZERO)));
        let (mut is_draining, mut can_write) = (false, true);
        let mut stopping = pin!(proxy.stopping.cancelled());
        loop {
            let unread = self.unread.len();
            if unread > 0 {
                relay.with(|session| self.feed(session));
            }
            // Without this, clients that never pause would delay other clients' logins and confirms.
            if unread.saturating_sub(self.unread.len()) >= YIELD_BYTES {
                tokio::task::yield_now().await;
            }
            for frame in relay.outgoing.drain(..).filter(|_| can_write) {
                entry.is_open |= matches!(
                    frame.method,
                    AMQPClass::Connection(connection::AMQPMethod::OpenOk(_))
                );
                last_write = if self.out.is_empty() { Instant::now() } else { last_write };
                self.queue_frame(frame, entry.peer);
            }
            if relay.session().is_done() {
                return entry.update(&relay);
            }
            let has_room = self.out.len() < MAX_UNSENT_BYTES;
            // Some clients do not read while they write, so keep reading well past the point where
            // deliveries pause.
            let is_held = self.is_held_at_publish(relay.session()) || self.decoder.is_waiting();
            let reads = relay.session().wants_frames()
                && !is_held
                && self.out.len() < MAX_UNSENT_BYTES * 16;
            let mut is_lost = false;
            tokio::select! {
                () = relay.step(has_room) => {}
                read = read_some(&mut self.reader, &mut self.unread), if reads => match read {
                    Ok(()) => last_read = Instant::now(),
                    Err(_) => relay.with(Session::handle_client_gone),
                },
                written = Self::write_some(&mut self.writer, &mut self.out), if can_write && (self.is_unflushed || !self.out.is_empty()) => {
                    (self.is_unflushed, is_lost, last_write) = (*written.as_ref().unwrap_or(&false), written.is_err(), Instant::now());
                }
                () = &mut stopping, if !is_draining => {
                    is_draining = true;
                    relay.with(Session::handle_shutdown);
                }
                () = &mut tick => {
                    let now = Instant::now();
                    // Some clients send nothing while they are blocked, not even heartbeats. A broker allows that.
                    let is_watched = reads && !relay.session().is_blocked();
                    last_read = if is_watched { last_read } else { now };
                    tick.as_mut().reset(now + TICK);
                    entry.update(&relay);
                    is_lost = !self.out.is_empty() && now > last_write + WRITE_TIMEOUT;
                    // While the socket is not being read, only a write can reveal that the client has gone.
                    let needs_probe = is_held && relay.session().is_alarmed() && proxy.edge.is_memory_short();
                    let is_due = !heartbeat.is_zero() && now >= last_write + heartbeat / 2;
                    if can_write && self.out.is_empty() && (is_due || needs_probe) {
                        self.out.push_heartbeat();
                        last_write = now;
                    }
                    if is_lost || !heartbeat.is_zero() && now > last_read + heartbeat * 2 + TICK * 2 {
                        let text = "CONNECTION_FORCED - the client has missed its heartbeats, or does not read";
                        relay.with(|session| session.handle_error(Refusal::new(320, text)));
                    }
                }
            }
            if is_lost {
                // Stop writing, but still read what the client has sent, up to the end of the stream.
                (can_write, self.out) = (false, Encoder::default());
                relay.with(Session::handle_client_unwritable);
            }
        }
    }
}
