//! A bare AMQP client, for what a library would hide or refuse to send.

use amq_protocol::protocol::{AMQPClass, basic, channel, confirm, connection};
use bytes::BytesMut;
use tandem_edge::{Content, Decoder, FRAME_BYTES, Frame, Refusal};
use tandem_lab::{PASSWORD, PATIENCE, USERNAME};
use tandem_relay::{PROTOCOL_HEADER, Stream, read_some};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

pub(crate) struct Wire {
    stream: Box<dyn Stream>,
    decoder: Decoder,
    unread: BytesMut,
}

#[derive(Clone, Copy)]
pub(crate) struct Login<'a> {
    pub(crate) vhost: &'a str,
    pub(crate) password: &'a str,
    pub(crate) heartbeat: u16,
    pub(crate) capabilities: bool,
}

pub(crate) const USUAL: Login =
    Login { vhost: "/", password: PASSWORD, heartbeat: 0, capabilities: true };

impl Wire {
    pub(crate) fn on(stream: impl Stream + 'static) -> Self {
        Self { stream: Box::new(stream), decoder: Decoder::default(), unread: BytesMut::new() }
    }

    pub(crate) async fn dial(address: &str) -> Self {
        Self::on(TcpStream::connect(address).await.unwrap())
    }

    pub(crate) async fn write(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).await.unwrap();
        self.stream.flush().await.unwrap();
    }

    pub(crate) async fn send(&mut self, frame: Frame) {
        let mut out = BytesMut::new();
        frame.encode(FRAME_BYTES, &mut out).unwrap();
        self.write(&out).await;
    }

    pub(crate) async fn next(&mut self) -> AMQPClass {
        loop {
            if let Some(frame) = self.decoder.next(&mut self.unread).unwrap() {
                return frame.method;
            }
            tokio::time::timeout(PATIENCE, read_some(&mut self.stream, &mut self.unread))
                .await
                .unwrap()
                .unwrap();
        }
    }

    pub(crate) async fn call(
        &mut self,
        channel: u16,
        method: AMQPClass,
    ) -> Result<AMQPClass, String> {
        self.send(Frame::new(channel, method)).await;
        let answer = self.next().await;
        Refusal::in_close(&answer).map_or(Ok(answer), |refusal| Err(refusal.to_string()))
    }

    /// The code and text of the close that comes next.
    pub(crate) async fn closed(&mut self) -> String {
        let next = self.next().await;
        Refusal::in_close(&next).unwrap_or_else(|| panic!("{next:?} is no close")).to_string()
    }

    pub(crate) async fn greet(&mut self) {
        self.write(PROTOCOL_HEADER).await;
        assert!(matches!(
            self.next().await,
            AMQPClass::Connection(connection::AMQPMethod::Start(_))
        ));
    }

    /// Logs in, and opens channel 1 with confirms.
    pub(crate) async fn log_in(mut self, login: Login<'_>) -> Result<Self, String> {
        use connection::AMQPMethod::{Open, StartOk, TuneOk};

        self.greet().await;
        let response = format!("\0{USERNAME}\0{}", login.password).into();
        let mut start = connection::StartOk {
            mechanism: "PLAIN".into(),
            response,
            locale: "en_US".into(),
            ..Default::default()
        };
        if login.capabilities {
            start.client_properties.insert("capabilities".into(), tandem_relay::capabilities());
        }
        self.call(0, AMQPClass::Connection(StartOk(start))).await?;
        let tuning = connection::TuneOk {
            channel_max: 100,
            frame_max: FRAME_BYTES,
            heartbeat: login.heartbeat,
        };
        self.send(Frame::new(0, AMQPClass::Connection(TuneOk(tuning)))).await;
        self.call(
            0,
            AMQPClass::Connection(Open(connection::Open { virtual_host: login.vhost.into() })),
        )
        .await?;
        self.call(1, AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {}))).await?;
        self.call(
            1,
            AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: false })),
        )
        .await?;
        Ok(self)
    }

    /// To no queue, which a broker confirms all the same.
    pub(crate) async fn publish(&mut self, bytes: usize) {
        let publish = basic::Publish { routing_key: "nowhere".into(), ..Default::default() };
        let content = Some(Content { properties: vec![0, 0].into(), body: vec![7; bytes].into() });
        self.send(Frame {
            channel: 1,
            method: AMQPClass::Basic(basic::AMQPMethod::Publish(publish)),
            content,
        })
        .await;
    }

    pub(crate) async fn confirmed(&mut self) {
        let next = self.next().await;
        assert!(matches!(next, AMQPClass::Basic(basic::AMQPMethod::Ack(_))), "{next:?}");
    }
}
