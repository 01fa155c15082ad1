//! A new broker, and one that moves to another host.

use serde_json::json;
use tandem_lab::rocketmq::Client;

use super::*;
use crate::support::*;

#[tokio::test]
async fn a_broker_is_added_and_then_relocated() {
    let lab = lab();
    let cluster = Cluster::start(&lab, "a", &["broker-a"], false).await.unwrap();
    cluster.create("orders").await.unwrap();
    cluster.read_from_start("orders").await.unwrap();
    cluster.brokers[0].create("ledger", "+message.type=FIFO").await.unwrap();
    let plane = plane(&lab, &[&cluster]).await;
    let proxy = proxy(&lab, &plane).await;
    let mut load =
        Load::start(&lab, Client::Remoting5, &proxy.address(), "orders", "plain,async,timed")
            .unwrap();
    load.flows().await.unwrap();
    // A group that is away while the broker joins.
    let commit = request(
        code::COMMIT_OFFSET,
        "consumerGroup=ledger-readers topic=orders queueId=0 commitOffset=0",
    );
    cluster.brokers[0].call(commit).await.unwrap();

    let mut new = cluster.start_broker(&lab, "broker-b", "").await.unwrap();
    broker(&plane, "broker-b", |it| it["stage"] == "closed").await;
    let added = plane.run(&["broker", "add", "a", "broker-b"]).await.unwrap();
    assert!(added.ok, "{added:?}");
    assert_has(added.stderr, &["no ordered topic unless that is named: ledger"]);
    assert_eq!(
        new.read(code::OFFSETS).await.unwrap()["offsetTable"]["orders@ledger-readers"],
        json!({ "0": 0, "1": 0 })
    );
    assert_has(cluster.mqadmin("topicStatus -t orders").await.unwrap(), &["broker-b"]);
    load.until("the new broker takes sends", |counts| {
        counts.by_cluster.get(&new.address()) > Some(&20)
    })
    .await
    .unwrap();

    assert_eq!(plane.say("broker plan a broker-a").await.unwrap()["recommended"], "relocate");
    assert_has(
        refused(&plane, "broker relocate a broker-a").await,
        &["last writable broker of ledger", "--force"],
    );
    let mut early = new.copy_to(&lab).unwrap();
    load.flows().await.unwrap();

    // The first command works and the second fails.
    let note = lab.dir().join("note");
    let stop = format!("echo $TANDEM_BROKER $TANDEM_OLD_ADDRESS > {note:?}");
    let failed = plane
        .refused(&["broker", "relocate", "a", "broker-b", "--stop", &stop, "--move", "false"])
        .await
        .unwrap();
    assert_has(failed, &["go on with --from move"]);
    assert_eq!(std::fs::read_to_string(note).unwrap(), format!("broker-b {}\n", new.address()));
    assert_has(refused(&plane, "broker relocate a broker-b").await, &["say with --from"]);
    let waits_for = async |what: &str| {
        broker(&plane, "broker-b", |it| {
            it["stage"] == "moving" && it["waiting_for"].to_string().contains(what)
        })
        .await
    };

    new.process().unwrap().terminate().await.unwrap();
    let mut moved = new.copy_to(&lab).unwrap();
    // Its timers run again, and so its offsets may well pass the recorded ones.
    early.start().await.unwrap();
    waits_for("to be whole").await;
    early.process().unwrap().terminate().await.unwrap();

    new.start().await.unwrap();
    new.process().unwrap().freeze();
    moved.start().await.unwrap();
    waits_for("the old copy").await;
    new.process().unwrap().kill();

    assert_eq!(
        broker(&plane, "broker-b", |it| it["stage"] == "serving").await["host"],
        moved.host.ip.to_string()
    );
    load.until("the moved broker takes sends", |counts| {
        counts.by_cluster.get(&moved.address()) > Some(&20)
    })
    .await
    .unwrap();

    prompts_for_each_step(&plane, &lab).await;
    assert_nothing_is_lost(&mut load).await;
}

async fn prompts_for_each_step(plane: &Plane, lab: &Lab) {
    let mut command = plane.command(&["broker", "relocate", "a", "broker-b"]);
    command.stdin(std::fs::File::open(lab.write("answers", "\n\n").unwrap()).unwrap());
    let output = tokio::process::Command::from(command).output().await.unwrap();
    assert_has(
        String::from_utf8(output.stderr).unwrap(),
        &["Stop the master of broker-b.", "correct brokerIP1", "go on with --from start"],
    );
    assert_eq!(plane.say("broker relocate a broker-b --cancel").await.unwrap()["stage"], "serving");
}
