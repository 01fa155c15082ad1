//! `apply`, `export` and the orders, through the command line.

use serde_json::json;
use tandem_lab::{ControlPlane, PASSWORD};

use crate::support::*;

#[tokio::test]
async fn apply_shows_a_diff_is_repeatable_and_removes_only_with_prune() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let (plane, revision) = (&testbed.plane, testbed.revision().await);
    let edited = testbed
        .fleet
        .replace(r#""30s""#, r#""never""#)
        .replace("orders", "billing")
        .replace("autoheal", "pause-minority");
    let file = testbed
        .lab
        .write(
            "edited.toml",
            edited.replacen("username", "capacity = { queues = 900 }\nusername", 1),
        )
        .unwrap();

    let dry = plane.run(&["apply", "-f", &file, "--dry-run", "--prune"]).await.unwrap();
    assert_contains(
        dry.stdout,
        &[
            "~ pair main\n    failback_after: 30s -> never",
            "capacity.queues = 900",
            "+ route billing",
            "- route orders",
            "Dry run",
        ],
    );
    assert_contains(
        dry.stderr,
        &["warning: ", "line 5: cluster[0].split_brain: pause-minority needs three brokers"],
    );
    assert_eq!(testbed.revision().await, revision);

    assert_eq!(
        plane.json(&["apply", "-f", &file]).await.unwrap()["changes"].as_array().unwrap().len(),
        4
    );
    assert_contains(plane.ok(&["apply", "-f", &file]).await.unwrap(), &["No changes"]);
    plane.ok(&["route", "get", "orders", "--site", "dc1"]).await.unwrap();
    plane.ok(&["apply", "-f", &file, "--prune"]).await.unwrap();
    assert_contains(
        plane.refused(&["route", "get", "orders", "--site", "dc1"]).await.unwrap(),
        &[r#"no route is named "orders""#],
    );

    assert_contains(
        plane.ok(&["broker-conf", "a"]).await.unwrap(),
        &["cluster_partition_handling = pause_minority"],
    );
    let export = plane.ok(&["export"]).await.unwrap();
    assert_contains(&export, &["queues = 900"]);
    let again = plane
        .json(&["apply", "-f", &testbed.lab.write("export.toml", export).unwrap(), "--prune"])
        .await
        .unwrap();
    assert_eq!((&again["changed"], &again["changes"]), (&json!(false), &json!([])));
}

#[tokio::test]
async fn a_stale_file_or_revision_is_a_conflict() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let (plane, revision) = (&testbed.plane, testbed.revision().await.to_string());
    let file = testbed.lab.write("fleet.toml", &testbed.fleet).unwrap();
    plane
        .ok(&[
            "route",
            "set",
            "orders",
            "--pair",
            "main=7",
            "--if-revision",
            &revision,
            "--reason",
            "too hot",
        ])
        .await
        .unwrap();

    assert_contains(
        plane.refused(&["apply", "-f", &file]).await.unwrap(),
        &["line 25: route[0]", "undo a live change by admin", "too hot"],
    );
    assert_contains(
        plane.refused(&["freeze", "--if-revision", &revision]).await.unwrap(),
        &["the revision is now"],
    );
    assert_contains(
        plane.ok(&["apply", "-f", &file, "--overwrite"]).await.unwrap(),
        &["main=7 -> main=100"],
    );
}

#[tokio::test]
async fn files_saved_on_windows_give_the_same_fleet() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let text = testbed
        .fleet
        .replace(r#"password_env = "RABBIT_PASSWORD""#, r#"password_file = "password.txt""#);
    let utf8 = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes();
    let utf16 = |text: &str| {
        format!("\u{feff}{}", text.replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>()
    };
    let context = testbed.plane.dir.join("admin.toml");
    let admin = std::fs::read_to_string(&context).unwrap();
    for save in [&utf8 as &dyn Fn(&str) -> Vec<u8>, &utf16] {
        std::fs::write(&context, save(&admin)).unwrap();
        testbed.lab.write("password.txt", save(&format!("{PASSWORD}\n"))).unwrap();
        let file = testbed.lab.write("windows.toml", save(&text)).unwrap();
        assert_contains(testbed.plane.ok(&["apply", "-f", &file]).await.unwrap(), &["No changes"]);
    }

    let mut plane = ControlPlane::init(&testbed.lab, SINGLE_NODE).await.unwrap();
    for name in ["node.toml", "ca.pem", "node.pem", "node.key", "seal.key"] {
        let path = plane.nodes[0].dir.join(name);
        std::fs::write(&path, utf8(&std::fs::read_to_string(&path).unwrap())).unwrap();
    }
    plane.start_all().await.unwrap();
}

#[tokio::test]
async fn a_large_fleet_is_applied_watched_and_exported() {
    let testbed = BrokerlessTestbed::start(tandem_lab::Layout::SMALL).await;
    let routes: String = (0..10_000)
        .map(|i| format!("[[route]]\nname = \"r{i}\"\npairs = {{ main = 1 }}\n"))
        .collect();
    testbed
        .plane
        .ok(&[
            "apply",
            "-f",
            &testbed.lab.write("large.toml", testbed.fleet.clone() + &routes).unwrap(),
        ])
        .await
        .unwrap();

    let client = tandem_client::Client::builder(testbed.plane.context("proxy").unwrap(), "dc1")
        .start()
        .unwrap();
    let mut watches: Vec<_> = (0..10_000).map(|i| client.watch(&format!("r{i}"))).collect();
    testbed.force_switch("b").await;
    for watch in &mut watches {
        crate::client::wait_for_publish_target(watch, "b").await;
    }
    assert_eq!(
        testbed.plane.json(&["export"]).await.unwrap()["route"].as_array().unwrap().len(),
        10_001
    );
}

#[tokio::test]
async fn help_and_completions_need_no_control_plane() {
    let lab = lab();
    let plane = ControlPlane::init(&lab, SINGLE_NODE).await.unwrap();
    assert_contains(
        plane.ok(&["--help"]).await.unwrap(),
        &["apply", "maintenance", "tandem init --dir"],
    );
    for shell in ["bash", "zsh", "fish"] {
        assert_contains(plane.ok(&["completions", shell]).await.unwrap(), &["dry-run"]);
    }
    assert_contains(
        plane.refused(&["status"]).await.unwrap(),
        &["no node answers", &plane.nodes[0].address()],
    );
}
