//! Three brokers become two.

use serde_json::json;
use tandem_lab::rocketmq::Scene;
use tandem_remoting::code::reply;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::support::*;

#[tokio::test]
async fn three_brokers_become_two_under_load_and_a_change_of_leader() {
    let lab = lab();
    let mut scene = Scene::start(&lab).await.unwrap();
    let Scene { plane, cluster, loads, proxy, .. } = &mut scene;
    assert_has(refused(plane, "broker retire a broker-c").await, &["drain it first"]);
    assert_has(refused(plane, "broker drain a broker-x").await, &["broker-a, broker-b, broker-c"]);

    // So that there is a backlog to wait for.
    loads[1].1.hold(true).unwrap();
    plane.say("broker drain a broker-c --to broker-b --wait 0s").await.unwrap();
    let directions = plane.say("route get orders --site dc1").await.unwrap();
    assert_eq!(directions["publish"][0]["brokers"], json!(["broker-a", "broker-b"]));
    assert_eq!(directions["consume"][0]["brokers"], json!(["broker-a", "broker-b", "broker-c"]));
    assert_eq!(directions["clusters"][0]["brokers"][2]["rocketmq"]["successor"], "broker-b");

    let leader = plane.leader().await.unwrap();
    plane.node(&leader).unwrap().process().unwrap().kill();
    broker(plane, "broker-c", |it| {
        it["stage"] == "draining"
            && it["remains"].to_string().contains("messages of invoices for invoices-readers")
    })
    .await;
    assert_eq!(
        call(&cluster.brokers[2].address(), send("orders", "broker-c", "")).await.code,
        reply::ERROR
    );
    loads[1].1.hold(false).unwrap();
    let drained = plane.say("broker drain a broker-c --wait 3m").await.unwrap();
    assert_eq!((&drained["stage"], &drained["given_up"]), (&json!("drained"), &json!([])));

    let progress = cluster.mqadmin("consumerProgress -g invoices-readers").await.unwrap();
    let rows = progress
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .filter(|row| row.get(1) == Some(&"broker-c"));
    let offsets: Vec<(&str, &str)> = rows.map(|row| (row[3], row[4])).collect();
    assert!(
        offsets.iter().any(|(end, _)| *end != "0") && offsets.iter().all(|(end, read)| end == read),
        "{progress}"
    );

    plane.say("broker retire a broker-c").await.unwrap();
    cluster.brokers[2].process().unwrap().kill();
    bad_frames_close_their_own_connection(&proxy.address()).await;
    for (_, load) in loads.iter_mut() {
        load.flows().await.unwrap();
        assert_nothing_is_lost(load).await;
    }
    plane.sees("a", "healthy").await.unwrap();
    the_retired_name_touches_no_offset(&proxy.address(), cluster).await;
}

async fn bad_frames_close_their_own_connection(proxy: &str) {
    for bytes in [&b"\x7f\xff\xff\xff"[..], b"\0\0\0\x08\0\0\0\x04{{{{", b"\0\0\0\x05\x01\0\0\x09x"]
    {
        let mut socket = tokio::net::TcpStream::connect(proxy).await.unwrap();
        socket.write_all(bytes).await.unwrap();
        assert_eq!(socket.read(&mut [0]).await.unwrap_or_default(), 0);
    }
}

async fn the_retired_name_touches_no_offset(proxy: &str, cluster: &Cluster) {
    let queue = "consumerGroup=idle-readers topic=idle queueId=0";
    for broker in &cluster.brokers[..2] {
        broker.create("idle", "").await.unwrap();
        broker
            .call(request(code::COMMIT_OFFSET, &format!("{queue} commitOffset=1")))
            .await
            .unwrap();
    }
    cluster.routes("idle", 2).await.unwrap();
    for _ in 0..3 {
        assert_eq!(call(proxy, send("idle", "broker-c", "")).await.code, reply::OK);
    }
    assert_eq!(
        call(proxy, send("idle", "broker-c", "TRAN_MSG\u{1}true")).await.code,
        reply::UNAVAILABLE
    );
    let stored = cluster.brokers[1].call(request(code::MAX_OFFSET, queue)).await.unwrap();
    assert_eq!(stored.field("offset"), Some("3"));

    let commit = request(code::COMMIT_OFFSET, &format!("{queue} commitOffset=500 bname=broker-c"));
    assert_eq!(call(proxy, commit).await.code, reply::OK);
    let pull = "queueOffset=2 maxMsgNums=9 sysFlag=5 commitOffset=2 suspendTimeoutMillis=0 subscription=* subVersion=0";
    let pulled = call(proxy, request(code::PULL, &format!("{queue} {pull} bname=broker-c"))).await;
    assert_eq!((pulled.code, pulled.field("nextBeginOffset")), (reply::NO_MESSAGE, Some("2")));
    let offset = async |i: usize| {
        cluster.brokers[i].read(code::OFFSETS).await.unwrap()["offsetTable"]["idle@idle-readers"]["0"].clone()
    };
    assert_eq!([offset(0).await, offset(1).await], [1, 1]);

    // The same pull under the successor's own name shows what passing it on would have done.
    assert_eq!(
        call(proxy, request(code::PULL, &format!("{queue} {pull} bname=broker-b"))).await.code,
        reply::OK
    );
    assert_eq!(offset(1).await, 2);
}
