//! The web console. It makes the API's own calls as whoever has signed in, so its roles are the API's.

mod drills;
mod fleet;
mod orders;
mod overview;
mod portal;
mod session;
mod words;

use std::sync::Arc;

use askama::Template;
use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use session::Visit;
use tonic::{Code, Status};

use crate::api::Desk;

const FORM_BYTES: usize = 64 << 10;
/// Longer than a change may take, and the brokers after it.
const REQUEST_LIMIT: std::time::Duration = std::time::Duration::from_secs(60);
/// The rows on one page.
const PAGE: usize = 50;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'";
const ASSETS: [(&str, &str, &str); 4] = [
    ("/assets/htmx.js", "text/javascript", include_str!("../../assets/vendor/htmx.min.js")),
    ("/assets/pico.css", "text/css", include_str!("../../assets/vendor/pico.min.css")),
    ("/assets/console.js", "text/javascript", include_str!("../../assets/console.js")),
    ("/assets/console.css", "text/css", include_str!("../../assets/console.css")),
];

struct Console {
    desk: Arc<Desk>,
    previews: Desk,
    members: overview::Members,
}

pub(crate) fn router(desk: Arc<Desk>) -> Router {
    let previews = Desk::for_previews(Arc::clone(&desk.node));
    let console = Arc::new(Console { desk, previews, members: overview::Members::default() });
    let pages = Router::new()
        .route("/", get(overview::page))
        .route("/sign-in", get(session::form).post(session::sign_in))
        .route("/sign-out", post(session::sign_out))
        .route("/routes", get(fleet::routes))
        .route("/route", get(fleet::route))
        .route("/readiness", get(fleet::readiness))
        .route("/events", get(fleet::events))
        .route("/operations", get(fleet::operations))
        .route("/drills", get(drills::list))
        .route("/drill", get(drills::one))
        .route("/orders", get(orders::forms))
        .route("/orders/preview", post(orders::preview))
        .route("/orders/confirm", post(orders::confirm))
        .route("/access", get(portal::requests).post(portal::act))
        .route("/topics", get(portal::topics));
    let all = ASSETS.into_iter().fold(pages, |router, (path, kind, text)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    });
    all.layer(DefaultBodyLimit::max(FORM_BYTES))
        .layer(middleware::from_fn(guard))
        .with_state(console)
}

/// Whether a browser says that the request is from a page of this node. A cookie's `SameSite` alone
/// would let in the other hosts of a domain.
fn is_own(headers: &HeaderMap) -> bool {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    match text("sec-fetch-site") {
        Some(site) => site == "same-origin",
        None => text("origin")
            .and_then(|origin| origin.strip_prefix("https://"))
            .is_some_and(|host| Some(host) == text("host")),
    }
}

async fn guard(request: Request, next: Next) -> Response {
    let mut response = match request.method() {
        &Method::POST if !is_own(request.headers()) => {
            (StatusCode::FORBIDDEN, "this request is not from the console\n").into_response()
        }
        _ => tokio::time::timeout(REQUEST_LIMIT, next.run(request)).await.unwrap_or_else(|_| {
            (
                StatusCode::REQUEST_TIMEOUT,
                "this took too long; a change may or may not have been made\n",
            )
                .into_response()
        }),
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

#[derive(Template)]
#[template(path = "frame.html")]
struct Frame<'a> {
    title: &'a str,
    /// The token's name, and its role.
    user: Option<(&'a str, &'a str)>,
    links: Vec<(&'static str, &'static str)>,
    node: &'a str,
    quorum: bool,
    body: String,
    /// Where the page asks for its next state, if it is live.
    refresh: Option<String>,
}

/// What a change did, or why a page cannot be shown.
#[derive(Default, Template)]
#[template(path = "result.html")]
struct Told {
    error: Option<String>,
    lines: Vec<String>,
    /// Each with its label.
    secrets: Vec<(&'static str, String)>,
}

type Page = Result<Response, Failure>;

/// A page that says what went wrong.
struct Failure(Box<Response>);

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        *self.0
    }
}

fn rendered(template: &impl Template) -> String {
    // Only a `Display` that fails could make it fail.
    template.render().unwrap_or_default()
}

impl Visit {
    fn show(&self, title: &str, body: &impl Template) -> Response {
        Html(rendered(&self.frame(title, rendered(body)))).into_response()
    }

    /// The same for a page that follows changes. It is sent again only if it differs from the one
    /// that has been `seen`, so that a reader is not disturbed.
    fn show_live(&self, title: &str, body: &impl Template, path: &str, seen: &str) -> Response {
        let frame = self.frame(title, rendered(body));
        let now = hex::encode(&crate::token_hash(&rendered(&frame))[..8]);
        if now == seen {
            return StatusCode::NO_CONTENT.into_response();
        }
        Html(rendered(&Frame { refresh: Some(format!("{path}?seen={now}")), ..frame }))
            .into_response()
    }

    fn fail(&self, status: &Status) -> Failure {
        let (code, title) = match status.code() {
            Code::PermissionDenied => (StatusCode::FORBIDDEN, "Not allowed"),
            Code::NotFound => (StatusCode::NOT_FOUND, "Not found"),
            Code::InvalidArgument => (StatusCode::BAD_REQUEST, "Refused"),
            Code::AlreadyExists | Code::FailedPrecondition | Code::Aborted => {
                (StatusCode::CONFLICT, "Refused")
            }
            _ => (StatusCode::SERVICE_UNAVAILABLE, "Not available"),
        };
        let told = Told { error: Some(status.message().to_owned()), ..Told::default() };
        Failure(Box::new((code, self.show(title, &told)).into_response()))
    }

    /// The message of a call's answer.
    fn take<T>(&self, answer: Result<tonic::Response<T>, Status>) -> Result<T, Failure> {
        answer.map(tonic::Response::into_inner).map_err(|status| self.fail(&status))
    }
}
