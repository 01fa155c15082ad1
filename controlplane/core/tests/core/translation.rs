//! Classic queues that become quorum queues on one cluster.

use serde_json::{Value, json};
use tandem_core::objects::{Key, Kind};
use tandem_core::topology::Inspection;

use crate::fake_brokers::*;

/// Returns a pair whose cluster b runs RabbitMQ 4. It has `queue_type = "quorum"`, or else that type as its default.
fn pair(is_in_fleet_file: bool) -> FakeBrokers {
    let mut fleet = synced_fleet(|_| {});
    fleet.clusters[1].makes_quorum_queues = is_in_fleet_file;
    let mut brokers = FakeBrokers::with(fleet);
    brokers.sides[1].version = (4, 2);
    brokers.sides[1].default_queue_type =
        if is_in_fleet_file { "classic" } else { "quorum" }.into();
    brokers
}

fn arguments<'a>(brokers: &'a FakeBrokers, side: usize, name: &str) -> &'a Value {
    &brokers.sides[side].objects[&queue(name)]["arguments"]
}

#[test]
fn a_queue_and_its_policy_are_translated_and_can_be_restored_from_the_translation() {
    let brokers = &mut pair(true);
    brokers.declare("q", "classic", json!({ "x-queue-mode": "lazy", "x-max-length": 9 }));
    brokers.sides[0].objects.extend([policy(
        "ha",
        0,
        json!({ "ha-mode": "all", "queue-mode": "lazy", "message-ttl": 5 }),
    )]);
    brokers.converge();
    let (original, copy) = (arguments(brokers, 0, "q").clone(), arguments(brokers, 1, "q"));
    assert_eq!(
        [&copy["x-queue-type"], &copy["x-queue-mode"], &copy["x-max-length"]],
        [&json!("quorum"), &Value::Null, &json!(9)]
    );
    assert_eq!(brokers.effective_policy(1, &queue("q")), json!({ "message-ttl": 5 }));
    assert!(brokers.sides[1].objects.contains_key(&Key::new(
        Kind::OperatorPolicy,
        "/",
        "tandem.redelivery"
    )));
    assert_eq!(brokers.findings(), "");

    brokers.sides[0] = empty_survey();
    brokers.converge();
    assert_eq!(*arguments(brokers, 0, "q"), original);
}

#[test]
fn a_brokers_default_type_applies_to_queues_that_were_declared_without_one() {
    let brokers = &mut pair(false);
    ["untyped", "typed", "both"]
        .iter()
        .for_each(|name| brokers.declare(name, "classic", json!({})));
    brokers.sides[0].classic_by_choice.insert(queue("typed"));
    brokers.add(
        1,
        queue("both"),
        json!({ "durable": true, "arguments": { "x-queue-type": "quorum" } }),
    );
    brokers.converge();
    assert_eq!(
        ["untyped", "typed"].map(|it| &arguments(brokers, 1, it)["x-queue-type"]),
        ["quorum", "classic"]
    );
    assert_eq!(brokers.findings(), "");
}

#[test]
fn a_check_names_what_cannot_be_translated_and_the_edges_that_are_too_old() {
    let brokers = &mut pair(true);
    brokers.declare("ranked", "classic", json!({ "x-max-priority": 9 }));
    ["alone", "plain"].iter().for_each(|name| brokers.declare(name, "classic", json!({})));
    brokers.edges = vec![("old".into(), 1)];
    brokers.converge();
    assert_eq!(arguments(brokers, 1, "ranked")["x-queue-type"], "classic");
    assert!(brokers.obstacles().ends_with("too old: old"));
    let inspection = Inspection {
        exclusively_read: [queue("alone")].into(),
        clients: vec![client("billing")],
        ..Default::default()
    };
    let advice =
        brokers.pass_input().advise(&brokers.sides.clone().map(Ok), &[Some(inspection), None]);
    let untranslated = advice.iter().find(|it| it.kind.to_string() == "untranslated").unwrap();
    let expected = [
        r#"the exclusive consumer of queue "alone" in "/" (use a single active consumer)"#,
        r#"queue "ranked" in "/" (it has priorities)"#,
        r#"the client "app" from  (it is direct, so its declarations stay classic)"#,
    ];
    assert_eq!(untranslated.detail, expected.join(", "));
}
