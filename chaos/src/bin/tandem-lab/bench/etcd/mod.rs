//! The control plane beside etcd: three members each, with TLS and fsync, under the same loads.

mod cluster;
mod loads;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use cluster::Etcd;
use futures::{StreamExt, TryStreamExt};
use loads::{Calls, Watch, Watchers};
use prost::Message;
use serde_json::Value;
use tandem_lab::{Lab, Layout, Process, Release, Testbed};
use tandem_proto::v1::WatchRequest;
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::generate;
use super::grpc::{Call, Target};
use super::routes::{self, name};
use super::row::{Goal, Rounds, millis, quantile};

const ROUTES: usize = 10_000;
const RUN: Duration = Duration::from_secs(3);
const TANDEM: usize = 0;
const ETCD: usize = 1;

#[derive(Message)]
struct WatchUpdate {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    directions: Vec<Bytes>,
}

/// The same work, in the API of one side: Tandem or etcd.
struct Workload {
    reads: Calls,
    /// Changes of a random route or key.
    changes: Calls,
    watch: Watch,
    /// Changes of the route or key that is watched.
    watched_changes: Calls,
}

fn any_route() -> usize {
    rand::random_range(0..ROUTES)
}

/// Each change gives a weight that its route does not have, so that none is without effect.
fn reweigh(route: usize) -> Call {
    static WEIGHT: AtomicU32 = AtomicU32::new(0);
    routes::set(route, "main", 1_000 + WEIGHT.fetch_add(1, Ordering::Relaxed) % 999_000)
}

fn tandem_work() -> Workload {
    let request = WatchRequest { route: name(0), site: "dc1".into(), ..WatchRequest::default() };
    Workload {
        reads: Arc::new(|| routes::resolve(any_route())),
        changes: Arc::new(|| reweigh(any_route())),
        watch: Watch {
            call: Call::new(routes::WATCH, &request),
            shares_stream: false,
            has_change: |answer| Ok(!WatchUpdate::decode(answer)?.directions.is_empty()),
        },
        watched_changes: Arc::new(|| reweigh(0)),
    }
}

/// Fills etcd with a key for each route, so that a get is answered with as many bytes as a Resolve.
async fn etcd_work(etcd: &Target, tandem: &Target) -> anyhow::Result<Workload> {
    let (connection, wanted) =
        (etcd.connect().await?, tandem.connect().await?.call(&routes::resolve(0)).await?.len());
    connection.call(&cluster::put(name(0), wanted)).await?;
    let bytes = wanted * 2 - connection.call(&cluster::get(name(0))).await?.len();
    let puts = futures::stream::iter(0..ROUTES).map(|i| cluster::put(name(i), bytes));
    puts.map(Ok)
        .try_for_each_concurrent(64, async |put| connection.call(&put).await.map(drop))
        .await?;
    let given = connection.call(&cluster::get(name(ROUTES - 1))).await?.len();
    ensure!(
        given.abs_diff(wanted) <= 8,
        "etcd answers with {given} bytes, and Tandem with {wanted}"
    );
    // A put is made as large as a SetRoute.
    let small = reweigh(0).size() - cluster::put(name(0), 1).size() + 1;
    Ok(Workload {
        reads: Arc::new(|| cluster::get(name(any_route()))),
        changes: Arc::new(move || cluster::put(name(any_route()), small)),
        watch: Watch {
            call: cluster::watch(name(0)),
            shares_stream: false,
            has_change: cluster::has_events,
        },
        watched_changes: Arc::new(move || cluster::put(name(0), bytes)),
    })
}

/// Both systems, running side by side. A `side` is [`TANDEM`] or [`ETCD`].
struct EtcdBench {
    generator: Handle,
    work: [Workload; 2],
    nodes: Vec<Target>,
    etcd: Etcd,
    testbed: Testbed,
}

