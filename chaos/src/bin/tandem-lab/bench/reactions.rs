//! How fast Tandem reacts, at its default settings.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::bail;
use serde_json::Value;
use tandem_client::{Client, RouteWatch};
use tandem_lab::{Alarm, Lab, Layout, PATIENCE, Release, Stand};
use tandem_proto::v1::admin_client::AdminClient;
use tandem_proto::v1::routing_client::RoutingClient;
use tandem_proto::v1::{ResolveRequest, Route, SetRouteRequest};
use tokio::time::{sleep, timeout};

use super::Bench;
use super::row::{millis, row};

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    Alarm,
    Kill,
    Freeze,
}

pub(super) async fn run(lab: Lab, release: Release, options: &Bench) -> anyhow::Result<Vec<Value>> {
    let mut stand = Stand::start(lab, Layout::RECOMMENDED, release, [1, 1]).await?;
    stand.apply("").await?;
    let client = Client::builder(stand.plane.context("proxy")?, "dc1").start()?;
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
            samples.push(millis(fail_over(&mut stand, &mut route, fault).await?));
        }
        rows.push(row(&format!("{name} to new directions"), "ms", Some(goal), samples));
    }
    let memory = stand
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
        let (outage, pause) = kill_leader(&mut stand, round).await?;
        outages.push(millis(outage));
        pauses.push(millis(pause));
    }
    rows.push(row("Leader killed to the next commit", "ms", Some(1_200.0), outages));
    rows.push(row("Slowest Resolve on another node meanwhile", "ms", None, pauses));

    let mut samples = Vec::new();
    for _ in 0..options.rounds {
        samples.push(millis(leave_silent_node(&mut stand, &client).await?));
    }
    rows.push(row("Node frozen to a client following another", "ms", Some(3_000.0), samples));

    let (moves, rate) = under_load(&stand, Duration::from_secs(options.load_seconds)).await?;
    rows.push(row(
        &format!("Failovers in {} s of full load", options.load_seconds),
        "moves",
        Some(0.0),
        vec![moves as f64],
    ));
    rows.push(row("That load", "msg/s", None, vec![rate]));
    rows.extend(single_active(&mut stand, &client, options.rounds).await?);
    Ok(rows)
}

/// Resolves when dc1's publishers are sent to `cluster`.
async fn directed_to(route: &mut RouteWatch, cluster: &str) -> anyhow::Result<SystemTime> {
    while route
        .current()
        .is_none_or(|directions| directions.publish.iter().all(|target| target.cluster != cluster))
    {
        timeout(PATIENCE, route.next()).await??;
    }
    Ok(SystemTime::now())
}

pub(crate) async fn fail_over(
    stand: &mut Stand,
    route: &mut RouteWatch,
    fault: Fault,
) -> anyhow::Result<Duration> {
    directed_to(route, "a").await?;
    // Faults fall at any point between two probes.
    sleep(Duration::from_millis(rand::random_range(500..700))).await;
    let broker = &mut stand.a.brokers[0];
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
    stand.plane.sees("a", "healthy").await?;
    stand.ready().await?;
    stand.plane.ok(&["switch", "main", "--auto"]).await?;
    Ok(ended.duration_since(began)?)
}

/// Gives the time to the next commit, and the longest that a Resolve took in it.
async fn kill_leader(stand: &mut Stand, round: u8) -> anyhow::Result<(Duration, Duration)> {
    let leader = stand.plane.leader().await?;
    let other = (stand.plane.leader_index().await? + 1) % 4;
    let connection = stand.plane.connect(other).await?;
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
    stand.plane.node(&leader)?.process()?.kill();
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
        committed = timeout(PATIENCE, commit) => committed?,
        status = resolve => bail!("Resolve failed while there was no leader: {status}"),
    }
    let outage = began.elapsed();
    let node = stand.plane.node(&leader)?;
    node.start().await?;
    let address = node.address();
    stand
        .plane
        .until(&["status", "--endpoint", &address], |status| status["quorum"] == true)
        .await?;
    Ok((outage, slowest))
}

/// Gives how often publishers were moved, and the messages per second.
async fn under_load(stand: &Stand, time: Duration) -> anyhow::Result<(usize, f64)> {
    let before = stand.plane.events("moved").await?.len();
    let (delivered, mut tasks) = (Arc::new(AtomicU64::new(0)), tokio::task::JoinSet::new());
    for cluster in [&stand.a, &stand.b] {
        super::load::start(&cluster.brokers[0].amqp(), &delivered, &mut tasks);
    }
    if let Ok(ended) = timeout(time, tasks.join_next()).await {
        bail!("the load ended early: {ended:?}");
    }
    let rate = delivered.load(Ordering::Relaxed) as f64 / time.as_secs_f64();
    tasks.shutdown().await;
    let moves = stand.plane.events("moved").await?;
    moves[before..].iter().for_each(|moved| println!("  {moved}"));
    Ok((moves.len() - before, rate))
}

async fn when(condition: impl Fn() -> bool) -> anyhow::Result<()> {
    let wait = async {
        while !condition() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    Ok(timeout(PATIENCE, wait).await?)
}

async fn leave_silent_node(stand: &mut Stand, client: &Client) -> anyhow::Result<Duration> {
    when(|| client.node().is_some()).await?;
    let (followed, began) = (client.node(), Instant::now());
    let process = stand.plane.node(followed.as_deref().unwrap_or_default())?.process()?;
    process.freeze();
    when(|| client.node().is_some() && client.node() != followed).await?;
    process.thaw();
    Ok(began.elapsed())
}

/// From the freezing of the open cluster's broker, the slowest fault to see, to a lease on the other.
async fn single_active(
    stand: &mut Stand,
    client: &Client,
    rounds: u8,
) -> anyhow::Result<Vec<Value>> {
    stand
        .plane
        .ok(&[
            "apply",
            "-f",
            &stand.write_fleet("mode = \"single-active\"\nfailback_after = \"never\"")?,
        ])
        .await?;
    let (lease, mut rows) = (client.lease("main"), Vec::new());
    for (name, goal, lose_leader) in [
        ("Single-active: broker frozen to a new lease", 6_000.0, false),
        ("The same, with the leader killed too", 10_000.0, true),
    ] {
        let mut samples = Vec::new();
        for _ in 0..rounds {
            stand.plane.until(&["status"], |status| status["pairs"][0]["ready"] == true).await?;
            when(|| lease.permits("a") || lease.permits("b")).await?;
            let (open, other) =
                if lease.permits("a") { (&mut stand.a, "b") } else { (&mut stand.b, "a") };
            let leader = stand.plane.leader().await?;
            let (broker, leader, began) =
                (open.brokers[0].process()?, stand.plane.node(&leader)?, Instant::now());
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
