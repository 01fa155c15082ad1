use tandem_core::command::{Command, Refusal};
use tandem_core::event::EventKind;
use tandem_core::fleet::{ApplyOptions, Failback, FleetSpec, Sealed, SplitBrain};
use tandem_core::limits;
use tandem_core::verdict::BrokerState::*;

use crate::world::*;

const PRUNE: ApplyOptions = ApplyOptions { prune: true, overwrite: false };

fn set_route(name: &str, weight: u32) -> Command {
    Command::SetRoute {
        spec: route(name, weight),
        keep_vhost: false,
        keep_spread: false,
        as_move: false,
    }
}

fn diff(world: &mut World, fleet: FleetSpec, options: ApplyOptions) -> Vec<String> {
    world.apply_with(fleet, options).unwrap().changes.iter().map(ToString::to_string).collect()
}

#[test]
fn applying_again_or_applying_the_export_changes_nothing() {
    let mut world = World::new();
    world.run(set_route("live", 5)).unwrap();
    world.run(set_route("orders", 7)).unwrap();
    let (revision, export) = (world.state.revision, world.state.export());

    assert_eq!(diff(&mut world, export.clone(), PRUNE), [""; 0]);
    assert_eq!(diff(&mut world, export, PRUNE), [""; 0]);
    assert_eq!(world.state.revision, revision);
}

#[test]
fn the_diff_names_each_field_and_shows_no_password() {
    let (mut world, mut fleet) = (World::new(), fleet());
    fleet.clusters[0].capacity.queues = Some(500);
    fleet.passwords.insert("a".into(), Sealed(vec![2]));
    fleet.pairs[0].failback = Failback::Never;

    let expected = [
        "changed cluster a (capacity.queues = 500; password: (old) -> (new))",
        "changed pair main (failback_after: 30s -> never)",
    ];
    assert_eq!(diff(&mut world, fleet, PRUNE), expected);
}

#[test]
fn only_prune_removes_and_only_what_a_file_made() {
    let (mut world, mut fleet) = (World::new(), fleet());
    world.run(set_route("live", 1)).unwrap();
    fleet.routes.clear();

    assert_eq!(diff(&mut world, fleet.clone(), ApplyOptions::default()), [""; 0]);
    assert_eq!(diff(&mut world, fleet, PRUNE), ["removed route orders"]);
    let refusal = world.apply_with(FleetSpec::default(), PRUNE).unwrap_err();
    assert!(refusal.to_string().contains("route live, which no file made, uses it"), "{refusal}");

    world.run(Command::DeleteRoute("live".into())).unwrap();
    assert_eq!(
        diff(&mut world, FleetSpec::default(), PRUNE),
        ["removed pair main", "removed cluster a", "removed cluster b"]
    );
}

#[test]
fn a_file_does_not_undo_a_later_live_change() {
    let mut world = World::new();
    world.run(set_route("orders", 7)).unwrap();
    let mut without = fleet();
    without.routes.clear();

    assert!(
        matches!(world.apply(fleet()), Err(Refusal::Conflict(problems)) if problems[0].field == "route[0]")
    );
    assert!(matches!(world.apply_with(without, PRUNE), Err(Refusal::Conflict(_))));
    let overwrite = ApplyOptions { prune: false, overwrite: true };
    assert_eq!(
        diff(&mut world, fleet(), overwrite),
        ["changed route orders (pairs: main=7 -> main=100)"]
    );
}

#[test]
fn once_a_file_agrees_with_a_live_change_it_may_change_it() {
    let (mut world, mut fleet) = (World::new(), fleet());
    world.run(set_route("orders", 7)).unwrap();
    for weight in [7, 9] {
        fleet.routes[0] = route("orders", weight);
        world.apply(fleet.clone()).unwrap();
    }
    assert_eq!(world.state.routes["orders"].spec, route("orders", 9));
}

#[test]
fn a_file_leaves_a_failover_maintenance_and_a_freeze_alone() {
    let (mut world, mut fleet) = (World::new(), fleet());
    world.see("a", Blocked);
    world.see("a", Confirming);
    world.run(maintenance("b", Some("b1"), true, false)).unwrap();
    world.run(freeze(true)).unwrap();
    fleet.clusters.iter_mut().for_each(|cluster| cluster.username = "other".into());
    fleet.pairs[0].clusters.reverse();

    assert_eq!(diff(&mut world, fleet, PRUNE).len(), 3);
    assert_eq!((world.publishing().as_str(), world.endpoints("dc1").as_str()), ("bb", "b2 b3"));
    assert!(world.state.freeze.is_some());
}

#[test]
fn a_pair_starts_with_one_cluster_and_gains_the_second() {
    let mut lone = fleet();
    lone.pairs[0].clusters.pop();
    let mut world = World::with(lone.clone());
    assert_eq!(world.publishing(), "aa");
    assert_eq!(world.state.obstacles(&world.state.pairs["main"]), ["no standby"]);

    world.apply(fleet()).unwrap();
    world.pass(30.0);
    assert_eq!(world.publishing(), "ab");

    world.run(switch(Some("b"), false)).unwrap();
    assert!(matches!(world.apply(lone), Err(Refusal::Conflict(_))));
}

