//! Limits how much of a node one caller may use at once, so that the rest is left for other callers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::base::{AppName, limits};
use tandem_core::tokens::{Role, TokenHash};
use tokio::time::Instant;
use tonic::Status;

use super::auth::Caller;
use crate::limit::Limit;

/// Roughly the memory that an entry of a list takes once it is decoded and kept, on top of its own bytes.
pub(super) const ENTRY_BYTES: usize = 128;
/// How far a caller may send ahead of its rate.
const BURST: Duration = Duration::from_secs(2);
/// More callers than can exist at once. At this many quotas, those that are not in use are forgotten.
const CALLERS: usize = limits::TOKENS + limits::APPLICATIONS + 1_000;

pub(super) struct Quota {
    /// Calls of `Routing`, which many edges may make with one token.
    pub(super) edge_calls: Limit,
    pub(super) other_calls: Limit,
    /// This limit and the next two are each at most half of the node's own limit.
    checks: Limit,
    long_reads: Limit,
    descriptions: Limit,
    pub(super) request_bytes: Limit,
    pub(super) watches: Limit,
    pub(super) watch_bytes: Limit,
    /// The memory that the node spends on the caller's edges and their reports.
    pub(super) edge_bytes: Limit,
    bytes_per_second: usize,
    /// The time until which the bytes already sent use up the caller's rate.
    paid_until: Mutex<Instant>,
}

impl Quota {
    /// An application has at most 256 topics, so its keys get a smaller quota than a token, which may serve
    /// every proxy.
    fn new(is_key: bool) -> Self {
        let either = |key: usize, token: usize| if is_key { key } else { token };
        Self {
            edge_calls: Limit::new("calls at once for one caller's edges", either(2_000, 10_000)),
            other_calls: Limit::new("calls at once for one caller", 64),
            checks: Limit::new("checks at once for one caller", 2),
            long_reads: Limit::new("long reads at once for one caller", 8),
            descriptions: Limit::new("descriptions at once for one caller", 32),
            request_bytes: Limit::new("bytes of requests for one caller", either(4, 32) << 20),
            watches: Limit::new("watches for one caller", either(5_000, 25_000)),
            watch_bytes: Limit::new("bytes of watches for one caller", either(64, 128) << 20),
            edge_bytes: Limit::new("bytes of reports for one caller", either(64, 128) << 20),
            bytes_per_second: either(8, 32) << 20,
            paid_until: Mutex::new(Instant::now()),
        }
    }

    /// Returns the additional limit on `method`, if a node runs only a few such calls at once.
    pub(super) fn limit_of(&self, method: &str) -> Option<&Limit> {
        match method {
            "Check" | "GetBalance" | "ListEdges" | "ListPairs" | "PlanBroker" => Some(&self.checks),
            "Export" | "Explain" | "ListEvents" => Some(&self.long_reads),
            "DescribeQueue" | "GetQueueProgress" => Some(&self.descriptions),
            _ => None,
        }
    }

    /// Refuses a caller that is too far ahead of its rate. Call it only once for each request. Otherwise a
    /// request that is retried would pay for a part of itself each time, and never get through.
    pub(super) fn check_rate(&self) -> Result<(), Status> {
        if *self.paid_until.lock() <= Instant::now() + BURST {
            return Ok(());
        }
        metrics::counter!("tandem_refused_total", "limit" => "rate for one caller").increment(1);
        let most = self.bytes_per_second >> 20;
        Err(Status::resource_exhausted(format!("one caller may send {most} MiB a second")))
    }

    /// Counts `bytes` against the caller's rate.
    pub(super) fn spend(&self, bytes: usize) {
        let time = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        let mut paid_until = self.paid_until.lock();
        *paid_until = Instant::now().max(*paid_until) + time;
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum QuotaOwner {
    Token(TokenHash),
    /// All the keys of an application share one quota.
    Application(AppName),
}

#[derive(Default)]
pub(super) struct Quotas(Mutex<BTreeMap<QuotaOwner, Arc<Quota>>>);

impl Quotas {
    /// Returns the caller's quota. An admin has none, since an admin can do worse than overload a node.
    pub(super) fn of(&self, caller: &Caller) -> Option<Arc<Quota>> {
        let owner = match caller {
            Caller::Token(token) if token.role == Role::Admin => return None,
            Caller::Token(token) => QuotaOwner::Token(token.hash),
            Caller::Key(key) => QuotaOwner::Application(key.application.clone()),
        };
        let mut all = self.0.lock();
        if all.len() >= CALLERS {
            all.retain(|_, quota| Arc::strong_count(quota) > 1);
        }
        let is_key = matches!(owner, QuotaOwner::Application(_));
        Some(Arc::clone(all.entry(owner).or_insert_with(|| Arc::new(Quota::new(is_key)))))
    }
}
