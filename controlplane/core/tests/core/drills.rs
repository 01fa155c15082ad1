//! Drills: how they move traffic, when they pass, what aborts them, and their schedules.

use std::time::Duration;

use tandem_core::base::{Refusal, Timestamp};
use tandem_core::failover::{DrillCommand, DrillStep};
use tandem_core::health::{BrokerState, Load, shortfalls};
use tandem_core::history::{EventKind, RoundCounts};
use tandem_core::planning::{DrillAction, DrillTracker};
use tandem_core::spec::{ApplyOptions, Blackout, DrillOptions, FleetSpec, Mode};
use tandem_core::state::{Command, Outcome};

use crate::harness::*;

fn run_step(harness: &mut Harness, step: DrillStep) -> Result<Outcome, Refusal> {
    harness.run(Command::Drill(DrillCommand { pair: "main".into(), step }))
}

fn start(harness: &mut Harness, own_messages_only: bool) -> Result<u64, Refusal> {
    let terms = DrillOptions { own_messages_only, ..DrillOptions::default() };
    run_step(harness, DrillStep::Start { options: terms, force: false })
        .map(|outcome| outcome.revision)
}

fn make_move(harness: &mut Harness, id: u64, moves: u32) -> String {
    run_step(harness, DrillStep::Move { id, moves }).unwrap();
    harness.publishing()
}

fn finish(harness: &mut Harness, id: u64, tallies: &[RoundCounts]) -> String {
    let outcome = run_step(harness, DrillStep::Finish { id, counts: tallies.to_vec() }).unwrap();
    outcome.events[0].drill.as_ref().unwrap().failures.join("; ")
}

/// Runs the drill as the leader does, and returns its failures. Every cluster except `silent_cluster`
/// confirms and delivers the drill's messages.
fn run_drill(harness: &mut Harness, id: u64, silent_cluster: &str) -> String {
    let drill = |harness: &Harness| harness.state.failover().pairs()["main"].drill.clone().unwrap();
    let mut tracker = DrillTracker::new(&drill(harness), harness.now);
    for number in 0.. {
        harness.run_for(0.1);
        for round in 0..drill(harness).rounds.len() {
            let target =
                harness.state.failover().drill_target(harness.state.fleet(), &"main".into(), round);
            if let Some(target) = target.filter(|target| target.cluster.as_str() != silent_cluster)
            {
                tracker.record_confirm(round, number, &target.cluster, harness.now);
                tracker.record_delivery(round, number);
            }
        }
        match tracker.next_action(&drill(harness), harness.now) {
            DrillAction::Wait => {}
            DrillAction::Move(moves) => _ = make_move(harness, id, moves),
            DrillAction::GiveUp(cause) => {
                _ = run_step(harness, DrillStep::GiveUp { id, cause }).unwrap()
            }
            DrillAction::Stop => break,
        }
    }
    let tallies = tracker.round_counts(&drill(harness).rounds, harness.now, &[]);
    finish(harness, id, &tallies)
}

#[test]
fn each_site_goes_away_and_back_and_a_repeated_step_does_nothing() {
    let mut harness = Harness::new();
    let before = harness.state.failover().pairs()["main"].sites["dc1"].stable.clone();
    let id = start(&mut harness, false).unwrap();
    let moves = [1, 1, 3, 2, 1, 3, 4, 5].map(|moves| make_move(&mut harness, id, moves));
    assert_eq!(moves, ["bb", "bb", "bb", "ab", "ab", "aa", "ab", "ab"]);
    assert_eq!(harness.state.failover().pairs()["main"].sites["dc1"].stable, before);
    assert!(harness.event_messages(EventKind::Moved)[0].ends_with("and a drill has moved to it"));
    assert!(start(&mut harness, false).unwrap_err().to_string().contains("one is running"));
}

#[test]
fn a_drill_passes_with_or_without_moving_routes_and_aborts_if_a_cluster_does_not_confirm() {
    let mut harness = Harness::new();
    let id = start(&mut harness, true).unwrap();
    assert_eq!(run_drill(&mut harness, id, ""), "");
    assert_eq!(harness.event_messages(EventKind::Moved).len(), 0);
    let id = start(&mut harness, false).unwrap();
    assert_eq!(run_drill(&mut harness, id, ""), "");
    assert_eq!(harness.event_messages(EventKind::Moved).len(), 4);
    let id = start(&mut harness, false).unwrap();
    assert_eq!(run_drill(&mut harness, id, "b"), "aborted: b does not confirm its messages");
    assert_eq!(harness.event_messages(EventKind::Moved).len(), 4);
}

#[test]
fn a_drill_of_a_single_active_pair_uses_switchovers() {
    let mut fleet = fleet();
    fleet.pairs[0].mode = Mode::SingleActive;
    let mut harness = Harness::with(fleet);
    let id = start(&mut harness, false).unwrap();
    assert_eq!(run_drill(&mut harness, id, ""), "");
    let switches = harness.event_messages(EventKind::Switch);
    assert_eq!(switches.iter().filter(|message| message.ends_with("is read first")).count(), 2);
    assert_eq!(harness.publishing(), "aa");

    let (id, began) = (start(&mut harness, false).unwrap(), harness.now);
    assert!(run_drill(&mut harness, id, "b").starts_with("aborted: publishing has stopped"));
    assert_eq!((harness.now - began).as_secs(), 21);
    // The switch back must also wait for a lease to expire.
    harness.run_for(4.0);
    assert_eq!(harness.publishing(), "aa");
}

