//! From the first release to this one, one node at a time, under traffic.

use serde_json::{Value, json};
use tandem_lab::{Alarm, Application, Layout, Proxy, Queue, Stand, released_binary};

use super::tools::*;
use super::{QUICK_RETURN, release};
use crate::support::*;

async fn released_stand() -> Stand {
    let mut lab = lab();
    lab.tandem = released_binary().unwrap();
    Stand::start(lab, Layout::SMALL, release(), [1, 1]).await.unwrap()
}

async fn upgrade(stand: &mut Stand, name: &str) {
    let node = stand.plane.node(name).unwrap();
    node.process().unwrap().terminate().await.unwrap();
    node.tandem = TANDEM.into();
    node.start().await.unwrap();
    let address = node.address();
    stand
        .plane
        .until(&["status", "--endpoint", &address], |status| status["quorum"] == true)
        .await
        .unwrap();
}

async fn lead(stand: &Stand, name: &str) {
    tandem_lab::eventually("it leads", async || stand.plane.ok(&["node", "lead", name]).await)
        .await
        .unwrap();
}

async fn is_at_version_2(stand: &mut Stand) {
    stand.plane.tandem = TANDEM.into();
    stand.plane.until(&["status"], |status| status["machine_version"] == 2).await.unwrap();
}

/// A new node leads the old ones through a failover, a return and a change, and stops none of them.
async fn two_releases_work_together(stand: &mut Stand, proxy: &Proxy) {
    upgrade(stand, "dc1-1").await;
    lead(stand, "dc1-1").await;
    let (a, b) = (&stand.a.brokers[0], &stand.b.brokers[0]);
    let policies = a.get("policies").await.unwrap();
    let cap =
        json!({ "pattern": "^idle", "apply-to": "queues", "definition": { "max-length": 9 } });
    put(a, "operator-policies/%2F/cap", cap).await;
    a.raise(Alarm::Memory).await.unwrap();
    stand.plane.publishes_to("dc1", "b").await.unwrap();
    a.clear(Alarm::Memory).await.unwrap();
    proxy.flows_to("a").await.unwrap();
    stand.plane.tandem = TANDEM.into();
    let new = stand.plane.nodes[0].address();
    let unchanged = stand
        .plane
        .ok(&["apply", "--endpoint", &new, "-f", &stand.write_fleet(QUICK_RETURN).unwrap()])
        .await;
    assert_has(unchanged.unwrap(), &["No changes"]);
    let refusal =
        stand.plane.refused(&["detach", "main", "--yes", "--endpoint", &new]).await.unwrap();
    assert_has(refusal, &["every node to run this release", "dc2-1", "dc3-1"]);
    stand.ready().await.unwrap();
    assert_eq!(a.get("policies").await.unwrap(), policies);
    assert_eq!(b.get("operator-policies").await.unwrap(), json!([]));
    assert!(stand.plane.nodes.iter_mut().all(|node| node.process().unwrap().is_running()));
}

async fn backup_has(stand: &Stand, text: &str) -> bool {
    let file = stand.lab.dir().join(format!("backup-{}", rand::random::<u64>()));
    stand.plane.ok(&["backup", "-f", file.to_str().unwrap()]).await.unwrap();
    String::from_utf8_lossy(&std::fs::read(file).unwrap()).contains(text)
}

