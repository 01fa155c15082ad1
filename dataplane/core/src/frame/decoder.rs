//! Turns the bytes of one connection into frames, and charges each message before its body is read.

use std::collections::BTreeMap;

use amq_protocol::frame::{FRAME_HEADER_SIZE, FRAME_OVERHEAD};
use amq_protocol::protocol::{AMQPClass, basic, parse_class};
use bytes::{Buf, Bytes, BytesMut};
use tandem_message::properties::Properties;

use super::{BODY, Content, END, FRAME_BYTES, Frame, HEADER, HEARTBEAT, MESSAGE_BYTES, METHOD};
use crate::{Account, Charge, Refusal, Shortage};

/// The most memory reserved for an uncharged body before its bytes arrive, whatever size its header announces.
const RESERVED_BYTES: usize = 4 << 20;
/// What a message costs in a session's tables, beside its content.
const MESSAGE_OVERHEAD: usize = 1 << 10;

/// A message whose frames have not all arrived.
#[derive(Debug)]
struct PartialMessage {
    method: AMQPClass,
    /// The sizes of the properties and of the whole content, once the content header has arrived.
    sizes: Option<(usize, usize)>,
    /// The properties, and then the body.
    content: Vec<u8>,
    charge: Option<Charge>,
}

/// Turns the bytes of one connection into [`Frame`]s, joining each method with its content header and body.
#[derive(Debug)]
pub struct Decoder {
    /// The largest frame that is accepted.
    pub frame_max: u32,
    /// What messages are charged to, if anything.
    pub account: Option<Account>,
    /// Whether later frames must not be held up, as a transaction's commit or a confirm must not. A shortage of
    /// memory is then an error.
    pub is_urgent: bool,
    /// Whether a message may be copied for a protected queue, and so is charged twice.
    pub is_copied: bool,
    is_waiting: bool,
    /// By channel.
    partial: BTreeMap<u16, PartialMessage>,
    /// The total size that the headers of the partial messages have announced.
    announced: u64,
}

impl Default for Decoder {
    fn default() -> Self {
        let (account, is_urgent, is_copied, is_waiting, partial, announced) = Default::default();
        Self {
            frame_max: FRAME_BYTES,
            account,
            is_urgent,
            is_copied,
            is_waiting,
            partial,
            announced,
        }
    }
}

fn has_content(method: &AMQPClass) -> bool {
    use basic::AMQPMethod::{Deliver, GetOk, Publish, Return};
    matches!(method, AMQPClass::Basic(Publish(_) | Return(_) | Deliver(_) | GetOk(_)))
}

fn frame_error(text: impl std::fmt::Display) -> Refusal {
    Refusal::new(501, format!("FRAME_ERROR - {text}"))
}

fn resource_error(text: impl std::fmt::Display) -> Refusal {
    Refusal::new(506, format!("RESOURCE_ERROR - {text}"))
}

fn unexpected(kind: u8, channel: u16) -> Refusal {
    let text = format!("a frame of type {kind} is out of place on channel {channel}");
    Refusal::new(505, format!("UNEXPECTED_FRAME - {text}"))
}

fn parse_method(payload: &[u8]) -> Result<AMQPClass, Refusal> {
    let Ok(([], method)) = parse_class(payload) else {
        return Err(Refusal::new(502, "SYNTAX_ERROR - a method cannot be read"));
    };
    // A `basic.qos` with a `prefetch_size`. The parser drops that field, so check the raw bytes.
    if let [0, 60, 0, 10, size @ .., _, _, _] = payload
        && size != [0; 4]
    {
        return Err(Refusal::new(540, "NOT_IMPLEMENTED - prefetch_size!=0").caused_by(&method));
    }
    Ok(method)
}

impl Decoder {
    /// Whether `unread` starts with a new publish.
    pub fn is_at_publish(unread: &[u8]) -> bool {
        matches!(unread, [METHOD, _, _, _, _, _, _, 0, 60, 0, 40, ..])
    }

    /// Whether the last [`Self::next`] stopped for lack of memory. Read no more, and call it again later.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    /// Removes and returns the next whole frame of `unread`, or `None` if more bytes or more memory are needed.
    /// Heartbeats are skipped.
    pub fn next(&mut self, unread: &mut BytesMut) -> Result<Option<Frame>, Refusal> {
        let was_waiting = std::mem::take(&mut self.is_waiting);
        loop {
            let Some(mut head) = unread.get(..FRAME_HEADER_SIZE) else { return Ok(None) };
            let (kind, channel, size) = (head.get_u8(), head.get_u16(), head.get_u32() as usize);
            if ![METHOD, HEADER, BODY, HEARTBEAT].contains(&kind) {
                return Err(frame_error(format_args!("there is no frame of type {kind}")));
            }
            // Like RabbitMQ, tolerate a peer that leaves the eight bytes of overhead out of its frame size.
            if size > self.frame_max as usize {
                let most = self.frame_max;
                return Err(frame_error(format_args!(
                    "a frame of {size} bytes; the limit is {most}"
                )));
            }
            let Some([payload @ .., end]) = unread.get(FRAME_HEADER_SIZE..size + FRAME_OVERHEAD)
            else {
                return Ok(None);
            };
            if *end != END {
                return Err(frame_error("a frame does not end with the frame-end byte"));
            }
            let frame = self.take(kind, channel, payload)?;
            if self.is_waiting {
                if !was_waiting {
                    // The buffer may have grown for an earlier body.
                    *unread = BytesMut::from(&unread[..]);
                }
                return Ok(None);
            }
            unread.advance(size + FRAME_OVERHEAD);
            if frame.is_some() {
                return Ok(frame);
            }
        }
    }

