//! A topic whose producer chooses each key's queue, and whose consumer is orderly. Nothing declares it ordered.

use serde_json::json;

use super::*;
use crate::support::*;

/// Cluster a has two brokers, and b has one of another name.
struct Keyed {
    loads: Loads,
    _proxy: Proxy,
    plane: ControlPlane,
    b: Cluster,
    a: Cluster,
    lab: Lab,
}

async fn set_up(lab: Lab) -> Keyed {
    let (mut a, b) = tokio::try_join!(
        Cluster::start(&lab, "a", &["broker-a", "broker-b"], Default::default()),
        Cluster::start(&lab, "b", &["broker-z"], Default::default())
    )
    .unwrap();
    // The direct client is stopped before the drain, and the proxy needs no time to learn of that.
    a.route_refresh = "1s";
    a.create_topics(&["keyed", "keyed-direct"]).await.unwrap();
    let plane = start_control_plane(&lab, &[&a, &b]).await;
    b.wait_for_route("keyed", 1).await.unwrap();
    let proxy = start_proxy(&lab, &plane).await;
    let loads =
        Loads::start(&lab, Client::Remoting5, [&proxy.address(), &a.name_server], "keyed", "keyed")
            .await;
    Keyed { loads, _proxy: proxy, plane, b, a, lab }
}

/// Waits until the load's sends have failed once more, with `cause`.
async fn wait_for_error(load: &Load, cause: &str) {
    let count = || load.errors().iter().filter(|error| error.contains(cause)).count();
    let before = count();
    load.until(&format!("a send fails with {cause:?}"), |_| count() > before).await.unwrap();
}

async fn assert_in_order(load: &Load) {
    load.wait_for_confirms().await.unwrap();
    let before = load.counts().confirmed;
    load.until("all that was sent is read", |now| now.confirmed - now.lost >= before)
        .await
        .unwrap();
    assert_eq!(load.out_of_order(), 0);
}

async fn a_paused_broker_fails_sends_and_reorders_no_key(
    Keyed { loads, plane, a, .. }: &mut Keyed,
) {
    a.brokers[0].process().unwrap().freeze();
    plane.wait_for_health("a", "degraded").await.unwrap();
    for _ in 0..2 {
        tokio::join!(wait_for_error(&loads.proxied, ""), wait_for_error(&loads.direct, ""));
    }
    a.brokers[0].process().unwrap().thaw();
    tokio::join!(assert_in_order(&loads.direct), assert_in_order(&loads.proxied));
}

async fn a_switch_holds_each_key_until_its_old_queue_is_read(
    Keyed { loads, plane, a, b, .. }: &mut Keyed,
) {
    let load = &loads.proxied;
    for cluster in [&*b, a] {
        load.hold(true).unwrap();
        load.until("a backlog builds up", |counts| counts.lost >= 16).await.unwrap();
        switch_to(plane, cluster).await;
        wait_for_error(load, "keyed-readers has not yet read").await;
        load.hold(false).unwrap();
        wait_for_sends_to(load, cluster).await;
    }
    assert_in_order(load).await;
}

async fn a_drain_is_refused_while_a_direct_producer_could_be_reordered(
    Keyed { plane, .. }: &mut Keyed,
) {
    let cause = ["the order of keyed, keyed-direct cannot be kept", "do not use Tandem's proxy"];
    assert_contains(refused(plane, "broker drain a broker-b").await, &cause);
    assert_contains(refused(plane, "broker relocate a broker-b").await, &cause);
    let plan = plane.json_line("broker plan a broker-b").await.unwrap();
    assert_eq!(plan["recommended"], json!(null), "{plan}");
}

async fn a_drain_and_a_retirement_reorder_no_key_of_the_proxys_clients(fixture: &mut Keyed) {
    let Keyed { loads: Loads { proxied, direct }, plane, a, .. } = fixture;
    assert_eq!((direct.finish().await.unwrap().lost, direct.out_of_order()), (0, 0));
    direct.end();
    proxied.hold(true).unwrap();
    proxied.until("a backlog builds up", |counts| counts.lost >= 16).await.unwrap();
    let drain =
        "broker drain a broker-b --waive order:keyed-direct --waive group:keyed-direct-readers";
    tandem_lab::eventually("the drain starts", async || {
        plane.json_line(&format!("{drain} --wait 0s")).await
    })
    .await
    .unwrap();
    wait_for_error(proxied, "keyed-readers has not yet read").await;
    proxied.hold(false).unwrap();
    assert_eq!(plane.json_line(drain).await.unwrap()["stage"], "drained");
    plane.json_line("broker retire a broker-b").await.unwrap();
    a.brokers[1].process().unwrap().kill();
    assert_in_order(proxied).await;
}

/// A client that starts now must put each key where the running one does.
async fn the_list_of_queues_outlasts_the_retired_broker_and_the_proxy(
    Keyed { lab, plane, .. }: &mut Keyed,
) {
    let proxy = start_proxy(lab, plane).await;
    let route = call(&proxy.address(), request(code::ROUTE, "topic=keyed")).await;
    let route = tandem_remoting::read_route(&route.body).unwrap();
    let listed =
        route.iter().map(|(name, it)| format!("{name} {} {}", it.perm, it.write_queue_nums));
    assert_eq!(Vec::from_iter(listed), ["broker-a 6 2", "broker-b 2 2", "broker-z 4 2"]);
}

async fn the_fleet_file_can_declare_a_topic_ordered(Keyed { lab, plane, a, b, .. }: &mut Keyed) {
    a.brokers[0].create_topic("declared", "").await.unwrap();
    apply(lab, plane, &[a, b], "ordered_topics = [\"declared\"]").await;
    let has_it = |directions: &Value| {
        directions["clusters"][0]["brokers"][0]["rocketmq"]["ordered_topics"][0] == "declared"
    };
    plane.until(&["route", "get", "orders", "--site", "dc1"], has_it).await.unwrap();
}

scenes! {
    mod keyed;
    set_up: set_up;
    a_paused_broker_fails_sends_and_reorders_no_key;
    a_switch_holds_each_key_until_its_old_queue_is_read;
    a_drain_is_refused_while_a_direct_producer_could_be_reordered;
    a_drain_and_a_retirement_reorder_no_key_of_the_proxys_clients;
    the_list_of_queues_outlasts_the_retired_broker_and_the_proxy
        after a_drain_and_a_retirement_reorder_no_key_of_the_proxys_clients;
    the_fleet_file_can_declare_a_topic_ordered;
}
