use tandem_core::access::{Role, TokenSpec};
use tandem_core::command::{Command, Proposal, Refusal};
use tandem_core::event::EventKind;
use tandem_core::receipts::Ticket;
use tandem_core::verdict::BrokerState::*;

use crate::world::*;

#[test]
fn a_switch_holds_until_it_is_ended_but_still_fails_over() {
    let mut world = World::new();
    world.run(switch(Some("b"), false)).unwrap();
    world.pass(600.0);
    assert_eq!(world.publishing(), "bb");

    world.see("b", Blocked);
    assert_eq!(world.publishing(), "aa");
    world.see("b", Confirming);
    world.pass(30.0);
    assert_eq!(world.publishing(), "bb");

    world.run(switch(None, false)).unwrap();
    assert_eq!(world.publishing(), "ab");
}

#[test]
fn a_switch_to_a_worse_cluster_needs_force_and_then_holds() {
    for (brokers, state) in [("b", Blocked), ("b", Stopped), ("b1", Silent)] {
        let mut world = World::new();
        world.see(brokers, state);
        assert!(
            matches!(world.run(switch(Some("b"), false)), Err(Refusal::Unsafe(why)) if why.contains("--force"))
        );

        world.run(switch(Some("b"), true)).unwrap();
        world.pass(60.0);
        assert_eq!(world.publishing(), "bb");

        // The force was for that fault, not for the next one.
        world.see(brokers, Confirming);
        world.see("b", Blocked);
        assert_eq!(world.publishing(), "aa");
    }
}

#[test]
fn maintenance_moves_publishers_and_leaves_consumers_to_drain() {
    let mut world = World::new();
    world.run(maintenance("a", None, true, false)).unwrap();
    assert_eq!((world.publishing().as_str(), world.consuming("dc1").as_str()), ("bb", "ab"));
    assert!(world.heading("dc1").fallback.is_empty());

    world.see("b", Blocked);
    assert_eq!(world.publishing(), "bb");
    world.see("b", Confirming);

    world.run(maintenance("a", None, false, false)).unwrap();
    world.pass(29.0);
    assert_eq!(world.publishing(), "bb");
    world.pass(1.0);
    assert_eq!(world.publishing(), "ab");
}

#[test]
fn maintenance_that_leaves_no_usable_cluster_needs_force() {
    let mut world = World::new();
    world.see("b", Stopped);
    world.run(maintenance("a", Some("a1"), true, false)).unwrap();
    world.run(maintenance("a", Some("a2"), true, false)).unwrap();
    assert_eq!(world.endpoints("dc1"), "a3");
    for last in [maintenance("a", Some("a3"), true, false), maintenance("a", None, true, false)] {
        assert!(
            matches!(world.run(last), Err(Refusal::Unsafe(why)) if why.contains("no usable cluster"))
        );
    }

    world.run(maintenance("a", None, true, true)).unwrap();
    world.run(maintenance("b", None, true, true)).unwrap();
    assert_eq!(world.publishing(), "--");
    world.run(maintenance("a", None, false, false)).unwrap();
    assert_eq!(world.publishing(), "aa");
}

#[test]
fn a_silent_broker_in_maintenance_no_longer_keeps_publishers_away() {
    let mut world = World::new();
    world.see("a3", Silent);
    world.run(maintenance("a", Some("a3"), true, false)).unwrap();
    world.pass(30.0);
    assert_eq!((world.publishing().as_str(), world.endpoints("dc1").as_str()), ("ab", "a1 a2"));
}

#[test]
fn a_freeze_stops_failovers_and_returns_and_says_so() {
    let mut world = World::new();
    world.run(freeze(true)).unwrap();
    world.see("a", Blocked);
    assert_eq!(world.publishing(), "ab");
    assert!(
        world.messages(EventKind::Held)[0]
            .ends_with("a is blocked (memory alarm), but automation is frozen")
    );

    world.run(freeze(false)).unwrap();
    assert_eq!(world.publishing(), "bb");

    world.run(freeze(true)).unwrap();
    world.see("a", Confirming);
    world.pass(600.0);
    assert_eq!(world.publishing(), "bb");
    world.run(freeze(false)).unwrap();
    world.tick();
    assert_eq!(world.publishing(), "ab");
}

#[test]
fn a_retry_is_applied_once_even_after_a_later_change_or_with_a_condition() {
    let mut world = World::new();
    let ticket = Some(Ticket { key: 7, fingerprint: 1 });
    let first = Proposal {
        ticket,
        if_revision: Some(world.state.revision),
        ..world.proposal(switch(Some("b"), false))
    };
    let done = world.propose(first.clone()).unwrap();
    world.run(switch(None, false)).unwrap();

    let again = world.propose(first.clone()).unwrap();
    assert_eq!(
        (again.repeated, again.revision, world.publishing().as_str()),
        (true, done.revision, "ab")
    );

    let other = Proposal { ticket: Some(Ticket { key: 7, fingerprint: 2 }), ..first.clone() };
    assert!(matches!(world.propose(other), Err(Refusal::Invalid(_))));
    assert!(matches!(
        world.propose(Proposal { ticket: None, ..first }),
        Err(Refusal::Stale { .. })
    ));
}

#[test]
fn the_last_admin_token_cannot_be_revoked() {
    let mut world = World::empty();
    assert!(matches!(world.run(Command::RevokeToken("admin".into())), Err(Refusal::Unsafe(_))));
    world
        .run(Command::CreateToken(TokenSpec {
            name: "next".into(),
            applications: vec![],
            role: Role::Admin,
            hash: [1; 32],
        }))
        .unwrap();
    world.run(Command::RevokeToken("admin".into())).unwrap();
    assert_eq!(world.state.tokens.len(), 1);
}
