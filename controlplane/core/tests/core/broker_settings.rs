//! Shovels, upstreams, limits and plugins are copied if that is safe, and otherwise reported.

use serde_json::{Value, json};
use tandem_core::base::Word;
use tandem_core::objects::{Key, Kind, OVERFLOW_QUEUE, OWN_VHOST, PROBE_QUEUE, UNROUTABLE_KEY};
use tandem_core::topology::Inspection;

use crate::fake_brokers::*;

fn shovel(from: &str, to: &str) -> Value {
    json!({ "value": { "src-uri": from, "src-queue": "in", "dest-uri": [to], "dest-queue": "work" } })
}

#[test]
fn a_shovel_is_copied_only_if_both_its_ends_are_local() {
    let mut brokers = FakeBrokers::new();
    let key = |name: &str| Key::new(Kind::Shovel, "/", name);
    brokers.add(0, key("local"), shovel("amqp://", "amqp://app:s3cret@/%2f"));
    brokers.add(0, key("across"), shovel("amqp://", "amqp://app:s3cret@b2"));
    brokers.add(0, key("partner"), shovel("amqp://app:s3cret@partner", "amqp://"));
    brokers.sides[0].static_shovels.insert("fixed".into());
    assert_eq!(brokers.converge(), [r#"b: create shovel "local" in "/""#]);
    assert_eq!(
        brokers.obstacles(),
        r#"b lacks what Tandem cannot safely copy: shovel "partner" in "/", the static shovel "fixed""#
    );
    brokers.add(1, key("partner"), shovel("amqp://other@partner", "amqp://"));
    brokers.sides[1].static_shovels.insert("fixed".into());
    assert_eq!((brokers.converge().len(), brokers.obstacles()), (0, "".into()));
}

#[test]
fn an_upstream_to_an_outside_broker_is_needed_on_both_clusters() {
    let mut brokers = FakeBrokers::new();
    let upstream = |name: &str, uri: &str| {
        (Key::new(Kind::Upstream, "/", name), json!({ "value": { "uri": uri } }))
    };
    let user_policy = policy("feed", 0, json!({ "federation-upstream": "partner" }));
    brokers.sides[0].objects.extend([
        upstream("partner", "amqp://partner"),
        upstream("peer", "amqp://b1"),
        user_policy.clone(),
    ]);
    brokers.converge();
    assert!(brokers.obstacles().ends_with(r#"copy: upstream "partner" in "/""#));
    brokers.sides[1].objects.extend([upstream("partner", "amqp://partner"), user_policy]);
    brokers.converge();
    assert_eq!(brokers.obstacles(), "");
}

#[test]
fn operator_policies_are_copied_and_limits_if_both_sites_fit_in_them() {
    let mut brokers = FakeBrokers::new();
    let (_, operator) = policy("", 0, json!({ "max-length": 9 }));
    brokers.add(0, Key::new(Kind::OperatorPolicy, "/", "cap"), operator);
    brokers.add(0, Key::new(Kind::User, "", "app"), json!({}));
    brokers.add(0, Key::new(Kind::Permission, "/", "app"), json!({}));
    let channels = json!({ "user": "app", "limit": "max-channels", "value": 50 });
    brokers.add(0, Key::of_user_limit(&channels), channels);
    let connections = Key::new(Kind::VhostLimit, "/", "max-connections");
    let limit = |value: u64| json!({ "limit": "max-connections", "value": value });
    brokers.add(0, connections.clone(), limit(3));
    brokers.sides.iter_mut().for_each(|side| side.clients = vec![client("one"), client("two")]);
    let steps = brokers.converge().join(", ");
    assert!(
        steps.ends_with(
            r#"operator-policy "cap" in "/", b: create user-limit max-channels of "app", b: create permission "app" in "/""#
        ),
        "{steps}"
    );
    assert!(
        brokers.obstacles().starts_with("a has too little room")
            && brokers.obstacles().contains("max-connections")
    );

    brokers.add(0, connections.clone(), limit(5));
    assert_eq!(brokers.converge(), [r#"b: create vhost-limit "max-connections" in "/""#]);
    brokers.add(1, connections, limit(400));
    assert_eq!(brokers.converge(), [r#"a: update vhost-limit "max-connections" in "/""#]);
    assert_eq!(brokers.obstacles(), "");
}

#[test]
fn a_limit_of_zero_is_not_copied_and_is_no_obstacle_while_nobody_needs_it() {
    let mut brokers = FakeBrokers::new();
    brokers.add(
        0,
        Key::new(Kind::VhostLimit, "/", "max-connections"),
        json!({ "limit": "max-connections", "value": 0 }),
    );
    assert_eq!((brokers.converge().len(), brokers.obstacles()), (0, "".into()));
    brokers.add(
        0,
        Key::new(Kind::VhostLimit, "/", "max-queues"),
        json!({ "limit": "max-queues", "value": 1 }),
    );
    brokers.sides[1]
        .transient_queue_settings
        .extend(["one", "two"].map(|name| (queue(name), json!({}))));
    assert!(brokers.converge().is_empty() && brokers.obstacles().contains("max-queues"));
}

#[test]
fn a_shovel_that_reaches_another_vhost_is_reported() {
    for (vhost, from, to) in
        [("/", "amqp://", "amqp:///other"), ("other", "amqp:///other", "amqp:///%2F")]
    {
        let mut brokers = FakeBrokers::new();
        brokers.add(0, Key::new(Kind::Shovel, vhost, "s"), shovel(from, to));
        assert!(brokers.converge().is_empty() && brokers.obstacles().contains(r#"shovel "s""#));
    }
}

#[test]
fn a_plugin_that_traffic_needs_makes_a_pair_unready() {
    let mut brokers = FakeBrokers::new();
    brokers.add(0, exchange("spread"), json!({ "type": "x-consistent-hash" }));
    brokers.sides[0].plugins =
        Some(["rabbitmq_auth_backend_ldap".into(), "rabbitmq_top".into()].into());
    brokers.sides[1].plugins = Some(["rabbitmq_management".into()].into());
    assert_eq!(brokers.converge(), [""; 0]);
    assert_eq!(
        brokers.obstacles(),
        r#"b lacks the plugin for the type "x-consistent-hash" of exchange "spread" in "/", logins by rabbitmq_auth_backend_ldap"#
    );
}

#[test]
fn settings_that_a_newer_broker_refuses_are_left_out_and_reported() {
    let mut brokers = FakeBrokers::new();
    brokers.sides[1].version = (4, 3);
    brokers.sides[1].denied_features.insert("queue_master_locator".into());
    brokers.declare(
        "q",
        "classic",
        json!({ "x-queue-master-locator": "min-masters", "x-queue-version": 1 }),
    );
    let old = json!({ "queue-master-locator": "min-masters", "ha-mode": "all", "message-ttl": 5 });
    brokers.sides[0].objects.extend([policy("old", 0, old)]);
    brokers.converge();
    assert_eq!(
        brokers.sides[1].objects[&queue("q")]["arguments"],
        json!({ "x-queue-type": "classic" })
    );
    assert_eq!(brokers.effective_policy(1, &queue("q")), json!({ "message-ttl": 5 }));
    assert_eq!(brokers.obstacles(), "");
    let advice = brokers.pass_input().advise(&brokers.sides.clone().map(Ok), &[None, None]);
    let advice: String = advice.iter().map(ToString::to_string).collect();
    assert!(
        advice.contains(r#"b does not accept queue-master-locator, ha-mode of policy "old""#),
        "{advice}"
    );
}

#[test]
fn one_address_for_three_brokers_is_reported_and_the_probe_queue_is_repaired() {
    let mut fleet = synced_fleet(|_| {});
    fleet.clusters[0].brokers.truncate(1);
    let (spec, brokers) = (fleet.clusters[0].clone(), FakeBrokers::with(fleet));
    let inspection = Inspection {
        members: ["r1", "r2", "r3"].map(String::from).into(),
        ..Inspection::default()
    };
    let advice =
        brokers.pass_input().advise(&brokers.sides.clone().map(Ok), &[Some(inspection), None]);
    let kinds = advice
        .iter()
        .filter(|finding| finding.cluster.as_str() == "a")
        .map(|finding| finding.kind.word());
    assert_eq!(Vec::from_iter(kinds), ["unknown", "split-brain", "balanced"]);

    let probe = |vhost: &str, members: usize| {
        let queue = json!({ "members": vec!["r"; members], "arguments": { "x-dead-letter-routing-key": UNROUTABLE_KEY } });
        (Key::new(Kind::Queue, vhost, PROBE_QUEUE), queue)
    };
    let deleted = |queues: &[(Key, Value)]| {
        let steps = spec.repair_queues(&queues.iter().cloned().collect(), 3);
        Vec::from_iter(steps.into_iter().map(|step| step.key.vhost))
    };
    assert_eq!(deleted(&[probe("/", 1)]), ["/"]);
    assert_eq!(deleted(&[probe("/", 3), probe("theirs", 1)]), [""; 0]);
    assert_eq!(deleted(&[probe("/", 3), probe(OWN_VHOST, 3)]), ["/"]);
    assert_eq!(deleted(&[probe(OWN_VHOST, 1)]), [OWN_VHOST]);
    assert_eq!(deleted(&[probe(OWN_VHOST, 5)]), [OWN_VHOST]);
    let own = |vhost: &str, name: &str, members: usize, messages: u64| {
        let queue = json!({ "members": vec!["r"; members], "messages": messages });
        deleted(&[(Key::new(Kind::Queue, vhost, name), queue)]).len()
    };
    assert_eq!([1, 3].map(|members| own(OWN_VHOST, "tandem.link.a", members, 1)), [1, 0]);
    assert_eq!([0, 1].map(|messages| own("/", OVERFLOW_QUEUE, 1, messages)), [1, 0]);
}
