//! Tokens, keys and certificates that end.

use std::sync::{Arc, Mutex};

use anyhow::Context;
use serde_json::Value;
use tandem_lab::{ControlPlane, Layout, eventually};
use tandem_proto::v1::WatchRequest;
use tandem_proto::v1::routing_client::RoutingClient;
use tonic::Code;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::certificates::{Authority, Subject, connect, shown, subject};
use crate::support::*;

#[tokio::test]
async fn an_alert_comes_before_a_token_or_a_certificate_ends() {
    let (lab, alerts) = (lab(), Arc::new(Mutex::new(String::new())));
    let listener = tokio::net::TcpListener::bind((lab.host().ip, 0)).await.unwrap();
    let (url, taken) = (format!("http://{}/", listener.local_addr().unwrap()), alerts.clone());
    let receive = axum::routing::post(async move |body: String| *taken.lock().unwrap() += &body);
    tokio::spawn(axum::serve(listener, axum::Router::new().route("/", receive)).into_future());
    let mut plane = ControlPlane::init(&lab, SINGLE_NODE).await.unwrap();
    let own =
        Authority::new(&lab, "ca").issue(&lab, "own", Subject { days: 102, ..subject("own") });
    plane.nodes[0].configure(&format!("alert_url = {url:?}")).unwrap();
    plane.nodes[0].show_to_brokers(&own.certificate, &own.key).unwrap();
    plane.start_all().await.unwrap();

    plane.json_line("token create brief --role viewer --expires-in 15s").await.unwrap();
    plane.json_line("token create long --role viewer --expires-in 90d").await.unwrap();
    let has_come = async || {
        let alerts = alerts.lock().unwrap();
        let parts = ["credential.expiring", "token brief ends at", "shows to brokers ends at"];
        anyhow::ensure!(parts.iter().all(|it| alerts.contains(it)), "{alerts}");
        assert!(!alerts.contains("token long"));
        Ok(())
    };
    eventually("the alerts have come", has_come).await.unwrap();
    assert_contains(plane.ok(&["status"]).await.unwrap(), &["replace the certificate that node"]);
    let metrics = plane.https(&plane.nodes[0], "/metrics").await.unwrap().1;
    assert_contains(metrics, &[r#"tandem_credentials_expiring{kind="certificate"} 1"#]);
}

#[tokio::test]
async fn a_token_expires_with_its_streams_also_without_a_quorum() {
    let mut testbed = BrokerlessTestbed::start(Layout::SMALL).await;
    let plane = &mut testbed.plane;
    let create = async |line| plane.json_line(line).await.unwrap()["token"].take();
    let lasting = create("token create lasting --role edge --expires-in 90d").await;
    let watch = async |plane: &ControlPlane, token: &Value| {
        let connection = plane.connect_as(0, token.as_str().unwrap()).await.unwrap();
        let request = WatchRequest {
            routes: vec!["orders".into()],
            site: "dc1".into(),
            ..Default::default()
        };
        RoutingClient::new(connection).watch(request).await
    };
    watch(plane, &lasting).await.unwrap();
    let shows_use = |list: &Value| {
        let mut all = list["tokens"].as_array().unwrap().iter();
        all.any(|it| it["name"] == "lasting" && it["used"].is_string() && it["expires"].is_string())
    };
    plane.until(&["token", "list"], shows_use).await.unwrap();

    let brief = create("token create brief --role edge --expires-in 5s").await;
    let mut stream = watch(plane, &brief).await.unwrap().into_inner();
    plane.nodes[1..].iter_mut().for_each(|node| node.process().unwrap().kill());
    let end = async {
        loop {
            if let Err(status) = stream.message().await {
                break status;
            }
        }
    };
    let end = tokio::time::timeout(tandem_lab::WAIT_LIMIT, end).await.unwrap();
    assert_eq!(end.code(), Code::Unauthenticated);
    assert_contains(
        watch(plane, &brief).await.unwrap_err().message(),
        &["token brief has expired"],
    );
    watch(plane, &lasting).await.unwrap();
    plane.start_all().await.unwrap();
    assert_contains(plane.ok(&["token", "list"]).await.unwrap(), &["EXPIRED at", "never"]);
}

#[tokio::test]
async fn a_nodes_new_certificate_counts_without_a_restart_and_an_unusable_one_does_not() {
    let lab = lab();
    let mut plane = ControlPlane::start(&lab, Layout::SMALL).await.unwrap();
    let (ca, address) = (plane.dir.join("ca.pem").display().to_string(), plane.nodes[0].address());
    let current = async || anyhow::Ok(shown(&connect(&address, &ca, None).await?));
    let first = current().await.unwrap();
    plane.ok(&["cert", "renew", "--dir", plane.dir.to_str().unwrap()]).await.unwrap();
    let has_changed = async || Some(current().await?).filter(|it| *it != first).context("not yet");
    let second = eventually("the node shows its new certificate", has_changed).await.unwrap();

    let foreign = Authority::new(&lab, "foreign").issue(&lab, "foreign-node", subject("dc1-1"));
    let node = &mut plane.nodes[0];
    std::fs::copy(foreign.certificate, node.dir.join("node.pem")).unwrap();
    std::fs::copy(foreign.key, node.dir.join("node.key")).unwrap();
    node.process().unwrap().wait_for_output("so the old one stays").await.unwrap();
    assert_eq!(current().await.unwrap(), second);
    plane.token("later", "viewer").await.unwrap();
}

#[tokio::test]
async fn dropping_a_ca_ends_the_connections_of_its_certificates() {
    let lab = lab();
    let plane = ControlPlane::start(&lab, Layout::SMALL).await.unwrap();
    let read = |name: &str| std::fs::read(plane.nodes[1].dir.join(name)).unwrap();
    let tls = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(read("ca.pem")))
        .identity(Identity::from_pem(read("node.pem"), read("node.key")));
    let _ = tandem_server::tls_provider().install_default();
    let node = Endpoint::new(format!("https://{}", plane.nodes[0].address())).unwrap();
    let mut thief = HealthClient::new(node.tls_config(tls).unwrap().connect().await.unwrap());
    thief.check(HealthCheckRequest::default()).await.unwrap();
    for step in ["add-ca", "renew", "drop-old-ca"] {
        plane.ok(&["cert", step, "--dir", plane.dir.to_str().unwrap()]).await.unwrap();
    }
    let is_cut_off =
        async || thief.check(HealthCheckRequest::default()).await.err().context("it is not");
    eventually("the old certificate is cut off", is_cut_off).await.unwrap();
    let mut names = (0..).map(|i| format!("t{i}"));
    let commit = async || plane.token(&names.next().unwrap(), "viewer").await;
    eventually("the nodes commit a change", commit).await.unwrap();
}
