//! A control-plane node: the API, the control loops and the history, around the replicated state.

mod alerts;
mod api;
mod audience;
mod brokers;
mod catch_up;
mod clock;
pub mod config;
mod console;
mod control;
mod edges;
mod history;
mod http;
mod keys;
mod listener;
mod loads;
mod long_reads;
mod node;
mod questions;
mod rocketmq;
mod seal;
mod store;
mod telemetry;
mod tickets;
mod webhook;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
pub use api::auth::token_hash;
use config::NodeConfig;
use listener::Listener;
pub use listener::tls_provider;
use node::Node;
pub use seal::SealKey;
use store::Store;
use tandem_raft::Consensus;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinSet;

/// How long calls in flight get to finish when the node stops.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);

/// The threads that serve callers. Consensus and the probes have others, so that no load on the API can
/// cause an election or a false verdict.
struct Callers(Option<Runtime>);

impl Drop for Callers {
    fn drop(&mut self) {
        // An ordinary drop blocks, which async code may not.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Whether `error` from [`serve`] means that the process must be started again at once.
pub fn asks_for_restart(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(tandem_raft::Fault::Restart))
}

/// Runs a node until `stop` resolves, or until it cannot go on.
pub async fn serve(config: NodeConfig, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let telemetry = telemetry::Telemetry::install()?;
    let store = Arc::new(Store::new(config.raft.dir.join("history")));
    let mut stop = std::pin::pin!(stop);
    // A new node waits here for as long as no member answers.
    let (consensus, told) = tokio::select! {
        started = Consensus::start(config.raft.clone(), store.clone()) => started?,
        () = &mut stop => return Ok(()),
    };
    let runtime = Builder::new_multi_thread().thread_name("callers").enable_all().build()?;
    let (callers, _threads) = (runtime.handle().clone(), Callers(Some(runtime)));
    let grpc = Listener::grpc(&config)
        .await
        .with_context(|| format!("cannot listen on {}", config.listen))?;
    let http = Listener::http(&config)
        .await
        .with_context(|| format!("cannot listen on {}", config.http_listen))?;
    store.go_live();
    tracing::info!(
        node = config.raft.me.name,
        grpc = config.listen,
        http = config.http_listen,
        "serving"
    );

    let node = Arc::new(Node::new(config, store, consensus));
    let mut servers = JoinSet::new();
    let desk = Arc::new(api::Desk::new(Arc::clone(&node)));
    servers.spawn_on(api::serve(Arc::clone(&desk), grpc, Handle::current()), &callers);
    let mut loops = JoinSet::new();
    loops.spawn_on(http::serve(desk, telemetry, http), &callers);
    let store = Arc::clone(&node.store);
    loops.spawn_on(async move { store.audience.run().await }, &callers);
    loops.spawn(alerts::run(Arc::clone(&node)));
    control::start(&node, told, &mut loops);

    let result = tokio::select! {
        () = stop => Ok(()),
        fault = node.consensus.failed() => Err(fault.into()),
        ended = servers.join_next() => Err(anyhow::anyhow!("the gRPC server has ended: {ended:?}")),
        ended = loops.join_next() => Err(anyhow::anyhow!("a control loop has ended: {ended:?}")),
    };
    tracing::info!("stopping");
    // Edges leave first, and peers last: the hand-over needs them.
    node.draining.cancel();
    node.store.wake();
    node.consensus.stop().await;
    node.stopped.cancel();
    loops.shutdown().await;
    let _ = tokio::time::timeout(DRAIN_LIMIT, servers.join_next()).await;
    result
}
