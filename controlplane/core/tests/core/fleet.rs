//! Applying a fleet file: its validation, its diff, pruning, and conflicts with live changes.

use tandem_core::base::{Refusal, limits};
use tandem_core::health::BrokerState::*;
use tandem_core::history::EventKind;
use tandem_core::spec::{
    ApplyOptions, ExchangeSpec, Failback, FleetSpec, Sealed, SplitBrain, Sync,
};
use tandem_core::state::Command;

use crate::harness::*;

const PRUNE: ApplyOptions = ApplyOptions { prune: true, overwrite: false };

fn set_route(name: &str, weight: u32) -> Command {
    Command::SetRoute {
        spec: route(name, weight),
        keep_vhost: false,
        keep_spread: false,
        as_move: false,
    }
}

fn diff(harness: &mut Harness, fleet: FleetSpec, options: ApplyOptions) -> Vec<String> {
    harness.apply_with(fleet, options).unwrap().changes.iter().map(ToString::to_string).collect()
}

#[test]
fn applying_again_or_applying_the_export_changes_nothing() {
    let mut harness = Harness::new();
    harness.run(set_route("live", 5)).unwrap();
    harness.run(set_route("orders", 7)).unwrap();
    let (revision, export) = (harness.state.revision(), harness.state.fleet().export());

    assert_eq!(diff(&mut harness, export.clone(), PRUNE), [""; 0]);
    assert_eq!(diff(&mut harness, export, PRUNE), [""; 0]);
    assert_eq!(harness.state.revision(), revision);
}

#[test]
fn the_diff_names_each_field_and_shows_no_password() {
    let (mut harness, mut fleet) = (Harness::new(), fleet());
    fleet.clusters[0].capacity.queues = Some(500);
    fleet.passwords.insert("a".into(), Sealed(vec![2]));
    fleet.pairs[0].failback = Failback::Never;

    let expected = [
        "changed cluster a (capacity.queues = 500; password: (old) -> (new))",
        "changed pair main (failback_after: 30s -> never)",
    ];
    assert_eq!(diff(&mut harness, fleet, PRUNE), expected);
}

#[test]
fn only_prune_removes_objects_and_only_those_that_a_file_created() {
    let (mut harness, mut fleet) = (Harness::new(), fleet());
    harness.run(set_route("live", 1)).unwrap();
    fleet.routes.clear();

    assert_eq!(diff(&mut harness, fleet.clone(), ApplyOptions::default()), [""; 0]);
    assert_eq!(diff(&mut harness, fleet, PRUNE), ["removed route orders"]);
    let refusal = harness.apply_with(FleetSpec::default(), PRUNE).unwrap_err();
    assert!(refusal.to_string().contains("route live, which no file made, uses it"), "{refusal}");

    harness.run(Command::DeleteRoute("live".into())).unwrap();
    assert_eq!(
        diff(&mut harness, FleetSpec::default(), PRUNE),
        ["removed pair main", "removed cluster a", "removed cluster b"]
    );
}

#[test]
fn a_file_does_not_undo_a_later_live_change() {
    let mut harness = Harness::new();
    harness.run(set_route("orders", 7)).unwrap();
    let mut without = fleet();
    without.routes.clear();

    assert!(
        matches!(harness.apply(fleet()), Err(Refusal::Conflict(problems)) if problems[0].field == "route[0]")
    );
    assert!(matches!(harness.apply_with(without, PRUNE), Err(Refusal::Conflict(_))));
    let overwrite = ApplyOptions { prune: false, overwrite: true };
    assert_eq!(
        diff(&mut harness, fleet(), overwrite),
        ["changed route orders (pairs: main=7 -> main=100)"]
    );
}

#[test]
fn a_file_may_change_a_route_again_once_it_has_matched_the_live_change() {
    let (mut harness, mut fleet) = (Harness::new(), fleet());
    harness.run(set_route("orders", 7)).unwrap();
    for weight in [7, 9] {
        fleet.routes[0] = route("orders", weight);
        harness.apply(fleet.clone()).unwrap();
    }
    assert_eq!(harness.state.fleet().routes()["orders"].spec, route("orders", 9));
}

#[test]
fn a_file_leaves_a_failover_maintenance_and_a_freeze_alone() {
    let (mut harness, mut fleet) = (Harness::new(), fleet());
    harness.observe("a", Blocked);
    harness.observe("a", Confirming);
    harness.run(maintenance("b", Some("b1"), true, false)).unwrap();
    harness.run(freeze(true)).unwrap();
    fleet.clusters.iter_mut().for_each(|cluster| cluster.username = "other".into());
    fleet.pairs[0].clusters.reverse();

    assert_eq!(diff(&mut harness, fleet, PRUNE).len(), 3);
    assert_eq!((harness.publishing().as_str(), harness.endpoints("dc1").as_str()), ("bb", "b2 b3"));
    assert!(harness.state.failover().freeze().is_some());
}

