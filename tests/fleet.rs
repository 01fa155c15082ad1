//! `apply`, `export` and the orders, through the command line.

use serde_json::json;
use tandem_lab::{PASSWORD, Plane};

use crate::support::*;

#[tokio::test]
async fn apply_shows_a_diff_is_repeatable_and_removes_only_with_prune() {
    let idle = Idle::start(LONE).await;
    let (plane, revision) = (&idle.plane, idle.revision().await);
    let edited = idle
        .fleet
        .replace(r#""30s""#, r#""never""#)
        .replace("orders", "billing")
        .replace("autoheal", "pause-minority");
    let file = idle
        .lab
        .write(
            "edited.toml",
            edited.replacen("username", "capacity = { queues = 900 }\nusername", 1),
        )
        .unwrap();

    let dry = plane.run(&["apply", "-f", &file, "--dry-run", "--prune"]).await.unwrap();
    assert_has(
        dry.stdout,
        &[
            "~ pair main\n    failback_after: 30s -> never",
            "capacity.queues = 900",
            "+ route billing",
            "- route orders",
            "Dry run",
        ],
    );
    assert_has(
        dry.stderr,
        &["warning: ", "line 5: cluster[0].split_brain: pause-minority needs three brokers"],
    );
    assert_eq!(idle.revision().await, revision);

    assert_eq!(
        plane.json(&["apply", "-f", &file]).await.unwrap()["changes"].as_array().unwrap().len(),
        4
    );
    assert_has(plane.ok(&["apply", "-f", &file]).await.unwrap(), &["No changes"]);
    plane.ok(&["route", "get", "orders", "--site", "dc1"]).await.unwrap();
    plane.ok(&["apply", "-f", &file, "--prune"]).await.unwrap();
    assert_has(
        plane.refused(&["route", "get", "orders", "--site", "dc1"]).await.unwrap(),
        &[r#"no route is named "orders""#],
    );

    assert_has(
        plane.ok(&["broker-conf", "a"]).await.unwrap(),
        &["cluster_partition_handling = pause_minority"],
    );
    let export = plane.ok(&["export"]).await.unwrap();
    assert_has(&export, &["queues = 900"]);
    let again = plane
        .json(&["apply", "-f", &idle.lab.write("export.toml", export).unwrap(), "--prune"])
        .await
        .unwrap();
    assert_eq!((&again["changed"], &again["changes"]), (&json!(false), &json!([])));
}

#[tokio::test]
async fn a_stale_file_or_revision_is_a_conflict() {
    let idle = Idle::start(LONE).await;
    let (plane, revision) = (&idle.plane, idle.revision().await.to_string());
    let file = idle.lab.write("fleet.toml", &idle.fleet).unwrap();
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

    assert_has(
        plane.refused(&["apply", "-f", &file]).await.unwrap(),
        &["line 25: route[0]", "undo a live change by admin", "too hot"],
    );
    assert_has(
        plane.refused(&["freeze", "--if-revision", &revision]).await.unwrap(),
        &["the revision is now"],
    );
    assert_has(
        plane.ok(&["apply", "-f", &file, "--overwrite"]).await.unwrap(),
        &["main=7 -> main=100"],
    );
}

#[tokio::test]
async fn files_saved_on_windows_give_the_same_fleet() {
    let idle = Idle::start(LONE).await;
    let text = idle
        .fleet
        .replace(r#"password_env = "RABBIT_PASSWORD""#, r#"password_file = "password.txt""#);
    let utf8 = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes();
    let utf16 = |text: &str| {
        format!("\u{feff}{}", text.replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>()
    };
    let context = idle.plane.dir.join("admin.toml");
    let admin = std::fs::read_to_string(&context).unwrap();
    for save in [&utf8 as &dyn Fn(&str) -> Vec<u8>, &utf16] {
        std::fs::write(&context, save(&admin)).unwrap();
        idle.lab.write("password.txt", save(&format!("{PASSWORD}\n"))).unwrap();
        let file = idle.lab.write("windows.toml", save(&text)).unwrap();
        assert_has(idle.plane.ok(&["apply", "-f", &file]).await.unwrap(), &["No changes"]);
    }

    let mut plane = Plane::init(&idle.lab, LONE).await.unwrap();
    for name in ["node.toml", "ca.pem", "node.pem", "node.key", "seal.key"] {
        let path = plane.nodes[0].dir.join(name);
        std::fs::write(&path, utf8(&std::fs::read_to_string(&path).unwrap())).unwrap();
    }
    plane.start_all().await.unwrap();
}

#[tokio::test]
async fn a_large_fleet_is_applied_watched_and_exported() {
    let idle = Idle::start(tandem_lab::Layout::SMALL).await;
    let routes: String = (0..10_000)
        .map(|i| format!("[[route]]\nname = \"r{i}\"\npairs = {{ main = 1 }}\n"))
        .collect();
    idle.plane
        .ok(&["apply", "-f", &idle.lab.write("large.toml", idle.fleet.clone() + &routes).unwrap()])
        .await
        .unwrap();

    let client = tandem_client::Client::builder(idle.plane.context("proxy").unwrap(), "dc1")
        .start()
        .unwrap();
    let mut watches: Vec<_> = (0..10_000).map(|i| client.watch(&format!("r{i}"))).collect();
    idle.force("b").await;
    for watch in &mut watches {
        crate::client::directed_to(watch, "b").await;
    }
    assert_eq!(
        idle.plane.json(&["export"]).await.unwrap()["route"].as_array().unwrap().len(),
        10_001
    );
}

#[tokio::test]
async fn help_and_completions_need_no_control_plane() {
    let lab = lab();
    let plane = Plane::init(&lab, LONE).await.unwrap();
    assert_has(
        plane.ok(&["--help"]).await.unwrap(),
        &["apply", "maintenance", "tandem init --dir"],
    );
    for shell in ["bash", "zsh", "fish"] {
        assert_has(plane.ok(&["completions", shell]).await.unwrap(), &["dry-run"]);
    }
    assert_has(
        plane.refused(&["status"]).await.unwrap(),
        &["no node answers", &plane.nodes[0].address()],
    );
}
