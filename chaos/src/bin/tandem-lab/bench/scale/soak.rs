//! Faults, changes and traffic for a long time, while one node and one proxy are measured.
//!
//! A fleet of the usual size runs on stand-ins, beside one pair of real brokers for the proxy. The node and
//! the proxy that are measured are never killed, since a restart would hide a leak.

use std::cell::Cell;
use std::path::Path;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use serde_json::Value;
use tandem_core::base::limits;
use tandem_lab::{Alarm, Application, Lab, Layout, Proxy, Queue, Release, Testbed, eventually};
use tokio::time::{interval, sleep, timeout};

use super::size::{Size, wait_until_settled};
use super::stand_in_brokers::StandInBrokers;
use super::stand_in_edges::StandInEdges;
use crate::bench::amqp::FrameSocket;
use crate::bench::grpc::{Call, Target};
use crate::bench::routes;
use crate::bench::row::{Goal, row, versus};

const SIZE: Size = Size(1);
const CHANGE_EVERY: Duration = Duration::from_millis(4);
const FAULT_TIME: Duration = Duration::from_secs(3);
const MEASURES: [(&str, &str); 5] = [
    ("a node's memory", "MiB"),
    ("a node's file descriptors", "fds"),
    ("a node's disk use", "MiB"),
    ("a proxy's memory", "MiB"),
    ("a proxy's file descriptors", "fds"),
];

struct Soak {
    edges: StandInEdges,
    proxy: Proxy,
    brokers: StandInBrokers,
    testbed: Testbed,
}

async fn disk_mib(dir: &Path) -> anyhow::Result<f64> {
    // `du` fails if a file is deleted while it runs, but still prints the sum.
    let output = tokio::process::Command::new("du").arg("-sk").arg(dir).output().await?;
    let kib =
        String::from_utf8(output.stdout)?.split('\t').next().unwrap_or_default().parse::<f64>()?;
    Ok(kib / 1024.0)
}

impl Soak {
    /// Injects one of seven faults, chosen by `number`, and repairs it.
    async fn fault(&mut self, number: usize) -> anyhow::Result<()> {
        let Testbed { plane, a, .. } = &mut self.testbed;
        match number % 7 {
            0 => {
                self.brokers.kill(0);
                self.edges.until_failed_over(SIZE.routes()).await?;
                self.brokers.start_broker(0).await?;
            }
            1 => {
                let node = &mut plane.nodes[rand::random_range(1..5)];
                node.process()?.kill();
                sleep(FAULT_TIME).await;
                node.start().await?;
            }
            2 => {
                let leader = plane.leader_index().await?;
                plane.nodes[leader].process()?.freeze();
                sleep(FAULT_TIME).await;
                plane.nodes[leader].process()?.thaw();
            }
            3 => {
                a.brokers[0].raise(Alarm::Memory).await?;
                sleep(FAULT_TIME).await;
                a.brokers[0].clear(Alarm::Memory).await?;
            }
            4 => {
                a.brokers[0].process()?.kill();
                a.brokers[0].start().await?;
            }
            5 => {
                let address = self.proxy.address();
                futures::future::try_join_all((0..200).map(|_| FrameSocket::connect(&address)))
                    .await?;
            }
            _ => self.edges = SIZE.edges(&Target::nodes(plane)?),
        }
        self.edges.until_failed_over(0).await?;
        // The wait for a return grows with each fault, and would soon leave nothing to fail.
        for (pair, cluster) in [("p0", "c0-1"), ("main", "a")] {
            plane.wait_for_health(cluster, "healthy").await?;
            eventually("traffic returns", async || plane.ok(&["switch", pair, "--auto"]).await)
                .await?;
        }
        wait_until_settled(plane).await?;
        sleep(FAULT_TIME).await;
        Ok(())
    }

    async fn sample(&mut self) -> anyhow::Result<[f64; 5]> {
        let node = &mut self.testbed.plane.nodes[0];
        let (disk, node, proxy) =
            (disk_mib(&node.dir).await?, node.process()?, &self.proxy.process);
        // These are peaks. A momentary reading could catch a snapshot in one third of the run and miss it in
        // another.
        Ok([
            node.take_peak_mib()?,
            node.descriptors()? as f64,
            disk,
            proxy.take_peak_mib()?,
            proxy.descriptors()? as f64,
        ])
    }
}

