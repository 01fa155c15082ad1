//! What one application does with one topic at this edge: its figures, and its share of the limit.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_edge::Allowance;
use tandem_proto::v1::{Claim, RateLimit, ShareRequest, UsageReport};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::client::Shared;

const SHARE_INTERVAL: Duration = Duration::from_millis(250);
const ANSWER_LIMIT: Duration = Duration::from_secs(1);
/// A rate is taken over at least this long.
const RATE_PERIOD: Duration = Duration::from_secs(1);
/// What one call takes.
const GRANTS: usize = 10_000;

#[derive(Debug)]
struct Dial {
    origin: Instant,
    allowance: Allowance,
    /// Published and consumed, since `counted`.
    counts: [u64; 2],
    counted: Instant,
    rates: [f64; 2],
}

/// One connection's use of a grant. All those of an edge share one allowance.
#[derive(Debug)]
pub struct Meter {
    dial: Arc<Mutex<Dial>>,
    needs_share: Arc<Notify>,
}

impl Meter {
    /// How many of `waiting` messages may be published now.
    pub fn admit(&self, limit: RateLimit, waiting: usize) -> usize {
        let Some(rate) = limit.rate.filter(|_| !limit.warn_only && !limit.stopped) else {
            return if limit.stopped { 0 } else { waiting };
        };
        let mut dial = self.dial.lock();
        let now = dial.origin.elapsed();
        if !dial.allowance.is_active(now) {
            self.needs_share.notify_one();
        }
        dial.allowance.take(rate, waiting, now)
    }

    /// Counts confirmed and consumed messages, for the next report.
    pub fn count(&self, published: u64, consumed: u64) {
        let counts = &mut self.dial.lock().counts;
        *counts = [counts[0] + published, counts[1] + consumed];
    }
}

/// An application and a topic.
type Grant = (String, String);

#[derive(Default)]
pub(crate) struct Meters {
    dials: Mutex<BTreeMap<Grant, Arc<Mutex<Dial>>>>,
    needs_share: Arc<Notify>,
}

impl Meters {
    /// Also gives whether it is the grant's first.
    pub(crate) fn meter(&self, application: &str, topic: &str) -> (Meter, bool) {
        let (mut dials, mut is_first) = (self.dials.lock(), false);
        let dial = dials.entry((application.to_owned(), topic.to_owned())).or_insert_with(|| {
            is_first = true;
            let (now, (allowance, counts, rates)) = (Instant::now(), Default::default());
            Arc::new(Mutex::new(Dial { origin: now, allowance, counts, counted: now, rates }))
        });
        (Meter { dial: Arc::clone(dial), needs_share: Arc::clone(&self.needs_share) }, is_first)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.dials.lock().is_empty()
    }

    /// A grant that is no longer in use is reported once more.
    pub(crate) fn report(&self) -> Vec<UsageReport> {
        let mut reports = Vec::new();
        self.dials.lock().retain(|(application, topic), dial| {
            let (connections, mut dial) = (Arc::strong_count(dial) as u32 - 1, dial.lock());
            let time = dial.counted.elapsed();
            if time >= RATE_PERIOD {
                dial.rates =
                    std::mem::take(&mut dial.counts).map(|count| count as f64 / time.as_secs_f64());
                dial.counted = Instant::now();
            }
            let ([publish_rate, consume_rate], application, topic) =
                (dial.rates, application.clone(), topic.clone());
            reports.push(UsageReport {
                application,
                topic,
                connections,
                publish_rate,
                consume_rate,
            });
            connections > 0
                || dial.counts != [0, 0]
                || dial.allowance.is_active(dial.origin.elapsed())
        });
        reports.truncate(GRANTS);
        reports
    }

    fn claims(&self) -> Vec<Claim> {
        let dials = self.dials.lock();
        let claims = dials.iter().filter_map(|((application, topic), dial)| {
            let mut dial = dial.lock();
            let now = dial.origin.elapsed();
            let (wanted, held) = dial.allowance.claim(now)?;
            Some(Claim { application: application.clone(), topic: topic.clone(), wanted, held })
        });
        claims.collect()
    }
}

/// Claims a share of each limit that is in use.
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
                claims: claims.iter().take(GRANTS).cloned().collect(),
            };
            if let Ok(Ok(answer)) = timeout(ANSWER_LIMIT, node.routing.share(request)).await {
                shares = answer.into_inner().shares.into_iter();
            }
        }
        let pause = if claims.is_empty() { Duration::MAX } else { SHARE_INTERVAL };
        for Claim { application, topic, .. } in claims {
            let (share, dials) = (shares.next(), meters.dials.lock());
            let Some(mut dial) = dials.get(&(application, topic)).map(|dial| dial.lock()) else {
                continue;
            };
            let now = dial.origin.elapsed();
            match share {
                Some(share) => dial.allowance.grant(share.fraction, share.edges, now),
                None => dial.allowance.go_alone(now),
            }
        }
        let _ = timeout(pause, meters.needs_share.notified()).await;
    }
}
