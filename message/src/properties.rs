//! Reads and changes single properties of a message without decoding the rest, so that all other properties
//! keep their exact bytes.

/// The header in which federation links list the hops that a message has made.
pub const HOPS: &[u8] = b"x-received-from";

/// The property flags of the content type and encoding, which come before the headers.
const BEFORE_HEADERS: [u16; 2] = [1 << 15, 1 << 14];
const HEADERS: u16 = 1 << 13;
const DELIVERY_MODE: u16 = 1 << 12;
const REPLY_TO: u16 = 1 << 9;
const EXPIRATION: u16 = 1 << 8;
const USER_ID: u16 = 1 << 4;
/// The delivery mode of a message that outlasts a restart.
pub(crate) const PERSISTENT: u8 = 2;
const MORE_FLAGS: u16 = 1;
/// The encoded properties of a persistent message that has no others.
pub const ONLY_PERSISTENT: &[u8] = &[0x10, 0, PERSISTENT];
/// The size of each property after the headers, in the order of their flags. `None` is a short string.
const AFTER_HEADERS: [Option<usize>; 11] =
    [Some(1), Some(1), None, None, None, None, Some(8), None, None, None, None];

/// Splits off a value that is prefixed by a one-byte length. Returns the value and the rest.
pub(crate) fn split_short(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first()?;
    rest.split_at_checked(usize::from(*length))
}

/// Splits off a value that is prefixed by a four-byte length. Returns the value and the rest.
pub fn split_long(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(usize::try_from(u32::from_be_bytes(*length)).ok()?)
}

/// Returns the contents of the length-prefixed field value that starts `bytes`, if its type byte is `kind`.
fn contents(kind: u8, bytes: &[u8]) -> Option<&[u8]> {
    Some(split_long(bytes.strip_prefix(&[kind])?)?.0)
}

/// Removes the next field from a field table. Returns its name, and its value including the type byte.
pub fn next_field<'a>(table: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (name, mut rest) = split_short(table)?;
    let value = next_value(&mut rest)?;
    *table = rest;
    Some((name, value))
}

/// Removes the next value from an array. Returns it, including the type byte.
fn next_value<'a>(array: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (kind, after) = array.split_first()?;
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
    array.split_off(..1 + size)
}

/// Whether a broker could parse `table`, with all the tables and arrays in it.
fn is_table_sound(table: &[u8]) -> bool {
    let mut open = vec![(b'F', table)];
    while let Some((kind, mut rest)) = open.pop() {
        let next =
            |rest: &mut _| if kind == b'F' { next_field(rest).unzip().1 } else { next_value(rest) };
        while let Some(value) = next(&mut rest) {
            open.extend(
                [b'F', b'A'].into_iter().filter_map(|kind| Some((kind, contents(kind, value)?))),
            );
        }
        if !rest.is_empty() {
            return false;
        }
    }
    true
}

/// Returns the contents of the table's field named `wanted`, if its type byte is `kind`.
pub fn find<'a>(mut table: &'a [u8], wanted: &[u8], kind: u8) -> Option<&'a [u8]> {
    let mut fields = std::iter::from_fn(|| next_field(&mut table));
    contents(kind, fields.find(|(name, _)| *name == wanted)?.1)
}

/// Returns the fields of `table`, without those named `unwanted`.
pub fn without_field(mut table: &[u8], unwanted: &[u8]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(table.len());
    while let (rest, Some((name, _))) = (table, next_field(&mut table)) {
        if name != unwanted {
            kept.extend(&rest[..rest.len() - table.len()]);
        }
    }
    kept
}

/// Encoded properties, split into the headers table and the bytes before and after it.
pub struct Properties<'a> {
    encoded: &'a [u8],
    flags: u16,
    before: &'a [u8],
    /// The fields of the headers table, without its length.
    pub headers: &'a [u8],
    after: &'a [u8],
}

impl<'a> Properties<'a> {
    /// Returns `None` if the properties end before their headers do.
    pub fn read(encoded: &'a [u8]) -> Option<Self> {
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
    pub fn is_well_formed(&self) -> bool {
        let mut table = self.headers;
        while next_field(&mut table).is_some() {}
        table.is_empty() && self.skip_to(0).is_some_and(<[u8]>::is_empty)
    }

    /// Whether a broker would accept a message with these properties.
    pub(crate) fn is_publishable(&self) -> bool {
        const FRAME_BYTES: usize = 128 << 10;
        const TEN_YEARS_MS: u64 = 315_360_000_000;
        let expiration =
            || str::from_utf8(split_short(self.skip_to(EXPIRATION)?)?.0).ok()?.parse::<u64>().ok();
        let mut table = self.headers;
        let mut fields = std::iter::from_fn(|| next_field(&mut table));
        self.encoded.len() < FRAME_BYTES - 100
            && self.is_well_formed()
            && is_table_sound(self.headers)
            && (self.flags & EXPIRATION == 0 || expiration().is_some_and(|ms| ms <= TEN_YEARS_MS))
            && fields
                .all(|(name, value)| !matches!(name, b"CC" | b"BCC") || value.starts_with(b"A"))
    }

    /// Whether `reply_to` is set.
    pub fn has_reply_to(&self) -> bool {
        self.flags & REPLY_TO != 0
    }

    /// Returns `reply_to`, if it is text.
    pub fn reply_to(&self) -> Option<&'a str> {
        let rest = self.skip_to(REPLY_TO).filter(|_| self.has_reply_to())?;
        str::from_utf8(split_short(rest)?.0).ok()
    }

