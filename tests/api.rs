//! gRPC and HTTPS, as other programs see them.

use futures::StreamExt;
use tandem_lab::{Layout, Process};
use tandem_proto::v1::routing_client::RoutingClient;
use tandem_proto::v1::*;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Code, Request};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;

use crate::support::*;

fn endpoint(testbed: &BrokerlessTestbed, node: usize) -> Endpoint {
    let ca = Certificate::from_pem(std::fs::read(testbed.plane.dir.join("ca.pem")).unwrap());
    Endpoint::from_shared(format!("https://{}", testbed.plane.nodes[node].address()))
        .unwrap()
        .tls_config(ClientTlsConfig::new().ca_certificate(ca))
        .unwrap()
}

fn resolve(route: &str, site: &str) -> ResolveRequest {
    ResolveRequest { route: route.into(), site: site.into(), up_to_date: true }
}

#[tokio::test]
async fn every_node_but_the_witness_gives_the_same_directions() {
    let testbed = BrokerlessTestbed::start(Layout::SMALL).await;
    let mut answers = Vec::new();
    for node in 0..3 {
        let answer =
            RoutingClient::new(testbed.connect(node).await).resolve(resolve("orders", "dc2")).await;
        answers.push(
            answer
                .map(|answer| answer.into_inner().directions.unwrap())
                .map_err(|status| status.code()),
        );
    }
    assert_eq!(answers[0].as_ref().unwrap().publish[0].cluster, "b");
    assert_eq!((&answers[1], &answers[2]), (&answers[0], &Err(Code::Unavailable)));

    let mut routing = RoutingClient::new(testbed.connect(0).await);
    let (long, huge) = ("x".repeat(256), "x".repeat(9 << 20));
    let refusals = [
        ("none", "dc1", Code::NotFound),
        ("orders", "dc3", Code::NotFound),
        (&long, "dc1", Code::InvalidArgument),
        (&huge, "dc1", Code::OutOfRange),
    ];
    for (route, site, code) in refusals {
        assert_eq!(routing.resolve(resolve(route, site)).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn one_stream_follows_many_routes_and_shows_that_it_is_alive() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let connection = testbed.connect(0).await;
    let mut routing = RoutingClient::new(connection.clone());
    let request = WatchRequest {
        route: "orders".into(),
        site: "dc1".into(),
        routes: vec!["later".into()],
        ..Default::default()
    };
    assert_eq!(
        routing
            .watch(WatchRequest { route: "later".into(), ..request.clone() })
            .await
            .unwrap_err()
            .code(),
        Code::NotFound
    );
    let mut stream = routing.watch(request).await.unwrap().into_inner();
    let mut next = async |skip_heartbeats: bool| loop {
        let message = stream.message().await.unwrap().unwrap();
        let routes = message.directions.into_iter().map(|directions| directions.route);
        let news: Vec<String> = routes
            .chain(message.missing_routes.iter().map(|route| format!("no {route}")))
            .collect();
        if !(skip_heartbeats && news.is_empty()) {
            return news.join(", ");
        }
    };

    assert_eq!(next(false).await, "orders, no later");
    assert_eq!(next(false).await, "");
    set_route(&connection, "unwatched", 1).await;
    set_route(&connection, "later", 1).await;
    assert_eq!(next(true).await, "later");
    testbed.force_switch("b").await;
    assert_eq!(next(true).await, "later, orders");
    testbed.plane.ok(&["route", "delete", "later"]).await.unwrap();
    assert_eq!(next(true).await, "no later");
}

#[tokio::test]
async fn a_slow_reader_gets_the_latest_and_not_a_backlog() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    // A reader is slow, to the node, when its HTTP/2 window is full.
    let channel = endpoint(&testbed, 0).initial_stream_window_size(1_024).connect().await.unwrap();
    let context: toml::Table =
        std::fs::read_to_string(testbed.plane.dir.join("proxy.toml")).unwrap().parse().unwrap();
    let mut request = Request::new(WatchRequest {
        route: "orders".into(),
        site: "dc1".into(),
        ..Default::default()
    });
    request.metadata_mut().insert(
        "authorization",
        format!("Bearer {}", context["token"].as_str().unwrap()).parse().unwrap(),
    );
    let beside = Request::from_parts(
        request.metadata().clone(),
        Default::default(),
        resolve("orders", "dc1"),
    );
    let mut routing = RoutingClient::new(channel);
    let mut stream = routing.watch(request).await.unwrap().into_inner();

    let connection = testbed.connect(0).await;
    for weight in 1_001..=1_300 {
        set_route(&connection, "orders", weight).await;
    }
    // The stream holds up nothing else on its connection.
    let directions = routing.resolve(beside).await.unwrap().into_inner().directions.unwrap();
    assert_eq!(directions.publish[0].weight, 1_300);
    let mut weights = Vec::new();
    while weights.last() != Some(&1_300) {
        weights.extend(
            stream
                .message()
                .await
                .unwrap()
                .unwrap()
                .directions
                .iter()
                .map(|directions| directions.publish[0].weight),
        );
    }
    assert!(weights.len() < 30 && weights.is_sorted(), "{weights:?}");
}

#[tokio::test]
async fn health_and_reflection_need_no_token_and_all_else_does() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let channel = endpoint(&testbed, 0).connect().await.unwrap();
    assert_eq!(
        RoutingClient::new(channel.clone())
            .resolve(resolve("orders", "dc1"))
            .await
            .unwrap_err()
            .code(),
        Code::Unauthenticated
    );

    let check = tonic_health::pb::HealthCheckRequest { service: "tandem.v1.Routing".into() };
    let health = tonic_health::pb::health_client::HealthClient::new(channel.clone())
        .check(check)
        .await
        .unwrap();
    assert_eq!(health.into_inner().status(), ServingStatus::Serving);

    let list = tonic_reflection::pb::v1::ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut reflection =
        tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient::new(channel);
    let services = reflection
        .server_reflection_info(futures::stream::iter([list]))
        .await
        .unwrap()
        .into_inner()
        .next()
        .await;
    assert_contains(format!("{services:?}"), &["tandem.v1.Routing", "tandem.v1.Admin"]);
}

