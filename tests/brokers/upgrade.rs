//! From the first release to this one, one node at a time, under traffic.

use serde_json::{Value, json};
use tandem_lab::{Alarm, Application, Lab, Layout, Proxy, Queue, Testbed, released_binary};

use super::helpers::*;
use super::{QUICK_RETURN, release};
use crate::support::*;

async fn released_testbed(mut lab: Lab) -> Testbed {
    lab.tandem = released_binary().unwrap();
    Testbed::start(lab, Layout::SMALL, release(), [1, 1]).await.unwrap()
}

async fn upgrade(testbed: &mut Testbed, name: &str) {
    let node = testbed.plane.node(name).unwrap();
    node.process().unwrap().terminate().await.unwrap();
    node.tandem = TANDEM.into();
    node.start().await.unwrap();
    let address = node.address();
    testbed
        .plane
        .until(&["status", "--endpoint", &address], |status| status["quorum"] == true)
        .await
        .unwrap();
}

async fn lead(testbed: &Testbed, name: &str) {
    tandem_lab::eventually("it leads", async || testbed.plane.ok(&["node", "lead", name]).await)
        .await
        .unwrap();
}

async fn is_at_version_2(testbed: &mut Testbed) {
    testbed.plane.tandem = TANDEM.into();
    testbed.plane.until(&["status"], |status| status["machine_version"] == 2).await.unwrap();
}

/// A new node leads the old ones through a failover, a return and a change, and stops none of them.
async fn two_releases_work_together(fixture: &mut Upgrade) {
    let Upgrade { testbed, proxy, .. } = fixture;
    upgrade(testbed, "dc1-1").await;
    lead(testbed, "dc1-1").await;
    let (a, b) = (&testbed.a.brokers[0], &testbed.b.brokers[0]);
    let policies = a.get("policies").await.unwrap();
    let cap =
        json!({ "pattern": "^idle", "apply-to": "queues", "definition": { "max-length": 9 } });
    put(a, "operator-policies/%2F/cap", cap).await;
    a.raise(Alarm::Memory).await.unwrap();
    testbed.plane.wait_for_target("dc1", "b").await.unwrap();
    a.clear(Alarm::Memory).await.unwrap();
    proxy.wait_for_confirms_from("a").await.unwrap();
    testbed.plane.tandem = TANDEM.into();
    let new = testbed.plane.nodes[0].address();
    let unchanged = testbed
        .plane
        .ok(&["apply", "--endpoint", &new, "-f", &testbed.write_fleet(QUICK_RETURN).unwrap()])
        .await;
    assert_contains(unchanged.unwrap(), &["No changes"]);
    let refusal =
        testbed.plane.refused(&["detach", "main", "--yes", "--endpoint", &new]).await.unwrap();
    assert_contains(refusal, &["every node to run this release", "dc2-1", "dc3-1"]);
    testbed.wait_until_ready().await.unwrap();
    assert_eq!(a.get("policies").await.unwrap(), policies);
    assert_eq!(b.get("operator-policies").await.unwrap(), json!([]));
    assert!(testbed.plane.nodes.iter_mut().all(|node| node.process().unwrap().is_running()));
}

async fn backup_has(testbed: &Testbed, text: &str) -> bool {
    let file = testbed.lab.dir().join(format!("backup-{}", rand::random::<u64>()));
    testbed.plane.ok(&["backup", "-f", file.to_str().unwrap()]).await.unwrap();
    String::from_utf8_lossy(&std::fs::read(file).unwrap()).contains(text)
}

async fn an_old_binary_cannot_join(fixture: &mut Upgrade) {
    let testbed = &mut fixture.testbed;
    testbed.plane.add_node(&testbed.lab, "dc2-2", "dc2").await.unwrap();
    let node = testbed.plane.node("dc2-2").unwrap();
    node.tandem = released_binary().unwrap();
    let old = node.spawn().unwrap();
    testbed.plane.nodes[0]
        .process()
        .unwrap()
        .wait_for_output("dc2-2 has machine version 1")
        .await
        .unwrap();
    drop(old);
    let node = testbed.plane.node("dc2-2").unwrap();
    node.tandem = TANDEM.into();
    node.start().await.unwrap();
    let votes = |status: &Value| {
        status["nodes"][2]["name"] == "dc2-2" && status["nodes"][2]["role"] == "follower"
    };
    testbed.plane.until(&["status"], votes).await.unwrap();
}

/// Nodes and a proxy of the first release, under traffic.
struct Upgrade {
    applications: Vec<Application>,
    /// A direct consumer of the queue `read` on b.
    reader: lapin::Consumer,
    _direct: (lapin::Connection, lapin::Channel),
    /// What the first release exports.
    fleet: Value,
    proxy: Proxy,
    testbed: Testbed,
}

