//! The proxy's HTTP endpoints: `/healthz`, `/readyz`, `/metrics` and, for callers on the same host,
//! `/connections`.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use metrics_exporter_prometheus::PrometheusHandle;
use tandem_edge::MemoryBudget;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::Proxy;

const MAX_CONNECTIONS: usize = 64;
/// The longest that an HTTP connection stays open.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// The pause between attempts to bind a port that is in use.
const BIND_PAUSE: Duration = Duration::from_millis(250);

/// Returns the listener, retrying while its port is in use. Monitoring expects exactly this port, and the
/// proxy serves its clients in the meantime.
pub(crate) async fn await_port(
    mut bound: io::Result<TcpListener>,
    address: SocketAddr,
) -> TcpListener {
    if let Err(error) = &bound {
        tracing::warn!(%address, %error, "waiting for the monitoring port; use --http-listen to choose another");
    }
    loop {
        match bound {
            Ok(listener) => return listener,
            Err(_) => tokio::time::sleep(BIND_PAUSE).await,
        }
        bound = TcpListener::bind(address).await;
    }
}

pub(crate) async fn serve(proxy: Arc<Proxy>, metrics: PrometheusHandle, listener: TcpListener) {
    let (probed, listed) = (Arc::clone(&proxy), Arc::clone(&proxy));
    let ready =
        async move || match (probed.stop_requested.is_cancelled(), probed.routes.are_ready()) {
            (true, _) => (StatusCode::SERVICE_UNAVAILABLE, "this proxy is stopping\n"),
            (_, false) => (StatusCode::SERVICE_UNAVAILABLE, "this proxy has no directions\n"),
            _ => (StatusCode::OK, "ready\n"),
        };
    let scrape = async move || {
        metrics::gauge!("tandem_proxy_control_plane")
            .set(u8::from(proxy.edge.client.node().is_some()));
        let towards_brokers = proxy.broker_certificate.as_ref().and_then(|it| it.validity());
        let validities = proxy.acceptor.validities().into_iter().chain(towards_brokers);
        metrics::gauge!("tandem_proxy_certificates_expiring")
            .set(validities.filter(|it| it.is_ending()).count() as f64);
        let MemoryBudget { publishes, deliveries, management, .. } = &proxy.edge.memory;
        for (name, pool) in
            [("publishes", publishes), ("deliveries", deliveries), ("management", management)]
        {
            metrics::gauge!("tandem_proxy_memory_used_ratio", "pool" => name)
                .set(pool.used() as f64 / pool.limit() as f64);
        }
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.render())
    };
    let public = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape));
    let list = async move || {
        ([(header::CONTENT_TYPE, "application/json")], listed.registry.json().to_string())
    };
    let local = public.clone().route("/connections", get(list));

    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (socket, peer) = crate::accept(&listener).await;
        let Ok(permit) = Arc::clone(&room).try_acquire_owned() else { continue };
        let is_local =
            peer.ip().is_loopback() || socket.local_addr().is_ok_and(|own| own.ip() == peer.ip());
        let service = TowerToHyperService::new(if is_local { &local } else { &public }.clone());
        let served =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        tokio::spawn(async move {
            (tokio::time::timeout(CONNECTION_TIMEOUT, served).await.is_ok(), permit)
        });
    }
}
