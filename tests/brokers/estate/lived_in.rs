//! An estate is adopted, fails over and returns, beside its twin that never meets Tandem.

use tandem_lab::{Alarm, Cluster, eventually};

use super::*;

const QUEUES: [&str; 8] =
    ["orders", "rejected", "waiting", "due", "intake", "shovelled", "graves", "strays"];

async fn furnish(broker: &Broker) {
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

/// A day's work, through a proxy or straight on a broker.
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

/// What the applications and the operators have defined, once the expiring queues have gone.
async fn lasting_definitions(broker: &Broker) -> Value {
    shows(broker, "queues/%2F?disable_stats=true", |all| !all.to_string().contains("session."))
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

async fn adopt(stand: &Stand) {
    let (plane, a, b) = (&stand.plane, &stand.a.brokers[0], &stand.b.brokers[0]);
    let sources = [format!("dc1={}", a.management()), format!("dc2={}", b.management())];
    let fleet = plane.ok(&["import", &sources[0], &sources[1]]).await.unwrap();
    let names = [("main-dc1", "a"), ("main-dc2", "b"), ("\"default\"", "\"orders\"")];
    let fleet = names.iter().fold(fleet, |fleet, (old, new)| fleet.replace(old, new));
    plane.ok(&["apply", "-f", &stand.lab.write("fleet.toml", &fleet).unwrap()]).await.unwrap();
    stand.settled().await.unwrap();
    not_ready(stand, "b lacks").await;

    let changes = [("report-only", "full"), ("\"none\"", "\"queue\""), ("30s", "1s")];
    let fleet = changes.iter().fold(fleet, |fleet, (old, new)| fleet.replace(old, new));
    plane.ok(&["apply", "-f", &stand.lab.write("fleet.toml", fleet).unwrap()]).await.unwrap();
    stand.ready().await.unwrap();
}

/// A shovel from a partner's broker feeds a alone.
async fn a_partners_shovel_is_named(stand: &Stand) {
    let a = &stand.a.brokers[0];
    let partner = format!("amqp://feed:s3cret@{}:21999", stand.lab.host().ip);
    let shovel = json!({ "src-uri": partner, "src-queue": "out", "dest-uri": "amqp://", "dest-queue": "intake" });
    put(a, "parameters/shovel/%2F/partner", json!({ "value": shovel })).await;
    not_ready(stand, r#"b lacks what Tandem cannot safely copy: shovel \"partner\""#).await;
    let check = stand.plane.run(&["check"]).await.unwrap();
    assert_has(
        &check.stdout,
        &["NOT READY", "-> make one of the same name there", "a keeps no statistics"],
    );
    assert!(
        !check.stdout.contains("s3cret") && !check.stdout.contains("would not follow"),
        "{}",
        check.stdout
    );
    a.api("DELETE", "parameters/shovel/%2F/partner", Value::Null).await.unwrap();
    stand.ready().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_estate_ends_as_it_would_have_without_tandem() {
    let options = without_statistics();
    let stand = Stand::start_with(lab(), Layout::SMALL, &options, &options).await.unwrap();
    let twin = Cluster::start(&stand.lab, "twin", "dc1", &options).await.unwrap();
    let (a, b, twin) = (&stand.a.brokers[0], &stand.b.brokers[0], &twin.brokers[0]);
    tokio::join!(furnish(a), furnish(twin));
    a.eval(r#"rabbit_trace:start(<<"/">>)."#).await.unwrap();
    adopt(&stand).await;
    let proxy = proxy(&stand, "dc1").await;
    let idle = open(&proxy.address()).await;
    a_partners_shovel_is_named(&stand).await;
    stand.plane.ok(&["drill", "run", "main", "--yes", "--hold", "1s"]).await.unwrap();
    for queue in ["graves", "strays", "traces"] {
        assert_eq!(
            [depth(a, queue).await.unwrap(), depth(b, queue).await.unwrap()],
            [0, 0],
            "in {queue}"
        );
    }
    a.eval(r#"rabbit_trace:stop(<<"/">>)."#).await.unwrap();

    let with_tandem = async {
        work(&proxy.address()).await;
        a.raise(Alarm::Memory).await.unwrap();
        stand.plane.publishes_to("dc1", "b").await.unwrap();
        work(&proxy.address()).await;
        a.clear(Alarm::Memory).await.unwrap();
        stand.settled().await.unwrap();
        work(&proxy.address()).await;
        reject(&proxy.address(), 90).await;
    };
    let without = async {
        for _ in 0..3 {
            work(&twin.name()).await;
        }
        reject(&twin.name(), 90).await;
    };
    tokio::join!(with_tandem, without);
    for (queue, count) in QUEUES.into_iter().zip([0, 90, 0, 60, 0, 30, 0, 15]) {
        holds(&[twin], queue, count).await;
        holds(&[a, b], queue, count).await;
    }
    assert!(depth(b, "shovelled").await.unwrap() >= 10, "b took no part");
    eventually("the check passes", async || stand.plane.ok(&["check"]).await).await.unwrap();

    // Without statistics too, a direct consumer drains the other cluster.
    let (direct, channel) = open(&b.name()).await;
    let mut consumer = consume(&channel, "due", true).await;
    for _ in 0..60 {
        next(&mut consumer).await;
    }
    direct.close(200, "".into()).await.unwrap();

    let before = all_definitions(a).await["policies"].clone();
    let preview = stand.plane.ok(&["detach", "main", "--dry-run"]).await.unwrap();
    assert_has(
        preview,
        &[
            r#"on a: delete vhost "tandem.probe""#,
            r#"on b: delete user "tandem.link."#,
            "tandem.link.queues.",
        ],
    );
    assert_eq!(all_definitions(a).await["policies"], before);
    stand.plane.ok(&["detach", "main", "--yes"]).await.unwrap();
    let expected = lasting_definitions(twin).await;
    assert_eq!(lasting_definitions(a).await, expected);
    assert_eq!(lasting_definitions(b).await, expected);
    send(&idle.1, "", "shovelled", 1).await;
    holds(&[a, b], "shovelled", 31).await;
}
