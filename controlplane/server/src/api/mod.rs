//! The gRPC services.

mod access;
mod admin;
mod approval;
pub(crate) mod auth;
mod brokers;
pub(crate) mod callback;
mod change;
mod desk;
mod inspect;
mod keys;
mod life_cycle;
mod placement;
pub(crate) mod queries;
mod routing;
mod usage;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use desk::Desk;
use futures::StreamExt;
use tandem_core::state::State;
use tandem_proto::v1::access_server::{self, AccessServer};
use tandem_proto::v1::admin_server::{self, AdminServer};
use tandem_proto::v1::brokers_server::{self, BrokersServer};
use tandem_proto::v1::placement_server::{self, PlacementServer};
use tandem_proto::v1::routing_server::{self, RoutingServer};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;
use tonic::service::interceptor::InterceptedService;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::listener::Listener;
use crate::node::Node;

const ADMIN_MESSAGE_BYTES: usize = 100 << 20;
const ROUTING_MESSAGE_BYTES: usize = 8 << 20;
/// The rows in one answer.
const ROWS: usize = 10_000;
const STREAMS_PER_CONNECTION: u32 = 2_048;
/// A caller that has vanished is noticed after this, and as long again for the ping's answer.
const KEEPALIVE: Duration = Duration::from_secs(10);

pub(crate) async fn serve(desk: Arc<Desk>, listener: Listener) -> anyhow::Result<()> {
    let node = Arc::clone(&desk.node);
    let authenticate = auth::Authenticator(Arc::clone(&node));
    let routing = RoutingServer::new(routing::Routing::new(Arc::clone(&node)))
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
    let server = tonic::transport::Server::builder()
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_keepalive_timeout(Some(KEEPALIVE))
        .add_service(node.consensus.service())
        .add_service(node.consensus.door())
        .add_service(InterceptedService::new(routing, authenticate.clone()))
        .add_service(InterceptedService::new(access, authenticate.clone()))
        .add_service(InterceptedService::new(placement, authenticate.clone()))
        .add_service(InterceptedService::new(brokers, authenticate.clone()))
        .add_service(InterceptedService::new(admin, authenticate))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(
            listener.connections().map(Ok::<_, std::io::Error>),
            node.stopped.cancelled(),
        );
    Ok(tokio::join!(biased; report_health(&node, reporter), server).1?)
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

/// Resolves when this node has applied the first entry.
async fn founded(node: &Node) {
    let mut changes = node.store.subscribe();
    while !node.store.state().is_founded() && changes.changed().await.is_ok() {}
}

/// Waits until `holds`, or for `limit`.
async fn until(node: &Node, limit: Duration, holds: impl Fn(&State) -> bool) {
    let mut changes = node.store.subscribe();
    let waiting = async { while !holds(&node.store.state()) && changes.changed().await.is_ok() {} };
    let _ = tokio::time::timeout(limit, waiting).await;
}

/// A bound on how many of something are under way at once.
struct Limit {
    what: &'static str,
    most: usize,
    room: Arc<Semaphore>,
}

impl Limit {
    fn new(what: &'static str, most: usize) -> Self {
        Self { what, most, room: Arc::new(Semaphore::new(most)) }
    }

    fn enter(&self) -> Result<OwnedSemaphorePermit, Status> {
        Arc::clone(&self.room).try_acquire_owned().map_err(|_| {
            metrics::counter!("tandem_refused_total", "limit" => self.what).increment(1);
            Status::resource_exhausted(format!(
                "this node is at its limit of {} {}",
                self.most, self.what
            ))
        })
    }
}

fn refuse(refusal: tandem_core::command::Refusal) -> Status {
    tandem_wire::status(&refusal)
}

fn invalid(field: &str, message: impl Into<String>) -> Status {
    refuse(tandem_core::command::Refusal::invalid(field, message))
}

/// Checks a name that a caller gives, before it is looked up, logged or repeated in an error.
fn check_name(field: &str, name: &str) -> Result<(), Status> {
    tandem_core::names::check_name(name).map_err(|message| invalid(field, message))
}

/// The same for names that may be left out.
fn check_given_names<const N: usize>(names: [(&str, &String); N]) -> Result<(), Status> {
    names
        .into_iter()
        .filter(|(_, name)| !name.is_empty())
        .try_for_each(|(field, name)| check_name(field, name))
}

fn check_count(field: &str, count: usize, limit: usize) -> Result<(), Status> {
    if count <= limit {
        Ok(())
    } else {
        Err(invalid(field, format!("has {count} entries; the limit is {limit}")))
    }
}
