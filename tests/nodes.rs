//! Replication and storage, with real processes.

use serde_json::json;
use tandem_lab::{Layout, PASSWORD, Plane, eventually};

use crate::support::*;

#[tokio::test]
async fn changes_go_through_any_node_and_survive_a_minority_but_not_a_majority() {
    let mut idle = Idle::start(Layout::RECOMMENDED).await;
    for node in &idle.plane.nodes {
        idle.plane
            .ok(&["route", "set", &node.name, "--pair", "main", "--endpoint", &node.address()])
            .await
            .unwrap();
    }
    for _ in 0..2 {
        let leader = idle.plane.leader().await.unwrap();
        idle.plane.node(&leader).unwrap().process().unwrap().kill();
        eventually("a change commits", async || {
            idle.plane.ok(&["route", "set", &format!("after-{leader}"), "--pair", "main"]).await
        })
        .await
        .unwrap();
    }
    idle.force("b").await;
    assert_eq!(idle.plane.json(&["status"]).await.unwrap()["route_count"], 8);

    idle.plane.node("dc3-1").unwrap().process().unwrap().kill();
    let status = idle.plane.until(&["status"], |status| status["quorum"] == false).await.unwrap();
    assert_eq!(status["leader"], json!(null));
    assert_has(idle.plane.refused(&["freeze"]).await.unwrap(), &["no quorum"]);
    let directions = idle.plane.json(&["route", "get", "orders", "--site", "dc1"]).await.unwrap();
    assert_eq!(
        (&directions["publish"][0]["cluster"], &directions["quorum"]),
        (&json!("b"), &json!(false))
    );
}

#[tokio::test]
async fn sigterm_hands_leadership_over_and_exits_cleanly() {
    let mut idle = Idle::start(Layout::SMALL).await;
    let leader = idle.plane.leader().await.unwrap();
    let process = idle.plane.node(&leader).unwrap().process().unwrap();

    assert!(process.terminate().await.unwrap().success());
    assert_has(process.output(), &[r#""message":"handed leadership on","taken":true"#]);
    for line in process.output().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["level"].is_string());
    }
    assert_ne!(idle.plane.leader().await.unwrap(), leader);
}

#[tokio::test]
async fn state_history_and_receipts_survive_compaction_a_crash_and_the_loss_of_sled() {
    let lab = lab();
    let mut plane = Plane::init(&lab, Layout::SMALL).await.unwrap();
    plane.nodes.iter().for_each(|node| node.configure("snapshot_every = 10").unwrap());
    plane.start_all().await.unwrap();
    let mut idle = Idle::on(plane, lab).await;
    let switch = [
        "switch",
        "main",
        "--to",
        "b",
        "--force",
        "--reason",
        "before the crash",
        "--request-id",
        "once",
    ];
    idle.plane.ok(&switch).await.unwrap();
    idle.plane.ok(&["maintenance", "start", "a", "--force"]).await.unwrap();
    idle.plane.ok(&["freeze", "main"]).await.unwrap();
    // It will have to catch up from a snapshot.
    idle.plane.nodes[1].process().unwrap().kill();
    idle.plane.until(&["status"], |status| status["leader"] == "dc1-1").await.unwrap();
    let connection = idle.connect(0).await;
    for i in 0..45 {
        set_route(&connection, &format!("r{i}"), 1).await;
    }
    let view = async |plane: &Plane, node: usize| {
        let at = ["--endpoint", &plane.nodes[node].address()];
        let events =
            plane.json(&[&["events", "-n", "1000"], &at[..]].concat()).await.unwrap()["events"]
                .clone();
        let events: Vec<_> = events
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["actor"] == "admin")
            .cloned()
            .collect();
        let status = plane.json(&[&["status"], &at[..]].concat()).await.unwrap();
        (
            events,
            plane.json(&[&["export"], &at[..]].concat()).await.unwrap(),
            status["pairs"][0]["freeze"].clone(),
            status["clusters"][0]["maintenance"].clone(),
        )
    };
    let before = view(&idle.plane, 0).await;
    assert_has(format!("{:?}", before.0), &["before the crash", "added route r44"]);
    assert!(idle.plane.nodes[0].dir.join("data/snapshot").exists());

    for node in &mut idle.plane.nodes {
        node.process().unwrap().kill();
        std::fs::write(node.dir.join("data/history/db"), "what a power cut can leave").unwrap();
    }
    idle.plane.start_all().await.unwrap();
    assert_eq!((view(&idle.plane, 0).await, view(&idle.plane, 1).await), (before.clone(), before));
    assert_eq!(idle.plane.json(&switch).await.unwrap()["repeated"], true);
}

#[tokio::test]
async fn a_node_restarts_with_its_directions_and_no_leader() {
    let mut idle = Idle::start(Layout::SMALL).await;
    idle.force("b").await;
    let get =
        ["route", "get", "orders", "--site", "dc1", "--endpoint", &idle.plane.nodes[0].address()];
    idle.plane.until(&get, |directions| directions["publish"][0]["cluster"] == "b").await.unwrap();
    idle.plane.nodes.iter_mut().for_each(|node| node.process().unwrap().kill());

    idle.plane.nodes[0].start().await.unwrap();
    let directions = idle.plane.json(&get).await.unwrap();
    assert_eq!(
        (&directions["publish"][0]["cluster"], &directions["quorum"]),
        (&json!("b"), &json!(false))
    );
}

#[tokio::test]
async fn a_folder_in_use_or_damaged_is_named_and_not_served() {
    let mut idle = Idle::start(LONE).await;
    let node = &mut idle.plane.nodes[0];
    let mut second = node.spawn().unwrap();
    assert!(!second.ended().await.unwrap().success());
    assert_has(second.output(), &["data is in use by another process"]);
    assert_has(idle.plane.ok(&["events"]).await.unwrap(), &["added route orders"]);

    let node = &mut idle.plane.nodes[0];
    node.process().unwrap().kill();
    let files =
        std::fs::read_dir(node.dir.join("data/log")).unwrap().map(|file| file.unwrap().path());
    let log = files.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let mut bytes = std::fs::read(&log).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 0xff;
    std::fs::write(&log, bytes).unwrap();
    assert_has(format!("{:#}", node.start().await.unwrap_err()), &["data/log is damaged"]);
}

#[tokio::test]
async fn no_secret_is_stored_logged_or_shown_and_the_witness_has_no_key() {
    let idle = Idle::start(Layout::SMALL).await;
    let token = idle.plane.ok(&["token", "create", "ci", "--role", "viewer"]).await.unwrap();
    let mut seen = String::new();
    for command in
        [&["export"][..], &["status"], &["events"], &["explain", "orders"], &["token", "list"]]
    {
        seen += &idle.plane.ok(command).await.unwrap();
        seen += &idle.plane.json(command).await.unwrap().to_string();
    }
    let mut paths: Vec<_> = idle
        .plane
        .nodes
        .iter()
        .flat_map(|node| [node.dir.clone(), node.dir.with_extension("log")])
        .collect();
    while let Some(path) = paths.pop() {
        match std::fs::read_dir(&path) {
            Ok(folder) => paths.extend(folder.map(|entry| entry.unwrap().path())),
            Err(_) => seen += &String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()),
        }
    }

    assert_has(&seen, &["created token ci", "amqp://"]);
    assert!(!seen.contains(PASSWORD) && !seen.contains(token.trim()) && !seen.contains("tdm_"));
    assert_eq!(
        idle.plane.nodes.iter().map(|node| node.dir.join("seal.key").exists()).collect::<Vec<_>>(),
        [true, true, false]
    );
}
