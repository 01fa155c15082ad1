//! Applications that never connect again, through real faults.

use amq_protocol::protocol::{AMQPClass, basic, connection};
use serde_json::Value;
use tandem_lab::{Alarm, Application, Lab, Proxy, Queue, Testbed, connect, eventually};

use super::{ProxiedPair, clients};
use crate::raw_client::{DEFAULT_LOGIN, Login, RawClient};
use crate::support::*;

async fn applications(testbed: &Testbed, proxy: &Proxy, queue: &Queue) -> [Application; 2] {
    let other = Queue::new("quorum");
    connect(&proxy.amqp(), &other.name, "quorum").await.unwrap();
    let context = testbed.plane.context("proxy").unwrap();
    [
        Application::with_client(&proxy.amqp(), queue).await.unwrap(),
        Application::with_sdk(context, "dc1", &other).await.unwrap(),
    ]
}

async fn flow_to(cluster: &str, proxy: &Proxy, applications: &[Application]) {
    for application in applications {
        application.wait_for_confirms().await.unwrap();
    }
    proxy.wait_for_confirms_from(cluster).await.unwrap();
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

/// A fixture: a pair, and clients whose connections must last through all the faults.
struct Connected {
    clients: Vec<clients::Running>,
    applications: Vec<Application>,
    pair: ProxiedPair,
}

async fn connect_clients(lab: Lab) -> Connected {
    let pair = super::set_up(lab).await;
    let (testbed, proxy) = (&pair.testbed, &pair.proxies[0]);
    let all = applications(testbed, proxy, &Queue::new("classic")).await;
    let clients = clients::start(clients::LIBRARIES, proxy).await;
    Connected { clients, applications: all.into(), pair }
}

async fn a_switch_repeats_nothing(fixture: &Connected) {
    let (proxy, all) = (&fixture.pair.proxies[0], &fixture.applications);
    let plane = &fixture.pair.testbed.plane;
    // What is acknowledged after the switch was delivered before it.
    fall_behind(all).await;
    plane.ok(&["switch", "main", "--to", "b", "--force"]).await.unwrap();
    flow_to("b", proxy, all).await;
    catch_up(all).await;
    plane.ok(&["switch", "main", "--auto"]).await.unwrap();
    flow_to("a", proxy, all).await;
    assert_eq!(all[0].counts().duplicated, 0);
}

async fn messages_flow_after_a_broker_closes_the_proxys_connections(fixture: &Connected) {
    let (proxy, all) = (&fixture.pair.proxies[0], &fixture.applications);
    let broker = &fixture.pair.testbed.a.brokers[0];
    let close = r#"[rabbit_networking:close_connection(C, "a test") || C <- rabbit_networking:connections(),
        {client_properties, All} <- rabbit_reader:info(C, [client_properties]),
        {<<"connection_name">>, _, <<"tandem proxy", _/binary>>} <- All]."#;
    assert_contains(broker.eval(close).await.unwrap(), &["ok"]);
    flow_to("a", proxy, all).await;
}

async fn a_reset_reaches_the_proxy_and_the_sdk(fixture: &Connected) {
    let (proxy, all) = (&fixture.pair.proxies[0], &fixture.applications);
    let plane = &fixture.pair.testbed.plane;
    let reset = plane.json(&["reset", "--route", "orders"]).await.unwrap();
    let is_done = |prefix: &str| {
        let mut edges = reset["edges"].as_array().unwrap().iter();
        edges.any(|edge| edge["name"].as_str().unwrap().starts_with(prefix) && edge["done"] == true)
    };
    assert!(is_done(&proxy.name) && is_done("lab-"), "{reset}");
    flow_to("a", proxy, all).await;
}

async fn publishers_leave_a_broker_with_an_alarm_and_return(fixture: &Connected) {
    let (proxy, all) = (&fixture.pair.proxies[0], &fixture.applications);
    let broker = &fixture.pair.testbed.a.brokers[0];
    fall_behind(all).await;
    broker.raise(Alarm::Memory).await.unwrap();
    flow_to("b", proxy, all).await;
    catch_up(all).await;
    broker.clear(Alarm::Memory).await.unwrap();
    flow_to("a", proxy, all).await;
}

async fn publishers_leave_a_frozen_broker_and_return(fixture: &mut Connected) {
    let (proxy, all) = (&fixture.pair.proxies[0], &fixture.applications);
    let broker = &mut fixture.pair.testbed.a.brokers[0];
    broker.process().unwrap().freeze();
    connect(&proxy.amqp(), "declared.meanwhile", "classic").await.unwrap();
    flow_to("b", proxy, all).await;
    broker.process().unwrap().thaw();
    flow_to("a", proxy, all).await;
}

async fn publishers_leave_a_killed_broker_and_return(fixture: &mut Connected) {
    let (proxy, all) = (&fixture.pair.proxies[0], &fixture.applications);
    let broker = &mut fixture.pair.testbed.a.brokers[0];
    fall_behind(all).await;
    broker.process().unwrap().kill();
    flow_to("b", proxy, all).await;
    broker.start().await.unwrap();
    catch_up(all).await;
    flow_to("a", proxy, all).await;
}

/// Checks each client's counts over all the faults.
async fn no_client_saw_an_error_or_lost_a_message(fixture: &mut Connected) {
    clients::finish(std::mem::take(&mut fixture.clients)).await;
    for application in std::mem::take(&mut fixture.applications) {
        application.finish().await.unwrap();
    }
}

