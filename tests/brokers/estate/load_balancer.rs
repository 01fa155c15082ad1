//! Three brokers behind one load balancer's address.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};

use super::*;

/// Starts a round-robin load balancer without health checks. A client that is given a dead backend is
/// disconnected.
async fn balance(testbed: &Testbed, backends: Vec<String>) -> SocketAddr {
    let listener = TcpListener::bind((testbed.lab.host().ip, 0)).await.unwrap();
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

async fn set_up(lab: Lab) -> Testbed {
    let testbed = Testbed::start(lab, Layout::SMALL, release(), [3, 1]).await.unwrap();
    let (plane, brokers) = (&testbed.plane, &testbed.a.brokers);
    // A probe's queue with one member, as a fleet with one address once left it, in a vhost that the fleet
    // names.
    put(&brokers[2], "vhosts/checks", json!({})).await;
    let lone =
        json!({ "x-queue-type": "quorum", "x-max-length": 16, "x-quorum-initial-group-size": 1 });
    put(&brokers[2], "queues/checks/tandem.probe", json!({ "durable": true, "arguments": lone }))
        .await;
    let amqp = balance(&testbed, brokers.iter().map(Broker::name).collect()).await;
    let apis = brokers.iter().map(|broker| broker.management().replace("http://", ""));
    let management = balance(&testbed, apis.collect()).await;
    let fleet = tandem_lab::fleet_file(&[&testbed.a, &testbed.b], QUICK_RETURN);
    let (start, rest) = fleet.split_once("brokers = [").unwrap();
    let one = format!(
        "probe_vhost = \"checks\"\nbrokers = [{{ amqp = \"amqp://{amqp}\", management = \"http://{management}\" }}]"
    );
    let fleet = format!("{start}{one}{}", rest.split_once(']').unwrap().1);
    plane.ok(&["apply", "-f", &testbed.lab.write("fleet.toml", fleet).unwrap()]).await.unwrap();
    testbed
}

async fn the_probes_queue_grows_to_every_broker(testbed: &Testbed) {
    let (plane, brokers) = (&testbed.plane, &testbed.a.brokers);
    let is_everywhere =
        |queue: &Value| queue["members"].as_array().is_some_and(|all| all.len() == 3);
    wait_for_api(&brokers[0], "queues/checks/tandem.probe?disable_stats=true", is_everywhere).await;
    testbed.wait_until_ready().await.unwrap();
    let check = plane.ok(&["check"]).await.unwrap();
    assert_contains(&check, &["a has 3 brokers behind one address"]);
    assert!(!check.contains("a has too few") && !check.contains("is not listed"), "{check}");
}

async fn the_stop_of_one_broker_moves_nothing(testbed: &mut Testbed) {
    let traffic =
        tandem_lab::Traffic::start(testbed.plane.context("proxy").unwrap(), "dc1").await.unwrap();
    testbed.a.brokers[2].process().unwrap().terminate().await.unwrap();
    traffic.wait_for_confirms_from("a").await.unwrap();
    wait_for_full_pass(testbed).await;
    assert_nothing_moved(testbed).await;
}

scenes! {
    mod heavy_load_balancer;
    set_up: set_up;
    the_probes_queue_grows_to_every_broker;
    the_stop_of_one_broker_moves_nothing after the_probes_queue_grows_to_every_broker;
}
