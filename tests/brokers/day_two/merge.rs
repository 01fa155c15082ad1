//! Edits and deletions that are made on one cluster.

use tandem_lab::{PASSWORD, fleet_file};

use super::*;

pub(super) async fn can_log_in(broker: &Broker, user: &str, password: &str) -> anyhow::Result<()> {
    let url = format!("amqp://{user}:{password}@{}/%2f", broker.name());
    Ok(lapin::Connection::connect(&url, Default::default()).await?.close(200, "".into()).await?)
}

pub(super) async fn add_user(broker: &Broker, name: &str, password: &str) {
    put(broker, &format!("users/{name}"), json!({ "password": password, "tags": "" })).await;
    put(
        broker,
        &format!("permissions/%2F/{name}"),
        json!({ "configure": ".*", "write": ".*", "read": ".*" }),
    )
    .await;
}

/// Returns the definitions that are the user's, each as text.
async fn users_part(broker: &Broker) -> Vec<String> {
    let mut all = definitions(broker).await;
    let sections = [
        "users",
        "permissions",
        "topic_permissions",
        "user_limits",
        "policies",
        "exchanges",
        "queues",
        "bindings",
    ];
    let operator = broker.get("operator-policies").await.unwrap();
    let all = sections.iter().flat_map(|it| std::mem::take(all[it].as_array_mut().unwrap()));
    let all = all.chain(operator.as_array().unwrap().clone()).map(|it| it.to_string());
    Vec::from_iter(all.filter(|it| !it.contains("\"tandem")))
}

