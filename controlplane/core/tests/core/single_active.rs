use tandem_core::command::{Command, Refusal, SwitchOrder};
use tandem_core::fleet::{ApplyOptions, Mode};
use tandem_core::gate::LEASE;
use tandem_core::overlay::{Evidence, Overlay};
use tandem_core::time::Epoch;
use tandem_core::verdict::BrokerState::*;

use crate::world::*;

fn world() -> World {
    let mut fleet = fleet();
    fleet.pairs[0].mode = Mode::SingleActive;
    World::with(fleet)
}

#[test]
fn a_failure_opens_the_other_cluster_only_after_a_whole_lease() {
    let mut world = world();
    assert_eq!((world.publishing().as_str(), world.heading("dc2").fallback.len()), ("aa", 0));
    world.see("a", Stopped);
    world.pass(LEASE.as_secs_f64());
    assert_eq!((world.publishing().as_str(), world.state.leasable("main")), ("--", None));
    world.pass(0.5);
    assert_eq!(
        (world.publishing().as_str(), world.state.leasable("main")),
        ("bb", Some(&"b".into()))
    );
}

#[test]
fn one_sites_view_does_not_split_the_pair() {
    let mut world = world();
    world.see_from("dc2", "a", Silent);
    world.pass(10.0);
    assert_eq!(world.publishing(), "aa");
    let one_site = SwitchOrder {
        pair: "main".into(),
        site: Some("dc2".into()),
        to: Some("b".into()),
        force: true,
        old_side_fenced: false,
    };
    assert!(matches!(world.run(Command::Switch(one_site)), Err(Refusal::Unsafe(_))));
}

#[test]
fn a_planned_switch_waits_only_for_the_leases_and_can_be_taken_back() {
    let mut world = world();
    world.run(switch(Some("b"), false)).unwrap();
    world.pass(LEASE.as_secs_f64());
    assert_eq!((world.publishing().as_str(), world.consuming("dc2").as_str()), ("--", "a"));
    world.run(switch(None, false)).unwrap();
    assert_eq!(world.publishing(), "aa");

    world.run(switch(Some("b"), false)).unwrap();
    world.pass(LEASE.as_secs_f64());
    assert_eq!(world.publishing(), "--");
    world.pass(0.5);
    assert_eq!((world.publishing().as_str(), world.consuming("dc2").as_str()), ("bb", "ab"));
}

#[test]
fn a_node_without_a_quorum_opens_nothing() {
    let (mut world, mut overlay) = (world(), Overlay::new("dc2-1".into()));
    world.committing = false;
    world.see("a", Stopped);
    overlay.update(
        &world.state,
        Evidence { observations: world.observations("dc2-1"), ..Default::default() },
    );
    assert_eq!(overlay.directions(&world.state, "orders", "dc2").unwrap().overlay, None);
}

#[test]
fn after_a_recovery_it_waits_for_an_operator_and_then_a_lease_whichever_cluster_opens() {
    for (to, expected) in [("a", "aa"), ("b", "bb")] {
        let mut world = world();
        world.run(Command::BeginEpoch(Epoch { number: 2, id: "f".into() })).unwrap();
        world.run(switch(Some(to), false)).unwrap();
        world.pass(600.0);
        assert!(matches!(world.apply(fleet()), Err(Refusal::Conflict(_))));

        let (pair, to) = ("main".into(), Some(to.into()));
        let order = SwitchOrder { pair, site: None, to, force: false, old_side_fenced: true };
        world.run(Command::Switch(order)).unwrap();
        world.pass(LEASE.as_secs_f64());
        assert_eq!(world.publishing(), "--");
        world.pass(0.5);
        assert_eq!(world.publishing(), expected);
    }
}

#[test]
fn a_pair_under_a_new_name_waits_out_the_leases_of_the_old() {
    let mut world = world();
    let mut renamed = world.state.export();
    (renamed.pairs[0].name, renamed.routes[0].pairs) = ("new".into(), [("new".into(), 1)].into());
    world.apply_with(renamed, ApplyOptions { prune: true, overwrite: false }).unwrap();
    world.pass(LEASE.as_secs_f64());
    assert_eq!(world.publishing(), "--");
    world.pass(0.5);
    assert_eq!(world.publishing(), "aa");
}
