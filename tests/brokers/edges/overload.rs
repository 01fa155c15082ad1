//! Load is not a fault.

use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use futures::future::join_all;
use tandem_edge::Frame;
use tandem_lab::{Alarm, Proxy, Stand, connect};

use super::super::tools::*;
use crate::wire::{Wire, message, method};

/// Fifty publishers each send 2,000 messages of a KiB before they read a confirm.
async fn burst(address: &str) {
    let wires = join_all((0..50).map(|_| Wire::open(address))).await;
    let tasks = wires
        .into_iter()
        .map(|mut wire| tokio::spawn(async move { wire.fill("burst", 2_000, 1_024).await }));
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
}

async fn a_burst_moves_nothing_and_repeats_nothing(stand: &Stand, proxy: &Proxy) {
    let (_connection, channel) = connect(&proxy.amqp(), "burst", "classic").await.unwrap();
    let before = stand.plane.events("verdict").await.unwrap();
    for address in [stand.a.brokers[0].name(), proxy.address()] {
        burst(&address).await;
        assert_eq!(depth(&stand.b.brokers[0], "burst").await.unwrap(), 0);
        assert_eq!(channel.queue_purge("burst".into(), Default::default()).await.unwrap(), 100_000);
    }
    assert_eq!(stand.plane.events("verdict").await.unwrap(), before);
}

async fn a_consumer_goes_on_behind_its_blocked_publishes(stand: &Stand, proxy: &Proxy) {
    let mut wire = Wire::open(&proxy.address()).await;
    wire.call(2, method!(Channel channel::Open)).await.unwrap();
    wire.call(2, method!(Basic basic::Qos { prefetch_count: 1 })).await.unwrap();
    wire.call(2, method!(Basic basic::Consume { queue: "burst".into() })).await.unwrap();
    for _ in 0..6_000 {
        wire.publish(100).await;
    }
    for delivery_tag in 1..=20 {
        while !matches!(wire.next().await, AMQPClass::Basic(basic::AMQPMethod::Deliver(_))) {}
        wire.send(Frame::new(2, method!(Basic basic::Ack { delivery_tag }))).await;
    }
    holds(&[&stand.a.brokers[0]], "burst", 0).await;
}

async fn publishers_that_give_up_do_not_fill_the_proxy(proxy: &Proxy) {
    let before = proxy.process.resident_mib().unwrap();
    let give_up = async || {
        for _ in 0..50 {
            let mut wire = Wire::open(&proxy.address()).await;
            let flood = async {
                loop {
                    wire.send(message("", "nowhere", vec![0; 1 << 20])).await;
                }
            };
            let _: Result<(), _> = tokio::time::timeout(Duration::from_millis(300), flood).await;
        }
    };
    join_all((0..5).map(|_| give_up())).await;
    let growth = proxy.process.peak_mib().unwrap() - before;
    println!("the proxy has grown by {growth:.0} MiB");
    assert!(growth < 256.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn heavy_load_is_pushed_back_on() {
    let (stand, proxies) = super::stand().await;
    a_burst_moves_nothing_and_repeats_nothing(&stand, &proxies[0]).await;
    publish(&stand.a.brokers[0], "", "burst", 20).await;
    for cluster in [&stand.a, &stand.b] {
        cluster.brokers[0].raise(Alarm::Memory).await.unwrap();
        stand.plane.sees(&cluster.name, "blocked").await.unwrap();
    }
    a_consumer_goes_on_behind_its_blocked_publishes(&stand, &proxies[0]).await;
    publishers_that_give_up_do_not_fill_the_proxy(&proxies[1]).await;
}
