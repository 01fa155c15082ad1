//! Measures the control plane at the usual size and at ten times that, with stand-in brokers and edges.

mod flood;
mod size;
mod soak;
mod stand_in_brokers;
mod stand_in_edges;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use prost::Message;
use serde_json::Value;
use size::{Size, wait_until_settled};
pub(super) use soak::run as soak;
use stand_in_brokers::StandInBrokers;
use stand_in_edges::StandInEdges;
use tandem_lab::{ControlPlane, Lab, Layout, eventually};
use tandem_proto::v1::StatusResponse;
use tokio::time::{sleep, timeout};

use super::grpc::{Call, Target};
use super::routes;
use super::row::{Goal, millis, row, versus};

/// Long enough for a round of the idle edges' reports.
const IDLE_TIME: Duration = Duration::from_secs(15);
const STORM: Duration = Duration::from_secs(10);

struct ScaleBench {
    size: Size,
    edges: StandInEdges,
    brokers: StandInBrokers,
    plane: ControlPlane,
    lab: Lab,
}

impl ScaleBench {
    async fn start(lab: Lab, size: Size) -> anyhow::Result<Self> {
        let plane = ControlPlane::start(&lab, Layout::RECOMMENDED).await?;
        let brokers = size.populate(&lab, &plane).await?;
        let mut edges = size.edges(&Target::nodes(&plane)?);
        edges.until_failed_over(0).await?;
        Ok(Self { size, edges, brokers, plane, lab })
    }

    /// Returns the largest node's memory in MiB, and the percentage of a core that the five nodes use
    /// together.
    async fn measure_idle(&mut self) -> anyhow::Result<[f64; 2]> {
        let used = |plane: &mut ControlPlane| {
            plane
                .nodes
                .iter_mut()
                .map(|node| node.process()?.processor_time())
                .sum::<anyhow::Result<Duration>>()
        };
        let before = used(&mut self.plane)?;
        sleep(IDLE_TIME).await;
        let share = (used(&mut self.plane)? - before).div_duration_f64(IDLE_TIME) * 100.0;
        let mut largest = 0.0_f64;
        for node in &mut self.plane.nodes {
            largest = largest.max(node.process()?.resident_mib()?);
        }
        Ok([largest, share])
    }

    /// Kills a broker of p0. Returns the milliseconds until every edge has new directions for all its routes.
    async fn fail_over(&mut self) -> anyhow::Result<f64> {
        let began = Instant::now();
        self.brokers.kill(0);
        self.edges.until_failed_over(self.size.routes()).await?;
        let time = began.elapsed();
        self.brokers.start_broker(0).await?;
        self.edges.until_failed_over(0).await?;
        wait_until_settled(&self.plane).await?;
        Ok(millis(time))
    }

    /// Reconnects all edges at once. Returns the percentage of routes that are known again within [`STORM`].
    async fn storm(&mut self) -> anyhow::Result<f64> {
        self.edges = self.size.storm(&Target::nodes(&self.plane)?);
        let _ = timeout(STORM, self.edges.until_failed_over(0)).await;
        Ok(self.edges.known())
    }

    async fn reconnect(&mut self) -> anyhow::Result<f64> {
        let began = Instant::now();
        self.edges = self.size.edges(&Target::nodes(&self.plane)?);
        self.edges.until_failed_over(0).await?;
        Ok(millis(began.elapsed()))
    }

    /// Starts a node. Returns the milliseconds until it has a quorum, and has reached the revision that the
    /// leader had at the start.
    async fn start_node(&mut self, node: usize) -> anyhow::Result<f64> {
        let (targets, leader) = (Target::nodes(&self.plane)?, self.plane.leader_index().await?);
        let status = async |node: usize| {
            let answer = targets[node]
                .connect()
                .await?
                .call(&Call::new("/tandem.v1.Admin/Status", &()))
                .await?;
            anyhow::Ok(StatusResponse::decode(answer)?)
        };
        let (wanted, began) = (status(leader).await?.revision, Instant::now());
        self.plane.nodes[node].start().await?;
        eventually("the node has caught up", async || {
            let StatusResponse { quorum, revision, .. } = status(node).await?;
            ensure!(quorum && revision >= wanted, "it is at {revision} of {wanted}");
            targets[node].connect().await?.call(&routes::resolve(self.size.routes() - 1)).await
        })
        .await?;
        Ok(millis(began.elapsed()))
    }

    async fn restart(&mut self) -> anyhow::Result<f64> {
        let node = (self.plane.leader_index().await? + 1) % 4;
        self.plane.nodes[node].process()?.kill();
        let time = self.start_node(node).await?;
        self.edges.until_failed_over(0).await?;
        Ok(time)
    }