#[test]
fn a_pair_starts_with_one_cluster_and_gains_the_second() {
    let mut one_cluster = fleet();
    one_cluster.pairs[0].clusters.pop();
    let mut harness = Harness::with(one_cluster.clone());
    assert_eq!(harness.publishing(), "aa");
    assert_eq!(harness.state.obstacles(&harness.state.fleet().pairs()["main"]), ["no standby"]);

    harness.apply(fleet()).unwrap();
    harness.run_for(30.0);
    assert_eq!(harness.publishing(), "ab");

    harness.run(switch(Some("b"), false)).unwrap();
    assert!(matches!(harness.apply(one_cluster), Err(Refusal::Conflict(_))));
}

#[test]
fn pause_minority_draws_a_warning_on_few_or_an_even_number_of_brokers() {
    let is_warned = |brokers, policy| {
        let mut fleet = fleet();
        fleet.clusters[0] = cluster("a", "dc1", brokers);
        fleet.clusters[0].split_brain = policy;
        Harness::without_fleet()
            .apply(fleet)
            .unwrap()
            .warnings
            .iter()
            .any(|warning| warning.field == "cluster[0].split_brain")
    };
    assert_eq!(
        [1, 2, 3, 4, 5].map(|brokers| is_warned(brokers, SplitBrain::PauseMinority)),
        [true, true, false, true, false]
    );
    assert!(!is_warned(2, SplitBrain::Autoheal));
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
        let Err(Refusal::Invalid(problems)) = Harness::without_fleet().apply(fleet) else {
            panic!("{field} was accepted")
        };
        assert_eq!(problems[0].field, field, "{problems:?}");
        assert!(!format!("{problems:?}").contains("hunter2"));
    }
}

#[test]
fn a_declared_site_without_nodes_uses_the_other_sites_verdicts() {
    let mut fleet = fleet();
    fleet.sites.push("office".into());
    let mut harness = Harness::with(fleet);
    harness.observe("a", Stopped);
    assert_eq!(harness.pair_directions("office").publish.as_ref().unwrap().cluster.as_str(), "b");
}

#[test]
fn a_large_file_cannot_flush_the_history() {
    let mut fleet = fleet();
    fleet.routes.extend((0..1_000).map(|i| route(&format!("r{i}"), 1)));
    assert_eq!(
        Harness::with(fleet).event_messages(EventKind::Fleet).len(),
        limits::EVENTS_PER_APPLY + 1
    );
}

#[test]
fn a_file_that_would_end_a_failover_a_switch_or_maintenance_is_a_conflict() {
    let edited = |edit: fn(&mut FleetSpec)| {
        let mut fleet = fleet();
        edit(&mut fleet);
        fleet
    };
    let only_a = edited(|fleet| _ = fleet.pairs[0].clusters.pop());
    let single = edited(|fleet| fleet.pairs[0].mode = tandem_core::spec::Mode::SingleActive);
    let renamed = edited(|fleet| fleet.clusters[0].brokers[0].name = "new".into());
    let mut harness = Harness::new();
    harness.observe("a", Stopped);
    assert!(matches!(harness.apply(only_a), Err(Refusal::Conflict(_))));

    let cases = [
        (maintenance("a", None, true, false), &single),
        (switch(Some("b"), false), &single),
        (maintenance("a", Some("a1"), true, false), &renamed),
    ];
    for (command, file) in cases {
        let mut harness = Harness::new();
        harness.run(command).unwrap();
        assert!(matches!(harness.apply(file.clone()), Err(Refusal::Conflict(_))));
        Harness::new().apply(file.clone()).unwrap();
    }
}

#[test]
fn a_word_is_read_whatever_its_case_and_whatever_joins_its_parts() {
    for typed in ["pause-minority", "pause_minority", " Pause Minority "] {
        assert_eq!(typed.parse::<SplitBrain>(), Ok(SplitBrain::PauseMinority), "{typed:?}");
    }
    assert!("pauseminority".parse::<SplitBrain>().is_err());
    assert_eq!("Never".parse::<Failback>(), Ok(Failback::Never));
    // Plugins add exchange types, so an unknown one keeps its spelling.
    for (typed, stored) in [("Topic", "topic"), ("X_Random", "x-random"), (" x-Own ", "x-Own")] {
        let written = serde_json::json!({ "name": "x", "type": typed });
        assert_eq!(serde_json::from_value::<ExchangeSpec>(written).unwrap().kind, stored);
    }
}

#[test]
fn links_over_tls_draw_a_warning_if_they_are_given_no_ca() {
    let is_warned = |scheme: &str, options: &str| {
        let mut fleet = fleet();
        fleet.pairs[0].sync = Sync::Full;
        fleet.clusters[0].link_options = options.into();
        fleet.clusters[1].brokers[0].amqp = format!("{scheme}://b1");
        let outcome = Harness::without_fleet().apply(fleet).unwrap();
        outcome.warnings.iter().any(|warning| warning.message.contains("the links of a verify"))
    };
    assert!(is_warned("amqps", ""));
    assert!(!is_warned("amqps", "cacertfile=/ca.pem"));
    assert!(!is_warned("amqps", "verify=verify_none"));
    assert!(!is_warned("amqp", ""));
}
