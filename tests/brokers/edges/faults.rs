//! Applications that never connect again, through real faults.

use amq_protocol::protocol::{AMQPClass, connection};
use serde_json::Value;
use tandem_lab::{Alarm, Application, Proxy, Queue, Stand, connect, eventually};

use super::clients;
use crate::support::*;
use crate::wire::{Login, USUAL, Wire};

async fn applications(stand: &Stand, proxy: &Proxy, queue: &Queue) -> [Application; 2] {
    let other = Queue::new("quorum");
    connect(&proxy.amqp(), &other.name, "quorum").await.unwrap();
    let context = stand.plane.context("proxy").unwrap();
    [
        Application::with_client(&proxy.amqp(), queue).await.unwrap(),
        Application::with_sdk(context, "dc1", &other).await.unwrap(),
    ]
}

async fn flow_to(cluster: &str, proxy: &Proxy, applications: &[Application]) {
    for application in applications {
        application.flows().await.unwrap();
    }
    proxy.flows_to(cluster).await.unwrap();
}

async fn fall_behind(applications: &[Application]) {
    applications.iter().for_each(|application| application.set_consuming(false));
    for application in applications {
        application.until("there is a backlog", |counts| counts.lost > 60).await.unwrap();
    }
}

async fn catch_up(applications: &[Application]) {
    for application in applications {
        application.set_consuming(true);
        application.until("the backlog has gone", |counts| counts.lost == 0).await.unwrap();
    }
}

pub(super) async fn are_not_seen(stand: &mut Stand, proxy: &Proxy) {
    let all = applications(stand, proxy, &Queue::new("classic")).await;
    let clients = clients::start(clients::LIBRARIES, proxy).await;
    let (plane, broker) = (&stand.plane, &mut stand.a.brokers[0]);

    // What is acknowledged after the switch was delivered before it.
    fall_behind(&all).await;
    plane.ok(&["switch", "main", "--to", "b", "--force"]).await.unwrap();
    flow_to("b", proxy, &all).await;
    catch_up(&all).await;
    plane.ok(&["switch", "main", "--auto"]).await.unwrap();
    flow_to("a", proxy, &all).await;
    assert_eq!(all[0].counts().duplicated, 0);

    let close = r#"[rabbit_networking:close_connection(C, "a test") || C <- rabbit_networking:connections(),
        {client_properties, All} <- rabbit_reader:info(C, [client_properties]),
        {<<"connection_name">>, _, <<"tandem proxy", _/binary>>} <- All]."#;
    assert_has(broker.eval(close).await.unwrap(), &["ok"]);
    flow_to("a", proxy, &all).await;

    let reset = plane.json(&["reset", "--route", "orders"]).await.unwrap();
    let is_done = |prefix: &str| {
        let mut edges = reset["edges"].as_array().unwrap().iter();
        edges.any(|edge| edge["name"].as_str().unwrap().starts_with(prefix) && edge["done"] == true)
    };
    assert!(is_done(&proxy.name) && is_done("lab-"), "{reset}");
    flow_to("a", proxy, &all).await;

    fall_behind(&all).await;
    broker.raise(Alarm::Memory).await.unwrap();
    flow_to("b", proxy, &all).await;
    catch_up(&all).await;
    broker.clear(Alarm::Memory).await.unwrap();
    flow_to("a", proxy, &all).await;

    broker.process().unwrap().freeze();
    connect(&proxy.amqp(), "declared.meanwhile", "classic").await.unwrap();
    flow_to("b", proxy, &all).await;
    broker.process().unwrap().thaw();
    flow_to("a", proxy, &all).await;

    fall_behind(&all).await;
    broker.process().unwrap().kill();
    flow_to("b", proxy, &all).await;
    broker.start().await.unwrap();
    catch_up(&all).await;
    flow_to("a", proxy, &all).await;

    clients::finish(clients).await;
    for application in all {
        application.finish().await.unwrap();
    }
}

/// The client of the proxy that is killed goes on through the other, as its library would.
pub(super) async fn one_of_two_proxies_is_killed(stand: &Stand, survivor: &Proxy) {
    let (mut doomed, queue) = (super::proxy(stand, "dc1", &[]).await, Queue::new("quorum"));
    let application = Application::with_client(&doomed.amqp(), &queue).await.unwrap();
    fall_behind(std::slice::from_ref(&application)).await;
    doomed.process.kill();
    let has_failed = async || application.error().ok_or(anyhow::anyhow!("it still runs"));
    eventually("the client has lost its proxy", has_failed).await.unwrap();
    let application = application.reconnect(&survivor.amqp(), &queue).await.unwrap();
    application.flows().await.unwrap();
    application.finish().await.unwrap();
}