async fn an_old_binary_cannot_join(stand: &mut Stand) {
    stand.plane.add_node(&stand.lab, "dc2-2", "dc2").await.unwrap();
    let node = stand.plane.node("dc2-2").unwrap();
    node.tandem = released_binary().unwrap();
    let old = node.spawn().unwrap();
    stand.plane.nodes[0].process().unwrap().prints("dc2-2 has machine version 1").await.unwrap();
    drop(old);
    let node = stand.plane.node("dc2-2").unwrap();
    node.tandem = TANDEM.into();
    node.start().await.unwrap();
    let votes = |status: &Value| {
        status["nodes"][2]["name"] == "dc2-2" && status["nodes"][2]["role"] == "follower"
    };
    stand.plane.until(&["status"], votes).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_upgrade_loses_nothing_and_narrows_the_links() {
    let mut stand = released_stand().await;
    for queue in ["idle", "read"] {
        put(&stand.a.brokers[0], &format!("queues/%2F/{queue}"), json!({ "durable": true })).await;
    }
    stand.apply(QUICK_RETURN).await.unwrap();
    let key = stand.plane.topic("sales", "main").await.unwrap();
    let proxy = Proxy::start(&stand.lab, &stand.plane, stand.lab.host(), "dc1", &[]).await.unwrap();
    let applications = [
        Application::with_client(&proxy.amqp(), &Queue::new("classic")).await.unwrap(),
        Application::with_key(&proxy.address(), &key).await.unwrap(),
    ];
    let (_direct, channel) = open(&stand.b.brokers[0].name()).await;
    let mut reader = consume(&channel, "read", true).await;
    assert!(linked(&stand.b.brokers[0]).await.unwrap().contains(&"idle".into()));
    let fleet = stand.plane.json(&["export"]).await.unwrap();
    let hook = format!("http://{}:21999/s3cret-path", stand.lab.host().ip);
    stand.plane.ok(&["access", "webhook", "--url", &hook]).await.unwrap();
    assert!(backup_has(&stand, "s3cret-path").await);

    two_releases_work_together(&mut stand, &proxy).await;
    // An old leader after a new one.
    lead(&stand, "dc2-1").await;
    upgrade(&mut stand, "dc3-1").await;
    stand.ready().await.unwrap();
    upgrade(&mut stand, "dc2-1").await;
    is_at_version_2(&mut stand).await;

    let (a, b) = (&stand.a.brokers[0], &stand.b.brokers[0]);
    for broker in [a, b] {
        links_only(broker, &["read"]).await;
        let names = |all: &Value| {
            !all.to_string().contains("tandem.probe") && !all.to_string().contains("tandem.link")
        };
        shows(broker, "queues/%2F?disable_stats=true&columns=name", names).await;
    }
    shows(a, "users", |all| !all.to_string().contains(r#""tandem.link""#)).await;
    assert!(!backup_has(&stand, "s3cret-path").await);
    publish(a, "", "read", 1).await;
    next(&mut reader).await;
    shows(b, "operator-policies", |all| all[0]["name"] == "cap").await;
    stand.ready().await.unwrap();
    assert_eq!(stand.plane.json(&["export"]).await.unwrap(), fleet);
    assert_eq!(stand.plane.json(&["status"]).await.unwrap()["edges"][0]["version"], 1);
    for application in applications {
        application.flows().await.unwrap();
        application.finish().await.unwrap();
    }
    an_old_binary_cannot_join(&mut stand).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgrade_keeps_what_waits_for_an_exchange_link() {
    let mut stand = released_stand().await;
    let topology = r#"
federation = "exchange"
exchange = [{ name = "feed", type = "fanout" }]
queue = [{ name = "copy" }]
binding = [{ exchange = "feed", queue = "copy" }]"#;
    stand.apply(topology).await.unwrap();
    let a = &stand.a.brokers[0];
    shows(a, "exchanges/%2F/feed/bindings/source", |all| {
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
            upgrade(&mut stand, name).await;
        }
        is_at_version_2(&mut stand).await;
        let is_unbounded = |policy: &Value| policy["definition"]["max-length"].is_null();
        shows(&stand.a.brokers[0], "policies/%2F/tandem.link.backlog", is_unbounded).await;
        a_whole_pass(&stand).await;
        stand.ready().await.unwrap();
    };
    tokio::select! { () = upgrading => {}, () = publishing => {} }
    let check = async || {
        let copies = depth(&stand.b.brokers[0], "copy").await?;
        anyhow::ensure!(copies >= sent.get(), "b has {copies} of {}", sent.get());
        Ok(())
    };
    tandem_lab::eventually("b has every message", check).await.unwrap();
}
