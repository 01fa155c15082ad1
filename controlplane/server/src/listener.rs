//! Accepts TLS connections, up to a limit.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::Stream;
use rustix::process::{Resource, getrlimit, setrlimit};
use rustls::ServerConfig;
use rustls::crypto::ring::kx_group;
use rustls::crypto::{CryptoProvider, SupportedKxGroup};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::SingleCertAndKey;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tonic::transport::server::{Connected, TcpConnectInfo};

use crate::config::NodeConfig;

const GRPC_CONNECTIONS: u64 = 20_000;
const HTTP_CONNECTIONS: u64 = 256;
/// Connections that wait to be accepted. With the usual 128, edges that all reconnect lose seconds.
const BACKLOG: i32 = 4_096;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);

pub(crate) struct Listener {
    socket: TcpListener,
    acceptor: TlsAcceptor,
    room: Arc<Semaphore>,
}

impl Listener {
    /// Asks for a client certificate, which peers must have and others need not.
    pub(crate) async fn grpc(config: &NodeConfig) -> anyhow::Result<Self> {
        let verifier = WebPkiClientVerifier::builder_with_provider(
            Arc::clone(&config.roots),
            tls_provider().into(),
        );
        let tls =
            tls_builder()?.with_client_cert_verifier(verifier.allow_unauthenticated().build()?);
        // Callers get at most half the descriptors, so that the log and the probes always have some.
        Self::bind(
            &config.listen,
            config,
            tls,
            b"h2",
            GRPC_CONNECTIONS.min(raise_descriptor_limit() / 2),
        )
        .await
    }

    pub(crate) async fn http(config: &NodeConfig) -> anyhow::Result<Self> {
        Self::bind(
            &config.http_listen,
            config,
            tls_builder()?.with_no_client_auth(),
            b"http/1.1",
            HTTP_CONNECTIONS,
        )
        .await
    }

    async fn bind(
        address: &str,
        config: &NodeConfig,
        tls: rustls::ConfigBuilder<ServerConfig, rustls::server::WantsServerCert>,
        protocol: &[u8],
        limit: u64,
    ) -> anyhow::Result<Self> {
        let mut tls = tls
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(Arc::clone(&config.certificate))));
        tls.alpn_protocols = vec![protocol.to_vec()];
        let room = Arc::new(Semaphore::new(limit as usize));
        let socket = TcpListener::bind(address).await?;
        rustix::net::listen(&socket, BACKLOG)?;
        Ok(Self { socket, acceptor: Arc::new(tls).into(), room })
    }

    /// The connections whose handshake is done. It listens until the stream is dropped.
    pub(crate) fn connections(self) -> impl Stream<Item = TlsStream<Counted>> {
        let (ready, mut connections) = mpsc::channel(64);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    () = ready.closed() => return,
                    accepted = self.socket.accept() => match accepted {
                        Ok((socket, _)) => {
                            self.handshake(socket, ready.clone());
                            // A crowd at the door must not starve those who are in.
                            tokio::task::yield_now().await;
                        }
                        Err(error) => {
                            tracing::warn!(%error, "cannot accept a connection");
                            tokio::time::sleep(Duration::from_millis(100)).await;
                        }
                    },
                }
            }
        });
        futures::stream::poll_fn(move |context| connections.poll_recv(context))
    }

    fn handshake(&self, socket: TcpStream, ready: mpsc::Sender<TlsStream<Counted>>) {
        let Ok(permit) = Arc::clone(&self.room).try_acquire_owned() else {
            return metrics::counter!("tandem_refused_total", "limit" => "connections")
                .increment(1);
        };
        let _ = socket.set_nodelay(true);
        let handshake = self.acceptor.accept(Counted { socket, _permit: permit });
        tokio::spawn(async move {
            match tokio::time::timeout(HANDSHAKE_LIMIT, handshake)
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(connection) => _ = ready.send(connection).await,
                Err(error) => tracing::debug!(%error, "a TLS handshake failed"),
            }
        });
    }
}

/// The key exchanges that a node takes. P-384, which rustls would try first, costs many times more: with
/// it, edges that all reconnect at once time out faster than they are let in.
const KEY_EXCHANGES: [&dyn SupportedKxGroup; 2] = [kx_group::X25519, kx_group::SECP256R1];

/// The provider with which a call to a node takes no extra round trip.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
)]
pub fn tls_provider() -> CryptoProvider {
    let kx_groups = [&KEY_EXCHANGES[..], &[kx_group::SECP384R1]].concat();
    CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() }
}

fn tls_builder() -> Result<rustls::ConfigBuilder<ServerConfig, rustls::WantsVerifier>, rustls::Error>
{
    let provider = CryptoProvider { kx_groups: KEY_EXCHANGES.into(), ..tls_provider() };
    ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()
}

/// Takes all the file descriptors that the process may have, and gives their number.
fn raise_descriptor_limit() -> u64 {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// A socket that holds its place within the limit until it is dropped.
pub(crate) struct Counted {
    socket: TcpStream,
    _permit: OwnedSemaphorePermit,
}

impl Counted {
    pub(crate) fn peer(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr()
    }

    /// From now on this runtime watches the socket, and not the one that accepted it.
    pub(crate) fn move_here(&mut self) -> io::Result<()> {
        self.socket = TcpStream::from_std(self.socket.as_fd().try_clone_to_owned()?.into())?;
        Ok(())
    }
}

impl Connected for Counted {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        self.socket.connect_info()
    }
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for Counted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
