//! AMQP 0-9-1 framing. The `amq-protocol` crate parses methods; a message's properties and body stay as
//! bytes.

use std::collections::BTreeMap;

use amq_protocol::frame::{FRAME_HEADER_SIZE, FRAME_OVERHEAD, WriteContext};
use amq_protocol::protocol::{AMQPClass, basic, gen_class, parse_class};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use tandem_message::properties::Properties;

use crate::Refusal;

/// The largest frame that an edge accepts or sends. It is RabbitMQ's default.
pub const FRAME_BYTES: u32 = 131_072;
/// The limit on the total size of a connection's partly received messages. It is RabbitMQ 3's limit for one
/// message.
pub const MESSAGE_BYTES: u64 = 128 << 20;

/// The most memory reserved for a body before its bytes arrive, whatever size its header announces.
const RESERVED_BYTES: u64 = 4 << 20;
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

fn put(out: &mut BytesMut, kind: u8, channel: u16, parts: &[&[u8]]) {
    out.put_u8(kind);
    out.put_u16(channel);
    out.put_u32(parts.iter().map(|part| part.len() as u32).sum());
    parts.iter().for_each(|part| out.put_slice(part));
    out.put_u8(END);
}

/// Returns the encoded size of a method.
pub(crate) fn method_bytes(method: &AMQPClass) -> usize {
    gen_class(method)(WriteContext::from(Vec::new())).map_or(0, |end| end.write.len())
}

/// Appends a heartbeat.
pub fn put_heartbeat(out: &mut BytesMut) {
    put(out, HEARTBEAT, 0, &[]);
}

impl Frame {
    /// Creates a frame without content.
    pub fn new(channel: u16, method: AMQPClass) -> Self {
        Self { channel, method, content: None }
    }

    /// Appends the encoded frame to `out`. The body is split into frames of at most `frame_max` bytes.
    pub fn encode(&self, frame_max: u32, out: &mut BytesMut) -> Result<(), Refusal> {
        let method =
            gen_class(&self.method)(WriteContext::from(Vec::with_capacity(USUAL_METHOD_BYTES)))
                .map_err(|_| Refusal::new(502, "SYNTAX_ERROR - a method cannot be encoded"))?;
        put(out, METHOD, self.channel, &[&method.write]);
        if let Some(Content { properties, body }) = &self.content {
            let (class, size) = (basic::CLASS_ID.to_be_bytes(), (body.len() as u64).to_be_bytes());
            put(out, HEADER, self.channel, &[&class, &[0, 0], &size, properties]);
            for part in body.chunks((frame_max as usize).saturating_sub(FRAME_OVERHEAD).max(1)) {
                put(out, BODY, self.channel, &[part]);
            }
        }
        Ok(())
    }
}

/// A message whose frames have not all arrived.
#[derive(Debug)]
struct PartialMessage {
    method: AMQPClass,
    /// The properties and the size of the body, once the content header has arrived.
    header: Option<(Bytes, u64)>,
    body: Vec<u8>,
}

/// Turns the bytes of one connection into [`Frame`]s, joining each method with its content header and body.
#[derive(Debug)]
pub struct Decoder {
    /// The largest frame that is accepted.
    pub frame_max: u32,
    /// By channel.
    partial: BTreeMap<u16, PartialMessage>,
    /// The total size that the headers of the partial messages have announced.
    announced: u64,
}

impl Default for Decoder {
    fn default() -> Self {
        Self { frame_max: FRAME_BYTES, partial: BTreeMap::new(), announced: 0 }
    }
}

fn has_content(method: &AMQPClass) -> bool {
    use basic::AMQPMethod::{Deliver, GetOk, Publish, Return};
    matches!(method, AMQPClass::Basic(Publish(_) | Return(_) | Deliver(_) | GetOk(_)))
}

impl Decoder {
    /// Whether `unread` starts with a new publish.
    pub fn is_at_publish(unread: &[u8]) -> bool {
        matches!(unread, [METHOD, _, _, _, _, _, _, 0, 60, 0, 40, ..])
    }

