//! The proxy's management address.

use tandem_lab::{PASSWORD, USERNAME, http_client};

use super::*;
use crate::brokers::edges::clients::transcript;

fn address(proxy: &Proxy) -> String {
    format!("{}:{MANAGEMENT_PORT}", proxy.host.ip)
}

/// Returns the answer's status, the clusters that it leaves out, and its body.
async fn call(base: &str, method: &str, path: &str, body: Value) -> (u16, String, Value) {
    let request =
        http_client([]).unwrap().request(method.parse().unwrap(), format!("{base}/api/{path}"));
    let request = if body.is_null() { request } else { request.json(&body) };
    let response = request.basic_auth(USERNAME, Some(PASSWORD)).send().await.unwrap();
    let partial =
        response.headers().get("x-tandem-partial").map(|it| it.to_str().unwrap().to_owned());
    (
        response.status().as_u16(),
        partial.unwrap_or_default(),
        response.json().await.unwrap_or_default(),
    )
}

impl Pair {
    pub(super) async fn call(&self, method: &str, path: &str, body: Value) -> (u16, String, Value) {
        call(&format!("http://{}", address(&self.proxy)), method, path, body).await
    }

    async fn wait_for(&self, path: &str, pointer: &str, wanted: Value) {
        let check = async || {
            let answer = self.call("GET", path, Value::Null).await;
            anyhow::ensure!(answer.2.pointer(pointer) == Some(&wanted), "{answer:?}");
            Ok(())
        };
        eventually(&format!("{path} has {wanted}"), check).await.unwrap();
    }
}

pub(super) async fn counts_are_added_up_and_lists_are_a_brokers_own(pair: &Pair) {
    let [a, b] = pair.brokers();
    for queue in ["jobs", "list-1", "list-2", "list-3"] {
        pair.declare(queue, json!({})).await;
    }
    tokio::join!(publish(a, "", "jobs", 50), publish(b, "", "jobs", 7));
    // The first two are what KEDA asks for, and the third what Flower does.
    pair.wait_for("queues/%2F/jobs", "/messages", 57.into()).await;
    let by_pattern = "queues/%2F?page=1&use_regex=true&pagination=false&name=%5Ejob&page_size=100";
    pair.wait_for(by_pattern, "/items/0/message_stats/publish", 57.into()).await;
    pair.wait_for("queues/?sort=messages&sort_reverse=true", "/0/messages_ready", 57.into()).await;

    wait_for_full_pass(&pair.testbed).await;
    for path in [
        "queues/%2F?page=2&page_size=2&columns=name,arguments",
        "queues/%2F?page=1&page_size=3&sort=name&sort_reverse=true&columns=durable,name",
        "queues/%2F?page=2&page_size=2&name=LIST&columns=name",
        "queues/%2F?page=99",
        "queues/%2F?page=1&page_size=501",
        "queues/%2F?page=x",
        "queues/%2F/jobs?columns=name,vhost",
        "queues/%2F/jobs/bindings",
        "queues/%2F/none",
        "queues/none",
        "exchanges/%2F/amq.topic/bindings/source?columns=destination",
        "whoami",
    ] {
        let direct = call(&a.management(), "GET", path, Value::Null).await;
        assert_eq!(pair.call("GET", path, Value::Null).await, direct, "{path}");
    }
    let lists = "queues exchanges vhosts users permissions policies parameters global-parameters bindings definitions connections channels consumers federation-links";
    for path in lists.split(' ') {
        let (status, _, all) = pair.call("GET", path, Value::Null).await;
        assert!(status == 200 && !all.to_string().contains("tandem."), "{path}: {all}");
    }
    let (status, _, error) = pair.call("POST", "rebalance/queues", json!({})).await;
    assert_eq!((status, &error["error"]), (501, &json!("not_implemented")));
    let url = format!("http://{}/api/overview", address(&pair.proxy));
    let anonymous = http_client([]).unwrap().get(url).send().await.unwrap();
    assert!(anonymous.status() == 401 && anonymous.headers().contains_key("www-authenticate"));

    let get = json!({ "count": 52, "ackmode": "ack_requeue_true", "encoding": "auto" });
    assert_eq!(pair.call("POST", "queues/%2F/jobs/get", get).await.2.as_array().unwrap().len(), 52);
    delete(a, "queues/%2F/jobs/contents").await;
    assert_eq!(pair.call("DELETE", "queues/%2F/jobs?if-empty=true", Value::Null).await.0, 400);
    publish(a, "", "jobs", 1).await;
    assert_eq!(pair.call("DELETE", "queues/%2F/jobs/contents", Value::Null).await.0, 204);
    wait_for_depth(&[a, b], "jobs", 0).await;

    let key = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let files = [("proxy.pem", key.cert.pem()), ("proxy.key", key.signing_key.serialize_pem())];
    let [pem, secret] = files.map(|(name, text)| pair.testbed.lab.write(name, text).unwrap());
    let secure = start_proxy(&pair.testbed, &["--tls-cert", &pem, "--tls-key", &secret]).await;
    let client = reqwest::Client::builder()
        .no_proxy()
        .resolve("localhost", address(&secure).parse().unwrap());
    let client = client
        .tls_certs_only([reqwest::Certificate::from_der(key.cert.der()).unwrap()])
        .build()
        .unwrap();
    let url = format!("https://localhost:{MANAGEMENT_PORT}/api/whoami");
    eventually("it answers over TLS", async || {
        Ok(client
            .get(&url)
            .basic_auth(USERNAME, Some(PASSWORD))
            .send()
            .await?
            .error_for_status()?)
    })
    .await
    .unwrap();
}