    fn take(&mut self, kind: u8, channel: u16, payload: &[u8]) -> Result<Option<Frame>, Refusal> {
        let is_full = self.partial.len() > usize::from(crate::CHANNELS);
        match (kind, self.partial.get_mut(&channel)) {
            (HEARTBEAT, _) if channel == 0 => return Ok(None),
            (METHOD, None) => {
                let method = parse_method(payload)?;
                if !has_content(&method) {
                    return Ok(Some(Frame::new(channel, method)));
                }
                if is_full {
                    return Err(unexpected(kind, channel));
                }
                let (sizes, content, charge) = Default::default();
                self.partial.insert(channel, PartialMessage { method, sizes, content, charge });
                return Ok(None);
            }
            // The class, the weight, the body's size, and at least the property flags.
            (HEADER, Some(PartialMessage { sizes: None, .. }))
                if payload.len() >= 14 && payload[..2] == basic::CLASS_ID.to_be_bytes() =>
            {
                self.take_header(channel, (&payload[4..]).get_u64(), &payload[12..])?
            }
            (BODY, Some(PartialMessage { sizes: Some((_, total)), content, .. }))
                if content.len() + payload.len() <= *total =>
            {
                content.extend_from_slice(payload)
            }
            _ => return Err(unexpected(kind, channel)),
        }
        Ok(self.take_if_whole(channel))
    }

    fn take_header(&mut self, channel: u16, body: u64, properties: &[u8]) -> Result<(), Refusal> {
        use basic::AMQPMethod::{Publish, Return};

        let partial = self.partial.get_mut(&channel).expect("its method has arrived");
        if matches!(partial.method, AMQPClass::Basic(Publish(_)))
            && !Properties::read(properties).is_some_and(|it| it.is_well_formed())
        {
            return Err(frame_error("a message's properties cannot be read"));
        }
        let total = body.saturating_add(properties.len() as u64);
        if self.announced.saturating_add(total) > MESSAGE_BYTES + u64::from(FRAME_BYTES) {
            return Err(resource_error(format_args!(
                "partly received messages exceed the limit of {MESSAGE_BYTES} bytes"
            )));
        }
        // The rest of another channel's message is behind this one.
        let (total, is_urgent) = (total as usize, self.is_urgent || self.announced > 0);
        let copies = 1 + usize::from(self.is_copied);
        let bytes = copies * total + MESSAGE_OVERHEAD;
        let charge = self.account.as_ref().map(|account| match partial.method {
            // A return is as large as a publish that was charged, and confirms are behind it.
            AMQPClass::Basic(Return(_)) => Ok(account.charge_anyway(bytes)),
            _ if is_urgent => account.charge_urgently(bytes),
            _ => account.charge(bytes),
        });
        partial.charge = match charge.transpose() {
            Ok(charge) => charge,
            Err(Shortage::Wait) if !is_urgent => {
                self.is_waiting = true;
                return Ok(());
            }
            Err(Shortage::Wait) => return Err(resource_error("this proxy is at its memory limit")),
            Err(Shortage::TooLarge(most)) => {
                return Err(resource_error(format_args!(
                    "a message of {total} bytes; this proxy's memory limit allows {}",
                    most.saturating_sub(MESSAGE_OVERHEAD) / copies
                )));
            }
        };
        let reserved = if partial.charge.is_some() { total } else { total.min(RESERVED_BYTES) };
        partial.content.reserve_exact(reserved);
        partial.content.extend_from_slice(properties);
        partial.sizes = Some((properties.len(), total));
        self.announced += total as u64;
        Ok(())
    }

    fn take_if_whole(&mut self, channel: u16) -> Option<Frame> {
        let partial = self.partial.get(&channel)?;
        let (properties, total) = partial.sizes.filter(|it| it.1 == partial.content.len())?;
        let PartialMessage { method, content, charge, .. } = self.partial.remove(&channel)?;
        self.announced -= total as u64;
        let mut body = match charge {
            Some(charge) => charge.cover(content),
            None => Bytes::from(content),
        };
        let properties = body.split_to(properties);
        Some(Frame { channel, method, content: Some(Content { properties, body }) })
    }
}
