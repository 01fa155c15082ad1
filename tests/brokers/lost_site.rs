//! The runbook's way from a lost site to a ready pair, under load, with no witness.

use serde_json::{Value, json};
use tandem_client::Client;
use tandem_lab::{Layout, PASSWORD, Proxy, PublishCounts, Publisher, Testbed, USERNAME};

use super::helpers::*;
use super::{QUICK_RETURN, release};
use crate::support::*;

fn url(proxy: &Proxy, login: &str) -> String {
    format!("amqp://{login}@{}/%2f", proxy.address())
}

async fn lets_in(proxy: &Proxy, login: &str) -> bool {
    lapin::Connection::connect(&url(proxy, login), Default::default()).await.is_ok()
}

/// Waits until the status's to-do list has a command that begins with `start`, and returns the whole command.
async fn wait_for_to_do(testbed: &Testbed, start: &str) -> String {
    let find = |status: &Value| {
        let mut all = status["to_do"].as_array()?.iter().filter_map(|it| it["command"].as_str());
        all.find(|command| command.starts_with(start)).map(str::to_owned)
    };
    find(&testbed.plane.until(&["status"], |status| find(status).is_some()).await.unwrap()).unwrap()
}

async fn lose_dc1_and_recover(testbed: &mut Testbed) {
    testbed.plane.nodes[..2].iter_mut().for_each(|node| node.process().unwrap().kill());
    testbed.a.brokers[0].wipe().unwrap();
    let is_seen =
        |status: &Value| status["quorum"] == false && status["clusters"][0]["health"] == "down";
    let status = testbed.plane.until(&["status"], is_seen).await.unwrap();
    let (pair, a) = (&status["pairs"][0], &status["clusters"][0]);
    assert_eq!(
        (&pair["ready"], &a["seen_from"]["dc1"]["health"]),
        (&json!(false), &json!("unknown"))
    );
    assert!(pair["links"].as_array().unwrap().iter().all(|link| link["state"] == "unknown"));
    assert_contains(
        testbed.plane.ok(&["status"]).await.unwrap(),
        &["0 of 1 up", "tandem recover --yes"],
    );

    let context = testbed.plane.context("proxy").unwrap();
    let client = Client::builder(context, "dc1").start().unwrap();
    let mut orders = client.watch("orders");
    while orders.next().await.unwrap().publish[0].cluster != "b" {}
    let watch = async {
        loop {
            let directions = orders.next().await.unwrap();
            assert_eq!(directions.publish[0].cluster, "b", "{}", directions.reason);
            if directions.quorum && !directions.overlay {
                return;
            }
        }
    };
    let recover = testbed.plane.ok(&["recover", "--yes", "--reason", "fire in dc1"]);
    tokio::join!(tokio::time::timeout(tandem_lab::WAIT_LIMIT, watch), async {
        recover.await.unwrap()
    })
    .0
    .unwrap();
    let history =
        testbed.plane.json(&["events", "--kind", "control-plane", "--since", "1h"]).await.unwrap();
    let last = history["events"].as_array().unwrap().last().unwrap();
    assert_eq!(last["actor"], "admin");
    assert_contains(last["message"].as_str().unwrap(), &["removed dc1-1, dc1-2", "fire in dc1"]);
}

async fn bring_nodes_back(testbed: &mut Testbed) {
    for i in 0..2 {
        let name = testbed.plane.nodes[i].name.clone();
        let add = wait_for_to_do(testbed, &format!("tandem node add {name} ")).await;
        let add = add.replace("DIR", &testbed.plane.dir.display().to_string());
        testbed.plane.ok(&Vec::from_iter(add.split(' ').skip(1))).await.unwrap();
        wait_for_to_do(testbed, &format!("tandem serve --config {name}/node.toml")).await;
        std::fs::remove_dir_all(testbed.plane.nodes[i].dir.join("data")).unwrap();
        testbed.plane.nodes[i].start().await.unwrap();
        testbed
            .plane
            .until(&["status"], |status| status["nodes"][i]["role"] != "learner")
            .await
            .unwrap();
    }
}

