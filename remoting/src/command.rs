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
/// A message's properties, which are the longest field, have at most 32 KiB before they are escaped.
const HEADER_BYTES: usize = 256 << 10;
const FIELDS: usize = 256;
/// 5.3.3's place in `MQVersion`.
const VERSION: i32 = 479;
const REPLY: i32 = 1;
const ONE_WAY: i32 = 2;
const SIGNATURE: &str = "Signature";
/// `LanguageCode`, in the order of its numbers.
const LANGUAGES: [&str; 14] = [
    "JAVA", "CPP", "DOTNET", "PYTHON", "DELPHI", "ERLANG", "RUBY", "OTHER", "HTTP", "GO", "PHP",
    "OMS", "RUST", "NODE_JS",
];

/// See the module. It has no `Debug`, since a signature lets its request be repeated.
#[derive(Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Command {
    /// What is asked, or how it went.
    pub code: i32,
    language: String,
    version: i32,
    /// Pairs a reply with its request. No signature covers it.
    pub opaque: i32,
    flag: i32,
    /// For people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
    /// The arguments.
    #[serde(rename = "extFields", deserialize_with = "texts")]
    pub fields: BTreeMap<String, String>,
    /// The body.
    #[serde(skip)]
    pub body: Bytes,
}

/// The C++ client sends numbers as such, and brokers take them as their text.
fn texts<'de, D: serde::Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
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
    /// A request without arguments.
    pub fn request(code: i32) -> Self {
        // Brokers before 5.0 do not know RUST.
        Self { code, language: "OTHER".into(), version: VERSION, ..Self::default() }
    }

    /// A reply to this request.
    pub fn reply(&self, code: i32) -> Self {
        Self { opaque: self.opaque, flag: REPLY, ..Self::request(code) }
    }

    /// The same, with a remark.
    pub fn refuse(&self, code: i32, remark: impl Into<String>) -> Self {
        Self { remark: Some(remark.into()), ..self.reply(code) }
    }

    /// With one more argument.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.fields.insert(name.to_owned(), value.to_string());
        self
    }

    /// With that body.
    #[must_use]
    pub fn with_body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// An argument.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields.get(name).map(String::as_str)
    }

    /// Whether a Java client sent it.
    pub fn is_from_java(&self) -> bool {
        self.language == "JAVA"
    }

    /// Whether it is a reply.
    pub fn is_reply(&self) -> bool {
        self.flag & REPLY != 0
    }

    /// Whether it is a request that gets a reply.
    pub fn wants_reply(&self) -> bool {
        self.flag & (REPLY | ONE_WAY) == 0
    }

    /// Whether a change to its fields or body would get it refused.
    pub fn is_signed(&self) -> bool {
        self.fields.contains_key(SIGNATURE)
    }

    /// Signed with those ACL keys.
    #[must_use]
    pub fn signed(self, access_key: &str, secret_key: &str) -> Self {
        let this = self.with("AccessKey", access_key);
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret_key.as_bytes());
        let mut digest = hmac::Context::with_key(&key);
        this.fields.values().for_each(|value| digest.update(value.as_bytes()));
        digest.update(&this.body);
        this.with(SIGNATURE, base64::prelude::BASE64_STANDARD.encode(digest.sign()))
    }

    /// The frame, without its length. Every client and server reads a JSON header.
    pub fn encode(&self) -> Bytes {
        let header = serde_json::to_vec(self).unwrap_or_default();
        let mut frame = Vec::with_capacity(4 + header.len() + self.body.len());
        frame.put_u32(header.len() as u32);
        frame.put_slice(&header);
        frame.put_slice(&self.body);
        frame.into()
    }

    /// Reads a frame, without its length.
    pub fn decode(mut frame: Bytes) -> Result<Self, Malformed> {
        let [form, length @ ..] = frame.try_get_u32().map_err(short)?.to_be_bytes();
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
        let code = header.try_get_i16().map_err(short)?.into();
        let language = LANGUAGES.get(usize::from(header.try_get_u8().map_err(short)?));
        let version = header.try_get_i16().map_err(short)?.into();
        let opaque = header.try_get_i32().map_err(short)?;
        let flag = header.try_get_i32().map_err(short)?;
        let remark = Some(text(counted(&mut header, 4)?)?).filter(|remark| !remark.is_empty());
        let (mut pairs, mut fields) = (counted(&mut header, 4)?, BTreeMap::new());
        while pairs.has_remaining() {
            fields.insert(text(counted(&mut pairs, 2)?)?, text(counted(&mut pairs, 4)?)?);
        }
        let language = (*language.unwrap_or(&"OTHER")).to_owned();
        Ok(Self { code, language, version, opaque, flag, remark, fields, body: Bytes::new() })
    }
}

fn short(_: bytes::TryGetError) -> Malformed {
    Malformed("it is cut short")
}

/// Takes a length of `width` bytes, and then that many.
fn counted(from: &mut Bytes, width: usize) -> Result<Bytes, Malformed> {
    match from.try_get_uint(width).map_err(short)? as usize {
        length if length <= from.len() => Ok(from.split_to(length)),
        _ => Err(Malformed("it is cut short")),
    }
}

fn text(bytes: Bytes) -> Result<String, Malformed> {
    String::from_utf8(bytes.into()).map_err(|_| Malformed("its header is not UTF-8"))
}
