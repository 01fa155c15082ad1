//! With nothing broken, the proxy loses nothing and says what a broker would.

use amq_protocol::protocol::{AMQPClass, basic, connection};
use futures::StreamExt;
use lapin::BasicProperties;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::json;
use tandem_edge::Frame;
use tandem_lab::{ClusterOptions, Lab, Layout, Release, Testbed, USERNAME, WAIT_LIMIT, eventually};

use super::super::helpers::*;
use super::differential::random_methods_get_the_same_answers_as_from_a_broker;
use super::workers::*;
use super::{QUICK_RETURN, release};
use crate::raw_client::{RawClient, message, method};
use crate::support::*;

async fn a_slow_reader_without_acknowledgements_misses_nothing(pair: &ProxiedPair) {
    const COUNT: u32 = 15_000;
    pair.declare("flood", json!({})).await;
    let a = pair.brokers()[0];
    RawClient::open(&a.name()).await.fill("flood", COUNT.into(), 2_000).await;
    let (mut client, mut count) = (RawClient::open(&pair.proxies[0].address()).await, 0);
    let consume = method!(Basic basic::Consume { queue: "flood".into(), consumer_tag: "c".into(), no_ack: true });
    client.call(1, consume.clone()).await.unwrap();
    for _ in 0..1_000 {
        count += u32::from(client.next_frame().await.content.is_some());
    }
    client.send(Frame::new(1, method!(Basic basic::Cancel { consumer_tag: "c".into() }))).await;
    while client.next_frame().await.content.is_some() {
        count += 1;
        if count < 3_000 {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    }
    wait_for_depth(&[a], "flood", COUNT - count).await;

    client.call(1, consume).await.unwrap();
    let read = async {
        for read in count..COUNT {
            assert!(client.next_frame().await.content.is_some());
            if read < count + 1_000 {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
        }
    };
    tokio::join!(read, pair.reset());
}

async fn a_job_whose_result_is_refused_is_kept(pair: &ProxiedPair) {
    pair.declare("jobs", json!({})).await;
    publish(pair.brokers()[0], "", "jobs", 20).await;
    for _ in 0..20 {
        let mut client = RawClient::open(&pair.proxies[0].address()).await;
        client.call(1, method!(Basic basic::Get { queue: "jobs".into() })).await.unwrap();
        client.send(message("missing", "", vec![])).await;
        client.send(Frame::new(1, method!(Basic basic::Ack { delivery_tag: 1 }))).await;
        assert_contains(
            client.call(1, method!(Basic basic::Qos)).await.unwrap_err(),
            &["404 NOT_FOUND"],
        );
    }
    wait_for_depth(&pair.brokers(), "jobs", 20).await;
}

async fn direct_replies_outlast_a_switch_and_a_reset(pair: &ProxiedPair) {
    pair.declare("calls", json!({})).await;
    let (_asker, asker) = open(&pair.proxies[0].address()).await;
    // As RabbitMQ advises, the server consumes on one connection and publishes on another.
    let [(_reader, reader), (_writer, writer)] =
        [open(&pair.proxies[1].address()).await, open(&pair.proxies[1].address()).await];
    let (mut calls, replies) = (
        consume(&reader, "calls", true).await,
        consume(&asker, "amq.rabbitmq.reply-to", true).await,
    );
    let serve = async {
        loop {
            let address = next(&mut calls).await.properties.reply_to().clone().unwrap();
            send(&writer, "", address.as_str(), 1).await;
        }
    };
    let ask = async {
        let properties = BasicProperties::default().with_reply_to("amq.rabbitmq.reply-to".into());
        let mut pace = tokio::time::interval(std::time::Duration::from_millis(5));
        for _ in 0..1_000 {
            pace.tick().await;
            asker
                .basic_publish(
                    "".into(),
                    "calls".into(),
                    Default::default(),
                    b"",
                    properties.clone(),
                )
                .await
                .unwrap();
        }
    };
    let hear = async {
        let mut replies = replies.map(Result::unwrap);
        assert_eq!(replies.by_ref().take(300).count().await, 300);
        pair.testbed.plane.ok(&["switch", "main", "--to", "b", "--force"]).await.unwrap();
        pair.reset().await;
        replies.take(700).count().await
    };
    let all = tokio::time::timeout(WAIT_LIMIT, async { tokio::join!(ask, hear).1 });
    assert_eq!(tokio::select! { heard = all => heard.unwrap(), () = serve => 0 }, 700);
    pair.testbed.plane.ok(&["switch", "main", "--auto"]).await.unwrap();
}

async fn a_stream_goes_on_where_it_was(pair: &ProxiedPair) {
    pair.declare("log", json!({ "x-queue-type": "stream" })).await;
    let (a, (_connection, channel)) = (pair.brokers()[0], open(&pair.proxies[0].address()).await);
    publish(a, "", "log", 10).await;
    channel.basic_qos(100, Default::default()).await.unwrap();
    let mut consumers = Vec::new();
    for (start, first) in [
        (Some(AMQPValue::LongString("first".into())), 0),
        (Some(AMQPValue::LongLongInt(4)), 4),
        (None, 10),
    ] {
        let mut arguments = FieldTable::default();
        start.into_iter().for_each(|start| _ = arguments.insert("x-stream-offset".into(), start));
        let consumer =
            channel.basic_consume("log".into(), "".into(), Default::default(), arguments);
        consumers.push((consumer.await.unwrap(), first));
    }
    for end in [20, 30] {
        tokio::join!(publish(a, "", "log", 10), pair.reset());
        for (consumer, first) in &mut consumers {
            for offset in std::mem::replace(first, end)..end {
                let headers = next(consumer).await.properties.headers().clone().unwrap();
                assert_eq!(headers.inner()["x-stream-offset"], AMQPValue::LongLongInt(offset));
            }
        }
    }
}

async fn one_channel_has_more_consumers_than_a_broker_has_channels(pair: &ProxiedPair) {
    pair.declare("crowded", json!({})).await;
    let ((connection, channel), mut consumers) =
        (open(&pair.proxies[0].address()).await, Vec::new());
    assert_eq!(connection.configuration().channel_max(), 128);
    for _ in 0..200 {
        consumers.push(consume(&channel, "crowded", true).await);
    }
    for broker in pair.brokers() {
        publish(broker, "", "crowded", 200).await;
    }
    let all = futures::stream::select_all(consumers).map(Result::unwrap).take(400).count();
    assert_eq!(tokio::time::timeout(WAIT_LIMIT, all).await.unwrap(), 400);
}

/// Logs in, sends `bytes`, and then makes a request. Returns the answer, or the reply code of the close.
async fn answer_to(address: &str, bytes: &[u8]) -> String {
    let mut client = RawClient::open(address).await;
    client.write(bytes).await;
    let answer = client.call(1, method!(Basic basic::Qos)).await;
    answer.map_or_else(|refusal| refusal[..3].to_owned(), |answer| format!("{answer:?}"))
}

async fn a_client_hears_what_a_broker_tells_it(pair: &ProxiedPair) {
    let (mut told, broker) = (Vec::new(), pair.brokers()[0].name());
    for address in [broker, pair.proxies[0].address()] {
        let mut client = RawClient::connect(&address).await;
        let server = client.greet().await;
        let mut login = connection::StartOk {
            mechanism: "PLAIN".into(),
            response: format!("\0{USERNAME}\0wrong").into(),
            ..Default::default()
        };
        login.client_properties.insert("capabilities".into(), tandem_relay::capabilities());
        let refusal =
            client.call(0, AMQPClass::Connection(connection::AMQPMethod::StartOk(login))).await;
        let prefetch_size =
            answer_to(&address, b"\x01\0\x01\0\0\0\x0b\0\x3c\0\x0a\0\0\0\x01\0\0\0\xce").await;
        let publish = b"\x01\0\x01\0\0\0\x09\0\x3c\0\x28\0\0\0\0\0\xce\x02\0\x01\0\0\0\x0e\0\x3d\0\0\0\0\0\0\0\0\0\0\0\0\xce";
        let wrong_class = answer_to(&address, publish).await;
        let mut client = RawClient::open(&address).await;
        let secret = client
            .call(0, method!(Connection connection::UpdateSecret { new_secret: "new".into() }))
            .await;
        let transient =
            client.call(1, method!(Queue queue::Declare { queue: "transient".into() })).await;
        assert_eq!(transient.is_err(), release() == Release::V4_2Strict);
        let product = ["product", "version"].map(|name| server.inner()[name].clone());
        told.push(format!(
            "{product:?} {refusal:?} {prefetch_size} {wrong_class} {secret:?} {transient:?}"
        ));
    }
    assert_eq!(told[0], told[1]);
    assert_contains(&told[0], &["RabbitMQ", "403 ACCESS_REFUSED", " 540 505 "]);
}

async fn a_get_is_not_limited_by_a_channels_prefetch(pair: &ProxiedPair) {
    let mut client = RawClient::open(&pair.proxies[0].address()).await;
    client.call(1, method!(Basic basic::Qos { prefetch_count: 1, global: true })).await.unwrap();
    client.call(1, method!(Basic basic::Get { queue: "jobs".into() })).await.unwrap();
    client.call(1, method!(Basic basic::Consume { queue: "jobs".into() })).await.unwrap();
    assert!(matches!(client.next().await, AMQPClass::Basic(basic::AMQPMethod::Deliver(_))));
}

async fn a_stall_costs_an_exclusive_queue_nothing_and_holds_up_a_purge(pair: &mut ProxiedPair) {
    let (_connection, channel) = open(&pair.proxies[0].address()).await;
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    channel.queue_declare("own".into(), exclusive, Default::default()).await.unwrap();
    publish(pair.brokers()[0], "", "own", 50).await;
    wait_for_depth(&pair.brokers(), "jobs", 20).await;
    pair.testbed.a.brokers[0].process().unwrap().freeze();
    let mut purge = std::pin::pin!(channel.queue_purge("jobs".into(), Default::default()));
    tokio::select! {
        biased;
        answer = &mut purge => panic!("a has not done it, and yet: {answer:?}"),
        seen = pair.testbed.plane.wait_for_health("a", "down") => drop(seen.unwrap()),
    }
    pair.testbed.a.brokers[0].process().unwrap().thaw();
    assert_eq!(purge.await.unwrap(), 20);
    pair.reset().await;
    let is_whole = async || {
        let count = channel
            .queue_declare("own".into(), exclusive, Default::default())
            .await?
            .message_count();
        anyhow::ensure!(count == 50, "it holds {count}");
        Ok(())
    };
    eventually("the queue has its messages", is_whole).await.unwrap();
}

/// This pair has no sync, so b never gets the binding.
async fn a_binding_that_only_a_frozen_cluster_has_keeps_its_messages(pair: &mut ProxiedPair) {
    pair.testbed.wait_until_settled().await.unwrap();
    let (_connection, channel) = open(&pair.proxies[0].address()).await;
    send(&channel, "amq.topic", "nobody", 1).await;
    put(pair.brokers()[0], "queues/%2F/late", json!({ "durable": true })).await;
    let bind = json!({ "routing_key": "late" });
    pair.brokers()[0].api("POST", "bindings/%2F/e/amq.direct/q/late", bind).await.unwrap();
    pair.testbed.a.brokers[0].process().unwrap().freeze();
    let (_connection, late) = open(&pair.proxies[0].address()).await;
    let thaw = async {
        pair.testbed.plane.wait_for_target("dc1", "b").await.unwrap();
        // These match no queue on either cluster, and wait for nothing.
        send(&channel, "amq.topic", "nobody", 100).await;
        pair.testbed.a.brokers[0].process().unwrap().thaw();
    };
    tokio::join!(send(&late, "amq.direct", "late", 100), thaw);
    wait_for_depth(&pair.brokers()[..1], "late", 100).await;
}

async fn set_up(lab: Lab) -> ProxiedPair {
    let options =
        ClusterOptions { settings: "channel_max = 128", ..ClusterOptions::new(release(), 1) };
    let testbed = Testbed::start_with(lab, Layout::SMALL, &options, &options).await.unwrap();
    // A pass would copy what the direct client declares.
    testbed.apply(&format!("{QUICK_RETURN}\nsync = \"off\"\nfederation = \"none\"")).await.unwrap();
    ProxiedPair::start(testbed).await
}

scenes! {
    mod like_one_broker;
    set_up: set_up;
    random_methods_get_the_same_answers_as_from_a_broker;
    a_client_hears_what_a_broker_tells_it;
    a_slow_reader_without_acknowledgements_misses_nothing;
    a_job_whose_result_is_refused_is_kept;
    a_get_is_not_limited_by_a_channels_prefetch after a_job_whose_result_is_refused_is_kept;
    workers_that_come_for_one_job_get_every_job;
    slow_workers_are_not_timed_out;
    of_two_consumers_that_start_together_one_is_active;
    a_standby_gets_nothing_while_the_active_consumer_reads_both_clusters;
    a_direct_consumer_and_an_edges_consumer_are_not_both_active;
    a_stream_goes_on_where_it_was;
    one_channel_has_more_consumers_than_a_broker_has_channels;
    direct_replies_outlast_a_switch_and_a_reset;
    a_stall_costs_an_exclusive_queue_nothing_and_holds_up_a_purge
        after a_job_whose_result_is_refused_is_kept;
    a_binding_that_only_a_frozen_cluster_has_keeps_its_messages;
}
