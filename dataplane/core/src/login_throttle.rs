//! Slows down the guessing of secret keys, at proxies and at nodes.
//!
//! Each wrong secret adds to a penalty for its source. The first few cost nothing. After those, every
//! attempt from that source waits, even one with the right secret: if only wrong ones were slow, a guesser
//! could tell them apart without waiting for the answer.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

/// What one wrong secret adds to the penalty.
const PENALTY_STEP: Duration = Duration::from_millis(500);
/// Once this many sources have a penalty, further keys from one address share a single penalty.
const MAX_SOURCES: usize = 10_000;

/// Where a login attempt comes from: the client's address, and the topic key that it names.
pub type LoginSource = (IpAddr, String);

#[derive(Debug, Default)]
struct Penalty {
    /// When the penalty will have run out.
    expires_at: Duration,
    /// The hash of the last wrong secret.
    last_guess: [u8; 32],
}

/// The penalties of the sources that have sent wrong secrets.
///
/// Call [`Self::delay_for`] before checking a secret, and wait for as long as it says. If the secret is
/// wrong, call [`Self::record_failure`].
#[derive(Debug)]
pub struct LoginThrottle {
    /// How much penalty a source may have before its attempts wait.
    free_penalty: Duration,
    max_delay: Duration,
    penalties: BTreeMap<LoginSource, Penalty>,
}

impl LoginThrottle {
    /// The first `free` wrong secrets are answered at once. After those, an attempt waits for up to
    /// `max_delay`.
    pub fn new(free: u32, max_delay: Duration) -> Self {
        Self { free_penalty: PENALTY_STEP * free, max_delay, penalties: BTreeMap::new() }
    }

    fn charged_to(&self, source: &LoginSource) -> LoginSource {
        let has_own = self.penalties.len() < MAX_SOURCES || self.penalties.contains_key(source);
        if has_own { source.clone() } else { (source.0, String::new()) }
    }

    /// Returns how long an attempt must wait, or `None` if it must be refused without checking its secret.
    pub fn delay_for(&mut self, source: &LoginSource, now: Duration) -> Option<Duration> {
        let Some(penalty) = self.penalties.get_mut(&self.charged_to(source)) else {
            return Some(Duration::ZERO);
        };
        let wait = penalty.expires_at.saturating_sub(now + self.free_penalty);
        if wait > self.max_delay {
            return None;
        }
        // Charged in advance, so that concurrent attempts each wait for a slot of their own.
        penalty.expires_at += if wait.is_zero() { Duration::ZERO } else { PENALTY_STEP };
        Some(wait)
    }

    /// Records a wrong secret by its hash. Repeating the last one costs nothing, because an application
    /// that retries a stale secret is not guessing.
    pub fn record_failure(&mut self, source: &LoginSource, hash: [u8; 32], now: Duration) {
        if self.penalties.len() >= MAX_SOURCES {
            self.penalties.retain(|_, penalty| penalty.expires_at > now);
        }
        let charged_to = self.charged_to(source);
        if self.penalties.len() >= 2 * MAX_SOURCES && !self.penalties.contains_key(&charged_to) {
            return;
        }
        let penalty = self.penalties.entry(charged_to).or_default();
        let is_new = std::mem::replace(&mut penalty.last_guess, hash) != hash;
        if is_new && penalty.expires_at <= now + self.free_penalty {
            penalty.expires_at = penalty.expires_at.max(now) + PENALTY_STEP;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guesses_are_slowed_and_others_are_not() {
        let source = |host: u8, key: &str| (IpAddr::from([10, 0, 0, host]), key.to_owned());
        let (mut throttle, mut now) =
            (LoginThrottle::new(10, Duration::from_secs(2)), Duration::ZERO);
        for guess in 1..=110 {
            now += throttle.delay_for(&source(1, "k"), now).unwrap();
            throttle.record_failure(&source(1, "k"), [guess; 32], now);
            throttle.record_failure(&source(3, "k"), [1; 32], now);
        }
        assert!((49..=51).contains(&now.as_secs()), "{now:?}");
        assert_eq!((0..100).filter_map(|_| throttle.delay_for(&source(1, "k"), now)).count(), 4);
        for other in [source(2, "k"), source(1, "other"), source(3, "k")] {
            assert_eq!(throttle.delay_for(&other, now), Some(Duration::ZERO));
        }
    }
}
