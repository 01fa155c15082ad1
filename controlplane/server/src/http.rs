//! The HTTPS server. `/healthz`, `/readyz`, `/can-stop` and `/metrics` show no secret and need no token. The
//! ticket system's callback must be signed. Every other path belongs to the console.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::{get, post};
use futures::StreamExt;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;

use crate::api::{ApiService, callback};
use crate::listener::Listener;

use crate::telemetry::Telemetry;

/// How long a connection may stay open without sending a request.
const IDLE_LIMIT: Duration = Duration::from_secs(30);

pub(crate) async fn serve(service: Arc<ApiService>, telemetry: Telemetry, listener: Listener) {
    let node = Arc::clone(&service.node);
    let console = if node.me().witness { Router::new() } else { crate::console::router(service) };
    let [scraped, called, asked] = [(); 3].map(|()| Arc::clone(&node));
    let callback = move |headers, body| callback::handle(Arc::clone(&called), headers, body);
    let metrics = async move || {
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], telemetry.render(&scraped))
    };
    let ready = async move || match node.unready_reason() {
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
        // If this node said that it was ready, a rolling restart would go on to stop the next node.
        None if !node.consensus.has_rejoined() => (
            StatusCode::SERVICE_UNAVAILABLE,
            "this node has not rejoined a majority yet\n".to_owned(),
        ),
        None if node.consensus.has_quorum() => (StatusCode::OK, "ready\n".to_owned()),
        None => (StatusCode::OK, "ready, but without a quorum\n".to_owned()),
    };
    let can_stop = async move || match asked.consensus.voters_blocking_stop() {
        Some(missing) => {
            let text = format!(
                "the quorum needs this node while {} cannot be reached\n",
                missing.join(", ")
            );
            (StatusCode::CONFLICT, text)
        }
        None => (StatusCode::OK, "ok\n".to_owned()),
    };
    // A node exits when its Raft core stops, so any answer on `/healthz` means that it is alive.
    let router = console
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/can-stop", get(can_stop))
        .route("/metrics", get(metrics))
        .route("/v1/access/callback", post(callback));

    let mut connections = std::pin::pin!(listener.connections());
    while let Some(connection) = connections.next().await {
        let service = TowerToHyperService::new(router.clone());
        let mut http = http1::Builder::new();
        tokio::spawn(
            http.timer(TokioTimer::new())
                .header_read_timeout(IDLE_LIMIT)
                .serve_connection(TokioIo::new(connection), service),
        );
    }
}
