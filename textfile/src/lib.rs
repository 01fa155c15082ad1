//! Reads the files that users write, and names the line and field of each mistake.
//!
//! Any of these files may hold a secret, so no message ever quotes a line or a value.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error as _};
use toml::de::{DeTable, DeValue};

/// The largest file that is read.
const FILE_BYTES: u64 = 64 << 20;

/// A mistake, and where it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    /// The file.
    pub path: PathBuf,
    /// The line, from 1.
    pub line: Option<usize>,
    /// A path such as `cluster[0].name`, or empty.
    pub field: String,
    /// What is wrong.
    pub message: String,
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        if let Some(line) = self.line {
            write!(f, ", line {line}")?;
        }
        if !self.field.is_empty() {
            write!(f, ": {}", self.field)?;
        }
        write!(f, ": {}", self.message)
    }
}

impl std::error::Error for Mistake {}

/// A text file: UTF-8, or UTF-16 with the byte-order mark that Windows gives it.
pub struct TextFile {
    path: PathBuf,
    text: String,
}

impl TextFile {
    /// Reads the file.
    pub fn read(path: &Path) -> Result<Self, Mistake> {
        let mut file = Self { path: path.to_owned(), text: String::new() };
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|opened| opened.take(FILE_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|error| file.at(None, "", format!("cannot be read: {error}")))? as u64
            > FILE_BYTES
        {
            return Err(file.at(
                None,
                "",
                format!("is larger than the limit of {} MiB", FILE_BYTES >> 20),
            ));
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        file.text = text.into_owned();
        match malformed {
            true => Err(file.at(
                file.text.find(char::REPLACEMENT_CHARACTER),
                "",
                "is not UTF-8; save the file as UTF-8",
            )),
            false => Ok(file),
        }
    }

    /// The content.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Parses it as TOML.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Mistake> {
        let start = |error: &toml::de::Error| error.span().map(|span| span.start);
        let document = toml::Deserializer::parse(&self.text).map_err(|error| {
            let offset = start(&error);
            let line = offset.map_or("", |offset| self.line_at(offset));
            self.at(offset, key_of(line), format!("{}{}", error.message(), pasted(line)))
        })?;
        serde_path_to_error::deserialize(document).map_err(|error| {
            let field = error.path().to_string();
            self.at(
                start(error.inner()),
                field.trim_matches('.'),
                without_value(error.inner().message()),
            )
        })
    }

    /// Reads the file that `field` names. A relative path starts at this file's folder.
    pub fn read_named(&self, field: &str, path: &Path) -> Result<Self, Mistake> {
        Self::read(&self.beside(path)).map_err(|cause| self.mistake(field, cause.to_string()))
    }

    /// `path`, taken from this file's folder if it is relative.
    pub fn beside(&self, path: &Path) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    /// A mistake in `field`. If the file leaves that field out, it is placed on its table's line.
    pub fn mistake(&self, field: &str, message: impl Into<String>) -> Mistake {
        self.locator()(field, message.into())
    }

    /// The same for many mistakes, with the file parsed once.
    pub fn locator(&self) -> impl Fn(&str, String) -> Mistake {
        let root = DeTable::parse(&self.text).ok().map(|table| DeValue::Table(table.into_inner()));
        move |field, message| {
            let (mut value, mut offset) = (root.as_ref(), None);
            for step in field.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
                let next = value.and_then(|value| {
                    step.parse::<usize>().map_or_else(|_| value.get(step), |index| value.get(index))
                });
                offset = next.map(|next| next.span().start).or(offset);
                value = next.map(|next| next.get_ref());
            }
            self.at(offset, field, message)
        }
    }

    fn at(&self, offset: Option<usize>, field: &str, message: impl Into<String>) -> Mistake {
        let line = offset
            .map(|offset| 1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count());
        Mistake { path: self.path.clone(), line, field: field.to_owned(), message: message.into() }
    }

    fn line_at(&self, offset: usize) -> &str {
        let before = self.text.get(..offset).unwrap_or_default();
        self.text[before.rfind('\n').map_or(0, |end| end + 1)..].lines().next().unwrap_or_default()
    }
}

/// The key that starts a line, for a mistake of syntax.
fn key_of(line: &str) -> &str {
    let key = line.split_once('=').map_or("", |(key, _)| key.trim());
    if key.chars().all(|c| c.is_ascii_lowercase() || c == '_') { key } else { "" }
}

/// A line that was copied from a web page or a chat can look right, and not be.
fn pasted(line: &str) -> &'static str {
    if line.contains(['\u{a0}', '\u{202f}', '\u{200b}', '\u{3000}']) {
        "; the line has a no-break or other special space, so type its spaces again"
    } else if line.contains(['“', '”', '„', '‘', '’']) {
        "; the line has curly quotes, so type straight ones"
    } else {
        ""
    }
}

/// serde's messages quote the value that they reject.
fn without_value(message: &str) -> String {
    let quotes = ["invalid type", "invalid value", "unknown variant"]
        .iter()
        .any(|start| message.starts_with(start));
    match message.rsplit_once(", expected ") {
        Some((_, expected)) if quotes => format!("must be {}", plainly(expected)),
        _ => message.to_owned(),
    }
}

fn plainly(expected: &str) -> &str {
    match expected {
        "a string" | "path string" => "text in quotes",
        "a sequence" => "a list",
        "u16" | "u32" | "u64" => "a whole number that is neither negative nor too large",
        _ if expected == "a map" || expected.starts_with("struct ") => "a table",
        _ => expected,
    }
}

/// A value that a file holds as text, such as a word from a fixed set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Text<T>(pub T);

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        // As typed first, since case can matter: in a time, M is months and m is minutes.
        let value = text.parse().or_else(|error| text.trim().to_lowercase().parse().or(Err(error)));
        value.map(Self).map_err(D::Error::custom)
    }
}

impl<T: fmt::Display> serde::Serialize for Text<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}
