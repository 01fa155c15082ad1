//! The right to publish to a cluster of a single-active pair.

use std::time::Duration;

/// The last lease that an edge was given. Times are readings of its own monotonic clock.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    cluster: String,
    until: Duration,
}

impl Lease {
    /// Applies the control plane's answer to a lease request. The lease runs from `asked`, the time of the
    /// request, because the answer may have been delayed for any time. An empty `cluster` ends the lease at
    /// once.
    pub fn renew(&mut self, asked: Duration, cluster: String, length: Duration) {
        let until = if cluster.is_empty() { Duration::ZERO } else { asked.saturating_add(length) };
        *self = Self { cluster, until };
    }

    /// Whether a publish to `cluster` may be sent, or its confirm passed on, at `now`.
    pub fn permits(&self, cluster: &str, now: Duration) -> bool {
        self.cluster == cluster && now < self.until
    }
}

#[test]
fn a_lease_runs_from_the_question_and_covers_one_cluster() {
    let (mut lease, s) = (Lease::default(), Duration::from_secs);
    assert!(!lease.permits("", s(0)));
    lease.renew(s(10), "a".into(), s(3));
    assert!(lease.permits("a", s(12)) && !lease.permits("a", s(13)) && !lease.permits("b", s(12)));
    lease.renew(s(11), String::new(), s(3));
    assert!(!lease.permits("a", s(11)) && !lease.permits("", s(11)));
}
