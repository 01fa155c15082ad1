//! Counts each application's messages on each topic, and enforces this edge's share of the rate limit.
//!
//! A grant is one application's access to one topic.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_edge::TokenBucket;
use tandem_proto::v1::{Claim, RateLimit, ShareRequest, UsageReport};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::client::Shared;

const SHARE_INTERVAL: Duration = Duration::from_millis(250);
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// The shortest period over which a rate is averaged.
const RATE_PERIOD: Duration = Duration::from_secs(1);
/// The most grants in one request to a node.
const MAX_GRANTS: usize = 10_000;

/// The counts and the rate allowance of one grant, shared by all its connections.
#[derive(Debug)]
struct GrantState {
    origin: Instant,
    allowance: TokenBucket,
    /// The messages published and consumed since `counted`.
    counts: [u64; 2],
    counted: Instant,
    rates: [f64; 2],
    /// The messages since the last report that reached no queue.
    unroutable: u64,
}

/// Counts and rate-limits one connection's use of a topic. All of an edge's connections for the same
/// application and topic share one allowance.
#[derive(Debug)]
pub struct Meter {
    state: Arc<Mutex<GrantState>>,
    needs_share: Arc<Notify>,
}

impl Meter {
    /// Returns how many of `waiting` messages may be published now, and charges them to the allowance.
    pub fn admit(&self, limit: RateLimit, waiting: usize) -> usize {
        let Some(rate) = limit.rate.filter(|_| !limit.warn_only && !limit.stopped) else {
            return if limit.stopped { 0 } else { waiting };
        };
        let mut state = self.state.lock();
        let now = state.origin.elapsed();
        if !state.allowance.is_active(now) {
            self.needs_share.notify_one();
        }
        state.allowance.take(rate, waiting, now)
    }

    /// Counts confirmed and consumed messages, for the next report.
    pub fn count(&self, published: u64, consumed: u64) {
        let counts = &mut self.state.lock().counts;
        *counts = [counts[0] + published, counts[1] + consumed];
    }

    /// Counts messages that reached no queue, for the next report.
    pub fn count_unroutable(&self, count: u64) {
        self.state.lock().unroutable += count;
    }
}

/// An application and a topic.
type Grant = (String, String);

#[derive(Default)]
pub(crate) struct Meters {
    grants: Mutex<BTreeMap<Grant, Arc<Mutex<GrantState>>>>,
    needs_share: Arc<Notify>,
}

impl Meters {
    /// Returns a new meter for the grant, and whether the grant was not metered before.
    pub(crate) fn meter(&self, application: &str, topic: &str) -> (Meter, bool) {
        let (mut grants, mut is_first) = (self.grants.lock(), false);
        let state = grants.entry((application.to_owned(), topic.to_owned())).or_insert_with(|| {
            is_first = true;
            let (now, (allowance, counts, rates)) = (Instant::now(), Default::default());
            Arc::new(Mutex::new(GrantState {
                origin: now,
                allowance,
                counts,
                counted: now,
                rates,
                unroutable: 0,
            }))
        });
        (Meter { state: Arc::clone(state), needs_share: Arc::clone(&self.needs_share) }, is_first)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.grants.lock().is_empty()
    }

    /// Returns the usage of each grant. A grant that is no longer in use is reported one last time.
    pub(crate) fn report(&self) -> Vec<UsageReport> {
        let mut reports = Vec::new();
        self.grants.lock().retain(|(application, topic), state| {
            let (connections, mut state) = (Arc::strong_count(state) as u32 - 1, state.lock());
            let time = state.counted.elapsed();
            if time >= RATE_PERIOD {
                state.rates = std::mem::take(&mut state.counts)
                    .map(|count| count as f64 / time.as_secs_f64());
                state.counted = Instant::now();
            }
            let ([publish_rate, consume_rate], application, topic) =
                (state.rates, application.clone(), topic.clone());
            reports.push(UsageReport {
                application,
                topic,
                connections,
                publish_rate,
                consume_rate,
                unroutable: std::mem::take(&mut state.unroutable),
            });
            connections > 0
                || state.counts != [0, 0]
                || state.allowance.is_active(state.origin.elapsed())
        });
        reports.truncate(MAX_GRANTS);
        reports
    }

    fn claims(&self) -> Vec<Claim> {
        let grants = self.grants.lock();
        let claims = grants.iter().filter_map(|((application, topic), state)| {
            let mut state = state.lock();
            let now = state.origin.elapsed();
            let (wanted, held) = state.allowance.claim(now)?;
            Some(Claim { application: application.clone(), topic: topic.clone(), wanted, held })
        });
        claims.collect()
    }
}

/// Keeps asking a node for this edge's share of each rate limit that is in use.
pub(crate) async fn share(shared: Arc<Shared>) -> Infallible {
    let (meters, edge) = (
        &shared.meters,
        shared.edge.clone().unwrap_or_else(|| format!("{:x}", rand::random::<u64>())),
    );
    loop {
        let claims = meters.claims();
        let mut shares = Vec::new().into_iter();
        let node = shared.node.lock().clone();
        if let Some(mut node) = node.filter(|_| !claims.is_empty()) {
            let request = ShareRequest {
                edge: edge.clone(),
                claims: claims.iter().take(MAX_GRANTS).cloned().collect(),
            };
            if let Ok(Ok(answer)) = timeout(CALL_TIMEOUT, node.routing.share(request)).await {
                shares = answer.into_inner().shares.into_iter();
            }
        }
        let pause = if claims.is_empty() { Duration::MAX } else { SHARE_INTERVAL };
        for Claim { application, topic, .. } in claims {
            let (share, grants) = (shares.next(), meters.grants.lock());
            let Some(mut state) = grants.get(&(application, topic)).map(|state| state.lock())
            else {
                continue;
            };
            let now = state.origin.elapsed();
            match share {
                Some(share) => state.allowance.grant(share.fraction, share.edges, now),
                None => state.allowance.fall_back_to_equal_share(now),
            }
        }
        let _ = timeout(pause, meters.needs_share.notified()).await;
    }
}
