//! The set-up for taking a RocketMQ cluster from three brokers to two.

use super::{Client, Cluster, Load};
use crate::{ControlPlane, Lab, Layout, Process, Proxy};

const KINDS: &str = "plain,async,delayed,timed,retried,transaction";

/// Three brokers and a control plane, under load from three clients. One client goes through Tandem's proxy,
/// one through RocketMQ's, and one connects directly. The fields are in the order in which they must stop.
pub struct ScaleInTestbed {
    /// The loads, each with its description. The first goes through Tandem's proxy, and has a producer that
    /// is pinned to a queue of broker-c.
    pub loads: Vec<(&'static str, Load)>,
    /// Tandem's proxy.
    pub proxy: Proxy,
    _stock_proxy: Process,
    /// The control plane, with the cluster as the pair `main` and the route `orders`.
    pub plane: ControlPlane,
    /// The cluster `a`, with broker-a, broker-b and broker-c.
    pub cluster: Cluster,
}

impl ScaleInTestbed {
    /// Starts the servers and the loads, and waits until messages flow.
    pub async fn start(lab: &Lab) -> anyhow::Result<Self> {
        let cluster =
            Cluster::start(lab, "a", &["broker-a", "broker-b", "broker-c"], Default::default())
                .await?;
        cluster.create_topics(&["orders", "invoices", "events"]).await?;
        let (stock_proxy, grpc) = cluster.start_proxy(lab, &cluster.name_server, "lab").await?;
        // The loads start one at a time, heaviest first, since a starting JVM takes a whole processor.
        let events = Load::start(lab, Client::Grpc, &grpc, "events", "plain,timed,retried")?;
        events.wait_for_confirms().await?;
        let invoices =
            Load::start(lab, Client::Remoting5, &cluster.name_server, "invoices", KINDS)?;
        invoices.wait_for_confirms().await?;
        let plane = ControlPlane::start(lab, Layout::SMALL).await?;
        let fleet = cluster.fleet_table("dc1")
            + "[[pair]]\nname = \"main\"\nclusters = [\"a\"]\n\n[[route]]\nname = \"orders\"\npairs = { main = 100 }\n";
        plane.ok(&["apply", "-f", &lab.write("fleet.toml", fleet)?]).await?;
        plane.wait_for_health("a", "healthy").await?;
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
        orders.wait_for_confirms().await?;
        let loads = vec![
            ("4.9.7, through Tandem's proxy", orders),
            ("5.3.3, direct", invoices),
            ("gRPC, through RocketMQ's proxy", events),
        ];
        Ok(Self { loads, proxy, _stock_proxy: stock_proxy, plane, cluster })
    }
}
