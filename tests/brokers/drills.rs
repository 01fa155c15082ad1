//! Drills, with an application's traffic beside them.

use serde_json::Value;
use tandem_lab::{Alarm, Layout, Process, Proxy, Stand, Traffic, fleet_file};

use super::{QUICK_RETURN, release};
use crate::support::*;

/// No test asserts a time.
const RUN: [&str; 7] = ["drill", "run", "main", "--yes", "--max-gap", "1m", "--hold"];

/// Starts a drill that stays away until something ends it.
async fn away(stand: &Stand) -> Process {
    let command = stand.plane.command(&[&RUN[..], &["10m"]].concat());
    let drill = Process::spawn(command, &stand.lab.dir().join("drill.log")).unwrap();
    stand.plane.publishes_to("dc1", "b").await.unwrap();
    drill
}

async fn fails(mut drill: Process, cause: &str) {
    assert!(!drill.ended().await.unwrap().success());
    assert_has(drill.output(), &["error: the drill failed: aborted: ", cause]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drill_passes_fails_and_restores_the_traffic_whatever_happens() {
    let mut stand = Stand::start(lab(), Layout::SMALL, release(), [1, 1]).await.unwrap();
    stand.apply(QUICK_RETURN).await.unwrap();
    let plane = &stand.plane;
    let traffic = Traffic::start(plane.context("proxy").unwrap(), "dc1").await.unwrap();

    assert_has(plane.refused(&["drill", "run", "main"]).await.unwrap(), &["--yes"]);
    let strict = ["drill", "run", "main", "--own-messages-only", "--hold=0s", "--max-gap=1ms"];
    assert_has(plane.refused(&strict).await.unwrap(), &["the gap was not under 1 ms"]);
    assert_eq!(traffic.confirmed_by("b"), 0);

    let report = plane.json(&[&RUN[..], &["1s"]].concat()).await.unwrap();
    let count = |key: &str| report[key].as_u64().unwrap();
    assert_eq!(report["passed"], true);
    assert_eq!((count("lost"), count("stranded"), count("duplicated")), (0, 0, 0));
    assert!(count("confirmed") > count("confirmed_away") && count("longest_gap_ms") > 0);
    assert!(traffic.confirmed_by("b") > 0, "the route did not move");

    let mut proxy = Proxy::start(&stand.lab, plane, stand.lab.host(), "dc1", &[]).await.unwrap();
    let follows = |edge: &Value| edge["name"] == *proxy.name && edge["route_count"] == 1;
    plane
        .until(&["status"], |status| status["edges"].as_array().unwrap().iter().any(follows))
        .await
        .unwrap();
    proxy.process.freeze();
    let refusal = plane.refused(&[&RUN[..], &["1s"]].concat()).await.unwrap();
    assert_has(refusal, &["did not follow", &proxy.name]);
    drop(proxy);

    // The command dies.
    let command = plane.command(&[&RUN[..], &["1s"]].concat());
    let mut drill = Process::spawn(command, &stand.lab.dir().join("drill.log")).unwrap();
    drill.prints("started drill").await.unwrap();
    drill.kill();
    plane.until(&["drill", "list"], |all| all["drills"][3]["passed"] == true).await.unwrap();

    let drill = away(&stand).await;
    plane.ok(&["drill", "abort", "main", "--reason", "lunch"]).await.unwrap();
    assert_eq!(plane.json(&["status"]).await.unwrap()["pairs"][0]["traffic"][0]["cluster"], "a");
    fails(drill, "lunch").await;

    let drill = away(&stand).await;
    stand.b.brokers[0].raise(Alarm::Memory).await.unwrap();
    fails(drill, "b is blocked").await;
    assert_has(plane.refused(&strict).await.unwrap(), &["cannot be drilled", "b is blocked"]);
    stand.b.brokers[0].clear(Alarm::Memory).await.unwrap();
    stand.settled().await.unwrap();
    stand.ready().await.unwrap();

    let (drill, leader) = (away(&stand).await, plane.leader().await.unwrap());
    stand.plane.node(&leader).unwrap().process().unwrap().kill();
    fails(drill, "its leader was lost").await;
    traffic.flows_to("a").await.unwrap();
    assert_eq!(traffic.finish().await.lost, 0);

    let schedule =
        r#"drill = { every = "1s", own_messages_only = true, hold = "0s", max_gap = "1m" }"#;
    let fleet = fleet_file(&[&stand.a, &stand.b], schedule);
    // Without passes to find it, the lack of room is found by the drill itself.
    let cramped = fleet
        .replace(r#""dc2""#, "\"dc2\"\ncapacity = { connections = 1 }")
        .replace("drill =", "sync = \"off\"\ndrill =");
    for (fleet, expected) in [(fleet, "\"passed\":true"), (cramped, "b has room for 1")] {
        let file = stand.lab.write("fleet.toml", fleet).unwrap();
        stand.plane.ok(&["apply", "-f", &file]).await.unwrap();
        let wanted = |last: &Value| {
            [expected, "scheduled"].iter().all(|part| last.to_string().contains(part))
        };
        stand.plane.until(&["drill", "list", "main", "-n", "1"], wanted).await.unwrap();
    }
    let list = stand.plane.json(&["drill", "list", "main"]).await.unwrap();
    let (drills, due) =
        (list["drills"].as_array().unwrap(), list["next"][0]["due"].as_str().unwrap());
    let last = drills.last().unwrap();
    assert!(drills[0]["scheduled"] == false && last["scheduled"] == true && due.starts_with("20"));
    let text = stand.plane.ok(&["drill", "list"]).await.unwrap();
    assert_has(text, &[&format!("{} ", last["id"]), "schedule", "admin", "NEXT DRILL"]);
    let export = stand.lab.write("export.toml", stand.plane.ok(&["export"]).await.unwrap());
    assert_has(stand.plane.ok(&["apply", "-f", &export.unwrap()]).await.unwrap(), &["No changes"]);
}
