//! TLS, rights, and the mistakes that must not look like an outage.

use serde_json::json;
use tandem_lab::{Alarm, ClusterOptions, Layout, PASSWORD, Stand, eventually, fleet_file};

use super::tools::*;
use super::{QUICK_RETURN, release};
use crate::support::*;

async fn apply(stand: &Stand, fleet: &str) {
    stand.plane.ok(&["apply", "-f", &stand.lab.write("fleet.toml", fleet).unwrap()]).await.unwrap();
}

async fn config_error(stand: &Stand, cluster: usize, expected: &str) {
    let status = stand.plane.until(&["status"], |status| {
        status["clusters"][cluster]["config_errors"].to_string().contains(expected)
    });
    assert!(!status.await.unwrap().to_string().contains(PASSWORD));
}

async fn no_config_error(stand: &Stand) {
    stand
        .plane
        .until(&["status"], |status| status["clusters"][0]["config_errors"] == json!([]))
        .await
        .unwrap();
    stand.settled().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn mistakes_are_configuration_errors_and_move_nothing() {
    let a = ClusterOptions { tls: true, ..ClusterOptions::new(release(), 1) };
    let b = ClusterOptions { plugins: "rabbitmq_management", ..ClusterOptions::new(release(), 1) };
    let stand = Stand::start_with(lab(), Layout::SMALL, &a, &b).await.unwrap();
    apply(&stand, &fleet_file(&[&stand.a, &stand.b], "")).await;
    config_error(&stand, 1, "the plugin rabbitmq_federation_management is not enabled").await;
    let right = fleet_file(&[&stand.a, &stand.b], r#"federation = "none""#);

    let listener = tokio::net::TcpListener::bind((stand.lab.host().ip, 0)).await.unwrap();
    let old_broker = format!("http://{}", listener.local_addr().unwrap());
    let overview = axum::Router::new()
        .route("/api/overview", axum::routing::get(async || r#"{"rabbitmq_version":"3.9.29"}"#));
    tokio::spawn(axum::serve(listener, overview).into_future());

    let broker = &stand.a.brokers[0];
    let (amqp, management, (amqps, _)) = (broker.amqp(), broker.management(), broker.tls_urls());
    let cases = [
        (
            r#"password_env = "RABBIT_PASSWORD""#,
            r#"password = "wrong""#.to_owned(),
            "ACCESS_REFUSED",
        ),
        ("username", "probe_vhost = \"none\"\nusername".to_owned(), "vhost none not found"),
        (&amqp, amqp.replace("21672", "21699"), "not at its amqp URL"),
        (&amqp, management.replace("http", "amqp"), "its amqp URL"),
        (&amqp, amqps.replace("amqps", "amqp"), "its amqp URL"),
        (&amqp, amqps.clone(), "TLS failed: invalid peer certificate"),
        (&management, management.replace("21673", "21699"), "rabbitmq_management is enabled"),
        (&management, format!("{management}/wrong"), "is not RabbitMQ's management API"),
        (&management, old_broker, "RabbitMQ 3.9.29 is not supported"),
    ];
    for (old, new, expected) in cases {
        apply(&stand, &right.replacen(old, &new, 1)).await;
        config_error(&stand, 0, expected).await;
        apply(&stand, &right).await;
        no_config_error(&stand).await;
    }
    assert_eq!(
        stand.plane.events("moved").await.unwrap(),
        [""; 0],
        "{:#?}",
        stand.plane.events("verdict").await
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_probe_works_over_tls_with_the_least_rights_and_stays_bounded() {
    let a = ClusterOptions { tls: true, ..ClusterOptions::new(release(), 1) };
    let stand = Stand::start_with(lab(), Layout::SMALL, &a, &ClusterOptions::new(release(), 1))
        .await
        .unwrap();
    let broker = &stand.a.brokers[0];
    broker.ctl(&["add_user", "probe", PASSWORD]).await.unwrap();
    broker.ctl(&["set_user_tags", "probe", "monitoring"]).await.unwrap();
    broker
        .ctl(&[
            "set_permissions",
            "probe",
            r"^tandem\.",
            r"^(amq\.default|tandem\..*)$",
            r"^tandem\.",
        ])
        .await
        .unwrap();
    // Such a user cannot make a vhost, so its queue is within the reach of these.
    let limited = json!({ "max-length": 5, "overflow": "reject-publish", "dead-letter-exchange": "amq.fanout", "dead-letter-routing-key": "k" });
    put(broker, "policies/%2F/all", json!({ "pattern": "^tandem", "definition": limited })).await;
    put(broker, "queues/%2F/graves", json!({ "durable": true })).await;
    put(broker, "bindings/%2F/e/amq.fanout/q/graves", json!({})).await;
    let (amqps, https) = broker.tls_urls();
    let fleet = fleet_file(&[&stand.a, &stand.b], &format!("{QUICK_RETURN}\nsync = \"off\""))
        .replace(&broker.amqp(), &amqps)
        .replace(&broker.management(), &https);
    apply(
        &stand,
        &fleet.replacen(
            r#"username = "tandem""#,
            &format!("username = \"probe\"\nca_file = {:?}", stand.a.certificate),
            1,
        ),
    )
    .await;
    stand
        .plane
        .until(&["status"], |status| status["clusters"][0]["brokers"][0]["version"].is_string())
        .await
        .unwrap();
    no_config_error(&stand).await;
    let export =
        stand.lab.write("export.toml", stand.plane.ok(&["export"]).await.unwrap()).unwrap();
    assert_has(stand.plane.ok(&["apply", "-f", &export]).await.unwrap(), &["No changes"]);

    // Past the policy's limit, and then past the queue's own with the policy's dead-lettering.
    let published = async |count: u64| {
        let is_past =
            |queue: &serde_json::Value| queue["message_stats"]["publish"].as_u64() > Some(count);
        shows(broker, "queues/%2F/tandem.probe", is_past).await;
    };
    published(100).await;
    let dead_letters =
        json!({ "dead-letter-exchange": "amq.fanout", "dead-letter-routing-key": "k" });
    put(broker, "policies/%2F/all", json!({ "pattern": "^tandem", "definition": dead_letters }))
        .await;

    // Neither of these is a fault of the broker.
    broker.ctl(&["close_all_connections", "for a test"]).await.unwrap();
    broker.ctl(&["delete_queue", "tandem.probe"]).await.unwrap();
    let bounded = eventually("the probe's queue is back, and full", async || {
        let queues =
            broker.ctl(&["list_queues", "name", "type", "messages", "--no-table-headers"]).await?;
        anyhow::ensure!(queues.lines().any(|line| line == "tandem.probe\tquorum\t16"), "{queues}");
        Ok(())
    });
    bounded.await.unwrap();
    assert_eq!(depth(broker, "graves").await.unwrap(), 0);
    assert_eq!(stand.plane.events("moved").await.unwrap(), [""; 0]);

    broker.raise(Alarm::Memory).await.unwrap();
    stand.plane.publishes_to("dc1", "b").await.unwrap();
    broker.clear(Alarm::Memory).await.unwrap();
    assert_eq!(
        stand.plane.publishes_to("dc1", "a").await.unwrap()["publish"][0]["endpoints"],
        json!([amqps])
    );

    stand.plane.ok(&["detach", "main", "--yes"]).await.unwrap();
    assert!(!all_definitions(broker).await.to_string().contains("tandem.probe"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_plugin_is_found_in_a_list_of_scripts() {
    let idle = Idle::start(LONE).await;
    let listener = tokio::net::TcpListener::bind((idle.lab.host().ip, 0)).await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let overview = axum::routing::get(async || r#"{"rabbitmq_version":"4.3.4"}"#);
    let extensions = async |axum::extract::Path(script): axum::extract::Path<String>| {
        json!([{ "javascript": "dispatcher.js" }, [], { "javascript": ["ejs.js", script] }])
            .to_string()
    };
    let api = axum::Router::new()
        .route("/{script}/api/overview", overview)
        .route("/{script}/api/extensions", axum::routing::get(extensions));
    tokio::spawn(axum::serve(listener, api).into_future());
    let mut scripts = ["federation.js", "shovel.js"].into_iter();
    let lines = idle.fleet.lines().map(|line| match line.split_once("management = ") {
        Some((start, _)) => {
            format!("{start}management = \"{url}/{}\" }}]\n", scripts.next().unwrap())
        }
        None => format!("{line}\n"),
    });
    let fleet = idle.lab.write("fleet.toml", lines.collect::<String>()).unwrap();
    idle.plane.ok(&["apply", "-f", &fleet]).await.unwrap();
    let is_read = |status: &serde_json::Value| {
        [0, 1].iter().all(|i| status["clusters"][i]["brokers"][0]["version"] == "4.3.4")
    };
    let status = idle.plane.until(&["status"], is_read).await.unwrap();
    assert_eq!(status["clusters"][0]["config_errors"], json!([]));
    assert_has(
        status["clusters"][1]["config_errors"].to_string(),
        &["rabbitmq_federation_management is not enabled"],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_gives_its_password_only_to_a_certificate_that_it_can_verify() {
    let a = ClusterOptions { tls: true, ..ClusterOptions::new(release(), 1) };
    let b = ClusterOptions::new(release(), 1);
    let stand = Stand::start_with(lab(), Layout::SMALL, &a, &b).await.unwrap();
    let (broker, ca) = (&stand.a.brokers[0], &stand.a.certificate);
    let fleet = fleet_file(&[&stand.a, &stand.b], "")
        .replace(&broker.amqp(), &broker.tls_urls().0)
        .replace(r#"name = "a""#, &format!("name = \"a\"\nca_file = {ca:?}"));
    let applied =
        stand.plane.run(&["apply", "-f", &stand.lab.write("fleet.toml", &fleet).unwrap()]).await;
    assert_has(format!("{applied:?}"), &["give b link_options"]);
    let has_failed = |links: &serde_json::Value| links[0]["status"] == "error";
    shows(&stand.b.brokers[0], "federation-links", has_failed).await;

    let options = format!("name = \"b\"\nlink_options = \"cacertfile={}\"", ca.display());
    apply(&stand, &fleet.replace(r#"name = "b""#, &options)).await;
    stand.ready().await.unwrap();
}
