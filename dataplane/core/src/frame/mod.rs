//! AMQP 0-9-1 framing. The `amq-protocol` crate parses methods; a message's properties and body stay as
//! bytes.

mod decoder;
mod encoder;

use amq_protocol::frame::{FRAME_OVERHEAD, WriteContext};
use amq_protocol::protocol::{AMQPClass, basic, gen_class};
use bytes::{BufMut, Bytes, BytesMut};
pub use decoder::Decoder;
pub use encoder::Encoder;

use crate::Refusal;

/// The largest frame that an edge accepts or sends. It is RabbitMQ's default.
pub const FRAME_BYTES: u32 = 131_072;
/// The limit on the total size of a connection's partly received messages. It is RabbitMQ 3's limit for one
/// message.
pub const MESSAGE_BYTES: u64 = 128 << 20;

const USUAL_METHOD_BYTES: usize = 128;

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const HEARTBEAT: u8 = 8;
const END: u8 = 0xCE;

/// A message's content.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Content {
    /// The property flags and properties, still encoded.
    pub properties: Bytes,
    /// The body.
    pub body: Bytes,
}

impl Content {
    pub(crate) fn size(&self) -> usize {
        self.properties.len() + self.body.len()
    }
}

/// A method, together with its content if it carries a message. On the wire that is several frames.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    /// The channel.
    pub channel: u16,
    /// The method.
    pub method: AMQPClass,
    /// The content.
    pub content: Option<Content>,
}

fn put_frame_header(out: &mut BytesMut, kind: u8, channel: u16, size: usize) {
    let ([c0, c1], [s0, s1, s2, s3]) = (channel.to_be_bytes(), (size as u32).to_be_bytes());
    out.extend_from_slice(&[kind, c0, c1, s0, s1, s2, s3]);
}

fn put(out: &mut BytesMut, kind: u8, channel: u16, parts: &[&[u8]]) {
    put_frame_header(out, kind, channel, parts.iter().map(|part| part.len()).sum());
    parts.iter().for_each(|part| out.extend_from_slice(part));
    out.put_u8(END);
}

/// Returns the most bytes of a body that one frame can carry.
fn body_bytes(frame_max: u32) -> usize {
    (frame_max as usize).saturating_sub(FRAME_OVERHEAD).max(1)
}

pub(crate) fn encode_method(method: &AMQPClass) -> Result<Vec<u8>, Refusal> {
    let encoded = gen_class(method)(WriteContext::from(Vec::with_capacity(USUAL_METHOD_BYTES)));
    encoded
        .map(|end| end.write)
        .map_err(|_| Refusal::new(502, "SYNTAX_ERROR - a method cannot be encoded"))
}

/// Returns the encoded size of a method.
pub(crate) fn method_bytes(method: &AMQPClass) -> usize {
    encode_method(method).map_or(0, |bytes| bytes.len())
}

impl Frame {
    /// Creates a frame without content.
    pub fn new(channel: u16, method: AMQPClass) -> Self {
        Self { channel, method, content: None }
    }

    /// Appends the encoded frame to `out`. The body is split into frames of at most `frame_max` bytes.
    pub fn encode(&self, frame_max: u32, out: &mut BytesMut) -> Result<(), Refusal> {
        self.encode_up_to_body(out)?;
        for part in self.content.iter().flat_map(|it| it.body.chunks(body_bytes(frame_max))) {
            put(out, BODY, self.channel, &[part]);
        }
        Ok(())
    }

    fn encode_up_to_body(&self, out: &mut BytesMut) -> Result<(), Refusal> {
        put(out, METHOD, self.channel, &[&encode_method(&self.method)?]);
        if let Some(Content { properties, body }) = &self.content {
            let (class, size) = (basic::CLASS_ID.to_be_bytes(), (body.len() as u64).to_be_bytes());
            put(out, HEADER, self.channel, &[&class, &[0, 0], &size, properties]);
        }
        Ok(())
    }
}
