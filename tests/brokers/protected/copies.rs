//! Making and removing copies, while both clusters are up.

use lapin::options::{BasicGetOptions, BasicRejectOptions};
use tandem_lab::{Alarm, eventually};

use super::*;
use crate::raw_client::{DEFAULT_LOGIN, Login, RawClient, message};

pub(super) async fn a_message_with_no_path_to_a_protected_queue_is_left_as_it_is(
    pair: &ProxiedPair,
) {
    let (_connection, channel) = open(&pair.proxies[0].address()).await;
    send_one(&channel, ("plain", ""), b"0", Default::default()).await;
    send_one(&channel, ("", "audit"), b"1", Default::default()).await;
    let (_direct, channel) = open(&pair.brokers()[0].name()).await;
    for _ in 0..2 {
        let got = channel
            .basic_get("audit".into(), BasicGetOptions { no_ack: true })
            .await
            .unwrap()
            .unwrap();
        assert_eq!(got.properties, BasicProperties::default());
    }
}

pub(super) async fn copies_go_as_their_messages_are_acknowledged_rejected_or_purged(
    pair: &ProxiedPair,
) {
    for queue in ["orders", "orders.quorum", "later"] {
        pair.publish_orders(queue, 10).await;
        pair.wait_for_copies("a", queue, 10).await;
        // The other site's proxy settles them too.
        let (_connection, channel) = open(&pair.proxies[1].address()).await;
        let get = async |no_ack| {
            channel.basic_get(queue.into(), BasicGetOptions { no_ack }).await.unwrap().unwrap()
        };
        get(true).await;
        get(false).await.reject(BasicRejectOptions { requeue: false }).await.unwrap();
        let (kept, acknowledged) = (get(false).await, get(false).await);
        assert!(!format!("{:?}", kept.properties).contains("tandem"));
        kept.reject(BasicRejectOptions { requeue: true }).await.unwrap();
        acknowledged.ack(Default::default()).await.unwrap();
        pair.wait_for_copies("a", queue, 7).await;
    }
    let is_whole = |it: &Value| it["uncopied"] == 0;
    pair.plane().wait_for_protection("a", "orders", is_whole).await.unwrap();
    assert_contains(pair.output("backlog status a").await, &["/ orders a sync 7 7 0"]);
    for queue in ["orders", "orders.quorum", "later"] {
        pair.purge(queue).await;
    }
}

pub(super) async fn a_direct_client_is_named_and_its_messages_are_counted(pair: &ProxiedPair) {
    pair.publish_orders("orders", 5).await;
    let (_connection, channel) = open(&pair.brokers()[0].name()).await;
    send(&channel, "amq.topic", "orders", 3).await;
    pair.plane()
        .wait_for_protection("a", "orders", |it| it["uncopied_at_least"] == 3)
        .await
        .unwrap();
    let uncopied = r#"tandem_protected_uncopied{cluster="a",vhost="/",queue="orders"}"#;
    let is_exported = async || {
        anyhow::ensure!(pair.plane().leader_metrics([uncopied]).await? == [3.0], "not yet");
        Ok(())
    };
    eventually("the metric counts them", is_exported).await.unwrap();

    let _consumer = consume(&channel, "orders", true).await;
    let is_named = async || {
        let check = pair.output("check main").await;
        anyhow::ensure!(
            check.contains("has a direct consumer") && check.contains("connects directly"),
            "{check}"
        );
        Ok(())
    };
    eventually("the check names it", is_named).await.unwrap();
    pair.wait_for_copies("a", "orders", 0).await;
}

async fn wait_for_gap(pair: &ProxiedPair, cause: &str) {
    let has_cause = |it: &Value| it["no_copies"].as_str().is_some_and(|it| it.contains(cause));
    pair.plane().wait_for_backlog("a", has_cause).await.unwrap();
    assert_contains(pair.plane().events("protection").await.unwrap().last().unwrap(), &[cause]);
}

pub(super) async fn past_the_cap_publishing_goes_on_and_says_what_has_no_copy(pair: &ProxiedPair) {
    let (_connection, channel) = open(&pair.proxies[0].address()).await;
    for _ in 0..100 {
        send_one(&channel, ("", "small"), &[0; 64 << 10], Default::default()).await;
    }
    wait_for_gap(pair, "max_bytes").await;
    // The cap holds 16 of them, and the node that removes copies holds as many.
    let is_capped = |it: &Value| {
        let copies = it["copies"].as_u64().unwrap_or_default();
        (16..=34).contains(&copies) && it["uncopied_at_least"] == 100 - copies
    };
    pair.plane().wait_for_protection("a", "small", is_capped).await.unwrap();
    pair.purge("small").await;
    pair.plane().wait_for_backlog("a", |it| it["no_copies"].is_null()).await.unwrap();
}

pub(super) async fn with_the_other_cluster_blocked_only_strict_publishers_wait(pair: &ProxiedPair) {
    let b = pair.brokers()[1];
    b.raise(Alarm::Memory).await.unwrap();
    wait_for_gap(pair, "b is blocked").await;
    let log_in = async |heartbeat| {
        let client = RawClient::connect(&pair.proxies[0].address()).await;
        client.log_in(Login { heartbeat, ..DEFAULT_LOGIN }).await.unwrap()
    };
    let mut strict = log_in(1).await;
    strict.send(message("", "strict", Vec::new())).await;
    assert_contains(format!("{:?}", strict.next().await), &["Blocked", "no copy can be made"]);
    let (_connection, channel) = open(&pair.proxies[0].address()).await;
    for queue in ["orders", "later"] {
        send(&channel, "", queue, 4).await;
    }
    // As on a broker, a blocked client need not send heartbeats. It outlasts one that is silent for longer.
    assert_contains(log_in(2).await.closed().await, &["missed its heartbeats"]);
    assert_eq!(depth(pair.brokers()[0], "strict").await.unwrap(), 0);

    b.clear(Alarm::Memory).await.unwrap();
    assert_contains(
        format!("{:?}", [strict.next().await, strict.next().await]),
        &["Unblocked", "Ack"],
    );
    pair.wait_for_copies("a", "strict", 1).await;
    for queue in ["orders", "later"] {
        pair.plane().wait_for_protection("a", queue, |it| it["uncopied"] == 4).await.unwrap();
    }
    for queue in ["orders", "later", "strict"] {
        pair.purge(queue).await;
    }
    pair.testbed.wait_until_settled().await.unwrap();
}

pub(super) async fn a_drill_proves_a_recovery(pair: &ProxiedPair) {
    pair.testbed.wait_until_ready().await.unwrap();
    let drill = "drill run main --own-messages-only --hold=0s --max-gap=1m";
    assert_eq!(pair.plane().json_line(drill).await.unwrap()["passed"], true);
    assert_contains(
        pair.plane().events("drill").await.unwrap().join("\n"),
        &["on a were recovered on b", "on b were recovered on a"],
    );
    assert!(!pair.brokers()[1].get("queues").await.unwrap().to_string().contains("drill.recovery"));
}

pub(super) async fn without_rules_nothing_is_left_of_the_copies(pair: &ProxiedPair) {
    pair.testbed.apply(QUICK_RETURN).await.unwrap();
    for broker in pair.brokers() {
        wait_for_api(broker, "definitions", |all| !all.to_string().contains("tandem.copies")).await;
    }
    pair.publish_orders("orders", 1).await;
}
