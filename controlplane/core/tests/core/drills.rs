//! Drills: their moves, their verdicts, what aborts them, and their schedules.

use std::time::Duration;

use tandem_core::command::{Command, Outcome, Refusal};
use tandem_core::drill::*;
use tandem_core::event::EventKind;
use tandem_core::fleet::{ApplyOptions, FleetSpec, Mode};
use tandem_core::load::{Load, shortfalls};
use tandem_core::time::Timestamp;
use tandem_core::verdict::BrokerState;

use crate::world::*;

fn take(world: &mut World, step: DrillStep) -> Result<Outcome, Refusal> {
    world.run(Command::Drill(DrillOrder { pair: "main".into(), step }))
}

fn start(world: &mut World, own_messages_only: bool) -> Result<u64, Refusal> {
    let terms = DrillTerms { own_messages_only, ..DrillTerms::default() };
    take(world, DrillStep::Start { terms, force: false }).map(|outcome| outcome.revision)
}

fn make_move(world: &mut World, id: u64, moves: u32) -> String {
    take(world, DrillStep::Move { id, moves }).unwrap();
    world.publishing()
}

fn finish(world: &mut World, id: u64, tallies: &[Tally]) -> String {
    let outcome = take(world, DrillStep::Finish { id, tallies: tallies.to_vec() }).unwrap();
    outcome.events[0].drill.as_ref().unwrap().failures.join("; ")
}

/// Runs it as the leader does, with brokers that confirm and deliver unless they are `mute`.
fn conduct(world: &mut World, id: u64, mute: &str) -> String {
    let drill = |world: &World| world.state.pairs["main"].drill.clone().unwrap();
    let mut conductor = Conductor::new(&drill(world), world.now);
    for number in 0.. {
        world.pass(0.1);
        for round in 0..drill(world).rounds.len() {
            let target = world.state.drill_target(&"main".into(), round);
            if let Some(target) = target.filter(|target| target.cluster.as_str() != mute) {
                conductor.confirmed(round, number, &target.cluster, world.now);
                conductor.delivered(round, number);
            }
        }
        match conductor.cue(&drill(world), world.now) {
            Cue::Wait => {}
            Cue::Move(moves) => _ = make_move(world, id, moves),
            Cue::GiveUp(cause) => _ = take(world, DrillStep::GiveUp { id, cause }).unwrap(),
            Cue::Stop => break,
        }
    }
    let tallies = conductor.tallies(&drill(world).rounds, world.now, &[]);
    finish(world, id, &tallies)
}

#[test]
fn each_site_goes_away_and_back_and_a_repeated_step_does_nothing() {
    let mut world = World::new();
    let before = world.state.pairs["main"].steering["dc1"].stable.clone();
    let id = start(&mut world, false).unwrap();
    let moves = [1, 1, 3, 2, 1, 3, 4, 5].map(|moves| make_move(&mut world, id, moves));
    assert_eq!(moves, ["bb", "bb", "bb", "ab", "ab", "aa", "ab", "ab"]);
    assert_eq!(world.state.pairs["main"].steering["dc1"].stable, before);
    assert!(world.messages(EventKind::Moved)[0].ends_with("and a drill has moved to it"));
    assert!(start(&mut world, false).unwrap_err().to_string().contains("one is running"));
}

#[test]
fn it_passes_with_the_routes_or_without_and_gives_up_on_a_cluster_that_does_not_confirm() {
    let mut world = World::new();
    let id = start(&mut world, true).unwrap();
    assert_eq!(conduct(&mut world, id, ""), "");
    assert_eq!(world.messages(EventKind::Moved).len(), 0);
    let id = start(&mut world, false).unwrap();
    assert_eq!(conduct(&mut world, id, ""), "");
    assert_eq!(world.messages(EventKind::Moved).len(), 4);
    let id = start(&mut world, false).unwrap();
    assert_eq!(conduct(&mut world, id, "b"), "aborted: b does not confirm its messages");
    assert_eq!(world.messages(EventKind::Moved).len(), 4);
}

#[test]
fn a_single_active_pair_is_drilled_through_its_gate() {
    let mut fleet = fleet();
    fleet.pairs[0].mode = Mode::SingleActive;
    let mut world = World::with(fleet);
    let id = start(&mut world, false).unwrap();
    assert_eq!(conduct(&mut world, id, ""), "");
    let switches = world.messages(EventKind::Switch);
    assert_eq!(switches.iter().filter(|message| message.ends_with("is read first")).count(), 2);
    assert_eq!(world.publishing(), "aa");

    let (id, began) = (start(&mut world, false).unwrap(), world.now);
    assert!(conduct(&mut world, id, "b").starts_with("aborted: publishing has stopped"));
    assert_eq!((world.now - began).as_secs(), 21);
    // The way back has a lease to wait out too.
    world.pass(4.0);
    assert_eq!(world.publishing(), "aa");
}

#[test]
fn each_thing_that_it_promises_can_fail_it() {
    let good = Tally { confirmed: 9, confirmed_away: 3, duplicated: 1, ..Tally::default() };
    for (tally, expected) in [
        (good.clone(), ""),
        (Tally { confirmed_away: 0, ..good.clone() }, "no traffic was seen on a"),
        (Tally { lost: 1, ..good.clone() }, "confirmed messages were lost"),
        (Tally { stranded: 1, ..good.clone() }, "confirmed messages are stranded"),
        (
            Tally { longest_gap: Duration::from_secs(2), ..good.clone() },
            "the gap was not under 2000 ms",
        ),
    ] {
        let mut world = World::new();
        let id = start(&mut world, false).unwrap();
        assert_eq!(finish(&mut world, id, &[good.clone(), tally]), expected);
    }
}

