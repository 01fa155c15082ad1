//! TLS, rights, and the mistakes that must not look like an outage.

use serde_json::json;
use tandem_lab::{Alarm, ClusterOptions, Lab, Layout, PASSWORD, Testbed, eventually, fleet_file};

use super::helpers::*;
use super::{QUICK_RETURN, release};
use crate::support::*;

async fn apply(testbed: &Testbed, fleet: &str) {
    testbed
        .plane
        .ok(&["apply", "-f", &testbed.lab.write("fleet.toml", fleet).unwrap()])
        .await
        .unwrap();
}

async fn wait_for_config_error(testbed: &Testbed, cluster: usize, expected: &str) {
    let status = testbed.plane.until(&["status"], |status| {
        status["clusters"][cluster]["config_errors"].to_string().contains(expected)
    });
    assert!(!status.await.unwrap().to_string().contains(PASSWORD));
}

async fn wait_for_no_config_error(testbed: &Testbed) {
    testbed
        .plane
        .until(&["status"], |status| status["clusters"][0]["config_errors"] == json!([]))
        .await
        .unwrap();
    testbed.wait_until_settled().await.unwrap();
}

async fn set_up_for_mistakes(lab: Lab) -> Testbed {
    let a = ClusterOptions { tls: true, ..ClusterOptions::new(release(), 1) };
    let b = ClusterOptions { plugins: "rabbitmq_management", ..ClusterOptions::new(release(), 1) };
    let testbed = Testbed::start_with(lab, Layout::SMALL, &a, &b).await.unwrap();
    apply(&testbed, &fleet_file(&[&testbed.a, &testbed.b], "")).await;
    testbed
}

async fn a_missing_federation_plugin_is_reported(testbed: &Testbed) {
    wait_for_config_error(testbed, 1, "the plugin rabbitmq_federation_management is not enabled")
        .await;
}