pub(super) async fn each_kind_of_edit_and_deletion_reaches_the_other_cluster(pair: &Pair) {
    let [a, b] = pair.brokers();
    let objects = |n: u64| {
        let pattern = format!("^{n}");
        let policy = json!({ "pattern": "^edited", "definition": { "max-length": 1_000 + n } });
        [
            (
                "users/app",
                json!({ "password": format!("s3cret-{n}"), "tags": if n == 1 { "" } else { "monitoring" } }),
            ),
            ("permissions/%2F/app", json!({ "configure": pattern, "write": ".*", "read": ".*" })),
            (
                "topic-permissions/%2F/app",
                json!({ "exchange": "amq.topic", "write": pattern, "read": ".*" }),
            ),
            ("user-limits/app/max-channels", json!({ "value": 100 + n })),
            ("policies/%2F/p", policy.clone()),
            ("operator-policies/%2F/p", policy),
            (
                "exchanges/%2F/x",
                json!({ "type": if n == 1 { "direct" } else { "topic" }, "durable": true }),
            ),
        ]
    };
    let make = async |broker: &Broker, n: u64| {
        declare(broker, "edited", json!({ "x-max-length": n })).await;
        for (path, settings) in objects(n) {
            put(broker, path, settings).await;
        }
        put(
            broker,
            "bindings/%2F/e/x/q/edited",
            json!({ "routing_key": "k/ #", "arguments": { "n": 1 } }),
        )
        .await;
    };
    let wait_until_equal = async || {
        let check = async || {
            let [one, other] = [users_part(a).await, users_part(b).await];
            anyhow::ensure!(one == other, "{one:#?} {other:#?}");
            Ok(one.concat())
        };
        eventually("the clusters are equal", check).await.unwrap()
    };
    make(a, 1).await;
    wait_until_equal().await;

    for path in ["queues/%2F/edited", "exchanges/%2F/x"] {
        delete(b, path).await;
    }
    make(b, 2).await;
    assert_contains(
        wait_until_equal().await,
        &["monitoring", "^2", "102", "1002", r#""x-max-length":2"#, "k/ #"],
    );
    can_log_in(a, "app", "s3cret-2").await.unwrap();

    let binding = a.get("bindings/%2F/e/x/q/edited").await.unwrap();
    let key = binding[0]["properties_key"].as_str().unwrap().replace('%', "%25");
    delete(a, &format!("bindings/%2F/e/x/q/edited/{key}")).await;
    for path in [
        "topic-permissions/%2F/app",
        "user-limits/app/max-channels",
        "policies/%2F/p",
        "operator-policies/%2F/p",
    ] {
        delete(a, path).await;
    }
    let left = wait_until_equal().await;
    assert!(["k/ #", "102", "1002"].iter().all(|gone| !left.contains(gone)), "{left}");
    for path in ["users/app", "exchanges/%2F/x", "queues/%2F/edited"] {
        delete(b, path).await;
    }
    let left = wait_until_equal().await;
    assert!(!left.contains("edited") && !left.contains("app"), "{left}");
    pair.testbed.wait_until_ready().await.unwrap();
    assert!(!pair.tandem("events -n 1000").await.contains("s3cret"));
}

pub(super) async fn a_queue_that_holds_messages_waits_for_an_order_and_so_do_many_deletions(
    pair: &Pair,
) {
    let ([a, b], testbed) = (pair.brokers(), &pair.testbed);
    let many = Vec::from_iter((0..25).map(|i| format!("many-{i}")));
    for queue in many.iter().map(String::as_str).chain(["held", "read"]) {
        pair.declare(queue, json!({})).await;
    }
    pair.declare("replicated", json!({ "x-queue-type": "quorum" })).await;
    publish(b, "", "held", 3).await;
    let (_connection, channel) = open(&b.name()).await;
    let _consumer = consume(&channel, "read", true).await;
    wait_for_full_pass(testbed).await;

    for queue in ["held", "read", "replicated"] {
        delete(a, &format!("queues/%2F/{queue}")).await;
    }
    declare(a, "held", json!({ "x-max-length": 7 })).await;
    wait_for_obstacle(testbed, "x-max-length").await;
    wait_for_full_pass(testbed).await;
    assert_eq!(depth(b, "held").await.unwrap(), 3);
    assert!(a.get("queues/%2F/read").await.is_err() && b.get("queues/%2F/read").await.is_ok());
    let diff = pair.tandem("sync main --from a --dry-run").await;
    assert_contains(
        diff,
        &["on b: replace queue \"held\"", "holds 3 messages", "delete queue \"replicated\""],
    );
    assert_contains(
        pair.refused("sync main --from a hold --yes").await,
        &["neither cluster has hold"],
    );
    assert_contains(pair.refused("sync main --from a --yes").await, &["held", "--discard"]);
    wait_until_gone(b, "queues/%2F/replicated").await;
    assert_eq!(depth(b, "held").await.unwrap(), 3);
    pair.tandem("sync main --from a queue:held --discard --yes").await;
    publish(b, "amq.topic", "held.1", 9).await;
    assert_eq!(depth(b, "held").await.unwrap(), 7);
    assert_contains(pair.tandem("events -n 1000").await, &["discarding its messages"]);

    pair.declare("fresh", json!({ "x-queue-type": "quorum" })).await;
    wait_for_full_pass(testbed).await;
    delete(a, "queues/%2F/fresh").await;
    publish(b, "", "fresh", 1).await;
    assert_contains(pair.refused("sync main --from a fresh --yes").await, &["holds 1 messages"]);
    pair.tandem("sync main --from b fresh --yes").await;

    // Passes that cannot read b leave the deletions to be found at once.
    let elsewhere = fleet_file(&[&testbed.a, &testbed.b], QUICK_RETURN)
        .replace(&b.management(), &format!("http://{}:1", b.host.ip));
    pair.tandem(&format!("apply -f {}", testbed.lab.write("elsewhere.toml", elsewhere).unwrap()))
        .await;
    wait_for_obstacle(testbed, "b cannot be checked").await;
    for queue in &many {
        delete(a, &format!("queues/%2F/{queue}")).await;
    }
    pair.tandem(&format!("apply -f {}", testbed.write_fleet(QUICK_RETURN).unwrap())).await;
    wait_for_obstacle(testbed, "many objects deleted at once").await;
    pair.tandem("sync main --from b --yes").await;
    testbed.wait_until_ready().await.unwrap();
}

pub(super) async fn a_report_only_pair_shows_a_changed_password_and_is_mended_by_an_order(
    pair: &Pair,
) {
    let ([a, b], testbed) = (pair.brokers(), &pair.testbed);
    testbed.apply("sync = \"report-only\"").await.unwrap();
    for broker in [a, b] {
        add_user(broker, "rotated", "old").await;
    }
    wait_for_full_pass(testbed).await;
    assert_contains(pair.tandem("check").await, &["the password of user \"rotated\""]);
    add_user(a, "rotated", "new").await;
    wait_for_obstacle(testbed, r#"user \"rotated\" (a: password #1; b: password #2)"#).await;
    can_log_in(b, "rotated", "old").await.unwrap();
    let diff = pair.tandem("sync main --from a --yes").await;
    assert!(diff.starts_with("on b: update user") && !diff.contains(PASSWORD), "{diff}");
    can_log_in(b, "rotated", "new").await.unwrap();
    testbed.apply(QUICK_RETURN).await.unwrap();
}

pub(super) async fn a_dead_cluster_is_left_out_and_gets_its_changes_before_its_traffic(
    pair: &mut Pair,
) {
    pair.declare("stranded", json!({})).await;
    for user in ["kept", "revoked"] {
        add_user(pair.brokers()[0], user, "old").await;
    }
    publish(pair.brokers()[0], "", "stranded", 4).await;
    wait_for_full_pass(&pair.testbed).await;
    pair.tandem("backlog status").await;
    pair.testbed.a.brokers[0].process().unwrap().kill();
    pair.testbed.plane.wait_for_target("dc1", "b").await.unwrap();

    let (status, partial, _) =
        pair.call("PUT", "users/kept", json!({ "password": "new", "tags": "" })).await;
    assert_eq!((status, &*partial), (204, "a"));
    let (status, partial, _) = pair.call("DELETE", "users/revoked", Value::Null).await;
    assert_eq!((status, &*partial), (204, "a"));
    let (status, partial, _) = pair.call("GET", "queues/%2F/stranded", Value::Null).await;
    assert_eq!((status, &*partial), (200, "a"));
    assert_contains(
        pair.tandem("backlog status a").await,
        &["4 (last known)", "ago, and cannot be read now"],
    );
    assert_contains(pair.refused("backlog move a --yes").await, &["a is down"]);

    pair.testbed.a.brokers[0].start().await.unwrap();
    pair.testbed.plane.wait_for_target("dc1", "a").await.unwrap();
    can_log_in(pair.brokers()[0], "kept", "new").await.unwrap();
    can_log_in(pair.brokers()[0], "revoked", "old").await.unwrap_err();
}
