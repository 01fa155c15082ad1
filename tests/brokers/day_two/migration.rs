//! The way from a mirrored RabbitMQ 3 cluster to RabbitMQ 4, as the guide has it, under load.

use lapin::options::{BasicNackOptions, BasicQosOptions, QueueDeclareOptions, QueueDeleteOptions};
use lapin::types::{AMQPValue, FieldTable};
use tandem_lab::{Application, ClusterOptions, Release, fleet_file};

use super::*;
use crate::brokers::edges::clients::{self, Running};

struct Migration {
    load: Option<(Application, Vec<Running>)>,
    pair: Pair,
}

fn lazy() -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-mode".into(), AMQPValue::LongString("lazy".into()));
    arguments
}

async fn set_up(lab: Lab) -> Migration {
    let a = ClusterOptions::new(Release::V3_10, 2);
    let b = ClusterOptions {
        settings: "default_queue_type = quorum",
        ..ClusterOptions::new(Release::V4_2, 1)
    };
    let testbed = Testbed::start_with(lab, Layout::SMALL, &a, &b).await.unwrap();
    let old = &testbed.a.brokers[0];
    let mirrored = json!({ "ha-mode": "all", "queue-mode": "lazy", "max-length": 900_000 });
    put(
        old,
        "policies/%2F/ha",
        json!({ "pattern": ".*", "apply-to": "queues", "definition": mirrored }),
    )
    .await;
    declare(old, "plain", json!({})).await;
    let fleet = testbed.lab.write("fleet.toml", fleet_file(&[&testbed.a], "")).unwrap();
    testbed.plane.ok(&["apply", "-f", &fleet]).await.unwrap();
    testbed.plane.wait_for_health("a", "healthy").await.unwrap();
    let proxy = start_proxy(&testbed, &[]).await;
    let application =
        Application::with_connection(open(&proxy.address()).await, "orders").await.unwrap();
    let others = clients::start(&["celery", "spring"], &proxy).await;
    Migration { load: Some((application, others)), pair: Pair { proxy, testbed } }
}

impl Migration {
    async fn apply(&self, fleet: &str, flags: &str) {
        let file = self.pair.testbed.lab.write("fleet.toml", fleet).unwrap();
        self.pair.tandem(format!("apply -f {file} {flags}").trim()).await;
    }

    fn application(&self) -> &Application {
        &self.load.as_ref().unwrap().0
    }

    async fn go_to(&self, cluster: &str, command: &str) {
        self.pair.tandem(command).await;
        self.pair.testbed.plane.wait_for_target("dc1", cluster).await.unwrap();
        self.pair.proxy.wait_for_confirms_from(cluster).await.unwrap();
        self.application().wait_for_confirms().await.unwrap();
    }

    async fn drain(&self, cluster: &str, other: &str) {
        self.go_to(other, &format!("maintenance start {cluster}")).await;
        self.pair.tandem("switch main --auto").await;
        self.pair.tandem(&format!("backlog move {cluster} --yes")).await;
    }

    async fn remove_the_old_cluster(&self) {
        self.apply(&with_quorum_queues(&fleet_file(&[&self.pair.testbed.b], "")), "--prune").await;
        wait_until_gone(self.pair.brokers()[0], "vhosts/tandem.probe").await;
    }
}

fn with_quorum_queues(fleet: &str) -> String {
    fleet.replace("name = \"b\"\n", "name = \"b\"\nqueue_type = \"quorum\"\n")
}

async fn a_new_cluster_gets_queues_of_its_default_type_and_can_be_taken_out_again(
    fixture: &Migration,
) {
    let (testbed, [_, new]) = (&fixture.pair.testbed, fixture.pair.brokers());
    testbed.apply("").await.unwrap();
    assert_eq!(new.get("queues/%2F/plain").await.unwrap()["type"], "quorum");
    let (_connection, channel) = open(&new.name()).await;
    channel
        .queue_declare("plain".into(), QueueDeclareOptions::durable(), Default::default())
        .await
        .unwrap();

    fixture.drain("b", "a").await;
    fixture.apply(&fleet_file(&[&testbed.a], ""), "--prune").await;
    fixture.application().wait_for_confirms().await.unwrap();
    wait_until_gone(new, "vhosts/tandem.probe").await;
}

async fn queues_are_translated_and_a_check_names_those_that_cannot_be(fixture: &Migration) {
    let (Pair { testbed, proxy }, [old, new]) = (&fixture.pair, fixture.pair.brokers());
    declare(old, "ranked", json!({ "x-max-priority": 5 })).await;
    declare(old, "lazy", json!({ "x-queue-mode": "lazy" })).await;
    fixture.apply(&with_quorum_queues(&fleet_file(&[&testbed.a, &testbed.b], "")), "").await;
    wait_for_api(new, "queues/%2F/lazy", |queue| {
        queue["type"] == "quorum" && queue["effective_policy_definition"]["max-length"] == 900_000
    })
    .await;
    testbed.wait_until_ready().await.unwrap();
    let (_connection, channel) = open(&proxy.address()).await;
    let exclusive = lapin::options::BasicConsumeOptions { exclusive: true, ..Default::default() };
    let _alone = channel
        .basic_consume("plain".into(), "".into(), exclusive, Default::default())
        .await
        .unwrap();
    let is_named = |check: &Value| {
        ["it has priorities", "the exclusive consumer of"]
            .iter()
            .all(|it| check.to_string().contains(it))
    };
    testbed.plane.until(&["check"], is_named).await.unwrap();
}