#[test]
fn a_fault_or_an_order_restores_the_traffic_in_its_own_entry_and_keeps_the_next_from_starting() {
    type Trouble = fn(&mut World);
    let cases: [(Trouble, &str, &str); 5] = [
        (|world| world.see("b", BrokerState::Blocked), "aa", "b is blocked"),
        (|world| world.see_from("dc1", "b", BrokerState::Silent), "ab", "b is down"),
        (|world| world.see("a1", BrokerState::Stopped), "ab", "a is degraded"),
        (|world| _ = world.run(freeze(true)), "ab", "automation is frozen"),
        (|world| _ = world.run(maintenance("b", None, true, false)), "aa", "b is in maintenance"),
    ];
    for (trouble, publishing, cause) in cases {
        let mut world = World::new();
        let id = start(&mut world, false).unwrap();
        assert_eq!(make_move(&mut world, id, 1), "bb");
        trouble(&mut world);
        assert_eq!(world.publishing(), publishing);
        assert_eq!(make_move(&mut world, id, 2), publishing);
        assert!(finish(&mut world, id, &[]).contains(cause));
        assert!(start(&mut world, true).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn a_file_leaves_a_drill_running_or_is_a_conflict() {
    let mut world = World::new();
    let id = start(&mut world, false).unwrap();
    make_move(&mut world, id, 1);
    world.apply(scheduled(60, &[])).unwrap();
    assert_eq!(world.publishing(), "bb");

    let prune = |overwrite| ApplyOptions { prune: true, overwrite };
    let refusal = world.apply_with(FleetSpec::default(), prune(false)).unwrap_err();
    assert!(refusal.to_string().contains("would abort the drill of main"), "{refusal}");
    let events = world.apply_with(FleetSpec::default(), prune(true)).unwrap().events;
    assert!(events.iter().any(|event| event.drill.as_ref().is_some_and(|report| report.id == id)));
}

fn scheduled(every: u64, blackout: &[&str]) -> FleetSpec {
    let mut fleet = fleet();
    fleet.pairs[0].drill.every = Some(Duration::from_secs(every));
    fleet.pairs[0].drill.blackout = blackout.iter().map(|text| text.parse().unwrap()).collect();
    fleet
}

#[test]
fn a_scheduled_drill_waits_for_its_time_and_is_put_off_by_a_fault() {
    let mut world = World::with(scheduled(86_400, &[]));
    let attempt = |world: &mut World, after: u64| {
        world.now += Duration::from_secs(after);
        let outcome = take(world, DrillStep::StartScheduled).unwrap();
        outcome.events.first().map(|event| event.message.clone()).unwrap_or_default()
    };
    assert_eq!(attempt(&mut world, 86_399), "");
    world.see("b", BrokerState::Blocked);
    assert!(attempt(&mut world, 1).starts_with("put off by 1h: main cannot be drilled"));
    world.see("b", BrokerState::Confirming);
    assert!(start(&mut world, true).unwrap_err().to_string().ends_with("have yet to return"));
    world.pass(30.0);
    assert_eq!(attempt(&mut world, 3_569), "");
    assert!(attempt(&mut world, 1).ends_with("which moves the routes: scheduled"));
}

#[test]
fn no_drill_starts_in_a_blackout_window_or_just_before_one() {
    let is_due = |window: &str, time: &str| {
        let at = humantime::parse_rfc3339(&format!("{time}:00Z")).unwrap();
        let at = at.duration_since(std::time::UNIX_EPOCH).unwrap().as_millis() as u64;
        World::with(scheduled(60, &[window])).state.drill_due(Timestamp(at)).is_some()
    };
    // 25 December 2026 is a Friday.
    for (window, barred, free) in [
        ("Mon-Fri 08:00-18:00", "2026-12-25T17:59", "2026-12-25T18:00"),
        ("Mon-Fri 08:00-18:00", "2026-12-25T07:59", "2026-12-26T12:00"),
        ("sat, SUN", "2026-12-27T23:59", "2026-12-28T00:00"),
        ("Fri-Mon", "2026-12-28T12:00", "2026-12-29T12:00"),
        ("Fri 22:00-06:00", "2026-12-26T05:59", "2026-12-25T05:00"),
        ("9:30-24:00", "2026-12-23T23:59", "2026-12-23T09:00"),
        ("2026-12-20..2027-01-03", "2027-01-03T23:59", "2027-01-04T00:00"),
        ("2026-12-25  12:00-13:00", "2026-12-25T12:30", "2026-12-26T12:30"),
    ] {
        assert_eq!((is_due(window, barred), is_due(window, free)), (false, true), "{window}");
    }
    for text in ["", "Monday", "08:00", "08:00-08:00", "8:60-9:00", "2027-01-03..2026-12-20"] {
        assert!(text.parse::<Blackout>().is_err(), "{text}");
    }

    let mut world = World::with(scheduled(60, &["Mon-Sun"]));
    assert!(start(&mut world, true).unwrap_err().to_string().contains("window Mon-Sun"));
    take(&mut world, DrillStep::Start { terms: DrillTerms::default(), force: true }).unwrap();
}

#[test]
fn a_cluster_needs_room_for_both_sites() {
    let mut b = cluster("b", "dc2", 1);
    let load =
        Load { messages_per_second: Some(600), queues: 9, connections: 5, spare_descriptors: None };
    assert_eq!(shortfalls(&b, load, load), []);
    (b.capacity.messages_per_second, b.capacity.queues) = (Some(1_000), Some(9));
    assert_eq!(
        shortfalls(&b, Load { spare_descriptors: Some(4), ..load }, load)
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>(),
        [
            "room for 1000 messages a second, and both sites' load needs 1200",
            "room for 4 file descriptors, and both sites' load needs 5"
        ]
    );
}
