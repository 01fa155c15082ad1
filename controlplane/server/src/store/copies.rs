//! What this node knows about the copies of protected queues, outside the log.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message;
use tandem_core::base::{ClusterName, Tick};
use tandem_core::objects::Key;
use tandem_proto::v1 as api;

use crate::clock;

/// For how long a reported lag counts. An edge that makes copies reports every 5 s.
const LAG_LIFETIME: Duration = Duration::from_secs(12);

/// What one node, or all together, know about the copies of one cluster's messages.
#[derive(Clone, Message)]
pub(crate) struct CopyFigures {
    /// Each queue that a keeper has counted, with the number of its copies as `messages`.
    #[prost(message, repeated, tag = 1)]
    pub(crate) queues: Vec<api::QueueBacklog>,
    #[prost(uint64, optional, tag = 2)]
    pub(crate) lag_ms: Option<u64>,
    /// When an edge last reported that it could not make a copy, and why.
    #[prost(uint64, optional, tag = 3)]
    pub(crate) failed_unix_ms: Option<u64>,
    #[prost(string, tag = 4)]
    pub(crate) cause: String,
}

impl CopyFigures {
    pub(crate) fn merged(mut self, other: Self) -> Self {
        self.queues.extend(other.queues);
        self.lag_ms = self.lag_ms.max(other.lag_ms);
        if other.failed_unix_ms > self.failed_unix_ms {
            (self.failed_unix_ms, self.cause) = (other.failed_unix_ms, other.cause);
        }
        self
    }
}

#[derive(Default)]
struct OfCluster {
    counts: BTreeMap<Key, u64>,
    /// The longest lag reported in each of the last few seconds.
    lags: BTreeMap<u64, u64>,
    failure: Option<(u64, String)>,
}

/// By the cluster that has the originals.
#[derive(Default)]
pub(crate) struct CopyRecords(Mutex<BTreeMap<ClusterName, OfCluster>>);

fn first_second(now: Tick) -> u64 {
    now.saturating_sub(LAG_LIFETIME).as_secs()
}

impl CopyRecords {
    /// Notes an edge's report. The caller has checked that its cluster exists.
    pub(crate) fn reported(&self, report: &api::CopyReport) {
        let (mut all, now) = (self.0.lock(), clock::tick());
        let own = all.entry(report.cluster.as_str().into()).or_default();
        own.lags = own.lags.split_off(&first_second(now));
        if report.lag_ms > 0 {
            own.lags
                .entry(now.as_secs())
                .and_modify(|it| *it = report.lag_ms.max(*it))
                .or_insert(report.lag_ms);
        }
        if !report.cause.is_empty() {
            let cause = report.cause.chars().filter(|c| !c.is_control()).take(200).collect();
            own.failure = Some((clock::timestamp().0, cause));
        }
    }

    /// Notes how many copies this node's keeper has counted, or with `None` that it no longer knows.
    pub(crate) fn set_count(&self, cluster: &ClusterName, queue: &Key, count: Option<u64>) {
        let mut all = self.0.lock();
        let counts = &mut all.entry(cluster.clone()).or_default().counts;
        match count {
            Some(count) => counts.insert(queue.clone(), count),
            None => counts.remove(queue),
        };
    }

    pub(crate) fn figures(&self, cluster: &str) -> CopyFigures {
        let all = self.0.lock();
        let Some(own) = all.get(cluster) else { return CopyFigures::default() };
        let queues = own.counts.iter().map(|(Key { vhost, name, .. }, count)| api::QueueBacklog {
            vhost: vhost.clone(),
            queue: name.clone(),
            messages: Some(*count),
            protection: None,
        });
        let (failed_unix_ms, cause) = own.failure.clone().unzip();
        let lag_ms = own.lags.range(first_second(clock::tick())..).map(|(_, lag)| *lag).max();
        CopyFigures {
            queues: queues.collect(),
            lag_ms,
            failed_unix_ms,
            cause: cause.unwrap_or_default(),
        }
    }
}
