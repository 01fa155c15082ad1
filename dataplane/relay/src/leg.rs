//! The socket of one leg: it logs in, and then passes frames both ways.

use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, connection};
use amq_protocol::types::{AMQPValue, ShortString};
use bytes::BytesMut;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tandem_edge::{CHANNELS, Decoder, FRAME_BYTES, Frame, LegId, Refusal, put_heartbeat};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use url::Url;

const LOGIN_LIMIT: Duration = Duration::from_secs(5);
/// It finds a dead broker when nothing else does: the leg is idle, and there is no control plane.
const HEARTBEAT_SECONDS: u16 = 5;
const HEARTBEAT: Duration = Duration::from_secs(HEARTBEAT_SECONDS as u64);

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
    /// With the broker's version.
    Opened(String),
    Frames(Vec<Frame>),
    Lost(Loss),
}

pub(crate) struct Loss {
    pub(crate) detail: String,
    pub(crate) refusal: Option<Refusal>,
}

impl<E: ToString> From<E> for Loss {
    fn from(error: E) -> Self {
        Self { detail: error.to_string(), refusal: None }
    }
}

pub(crate) struct Leg {
    pub(crate) id: LegId,
    pub(crate) endpoint: String,
    pub(crate) vhost: String,
    pub(crate) login: connection::StartOk,
    pub(crate) tls: Arc<ClientConfig>,
    pub(crate) events: mpsc::Sender<(LegId, Event)>,
}

/// The next frame that is not the end of the connection.
fn next_frame(decoder: &mut Decoder, unread: &mut BytesMut) -> Result<Option<Frame>, Loss> {
    use connection::AMQPMethod::{Close, CloseOk};

    match decoder.next(unread)? {
        Some(Frame { method: close @ AMQPClass::Connection(Close(_) | CloseOk(_)), .. }) => {
            let refusal = Refusal::in_close(&close);
            Err(Loss {
                detail: refusal.as_ref().map(ToString::to_string).unwrap_or_default(),
                refusal,
            })
        }
        frame => Ok(frame),
    }
}

impl Leg {
    /// Dropping this resets the socket.
    pub(crate) async fn run(self, frames: mpsc::UnboundedReceiver<Frame>) {
        let Err(loss) = self.serve(frames).await;
        let _ = self.events.send((self.id, Event::Lost(loss))).await;
    }

    async fn serve(
        &self,
        frames: mpsc::UnboundedReceiver<Frame>,
    ) -> Result<std::convert::Infallible, Loss> {
        let mut unread = BytesMut::new();
        let login = Box::pin(timeout(LOGIN_LIMIT, self.log_in(&mut unread)));
        let (stream, frame_max, version) = login.await.map_err(|_| "it does not answer")??;
        self.events.send((self.id, Event::Opened(version))).await?;
        let (reader, writer) = tokio::io::split(stream);
        // A write fails when the broker hangs up, and what it said first is still to be read.
        let write = async {
            let _ = write(writer, frames, frame_max).await;
            std::future::pending().await
        };
        tokio::select! {
            lost = self.read(reader, unread) => lost,
            never = write => never,
        }
    }

    async fn dial(&self) -> Result<Box<dyn Stream>, Loss> {
        let url = Url::parse(&self.endpoint)?;
        let (host, is_secure) =
            (url.host_str().unwrap_or_default().trim_matches(['[', ']']), url.scheme() == "amqps");
        let socket =
            TcpStream::connect((host, url.port().unwrap_or(if is_secure { 5671 } else { 5672 })))
                .await?;
        socket.set_nodelay(true)?;
        socket.set_zero_linger()?;
        if !is_secure {
            return Ok(Box::new(socket));
        }
        let name = ServerName::try_from(host.to_owned())?;
        Ok(Box::new(TlsConnector::from(Arc::clone(&self.tls)).connect(name, socket).await?))
    }

    /// Gives the socket, the largest frame that the broker takes, and its version.
    async fn log_in(&self, unread: &mut BytesMut) -> Result<(Box<dyn Stream>, u32, String), Loss> {
        use connection::AMQPMethod::{Open, OpenOk, Start, StartOk, Tune, TuneOk};

        let (mut stream, mut decoder, mut frame_max) =
            (self.dial().await?, Decoder::default(), FRAME_BYTES);
        let (mut out, mut version) = (BytesMut::from(&PROTOCOL_HEADER[..]), None);
        loop {
            stream.write_all_buf(&mut out).await?;
            stream.flush().await?;
            let replies = match next_frame(&mut decoder, unread)?.map(|frame| frame.method) {
                None => {
                    read_some(&mut stream, unread).await?;
                    continue;
                }
                Some(AMQPClass::Connection(Start(start))) => {
                    let given = start.server_properties.inner().get("version");
                    version = given.and_then(AMQPValue::as_long_string).map(ToString::to_string);
                    vec![StartOk(self.login.clone())]
                }
                Some(AMQPClass::Connection(Tune(offer))) => {
                    frame_max = if offer.frame_max == 0 {
                        FRAME_BYTES
                    } else {
                        offer.frame_max.min(FRAME_BYTES)
                    };
                    let channel_max = if offer.channel_max == 0 {
                        CHANNELS
                    } else {
                        offer.channel_max.min(CHANNELS)
                    };
                    let open =
                        connection::Open { virtual_host: ShortString::truncated(&self.vhost) };
                    vec![
                        TuneOk(connection::TuneOk {
                            channel_max,
                            frame_max,
                            heartbeat: HEARTBEAT_SECONDS,
                        }),
                        Open(open),
                    ]
                }
                Some(AMQPClass::Connection(OpenOk(_))) => {
                    return Ok((stream, frame_max, version.unwrap_or_default()));
                }
                Some(_) => return Err("its login takes steps that an edge does not know".into()),
            };
            for reply in replies {
                Frame::new(0, AMQPClass::Connection(reply)).encode(frame_max, &mut out)?;
            }
        }
    }

    async fn read(
        &self,
        mut reader: impl AsyncRead + Unpin,
        mut unread: BytesMut,
    ) -> Result<std::convert::Infallible, Loss> {
        let mut decoder = Decoder::default();
        loop {
            let mut frames = Vec::new();
            let end = loop {
                match next_frame(&mut decoder, &mut unread) {
                    Ok(Some(frame)) => frames.push(frame),
                    end => break end,
                }
            };
            if !frames.is_empty() {
                self.events.send((self.id, Event::Frames(frames))).await?;
            }
            end?;
            timeout(HEARTBEAT * 3, read_some(&mut reader, &mut unread))
                .await
                .map_err(|_| "it has fallen silent")??;
        }
    }
}

async fn write(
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
                batch.into_iter().try_for_each(|frame| frame.encode(frame_max, &mut out))?
            }
            Err(_) => put_heartbeat(&mut out),
        }
        writer.write_all_buf(&mut out).await?;
        writer.flush().await?;
    }
}