impl EtcdBench {
    async fn start(lab: Lab, release: Release) -> anyhow::Result<Self> {
        let testbed = Testbed::start(lab, Layout(2, 1, false), release, [1, 1]).await?;
        testbed.apply("").await?;
        let file = std::fs::read_to_string(testbed.write_fleet("")?)?
            + &routes::tables(ROUTES, |_| "main".into());
        testbed.plane.ok(&["apply", "-f", &testbed.lab.write("routes.toml", file)?]).await?;
        let (etcd, nodes) = (Etcd::start(&testbed.lab).await?, Target::nodes(&testbed.plane)?);
        let leader = &nodes[testbed.plane.leader_index().await?];
        let work = [tandem_work(), etcd_work(&etcd.targets[etcd.leader().await?], leader).await?];
        Ok(Self { generator: testbed.lab.host().runtime()?, work, nodes, etcd, testbed })
    }

    /// Returns the index of that side's leader.
    async fn leader(&self, side: usize) -> anyhow::Result<usize> {
        if side == TANDEM {
            self.testbed.plane.leader_index().await
        } else {
            self.etcd.leader().await
        }
    }

    fn target(&self, side: usize, member: usize) -> Target {
        [&self.nodes, &self.etcd.targets][side][member].clone()
    }

    fn process(&mut self, side: usize, member: usize) -> anyhow::Result<&mut Process> {
        match side {
            TANDEM => self.testbed.plane.nodes[member].process(),
            _ => Ok(&mut self.etcd.processes[member]),
        }
    }

    fn processor_time(&mut self, side: usize) -> anyhow::Result<Duration> {
        (0..3).map(|member| self.process(side, member)?.processor_time()).sum()
    }

    /// Returns the calls per second, and the three members' processor time per call in microseconds.
    async fn saturate(
        &mut self,
        side: usize,
        calls: fn(&Workload) -> &Calls,
    ) -> anyhow::Result<[f64; 2]> {
        let (target, calls) =
            (self.target(side, self.leader(side).await?), Arc::clone(calls(&self.work[side])));
        let before = self.processor_time(side)?;
        let (count, time) = generate(&self.generator, loads::saturate(target, calls, RUN)).await?;
        Ok([count / time.as_secs_f64(), millis(self.processor_time(side)? - before) * 1e3 / count])
    }

    async fn pace(&mut self, side: usize, rate: f64) -> anyhow::Result<[f64; 3]> {
        let (target, calls) =
            (self.target(side, self.leader(side).await?), Arc::clone(&self.work[side].reads));
        let before = self.processor_time(side)?;
        let mut times = generate(&self.generator, loads::pace(target, calls, rate, RUN)).await?;
        let used = millis(self.processor_time(side)? - before) * 1e3 / times.len() as f64;
        Ok([quantile(&mut times, 0.5), quantile(&mut times, 0.99), used])
    }

    /// Returns the p99 from a change to a watcher, the members' processor time per change and watcher, and
    /// the leader's memory.
    async fn watch(&mut self, side: usize) -> anyhow::Result<[f64; 3]> {
        const CHANGES: usize = 10;
        let leader = self.leader(side).await?;
        let (target, Workload { watch, watched_changes, .. }) =
            (self.target(side, leader), &self.work[side]);
        let watched_changes = Arc::clone(watched_changes);
        let mut watchers =
            generate(&self.generator, Watchers::start(target.clone(), watch.clone())).await?;
        let before = self.processor_time(side)?;
        let follow = async move {
            Ok((watchers.follow(&target, &watched_changes, CHANGES).await?, watchers))
        };
        let (p99, watchers) = generate(&self.generator, follow).await?;
        let time = millis(self.processor_time(side)? - before) * 1e3 / (CHANGES * 10_000) as f64;
        let memory = self.process(side, leader)?.resident_mib()?;
        drop(watchers);
        Ok([p99, time, memory])
    }

