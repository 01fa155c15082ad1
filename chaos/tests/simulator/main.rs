//! The real core and the real edge logic, under virtual time. A seed reproduces a run.
//!
//! Raft is modelled, not run: there is one log, which a node with a majority appends to and the
//! others learn late. `SEEDS=N` runs that many seeds, and `SEED=N` that one.
#![allow(clippy::unwrap_used)]

mod checks;
mod limits;
mod sim;

use sim::{Sabotage, Sim};

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

#[test]
fn the_promises_hold_and_everything_converges() {
    let seeds = variable("SEED").map_or(0..variable("SEEDS").unwrap_or(200), |seed| seed..seed + 1);
    let threads = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| {
        for first in 0..threads {
            let seeds = seeds.clone().skip(first).step_by(threads);
            scope.spawn(|| {
                for seed in seeds {
                    assert_eq!(Sim::new(seed, Sabotage::None).run().err(), None, "SEED={seed}");
                }
            });
        }
    });
}

#[test]
fn a_seed_reproduces_its_run() {
    let [first, again, other] = [7, 7, 8].map(|seed| Sim::new(seed, Sabotage::None).run().unwrap());
    assert!(first == again && first != other);
}

#[test]
fn a_short_lease_wait_and_a_missing_version_check_are_caught() {
    for (sabotage, expected) in
        [(Sabotage::LeaseWait, "both clusters"), (Sabotage::VersionCheck, "lower version")]
    {
        let broken = (0..200).find_map(|seed| Sim::new(seed, sabotage).run().err());
        assert!(
            broken.as_ref().is_some_and(|broken| broken.contains(expected)),
            "{sabotage:?}: {broken:?}"
        );
    }
}
