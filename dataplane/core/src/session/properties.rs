//! Reads and changes a message's headers in its encoded properties, so that all others keep their bytes.

/// The header in which federation links list the hops that a message has made.
pub(super) const HOPS: &[u8] = b"x-received-from";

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
pub(super) fn long(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(usize::try_from(u32::from_be_bytes(*length)).ok()?)
}

/// What is inside the value at the start of `bytes`, if it is of that kind.
fn inside(kind: u8, bytes: &[u8]) -> Option<&[u8]> {
    Some(long(bytes.strip_prefix(&[kind])?)?.0)
}

/// Takes a table's next name, and its value with the byte for its kind.
pub(super) fn next_field<'a>(table: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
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

pub(super) fn find<'a>(mut table: &'a [u8], wanted: &[u8], kind: u8) -> Option<&'a [u8]> {
    let mut fields = std::iter::from_fn(|| next_field(&mut table));
    inside(kind, fields.find(|(name, _)| *name == wanted)?.1)
}

/// Encoded properties, cut round their headers.
pub(super) struct Properties<'a> {
    flags: u16,
    before: &'a [u8],
    /// The fields of the table.
    pub(super) headers: &'a [u8],
    after: &'a [u8],
}

impl<'a> Properties<'a> {
    pub(super) fn read(encoded: &'a [u8]) -> Option<Self> {
        let (flags, all) = encoded.split_first_chunk()?;
        let flags = Some(u16::from_be_bytes(*flags)).filter(|flags| flags & MORE_FLAGS == 0)?;
        let mut present = BEFORE_HEADERS.iter().filter(|flag| flags & **flag != 0);
        let rest = present.try_fold(all, |rest, _| Some(short(rest)?.1))?;
        let (headers, after) = if flags & HEADERS == 0 { (&[][..], rest) } else { long(rest)? };
        Some(Self { flags, before: all.get(..all.len() - rest.len())?, headers, after })
    }

    /// Encodes them with those fields as their headers, or with no table if there are none.
    pub(super) fn with_headers(&self, fields: &[u8]) -> Option<Vec<u8>> {
        let Self { flags, before, after, .. } = *self;
        let length = u32::try_from(fields.len()).ok()?.to_be_bytes();
        Some(match fields.is_empty() {
            true => [&(flags & !HEADERS).to_be_bytes(), before, after].concat(),
            false => [&(flags | HEADERS).to_be_bytes(), before, &length, fields, after].concat(),
        })
    }
}
