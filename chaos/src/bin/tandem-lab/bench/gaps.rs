//! What a failover costs a publisher, through the proxy and through a tuned HAProxy, in the same fault.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tandem_lab::{
    Alarm, Lab, Layout, PASSWORD, Process, Proxy, Release, Testbed, USERNAME, WAIT_LIMIT, network,
};
use tokio::time::{sleep, timeout};

use super::haproxy::Haproxy;
use super::row::{Goal, row, versus};

const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.tools/python/bin/python");

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Alarm,
    Kill,
    Freeze,
    /// The broker that the clients are on loses its two peers.
    Minority,
}

fn url(endpoint: &str) -> String {
    endpoint.replacen("://", &format!("://{USERNAME}:{PASSWORD}@"), 1) + "/%2f"
}

/// Runs the client, and returns what it prints.
async fn run_client(client: &Path, args: Vec<String>) -> anyhow::Result<Vec<u8>> {
    let mut command = tokio::process::Command::new(PYTHON);
    let output = timeout(WAIT_LIMIT, command.arg(client).args(args).kill_on_drop(true).output());
    let output = output.await??;
    ensure!(output.status.success(), "the client: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}

/// A pair, with HAProxy and two proxies in front of it.
struct GapBench<'a> {
    client: &'a Path,
    /// HAProxy, the proxy at its defaults, and the proxy with a timeout as short as HAProxy's.
    endpoints: [String; 3],
    proxies: [Proxy; 2],
    _haproxy: Haproxy,
    testbed: Testbed,
}

impl<'a> GapBench<'a> {
    async fn start(testbed: Testbed, client: &'a Path) -> anyhow::Result<Self> {
        testbed.apply("").await?;
        let start = async |flags: &[&str]| {
            Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), "dc1", flags).await
        };
        // 400 ms is the time of two of HAProxy's checks.
        let proxies = [start(&[]).await?, start(&["--confirm-timeout", "400ms"]).await?];
        let _haproxy = Haproxy::start(&testbed, true).await?;
        let endpoints =
            [format!("amqp://{}", _haproxy.address), proxies[0].amqp(), proxies[1].amqp()];
        Ok(Self { client, endpoints, proxies, _haproxy, testbed })
    }

    /// Starts or ends maintenance of a's other brokers. While it lasts, new clients of a proxy go to a's
    /// first broker.
    async fn close_peers(&self, verb: &str) -> anyhow::Result<()> {
        for broker in &self.testbed.a.brokers[1..] {
            self.testbed.plane.ok(&["maintenance", verb, "a", "--broker", &broker.name()]).await?;
        }
        Ok(())
    }

    async fn inject(&mut self, fault: Fault) -> anyhow::Result<()> {
        for proxy in &self.proxies {
            proxy.wait_for_confirms_from("a").await?;
        }
        self.close_peers("end").await?;
        // Faults fall at any point between two checks.
        sleep(Duration::from_millis(rand::random_range(1_000..1_200))).await;
        let (broker, peers) =
            self.testbed.a.brokers.split_first_mut().context("a has no broker")?;
        let peers: Vec<_> = peers.iter().map(|peer| peer.host.ip).collect();
        match fault {
            Fault::Alarm => broker.raise(Alarm::Memory).await.map(drop),
            Fault::Kill => broker.process().map(Process::kill),
            Fault::Freeze => broker.process().map(Process::freeze),
            Fault::Minority => network::cut(&[broker.host.ip], &peers),
        }
    }

    async fn repair(&mut self, fault: Fault) -> anyhow::Result<()> {
        let broker = &mut self.testbed.a.brokers[0];
        match fault {
            Fault::Alarm => broker.clear(Alarm::Memory).await?,
            Fault::Kill => broker.start().await?,
            Fault::Freeze => broker.process()?.thaw(),
            Fault::Minority => network::heal()?,
        }
        self.testbed.plane.wait_for_health("a", "healthy").await?;
        self.testbed.wait_until_ready().await?;
        self.testbed.plane.ok(&["switch", "main", "--auto"]).await?;
        self.testbed.wait_until_settled().await
    }

    /// Injects the fault once. Returns, for each endpoint, the longest gap in ms, the errors, and the
    /// messages lost.
    async fn round(&mut self, fault: Fault) -> anyhow::Result<Vec<[f64; 3]>> {
        let client = self.client;
        let ledgers = [0, 1, 2].map(|i| format!("{}/ledger-{i}", self.testbed.lab.dir().display()));
        self.close_peers("start").await?;
        let publishers = self.endpoints.iter().zip(&ledgers).map(|(endpoint, ledger)| {
            let args = ["publish", &url(endpoint), ledger, "--seconds", "8"].map(str::to_owned);
            run_client(client, args.into())
        });
        let publishers = try_join_all(publishers);
        tokio::try_join!(publishers, self.inject(fault))?;
        self.repair(fault).await?;

        let mut results = Vec::new();
        for ledger in ledgers {
            let brokers = [&self.testbed.a, &self.testbed.b].map(|one| url(&one.brokers[0].amqp()));
            let args = ["audit".to_owned(), ledger].into_iter().chain(brokers).collect();
            let seen: Value = serde_json::from_slice(&run_client(client, args).await?)?;
            ensure!(seen["confirmed"] != 0, "nothing was confirmed: {seen}");
            let number = |value: &Value| value.as_f64().with_context(|| format!("it gave {seen}"));
            let errors = seen["errors"].as_object().context("it gave no errors")?.values();
            results.push([
                number(&seen["longest_gap_s"])? * 1e3,
                errors.map(number).sum::<anyhow::Result<f64>>()?,
                number(&seen["lost_confirmed"])?,
            ]);
        }
        Ok(results)
    }

    async fn rows(&mut self, name: &str, fault: Fault, rounds: u8) -> anyhow::Result<Vec<Value>> {
        let mut all = Vec::new();
        for _ in 0..rounds {
            all.push(self.round(fault).await?);
        }
        let samples = |who: usize, what: usize| -> Vec<f64> {
            all.iter().map(|round| round[who][what]).collect()
        };
        let total = |who: usize, what: usize| {
            vec![samples(who, what).iter().fold(0.0, |sum, one| sum + one)]
        };
        let row = |what: &str, unit: &str, goal: Option<f64>, samples: Vec<f64>| {
            row(&format!("{name}: {what}"), unit, goal, samples)
        };
        let gap = |what: &str, goal: Goal, who: usize| {
            versus(
                &format!("{name}: {what}, HAProxy"),
                "ms",
                goal,
                [samples(who, 0), samples(0, 0)],
            )
        };
        let goal = match fault {
            Fault::Alarm | Fault::Kill => Goal::RatioAtMost(0.333),
            Fault::Freeze => Goal::RatioAtMost(0.8),
            Fault::Minority => Goal::AtMost(2_000.0),
        };
        let mut rows = vec![gap("longest gap", goal, 1)];
        if fault == Fault::Freeze {
            rows.push(gap("the same, tuned alike", Goal::RatioAtMost(1.0), 2));
        }
        rows.extend([
            row("all errors through HAProxy", "errors", None, total(0, 1)),
            row("all errors through the proxy", "errors", Some(0.0), total(1, 1)),
            row("all lost through the proxy", "msgs", Some(0.0), total(1, 2)),
        ]);
        Ok(rows)
    }
}

