//! An AMQP 0-9-1 or RocketMQ proxy: an ordinary client connects to it, and sees a pair as one cluster.
//!
//! The decisions are those of `tandem_edge`. This crate has the listener and the sockets.

mod connection;
mod greeting;
mod http;
mod keys;
mod rocketmq;
mod roster;
mod routes;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use keys::Keys;
use metrics_exporter_prometheus::PrometheusBuilder;
use roster::Roster;
use routes::Routes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tandem_client::Client;
use tandem_relay::{Edge, Stream};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

/// The clients past the limit that are told so at one time. Any more are hung up on.
const REFUSALS: usize = 256;
/// The sockets that one client can take: its own, and two for each cluster of a pair.
const SOCKETS_PER_CLIENT: u64 = 5;

/// The same for a RocketMQ client, which has one for each broker.
const SOCKETS_PER_ROCKETMQ_CLIENT: u64 = 17;

/// What a proxy's clients speak.
pub enum Protocol {
    /// AMQP 0-9-1.
    Amqp,
    /// RocketMQ's remoting, for the one route.
    Rocketmq {
        /// The address that they are given for every broker, if not the one that they connected to.
        advertise: Option<String>,
    },
}

/// How a proxy is run.
pub struct Settings {
    /// What its clients speak.
    pub protocol: Protocol,
    /// Where it listens for them.
    pub listen: String,
    /// Where it listens for HTTP, if not 100 ports above that.
    pub http_listen: Option<String>,
    /// The one route that it serves, if it does not go by the vhost.
    pub route: Option<String>,
    /// Its certificate chain and its key as PEM, if clients use TLS.
    pub identity: Option<(String, String)>,
    /// The brokers' CAs as PEM, if not the system's.
    pub broker_ca: Option<String>,
    /// How long a cluster may leave a publish unconfirmed.
    pub confirm_timeout: Duration,
    /// The most clients at once.
    pub most_connections: usize,
    /// How long it goes on serving once it is to stop, so that a load balancer can take it out first.
    pub stop_delay: Duration,
}

struct Proxy {
    edge: Arc<Edge>,
    routes: Routes,
    keys: Keys,
    /// Set if its clients are RocketMQ's.
    rocketmq: Option<rocketmq::Desk>,
    roster: Roster,
    most_connections: usize,
    /// Cancelled when it is told to stop, and `stopping` when it does.
    leaving: CancellationToken,
    stopping: CancellationToken,
}

