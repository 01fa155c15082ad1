//! The phases of a move, and what each waits for.

use std::time::Duration;

use serde_json::json;
use tandem_core::apps::Wish;
use tandem_core::command::{Command, Outcome, Refusal};
use tandem_core::moves::*;
use tandem_core::topology::{Client, Key, Kind, Objects, Survey};

use crate::apps::*;
use crate::world::*;

fn start(world: &mut World, route: &str, to: &str, force: bool) -> Result<Outcome, Refusal> {
    world.run(Command::Move(MoveOrder::Start {
        route: route.into(),
        from: None,
        to: to.into(),
        force,
        loads: loads(0, 0),
    }))
}

fn with_sales(rate: u64) -> World {
    let mut world = company();
    world.grant(Wish { pair: Some("main".into()), ..wish("sales", rate) }, loads(0, 0)).unwrap();
    world.issue("sales", 1, None).unwrap();
    world
}

/// Each pair's weight, and a star where its brokers let the key publish.
fn stand(world: &World) -> String {
    let legs = world.state.directions("sales", "dc1").unwrap().legs.into_iter().map(|leg| {
        let mut held = Objects::new();
        world.settle(leg.pair.as_str(), &mut held);
        format!(
            "{}={}{}",
            leg.pair,
            leg.weight,
            if rights(&held, "write") == "^$" { "" } else { "*" }
        )
    });
    legs.collect::<Vec<_>>().join(" ")
}

fn finish(world: &mut World) -> Vec<String> {
    let mut stands = Vec::new();
    while world.state.moves.contains_key("sales") {
        world.advance("sales");
        stands.push(stand(world));
    }
    stands
}

#[test]
fn consumers_come_before_publishers_and_the_fence_before_the_end() {
    let mut world = with_sales(1);
    start(&mut world, "sales", "spare", false).unwrap();
    let first = world.state.moves["sales"].since;
    let expected = [
        "main=100*",
        "main=100* spare=0*",
        "main=0* spare=100*",
        "main=0 spare=100*",
        "main=0 spare=100*",
        "spare=100*",
    ];
    assert_eq!(finish(&mut world), expected);

    // A former leader's word on an earlier phase counts for nothing.
    start(&mut world, "sales", "main", false).unwrap();
    world.run(Command::Move(MoveOrder::Advance(vec![("sales".into(), first, None)]))).unwrap();
    assert_eq!(world.state.moves["sales"].phase, Phase::Checking);
}

#[test]
fn a_cancelled_move_drains_the_new_pair_if_publishers_had_gone_there() {
    for phases in 0..6 {
        let mut world = with_sales(1);
        start(&mut world, "sales", "spare", false).unwrap();
        (0..phases).for_each(|_| world.advance("sales"));
        world.run(Command::Move(MoveOrder::Cancel("sales".into()))).unwrap();
        let way_back = finish(&mut world);
        assert_eq!(
            way_back.iter().any(|stand| stand == "main=100* spare=0"),
            phases >= 3,
            "{way_back:?}"
        );
        assert_eq!(stand(&world), "main=100*");
    }
}

#[test]
fn a_move_or_a_drain_needs_room_unless_forced() {
    let mut world = with_sales(600);
    assert!(
        start(&mut world, "sales", "spare", false).unwrap_err().to_string().contains("no room")
    );
    let drain = |force| {
        Command::Move(MoveOrder::Drain { pair: "main".into(), to: None, force, loads: loads(0, 0) })
    };
    assert!(world.run(drain(false)).is_err() && world.state.moves.is_empty());
    world.run(drain(true)).unwrap();
    assert_eq!(world.state.moves.len(), 2);
    assert!(
        world.grant(Wish { pair: Some("main".into()), ..wish("late", 1) }, loads(0, 0)).is_err()
    );
}

#[test]
fn the_old_queues_must_be_counted_empty_and_stay_unfed() {
    let mut world = with_sales(1);
    start(&mut world, "sales", "spare", false).unwrap();
    let (errand, mut quiet) = (world.state.errand(&"sales".into()).unwrap(), Quiet::default());
    let mut is_done = |seconds, messages, published| {
        let queue = |name: &str, messages| QueueUse { name: name.into(), messages, published };
        let usage = |messages| Usage {
            queues: vec![queue("sales.q", messages), queue("other", Some(9))],
            ..Usage::default()
        };
        errand
            .backlog(&[usage(Some(0)), usage(messages)], &mut quiet, Duration::from_secs(seconds))
            .is_none()
    };
    let early =
        [(0, Some(1), 1), (20, None, 1), (40, Some(0), 1), (60, Some(0), 2), (70, Some(0), 2)];
    assert!(
        !early
            .into_iter()
            .any(|(seconds, messages, published)| is_done(seconds, messages, published))
    );
    assert!(is_done(71, Some(0), 2));
}

#[test]
fn old_statistics_are_not_quiet_and_none_need_force() {
    let mut world = with_sales(1);
    start(&mut world, "sales", "spare", false).unwrap();
    let (errand, mut quiet) = (world.state.errand(&"sales".into()).unwrap(), Quiet::default());
    let is_done = [0, 29, 30, 60, 89, 90].map(|seconds| {
        let usage = Usage { has_statistics: true, refresh: Some(seconds / 30), ..Usage::default() };
        errand.backlog(&[usage], &mut quiet, Duration::from_secs(seconds)).is_none()
    });
    assert_eq!(is_done, [false, false, false, false, false, true]);

    let unnamed = Client { vhost: "/".into(), user: "app".into(), ..Client::default() };
    let waits_for = errand.stragglers(&[Usage { clients: vec![unnamed], ..Usage::default() }]);
    assert!(waits_for.unwrap().contains("unknown whether the clients of app would follow"));
}

#[test]
fn a_client_that_has_just_connected_is_waited_for_but_not_every_later_one() {
    let mut world = with_sales(1);
    start(&mut world, "sales", "spare", false).unwrap();
    let (errand, mut unlisted) = (world.state.errand(&"sales".into()).unwrap(), None);
    let waits = [("first", None), ("first", None), ("first", Some("app")), ("later", None)].map(
        |(connection, name)| {
            let client = Client {
                connection: connection.into(),
                name: name.map(Into::into),
                ..Client::default()
            };
            let usage = Usage { clients: vec![client], has_statistics: true, ..Usage::default() };
            errand.unlisted(&[usage], &mut unlisted).is_some()
        },
    );
    assert_eq!(waits, [true, true, false, false]);
}

#[test]
fn a_vhosts_fence_spares_tandem_and_is_lifted_on_the_way_back() {
    let (mut world, mut survey) = (company(), Survey::default());
    for user in ["legacy", "tandem", "tandem.link"] {
        survey.objects.insert(Key::new(Kind::Permission, "/", user), json!({ "write": "^a|b$" }));
    }
    start(&mut world, "orders", "spare", false).unwrap();
    let (errand, a) =
        (world.state.errand(&"orders".into()).unwrap(), world.state.clusters["a"].clone());
    let [step] = &errand.fence(&a, &survey.objects)[..] else { panic!("one user is fenced") };
    survey.objects.insert(step.key.clone(), step.settings.clone().unwrap());
    assert!(step.key.name == "legacy" && errand.fence(&a, &survey.objects).is_empty());
    let lifted = errand.prepare(None, &a, &survey).into_iter().find(|one| one.key == step.key);
    assert_eq!(lifted.unwrap().settings, Some(json!({ "write": "^a|b$" })));
}
