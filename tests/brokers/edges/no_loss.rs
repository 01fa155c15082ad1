//! With nothing broken, the proxy loses nothing and says what a broker would.

use amq_protocol::protocol::{AMQPClass, basic, connection};
use futures::StreamExt;
use lapin::BasicProperties;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};
use tandem_edge::Frame;
use tandem_lab::{
    Broker, ClusterOptions, Layout, PATIENCE, Proxy, Release, Stand, USERNAME, eventually,
};

use super::super::tools::*;
use super::{QUICK_RETURN, differential, proxy, release, workers};
use crate::support::*;
use crate::wire::{Wire, message, method};

pub(super) struct Pair {
    pub(super) stand: Stand,
    pub(super) proxies: [Proxy; 2],
}

impl Pair {
    pub(super) fn brokers(&self) -> [&Broker; 2] {
        [&self.stand.a.brokers[0], &self.stand.b.brokers[0]]
    }

    /// On both clusters, and not through an edge, so that no edge has seen its declaration.
    pub(super) async fn declare(&self, queue: &str, arguments: Value) {
        for broker in self.brokers() {
            put(
                broker,
                &format!("queues/%2F/{queue}"),
                json!({ "durable": true, "arguments": arguments }),
            )
            .await;
        }
    }

    pub(super) async fn reset(&self) {
        self.stand.plane.ok(&["reset", "--route", "orders"]).await.unwrap();
    }
}

