//! `check_invariants` notices states that no command should lead to.

use tandem_core::failover::Failover;
use tandem_core::spec::Mode;
use tandem_core::state::{State, StoredState};

use crate::harness::*;

/// A state whose areas come from two control planes.
fn mixed(fleet_of: &State, failover: Failover) -> State {
    State::from(StoredState {
        epoch: fleet_of.epoch().clone(),
        revision: fleet_of.revision(),
        fleet: fleet_of.fleet().clone(),
        failover,
        ..StoredState::default()
    })
}

#[test]
#[should_panic(expected = "have different pairs")]
fn a_pair_without_failover_state_is_noticed() {
    mixed(&Harness::new().state, Failover::default()).check_invariants();
}

#[test]
#[should_panic(expected = "which is in maintenance")]
fn publishing_to_a_cluster_in_maintenance_is_noticed() {
    let mut harness = Harness::new();
    let before = harness.state.failover().clone();
    harness.run(maintenance("a", None, true, false)).unwrap();
    mixed(&harness.state, before).check_invariants();
}

#[test]
#[should_panic(expected = "is not on the open cluster")]
fn a_single_active_pair_that_publishes_to_both_clusters_is_noticed() {
    let mut single_active = fleet();
    single_active.pairs[0].mode = Mode::SingleActive;
    let to_both = Harness::new().state.failover().clone();
    mixed(&Harness::with(single_active).state, to_both).check_invariants();
}
