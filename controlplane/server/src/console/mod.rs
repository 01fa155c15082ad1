//! The web console. It calls the API's services with the token of whoever has signed in, so the API's roles
//! apply to it unchanged.

mod access;
mod access_forms;
mod applications;
mod backlog;
mod command_line_login;
mod commands;
mod consequences;
mod context;
mod display;
mod drills;
mod fleet;
mod history;
mod operations;
mod overview;
mod paging;
mod render;
mod session;
mod single_sign_on;
mod summary;
mod trend_chart;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
pub use command_line_login::login_code;
use context::Console;

use crate::api::ApiService;

const FORM_BYTES: usize = 64 << 10;
/// Longer than a change may take, including its wait for the brokers.
const REQUEST_LIMIT: std::time::Duration = std::time::Duration::from_secs(60);
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'";
const ASSETS: [(&str, &str, &str); 4] = [
    ("/assets/htmx.js", "text/javascript", include_str!("../../assets/vendor/htmx.min.js")),
    ("/assets/pico.css", "text/css", include_str!("../../assets/vendor/pico.min.css")),
    ("/assets/console.js", "text/javascript", include_str!("../../assets/console.js")),
    ("/assets/console.css", "text/css", include_str!("../../assets/console.css")),
];

pub(crate) fn router(service: Arc<ApiService>) -> Router {
    let console = Arc::new(Console::new(service));
    let pages = Router::new()
        .route("/", get(overview::page))
        .route("/sign-in", get(session::form).post(session::sign_in))
        .route("/sign-out", post(session::sign_out))
        .route("/sso/start", get(single_sign_on::start))
        .route(single_sign_on::CALLBACK, get(single_sign_on::finish))
        .route("/login", get(command_line_login::form).post(command_line_login::confirm))
        .route("/routes", get(fleet::routes))
        .route("/route", get(fleet::route))
        .route("/readiness", get(fleet::readiness))
        .route("/events", get(history::events))
        .route("/operations", get(operations::page))
        .route("/backlog", get(backlog::page))
        .route("/drills", get(drills::list))
        .route("/drill", get(drills::one))
        .route("/orders", get(commands::forms))
        .route("/orders/preview", post(commands::preview))
        .route("/orders/confirm", post(commands::confirm))
        .route("/access", get(access::requests).post(access_forms::submit))
        .route("/request", get(access::review))
        .route("/applications", get(applications::list))
        .route("/application", get(applications::one))
        .route("/connect", get(applications::connect))
        .route("/topics", get(access::topics));
    let all = ASSETS.into_iter().fold(pages, |router, (path, kind, text)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    });
    all.layer(DefaultBodyLimit::max(FORM_BYTES))
        .layer(middleware::from_fn(guard))
        .with_state(console)
}

/// Whether the browser says that the request comes from a page of this node. The cookie's `SameSite` alone
/// would also admit requests from other hosts of the same domain.
fn is_same_origin(headers: &HeaderMap) -> bool {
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
        &Method::POST if !is_same_origin(request.headers()) => {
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
