//! [`Message`], and its conversion to and from AMQP frames.

use std::collections::BTreeMap;

use amq_protocol::frame::WriteContext;
use amq_protocol::protocol::{AMQPClass, BasicProperties, basic};
use amq_protocol::types::{AMQPValue, FieldTable, ShortString};
use bytes::Bytes;
use tandem_edge::{Content, FRAME_BYTES, Frame, MESSAGE_BYTES};

use crate::{CHANNEL, Error};

/// A message to send, or one that was delivered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The exchange. Empty means the default exchange, which routes to the queue named by the routing key.
    pub exchange: String,
    /// The routing key.
    pub routing_key: String,
    /// The body.
    pub body: Bytes,
    /// Whether a broker may keep the message in memory only.
    pub transient: bool,
    /// The body's media type.
    pub content_type: Option<String>,
    /// An id by which a consumer can recognise a duplicate.
    pub message_id: Option<String>,
    /// The id of the request that this message answers.
    pub correlation_id: Option<String>,
    /// The queue to send the answer to.
    pub reply_to: Option<String>,
    /// The headers. A delivered message has only those whose values are strings.
    pub headers: BTreeMap<String, String>,
}

pub(crate) fn short_string(text: &str) -> Result<ShortString, Error> {
    ShortString::try_new(text).map_err(|_| Error::TooLarge)
}

impl Message {
    /// Creates a persistent message.
    pub fn new(
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
        body: impl Into<Bytes>,
    ) -> Self {
        Self {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            body: body.into(),
            ..Self::default()
        }
    }

    pub(crate) fn into_frame(self) -> Result<Frame, Error> {
        type Setter = fn(BasicProperties, ShortString) -> BasicProperties;

        let mut properties =
            BasicProperties::default().with_delivery_mode(if self.transient { 1 } else { 2 });
        let texts: [(Option<String>, Setter); 4] = [
            (self.content_type, BasicProperties::with_content_type),
            (self.message_id, BasicProperties::with_message_id),
            (self.correlation_id, BasicProperties::with_correlation_id),
            (self.reply_to, BasicProperties::with_reply_to),
        ];
        for (text, set) in texts.into_iter().filter_map(|(text, set)| Some((text?, set))) {
            properties = set(properties, short_string(&text)?);
        }
        let mut headers = FieldTable::default();
        for (name, value) in self.headers {
            headers.insert(short_string(&name)?, AMQPValue::LongString(value.into()));
        }
        if !headers.inner().is_empty() {
            properties = properties.with_headers(headers);
        }
        let properties = basic::gen_properties(&properties)(WriteContext::from(Vec::new()))
            .map_err(|_| Error::TooLarge)?
            .write;
        // The properties must fit in one frame, beside the rest of the header.
        if properties.len() + 20 > FRAME_BYTES as usize || self.body.len() as u64 > MESSAGE_BYTES {
            return Err(Error::TooLarge);
        }
        let publish = basic::Publish {
            exchange: short_string(&self.exchange)?,
            routing_key: short_string(&self.routing_key)?,
            mandatory: true,
            immediate: false,
        };
        let content = Some(Content { properties: properties.into(), body: self.body });
        Ok(Frame {
            channel: CHANNEL,
            method: AMQPClass::Basic(basic::AMQPMethod::Publish(publish)),
            content,
        })
    }

    pub(crate) fn delivered(
        deliver: basic::Deliver,
        Content { properties, body }: Content,
    ) -> Self {
        let properties = basic::parse_properties(&properties[..])
            .map(|(_, properties)| properties)
            .unwrap_or_default();
        let text = |text: &Option<ShortString>| text.as_ref().map(ToString::to_string);
        let headers = properties.headers().iter().flatten();
        Self {
            exchange: deliver.exchange.into(),
            routing_key: deliver.routing_key.into(),
            body,
            transient: *properties.delivery_mode() != Some(2),
            content_type: text(properties.content_type()),
            message_id: text(properties.message_id()),
            correlation_id: text(properties.correlation_id()),
            reply_to: text(properties.reply_to()),
            headers: headers
                .filter_map(|(name, value)| {
                    Some((name.to_string(), value.as_long_string()?.to_string()))
                })
                .collect(),
        }
    }
}
