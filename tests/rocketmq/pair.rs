//! Two clusters whose brokers have the same names.

use serde_json::json;
use tandem_lab::rocketmq::Client;

use super::*;
use crate::support::*;

#[tokio::test]
async fn a_pair_fails_over_and_the_backlog_is_consumed_on_the_return() {
    let (lab, names) = (lab(), ["broker-a", "broker-b"]);
    let (mut a, b) = tokio::try_join!(
        Cluster::start(&lab, "a", &names, true),
        Cluster::start(&lab, "b", &names, true)
    )
    .unwrap();
    a.create("orders").await.unwrap();
    a.read_from_start("orders").await.unwrap();
    a.brokers[0].create("ledger", "+message.type=FIFO").await.unwrap();
    let plane = plane(&lab, &[&a, &b]).await;
    b.routes("orders", 2).await.unwrap();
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

    let proxy = proxy(&lab, &plane).await;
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

    let mut load = Load::start(
        &lab,
        Client::Signed,
        &proxy.address(),
        "orders",
        "plain,async,delayed,retried",
    )
    .unwrap();
    load.flows().await.unwrap();
    let stored_on = |counts: &tandem_lab::Counts, cluster: &Cluster| -> u64 {
        cluster.brokers.iter().filter_map(|broker| counts.by_cluster.get(&broker.address())).sum()
    };
    assert_eq!(stored_on(&load.counts(), &b), 0);

    // Its timers, which no consumer has fetched, are the backlog that must wait for the return.
    a.brokers.iter_mut().for_each(|broker| broker.process().unwrap().kill());
    a.process.freeze();
    plane.publishes_to("dc1", "b").await.unwrap();
    load.until("b takes the sends", |counts| stored_on(counts, &b) > 300).await.unwrap();
    load.flows().await.unwrap();
    assert!(a.brokers.iter().any(|broker| load.ledger().waiting_on(&broker.address()) > 0));

    a.process.thaw();
    for broker in &mut a.brokers {
        broker.start().await.unwrap();
    }
    plane.publishes_to("dc1", "a").await.unwrap();
    let before = stored_on(&load.counts(), &a);
    load.until("a takes the sends again", |counts| stored_on(counts, &a) > before + 30)
        .await
        .unwrap();

    assert_eq!(load.errors(), Vec::<String>::new());

    apply(&lab, &plane, &[&a, &b], "mode = \"single-active\"").await;
    plane.publishes_to("dc2", "a").await.unwrap();
    load.flows().await.unwrap();
    let counts = load.finish().await.unwrap();
    assert_eq!(counts.lost, 0, "{counts:?}");

    what_is_wrong_is_reported(&lab, &plane, &b).await;
}

async fn what_is_wrong_is_reported(lab: &Lab, plane: &Plane, b: &Cluster) {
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
    assert_has(refused(plane, "check").await, &["not ready: main"]);
    assert_has(refused(plane, "drill run main --yes").await, &["drills are for RabbitMQ"]);

    let wrong = std::fs::read_to_string(lab.dir().join("fleet.toml"))
        .unwrap()
        .replace(tandem_lab::rocketmq::SECRET_KEY, "wrong");
    plane.ok(&["apply", "-f", &lab.write("wrong.toml", wrong).unwrap()]).await.unwrap();
    assert_has(
        plane.sees("a", "unknown").await.unwrap()["config_errors"].to_string(),
        &["check the access key"],
    );
}
