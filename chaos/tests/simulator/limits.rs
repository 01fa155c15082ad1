//! The leader's shares and the edges' allowances together, under virtual time.

use std::time::Duration;

use rand::prelude::*;
use tandem_core::planning::{RateShares, ShareClaim};
use tandem_edge::TokenBucket;

const STEP: Duration = Duration::from_millis(10);

/// What each edge sends in ten seconds, two seconds after all have begun. Half way, the leader changes.
fn sent(limit: u64, demands: &[f64], rng: &mut StdRng) -> Vec<f64> {
    let mut edges: Vec<(TokenBucket, f64, u32, usize)> =
        demands.iter().map(|_| (TokenBucket::default(), 0.0, rng.random_range(0..25), 0)).collect();
    let mut shares = RateShares::default();
    for step in 100..1_300 {
        let now = STEP * step;
        if step == 800 {
            shares = RateShares::default();
        }
        shares.set_leader_term(1, if step < 800 { Duration::ZERO } else { now });
        for (i, (allowance, waiting, turn, sent)) in edges.iter_mut().enumerate() {
            *waiting = (*waiting + demands[i] * STEP.as_secs_f64()).min(4_096.0);
            let taken = allowance.take(limit, *waiting as usize, now);
            *waiting -= taken as f64;
            *sent += if step >= 300 { taken } else { 0 };
            if step % 25 == *turn
                && let Some((wanted, held)) = allowance.claim(now)
            {
                let (share, count) = shares.claim(
                    ("app".into(), "topic".into()),
                    &i.to_string(),
                    ShareClaim { wanted, held },
                    now,
                );
                allowance.grant(share, count as u32, now);
            }
        }
    }
    edges.iter().map(|(.., sent)| *sent as f64).collect()
}

#[test]
fn a_limit_holds_within_a_tenth_and_a_modest_edge_is_not_slowed() {
    for seed in 0..200 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (limit, others) =
            (*[50, 500, 20_000].choose(&mut rng).unwrap(), rng.random_range(1..8));
        let modest = limit as f64 / f64::from(others + 1) / 2.0;
        let greedy = (0..others).map(|_| limit as f64 * rng.random_range(1.0..5.0));
        let demands: Vec<f64> = std::iter::once(modest).chain(greedy).collect();
        let sent = sent(limit, &demands, &mut rng);
        let total = sent.iter().sum::<f64>() / 10.0 / limit as f64;
        assert!(
            (0.9..=1.1).contains(&total) && sent[0] >= modest * 9.0,
            "seed {seed}: {sent:?} under {limit}"
        );
    }
}
