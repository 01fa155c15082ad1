//! Finds a part of a name, in any letter case.

/// What a user has typed into a search field. An empty one finds everything.
pub(crate) struct Search(String);

impl Search {
    pub(crate) fn new(text: &str) -> Self {
        Self(text.trim().to_lowercase())
    }

    /// Whether any of `texts` contains it.
    pub(crate) fn finds<'a>(&self, texts: impl IntoIterator<Item = &'a str>) -> bool {
        self.0.is_empty() || texts.into_iter().any(|it| it.to_lowercase().contains(&self.0))
    }
}
