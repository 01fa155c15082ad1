//! The frameworks that people run. Those for .NET are imitated, by what their sources send.

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, ExchangeKind};
use tandem_lab::Alarm;

use super::super::helpers::*;
use super::clients::{self, FRAMEWORKS};
use super::set_up;
use crate::support::scenes;

fn table<const N: usize>(fields: [(&str, AMQPValue); N]) -> FieldTable {
    let mut table = FieldTable::default();
    fields.into_iter().for_each(|(name, value)| _ = table.insert(name.into(), value));
    table
}

fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

async fn exchange(channel: &Channel, name: &str, kind: ExchangeKind, auto_delete: bool) {
    let options =
        ExchangeDeclareOptions { durable: !auto_delete, auto_delete, ..Default::default() };
    channel.exchange_declare(name.into(), kind, options, Default::default()).await.unwrap();
}

/// Declares a queue, and binds it to the exchange of the same name.
async fn queue(channel: &Channel, name: &str, key: &str, arguments: FieldTable) {
    channel.queue_declare(name.into(), QueueDeclareOptions::durable(), arguments).await.unwrap();
    channel
        .queue_bind(name.into(), name.into(), key.into(), Default::default(), Default::default())
        .await
        .unwrap();
}

async fn feed(channel: &Channel, to: &str, from: &str, key: &str) {
    channel
        .exchange_bind(to.into(), from.into(), key.into(), Default::default(), Default::default())
        .await
        .unwrap();
}

/// NServiceBus declares 28 levels of delay, each a quorum queue for one bit of the number of seconds.
async fn nservicebus_gets_plain_and_delayed_messages_from_both_sites(pair: &ProxiedPair) {
    let testbed = &pair.testbed;
    let addresses = pair.proxies.each_ref().map(|proxy| proxy.address());
    let level = |bit: u32| format!("nsb.v2.delay-level-{bit:02}");
    let below = |bit: u32| bit.checked_sub(1).map_or("nsb.v2.delay-delivery".into(), level);
    let ((_setup, channel), quorum) =
        (open(&addresses[0]).await, || ("x-queue-type", text("quorum")));
    exchange(&channel, &below(0), ExchangeKind::Topic, false).await;
    for bit in 0..28 {
        let skipped = "*.".repeat(27 - bit as usize);
        let arguments = table([
            quorum(),
            ("x-dead-letter-strategy", text("at-least-once")),
            ("x-overflow", text("reject-publish")),
            ("x-message-ttl", AMQPValue::LongLongInt(1_000 << bit)),
            ("x-dead-letter-exchange", text(&below(bit))),
        ]);
        exchange(&channel, &level(bit), ExchangeKind::Topic, false).await;
        queue(&channel, &level(bit), &format!("{skipped}1.#"), arguments).await;
        feed(&channel, &below(bit), &level(bit), &format!("{skipped}0.#")).await;
    }
    exchange(&channel, "Sales", ExchangeKind::Fanout, false).await;
    queue(&channel, "Sales", "", table([quorum()])).await;
    feed(&channel, "Sales", &below(0), "#.Sales").await;

    // Each message pump has a connection of its own, and declares nothing.
    let (_pump, pump) = open(&addresses[0]).await;
    pump.basic_qos(6, Default::default()).await.unwrap();
    let mut consumer = consume(&pump, "Sales", false).await;
    for address in addresses {
        let (_sender, sender) = open(&address).await;
        send(&sender, "Sales", "", 1).await;
        send(&sender, &level(0), &format!("{}1.Sales", "0.".repeat(27)), 1).await;
        for _ in 0..2 {
            next(&mut consumer).await.ack(Default::default()).await.unwrap();
        }
    }
    // NServiceBus refuses to start on a queue with a policy that is not its own.
    wait_for_full_pass(testbed).await;
    for cluster in [&testbed.a, &testbed.b] {
        assert!(cluster.brokers[0].get("queues/%2F/Sales").await.unwrap()["policy"].is_null());
    }
}

/// MassTransit has a receive endpoint, and the temporary endpoint of a bus that gets its responses.
async fn masstransit_gets_a_response_across_sites(pair: &ProxiedPair) {
    let addresses = pair.proxies.each_ref().map(|proxy| proxy.address());
    let [(_service, service), (_client, client)] =
        [open(&addresses[0]).await, open(&addresses[1]).await];
    for name in ["submit-order", "Contracts:SubmitOrder"] {
        exchange(&service, name, ExchangeKind::Fanout, false).await;
    }
    feed(&service, "submit-order", "Contracts:SubmitOrder", "").await;
    queue(&service, "submit-order", "", table([])).await;
    exchange(&client, "client_bus_1", ExchangeKind::Fanout, true).await;
    queue(&client, "client_bus_1", "", table([("x-expires", AMQPValue::LongLongInt(60_000))]))
        .await;
    let mut consumers = Vec::new();
    for (channel, queue) in [(&service, "submit-order"), (&client, "client_bus_1")] {
        channel.basic_qos(16, Default::default()).await.unwrap();
        consumers.push(consume(channel, queue, false).await);
    }
    // MassTransit declares an exchange before its first send to it.
    exchange(&client, "Contracts:SubmitOrder", ExchangeKind::Fanout, false).await;
    send(&client, "Contracts:SubmitOrder", "", 1).await;
    let request = next(&mut consumers[0]).await;
    exchange(&service, "client_bus_1", ExchangeKind::Fanout, true).await;
    send(&service, "client_bus_1", "", 1).await;
    request.ack(Default::default()).await.unwrap();
    assert_eq!(next(&mut consumers[1]).await.exchange.as_str(), "client_bus_1");
}

async fn celery_sees_no_difference(pair: &ProxiedPair) {
    clients::assert_same_transcript("celery", pair).await;
}

async fn celery_with_quorum_queues_sees_no_difference(pair: &ProxiedPair) {
    clients::assert_same_transcript("celery-quorum", pair).await;
}

async fn spring_boot_sees_no_difference(pair: &ProxiedPair) {
    clients::assert_same_transcript("spring-boot", pair).await;
}

async fn frameworks_see_no_error_in_a_failover(pair: &ProxiedPair) {
    let ProxiedPair { testbed, proxies } = pair;
    let (running, a) = (clients::start(FRAMEWORKS, &proxies[0]).await, &testbed.a.brokers[0]);
    a.raise(Alarm::Memory).await.unwrap();
    proxies[0].wait_for_confirms_from("b").await.unwrap();
    a.clear(Alarm::Memory).await.unwrap();
    proxies[0].wait_for_confirms_from("a").await.unwrap();
    clients::finish(running).await;
}

scenes! {
    mod unchanged;
    set_up: set_up;
    nservicebus_gets_plain_and_delayed_messages_from_both_sites;
    masstransit_gets_a_response_across_sites;
    celery_sees_no_difference;
    celery_with_quorum_queues_sees_no_difference;
    spring_boot_sees_no_difference;
    frameworks_see_no_error_in_a_failover;
}
