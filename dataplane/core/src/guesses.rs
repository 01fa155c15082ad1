//! Throttles the guessing of keys, at proxies and at nodes.
//!
//! Each wrong secret costs its sender time. Past an allowance the right one waits its turn too, or
//! else a quick refusal would answer a guess as well as a slow one.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

const COST: Duration = Duration::from_millis(500);
/// Past this many debtors, further keys of one source share a debt.
const DEBTORS: usize = 10_000;

/// Who guesses: a source, and the topic key that it names.
pub type Guesser = (IpAddr, String);

#[derive(Debug, Default)]
struct Debt {
    paid_at: Duration,
    last_guess: [u8; 32],
}

/// See the module.
#[derive(Debug)]
pub struct Guesses {
    allowance: Duration,
    patience: Duration,
    debts: BTreeMap<Guesser, Debt>,
}

impl Guesses {
    /// `free` wrong secrets are answered at once. After those, an attempt waits up to `patience`.
    pub fn new(free: u32, patience: Duration) -> Self {
        Self { allowance: COST * free, patience, debts: BTreeMap::new() }
    }

    fn account(&self, who: &Guesser) -> Guesser {
        let has_own = self.debts.len() < DEBTORS || self.debts.contains_key(who);
        if has_own { who.clone() } else { (who.0, String::new()) }
    }

    /// How long an attempt must wait, or `None` if it is to be refused unread.
    pub fn turn(&mut self, who: &Guesser, now: Duration) -> Option<Duration> {
        let Some(debt) = self.debts.get_mut(&self.account(who)) else {
            return Some(Duration::ZERO);
        };
        let wait = debt.paid_at.saturating_sub(now + self.allowance);
        if wait > self.patience {
            return None;
        }
        // Paid in advance, so that attempts side by side do not share a turn.
        debt.paid_at += if wait.is_zero() { Duration::ZERO } else { COST };
        Some(wait)
    }

    /// The secret with this hash was wrong. An application that retries a stale one is not guessing.
    pub fn wrong(&mut self, who: &Guesser, hash: [u8; 32], now: Duration) {
        if self.debts.len() >= DEBTORS {
            self.debts.retain(|_, debt| debt.paid_at > now);
        }
        let account = self.account(who);
        if self.debts.len() >= 2 * DEBTORS && !self.debts.contains_key(&account) {
            return;
        }
        let debt = self.debts.entry(account).or_default();
        let is_new = std::mem::replace(&mut debt.last_guess, hash) != hash;
        if is_new && debt.paid_at <= now + self.allowance {
            debt.paid_at = debt.paid_at.max(now) + COST;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guesses_are_slowed_and_others_are_not() {
        let who = |host: u8, key: &str| (IpAddr::from([10, 0, 0, host]), key.to_owned());
        let (mut guesses, mut now) = (Guesses::new(10, Duration::from_secs(2)), Duration::ZERO);
        for guess in 1..=110 {
            now += guesses.turn(&who(1, "k"), now).unwrap();
            guesses.wrong(&who(1, "k"), [guess; 32], now);
            guesses.wrong(&who(3, "k"), [1; 32], now);
        }
        assert!((49..=51).contains(&now.as_secs()), "{now:?}");
        assert_eq!((0..100).filter_map(|_| guesses.turn(&who(1, "k"), now)).count(), 4);
        for other in [who(2, "k"), who(1, "other"), who(3, "k")] {
            assert_eq!(guesses.turn(&other, now), Some(Duration::ZERO));
        }
    }
}