async fn a_slow_reader_without_acknowledgements_misses_nothing(pair: &Pair) {
    const COUNT: u32 = 15_000;
    pair.declare("flood", json!({})).await;
    let a = pair.brokers()[0];
    Wire::open(&a.name()).await.fill("flood", COUNT.into(), 2_000).await;
    let (mut wire, mut count) = (Wire::open(&pair.proxies[0].address()).await, 0);
    let consume = method!(Basic basic::Consume { queue: "flood".into(), consumer_tag: "c".into(), no_ack: true });
    wire.call(1, consume.clone()).await.unwrap();
    for _ in 0..1_000 {
        count += u32::from(wire.next_frame().await.content.is_some());
    }
    wire.send(Frame::new(1, method!(Basic basic::Cancel { consumer_tag: "c".into() }))).await;
    while wire.next_frame().await.content.is_some() {
        count += 1;
        if count < 3_000 {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    }
    holds(&[a], "flood", COUNT - count).await;

    wire.call(1, consume).await.unwrap();
    let read = async {
        for read in count..COUNT {
            assert!(wire.next_frame().await.content.is_some());
            if read < count + 1_000 {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
        }
    };
    tokio::join!(read, pair.reset());
}

async fn a_job_whose_result_is_refused_is_kept(pair: &Pair) {
    pair.declare("jobs", json!({})).await;
    publish(pair.brokers()[0], "", "jobs", 20).await;
    for _ in 0..20 {
        let mut wire = Wire::open(&pair.proxies[0].address()).await;
        wire.call(1, method!(Basic basic::Get { queue: "jobs".into() })).await.unwrap();
        wire.send(message("missing", "", vec![])).await;
        wire.send(Frame::new(1, method!(Basic basic::Ack { delivery_tag: 1 }))).await;
        assert_has(wire.call(1, method!(Basic basic::Qos)).await.unwrap_err(), &["404 NOT_FOUND"]);
    }
    holds(&pair.brokers(), "jobs", 20).await;
}

async fn direct_replies_outlast_a_switch_and_a_reset(pair: &Pair) {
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
        pair.stand.plane.ok(&["switch", "main", "--to", "b", "--force"]).await.unwrap();
        pair.reset().await;
        replies.take(700).count().await
    };
    let all = tokio::time::timeout(PATIENCE, async { tokio::join!(ask, hear).1 });
    assert_eq!(tokio::select! { heard = all => heard.unwrap(), () = serve => 0 }, 700);
    pair.stand.plane.ok(&["switch", "main", "--auto"]).await.unwrap();
}

async fn a_stream_goes_on_where_it_was(pair: &Pair) {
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

async fn one_channel_has_more_consumers_than_a_broker_has_channels(pair: &Pair) {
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
    assert_eq!(tokio::time::timeout(PATIENCE, all).await.unwrap(), 400);
}

/// What a client is told when it has sent `bytes` after its login, and has then asked for something.
async fn answer_to(address: &str, bytes: &[u8]) -> String {
    let mut wire = Wire::open(address).await;
    wire.write(bytes).await;
    let answer = wire.call(1, method!(Basic basic::Qos)).await;
    answer.map_or_else(|refusal| refusal[..3].to_owned(), |answer| format!("{answer:?}"))
}

async fn a_client_hears_what_a_broker_tells_it(pair: &Pair) {
    let (mut told, broker) = (Vec::new(), pair.brokers()[0].name());
    for address in [broker, pair.proxies[0].address()] {
        let mut wire = Wire::dial(&address).await;
        let server = wire.greet().await;
        let mut login = connection::StartOk {
            mechanism: "PLAIN".into(),
            response: format!("\0{USERNAME}\0wrong").into(),
            ..Default::default()
        };
        login.client_properties.insert("capabilities".into(), tandem_relay::capabilities());
        let refusal =
            wire.call(0, AMQPClass::Connection(connection::AMQPMethod::StartOk(login))).await;
        let prefetch_size =
            answer_to(&address, b"\x01\0\x01\0\0\0\x0b\0\x3c\0\x0a\0\0\0\x01\0\0\0\xce").await;
        let publish = b"\x01\0\x01\0\0\0\x09\0\x3c\0\x28\0\0\0\0\0\xce\x02\0\x01\0\0\0\x0e\0\x3d\0\0\0\0\0\0\0\0\0\0\0\0\xce";
        let wrong_class = answer_to(&address, publish).await;
        let mut wire = Wire::open(&address).await;
        let secret = wire
            .call(0, method!(Connection connection::UpdateSecret { new_secret: "new".into() }))
            .await;
        let transient =
            wire.call(1, method!(Queue queue::Declare { queue: "transient".into() })).await;
        assert_eq!(transient.is_err(), release() == Release::V4_2Strict);
        let product = ["product", "version"].map(|name| server.inner()[name].clone());
        told.push(format!(
            "{product:?} {refusal:?} {prefetch_size} {wrong_class} {secret:?} {transient:?}"
        ));
    }
    assert_eq!(told[0], told[1]);
    assert_has(&told[0], &["RabbitMQ", "403 ACCESS_REFUSED", " 540 505 "]);
}

async fn a_get_is_not_limited_by_a_channels_prefetch(pair: &Pair) {
    let mut wire = Wire::open(&pair.proxies[0].address()).await;
    wire.call(1, method!(Basic basic::Qos { prefetch_count: 1, global: true })).await.unwrap();
    wire.call(1, method!(Basic basic::Get { queue: "jobs".into() })).await.unwrap();
    wire.call(1, method!(Basic basic::Consume { queue: "jobs".into() })).await.unwrap();
    assert!(matches!(wire.next().await, AMQPClass::Basic(basic::AMQPMethod::Deliver(_))));
}

async fn a_stall_costs_an_exclusive_queue_nothing_and_holds_up_a_purge(pair: &mut Pair) {
    let (_connection, channel) = open(&pair.proxies[0].address()).await;
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    channel.queue_declare("own".into(), exclusive, Default::default()).await.unwrap();
    publish(pair.brokers()[0], "", "own", 50).await;
    holds(&pair.brokers(), "jobs", 20).await;
    pair.stand.a.brokers[0].process().unwrap().freeze();
    let mut purge = std::pin::pin!(channel.queue_purge("jobs".into(), Default::default()));
    tokio::select! {
        biased;
        answer = &mut purge => panic!("a has not done it, and yet: {answer:?}"),
        seen = pair.stand.plane.sees("a", "down") => drop(seen.unwrap()),
    }
    pair.stand.a.brokers[0].process().unwrap().thaw();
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
async fn a_binding_that_only_a_frozen_cluster_has_keeps_its_messages(pair: &mut Pair) {
    let (_connection, channel) = open(&pair.proxies[0].address()).await;
    send(&channel, "amq.topic", "nobody", 1).await;
    put(pair.brokers()[0], "queues/%2F/late", json!({ "durable": true })).await;
    let bind = json!({ "routing_key": "late" });
    pair.brokers()[0].api("POST", "bindings/%2F/e/amq.direct/q/late", bind).await.unwrap();
    pair.stand.a.brokers[0].process().unwrap().freeze();
    let (_connection, late) = open(&pair.proxies[0].address()).await;
    let thaw = async {
        pair.stand.plane.publishes_to("dc1", "b").await.unwrap();
        // These match no queue on either cluster, and wait for nothing.
        send(&channel, "amq.topic", "nobody", 100).await;
        pair.stand.a.brokers[0].process().unwrap().thaw();
    };
    tokio::join!(send(&late, "amq.direct", "late", 100), thaw);
    holds(&pair.brokers()[..1], "late", 100).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_nothing_broken_a_client_gets_what_one_broker_gives() {
    let options =
        ClusterOptions { settings: "channel_max = 128", ..ClusterOptions::new(release(), 1) };
    let stand = Stand::start_with(lab(), Layout::SMALL, &options, &options).await.unwrap();
    // A pass would copy what the direct client declares.
    stand.apply(&format!("{QUICK_RETURN}\nsync = \"off\"\nfederation = \"none\"")).await.unwrap();
    let proxies = [proxy(&stand, "dc1", &[]).await, proxy(&stand, "dc2", &[]).await];
    differential::a_client_sees_what_a_broker_shows_it(&stand, &proxies[0]).await;
    let mut pair = Pair { stand, proxies };
    a_client_hears_what_a_broker_tells_it(&pair).await;
    a_slow_reader_without_acknowledgements_misses_nothing(&pair).await;
    a_job_whose_result_is_refused_is_kept(&pair).await;
    a_get_is_not_limited_by_a_channels_prefetch(&pair).await;
    workers::that_come_for_one_job_get_every_job(&pair).await;
    workers::that_are_slow_are_not_timed_out(&pair).await;
    workers::of_two_that_start_together_one_is_active(&pair).await;
    workers::a_standby_gets_nothing_while_the_active_one_takes_turns(&pair).await;
    workers::a_direct_client_is_not_active_beside_an_edges(&pair).await;
    a_stream_goes_on_where_it_was(&pair).await;
    one_channel_has_more_consumers_than_a_broker_has_channels(&pair).await;
    direct_replies_outlast_a_switch_and_a_reset(&pair).await;
    a_stall_costs_an_exclusive_queue_nothing_and_holds_up_a_purge(&mut pair).await;
    pair.stand.settled().await.unwrap();
    a_binding_that_only_a_frozen_cluster_has_keeps_its_messages(&mut pair).await;
}
