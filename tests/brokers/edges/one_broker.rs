//! Whichever site a message is published in, it reaches the consumers in either.

use futures::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Consumer};
use serde_json::Value;
use tandem_lab::{WAIT_LIMIT, connect, eventually};

use super::ProxiedPair;

async fn publish(
    channel: &Channel,
    exchange: &str,
    key: &str,
    body: &str,
    properties: BasicProperties,
) {
    let sent = channel.basic_publish(
        exchange.into(),
        key.into(),
        Default::default(),
        body.as_bytes(),
        properties,
    );
    assert!(sent.await.unwrap().await.unwrap().is_ack());
}

async fn consume(channel: &Channel, queue: &str, no_ack: bool) -> Consumer {
    let options = BasicConsumeOptions { no_ack, ..Default::default() };
    channel.basic_consume(queue.into(), "".into(), options, Default::default()).await.unwrap()
}

async fn next(consumer: &mut Consumer) -> Delivery {
    tokio::time::timeout(WAIT_LIMIT, consumer.next()).await.unwrap().unwrap().unwrap()
}

/// A message that a link has moved would arrive late, and without its exchange.
pub(super) async fn a_consumer_of_a_quorum_queue_wakes_no_link(pair: &ProxiedPair) {
    let (testbed, proxy) = (&pair.testbed, &pair.proxies[0]);
    let (_one, channel) = connect(&proxy.amqp(), "calm", "quorum").await.unwrap();
    let bind = channel.queue_bind(
        "calm".into(),
        "amq.direct".into(),
        "calm".into(),
        Default::default(),
        Default::default(),
    );
    bind.await.unwrap();
    // A direct consumer on b gives the queue a link, which outlasts that consumer.
    let (direct, far) = connect(&testbed.b.brokers[0].amqp(), "calm", "quorum").await.unwrap();
    let _reader = consume(&far, "calm", true).await;
    eventually("the queue has its link", async || {
        let links = testbed.b.brokers[0].api("GET", "federation-links", Value::Null).await?;
        let runs = |link: &Value| link["queue"] == "calm" && link["status"] == "running";
        anyhow::ensure!(links.as_array().is_some_and(|all| all.iter().any(runs)), "{links}");
        Ok(())
    })
    .await
    .unwrap();
    direct.close(200, "".into()).await.unwrap();
    let mut consumer = consume(&channel, "calm", true).await;
    for number in 0..100 {
        publish(&channel, "amq.direct", "calm", &number.to_string(), Default::default()).await;
        assert_eq!(next(&mut consumer).await.exchange.as_str(), "amq.direct", "message {number}");
    }
    // An edge hides that a message crossed a link, so only the brokers can show that none did.
    for cluster in [&testbed.a, &testbed.b] {
        let consumers = cluster.brokers[0].ctl(&["list_consumers"]).await.unwrap();
        assert!(!consumers.contains("federation-link"), "{consumers}");
    }
    channel.queue_delete("calm".into(), Default::default()).await.unwrap();
}

