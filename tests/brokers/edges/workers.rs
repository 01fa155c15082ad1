//! Consumers with a backlog on both clusters, whatever their kind.

use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use lapin::options::{BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Channel, Connection, Consumer};
use serde_json::json;
use tandem_lab::{WAIT_LIMIT, eventually};

use super::super::helpers::*;

async fn worker(address: &str, queue: &str, prefetch: u16) -> (Connection, Consumer) {
    let (connection, channel) = open(address).await;
    channel.basic_qos(prefetch, Default::default()).await.unwrap();
    (connection, consume(&channel, queue, false).await)
}

/// Publishes `count` messages on each of `clusters`. Each body has its cluster's index and its own number.
async fn fill(pair: &ProxiedPair, queue: &str, clusters: &[u8], count: u8) {
    for &at in clusters {
        let (_connection, channel) = open(&pair.brokers()[usize::from(at)].name()).await;
        for number in 0..count {
            let (body, properties) = ([at, number], BasicProperties::default());
            let sent = channel.basic_publish(
                "".into(),
                queue.into(),
                Default::default(),
                &body,
                properties,
            );
            assert!(sent.await.unwrap().await.unwrap().is_ack());
        }
    }
}

/// Consumes `count` jobs, taking `time` for each. Each must be a first delivery, and the next in its
/// cluster's order.
async fn work(
    mut jobs: impl futures::Stream<Item = lapin::Result<lapin::message::Delivery>> + Unpin,
    what: &str,
    count: usize,
    time: Duration,
) {
    let mut due = [0, 0];
    for _ in 0..count {
        let job = tokio::time::timeout(WAIT_LIMIT, jobs.next()).await.expect(what).expect(what);
        let job = job.expect(what);
        let due = &mut due[usize::from(job.data[0])];
        assert_eq!((job.data[1], job.redelivered), (*due, false), "{what}");
        *due += 1;
        tokio::time::sleep(time).await;
        job.ack(Default::default()).await.expect(what);
    }
}

pub(super) async fn workers_that_come_for_one_job_get_every_job(pair: &ProxiedPair) {
    for (queue, is_single, exclusive, count) in
        [("limited", false, false, 40), ("one", true, false, 8), ("sole", false, true, 8)]
    {
        let arguments = json!({
            "x-queue-type": "quorum", "x-delivery-limit": 3, "x-single-active-consumer": is_single,
        });
        pair.declare(queue, arguments).await;
        fill(pair, queue, &[0, 1], count).await;
        for left in (0..u32::from(count) * 2).rev() {
            let (connection, channel) = open(&pair.proxies[0].address()).await;
            channel.basic_qos(1, Default::default()).await.unwrap();
            let options = BasicConsumeOptions { exclusive, ..Default::default() };
            let consumer =
                channel.basic_consume(queue.into(), "".into(), options, Default::default());
            let mut consumer = consumer.await.unwrap();
            let job = next(&mut consumer).await;
            assert!(!job.redelivered, "{queue}");
            // No other job waits in the edge, where the broker's consumer timeout would apply to it.
            if left % 10 == 0 {
                wait_for_depth(&pair.brokers(), queue, left).await;
            }
            channel.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
            job.ack(Default::default()).await.unwrap();
            connection.close(200, "".into()).await.unwrap();
        }
    }
}

async fn set_consumer_timeout(pair: &ProxiedPair, timeout_ms: u32, tick_ms: u32) {
    let set = format!(
        "application:set_env([{{rabbit, [{{consumer_timeout, {timeout_ms}}}, \
         {{channel_tick_interval, {tick_ms}}}]}}])."
    );
    for outcome in join_all(pair.brokers().map(|broker| broker.eval(&set))).await {
        outcome.unwrap();
    }
}

/// Runs a consumer that takes 6 s for each job. Words in the queue's name choose the kind of queue and
/// consumer.
async fn slow_worker(pair: &ProxiedPair, queue: &str) {
    let (_connection, channel) = open(&pair.proxies[0].address()).await;
    let (is_global, other) = (queue.contains("global"), format!("{queue}-2"));
    let mut arguments = lapin::types::FieldTable::default();
    arguments.insert("x-single-active-consumer".into(), queue.contains("single").into());
    if queue.contains("quorum") {
        arguments
            .insert("x-queue-type".into(), lapin::types::AMQPValue::LongString("quorum".into()));
    }
    let (auto_delete, exclusive) = (queue.contains("auto-delete"), queue.contains("exclusive"));
    let queues = if is_global { vec![queue, &other] } else { vec![queue] };
    channel.basic_qos(1, BasicQosOptions { global: is_global }).await.unwrap();
    for (at, name) in (0..).zip(&queues) {
        let options = QueueDeclareOptions { durable: true, auto_delete, ..Default::default() };
        channel.queue_declare((*name).into(), options, arguments.clone()).await.unwrap();
        fill(pair, name, &if is_global { vec![at] } else { vec![0, 1] }, 2).await;
    }
    let mut consumers = Vec::new();
    for name in queues {
        let options = BasicConsumeOptions { exclusive, ..Default::default() };
        let consumer = channel.basic_consume(name.into(), "".into(), options, Default::default());
        consumers.push(consumer.await.unwrap());
    }
    work(futures::stream::select_all(consumers), queue, 4, Duration::from_secs(6)).await;
    channel.basic_qos(1, Default::default()).await.expect(queue);
}

