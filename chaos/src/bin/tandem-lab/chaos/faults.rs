//! The faults. Each is made, checked while it lasts, and ended.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tandem_lab::network::{self, system};
use tandem_lab::{Alarm, Cluster, Host, Node, Stand, Traffic, eventually};

/// How long a partition is left in place, to show that nothing flaps.
pub(super) const HOLD: Duration = Duration::from_secs(6);
const ROUND_TRIP: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, clap::ValueEnum)]
pub(super) enum Fault {
    LeaderKilled,
    LeaderFrozen,
    Dc1Lost,
    Dc2Lost,
    FullPartition,
    PartialPartition,
    OneWayPartition,
    FlappingLink,
    AlarmDuringPartition,
    FullDisk,
    WipedNode,
    EverythingKilled,
    FollowedNodesIsolated,
    SlowLink,
    BrokerCutOff,
    BrokerCutOffMirrored,
    BrokerCutOffClassic,
    BrokersDisagree,
    SplitUnderAutoheal,
    SplitUnderIgnore,
    ActiveSiteIsolated,
    LeaderChangeUnderLease,
}

/// A stand with an application in each site.
pub(super) struct Scene<'a> {
    pub(super) stand: &'a mut Stand,
    pub(super) hosts: &'a [Host; 2],
    pub(super) traffic: &'a [Traffic; 2],
    /// Where each site publishes when all is well.
    pub(super) homes: [&'static str; 2],
    /// Confirmed messages that were out of reach while a fault lasted.
    pub(super) stranded: u64,
    /// What was measured.
    pub(super) notes: Vec<String>,
}

