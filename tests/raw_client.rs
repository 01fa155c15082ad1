//! A bare AMQP client, for what a library would hide or refuse to send.

use amq_protocol::protocol::{AMQPClass, basic, channel, confirm, connection};
use bytes::BytesMut;
use tandem_edge::{Content, Decoder, FRAME_BYTES, Frame, Refusal};
use tandem_lab::{PASSWORD, USERNAME, WAIT_LIMIT};
use tandem_relay::{PROTOCOL_HEADER, Stream, read_some};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

/// `method!(Basic basic::Ack { multiple: true })`, with the other fields at their defaults.
macro_rules! method {
    ($class:ident $module:ident::$name:ident $({ $($field:ident $(: $value:expr)?),* })?) => {{
        use amq_protocol::protocol::{AMQPClass, $module};
        #[allow(clippy::needless_update)]
        let fields = $module::$name { $($($field $(: $value)?,)*)? ..Default::default() };
        AMQPClass::$class($module::AMQPMethod::$name(fields))
    }};
}
pub(crate) use method;

/// Returns a publish on channel 1.
pub(crate) fn message(exchange: &str, key: &str, body: Vec<u8>) -> Frame {
    let method =
        method!(Basic basic::Publish { exchange: exchange.into(), routing_key: key.into() });
    Frame {
        channel: 1,
        method,
        content: Some(Content { properties: vec![0, 0].into(), body: body.into() }),
    }
}

/// Sends and reads single frames. [`Self::open`] returns one that is logged in. To control the login, call
/// [`Self::connect`] and then [`Self::log_in`].
pub(crate) struct RawClient {
    stream: Box<dyn Stream>,
    decoder: Decoder,
    unread: BytesMut,
}

#[derive(Clone, Copy)]
pub(crate) struct Login<'a> {
    pub(crate) vhost: &'a str,
    pub(crate) mechanism: &'a str,
    pub(crate) user: &'a str,
    pub(crate) password: &'a str,
    pub(crate) heartbeat: u16,
    pub(crate) capabilities: bool,
}

pub(crate) const DEFAULT_LOGIN: Login = Login {
    vhost: "/",
    mechanism: "PLAIN",
    user: USERNAME,
    password: PASSWORD,
    heartbeat: 0,
    capabilities: true,
};

impl RawClient {
    pub(crate) fn on(stream: impl Stream + 'static) -> Self {
        Self { stream: Box::new(stream), decoder: Decoder::default(), unread: BytesMut::new() }
    }

    pub(crate) async fn connect(address: &str) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        // The client libraries set this too.
        stream.set_nodelay(true).unwrap();
        Self::on(stream)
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

    /// Connects, and logs in with [`DEFAULT_LOGIN`].
    pub(crate) async fn open(address: &str) -> Self {
        Self::connect(address).await.log_in(DEFAULT_LOGIN).await.unwrap()
    }

    pub(crate) async fn next(&mut self) -> AMQPClass {
        self.next_frame().await.method
    }

    pub(crate) async fn next_frame(&mut self) -> Frame {
        loop {
            if let Some(frame) = self.decoder.next(&mut self.unread).unwrap() {
                return frame;
            }
            tokio::time::timeout(WAIT_LIMIT, read_some(&mut self.stream, &mut self.unread))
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

    /// Reads the next frame, which must be a close, and returns its code and text.
    pub(crate) async fn closed(&mut self) -> String {
        let next = self.next().await;
        Refusal::in_close(&next).unwrap_or_else(|| panic!("{next:?} is no close")).to_string()
    }

    /// Sends the protocol header, and returns the server's properties.
    pub(crate) async fn greet(&mut self) -> amq_protocol::types::FieldTable {
        self.write(PROTOCOL_HEADER).await;
        let AMQPClass::Connection(connection::AMQPMethod::Start(start)) = self.next().await else {
            panic!("that is no greeting")
        };
        start.server_properties
    }

    /// Logs in, and opens channel 1 with confirms.
    pub(crate) async fn log_in(mut self, login: Login<'_>) -> Result<Self, String> {
        use connection::AMQPMethod::{Open, StartOk, TuneOk};

        self.greet().await;
        let response = format!("\0{}\0{}", login.user, login.password).into();
        let mut start = connection::StartOk {
            mechanism: login.mechanism.into(),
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

    /// Publishes a message that reaches no queue. A broker confirms it all the same.
    pub(crate) async fn publish(&mut self, bytes: usize) {
        self.send(message("", "nowhere", vec![7; bytes])).await;
    }

    /// Publishes `count` messages to `queue` before it reads any confirm, and then waits for all the
    /// confirms.
    pub(crate) async fn fill(&mut self, queue: &str, count: u64, bytes: usize) {
        self.fill_from(1, queue, count, bytes).await;
    }

    /// Like [`Self::fill`], where the first message has the delivery tag `start`.
    pub(crate) async fn fill_from(&mut self, start: u64, queue: &str, count: u64, bytes: usize) {
        let mut out = BytesMut::new();
        (0..count).for_each(|_| {
            message("", queue, vec![7; bytes]).encode(FRAME_BYTES, &mut out).unwrap()
        });
        self.write(&out).await;
        let mut confirmed = std::collections::BTreeSet::<u64>::new();
        while (confirmed.len() as u64) < count {
            let AMQPClass::Basic(basic::AMQPMethod::Ack(ack)) = self.next().await else { continue };
            let first = if ack.multiple {
                confirmed.last().map_or(start, |last| last + 1)
            } else {
                ack.delivery_tag
            };
            confirmed.extend(first..=ack.delivery_tag);
        }
    }

    /// Reads the next frame, which must be a confirm.
    pub(crate) async fn confirmed(&mut self) {
        let next = self.next().await;
        assert!(matches!(next, AMQPClass::Basic(basic::AMQPMethod::Ack(_))), "{next:?}");
    }
}
