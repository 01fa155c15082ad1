//! Reads and changes single properties of a message without decoding the rest, so that all other properties
//! keep their exact bytes.

/// The header in which federation links list the hops that a message has made.
pub(crate) const HOPS: &[u8] = b"x-received-from";

/// The property flags of the content type and encoding, which come before the headers.
const BEFORE_HEADERS: [u16; 2] = [1 << 15, 1 << 14];
const HEADERS: u16 = 1 << 13;
const REPLY_TO: u16 = 1 << 9;
const MORE_FLAGS: u16 = 1;
/// The size of each property after the headers, in the order of their flags. `None` is a short string.
const AFTER_HEADERS: [Option<usize>; 11] =
    [Some(1), Some(1), None, None, None, None, Some(8), None, None, None, None];

/// Splits off a value that is prefixed by a one-byte length. Returns the value and the rest.
fn split_short(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first()?;
    rest.split_at_checked(usize::from(*length))
}

/// Splits off a value that is prefixed by a four-byte length. Returns the value and the rest.
pub(crate) fn split_long(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(usize::try_from(u32::from_be_bytes(*length)).ok()?)
}

/// Returns the contents of the length-prefixed field value that starts `bytes`, if its type byte is `kind`.
fn contents(kind: u8, bytes: &[u8]) -> Option<&[u8]> {
    Some(split_long(bytes.strip_prefix(&[kind])?)?.0)
}

/// Removes the next field from a field table. Returns its name, and its value including the type byte.
pub(crate) fn next_field<'a>(table: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (name, rest) = split_short(table)?;
    let (kind, after) = rest.split_first()?;
    let size = match kind {
        b'V' => 0,
        b't' | b'b' | b'B' => 1,
        b's' | b'u' => 2,
        b'I' | b'i' | b'f' => 4,
        b'D' => 5,
        b'l' | b'L' | b'd' | b'T' => 8,
        b'S' | b'x' | b'A' | b'F' => 4 + split_long(after)?.0.len(),
        _ => return None,
    };
    let (value, rest) = rest.split_at_checked(1 + size)?;
    *table = rest;
    Some((name, value))
}

/// Returns the contents of the table's field named `wanted`, if its type byte is `kind`.
pub(crate) fn find<'a>(mut table: &'a [u8], wanted: &[u8], kind: u8) -> Option<&'a [u8]> {
    let mut fields = std::iter::from_fn(|| next_field(&mut table));
    contents(kind, fields.find(|(name, _)| *name == wanted)?.1)
}

/// Encoded properties, split into the headers table and the bytes before and after it.
pub(crate) struct Properties<'a> {
    encoded: &'a [u8],
    flags: u16,
    before: &'a [u8],
    /// The fields of the headers table, without its length.
    pub(crate) headers: &'a [u8],
    after: &'a [u8],
}

impl<'a> Properties<'a> {
    pub(crate) fn read(encoded: &'a [u8]) -> Option<Self> {
        let (flags, all) = encoded.split_first_chunk()?;
        let flags = Some(u16::from_be_bytes(*flags)).filter(|flags| flags & MORE_FLAGS == 0)?;
        let mut present = BEFORE_HEADERS.iter().filter(|flag| flags & **flag != 0);
        let rest = present.try_fold(all, |rest, _| Some(split_short(rest)?.1))?;
        let (headers, after) =
            if flags & HEADERS == 0 { (&[][..], rest) } else { split_long(rest)? };
        Some(Self { encoded, flags, before: all.get(..all.len() - rest.len())?, headers, after })
    }

    /// Returns the bytes from where the property with that `flag` would start. It must come after the
    /// headers.
    fn skip_to(&self, flag: u16) -> Option<&'a [u8]> {
        let all = AFTER_HEADERS.iter().zip((0..13).rev().map(|bit| 1 << bit));
        let mut present = all.filter(|(_, own)| *own > flag && self.flags & own != 0);
        present.try_fold(self.after, |rest, (size, _)| match size {
            Some(size) => rest.get(*size..),
            None => Some(split_short(rest)?.1),
        })
    }

    /// Whether the properties end where their flags say, and every header has a type that brokers know.
    pub(crate) fn is_well_formed(&self) -> bool {
        let mut table = self.headers;
        while next_field(&mut table).is_some() {}
        table.is_empty() && self.skip_to(0).is_some_and(<[u8]>::is_empty)
    }

    pub(crate) fn has_reply_to(&self) -> bool {
        self.flags & REPLY_TO != 0
    }

    pub(crate) fn reply_to(&self) -> Option<&'a str> {
        let rest = self.skip_to(REPLY_TO).filter(|_| self.has_reply_to())?;
        str::from_utf8(split_short(rest)?.0).ok()
    }

    pub(crate) fn with_reply_to(&self, address: &str) -> Option<Vec<u8>> {
        let (rest, length) = (self.skip_to(REPLY_TO)?, u8::try_from(address.len()).ok()?);
        let start = self.encoded.get(..self.encoded.len() - rest.len())?;
        Some([start, &[length], address.as_bytes(), split_short(rest)?.1].concat())
    }

    /// Returns how many federation links the message has crossed.
    pub(crate) fn hops(&self) -> usize {
        let first = find(self.headers, HOPS, b'A');
        let rests =
            std::iter::successors(first, |hops| Some(split_long(hops.strip_prefix(b"F")?)?.1));
        rests.filter(|rest| !rest.is_empty()).count()
    }

    /// Returns the message's offset, if it comes from a stream.
    pub(crate) fn stream_offset(&self) -> Option<i64> {
        let mut table = self.headers;
        let mut fields = std::iter::from_fn(|| next_field(&mut table));
        let (_, value) = fields.find(|(name, _)| *name == b"x-stream-offset")?;
        Some(i64::from_be_bytes(value.strip_prefix(b"l")?.try_into().ok()?))
    }

    /// Encodes the properties with `fields` as their headers. If `fields` is empty, the table is left out.
    pub(crate) fn with_headers(&self, fields: &[u8]) -> Option<Vec<u8>> {
        let Self { flags, before, after, .. } = *self;
        let length = u32::try_from(fields.len()).ok()?.to_be_bytes();
        Some(match fields.is_empty() {
            true => [&(flags & !HEADERS).to_be_bytes(), before, after].concat(),
            false => [&(flags | HEADERS).to_be_bytes(), before, &length, fields, after].concat(),
        })
    }
}
