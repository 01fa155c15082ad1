//! Operators' commands: switches, maintenance, freezes and retries.

use tandem_core::base::Refusal;
use tandem_core::health::BrokerState::*;
use tandem_core::history::EventKind;
use tandem_core::state::{Proposal, RequestId};

use crate::harness::*;

#[test]
fn a_switch_holds_until_it_is_ended_but_still_fails_over() {
    let mut harness = Harness::new();
    harness.run(switch(Some("b"), false)).unwrap();
    harness.run_for(600.0);
    assert_eq!(harness.publishing(), "bb");

    harness.observe("b", Blocked);
    assert_eq!(harness.publishing(), "aa");
    harness.observe("b", Confirming);
    harness.run_for(30.0);
    assert_eq!(harness.publishing(), "bb");

    harness.run(switch(None, false)).unwrap();
    assert_eq!(harness.publishing(), "ab");
}

#[test]
fn a_switch_to_a_worse_cluster_needs_force_and_then_holds() {
    for (brokers, state) in [("b", Blocked), ("b", Stopped), ("b1", Silent)] {
        let mut harness = Harness::new();
        harness.observe(brokers, state);
        assert!(
            matches!(harness.run(switch(Some("b"), false)), Err(Refusal::Unsafe(why)) if why.contains("--force"))
        );

        harness.run(switch(Some("b"), true)).unwrap();
        harness.run_for(60.0);
        assert_eq!(harness.publishing(), "bb");

        // The force was for that fault, not for the next one.
        harness.observe(brokers, Confirming);
        harness.observe("b", Blocked);
        assert_eq!(harness.publishing(), "aa");
    }
}

#[test]
fn maintenance_moves_publishers_and_leaves_consumers_to_drain() {
    let mut harness = Harness::new();
    harness.run(maintenance("a", None, true, false)).unwrap();
    assert_eq!((harness.publishing().as_str(), harness.consuming("dc1").as_str()), ("bb", "ab"));
    assert!(harness.pair_directions("dc1").fallback.is_empty());

    harness.observe("b", Blocked);
    assert_eq!(harness.publishing(), "bb");
    harness.observe("b", Confirming);

    harness.run(maintenance("a", None, false, false)).unwrap();
    harness.run_for(29.0);
    assert_eq!(harness.publishing(), "bb");
    harness.run_for(1.0);
    assert_eq!(harness.publishing(), "ab");
}

#[test]
fn maintenance_that_leaves_no_usable_cluster_needs_force() {
    let mut harness = Harness::new();
    harness.observe("b", Stopped);
    harness.run(maintenance("a", Some("a1"), true, false)).unwrap();
    harness.run(maintenance("a", Some("a2"), true, false)).unwrap();
    assert_eq!(harness.endpoints("dc1"), "a3");
    for last in [maintenance("a", Some("a3"), true, false), maintenance("a", None, true, false)] {
        assert!(
            matches!(harness.run(last), Err(Refusal::Unsafe(why)) if why.contains("no usable cluster"))
        );
    }

    harness.run(maintenance("a", None, true, true)).unwrap();
    harness.run(maintenance("b", None, true, true)).unwrap();
    assert_eq!(harness.publishing(), "--");
    harness.run(maintenance("a", None, false, false)).unwrap();
    assert_eq!(harness.publishing(), "aa");
}

#[test]
fn a_silent_broker_in_maintenance_no_longer_keeps_publishers_away() {
    let mut harness = Harness::new();
    harness.observe("a3", Silent);
    harness.run(maintenance("a", Some("a3"), true, false)).unwrap();
    harness.run_for(30.0);
    assert_eq!((harness.publishing().as_str(), harness.endpoints("dc1").as_str()), ("ab", "a1 a2"));
}

#[test]
fn a_freeze_stops_failovers_and_returns_and_records_why() {
    let mut harness = Harness::new();
    harness.run(freeze(true)).unwrap();
    harness.observe("a", Blocked);
    assert_eq!(harness.publishing(), "ab");
    assert!(
        harness.event_messages(EventKind::Held)[0]
            .ends_with("a is blocked (memory alarm), but automation is frozen")
    );

    harness.run(freeze(false)).unwrap();
    assert_eq!(harness.publishing(), "bb");

    harness.run(freeze(true)).unwrap();
    harness.observe("a", Confirming);
    harness.run_for(600.0);
    assert_eq!(harness.publishing(), "bb");
    harness.run(freeze(false)).unwrap();
    harness.tick();
    assert_eq!(harness.publishing(), "ab");
}

#[test]
fn a_retry_is_applied_once_even_after_a_later_change_or_with_a_condition() {
    let mut harness = Harness::new();
    let ticket = Some(RequestId { key: 7, fingerprint: 1 });
    let first = Proposal {
        request_id: ticket,
        if_revision: Some(harness.state.revision()),
        ..harness.proposal(switch(Some("b"), false))
    };
    let done = harness.propose(first.clone()).unwrap();
    harness.run(switch(None, false)).unwrap();

    let again = harness.propose(first.clone()).unwrap();
    assert_eq!(
        (again.repeated, again.revision, harness.publishing().as_str()),
        (true, done.revision, "ab")
    );

    let other =
        Proposal { request_id: Some(RequestId { key: 7, fingerprint: 2 }), ..first.clone() };
    assert!(matches!(harness.propose(other), Err(Refusal::Invalid(_))));
    assert!(matches!(
        harness.propose(Proposal { request_id: None, ..first }),
        Err(Refusal::Stale { .. })
    ));
}
