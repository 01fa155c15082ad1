//! Real faults, with traffic that follows the directions.

use serde_json::{Value, json};
use tandem_lab::{Alarm, ControlPlane, Lab, Layout, Traffic, connect};

use super::QUICK_RETURN;
use super::helpers::{PairWithTraffic, assert_nothing_moved};
use crate::support::*;

fn consuming(directions: &Value) -> String {
    directions["consume"]
        .as_array()
        .unwrap()
        .iter()
        .map(|target| target["cluster"].as_str().unwrap())
        .collect()
}

async fn set_up_for_faults(lab: Lab) -> PairWithTraffic {
    PairWithTraffic::start(lab, Layout::RECOMMENDED, [1, 1], QUICK_RETURN).await
}

/// Waits until a has the verdict `health` for the reason `detail`, and dc1 publishes to b. `consume` has the
/// names of the clusters that dc1 must then consume from, run together.
async fn fails_over(
    plane: &ControlPlane,
    traffic: &Traffic,
    health: &str,
    detail: &str,
    consume: &str,
) {
    assert_contains(
        plane.wait_for_health("a", health).await.unwrap()["detail"].to_string(),
        &[detail],
    );
    assert_eq!(consuming(&plane.wait_for_target("dc1", "b").await.unwrap()), consume);
    traffic.wait_for_confirms_from("b").await.unwrap();
}

async fn check_alarm(fixture: &mut PairWithTraffic, alarm: Alarm, detail: &str) {
    let (testbed, traffic) = fixture.parts();
    let (plane, broker) = (&testbed.plane, &testbed.a.brokers[0]);
    traffic.set_consuming(false);
    traffic.until("a has a backlog", |ledger| ledger.waiting_on("a") > 50).await.unwrap();
    broker.raise(alarm).await.unwrap();
    fails_over(plane, traffic, "blocked", detail, "ab").await;
    traffic.set_consuming(true);
    traffic
        .until("the blocked cluster is drained", |ledger| ledger.waiting_on("a") == 0)
        .await
        .unwrap();
    assert_contains(
        plane.ok(&["explain", "orders", "--site", "dc1"]).await.unwrap(),
        &[&format!("Why: a is blocked ({detail})"), "moved from a to b"],
    );
    broker.clear(alarm).await.unwrap();
    traffic.wait_for_confirms_from("a").await.unwrap();
}

async fn a_memory_alarm_moves_publishers_and_keeps_consumers(fixture: &mut PairWithTraffic) {
    check_alarm(fixture, Alarm::Memory, "memory alarm").await;
}

async fn a_disk_alarm_moves_publishers_and_keeps_consumers(fixture: &mut PairWithTraffic) {
    check_alarm(fixture, Alarm::Disk, "disk alarm").await;
}

async fn a_frozen_broker_is_down_and_silent(fixture: &mut PairWithTraffic) {
    let (testbed, traffic) = fixture.parts();
    let (plane, broker) = (&testbed.plane, &mut testbed.a.brokers[0]);
    broker.process().unwrap().freeze();
    fails_over(plane, traffic, "down", "silent", "b").await;
    broker.process().unwrap().thaw();
    traffic.wait_for_confirms_from("a").await.unwrap();
}

async fn a_killed_broker_is_down_and_its_return_is_delayed_after_repeated_faults(
    fixture: &mut PairWithTraffic,
) {
    let (testbed, traffic) = fixture.parts();
    let (plane, broker) = (&testbed.plane, &mut testbed.a.brokers[0]);
    broker.process().unwrap().kill();
    fails_over(plane, traffic, "down", "stopped", "b").await;
    broker.start().await.unwrap();
    plane
        .until(&["explain", "orders", "--site", "dc1"], |why| {
            why.to_string().contains("times in a row")
        })
        .await
        .unwrap();
    traffic.wait_for_confirms_from("a").await.unwrap();
    // Ready means that a's links are back too.
    testbed.wait_until_ready().await.unwrap();
}

async fn the_four_faults_make_eight_moves_and_lose_nothing(fixture: &mut PairWithTraffic) {
    fixture.stop_traffic().await;
    let moves = fixture.testbed.plane.events("moved").await.unwrap();
    assert_eq!(moves.iter().filter(|moved| moved.contains("in dc1")).count(), 8, "{moves:#?}");
}

