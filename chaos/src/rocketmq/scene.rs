//! The set-up of a scale-in: three brokers, and each kind of client on its own way to them.

use super::{Client, Cluster, Load};
use crate::{Lab, Layout, Plane, Process, Proxy};

const KINDS: &str = "plain,async,delayed,timed,retried,transaction";

/// See the module. Its parts are in the order in which they end.
pub struct Scene {
    /// Each with its description. The first goes through Tandem's proxy, and has a producer that is
    /// pinned to a queue of broker-c.
    pub loads: Vec<(&'static str, Load)>,
    /// Tandem's proxy.
    pub proxy: Proxy,
    _stock_proxy: Process,
    /// The control plane, with the cluster as the pair `main` and the route `orders`.
    pub plane: Plane,
    /// The cluster `a`, with broker-a, broker-b and broker-c.
    pub cluster: Cluster,
}

impl Scene {
    /// Starts it all, and waits until messages flow.
    pub async fn start(lab: &Lab) -> anyhow::Result<Self> {
        let cluster =
            Cluster::start(lab, "a", &["broker-a", "broker-b", "broker-c"], false).await?;
        for topic in ["orders", "invoices", "events"] {
            cluster.create(topic).await?;
            cluster.read_from_start(topic).await?;
            cluster.routes(topic, 3).await?;
        }
        let (stock_proxy, grpc) = cluster.start_proxy(lab).await?;
        // One at a time, since a JVM that starts takes a processor, and the heaviest first.
        let events = Load::start(lab, Client::Grpc, &grpc, "events", "plain,timed,retried")?;
        events.flows().await?;
        let invoices =
            Load::start(lab, Client::Remoting5, &cluster.name_server, "invoices", KINDS)?;
        invoices.flows().await?;
        let plane = Plane::start(lab, Layout::SMALL).await?;
        let fleet = cluster.table("dc1")
            + "[[pair]]\nname = \"main\"\nclusters = [\"a\"]\n\n[[route]]\nname = \"orders\"\npairs = { main = 100 }\n";
        plane.ok(&["apply", "-f", &lab.write("fleet.toml", fleet)?]).await?;
        plane.sees("a", "healthy").await?;
        let proxy = Proxy::start(
            lab,
            &plane,
            lab.host(),
            "dc1",
            &["--protocol", "rocketmq", "--route", "orders"],
        )
        .await?;
        let kinds = format!("{KINDS},pinned:broker-c");
        let orders = Load::start(lab, Client::Remoting4, &proxy.address(), "orders", &kinds)?;
        orders.flows().await?;
        let loads = vec![
            ("4.9.7, through Tandem's proxy", orders),
            ("5.3.3, direct", invoices),
            ("gRPC, through RocketMQ's proxy", events),
        ];
        Ok(Self { loads, proxy, _stock_proxy: stock_proxy, plane, cluster })
    }
}
