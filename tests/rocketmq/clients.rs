//! What clients do besides plain sends and pulls, on two clusters whose only brokers have the same name.

use std::collections::BTreeSet;

use anyhow::ensure;
use serde_json::json;
use tandem_lab::eventually;
use tandem_lab::rocketmq::{Broker, Client};

use super::*;
use crate::support::*;

struct Pair {
    proxy: Proxy,
    plane: ControlPlane,
    b: Cluster,
    a: Cluster,
    lab: Lab,
}

async fn set_up(lab: Lab) -> Pair {
    let (a, b) = tokio::try_join!(
        Cluster::start(&lab, "a", &["broker"], false),
        Cluster::start(&lab, "b", &["broker"], false)
    )
    .unwrap();
    for cluster in [&a, &b] {
        for topic in ["orders", "payments", "questions", "popped"] {
            cluster.create_topic(topic).await.unwrap();
            cluster.read_from_start(topic).await.unwrap();
            cluster.wait_for_route(topic, 1).await.unwrap();
        }
    }
    let plane = start_control_plane(&lab, &[&a, &b]).await;
    let proxy = start_proxy(&lab, &plane).await;
    Pair { proxy, plane, b, a, lab }
}

impl Pair {
    /// Sends publishers to `cluster`. Returns the alias of its broker, once the proxy offers it to producers.
    async fn switch_to(&self, cluster: &Cluster) -> String {
        self.plane.until(&["status"], |status| status["pairs"][0]["ready"] == true).await.unwrap();
        self.plane.ok(&["switch", "main", "--to", &cluster.name]).await.unwrap();
        let directions = self.plane.wait_for_target("dc1", &cluster.name).await.unwrap();
        let mut clusters = directions["clusters"].as_array().unwrap().iter();
        let view = clusters.find(|view| view["name"] == cluster.name.as_str()).unwrap();
        let alias = view["brokers"][0]["rocketmq"]["alias"].as_str().unwrap().to_owned();
        eventually("the proxy follows the switch", async || {
            let route = call(&self.proxy.address(), request(code::ROUTE, "topic=orders")).await;
            let route = tandem_remoting::read_route(&route.body)?;
            ensure!(route.get(&alias).is_some_and(|queues| queues.perm == 6), "{route:?}");
            Ok(())
        })
        .await
        .unwrap();
        alias
    }
}

async fn members(broker: &Broker, group: &str) -> anyhow::Result<Value> {
    let answer =
        broker.call(Command::request(code::CONSUMERS).with("consumerGroup", group)).await?;
    Ok(tandem_remoting::json::read(&answer.body)?["consumerIdList"].take())
}

async fn a_consumer_that_starts_while_a_broker_is_paused_joins_its_group_once(pair: &mut Pair) {
    pair.switch_to(&pair.a).await;
    let subscription = json!({ "topic": "orders", "subString": "*", "subVersion": 1 });
    let consumer = json!({
        "groupName": "orders-readers", "consumeType": "CONSUME_PASSIVELY", "messageModel": "CLUSTERING",
        "consumeFromWhere": "CONSUME_FROM_LAST_OFFSET", "subscriptionDataSet": [subscription],
    });
    let heartbeat = Command::request(code::HEARTBEAT)
        .with_body(json!({ "clientID": "only", "consumerDataSet": [consumer] }).to_string());
    let (sender, mut from_brokers) = tokio::sync::mpsc::unbounded_channel();
    let on_request = move |request: Command| _ = sender.send(request.code);
    let client = RemotingConnection::open(&pair.proxy.address(), on_request).await.unwrap();

    // The proxy answers once it has given up on the paused broker.
    pair.b.brokers[0].process().unwrap().freeze();
    let answer = client.call(heartbeat.clone()).await;
    pair.b.brokers[0].process().unwrap().thaw();
    assert_eq!(answer.unwrap().code, code::reply::OK);

    let broker = &pair.b.brokers[0];
    let joined = eventually("the broker has the heartbeat", async || {
        members(broker, "orders-readers").await
    });
    assert_eq!(joined.await.unwrap(), json!(["only"]));

    // The member must be a live connection. One that the proxy had dropped would be listed for minutes.
    const RUNNING_INFO: i32 = 307;
    let ask =
        request(RUNNING_INFO, "consumerGroup=orders-readers clientId=only jstackEnable=false");
    tokio::select! {
        () = async { while from_brokers.recv().await != Some(RUNNING_INFO) {} } => {}
        answer = broker.call(ask) => panic!("the broker cannot reach its member: {:?}", answer.err()),
    }
    pair.plane.wait_for_health("b", "healthy").await.unwrap();
    let alias = pair.switch_to(&pair.b).await;
    let address = format!("{:08X}", broker.host.ip.to_bits());
    eventually("the proxy sends to the broker again", async || {
        let stored = client.call(send("orders", &alias, "")).await?;
        ensure!(stored.field("msgId").is_some_and(|id| id.starts_with(&address)));
        Ok(())
    })
    .await
    .unwrap();
    assert_eq!(members(broker, "orders-readers").await.unwrap(), json!(["only"]));
}

