//! The gRPC services.
//!
//! A call passes through `server` (which picks the runtime and the service), `connection` (HTTP/2) and
//! `guard` (authentication and quotas). It then reaches `routing` if it is from an edge, or else one of
//! `admin`, `access`, `placement` and `brokers`. A call that changes anything goes to the log through
//! `change`.

mod access;
mod admin;
mod approval;
pub(crate) mod auth;
mod backlog;
mod brokers;
pub(crate) mod callback;
pub(crate) mod change;
mod connection;
mod detach;
mod guard;
mod guide;
mod inspect;
mod keys;
mod lifecycle;
mod placement;
pub(crate) mod queries;
mod quota;
mod rocketmq_proxies;
mod routing;
mod seal_key;
pub(crate) mod search;
mod server;
mod service;
mod sync;
mod tokens;
mod usage;
mod validate;
mod wait;
mod watch;

pub(crate) use server::serve;
pub(crate) use service::ApiService;
