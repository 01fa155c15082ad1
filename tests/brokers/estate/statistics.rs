//! Brokers whose statistics are off, or old.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn without_statistics_an_empty_pair_switches_at_once_and_drops_are_not_zero() {
    let options = without_statistics();
    let mut stand = Stand::start_with(lab(), Layout::SMALL, &options, &options).await.unwrap();
    let a = &stand.a.brokers[0];
    for (name, kind) in [("one", "classic"), ("two", "quorum"), ("log", "stream")] {
        declare(a, name, kind, json!({})).await;
    }
    bind(a, ("feed", "fanout"), "q/one", "").await;
    publish(a, "", "log", 1).await;
    stand
        .plane
        .ok(&["apply", "-f", &stand.write_fleet(r#"mode = "single-active""#).unwrap()])
        .await
        .unwrap();
    stand.ready().await.unwrap();
    stand.plane.ok(&["switch", "main", "--to", "b"]).await.unwrap();
    stand.plane.publishes_to("dc1", "b").await.unwrap();
    assert_has(
        stand.plane.events("switch").await.unwrap().concat(),
        &["on a have run out, and each of its queues is read first"],
    );

    let bounded = stand.write_fleet("federation = \"exchange\"\nlink_backlog = 100").unwrap();
    stand.plane.ok(&["apply", "--overwrite", "-f", &bounded]).await.unwrap();
    shows(a, "exchanges/%2F/feed/bindings/source", |all| {
        all.to_string().contains("federation: feed")
    })
    .await;
    stand.ready().await.unwrap();
    stand.b.brokers[0].process().unwrap().kill();
    publish(&stand.a.brokers[0], "feed", "", 1_200).await;
    let is_unknown = |status: &Value| {
        let link = &status["pairs"][0]["links"][0];
        link["dropped"].is_null() && link["dropped_at_least"] == 1_000
    };
    stand.plane.until(&["status"], is_unknown).await.unwrap();
    assert_has(stand.plane.ok(&["status"]).await.unwrap(), &["unknown, at least 1000"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_vhost_that_is_set_on_another_pair_is_moved_and_old_statistics_hide_no_message() {
    let options = ClusterOptions {
        settings: "collect_statistics_interval = 30000",
        ..ClusterOptions::new(release(), 1)
    };
    let stand = Stand::start_with(lab(), Layout::SMALL, &options, &options).await.unwrap();
    let (plane, a, b) = (&stand.plane, &stand.a.brokers[0], &stand.b.brokers[0]);
    declare(a, "todo", "classic", json!({})).await;
    bind(a, ("jobs", "topic"), "q/todo", "job.*").await;
    let pairs = "clusters = [\"a\"]\n[[pair]]\nname = \"spare\"\nclusters = [\"b\"]";
    let fleet = tandem_lab::fleet_file(&[&stand.a, &stand.b], "")
        .replace(r#"clusters = ["a", "b"]"#, pairs);
    plane.ok(&["apply", "-f", &stand.lab.write("fleet.toml", &fleet).unwrap()]).await.unwrap();
    plane.sees("b", "healthy").await.unwrap();
    let elsewhere =
        stand.lab.write("fleet.toml", fleet.replace("main = 100", "spare = 100")).unwrap();
    assert_has(
        plane.refused(&["apply", "-f", &elsewhere]).await.unwrap(),
        &["fleet.toml, line", "tandem route move orders"],
    );

    let proxy = proxy(&stand, "dc1").await;
    let (_connection, channel) = open(&proxy.address()).await;
    send(&channel, "jobs", "job.new", 200).await;
    assert_has(
        plane.ok(&["route", "set", "orders", "--pair", "spare"]).await.unwrap(),
        &["began to move orders to spare"],
    );
    send(&channel, "jobs", "job.new", 243).await;
    let waits =
        |list: &Value| list["moves"][0]["waiting_for"].to_string().contains("consumers to take");
    let moves = plane.until(&["route", "moves"], waits).await.unwrap();
    assert_has(moves.to_string(), &[&format!("take {} in", depth(a, "todo").await.unwrap())]);
    holds(&[a, b], "todo", 443).await;

    let mut consumer = consume(&channel, "todo", true).await;
    for _ in 0..443 {
        next(&mut consumer).await;
    }
    // Unforced, it would wait for three refreshes of the statistics.
    assert_eq!(
        plane.say("route move orders --to spare --force").await.unwrap()["pairs"],
        json!({ "spare": 100 })
    );
    plane.ok(&["apply", "-f", &elsewhere]).await.unwrap();
}
