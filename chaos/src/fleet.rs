//! The usual set-up: clusters a and b, the pair main, the route orders, and a control plane.

use crate::{Cluster, ClusterOptions, Lab, Layout, Plane, Release, USERNAME};

/// A fleet file for `clusters`, as the pair `main` with the route `orders`. `pair` adds settings.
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

/// A second pair, `spare`.
pub struct Spare {
    /// The cluster in dc1.
    pub c: Cluster,
    /// The cluster in dc2.
    pub d: Cluster,
}

/// Two clusters and the control plane that watches them.
pub struct Stand {
    /// The control plane.
    pub plane: Plane,
    /// The cluster in dc1.
    pub a: Cluster,
    /// The cluster in dc2.
    pub b: Cluster,
    /// Last, so that its folder goes after the processes.
    pub lab: Lab,
}

impl Stand {
    /// Starts it all, with that many brokers in a and b. It applies no fleet.
    pub async fn start(
        lab: Lab,
        layout: Layout,
        release: Release,
        brokers: [usize; 2],
    ) -> anyhow::Result<Self> {
        let [a, b] = brokers.map(|brokers| ClusterOptions::new(release, brokers));
        Self::start_with(lab, layout, &a, &b).await
    }

    /// The same, with each cluster's own options.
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
        Ok(Self { plane: Plane::start(&lab, layout).await?, a, b, lab })
    }

    /// Starts it with a second pair, and applies the fleet. main can carry 20,000 messages a second,
    /// and spare 10,000. The route orders is the vhost `shop`.
    pub async fn with_spare(
        lab: Lab,
        layout: Layout,
        release: Release,
    ) -> anyhow::Result<(Self, Spare)> {
        let one = ClusterOptions::new(release, 1);
        let (c, d) = tokio::try_join!(
            Cluster::start(&lab, "c", "dc1", &one),
            Cluster::start(&lab, "d", "dc2", &one)
        )?;
        let stand = Self::start_with(lab, layout, &one, &one).await?;
        let pair = |name: &str, clusters: [&Cluster; 2], capacity: u32| {
            let capacity = format!("capacity = {{ messages_per_second = {capacity} }}");
            pair_file(name, &clusters, &capacity, "failback_after = \"1s\"")
        };
        let route = "[[route]]\nname = \"orders\"\nvhost = \"shop\"\npairs = { main = 100 }\n";
        let file =
            pair("main", [&stand.a, &stand.b], 20_000) + &pair("spare", [&c, &d], 10_000) + route;
        stand.plane.ok(&["apply", "-f", &stand.lab.write("fleet.toml", file)?]).await?;
        stand
            .plane
            .until(&["status"], |status| [0, 1].iter().all(|i| status["pairs"][i]["ready"] == true))
            .await?;
        Ok((stand, Spare { c, d }))
    }

    /// Writes the fleet file, with those settings for the pair, and gives its path.
    pub fn write_fleet(&self, pair: &str) -> anyhow::Result<String> {
        self.lab.write("fleet.toml", fleet_file(&[&self.a, &self.b], pair))
    }

    /// Applies the fleet, and waits until all is well.
    pub async fn apply(&self, pair: &str) -> anyhow::Result<()> {
        self.plane.ok(&["apply", "-f", &self.write_fleet(pair)?]).await?;
        self.settled().await?;
        self.ready().await
    }

    /// Waits until the pair is ready to fail over.
    pub async fn ready(&self) -> anyhow::Result<()> {
        self.plane.until(&["status"], |status| status["pairs"][0]["ready"] == true).await.map(drop)
    }

    /// Waits until both clusters are healthy, and each site publishes to its own.
    pub async fn settled(&self) -> anyhow::Result<()> {
        for cluster in [&self.a, &self.b] {
            self.plane.sees(&cluster.name, "healthy").await?;
            self.plane.publishes_to(&cluster.site, &cluster.name).await?;
        }
        Ok(())
    }
}