/// Applies a fleet in which cluster a has `wrong` in place of `right`, and then the correct fleet. The mistake
/// must show as the configuration error `expected`, and move no traffic.
async fn check_mistake(testbed: &Testbed, right: &str, wrong: &str, expected: &str) {
    testbed.plane.wait_for_health("a", "healthy").await.unwrap();
    let fleet = fleet_file(&[&testbed.a, &testbed.b], r#"federation = "none""#);
    apply(testbed, &fleet.replacen(right, wrong, 1)).await;
    wait_for_config_error(testbed, 0, expected).await;
    apply(testbed, &fleet).await;
    wait_for_no_config_error(testbed).await;
    assert_nothing_moved(testbed).await;
}

async fn a_wrong_password_is_reported(testbed: &Testbed) {
    check_mistake(
        testbed,
        r#"password_env = "RABBIT_PASSWORD""#,
        r#"password = "wrong""#,
        "ACCESS_REFUSED",
    )
    .await;
}

async fn a_missing_probe_vhost_is_reported(testbed: &Testbed) {
    check_mistake(testbed, "username", "probe_vhost = \"none\"\nusername", "vhost none not found")
        .await;
}

async fn a_closed_amqp_port_is_reported(testbed: &Testbed) {
    let amqp = testbed.a.brokers[0].amqp();
    check_mistake(testbed, &amqp, &amqp.replace("21672", "21699"), "not at its amqp URL").await;
}

async fn the_management_port_in_the_amqp_url_is_reported(testbed: &Testbed) {
    let broker = &testbed.a.brokers[0];
    check_mistake(
        testbed,
        &broker.amqp(),
        &broker.management().replace("http", "amqp"),
        "its amqp URL",
    )
    .await;
}

async fn the_tls_port_in_a_plain_url_is_reported(testbed: &Testbed) {
    let broker = &testbed.a.brokers[0];
    check_mistake(
        testbed,
        &broker.amqp(),
        &broker.tls_urls().0.replace("amqps", "amqp"),
        "its amqp URL",
    )
    .await;
}

async fn an_untrusted_certificate_is_reported(testbed: &Testbed) {
    let broker = &testbed.a.brokers[0];
    check_mistake(
        testbed,
        &broker.amqp(),
        &broker.tls_urls().0,
        "TLS failed: invalid peer certificate",
    )
    .await;
}

async fn a_closed_management_port_is_reported(testbed: &Testbed) {
    let url = testbed.a.brokers[0].management();
    check_mistake(testbed, &url, &url.replace("21673", "21699"), "rabbitmq_management is enabled")
        .await;
}

async fn a_wrong_management_path_is_reported(testbed: &Testbed) {
    let url = testbed.a.brokers[0].management();
    check_mistake(testbed, &url, &format!("{url}/wrong"), "is not RabbitMQ's management API").await;
}

async fn an_unsupported_release_is_reported(testbed: &Testbed) {
    let listener = tokio::net::TcpListener::bind((testbed.lab.host().ip, 0)).await.unwrap();
    let old_broker = format!("http://{}", listener.local_addr().unwrap());
    let overview = axum::Router::new()
        .route("/api/overview", axum::routing::get(async || r#"{"rabbitmq_version":"3.9.29"}"#));
    tokio::spawn(axum::serve(listener, overview).into_future());

    check_mistake(
        testbed,
        &testbed.a.brokers[0].management(),
        &old_broker,
        "RabbitMQ 3.9.29 is not supported",
    )
    .await;
}

/// Tandem reaches a over TLS, as a user with only the rights that the probe needs.
async fn set_up_least_rights(lab: Lab) -> Testbed {
    let a = ClusterOptions { tls: true, ..ClusterOptions::new(release(), 1) };
    let testbed = Testbed::start_with(lab, Layout::SMALL, &a, &ClusterOptions::new(release(), 1))
        .await
        .unwrap();
    let broker = &testbed.a.brokers[0];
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
    // This user cannot create a vhost, so the probe's queue is in `/`, where the following policy applies to
    // it.
    let limited = json!({ "max-length": 5, "overflow": "reject-publish", "dead-letter-exchange": "amq.fanout", "dead-letter-routing-key": "k" });
    put(broker, "policies/%2F/all", json!({ "pattern": "^tandem", "definition": limited })).await;
    put(broker, "queues/%2F/graves", json!({ "durable": true })).await;
    put(broker, "bindings/%2F/e/amq.fanout/q/graves", json!({})).await;
    let (amqps, https) = broker.tls_urls();
    let fleet = fleet_file(&[&testbed.a, &testbed.b], &format!("{QUICK_RETURN}\nsync = \"off\""))
        .replace(&broker.amqp(), &amqps)
        .replace(&broker.management(), &https);
    apply(
        &testbed,
        &fleet.replacen(
            r#"username = "tandem""#,
            &format!("username = \"probe\"\nca_file = {:?}", testbed.a.certificate),
            1,
        ),
    )
    .await;
    testbed
        .plane
        .until(&["status"], |status| status["clusters"][0]["brokers"][0]["version"].is_string())
        .await
        .unwrap();
    wait_for_no_config_error(&testbed).await;
    testbed
}

async fn an_export_applies_with_no_changes(testbed: &Testbed) {
    let export =
        testbed.lab.write("export.toml", testbed.plane.ok(&["export"]).await.unwrap()).unwrap();
    assert_contains(testbed.plane.ok(&["apply", "-f", &export]).await.unwrap(), &["No changes"]);
}

async fn the_probes_queue_stays_bounded_and_leaks_no_dead_letter(testbed: &Testbed) {
    let broker = &testbed.a.brokers[0];
    // Let the probe publish past the policy's limit, and then past the queue's own limit with the policy's
    // dead-lettering.
    let published = async |count: u64| {
        let is_past =
            |queue: &serde_json::Value| queue["message_stats"]["publish"].as_u64() > Some(count);
        wait_for_api(broker, "queues/%2F/tandem.probe", is_past).await;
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
    assert_eq!(testbed.plane.events("moved").await.unwrap(), [""; 0]);
}

async fn a_failover_returns_to_the_tls_endpoint(testbed: &Testbed) {
    let broker = &testbed.a.brokers[0];
    broker.raise(Alarm::Memory).await.unwrap();
    testbed.plane.wait_for_target("dc1", "b").await.unwrap();
    broker.clear(Alarm::Memory).await.unwrap();
    assert_eq!(
        testbed.plane.wait_for_target("dc1", "a").await.unwrap()["publish"][0]["endpoints"],
        json!([broker.tls_urls().0])
    );
}

async fn detach_removes_the_probes_queue(testbed: &Testbed) {
    let broker = &testbed.a.brokers[0];
    testbed.plane.ok(&["detach", "main", "--yes"]).await.unwrap();
    assert!(!all_definitions(broker).await.to_string().contains("tandem.probe"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_federation_plugin_is_detected_when_the_api_lists_several_scripts() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let listener = tokio::net::TcpListener::bind((testbed.lab.host().ip, 0)).await.unwrap();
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
    let lines = testbed.fleet.lines().map(|line| match line.split_once("management = ") {
        Some((start, _)) => {
            format!("{start}management = \"{url}/{}\" }}]\n", scripts.next().unwrap())
        }
        None => format!("{line}\n"),
    });
    let fleet = testbed.lab.write("fleet.toml", lines.collect::<String>()).unwrap();
    testbed.plane.ok(&["apply", "-f", &fleet]).await.unwrap();
    let is_read = |status: &serde_json::Value| {
        [0, 1].iter().all(|i| status["clusters"][i]["brokers"][0]["version"] == "4.3.4")
    };
    let status = testbed.plane.until(&["status"], is_read).await.unwrap();
    assert_eq!(status["clusters"][0]["config_errors"], json!([]));
    assert_contains(
        status["clusters"][1]["config_errors"].to_string(),
        &["rabbitmq_federation_management is not enabled"],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_gives_its_password_only_to_a_certificate_that_it_can_verify() {
    let a = ClusterOptions { tls: true, ..ClusterOptions::new(release(), 1) };
    let b = ClusterOptions::new(release(), 1);
    let testbed = Testbed::start_with(lab(), Layout::SMALL, &a, &b).await.unwrap();
    let (broker, ca) = (&testbed.a.brokers[0], &testbed.a.certificate);
    let fleet = fleet_file(&[&testbed.a, &testbed.b], "")
        .replace(&broker.amqp(), &broker.tls_urls().0)
        .replace(r#"name = "a""#, &format!("name = \"a\"\nca_file = {ca:?}"));
    let applied = testbed
        .plane
        .run(&["apply", "-f", &testbed.lab.write("fleet.toml", &fleet).unwrap()])
        .await;
    assert_contains(format!("{applied:?}"), &["give b link_options"]);
    let has_failed = |links: &serde_json::Value| links[0]["status"] == "error";
    wait_for_api(&testbed.b.brokers[0], "federation-links", has_failed).await;

    let options = format!("name = \"b\"\nlink_options = \"cacertfile={}\"", ca.display());
    apply(&testbed, &fleet.replace(r#"name = "b""#, &options)).await;
    testbed.wait_until_ready().await.unwrap();
}

scenes! {
    mod mistakes;
    set_up: set_up_for_mistakes;
    a_missing_federation_plugin_is_reported;
    a_wrong_password_is_reported;
    a_missing_probe_vhost_is_reported;
    a_closed_amqp_port_is_reported;
    the_management_port_in_the_amqp_url_is_reported;
    the_tls_port_in_a_plain_url_is_reported;
    an_untrusted_certificate_is_reported;
    a_closed_management_port_is_reported;
    a_wrong_management_path_is_reported;
    an_unsupported_release_is_reported;
}

scenes! {
    mod least_rights_over_tls;
    set_up: set_up_least_rights;
    an_export_applies_with_no_changes;
    the_probes_queue_stays_bounded_and_leaks_no_dead_letter;
    a_failover_returns_to_the_tls_endpoint;
    detach_removes_the_probes_queue;
}