async fn traffic_and_its_backlog_go_over_and_back(fixture: &Migration) {
    fixture.application().set_consuming(false);
    fixture.application().wait_for_confirms().await.unwrap();
    fixture.go_to("b", "switch main --to b").await;
    fixture.go_to("a", "switch main --to a").await;
    publish(fixture.pair.brokers()[0], "amq.topic", "lazy.old", 30).await;
    fixture.go_to("b", "switch main --to b").await;
    fixture.application().set_consuming(true);
    fixture.drain("a", "b").await;
    assert_eq!(depth(fixture.pair.brokers()[1], "lazy").await.unwrap(), 30);
    fixture.pair.tandem("maintenance end a").await;
    fixture.drain("b", "a").await;
    assert_eq!(depth(fixture.pair.brokers()[0], "lazy").await.unwrap(), 30);
    fixture.pair.tandem("maintenance end b").await;
    fixture.drain("a", "b").await;
}

async fn the_old_cluster_is_removed_and_can_be_added_again(fixture: &Migration) {
    let testbed = &fixture.pair.testbed;
    fixture.remove_the_old_cluster().await;
    fixture.apply(&with_quorum_queues(&fleet_file(&[&testbed.a, &testbed.b], "")), "").await;
    testbed.wait_until_ready().await.unwrap();
    fixture.go_to("a", "switch main --to a").await;
    fixture.drain("a", "b").await;
}

async fn the_applications_stay_as_they_are_without_the_old_cluster(fixture: &mut Migration) {
    fixture.remove_the_old_cluster().await;
    fixture.pair.testbed.a.brokers.iter_mut().for_each(|broker| broker.process().unwrap().kill());
    fixture.application().wait_for_confirms().await.unwrap();

    let (_connection, channel) = open(&fixture.pair.proxy.address()).await;
    let durable = QueueDeclareOptions::durable();
    assert_eq!(
        channel.queue_declare("lazy".into(), durable, lazy()).await.unwrap().message_count(),
        30
    );
    channel.queue_declare("late".into(), durable, lazy()).await.unwrap();
    assert_eq!(fixture.pair.brokers()[1].get("queues/%2F/late").await.unwrap()["type"], "quorum");
    channel
        .queue_delete("late".into(), QueueDeleteOptions { if_empty: true, ..Default::default() })
        .await
        .unwrap();
    // A quorum queue refuses a global prefetch, and by default drops a message at its 21st delivery.
    channel.queue_declare("retried".into(), durable, Default::default()).await.unwrap();
    send(&channel, "", "retried", 1).await;
    channel.basic_qos(1, BasicQosOptions { global: true }).await.unwrap();
    let mut consumer = consume(&channel, "retried", false).await;
    for _ in 0..25 {
        next(&mut consumer)
            .await
            .nack(BasicNackOptions { requeue: true, multiple: false })
            .await
            .unwrap();
    }
    let moved = channel.basic_get("lazy".into(), Default::default()).await.unwrap().unwrap();
    assert_eq!((moved.exchange.as_str(), moved.routing_key.as_str()), ("amq.topic", "lazy.old"));

    // A Celery worker that has started on RabbitMQ 3 raises that prefetch for each task that it holds.
    send(&channel, "", "retried", 30).await;
    for prefetch in 2..=30 {
        next(&mut consumer).await;
        channel.basic_qos(prefetch, BasicQosOptions { global: true }).await.unwrap();
    }
    let (application, others) = fixture.load.take().unwrap();
    clients::finish(others).await;
    eprintln!("{:?}", application.finish().await.unwrap());
}

scenes! {
    mod heavy_from_3_to_4;
    set_up: set_up;
    a_new_cluster_gets_queues_of_its_default_type_and_can_be_taken_out_again;
    queues_are_translated_and_a_check_names_those_that_cannot_be
        after a_new_cluster_gets_queues_of_its_default_type_and_can_be_taken_out_again;
    traffic_and_its_backlog_go_over_and_back
        after queues_are_translated_and_a_check_names_those_that_cannot_be;
    the_old_cluster_is_removed_and_can_be_added_again
        after traffic_and_its_backlog_go_over_and_back;
    the_applications_stay_as_they_are_without_the_old_cluster
        after the_old_cluster_is_removed_and_can_be_added_again;
}
