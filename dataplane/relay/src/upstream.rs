//! The task of one upstream, which is a connection to a broker. It logs in, and then passes frames both
//! ways.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, connection, tx};
use bytes::BytesMut;
use tandem_edge::{BrokerInfo, Decoder, Encoder, Frame, Refusal, Role, UpstreamId, UpstreamLoss};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use crate::Edge;
use crate::brokers::{BrokerRecord, SharedTime, version};
use crate::login::Login;
use crate::socket::{read_some, write_some};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(5);
/// Heartbeats detect a dead broker when nothing else can: the upstream is idle, and the control plane is
/// down.
pub(crate) const HEARTBEAT_SECONDS: u16 = 5;
const HEARTBEAT: Duration = Duration::from_secs(HEARTBEAT_SECONDS as u64);
/// A write that takes this long found the socket full, and had to wait for the broker to read.
const FULL_SOCKET: Duration = Duration::from_millis(20);
/// The first and the longest pause of an upstream that waits for memory.
const MEMORY_PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(250));

pub(crate) enum Event {
    Opened(BrokerInfo),
    Frames(Vec<Frame>),
    Lost(UpstreamLoss),
}

pub(crate) fn loss(cause: impl ToString) -> UpstreamLoss {
    UpstreamLoss { detail: cause.to_string(), ..UpstreamLoss::default() }
}

pub(crate) struct Upstream {
    pub(crate) edge: Arc<Edge>,
    pub(crate) id: UpstreamId,
    pub(crate) role: Role,
    pub(crate) endpoint: String,
    pub(crate) vhost: String,
    pub(crate) login: connection::StartOk,
    pub(crate) events: mpsc::Sender<(UpstreamId, Event)>,
    pub(crate) broker: Arc<BrokerRecord>,
    /// When the broker last made room in a full socket.
    pub(crate) written: Arc<SharedTime>,
}

/// Decodes the next frame, if one is complete. A `connection.close` or `close-ok` is returned as a loss.
pub(crate) fn next_frame(
    decoder: &mut Decoder,
    unread: &mut BytesMut,
) -> Result<Option<Frame>, UpstreamLoss> {
    use connection::AMQPMethod::{Close, CloseOk};

    // A message that is too large would come again on each new connection, so the client must hear of it.
    let undecodable = |error: Refusal| UpstreamLoss {
        refusal: Some(error.clone()).filter(|it| it.code == 506),
        ..loss(error)
    };
    match decoder.next(unread).map_err(undecodable)? {
        Some(Frame { method: close @ AMQPClass::Connection(Close(_) | CloseOk(_)), .. }) => {
            let refusal = Refusal::in_close(&close);
            let detail = refusal.as_ref().map(ToString::to_string).unwrap_or_default();
            Err(UpstreamLoss { detail, refusal, was_silent: false })
        }
        frame => Ok(frame),
    }
}

fn is_confirm(frame: &Frame) -> bool {
    matches!(
        frame.method,
        AMQPClass::Basic(basic::AMQPMethod::Ack(_)) | AMQPClass::Tx(tx::AMQPMethod::CommitOk(_))
    )
}

impl Upstream {
    /// Runs the connection until it is lost. Dropping the future resets the socket. `begun` is a connection
    /// that is already authenticated, to use instead of a new one.
    pub(crate) async fn run(
        self,
        begun: Option<Box<Login>>,
        frames: mpsc::UnboundedReceiver<Frame>,
    ) {
        let Err(loss) = self.serve(begun, frames).await;
        let _ = self.events.send((self.id, Event::Lost(loss))).await;
    }

    async fn log_in(&self, begun: Option<Box<Login>>) -> Result<Login, UpstreamLoss> {
        let mut login = match begun {
            Some(login) => *login,
            None => {
                let mut login = Login::begin(&self.edge, &self.endpoint).await?;
                login.authenticate(self.login.clone()).await?;
                login
            }
        };
        login.open(&self.vhost).await.map(|()| login)
    }

    async fn serve(
        &self,
        begun: Option<Box<Login>>,
        frames: mpsc::UnboundedReceiver<Frame>,
    ) -> Result<Infallible, UpstreamLoss> {
        let login = Box::pin(timeout(LOGIN_TIMEOUT, self.log_in(begun)));
        let Login { stream, unread, server, tuning } =
            login.await.map_err(|_| loss("the broker does not answer"))??;
        let info = BrokerInfo { version: version(&server), channel_max: tuning.channel_max };
        *self.broker.properties.lock() = Some(server);
        self.broker.heard.set(self.edge.now());
        self.events.send((self.id, Event::Opened(info))).await.map_err(loss)?;
        let (reader, writer) = tokio::io::split(stream);
        // A write fails when the broker disconnects. Keep reading, to learn the reason that it sent first.
        let write = async {
            let _ = self.write(writer, frames, tuning.frame_max).await;
            std::future::pending().await
        };
        tokio::select! {
            lost = self.read(reader, unread) => lost,
            never = write => never,
        }
    }

    async fn read(
        &self,
        mut reader: impl AsyncRead + Unpin,
        mut unread: BytesMut,
    ) -> Result<Infallible, UpstreamLoss> {
        let (mut decoder, mut pause) = (Decoder::default(), MEMORY_PAUSES.0);
        decoder.account = Some(self.edge.memory.deliveries.account());
        // Confirms that waited behind a direct reply would make the broker look dead.
        decoder.is_urgent = self.role != Role::Consuming;
        let mut silence = pin!(sleep(HEARTBEAT * 3));
        loop {
            let (mut frames, now) = (Vec::new(), self.edge.now());
            let end = loop {
                match next_frame(&mut decoder, &mut unread) {
                    Ok(Some(frame)) => frames.push(frame),
                    end => break end,
                }
            };
            if frames.iter().any(is_confirm) {
                self.broker.confirmed.set(now);
            }
            if !frames.is_empty() {
                pause = MEMORY_PAUSES.0;
                self.events.send((self.id, Event::Frames(frames))).await.map_err(loss)?;
            }
            end?;
            if decoder.is_waiting() {
                sleep(pause).await;
                pause = (pause * 2).min(MEMORY_PAUSES.1);
                continue;
            }
            silence.as_mut().reset(Instant::now() + HEARTBEAT * 3);
            tokio::select! {
                biased;
                read = read_some(&mut reader, &mut unread) => read.map_err(loss)?,
                () = &mut silence => {
                    let detail = loss("the broker has missed its heartbeats");
                    return Err(UpstreamLoss { was_silent: true, ..detail });
                }
            }
            self.broker.heard.set(self.edge.now());
        }
    }

    async fn write(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        mut frames: mpsc::UnboundedReceiver<Frame>,
        frame_max: u32,
    ) -> std::io::Result<()> {
        let (mut out, mut heartbeat) = (Encoder::default(), pin!(sleep(HEARTBEAT / 2)));
        out.frame_max = frame_max;
        loop {
            tokio::select! {
                biased;
                frame = frames.recv() => match frame {
                    Some(frame) => out.push(frame),
                    None => return Ok(()),
                },
                () = &mut heartbeat => out.push_heartbeat(),
            }
            std::iter::from_fn(|| frames.try_recv().ok()).for_each(|frame| out.push(frame));
            while !out.is_empty() {
                let began = self.edge.now();
                write_some(&mut writer, &mut out).await?;
                let now = self.edge.now();
                if now >= began + FULL_SOCKET {
                    self.written.set(now);
                }
            }
            writer.flush().await?;
            heartbeat.as_mut().reset(Instant::now() + HEARTBEAT / 2);
        }
    }
}
