//! The phases of a move, and what each waits for.

use std::time::Duration;

use serde_json::json;
use tandem_core::apps::AccessSpec;
use tandem_core::base::Refusal;
use tandem_core::fleet::{MoveCommand, MovePhase};
use tandem_core::moves::{QueueUse, QuietPeriod, Usage};
use tandem_core::objects::{Key, Kind, Objects};
use tandem_core::state::{Command, Outcome};
use tandem_core::topology::{ClientConnection, Survey};

use crate::apps::*;
use crate::harness::*;

fn start(harness: &mut Harness, route: &str, to: &str, force: bool) -> Result<Outcome, Refusal> {
    harness.run(Command::Move(MoveCommand::Start {
        route: route.into(),
        from: None,
        to: to.into(),
        force,
        loads: loads(0, 0),
    }))
}

fn with_sales_topic(rate: u64) -> Harness {
    let mut harness = two_pairs();
    harness
        .grant_access(
            AccessSpec { pair: Some("main".into()), ..access_spec("sales", rate) },
            loads(0, 0),
        )
        .unwrap();
    harness.issue_key("sales", 1, None).unwrap();
    harness
}

/// Returns each pair's weight, with a star if the pair's brokers let the key publish.
fn placement(harness: &Harness) -> String {
    let pairs =
        harness.state.directions("sales", "dc1").unwrap().pairs.into_iter().map(|weighted| {
            let mut objects = Objects::new();
            harness.reconcile_logins(weighted.pair.as_str(), &mut objects);
            format!(
                "{}={}{}",
                weighted.pair,
                weighted.weight,
                if permission_patterns(&objects, "write") == "^$" { "" } else { "*" }
            )
        });
    pairs.collect::<Vec<_>>().join(" ")
}

/// Advances the move to its end, and returns the placement after each phase.
fn finish(harness: &mut Harness) -> Vec<String> {
    let mut placements = Vec::new();
    while harness.state.fleet().moves().contains_key("sales") {
        harness.advance_move("sales");
        placements.push(placement(harness));
    }
    placements
}

#[test]
fn a_move_attaches_consumers_then_shifts_publishers_then_fences_the_old_pair() {
    let mut harness = with_sales_topic(1);
    start(&mut harness, "sales", "spare", false).unwrap();
    let first = harness.state.fleet().moves()["sales"].since;
    let expected = [
        "main=100*",
        "main=100* spare=0*",
        "main=0* spare=100*",
        "main=0 spare=100*",
        "main=0 spare=100*",
        "spare=100*",
    ];
    assert_eq!(finish(&mut harness), expected);

    // A former leader's command to end an earlier phase is ignored.
    start(&mut harness, "sales", "main", false).unwrap();
    harness.run(Command::Move(MoveCommand::Advance(vec![("sales".into(), first, None)]))).unwrap();
    assert_eq!(harness.state.fleet().moves()["sales"].phase, MovePhase::Checking);
}

#[test]
fn a_cancelled_move_drains_the_new_pair_if_publishers_had_gone_there() {
    for phases in 0..6 {
        let mut harness = with_sales_topic(1);
        start(&mut harness, "sales", "spare", false).unwrap();
        (0..phases).for_each(|_| harness.advance_move("sales"));
        harness.run(Command::Move(MoveCommand::Cancel("sales".into()))).unwrap();
        let way_back = finish(&mut harness);
        assert_eq!(
            way_back.iter().any(|placement| placement == "main=100* spare=0"),
            phases >= 3,
            "{way_back:?}"
        );
        assert_eq!(placement(&harness), "main=100*");
    }
}

#[test]
fn a_move_or_a_drain_needs_room_unless_forced() {
    let mut harness = with_sales_topic(600);
    assert!(
        start(&mut harness, "sales", "spare", false).unwrap_err().to_string().contains("no room")
    );
    let drain = |force| {
        Command::Move(MoveCommand::Drain {
            pair: "main".into(),
            to: None,
            force,
            loads: loads(0, 0),
        })
    };
    assert!(harness.run(drain(false)).is_err() && harness.state.fleet().moves().is_empty());
    harness.run(drain(true)).unwrap();
    assert_eq!(harness.state.fleet().moves().len(), 2);
    assert!(
        harness
            .grant_access(
                AccessSpec { pair: Some("main".into()), ..access_spec("late", 1) },
                loads(0, 0)
            )
            .is_err()
    );
}

