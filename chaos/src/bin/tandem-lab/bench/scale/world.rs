//! A control plane with a fleet of some size, on stand-in brokers.

use tandem_lab::{Lab, Plane};

use super::crowd::Crowd;
use super::stand_in::StandIns;
use crate::bench::grpc::Target;
use crate::bench::routes;

const ROUTES_PER_EDGE: usize = 10;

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

    /// Each route has one edge, of which there are 1,000 at the usual size. One more watches all of p0.
    pub(super) fn crowd(self, nodes: &[Target]) -> Crowd {
        let lists = (0..self.routes())
            .step_by(ROUTES_PER_EDGE)
            .map(|first| (first..first + ROUTES_PER_EDGE).collect());
        Crowd::start(nodes, lists.chain([(0..self.routes()).step_by(2).collect()]))
    }

    /// Starts the brokers, and applies their fleet.
    pub(super) async fn populate(self, lab: &Lab, plane: &Plane) -> anyhow::Result<StandIns> {
        let brokers = StandIns::start(lab.host().ip, self.clusters()).await?;
        let file = brokers.tables() + &routes::tables(self.routes(), |route| self.pair(route));
        plane.ok(&["apply", "-f", &lab.write("stand-ins.toml", file)?]).await?;
        settled(plane).await?;
        Ok(brokers)
    }
}

/// Waits until both sites see every cluster healthy, and publish to their own.
pub(super) async fn settled(plane: &Plane) -> anyhow::Result<()> {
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
