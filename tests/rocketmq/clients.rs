//! What clients do besides plain sends and pulls, on two clusters whose only brokers have the same name. Cluster
//! b runs the newest release. The scenes of `faults` and `proxies` share this fixture.

use std::collections::BTreeSet;

use anyhow::ensure;
use serde_json::json;
use tandem_lab::eventually;
use tandem_lab::rocketmq::Broker;

use super::faults::*;
use super::proxies::*;
use super::*;
use crate::support::*;

pub(super) struct Pair {
    pub(super) proxy: Proxy,
    pub(super) plane: ControlPlane,
    pub(super) b: Cluster,
    pub(super) a: Cluster,
    pub(super) lab: Lab,
}

async fn set_up(lab: Lab) -> Pair {
    let (a, b) = tokio::try_join!(
        Cluster::start(
            &lab,
            "a",
            &["broker"],
            ClusterOptions { has_small_disk: true, ..Default::default() }
        ),
        Cluster::start(
            &lab,
            "b",
            &["broker"],
            ClusterOptions { is_newest: true, ..Default::default() }
        )
    )
    .unwrap();
    let topics = ["orders", "payments", "events", "shared"];
    let with_control =
        ["questions", "questions-direct", "popped", "popped-direct", "full", "full-direct"];
    let topics = [&topics[..], &with_control].concat();
    tokio::try_join!(a.create_topics(&topics), b.create_topics(&topics)).unwrap();
    let plane = start_control_plane(&lab, &[&a, &b]).await;
    let proxy = start_proxy(&lab, &plane).await;
    Pair { proxy, plane, b, a, lab }
}

