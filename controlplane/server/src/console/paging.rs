//! Cuts a list into pages.

use axum::http::Uri;
use serde::Deserialize;
use url::form_urlencoded;

use crate::api::search::Search;

/// The rows on one page.
pub(super) const PAGE_ROWS: usize = 50;

/// What a list's search field has sent.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ListQuery {
    pub(super) q: String,
}

impl ListQuery {
    pub(super) fn search(&self) -> Search {
        Search::new(&self.q)
    }
}

/// One page of a list, with the addresses of its neighbours.
pub(super) struct Page<T> {
    pub(super) rows: Vec<T>,
    pub(super) total: usize,
    /// How many rows come before it.
    pub(super) skipped: usize,
    pub(super) previous: Option<String>,
    pub(super) next: Option<String>,
}

/// Returns `uri`, with `value` as its only parameter of that `name`.
pub(super) fn with_parameter(uri: &Uri, name: &str, value: impl ToString) -> String {
    let others = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
        .filter(|(it, _)| it != name);
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(others)
        .append_pair(name, &value.to_string())
        .finish();
    format!("{}?{query}", uri.path())
}

impl<T> Page<T> {
    /// Returns the page of `all` that the parameter `page` of `uri` asks for.
    pub(super) fn of(all: impl IntoIterator<Item = T>, uri: &Uri) -> Self {
        let mut parameters = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let number: usize = parameters
            .find(|(name, _)| name == "page")
            .and_then(|(_, it)| it.parse().ok())
            .unwrap_or(0);
        let mut all = all.into_iter().fuse();
        let skipped = all.by_ref().take(number.saturating_mul(PAGE_ROWS)).count();
        let (rows, later) = (Vec::from_iter(all.by_ref().take(PAGE_ROWS)), all.count());
        Self {
            total: skipped + rows.len() + later,
            previous: skipped
                .checked_sub(1)
                .map(|last| with_parameter(uri, "page", last / PAGE_ROWS)),
            next: (later > 0).then(|| with_parameter(uri, "page", number + 1)),
            rows,
            skipped,
        }
    }

    pub(super) fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
        let Self { rows, total, skipped, previous, next } = self;
        Page { rows: rows.into_iter().map(convert).collect(), total, skipped, previous, next }
    }
}
