//! What is refused before it is proposed.

use tandem_core::apps::{AppOrder, Wish};
use tandem_core::command::Command;
use tandem_core::fleet::{ApplyOptions, FleetSpec, RouteSpec};
use tandem_core::moves::Phase;
use tandem_core::verdict::BrokerState;

use crate::apps::*;
use crate::world::*;

const OVERWRITE: ApplyOptions = ApplyOptions { prune: false, overwrite: true };

fn set(spec: RouteSpec) -> Command {
    Command::SetRoute { spec, keep_vhost: false, keep_spread: false, as_move: false }
}

fn on(pairs: &[&str]) -> RouteSpec {
    RouteSpec {
        pairs: pairs.iter().map(|pair| ((*pair).into(), 1)).collect(),
        ..route("orders", 1)
    }
}

fn refusal(world: &mut World, command: Command) -> String {
    world.admit(command).unwrap_err().to_string()
}

#[test]
fn a_vhost_gets_other_pairs_only_by_a_move() {
    for pairs in [&["spare"][..], &["main", "spare"]] {
        let mut world = company();
        let file = FleetSpec { routes: vec![on(pairs)], ..world.state.export() };
        assert!(
            refusal(&mut world, Command::Apply(file, OVERWRITE))
                .contains("`tandem route move orders")
        );
        world.admit(set(on(pairs))).unwrap();
        assert_eq!(world.state.routes["orders"].spec, route("orders", 100));
        assert_eq!(
            (world.state.moves["orders"].phase, &world.state.moves["orders"].goal),
            (Phase::Checking, &on(pairs).pairs)
        );
    }
}

#[test]
fn a_new_name_does_not_take_a_vhost_from_its_messages() {
    let (mut world, prune) = (company(), ApplyOptions { prune: true, overwrite: true });
    let renamed = |pair: &str| FleetSpec {
        routes: vec![RouteSpec { name: "new".into(), ..on(&[pair]) }],
        ..company().state.export()
    };
    assert!(
        refusal(&mut world, Command::Apply(renamed("spare"), prune)).contains("route move orders")
    );
    world.admit(Command::Apply(renamed("main"), prune)).unwrap();
}

#[test]
fn an_entry_of_the_first_release_still_takes_a_vhost_elsewhere_at_once() {
    let mut world = company();
    world.run(set(on(&["spare"]))).unwrap();
    assert_eq!(world.state.routes["orders"].spec, on(&["spare"]));
}

#[test]
fn a_route_keeps_its_vhost_and_a_pair_its_live_clusters_but_may_be_renamed() {
    let mut world = company();
    let elsewhere = RouteSpec { vhost: "other".into(), ..route("orders", 100) };
    let file = FleetSpec { routes: vec![elsewhere.clone()], ..world.state.export() };
    for command in [set(elsewhere), Command::Apply(file, OVERWRITE)] {
        assert!(refusal(&mut world, command).contains(r#"the messages of orders are in "/""#));
    }

    let mut file = world.state.export();
    (file.pairs[0].name, file.routes) = ("renamed".into(), vec![on(&["renamed"])]);
    world
        .admit(Command::Apply(file.clone(), ApplyOptions { prune: true, overwrite: false }))
        .unwrap();
    assert!(world.state.cleanups.is_empty());

    file.pairs[0].clusters.pop();
    let halved = || Command::Apply(file.clone(), ApplyOptions::default());
    assert!(refusal(&mut world, halved()).contains("would leave the messages on b unread"));
    world.run(freeze(true)).unwrap();
    world.see("b", BrokerState::Stopped);
    world.admit(halved()).unwrap();
}

#[test]
fn a_pair_has_at_most_a_thousand_vhosts() {
    let mut world = company();
    let in_vhost = |i: usize| RouteSpec { vhost: i.to_string(), ..route(&format!("r{i}"), 1) };
    let file = |count: usize| FleetSpec {
        routes: (0..count).map(in_vhost).collect(),
        ..FleetSpec::default()
    };
    let too_many = refusal(&mut world, Command::Apply(file(1_000), OVERWRITE));
    assert!(too_many.starts_with("main would have 1001 vhosts; the limit is 1000"), "{too_many}");
    world.admit(Command::Apply(file(999), OVERWRITE)).unwrap();
    assert!(refusal(&mut world, set(in_vhost(999))).contains("1001 vhosts"));
    world.admit(set(RouteSpec { name: "again".into(), ..in_vhost(5) })).unwrap();

    // One that only the declared topology names counts too.
    let mut world = company();
    let mut declaring = FleetSpec { pairs: world.state.export().pairs, ..file(998) };
    let queue = serde_json::from_str(r#"{ "vhost": "declared", "name": "q" }"#).unwrap();
    std::sync::Arc::make_mut(&mut declaring.pairs[0].topology).queues.push(queue);
    world.admit(Command::Apply(declaring, OVERWRITE)).unwrap();
    assert!(refusal(&mut world, set(in_vhost(999))).contains("1001 vhosts"));
}

#[test]
fn a_grant_is_refused_only_if_its_permission_cannot_be_made_to_fit() {
    let mut world = company();
    let ask =
        |queues: Vec<String>| Command::Apps(AppOrder::Ask(Wish { queues, ..wish("sales", 1) }));
    let alike: Vec<String> = (0..50).map(|i| format!("orders.europe.invoices.{i:03}")).collect();
    world.admit(ask(alike.clone())).unwrap();
    let unlike = (1..=50_u128)
        .map(|i| format!("{:032x}", i.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)));
    assert!(refusal(&mut world, ask(unlike.collect())).contains("RabbitMQ accepts 1024"));

    world
        .grant(Wish { queues: alike, pair: Some("main".into()), ..wish("sales", 1) }, loads(0, 0))
        .unwrap();
    world.issue("sales", 1, None).unwrap();
    let mut held = Default::default();
    world.settle("main", &mut held);
    assert!(rights(&held, "read").len() < 200, "{}", rights(&held, "read"));
    assert!(world.state.login_plan(&"main".into(), &"a".into(), &held).steps.is_empty());
}
