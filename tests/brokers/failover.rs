//! Real faults, with traffic that follows the directions.

use serde_json::{Value, json};
use tandem_lab::{Alarm, Layout, Stand, Traffic, connect};

use super::{QUICK_RETURN, release};
use crate::support::*;

async fn stand(layout: Layout, brokers: [usize; 2], pair: &str) -> (Stand, Traffic) {
    let stand = Stand::start(lab(), layout, release(), brokers).await.unwrap();
    stand.apply(pair).await.unwrap();
    let traffic = Traffic::start(stand.plane.context("proxy").unwrap(), "dc1").await.unwrap();
    (stand, traffic)
}

fn consuming(directions: &Value) -> String {
    directions["consume"]
        .as_array()
        .unwrap()
        .iter()
        .map(|target| target["cluster"].as_str().unwrap())
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_fault_has_its_verdict_and_loses_nothing() {
    let (mut stand, traffic) = stand(Layout::RECOMMENDED, [1, 1], QUICK_RETURN).await;
    let (plane, broker) = (&stand.plane, &mut stand.a.brokers[0]);
    let away = async |health: &str, detail: &str, consume: &str| {
        assert_has(plane.sees("a", health).await.unwrap()["detail"].to_string(), &[detail]);
        assert_eq!(consuming(&plane.publishes_to("dc1", "b").await.unwrap()), consume);
        traffic.flows_to("b").await.unwrap();
    };

    for (alarm, detail) in [(Alarm::Memory, "memory alarm"), (Alarm::Disk, "disk alarm")] {
        traffic.set_consuming(false);
        traffic.until("a has a backlog", |ledger| ledger.waiting_on("a") > 50).await.unwrap();
        broker.raise(alarm).await.unwrap();
        away("blocked", detail, "ab").await;
        traffic.set_consuming(true);
        traffic
            .until("the blocked cluster is drained", |ledger| ledger.waiting_on("a") == 0)
            .await
            .unwrap();
        assert_has(
            plane.ok(&["explain", "orders", "--site", "dc1"]).await.unwrap(),
            &[&format!("Why: a is blocked ({detail})"), "moved from a to b"],
        );
        broker.clear(alarm).await.unwrap();
        traffic.flows_to("a").await.unwrap();
    }

    broker.process().unwrap().freeze();
    away("down", "silent", "b").await;
    broker.process().unwrap().thaw();
    traffic.flows_to("a").await.unwrap();

    broker.process().unwrap().kill();
    away("down", "stopped", "b").await;
    broker.start().await.unwrap();
    plane
        .until(&["explain", "orders", "--site", "dc1"], |why| {
            why.to_string().contains("times in a row")
        })
        .await
        .unwrap();
    traffic.flows_to("a").await.unwrap();
    // Its links are back too.
    stand.ready().await.unwrap();

    assert_eq!(traffic.finish().await.lost, 0);
    let moves = plane.events("moved").await.unwrap();
    assert_eq!(moves.iter().filter(|moved| moved.contains("in dc1")).count(), 8, "{moves:#?}");
}

/// After a rolling restart, the broker that was restarted last leads nothing.
async fn rebalances(stand: &Stand) {
    // With fewer queues, the other two may each lead no more than their share.
    for number in 0..5 {
        connect(&stand.a.brokers[0].amqp(), &format!("led-{number}"), "quorum").await.unwrap();
    }
    let balance = ["balance", "a"];
    let is_even = |even: bool| move |all: &Value| all["clusters"][0]["even"] == even;
    let before = stand.plane.until(&balance, is_even(false)).await.unwrap();
    assert_eq!(before["clusters"][0]["brokers"].as_array().unwrap().len(), 3);
    stand.plane.ok(&["balance", "a", "--rebalance"]).await.unwrap();
    stand.plane.until(&balance, is_even(true)).await.unwrap();
    assert_eq!(stand.plane.events("balance").await.unwrap().len(), 1);
    let check = stand.plane.run(&["check", "main"]).await.unwrap().stdout;
    assert_has(
        &check,
        &[
            "b has too few brokers: 1",
            r#"a has applications that would not follow a failover: user "tandem""#,
        ],
    );
    assert!(!check.contains("other brokers"), "{check}");
}

#[tokio::test(flavor = "multi_thread")]
async fn heavy_rolling_restart_withdraws_each_broker_and_moves_nothing_but_a_frozen_one_does() {
    let (mut stand, traffic) = stand(Layout::SMALL, [3, 1], QUICK_RETURN).await;
    let get = ["route", "get", "orders", "--site", "dc1"];
    let all: Vec<String> = stand.a.brokers.iter().map(|broker| broker.amqp()).collect();
    for broker in &mut stand.a.brokers {
        broker.process().unwrap().terminate().await.unwrap();
        stand.plane.sees("a", "degraded").await.unwrap();
        let others: Vec<_> = all.iter().filter(|endpoint| **endpoint != broker.amqp()).collect();
        assert_eq!(stand.plane.json(&get).await.unwrap()["publish"][0]["endpoints"], json!(others));
        traffic.flows_to("a").await.unwrap();
        broker.start().await.unwrap();
        stand.plane.sees("a", "healthy").await.unwrap();
    }
    assert_eq!(
        stand.plane.events("moved").await.unwrap(),
        [""; 0],
        "{:#?}",
        stand.plane.events("verdict").await
    );

    rebalances(&stand).await;

    // An alarm on one broker blocks them all.
    stand.a.brokers[1].raise(Alarm::Memory).await.unwrap();
    stand.plane.sees("a", "blocked").await.unwrap();
    let refusal = stand.plane.refused(&["balance", "a", "--rebalance"]).await.unwrap();
    assert_has(refusal, &["not rebalanced while a is blocked"]);
    stand.a.brokers[1].clear(Alarm::Memory).await.unwrap();
    stand.settled().await.unwrap();

    stand.a.brokers[2].process().unwrap().freeze();
    stand.plane.sees("a", "partitioned").await.unwrap();
    traffic.flows_to("b").await.unwrap();
    stand.a.brokers[2].process().unwrap().thaw();
    traffic.flows_to("a").await.unwrap();
    assert_eq!(traffic.finish().await.lost, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn operators_orders_and_the_decisions_not_to_move() {
    let (stand, traffic) = stand(Layout::SMALL, [1, 1], r#"failback_after = "never""#).await;
    let (plane, a, b) = (&stand.plane, &stand.a.brokers[0], &stand.b.brokers[0]);

    assert_has(
        plane.ok(&["switch", "main", "--to", "b", "--reason", "a is old"]).await.unwrap(),
        &["a is old", "moved from a to b"],
    );
    traffic.flows_to("b").await.unwrap();
    plane.ok(&["apply", "-f", &stand.write_fleet(QUICK_RETURN).unwrap()]).await.unwrap();
    assert_has(
        plane.publishes_to("dc1", "b").await.unwrap()["reason"].to_string(),
        &["admin switched to it"],
    );
    plane.ok(&["switch", "main", "--auto"]).await.unwrap();
    traffic.flows_to("a").await.unwrap();

    plane.ok(&["maintenance", "start", "a", "--broker", &a.name()]).await.unwrap();
    traffic.flows_to("b").await.unwrap();
    assert_has(
        plane.refused(&["maintenance", "start", "b"]).await.unwrap(),
        &["no usable cluster", "--force"],
    );
    plane.ok(&["maintenance", "end", "a", "--broker", &a.name()]).await.unwrap();
    traffic.flows_to("a").await.unwrap();

    plane.ok(&["freeze"]).await.unwrap();
    a.raise(Alarm::Memory).await.unwrap();
    plane.sees("a", "blocked").await.unwrap();
    assert_has(
        plane.publishes_to("dc1", "a").await.unwrap()["reason"].to_string(),
        &["automation is frozen"],
    );

    b.raise(Alarm::Disk).await.unwrap();
    plane.sees("b", "blocked").await.unwrap();
    plane.ok(&["unfreeze"]).await.unwrap();
    assert_has(
        plane.events("held").await.unwrap().join("\n"),
        &[
            "stay on a: a is blocked (memory alarm), but there is no better cluster: b is blocked (disk alarm)",
        ],
    );
    assert_has(
        plane.refused(&["switch", "main", "--to", "b"]).await.unwrap(),
        &["b is blocked", "--force"],
    );
    assert_eq!(plane.json(&["status"]).await.unwrap()["pairs"][0]["ready"], false);

    b.clear(Alarm::Disk).await.unwrap();
    traffic.flows_to("b").await.unwrap();
    a.clear(Alarm::Memory).await.unwrap();
    stand.settled().await.unwrap();
    stand.ready().await.unwrap();
    assert_eq!(traffic.finish().await.lost, 0);
}
