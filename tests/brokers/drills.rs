//! Drills, with an application's traffic beside them.

use serde_json::Value;
use tandem_lab::{Alarm, Lab, Layout, Process, Proxy, Testbed, fleet_file};

use super::QUICK_RETURN;
use super::helpers::PairWithTraffic;
use crate::support::*;

/// Runs a drill, given a time to hold. The limit on the gap is generous, since no test asserts a time.
const RUN: [&str; 7] = ["drill", "run", "main", "--yes", "--max-gap", "1m", "--hold"];
/// A drill with a limit on the gap that no failover can meet.
const TOO_STRICT: [&str; 6] =
    ["drill", "run", "main", "--own-messages-only", "--hold=0s", "--max-gap=1ms"];

/// Starts a drill that keeps the traffic on b until something aborts it.
async fn start_long_drill(testbed: &Testbed) -> Process {
    let command = testbed.plane.command(&[&RUN[..], &["10m"]].concat());
    let drill = Process::spawn(command, &testbed.lab.dir().join("drill.log")).unwrap();
    testbed.plane.wait_for_target("dc1", "b").await.unwrap();
    drill
}

async fn assert_aborted(mut drill: Process, cause: &str) {
    assert!(!drill.wait_for_exit().await.unwrap().success());
    assert_contains(drill.output(), &["error: the drill failed: aborted: ", cause]);
}

async fn set_up(lab: Lab) -> PairWithTraffic {
    PairWithTraffic::start(lab, Layout::SMALL, [1, 1], QUICK_RETURN).await
}

async fn a_drill_needs_a_yes_and_fails_on_a_gap_over_its_limit(fixture: &mut PairWithTraffic) {
    let (Testbed { plane, .. }, traffic) = fixture.parts();
    assert_contains(plane.refused(&["drill", "run", "main"]).await.unwrap(), &["--yes"]);
    assert_contains(plane.refused(&TOO_STRICT).await.unwrap(), &["the gap was not under 1 ms"]);
    assert_eq!(traffic.confirmed_by("b"), 0);
}

async fn a_drill_moves_the_traffic_and_reports_its_counts(fixture: &mut PairWithTraffic) {
    let (Testbed { plane, .. }, traffic) = fixture.parts();
    let report = plane.json(&[&RUN[..], &["1s"]].concat()).await.unwrap();
    let count = |key: &str| report[key].as_u64().unwrap();
    assert_eq!(report["passed"], true);
    assert_eq!((count("lost"), count("stranded"), count("duplicated")), (0, 0, 0));
    assert!(count("confirmed") > count("confirmed_away") && count("longest_gap_ms") > 0);
    assert!(traffic.confirmed_by("b") > 0, "the route did not move");
}

async fn a_drill_fails_if_a_proxy_does_not_follow(fixture: &mut PairWithTraffic) {
    let (testbed, plane) = (&fixture.testbed, &fixture.testbed.plane);
    let mut proxy =
        Proxy::start(&testbed.lab, plane, testbed.lab.host(), "dc1", &[]).await.unwrap();
    let follows = |edge: &Value| edge["name"] == *proxy.name && edge["route_count"] == 1;
    plane
        .until(&["status"], |status| status["edges"].as_array().unwrap().iter().any(follows))
        .await
        .unwrap();
    proxy.process.freeze();
    let refusal = plane.refused(&[&RUN[..], &["1s"]].concat()).await.unwrap();
    assert_contains(refusal, &["did not follow", &proxy.name]);
}

async fn a_drill_goes_on_when_its_command_is_killed(fixture: &mut PairWithTraffic) {
    let (testbed, plane) = (&fixture.testbed, &fixture.testbed.plane);
    let command = plane.command(&[&RUN[..], &["1s"]].concat());
    let mut drill = Process::spawn(command, &testbed.lab.dir().join("drill.log")).unwrap();
    drill.wait_for_output("started drill").await.unwrap();
    drill.kill();
    plane.until(&["drill", "list"], |all| all["drills"][3]["passed"] == true).await.unwrap();
}

async fn an_abort_restores_the_traffic(fixture: &mut PairWithTraffic) {
    let (testbed, plane) = (&fixture.testbed, &fixture.testbed.plane);
    let drill = start_long_drill(testbed).await;
    plane.ok(&["drill", "abort", "main", "--reason", "lunch"]).await.unwrap();
    assert_eq!(plane.json(&["status"]).await.unwrap()["pairs"][0]["traffic"][0]["cluster"], "a");
    assert_aborted(drill, "lunch").await;
}