/// The producer sends no heartbeat, so no broker can ask it about the transaction. Only the commit can end it.
async fn a_transaction_on_an_old_route_is_stored_and_committed_on_the_new_cluster(pair: &Pair) {
    let old_alias = pair.switch_to(&pair.a).await;
    pair.switch_to(&pair.b).await;
    let client = RemotingConnection::open(&pair.proxy.address(), drop).await.unwrap();
    let properties = "TRAN_MSG\u{1}true\u{2}PGROUP\u{1}tests\u{2}UNIQ_KEY\u{1}T1\u{2}";
    let stored = client.call(send("payments", &old_alias, properties).with("f", 4)).await.unwrap();
    assert_eq!(stored.code, code::reply::OK, "{:?}", stored.remark);
    let committed_on = async |cluster: &Cluster| {
        let end = cluster.brokers[0].call(request(code::MAX_OFFSET, "topic=payments queueId=0"));
        end.await.unwrap().field("offset").unwrap().to_owned()
    };
    assert_eq!(committed_on(&pair.b).await, "0");

    let position = u64::from_str_radix(&stored.field("msgId").unwrap()[16..], 16).unwrap();
    let commit = request(
        code::END_TRANSACTION,
        "producerGroup=tests commitOrRollback=8 fromTransactionCheck=false msgId=T1 topic=payments",
    )
    .with("bname", old_alias)
    .with("commitLogOffset", position)
    .with("tranStateTableOffset", stored.field("queueOffset").unwrap());
    let answer = client.call(commit).await.unwrap();
    assert_eq!(answer.code, code::reply::OK, "{:?}", answer.remark);
    eventually("a broker has the message", async || {
        let ends = [committed_on(&pair.a).await, committed_on(&pair.b).await];
        ensure!(ends != ["0", "0"]);
        Ok(ends)
    })
    .await
    .map(|ends| assert_eq!(ends, ["0", "1"]))
    .unwrap();
}

/// The client is 4.9.7, because the blocking `request` of 5.3.3 gives up as soon as its send is confirmed.
async fn requests_get_their_replies_on_either_cluster(pair: &Pair) {
    pair.switch_to(&pair.a).await;
    let address = pair.proxy.address();
    let mut load =
        Load::start(&pair.lab, Client::Remoting4, &address, "questions", "request").unwrap();
    load.wait_for_confirms().await.unwrap();
    pair.switch_to(&pair.b).await;
    load.wait_for_confirms().await.unwrap();
    assert_nothing_is_lost(&mut load).await;
}

/// Returns the broker name and the topic of the acknowledgements of pops that `broker` has stored. The broker
/// delivers a message again unless that name is its own.
fn acknowledged(broker: &Broker) -> BTreeSet<[String; 2]> {
    let log = std::fs::read(broker.dir.join("store/commitlog/00000000000000000000")).unwrap();
    let parse = |text: &str| {
        let ack: Value = serde_json::from_str(text.split_inclusive('}').next()?).ok()?;
        Some([ack["bn"].as_str()?.to_owned(), ack["t"].as_str()?.to_owned()])
    };
    let log = String::from_utf8_lossy(&log);
    log.match_indices(r#"{"ao":"#).filter_map(|(at, _)| parse(&log[at..])).collect()
}

async fn a_pop_consumer_reads_and_acknowledges_on_both_clusters(pair: &Pair) {
    const SET_REQUEST_MODE: i32 = 401;
    let mode = json!({ "topic": "popped", "consumerGroup": "popped-readers", "mode": "POP" });
    for cluster in [&pair.a, &pair.b] {
        let request = Command::request(SET_REQUEST_MODE).with_body(mode.to_string());
        cluster.brokers[0].call(request).await.unwrap();
    }
    let mut load = Load::start(
        &pair.lab,
        Client::Popping,
        &pair.proxy.address(),
        "popped",
        "plain,plain,retried",
    )
    .unwrap();
    for cluster in [&pair.a, &pair.b] {
        pair.switch_to(cluster).await;
        load.wait_for_confirms().await.unwrap();
    }
    assert_nothing_is_lost(&mut load).await;
    for cluster in [&pair.a, &pair.b] {
        let acknowledged = eventually("a retried message is acknowledged too", async || {
            let all = acknowledged(&cluster.brokers[0]);
            ensure!(all.len() >= 2, "{} has {all:?}", cluster.name);
            Ok(Vec::from_iter(all))
        });
        let expected = [["broker", "%RETRY%popped-readers_popped"], ["broker", "popped"]];
        assert_eq!(acknowledged.await.unwrap(), expected, "on {}", cluster.name);
    }
}

async fn a_route_is_shown_without_a_vhost(pair: &Pair) {
    let shown = pair.plane.ok(&["route", "get", "orders", "--site", "dc1"]).await.unwrap();
    assert!(shown.starts_with("Route orders in dc1: epoch"), "{shown}");
}

scenes! {
    mod through_the_proxy;
    set_up: set_up;
    a_consumer_that_starts_while_a_broker_is_paused_joins_its_group_once;
    a_transaction_on_an_old_route_is_stored_and_committed_on_the_new_cluster;
    requests_get_their_replies_on_either_cluster;
    a_pop_consumer_reads_and_acknowledges_on_both_clusters;
    a_route_is_shown_without_a_vhost;
}