impl Pair {
    /// Sends publishers to `cluster`. Returns the alias of its broker, once the proxy offers it to producers.
    pub(super) async fn switch_to(&self, cluster: &Cluster) -> String {
        let directions = switch_to(&self.plane, cluster).await;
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

pub(super) async fn members(broker: &Broker, group: &str) -> anyhow::Result<Value> {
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
    let client = RemotingConnection::open(&pair.proxy.address(), None, on_request).await.unwrap();
    client.call(request(code::ROUTE, "topic=orders")).await.unwrap();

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
    let ask = request(
        code::CONSUMER_INFO,
        "consumerGroup=orders-readers clientId=only jstackEnable=false",
    );
    tokio::select! {
        () = async { while from_brokers.recv().await != Some(code::CONSUMER_INFO) {} } => {}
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
    let client = RemotingConnection::open(&pair.proxy.address(), None, drop).await.unwrap();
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
    let addresses = [&*pair.proxy.address(), &pair.a.name_server];
    let mut loads =
        Loads::start(&pair.lab, Client::Remoting4, addresses, "questions", "request").await;
    pair.switch_to(&pair.b).await;
    loads.wait_for_confirms().await;
    loads.assert_nothing_is_lost().await;
}

/// Returns the broker name and the topic of the acknowledgements of pops that `broker` has stored. The broker
/// delivers a message again unless that name is its own.
fn acknowledged(broker: &Broker) -> BTreeSet<[String; 2]> {
    let log = std::fs::read(broker.store().join("commitlog/00000000000000000000")).unwrap();
    let parse = |text: &str| {
        let ack: Value = serde_json::from_str(text.split_inclusive('}').next()?).ok()?;
        let topic = ack["t"].as_str().filter(|topic| topic.ends_with("popped"))?;
        Some([ack["bn"].as_str()?.to_owned(), topic.to_owned()])
    };
    let log = String::from_utf8_lossy(&log);
    log.match_indices(r#"{"ao":"#).filter_map(|(at, _)| parse(&log[at..])).collect()
}

async fn a_pop_consumer_reads_and_acknowledges_on_both_clusters(pair: &Pair) {
    const SET_REQUEST_MODE: i32 = 401;
    for (cluster, topic) in [(&pair.a, "popped"), (&pair.b, "popped"), (&pair.a, "popped-direct")] {
        let mode =
            json!({ "topic": topic, "consumerGroup": format!("{topic}-readers"), "mode": "POP" });
        let request = Command::request(SET_REQUEST_MODE).with_body(mode.to_string());
        cluster.brokers[0].call(request).await.unwrap();
    }
    let addresses = [&*pair.proxy.address(), &pair.a.name_server];
    let mut loads =
        Loads::start(&pair.lab, Client::Popping, addresses, "popped", "plain,plain,retried").await;
    for cluster in [&pair.a, &pair.b] {
        pair.switch_to(cluster).await;
        wait_for_sends_to(&loads.proxied, cluster).await;
    }
    loads.assert_nothing_is_lost().await;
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

async fn a_route_for_one_topic_serves_that_topic_alone(pair: &Pair) {
    let Pair { lab, plane, a, b, .. } = pair;
    let alias = pair.switch_to(a).await;
    let route = "[[route]]\nname = \"one\"\ntopic = \"orders\"\npairs = { main = 100 }\n";
    apply(lab, plane, &[a, b], route).await;
    let flags = ["--protocol", "rocketmq", "--route", "one"];
    let proxy = Proxy::start(lab, plane, lab.host(), "dc1", &flags).await.unwrap();
    for (topic, expected) in [("orders", code::reply::OK), ("payments", code::reply::NO_TOPIC)] {
        let route = request(code::ROUTE, &format!("topic={topic}"));
        assert_eq!(call(&proxy.address(), route).await.code, expected);
        assert_eq!(call(&proxy.address(), send(topic, &alias, "")).await.code, expected);
    }
}

async fn the_newest_release_is_read_in_pages_and_logs_no_error_for_it(pair: &Pair) {
    pair.plane.until(&["check"], |check| check["pairs"][0]["ready"] == true).await.unwrap();
    // The last of b's topics by name reaches a only if Tandem reads every page.
    pair.b.create_topics(&["zzz"]).await.unwrap();
    pair.a.wait_for_route("zzz", 1).await.unwrap();
    let logs = std::fs::read_dir(pair.b.brokers[0].dir.join("logs/rocketmqlogs")).unwrap();
    let logs: String =
        logs.filter_map(|log| std::fs::read_to_string(log.ok()?.path()).ok()).collect();
    assert!(logs.contains("zzz") && !logs.contains("Seq> is null"));
}

async fn grpc_clients_fail_over_through_rocketmqs_own_proxy(pair: &Pair) {
    let Pair { lab, plane, a, b, .. } = pair;
    pair.switch_to(a).await;
    let flags = ["--protocol", "rocketmq", "--route", "orders", "--broker-ports", "9900-9907"];
    let proxy = Proxy::start(lab, plane, lab.host(), "dc1", &flags).await.unwrap();
    let (_stock_proxy, grpc) = a.start_proxy(lab, &proxy.address(), "TandemCluster").await.unwrap();
    let mut load = Load::start(lab, Client::Grpc, &grpc, "events", "plain,timed,retried").unwrap();
    load.wait_for_confirms().await.unwrap();
    set_busy(&a.brokers[0], true).await;
    load.wait_for_confirms().await.unwrap();
    set_busy(&a.brokers[0], false).await;
    assert_nothing_is_lost(&mut load).await;
    for cluster in [a, b] {
        let end = cluster.brokers[0].call(request(code::MAX_OFFSET, "topic=events queueId=0"));
        assert_ne!(end.await.unwrap().field("offset"), Some("0"), "on {}", cluster.name);
    }
}

scenes! {
    mod through_the_proxy;
    set_up: set_up;
    a_consumer_that_starts_while_a_broker_is_paused_joins_its_group_once;
    a_transaction_on_an_old_route_is_stored_and_committed_on_the_new_cluster;
    requests_get_their_replies_on_either_cluster;
    a_pop_consumer_reads_and_acknowledges_on_both_clusters;
    a_route_is_shown_without_a_vhost;
    a_route_for_one_topic_serves_that_topic_alone;
    the_newest_release_is_read_in_pages_and_logs_no_error_for_it;
    a_full_disk_and_a_busy_store_are_blocked_and_no_send_fails;
    grpc_clients_fail_over_through_rocketmqs_own_proxy;
    producers_outlive_a_proxy_that_is_stopped_or_killed;
}
