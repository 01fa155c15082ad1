//! What protected queues cost, and how fast they are recovered.

mod soak;

use std::path::Path;
use std::time::{Duration, Instant};

use amq_protocol::protocol::{AMQPClass, queue};
use anyhow::bail;
use serde_json::Value;
pub(super) use soak::run as soak;
use tandem_lab::network::SlowLink;
use tandem_lab::{Lab, Layout, Proxy, Release, Testbed};
use tokio::runtime::Handle;

use super::amqp::FrameSocket;
use super::flow::Flow;
use super::generate;
use super::row::{Goal, Rounds, millis, quantile, row, versus};

/// Links are off, since they would carry messages between the brokers that are measured.
const UNPROTECTED: &str =
    "federation = \"none\"\nfailback_after = \"1s\"\nrecover_after = \"never\"";
const ROUND_TRIP: Duration = Duration::from_millis(30);
const BACKLOG: u32 = 100_000;
const ORDERS: Flow =
    Flow { queue: "orders", kind: "quorum", in_flight: 500, time: Duration::from_secs(3) };
const PLAIN: Flow = Flow { queue: "plain", ..ORDERS };

struct Bench {
    generator: Handle,
    proxy: Proxy,
    testbed: Testbed,
}

async fn protect(testbed: &Testbed) -> anyhow::Result<()> {
    testbed.apply(&format!("{UNPROTECTED}\nprotect = [{{ queues = \"^orders\" }}]")).await?;
    testbed.plane.wait_for_copies("a", ORDERS.queue, 0).await?;
    testbed.wait_until_ready().await
}

