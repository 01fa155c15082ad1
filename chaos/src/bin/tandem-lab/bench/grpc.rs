//! A minimal gRPC client. It calls both etcd and Tandem, and is light enough to leave the cores to them.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::{HeaderMap, HeaderValue, Request, Uri};
use prost::Message;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tandem_lab::ControlPlane;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

const PREFIX_BYTES: usize = 5;
const WINDOW_BYTES: u32 = 4 << 20;

/// A server, and what is needed to call it.
#[derive(Clone)]
pub(super) struct Target {
    address: String,
    tls: TlsConnector,
    headers: HeaderMap,
}

impl Target {
    pub(super) fn new(address: String, ca: &Path) -> anyhow::Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(ca)?)?;
        #[expect(deprecated, reason = "the product's own provider")]
        let mut provider = rustls::crypto::ring::default_provider();
        provider.kx_groups = vec![rustls::crypto::ring::kx_group::X25519];
        let tls = rustls::ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?;
        let mut tls = tls.with_root_certificates(roots).with_no_client_auth();
        tls.alpn_protocols = vec![b"h2".to_vec()];
        // Each connection stands for a client of its own, which has no session to resume.
        tls.resumption = rustls::client::Resumption::disabled();
        let mut headers = HeaderMap::new();
        headers.insert("content-type", HeaderValue::from_static("application/grpc"));
        headers.insert("te", HeaderValue::from_static("trailers"));
        Ok(Self { address, tls: Arc::new(tls).into(), headers })
    }

    /// Returns a target for each node of `plane`, with the admin's token.
    pub(super) fn nodes(plane: &ControlPlane) -> anyhow::Result<Vec<Self>> {
        let context: toml::Table =
            std::fs::read_to_string(plane.dir.join("admin.toml"))?.parse()?;
        let token =
            context.get("token").and_then(toml::Value::as_str).context("there is no token")?;
        let targets = plane.nodes.iter().map(|node| {
            let mut target = Self::new(node.address(), &plane.dir.join("ca.pem"))?;
            target.headers.insert("authorization", format!("Bearer {token}").parse()?);
            Ok(target)
        });
        targets.collect()
    }

    pub(super) async fn connect(&self) -> anyhow::Result<GrpcConnection> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        // Without this, closed connections would use up the local ports.
        socket.set_zero_linger()?;
        let name = ServerName::from(socket.peer_addr()?.ip());
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
        let (sender, connection) = builder.handshake(self.tls.connect(name, socket).await?).await?;
        let task = Arc::new(AbortOnDropHandle::new(tokio::spawn(connection)));
        Ok(GrpcConnection {
            sender,
            headers: self.headers.clone(),
            authority: self.address.parse()?,
            _task: task,
        })
    }
}

/// A method and its request, encoded ahead.
#[derive(Clone)]
pub(super) struct Call {
    path: &'static str,
    body: Bytes,
}

impl Call {
    pub(super) fn new(path: &'static str, message: &impl Message) -> Self {
        let mut body = vec![0];
        body.put_u32(message.encoded_len() as u32);
        body.extend(message.encode_to_vec());
        Self { path, body: body.into() }
    }

    /// The size of its request.
    pub(super) fn size(&self) -> usize {
        self.body.len() - PREFIX_BYTES
    }
}

/// One connection. It closes when its last clone is dropped.
#[derive(Clone)]
pub(super) struct GrpcConnection {
    sender: h2::client::SendRequest<Bytes>,
    headers: HeaderMap,
    authority: http::uri::Authority,
    _task: Arc<AbortOnDropHandle<Result<(), h2::Error>>>,
}

impl GrpcConnection {
    /// Sends the request `times` times on one stream. The stream stays open for more requests unless `ends`
    /// is set.
    pub(super) async fn open(
        &self,
        call: &Call,
        times: usize,
        ends: bool,
    ) -> anyhow::Result<ResponseStream> {
        let uri = Uri::builder().scheme("https").authority(self.authority.clone());
        let path = http::uri::PathAndQuery::from_static(call.path);
        let mut request = Request::post(uri.path_and_query(path).build()?).body(())?;
        request.headers_mut().clone_from(&self.headers);
        let (response, mut requests) =
            self.sender.clone().ready().await?.send_request(request, false)?;
        for left in (0..times).rev() {
            requests.send_data(call.body.clone(), ends && left == 0)?;
        }
        let (head, body) = response.await?.into_parts();
        check(&head.headers)?;
        Ok(ResponseStream { body, unread: BytesMut::new(), _requests: requests })
    }

    /// Makes a call that has one answer, and checks its status.
    pub(super) async fn call(&self, call: &Call) -> anyhow::Result<Bytes> {
        let mut answers = self.open(call, 1, true).await?;
        let answer = answers.next().await?;
        while answers.body.data().await.transpose()?.is_some() {}
        check(&answers.body.trailers().await?.context("there is no status")?)?;
        Ok(answer)
    }
}

fn check(headers: &HeaderMap) -> anyhow::Result<()> {
    let status = headers.get("grpc-status");
    ensure!(status.is_none_or(|status| status == "0"), "the call failed: {headers:?}");
    Ok(())
}

/// The messages that answer one call.
pub(super) struct ResponseStream {
    body: h2::RecvStream,
    unread: BytesMut,
    _requests: h2::SendStream<Bytes>,
}

impl ResponseStream {
    pub(super) async fn next(&mut self) -> anyhow::Result<Bytes> {
        loop {
            if let Some(size) =
                self.unread.get(1..PREFIX_BYTES).map(|mut size| size.get_u32() as usize)
                && self.unread.len() >= PREFIX_BYTES + size
            {
                self.unread.advance(PREFIX_BYTES);
                return Ok(self.unread.split_to(size).freeze());
            }
            let Some(data) = self.body.data().await.transpose()? else {
                anyhow::bail!("the stream has ended: {:?}", self.body.trailers().await);
            };
            self.body.flow_control().release_capacity(data.len())?;
            self.unread.extend_from_slice(&data);
        }
    }
}