pub(super) async fn a_work_queue_spans_both_sites(pair: &ProxiedPair) {
    let proxies = &pair.proxies;
    let (_one, dc1) = connect(&proxies[0].amqp(), "work", "classic").await.unwrap();
    let (_two, dc2) = connect(&proxies[1].amqp(), "work", "classic").await.unwrap();
    for (channel, site) in [(&dc1, "dc1"), (&dc2, "dc2")] {
        for number in 0..10 {
            publish(channel, "", "work", &format!("{site} {number}"), Default::default()).await;
        }
    }

    // dc1's copy of this queue is empty, and must not go while dc2's is not.
    let (_three, careful) = connect(&proxies[0].amqp(), "kept", "classic").await.unwrap();
    publish(&dc2, "", "kept", "waiting", Default::default()).await;
    let if_empty = lapin::options::QueueDeleteOptions { if_empty: true, ..Default::default() };
    let refusal = careful.queue_delete("kept".into(), if_empty).await.unwrap_err();
    assert!(refusal.to_string().contains("not empty"), "{refusal}");
    publish(&dc1, "", "kept", "taken", Default::default()).await;
    assert_eq!(dc1.queue_purge("kept".into(), Default::default()).await.unwrap(), 2);
    dc1.queue_delete("kept".into(), if_empty).await.unwrap();

    // Both clusters have more than the prefetch, and the client sees no more than it in all.
    dc1.basic_qos(3, Default::default()).await.unwrap();
    let mut near = consume(&dc1, "work", false).await;
    let mut held = std::collections::VecDeque::new();
    let mut seen = std::collections::BTreeSet::new();
    while seen.len() < 20 {
        let delivery = next(&mut near).await;
        assert!(seen.insert(delivery.data.clone()));
        held.push_back(delivery);
        if held.len() == 3 {
            dc1.basic_qos(3, Default::default()).await.unwrap();
            assert!(futures::poll!(near.next()).is_pending(), "a fourth was delivered");
            held.pop_front().unwrap().ack(Default::default()).await.unwrap();
        }
    }
    held.back().unwrap().ack(lapin::options::BasicAckOptions { multiple: true }).await.unwrap();

    // With consumers that keep up in both sites, messages stay at home.
    dc2.basic_qos(3, Default::default()).await.unwrap();
    let mut far = consume(&dc2, "work", false).await;
    let mut at_home = 0;
    for (channel, site) in [(&dc1, "dc1"), (&dc2, "dc2")].repeat(50) {
        publish(channel, "", "work", site, Default::default()).await;
        let (delivery, consumed_in) = tokio::select! {
            delivery = next(&mut near) => (delivery, "dc1"),
            delivery = next(&mut far) => (delivery, "dc2"),
        };
        assert_eq!(delivery.data, site.as_bytes());
        delivery.ack(Default::default()).await.unwrap();
        at_home += usize::from(site == consumed_in);
    }
    assert!(at_home >= 95, "{at_home} of 100 were consumed in their own site");
}

pub(super) async fn fan_out_and_replies_cross_sites(pair: &ProxiedPair) {
    let proxies = &pair.proxies;
    let mut sites = Vec::new();
    for proxy in proxies {
        let (connection, channel) = connect(&proxy.amqp(), "requests", "classic").await.unwrap();
        let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
        let queue = channel.queue_declare("".into(), exclusive, Default::default()).await.unwrap();
        let bind = channel.queue_bind(
            queue.name().clone(),
            "amq.fanout".into(),
            "".into(),
            Default::default(),
            Default::default(),
        );
        bind.await.unwrap();
        let consumer = consume(&channel, queue.name().as_str(), true).await;
        sites.push((connection, channel, consumer));
    }
    for (from, news) in [(0, "from dc1"), (1, "from dc2"), (0, "the last")] {
        publish(&sites[from].1, "amq.fanout", "", news, Default::default()).await;
        for (.., consumer) in &mut sites {
            assert_eq!(next(consumer).await.data, news.as_bytes());
        }
    }

    let (asker, server) = (&sites[0].1, &sites[1].1);
    let mut requests = consume(server, "requests", true).await;
    let mut replies = consume(asker, "amq.rabbitmq.reply-to", true).await;
    for question in ["first", "second"] {
        let properties = BasicProperties::default().with_reply_to("amq.rabbitmq.reply-to".into());
        publish(asker, "", "requests", question, properties).await;
        let address = next(&mut requests).await.properties.reply_to().clone().unwrap();
        publish(server, "", address.as_str(), question, Default::default()).await;
        assert_eq!(next(&mut replies).await.data, question.as_bytes());
    }

    drop((requests, replies));
    for (connection, ..) in sites {
        connection.close(200, "done".into()).await.unwrap();
    }
    let is_empty = async || {
        let all = proxies[0].connections().await?;
        anyhow::ensure!(all.is_empty(), "it lists {all:?}");
        Ok(())
    };
    eventually("the proxy has let its clients go", is_empty).await.unwrap();
}