/// After a rolling restart, the broker that was restarted last leads nothing.
async fn a_rebalance_evens_out_the_queue_leaders(fixture: &mut PairWithTraffic) {
    let testbed = &fixture.testbed;
    // With fewer queues, the other two may each lead no more than their share.
    for number in 0..5 {
        connect(&testbed.a.brokers[0].amqp(), &format!("led-{number}"), "quorum").await.unwrap();
    }
    let balance = ["balance", "a"];
    let is_even = |even: bool| move |all: &Value| all["clusters"][0]["even"] == even;
    let before = testbed.plane.until(&balance, is_even(false)).await.unwrap();
    assert_eq!(before["clusters"][0]["brokers"].as_array().unwrap().len(), 3);
    testbed.plane.ok(&["balance", "a", "--rebalance"]).await.unwrap();
    testbed.plane.until(&balance, is_even(true)).await.unwrap();
    assert_eq!(testbed.plane.events("balance").await.unwrap().len(), 1);
    let check = testbed.plane.run(&["check", "main"]).await.unwrap().stdout;
    assert_contains(
        &check,
        &[
            "b has too few brokers: 1",
            r#"a has applications that would not follow a failover: user "tandem""#,
        ],
    );
    assert!(!check.contains("other brokers"), "{check}");
}

async fn set_up_three_brokers(lab: Lab) -> PairWithTraffic {
    PairWithTraffic::start(lab, Layout::SMALL, [3, 1], QUICK_RETURN).await
}

async fn a_rolling_restart_withdraws_each_broker_and_moves_nothing(fixture: &mut PairWithTraffic) {
    let (testbed, traffic) = fixture.parts();
    let get = ["route", "get", "orders", "--site", "dc1"];
    let all: Vec<String> = testbed.a.brokers.iter().map(|broker| broker.amqp()).collect();
    for broker in &mut testbed.a.brokers {
        broker.process().unwrap().terminate().await.unwrap();
        testbed.plane.wait_for_health("a", "degraded").await.unwrap();
        let others: Vec<_> = all.iter().filter(|endpoint| **endpoint != broker.amqp()).collect();
        assert_eq!(
            testbed.plane.json(&get).await.unwrap()["publish"][0]["endpoints"],
            json!(others)
        );
        traffic.wait_for_confirms_from("a").await.unwrap();
        broker.start().await.unwrap();
        testbed.plane.wait_for_health("a", "healthy").await.unwrap();
    }
    assert_nothing_moved(testbed).await;
}

async fn an_alarm_on_one_broker_blocks_the_cluster(fixture: &mut PairWithTraffic) {
    let testbed = &fixture.testbed;
    testbed.a.brokers[1].raise(Alarm::Memory).await.unwrap();
    testbed.plane.wait_for_health("a", "blocked").await.unwrap();
    let refusal = testbed.plane.refused(&["balance", "a", "--rebalance"]).await.unwrap();
    assert_contains(refusal, &["not rebalanced while a is blocked"]);
    testbed.a.brokers[1].clear(Alarm::Memory).await.unwrap();
    testbed.wait_until_settled().await.unwrap();
}

async fn one_frozen_broker_moves_the_traffic(fixture: &mut PairWithTraffic) {
    let (testbed, traffic) = fixture.parts();
    testbed.a.brokers[2].process().unwrap().freeze();
    testbed.plane.wait_for_health("a", "partitioned").await.unwrap();
    traffic.wait_for_confirms_from("b").await.unwrap();
    testbed.a.brokers[2].process().unwrap().thaw();
    traffic.wait_for_confirms_from("a").await.unwrap();
}

async fn the_restarts_and_faults_lose_nothing(fixture: &mut PairWithTraffic) {
    fixture.stop_traffic().await;
}