#[test]
fn pause_minority_draws_a_warning_on_few_or_an_even_number_of_brokers() {
    let warned = |brokers, policy| {
        let mut fleet = fleet();
        fleet.clusters[0] = cluster("a", "dc1", brokers);
        fleet.clusters[0].split_brain = policy;
        World::empty()
            .apply(fleet)
            .unwrap()
            .warnings
            .iter()
            .any(|warning| warning.field == "cluster[0].split_brain")
    };
    assert_eq!(
        [1, 2, 3, 4, 5].map(|brokers| warned(brokers, SplitBrain::PauseMinority)),
        [true, true, false, true, false]
    );
    assert!(!warned(2, SplitBrain::Autoheal));
}

#[test]
fn each_mistake_names_its_field() {
    type Mistake = fn(&mut FleetSpec);
    let cases: [(&str, Mistake); 15] = [
        ("cluster[1].site", |fleet| fleet.clusters[1].site = "dc9".into()),
        ("cluster[1].site", |fleet| fleet.clusters[1].site = "dc3".into()),
        ("cluster[1].name", |fleet| fleet.clusters[1].name = "a".into()),
        ("cluster[0].name", |fleet| fleet.clusters[0].name = "x".repeat(256).into()),
        ("cluster[0].password", |fleet| fleet.passwords.clear()),
        ("cluster[0].brokers", |fleet| fleet.clusters[0].brokers.clear()),
        ("cluster[0].brokers", |fleet| {
            fleet.clusters[0] = cluster("a", "dc1", limits::BROKERS + 1)
        }),
        ("cluster[0].brokers[1].amqp", |fleet| {
            fleet.clusters[0].brokers[1].amqp = "amqp://u:hunter2@h".into()
        }),
        ("cluster[0].brokers[1].amqp", |fleet| {
            fleet.clusters[0].brokers[1].amqp = "amqp://a1:5672".into()
        }),
        ("cluster[0].brokers[2].management", |fleet| {
            fleet.clusters[0].brokers[2].management = "h:15672".into()
        }),
        ("pair[0].clusters", |fleet| fleet.pairs[0].clusters[1] = "c".into()),
        ("pair[0].clusters", |fleet| fleet.clusters[1].site = "dc1".into()),
        ("route[0].name", |fleet| fleet.routes[0].name = "a\nb".into()),
        ("route[0].pairs", |fleet| fleet.routes[0] = route("orders", 0)),
        ("route[0].pairs", |fleet| fleet.pairs[0].name = "other".into()),
    ];
    for (field, mistake) in cases {
        let mut fleet = fleet();
        mistake(&mut fleet);
        let Err(Refusal::Invalid(problems)) = World::empty().apply(fleet) else {
            panic!("{field} was accepted")
        };
        assert_eq!(problems[0].field, field, "{problems:?}");
        assert!(!format!("{problems:?}").contains("hunter2"));
    }
}

#[test]
fn a_declared_site_shares_the_others_verdicts() {
    let mut fleet = fleet();
    fleet.sites.push("office".into());
    let mut world = World::with(fleet);
    world.see("a", Stopped);
    assert_eq!(world.heading("office").publish.as_ref().unwrap().cluster.as_str(), "b");
}

#[test]
fn a_large_file_cannot_flush_the_history() {
    let mut fleet = fleet();
    fleet.routes.extend((0..1_000).map(|i| route(&format!("r{i}"), 1)));
    assert_eq!(World::with(fleet).messages(EventKind::Fleet).len(), limits::EVENTS_PER_APPLY + 1);
}

#[test]
fn a_file_that_would_end_a_failover_or_an_order_is_a_conflict() {
    let edited = |edit: fn(&mut FleetSpec)| {
        let mut fleet = fleet();
        edit(&mut fleet);
        fleet
    };
    let only_a = edited(|fleet| _ = fleet.pairs[0].clusters.pop());
    let single = edited(|fleet| fleet.pairs[0].mode = tandem_core::fleet::Mode::SingleActive);
    let renamed = edited(|fleet| fleet.clusters[0].brokers[0].name = "new".into());
    let mut world = World::new();
    world.see("a", Stopped);
    assert!(matches!(world.apply(only_a), Err(Refusal::Conflict(_))));

    let orders = [
        (maintenance("a", None, true, false), &single),
        (switch(Some("b"), false), &single),
        (maintenance("a", Some("a1"), true, false), &renamed),
    ];
    for (order, file) in orders {
        let mut world = World::new();
        world.run(order).unwrap();
        assert!(matches!(world.apply(file.clone()), Err(Refusal::Conflict(_))));
        World::new().apply(file.clone()).unwrap();
    }
}
