//! The gRPC server. It assigns each connection to a runtime, and each call to its service.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::{FutureExt, StreamExt};
use hyper::body::Incoming;
use hyper::{Request, Response};
use tandem_proto::v1::access_server::{self, AccessServer};
use tandem_proto::v1::admin_server::{self, AdminServer};
use tandem_proto::v1::brokers_server::{self, BrokersServer};
use tandem_proto::v1::placement_server::{self, PlacementServer};
use tandem_proto::v1::routing_server::{self, RoutingServer};
use tokio::runtime::Handle;
use tokio_rustls::server::TlsStream;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::service::Routes;
use tonic::transport::server::Connected;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::connection::{self, Origin, ResponseFuture};
use super::guard::Guard;
use super::routing::Routing;
use super::service::ApiService;
use super::wait::founded;
use crate::listener::{LimitedSocket, Listener};
use crate::node::Node;

const ADMIN_MESSAGE_BYTES: usize = 100 << 20;
const ROUTING_MESSAGE_BYTES: usize = 8 << 20;
/// The largest request to the health and reflection services, which anyone may call.
const OPEN_MESSAGE_BYTES: usize = 1 << 10;

#[derive(Clone)]
struct Services {
    routing: RoutingServer<Routing>,
    others: Arc<Routes>,
}

impl Services {
    fn new(service: Arc<ApiService>) -> anyhow::Result<(Self, HealthReporter)> {
        let node = Arc::clone(&service.node);
        let routing = RoutingServer::new(Routing::new(Arc::clone(&node)))
            .max_decoding_message_size(ROUTING_MESSAGE_BYTES);
        let access = AccessServer::from_arc(Arc::clone(&service));
        let placement = PlacementServer::from_arc(Arc::clone(&service));
        let brokers = BrokersServer::from_arc(Arc::clone(&service));
        let admin = AdminServer::from_arc(service).max_decoding_message_size(ADMIN_MESSAGE_BYTES);
        let (reporter, health) = tonic_health::server::health_reporter();
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(tandem_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let others = Routes::new(node.consensus.peer_service())
            .add_service(node.consensus.join_service())
            .add_service(access)
            .add_service(placement)
            .add_service(brokers)
            .add_service(admin)
            .add_service(health.max_decoding_message_size(OPEN_MESSAGE_BYTES))
            .add_service(reflection().build_v1()?.max_decoding_message_size(OPEN_MESSAGE_BYTES))
            .add_service(
                reflection().build_v1alpha()?.max_decoding_message_size(OPEN_MESSAGE_BYTES),
            )
            .prepare();
        Ok((Self { routing, others: Arc::new(others) }, reporter))
    }
}

impl Service<Request<Body>> for Services {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = ResponseFuture;

    /// tonic's services are always ready.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> ResponseFuture {
        if request.uri().path().split('/').nth(1) == Some(routing_server::SERVICE_NAME) {
            return self.routing.call(request);
        }
        // The other services may block, so each of their calls gets its own task.
        let call = AbortOnDropHandle::new(tokio::spawn(Routes::clone(&self.others).call(request)));
        call.map(|ended| {
            ended.unwrap_or_else(|_| {
                Ok(Status::internal("the call has failed inside the node; see the node's log")
                    .into_http())
            })
        })
        .boxed()
    }
}

async fn serve_connection(
    (node, services): (Arc<Node>, Guard<Services>),
    mut socket: TlsStream<LimitedSocket>,
    serial: u64,
    is_peer: bool,
) -> anyhow::Result<()> {
    if is_peer {
        socket.get_mut().0.move_here()?;
    }
    let certificates = is_peer.then(|| socket.connect_info());
    let origin = Origin { ip: socket.get_ref().0.peer()?.ip(), serial };
    let answer = |mut request: Request<Incoming>| {
        request.extensions_mut().insert(origin);
        if let Some(certificates) = &certificates {
            request.extensions_mut().insert(certificates.clone());
        }
        services.clone().call(request.map(Body::new))
    };
    connection::serve(socket, answer, node.stopped.cancelled()).await
}

/// Serves gRPC until the node has stopped. Connections from other nodes are served on the runtime `control`,
/// where no API caller can keep them waiting.
pub(crate) async fn serve(
    service: Arc<ApiService>,
    listener: Listener,
    control: Handle,
) -> anyhow::Result<()> {
    let (node, tasks) = (Arc::clone(&service.node), TaskTracker::new());
    let (services, reporter) = Services::new(service)?;
    let shared = (Arc::clone(&node), Guard::new(Arc::clone(&node), services));
    let accept = listener.connections().enumerate().for_each(|(serial, socket)| {
        let is_peer = socket.get_ref().1.peer_certificates().is_some();
        let connection = Box::pin(serve_connection(shared.clone(), socket, serial as u64, is_peer));
        let connection = connection
            .map(|ended| ended.inspect_err(|error| tracing::debug!(%error, "a connection failed")));
        tasks.spawn_on(connection, &if is_peer { control.clone() } else { Handle::current() });
        std::future::ready(())
    });
    tokio::join!(biased; report_health(&node, reporter), node.stopped.run_until_cancelled(accept));
    tasks.close();
    tasks.wait().await;
    Ok(())
}

async fn report_health(node: &Node, reporter: HealthReporter) {
    let report = async |ready: bool| {
        let services = [
            ("", ready),
            (admin_server::SERVICE_NAME, ready),
            (access_server::SERVICE_NAME, ready),
            (placement_server::SERVICE_NAME, ready),
            (brokers_server::SERVICE_NAME, ready),
            (routing_server::SERVICE_NAME, ready && !node.me().witness),
        ];
        for (service, serving) in services {
            reporter
                .set_service_status(
                    service,
                    if serving { ServingStatus::Serving } else { ServingStatus::NotServing },
                )
                .await;
        }
    };
    report(false).await;
    if node.draining.run_until_cancelled(founded(node)).await.is_some() {
        report(true).await;
        node.draining.cancelled().await;
        report(false).await;
    }
}
