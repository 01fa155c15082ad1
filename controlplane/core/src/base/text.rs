//! Parses the keywords that users type, and formats lists for messages.

use serde::{Deserialize, Deserializer};
use strum::VariantArray;

/// An enum that files, JSON and messages spell as a word, such as `active-active`.
pub trait Word: VariantArray + Copy + Into<&'static str> {
    /// Returns the word for this value.
    fn word(self) -> &'static str {
        self.into()
    }
}

impl<T: VariantArray + Copy + Into<&'static str>> Word for T {}

/// Finds the variant that `typed` names, in any letter case. The error lists the valid words.
pub fn parse_word<T: Word>(typed: &str) -> Result<T, String> {
    let found = T::VARIANTS.iter().copied().find(|value| matches_word(typed, value.word()));
    found.ok_or_else(|| format!("must be one of {}", list(T::VARIANTS.iter().map(|it| it.word()))))
}

/// Implements `FromStr` with [`parse_word`], for the enums that users type. strum's own `FromStr` does not
/// say which words are valid.
macro_rules! impl_from_word {
    ($($name:ty),+) => {$(
        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(typed: &str) -> Result<Self, String> {
                $crate::base::parse_word(typed)
            }
        }
    )+};
}
pub(crate) use impl_from_word;

/// Whether `typed` matches `word`. Letter case and surrounding spaces are ignored, and `-`, `_` and a
/// space count as the same character.
pub(crate) fn matches_word(typed: &str, word: &str) -> bool {
    let normalize = |c: char| if c == '_' || c == ' ' { '-' } else { c.to_ascii_lowercase() };
    typed.trim().chars().map(normalize).eq(word.chars().map(normalize))
}

/// Deserializes an exchange's type or a policy's `apply_to`, and corrects it to RabbitMQ's spelling. An
/// unknown word is kept, because plugins add exchange types.
pub(crate) fn deserialize_rabbitmq_word<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<String, D::Error> {
    const KNOWN: &str = "direct fanout topic headers x-consistent-hash x-delayed-message x-random \
        x-local-random x-modulus-hash x-recent-history x-jms-topic \
        all exchanges queues classic_queues quorum_queues streams";
    let typed = String::deserialize(deserializer)?;
    Ok(KNOWN.split(' ').find(|word| matches_word(&typed, word)).unwrap_or(typed.trim()).to_owned())
}

/// Joins the items with commas. Returns "none" if there are no items.
pub(crate) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

/// Joins the first few items with commas, and says how many more there are.
pub fn short_list<T: ToString>(items: &[T]) -> String {
    const SHOWN: usize = 5;
    let shown = list(items.iter().take(SHOWN).map(T::to_string));
    if items.len() > SHOWN { format!("{shown} and {} more", items.len() - SHOWN) } else { shown }
}
