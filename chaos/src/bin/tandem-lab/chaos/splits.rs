//! One broker of three loses its peers. Clients and nodes still reach it.

use std::time::Instant;

use anyhow::{Context, ensure};
use serde_json::json;
use tandem_lab::{Alarm, Broker, fleet_file, network};

use super::faults::Scene;

impl Scene<'_> {
    fn sides(&self) -> anyhow::Result<(&Broker, &[Broker])> {
        self.stand.a.brokers.split_last().context("a has no broker")
    }

    /// Makes the cut, and gives the moment.
    fn split(&self) -> anyhow::Result<Instant> {
        let (minority, majority) = self.sides()?;
        let majority: Vec<_> = majority.iter().map(|broker| broker.host.ip).collect();
        network::cut(&[minority.host.ip], &majority).map(|()| Instant::now())
    }

    async fn minority_named(&self) -> anyhow::Result<()> {
        let named = format!("broker {} stalled", self.sides()?.0.name());
        let is_named = |status: &serde_json::Value| status["clusters"][0]["detail"] == *named;
        self.stand.plane.until(&["status"], is_named).await.map(drop)
    }

    async fn majority_alone(&self) -> anyhow::Result<()> {
        let directions = self.stand.plane.publishes_to("dc1", "a").await?;
        let majority: Vec<String> = self.sides()?.1.iter().map(Broker::amqp).collect();
        let alone = [&directions["publish"][0], &directions["consume"][0]]
            .iter()
            .all(|target| target["endpoints"] == json!(majority));
        ensure!(alone, "not the majority alone: {directions}");
        Ok(())
    }

    pub(super) async fn cut_off_broker(&mut self) -> anyhow::Result<()> {
        let mut route = self.traffic[0].directions();
        let began = self.split()?;
        while route.current().is_none_or(|now| now.publish.iter().all(|to| to.cluster != "b")) {
            tokio::time::timeout(tandem_lab::PATIENCE, route.next()).await??;
        }
        self.timed("left", began, 2);
        self.minority_named().await?;
        self.timed("the minority named", began, 12);
        self.flows(["b", "b"]).await?;
        self.stranded += self.traffic[0].waiting_on("a");

        self.stand.b.brokers[0].raise(Alarm::Memory).await?;
        self.majority_alone().await?;
        self.stand.b.brokers[0].clear(Alarm::Memory).await?;
        network::heal()
    }

    /// The minority gives its peers up, while they still count it in.
    pub(super) async fn disagree_on_members(&mut self) -> anyhow::Result<()> {
        self.split()?;
        self.minority_named().await?;
        let minority = self.sides()?.0;
        minority.eval("[erlang:disconnect_node(Peer) || Peer <- nodes()].").await?;
        self.stand.b.brokers[0].raise(Alarm::Memory).await?;
        self.majority_alone().await?;
        let verdicts = self.stand.plane.events("verdict").await?.join("\n");
        ensure!(verdicts.contains("sees a partitioned"), "the split was not reported");
        self.stand.b.brokers[0].clear(Alarm::Memory).await?;
        // RabbitMQ 3.10 does not always resume a paused broker.
        let minority = self.stand.a.brokers.last_mut().context("a has no broker")?;
        minority.process()?.kill();
        network::heal()?;
        minority.start().await
    }

    /// Under `autoheal` or `ignore`, the split is reported and the brokers that confirm stay in use.
    pub(super) async fn split_under(&mut self, policy: &str) -> anyhow::Result<()> {
        self.set_split_brain(policy).await?;
        self.split()?;
        self.minority_named().await?;
        self.majority_alone().await?;
        self.flows(["a", "b"]).await?;
        self.stand.plane.sees("a", "partitioned").await?;
        network::heal()?;
        self.set_split_brain("pause-minority").await
    }

    async fn set_split_brain(&self, policy: &str) -> anyhow::Result<()> {
        let atom = policy.replace('-', "_");
        let setting = format!("application:set_env(rabbit, cluster_partition_handling, {atom}).");
        for broker in &self.stand.a.brokers {
            broker.eval(&setting).await?;
        }
        let fleet = fleet_file(&[&self.stand.a, &self.stand.b], super::QUICK_RETURN);
        let fleet = fleet.replacen("kind", &format!("split_brain = {policy:?}\nkind"), 1);
        let file = self.stand.lab.write("fleet.toml", fleet)?;
        self.stand.plane.ok(&["apply", "-f", &file]).await.map(drop)
    }
}