    /// Kills the leader, or freezes it. Returns the milliseconds until a change commits through another
    /// member.
    async fn outage(&mut self, side: usize, kills: bool) -> anyhow::Result<[f64; 1]> {
        let leader = self.leader(side).await?;
        let connection = self.target(side, (leader + 1) % 3).connect().await?;
        connection.call(&(self.work[side].changes)()).await?;
        // Faults fall at any point between two heartbeats.
        sleep(Duration::from_millis(rand::random_range(1_000..1_100))).await;
        let (process, since) = (self.process(side, leader)?, Instant::now());
        if kills {
            process.kill()
        } else {
            process.freeze()
        }
        let commit = loads::first_commit(connection, Arc::clone(&self.work[side].changes), since);
        let outage = generate(&self.generator, commit).await?;
        match (kills, side) {
            (false, _) => self.process(side, leader)?.thaw(),
            (true, TANDEM) => self.testbed.plane.nodes[leader].start().await?,
            (true, _) => self.etcd.processes[leader] = self.etcd.spawn(leader)?,
        }
        // A change through the old leader shows that it is back.
        tandem_lab::eventually("the member is back", async || {
            self.target(side, leader).connect().await?.call(&(self.work[side].changes)()).await
        })
        .await?;
        Ok([millis(outage)])
    }
}

pub(super) async fn run(lab: Lab, release: Release, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let mut bench = EtcdBench::start(lab, release).await?;
    let processor = |name: &'static str| (name, "µs", Goal::None);

    let reads =
        Rounds::interleave(rounds, async |side| bench.saturate(side, |work| &work.reads).await)
            .await?;
    let mut rows = reads.rows([
        ("Resolve; etcd's serializable get", "/s", Goal::RatioAtLeast(8.6)),
        processor("Servers' processor time for a Resolve; etcd"),
    ]);
    let rate = rows[0]["peer"].as_f64().unwrap_or_default() / 2.0;
    rows.extend(Rounds::interleave(rounds, async |side| bench.pace(side, rate).await).await?.rows(
        [
            ("Resolve at half of etcd's top rate, p50; etcd", "ms", Goal::None),
            ("Resolve at half of etcd's top rate, p99; etcd", "ms", Goal::RatioAtMost(0.5)),
            processor("Servers' processor time for a Resolve at that rate; etcd"),
        ],
    ));
    // Watchers are measured before the flood of changes, whose history would count as their memory. The
    // cheaper kind of watch goes first, since etcd is slow to release memory.
    for (shares_stream, peer) in [(true, "etcd, ten on a stream"), (false, "etcd, a stream each")] {
        bench.work[ETCD].watch.shares_stream = shares_stream;
        rows.extend(Rounds::interleave(rounds, async |side| bench.watch(side).await).await?.rows(
            [
                (
                    &format!("One change to 10,000 watchers, p99; {peer}"),
                    "ms",
                    Goal::RatioAtMost(0.5),
                ),
                (&format!("Servers' processor time for each; {peer}"), "µs", Goal::None),
                (&format!("Memory with those watchers; {peer}"), "MiB", Goal::RatioAtMost(0.5)),
            ],
        ));
    }
    let changes =
        Rounds::interleave(rounds, async |side| bench.saturate(side, |work| &work.changes).await)
            .await?;
    rows.extend(changes.rows([
        ("Committed changes, 64 in flight; etcd's put", "/s", Goal::RatioAtLeast(2.2)),
        processor("Servers' processor time for a change; etcd"),
    ]));
    for (kills, name, goal) in [
        (true, "Outage of changes, the leader killed; etcd", Goal::RatioAtMost(0.7)),
        (false, "Outage of changes, the leader frozen; etcd", Goal::None),
    ] {
        rows.extend(
            Rounds::interleave(rounds, async |side| bench.outage(side, kills).await)
                .await?
                .rows([(name, "ms", goal)]),
        );
    }
    Ok(rows)
}
