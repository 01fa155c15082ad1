//! A drain that cannot end by itself, of a broker with a slave.

use serde_json::json;
use tandem_lab::eventually;
use tandem_lab::rocketmq::Broker;
use tandem_remoting::code::reply;

use super::*;
use crate::support::*;

async fn gates(broker: &Broker) -> Vec<String> {
    let text =
        String::from_utf8(broker.call(Command::request(code::CONFIG)).await.unwrap().body.into())
            .unwrap();
    let mut lines: Vec<String> = text
        .lines()
        .filter(|line| line.starts_with("brokerPermission=") || line.starts_with("startAccept"))
        .map(str::to_owned)
        .collect();
    lines.sort();
    lines
}

#[tokio::test]
async fn what_cannot_be_proved_empty_needs_a_waiver_or_a_deadline() {
    let lab = lab();
    let mut cluster = Cluster::start(&lab, "a", &["broker-a"], false).await.unwrap();
    let odd = "brokerPermission=7\nstartAcceptSendRequestTimeStamp=12\n";
    cluster.brokers.push(cluster.start_broker(&lab, "broker-b", odd).await.unwrap());
    cluster.create("orders").await.unwrap();
    cluster.brokers[1].create("ledger", "+message.type=FIFO").await.unwrap();
    let slave =
        cluster.start_broker(&lab, "broker-b", "brokerId=1\nbrokerRole=SLAVE\n").await.unwrap();
    // It would take a minute to copy the topics, and 5.3.3 fails to if one has attributes.
    slave.create("orders", "").await.unwrap();
    let plane = plane(&lab, &[&cluster]).await;
    broker(&plane, "broker-b", |it| it["slaves"] == json!([slave.address()])).await;
    let before = gates(&cluster.brokers[1]).await;
    assert_has(
        refused(&plane, "broker drain a broker-b").await,
        &["last writable broker of ledger"],
    );
    cluster.brokers[0].create("ledger", "+message.type=FIFO").await.unwrap();
    assert_has(refused(&plane, "broker drain a broker-b --waive all").await, &["group:NAME"]);

    // The group of orders has only ever committed on the other broker.
    let commit = "consumerGroup=orders-readers topic=orders queueId=0 commitOffset=0";
    cluster.brokers[0].call(request(code::COMMIT_OFFSET, commit)).await.unwrap();
    cluster.brokers[1].create("%DLQ%billing", "").await.unwrap();
    for (topic, properties) in
        [("orders", ""), ("ledger", ""), ("%DLQ%billing", ""), ("orders", "DELAY\u{1}19")]
    {
        cluster.brokers[1].call(send(topic, "broker-b", properties)).await.unwrap();
    }
    let started = plane.say("broker drain a broker-b --wait 0s").await.unwrap();
    assert_has(started["warnings"].to_string(), &["ordered topics", "ledger"]);
    assert_has(refused(&plane, "broker drain a broker-a").await, &["last writable broker of"]);
    let needed = |it: &Value| -> Vec<Value> {
        it["remains"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|one| one["needs_waiver"] == true)
            .map(|one| one["waiver"].clone())
            .collect()
    };
    broker(&plane, "broker-b", |it| {
        it["stage"] == "draining"
            && needed(it) == ["dead-letters:billing", "topic:ledger", "group:orders-readers"]
    })
    .await;

    is_read_from_the_slave_and_stays_closed(&lab, &plane, &mut cluster.brokers[1], &slave).await;
    assert_eq!(plane.say("broker drain a broker-b --cancel").await.unwrap()["stage"], "serving");
    assert_eq!(gates(&cluster.brokers[1]).await, before);
    assert_has(
        cluster
            .mqadmin(&format!("getBrokerConfig -b {}", cluster.brokers[1].address()))
            .await
            .unwrap()
            .replace(' ', ""),
        &["brokerPermission=7"],
    );

    let waivers = "--waive dead-letters:billing --waive topic:ledger --waive group:orders-readers";
    plane.say(&format!("broker drain a broker-b {waivers} --wait 0s")).await.unwrap();
    let left = broker(&plane, "broker-b", |it| {
        it["stage"] == "draining" && it["remains"].as_array().unwrap().len() == 1
    })
    .await;
    assert_eq!(
        (&left["remains"][0]["what"], &left["estimate_ms"]),
        (&json!("delayed messages and retries"), &json!(3_600_000))
    );
    assert_has(refused(&plane, "broker drain a broker-b --deadline 1s").await, &["--discard"]);
    let drained = plane.say("broker drain a broker-b --deadline 1s --discard").await.unwrap();
    let given_up = [
        "1 delayed messages and retries",
        "1 dead letters of billing",
        "1 messages of orders for orders-readers",
    ];
    assert_has(drained["given_up"].to_string(), &given_up);
    assert_has(plane.events("broker").await.unwrap().join("\n"), &given_up);
    plane.say("broker retire a broker-b").await.unwrap();

    an_elected_master_is_left_alone(&lab, &plane, &cluster).await;
}

async fn an_elected_master_is_left_alone(lab: &Lab, plane: &Plane, cluster: &Cluster) {
    let elected = cluster.start_broker(lab, "broker-c", &dledger(lab)).await.unwrap();
    broker(plane, "broker-c", |it| it["master"] == elected.address()).await;
    let before = gates(&elected).await;
    for verb in ["add", "drain", "relocate"] {
        assert_has(
            refused(plane, &format!("broker {verb} a broker-c")).await,
            &["enableDLegerCommitLog"],
        );
    }
    assert_eq!(gates(&elected).await, before);
}

fn dledger(lab: &Lab) -> String {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    format!(
        "enableDLegerCommitLog=true\ndLegerGroup=c\ndLegerSelfId=n0\ndLegerPeers=n0-{}:{port}\n",
        lab.host().ip
    )
}

async fn is_read_from_the_slave_and_stays_closed(
    lab: &Lab,
    plane: &Plane,
    master: &mut Broker,
    slave: &Broker,
) {
    let proxy = proxy(lab, plane).await;
    let pull = "consumerGroup=TOOLS_CONSUMER topic=orders queueId=0 queueOffset=0 maxMsgNums=1 sysFlag=4 commitOffset=0 suspendTimeoutMillis=0 subscription=* subVersion=0 bname=broker-b";
    eventually("the slave has the message", async || slave.call(request(code::PULL, pull)).await)
        .await
        .unwrap();
    master.process().unwrap().terminate().await.unwrap();
    plane.sees("a", "degraded").await.unwrap();
    eventually("the proxy reads the slave", async || {
        anyhow::ensure!(call(&proxy.address(), request(code::PULL, pull)).await.code == reply::OK);
        Ok(())
    })
    .await
    .unwrap();

    master.start().await.unwrap();
    assert_eq!(call(&master.address(), send("orders", "broker-b", "")).await.code, reply::ERROR);
    assert_has(
        std::fs::read_to_string(master.dir.join("broker.conf")).unwrap(),
        &["brokerPermission=5"],
    );
}
