//! The lab's pool of brokers, on which the other tests rely to start clean.

use serde_json::json;
use tandem_lab::{Alarm, Broker, Cluster, ClusterOptions, connect};

use super::release;
use crate::support::*;

/// Runs `body` as a test is run, on a thread of its own. Returns its broker's name, and whether it passed.
fn as_a_test(body: impl AsyncFnOnce(&mut Broker) + Send) -> (String, bool) {
    // No other test has these options, and so none takes the broker in between.
    let options = ClusterOptions { settings: "# pool", ..ClusterOptions::new(release(), 1) };
    let (lab, mut name) = (lab(), String::new());
    let test = || {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let mut cluster = Cluster::start(&lab, "a", "dc1", &options).await.unwrap();
            name = cluster.brokers[0].name();
            body(&mut cluster.brokers[0]).await;
        });
    };
    let has_passed = std::thread::scope(|scope| scope.spawn(test).join().is_ok());
    assert!(has_passed || lab.dir().join("rabbitmq-a/1/broker.log").exists());
    (name, has_passed)
}

async fn change_everything(broker: &mut Broker) {
    let policy = json!({ "pattern": ".*", "definition": { "max-length": 1 } });
    let (_connection, _channel) = connect(&broker.amqp(), "orders", "quorum").await.unwrap();
    for (path, body) in [
        ("vhosts/shop", json!({ "tracing": true })),
        ("users/ann", json!({ "password": "pw", "tags": "" })),
        ("user-limits/tandem/max-channels", json!({ "value": 9 })),
        ("vhost-limits/%2f/max-queues", json!({ "value": 1 })),
        ("policies/%2f/all", policy.clone()),
        ("operator-policies/%2f/all", policy),
        ("parameters/federation-upstream/%2f/own", json!({ "value": { "uri": broker.amqp() } })),
        ("global-parameters/note", json!({ "value": 1 })),
    ] {
        broker.api("PUT", path, body).await.unwrap();
    }
    broker.raise(Alarm::Memory).await.unwrap();
    broker.raise(Alarm::Disk).await.unwrap();
    broker.process().unwrap().freeze();
}

#[test]
fn a_broker_is_reset_and_reused_unless_it_was_killed_or_its_test_failed() {
    let (first, has_passed) = as_a_test(change_everything);
    assert!(has_passed);
    let second = as_a_test(async |broker| {
        let left = broker.get("definitions").await.unwrap().to_string();
        for name in ["shop", "ann", "max-", "own", "note", "orders"] {
            assert!(!left.contains(&format!("\"{name}")), "{left}");
        }
        broker.get("health/checks/alarms").await.unwrap();
        connect(&broker.amqp(), "orders", "classic").await.unwrap();
        broker.process().unwrap().kill();
    });
    assert_eq!(second, (first.clone(), true));
    let (third, _) = as_a_test(async |_| panic!("a failure, on purpose"));
    assert_ne!(third, first);
}
