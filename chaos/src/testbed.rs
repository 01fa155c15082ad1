//! The usual set-up: clusters a and b, the pair main, the route orders, and a control plane.

use crate::{Cluster, ClusterOptions, ControlPlane, Lab, Layout, Release, USERNAME};

/// Returns a fleet file in which `clusters` are the pair `main`, with the route `orders`. `pair` has further
/// lines for the pair's table.
pub fn fleet_file(clusters: &[&Cluster], pair: &str) -> String {
    pair_file("main", clusters, "", pair)
        + "\n[[route]]\nname = \"orders\"\npairs = { main = 100 }\n"
}

fn pair_file(pair_name: &str, clusters: &[&Cluster], cluster: &str, pair: &str) -> String {
    let mut file = String::new();
    for Cluster { name, site, brokers, .. } in clusters {
        let brokers = brokers.iter().map(|broker| {
            format!(
                "    {{ amqp = {:?}, management = {:?} }},\n",
                broker.amqp(),
                broker.management()
            )
        });
        let brokers: String = brokers.collect();
        file += &format!(
            "[[cluster]]\nname = {name:?}\nkind = \"rabbitmq\"\nsite = {site:?}\nusername = {USERNAME:?}\n"
        );
        file +=
            &format!("password_env = \"RABBIT_PASSWORD\"\nbrokers = [\n{brokers}]\n{cluster}\n");
    }
    let names: Vec<&String> = clusters.iter().map(|cluster| &cluster.name).collect();
    format!("{file}[[pair]]\nname = {pair_name:?}\nclusters = {names:?}\n{pair}\n")
}

/// The clusters of a second pair, which is named `spare`.
pub struct SecondPair {
    /// The cluster in dc1.
    pub c: Cluster,
    /// The cluster in dc2.
    pub d: Cluster,
}

/// Two RabbitMQ clusters and the control plane that watches them.
///
/// Call [`Self::start`], and then [`Self::apply`] to make the clusters the pair `main`.
pub struct Testbed {
    /// The control plane.
    pub plane: ControlPlane,
    /// The cluster in dc1.
    pub a: Cluster,
    /// The cluster in dc2.
    pub b: Cluster,
    /// The lab. It is the last field, so that its folder is removed after the processes have ended.
    pub lab: Lab,
}

impl Testbed {
    /// Starts the clusters and the nodes, and applies no fleet. `brokers` has the sizes of a and b.
    pub async fn start(
        lab: Lab,
        layout: Layout,
        release: Release,
        brokers: [usize; 2],
    ) -> anyhow::Result<Self> {
        let [a, b] = brokers.map(|brokers| ClusterOptions::new(release, brokers));
        Self::start_with(lab, layout, &a, &b).await
    }

    /// Like [`Self::start`], with each cluster's own options.
    pub async fn start_with(
        lab: Lab,
        layout: Layout,
        a: &ClusterOptions,
        b: &ClusterOptions,
    ) -> anyhow::Result<Self> {
        let (a, b) = tokio::try_join!(
            Cluster::start(&lab, "a", "dc1", a),
            Cluster::start(&lab, "b", "dc2", b)
        )?;
        Ok(Self { plane: ControlPlane::start(&lab, layout).await?, a, b, lab })
    }

    /// Starts a testbed and a second pair, and applies their fleet. The pair `main` can carry 20,000 messages
    /// a second, and `spare` 10,000. The route `orders` is the vhost `shop`.
    pub async fn with_second_pair(
        lab: Lab,
        layout: Layout,
        release: Release,
    ) -> anyhow::Result<(Self, SecondPair)> {
        let one = ClusterOptions::new(release, 1);
        let (c, d) = tokio::try_join!(
            Cluster::start(&lab, "c", "dc1", &one),
            Cluster::start(&lab, "d", "dc2", &one)
        )?;
        let testbed = Self::start_with(lab, layout, &one, &one).await?;
        let pair = |name: &str, clusters: [&Cluster; 2], capacity: u32| {
            let capacity = format!("capacity = {{ messages_per_second = {capacity} }}");
            pair_file(name, &clusters, &capacity, "failback_after = \"1s\"")
        };
        let route = "[[route]]\nname = \"orders\"\nvhost = \"shop\"\npairs = { main = 100 }\n";
        let file = pair("main", [&testbed.a, &testbed.b], 20_000)
            + &pair("spare", [&c, &d], 10_000)
            + route;
        testbed.plane.ok(&["apply", "-f", &testbed.lab.write("fleet.toml", file)?]).await?;
        testbed
            .plane
            .until(&["status"], |status| [0, 1].iter().all(|i| status["pairs"][i]["ready"] == true))
            .await?;
        Ok((testbed, SecondPair { c, d }))
    }

    /// Writes the fleet file, with those settings for the pair, and returns its path.
    pub fn write_fleet(&self, pair: &str) -> anyhow::Result<String> {
        self.lab.write("fleet.toml", fleet_file(&[&self.a, &self.b], pair))
    }

    /// Applies the fleet, with `pair` as the pair's settings. Waits until the pair is settled and ready.
    pub async fn apply(&self, pair: &str) -> anyhow::Result<()> {
        self.plane.ok(&["apply", "-f", &self.write_fleet(pair)?]).await?;
        self.wait_until_settled().await?;
        self.wait_until_ready().await
    }

    /// Waits until the pair is ready to fail over.
    pub async fn wait_until_ready(&self) -> anyhow::Result<()> {
        self.plane.until(&["status"], |status| status["pairs"][0]["ready"] == true).await.map(drop)
    }

    /// Waits until both clusters are healthy, and each site publishes to its own.
    pub async fn wait_until_settled(&self) -> anyhow::Result<()> {
        for cluster in [&self.a, &self.b] {
            self.plane.wait_for_health(&cluster.name, "healthy").await?;
            self.plane.wait_for_target(&cluster.site, &cluster.name).await?;
        }
        Ok(())
    }
}
