//! Brokers that are in use are adopted, fail over, return and are detached. They must end up like a reference
//! broker that did the same work without Tandem.

use tandem_lab::{Alarm, Cluster, eventually};

use super::*;

const QUEUES: [&str; 8] =
    ["orders", "rejected", "waiting", "due", "intake", "shovelled", "graves", "strays"];

async fn populate(broker: &Broker) {
    dead_letter_chain(broker).await;
    delay_chain(broker).await;
    for queue in ["intake", "shovelled", "graves", "strays", "traces"] {
        declare(broker, queue, "classic", json!({})).await;
    }
    bind(broker, ("graveyard", "fanout"), "q/graves", "").await;
    bind(broker, ("unrouted", "fanout"), "q/strays", "").await;
    put(broker, "bindings/%2F/e/amq.rabbitmq.trace/q/traces", json!({ "routing_key": "#" })).await;
    let limited = json!({ "max-length": 5, "overflow": "reject-publish", "dead-letter-exchange": "graveyard", "alternate-exchange": "unrouted" });
    let roomy = format!("^({}|traces)$", QUEUES.join("|"));
    let shovel = json!({ "src-uri": "amqp://", "src-queue": "intake", "dest-uri": "amqp://", "dest-queue": "shovelled" });
    let objects = [
        ("policies/%2F/all", json!({ "pattern": ".*", "definition": limited })),
        (
            "policies/%2F/roomy",
            json!({ "pattern": roomy, "apply-to": "queues", "priority": 1, "definition": { "max-length": 100_000 } }),
        ),
        (
            "operator-policies/%2F/cap",
            json!({ "pattern": ".*", "apply-to": "queues", "definition": { "max-length-bytes": 50_000_000 } }),
        ),
        (
            "operator-policies/%2F/idle",
            json!({ "pattern": "^session\\.", "apply-to": "queues", "priority": 1, "definition": { "expires": 2_000 } }),
        ),
        ("vhost-limits/%2F/max-queues", json!({ "value": 500 })),
        ("vhost-limits/%2F/max-connections", json!({ "value": 200 })),
        (
            "users/app",
            json!({ "password_hash": "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR", "tags": "" }),
        ),
        (
            "permissions/%2F/app",
            json!({ "configure": "^$", "write": "^sales$", "read": "^orders$" }),
        ),
        ("user-limits/app/max-channels", json!({ "value": 100 })),
        ("parameters/shovel/%2F/intake", json!({ "value": shovel })),
    ];
    for (path, settings) in objects {
        put(broker, path, settings).await;
    }
}

/// Does an application's usual work, through a proxy or straight on a broker.
async fn work(address: &str) {
    let (connection, channel) = open(address).await;
    send(&channel, "sales", "order.new", 30).await;
    send(&channel, "sales", "nobody.wants.this", 5).await;
    send(&channel, "delay", "later", 20).await;
    send(&channel, "", "intake", 10).await;
    let (name, durable) = (
        format!("session.{}", rand::random::<u32>()),
        lapin::options::QueueDeclareOptions::durable(),
    );
    channel.queue_declare(name.into(), durable, Default::default()).await.unwrap();
    connection.close(200, "".into()).await.unwrap();
    churn(address, 10).await;
}

/// Waits until the expiring queues have gone, and returns what the applications and operators have defined.
async fn lasting_definitions(broker: &Broker) -> Value {
    wait_for_api(broker, "queues/%2F?disable_stats=true", |all| {
        !all.to_string().contains("session.")
    })
    .await;
    let mut all = all_definitions(broker).await;
    // These differ between any two brokers.
    let object = all.as_object_mut().unwrap();
    object.retain(|field, _| {
        !["global_parameters", "original_cluster_name", "explanation"].contains(&field.as_str())
    });
    let users = all["users"].as_array_mut().unwrap();
    users.retain(|user| user["name"] != tandem_lab::USERNAME);
    all
}

async fn adopt(testbed: &Testbed) {
    let (plane, a, b) = (&testbed.plane, &testbed.a.brokers[0], &testbed.b.brokers[0]);
    let sources = [format!("dc1={}", a.management()), format!("dc2={}", b.management())];
    let fleet = plane.ok(&["import", &sources[0], &sources[1]]).await.unwrap();
    let names = [("main-dc1", "a"), ("main-dc2", "b"), ("\"default\"", "\"orders\"")];
    let fleet = names.iter().fold(fleet, |fleet, (old, new)| fleet.replace(old, new));
    plane.ok(&["apply", "-f", &testbed.lab.write("fleet.toml", &fleet).unwrap()]).await.unwrap();
    testbed.wait_until_settled().await.unwrap();
    wait_for_obstacle(testbed, "b lacks").await;

    let changes = [("report-only", "full"), ("\"none\"", "\"queue\""), ("30s", "1s")];
    let fleet = changes.iter().fold(fleet, |fleet, (old, new)| fleet.replace(old, new));
    plane.ok(&["apply", "-f", &testbed.lab.write("fleet.toml", fleet).unwrap()]).await.unwrap();
    testbed.wait_until_ready().await.unwrap();
}