fn any_change() -> Call {
    let route = rand::random_range(0..SIZE.routes());
    routes::set(route, &SIZE.pair(route), rand::random_range(1..1_000_000))
}

/// Fills the receipts, the history and the log, which grow until they reach their limits.
async fn fill(node: &Target) -> anyhow::Result<()> {
    let connection = node.connect().await?;
    let change = async |_| {
        eventually("a change commits", async || connection.call(&any_change()).await).await
    };
    let changes =
        futures::stream::iter(0..limits::APPLIED_REQUESTS).map(change).buffer_unordered(64);
    changes.try_for_each(async |_| Ok(())).await
}

/// Changes routes through `node` until the future is dropped. A change that meets a fault may fail.
async fn change(node: Target, committed: &Cell<f64>) -> std::convert::Infallible {
    let mut ticks = interval(CHANGE_EVERY);
    loop {
        ticks.tick().await;
        let Ok(connection) = node.connect().await else { continue };
        loop {
            let Ok(Ok(_)) = timeout(FAULT_TIME, connection.call(&any_change())).await else {
                break;
            };
            committed.update(|count| count + 1.0);
            ticks.tick().await;
        }
    }
}

pub(in crate::bench) async fn run(
    lab: Lab,
    release: Release,
    seconds: u64,
) -> anyhow::Result<Vec<Value>> {
    let testbed = Testbed::start(lab, Layout::RECOMMENDED, release, [1, 1]).await?;
    testbed.apply("").await?;
    let brokers = SIZE.populate(&testbed.lab, &testbed.plane).await?;
    let nodes = Target::nodes(&testbed.plane)?;
    fill(&nodes[0]).await?;
    let proxy = Proxy::start(
        &testbed.lab,
        &testbed.plane,
        testbed.lab.host(),
        "dc1",
        &["--route", "orders"],
    )
    .await?;
    let application = Application::with_client(&proxy.amqp(), &Queue::new("quorum")).await?;
    let mut soak = Soak { edges: SIZE.edges(&nodes), proxy, brokers, testbed };

    let (began, mut samples, committed) = (Instant::now(), Vec::new(), Cell::new(0.0));
    let faults = async {
        while began.elapsed().as_secs() < seconds {
            let before = committed.get();
            timeout(tandem_lab::WAIT_LIMIT * 2, soak.fault(samples.len())).await??;
            // A system that has stalled would show no growth either, so check for progress.
            application.wait_for_confirms().await?;
            anyhow::ensure!(committed.get() > before, "no change has been committed");
            samples.push((began.elapsed().as_secs() * 3 / seconds, soak.sample().await?));
        }
        anyhow::Ok(())
    };
    let result = tokio::select! {
        result = faults => result,
        never = change(nodes[0].clone(), &committed) => match never {},
    };
    result.inspect_err(|_| soak.testbed.lab.keep())?;
    // `finish` fails if the application saw an error, or lost a message.
    let counts = application.finish().await.inspect_err(|_| soak.testbed.lab.keep())?;

    let counts = [
        ("faults", samples.len() as f64),
        ("changes", committed.get()),
        ("messages", counts.confirmed as f64),
    ];
    let mut rows: Vec<Value> = counts
        .map(|(what, count)| row(&format!("Soak of {seconds} s: {what}"), "", None, vec![count]))
        .into();
    for (i, (name, unit)) in MEASURES.into_iter().enumerate() {
        // Peaks are compared, since the log grows and shrinks with each snapshot.
        let peak = |third: u64| {
            samples
                .iter()
                .filter(|(at, _)| *at == third)
                .map(|(_, all)| all[i])
                .reduce(f64::max)
                .into_iter()
                .collect()
        };
        let name = format!("Soak: {name}, peak of the last third; the middle");
        rows.push(versus(&name, unit, Goal::RatioAtMost(1.1), [peak(2), peak(1)]));
    }
    Ok(rows)
}
