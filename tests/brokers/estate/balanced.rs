//! Three brokers behind one load balancer's address.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};

use super::*;

/// Takes its backends in turn, and checks none: a client that gets a dead one is hung up on.
async fn balance(stand: &Stand, backends: Vec<String>) -> SocketAddr {
    let listener = TcpListener::bind((stand.lab.host().ip, 0)).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        for backend in backends.into_iter().cycle() {
            let (mut client, _) = listener.accept().await.unwrap();
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(backend).await?)
                    .await
            });
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread")]
async fn heavy_a_balanced_cluster_has_its_probe_on_every_broker_and_outlasts_one() {
    let mut stand = Stand::start(lab(), Layout::SMALL, release(), [3, 1]).await.unwrap();
    let (plane, brokers) = (&stand.plane, &stand.a.brokers);
    // As a fleet with one address once left it, in a vhost that the fleet names.
    put(&brokers[2], "vhosts/checks", json!({})).await;
    let lone =
        json!({ "x-queue-type": "quorum", "x-max-length": 16, "x-quorum-initial-group-size": 1 });
    put(&brokers[2], "queues/checks/tandem.probe", json!({ "durable": true, "arguments": lone }))
        .await;
    let amqp = balance(&stand, brokers.iter().map(Broker::name).collect()).await;
    let apis = brokers.iter().map(|broker| broker.management().replace("http://", ""));
    let management = balance(&stand, apis.collect()).await;
    let fleet = tandem_lab::fleet_file(&[&stand.a, &stand.b], QUICK_RETURN);
    let (start, rest) = fleet.split_once("brokers = [").unwrap();
    let one = format!(
        "probe_vhost = \"checks\"\nbrokers = [{{ amqp = \"amqp://{amqp}\", management = \"http://{management}\" }}]"
    );
    let fleet = format!("{start}{one}{}", rest.split_once(']').unwrap().1);
    plane.ok(&["apply", "-f", &stand.lab.write("fleet.toml", fleet).unwrap()]).await.unwrap();

    let is_everywhere =
        |queue: &Value| queue["members"].as_array().is_some_and(|all| all.len() == 3);
    shows(&brokers[0], "queues/checks/tandem.probe?disable_stats=true", is_everywhere).await;
    stand.ready().await.unwrap();
    let check = plane.ok(&["check"]).await.unwrap();
    assert_has(&check, &["a has 3 brokers behind one address"]);
    assert!(!check.contains("a has too few") && !check.contains("is not listed"), "{check}");

    let traffic = tandem_lab::Traffic::start(plane.context("proxy").unwrap(), "dc1").await.unwrap();
    stand.a.brokers[2].process().unwrap().terminate().await.unwrap();
    traffic.flows_to("a").await.unwrap();
    a_whole_pass(&stand).await;
    assert_eq!(
        stand.plane.events("moved").await.unwrap(),
        [""; 0],
        "{:#?}",
        stand.plane.events("verdict").await
    );
}
