//! How fast Tandem reacts, at its default settings.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::bail;
use serde_json::Value;
use tandem_client::{Client, RouteWatch};
use tandem_lab::{Alarm, Lab, Layout, Release, Testbed, WAIT_LIMIT};
use tandem_proto::v1::admin_client::AdminClient;
use tandem_proto::v1::routing_client::RoutingClient;
use tandem_proto::v1::{ResolveRequest, Route, SetRouteRequest};
use tokio::time::{sleep, timeout};

use super::BenchOptions;
use super::row::{millis, row};

/// For 5 s after a freeze, a broker counts as busy and an edge backs off. So each freeze waits this long.
const CALM: Duration = Duration::from_secs(6);

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    Alarm,
    Kill,
    Freeze,
}

pub(super) async fn run(
    lab: Lab,
    release: Release,
    options: &BenchOptions,
) -> anyhow::Result<Vec<Value>> {
    let mut testbed = Testbed::start(lab, Layout::RECOMMENDED, release, [1, 1]).await?;
    testbed.apply("").await?;
    let client = Client::builder(testbed.plane.context("proxy")?, "dc1").start()?;
    let mut route = client.watch("orders");

    let mut rows = Vec::new();
    let faults = [
        ("Alarm raised", Fault::Alarm, 300.0),
        ("Broker killed", Fault::Kill, 300.0),
        ("Broker frozen", Fault::Freeze, 1_500.0),
    ];
    for (name, fault, goal) in faults {
        let mut samples = Vec::new();
        for _ in 0..options.rounds {
            if matches!(fault, Fault::Freeze) {
                sleep(CALM).await;
            }
            samples.push(millis(fail_over(&mut testbed, &mut route, fault).await?));
        }
        rows.push(row(&format!("{name} to new directions"), "ms", Some(goal), samples));
    }
    let memory = testbed
        .plane
        .nodes
        .iter_mut()
        .map(|node| node.process()?.resident_mib())
        .collect::<anyhow::Result<Vec<_>>>()?;
    rows.push(row(
        "Idle node, the largest",
        "MiB",
        Some(30.0),
        memory.into_iter().reduce(f64::max).into_iter().collect(),
    ));

    let (mut outages, mut pauses) = (Vec::new(), Vec::new());
    for round in 0..options.rounds {
        let (outage, pause) = kill_leader(&mut testbed, round).await?;
        outages.push(millis(outage));
        pauses.push(millis(pause));
    }
    rows.push(row("Leader killed to the next commit", "ms", Some(1_200.0), outages));
    rows.push(row("Slowest Resolve on another node meanwhile", "ms", None, pauses));

    let mut samples = Vec::new();
    for _ in 0..options.rounds {
        samples.push(millis(leave_silent_node(&mut testbed, &client).await?));
    }
    rows.push(row("Node frozen to a client following another", "ms", Some(3_000.0), samples));

    let (moves, rate) = under_load(&testbed, Duration::from_secs(options.load_seconds)).await?;
    rows.push(row(
        &format!("Failovers in {} s of full load", options.load_seconds),
        "moves",
        Some(0.0),
        vec![moves as f64],
    ));
    rows.push(row("That load", "msg/s", None, vec![rate]));
    rows.extend(single_active(&mut testbed, &client, options.rounds).await?);
    Ok(rows)
}

/// Resolves when dc1's publishers are sent to `cluster`.
async fn directed_to(route: &mut RouteWatch, cluster: &str) -> anyhow::Result<SystemTime> {
    while route
        .current()
        .is_none_or(|directions| directions.publish.iter().all(|target| target.cluster != cluster))
    {
        timeout(WAIT_LIMIT, route.next()).await??;
    }
    Ok(SystemTime::now())
}

/// Injects a fault in a's broker, and repairs it. Returns the time from the fault to the new directions.
pub(crate) async fn fail_over(
    testbed: &mut Testbed,
    route: &mut RouteWatch,
    fault: Fault,
) -> anyhow::Result<Duration> {
    directed_to(route, "a").await?;
    // Faults fall at any point between two probes.
    sleep(Duration::from_millis(rand::random_range(500..700))).await;
    let broker = &mut testbed.a.brokers[0];
    let inject = async {
        let now = SystemTime::now();
        match fault {
            Fault::Alarm => return broker.raise(Alarm::Memory).await,
            Fault::Kill => broker.process()?.kill(),
            Fault::Freeze => broker.process()?.freeze(),
        }
        Ok(now)
    };
    let (began, ended) = tokio::try_join!(inject, directed_to(route, "b"))?;
    match fault {
        Fault::Alarm => broker.clear(Alarm::Memory).await?,
        Fault::Kill => broker.start().await?,
        Fault::Freeze => broker.process()?.thaw(),
    }
    testbed.plane.wait_for_health("a", "healthy").await?;
    testbed.wait_until_ready().await?;
    testbed.plane.ok(&["switch", "main", "--auto"]).await?;
    Ok(ended.duration_since(began)?)
}

