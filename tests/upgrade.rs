//! What a release has stored opens in every later one.

use std::process::Command;

use tandem_lab::ControlPlane;

use crate::support::*;

/// Each fixture has a single node's folder, without its certificates, and what some commands printed for it.
/// Add a fixture for each new format, and never change one.
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");

/// Whether `now` has all that `then` had. JSON may gain fields.
fn covers(now: &serde_json::Value, then: &serde_json::Value) -> bool {
    use serde_json::Value::{Array, Object};
    match (now, then) {
        (Object(now), Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| covers(now, then)))
        }
        (Array(now), Array(then)) => {
            now.len() >= then.len() && now.iter().zip(then).all(|(now, then)| covers(now, then))
        }
        _ => now == then,
    }
}

#[tokio::test]
async fn a_stored_data_folder_opens_whole() {
    for fixture in std::fs::read_dir(FIXTURES).unwrap().map(|entry| entry.unwrap().path()) {
        let lab = lab();
        let mut plane = ControlPlane::init(&lab, SINGLE_NODE).await.unwrap();
        let node = &mut plane.nodes[0];
        assert!(
            Command::new("cp")
                .arg("-r")
                .args([&fixture.join("node/."), &node.dir])
                .status()
                .unwrap()
                .success()
        );
        node.configure(&format!("listen = {:?}", node.address())).unwrap();
        let token = std::fs::read_to_string(fixture.join("token")).unwrap();
        std::fs::write(
            plane.dir.join("admin.toml"),
            format!(
                "endpoints = [{:?}]\nca = \"ca.pem\"\ntoken = {:?}\n",
                node.address(),
                token.trim()
            ),
        )
        .unwrap();
        plane.start_all().await.unwrap();

        let printed: serde_json::Map<_, _> =
            serde_json::from_slice(&std::fs::read(fixture.join("printed.json")).unwrap()).unwrap();
        assert!(!printed.is_empty());
        for (line, then) in printed {
            let now = plane.json_line(&line).await.unwrap();
            assert!(covers(&now, &then), "{line} gave {then}, and now gives {now}");
        }
        plane.json_line("app create newer").await.unwrap();
    }
}