    async fn add_node(&mut self, name: &str) -> anyhow::Result<f64> {
        self.plane.add_node(&self.lab, name, "dc1").await?;
        let time = self.start_node(self.plane.nodes.len() - 1).await?;
        eventually("the node is removed", async || self.plane.ok(&["node", "remove", name]).await)
            .await?;
        self.plane.nodes.pop();
        Ok(time)
    }

    /// Returns the Raft term, and the count of verdicts and moves. It reads metrics, since a flood pushes
    /// events out of the history.
    async fn disruptions(&self) -> anyhow::Result<[f64; 2]> {
        let (_, metrics) = self.plane.https(&self.plane.nodes[4], "/metrics").await?;
        let value = |name: &str| {
            let value =
                metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
            value.ok_or_else(|| anyhow::anyhow!("the witness has no {name}"))
        };
        let events = |kind: &str| value(&format!("tandem_events_total{{kind={kind:?}}}"));
        let [verdicts, moves]: [f64; 2] = [events("verdict")?, events("moved")?];
        Ok([value("tandem_raft_term ")?, verdicts + moves])
    }

    /// Returns the samples of each measurement that [`run`] names, in that order.
    async fn measure(&mut self, rounds: u8) -> anyhow::Result<[Vec<f64>; 12]> {
        let mut all: [Vec<f64>; 12] = Default::default();
        let [
            memory,
            processor,
            failovers,
            reconnects,
            restarts,
            additions,
            few,
            storms,
            disruptions @ ..,
        ] = &mut all;
        for _ in 0..rounds {
            let [largest, share] = self.measure_idle().await?;
            memory.push(largest);
            processor.push(share);
            failovers.push(self.fail_over().await.context("in a failover")?);
        }
        self.edges = self.size.usual_edges(&Target::nodes(&self.plane)?);
        self.edges.until_failed_over(0).await?;
        for _ in 0..rounds {
            // Wait until the edges have reported the last change.
            sleep(Duration::from_secs(1)).await;
            few.push(self.fail_over().await.context("in a failover")?);
        }
        let before = self.disruptions().await?;
        for _ in 0..rounds {
            storms.push(100.0 - self.storm().await?);
            reconnects.push(self.reconnect().await.context("after a storm")?);
        }
        let between = self.disruptions().await?;
        for _ in 0..rounds {
            let leader = self.plane.leader_index().await?;
            flood::run(&Target::nodes(&self.plane)?[leader], self.size.routes()).await?;
            self.edges.until_failed_over(0).await.context("after a flood")?;
        }
        let after = self.disruptions().await?;
        for (i, samples) in disruptions.iter_mut().enumerate() {
            samples.push(if i < 2 {
                between[i] - before[i]
            } else {
                after[i - 2] - between[i - 2]
            });
        }
        // Restarts come after the floods, so that there is a log to replay.
        for round in 0..rounds {
            restarts.push(self.restart().await?);
            additions.push(self.add_node(&format!("new-{round}")).await?);
        }
        Ok(all)
    }
}

pub(super) async fn run(tandem: &Path, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let mut sizes = Vec::new();
    for size in [Size(1), Size(10)] {
        let mut bench = ScaleBench::start(Lab::new(tandem)?, size).await?;
        sizes.push(bench.measure(rounds).await.inspect_err(|_| bench.lab.keep())?);
    }
    let measures = [
        ("the largest node at rest", "MiB", None),
        ("five nodes' processor time at rest", "% core", Some(40.0)),
        ("half the routes fail over", "ms", Some(1_000.0)),
        ("all edges reconnect, 64 at a time", "ms", None),
        ("a node restarts", "ms", Some(10_000.0)),
        ("a new node catches up", "ms", Some(10_000.0)),
        ("half the routes fail over, on 1,000 edges", "ms", Some(1_000.0)),
        ("routes without directions, 10 s into a storm", "%", Some(0.0)),
        ("elections in all the reconnects", "terms", Some(0.0)),
        ("false verdicts or moves in all the reconnects", "events", Some(0.0)),
        ("elections in all the floods", "terms", Some(0.0)),
        ("false verdicts or moves in all the floods", "events", Some(0.0)),
    ];
    let mut rows = Vec::new();
    for (i, (name, unit, most)) in measures.into_iter().enumerate() {
        let [usual, large] = [0, 1].map(|size| sizes[size][i].clone());
        if most == Some(0.0) {
            rows.push(row(&format!("Stand-ins, 1x: {name}"), unit, most, usual));
        } else {
            rows.push(versus(
                &format!("Stand-ins, 10x: {name}; 1x"),
                unit,
                Goal::RatioAtMost(10.0),
                [large.clone(), usual],
            ));
        }
        rows.extend(
            most.map(|most| row(&format!("Stand-ins, 10x: {name}"), unit, Some(most), large)),
        );
    }
    Ok(rows)
}