pub(super) async fn slow_workers_are_not_timed_out(pair: &ProxiedPair) {
    set_consumer_timeout(pair, 8_000, 250).await;
    let mut queues = vec!["slow", "slow-quorum", "slow-auto-delete", "slow-exclusive"];
    queues.extend(["slow-exclusive-quorum", "slow-single", "slow-single-quorum"]);
    // That release denies a global prefetch.
    queues.extend((super::release() != tandem_lab::Release::V4_2Strict).then_some("slow-global"));
    let too_slow = async {
        pair.declare("too-slow", json!({})).await;
        fill(pair, "too-slow", &[1], 1).await;
        let (_connection, mut jobs) = worker(&pair.proxies[0].address(), "too-slow", 1).await;
        let _job = next(&mut jobs).await;
        let end = tokio::time::timeout(WAIT_LIMIT, jobs.next()).await.unwrap();
        assert!(format!("{end:?}").contains("timed out"), "{end:?}");
    };
    tokio::join!(join_all(queues.into_iter().map(|queue| slow_worker(pair, queue))), too_slow);
    set_consumer_timeout(pair, 1_800_000, 60_000).await;
}

pub(super) async fn of_two_consumers_that_start_together_one_is_active(pair: &ProxiedPair) {
    for (round, kind) in ["classic", "quorum", "exclusive"].repeat(2).into_iter().enumerate() {
        let (queue, exclusive) = (format!("single-{round}"), kind == "exclusive");
        let arguments = json!({ "x-queue-type": kind, "x-single-active-consumer": true });
        pair.declare(&queue, if exclusive { json!({}) } else { arguments }).await;
        let [one, other] =
            [open(&pair.proxies[0].address()).await, open(&pair.proxies[1].address()).await];
        let options = BasicConsumeOptions { no_ack: true, exclusive, ..Default::default() };
        let start = async |channel: &Channel| {
            channel
                .basic_consume(queue.as_str().into(), "".into(), options, Default::default())
                .await
                .ok()
        };
        let started = <[_; 2]>::from(tokio::join!(start(&one.1), start(&other.1)));
        let replicas =
            started.into_iter().enumerate().filter_map(|(i, it)| Some(it?.map(move |_| i)));
        let mut deliveries = futures::stream::select_all(replicas);
        assert_eq!(deliveries.len(), if exclusive { 1 } else { 2 });
        let mut readers = async || {
            for broker in pair.brokers() {
                publish(broker, "", &queue, 5).await;
            }
            let mut all: Vec<usize> =
                tokio::time::timeout(WAIT_LIMIT, deliveries.by_ref().take(10).collect())
                    .await
                    .unwrap();
            all.dedup();
            all
        };
        let [active] = readers().await[..] else { panic!("both are active on a {kind} queue") };
        if !exclusive {
            [&one, &other][active].0.close(200, "".into()).await.unwrap();
            assert_eq!(readers().await, [1 - active]);
        }
    }
}

async fn declare_single_active(pair: &ProxiedPair, queue: &str) {
    pair.declare(queue, json!({ "x-queue-type": "quorum", "x-single-active-consumer": true }))
        .await;
}

pub(super) async fn a_standby_gets_nothing_while_the_active_consumer_reads_both_clusters(
    pair: &ProxiedPair,
) {
    declare_single_active(pair, "turns").await;
    fill(pair, "turns", &[0, 1], 100).await;
    let (_active, jobs) = worker(&pair.proxies[1].address(), "turns", 5).await;
    let (_standby, mut stolen) = worker(&pair.proxies[0].address(), "turns", 5).await;
    tokio::select! {
        () = work(jobs, "turns", 200, Duration::from_millis(25)) => {}
        job = stolen.next() => panic!("the standby got {job:?}"),
    }
}

pub(super) async fn a_direct_consumer_and_an_edges_consumer_are_not_both_active(
    pair: &ProxiedPair,
) {
    declare_single_active(pair, "mixed").await;
    fill(pair, "mixed", &[0], 1).await;
    let (_connection, mut jobs) = worker(&pair.proxies[0].address(), "mixed", 1).await;
    let job = next(&mut jobs).await;
    // The edge's consumer is busy with a's message, so the direct one is b's first.
    let (direct, _jobs) = worker(&pair.brokers()[1].name(), "mixed", 1).await;
    let has_stood_by = async || {
        let queues = pair.brokers()[0].get("queues/%2F?columns=name&disable_stats=true").await?;
        anyhow::ensure!(!queues.to_string().contains("tandem.gen-lock-"), "it has its lock");
        Ok(())
    };
    eventually("the edge's consumer stands by", has_stood_by).await.unwrap();
    job.ack(Default::default()).await.unwrap();
    fill(pair, "mixed", &[0], 2).await;
    wait_for_depth(&pair.brokers(), "mixed", 2).await;
    direct.close(200, "".into()).await.unwrap();
    work(jobs, "mixed", 2, Duration::ZERO).await;
}
