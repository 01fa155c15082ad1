//! The recovery of a cluster that has died, and its return.

use tandem_lab::USERNAME;

use super::*;
use crate::browser::Browser;

/// Returns messages that each reach `orders.routed` in another way.
fn routed_messages() -> Vec<((&'static str, &'static str), Vec<u8>, BasicProperties)> {
    let order = || with_header("kind", AMQPValue::LongString("order".into()));
    let further = AMQPValue::FieldArray(vec![AMQPValue::LongString("orders.routed".into())].into());
    let full = order()
        .with_message_id("m-1".into())
        .with_priority(3)
        .with_user_id(USERNAME.into())
        .with_timestamp(7)
        .with_delivery_mode(2);
    vec![
        (("amq.headers", "any"), vec![7; 300_000], full),
        (("front", "headers"), Vec::new(), order()),
        (("front", "unbound"), vec![1], BasicProperties::default()),
        (("", "audit"), vec![2], with_header("CC", further)),
    ]
}

pub(super) async fn a_dead_clusters_messages_are_recovered_once_in_order_and_whole(
    pair: &mut ProxiedPair,
) {
    let [dc1, dc2] = pair.proxies.each_ref().map(|it| it.address());
    pair.testbed.wait_until_settled().await.unwrap();
    pair.publish_orders("orders", 5_000).await;
    // This one has no copy, so the return keeps it, and acknowledges the others one by one.
    publish(pair.brokers()[0], "", "orders.quorum", 1).await;
    pair.publish_orders("orders.quorum", 300).await;
    assert_eq!(take(&dc1, "orders", 1_000).await, Vec::from_iter(0..1_000));
    let (_connection, channel) = open(&dc1).await;
    for (address, body, properties) in routed_messages() {
        send_one(&channel, address, &body, properties).await;
    }
    send_one(&channel, ("front", "audit"), b"", Default::default()).await;
    // A rejected message is settled, and comes back as a dead letter with the same id.
    send_one(&channel, ("", "orders.retried"), b"0", Default::default()).await;
    let rejected =
        channel.basic_get("orders.retried".into(), Default::default()).await.unwrap().unwrap();
    rejected.reject(Default::default()).await.unwrap();
    wait_for_depth(&[pair.brokers()[0]], "orders.retried", 1).await;
    pair.wait_for_copies("a", "orders.retried", 0).await;
    // A broker is sure to have written a dead letter to its disk only once it has confirmed a later message.
    send_one(&channel, ("", "orders.retried"), b"1", Default::default()).await;
    pair.wait_for_copies("a", "orders", 4_000).await;
    assert_contains(pair.output("backlog recover a --yes").await, &["has its messages"]);

    pair.testbed.a.brokers[0].process().unwrap().kill();
    assert_eq!(pair.plane().wait_for_recovery("a", "recovered").await.unwrap()["recovered"], 4_305);
    let browser = Browser::signed_in(&pair.testbed.lab, pair.plane(), "ann", "operator").await;
    browser.wait_for_text(&["a is recovered, and not back yet: 4305 of its messages"]).await;
    browser.open("/backlog", "4305 messages recovered").await;
    browser.wait_for_text(&["sync, through "]).await;
    browser.inspect("recovery").await;
    drop(browser);
    assert_eq!(take(&dc2, "orders", 4_000).await, Vec::from_iter(1_000..5_000));
    assert_eq!(take(&dc2, "orders.quorum", 100).await, Vec::from_iter(0..100));
    let (connection, channel) = open(&dc2).await;
    let mut consumer = consume(&channel, "orders.routed", true).await;
    for (address, body, properties) in routed_messages() {
        let got = next(&mut consumer).await;
        assert_eq!(
            ((got.exchange.as_str(), got.routing_key.as_str()), &got.properties),
            (address, &properties)
        );
        assert!(got.data == body);
    }
    connection.close(200, "".into()).await.unwrap();
    for queue in ["orders", "orders.routed", "audit"] {
        assert_eq!(depth(pair.brokers()[1], queue).await.unwrap(), 0, "{queue}");
    }

    // A consumer that is waiting when a comes back must not get its old messages.
    let orders = Orders::new("orders");
    let _consumer = orders.consume(&Handle::current(), &pair.proxies[0].url(), Default::default());
    pair.testbed.a.brokers[0].start().await.unwrap();
    let recovery = pair.plane().wait_for_recovery("a", "done").await.unwrap();
    assert_eq!([&recovery["removed"], &recovery["repeated"]], [4_305, 0]);
    pair.testbed.wait_until_settled().await.unwrap();
    orders.publish(&Handle::current(), &pair.proxies[0].url(), 1).await.unwrap().unwrap();
    orders.until("the new message is delivered", |counts| counts.lost == 0).await.unwrap();
    assert_eq!(orders.deliveries(), 1);
    assert_eq!(depth(pair.brokers()[0], "orders.quorum").await.unwrap(), 1);
    assert_eq!(depth(pair.brokers()[0], "audit").await.unwrap(), 3);
    assert_eq!(depth(pair.brokers()[0], "orders.retried").await.unwrap(), 1);
    pair.wait_for_copies("b", "orders.quorum", 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_single_active_pair_with_no_witness_is_recovered_by_hand() {
    let testbed = Testbed::start(lab(), Layout(1, 1, false), release(), [1, 1]).await.unwrap();
    let settings = "mode = \"single-active\"\nrecover_after = \"never\"";
    let mut pair = start(testbed, &[("orders", "quorum")], settings).await;
    pair.publish_orders("orders", 500).await;
    assert_eq!(take(&pair.proxies[1].address(), "orders", 100).await, Vec::from_iter(0..100));
    pair.wait_for_copies("a", "orders", 400).await;

    pair.testbed.plane.nodes[0].process().unwrap().kill();
    pair.testbed.a.brokers[0].wipe().unwrap();
    pair.proxies[0].process.kill();
    let plane = pair.plane();
    plane.until(&["status"], |status| status["quorum"] == false).await.unwrap();
    plane.ok(&["recover", "--yes"]).await.unwrap();
    plane.wait_for_health("a", "down").await.unwrap();
    pair.wait_for_copies("a", "orders", 400).await;
    assert_contains(
        pair.output("backlog recover a --dry-run").await,
        &[" 400 ", "Nothing was changed"],
    );
    assert_eq!(depth(pair.brokers()[1], "orders").await.unwrap(), 0);
    assert_contains(
        pair.output("backlog recover a --yes").await,
        &["400 of its messages were recovered on b"],
    );
    assert_eq!(take(&pair.proxies[1].address(), "orders", 400).await, Vec::from_iter(100..500));
}
