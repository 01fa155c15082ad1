//! Enums that users see as words.

use serde::{Deserialize, Deserializer};

/// Declares an enum with the word for each variant, as files, JSON and messages spell it.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($(#[$doc])* $variant,)+ }

        impl $name {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The word for this value.
            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word,)+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.word())
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(word: &str) -> Result<Self, String> {
                let found = Self::ALL.iter().find(|value| $crate::words::spells(word, value.word()));
                found.copied().ok_or_else(|| format!("must be one of {}", [$($word),+].join(", ")))
            }
        }

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(word: String) -> Result<Self, String> {
                word.parse()
            }
        }
    };
}
pub(crate) use words;

/// Whether `typed` is `word`, whatever its case, the spaces around it, and what joins its parts.
pub(crate) fn spells(typed: &str, word: &str) -> bool {
    let plain = |c: char| if c == '_' || c == ' ' { '-' } else { c.to_ascii_lowercase() };
    typed.trim().chars().map(plain).eq(word.chars().map(plain))
}

/// Reads an exchange's type, or what a policy applies to, as RabbitMQ spells it. Plugins add
/// types, so a word that is not known is kept.
pub(crate) fn brokers_word<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    const KNOWN: &str = "direct fanout topic headers x-consistent-hash x-delayed-message x-random \
        x-local-random x-modulus-hash x-recent-history x-jms-topic \
        all exchanges queues classic_queues quorum_queues streams";
    let typed = String::deserialize(from)?;
    Ok(KNOWN.split(' ').find(|word| spells(&typed, word)).unwrap_or(typed.trim()).to_owned())
}

/// The items, with commas between them.
pub(crate) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

/// The first few items, and how many more there are.
pub fn some<T: ToString>(items: &[T]) -> String {
    const SHOWN: usize = 5;
    let shown = list(items.iter().take(SHOWN).map(T::to_string));
    if items.len() > SHOWN { format!("{shown} and {} more", items.len() - SHOWN) } else { shown }
}
