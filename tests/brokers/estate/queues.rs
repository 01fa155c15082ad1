//! Queue federation links what direct consumers need, and nothing else.

use super::*;

async fn an_edges_queue_has_the_applications_policy_alone(stand: &Stand, proxy: &Proxy) {
    let (_connection, channel) =
        tandem_lab::connect(&proxy.amqp(), "endpoint", "quorum").await.unwrap();
    let _consumer = consume(&channel, "endpoint", true).await;
    let brokers = [&stand.a.brokers[0], &stand.b.brokers[0]];
    for broker in brokers {
        shows(broker, "consumers/%2F", |all| all.to_string().contains("endpoint")).await;
    }
    a_whole_pass(stand).await;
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
        shows(broker, path, |page| page["items"][0]["policy"] == "nsb.endpoint").await;
    }
}

async fn dead_letters_all_arrive(stand: &Stand, far_proxy: &Proxy) {
    let (a, b) = (&stand.a.brokers[0], &stand.b.brokers[0]);
    publish(a, "sales", "order.new", 200).await;
    reject(&far_proxy.address(), 200).await;
    holds(&[a, b], "rejected", 200).await;

    let (connection, channel) = open(&a.name()).await;
    let _direct = consume(&channel, "orders", false).await;
    not_ready(stand, r#"for queue \"orders\" in \"/\" (a link would misroute its dead letters)"#)
        .await;
    connection.close(200, "".into()).await.unwrap();
    publish(a, "sales", "order.new", 200).await;
    reject(&a.name(), 200).await;
    holds(&[a, b], "rejected", 400).await;
    stand.ready().await.unwrap();
}

async fn what_crosses_keeps_its_address_and_sender(stand: &Stand, proxy: &Proxy) {
    let (a, b) = (&stand.a.brokers[0], &stand.b.brokers[0]);
    publish(a, "jobs", "job.new", 20).await;
    let (connection, channel) = open(&b.name()).await;
    let mut direct = consume(&channel, "todo", false).await;
    for _ in 0..20 {
        assert_eq!(next(&mut direct).await.routing_key.as_str(), "todo");
    }
    connection.close(200, "".into()).await.unwrap();
    holds(&[b], "todo", 20).await;
    links_only(a, &["todo"]).await;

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
}

/// The process that starts and stops links is what hangs when they fail in a quick row.
async fn a_broker_whose_declarations_hang_is_not_healthy(stand: &Stand) {
    let b = &stand.b.brokers[0];
    b.eval("sys:suspend(rabbit_federation_queue_link_sup_sup).").await.unwrap();
    let row = stand.plane.sees("b", "degraded").await.unwrap();
    assert_has(row["detail"].to_string(), &["declaring or deleting a queue hangs"]);
    not_ready(stand, "b is degraded").await;
    b.eval("sys:resume(rabbit_federation_queue_link_sup_sup).").await.unwrap();
    stand.settled().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_is_linked_only_where_that_is_needed_and_can_work() {
    let stand = Stand::start(lab(), Layout::SMALL, release(), [1, 1]).await.unwrap();
    let (a, b) = (&stand.a.brokers[0], &stand.b.brokers[0]);
    dead_letter_chain(a).await;
    declare(a, "todo", "classic", json!({})).await;
    bind(a, ("jobs", "topic"), "q/todo", "job.*").await;
    stand.apply(QUICK_RETURN).await.unwrap();
    let proxies = [proxy(&stand, "dc1").await, proxy(&stand, "dc2").await];

    churn(&proxies[0].address(), 200).await;
    for broker in [a, b] {
        shows(broker, "queues/%2F?disable_stats=true", |all| !all.to_string().contains("worker."))
            .await;
        assert_eq!(linked(broker).await.unwrap(), [""; 0]);
    }
    an_edges_queue_has_the_applications_policy_alone(&stand, &proxies[0]).await;
    dead_letters_all_arrive(&stand, &proxies[1]).await;
    what_crosses_keeps_its_address_and_sender(&stand, &proxies[0]).await;
    a_broker_whose_declarations_hang_is_not_healthy(&stand).await;
    assert_eq!(stand.plane.events("moved").await.unwrap(), [""; 0]);
}
