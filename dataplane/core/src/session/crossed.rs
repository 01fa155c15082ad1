//! A queue link publishes to the default exchange, and keeps the first address in headers. This
//! turns that back. It works on the encoded properties, so that all others keep their bytes.

use amq_protocol::types::ShortString;

use crate::Content;

const HOPS: &[u8] = b"x-received-from";
const EXCHANGE: &[u8] = b"x-original-exchange";
const KEY: &[u8] = b"x-original-routing-key";
const CC: &[u8] = b"x-original-cc";

/// The property flags of the content type and encoding, which come before the headers.
const BEFORE_HEADERS: [u16; 2] = [1 << 15, 1 << 14];
const HEADERS: u16 = 1 << 13;
const MORE_FLAGS: u16 = 1;

/// Splits off a part that follows its one-byte length.
fn short(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first()?;
    rest.split_at_checked(usize::from(*length))
}

/// Splits off a part that follows its four-byte length.
fn long(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(usize::try_from(u32::from_be_bytes(*length)).ok()?)
}

/// What is inside the value at the start of `bytes`, if it is of that kind.
fn inside(kind: u8, bytes: &[u8]) -> Option<&[u8]> {
    Some(long(bytes.strip_prefix(&[kind])?)?.0)
}

/// Takes a table's next name, and its value with the byte for its kind.
fn next_field<'a>(table: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (name, rest) = short(table)?;
    let (kind, after) = rest.split_first()?;
    let size = match kind {
        b'V' => 0,
        b't' | b'b' | b'B' => 1,
        b's' | b'u' => 2,
        b'I' | b'i' | b'f' => 4,
        b'D' => 5,
        b'l' | b'L' | b'd' | b'T' => 8,
        b'S' | b'x' | b'A' | b'F' => 4 + long(after)?.0.len(),
        _ => return None,
    };
    let (value, rest) = rest.split_at_checked(1 + size)?;
    *table = rest;
    Some((name, value))
}

fn find<'a>(mut table: &'a [u8], wanted: &[u8], kind: u8) -> Option<&'a [u8]> {
    let mut fields = std::iter::from_fn(|| next_field(&mut table));
    inside(kind, fields.find(|(name, _)| *name == wanted)?.1)
}

fn text(table: &[u8], name: &[u8]) -> Option<ShortString> {
    ShortString::try_new(str::from_utf8(find(table, name, b'S')?).ok()?).ok()
}

/// The first exchange and key, and the properties without the link's headers.
fn original(queue: &str, properties: &[u8]) -> Option<(ShortString, ShortString, Vec<u8>)> {
    let (flags, all) = properties.split_first_chunk()?;
    let flags = u16::from_be_bytes(*flags);
    if flags & (HEADERS | MORE_FLAGS) != HEADERS {
        return None;
    }
    let mut present = BEFORE_HEADERS.iter().filter(|flag| flags & **flag != 0);
    let rest = present.try_fold(all, |rest, _| Some(short(rest)?.1))?;
    let (before, (mut table, after)) = (all.get(..all.len() - rest.len())?, long(rest)?);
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
    let length = u32::try_from(kept.len()).ok()?.to_be_bytes();
    let properties = match kept.is_empty() {
        true => [&(flags & !HEADERS).to_be_bytes(), before, after].concat(),
        false => [&flags.to_be_bytes(), before, &length, &kept, after].concat(),
    };
    Some((exchange, key, properties))
}

/// Changes nothing unless the message came into its queue by a link, and its headers can be read.
pub(super) fn restore(exchange: &mut ShortString, key: &mut ShortString, content: &mut Content) {
    if exchange.is_empty()
        && let Some(first) = original(key.as_str(), &content.properties)
    {
        (*exchange, *key, content.properties) = (first.0, first.1, first.2.into());
    }
}