/// A shovel from a partner's broker feeds a alone.
async fn a_shovel_that_feeds_only_one_cluster_is_an_obstacle(estate: &Estate) {
    let testbed = &estate.testbed;
    let a = &testbed.a.brokers[0];
    let partner = format!("amqp://feed:s3cret@{}:21999", testbed.lab.host().ip);
    let shovel = json!({ "src-uri": partner, "src-queue": "out", "dest-uri": "amqp://", "dest-queue": "intake" });
    put(a, "parameters/shovel/%2F/partner", json!({ "value": shovel })).await;
    wait_for_obstacle(testbed, r#"b lacks what Tandem cannot safely copy: shovel \"partner\""#)
        .await;
    let check = testbed.plane.run(&["check"]).await.unwrap();
    assert_contains(
        &check.stdout,
        &["NOT READY", "-> make one of the same name there", "a keeps no statistics"],
    );
    assert!(
        !check.stdout.contains("s3cret") && !check.stdout.contains("would not follow"),
        "{}",
        check.stdout
    );
    a.api("DELETE", "parameters/shovel/%2F/partner", Value::Null).await.unwrap();
    testbed.wait_until_ready().await.unwrap();
}

struct Estate {
    /// A client of the proxy that stays connected from the adoption until after the detach.
    idle: (lapin::Connection, lapin::Channel),
    proxy: Proxy,
    /// A broker with the same definitions and the same work as a, which Tandem never touches.
    reference: Cluster,
    testbed: Testbed,
}

impl Estate {
    /// Returns the brokers of a, of b, and of the reference.
    fn brokers(&self) -> [&Broker; 3] {
        [&self.testbed.a, &self.testbed.b, &self.reference].map(|cluster| &cluster.brokers[0])
    }
}

async fn set_up(lab: Lab) -> Estate {
    let options = without_statistics();
    let testbed = Testbed::start_with(lab, Layout::SMALL, &options, &options).await.unwrap();
    let reference = Cluster::start(&testbed.lab, "twin", "dc1", &options).await.unwrap();
    let a = &testbed.a.brokers[0];
    tokio::join!(populate(a), populate(&reference.brokers[0]));
    a.eval(r#"rabbit_trace:start(<<"/">>)."#).await.unwrap();
    adopt(&testbed).await;
    let proxy = proxy(&testbed, "dc1").await;
    let idle = open(&proxy.address()).await;
    Estate { idle, proxy, reference, testbed }
}

/// Also turns off the tracing that the set-up turned on.
async fn no_message_of_tandems_reaches_a_users_queue(estate: &Estate) {
    let (testbed, [a, b, _]) = (&estate.testbed, estate.brokers());
    testbed.plane.ok(&["drill", "run", "main", "--yes", "--hold", "1s"]).await.unwrap();
    for queue in ["graves", "strays", "traces"] {
        assert_eq!(
            [depth(a, queue).await.unwrap(), depth(b, queue).await.unwrap()],
            [0, 0],
            "in {queue}"
        );
    }
    a.eval(r#"rabbit_trace:stop(<<"/">>)."#).await.unwrap();
}

async fn a_failover_leaves_the_queues_as_on_the_reference_broker(estate: &Estate) {
    let (Estate { testbed, proxy, .. }, [a, b, reference]) = (estate, estate.brokers());
    let with_tandem = async {
        work(&proxy.address()).await;
        a.raise(Alarm::Memory).await.unwrap();
        testbed.plane.wait_for_target("dc1", "b").await.unwrap();
        work(&proxy.address()).await;
        a.clear(Alarm::Memory).await.unwrap();
        testbed.wait_until_settled().await.unwrap();
        work(&proxy.address()).await;
        reject(&proxy.address(), 90).await;
    };
    let without = async {
        for _ in 0..3 {
            work(&reference.name()).await;
        }
        reject(&reference.name(), 90).await;
    };
    tokio::join!(with_tandem, without);
    for (queue, count) in QUEUES.into_iter().zip([0, 90, 0, 60, 0, 30, 0, 15]) {
        wait_for_depth(&[reference], queue, count).await;
        wait_for_depth(&[a, b], queue, count).await;
    }
    assert!(depth(b, "shovelled").await.unwrap() >= 10, "b took no part");
    eventually("the check passes", async || testbed.plane.ok(&["check"]).await).await.unwrap();
}

async fn a_direct_consumer_drains_the_other_cluster(estate: &Estate) {
    let b = &estate.testbed.b.brokers[0];
    // Without statistics too, a direct consumer drains the other cluster.
    let (direct, channel) = open(&b.name()).await;
    let mut consumer = consume(&channel, "due", true).await;
    for _ in 0..60 {
        next(&mut consumer).await;
    }
    direct.close(200, "".into()).await.unwrap();
}

async fn detach_leaves_the_definitions_of_the_reference_broker(estate: &Estate) {
    let (Estate { testbed, idle, .. }, [a, b, reference]) = (estate, estate.brokers());
    let before = all_definitions(a).await["policies"].clone();
    let preview = testbed.plane.ok(&["detach", "main", "--dry-run"]).await.unwrap();
    assert_contains(
        preview,
        &[
            r#"on a: delete vhost "tandem.probe""#,
            r#"on b: delete user "tandem.link."#,
            "tandem.link.queues.",
        ],
    );
    assert_eq!(all_definitions(a).await["policies"], before);
    testbed.plane.ok(&["detach", "main", "--yes"]).await.unwrap();
    let expected = lasting_definitions(reference).await;
    assert_eq!(lasting_definitions(a).await, expected);
    assert_eq!(lasting_definitions(b).await, expected);
    send(&idle.1, "", "shovelled", 1).await;
    wait_for_depth(&[a, b], "shovelled", 31).await;
}

scenes! {
    mod adopted;
    set_up: set_up;
    a_shovel_that_feeds_only_one_cluster_is_an_obstacle;
    no_message_of_tandems_reaches_a_users_queue;
    a_failover_leaves_the_queues_as_on_the_reference_broker
        after no_message_of_tandems_reaches_a_users_queue;
    a_direct_consumer_drains_the_other_cluster
        after a_failover_leaves_the_queues_as_on_the_reference_broker;
    detach_leaves_the_definitions_of_the_reference_broker
        after a_failover_leaves_the_queues_as_on_the_reference_broker;
}
