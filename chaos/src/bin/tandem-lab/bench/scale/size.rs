//! A control plane with a fleet of some size, on stand-in brokers.

use tandem_lab::{ControlPlane, Lab};

use super::stand_in_brokers::StandInBrokers;
use super::stand_in_edges::StandInEdges;
use crate::bench::grpc::Target;
use crate::bench::routes;

const USUAL_EDGES: usize = 1_000;
/// How many edges connect at a time. Both ends of every handshake share the cores, which cannot finish
/// thousands before they time out.
const CONNECTING: usize = 64;

/// A multiple of the usual size.
#[derive(Clone, Copy)]
pub(super) struct Size(pub(super) usize);

impl Size {
    pub(super) fn clusters(self) -> usize {
        20 * self.0
    }

    pub(super) fn routes(self) -> usize {
        10_000 * self.0
    }

    /// Every other route is on p0, and the rest are spread over the other pairs.
    pub(super) fn pair(self, route: usize) -> String {
        format!("p{}", route % 2 * (1 + route / 2 % (self.clusters() / 2 - 1)))
    }

    pub(super) fn edges(self, nodes: &[Target]) -> StandInEdges {
        self.start_edges(nodes, USUAL_EDGES * self.0, CONNECTING)
    }

    /// Starts the usual number of edges, whatever the size.
    pub(super) fn usual_edges(self, nodes: &[Target]) -> StandInEdges {
        self.start_edges(nodes, USUAL_EDGES, CONNECTING)
    }

    /// Starts edges that all connect at once.
    pub(super) fn storm(self, nodes: &[Target]) -> StandInEdges {
        self.start_edges(nodes, USUAL_EDGES * self.0, self.routes())
    }

    /// Starts `count` edges that share out the routes, and one more that watches every route of p0.
    fn start_edges(self, nodes: &[Target], count: usize, at_once: usize) -> StandInEdges {
        let each = self.routes() / count;
        let lists = (0..self.routes()).step_by(each).map(|first| (first..first + each).collect());
        StandInEdges::start(nodes, lists.chain([(0..self.routes()).step_by(2).collect()]), at_once)
    }

    /// Starts the brokers, and applies their fleet.
    pub(super) async fn populate(
        self,
        lab: &Lab,
        plane: &ControlPlane,
    ) -> anyhow::Result<StandInBrokers> {
        let brokers = StandInBrokers::start(&lab.host(), self.clusters()).await?;
        let file = brokers.tables() + &routes::tables(self.routes(), |route| self.pair(route));
        plane.ok(&["apply", "-f", &lab.write("stand-ins.toml", file)?]).await?;
        wait_until_settled(plane).await?;
        Ok(brokers)
    }
}

/// Waits until both sites see every cluster healthy, and publish to their own.
pub(super) async fn wait_until_settled(plane: &ControlPlane) -> anyhow::Result<()> {
    let is_healthy = |cluster: &serde_json::Value| {
        ["dc1", "dc2"].iter().all(|site| cluster["seen_from"][site]["health"] == "healthy")
    };
    plane
        .until(&["status"], |status| {
            status["clusters"].as_array().is_some_and(|all| all.iter().all(is_healthy))
        })
        .await?;
    plane
        .until(&["route", "get", &routes::name(0), "--site", "dc1"], |it| {
            it["publish"][0]["cluster"] == "c0-1"
        })
        .await
        .map(drop)
}
