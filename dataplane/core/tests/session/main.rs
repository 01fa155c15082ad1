//! The decoder under any bytes, and a session between a model client and model brokers.
//!
//! Time is virtual and a seed reproduces a run. `SEEDS=N` runs that many seeds, and `SEED=N` that
//! one, with a trace.
#![allow(clippy::unwrap_used)]

mod broker;
mod client;
mod consumers;
mod decoder;
mod held;
mod inner;
mod logins;
mod methods;
mod misses;
mod no_ack;
mod no_loss;
mod overload;
mod promises;
mod script;
mod single_active;
mod streams;
mod temporary;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::SeedableRng;
use rand::rngs::StdRng;

/// Which promise was broken, if any.
type Verdict = Result<(), String>;

fn ensure(holds: bool, broken: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(broken()) }
}

#[allow(clippy::disallowed_methods, reason = "it only chooses the seeds")]
fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

fn for_seeds(usual: u64, run: impl Fn(StdRng) -> Verdict) {
    let all = 0..variable("SEEDS").unwrap_or(usual);
    let failure = |seed| {
        let verdict = catch_unwind(AssertUnwindSafe(|| run(StdRng::seed_from_u64(seed))));
        let broken = verdict.unwrap_or_else(|_| Err("a panic".into())).err()?;
        Some(format!("SEED={seed}: {broken}"))
    };
    let seeds = variable("SEED").map_or(all, |seed| seed..seed + 1);
    let failures: Vec<String> = seeds.filter_map(failure).take(10).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
