//! Members come and go, certificates change, and the control plane is restored or recovered.

use serde_json::{Value, json};
use tandem_client::Client;
use tandem_lab::{Layout, Plane, eventually};
use tandem_proto::v1::ListTokensRequest;
use tandem_proto::v1::admin_client::AdminClient;

use crate::client::directed_to;
use crate::support::*;

/// Waits until exactly these nodes are members, and all of them vote and answer.
async fn members(plane: &Plane, names: &str) {
    let listed = |status: &Value| {
        let nodes = status["nodes"].as_array().unwrap().iter();
        let nodes = nodes.map(|node| {
            if node["reachable"] == true && node["role"] != "learner" {
                node["name"].as_str().unwrap()
            } else {
                "?"
            }
        });
        status["quorum"] == true && nodes.collect::<Vec<_>>().join(" ") == names
    };
    plane.until(&["status"], listed).await.unwrap();
}

/// Starts a node that must stop by itself, and gives its last words.
async fn fenced(plane: &mut Plane, name: &str) -> String {
    let mut process = plane.node(name).unwrap().spawn().unwrap();
    assert!(!process.ended().await.unwrap().success());
    process.output()
}

#[tokio::test]
async fn a_node_is_added_leads_and_is_removed_and_a_wiped_one_replaced() {
    let mut idle = Idle::start(Layout::SMALL).await;
    let plane = &mut idle.plane;
    plane.add_node(&idle.lab, "dc1-2", "dc1").await.unwrap();
    let status =
        plane.until(&["status"], |status| status["nodes"][1]["name"] == "dc1-2").await.unwrap();
    assert_eq!(status["nodes"][1]["role"], "learner");
    plane.node("dc1-2").unwrap().start().await.unwrap();
    members(plane, "dc1-1 dc1-2 dc2-1 dc3-1").await;

    assert_has(plane.refused(&["node", "lead", "dc3-1"]).await.unwrap(), &["cannot lead"]);
    eventually("it takes the lead", async || plane.ok(&["node", "lead", "dc1-2"]).await)
        .await
        .unwrap();
    assert_eq!(plane.leader().await.unwrap(), "dc1-2");
    plane.ok(&["node", "remove", "dc1-2"]).await.unwrap();
    members(plane, "dc1-1 dc2-1 dc3-1").await;
    plane.node("dc1-2").unwrap().process().unwrap().ended().await.unwrap();
    assert_has(fenced(plane, "dc1-2").await, &["it is not a member"]);

    let wiped = plane.node("dc2-1").unwrap();
    wiped.process().unwrap().kill();
    std::fs::remove_dir_all(wiped.dir.join("data")).unwrap();
    assert_has(
        fenced(plane, "dc2-1").await,
        &["not the one that its peers know it by", "tandem node replace dc2-1"],
    );
    plane.leader().await.unwrap();
    assert_has(
        plane.refused(&["node", "remove", "dc3-1"]).await.unwrap(),
        &["1 of 2 voters would answer"],
    );
    plane.ok(&["node", "replace", "dc2-1"]).await.unwrap();
    plane.node("dc2-1").unwrap().start().await.unwrap();
    members(plane, "dc1-1 dc2-1 dc3-1").await;

    plane.node("dc1-1").unwrap().process().unwrap().kill();
    idle.force("b").await;
}

#[tokio::test]
async fn the_ca_and_every_certificate_change_with_a_quorum_throughout() {
    let mut idle = Idle::start(Layout::SMALL).await;
    let (old, dir) = (idle.plane.context("admin").unwrap(), idle.plane.dir.display().to_string());
    for step in ["add-ca", "renew", "drop-old-ca"] {
        idle.plane.ok(&["cert", step, "--dir", &dir]).await.unwrap();
        for node in 0..3 {
            idle.plane.nodes[node].process().unwrap().terminate().await.unwrap();
            idle.force(["a", "b"][node % 2]).await;
            idle.plane.nodes[node].start().await.unwrap();
            members(&idle.plane, "dc1-1 dc2-1 dc3-1").await;
        }
    }
    assert!(old.connect(&idle.plane.nodes[0].address()).await.is_err());
}

