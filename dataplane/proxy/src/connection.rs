//! One client's socket.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};
use bytes::BytesMut;
use tandem_client::KeyWatch;
use tandem_edge::{CHANNELS, Decoder, Frame, Refusal, Session, put_heartbeat};
use tandem_relay::{
    EarlyLogin, PROTOCOL_HEADER, Peer, Relay, RouteSubscription, Stream, has_capability, log_in_as,
    read_some,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep_until, timeout};

use crate::keys::key_of;
use crate::roster::{Entry, Subject, label};
use crate::{Proxy, greeting};

/// How long a client has to ask for its vhost, and how much it may send until then.
pub(crate) const GREETING_LIMIT: Duration = Duration::from_secs(10);
const GREETING_BYTES: usize = 64 << 10;
/// How long a client may leave what it is sent unread. It is RabbitMQ's default.
const WRITE_LIMIT: Duration = Duration::from_secs(30);
/// How long it has to read a close, and to answer it.
const CLOSE_LIMIT: Duration = Duration::from_secs(2);
/// With this much unread by the client, nothing more is delivered to it.
const OUT_BYTES: usize = 256 << 10;
/// After taking this much from its client, a task lets the others run.
const TURN_BYTES: usize = 16 << 10;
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
    let opened = Box::pin(socket.open(&proxy, peer, is_admitted)).await;
    let may_answer = !matches!(opened, Err(Turned(None)));
    match opened {
        Ok((relay, entry, heartbeat)) => socket.relay(&proxy, relay, entry, heartbeat).await,
        Err(Turned(Some(refusal))) => socket.put(&Frame::new(0, refusal.close_connection()), peer),
        Err(Turned(None)) => {}
    }
    let _ = timeout(CLOSE_LIMIT, socket.close(may_answer)).await;
}

/// What a client has asked for. It holds a password, and so has no `Debug`.
struct Greeted {
    login: connection::StartOk,
    proof: Proof,
    tuning: connection::TuneOk,
    vhost: String,
}

/// What is known of a client's password before it names its vhost.
enum Proof {
    /// It is a key, with that secret.
    Key(KeyWatch, String),
    Login(Option<EarlyLogin>),
}

async fn authenticate(
    proxy: &Proxy,
    peer: SocketAddr,
    login: &connection::StartOk,
) -> Result<Proof, Refusal> {
    if let Some((topic_key, secret)) = key_of(login) {
        return Ok(Proof::Key(proxy.keys.check(peer.ip(), &topic_key, &secret).await?, secret));
    }
    // With several pairs, the password could go to brokers that it is not meant for.
    let [route] = &proxy.routes.one_for_each_pair()[..] else { return Ok(Proof::Login(None)) };
    match proxy.edge.log_in_early(route, login, &label(peer, login)).await {
        Err(_) if !proxy.routes.are_all_like(route).await => Ok(Proof::Login(None)),
        early => early.map(Proof::Login),
    }
}

