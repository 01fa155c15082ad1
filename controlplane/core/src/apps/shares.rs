//! Shares one rate limit among an application's edges, by their demand. Only the leader's copy counts.
//!
//! Shares are fractions of the limit, so a new limit takes effect with no new round. An edge gets
//! only what the others have let go of, and so the shares never add up to more than the whole.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::names::{AppName, RouteName};
use crate::time::Tick;

/// After this much silence, an edge's share goes to the others.
const LIFETIME: Duration = Duration::from_secs(2);

/// How long a new leader takes to hear of the shares that an earlier one gave out.
const WARM_UP: Duration = Duration::from_secs(1);

const CLAIMS: usize = 1_000;

/// What an edge says of its share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Claim {
    /// What it could use.
    pub wanted: f64,
    /// What it has.
    pub held: f64,
}

/// See the module.
#[derive(Debug, Default)]
pub struct Shares {
    /// The term that it has been kept in, and since when.
    term: Option<(u64, Tick)>,
    claims: BTreeMap<(AppName, RouteName), BTreeMap<String, (Claim, Tick)>>,
    swept: Tick,
}

/// Those who want less than an equal part get what they want, and the rest share what is left. What
/// nobody wants is spread over all, so that an idle edge can start at once.
fn fair_part(wanted: f64, mut all: Vec<f64>) -> f64 {
    all.sort_by(f64::total_cmp);
    let mut left = 1.0;
    for (served, next) in all.iter().enumerate() {
        let equal = left / (all.len() - served) as f64;
        if *next >= equal {
            return wanted.min(equal);
        }
        left -= next;
    }
    wanted + left / all.len() as f64
}

impl Shares {
    /// This node leads in `term`.
    pub fn lead(&mut self, term: u64, now: Tick) {
        self.term.take_if(|(kept_in, _)| *kept_in != term);
        self.term.get_or_insert((term, now));
    }

    /// Gives the edge's share from now on, and how many edges there are to share.
    pub fn claim(
        &mut self,
        grant: (AppName, RouteName),
        edge: &str,
        claim: Claim,
        now: Tick,
    ) -> (f64, usize) {
        let is_warm = self.term.is_some_and(|(_, since)| now >= since + WARM_UP);
        let is_live = |heard: Tick| now < heard + LIFETIME;
        if !is_live(self.swept) {
            self.claims.retain(|_, edges| edges.values().any(|(_, heard)| is_live(*heard)));
            self.swept = now;
        }
        let [wanted, held] =
            [claim.wanted, claim.held].map(|part| if part > 0.0 { part.min(1.0) } else { 0.0 });
        let others = self.claims.entry(grant).or_default();
        others.retain(|name, (_, heard)| name != edge && is_live(*heard));
        let free = 1.0 - others.values().map(|(other, _)| other.held).sum::<f64>();
        let all = others.values().map(|(other, _)| other.wanted).chain([wanted]).collect();
        let share = fair_part(wanted, all).min(if is_warm { free.max(0.0) } else { held });
        if others.len() >= CLAIMS {
            return (0.0, CLAIMS);
        }
        others.insert(edge.to_owned(), (Claim { wanted, held: share }, now));
        (share, others.len())
    }
}
