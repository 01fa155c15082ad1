//! Load is not a fault.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use futures::future::join_all;
use tandem_edge::Frame;
use tandem_lab::{Alarm, connect};

use super::super::helpers::*;
use super::set_up;
use crate::raw_client::{RawClient, message, method};
use crate::support::{assert_contains, scenes};

/// Fifty publishers each send 2,000 messages of a KiB before they read a confirm.
async fn burst(address: &str) {
    let clients = join_all((0..50).map(|_| RawClient::open(address))).await;
    let tasks = clients
        .into_iter()
        .map(|mut client| tokio::spawn(async move { client.fill("burst", 2_000, 1_024).await }));
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
}

async fn a_burst_moves_nothing_and_repeats_nothing(pair: &ProxiedPair) {
    let (testbed, proxy) = (&pair.testbed, &pair.proxies[0]);
    let (_connection, channel) = connect(&proxy.amqp(), "burst", "classic").await.unwrap();
    let before = testbed.plane.events("verdict").await.unwrap();
    for address in [testbed.a.brokers[0].name(), proxy.address()] {
        burst(&address).await;
        assert_eq!(depth(&testbed.b.brokers[0], "burst").await.unwrap(), 0);
        assert_eq!(channel.queue_purge("burst".into(), Default::default()).await.unwrap(), 100_000);
    }
    assert_eq!(testbed.plane.events("verdict").await.unwrap(), before);
}

/// No client has a backlog of its own, so each might take the broker's load for a failure.
async fn many_light_clients_move_nothing_and_repeat_nothing(pair: &ProxiedPair) {
    let limited = super::proxy(&pair.testbed, "dc1", &["--memory-limit", "128MiB"]).await;
    let (_connection, channel) = open(&pair.testbed.a.brokers[0].name()).await;
    for proxy in [&pair.proxies[0], &limited] {
        let address = proxy.address();
        let clients = join_all((0..200).map(|_| RawClient::open(&address))).await;
        let tasks = clients.into_iter().map(|mut client| {
            tokio::spawn(async move {
                for _ in 0..100 {
                    client.send(message("", "burst", vec![7; 1_024])).await;
                    client.confirmed().await;
                }
                client.fill_from(101, "burst", 90, 4_096).await;
            })
        });
        join_all(tasks).await.into_iter().for_each(Result::unwrap);
        assert_eq!(depth(&pair.testbed.b.brokers[0], "burst").await.unwrap(), 0);
        assert_eq!(channel.queue_purge("burst".into(), Default::default()).await.unwrap(), 38_000);
    }
}

/// Leaves both clusters blocked.
async fn a_consumer_goes_on_behind_its_blocked_publishes(pair: &ProxiedPair) {
    let (testbed, proxy) = (&pair.testbed, &pair.proxies[0]);
    publish(&testbed.a.brokers[0], "", "burst", 20).await;
    for cluster in [&testbed.a, &testbed.b] {
        cluster.brokers[0].raise(Alarm::Memory).await.unwrap();
        testbed.plane.wait_for_health(&cluster.name, "blocked").await.unwrap();
    }
    let mut client = RawClient::open(&proxy.address()).await;
    client.call(2, method!(Channel channel::Open)).await.unwrap();
    client.call(2, method!(Basic basic::Qos { prefetch_count: 1 })).await.unwrap();
    client.call(2, method!(Basic basic::Consume { queue: "burst".into() })).await.unwrap();
    for _ in 0..6_000 {
        client.publish(100).await;
    }
    for delivery_tag in 1..=20 {
        while !matches!(client.next().await, AMQPClass::Basic(basic::AMQPMethod::Deliver(_))) {}
        client.send(Frame::new(2, method!(Basic basic::Ack { delivery_tag }))).await;
    }
    wait_for_depth(&[&testbed.a.brokers[0]], "burst", 0).await;
}

async fn publishers_that_give_up_do_not_fill_the_proxy(pair: &ProxiedPair) {
    let proxy = &pair.proxies[1];
    let before = proxy.process.resident_mib().unwrap();
    let give_up = async || {
        for _ in 0..50 {
            let mut client = RawClient::open(&proxy.address()).await;
            let flood = async {
                loop {
                    client.send(message("", "nowhere", vec![0; 1 << 20])).await;
                }
            };
            let _: Result<(), _> = tokio::time::timeout(Duration::from_millis(300), flood).await;
        }
    };
    join_all((0..5).map(|_| give_up())).await;
    let growth = proxy.process.peak_mib().unwrap() - before;
    println!("the proxy has grown by {growth:.0} MiB");
    assert!(growth < 256.0, "the proxy has grown by {growth:.0} MiB");
}

async fn under_a_memory_limit_heavy_clients_wait_and_nothing_is_lost(pair: &ProxiedPair) {
    const MIB: usize = 1 << 20;
    let proxy = super::proxy(&pair.testbed, "dc1", &["--memory-limit", "96MiB"]).await;
    let (address, before) = (proxy.address(), proxy.process.resident_mib().unwrap());
    let mut light = RawClient::open(&address).await;
    light
        .call(1, method!(Queue queue::Declare { queue: "large".into(), durable: true }))
        .await
        .unwrap();
    let mut consumers = join_all((0..30).map(|_| RawClient::open(&address))).await;
    for consumer in &mut consumers {
        consumer.call(1, method!(Basic basic::Consume { queue: "large".into() })).await.unwrap();
    }
    let mut publishers = join_all((0..30).map(|_| RawClient::open(&address))).await;
    join_all(publishers.iter_mut().map(|it| it.fill("large", 5, 2 * MIB))).await;
    light.fill("nowhere", 10, 100).await;

    // The consumers have read nothing so far.
    let in_sockets = proxy.process.socket_mib().unwrap();
    assert!(in_sockets < 16.0, "the proxy's sockets hold {in_sockets:.0} MiB");
    let received = tokio::sync::watch::Sender::new(0);
    let reads = join_all(consumers.iter_mut().map(async |consumer| {
        loop {
            assert_eq!(consumer.next_frame().await.content.unwrap().body.len(), 2 * MIB);
            received.send_modify(|count| *count += 1);
        }
    }));
    let mut count = received.subscribe();
    tokio::select! { _ = reads => {}, _ = count.wait_for(|count| *count == 150) => {} }
    let growth = proxy.process.peak_mib().unwrap() - before;
    assert!(growth < 64.0, "the proxy has grown by {growth:.0} MiB");

    light.send(message("", "large", vec![7; 7 * MIB])).await;
    assert_contains(light.closed().await, &["506 ", "memory limit"]);
    let delete = method!(Queue queue::Delete { queue: "large".into() });
    publishers[0].call(1, delete).await.unwrap();
}

scenes! {
    mod heavy_load;
    set_up: set_up;
    a_burst_moves_nothing_and_repeats_nothing;
    many_light_clients_move_nothing_and_repeat_nothing after a_burst_moves_nothing_and_repeats_nothing;
    under_a_memory_limit_heavy_clients_wait_and_nothing_is_lost after a_burst_moves_nothing_and_repeats_nothing;
    a_consumer_goes_on_behind_its_blocked_publishes after under_a_memory_limit_heavy_clients_wait_and_nothing_is_lost;
    publishers_that_give_up_do_not_fill_the_proxy
        after a_consumer_goes_on_behind_its_blocked_publishes;
}
