//! Brokers whose statistics are off, or old.

use super::*;

async fn set_up(lab: Lab) -> Testbed {
    let options = without_statistics();
    let testbed = Testbed::start_with(lab, Layout::SMALL, &options, &options).await.unwrap();
    let a = &testbed.a.brokers[0];
    for (name, kind) in [("one", "classic"), ("two", "quorum"), ("log", "stream")] {
        declare(a, name, kind, json!({})).await;
    }
    bind(a, ("feed", "fanout"), "q/one", "").await;
    publish(a, "", "log", 1).await;
    testbed
}

async fn an_empty_single_active_pair_switches_at_once(testbed: &Testbed) {
    testbed
        .plane
        .ok(&["apply", "-f", &testbed.write_fleet(r#"mode = "single-active""#).unwrap()])
        .await
        .unwrap();
    testbed.wait_until_ready().await.unwrap();
    testbed.plane.ok(&["switch", "main", "--to", "b"]).await.unwrap();
    testbed.plane.wait_for_target("dc1", "b").await.unwrap();
    assert_contains(
        testbed.plane.events("switch").await.unwrap().concat(),
        &["on a have run out, and each of its queues is read first"],
    );
}

async fn dropped_messages_are_shown_as_unknown_not_zero(testbed: &mut Testbed) {
    let a = &testbed.a.brokers[0];
    let bounded = testbed.write_fleet("federation = \"exchange\"\nlink_backlog = 100").unwrap();
    testbed.plane.ok(&["apply", "--overwrite", "-f", &bounded]).await.unwrap();
    wait_for_api(a, "exchanges/%2F/feed/bindings/source", |all| {
        all.to_string().contains("federation: feed")
    })
    .await;
    testbed.wait_until_ready().await.unwrap();
    testbed.b.brokers[0].process().unwrap().kill();
    publish(&testbed.a.brokers[0], "feed", "", 1_200).await;
    let is_unknown = |status: &Value| {
        let link = &status["pairs"][0]["links"][0];
        link["dropped"].is_null() && link["dropped_at_least"] == 1_000
    };
    testbed.plane.until(&["status"], is_unknown).await.unwrap();
    assert_contains(testbed.plane.ok(&["status"]).await.unwrap(), &["unknown, at least 1000"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_vhost_that_is_set_on_another_pair_is_moved_and_old_statistics_hide_no_message() {
    let options = ClusterOptions {
        settings: "collect_statistics_interval = 30000",
        ..ClusterOptions::new(release(), 1)
    };
    let testbed = Testbed::start_with(lab(), Layout::SMALL, &options, &options).await.unwrap();
    let (plane, a, b) = (&testbed.plane, &testbed.a.brokers[0], &testbed.b.brokers[0]);
    declare(a, "todo", "classic", json!({})).await;
    bind(a, ("jobs", "topic"), "q/todo", "job.*").await;
    let pairs = "clusters = [\"a\"]\n[[pair]]\nname = \"spare\"\nclusters = [\"b\"]";
    let fleet = tandem_lab::fleet_file(&[&testbed.a, &testbed.b], "")
        .replace(r#"clusters = ["a", "b"]"#, pairs);
    plane.ok(&["apply", "-f", &testbed.lab.write("fleet.toml", &fleet).unwrap()]).await.unwrap();
    plane.wait_for_health("b", "healthy").await.unwrap();
    let elsewhere =
        testbed.lab.write("fleet.toml", fleet.replace("main = 100", "spare = 100")).unwrap();
    assert_contains(
        plane.refused(&["apply", "-f", &elsewhere]).await.unwrap(),
        &["fleet.toml, line", "tandem route move orders"],
    );

    let proxy = proxy(&testbed, "dc1").await;
    let (_connection, channel) = open(&proxy.address()).await;
    send(&channel, "jobs", "job.new", 200).await;
    assert_contains(
        plane.ok(&["route", "set", "orders", "--pair", "spare"]).await.unwrap(),
        &["began to move orders to spare"],
    );
    send(&channel, "jobs", "job.new", 243).await;
    let waits =
        |list: &Value| list["moves"][0]["waiting_for"].to_string().contains("consumers to take");
    let moves = plane.until(&["route", "moves"], waits).await.unwrap();
    assert_contains(moves.to_string(), &[&format!("take {} in", depth(a, "todo").await.unwrap())]);
    wait_for_depth(&[a, b], "todo", 443).await;

    let mut consumer = consume(&channel, "todo", true).await;
    for _ in 0..443 {
        next(&mut consumer).await;
    }
    // Without --force, the move would wait for three refreshes of the statistics.
    assert_eq!(
        plane.json_line("route move orders --to spare --force").await.unwrap()["pairs"],
        json!({ "spare": 100 })
    );
    plane.ok(&["apply", "-f", &elsewhere]).await.unwrap();
}

scenes! {
    mod turned_off;
    set_up: set_up;
    an_empty_single_active_pair_switches_at_once;
    dropped_messages_are_shown_as_unknown_not_zero
        after an_empty_single_active_pair_switches_at_once;
}