impl Scene<'_> {
    pub(super) async fn suffer(&mut self, fault: Fault) -> anyhow::Result<()> {
        let [dc1, dc2, dc3] = ["dc1", "dc2", "dc3"].map(|site| self.addresses(site));
        match fault {
            Fault::LeaderKilled | Fault::LeaderFrozen => {
                self.lose_leader(fault == Fault::LeaderFrozen).await?
            }
            Fault::Dc1Lost => self.lose_site(0).await?,
            Fault::Dc2Lost => self.lose_site(1).await?,
            Fault::FullPartition => {
                self.partition(|| network::cut(&dc1, &[dc2, dc3].concat())).await?
            }
            Fault::PartialPartition => self.partition(|| network::cut(&dc1, &dc2)).await?,
            Fault::OneWayPartition => self.partition(|| network::cut_one_way(&dc2, &dc1)).await?,
            Fault::FlappingLink => self.flap(&dc1, &[dc2, dc3].concat()).await?,
            Fault::AlarmDuringPartition => self.alarm_without_quorum().await?,
            Fault::FullDisk => self.fill_disk().await?,
            Fault::WipedNode => self.wipe().await?,
            Fault::EverythingKilled => self.kill_everything().await?,
            Fault::FollowedNodesIsolated => self.isolate_followed_nodes().await?,
            Fault::SlowLink => self.slow_link().await?,
            Fault::BrokerCutOff | Fault::BrokerCutOffMirrored | Fault::BrokerCutOffClassic => {
                self.cut_off_broker().await?
            }
            Fault::BrokersDisagree => self.disagree_on_members().await?,
            Fault::SplitUnderAutoheal => self.split_under("autoheal").await?,
            Fault::SplitUnderIgnore => self.split_under("ignore").await?,
            Fault::ActiveSiteIsolated => self.isolate_active_site().await?,
            Fault::LeaderChangeUnderLease => self.change_leader_under_lease().await?,
        }
        self.whole().await
    }

    /// Notes how long something took, against its goal. A busy machine breaks no promise.
    pub(super) fn timed(&mut self, what: &str, began: Instant, goal_seconds: u64) {
        let took = began.elapsed();
        let verdict = if took.as_secs() < goal_seconds { "met" } else { "MISSED" };
        self.notes.push(format!("{what} in {took:.1?} (goal {goal_seconds}s: {verdict})"));
    }

    pub(super) fn addresses(&self, site: &str) -> Vec<Ipv4Addr> {
        let nodes =
            self.stand.plane.nodes.iter().filter(|node| node.site == site).map(|node| node.host.ip);
        let brokers = [&self.stand.a, &self.stand.b]
            .into_iter()
            .filter(|cluster| cluster.site == site)
            .flat_map(|cluster| &cluster.brokers);
        let application = ["dc1", "dc2"]
            .into_iter()
            .zip(self.hosts)
            .filter(|(name, _)| *name == site)
            .map(|(_, host)| host.ip);
        nodes.chain(brokers.map(|broker| broker.host.ip)).chain(application).collect()
    }

    pub(super) async fn flows(&self, clusters: [&str; 2]) -> anyhow::Result<()> {
        tokio::try_join!(
            self.traffic[0].flows_to(clusters[0]),
            self.traffic[1].flows_to(clusters[1])
        )
        .map(drop)
    }

    /// Waits until every node has a quorum and each site is back on its own cluster.
    async fn whole(&self) -> anyhow::Result<()> {
        for node in &self.stand.plane.nodes {
            self.has_quorum(node, true).await?;
        }
        for (cluster, site, home) in [("a", "dc1", self.homes[0]), ("b", "dc2", self.homes[1])] {
            self.stand.plane.sees(cluster, "healthy").await?;
            self.stand.plane.publishes_to(site, home).await?;
        }
        self.stand.ready().await?;
        self.flows(self.homes).await
    }

    async fn has_quorum(&self, node: &Node, quorum: bool) -> anyhow::Result<()> {
        self.stand
            .plane
            .until(&["status", "--endpoint", &node.address()], |status| status["quorum"] == quorum)
            .await
            .map(drop)
    }

    pub(super) async fn change_commits(&self) -> anyhow::Result<()> {
        eventually("a change commits", async || {
            self.stand.plane.ok(&["route", "set", "canary", "--pair", "main"]).await.map(drop)
        })
        .await
    }

    /// Runs `during`, and fails if either site published anywhere but to its own cluster meanwhile.
    async fn unmoved(
        &mut self,
        during: impl AsyncFnOnce(&mut Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let abroad =
            |scene: &Self| [scene.traffic[0].confirmed_by("b"), scene.traffic[1].confirmed_by("a")];
        let before = abroad(self);
        during(self).await?;
        self.whole().await?;
        ensure!(abroad(self) == before, "traffic moved, though each site's own cluster was well");
        Ok(())
    }

    async fn lose_leader(&mut self, freeze: bool) -> anyhow::Result<()> {
        self.unmoved(async |scene| {
            let leader = scene.stand.plane.leader().await?;
            let process = scene.stand.plane.node(&leader)?.process()?;
            if freeze {
                process.freeze()
            } else {
                process.kill()
            }
            scene.change_commits().await?;
            scene.flows(["a", "b"]).await?;
            let node = scene.stand.plane.node(&leader)?;
            if freeze { node.process().map(tandem_lab::Process::thaw) } else { node.start().await }
        })
        .await
    }

    /// The site's nodes and brokers die. Its application lives on, and must find the other cluster.
    async fn lose_site(&mut self, which: usize) -> anyhow::Result<()> {
        let (site, other) = [("dc1", "b"), ("dc2", "a")][which];
        let (traffic, own) = (&self.traffic[which], self.homes[which]);
        traffic.set_consuming(false);
        traffic.until("there is a backlog", |ledger| ledger.waiting_on(own) > 50).await?;
        let began = Instant::now();
        self.kill_site(site)?;
        traffic.set_consuming(true);
        self.flows([other, other]).await?;
        self.stranded += traffic.waiting_on(own);
        self.notes.push(format!("moved in {:.1?}", began.elapsed()));
        let plane = &self.stand.plane;
        if plane.nodes.iter().any(|node| node.site == "dc3") {
            self.change_commits().await?;
        } else {
            let began = Instant::now();
            let refusal = plane.refused(&["freeze"]).await?;
            ensure!(refusal.contains("no quorum"), "the refusal was: {refusal}");
            self.timed("a change refused", began, 2);
            self.stand
                .plane
                .until(&["events"], |events| events.to_string().contains("outside the log"))
                .await?;
        }
        self.start_site(site).await?;
        let is_recorded = |event: &serde_json::Value| {
            event["sequence"] != 0 && event["kind"] == "moved" && event["site"] == site
        };
        self.stand
            .plane
            .until(&["events", "-n", "200"], |all| {
                all["events"].as_array().is_some_and(|all| all.iter().any(is_recorded))
            })
            .await
            .map(drop)
    }

    fn site(
        &mut self,
        site: &'static str,
    ) -> (impl Iterator<Item = &mut Node>, Option<&mut Cluster>) {
        let Stand { plane, a, b, .. } = &mut *self.stand;
        (
            plane.nodes.iter_mut().filter(move |node| node.site == site),
            [a, b].into_iter().find(|cluster| cluster.site == site),
        )
    }

    fn kill_site(&mut self, site: &'static str) -> anyhow::Result<()> {
        let (nodes, cluster) = self.site(site);
        let brokers = cluster
            .into_iter()
            .flat_map(|cluster| &mut cluster.brokers)
            .map(|broker| broker.process());
        nodes
            .map(Node::process)
            .chain(brokers)
            .try_for_each(|process| process.map(tandem_lab::Process::kill))
    }

    async fn start_site(&mut self, site: &'static str) -> anyhow::Result<()> {
        let (nodes, cluster) = self.site(site);
        futures::future::try_join_all(
            cluster
                .into_iter()
                .flat_map(|cluster| &mut cluster.brokers)
                .map(|broker| broker.start()),
        )
        .await?;
        futures::future::try_join_all(nodes.map(Node::start)).await.map(drop)
    }

    async fn partition(&mut self, cut: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        self.unmoved(async |scene| {
            cut()?;
            let plane = &scene.stand.plane;
            plane
                .until(&["status"], |status| {
                    status["quorum"] == true
                        && status["nodes"].to_string().contains(r#""reachable":false"#)
                })
                .await?;
            scene.change_commits().await?;
            tokio::time::sleep(HOLD / 2).await;
            let leader = plane.leader().await?;
            for _ in 0..20 {
                tokio::time::sleep(HOLD / 20).await;
                let now = plane.json(&["status"]).await?;
                ensure!(now["leader"] == *leader, "the leader did not stay in place");
            }
            for (site, own) in [("dc1", "a"), ("dc2", "b")] {
                let node = plane
                    .nodes
                    .iter()
                    .find(|node| node.site == site)
                    .context("a site has no node")?;
                let directions = plane
                    .json(&[
                        "route",
                        "get",
                        "orders",
                        "--site",
                        site,
                        "--endpoint",
                        &node.address(),
                    ])
                    .await?;
                let only_own = directions["consume"]
                    .as_array()
                    .is_some_and(|all| all.len() == 1 && all[0]["cluster"] == own);
                ensure!(
                    only_own && directions["fallback"][0].is_null(),
                    "{site} is sent across the cut: {directions}"
                );
            }
            scene.flows(["a", "b"]).await?;
            network::heal()
        })
        .await
    }

    async fn flap(&mut self, some: &[Ipv4Addr], others: &[Ipv4Addr]) -> anyhow::Result<()> {
        self.unmoved(async |_| {
            for millis in [300, 2_500, 800, 4_000, 1_500] {
                network::cut(some, others)?;
                tokio::time::sleep(Duration::from_millis(millis)).await;
                network::heal()?;
                tokio::time::sleep(Duration::from_millis(700)).await;
            }
            Ok(())
        })
        .await
    }

    /// dc1's nodes are cut off from the other nodes, and its application from those too.
    async fn alarm_without_quorum(&mut self) -> anyhow::Result<()> {
        let plane = &self.stand.plane;
        let others: Vec<Ipv4Addr> =
            plane.nodes.iter().filter(|node| node.site != "dc1").map(|node| node.host.ip).collect();
        network::cut(&self.addresses("dc1"), &others)?;
        self.has_quorum(&plane.nodes[0], false).await?;
        self.stand.a.brokers[0].raise(Alarm::Memory).await?;
        self.flows(["b", "b"]).await?;
        network::heal()?;
        self.stand.a.brokers[0].clear(Alarm::Memory).await
    }

    /// A node whose disk is full stops, and goes on where it was once there is room.
    async fn fill_disk(&mut self) -> anyhow::Result<()> {
        self.unmoved(async |scene| {
            let leader = scene.stand.plane.leader().await?;
            let node = scene.stand.plane.node(&leader)?;
            let (data, aside) = (
                node.dir.join("data").display().to_string(),
                node.dir.join("aside").display().to_string(),
            );
            node.process()?.terminate().await?;
            system(&format!("mv {data} {aside}"))?;
            system(&format!("mount --mkdir -t tmpfs -o size=32m disk {data}"))?;
            system(&format!("cp -aT {aside} {data}"))?;
            node.start().await?;
            ensure!(
                std::fs::write(format!("{data}/filler"), vec![1; 32 << 20]).is_err(),
                "the disk did not fill"
            );
            ensure!(!node.process()?.ended().await?.success(), "the node did not report a failure");
            scene.change_commits().await?;

            for command in [
                format!("rm -r {data}/filler {aside}"),
                format!("cp -aT {data} {aside}"),
                format!("umount {data}"),
                format!("mv -T {aside} {data}"),
            ] {
                system(&command)?;
            }
            scene.stand.plane.node(&leader)?.start().await
        })
        .await
    }

    async fn wipe(&mut self) -> anyhow::Result<()> {
        self.unmoved(async |scene| {
            let plane = &mut scene.stand.plane;
            let leader = plane.leader().await?;
            let node = plane.node(&leader)?;
            node.process()?.kill();
            std::fs::remove_dir_all(node.dir.join("data"))?;
            ensure!(node.start().await.is_err(), "a wiped node was let back in");
            eventually("the node is replaced", async || {
                plane.ok(&["node", "replace", &leader]).await
            })
            .await?;
            plane.node(&leader)?.start().await?;
            plane
                .until(&["status"], |status| !status["nodes"].to_string().contains("learner"))
                .await
                .map(drop)
        })
        .await
    }

    async fn kill_everything(&mut self) -> anyhow::Result<()> {
        let sites = ["dc1", "dc2", "dc3"];
        sites.into_iter().try_for_each(|site| self.kill_site(site))?;
        for site in sites {
            self.start_site(site).await?;
        }
        Ok(())
    }

    /// The nodes that dc1's application follows fall silent, and a change is made meanwhile.
    async fn isolate_followed_nodes(&mut self) -> anyhow::Result<()> {
        let plane = &self.stand.plane;
        let nodes = plane.nodes.iter().filter(|node| node.site == "dc1");
        let followed: Vec<Ipv4Addr> = nodes.map(|node| node.host.ip).collect();
        let all = ["dc1", "dc2", "dc3"].map(|site| self.addresses(site)).concat();
        network::cut(&followed, &all)?;
        let switch = ["switch", "main", "--to", "b"];
        eventually("a switch is taken", async || plane.ok(&switch).await).await?;
        self.flows(["b", "b"]).await?;
        network::heal()?;
        eventually("it is ended", async || plane.ok(&["switch", "main", "--auto"]).await).await?;
        Ok(())
    }

    /// Delay moves nothing, and a failover works across it.
    async fn slow_link(&mut self) -> anyhow::Result<()> {
        let sites = ["dc1", "dc2", "dc3"].map(|site| self.addresses(site));
        let _link = network::SlowLink::start(&self.stand.lab, &sites, ROUND_TRIP).await?;
        let far = self.stand.b.brokers[0].name();
        let connect = self.hosts[0].runtime()?.spawn(async {
            let began = Instant::now();
            tokio::net::TcpStream::connect(far).await.map(|_| began.elapsed())
        });
        let measured = connect.await??;
        ensure!(measured >= ROUND_TRIP * 9 / 10, "the link is not slow: {measured:?}");
        self.notes.push(format!("round trip {measured:.0?}"));
        self.lose_leader(false).await?;
        self.unmoved(async |_| {
            tokio::time::sleep(HOLD).await;
            Ok(())
        })
        .await?;
        self.stand.a.brokers[0].raise(Alarm::Memory).await?;
        self.flows(["b", "b"]).await?;
        self.stand.a.brokers[0].clear(Alarm::Memory).await?;
        self.whole().await
    }
}
