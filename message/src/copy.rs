//! The copy of a message, as the other cluster stores it.

use crate::properties::{Properties, split_long, split_short};
use crate::{MessageId, VERSION};

/// A whole message, as the body of another. The broker that stores the copy so does not act on its priority, expiry or
/// reply address, and cannot change its headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageCopy<'a> {
    /// The message's id.
    pub id: MessageId,
    /// When the message's own cluster had it at the latest, in microseconds since 1970.
    pub confirmed_at: u64,
    /// The exchange that it was published to.
    pub exchange: &'a str,
    /// Its routing key.
    pub routing_key: &'a str,
    /// Its encoded properties, without the id.
    pub properties: &'a [u8],
    /// Its body.
    pub body: &'a [u8],
}

impl<'a> MessageCopy<'a> {
    /// Returns the body of the outer message. The exchange and the key must be AMQP's short strings.
    pub fn encode(&self) -> Vec<u8> {
        let Self { id, confirmed_at, exchange, routing_key, properties, body } = self;
        let parts: [&[u8]; 10] = [
            &[VERSION],
            &id.0.to_be_bytes(),
            &confirmed_at.to_be_bytes(),
            &[exchange.len() as u8],
            exchange.as_bytes(),
            &[routing_key.len() as u8],
            routing_key.as_bytes(),
            &(properties.len() as u32).to_be_bytes(),
            properties,
            body,
        ];
        parts.concat()
    }

    /// Returns the properties of the outer message. With the headers it is routed like the original, and with the
    /// `user_id` the broker checks that too.
    pub fn outer_properties(&self) -> Option<Vec<u8>> {
        Properties::read(self.properties)?.only_routing_and_user()
    }

    /// Reads what [`Self::encode`] wrote. Returns `None` for anything that could not be published again, and so
    /// would hold up a recovery.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (id, rest) = bytes.strip_prefix(&[VERSION])?.split_first_chunk()?;
        let (confirmed_at, rest) = rest.split_first_chunk()?;
        let (exchange, rest) = split_short(rest)?;
        let (routing_key, rest) = split_short(rest)?;
        let (properties, body) = split_long(rest)?;
        Properties::read(properties).filter(Properties::is_publishable)?;
        Some(Self {
            id: MessageId(u128::from_be_bytes(*id)),
            confirmed_at: u64::from_be_bytes(*confirmed_at),
            exchange: str::from_utf8(exchange).ok()?,
            routing_key: str::from_utf8(routing_key).ok()?,
            properties,
            body,
        })
    }
}
