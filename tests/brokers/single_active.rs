//! Leases and switchovers.

use amq_protocol::protocol::{AMQPClass, connection};
use tandem_lab::{Application, Lab, Layout, Proxy, Queue, Testbed, Traffic, connect, eventually};

use super::helpers::{consume, next, wait_for_depth};
use super::release;
use crate::raw_client::{DEFAULT_LOGIN, RawClient, message};
use crate::support::*;

/// A single-active pair, with a proxy and two applications in dc2.
struct SingleActive {
    /// The clients of the first scene, which stay connected through the later faults.
    _idle_clients: Option<(lapin::Connection, lapin::Consumer, RawClient)>,
    client: Application,
    proxy: Proxy,
    traffic: Traffic,
    testbed: Testbed,
}

async fn set_up(lab: Lab) -> SingleActive {
    let testbed = Testbed::start(lab, Layout::SMALL, release(), [1, 1]).await.unwrap();
    let plane = &testbed.plane;
    plane
        .ok(&["apply", "-f", &testbed.write_fleet(r#"mode = "single-active""#).unwrap()])
        .await
        .unwrap();
    testbed.wait_until_ready().await.unwrap();
    let traffic = Traffic::start(plane.context("proxy").unwrap(), "dc2").await.unwrap();
    traffic.set_consuming(false);
    traffic.wait_for_confirms_from("a").await.unwrap();
    let proxy = Proxy::start(&testbed.lab, plane, testbed.lab.host(), "dc2", &[]).await.unwrap();
    let client = Application::with_client(&proxy.amqp(), &Queue::new("quorum")).await.unwrap();
    proxy.wait_for_confirms_from("a").await.unwrap();
    SingleActive { _idle_clients: None, client, proxy, traffic, testbed }
}

async fn a_switch_keeps_order_and_waits_only_for_the_leases(fixture: &mut SingleActive) {
    let SingleActive { testbed, proxy, traffic, .. } = &*fixture;
    let plane = &testbed.plane;
    // Nobody reads these until the switch is over.
    let (connection, channel) = connect(&proxy.amqp(), "ordered", "classic").await.unwrap();
    let mut sender = RawClient::open(&proxy.address()).await;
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
    traffic.wait_for_confirms_from("b").await.unwrap();
    proxy.wait_for_confirms_from("b").await.unwrap();
    assert!(traffic.waiting_on("a") > 0, "publishers have waited for consumers");
    traffic.set_consuming(true);
    send(50..100).await;
    wait_for_depth(&[&testbed.b.brokers[0]], "ordered", 50).await;
    channel.basic_qos(3, Default::default()).await.unwrap();
    let mut consumer = consume(&channel, "ordered", false).await;
    for number in 0..100 {
        let delivery = next(&mut consumer).await;
        assert_eq!(delivery.data, [number]);
        delivery.ack(Default::default()).await.unwrap();
    }
    fixture._idle_clients = Some((connection, consumer, sender));
}

async fn the_death_of_the_active_cluster_opens_the_other(fixture: &mut SingleActive) {
    let SingleActive { testbed, proxy, traffic, client, .. } = fixture;
    testbed.b.brokers[0].process().unwrap().kill();
    traffic.wait_for_confirms_from("a").await.unwrap();
    proxy.wait_for_confirms_from("a").await.unwrap();
    client.wait_for_confirms().await.unwrap();
    let switches = testbed.plane.events("switch").await.unwrap().join("\n");
    assert_contains(
        switches,
        &[
            "on a have run out, and each of its queues is read first",
            "on b have run out, and what it holds waits there",
        ],
    );
}

async fn without_a_quorum_there_is_no_lease(fixture: &mut SingleActive) {
    let SingleActive { testbed, proxy, .. } = fixture;
    let client = tandem_client::Client::builder(testbed.plane.context("proxy").unwrap(), "dc1")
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
    testbed.plane.nodes[1..].iter_mut().for_each(|node| node.process().unwrap().kill());
    permits(false).await;
    let mut publisher =
        RawClient::connect(&proxy.address()).await.log_in(DEFAULT_LOGIN).await.unwrap();
    publisher.publish(1).await;
    let began = std::time::Instant::now();
    // A confirm can come under what is left of the proxy's own lease.
    while !matches!(
        publisher.next().await,
        AMQPClass::Connection(connection::AMQPMethod::Blocked(_))
    ) {
        assert!(began.elapsed() < tandem_lab::WAIT_LIMIT, "it confirms without a lease");
        publisher.publish(1).await;
    }
}

scenes! {
    mod leases;
    set_up: set_up;
    a_switch_keeps_order_and_waits_only_for_the_leases;
    the_death_of_the_active_cluster_opens_the_other
        after a_switch_keeps_order_and_waits_only_for_the_leases;
    without_a_quorum_there_is_no_lease;
}
