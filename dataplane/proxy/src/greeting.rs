//! The start of a client's connection, up to the vhost that it asks for. It has no I/O.

use amq_protocol::protocol::{AMQPClass, connection};
use amq_protocol::types::{AMQPValue, FieldTable};
use tandem_edge::{CHANNELS, FRAME_BYTES, Frame, Refusal};

/// RabbitMQ's default.
const HEARTBEAT_SECONDS: u16 = 60;
/// The least that AMQP allows.
const LEAST_FRAME_BYTES: u32 = 4_096;
/// Those that take one step, and so can be passed on to each broker as they are.
const MECHANISMS: [&str; 2] = ["PLAIN", "AMQPLAIN"];

/// What a client has asked for. It holds a password, and so has no `Debug`.
#[derive(Default)]
pub(crate) struct Greeting {
    pub(crate) login: Option<connection::StartOk>,
    pub(crate) tuning: Option<connection::TuneOk>,
    pub(crate) vhost: Option<String>,
}

impl Greeting {
    pub(crate) fn start() -> AMQPClass {
        let mut server_properties = FieldTable::default();
        server_properties.insert("capabilities".into(), tandem_relay::capabilities());
        for (name, value) in [("product", "Tandem"), ("version", env!("CARGO_PKG_VERSION"))] {
            server_properties.insert(name.into(), AMQPValue::LongString(value.into()));
        }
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

    /// Takes the client's next frame, and gives the reply if there is one.
    pub(crate) fn take(&mut self, frame: Frame) -> Result<Option<AMQPClass>, Refusal> {
        use connection::AMQPMethod::{Open, StartOk, Tune, TuneOk};

        let out_of_turn = Refusal::new(503, "COMMAND_INVALID - the connection is not open yet");
        let (AMQPClass::Connection(method), 0) = (frame.method, frame.channel) else {
            return Err(out_of_turn);
        };
        match (method, &self.login, &self.tuning) {
            (StartOk(login), None, _) if MECHANISMS.contains(&login.mechanism.as_str()) => {
                self.login = Some(login);
                let offer = connection::Tune {
                    channel_max: CHANNELS,
                    frame_max: FRAME_BYTES,
                    heartbeat: HEARTBEAT_SECONDS,
                };
                return Ok(Some(AMQPClass::Connection(Tune(offer))));
            }
            (StartOk(_), None, _) => {
                return Err(Refusal::new(
                    403,
                    "ACCESS_REFUSED - the proxy takes PLAIN and AMQPLAIN logins",
                ));
            }
            (TuneOk(mut tuning), Some(_), None) => {
                tuning.frame_max =
                    if tuning.frame_max == 0 { FRAME_BYTES } else { tuning.frame_max };
                if !(LEAST_FRAME_BYTES..=FRAME_BYTES).contains(&tuning.frame_max)
                    || tuning.channel_max > CHANNELS
                {
                    let text = format!(
                        "NOT_ALLOWED - frame_max must be from {LEAST_FRAME_BYTES} to {FRAME_BYTES}, and channel_max at most {CHANNELS}"
                    );
                    return Err(Refusal::new(530, text));
                }
                self.tuning = Some(tuning);
            }
            (Open(open), _, Some(_)) => self.vhost = Some(open.virtual_host.into()),
            _ => return Err(out_of_turn),
        }
        Ok(None)
    }
}
