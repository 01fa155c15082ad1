//! Leases and switchovers.

use amq_protocol::protocol::{AMQPClass, connection};
use tandem_lab::{Application, Layout, Proxy, Queue, Stand, Traffic, connect, eventually};

use super::release;
use super::tools::{consume, holds, next};
use crate::support::*;
use crate::wire::{USUAL, Wire, message};

#[tokio::test(flavor = "multi_thread")]
async fn a_switch_keeps_order_and_waits_only_for_the_leases_and_no_quorum_means_no_lease() {
    let mut stand = Stand::start(lab(), Layout::SMALL, release(), [1, 1]).await.unwrap();
    let plane = &stand.plane;
    plane
        .ok(&["apply", "-f", &stand.write_fleet(r#"mode = "single-active""#).unwrap()])
        .await
        .unwrap();
    stand.ready().await.unwrap();
    let traffic = Traffic::start(plane.context("proxy").unwrap(), "dc2").await.unwrap();
    traffic.set_consuming(false);
    traffic.flows_to("a").await.unwrap();
    let proxy = Proxy::start(&stand.lab, plane, stand.lab.host(), "dc2", &[]).await.unwrap();
    let client = Application::with_client(&proxy.amqp(), &Queue::new("quorum")).await.unwrap();
    proxy.flows_to("a").await.unwrap();

    // Nobody reads these until the switch is over.
    let (_connection, channel) = connect(&proxy.amqp(), "ordered", "classic").await.unwrap();
    let mut sender = Wire::open(&proxy.address()).await;
    let mut send = async |numbers: std::ops::Range<u8>| {
        for number in numbers {
            sender.send(message("", "ordered", vec![number])).await;
            while !matches!(sender.next().await, AMQPClass::Basic(_)) {}
        }
    };
    send(0..50).await;

    plane.ok(&["switch", "main", "--to", "b"]).await.unwrap();
    let paused = plane.json(&["route", "get", "orders", "--site", "dc2"]).await.unwrap();
    assert_eq!(
        (paused["publish"].as_array().unwrap().len(), paused["consume"].as_array().unwrap().len()),
        (0, 1)
    );
    traffic.flows_to("b").await.unwrap();
    proxy.flows_to("b").await.unwrap();
    assert!(traffic.waiting_on("a") > 0, "publishers have waited for consumers");
    traffic.set_consuming(true);
    send(50..100).await;
    holds(&[&stand.b.brokers[0]], "ordered", 50).await;
    channel.basic_qos(3, Default::default()).await.unwrap();
    let mut consumer = consume(&channel, "ordered", false).await;
    for number in 0..100 {
        let delivery = next(&mut consumer).await;
        assert_eq!(delivery.data, [number]);
        delivery.ack(Default::default()).await.unwrap();
    }

    stand.b.brokers[0].process().unwrap().kill();
    traffic.flows_to("a").await.unwrap();
    proxy.flows_to("a").await.unwrap();
    client.flows().await.unwrap();
    let switches = stand.plane.events("switch").await.unwrap().join("\n");
    assert_has(
        switches,
        &[
            "on a have run out, and each of its queues is read first",
            "on b have run out, and what it holds waits there",
        ],
    );

    let client = tandem_client::Client::builder(stand.plane.context("proxy").unwrap(), "dc1")
        .start()
        .unwrap();
    let lease = client.lease("main");
    let permits = async |wanted: bool| {
        let check = async || {
            anyhow::Context::context((lease.permits("a") == wanted).then_some(()), "it is not")
        };
        eventually("the lease is as wanted", check).await.unwrap();
    };
    permits(true).await;
    assert!(!lease.permits("b"));
    stand.plane.nodes[1..].iter_mut().for_each(|node| node.process().unwrap().kill());
    permits(false).await;
    let mut wire = Wire::dial(&proxy.address()).await.log_in(USUAL).await.unwrap();
    wire.publish(1).await;
    let began = std::time::Instant::now();
    // A confirm can come under what is left of the proxy's own lease.
    while !matches!(wire.next().await, AMQPClass::Connection(connection::AMQPMethod::Blocked(_))) {
        assert!(began.elapsed() < tandem_lab::PATIENCE, "it confirms without a lease");
        wire.publish(1).await;
    }
}