    /// Removes and returns the next whole frame of `unread`, or `None` if more bytes are needed. Heartbeats
    /// are skipped.
    pub fn next(&mut self, unread: &mut BytesMut) -> Result<Option<Frame>, Refusal> {
        loop {
            let Some(mut head) = unread.get(..FRAME_HEADER_SIZE) else { return Ok(None) };
            let (kind, channel, size) = (head.get_u8(), head.get_u16(), head.get_u32() as usize);
            if ![METHOD, HEADER, BODY, HEARTBEAT].contains(&kind) {
                return Err(Refusal::new(
                    501,
                    format!("FRAME_ERROR - there is no frame of type {kind}"),
                ));
            }
            // Like RabbitMQ, tolerate a peer that leaves the eight bytes of overhead out of its frame size.
            if size > self.frame_max as usize {
                let most = self.frame_max;
                return Err(Refusal::new(
                    501,
                    format!("FRAME_ERROR - a frame of {size} bytes; the limit is {most}"),
                ));
            }
            let Some([payload @ .., end]) = unread.get(FRAME_HEADER_SIZE..size + FRAME_OVERHEAD)
            else {
                return Ok(None);
            };
            if *end != END {
                return Err(Refusal::new(
                    501,
                    "FRAME_ERROR - a frame does not end with the frame-end byte",
                ));
            }
            let frame = self.take(kind, channel, payload)?;
            unread.advance(size + FRAME_OVERHEAD);
            if frame.is_some() {
                return Ok(frame);
            }
        }
    }

    fn take(&mut self, kind: u8, channel: u16, payload: &[u8]) -> Result<Option<Frame>, Refusal> {
        let unexpected = || {
            Refusal::new(
                505,
                format!(
                    "UNEXPECTED_FRAME - a frame of type {kind} is out of place on channel {channel}"
                ),
            )
        };
        let partial = match (kind, self.partial.get_mut(&channel)) {
            (HEARTBEAT, _) if channel == 0 => return Ok(None),
            (METHOD, None) => {
                let Ok(([], method)) = parse_class(payload) else {
                    return Err(Refusal::new(502, "SYNTAX_ERROR - a method cannot be read"));
                };
                // A `basic.qos` with a `prefetch_size`. The parser drops that field, so check the raw
                // bytes.
                if let [0, 60, 0, 10, size @ .., _, _, _] = payload
                    && size != [0; 4]
                {
                    return Err(
                        Refusal::new(540, "NOT_IMPLEMENTED - prefetch_size!=0").caused_by(&method)
                    );
                }
                if !has_content(&method) {
                    return Ok(Some(Frame::new(channel, method)));
                }
                if self.partial.len() > usize::from(crate::CHANNELS) {
                    return Err(unexpected());
                }
                self.partial
                    .insert(channel, PartialMessage { method, header: None, body: Vec::new() });
                return Ok(None);
            }
            // The class, the weight, the body's size, and at least the property flags.
            (HEADER, Some(partial @ PartialMessage { header: None, .. }))
                if payload.len() >= 14 =>
            {
                let (size, properties) = ((&payload[4..]).get_u64(), &payload[12..]);
                if payload[..2] != basic::CLASS_ID.to_be_bytes() {
                    return Err(unexpected());
                }
                if matches!(partial.method, AMQPClass::Basic(basic::AMQPMethod::Publish(_)))
                    && !Properties::read(properties).is_some_and(|it| it.is_well_formed())
                {
                    let text = "FRAME_ERROR - a message's properties cannot be read";
                    return Err(Refusal::new(501, text));
                }
                self.announced =
                    self.announced.saturating_add(size).saturating_add(properties.len() as u64);
                if self.announced > MESSAGE_BYTES + u64::from(FRAME_BYTES) {
                    return Err(Refusal::new(
                        506,
                        format!(
                            "RESOURCE_ERROR - partly received messages exceed the limit of {MESSAGE_BYTES} bytes"
                        ),
                    ));
                }
                // Copied, so that a waiting message does not keep a whole read buffer alive.
                partial.header = Some((Bytes::copy_from_slice(properties), size));
                partial.body.reserve_exact(size.min(RESERVED_BYTES) as usize);
                partial
            }
            (BODY, Some(partial @ PartialMessage { header: Some(_), .. })) => {
                partial.body.extend(payload);
                partial
            }
            _ => return Err(unexpected()),
        };
        let size = partial.header.as_ref().map_or(0, |(_, size)| *size);
        match (partial.body.len() as u64).cmp(&size) {
            std::cmp::Ordering::Less => Ok(None),
            std::cmp::Ordering::Greater => Err(unexpected()),
            std::cmp::Ordering::Equal => {
                Ok(self.partial.remove(&channel).map(|PartialMessage { method, header, body }| {
                    let content =
                        Content { properties: header.unwrap_or_default().0, body: body.into() };
                    self.announced -= content.size() as u64;
                    Frame { channel, method, content: Some(content) }
                }))
            }
        }
    }
}