async fn set_up_for_commands(lab: Lab) -> PairWithTraffic {
    PairWithTraffic::start(lab, Layout::SMALL, [1, 1], r#"failback_after = "never""#).await
}

/// Leaves the pair with a quick return, which the later scenes need.
async fn a_switch_outlasts_an_apply_until_it_is_ended(fixture: &mut PairWithTraffic) {
    let (testbed, traffic) = fixture.parts();
    let plane = &testbed.plane;
    assert_contains(
        plane.ok(&["switch", "main", "--to", "b", "--reason", "a is old"]).await.unwrap(),
        &["a is old", "moved from a to b"],
    );
    traffic.wait_for_confirms_from("b").await.unwrap();
    plane.ok(&["apply", "-f", &testbed.write_fleet(QUICK_RETURN).unwrap()]).await.unwrap();
    assert_contains(
        plane.wait_for_target("dc1", "b").await.unwrap()["reason"].to_string(),
        &["admin switched to it"],
    );
    plane.ok(&["switch", "main", "--auto"]).await.unwrap();
    traffic.wait_for_confirms_from("a").await.unwrap();
}

async fn maintenance_moves_traffic_and_is_refused_for_the_last_cluster(
    fixture: &mut PairWithTraffic,
) {
    let (testbed, traffic) = fixture.parts();
    let (plane, a) = (&testbed.plane, &testbed.a.brokers[0]);
    plane.ok(&["maintenance", "start", "a", "--broker", &a.name()]).await.unwrap();
    traffic.wait_for_confirms_from("b").await.unwrap();
    assert_contains(
        plane.refused(&["maintenance", "start", "b"]).await.unwrap(),
        &["no usable cluster", "--force"],
    );
    plane.ok(&["maintenance", "end", "a", "--broker", &a.name()]).await.unwrap();
    traffic.wait_for_confirms_from("a").await.unwrap();
}

/// Leaves automation frozen, and a blocked.
async fn a_freeze_keeps_traffic_on_a_blocked_cluster(fixture: &mut PairWithTraffic) {
    let (plane, a) = (&fixture.testbed.plane, &fixture.testbed.a.brokers[0]);
    plane.ok(&["freeze"]).await.unwrap();
    a.raise(Alarm::Memory).await.unwrap();
    plane.wait_for_health("a", "blocked").await.unwrap();
    assert_contains(
        plane.wait_for_target("dc1", "a").await.unwrap()["reason"].to_string(),
        &["automation is frozen"],
    );
}

async fn traffic_stays_while_no_cluster_is_better(fixture: &mut PairWithTraffic) {
    let (testbed, traffic) = fixture.parts();
    let (plane, a, b) = (&testbed.plane, &testbed.a.brokers[0], &testbed.b.brokers[0]);
    b.raise(Alarm::Disk).await.unwrap();
    plane.wait_for_health("b", "blocked").await.unwrap();
    plane.ok(&["unfreeze"]).await.unwrap();
    assert_contains(
        plane.events("held").await.unwrap().join("\n"),
        &[
            "stay on a: a is blocked (memory alarm), but there is no better cluster: b is blocked (disk alarm)",
        ],
    );
    assert_contains(
        plane.refused(&["switch", "main", "--to", "b"]).await.unwrap(),
        &["b is blocked", "--force"],
    );
    assert_eq!(plane.json(&["status"]).await.unwrap()["pairs"][0]["ready"], false);

    b.clear(Alarm::Disk).await.unwrap();
    traffic.wait_for_confirms_from("b").await.unwrap();
    a.clear(Alarm::Memory).await.unwrap();
    testbed.wait_until_settled().await.unwrap();
    testbed.wait_until_ready().await.unwrap();
}

async fn the_commands_lose_nothing(fixture: &mut PairWithTraffic) {
    fixture.stop_traffic().await;
}

scenes! {
    mod each_fault;
    set_up: set_up_for_faults;
    a_memory_alarm_moves_publishers_and_keeps_consumers;
    a_disk_alarm_moves_publishers_and_keeps_consumers;
    a_frozen_broker_is_down_and_silent;
    a_killed_broker_is_down_and_its_return_is_delayed_after_repeated_faults
        after a_frozen_broker_is_down_and_silent;
    the_four_faults_make_eight_moves_and_lose_nothing
        after a_memory_alarm_moves_publishers_and_keeps_consumers,
            a_disk_alarm_moves_publishers_and_keeps_consumers,
            a_killed_broker_is_down_and_its_return_is_delayed_after_repeated_faults;
}

scenes! {
    mod heavy_three_brokers;
    set_up: set_up_three_brokers;
    a_rolling_restart_withdraws_each_broker_and_moves_nothing;
    a_rebalance_evens_out_the_queue_leaders
        after a_rolling_restart_withdraws_each_broker_and_moves_nothing;
    an_alarm_on_one_broker_blocks_the_cluster;
    one_frozen_broker_moves_the_traffic;
    the_restarts_and_faults_lose_nothing
        after a_rolling_restart_withdraws_each_broker_and_moves_nothing,
            an_alarm_on_one_broker_blocks_the_cluster,
            one_frozen_broker_moves_the_traffic;
}

scenes! {
    mod operator_commands;
    set_up: set_up_for_commands;
    a_switch_outlasts_an_apply_until_it_is_ended;
    maintenance_moves_traffic_and_is_refused_for_the_last_cluster
        after a_switch_outlasts_an_apply_until_it_is_ended;
    a_freeze_keeps_traffic_on_a_blocked_cluster after a_switch_outlasts_an_apply_until_it_is_ended;
    traffic_stays_while_no_cluster_is_better after a_freeze_keeps_traffic_on_a_blocked_cluster;
    the_commands_lose_nothing
        after maintenance_moves_traffic_and_is_refused_for_the_last_cluster,
            traffic_stays_while_no_cluster_is_better;
}