/// Kills the leader. Returns the time to the next commit, and the slowest Resolve meanwhile.
async fn kill_leader(testbed: &mut Testbed, round: u8) -> anyhow::Result<(Duration, Duration)> {
    let leader = testbed.plane.leader().await?;
    let other = (testbed.plane.leader_index().await? + 1) % 4;
    let connection = testbed.plane.connect(other).await?;
    let (mut admin, mut routing) =
        (AdminClient::new(connection.clone()), RoutingClient::new(connection));
    let route = Route {
        name: format!("round-{round}"),
        pairs: [("main".into(), 1)].into(),
        ..Route::default()
    };
    let change = SetRouteRequest { route: Some(route), options: None };
    sleep(Duration::from_millis(rand::random_range(1_000..1_100))).await;

    let (began, mut slowest) = (Instant::now(), Duration::ZERO);
    testbed.plane.node(&leader)?.process()?.kill();
    let commit = async {
        while admin.set_route(change.clone()).await.is_err() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    let resolve = async {
        loop {
            let asked = Instant::now();
            if let Err(status) = routing
                .resolve(ResolveRequest {
                    route: "orders".into(),
                    site: "dc1".into(),
                    up_to_date: false,
                })
                .await
            {
                return status;
            }
            slowest = slowest.max(asked.elapsed());
            sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::select! {
        committed = timeout(WAIT_LIMIT, commit) => committed?,
        status = resolve => bail!("Resolve failed while there was no leader: {status}"),
    }
    let outage = began.elapsed();
    let node = testbed.plane.node(&leader)?;
    node.start().await?;
    let address = node.address();
    testbed
        .plane
        .until(&["status", "--endpoint", &address], |status| status["quorum"] == true)
        .await?;
    Ok((outage, slowest))
}

/// Loads both clusters fully. Returns how often publishers were moved, and the messages per second.
async fn under_load(testbed: &Testbed, time: Duration) -> anyhow::Result<(usize, f64)> {
    let before = testbed.plane.events("moved").await?.len();
    let (delivered, mut tasks) = (Arc::new(AtomicU64::new(0)), tokio::task::JoinSet::new());
    for cluster in [&testbed.a, &testbed.b] {
        super::load::start(&cluster.brokers[0].amqp(), &delivered, &mut tasks);
    }
    if let Ok(ended) = timeout(time, tasks.join_next()).await {
        bail!("the load ended early: {ended:?}");
    }
    let rate = delivered.load(Ordering::Relaxed) as f64 / time.as_secs_f64();
    tasks.shutdown().await;
    let moves = testbed.plane.events("moved").await?;
    moves[before..].iter().for_each(|moved| println!("  {moved}"));
    Ok((moves.len() - before, rate))
}

async fn when(condition: impl Fn() -> bool) -> anyhow::Result<()> {
    let wait = async {
        while !condition() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    Ok(timeout(WAIT_LIMIT, wait).await?)
}

async fn leave_silent_node(testbed: &mut Testbed, client: &Client) -> anyhow::Result<Duration> {
    when(|| client.node().is_some()).await?;
    sleep(CALM).await;
    let (followed, began) = (client.node(), Instant::now());
    let process = testbed.plane.node(followed.as_deref().unwrap_or_default())?.process()?;
    process.freeze();
    when(|| client.node().is_some() && client.node() != followed).await?;
    process.thaw();
    Ok(began.elapsed())
}

/// Measures the time from freezing the active cluster's broker, which is the slowest fault to detect, to a
/// lease on the other cluster.
async fn single_active(
    testbed: &mut Testbed,
    client: &Client,
    rounds: u8,
) -> anyhow::Result<Vec<Value>> {
    testbed
        .plane
        .ok(&[
            "apply",
            "-f",
            &testbed.write_fleet("mode = \"single-active\"\nfailback_after = \"never\"")?,
        ])
        .await?;
    let (lease, mut rows) = (client.lease("main"), Vec::new());
    for (name, goal, lose_leader) in [
        ("Single-active: broker frozen to a new lease", 6_000.0, false),
        ("The same, with the leader killed too", 10_000.0, true),
    ] {
        let mut samples = Vec::new();
        for _ in 0..rounds {
            testbed.plane.until(&["status"], |status| status["pairs"][0]["ready"] == true).await?;
            sleep(CALM).await;
            when(|| lease.permits("a") || lease.permits("b")).await?;
            let (open, other) =
                if lease.permits("a") { (&mut testbed.a, "b") } else { (&mut testbed.b, "a") };
            let leader = testbed.plane.leader().await?;
            let (broker, leader, began) =
                (open.brokers[0].process()?, testbed.plane.node(&leader)?, Instant::now());
            broker.freeze();
            if lose_leader {
                leader.process()?.kill();
            }
            when(|| lease.permits(other)).await?;
            samples.push(millis(began.elapsed()));
            broker.thaw();
            if lose_leader {
                leader.start().await?;
            }
        }
        rows.push(row(name, "ms", Some(goal), samples));
    }
    Ok(rows)
}
