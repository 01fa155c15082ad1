use tandem_core::command::Command;
use tandem_core::event::EventKind;
use tandem_core::overlay::{Evidence, Overlay};
use tandem_core::verdict::BrokerState::*;

use crate::world::*;

/// Where dc2-1 sends the publishers of dc1 and dc2, after looking at its own probes.
fn serves(overlay: &mut Overlay, world: &World, quorum: bool) -> String {
    overlay.update(
        &world.state,
        Evidence {
            observations: world.observations("dc2-1"),
            quorum,
            now: world.now,
            ..Default::default()
        },
    );
    let sites = ["dc1", "dc2"].map(|site| {
        let directions = overlay.directions(&world.state, "orders", site).unwrap();
        assert_eq!(
            directions.revision,
            world.state.directions("orders", site).unwrap().revision,
            "it is outside the version"
        );
        directions.legs[0].heading.publish.as_ref().map_or("-".into(), |to| to.cluster.to_string())
    });
    sites.concat()
}

#[test]
fn without_a_quorum_a_node_leaves_and_returns_on_its_own_evidence() {
    let (mut world, mut overlay) = (World::new(), Overlay::new("dc2-1".into()));
    world.committing = false;
    world.see("b", Blocked);
    assert_eq!(
        (serves(&mut overlay, &world, false).as_str(), world.publishing().as_str()),
        ("aa", "ab")
    );

    world.see("b", Confirming);
    assert_eq!(serves(&mut overlay, &world, false), "aa");
    world.pass(30.0);
    assert_eq!(serves(&mut overlay, &world, false), "ab");

    world.run(Command::Record(overlay.unrecorded().to_vec())).unwrap();
    let moves = world.messages(EventKind::Moved);
    assert_eq!(moves.len(), 2);
    assert_eq!(
        moves[0],
        "publishers of main in dc2 that ask dc2-1 moved from b to a, outside the log: b is blocked (memory alarm)"
    );
}

#[test]
fn the_log_takes_over_without_a_step_back() {
    let (mut world, mut overlay) = (World::new(), Overlay::new("dc2-1".into()));
    world.committing = false;
    world.see("a", Stopped);
    assert_eq!(serves(&mut overlay, &world, false), "bb");
    assert_eq!(serves(&mut overlay, &world, true), "bb");

    world.committing = true;
    world.tick();
    assert_eq!(serves(&mut overlay, &world, true), "bb");
    assert_eq!(overlay.directions(&world.state, "orders", "dc1").unwrap().overlay, None);
    assert_eq!(overlay.unrecorded().len(), 1);
}

#[test]
fn a_freeze_and_maintenance_bind_it_too() {
    for (order, expected) in [(freeze(true), "ab"), (maintenance("b", None, true, false), "aa")] {
        let (mut world, mut overlay) = (World::new(), Overlay::new("dc2-1".into()));
        world.run(order).unwrap();
        world.committing = false;
        world.see("a", Stopped);
        assert_eq!(serves(&mut overlay, &world, false), expected);
    }
}

#[test]
fn an_edge_of_a_lost_site_that_still_reaches_a_node_is_moved_but_the_log_is_not() {
    let (mut world, mut overlay) = (World::new(), Overlay::new("dc2-1".into()));
    world.reporting.retain(|(_, site)| *site == "dc2");
    world.see("a", Silent);
    world.pass(4.0);
    assert_eq!(
        (serves(&mut overlay, &world, true).as_str(), world.publishing().as_str()),
        ("bb", "ab")
    );
}
