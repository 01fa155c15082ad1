//! Two clusters whose brokers have the same names.

use serde_json::json;
use tandem_lab::rocketmq::Client;

use super::*;
use crate::support::*;

/// The scenes start the proxy and the load.
struct Pair {
    load: Option<Load>,
    proxy: Option<Proxy>,
    plane: ControlPlane,
    b: Cluster,
    a: Cluster,
    lab: Lab,
}

async fn set_up(lab: Lab) -> Pair {
    let names = ["broker-a", "broker-b"];
    let (a, b) = tokio::try_join!(
        Cluster::start(&lab, "a", &names, true),
        Cluster::start(&lab, "b", &names, true)
    )
    .unwrap();
    a.create_topic("orders").await.unwrap();
    a.read_from_start("orders").await.unwrap();
    a.brokers[0].create_topic("ledger", "+message.type=FIFO").await.unwrap();
    let plane = start_control_plane(&lab, &[&a, &b]).await;
    Pair { load: None, proxy: None, plane, b, a, lab }
}

async fn topics_and_groups_are_copied_to_the_standby(pair: &Pair) {
    let Pair { plane, b, .. } = pair;
    b.wait_for_route("orders", 2).await.unwrap();
    plane.until(&["check"], |check| check.to_string().contains("no-slave")).await.unwrap();
    let topics = b.brokers[1].read(code::TOPICS).await.unwrap();
    assert_eq!(
        topics["topicConfigTable"]["ledger"]["attributes"],
        json!({ "message.type": "FIFO" })
    );
    assert!(
        b.brokers[0].read(code::GROUPS).await.unwrap()["subscriptionGroupTable"]["orders-readers"]
            .is_object()
    );
}

async fn the_proxy_offers_the_standby_read_only_and_refuses_an_unsigned_send(pair: &mut Pair) {
    let proxy = pair.proxy.insert(start_proxy(&pair.lab, &pair.plane).await);
    let route = call(&proxy.address(), request(code::ROUTE, "topic=orders")).await;
    let mut permissions: Vec<u32> = tandem_remoting::read_route(&route.body)
        .unwrap()
        .values()
        .map(|queues| queues.perm)
        .collect();
    permissions.sort();
    assert_eq!(permissions, [4, 4, 6, 6]);
    assert_eq!(
        call(&proxy.address(), send("orders", "broker-a", "")).await.code,
        code::reply::FORBIDDEN
    );
}

async fn sends_fail_over_and_return_without_an_error(pair: &mut Pair) {
    let Pair { lab, plane, a, b, .. } = pair;
    let proxy = pair.proxy.as_ref().unwrap();
    let load = Load::start(
        lab,
        Client::Signed,
        &proxy.address(),
        "orders",
        "plain,async,delayed,retried,transaction",
    )
    .unwrap();
    load.wait_for_confirms().await.unwrap();
    let stored_on = |counts: &tandem_lab::Counts, cluster: &Cluster| -> u64 {
        cluster.brokers.iter().filter_map(|broker| counts.by_cluster.get(&broker.address())).sum()
    };
    assert_eq!(stored_on(&load.counts(), b), 0);

    // a's timed messages, which no consumer has fetched, are the backlog that must wait for the return.
    a.brokers.iter_mut().for_each(|broker| broker.process().unwrap().kill());
    a.process.freeze();
    plane.wait_for_target("dc1", "b").await.unwrap();
    load.until("b takes the sends", |counts| stored_on(counts, b) > 300).await.unwrap();
    load.wait_for_confirms().await.unwrap();
    assert!(a.brokers.iter().any(|broker| load.ledger().waiting_on(&broker.address()) > 0));

    a.process.thaw();
    for broker in &mut a.brokers {
        broker.start().await.unwrap();
    }
    plane.wait_for_target("dc1", "a").await.unwrap();
    let before = stored_on(&load.counts(), a);
    load.until("a takes the sends again", |counts| stored_on(counts, a) > before + 30)
        .await
        .unwrap();

    assert_eq!(load.errors(), Vec::<String>::new());
    pair.load = Some(load);
}

async fn the_backlog_is_consumed_and_single_active_mode_loses_nothing(pair: &mut Pair) {
    let Pair { lab, plane, a, b, .. } = pair;
    let load = pair.load.as_mut().unwrap();
    apply(lab, plane, &[a, b], "mode = \"single-active\"").await;
    plane.wait_for_target("dc2", "a").await.unwrap();
    load.wait_for_confirms().await.unwrap();
    let counts = load.finish().await.unwrap();
    assert_eq!(counts.lost, 0, "{counts:?}");
}

async fn a_topic_deleted_from_one_cluster_is_an_obstacle(pair: &Pair) {
    let Pair { plane, b, .. } = pair;
    const DELETE_TOPIC: i32 = 215;
    for broker in &b.brokers {
        broker.call(request(DELETE_TOPIC, "topic=ledger")).await.unwrap();
    }
    plane
        .until(&["status"], |status| {
            status["pairs"][0]["obstacles"]
                .to_string()
                .contains("deleted from it alone: topic ledger")
        })
        .await
        .unwrap();
    assert_contains(refused(plane, "check").await, &["not ready: main"]);
}

async fn a_drill_is_refused(pair: &Pair) {
    let plane = &pair.plane;
    assert_contains(refused(plane, "drill run main --yes").await, &["drills are for RabbitMQ"]);
}

async fn a_wrong_key_is_a_configuration_error(pair: &Pair) {
    let Pair { lab, plane, .. } = pair;
    let wrong = std::fs::read_to_string(lab.dir().join("fleet.toml"))
        .unwrap()
        .replace(tandem_lab::rocketmq::SECRET_KEY, "wrong");
    plane.ok(&["apply", "-f", &lab.write("wrong.toml", wrong).unwrap()]).await.unwrap();
    assert_contains(
        plane.wait_for_health("a", "unknown").await.unwrap()["config_errors"].to_string(),
        &["check the access key"],
    );
}

scenes! {
    mod failover;
    set_up: set_up;
    topics_and_groups_are_copied_to_the_standby;
    the_proxy_offers_the_standby_read_only_and_refuses_an_unsigned_send
        after topics_and_groups_are_copied_to_the_standby;
    sends_fail_over_and_return_without_an_error
        after the_proxy_offers_the_standby_read_only_and_refuses_an_unsigned_send;
    the_backlog_is_consumed_and_single_active_mode_loses_nothing
        after sends_fail_over_and_return_without_an_error;
    a_topic_deleted_from_one_cluster_is_an_obstacle
        after topics_and_groups_are_copied_to_the_standby;
    a_drill_is_refused;
    a_wrong_key_is_a_configuration_error;
}
