//! One edge's share of a rate limit that applies to all edges together.

use std::time::Duration;

/// The largest burst, in seconds' worth of the share. One more message is always allowed on top.
const BURST_SECONDS: f64 = 0.25;
/// How long the leader reserves a share for an edge.
const GRANT_LIFETIME: Duration = Duration::from_secs(2);
/// After this long without a message, the edge gives up its share.
const IDLE_LIMIT: Duration = Duration::from_secs(10);

/// A token bucket that fills at this edge's share of a rate limit. A share is a fraction of the limit.
///
/// Call [`Self::take`] before sending messages. At intervals, send the result of [`Self::claim`] to the
/// control plane's leader, and pass its answer to [`Self::grant`]. If no leader answers, call
/// [`Self::fall_back_to_equal_share`].
#[derive(Debug)]
pub struct TokenBucket {
    limit: f64,
    tokens: f64,
    /// When tokens were last added.
    filled_at: Duration,
    share: f64,
    /// How many edges share the limit.
    edges: u32,
    /// When the leader last granted a share.
    granted_at: Option<Duration>,
    /// When `take` was last called.
    last_take: Option<Duration>,
    /// The time of the last claim, the messages let through since, and whether any had to wait.
    period: (Duration, usize, bool),
    /// A moving average of the share actually used.
    used: f64,
}

impl Default for TokenBucket {
    fn default() -> Self {
        let (filled_at, period) = Default::default();
        Self {
            limit: 1.0,
            tokens: 1.0,
            filled_at,
            share: 0.0,
            edges: 1,
            granted_at: None,
            last_take: None,
            period,
            used: 0.0,
        }
    }
}

impl TokenBucket {
    fn fill(&mut self, now: Duration) {
        let (rate, time) = (self.limit * self.share, now.saturating_sub(self.filled_at));
        self.tokens = (self.tokens + rate * time.as_secs_f64()).min(1.0 + rate * BURST_SECONDS);
        self.filled_at = self.filled_at.max(now);
    }

    /// Returns how many of the `waiting` messages may be sent now. `limit` is in messages a second, for all
    /// edges together.
    pub fn take(&mut self, limit: u64, waiting: usize, now: Duration) -> usize {
        (self.limit, self.last_take) = (limit.max(1) as f64, Some(now));
        self.fill(now);
        let taken = waiting.min(self.tokens as usize);
        self.tokens -= taken as f64;
        self.period.1 += taken;
        self.period.2 |= taken < waiting;
        taken
    }

    /// Whether [`Self::take`] has been called recently.
    pub fn is_active(&self, now: Duration) -> bool {
        self.last_take.is_some_and(|last_take| now < last_take + IDLE_LIMIT)
    }

    /// Returns the share that this edge could use and the share that it has, or `None` if it needs none.
    pub fn claim(&mut self, now: Duration) -> Option<(f64, f64)> {
        self.fill(now);
        let (since, taken, is_starved) = std::mem::replace(&mut self.period, (now, 0, false));
        if !self.is_active(now) {
            (self.share, self.used) = (0.0, 0.0);
            return None;
        }
        let seconds = now.saturating_sub(since).as_secs_f64().max(0.05);
        self.used = self.used.midpoint(taken as f64 / seconds / self.limit);
        let wanted = match is_starved {
            true if self.share == 0.0 => 1.0,
            true => (self.share * 1.5).max(0.1 / f64::from(self.edges)),
            false => self.used * 1.1,
        };
        Some((wanted, self.share))
    }

    /// Applies the leader's answer: this edge's share, and the number of edges that have one.
    pub fn grant(&mut self, share: f64, edges: u32, now: Duration) {
        self.fill(now);
        (self.share, self.edges, self.granted_at) =
            (share.clamp(0.0, 1.0), edges.max(1), Some(now));
    }

    /// Call this when no leader answers. Once the last grant has expired, the edge takes an equal share.
    pub fn fall_back_to_equal_share(&mut self, now: Duration) {
        self.fill(now);
        if self.granted_at.is_none_or(|granted_at| now >= granted_at + GRANT_LIFETIME) {
            self.share = 1.0 / f64::from(self.edges);
        }
    }
}
