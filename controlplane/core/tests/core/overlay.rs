//! The overlay: directions that a node serves from its own observations, outside the log.

use tandem_core::health::BrokerState::*;
use tandem_core::history::EventKind;
use tandem_core::planning::{LocalEvidence, Overlay};
use tandem_core::state::Command;

use crate::harness::*;

/// Updates the overlay from dc2-1's own probes, and returns where it sends dc1's and dc2's publishers.
fn served_targets(overlay: &mut Overlay, harness: &Harness, quorum: bool) -> String {
    overlay.update(
        &harness.state,
        LocalEvidence {
            observations: harness.observations("dc2-1"),
            has_quorum: quorum,
            now: harness.now,
            ..Default::default()
        },
    );
    let sites = ["dc1", "dc2"].map(|site| {
        let directions = overlay.directions(&harness.state, "orders", site).unwrap();
        assert_eq!(
            directions.revision,
            harness.state.directions("orders", site).unwrap().revision,
            "the overlay must not change the revision"
        );
        directions.pairs[0]
            .directions
            .publish
            .as_ref()
            .map_or("-".into(), |to| to.cluster.to_string())
    });
    sites.concat()
}

#[test]
fn without_a_quorum_a_node_fails_over_and_back_on_its_own_observations() {
    let (mut harness, mut overlay) = (Harness::new(), Overlay::new("dc2-1".into()));
    harness.has_leader = false;
    harness.observe("b", Blocked);
    assert_eq!(
        (served_targets(&mut overlay, &harness, false).as_str(), harness.publishing().as_str()),
        ("aa", "ab")
    );

    harness.observe("b", Confirming);
    assert_eq!(served_targets(&mut overlay, &harness, false), "aa");
    harness.run_for(30.0);
    assert_eq!(served_targets(&mut overlay, &harness, false), "ab");

    harness.run(Command::RecordEvents(overlay.unrecorded_events().to_vec())).unwrap();
    let moves = harness.event_messages(EventKind::Moved);
    assert_eq!(moves.len(), 2);
    assert_eq!(
        moves[0],
        "publishers of main in dc2 that ask dc2-1 moved from b to a, outside the log: b is blocked (memory alarm)"
    );
}

#[test]
fn publishers_do_not_move_back_when_the_log_takes_over_from_the_overlay() {
    let (mut harness, mut overlay) = (Harness::new(), Overlay::new("dc2-1".into()));
    harness.has_leader = false;
    harness.observe("a", Stopped);
    assert_eq!(served_targets(&mut overlay, &harness, false), "bb");
    assert_eq!(served_targets(&mut overlay, &harness, true), "bb");

    harness.has_leader = true;
    harness.tick();
    assert_eq!(served_targets(&mut overlay, &harness, true), "bb");
    assert_eq!(overlay.directions(&harness.state, "orders", "dc1").unwrap().overlay, None);
    assert_eq!(overlay.unrecorded_events().len(), 1);
}

#[test]
fn the_overlay_obeys_a_freeze_and_maintenance() {
    for (command, expected) in [(freeze(true), "ab"), (maintenance("b", None, true, false), "aa")] {
        let (mut harness, mut overlay) = (Harness::new(), Overlay::new("dc2-1".into()));
        harness.run(command).unwrap();
        harness.has_leader = false;
        harness.observe("a", Stopped);
        assert_eq!(served_targets(&mut overlay, &harness, false), expected);
    }
}

#[test]
fn the_overlay_moves_the_edges_of_a_site_without_nodes_and_leaves_the_log_unchanged() {
    let (mut harness, mut overlay) = (Harness::new(), Overlay::new("dc2-1".into()));
    harness.reporting_nodes.retain(|(_, site)| *site == "dc2");
    harness.observe("a", Silent);
    harness.run_for(4.0);
    assert_eq!(
        (served_targets(&mut overlay, &harness, true).as_str(), harness.publishing().as_str()),
        ("bb", "ab")
    );
}
