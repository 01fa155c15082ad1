//! The id that ties a message to its copy, and the header that carries it.

use crate::VERSION;
use crate::properties::{PERSISTENT, Properties, find, without_field};

/// Its value is the version, the id in 32 hex digits, and what [`MessageId::put_on`] has changed.
const HEADER: &[u8] = b"x-tandem-id";
const COUNTER_BITS: u32 = 56;
const RECOVERIES: u128 = 0xFF << COUNTER_BITS;

/// A session's random number, how often the message has been recovered, and the session's counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MessageId(pub(crate) u128);

impl MessageId {
    /// Returns the id of a newly published message.
    pub fn new(session: u64, counter: u64) -> Self {
        Self(u128::from(session) << 64 | u128::from(counter % (1 << COUNTER_BITS)))
    }

    /// Returns the id that the message gets when it is recovered. If it kept its id, each of two clusters that had
    /// both been down could take its message for the repeat of the other's, and drop it.
    pub fn next(self) -> Self {
        let count = (self.0 & RECOVERIES) >> COUNTER_BITS;
        Self(self.0 & !RECOVERIES | (count % 0xFF + 1) << COUNTER_BITS)
    }

    /// Whether a recovery gave the message this id.
    pub fn is_recovered(self) -> bool {
        self.0 & RECOVERIES != 0
    }

    /// Returns the encoded `properties` with this id. They are also made persistent: a restart would otherwise empty
    /// the queue, which looks as if its messages had been consumed.
    pub fn put_on(self, properties: &[u8]) -> Option<Vec<u8>> {
        let properties = Properties::read(properties)?;
        let table = if properties.has_headers() { 't' } else { 'n' };
        let mode = properties.delivery_mode().map_or("-".to_owned(), |mode| mode.to_string());
        let value = format!("{VERSION}{:032x}.{table}.{mode}", self.0);
        let mut headers = without_field(properties.headers, HEADER);
        let length = (value.len() as u32).to_be_bytes();
        headers.extend([&[HEADER.len() as u8], HEADER, b"S", &length, value.as_bytes()].concat());
        properties.with(Some(&headers), Some(PERSISTENT))
    }

    /// Undoes [`Self::put_on`]. Returns `None` if the properties have no id.
    pub fn take_off(properties: &[u8]) -> Option<(Self, Vec<u8>)> {
        let properties = Properties::read(properties)?;
        let value = find(properties.headers, HEADER, b'S')?.strip_prefix(&[b'0' + VERSION])?;
        let mut parts = str::from_utf8(value).ok()?.split('.');
        let id = Self(u128::from_str_radix(parts.next()?, 16).ok()?);
        let (had_table, mode) = (parts.next()? == "t", parts.next()?.parse().ok());
        let headers = Some(without_field(properties.headers, HEADER));
        let headers = headers.filter(|it| had_table || !it.is_empty());
        Some((id, properties.with(headers.as_deref(), mode)?))
    }
}
