//! A drain that cannot end by itself, of a broker with a slave.

use serde_json::json;
use tandem_lab::eventually;
use tandem_lab::rocketmq::Broker;
use tandem_remoting::code::reply;

use super::*;
use crate::browser::Browser;
use crate::support::*;

/// Returns the two settings with which Tandem closes a broker to sends.
async fn write_settings(broker: &Broker) -> Vec<String> {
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

/// broker-a, and broker-b with a slave.
struct Drain {
    /// What [`write_settings`] returned for broker-b before any drain.
    original_settings: Vec<String>,
    plane: ControlPlane,
    slave: Broker,
    cluster: Cluster,
    lab: Lab,
}

async fn set_up(lab: Lab) -> Drain {
    let mut cluster = Cluster::start(&lab, "a", &["broker-a"], Default::default()).await.unwrap();
    // No client keeps a route here.
    cluster.route_refresh = "1s";
    let odd = "brokerPermission=7\nstartAcceptSendRequestTimeStamp=12\n";
    cluster.brokers.push(cluster.start_broker(&lab, "broker-b", odd).await.unwrap());
    for broker in &cluster.brokers {
        broker.create_topic("orders", "").await.unwrap();
    }
    cluster.brokers[1].create_topic("ledger", "+message.type=FIFO").await.unwrap();
    let slave =
        cluster.start_broker(&lab, "broker-b", "brokerId=1\nbrokerRole=SLAVE\n").await.unwrap();
    // The slave would take a minute to copy the topics, and 5.3.3 fails to if one has attributes.
    slave.create_topic("orders", "").await.unwrap();
    let plane = start_control_plane(&lab, &[&cluster]).await;
    wait_for_broker(&plane, "broker-b", |it| it["slaves"] == json!([slave.address()])).await;
    let original_settings = write_settings(&cluster.brokers[1]).await;
    Drain { original_settings, plane, slave, cluster, lab }
}

/// Leaves the topic `ledger` on both brokers.
async fn a_drain_of_a_topics_last_broker_and_a_blanket_waiver_are_refused(fixture: &Drain) {
    let Drain { plane, cluster, .. } = fixture;
    assert_contains(
        refused(plane, "broker drain a broker-b").await,
        &["last writable broker of ledger"],
    );
    cluster.brokers[0].create_topic("ledger", "+message.type=FIFO").await.unwrap();
    assert_contains(refused(plane, "broker drain a broker-b --waive all").await, &["group:NAME"]);
}

/// Leaves broker-b draining.
async fn what_cannot_be_proved_empty_needs_a_waiver(fixture: &Drain) {
    let Drain { plane, cluster, .. } = fixture;
    // The group of orders has only ever committed on the other broker.
    let commit = "consumerGroup=orders-readers topic=orders queueId=0 commitOffset=0";
    cluster.brokers[0].call(request(code::COMMIT_OFFSET, commit)).await.unwrap();
    cluster.brokers[1].create_topic("%DLQ%billing", "").await.unwrap();
    for (topic, properties) in
        [("orders", ""), ("ledger", ""), ("%DLQ%billing", ""), ("orders", "DELAY\u{1}19")]
    {
        cluster.brokers[1].call(send(topic, "broker-b", properties)).await.unwrap();
    }
    assert_contains(
        refused(plane, "broker drain a broker-b").await,
        &["the order of ledger", "--waive order:ledger"],
    );
    let started =
        plane.json_line("broker drain a broker-b --waive order:ledger --wait 0s").await.unwrap();
    assert_contains(started["warnings"].to_string(), &["ordered topics", "ledger"]);
    assert_contains(
        refused(plane, "broker drain a broker-a --waive order:ledger").await,
        &["last writable broker of"],
    );
    let needed = |it: &Value| -> Vec<Value> {
        it["remains"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|one| one["needs_waiver"] == true)
            .map(|one| one["waiver"].clone())
            .collect()
    };
    wait_for_broker(plane, "broker-b", |it| {
        it["stage"] == "draining"
            && needed(it) == ["dead-letters:billing", "topic:ledger", "group:orders-readers"]
    })
    .await;
}

async fn a_cancelled_drain_restores_the_brokers_settings(fixture: &Drain) {
    let Drain { plane, cluster, .. } = fixture;
    assert_eq!(
        plane.json_line("broker drain a broker-b --cancel").await.unwrap()["stage"],
        "serving"
    );
    assert_eq!(write_settings(&cluster.brokers[1]).await, fixture.original_settings);
    assert_contains(
        cluster
            .mqadmin(&format!("getBrokerConfig -b {}", cluster.brokers[1].address()))
            .await
            .unwrap()
            .replace(' ', ""),
        &["brokerPermission=7"],
    );
}

async fn waivers_and_a_deadline_end_the_drain_and_are_recorded(fixture: &Drain) {
    let Drain { lab, plane, .. } = fixture;
    let browser = Browser::signed_in(lab, plane, "ann", "operator").await;
    browser.open("/orders", "RocketMQ broker").await;
    browser.fill("#broker", &[("broker", "broker-b")]).await;
    assert!(
        !browser.wait_for_text(&["Refused", "the waiver order:ledger"]).await.contains("--waive")
    );
    browser
        .order(
            "#broker",
            &[("broker", "broker-b"), ("waivers", "order:ledger")],
            &["stops accepting writes"],
        )
        .await;
    browser.open("/", "Broker broker-b of a is ").await;
    browser.open("/operations", "needs the waiver group:orders-readers").await;
    browser.wait_for_text(&["dead-letters:billing", "topic:ledger"]).await;
    browser.inspect("drain").await;
    browser.press("#drain-broker-a-broker-b").await;
    browser.confirm(&["that is given up"]).await;
    let left = wait_for_broker(plane, "broker-b", |it| {
        it["stage"] == "draining" && it["remains"].as_array().unwrap().len() == 1
    })
    .await;
    assert_eq!(
        (&left["remains"][0]["what"], &left["estimate_ms"]),
        (&json!("delayed messages and retries"), &json!(3_600_000))
    );
    assert_contains(refused(plane, "broker drain a broker-b --deadline 1s").await, &["--discard"]);
    let drained = plane.json_line("broker drain a broker-b --deadline 1s --discard").await.unwrap();
    let given_up = [
        "1 delayed messages and retries",
        "1 dead letters of billing",
        "1 messages of orders for orders-readers",
    ];
    assert_contains(drained["given_up"].to_string(), &given_up);
    assert_contains(plane.events("broker").await.unwrap().join("\n"), &given_up);
    browser.order("#broker", &[("verb", "retire"), ("broker", "broker-b")], &["for good"]).await;
    assert_contains(plane.events("broker").await.unwrap().join("\n"), &["retired"]);
}

async fn an_elected_master_is_left_alone(fixture: &Drain) {
    let Drain { lab, plane, cluster, .. } = fixture;
    let elected = cluster.start_broker(lab, "broker-c", &dledger(lab)).await.unwrap();
    wait_for_broker(plane, "broker-c", |it| it["master"] == elected.address()).await;
    let before = write_settings(&elected).await;
    for verb in ["add", "drain", "relocate"] {
        assert_contains(
            refused(plane, &format!("broker {verb} a broker-c")).await,
            &["enableDLegerCommitLog"],
        );
    }
    assert_eq!(write_settings(&elected).await, before);
}

fn dledger(lab: &Lab) -> String {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    format!(
        "enableDLegerCommitLog=true\ndLegerGroup=c\ndLegerSelfId=n0\ndLegerPeers=n0-{}:{port}\n",
        lab.host().ip
    )
}

async fn a_draining_broker_is_read_from_its_slave_and_restarts_closed(fixture: &mut Drain) {
    let Drain { lab, plane, cluster, slave, .. } = fixture;
    let master = &mut cluster.brokers[1];
    let proxy = start_proxy(lab, plane).await;
    let pull = "consumerGroup=TOOLS_CONSUMER topic=orders queueId=0 queueOffset=0 maxMsgNums=1 sysFlag=4 commitOffset=0 suspendTimeoutMillis=0 subscription=* subVersion=0 bname=broker-b";
    eventually("the slave has the message", async || slave.call(request(code::PULL, pull)).await)
        .await
        .unwrap();
    master.process().unwrap().terminate().await.unwrap();
    plane.wait_for_health("a", "degraded").await.unwrap();
    eventually("the proxy reads the slave", async || {
        anyhow::ensure!(call(&proxy.address(), request(code::PULL, pull)).await.code == reply::OK);
        Ok(())
    })
    .await
    .unwrap();

    master.start().await.unwrap();
    assert_eq!(call(&master.address(), send("orders", "broker-b", "")).await.code, reply::ERROR);
    assert_contains(
        std::fs::read_to_string(master.dir.join("broker.conf")).unwrap(),
        &["brokerPermission=5"],
    );
}

scenes! {
    mod stuck_drain;
    set_up: set_up;
    a_drain_of_a_topics_last_broker_and_a_blanket_waiver_are_refused;
    what_cannot_be_proved_empty_needs_a_waiver
        after a_drain_of_a_topics_last_broker_and_a_blanket_waiver_are_refused;
    a_draining_broker_is_read_from_its_slave_and_restarts_closed
        after what_cannot_be_proved_empty_needs_a_waiver;
    a_cancelled_drain_restores_the_brokers_settings
        after what_cannot_be_proved_empty_needs_a_waiver;
    waivers_and_a_deadline_end_the_drain_and_are_recorded
        after a_cancelled_drain_restores_the_brokers_settings;
    an_elected_master_is_left_alone;
}