pub(crate) async fn run(
    tandem: &Path,
    release: Release,
    rounds: u8,
    client: &Path,
) -> anyhow::Result<Vec<Value>> {
    let testbed = Testbed::start(Lab::new(tandem)?, Layout::RECOMMENDED, release, [1, 1]).await?;
    let (mut bench, mut rows) = (GapBench::start(testbed, client).await?, Vec::new());
    for (name, fault) in
        [("Alarm", Fault::Alarm), ("Broker killed", Fault::Kill), ("Broker frozen", Fault::Freeze)]
    {
        rows.extend(bench.rows(name, fault, rounds).await?);
    }
    drop(bench);

    let testbed =
        Testbed::start(Lab::isolated(tandem)?, Layout::RECOMMENDED, release, [3, 1]).await?;
    // The client gives its queue no type, so a policy or the vhost's default must replicate it.
    let mirrored = json!({ "pattern": "^confirm-gap-", "definition": { "ha-mode": "all" } });
    let (path, replicate) = match release {
        Release::V3_10 => ("policies/%2f/mirror", mirrored),
        Release::V4_2 | Release::V4_2Strict => {
            ("vhosts/%2f", json!({ "default_queue_type": "quorum" }))
        }
    };
    for cluster in [&testbed.a, &testbed.b] {
        cluster.brokers[0].api("PUT", path, replicate.clone()).await?;
    }
    let mut bench = GapBench::start(testbed, client).await?;
    rows.extend(bench.rows("Broker in a minority", Fault::Minority, rounds).await?);
    Ok(rows)
}