/// What the client's session follows, and who it is to the brokers. A key reaches its topics in any vhost.
async fn subscribe(
    proxy: &Proxy,
    peer: SocketAddr,
    greeted: Greeted,
) -> Result<(RouteSubscription, Peer, Subject), Refusal> {
    let (Greeted { login, proof, tuning, vhost }, client) = (greeted, proxy.edge.client.clone());
    let mut own =
        Peer { name: label(peer, &login), login, channel_max: tuning.channel_max, early: None };
    let (key, secret) = match proof {
        Proof::Key(key, secret) => (key, secret),
        Proof::Login(early) => {
            let (route, directions) = proxy.routes.find(&vhost).await?;
            let subscription = RouteSubscription::route(client, route, &directions)?;
            return Ok((
                subscription,
                Peer { early, ..own },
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
    own.login = log_in_as(own.login, &access.broker_user, &secret);
    Ok((
        RouteSubscription::key(client, key, only),
        own,
        Subject::Application(access.application.clone()),
    ))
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
    async fn close(&mut self, may_answer: bool) -> std::io::Result<()> {
        self.writer.write_all_buf(&mut self.out).await?;
        self.writer.flush().await?;
        // Some clients take a hang-up that comes with the last word for an error.
        if may_answer {
            let _ = timeout(CLOSE_LIMIT / 2, self.await_close_ok()).await;
        }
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

    /// Sends what is due, and gives the client's next frame. `read` counts the bytes of its login.
    async fn exchange(&mut self, read: &mut usize) -> Result<Frame, Turned> {
        loop {
            if let Some(frame) = self.decoder.next(&mut self.unread)? {
                return Ok(frame);
            }
            if *read > GREETING_BYTES {
                return Err(Refusal::new(501, "FRAME_ERROR - the login is too large").into());
            }
            self.writer.write_all_buf(&mut self.out).await?;
            self.writer.flush().await?;
            let before = self.unread.len();
            read_some(&mut self.reader, &mut self.unread).await?;
            *read += self.unread.len() - before;
        }
    }

    /// A client past the limit of connections costs the brokers nothing.
    async fn greet(
        &mut self,
        proxy: &Proxy,
        peer: SocketAddr,
        is_admitted: bool,
    ) -> Result<Greeted, Turned> {
        let (mut header, mut read) = ([0; 8], 0);
        self.reader.read_exact(&mut header).await?;
        if header != *PROTOCOL_HEADER {
            self.out.extend(PROTOCOL_HEADER);
            return Err(Turned(None));
        }
        let properties = proxy.edge.server_properties(&proxy.routes.one_for_each_pair()).await;
        self.put(&Frame::new(0, greeting::start(properties)), peer);
        let login = greeting::login_in(self.exchange(&mut read).await?)?;
        let proof = match is_admitted {
            // As a broker does, it only hangs up on a client that would not understand.
            true => authenticate(proxy, peer, &login).await.map_err(|refusal| {
                let is_told = refusal.code != 403
                    || key_of(&login).is_some()
                    || has_capability(&login, "authentication_failure_close");
                Turned(is_told.then_some(refusal))
            })?,
            false => Proof::Login(None),
        };
        let channel_max = match &proof {
            Proof::Login(Some(early)) => early.channel_max().unwrap_or(CHANNELS),
            _ => CHANNELS,
        };
        self.put(&Frame::new(0, greeting::tune(channel_max)), peer);
        let tuning = greeting::tuning_in(self.exchange(&mut read).await?, channel_max)?;
        let vhost = greeting::vhost_in(self.exchange(&mut read).await?)?;
        Ok(Greeted { login, proof, tuning, vhost })
    }

    /// Gives the session, its line in the list of connections, and the client's heartbeat.
    async fn open(
        &mut self,
        proxy: &Proxy,
        peer: SocketAddr,
        is_admitted: bool,
    ) -> Result<(Relay, Entry, Duration), Turned> {
        let slow = |_| Refusal::new(320, "CONNECTION_FORCED - the login took too long");
        let greeted =
            timeout(GREETING_LIMIT, self.greet(proxy, peer, is_admitted)).await.map_err(slow)??;
        if !is_admitted {
            let text = format!(
                "NOT_ALLOWED - this proxy's limit of {} connections is reached",
                proxy.most_connections
            );
            return Err(Refusal::new(530, text).into());
        }
        let connection::TuneOk { frame_max, heartbeat, .. } = greeted.tuning;
        let (subscription, own, subject) = subscribe(proxy, peer, greeted).await?;
        self.decoder.frame_max = frame_max;
        let entry = proxy.roster.enter(peer, &own.login, subject);
        let relay = Relay::start(Arc::clone(&proxy.edge), subscription, own)?;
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

    /// What comes before a publish is read even when that is not, so that a consumer can go on.
    fn is_held_at_publish(&self, session: &Session) -> bool {
        Decoder::is_at_publish(&self.unread) && !session.wants_publishes()
    }

    /// Gives the session what has come, as far as it wants it.
    fn feed(&mut self, session: &mut Session) {
        while session.wants_frames() {
            if self.is_held_at_publish(session) {
                return session.handle_unread_publish();
            }
            match self.decoder.next(&mut self.unread) {
                Ok(Some(frame)) => session.handle_client_frame(frame),
                Ok(None) => return,
                Err(refusal) => session.handle_error(refusal),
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
            let unread = self.unread.len();
            if unread > 0 {
                relay.with(|session| self.feed(session));
            }
            // Or clients that send without a pause would hold up the others' logins and confirms.
            if unread.saturating_sub(self.unread.len()) >= TURN_BYTES {
                tokio::task::yield_now().await;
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
            let is_held = self.is_held_at_publish(relay.session());
            let reads =
                relay.session().wants_frames() && !is_held && self.out.len() < OUT_BYTES * 16;
            let mut is_lost = false;
            tokio::select! {
                () = relay.turn(has_room) => {}
                read = read_some(&mut self.reader, &mut self.unread), if reads => match read {
                    Ok(()) => heard = Instant::now(),
                    Err(_) => relay.with(Session::handle_client_gone),
                },
                written = Self::write_some(&mut self.writer, &mut self.out), if can_write && (self.is_unflushed || !self.out.is_empty()) => {
                    (self.is_unflushed, is_lost, wrote) = (*written.as_ref().unwrap_or(&false), written.is_err(), Instant::now());
                }
                () = &mut stopping, if !is_draining => {
                    is_draining = true;
                    relay.with(Session::handle_shutdown);
                }
                () = sleep_until(round) => {
                    let now = Instant::now();
                    (round, heard) = (now + ROUND, if reads { heard } else { now });
                    entry.update(&relay);
                    is_lost = !self.out.is_empty() && now > wrote + WRITE_LIMIT;
                    // Only a write shows that a client has gone whose socket is not read.
                    let is_in_doubt = is_held && relay.session().is_alarmed() && proxy.edge.is_memory_short();
                    let is_due = !heartbeat.is_zero() && now >= wrote + heartbeat / 2;
                    if can_write && self.out.is_empty() && (is_due || is_in_doubt) {
                        put_heartbeat(&mut self.out);
                        wrote = now;
                    }
                    if is_lost || !heartbeat.is_zero() && now > heard + heartbeat * 2 + ROUND * 2 {
                        let text = "CONNECTION_FORCED - the client has missed its heartbeats, or does not read";
                        relay.with(|session| session.handle_error(Refusal::new(320, text)));
                    }
                }
            }
            if is_lost {
                // What it has sent is still read, up to the end of the socket.
                (can_write, self.out) = (false, BytesMut::new());
                relay.with(Session::handle_client_deaf);
            }
        }
    }
}
