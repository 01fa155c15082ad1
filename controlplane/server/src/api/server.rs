//! Hands each gRPC connection to its runtime, and each call to its service.

use std::net::IpAddr;
use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use hyper::Request;
use hyper::body::Incoming;
use tandem_proto::v1::access_server::{self, AccessServer};
use tandem_proto::v1::admin_server::{self, AdminServer};
use tandem_proto::v1::brokers_server::{self, BrokersServer};
use tandem_proto::v1::placement_server::{self, PlacementServer};
use tandem_proto::v1::routing_server::{self, RoutingServer};
use tokio::runtime::Handle;
use tokio_rustls::server::TlsStream;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tonic::Status;
use tonic::codegen::Service;
use tonic::service::Routes;
use tonic::transport::server::Connected;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::auth::authenticate;
use super::connection::{self, Answer, Origin};
use super::routing::Routing;
use super::{Desk, founded};
use crate::listener::{Counted, Listener};
use crate::node::Node;

/// How the path of each call that needs a token or a key begins.
const API_PATH: &str = "/tandem.v1.";
const ADMIN_MESSAGE_BYTES: usize = 100 << 20;
const ROUTING_MESSAGE_BYTES: usize = 8 << 20;

struct Services {
    node: Arc<Node>,
    routing: RoutingServer<Routing>,
    others: Routes,
}

impl Services {
    fn new(desk: Arc<Desk>) -> anyhow::Result<(Self, HealthReporter)> {
        let node = Arc::clone(&desk.node);
        let routing = RoutingServer::new(Routing::new(Arc::clone(&node)))
            .max_decoding_message_size(ROUTING_MESSAGE_BYTES);
        let access = AccessServer::from_arc(Arc::clone(&desk));
        let placement = PlacementServer::from_arc(Arc::clone(&desk));
        let brokers = BrokersServer::from_arc(Arc::clone(&desk));
        let admin = AdminServer::from_arc(desk).max_decoding_message_size(ADMIN_MESSAGE_BYTES);
        let (reporter, health) = tonic_health::server::health_reporter();
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(tandem_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let others = Routes::new(node.consensus.service())
            .add_service(node.consensus.door())
            .add_service(access)
            .add_service(placement)
            .add_service(brokers)
            .add_service(admin)
            .add_service(health)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?)
            .prepare();
        Ok((Self { node, routing, others }, reporter))
    }

    fn answer(self: &Arc<Self>, source: IpAddr, mut request: Request<Incoming>) -> Answer {
        if !request.uri().path().starts_with(API_PATH) {
            return self.dispatch(request);
        }
        let this = Arc::clone(self);
        Box::pin(async move {
            match authenticate(&this.node, source, request.headers()).await {
                Ok(caller) => request.extensions_mut().insert(caller),
                Err(refusal) => return Ok(refusal.into_http()),
            };
            this.dispatch(request).await
        })
    }

    /// tonic's services are always ready, and so are not asked.
    fn dispatch(&self, request: Request<Incoming>) -> Answer {
        if request.uri().path().split('/').nth(1) == Some(routing_server::SERVICE_NAME) {
            return self.routing.clone().call(request);
        }
        // These may block, and so get a task of their own.
        let call = AbortOnDropHandle::new(tokio::spawn(self.others.clone().call(request)));
        call.map(|ended| {
            ended.unwrap_or_else(|_| Ok(Status::internal("the call has failed").into_http()))
        })
        .boxed()
    }

    async fn converse(
        self: Arc<Self>,
        mut socket: TlsStream<Counted>,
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
            self.answer(origin.ip, request)
        };
        connection::serve(socket, answer, self.node.stopped.cancelled()).await
    }
}

/// Peers are served on the runtime `control`, where no caller can keep them waiting.
pub(crate) async fn serve(
    desk: Arc<Desk>,
    listener: Listener,
    control: Handle,
) -> anyhow::Result<()> {
    let (services, reporter) = Services::new(desk)?;
    let (node, services, tasks) =
        (Arc::clone(&services.node), Arc::new(services), TaskTracker::new());
    let accept = listener.connections().enumerate().for_each(|(serial, socket)| {
        let is_peer = socket.get_ref().1.peer_certificates().is_some();
        let connection = Box::pin(Arc::clone(&services).converse(socket, serial as u64, is_peer));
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
