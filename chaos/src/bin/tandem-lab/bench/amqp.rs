//! Bare AMQP frames on a socket. A client library would cost more than the proxies that are compared.

use amq_protocol::protocol::{AMQPClass, channel, connection};
use anyhow::{bail, ensure};
use bytes::BytesMut;
use tandem_edge::{Decoder, FRAME_BYTES, Frame};
use tandem_lab::{PASSWORD, USERNAME};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub(super) const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";

/// One end of an AMQP connection, which sends and reads whole frames.
pub(super) struct FrameSocket {
    socket: TcpStream,
    decoder: Decoder,
    unread: BytesMut,
    out: BytesMut,
}

impl FrameSocket {
    pub(super) fn new(socket: TcpStream) -> anyhow::Result<Self> {
        socket.set_nodelay(true)?;
        let (decoder, unread, out) = Default::default();
        Ok(Self { socket, decoder, unread, out })
    }

    /// Logs in to the vhost `/`, without heartbeats, and opens channel 1.
    pub(super) async fn connect(address: &str) -> anyhow::Result<Self> {
        use connection::AMQPMethod::{Open, StartOk, TuneOk};

        let mut this = Self::new(TcpStream::connect(address).await?)?;
        this.out.extend(PROTOCOL_HEADER);
        this.next().await?;
        let (mechanism, response) = ("PLAIN".into(), format!("\0{USERNAME}\0{PASSWORD}").into());
        let login = connection::StartOk {
            mechanism,
            response,
            locale: "en_US".into(),
            ..Default::default()
        };
        this.call(0, AMQPClass::Connection(StartOk(login))).await?;
        let tuning = connection::TuneOk { channel_max: 16, frame_max: FRAME_BYTES, heartbeat: 0 };
        this.put(&Frame::new(0, AMQPClass::Connection(TuneOk(tuning))))?;
        this.call(0, AMQPClass::Connection(Open(connection::Open { virtual_host: "/".into() })))
            .await?;
        this.call(1, AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {}))).await?;
        Ok(this)
    }

    /// Queues a frame. It is sent when [`Self::next`] has to wait.
    pub(super) fn put(&mut self, frame: &Frame) -> anyhow::Result<()> {
        frame.encode(FRAME_BYTES, &mut self.out).map_err(anyhow::Error::msg)
    }

    /// Sends a frame at once.
    pub(super) async fn send(&mut self, frame: &Frame) -> anyhow::Result<()> {
        self.put(frame)?;
        Ok(self.socket.write_all_buf(&mut self.out).await?)
    }

    /// Reads and drops 32 KiB a second.
    pub(super) async fn read_slowly(&mut self) -> anyhow::Result<()> {
        let mut dropped = vec![0; 32 << 10];
        loop {
            self.socket.read_exact(&mut dropped).await?;
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }

    pub(super) async fn call(&mut self, channel: u16, method: AMQPClass) -> anyhow::Result<Frame> {
        self.put(&Frame::new(channel, method))?;
        self.next().await
    }

    /// Returns the next frame. A close of the channel or the connection is an error.
    pub(super) async fn next(&mut self) -> anyhow::Result<Frame> {
        loop {
            if let Some(frame) = self.decoder.next(&mut self.unread).map_err(anyhow::Error::msg)? {
                if let AMQPClass::Connection(connection::AMQPMethod::Close(_))
                | AMQPClass::Channel(channel::AMQPMethod::Close(_)) = frame.method
                {
                    bail!("it has closed: {:?}", frame.method);
                }
                return Ok(frame);
            }
            self.socket.write_all_buf(&mut self.out).await?;
            self.unread.reserve(if self.unread.is_empty() { 2 << 10 } else { 64 << 10 });
            ensure!(self.socket.read_buf(&mut self.unread).await? > 0, "it has hung up");
        }
    }
}