async fn a_fault_of_the_standby_aborts_the_drill(fixture: &mut PairWithTraffic) {
    let (testbed, plane) = (&fixture.testbed, &fixture.testbed.plane);
    let drill = start_long_drill(testbed).await;
    testbed.b.brokers[0].raise(Alarm::Memory).await.unwrap();
    assert_aborted(drill, "b is blocked").await;
    assert_contains(
        plane.refused(&TOO_STRICT).await.unwrap(),
        &["cannot be drilled", "b is blocked"],
    );
    testbed.b.brokers[0].clear(Alarm::Memory).await.unwrap();
    testbed.wait_until_settled().await.unwrap();
    testbed.wait_until_ready().await.unwrap();
}

async fn the_loss_of_the_leader_aborts_the_drill(fixture: &mut PairWithTraffic) {
    let (testbed, traffic) = fixture.parts();
    let (drill, leader) = (start_long_drill(testbed).await, testbed.plane.leader().await.unwrap());
    testbed.plane.node(&leader).unwrap().process().unwrap().kill();
    assert_aborted(drill, "its leader was lost").await;
    traffic.wait_for_confirms_from("a").await.unwrap();
}

async fn no_drill_loses_a_message(fixture: &mut PairWithTraffic) {
    fixture.stop_traffic().await;
}

async fn scheduled_drills_run_and_are_listed(fixture: &mut PairWithTraffic) {
    fixture.stop_traffic().await;
    let testbed = &fixture.testbed;
    let schedule =
        r#"drill = { every = "1s", own_messages_only = true, hold = "0s", max_gap = "1m" }"#;
    let fleet = fleet_file(&[&testbed.a, &testbed.b], schedule);
    // With sync off, no pass finds the lack of room, so the drill itself must.
    let cramped = fleet
        .replace(r#""dc2""#, "\"dc2\"\ncapacity = { connections = 1 }")
        .replace("drill =", "sync = \"off\"\ndrill =");
    for (fleet, expected) in [(fleet, "\"passed\":true"), (cramped, "b has room for 1")] {
        let file = testbed.lab.write("fleet.toml", fleet).unwrap();
        testbed.plane.ok(&["apply", "-f", &file]).await.unwrap();
        let wanted = |last: &Value| {
            [expected, "scheduled"].iter().all(|part| last.to_string().contains(part))
        };
        testbed.plane.until(&["drill", "list", "main", "-n", "1"], wanted).await.unwrap();
    }
    let list = testbed.plane.json(&["drill", "list", "main"]).await.unwrap();
    let (drills, due) =
        (list["drills"].as_array().unwrap(), list["next"][0]["due"].as_str().unwrap());
    let last = drills.last().unwrap();
    assert!(drills[0]["scheduled"] == false && last["scheduled"] == true && due.starts_with("20"));
    let text = testbed.plane.ok(&["drill", "list"]).await.unwrap();
    assert_contains(text, &[&format!("{} ", last["id"]), "schedule", "admin", "NEXT DRILL"]);
    let export = testbed.lab.write("export.toml", testbed.plane.ok(&["export"]).await.unwrap());
    assert_contains(
        testbed.plane.ok(&["apply", "-f", &export.unwrap()]).await.unwrap(),
        &["No changes"],
    );
}

scenes! {
    mod under_traffic;
    set_up: set_up;
    a_drill_needs_a_yes_and_fails_on_a_gap_over_its_limit;
    a_drill_moves_the_traffic_and_reports_its_counts;
    a_drill_fails_if_a_proxy_does_not_follow;
    a_drill_goes_on_when_its_command_is_killed
        after a_drill_needs_a_yes_and_fails_on_a_gap_over_its_limit,
            a_drill_moves_the_traffic_and_reports_its_counts,
            a_drill_fails_if_a_proxy_does_not_follow;
    an_abort_restores_the_traffic;
    a_fault_of_the_standby_aborts_the_drill;
    the_loss_of_the_leader_aborts_the_drill;
    no_drill_loses_a_message
        after a_drill_goes_on_when_its_command_is_killed,
            an_abort_restores_the_traffic,
            a_fault_of_the_standby_aborts_the_drill,
            the_loss_of_the_leader_aborts_the_drill;
    scheduled_drills_run_and_are_listed after a_drill_moves_the_traffic_and_reports_its_counts;
}
