//! A new broker, and one that moves to another host.

use serde_json::json;
use tandem_lab::rocketmq::Broker;

use super::*;
use crate::support::*;

/// A cluster that starts with broker-a alone, under load.
struct ScaleOut {
    /// The running copy of broker-b, once a scene has added it.
    broker_b: Option<Broker>,
    loads: Loads,
    _proxy: Proxy,
    plane: ControlPlane,
    cluster: Cluster,
    lab: Lab,
}

async fn set_up(lab: Lab) -> ScaleOut {
    let cluster = Cluster::start(&lab, "a", &["broker-a"], Default::default()).await.unwrap();
    cluster.create_topics(&["orders", "orders-direct"]).await.unwrap();
    cluster.brokers[0].create_topic("ledger", "+message.type=FIFO").await.unwrap();
    let plane = start_control_plane(&lab, &[&cluster]).await;
    let proxy = start_proxy(&lab, &plane).await;
    let addresses = [&*proxy.address(), &cluster.name_server];
    let loads =
        Loads::start(&lab, Client::Remoting5, addresses, "orders", "plain,async,timed").await;
    ScaleOut { broker_b: None, loads, _proxy: proxy, plane, cluster, lab }
}

async fn an_added_broker_gets_topics_offsets_and_sends(fixture: &mut ScaleOut) {
    let ScaleOut { lab, cluster, plane, loads: Loads { proxied: load, .. }, .. } = &*fixture;
    // This group has no consumer running while the broker joins.
    let commit = request(
        code::COMMIT_OFFSET,
        "consumerGroup=ledger-readers topic=orders queueId=0 commitOffset=0",
    );
    cluster.brokers[0].call(commit).await.unwrap();

    let new = cluster.start_broker(lab, "broker-b", "").await.unwrap();
    wait_for_broker(plane, "broker-b", |it| it["stage"] == "closed").await;
    let added = plane.run(&["broker", "add", "a", "broker-b"]).await.unwrap();
    assert!(added.ok, "{added:?}");
    assert_contains(added.stderr, &["no ordered topic unless that is named: ledger"]);
    assert_eq!(
        new.read(code::OFFSETS).await.unwrap()["offsetTable"]["orders@ledger-readers"],
        json!({ "0": 0, "1": 0 })
    );
    assert_contains(cluster.mqadmin("topicStatus -t orders").await.unwrap(), &["broker-b"]);
    load.until("the new broker takes sends", |counts| {
        counts.by_cluster.get(&new.address()) > Some(&20)
    })
    .await
    .unwrap();
    fixture.broker_b = Some(new);
}

async fn a_relocation_waits_for_a_whole_copy_and_for_the_old_one_to_stop(fixture: &mut ScaleOut) {
    let mut new = fixture.broker_b.take().unwrap();
    let ScaleOut { lab, plane, loads: Loads { proxied: load, .. }, .. } = &*fixture;
    assert_eq!(plane.json_line("broker plan a broker-a").await.unwrap()["recommended"], "relocate");
    assert_contains(
        refused(plane, "broker relocate a broker-a").await,
        &["last writable broker of ledger", "--force"],
    );
    let mut early = new.copy_to(lab).unwrap();
    load.wait_for_confirms().await.unwrap();

    // The first command works and the second fails.
    let note = lab.dir().join("note");
    let stop = format!("echo $TANDEM_BROKER $TANDEM_OLD_ADDRESS > {note:?}");
    let failed = plane
        .refused(&["broker", "relocate", "a", "broker-b", "--stop", &stop, "--move", "false"])
        .await
        .unwrap();
    assert_contains(failed, &["go on with --from move"]);
    assert_eq!(std::fs::read_to_string(note).unwrap(), format!("broker-b {}\n", new.address()));
    assert_contains(refused(plane, "broker relocate a broker-b").await, &["say with --from"]);
    let waits_for = async |what: &str| {
        wait_for_broker(plane, "broker-b", |it| {
            it["stage"] == "moving" && it["waiting_for"].to_string().contains(what)
        })
        .await
    };

    new.process().unwrap().terminate().await.unwrap();
    let mut moved = new.copy_to(lab).unwrap();
    // This copy was made too early. Its timers run again, and so its offsets may well pass the recorded ones.
    early.start().await.unwrap();
    waits_for("to be whole").await;
    early.process().unwrap().terminate().await.unwrap();

    new.start().await.unwrap();
    new.process().unwrap().freeze();
    moved.start().await.unwrap();
    waits_for("the old copy").await;
    new.process().unwrap().kill();

    assert_eq!(
        wait_for_broker(plane, "broker-b", |it| it["stage"] == "serving").await["host"],
        moved.host.ip.to_string()
    );
    load.until("the moved broker takes sends", |counts| {
        counts.by_cluster.get(&moved.address()) > Some(&20)
    })
    .await
    .unwrap();
    fixture.broker_b = Some(moved);
}

async fn no_message_is_lost_and_no_send_fails(fixture: &mut ScaleOut) {
    fixture.loads.assert_nothing_is_lost().await;
}

async fn a_relocation_prompts_for_each_step_and_can_be_cancelled(fixture: &ScaleOut) {
    let ScaleOut { lab, plane, .. } = fixture;
    let mut command = plane.command(&["broker", "relocate", "a", "broker-b"]);
    command.stdin(std::fs::File::open(lab.write("answers", "\n\n").unwrap()).unwrap());
    let output = tokio::process::Command::from(command).output().await.unwrap();
    assert_contains(
        String::from_utf8(output.stderr).unwrap(),
        &["Stop the master of broker-b.", "correct brokerIP1", "go on with --from start"],
    );
    assert_eq!(
        plane.json_line("broker relocate a broker-b --cancel").await.unwrap()["stage"],
        "serving"
    );
}

scenes! {
    mod under_load;
    set_up: set_up;
    an_added_broker_gets_topics_offsets_and_sends;
    a_relocation_waits_for_a_whole_copy_and_for_the_old_one_to_stop
        after an_added_broker_gets_topics_offsets_and_sends;
    a_relocation_prompts_for_each_step_and_can_be_cancelled
        after an_added_broker_gets_topics_offsets_and_sends;
    no_message_is_lost_and_no_send_fails
        after a_relocation_waits_for_a_whole_copy_and_for_the_old_one_to_stop,
            a_relocation_prompts_for_each_step_and_can_be_cancelled;
}