/// Serves until `stop` resolves, and then until what is in flight is finished.
pub async fn serve(
    client: Client,
    settings: Settings,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let metrics = PrometheusBuilder::new().install_recorder()?;
    metrics::describe_gauge!("tandem_proxy_connections", "Clients connected.");
    metrics::describe_gauge!("tandem_proxy_control_plane", "Whether a node is being listened to.");
    metrics::describe_counter!(
        "tandem_proxy_messages_total",
        "Messages confirmed, sent again, delivered, and not copied to the other cluster."
    );
    metrics::describe_counter!(
        "tandem_proxy_closed_total",
        "Connections that the proxy closed, by reply code."
    );
    let tls = settings.identity.as_ref().map(|(chain, key)| acceptor(chain, key)).transpose()?;
    let edge = Edge::new(client.clone(), settings.confirm_timeout, settings.broker_ca.as_deref())
        .map_err(anyhow::Error::msg)?;
    let rocketmq = match settings.protocol {
        Protocol::Amqp => None,
        Protocol::Rocketmq { advertise } => {
            let route = settings.route.as_deref().context("a RocketMQ proxy serves one route")?;
            Some(rocketmq::Desk::new(client.clone(), route, advertise, settings.confirm_timeout))
        }
    };
    let sockets = if rocketmq.is_some() { SOCKETS_PER_ROCKETMQ_CLIENT } else { SOCKETS_PER_CLIENT };
    let most_connections = settings.most_connections.min(clients_that_fit(sockets));
    let (keys, routes) = (Keys::new(client.clone()), Routes::new(client, settings.route));
    let proxy = Arc::new(Proxy {
        edge,
        routes,
        keys,
        rocketmq,
        roster: Roster::default(),
        most_connections,
        leaving: CancellationToken::new(),
        stopping: CancellationToken::new(),
    });

    let listener = TcpListener::bind(&settings.listen)
        .await
        .with_context(|| format!("cannot listen on {}", settings.listen))?;
    let address = listener.local_addr()?;
    let asked = match &settings.http_listen {
        Some(asked) => Some(
            TcpListener::bind(asked).await.with_context(|| format!("cannot listen on {asked}"))?,
        ),
        None => None,
    };
    let port = address.port().checked_add(100).unwrap_or_default();
    let usual = SocketAddr::new(address.ip(), port);
    let http = match asked {
        Some(listener) => Ok(listener),
        None => TcpListener::bind(usual).await,
    };
    let shown = http.as_ref().map_or(Ok(usual), TcpListener::local_addr)?;
    tracing::info!(listen = %address, http = %shown, most_connections, "serving");
    let monitored = Arc::clone(&proxy);
    let _http = AbortOnDropHandle::new(tokio::spawn(async move {
        http::serve(monitored, metrics, http::await_port(http, usual).await).await;
    }));

    let clients = TaskTracker::new();
    let stop = async {
        stop.await;
        proxy.leaving.cancel();
        tokio::time::sleep(settings.stop_delay).await;
    };
    tokio::select! {
        () = admit(&proxy, listener, tls, &clients) => {}
        never = proxy.routes.look_ahead() => match never {},
        () = stop => {}
    }
    tracing::info!(connections = clients.len(), "stopping");
    proxy.stopping.cancel();
    clients.close();
    clients.wait().await;
    Ok(())
}

/// Takes all the file descriptors that it may.
fn clients_that_fit(sockets: u64) -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let spare = getrlimit(Resource::Nofile)
        .current
        .unwrap_or(u64::MAX)
        .saturating_sub(REFUSALS as u64 + 128);
    usize::try_from(spare / sockets).unwrap_or(usize::MAX).max(1)
}

fn acceptor(chain: &str, key: &str) -> anyhow::Result<TlsAcceptor> {
    let chain: Vec<CertificateDer> =
        CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<_, _>>()?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .map_err(|_| anyhow::anyhow!("the key file holds no PEM private key"))?;
    let builder = rustls::ServerConfig::builder_with_provider(tandem_relay::crypto())
        .with_safe_default_protocol_versions()?;
    let config = builder
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .context("the certificate and key cannot be used")?;
    Ok(Arc::new(config).into())
}

async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::warn!(%error, "cannot accept a connection"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn admit(
    proxy: &Arc<Proxy>,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    clients: &TaskTracker,
) {
    let [room, overflow] =
        [proxy.most_connections, REFUSALS].map(|most| Arc::new(Semaphore::new(most)));
    loop {
        let (socket, peer) = accept(&listener).await;
        let admitted = Arc::clone(&room).try_acquire_owned();
        let is_admitted = admitted.is_ok();
        let Ok(permit) = admitted.or_else(|_| Arc::clone(&overflow).try_acquire_owned()) else {
            continue;
        };
        let (proxy, tls) = (Arc::clone(proxy), tls.clone());
        clients.spawn(async move {
            socket.set_nodelay(true).ok()?;
            let local = socket.local_addr().ok()?;
            let stream: Box<dyn Stream> = match tls {
                Some(tls) => Box::new(
                    Box::pin(timeout(connection::GREETING_LIMIT, tls.accept(socket)))
                        .await
                        .ok()?
                        .ok()?,
                ),
                None => Box::new(socket),
            };
            match &proxy.rocketmq {
                Some(desk) if is_admitted => {
                    Box::pin(rocketmq::serve(&proxy, desk, stream, (peer, local))).await
                }
                Some(_) => {
                    tracing::warn!(%peer, "a client is refused, since this proxy is at its limit")
                }
                None => connection::serve(proxy, stream, peer, is_admitted).await,
            }
            Some(permit)
        });
    }
}
