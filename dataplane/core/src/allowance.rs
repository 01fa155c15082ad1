//! One edge's part of a rate limit: a bucket that fills at its share, and what it claims next.

use std::time::Duration;

/// What may be saved up, in seconds of the share, beside one message.
const BURST: f64 = 0.25;
/// How long the leader keeps a share for an edge.
const LIFETIME: Duration = Duration::from_secs(2);
/// After this long without a message, the share is given up.
const IDLE: Duration = Duration::from_secs(10);

/// See the module. Shares are fractions of the limit.
#[derive(Debug)]
pub struct Allowance {
    limit: f64,
    tokens: f64,
    filled: Duration,
    share: f64,
    edges: u32,
    granted: Option<Duration>,
    asked: Option<Duration>,
    /// Since the last claim: its time, the messages let through, and whether any had to wait.
    period: (Duration, usize, bool),
    /// The share that it has used lately.
    used: f64,
}

impl Default for Allowance {
    fn default() -> Self {
        let (filled, period) = Default::default();
        Self {
            limit: 1.0,
            tokens: 1.0,
            filled,
            share: 0.0,
            edges: 1,
            granted: None,
            asked: None,
            period,
            used: 0.0,
        }
    }
}

impl Allowance {
    fn fill(&mut self, now: Duration) {
        let (rate, time) = (self.limit * self.share, now.saturating_sub(self.filled));
        self.tokens = (self.tokens + rate * time.as_secs_f64()).min(1.0 + rate * BURST);
        self.filled = self.filled.max(now);
    }

    /// How many of `waiting` messages may go now, under `limit` messages a second for all edges.
    pub fn take(&mut self, limit: u64, waiting: usize, now: Duration) -> usize {
        (self.limit, self.asked) = (limit.max(1) as f64, Some(now));
        self.fill(now);
        let taken = waiting.min(self.tokens as usize);
        self.tokens -= taken as f64;
        self.period.1 += taken;
        self.period.2 |= taken < waiting;
        taken
    }

    /// Whether messages have lately come under a limit.
    pub fn is_active(&self, now: Duration) -> bool {
        self.asked.is_some_and(|asked| now < asked + IDLE)
    }

    /// The share that it could use, and the one that it has. `None` if it needs none.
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

    /// The leader's answer: the share, and how many edges have one.
    pub fn grant(&mut self, share: f64, edges: u32, now: Duration) {
        self.fill(now);
        (self.share, self.edges, self.granted) = (share.clamp(0.0, 1.0), edges.max(1), Some(now));
    }

    /// No leader has answered. Once its share has run out, it takes an equal part.
    pub fn go_alone(&mut self, now: Duration) {
        self.fill(now);
        if self.granted.is_none_or(|granted| now >= granted + LIFETIME) {
            self.share = 1.0 / f64::from(self.edges);
        }
    }
}