#[tokio::test]
async fn live_edges_follow_an_old_backup_also_onto_blank_nodes_and_an_old_node_is_fenced() {
    let mut idle = Idle::start(Layout::SMALL).await;
    let client = Client::builder(idle.plane.context("proxy").unwrap(), "dc1").start().unwrap();
    let (mut orders, backup) =
        (client.watch("orders"), idle.lab.dir().join("backup").display().to_string());
    idle.plane.ok(&["backup", "-f", &backup]).await.unwrap();
    let damaged = idle.lab.write("damaged", &std::fs::read(&backup).unwrap()[..200]).unwrap();
    assert_has(
        idle.plane.refused(&["restore", "-f", &damaged, "--yes"]).await.unwrap(),
        &["damaged"],
    );

    for blank in [false, true] {
        idle.force("b").await;
        directed_to(&mut orders, "b").await;
        let epoch = orders.current().unwrap().epoch;
        if blank {
            for node in &mut idle.plane.nodes {
                node.process().unwrap().kill();
                std::fs::rename(node.dir.join("data"), node.dir.join("old")).unwrap();
            }
            idle.plane.start_all().await.unwrap();
        }
        eventually("the clock has passed that epoch", async || {
            anyhow::Context::context(
                (std::time::UNIX_EPOCH.elapsed()?.as_secs() > epoch).then_some(()),
                "it has not",
            )
        })
        .await
        .unwrap();
        idle.plane.ok(&["restore", "-f", &backup, "--yes"]).await.unwrap();
        directed_to(&mut orders, "a").await;
        assert!(orders.current().unwrap().epoch > epoch);
        assert_eq!(
            idle.plane
                .events("fleet")
                .await
                .unwrap()
                .iter()
                .filter(|event| *event == "added route orders")
                .count(),
            1
        );
    }

    let node = &mut idle.plane.nodes[1];
    node.process().unwrap().kill();
    std::fs::remove_dir_all(node.dir.join("data")).unwrap();
    std::fs::rename(node.dir.join("old"), node.dir.join("data")).unwrap();
    assert_has(fenced(&mut idle.plane, "dc2-1").await, &["restored or recovered without it"]);
    idle.force("b").await;
}

#[tokio::test]
async fn the_survivors_of_a_lost_majority_are_promoted_and_it_cannot_undo_that() {
    let mut idle = Idle::start(Layout(3, 2, false)).await;
    let client = Client::builder(idle.plane.context("proxy").unwrap(), "dc2").start().unwrap();
    let mut orders = client.watch("orders");
    assert_has(idle.plane.refused(&["recover", "--yes"]).await.unwrap(), &["nothing to recover"]);

    // Only dc2-2, of the survivors, gets this change. If it led, it would pass it on.
    let lead = async || idle.plane.say("node lead dc1-1").await;
    tandem_lab::eventually("dc1-1 leads", lead).await.unwrap();
    idle.plane.until(&["status"], |status| status["leader"] == "dc1-1").await.unwrap();
    idle.plane.node("dc2-1").unwrap().process().unwrap().kill();
    idle.force("a").await;
    directed_to(&mut orders, "a").await;
    let get =
        ["route", "get", "orders", "--site", "dc2", "--endpoint", &idle.plane.nodes[4].address()];
    idle.plane.until(&get, |directions| directions["publish"][0]["cluster"] == "a").await.unwrap();
    idle.plane.nodes[..3].iter_mut().for_each(|node| node.process().unwrap().kill());
    idle.plane.until(&["status"], |status| status["quorum"] == false).await.unwrap();
    idle.plane.node("dc2-1").unwrap().start().await.unwrap();

    let plan = idle
        .plane
        .until(&["recover", "--dry-run"], |plan| plan["survivors"][1].is_object())
        .await
        .unwrap();
    assert_eq!(
        (&plan["survivors"][0]["name"], &plan["may_lose_changes"]),
        (&json!("dc2-2"), &json!(true))
    );
    assert_eq!(idle.plane.json(&["status"]).await.unwrap()["quorum"], false);
    let epoch = idle.plane.json(&["recover", "--yes"]).await.unwrap()["epoch"].as_u64().unwrap();
    members(&idle.plane, "dc2-1 dc2-2").await;
    idle.plane.publishes_to("dc2", "a").await.unwrap();
    idle.force("b").await;
    directed_to(&mut orders, "b").await;
    assert_eq!(orders.current().unwrap().epoch, epoch);

    futures::future::join_all(idle.plane.nodes[..3].iter_mut().map(|node| node.start())).await;
    for node in &mut idle.plane.nodes[..3] {
        assert!(!node.process().unwrap().ended().await.unwrap().success());
        assert_has(
            node.process().unwrap().output(),
            &["restored or recovered without it", "To rejoin"],
        );
        assert!(node.dir.join("data/log").exists());
    }
    idle.plane.publishes_to("dc2", "b").await.unwrap();

    let (dir, old) = (idle.plane.dir.display().to_string(), &idle.plane.nodes[0]);
    std::fs::rename(old.dir.join("data"), old.dir.join("old")).unwrap();
    idle.plane
        .ok(&["node", "add", "dc1-1", "--site", "dc1", "--address", &old.address(), "--dir", &dir])
        .await
        .unwrap();
    idle.plane.nodes[0].start().await.unwrap();
    members(&idle.plane, "dc1-1 dc2-1 dc2-2").await;
    idle.plane.ok(&["node", "remove", "dc1-3"]).await.unwrap();
    let to_do = idle.plane.json(&["status"]).await.unwrap()["to_do"].to_string();
    assert_eq!(["dc1-1", "dc1-2", "dc1-3"].map(|name| to_do.contains(name)), [false, true, false]);
}

