//! One request or reply.
//!
//! ```text
//! length of the rest, 4 bytes | form of the header, 1 | its length, 3 | header | body
//! ```

use std::collections::BTreeMap;

use base64::Engine;
use bytes::{Buf, BufMut, Bytes};
use ring::hmac;
use serde::{Deserialize, Serialize};

use crate::Malformed;

/// The longest frame, as in RocketMQ.
pub const FRAME_BYTES: usize = 16 << 20;
/// The largest header. Its longest field, a message's properties, has at most 32 KiB before it is escaped.
const HEADER_BYTES: usize = 256 << 10;
const FIELDS: usize = 256;
/// The version that requests claim: the ordinal of 5.3.3 in RocketMQ's `MQVersion`.
const VERSION: i32 = 479;
const REPLY: i32 = 1;
const ONE_WAY: i32 = 2;
const SIGNATURE: &str = "Signature";
/// `LanguageCode`, in the order of its numbers.
const LANGUAGES: [&str; 14] = [
    "JAVA", "CPP", "DOTNET", "PYTHON", "DELPHI", "ERLANG", "RUBY", "OTHER", "HTTP", "GO", "PHP",
    "OMS", "RUST", "NODE_JS",
];

/// One request or reply: a header of a code and named fields, and a body.
///
/// Build a request with [`Self::request`], [`Self::with`] and [`Self::with_body`]. Call [`Self::signed`]
/// last, since the signature covers the fields and the body. The type has no `Debug`, because anyone who
/// reads a signature can replay its request.
#[derive(Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Command {
    /// The request code or the reply code. See [`crate::code`].
    pub code: i32,
    language: String,
    version: i32,
    /// The id that pairs a reply with its request. The signature does not cover it.
    pub opaque: i32,
    flag: i32,
    /// A human-readable explanation, usually of a failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
    /// The named arguments.
    #[serde(rename = "extFields", deserialize_with = "fields_as_strings")]
    pub fields: BTreeMap<String, String>,
    /// The body.
    #[serde(skip)]
    pub body: Bytes,
}

/// Deserializes the fields as strings. The C++ client sends JSON numbers, and brokers read those as text.
fn fields_as_strings<'de, D: serde::Deserializer<'de>>(
    from: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    use serde_json::Value;
    let fields = Option::<BTreeMap<String, Value>>::deserialize(from)?.unwrap_or_default();
    let text = |(name, value): (String, Value)| match value {
        Value::Null => None,
        Value::String(text) => Some((name, text)),
        other => Some((name, other.to_string())),
    };
    Ok(fields.into_iter().filter_map(text).collect())
}

impl Command {
    /// Returns a request without fields.
    pub fn request(code: i32) -> Self {
        // Brokers before 5.0 do not know the language RUST.
        Self { code, language: "OTHER".into(), version: VERSION, ..Self::default() }
    }

    /// Returns a reply to this request.
    pub fn reply(&self, code: i32) -> Self {
        Self { opaque: self.opaque, flag: REPLY, ..Self::request(code) }
    }

    /// Returns a reply to this request, with a remark that says why it failed.
    pub fn refuse(&self, code: i32, remark: impl Into<String>) -> Self {
        Self { remark: Some(remark.into()), ..self.reply(code) }
    }

    /// Sets one field.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.fields.insert(name.to_owned(), value.to_string());
        self
    }

    /// Sets the body.
    #[must_use]
    pub fn with_body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// Returns a field's value.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields.get(name).map(String::as_str)
    }

    /// Whether a Java client sent this command.
    pub fn is_from_java(&self) -> bool {
        self.language == "JAVA"
    }

    /// Whether this command is a reply.
    pub fn is_reply(&self) -> bool {
        self.flag & REPLY != 0
    }

    /// Whether this command is a request that expects a reply.
    pub fn wants_reply(&self) -> bool {
        self.flag & (REPLY | ONE_WAY) == 0
    }

    /// Whether this command has a signature, which any change to its fields or body would break.
    pub fn is_signed(&self) -> bool {
        self.fields.contains_key(SIGNATURE)
    }

    /// Signs the command with the given ACL keys.
    #[must_use]
    pub fn signed(self, access_key: &str, secret_key: &str) -> Self {
        let this = self.with("AccessKey", access_key);
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret_key.as_bytes());
        let mut digest = hmac::Context::with_key(&key);
        this.fields.values().for_each(|value| digest.update(value.as_bytes()));
        digest.update(&this.body);
        this.with(SIGNATURE, base64::prelude::BASE64_STANDARD.encode(digest.sign()))
    }

    /// Encodes the frame, without its length prefix. The header is always JSON, which every client and server
    /// reads.
    pub fn encode(&self) -> Bytes {
        let header = serde_json::to_vec(self).unwrap_or_default();
        let mut frame = Vec::with_capacity(4 + header.len() + self.body.len());
        frame.put_u32(header.len() as u32);
        frame.put_slice(&header);
        frame.put_slice(&self.body);
        frame.into()
    }

    /// Decodes a frame without its length prefix. The header may be JSON or binary.
    pub fn decode(mut frame: Bytes) -> Result<Self, Malformed> {
        let [form, length @ ..] = frame.try_get_u32().map_err(truncated)?.to_be_bytes();
        let length = length.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
        if length > HEADER_BYTES.min(frame.len()) {
            return Err(Malformed("its header is too long"));
        }
        let header = frame.split_to(length);
        let command = match form {
            0 => {
                serde_json::from_slice(&header).map_err(|_| Malformed("its header is not valid"))?
            }
            1 => Self::from_binary(header)?,
            _ => return Err(Malformed("its header is of an unknown form")),
        };
        if command.fields.len() > FIELDS {
            return Err(Malformed("it has too many fields"));
        }
        Ok(command.with_body(frame))
    }

    fn from_binary(mut header: Bytes) -> Result<Self, Malformed> {
        let code = header.try_get_i16().map_err(truncated)?.into();
        let language = LANGUAGES.get(usize::from(header.try_get_u8().map_err(truncated)?));
        let version = header.try_get_i16().map_err(truncated)?.into();
        let opaque = header.try_get_i32().map_err(truncated)?;
        let flag = header.try_get_i32().map_err(truncated)?;
        let remark =
            Some(text(length_prefixed(&mut header, 4)?)?).filter(|remark| !remark.is_empty());
        let (mut pairs, mut fields) = (length_prefixed(&mut header, 4)?, BTreeMap::new());
        while pairs.has_remaining() {
            fields.insert(
                text(length_prefixed(&mut pairs, 2)?)?,
                text(length_prefixed(&mut pairs, 4)?)?,
            );
        }
        let language = (*language.unwrap_or(&"OTHER")).to_owned();
        Ok(Self { code, language, version, opaque, flag, remark, fields, body: Bytes::new() })
    }
}

fn truncated(_: bytes::TryGetError) -> Malformed {
    Malformed("it is cut short")
}

/// Reads a length of `width` bytes, and then returns that many bytes.
fn length_prefixed(from: &mut Bytes, width: usize) -> Result<Bytes, Malformed> {
    match from.try_get_uint(width).map_err(truncated)? as usize {
        length if length <= from.len() => Ok(from.split_to(length)),
        _ => Err(Malformed("it is cut short")),
    }
}

fn text(bytes: Bytes) -> Result<String, Malformed> {
    String::from_utf8(bytes.into()).map_err(|_| Malformed("its header is not UTF-8"))
}
