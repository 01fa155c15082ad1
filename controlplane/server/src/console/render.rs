//! The templates and types that all pages share.

use askama::Template;
use axum::response::{IntoResponse, Response};
use tandem_proto::v1 as api;

use super::display;

/// The header and navigation around every page's body.
#[derive(Template)]
#[template(path = "layout.html")]
pub(super) struct Layout<'a> {
    pub(super) title: &'a str,
    /// The token's name, and its role.
    pub(super) user: Option<(&'a str, &'a str)>,
    pub(super) links: Vec<(&'static str, &'static str)>,
    pub(super) node: &'a str,
    pub(super) quorum: bool,
    pub(super) body: String,
    /// For a live page, the URL that it polls for updates.
    pub(super) refresh: Option<String>,
}

/// What a change did, or why a page cannot be shown.
#[derive(Default, Template)]
#[template(path = "result.html")]
pub(super) struct ResultPage {
    pub(super) error: Option<String>,
    pub(super) lines: Vec<String>,
    /// The secrets to show once, each after its label.
    pub(super) secrets: Vec<(&'static str, String)>,
    pub(super) guide: Option<api::DescribeAccessResponse>,
    pub(super) keys: Vec<api::Key>,
    /// The application to link to, or empty.
    pub(super) application: String,
}

pub(super) type PageResult = Result<Response, ErrorPage>;

/// A page that says what went wrong.
pub(super) struct ErrorPage(pub(super) Box<Response>);

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        *self.0
    }
}

pub(super) fn rendered(template: &impl Template) -> String {
    // Rendering fails only if a `Display` implementation does.
    template.render().unwrap_or_default()
}