#[tokio::test]
async fn the_history_is_filtered_by_time_and_kind_and_names_what_a_restore_fenced() {
    let mut idle = Idle::start(Layout(2, 1, false)).await;
    let file = idle.lab.dir().join("backup").display().to_string();
    idle.plane.ok(&["backup", "-f", &file]).await.unwrap();
    idle.force("b").await;
    idle.plane.node("dc2-1").unwrap().process().unwrap().kill();
    idle.plane
        .until(&["status"], |it| it["quorum"] == true && it["leader"] != "dc2-1")
        .await
        .unwrap();
    idle.plane.ok(&["restore", "-f", &file, "--yes", "--reason", "a bad apply"]).await.unwrap();
    let events = async |flags: &[&str]| {
        let history = idle.plane.json(&[&["events"], flags].concat()).await.unwrap();
        history["events"].as_array().unwrap().clone()
    };
    let [switch] = &events(&["--kind", "Switch"]).await[..] else { panic!() };
    let time = switch["time"].as_str().unwrap();
    let since = events(&["--kind", "control-plane,token", "--since", time]).await;
    let own = since.iter().filter(|it| it["actor"] == "admin").map(|it| it["message"].to_string());
    assert_has(own.collect::<String>(), &["restored the backup", "a bad apply", "fenced dc2-1"]);
    assert!(
        since.iter().all(|it| it["kind"] == "control-plane" && it["time"].as_str() >= Some(time))
    );
    let before = events(&["--until", time, "--since", "2020-01-01"]).await;
    assert!(!before.is_empty() && before.iter().all(|it| it["time"].as_str() < Some(time)));
    for (flags, cause) in [
        (["--kind", "moves"], "must be one of"),
        (["--since", "yesterday"], "or an age"),
        (["--since=1h", "--until=2h"], "earlier than"),
    ] {
        assert_has(
            idle.plane.refused(&[&["events"], &flags[..]].concat()).await.unwrap(),
            &[cause],
        );
    }
}

#[tokio::test]
async fn a_survivor_that_has_missed_a_change_of_members_plans_no_recovery() {
    let mut idle = Idle::start(Layout(2, 2, false)).await;
    idle.plane.node("dc2-1").unwrap().process().unwrap().kill();
    tandem_lab::eventually("the others take changes", async || idle.plane.ok(&["freeze"]).await)
        .await
        .unwrap();
    idle.plane.add_node(&idle.lab, "dc1-3", "dc1").await.unwrap();
    // dc2-2 too, or as a leader it would bring dc2-1 up to date.
    idle.plane.nodes[..4].iter_mut().for_each(|node| node.process().unwrap().kill());
    for node in &mut idle.plane.nodes[2..4] {
        node.start().await.unwrap();
    }

    let plan = idle.plane.until(&["recover", "--dry-run"], |plan| plan["survivors"][1].is_object());
    assert_has(plan.await.unwrap()["lost"].to_string(), &["dc1-3"]);
    let behind = ["recover", "--yes", "--endpoint", &idle.plane.nodes[2].address()];
    assert_has(idle.plane.refused(&behind).await.unwrap(), &["missed a change", "ask dc2-2"]);
}

#[tokio::test]
async fn a_restore_keeps_a_token_revoked_and_lists_it_first_where_no_node_knows() {
    let mut idle = Idle::start(LONE).await;
    let (token, backup) =
        (idle.plane.token("former", "admin").await.unwrap(), idle.lab.dir().join("backup"));
    let backup = backup.to_str().unwrap();
    idle.plane.ok(&["backup", "-f", backup]).await.unwrap();
    idle.plane.ok(&["token", "revoke", "former"]).await.unwrap();
    let works = async |plane: &Plane| {
        let connection = plane.connect_as(0, &token).await.unwrap();
        AdminClient::new(connection).list_tokens(ListTokensRequest {}).await.is_ok()
    };
    // The second is in another epoch than the revocation.
    for _ in 0..2 {
        let restore = idle.plane.run(&["restore", "-f", backup, "--yes"]).await.unwrap();
        assert!(restore.ok && !works(&idle.plane).await, "{restore:?}");
        assert_has(restore.stderr, &["stay revoked:\n  admin token former"]);
    }

    let node = &mut idle.plane.nodes[0];
    node.process().unwrap().kill();
    std::fs::remove_dir_all(node.dir.join("data")).unwrap();
    idle.plane.start_all().await.unwrap();
    // Past the backup's revision, in the same epoch.
    for i in 0..20 {
        idle.plane.token(&format!("since-{i}"), "viewer").await.unwrap();
    }
    let asked = idle.plane.json(&["restore", "-f", backup, "--dry-run"]).await;
    assert_eq!(asked.unwrap()["brought_back"], json!(["admin token former"]));
    let asked = idle.plane.run(&["restore", "-f", backup]).await.unwrap();
    assert!(!asked.ok && !works(&idle.plane).await);
    assert_has(asked.stdout + &asked.stderr, &["brings these back", "former", "add --yes"]);
    idle.plane.ok(&["restore", "-f", backup, "--yes"]).await.unwrap();
    assert!(works(&idle.plane).await);
}
