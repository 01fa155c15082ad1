//! A control-plane node: the gRPC API, the controllers and the web console, around the replicated state.
//!
//! [`serve`] runs a node. The modules form layers, and each imports only from the layers listed before it:
//!
//! | Layer | Modules | Job |
//! |---|---|---|
//! | 1 | `clock`, `crypto`, `limit` | Clocks, hashes and ciphers, and limits on concurrent work |
//! | 2 | `http_client`, then `webhook` and `sso`, then `config`, then `listener` | Calls to a webhook and to the identity provider, `node.toml`, and TLS sockets |
//! | 3 | `store` | The replicated state, the event history, and what is kept in memory beside them |
//! | 4 | `node` | `Node`: the store, Raft and the probes, shared by everything below in this table |
//! | 5 | `brokers`, `telemetry` | Clients for RabbitMQ and RocketMQ, and Prometheus metrics |
//! | 6 | `controllers`, `api` | The control loops, and the gRPC services. Neither imports the other |
//! | 7 | `console`, then `http` | The web console, which calls the API, and the HTTPS server |
//!
//! Decisions are made in `tandem_core`, which has no I/O. This crate supplies it with observations and the
//! time, commits its commands through Raft, and carries out its plans on the brokers.

mod api;
mod brokers;
mod clock;
pub mod config;
mod console;
mod controllers;
mod crypto;
mod http;
mod http_client;
mod limit;
mod listener;
mod node;
mod sso;
mod store;
mod telemetry;
pub mod to_do;
mod webhook;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use config::NodeConfig;
pub use console::login_code;
pub use crypto::hash::token_hash;
pub use crypto::seal::{SealKey, SealKeys};
pub use crypto::tls::tls_provider;
use listener::Listener;
use node::Node;
use store::Store;
use tandem_raft::Consensus;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinSet;

/// How long calls in flight get to finish when the node stops.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);

/// The threads that serve API calls. Raft and the probes run on other threads, so that no load on the API can
/// cause an election or a false verdict.
struct ApiRuntime(Option<Runtime>);

impl Drop for ApiRuntime {
    fn drop(&mut self) {
        // Dropping a runtime blocks, which async code must not do.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Whether `error` from [`serve`] means that the process must be started again at once.
pub fn asks_for_restart(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(tandem_raft::FatalError::Restart))
}

/// Runs a node until `stop` resolves, or until it cannot go on.
pub async fn serve(config: NodeConfig, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let telemetry = telemetry::Telemetry::install()?;
    let store = Arc::new(Store::new(
        config.raft.dir.join("history"),
        config.raft.me.name.clone(),
        config.seal_keys.clone(),
    ));
    let mut stop = std::pin::pin!(stop);
    // A new node waits here for as long as no member answers.
    let (consensus, reports) = tokio::select! {
        started = Consensus::start(config.raft.clone(), store.clone()) => started?,
        () = &mut stop => return Ok(()),
    };
    let runtime = Builder::new_multi_thread().thread_name("callers").enable_all().build()?;
    let (callers, _threads) = (runtime.handle().clone(), ApiRuntime(Some(runtime)));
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
    let service = Arc::new(api::ApiService::new(Arc::clone(&node)));
    servers.spawn_on(api::serve(Arc::clone(&service), grpc, Handle::current()), &callers);
    let mut loops = JoinSet::new();
    loops.spawn_on(http::serve(service, telemetry, http), &callers);
    let store = Arc::clone(&node.store);
    loops.spawn_on(async move { store.watches.run().await }, &callers);
    controllers::start(&node, reports, &mut loops);

    let result = tokio::select! {
        () = stop => Ok(()),
        fault = node.consensus.failed() => Err(fault.into()),
        ended = servers.join_next() => Err(anyhow::anyhow!("the gRPC server has ended: {ended:?}")),
        ended = loops.join_next() => Err(anyhow::anyhow!("a control loop has ended: {ended:?}")),
    };
    tracing::info!("stopping");
    // Edges are sent away first, and peers are served until last, because handing leadership over needs them.
    node.draining.cancel();
    node.store.wake();
    node.consensus.stop().await;
    node.stopped.cancel();
    loops.shutdown().await;
    let _ = tokio::time::timeout(DRAIN_LIMIT, servers.join_next()).await;
    result
}