pub(super) async fn with_nowhere_to_go_a_client_is_blocked(stand: &Stand, proxy: &Proxy) {
    use connection::AMQPMethod::{Blocked, Unblocked};

    let open =
        async |login: Login<'_>| Wire::dial(&proxy.address()).await.log_in(login).await.unwrap();
    let (mut told, mut untold, mut flood) =
        (open(USUAL).await, open(Login { capabilities: false, ..USUAL }).await, open(USUAL).await);
    let brokers = [&stand.a.brokers[0], &stand.b.brokers[0]];
    for (broker, cluster) in brokers.into_iter().zip(["a", "b"]) {
        broker.raise(Alarm::Memory).await.unwrap();
        stand.plane.sees(cluster, "blocked").await.unwrap();
    }
    untold.publish(1).await;
    told.publish(1).await;
    assert!(matches!(told.next().await, AMQPClass::Connection(Blocked(_))));

    let flooding = tokio::spawn(async move {
        for _ in 0..64 {
            flood.publish(1 << 20).await;
        }
        flood
    });
    let is_full = async || {
        let most =
            proxy.connections().await?.iter().filter_map(|line| line["unconfirmed"].as_u64()).max();
        anyhow::ensure!(most >= Some(4), "{most:?} are unconfirmed");
        Ok(most)
    };
    assert_eq!(eventually("the buffer is full", is_full).await.unwrap(), Some(4));

    // The client leaves a broker that has stopped reading, without a word from it.
    brokers[1].clear(Alarm::Memory).await.unwrap();
    assert!(matches!(told.next().await, AMQPClass::Connection(Unblocked(_))));
    told.confirmed().await;
    untold.confirmed().await;
    flooding.await.unwrap();
    brokers[0].clear(Alarm::Memory).await.unwrap();
    stand.settled().await.unwrap();
}

pub(super) async fn a_proxy_that_lags_is_named(stand: &Stand, proxy: &mut Proxy) {
    let name = proxy.name.clone();
    let lags = async |wanted: bool| {
        let is_it = |edge: &Value| {
            edge["name"] == *name && edge["lagging"] == wanted && edge["route_count"] == 1
        };
        stand
            .plane
            .until(&["status"], |status| status["edges"].as_array().unwrap().iter().any(is_it))
            .await
            .unwrap();
    };
    lags(false).await;
    proxy.process.freeze();
    stand.plane.ok(&["switch", "main", "--to", "a", "--force"]).await.unwrap();
    lags(true).await;
    proxy.restart().await.unwrap();
    lags(false).await;
    let application = Application::with_client(&proxy.amqp(), &Queue::new("quorum")).await.unwrap();
    proxy.flows_to("a").await.unwrap();
    application.finish().await.unwrap();
    stand.plane.ok(&["switch", "main", "--auto"]).await.unwrap();
}

pub(super) async fn without_a_control_plane(stand: &mut Stand, proxy: &mut Proxy) {
    let queue = Queue::new("quorum");
    let before = Application::with_client(&proxy.amqp(), &queue).await.unwrap();
    proxy.flows_to("a").await.unwrap();
    stand.plane.nodes.iter_mut().for_each(|node| node.process().unwrap().kill());
    before.flows().await.unwrap();
    before.finish().await.unwrap();

    proxy.restart().await.unwrap();
    let after = Application::with_client(&proxy.amqp(), &Queue::new("quorum")).await.unwrap();
    proxy.flows_to("a").await.unwrap();
    stand.a.brokers[0].raise(Alarm::Memory).await.unwrap();
    proxy.flows_to("b").await.unwrap();
    after.finish().await.unwrap();

    let mut wire = Wire::dial(&proxy.address()).await.log_in(USUAL).await.unwrap();
    wire.publish(1).await;
    wire.confirmed().await;
    assert!(proxy.process.terminate().await.unwrap().success());
    assert_has(wire.closed().await, &["320 ", "this edge is stopping"]);

    stand.a.brokers[0].process().unwrap().kill();
    stand.b.brokers[0].process().unwrap().kill();
    proxy.restart().await.unwrap();
    let refusal = Wire::dial(&proxy.address()).await.log_in(USUAL).await.err().unwrap();
    assert_has(refusal, &["320 ", "no cluster can be reached"]);
}
