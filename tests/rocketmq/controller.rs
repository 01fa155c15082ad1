//! A broker of two servers, whose master a controller elects.

use anyhow::ensure;
use serde_json::json;
use tandem_lab::eventually;
use tandem_lab::rocketmq::Broker;

use super::*;
use crate::support::*;

struct Elected {
    proxy: Proxy,
    plane: ControlPlane,
    slave: Broker,
    cluster: Cluster,
    lab: Lab,
}

async fn set_up(lab: Lab) -> Elected {
    let options = ClusterOptions { has_controller: true, has_acls: true, ..Default::default() };
    let cluster = Cluster::start(&lab, "a", &["broker"], options).await.unwrap();
    let slave = cluster.start_broker(&lab, "broker", "").await.unwrap();
    cluster.create_topics(&["orders"]).await.unwrap();
    slave.create_topic("orders", "").await.unwrap();
    cluster.brokers[0].grant("orders").await.unwrap();
    let plane = start_control_plane(&lab, &[&cluster]).await;
    wait_for_broker(&plane, "broker", |it| it["slaves"] == json!([slave.address()])).await;
    let proxy = start_proxy(&lab, &plane).await;
    Elected { proxy, plane, slave, cluster, lab }
}

async fn operations_that_an_election_would_undo_are_refused(fixture: &Elected) {
    for verb in ["add", "drain", "relocate"] {
        let refusal = refused(&fixture.plane, &format!("broker {verb} a broker")).await;
        assert_contains(refusal, &["enableControllerMode"]);
    }
}

async fn check_passes_on_one_cluster_and_does_not_call_it_ready(Elected { plane, .. }: &Elected) {
    let text = eventually("the check passes", async || plane.ok(&["check"]).await).await.unwrap();
    assert_contains(text, &["has no standby and so cannot fail over"]);
    assert_eq!(plane.json_line("check").await.unwrap()["pairs"][0]["ready"], false);
}

async fn sends_follow_the_elected_master_which_has_the_users(fixture: &mut Elected) {
    let Elected { lab, proxy, plane, slave, cluster } = fixture;
    let mut load = Load::start(lab, Client::Signed, &proxy.address(), "orders", "plain").unwrap();
    load.wait_for_confirms().await.unwrap();
    // Only a slave that has caught up can be elected.
    eventually("the slave is in sync", async || {
        const REPLICATION_STATUS: i32 = 907;
        let status = cluster.brokers[0].read(REPLICATION_STATUS).await?;
        ensure!(status["inSyncSlaveNums"] == 1, "{status}");
        Ok(())
    })
    .await
    .unwrap();
    cluster.brokers[0].process().unwrap().kill();
    wait_for_broker(plane, "broker", |it| it["master"] == slave.address()).await;
    plane.wait_for_health("a", "healthy").await.unwrap();
    let on_new_master =
        |counts: &tandem_lab::Counts| counts.by_cluster.get(&slave.address()) > Some(&20);
    load.until("the new master takes sends", on_new_master).await.unwrap();
    load.wait_for_confirms().await.unwrap();
    load.end();
}

scenes! {
    mod elected;
    set_up: set_up;
    operations_that_an_election_would_undo_are_refused;
    check_passes_on_one_cluster_and_does_not_call_it_ready;
    sends_follow_the_elected_master_which_has_the_users;
}
