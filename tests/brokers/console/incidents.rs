//! What the console and the command line say when something is wrong.

use serde_json::json;
use tandem_lab::Alarm;

use super::super::helpers::{publish, put, wait_for_api, wait_for_obstacle};
use super::*;

pub(super) async fn the_overview_follows_a_failover_without_a_reload(console: &Console) {
    let Console { browser, testbed, .. } = console;
    browser
        .wait_for_text(&[
            "dc1 publishes to a",
            "★ leader",
            "witness",
            "✓ link up",
            "✓ ready to fail over",
        ])
        .await;
    browser.wait_for_text(&["✓ Nothing.", "No recent failover"]).await;
    browser.run("window.isSamePage = true").await.unwrap();
    testbed.a.brokers[0].raise(Alarm::Memory).await.unwrap();
    browser.wait_for_text(&["dc1 publishes to b", "✕ blocked", "memory alarm"]).await;
    browser
        .wait_for_text(&[
            "a is blocked",
            "It sends the publishers of main in dc1 to b.",
            "let consumers empty its queues",
        ])
        .await;
    browser.text_of("figure:has(.fault) figcaption").await;
    browser.inspect("overview").await;
    testbed.a.brokers[0].clear(Alarm::Memory).await.unwrap();
    browser.wait_for_text(&["dc1 publishes to a", "✓ ready to fail over"]).await;
    assert_eq!(browser.run("return window.isSamePage").await.unwrap(), true);
}

pub(super) async fn every_metric_of_the_dashboard_and_the_alerts_is_exported(console: &Console) {
    let testbed = &console.testbed;
    let b = &testbed.b.brokers[0];
    for (queue, kind, count) in [("invoices", "quorum", 100), ("parcels", "classic", 37)] {
        put(
            b,
            &format!("queues/%2F/{queue}"),
            json!({ "durable": true, "arguments": { "x-queue-type": kind } }),
        )
        .await;
        publish(b, "", queue, count).await;
    }
    let counted = async || {
        let (_, metrics) = testbed.plane.https(&testbed.plane.nodes[0], "/metrics").await?;
        anyhow::ensure!(
            metrics.lines().any(|line| line == r#"tandem_cluster_backlog{cluster="b"} 137"#)
        );
        Ok(())
    };
    tandem_lab::eventually("the backlog is known", counted).await.unwrap();
    // Some exist only while a queue is protected.
    let protect = format!("{QUICK_RETURN}\nprotect = [{{ queues = \"^orders\" }}]");
    testbed.apply(&protect).await.unwrap();
    crate::deploy::assert_metrics_are_exported(testbed).await;
    testbed.apply(QUICK_RETURN).await.unwrap();
}

pub(super) async fn a_dead_cluster_is_shown_with_its_last_backlog(console: &mut Console) {
    let Console { browser, testbed, .. } = console;
    testbed.b.brokers[0].process().unwrap().kill();
    testbed.plane.wait_for_health("b", "down").await.unwrap();
    browser
        .open(
            "/readiness",
            "b is down; last known backlog: 137 messages (100 in invoices, 37 in parcels)",
        )
        .await;
    let page = browser.wait_for_text(&["✕ blocks", "start its brokers"]).await;
    let checked = testbed.plane.run(&["check"]).await.unwrap().stdout;
    assert_eq!(
        [page.matches("✕ blocks").count(), checked.matches("start its brokers").count()],
        [1, 1],
        "{page}{checked}"
    );
    for wrong in ["administrator", "tandem status"] {
        assert!(!page.contains(wrong) && !checked.contains(wrong), "{page}{checked}");
    }
    browser.inspect("readiness").await;
    browser.open("/backlog", "100 (last known)").await;
    browser.fill("main form[role=search]", &[("q", "PARC")]).await;
    browser.wait_for_text(&["37 (last known)", "1 to 2 of 2"]).await;
    browser.inspect("backlog").await;
    browser.open("/", "Start the brokers of b").await;
    assert_contains(browser.text_of("#wrong").await, &["b is down", "137 messages"]);
}

pub(super) async fn a_node_without_a_quorum_says_so_and_goes_on_reporting(console: &mut Console) {
    let Console { browser, testbed, .. } = console;
    browser.open("/", "Overview").await;
    testbed.plane.nodes[2..].iter_mut().for_each(|node| node.process().unwrap().kill());
    browser.wait_for_text(&["No quorum: dc1-1", "dc2-1 ✕ unreachable", "dc2 publishes to a"]).await;
    browser.inspect("no-quorum").await;
    testbed.a.brokers[0].process().unwrap().kill();
    browser.wait_for_text(&["a in dc1: ✕ down", "a is down"]).await;
    let (_, metrics) = testbed.plane.https(&testbed.plane.nodes[0], "/metrics").await.unwrap();
    assert_contains(metrics, &[r#"tandem_cluster_health{cluster="a",site="dc1",health="down"} 1"#]);
    testbed.plane.nodes[0].process().unwrap().kill();
    browser.wait_for_text(&["dc1-1 does not answer"]).await;
}

pub(super) async fn drift_is_shown_with_both_values_and_mended(console: &mut Console) {
    let testbed = &mut console.testbed;
    let browser = Browser::signed_in(&testbed.lab, &testbed.plane, "root", "admin").await;
    let brokers = [&testbed.a.brokers[0], &testbed.b.brokers[0]];
    // Both exist before Tandem can copy either.
    testbed.plane.nodes.iter_mut().for_each(|node| node.process().unwrap().freeze());
    for (broker, kind) in brokers.into_iter().zip(["fanout", "direct"]) {
        put(broker, "exchanges/%2F/prices", json!({ "type": kind, "durable": true })).await;
    }
    testbed.plane.nodes.iter_mut().for_each(|node| node.process().unwrap().thaw());
    wait_for_obstacle(testbed, "prices").await;
    browser.open("/readiness", "prices").await;
    browser.wait_for_text(&["fanout", "direct", "Keep what a has"]).await;
    browser.inspect("drift").await;
    browser.press("#sync-a").await;
    browser.confirm(&["On b: ", "prices"]).await;
    wait_for_api(brokers[1], "exchanges/%2F/prices", |it| it["type"] == "fanout").await;
    testbed.wait_until_settled().await.unwrap();
}