    /// Encodes the properties with `address` in place of their `reply_to`.
    pub fn with_reply_to(&self, address: &str) -> Option<Vec<u8>> {
        let (rest, length) = (self.skip_to(REPLY_TO)?, u8::try_from(address.len()).ok()?);
        let start = self.encoded.get(..self.encoded.len() - rest.len())?;
        Some([start, &[length], address.as_bytes(), split_short(rest)?.1].concat())
    }

    /// Returns how many federation links the message has crossed.
    pub fn hops(&self) -> usize {
        let first = find(self.headers, HOPS, b'A');
        let rests =
            std::iter::successors(first, |hops| Some(split_long(hops.strip_prefix(b"F")?)?.1));
        rests.filter(|rest| !rest.is_empty()).count()
    }

    /// Returns the message's offset, if it comes from a stream.
    pub fn stream_offset(&self) -> Option<i64> {
        let mut table = self.headers;
        let mut fields = std::iter::from_fn(|| next_field(&mut table));
        let (_, value) = fields.find(|(name, _)| *name == b"x-stream-offset")?;
        Some(i64::from_be_bytes(value.strip_prefix(b"l")?.try_into().ok()?))
    }

    /// Returns the routing keys in the headers `CC` and `BCC`.
    pub fn further_keys(&self) -> impl Iterator<Item = &'a [u8]> {
        let (headers, names): (_, [&[u8]; 2]) = (self.headers, [b"CC", b"BCC"]);
        names.into_iter().filter_map(move |name| find(headers, name, b'A')).flat_map(|keys| {
            let next = |rest: &'a [u8]| split_long(rest.strip_prefix(b"S")?);
            std::iter::successors(next(keys), move |(_, rest)| next(rest)).map(|(key, _)| key)
        })
    }

    /// Returns `user_id`, which a broker checks against the publisher's login.
    pub fn user_id(&self) -> Option<&'a [u8]> {
        Some(split_short(self.skip_to(USER_ID).filter(|_| self.flags & USER_ID != 0)?)?.0)
    }

    pub(crate) fn delivery_mode(&self) -> Option<u8> {
        self.after.first().copied().filter(|_| self.flags & DELIVERY_MODE != 0)
    }

    pub(crate) fn has_headers(&self) -> bool {
        self.flags & HEADERS != 0
    }

    /// Encodes the properties with `fields` as their headers. If `fields` is empty, the table is left out.
    pub fn with_headers(&self, fields: &[u8]) -> Option<Vec<u8>> {
        self.with(Some(fields).filter(|it| !it.is_empty()), self.delivery_mode())
    }

    /// Encodes the properties with these headers and this delivery mode.
    pub(crate) fn with(&self, headers: Option<&[u8]>, mode: Option<u8>) -> Option<Vec<u8>> {
        let rest = self.after.get(usize::from(self.flags & DELIVERY_MODE != 0)..)?;
        let flags = self.flags & !(HEADERS | DELIVERY_MODE)
            | headers.map_or(0, |_| HEADERS)
            | mode.map_or(0, |_| DELIVERY_MODE);
        let mut encoded = [&flags.to_be_bytes(), self.before].concat();
        if let Some(fields) = headers {
            encoded.extend(u32::try_from(fields.len()).ok()?.to_be_bytes().iter().chain(fields));
        }
        encoded.extend(mode.iter().chain(rest));
        Some(encoded)
    }

    /// Encodes the properties of a persistent message that has only this one's headers and `user_id`.
    pub(crate) fn only_routing_and_user(&self) -> Option<Vec<u8>> {
        let (flags, after) = match self.user_id() {
            Some(user) => (USER_ID, [&[u8::try_from(user.len()).ok()?], user].concat()),
            None => (0, Vec::new()),
        };
        let bare = Properties { encoded: &[], flags, before: &[], headers: &[], after: &after };
        bare.with(Some(self.headers).filter(|it| !it.is_empty()), Some(PERSISTENT))
    }
}