async fn set_up(lab: Lab) -> Upgrade {
    let testbed = released_testbed(lab).await;
    for queue in ["idle", "read"] {
        put(&testbed.a.brokers[0], &format!("queues/%2F/{queue}"), json!({ "durable": true }))
            .await;
    }
    testbed.apply(QUICK_RETURN).await.unwrap();
    let key = testbed.plane.create_topic("sales", "main").await.unwrap();
    let proxy =
        Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), "dc1", &[]).await.unwrap();
    let applications = vec![
        Application::with_client(&proxy.amqp(), &Queue::new("classic")).await.unwrap(),
        Application::with_key(&proxy.address(), &key).await.unwrap(),
    ];
    let _direct = open(&testbed.b.brokers[0].name()).await;
    let reader = consume(&_direct.1, "read", true).await;
    assert!(linked(&testbed.b.brokers[0]).await.unwrap().contains(&"idle".into()));
    let fleet = testbed.plane.json(&["export"]).await.unwrap();
    let hook = format!("http://{}:21999/s3cret-path", testbed.lab.host().ip);
    testbed.plane.ok(&["access", "webhook", "--url", &hook]).await.unwrap();
    assert!(backup_has(&testbed, "s3cret-path").await);
    Upgrade { applications, reader, _direct, fleet, proxy, testbed }
}

async fn the_last_upgrade_narrows_the_links_and_keeps_the_fleet(fixture: &mut Upgrade) {
    let Upgrade { testbed, reader, fleet, .. } = fixture;
    // An old node leads again, after a new one has.
    lead(testbed, "dc2-1").await;
    upgrade(testbed, "dc3-1").await;
    testbed.wait_until_ready().await.unwrap();
    upgrade(testbed, "dc2-1").await;
    is_at_version_2(testbed).await;

    let (a, b) = (&testbed.a.brokers[0], &testbed.b.brokers[0]);
    for broker in [a, b] {
        wait_for_links(broker, &["read"]).await;
        let names = |all: &Value| {
            !all.to_string().contains("tandem.probe") && !all.to_string().contains("tandem.link")
        };
        wait_for_api(broker, "queues/%2F?disable_stats=true&columns=name", names).await;
    }
    wait_for_api(a, "users", |all| !all.to_string().contains(r#""tandem.link""#)).await;
    assert!(!backup_has(testbed, "s3cret-path").await);
    publish(a, "", "read", 1).await;
    next(reader).await;
    wait_for_api(b, "operator-policies", |all| all[0]["name"] == "cap").await;
    testbed.wait_until_ready().await.unwrap();
    assert_eq!(testbed.plane.json(&["export"]).await.unwrap(), *fleet);
    assert_eq!(testbed.plane.json(&["status"]).await.unwrap()["edges"][0]["version"], 1);
}

async fn the_upgrade_loses_nothing(fixture: &mut Upgrade) {
    for application in fixture.applications.drain(..) {
        application.wait_for_confirms().await.unwrap();
        application.finish().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgrade_keeps_what_waits_for_an_exchange_link() {
    let mut testbed = released_testbed(lab()).await;
    let topology = r#"
federation = "exchange"
exchange = [{ name = "feed", type = "fanout" }]
queue = [{ name = "copy" }]
binding = [{ exchange = "feed", queue = "copy" }]"#;
    testbed.apply(topology).await.unwrap();
    let a = &testbed.a.brokers[0];
    wait_for_api(a, "exchanges/%2F/feed/bindings/source", |all| {
        all.to_string().contains("federation: feed")
    })
    .await;
    let (_connection, channel) = open(&a.name()).await;

    // The links restart while this publishes.
    let sent = std::cell::Cell::new(0);
    let publishing = async {
        loop {
            send(&channel, "feed", "", 1).await;
            sent.set(sent.get() + 1);
        }
    };
    let upgrading = async {
        for name in ["dc1-1", "dc2-1", "dc3-1"] {
            upgrade(&mut testbed, name).await;
        }
        is_at_version_2(&mut testbed).await;
        let is_unbounded = |policy: &Value| policy["definition"]["max-length"].is_null();
        wait_for_api(&testbed.a.brokers[0], "policies/%2F/tandem.link.backlog", is_unbounded).await;
        wait_for_full_pass(&testbed).await;
        testbed.wait_until_ready().await.unwrap();
    };
    tokio::select! { () = upgrading => {}, () = publishing => {} }
    let check = async || {
        let copies = depth(&testbed.b.brokers[0], "copy").await?;
        anyhow::ensure!(copies >= sent.get(), "b has {copies} of {}", sent.get());
        Ok(())
    };
    tandem_lab::eventually("b has every message", check).await.unwrap();
}

scenes! {
    mod rolling;
    set_up: set_up;
    two_releases_work_together;
    the_last_upgrade_narrows_the_links_and_keeps_the_fleet after two_releases_work_together;
    the_upgrade_loses_nothing after the_last_upgrade_narrows_the_links_and_keeps_the_fleet;
    an_old_binary_cannot_join after the_last_upgrade_narrows_the_links_and_keeps_the_fleet;
}
