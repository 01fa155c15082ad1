//! Three brokers become two.

use serde_json::json;
use tandem_lab::rocketmq::ScaleInTestbed;
use tandem_remoting::code::reply;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::support::*;

struct ScaleIn {
    testbed: ScaleInTestbed,
    _lab: Lab,
}

async fn set_up(lab: Lab) -> ScaleIn {
    ScaleIn { testbed: ScaleInTestbed::start(&lab).await.unwrap(), _lab: lab }
}

async fn an_early_retirement_and_an_unknown_broker_are_refused(fixture: &ScaleIn) {
    let plane = &fixture.testbed.plane;
    assert_contains(refused(plane, "broker retire a broker-c").await, &["drain it first"]);
    assert_contains(
        refused(plane, "broker drain a broker-x").await,
        &["broker-a, broker-b, broker-c"],
    );
}

async fn a_drain_waits_for_the_backlog_and_outlasts_its_leader(fixture: &mut ScaleIn) {
    let ScaleInTestbed { plane, cluster, loads, .. } = &mut fixture.testbed;
    // Pause a consumer, so that there is a backlog to wait for.
    loads[1].1.hold(true).unwrap();
    plane.json_line("broker drain a broker-c --to broker-b --wait 0s").await.unwrap();
    let directions = plane.json_line("route get orders --site dc1").await.unwrap();
    assert_eq!(directions["publish"][0]["brokers"], json!(["broker-a", "broker-b"]));
    assert_eq!(directions["consume"][0]["brokers"], json!(["broker-a", "broker-b", "broker-c"]));
    assert_eq!(directions["clusters"][0]["brokers"][2]["rocketmq"]["successor"], "broker-b");

    let leader = plane.leader().await.unwrap();
    plane.node(&leader).unwrap().process().unwrap().kill();
    wait_for_broker(plane, "broker-c", |it| {
        it["stage"] == "draining"
            && it["remains"].to_string().contains("messages of invoices for invoices-readers")
    })
    .await;
    assert_eq!(
        call(&cluster.brokers[2].address(), send("orders", "broker-c", "")).await.code,
        reply::ERROR
    );
    loads[1].1.hold(false).unwrap();
    let drained = plane.json_line("broker drain a broker-c --wait 3m").await.unwrap();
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
}

async fn a_drained_broker_is_retired(fixture: &mut ScaleIn) {
    let ScaleInTestbed { plane, cluster, .. } = &mut fixture.testbed;
    plane.json_line("broker retire a broker-c").await.unwrap();
    cluster.brokers[2].process().unwrap().kill();
}

async fn no_client_loses_a_message_or_sees_an_error(fixture: &mut ScaleIn) {
    let ScaleInTestbed { plane, loads, .. } = &mut fixture.testbed;
    for (_, load) in loads.iter_mut() {
        load.wait_for_confirms().await.unwrap();
        assert_nothing_is_lost(load).await;
    }
    plane.wait_for_health("a", "healthy").await.unwrap();
}

async fn bad_frames_close_their_own_connection(fixture: &ScaleIn) {
    let proxy = &fixture.testbed.proxy.address();
    for bytes in [&b"\x7f\xff\xff\xff"[..], b"\0\0\0\x08\0\0\0\x04{{{{", b"\0\0\0\x05\x01\0\0\x09x"]
    {
        let mut socket = tokio::net::TcpStream::connect(proxy).await.unwrap();
        socket.write_all(bytes).await.unwrap();
        assert_eq!(socket.read(&mut [0]).await.unwrap_or_default(), 0);
    }
}

async fn the_retired_name_touches_no_offset(fixture: &ScaleIn) {
    let (proxy, cluster) = (&fixture.testbed.proxy.address(), &fixture.testbed.cluster);
    let queue = "consumerGroup=idle-readers topic=idle queueId=0";
    for broker in &cluster.brokers[..2] {
        broker.create_topic("idle", "").await.unwrap();
        broker
            .call(request(code::COMMIT_OFFSET, &format!("{queue} commitOffset=1")))
            .await
            .unwrap();
    }
    cluster.wait_for_route("idle", 2).await.unwrap();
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

scenes! {
    mod under_load;
    set_up: set_up;
    an_early_retirement_and_an_unknown_broker_are_refused;
    a_drain_waits_for_the_backlog_and_outlasts_its_leader;
    a_drained_broker_is_retired after a_drain_waits_for_the_backlog_and_outlasts_its_leader;
    bad_frames_close_their_own_connection;
    no_client_loses_a_message_or_sees_an_error after a_drained_broker_is_retired;
    the_retired_name_touches_no_offset after no_client_loses_a_message_or_sees_an_error;
}
