//! Builds and parses the frames of a client's AMQP handshake, up to `connection.open`. There is no I/O
//! here.

use amq_protocol::protocol::{AMQPClass, connection};
use amq_protocol::types::FieldTable;
use tandem_edge::{FRAME_BYTES, Frame, Refusal};
use tandem_relay::EXTERNAL;

/// RabbitMQ's default.
const HEARTBEAT_SECONDS: u16 = 60;
/// The smallest `frame_max` that AMQP allows.
const MIN_FRAME_BYTES: u32 = 4_096;
/// The SASL mechanisms that need no challenge, so that a client's response can be replayed to each broker.
const MECHANISMS: [&str; 3] = ["PLAIN", "AMQPLAIN", EXTERNAL];

pub(crate) fn start(server_properties: FieldTable, offers_external: bool) -> AMQPClass {
    let offered = MECHANISMS.into_iter().filter(|it| offers_external || *it != EXTERNAL);
    let (mechanisms, locales) = (Vec::from_iter(offered).join(" ").into(), "en_US".into());
    let start = connection::Start {
        version_major: 0,
        version_minor: 9,
        server_properties,
        mechanisms,
        locales,
    };
    AMQPClass::Connection(connection::AMQPMethod::Start(start))
}

fn unexpected_frame() -> Refusal {
    Refusal::new(503, "COMMAND_INVALID - the connection is not open yet")
}

fn method_of(frame: Frame) -> Option<connection::AMQPMethod> {
    match (frame.method, frame.channel) {
        (AMQPClass::Connection(method), 0) => Some(method),
        _ => None,
    }
}

pub(crate) fn parse_login(frame: Frame) -> Result<connection::StartOk, Refusal> {
    match method_of(frame) {
        Some(connection::AMQPMethod::StartOk(login))
            if MECHANISMS.contains(&login.mechanism.as_str()) =>
        {
            Ok(login)
        }
        Some(connection::AMQPMethod::StartOk(_)) => Err(Refusal::new(
            403,
            "ACCESS_REFUSED - the proxy takes PLAIN and AMQPLAIN logins, and EXTERNAL if it is set up for that",
        )),
        _ => Err(unexpected_frame()),
    }
}

pub(crate) fn tune(channel_max: u16) -> AMQPClass {
    let offer =
        connection::Tune { channel_max, frame_max: FRAME_BYTES, heartbeat: HEARTBEAT_SECONDS };
    AMQPClass::Connection(connection::AMQPMethod::Tune(offer))
}

/// Returns the client's tuning. Where the client sets no limit, the proxy's limit is filled in.
pub(crate) fn parse_tuning(frame: Frame, max_channels: u16) -> Result<connection::TuneOk, Refusal> {
    let Some(connection::AMQPMethod::TuneOk(mut tuning)) = method_of(frame) else {
        return Err(unexpected_frame());
    };
    tuning.frame_max = if tuning.frame_max == 0 { FRAME_BYTES } else { tuning.frame_max };
    tuning.channel_max = if tuning.channel_max == 0 { max_channels } else { tuning.channel_max };
    if !(MIN_FRAME_BYTES..=FRAME_BYTES).contains(&tuning.frame_max)
        || tuning.channel_max > max_channels
    {
        let text = format!(
            "NOT_ALLOWED - frame_max must be from {MIN_FRAME_BYTES} to {FRAME_BYTES}, and channel_max at most {max_channels}"
        );
        return Err(Refusal::new(530, text));
    }
    Ok(tuning)
}

pub(crate) fn parse_vhost(frame: Frame) -> Result<String, Refusal> {
    match method_of(frame) {
        Some(connection::AMQPMethod::Open(open)) => Ok(open.virtual_host.into()),
        _ => Err(unexpected_frame()),
    }
}