#[test]
fn a_drill_fails_on_no_traffic_lost_or_stranded_messages_or_a_long_gap() {
    let good =
        RoundCounts { confirmed: 9, confirmed_away: 3, duplicated: 1, ..RoundCounts::default() };
    for (counts, expected) in [
        (good.clone(), ""),
        (RoundCounts { confirmed_away: 0, ..good.clone() }, "no traffic was seen on a"),
        (RoundCounts { lost: 1, ..good.clone() }, "confirmed messages were lost"),
        (RoundCounts { stranded: 1, ..good.clone() }, "confirmed messages are stranded"),
        (
            RoundCounts { longest_gap: Duration::from_secs(2), ..good.clone() },
            "the gap was not under 2000 ms",
        ),
    ] {
        let mut harness = Harness::new();
        let id = start(&mut harness, false).unwrap();
        assert_eq!(finish(&mut harness, id, &[good.clone(), counts]), expected);
    }
}

#[test]
fn a_fault_or_a_command_aborts_a_drill_in_the_same_entry_and_blocks_the_next_drill() {
    type Disruption = fn(&mut Harness);
    let cases: [(Disruption, &str, &str); 5] = [
        (|harness| harness.observe("b", BrokerState::Blocked), "aa", "b is blocked"),
        (|harness| harness.observe_from("dc1", "b", BrokerState::Silent), "ab", "b is down"),
        (|harness| harness.observe("a1", BrokerState::Stopped), "ab", "a is degraded"),
        (|harness| _ = harness.run(freeze(true)), "ab", "automation is frozen"),
        (
            |harness| _ = harness.run(maintenance("b", None, true, false)),
            "aa",
            "b is in maintenance",
        ),
    ];
    for (disrupt, publishing, cause) in cases {
        let mut harness = Harness::new();
        let id = start(&mut harness, false).unwrap();
        assert_eq!(make_move(&mut harness, id, 1), "bb");
        disrupt(&mut harness);
        assert_eq!(harness.publishing(), publishing);
        assert_eq!(make_move(&mut harness, id, 2), publishing);
        assert!(finish(&mut harness, id, &[]).contains(cause));
        assert!(start(&mut harness, true).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn a_file_leaves_a_drill_running_or_is_a_conflict() {
    let mut harness = Harness::new();
    let id = start(&mut harness, false).unwrap();
    make_move(&mut harness, id, 1);
    harness.apply(scheduled(60, &[])).unwrap();
    assert_eq!(harness.publishing(), "bb");

    let prune = |overwrite| ApplyOptions { prune: true, overwrite };
    let refusal = harness.apply_with(FleetSpec::default(), prune(false)).unwrap_err();
    assert!(refusal.to_string().contains("would abort the drill of main"), "{refusal}");
    let events = harness.apply_with(FleetSpec::default(), prune(true)).unwrap().events;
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
    let mut harness = Harness::with(scheduled(86_400, &[]));
    let attempt = |harness: &mut Harness, after: u64| {
        harness.now += Duration::from_secs(after);
        let outcome = run_step(harness, DrillStep::StartScheduled).unwrap();
        outcome.events.first().map(|event| event.message.clone()).unwrap_or_default()
    };
    assert_eq!(attempt(&mut harness, 86_399), "");
    harness.observe("b", BrokerState::Blocked);
    assert!(attempt(&mut harness, 1).starts_with("put off by 1h: main cannot be drilled"));
    harness.observe("b", BrokerState::Confirming);
    assert!(start(&mut harness, true).unwrap_err().to_string().ends_with("have yet to return"));
    harness.run_for(30.0);
    assert_eq!(attempt(&mut harness, 3_569), "");
    assert!(attempt(&mut harness, 1).ends_with("which moves the routes: scheduled"));
}

#[test]
fn no_drill_starts_in_a_blackout_window_or_just_before_one() {
    let is_due = |window: &str, time: &str| {
        let at = humantime::parse_rfc3339(&format!("{time}:00Z")).unwrap();
        let at = at.duration_since(std::time::UNIX_EPOCH).unwrap().as_millis() as u64;
        let state = Harness::with(scheduled(60, &[window])).state;
        state.failover().pair_due_for_drill(state.fleet(), Timestamp(at)).is_some()
    };
    // 25 December 2026 is a Friday.
    for (window, blocked_at, allowed_at) in [
        ("Mon-Fri 08:00-18:00", "2026-12-25T17:59", "2026-12-25T18:00"),
        ("Mon-Fri 08:00-18:00", "2026-12-25T07:59", "2026-12-26T12:00"),
        ("sat, SUN", "2026-12-27T23:59", "2026-12-28T00:00"),
        ("Fri-Mon", "2026-12-28T12:00", "2026-12-29T12:00"),
        ("Fri 22:00-06:00", "2026-12-26T05:59", "2026-12-25T05:00"),
        ("9:30-24:00", "2026-12-23T23:59", "2026-12-23T09:00"),
        ("2026-12-20..2027-01-03", "2027-01-03T23:59", "2027-01-04T00:00"),
        ("2026-12-25  12:00-13:00", "2026-12-25T12:30", "2026-12-26T12:30"),
    ] {
        assert_eq!(
            (is_due(window, blocked_at), is_due(window, allowed_at)),
            (false, true),
            "{window}"
        );
    }
    for text in ["", "Monday", "08:00", "08:00-08:00", "8:60-9:00", "2027-01-03..2026-12-20"] {
        assert!(text.parse::<Blackout>().is_err(), "{text}");
    }

    let mut harness = Harness::with(scheduled(60, &["Mon-Sun"]));
    assert!(start(&mut harness, true).unwrap_err().to_string().contains("window Mon-Sun"));
    run_step(&mut harness, DrillStep::Start { options: DrillOptions::default(), force: true })
        .unwrap();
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