#[test]
fn a_drain_ends_only_when_the_old_queues_are_empty_and_get_no_new_publishes() {
    let mut harness = with_sales_topic(1);
    start(&mut harness, "sales", "spare", false).unwrap();
    let (snapshot, mut quiet) = (
        tandem_core::moves::MoveSnapshot::new(&harness.state, &"sales".into()).unwrap(),
        QuietPeriod::default(),
    );
    let mut is_done = |seconds, messages, published| {
        let queue = |name: &str, messages| QueueUse { name: name.into(), messages, published };
        let usage = |messages| Usage {
            queues: vec![queue("sales.q", messages), queue("other", Some(9))],
            ..Usage::default()
        };
        snapshot
            .wait_for_drain(
                &[usage(Some(0)), usage(messages)],
                &mut quiet,
                Duration::from_secs(seconds),
            )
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
fn stale_statistics_do_not_end_a_drain_and_missing_statistics_block_the_move() {
    let mut harness = with_sales_topic(1);
    start(&mut harness, "sales", "spare", false).unwrap();
    let (snapshot, mut quiet) = (
        tandem_core::moves::MoveSnapshot::new(&harness.state, &"sales".into()).unwrap(),
        QuietPeriod::default(),
    );
    let is_done = [0, 29, 30, 60, 89, 90].map(|seconds| {
        let usage = Usage { has_statistics: true, refresh: Some(seconds / 30), ..Usage::default() };
        snapshot.wait_for_drain(&[usage], &mut quiet, Duration::from_secs(seconds)).is_none()
    });
    assert_eq!(is_done, [false, false, false, false, false, true]);

    let unnamed =
        ClientConnection { vhost: "/".into(), user: "app".into(), ..ClientConnection::default() };
    let waits_for =
        snapshot.wait_for_direct_clients(&[Usage { clients: vec![unnamed], ..Usage::default() }]);
    assert!(waits_for.unwrap().contains("unknown whether the clients of app would follow"));
}

#[test]
fn a_client_that_has_just_connected_is_waited_for_but_not_every_later_one() {
    let mut harness = with_sales_topic(1);
    start(&mut harness, "sales", "spare", false).unwrap();
    let (snapshot, mut unlisted) =
        (tandem_core::moves::MoveSnapshot::new(&harness.state, &"sales".into()).unwrap(), None);
    let waits = [("first", None), ("first", None), ("first", Some("app")), ("later", None)].map(
        |(connection, name)| {
            let client = ClientConnection {
                connection: connection.into(),
                name: name.map(Into::into),
                ..ClientConnection::default()
            };
            let usage = Usage { clients: vec![client], has_statistics: true, ..Usage::default() };
            snapshot.wait_for_client_names(&[usage], &mut unlisted).is_some()
        },
    );
    assert_eq!(waits, [true, true, false, false]);
}

#[test]
fn fencing_a_vhost_skips_tandems_users_and_is_undone_when_the_route_moves_back() {
    let (mut harness, mut survey) = (two_pairs(), Survey::default());
    for user in ["legacy", "tandem", "tandem.link"] {
        survey.objects.insert(Key::new(Kind::Permission, "/", user), json!({ "write": "^a|b$" }));
    }
    start(&mut harness, "orders", "spare", false).unwrap();
    let (snapshot, a) = (
        tandem_core::moves::MoveSnapshot::new(&harness.state, &"orders".into()).unwrap(),
        harness.state.fleet().clusters()["a"].clone(),
    );
    let [step] = &snapshot.fence_steps(&a, &survey.objects)[..] else {
        panic!("one user is fenced")
    };
    survey.objects.insert(step.key.clone(), step.settings.clone().unwrap());
    assert!(step.key.name == "legacy" && snapshot.fence_steps(&a, &survey.objects).is_empty());
    let lifted =
        snapshot.prepare_steps(None, &a, &survey).into_iter().find(|other| other.key == step.key);
    assert_eq!(lifted.unwrap().settings, Some(json!({ "write": "^a|b$" })));
}
