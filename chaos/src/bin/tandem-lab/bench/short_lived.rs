//! A client that connects, declares a queue, publishes once and closes, while the sites are far apart.

use std::path::Path;
use std::time::{Duration, Instant};

use amq_protocol::protocol::{AMQPClass, basic, confirm, connection, queue};
use anyhow::{Context, ensure};
use serde_json::Value;
use tandem_edge::{Content, Frame};
use tandem_lab::network::SlowLink;
use tandem_lab::{Lab, Layout, Proxy, Release, Testbed};

use super::amqp::FrameSocket;
use super::generate;
use super::row::{Goal, Rounds, millis, quantile};

const ROUND_TRIP: Duration = Duration::from_millis(30);
const CLIENTS: usize = 100;

/// Returns the milliseconds that one client takes.
async fn visit(address: &str) -> anyhow::Result<f64> {
    let began = Instant::now();
    let mut socket = FrameSocket::connect(address).await?;
    let declare = queue::Declare { queue: "jobs".into(), durable: true, ..Default::default() };
    socket.call(1, AMQPClass::Queue(queue::AMQPMethod::Declare(declare))).await?;
    socket.call(1, AMQPClass::Confirm(confirm::AMQPMethod::Select(Default::default()))).await?;
    let publish = basic::Publish { routing_key: "jobs".into(), ..Default::default() };
    let content = Content { properties: vec![0, 0].into(), body: vec![7; 1024].into() };
    let method = AMQPClass::Basic(basic::AMQPMethod::Publish(publish));
    socket.put(&Frame { channel: 1, method, content: Some(content) })?;
    let answer = socket.next().await?.method;
    ensure!(matches!(answer, AMQPClass::Basic(basic::AMQPMethod::Ack(_))), "it got {answer:?}");
    socket
        .call(0, AMQPClass::Connection(connection::AMQPMethod::Close(Default::default())))
        .await?;
    Ok(millis(began.elapsed()))
}

/// Returns how many TCP connections the proxy's host has opened. A broker drops lines of its log under load.
fn connections_opened(proxy: &Proxy) -> anyhow::Result<usize> {
    let counters = std::fs::read_to_string(format!("/proc/{}/net/snmp", proxy.process.id()))?;
    let mut lines =
        counters.lines().filter(|line| line.starts_with("Tcp:")).map(|it| it.split(' '));
    let (names, values) = lines.next().zip(lines.next()).context("there are no TCP counters")?;
    let opens = names.zip(values).find(|(name, _)| *name == "ActiveOpens");
    Ok(opens.context("there is no count of opened connections")?.1.parse()?)
}

pub(super) async fn run(tandem: &Path, release: Release, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let testbed = Testbed::start(Lab::isolated(tandem)?, Layout::SMALL, release, [1, 1]).await?;
    testbed.apply("").await?;
    let Testbed { lab, plane, a, b } = &testbed;
    let proxy = Proxy::start(lab, plane, lab.host(), "dc1", &[]).await?;
    let (generator, addresses) = (proxy.host.runtime()?, [proxy.address(), a.brokers[0].name()]);
    let sites = [vec![proxy.host.ip, a.brokers[0].host.ip], vec![b.brokers[0].host.ip]];
    let _link = SlowLink::start(lab, &sites, ROUND_TRIP).await?;
    let measured = Rounds::interleave(rounds, async |side| {
        let (address, before) = (addresses[side].clone(), connections_opened(&proxy)?);
        let visits = async move {
            let mut times = Vec::new();
            for _ in 0..CLIENTS {
                times.push(visit(&address).await?);
            }
            Ok(times)
        };
        let mut times = generate(&generator, visits).await?;
        // The clients run on the proxy's host, so their own connections to it are counted too.
        let logins = connections_opened(&proxy)? - before - if side == 0 { CLIENTS } else { 0 };
        let [median, slowest] = [0.5, 1.0].map(|share| quantile(&mut times, share));
        Ok([median, slowest, logins as f64 / CLIENTS as f64])
    });
    Ok(measured.await?.rows([
        ("Connect, declare, publish, close, p50; directly", "ms", Goal::RatioAtMost(1.5)),
        ("The slowest of 100 such clients; directly", "ms", Goal::None),
        ("Broker logins for each; directly", "logins", Goal::AtMost(1.0)),
    ]))
}
