//! Single-active pairs, in which only one cluster at a time may be published to.

use tandem_core::base::{Epoch, Refusal};
use tandem_core::failover::{LEASE_DURATION, SwitchCommand};
use tandem_core::health::BrokerState::*;
use tandem_core::planning::{LocalEvidence, Overlay};
use tandem_core::spec::{ApplyOptions, Mode};
use tandem_core::state::Command;

use crate::harness::*;

fn single_active_pair() -> Harness {
    let mut fleet = fleet();
    fleet.pairs[0].mode = Mode::SingleActive;
    Harness::with(fleet)
}

#[test]
fn a_failure_opens_the_other_cluster_only_after_a_whole_lease() {
    let mut harness = single_active_pair();
    assert_eq!(
        (harness.publishing().as_str(), harness.pair_directions("dc2").fallback.len()),
        ("aa", 0)
    );
    harness.observe("a", Stopped);
    harness.run_for(LEASE_DURATION.as_secs_f64());
    assert_eq!(
        (harness.publishing().as_str(), harness.state.failover().leasable_cluster("main")),
        ("--", None)
    );
    harness.run_for(0.5);
    assert_eq!(
        (harness.publishing().as_str(), harness.state.failover().leasable_cluster("main")),
        ("bb", Some(&"b".into()))
    );
}

#[test]
fn one_sites_view_does_not_split_the_pair() {
    let mut harness = single_active_pair();
    harness.observe_from("dc2", "a", Silent);
    harness.run_for(10.0);
    assert_eq!(harness.publishing(), "aa");
    let one_site = SwitchCommand {
        pair: "main".into(),
        site: Some("dc2".into()),
        to: Some("b".into()),
        force: true,
        old_side_fenced: false,
    };
    assert!(matches!(harness.run(Command::Switch(one_site)), Err(Refusal::Unsafe(_))));
}

#[test]
fn a_planned_switch_waits_only_for_the_leases_and_can_be_taken_back() {
    let mut harness = single_active_pair();
    harness.run(switch(Some("b"), false)).unwrap();
    harness.run_for(LEASE_DURATION.as_secs_f64());
    assert_eq!((harness.publishing().as_str(), harness.consuming("dc2").as_str()), ("--", "a"));
    harness.run(switch(None, false)).unwrap();
    assert_eq!(harness.publishing(), "aa");

    harness.run(switch(Some("b"), false)).unwrap();
    harness.run_for(LEASE_DURATION.as_secs_f64());
    assert_eq!(harness.publishing(), "--");
    harness.run_for(0.5);
    assert_eq!((harness.publishing().as_str(), harness.consuming("dc2").as_str()), ("bb", "ab"));
}

#[test]
fn a_node_without_a_quorum_opens_nothing() {
    let (mut harness, mut overlay) = (single_active_pair(), Overlay::new("dc2-1".into()));
    harness.has_leader = false;
    harness.observe("a", Stopped);
    overlay.update(
        &harness.state,
        LocalEvidence { observations: harness.observations("dc2-1"), ..Default::default() },
    );
    assert_eq!(overlay.directions(&harness.state, "orders", "dc2").unwrap().overlay, None);
}

#[test]
fn after_a_recovery_either_cluster_opens_only_after_an_operator_confirms_and_a_lease_expires() {
    for (to, expected) in [("a", "aa"), ("b", "bb")] {
        let mut harness = single_active_pair();
        harness.run(Command::BeginEpoch(Epoch { number: 2, id: "f".into() })).unwrap();
        harness.run(switch(Some(to), false)).unwrap();
        harness.run_for(600.0);
        assert!(matches!(harness.apply(fleet()), Err(Refusal::Conflict(_))));

        let (pair, to) = ("main".into(), Some(to.into()));
        let command = SwitchCommand { pair, site: None, to, force: false, old_side_fenced: true };
        harness.run(Command::Switch(command)).unwrap();
        harness.run_for(LEASE_DURATION.as_secs_f64());
        assert_eq!(harness.publishing(), "--");
        harness.run_for(0.5);
        assert_eq!(harness.publishing(), expected);
    }
}

#[test]
fn a_pair_under_a_new_name_waits_out_the_leases_of_the_old() {
    let mut harness = single_active_pair();
    let mut renamed = harness.state.fleet().export();
    (renamed.pairs[0].name, renamed.routes[0].pairs) = ("new".into(), [("new".into(), 1)].into());
    harness.apply_with(renamed, ApplyOptions { prune: true, overwrite: false }).unwrap();
    harness.run_for(LEASE_DURATION.as_secs_f64());
    assert_eq!(harness.publishing(), "--");
    harness.run_for(0.5);
    assert_eq!(harness.publishing(), "aa");
}
