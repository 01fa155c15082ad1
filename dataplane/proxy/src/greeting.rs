//! The start of a client's connection, up to the vhost that it asks for. It has no I/O.

use amq_protocol::protocol::{AMQPClass, connection};
use amq_protocol::types::FieldTable;
use tandem_edge::{FRAME_BYTES, Frame, Refusal};

/// RabbitMQ's default.
const HEARTBEAT_SECONDS: u16 = 60;
/// The least that AMQP allows.
const LEAST_FRAME_BYTES: u32 = 4_096;
/// Those that take one step, and so can be passed on to each broker as they are.
const MECHANISMS: [&str; 2] = ["PLAIN", "AMQPLAIN"];

pub(crate) fn start(server_properties: FieldTable) -> AMQPClass {
    let (mechanisms, locales) = (MECHANISMS.join(" ").into(), "en_US".into());
    let start = connection::Start {
        version_major: 0,
        version_minor: 9,
        server_properties,
        mechanisms,
        locales,
    };
    AMQPClass::Connection(connection::AMQPMethod::Start(start))
}

fn out_of_turn() -> Refusal {
    Refusal::new(503, "COMMAND_INVALID - the connection is not open yet")
}

fn method_of(frame: Frame) -> Option<connection::AMQPMethod> {
    match (frame.method, frame.channel) {
        (AMQPClass::Connection(method), 0) => Some(method),
        _ => None,
    }
}

pub(crate) fn login_in(frame: Frame) -> Result<connection::StartOk, Refusal> {
    match method_of(frame) {
        Some(connection::AMQPMethod::StartOk(login))
            if MECHANISMS.contains(&login.mechanism.as_str()) =>
        {
            Ok(login)
        }
        Some(connection::AMQPMethod::StartOk(_)) => {
            Err(Refusal::new(403, "ACCESS_REFUSED - the proxy takes PLAIN and AMQPLAIN logins"))
        }
        _ => Err(out_of_turn()),
    }
}

pub(crate) fn tune(channel_max: u16) -> AMQPClass {
    let offer =
        connection::Tune { channel_max, frame_max: FRAME_BYTES, heartbeat: HEARTBEAT_SECONDS };
    AMQPClass::Connection(connection::AMQPMethod::Tune(offer))
}

/// What the client has chosen, with the proxy's limits where it has none.
pub(crate) fn tuning_in(frame: Frame, most_channels: u16) -> Result<connection::TuneOk, Refusal> {
    let Some(connection::AMQPMethod::TuneOk(mut tuning)) = method_of(frame) else {
        return Err(out_of_turn());
    };
    tuning.frame_max = if tuning.frame_max == 0 { FRAME_BYTES } else { tuning.frame_max };
    tuning.channel_max = if tuning.channel_max == 0 { most_channels } else { tuning.channel_max };
    if !(LEAST_FRAME_BYTES..=FRAME_BYTES).contains(&tuning.frame_max)
        || tuning.channel_max > most_channels
    {
        let text = format!(
            "NOT_ALLOWED - frame_max must be from {LEAST_FRAME_BYTES} to {FRAME_BYTES}, and channel_max at most {most_channels}"
        );
        return Err(Refusal::new(530, text));
    }
    Ok(tuning)
}

pub(crate) fn vhost_in(frame: Frame) -> Result<String, Refusal> {
    match method_of(frame) {
        Some(connection::AMQPMethod::Open(open)) => Ok(open.virtual_host.into()),
        _ => Err(out_of_turn()),
    }
}
