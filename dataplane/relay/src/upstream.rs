//! The socket of one upstream: it logs in, and then passes frames both ways.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, connection, tx};
use bytes::BytesMut;
use tandem_edge::{BrokerInfo, Decoder, Frame, Loss, Refusal, UpstreamId, put_heartbeat};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::Edge;
use crate::brokers::{Broker, Stamp, version};
use crate::login::Login;

const LOGIN_LIMIT: Duration = Duration::from_secs(5);
/// It finds a dead broker when nothing else does: the upstream is idle, and there is no control plane.
pub(crate) const HEARTBEAT_SECONDS: u16 = 5;
const HEARTBEAT: Duration = Duration::from_secs(HEARTBEAT_SECONDS as u64);
/// A write that takes this long has waited for the broker to read.
const FULL_SOCKET: Duration = Duration::from_millis(20);

/// What a connection begins with.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";

/// A socket, with TLS or without.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Reads what has come. The buffer stays small until the peer fills it.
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
    Lost(Loss),
}

pub(crate) fn loss(cause: impl ToString) -> Loss {
    Loss { detail: cause.to_string(), ..Loss::default() }
}

pub(crate) struct Upstream {
    pub(crate) edge: Arc<Edge>,
    pub(crate) id: UpstreamId,
    pub(crate) endpoint: String,
    pub(crate) vhost: String,
    pub(crate) login: connection::StartOk,
    pub(crate) events: mpsc::Sender<(UpstreamId, Event)>,
    pub(crate) broker: Arc<Broker>,
    /// When the broker last made room in a full socket.
    pub(crate) written: Arc<Stamp>,
}

/// The next frame that is not the end of the connection.
pub(crate) fn next_frame(
    decoder: &mut Decoder,
    unread: &mut BytesMut,
) -> Result<Option<Frame>, Loss> {
    use connection::AMQPMethod::{Close, CloseOk};

    match decoder.next(unread).map_err(loss)? {
        Some(Frame { method: close @ AMQPClass::Connection(Close(_) | CloseOk(_)), .. }) => {
            let refusal = Refusal::in_close(&close);
            let detail = refusal.as_ref().map(ToString::to_string).unwrap_or_default();
            Err(Loss { detail, refusal, was_silent: false })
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
    /// Dropping this resets the socket. `begun` is a login whose password has been taken.
    pub(crate) async fn run(
        self,
        begun: Option<Box<Login>>,
        frames: mpsc::UnboundedReceiver<Frame>,
    ) {
        let Err(loss) = self.serve(begun, frames).await;
        let _ = self.events.send((self.id, Event::Lost(loss))).await;
    }

    async fn log_in(&self, begun: Option<Box<Login>>) -> Result<Login, Loss> {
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
    ) -> Result<Infallible, Loss> {
        let login = Box::pin(timeout(LOGIN_LIMIT, self.log_in(begun)));
        let Login { stream, unread, server, tuning } =
            login.await.map_err(|_| loss("it does not answer"))??;
        let info = BrokerInfo { version: version(&server), channel_max: tuning.channel_max };
        *self.broker.properties.lock() = Some(server);
        self.events.send((self.id, Event::Opened(info))).await.map_err(loss)?;
        let (reader, writer) = tokio::io::split(stream);
        // A write fails when the broker hangs up, and what it said first is still to be read.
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
    ) -> Result<Infallible, Loss> {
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
            let silence = |_| Loss { was_silent: true, ..loss("it has fallen silent") };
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
    ) -> Result<(), Loss> {
        loop {
            let (mut batch, mut out) = (Vec::new(), BytesMut::new());
            match timeout(HEARTBEAT / 2, frames.recv_many(&mut batch, 256)).await {
                Ok(0) => return Ok(()),
                Ok(_) => {
                    // With room for a usual method and header, so that it does not grow by copying.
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
