//! Queue federation links what direct consumers need, and nothing else.

use super::*;

async fn an_edges_queue_has_the_applications_policy_alone(pair: &ProxiedPair) {
    let (testbed, proxy) = (&pair.testbed, &pair.proxies[0]);
    let (_connection, channel) =
        tandem_lab::connect(&proxy.amqp(), "endpoint", "quorum").await.unwrap();
    let _consumer = consume(&channel, "endpoint", true).await;
    let brokers = [&testbed.a.brokers[0], &testbed.b.brokers[0]];
    for broker in brokers {
        wait_for_api(broker, "consumers/%2F", |all| all.to_string().contains("endpoint")).await;
    }
    wait_for_full_pass(testbed).await;
    let path = "queues/%2F?disable_stats=true&name=endpoint&page=1";
    for broker in brokers {
        assert_eq!(
            broker.get(path).await.unwrap()["items"][0]["policy"].as_str().unwrap_or(""),
            ""
        );
    }
    let limit =
        json!({ "pattern": "^endpoint$", "priority": 100, "definition": { "delivery-limit": 9 } });
    put(brokers[0], "policies/%2F/nsb.endpoint", limit).await;
    for broker in brokers {
        wait_for_api(broker, path, |page| page["items"][0]["policy"] == "nsb.endpoint").await;
    }
    assert_nothing_moved(testbed).await;
}

async fn dead_letters_all_arrive(pair: &ProxiedPair) {
    let (testbed, far_proxy) = (&pair.testbed, &pair.proxies[1]);
    let (a, b) = (&testbed.a.brokers[0], &testbed.b.brokers[0]);
    publish(a, "sales", "order.new", 200).await;
    reject(&far_proxy.address(), 200).await;
    wait_for_depth(&[a, b], "rejected", 200).await;

    let (connection, channel) = open(&a.name()).await;
    let _direct = consume(&channel, "orders", false).await;
    wait_for_obstacle(
        testbed,
        r#"on the other cluster: queue \"orders\" in \"/\" (a link would misroute its dead letters)"#,
    )
    .await;
    connection.close(200, "".into()).await.unwrap();
    publish(a, "sales", "order.new", 200).await;
    reject(&a.name(), 200).await;
    wait_for_depth(&[a, b], "rejected", 400).await;
    testbed.wait_until_ready().await.unwrap();
    assert_nothing_moved(testbed).await;
}

async fn what_crosses_keeps_its_address_and_sender(pair: &ProxiedPair) {
    let (testbed, proxy) = (&pair.testbed, &pair.proxies[0]);
    let (a, b) = (&testbed.a.brokers[0], &testbed.b.brokers[0]);
    publish(a, "jobs", "job.new", 20).await;
    let (connection, channel) = open(&b.name()).await;
    let mut direct = consume(&channel, "todo", false).await;
    for _ in 0..20 {
        assert_eq!(next(&mut direct).await.routing_key.as_str(), "todo");
    }
    connection.close(200, "".into()).await.unwrap();
    wait_for_depth(&[b], "todo", 20).await;
    wait_for_links(a, &["todo"]).await;

    let (_connection, channel) = open(&proxy.address()).await;
    let mut consumer = consume(&channel, "todo", true).await;
    for _ in 0..20 {
        let delivery = next(&mut consumer).await;
        assert_eq!(
            (delivery.exchange.as_str(), delivery.routing_key.as_str()),
            ("jobs", "job.new")
        );
        assert_eq!(delivery.properties.user_id().as_ref().unwrap().as_str(), tandem_lab::USERNAME);
    }
    assert_nothing_moved(testbed).await;
}

/// Suspends the Erlang process that starts and stops links. That process is what hangs when links fail in
/// quick succession.
async fn a_broker_whose_declarations_hang_is_not_healthy(pair: &ProxiedPair) {
    let testbed = &pair.testbed;
    let b = &testbed.b.brokers[0];
    b.eval("sys:suspend(rabbit_federation_queue_link_sup_sup).").await.unwrap();
    let row = testbed.plane.wait_for_health("b", "degraded").await.unwrap();
    assert_contains(row["detail"].to_string(), &["declaring or deleting a queue hangs"]);
    wait_for_obstacle(testbed, "b is degraded").await;
    b.eval("sys:resume(rabbit_federation_queue_link_sup_sup).").await.unwrap();
    testbed.wait_until_settled().await.unwrap();
    assert_nothing_moved(testbed).await;
}

async fn set_up(lab: Lab) -> ProxiedPair {
    let testbed = Testbed::start(lab, Layout::SMALL, release(), [1, 1]).await.unwrap();
    let a = &testbed.a.brokers[0];
    dead_letter_chain(a).await;
    declare(a, "todo", "classic", json!({})).await;
    bind(a, ("jobs", "topic"), "q/todo", "job.*").await;
    testbed.apply(QUICK_RETURN).await.unwrap();
    ProxiedPair::start(testbed).await
}

async fn exclusive_queues_that_come_and_go_get_no_link(pair: &ProxiedPair) {
    let ProxiedPair { testbed, proxies } = pair;
    churn(&proxies[0].address(), 200).await;
    for broker in pair.brokers() {
        wait_for_api(broker, "queues/%2F?disable_stats=true", |all| {
            !all.to_string().contains("worker.")
        })
        .await;
        assert_eq!(linked(broker).await.unwrap(), [""; 0]);
    }
    assert_nothing_moved(testbed).await;
}

scenes! {
    mod queue_links;
    set_up: set_up;
    exclusive_queues_that_come_and_go_get_no_link;
    an_edges_queue_has_the_applications_policy_alone;
    dead_letters_all_arrive;
    what_crosses_keeps_its_address_and_sender;
    a_broker_whose_declarations_hang_is_not_healthy;
}
