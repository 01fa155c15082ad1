//! The proxy under a control group's memory limit, with far more traffic than fits.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use amq_protocol::protocol::{AMQPClass, basic, exchange, queue};
use anyhow::ensure;
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;
use tandem_edge::{Content, Frame};
use tandem_lab::{Alarm, Lab, Layout, Proxy, Release, Testbed};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::amqp::FrameSocket;
use super::flow::Flow;
use super::row::{millis, row};
use crate::cgroup::Cgroup;

const LIMIT_MIB: u64 = 768;
const CLIENTS: usize = 1_000;
const MESSAGE_BYTES: usize = 1 << 20;
/// The consumers share these queues, each of which gets every message.
const QUEUES: usize = 100;
const MESSAGES: usize = 30;
const TIME: Duration = Duration::from_secs(10);

fn large_message() -> Frame {
    let publish = basic::Publish { exchange: "large".into(), ..Default::default() };
    let content = Content { properties: vec![0, 0].into(), body: vec![7; MESSAGE_BYTES].into() };
    let method = AMQPClass::Basic(basic::AMQPMethod::Publish(publish));
    Frame { channel: 1, method, content: Some(content) }
}

async fn declare(socket: &mut FrameSocket) -> anyhow::Result<()> {
    let (exchange, kind) = ("large".into(), "fanout".into());
    let declare = exchange::Declare { exchange, kind, durable: true, ..Default::default() };
    socket.call(1, AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))).await?;
    for name in (0..QUEUES).map(|i| format!("large-{i}")) {
        let (queue, exchange) = (name.as_str(), "large".into());
        let declare = queue::Declare { queue: queue.into(), durable: true, ..Default::default() };
        socket.call(1, AMQPClass::Queue(queue::AMQPMethod::Declare(declare))).await?;
        let bind = queue::Bind { queue: queue.into(), exchange, ..Default::default() };
        socket.call(1, AMQPClass::Queue(queue::AMQPMethod::Bind(bind))).await?;
    }
    Ok(())
}

/// Starts a proxy in `cgroup`, from which it must find its limit by itself.
async fn start_proxy(testbed: &Testbed, cgroup: &Cgroup) -> anyhow::Result<Proxy> {
    let Testbed { lab, plane, .. } = testbed;
    let mut proxy = Proxy::start(lab, plane, lab.host(), "dc1", &[]).await?;
    let joins = cgroup.procs_files().map(|file| format!("echo $$ > {file:?}\n"));
    let script =
        format!("#!/bin/sh -e\n{}exec {:?} \"$@\"\n", String::from_iter(joins), lab.tandem);
    proxy.tandem = lab.write("in-cgroup", script)?.into();
    std::fs::set_permissions(&proxy.tandem, PermissionsExt::from_mode(0o700))?;
    proxy.restart().await?;
    Ok(proxy)
}

async fn connect_all(address: &str) -> anyhow::Result<Vec<FrameSocket>> {
    let clients = futures::stream::iter(0..CLIENTS).map(|_| FrameSocket::connect(address));
    clients.buffer_unordered(16).try_collect().await
}

/// Returns the row for the proxy's peak so far, plus what its sockets hold now. Fails if it has been killed, or was never short of memory.
async fn peak(proxy: &mut Proxy, pool: &str, name: &str) -> anyhow::Result<Value> {
    ensure!(proxy.process.is_running(), "the proxy was killed");
    let (metrics, gauge) = (
        proxy.http("/metrics").await?,
        format!("tandem_proxy_memory_used_ratio{{pool={pool:?}}} "),
    );
    let used = metrics.lines().find_map(|line| line.strip_prefix(&gauge)?.parse::<f64>().ok());
    ensure!(used >= Some(0.5), "the pool of {pool} is at {used:?}");
    let name = format!("The proxy's peak and sockets under {LIMIT_MIB} MiB: {name}");
    let total = proxy.process.take_peak_mib()? + proxy.process.socket_mib()?;
    Ok(row(&name, "MiB", Some(LIMIT_MIB as f64), vec![total]))
}

pub(super) async fn run(lab: Lab, release: Release) -> anyhow::Result<Vec<Value>> {
    let cgroup = Cgroup::new(&["memory"])?;
    cgroup.limit_memory(LIMIT_MIB << 20)?;
    let testbed = Testbed::start(lab, Layout::SMALL, release, [1, 1]).await?;
    testbed.apply("federation = \"none\"").await?;
    let mut proxy = start_proxy(&testbed, &cgroup).await?;
    let (address, mut tasks, mut all) = (proxy.address(), JoinSet::new(), Vec::new());
    let mut filler = FrameSocket::connect(&address).await?;
    declare(&mut filler).await?;

    let mut consumers = connect_all(&address).await?;
    let subscribed = futures::stream::iter(consumers.iter_mut().enumerate()).map(|(i, socket)| {
        let queue = format!("large-{}", i % QUEUES).into();
        let consume = basic::Consume { queue, ..Default::default() };
        socket.call(1, AMQPClass::Basic(basic::AMQPMethod::Consume(consume)))
    });
    subscribed.buffer_unordered(16).try_collect::<Vec<_>>().await?;
    let publishers = connect_all(&address).await?;
    for mut socket in consumers {
        tasks.spawn(async move { socket.read_slowly().await });
    }
    for _ in 0..MESSAGES {
        filler.send(&large_message()).await?;
    }
    sleep(TIME).await;
    all.push(peak(&mut proxy, "deliveries", "1,000 slow consumers").await?);
    let (light, began) =
        (Flow { queue: "light", kind: "classic", in_flight: 1, time: TIME }, Instant::now());
    light.fill(address.clone(), 100).await?;
    let time = vec![millis(began.elapsed())];
    all.push(row("Meanwhile another client logs in and sends 100 messages", "ms", None, time));

    for cluster in [&testbed.a, &testbed.b] {
        cluster.brokers[0].raise(Alarm::Memory).await?;
        testbed.plane.wait_for_health(&cluster.name, "blocked").await?;
    }
    let message = large_message();
    for (mut socket, message) in publishers.into_iter().zip(std::iter::repeat(message)) {
        tasks.spawn(async move {
            loop {
                socket.send(&message).await?;
            }
        });
    }
    sleep(TIME).await;
    all.push(peak(&mut proxy, "publishes", "and 1,000 blocked publishers").await?);
    let ended = std::iter::from_fn(|| tasks.try_join_next()).count();
    all.push(row("Clients that were disconnected", "", None, vec![ended as f64]));
    Ok(all)
}