impl Bench {
    async fn start(lab: Lab, release: Release, kind: &str) -> anyhow::Result<Self> {
        let testbed = Testbed::start(lab, Layout::SMALL, release, [1, 1]).await?;
        for flow in [ORDERS, PLAIN] {
            testbed.a.brokers[0].declare_bound(flow.queue, kind).await?;
        }
        protect(&testbed).await?;
        let proxy =
            Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), "dc1", &[]).await?;
        Ok(Self { generator: proxy.host.runtime()?, proxy, testbed })
    }

    fn brokers(&self) -> [String; 2] {
        [&self.testbed.a, &self.testbed.b].map(|it| it.brokers[0].name())
    }

    async fn rate(&self, flow: Flow, address: String) -> anyhow::Result<f64> {
        let (times, time) = generate(&self.generator, flow.run(address)).await?;
        Ok(times.len() as f64 / time.as_secs_f64())
    }

    async fn median_confirm(&self, flow: Flow, address: String) -> anyhow::Result<f64> {
        let (mut times, _) =
            generate(&self.generator, Flow { in_flight: 1, ..flow }.run(address)).await?;
        Ok(quantile(&mut times, 0.5))
    }

    async fn rates(&self, rounds: u8) -> anyhow::Result<Vec<Value>> {
        let synced = Rounds::interleave(rounds, async |side| {
            self.testbed.plane.wait_for_copies("a", ORDERS.queue, 0).await?;
            if side == 0 {
                return Ok([self.rate(ORDERS, self.proxy.address()).await?]);
            }
            let [a, b] = self.brokers().map(|address| self.rate(PLAIN, address));
            tokio::try_join!(a, b).map(|(a, b)| [a.min(b)])
        });
        let mut rows = synced.await?.rows([(
            "Sync copies: messages; each sent to both brokers directly",
            "/s",
            Goal::RatioAtLeast(0.8),
        )]);
        let others = Rounds::interleave(rounds, async |side| {
            if side == 0 {
                protect(&self.testbed).await?;
            } else {
                self.testbed.apply(UNPROTECTED).await?;
                self.testbed
                    .plane
                    .wait_for_backlog("a", |it| !it.to_string().contains("\"copies\""))
                    .await?;
            }
            Ok([self.rate(PLAIN, self.proxy.address()).await?])
        });
        rows.extend(others.await?.rows([(
            "An unprotected queue: messages; with no queue protected",
            "/s",
            Goal::RatioAtLeast(0.95),
        )]));
        protect(&self.testbed).await.map(|()| rows)
    }

    async fn confirms(&self, rounds: u8) -> anyhow::Result<Vec<Value>> {
        let (Testbed { lab, a, b, .. }, [_, far]) = (&self.testbed, self.brokers());
        let sites = [vec![self.proxy.host.ip, a.brokers[0].host.ip], vec![b.brokers[0].host.ip]];
        let _link = SlowLink::start(lab, &sites, ROUND_TRIP).await?;
        let times = Rounds::interleave(rounds, async |side| {
            let near = self.median_confirm([ORDERS, PLAIN][side], self.proxy.address()).await?;
            Ok([near
                + if side == 0 { 0.0 } else { self.median_confirm(PLAIN, far.clone()).await? }])
        });
        Ok(times.await?.rows([(
            "Sync copies, 30 ms apart: p50 to the confirm; one plain and one far",
            "ms",
            Goal::RatioAtMost(1.0),
        )]))
    }

    /// Returns the time until the first message can be read, the rate of the recovery, and b's own rate.
    async fn recovery(&mut self) -> anyhow::Result<[f64; 3]> {
        let ([_, b], began) = (self.brokers(), Instant::now());
        generate(&self.generator, PLAIN.fill(b.clone(), BACKLOG)).await?;
        let own = f64::from(BACKLOG) / began.elapsed().as_secs_f64();
        let mut socket = FrameSocket::connect(&b).await?;
        let purge = |name: &str| {
            AMQPClass::Queue(queue::AMQPMethod::Purge(queue::Purge {
                queue: name.into(),
                nowait: false,
            }))
        };
        socket.call(1, purge(PLAIN.queue)).await?;
        generate(&self.generator, ORDERS.fill(self.proxy.address(), BACKLOG)).await?;
        self.testbed.plane.wait_for_copies("a", ORDERS.queue, BACKLOG.into()).await?;

        self.testbed.a.brokers[0].process()?.kill();
        self.testbed.plane.wait_for_health("a", "down").await?;
        let (began, mut first) = (Instant::now(), None);
        self.testbed.plane.ok(&["backlog", "recover", "a", "--yes", "--no-wait"]).await?;
        let count =
            queue::Declare { queue: ORDERS.queue.into(), passive: true, ..Default::default() };
        tandem_lab::eventually("all are recovered", async || {
            let answer =
                socket.call(1, AMQPClass::Queue(queue::AMQPMethod::Declare(count.clone()))).await?;
            let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(it)) = answer.method else {
                bail!("it has no count")
            };
            first = first.or((it.message_count > 0).then(|| began.elapsed()));
            anyhow::ensure!(it.message_count == BACKLOG, "it holds {}", it.message_count);
            Ok(())
        })
        .await?;
        let rate = f64::from(BACKLOG) / began.elapsed().as_secs_f64();

        self.testbed.a.brokers[0].start().await?;
        self.testbed.plane.wait_for_recovery("a", "done").await?;
        self.testbed.wait_until_settled().await?;
        FrameSocket::connect(&self.proxy.address()).await?.call(1, purge(ORDERS.queue)).await?;
        self.testbed.plane.wait_for_copies("b", ORDERS.queue, 0).await?;
        Ok([first.map_or(f64::NAN, millis), rate, own])
    }
}

pub(super) async fn run(tandem: &Path, release: Release, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let mut bench = Bench::start(Lab::isolated(tandem)?, release, ORDERS.kind).await?;
    let mut rows = [bench.confirms(rounds).await?, bench.rates(rounds).await?].concat();
    let mut samples: [Vec<f64>; 3] = Default::default();
    for _ in 0..rounds {
        let round = bench.recovery().await.inspect_err(|_| bench.testbed.lab.keep())?;
        samples.iter_mut().zip(round).for_each(|(all, sample)| all.push(sample));
    }
    let [first, rate, own] = samples;
    rows.push(row(
        "Recovery of 100,000 messages: until the first can be read",
        "ms",
        Some(2_000.0),
        first,
    ));
    rows.push(versus(
        "Recovery of 100,000 messages: all; the broker's own publish rate",
        "/s",
        Goal::RatioAtLeast(0.5),
        [rate, own],
    ));
    Ok(rows)
}
