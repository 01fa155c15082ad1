//! Tests of the frame decoder on arbitrary bytes, and of a session between a model client and model
//! brokers.
//!
//! Time is virtual, and a seed reproduces a run. Set `SEEDS=N` to run N seeds, or `SEED=N` to run seed N
//! with a trace.
#![allow(clippy::unwrap_used)]

mod broker;
mod client;
mod consumers;
mod decoder;
mod held;
mod logins;
mod methods;
mod no_ack;
mod no_loss;
mod overload;
mod promises;
mod protection;
mod script;
mod short_lived;
mod simulation;
mod single_active;
mod site_copies;
mod streams;
mod temporary;
mod unqueued;

use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::SeedableRng;
use rand::rngs::StdRng;

/// The result of a check. An error says which promise was broken.
type CheckResult = Result<(), String>;

fn ensure(holds: bool, broken: impl FnOnce() -> String) -> CheckResult {
    if holds { Ok(()) } else { Err(broken()) }
}

#[allow(clippy::disallowed_methods, reason = "it only chooses the seeds")]
fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

fn for_seeds(usual: u64, run: impl Fn(StdRng) -> CheckResult) {
    let all = 0..variable("SEEDS").unwrap_or(usual);
    let failure = |seed| {
        let result = catch_unwind(AssertUnwindSafe(|| run(StdRng::seed_from_u64(seed))));
        let broken = result.unwrap_or_else(|_| Err("a panic".into())).err()?;
        Some(format!("SEED={seed}: {broken}"))
    };
    let seeds = variable("SEED").map_or(all, |seed| seed..seed + 1);
    let failures: Vec<String> = seeds.filter_map(failure).take(10).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