pub(super) async fn rabbitmqadmin_and_rabbit_hole_manage_the_pair(pair: &Pair) {
    let [a, b] = pair.brokers();
    let url = |address: &str| format!("http://{USERNAME}:{PASSWORD}@{address}");
    let direct =
        transcript("rabbit-hole", &url(a.management().trim_start_matches("http://"))).await;
    assert_eq!(transcript("rabbit-hole", &url(&address(&pair.proxy))).await, direct);

    let admin = async |line: &str| {
        let mut command = tokio::process::Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../../tests/clients/run"
        ));
        command.args([
            "rabbitmqadmin",
            "-H",
            &pair.proxy.host.ip.to_string(),
            "-P",
            &MANAGEMENT_PORT.to_string(),
        ]);
        let output = command
            .args(["-u", USERNAME, "-p", PASSWORD, "-f", "tsv"])
            .args(line.split(' '))
            .output()
            .await
            .unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    admin("declare queue name=admin durable=true").await;
    admin("declare binding source=amq.direct destination=admin routing_key=k").await;
    assert_contains(
        admin("publish exchange=amq.direct routing_key=k payload=first").await,
        &["Message published"],
    );
    wait_for_api(b, "queues/%2F/admin/bindings", |all| all.to_string().contains("amq.direct"))
        .await;
    publish(b, "amq.direct", "k", 2).await;
    pair.wait_for("queues/%2F/admin", "/messages", 3.into()).await;
    assert_contains(admin("list queues name messages").await, &["admin\t3"]);
    assert_contains(admin("get queue=admin").await, &["first"]);
    assert_contains(admin("show overview").await, &["rabbitmq_version"]);
    // This is how the guide changes a queue's arguments.
    admin("delete queue name=admin").await;
    admin(r#"declare queue name=admin durable=true arguments={"x-max-priority":5}"#).await;
    admin("declare binding source=amq.direct destination=admin routing_key=k").await;
    wait_for_full_pass(&pair.testbed).await;
    pair.tandem("check").await;
    for broker in [a, b] {
        publish(broker, "amq.direct", "k", 1).await;
        assert_eq!(depth(broker, "admin").await.unwrap(), 1);
    }
    let file = pair.testbed.lab.dir().join("definitions.json").display().to_string();
    admin(&format!("export {file}")).await;
    admin(&format!("import {file}")).await;
    admin("delete queue name=admin").await;
    assert!(a.get("queues/%2F/admin").await.is_err() && b.get("queues/%2F/admin").await.is_err());
    pair.testbed.wait_until_ready().await.unwrap();
}

pub(super) async fn a_caller_changes_its_own_password_on_both_clusters(pair: &Pair) {
    let user = |password: &str| json!({ "password": password, "tags": "administrator" });
    assert_eq!(pair.call("PUT", "users/self", user("first")).await.0, 201);
    let request =
        http_client([]).unwrap().put(format!("http://{}/api/users/self", address(&pair.proxy)));
    let answer = request.basic_auth("self", Some("first")).json(&user("second")).send().await;
    assert_eq!(answer.unwrap().status(), 204);
    let [a, b] = pair.brokers();
    assert_eq!(a.get("users/self").await.unwrap(), b.get("users/self").await.unwrap());
}