#[tokio::test]
async fn metrics_show_the_fleet_and_what_edges_report() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let routes = vec![RouteReport { route: "orders".into(), published: 42, ..Default::default() }];
    let troubles = ["a", "no-such-cluster"]
        .map(|cluster| Trouble { cluster: cluster.into(), detail: "reset".into() })
        .into();
    let revision = testbed.revision().await;
    RoutingClient::new(testbed.connect(0).await)
        .report(ReportRequest {
            edge: "e".into(),
            site: "dc1".into(),
            routes,
            troubles,
            ..Default::default()
        })
        .await
        .unwrap();
    assert_eq!(testbed.revision().await, revision, "a report decides nothing");

    let node = &testbed.plane.nodes[0];
    assert_eq!(
        (
            testbed.plane.https(node, "/healthz").await.unwrap().0,
            testbed.plane.https(node, "/readyz").await.unwrap().0
        ),
        (200, 200)
    );
    let (_, metrics) = testbed.plane.https(node, "/metrics").await.unwrap();
    let expected = [
        "\ntandem_quorum 1\n",
        r#"tandem_cluster_health{cluster="a",site="dc1",health="down"} 1"#,
        r#"tandem_pair_publishing{pair="main",site="dc1",cluster="a"} 1"#,
        r#"tandem_pair_ready{pair="main"} 0"#,
        r#"tandem_edge_messages_total{site="dc1",direction="published"} 42"#,
        r#"tandem_edge_reports_total{site="dc1",lagging="true"} 1"#,
        r#"tandem_edge_troubles_total{site="dc1",cluster="a"} 1"#,
        "tandem_change_seconds_count 1",
    ];
    assert_contains(&metrics, &expected);
    assert!(!metrics.contains("no-such-cluster"));
}

#[tokio::test]
async fn a_proxy_waits_for_its_monitoring_port_and_fails_if_that_was_asked_for() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let host = testbed.lab.host();
    let taken = std::net::TcpListener::bind((host.ip, 21_600)).unwrap();
    let asked = format!("--http-listen={}", taken.local_addr().unwrap());
    let refusal = testbed
        .plane
        .refused(&[
            "proxy",
            "--site=dc1",
            &format!("--listen={}:21400", host.ip),
            &asked,
            "--cache-file=/dev/null",
        ])
        .await;
    assert_contains(refusal.unwrap(), &["cannot listen on", ":21600"]);
    let mut proxy =
        tandem_lab::Proxy::start(&testbed.lab, &testbed.plane, host, "dc1", &[]).await.unwrap();
    proxy.process.wait_for_output("waiting for the monitoring port").await.unwrap();
    drop(taken);
    tandem_lab::eventually("it has its port", || proxy.http("/healthz")).await.unwrap();
}

#[tokio::test]
async fn the_python_example_follows_a_switch() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut python = testbed.lab.host().command(root.join(".tools/python/bin/python"));
    python
        .arg(root.join("examples/python/watch.py"))
        .arg(testbed.plane.dir.join("proxy.toml"))
        .args(["orders", "dc1"]);
    let mut python = Process::spawn(python, &testbed.lab.dir().join("python.log")).unwrap();

    python.wait_for_output("publish to ['a']").await.unwrap();
    testbed.force_switch("b").await;
    python.wait_for_output("publish to ['b']").await.unwrap();
}
