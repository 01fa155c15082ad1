//! Admission: the checks that refuse a command before it is proposed.

use tandem_core::apps::{AccessSpec, AppCommand};
use tandem_core::fleet::MovePhase;
use tandem_core::health::BrokerState;
use tandem_core::spec::{ApplyOptions, FleetSpec, RouteSpec};
use tandem_core::state::Command;

use crate::apps::*;
use crate::harness::*;

const OVERWRITE: ApplyOptions = ApplyOptions { prune: false, overwrite: true };

fn set_route(spec: RouteSpec) -> Command {
    Command::SetRoute { spec, keep_vhost: false, keep_spread: false, as_move: false }
}

fn route_on(pairs: &[&str]) -> RouteSpec {
    RouteSpec {
        pairs: pairs.iter().map(|pair| ((*pair).into(), 1)).collect(),
        ..route("orders", 1)
    }
}

fn refusal(harness: &mut Harness, command: Command) -> String {
    harness.admit(command).unwrap_err().to_string()
}

#[test]
fn a_vhost_gets_other_pairs_only_by_a_move() {
    for pairs in [&["spare"][..], &["main", "spare"]] {
        let mut harness = two_pairs();
        let file = FleetSpec { routes: vec![route_on(pairs)], ..harness.state.fleet().export() };
        assert!(
            refusal(&mut harness, Command::Apply(file, OVERWRITE))
                .contains("`tandem route move orders")
        );
        harness.admit(set_route(route_on(pairs))).unwrap();
        assert_eq!(harness.state.fleet().routes()["orders"].spec, route("orders", 100));
        assert_eq!(
            (
                harness.state.fleet().moves()["orders"].phase,
                &harness.state.fleet().moves()["orders"].goal
            ),
            (MovePhase::Checking, &route_on(pairs).pairs)
        );
    }
}

#[test]
fn renaming_a_route_cannot_put_its_vhost_on_another_pair() {
    let (mut harness, prune) = (two_pairs(), ApplyOptions { prune: true, overwrite: true });
    let renamed = |pair: &str| FleetSpec {
        routes: vec![RouteSpec { name: "new".into(), ..route_on(&[pair]) }],
        ..two_pairs().state.fleet().export()
    };
    assert!(
        refusal(&mut harness, Command::Apply(renamed("spare"), prune))
            .contains("route move orders")
    );
    harness.admit(Command::Apply(renamed("main"), prune)).unwrap();
}

#[test]
fn an_entry_from_the_first_release_still_changes_a_vhosts_pair_without_a_move() {
    let mut harness = two_pairs();
    harness.run(set_route(route_on(&["spare"]))).unwrap();
    assert_eq!(harness.state.fleet().routes()["orders"].spec, route_on(&["spare"]));
}

#[test]
fn a_route_keeps_its_vhost_and_a_pair_its_live_clusters_but_may_be_renamed() {
    let mut harness = two_pairs();
    let elsewhere = RouteSpec { vhost: "other".into(), ..route("orders", 100) };
    let file = FleetSpec { routes: vec![elsewhere.clone()], ..harness.state.fleet().export() };
    for command in [set_route(elsewhere), Command::Apply(file, OVERWRITE)] {
        assert!(refusal(&mut harness, command).contains(r#"the messages of orders are in "/""#));
    }

    let mut file = harness.state.fleet().export();
    (file.pairs[0].name, file.routes) = ("renamed".into(), vec![route_on(&["renamed"])]);
    harness
        .admit(Command::Apply(file.clone(), ApplyOptions { prune: true, overwrite: false }))
        .unwrap();
    assert!(harness.state.fleet().cleanups().is_empty());

    file.pairs[0].clusters.pop();
    let halved = || Command::Apply(file.clone(), ApplyOptions::default());
    assert!(refusal(&mut harness, halved()).contains("would leave the messages on b unread"));
    harness.run(freeze(true)).unwrap();
    harness.observe("b", BrokerState::Stopped);
    harness.admit(halved()).unwrap();
}

#[test]
fn a_pair_has_at_most_a_thousand_vhosts() {
    let mut harness = two_pairs();
    let in_vhost = |i: usize| RouteSpec { vhost: i.to_string(), ..route(&format!("r{i}"), 1) };
    let file = |count: usize| FleetSpec {
        routes: (0..count).map(in_vhost).collect(),
        ..FleetSpec::default()
    };
    let too_many = refusal(&mut harness, Command::Apply(file(1_000), OVERWRITE));
    assert!(too_many.starts_with("main would have 1001 vhosts; the limit is 1000"), "{too_many}");
    harness.admit(Command::Apply(file(999), OVERWRITE)).unwrap();
    assert!(refusal(&mut harness, set_route(in_vhost(999))).contains("1001 vhosts"));
    harness.admit(set_route(RouteSpec { name: "again".into(), ..in_vhost(5) })).unwrap();

    // A vhost also counts if only the declared topology names it.
    let mut harness = two_pairs();
    let mut declaring = FleetSpec { pairs: harness.state.fleet().export().pairs, ..file(998) };
    let queue = serde_json::from_str(r#"{ "vhost": "declared", "name": "q" }"#).unwrap();
    std::sync::Arc::make_mut(&mut declaring.pairs[0].topology).queues.push(queue);
    harness.admit(Command::Apply(declaring, OVERWRITE)).unwrap();
    assert!(refusal(&mut harness, set_route(in_vhost(999))).contains("1001 vhosts"));
}

#[test]
fn a_grant_is_refused_only_if_its_permission_cannot_be_made_to_fit() {
    let mut harness = two_pairs();
    let request = |queues: Vec<String>| {
        Command::Apps(AppCommand::RequestAccess(AccessSpec { queues, ..access_spec("sales", 1) }))
    };
    let similar_names: Vec<String> =
        (0..50).map(|i| format!("orders.europe.invoices.{i:03}")).collect();
    harness.admit(request(similar_names.clone())).unwrap();
    let random_names = (1..=50_u128)
        .map(|i| format!("{:032x}", i.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)));
    assert!(
        refusal(&mut harness, request(random_names.collect())).contains("RabbitMQ accepts 1024")
    );

    harness
        .grant_access(
            AccessSpec {
                queues: similar_names,
                pair: Some("main".into()),
                ..access_spec("sales", 1)
            },
            loads(0, 0),
        )
        .unwrap();
    harness.issue_key("sales", 1, None).unwrap();
    let mut objects = Default::default();
    harness.reconcile_logins("main", &mut objects);
    assert!(
        permission_patterns(&objects, "read").len() < 200,
        "{}",
        permission_patterns(&objects, "read")
    );
    assert!(
        tandem_core::planning::LoginPlanner::new(&harness.state)
            .plan(&"main".into(), &"a".into(), &objects)
            .steps
            .is_empty()
    );
}
