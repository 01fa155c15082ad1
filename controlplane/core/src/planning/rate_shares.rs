//! Divides one rate limit among an application's edges, according to their demand.
//!
//! Shares are fractions of the limit, so a new limit takes effect without dividing it again. An
//! edge gets only what the other edges have released, so the shares never add up to more than the
//! whole limit.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{AppName, RouteName, Tick};

/// An edge's share goes to the other edges when it has not claimed it for this long.
const CLAIM_LIFETIME: Duration = Duration::from_secs(2);

/// How long a new leader takes to learn of the shares that an earlier leader gave out.
const WARM_UP: Duration = Duration::from_secs(1);

/// The maximum number of edges that share one limit. A further edge gets no share.
const MAX_CLAIMS: usize = 1_000;

/// An edge's request for a share. Both values are fractions of the limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShareClaim {
    /// The share that the edge could use.
    pub wanted: f64,
    /// The share that the edge has now.
    pub held: f64,
}

/// Each edge's share of each rate limit. Only the leader's copy counts.
///
/// The leader calls [`Self::set_leader_term`] while it leads, and [`Self::claim`] for each request
/// from an edge. No share grows until the leader has led for a warm-up period.
#[derive(Debug, Default)]
pub struct RateShares {
    /// The Raft term in which this node leads, and when it began to lead.
    term: Option<(u64, Tick)>,
    claims: BTreeMap<(AppName, RouteName), BTreeMap<String, (ShareClaim, Tick)>>,
    last_sweep: Tick,
}

/// Returns the fair share for an edge that wants `wanted`, given what all the edges want.
///
/// Edges that want less than an equal share get what they want, and the others divide the rest.
/// What no edge wants is spread over all of them, so that an idle edge can start at once.
fn fair_share(wanted: f64, mut demands: Vec<f64>) -> f64 {
    demands.sort_by(f64::total_cmp);
    let mut remaining = 1.0;
    for (served, next) in demands.iter().enumerate() {
        let equal = remaining / (demands.len() - served) as f64;
        if *next >= equal {
            return wanted.min(equal);
        }
        remaining -= next;
    }
    wanted + remaining / demands.len() as f64
}

impl RateShares {
    /// Records that this node is the leader in `term`.
    pub fn set_leader_term(&mut self, term: u64, now: Tick) {
        self.term.take_if(|(known_term, _)| *known_term != term);
        self.term.get_or_insert((term, now));
    }

    /// Records an edge's claim. Returns the edge's new share, and the number of edges that share
    /// the limit.
    pub fn claim(
        &mut self,
        grant: (AppName, RouteName),
        edge: &str,
        claim: ShareClaim,
        now: Tick,
    ) -> (f64, usize) {
        let is_warm = self.term.is_some_and(|(_, since)| now >= since + WARM_UP);
        let is_live = |claimed_at: Tick| now < claimed_at + CLAIM_LIFETIME;
        if !is_live(self.last_sweep) {
            self.claims
                .retain(|_, edges| edges.values().any(|(_, claimed_at)| is_live(*claimed_at)));
            self.last_sweep = now;
        }
        let [wanted, held] =
            [claim.wanted, claim.held].map(|part| if part > 0.0 { part.min(1.0) } else { 0.0 });
        let others = self.claims.entry(grant).or_default();
        others.retain(|name, (_, claimed_at)| name != edge && is_live(*claimed_at));
        let free = 1.0 - others.values().map(|(other, _)| other.held).sum::<f64>();
        let demands = others.values().map(|(other, _)| other.wanted).chain([wanted]).collect();
        let share = fair_share(wanted, demands).min(if is_warm { free.max(0.0) } else { held });
        if others.len() >= MAX_CLAIMS {
            return (0.0, MAX_CLAIMS);
        }
        others.insert(edge.to_owned(), (ShareClaim { wanted, held: share }, now));
        (share, others.len())
    }
}
