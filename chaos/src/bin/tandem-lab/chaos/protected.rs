//! A site is lost while a protected queue has a backlog there, with 30 ms between the sites.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tandem_lab::network::{self, SlowLink};
use tandem_lab::{Lab, Layout, Orders, Proxy, Release, Testbed, Worker};

use super::QUICK_RETURN;
use super::faults::ROUND_TRIP;

const QUEUE: &str = "orders";
const SITES: [&str; 3] = ["dc1", "dc2", "dc3"];
const BACKLOG: u64 = 2_000;
/// How long dc1's consumer works on each message, so that it falls behind.
const WORK: Duration = Duration::from_millis(2);
/// A length limit on b stops a recovery here, so that a fault comes in the middle of it.
const HALFWAY: u64 = 500;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Disaster {
    Dc1Destroyed,
    LeaderDiesInRecovery,
    ReturnInRecovery,
    ReturnThenDc2Destroyed,
    ReturnWiped,
    Dc1CutOff,
}

struct Sites {
    proxies: [Proxy; 2],
    orders: Orders,
    testbed: Testbed,
}

impl Sites {
    async fn start(lab: Lab, release: Release, disaster: Disaster) -> anyhow::Result<Self> {
        let recover_after = if disaster == Disaster::ReturnWiped { "1h" } else { "2s" };
        // A quorum queue counts no messages just after a restart. Its recovery then goes on to the end.
        let kind = if disaster == Disaster::ReturnInRecovery { "classic" } else { "quorum" };
        let testbed = Testbed::start(lab, Layout::SMALL, release, [1, 1]).await?;
        testbed.a.brokers[0].declare_bound(QUEUE, kind).await?;
        let rules =
            format!("protect = [{{ queues = \"^{QUEUE}\" }}]\nrecover_after = {recover_after:?}");
        testbed.apply(&format!("{QUICK_RETURN}\n{rules}")).await?;
        testbed.plane.wait_for_copies("a", QUEUE, 0).await?;
        testbed.wait_until_ready().await?;
        let start = async |site| {
            Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), site, &[]).await
        };
        Ok(Self {
            proxies: [start("dc1").await?, start("dc2").await?],
            orders: Orders::new(QUEUE),
            testbed,
        })
    }

    fn addresses(&self) -> [Vec<Ipv4Addr>; 3] {
        let mut all = SITES.map(|site| {
            Vec::from_iter(
                self.testbed.plane.nodes.iter().filter(|it| it.site == site).map(|it| it.host.ip),
            )
        });
        for ((site, cluster), proxy) in
            all.iter_mut().zip([&self.testbed.a, &self.testbed.b]).zip(&self.proxies)
        {
            site.extend([cluster.brokers[0].host.ip, proxy.host.ip]);
        }
        all
    }

    fn consume(&self, site: usize, work: Duration) -> anyhow::Result<Worker> {
        Ok(self.orders.consume(
            &self.proxies[site].host.runtime()?,
            &self.proxies[site].url(),
            work,
        ))
    }

    /// Kills all that runs in the site, and wipes its broker unless it `keeps_disks`.
    fn kill(&mut self, site: usize, keeps_disks: bool) -> anyhow::Result<()> {
        let Testbed { a, b, plane, .. } = &mut self.testbed;
        let broker = if site == 0 { &mut a.brokers[0] } else { &mut b.brokers[0] };
        self.proxies[site].process.kill();
        plane.nodes[site].process()?.kill();
        broker.process()?.kill();
        if keeps_disks { Ok(()) } else { broker.wipe() }
    }

    async fn start_dc1(&mut self) -> anyhow::Result<()> {
        let Testbed { a, plane, .. } = &mut self.testbed;
        tokio::try_join!(a.brokers[0].start(), plane.nodes[0].start())?;
        self.proxies[0].restart().await
    }

    /// Lets a recovery get halfway, runs `fault`, and lets it go on.
    async fn halfway(
        &mut self,
        fault: impl AsyncFnOnce(&mut Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        const PATH: &str = "policies/%2F/halfway";
        let definition = json!({ "max-length": HALFWAY, "overflow": "reject-publish" });
        self.testbed.b.brokers[0]
            .api("PUT", PATH, json!({ "pattern": QUEUE, "definition": definition }))
            .await?;
        let is_waiting = |it: &Value| it["recovery"]["detail"].to_string().contains("length limit");
        self.testbed.plane.wait_for_backlog("a", is_waiting).await?;
        fault(self).await?;
        self.testbed.b.brokers[0].api("DELETE", PATH, Value::Null).await.map(drop)
    }

    /// Makes the disaster happen. Returns the site whose consumer is to read what is left, and the clusters that live.
    async fn suffer(
        &mut self,
        disaster: Disaster,
    ) -> anyhow::Result<(usize, &'static [&'static str])> {
        match disaster {
            Disaster::Dc1Destroyed => self.kill(0, false)?,
            Disaster::LeaderDiesInRecovery => {
                self.kill(0, false)?;
                // One of them is the leader, and one does the work.
                self.halfway(async |this| {
                    let nodes = &mut this.testbed.plane.nodes[1..];
                    nodes
                        .iter_mut()
                        .try_for_each(|it| it.process().map(tandem_lab::Process::kill))?;
                    futures::future::try_join_all(nodes.iter_mut().map(tandem_lab::Node::start))
                        .await
                        .map(drop)
                })
                .await?;
            }
            Disaster::ReturnInRecovery => {
                self.kill(0, true)?;
                self.halfway(async |this| {
                    this.start_dc1().await?;
                    this.testbed.plane.wait_for_recovery("a", "done").await.map(drop)
                })
                .await?;
                return Ok((1, &["a", "b"]));
            }
            Disaster::ReturnThenDc2Destroyed => {
                self.kill(0, true)?;
                self.testbed.plane.wait_for_recovery("a", "recovered").await?;
                self.start_dc1().await?;
                self.testbed.plane.wait_for_recovery("a", "done").await?;
                self.kill(1, false)?;
                return Ok((0, &["a"]));
            }
            Disaster::ReturnWiped => {
                self.kill(0, false)?;
                self.start_dc1().await?;
                self.testbed.plane.wait_for_recovery("a", "done").await?;
                return Ok((1, &["a", "b"]));
            }
            Disaster::Dc1CutOff => {
                let [dc1, dc2, dc3] = self.addresses();
                network::cut(&dc1, &[dc2, dc3].concat())?;
                // The command may ask dc1's node, which knows nothing of the recovery.
                let status = [
                    "backlog",
                    "status",
                    "a",
                    "--endpoint",
                    &self.testbed.plane.nodes[1].address(),
                ];
                self.testbed
                    .plane
                    .until(&status, |it| it["clusters"][0]["recovery"]["state"] == "recovered")
                    .await?;
                network::heal()?;
                self.testbed.plane.wait_for_recovery("a", "done").await?;
                return Ok((1, &["a", "b"]));
            }
        }
        Ok((1, &["b"]))
    }

    async fn run(&mut self, disaster: Disaster) -> anyhow::Result<Value> {
        let _link = SlowLink::start(&self.testbed.lab, &self.addresses(), ROUND_TRIP).await?;
        let publisher =
            self.orders.publish(&self.proxies[0].host.runtime()?, &self.proxies[0].url(), u64::MAX);
        let _consumer = self.consume(0, WORK)?;
        self.orders
            .until("there is a backlog", |counts| {
                counts.lost >= BACKLOG && counts.confirmed > counts.lost
            })
            .await?;
        ensure!(!publisher.is_finished(), "the publisher saw an error: {:?}", publisher.await);
        let publisher = Some(publisher).filter(|_| disaster != Disaster::Dc1CutOff);

        let last_second = Instant::now() - Duration::from_secs(1);
        let (site, live) = self.suffer(disaster).await?;
        let (acks, _consumer) =
            (self.orders.acks_since(last_second), self.consume(site, Duration::ZERO)?);
        drop(publisher);
        self.orders.until("all is consumed", |counts| counts.lost == 0).await?;
        for cluster in live {
            self.testbed.plane.wait_for_backlog(cluster, |it| it["messages"] == 0).await?;
        }

        let counts = self.orders.counts();
        let recovery = self.testbed.plane.wait_for_backlog("a", |_| true).await?["recovery"].take();
        let [recovered, repeated] = ["recovered", "repeated"]
            .map(|key| recovery[key].as_u64().context("there is no recovery"));
        let (recovered, repeated, in_flight) = (recovered?, repeated?, u64::from(Orders::WINDOW));
        let most = in_flight + if disaster == Disaster::Dc1CutOff { repeated } else { acks };
        ensure!(
            counts.duplicated <= most,
            "{} messages came twice, and at most {most} should",
            counts.duplicated
        );
        let notes =
            format!("{recovered} recovered, {repeated} counted as repeats, at most {most} may be");
        Ok(
            json!({ "confirmed": counts.confirmed, "lost": counts.lost, "duplicated": counts.duplicated, "notes": notes }),
        )
    }
}

pub(super) async fn run(lab: Lab, release: Release, disaster: Disaster) -> anyhow::Result<Value> {
    let mut sites = Sites::start(lab, release, disaster).await?;
    let result = sites.run(disaster).await;
    network::heal()?;
    result.inspect_err(|_| sites.testbed.lab.keep())
}
