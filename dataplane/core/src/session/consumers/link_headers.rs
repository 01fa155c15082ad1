//! Restores the exchange and routing key of a message that has crossed a queue federation link, or has been moved.
//!
//! A link republishes the message through the default exchange, and keeps the original address in headers.
//! The client should see the message as it was published.

use amq_protocol::types::ShortString;
use tandem_message::properties::{HOPS, Properties, find, next_field, split_long};

use crate::Content;

const EXCHANGE: &[u8] = b"x-original-exchange";
const KEY: &[u8] = b"x-original-routing-key";
const CC: &[u8] = b"x-original-cc";

fn text(table: &[u8], name: &[u8]) -> Option<ShortString> {
    ShortString::try_new(str::from_utf8(find(table, name, b'S')?).ok()?).ok()
}

/// Returns the original exchange and routing key, and the properties without the link's headers.
fn original(queue: &str, properties: &[u8]) -> Option<(ShortString, ShortString, Vec<u8>)> {
    let properties = Properties::read(properties)?;
    let mut table = properties.headers;
    // Every hop must name this queue. Otherwise the message has been dead-lettered or republished since it
    // first crossed a link.
    let mut hops = find(table, HOPS, b'A').filter(|hops| !hops.is_empty())?;
    while !hops.is_empty() {
        let (hop, older) = split_long(hops.strip_prefix(b"F")?)?;
        (find(hop, b"queue", b'S')? == queue.as_bytes()).then_some(())?;
        hops = older;
    }
    let (exchange, key, mut kept) = (text(table, EXCHANGE)?, text(table, KEY)?, Vec::new());
    while !table.is_empty() {
        let (name, value) = match next_field(&mut table)? {
            (HOPS | EXCHANGE | KEY, _) => continue,
            (CC, value) => (b"CC".as_slice(), value),
            field => field,
        };
        kept.push(u8::try_from(name.len()).ok()?);
        kept.extend(name.iter().chain(value));
    }
    Some((exchange, key, properties.with_headers(&kept)?))
}

/// Restores the original address and headers. Changes nothing unless the message reached its queue through a
/// move, or through a link whose headers can be parsed.
pub(super) fn restore_address(
    exchange: &mut ShortString,
    key: &mut ShortString,
    content: &mut Content,
) {
    restore_exchange(exchange);
    if exchange.is_empty()
        && let Some(first) = original(key.as_str(), &content.properties)
    {
        (*exchange, *key, content.properties) = (first.0, first.1, first.2.into());
        restore_exchange(exchange);
    }
}

fn restore_exchange(exchange: &mut ShortString) {
    if let Some(first) = tandem_names::exchange_before_move(exchange.as_str()) {
        *exchange = ShortString::truncated(first);
    }
}
