//! A queue link publishes to the default exchange, and keeps the first address in headers. This
//! turns that back.

use amq_protocol::types::ShortString;

use crate::Content;
use crate::properties::{HOPS, Properties, find, long, next_field};

const EXCHANGE: &[u8] = b"x-original-exchange";
const KEY: &[u8] = b"x-original-routing-key";
const CC: &[u8] = b"x-original-cc";

fn text(table: &[u8], name: &[u8]) -> Option<ShortString> {
    ShortString::try_new(str::from_utf8(find(table, name, b'S')?).ok()?).ok()
}

/// The first exchange and key, and the properties without the link's headers.
fn original(queue: &str, properties: &[u8]) -> Option<(ShortString, ShortString, Vec<u8>)> {
    let properties = Properties::read(properties)?;
    let mut table = properties.headers;
    // Otherwise it has been dead-lettered or published again since it first crossed.
    let mut hops = find(table, HOPS, b'A').filter(|hops| !hops.is_empty())?;
    while !hops.is_empty() {
        let (hop, older) = long(hops.strip_prefix(b"F")?)?;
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

/// Changes nothing unless the message came into its queue by a link, and its headers can be read.
pub(super) fn restore(exchange: &mut ShortString, key: &mut ShortString, content: &mut Content) {
    if exchange.is_empty()
        && let Some(first) = original(key.as_str(), &content.properties)
    {
        (*exchange, *key, content.properties) = (first.0, first.1, first.2.into());
    }
}