/// Starts the wiped broker of a with only RabbitMQ's `guest` user. Returns the command that the status gives
/// to create Tandem's user.
async fn start_a_empty(testbed: &mut Testbed, proxy: &Proxy) -> String {
    let a = &mut testbed.a.brokers[0];
    a.configure("default_user = guest\ndefault_pass = guest").unwrap();
    a.start().await.unwrap();
    let create = wait_for_to_do(testbed, "rabbitmqctl add_user").await;
    assert!(lets_in(proxy, "shop:pw").await);
    assert!(!lets_in(proxy, "guest:guest").await && !lets_in(proxy, "gone:pw").await);
    create
}

async fn create_tandems_user(testbed: &Testbed, create: &str) {
    for command in create.split(" && ") {
        let mut args = Vec::from_iter(command.split(' ').skip(1));
        // `rabbitmqctl` would prompt a person for the password.
        args.extend((args[0] == "add_user").then_some(PASSWORD));
        assert_eq!(args[1], USERNAME);
        testbed.a.brokers[0].ctl(&args).await.unwrap();
    }
}

async fn a_site_is_rebuilt(are_brokers_first: bool) {
    let mut testbed = Testbed::start(lab(), Layout(2, 2, false), release(), [1, 1]).await.unwrap();
    let (a, all) =
        (&testbed.a.brokers[0], json!({ "configure": ".*", "write": ".*", "read": ".*" }));
    put(a, "users/shop", json!({ "password": "pw", "tags": "" })).await;
    put(a, "permissions/%2F/shop", all).await;
    for queue in ["dc1", "dc2"] {
        put(a, &format!("queues/%2F/{queue}"), json!({ "durable": true })).await;
        let bind = format!("bindings/%2F/e/amq.direct/q/{queue}");
        a.api("POST", &bind, json!({ "routing_key": queue })).await.unwrap();
    }
    testbed.apply(QUICK_RETURN).await.unwrap();
    wait_for_full_pass(&testbed).await;
    let (mut proxies, mut publishers) = (Vec::new(), Vec::new());
    for site in ["dc1", "dc2"] {
        let proxy = Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), site, &[])
            .await
            .unwrap();
        publishers.push(Publisher::start(&url(&proxy, "shop:pw"), "amq.direct", site, false));
        proxies.push(proxy);
    }
    publishers[0].wait_for_confirms(10).await.unwrap();

    lose_dc1_and_recover(&mut testbed).await;
    publishers[0].forget_confirmed();
    if !are_brokers_first {
        bring_nodes_back(&mut testbed).await;
    }
    let create = start_a_empty(&mut testbed, &proxies[0]).await;
    let directions =
        testbed.plane.json(&["route", "get", "orders", "--site", "dc1"]).await.unwrap();
    assert_eq!(
        (&directions["publish"][0]["cluster"], &directions["fallback"]),
        (&json!("b"), &json!([]))
    );
    create_tandems_user(&testbed, &create).await;
    proxies[0].wait_for_confirms_from("a").await.unwrap();
    if are_brokers_first {
        bring_nodes_back(&mut testbed).await;
    }
    testbed.wait_until_ready().await.unwrap();
    testbed.plane.until(&["status"], |status| status["to_do"] == json!([])).await.unwrap();

    let history = testbed.plane.events("topology").await.unwrap().join("\n");
    assert_contains(history, &["a has been wiped", "a has been filled again"]);
    for publisher in publishers {
        let counts =
            publisher.finish([&testbed.a.brokers[0], &testbed.b.brokers[0]]).await.unwrap();
        assert_eq!(
            counts,
            PublishCounts { confirmed: counts.confirmed.max(1), ..PublishCounts::default() }
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_site_is_rebuilt_with_its_brokers_first() {
    a_site_is_rebuilt(true).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_site_is_rebuilt_with_its_nodes_first() {
    a_site_is_rebuilt(false).await;
}
