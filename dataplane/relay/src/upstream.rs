//! The task of one upstream, which is a connection to a broker. It logs in, and then passes frames both
//! ways.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, connection, tx};
use bytes::BytesMut;
use tandem_edge::{BrokerInfo, Decoder, Frame, Refusal, UpstreamId, UpstreamLoss, put_heartbeat};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::Edge;
use crate::brokers::{BrokerRecord, SharedTime, version};
use crate::login::Login;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(5);
/// Heartbeats detect a dead broker when nothing else can: the upstream is idle, and the control plane is
/// down.
pub(crate) const HEARTBEAT_SECONDS: u16 = 5;
const HEARTBEAT: Duration = Duration::from_secs(HEARTBEAT_SECONDS as u64);
/// A write that takes this long found the socket full, and had to wait for the broker to read.
const FULL_SOCKET: Duration = Duration::from_millis(20);

/// The first bytes of every AMQP 0-9-1 connection.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";

/// A socket, with TLS or without.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Reads the available bytes into `unread`, and fails at the end of the stream. The buffer stays small
/// until the peer fills it.
pub async fn read_some(
    stream: &mut (impl AsyncRead + Unpin),
    unread: &mut BytesMut,
) -> std::io::Result<()> {
    let is_busy = unread.capacity() == unread.len() && !unread.is_empty();
    unread.reserve(if is_busy { 64 << 10 } else { 2 << 10 });
    match stream.read_buf(unread).await? {
        0 => Err(std::io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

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

    match decoder.next(unread).map_err(loss)? {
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
                let mut login = Login::begin(&self.endpoint, &self.edge.tls).await?;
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
        let mut decoder = Decoder::default();
        loop {
            let (mut frames, now) = (Vec::new(), self.edge.now());
            let end = loop {
                match next_frame(&mut decoder, &mut unread) {
                    Ok(Some(frame)) => frames.push(frame),
                    end => break end,
                }
            };
            self.broker.heard.set(now);
            if frames.iter().any(is_confirm) {
                self.broker.confirmed.set(now);
            }
            if !frames.is_empty() {
                self.events.send((self.id, Event::Frames(frames))).await.map_err(loss)?;
            }
            end?;
            let silence = |_| UpstreamLoss {
                was_silent: true,
                ..loss("the broker has missed its heartbeats")
            };
            timeout(HEARTBEAT * 3, read_some(&mut reader, &mut unread))
                .await
                .map_err(silence)?
                .map_err(loss)?;
        }
    }

    async fn write(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        mut frames: mpsc::UnboundedReceiver<Frame>,
        frame_max: u32,
    ) -> Result<(), UpstreamLoss> {
        loop {
            let (mut batch, mut out) = (Vec::new(), BytesMut::new());
            match timeout(HEARTBEAT / 2, frames.recv_many(&mut batch, 256)).await {
                Ok(0) => return Ok(()),
                Ok(_) => {
                    // Reserve room for a typical method and header too, so that the buffer need not be
                    // reallocated.
                    let size =
                        |frame: &Frame| 256 + frame.content.as_ref().map_or(0, |it| it.body.len());
                    out.reserve(batch.iter().map(size).sum());
                    batch
                        .into_iter()
                        .try_for_each(|frame| frame.encode(frame_max, &mut out))
                        .map_err(loss)?;
                }
                Err(_) => put_heartbeat(&mut out),
            }
            while !out.is_empty() {
                let began = self.edge.now();
                writer.write_buf(&mut out).await.map_err(loss)?;
                let now = self.edge.now();
                if now >= began + FULL_SOCKET {
                    self.written.set(now);
                }
            }
            writer.flush().await.map_err(loss)?;
        }
    }
}