scenes! {
    mod same_connections;
    set_up: connect_clients;
    a_switch_repeats_nothing;
    messages_flow_after_a_broker_closes_the_proxys_connections;
    a_reset_reaches_the_proxy_and_the_sdk;
    publishers_leave_a_broker_with_an_alarm_and_return;
    publishers_leave_a_frozen_broker_and_return;
    publishers_leave_a_killed_broker_and_return;
    no_client_saw_an_error_or_lost_a_message after
        a_switch_repeats_nothing,
        messages_flow_after_a_broker_closes_the_proxys_connections,
        a_reset_reaches_the_proxy_and_the_sdk,
        publishers_leave_a_broker_with_an_alarm_and_return,
        publishers_leave_a_frozen_broker_and_return,
        publishers_leave_a_killed_broker_and_return;
}

/// The client of the proxy that is killed goes on through the other, as its library would.
pub(super) async fn a_client_of_a_killed_proxy_goes_on_through_another(pair: &ProxiedPair) {
    let (testbed, survivor) = (&pair.testbed, &pair.proxies[0]);
    let (mut doomed, queue) = (super::proxy(testbed, "dc1", &[]).await, Queue::new("quorum"));
    let application = Application::with_client(&doomed.amqp(), &queue).await.unwrap();
    fall_behind(std::slice::from_ref(&application)).await;
    doomed.process.kill();
    let has_failed = async || application.error().ok_or(anyhow::anyhow!("it still runs"));
    eventually("the client has lost its proxy", has_failed).await.unwrap();
    let application = application.reconnect(&survivor.amqp(), &queue).await.unwrap();
    application.wait_for_confirms().await.unwrap();
    application.finish().await.unwrap();
}

pub(super) async fn with_nowhere_to_go_a_client_is_blocked(pair: &ProxiedPair) {
    let (testbed, proxy) = (&pair.testbed, &pair.proxies[0]);
    use connection::AMQPMethod::{Blocked, Unblocked};

    let open = async |login: Login<'_>| {
        RawClient::connect(&proxy.address()).await.log_in(login).await.unwrap()
    };
    let (mut told, mut untold, mut flood) = (
        open(DEFAULT_LOGIN).await,
        open(Login { capabilities: false, ..DEFAULT_LOGIN }).await,
        open(DEFAULT_LOGIN).await,
    );
    let brokers = [&testbed.a.brokers[0], &testbed.b.brokers[0]];
    for (broker, cluster) in brokers.into_iter().zip(["a", "b"]) {
        broker.raise(Alarm::Memory).await.unwrap();
        testbed.plane.wait_for_health(cluster, "blocked").await.unwrap();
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

    // The proxy moves the client off a, which has stopped reading and sends nothing.
    brokers[1].clear(Alarm::Memory).await.unwrap();
    assert!(matches!(told.next().await, AMQPClass::Connection(Unblocked(_))));
    told.confirmed().await;
    untold.confirmed().await;
    flooding.await.unwrap();
    brokers[0].clear(Alarm::Memory).await.unwrap();
    testbed.wait_until_settled().await.unwrap();
}

pub(super) async fn a_proxy_that_lags_is_named(pair: &mut ProxiedPair) {
    let (testbed, proxy) = (&pair.testbed, &mut pair.proxies[1]);
    let name = proxy.name.clone();
    let lags = async |wanted: bool| {
        let is_it = |edge: &Value| {
            edge["name"] == *name && edge["lagging"] == wanted && edge["route_count"] == 1
        };
        testbed
            .plane
            .until(&["status"], |status| status["edges"].as_array().unwrap().iter().any(is_it))
            .await
            .unwrap();
    };
    lags(false).await;
    proxy.process.freeze();
    testbed.plane.ok(&["switch", "main", "--to", "a", "--force"]).await.unwrap();
    lags(true).await;
    proxy.restart().await.unwrap();
    lags(false).await;
    let application = Application::with_client(&proxy.amqp(), &Queue::new("quorum")).await.unwrap();
    proxy.wait_for_confirms_from("a").await.unwrap();
    application.finish().await.unwrap();
    testbed.plane.ok(&["switch", "main", "--auto"]).await.unwrap();
}

pub(super) async fn the_proxy_works_without_a_control_plane(pair: &mut ProxiedPair) {
    let (testbed, proxy) = (&mut pair.testbed, &mut pair.proxies[0]);
    let queue = Queue::new("quorum");
    let before = Application::with_client(&proxy.amqp(), &queue).await.unwrap();
    proxy.wait_for_confirms_from("a").await.unwrap();
    testbed.plane.nodes.iter_mut().for_each(|node| node.process().unwrap().kill());
    before.wait_for_confirms().await.unwrap();
    before.finish().await.unwrap();

    proxy.restart().await.unwrap();
    let after = Application::with_client(&proxy.amqp(), &Queue::new("quorum")).await.unwrap();
    proxy.wait_for_confirms_from("a").await.unwrap();
    testbed.a.brokers[0].raise(Alarm::Memory).await.unwrap();
    proxy.wait_for_confirms_from("b").await.unwrap();
    after.finish().await.unwrap();

    let mut client =
        RawClient::connect(&proxy.address()).await.log_in(DEFAULT_LOGIN).await.unwrap();
    client.fill(&queue.name, 1, 1).await;
    // With no control plane to copy it, a may have a queue that b lacks. So b's return is no reason to confirm.
    client.publish(1).await;
    let answer = client.next().await;
    assert!(matches!(answer, AMQPClass::Basic(basic::AMQPMethod::Nack(_))), "{answer:?}");
    assert!(proxy.process.terminate().await.unwrap().success());
    assert_contains(client.closed().await, &["320 ", "this edge is stopping"]);

    testbed.a.brokers[0].process().unwrap().kill();
    testbed.b.brokers[0].process().unwrap().kill();
    proxy.restart().await.unwrap();
    let refusal =
        RawClient::connect(&proxy.address()).await.log_in(DEFAULT_LOGIN).await.err().unwrap();
    assert_contains(refusal, &["320 ", "no cluster can be reached"]);
}
