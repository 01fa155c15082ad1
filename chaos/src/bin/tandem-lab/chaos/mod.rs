//! Real nodes and brokers in network namespaces, with a ledger of messages and a history of changes.

mod cgroup;
mod edges;
mod faults;
mod flood;
mod leases;
mod power_cut;
mod register;
mod splits;
mod systemd;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::ValueEnum;
use edges::Edges;
use faults::{Fault, Scene};
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use register::Register;
use serde_json::{Value, json};
use tandem_lab::three_brokers::{self, Change, Report};
use tandem_lab::{Host, Lab, Layout, Queue, Release, Stand, Tally, Traffic};

const RANDOM_FAULTS: usize = 5;
const QUICK_RETURN: &str = r#"failback_after = "1s""#;

#[derive(clap::Args)]
pub(crate) struct Chaos {
    /// The scenarios to run. By default, all
    scenarios: Vec<String>,
    /// The seed of the random scenario
    #[arg(long, env = "SEED", default_value_t = rand::random())]
    seed: u64,
    /// How often the power is cut
    #[arg(long, env = "POWER_CUTS", default_value_t = 50)]
    power_cuts: u32,
    /// Where to write the results
    #[arg(long)]
    json: PathBuf,
}

/// Scenarios that share one set of processes.
struct Set {
    layout: Layout,
    brokers: [usize; 2],
    single_active: bool,
    scenarios: Vec<(String, Vec<Fault>)>,
}

fn sets(seed: u64, release: Release) -> [Set; 4] {
    let between = |first: Fault, last: Fault| -> Vec<Fault> {
        // RabbitMQ 4 has no mirrored queues.
        let exists =
            |fault: &Fault| *fault != Fault::BrokerCutOffMirrored || release == Release::V3_10;
        let all = Fault::value_variants().iter().copied();
        all.filter(|fault| (first..=last).contains(fault) && exists(fault)).collect()
    };
    let set = |layout: Layout, brokers: [usize; 2], prefix: &str, faults: &[Fault]| {
        let scenarios = faults.iter().map(|fault| {
            let name = fault.to_possible_value().unwrap_or_default();
            (format!("{prefix}{}", name.get_name()), vec![*fault])
        });
        Set { layout, brokers, single_active: false, scenarios: scenarios.collect() }
    };
    let usual = between(Fault::LeaderKilled, Fault::SlowLink);
    let mut first = set(Layout::RECOMMENDED, [1, 1], "", &usual);
    let mut random = rand::rngs::StdRng::seed_from_u64(seed);
    let random = (0..RANDOM_FAULTS).filter_map(|_| usual.choose(&mut random).copied());
    first.scenarios.push(("random".to_owned(), random.collect()));
    let leased = [Fault::ActiveSiteIsolated, Fault::LeaderChangeUnderLease];
    [
        first,
        set(Layout(2, 2, false), [1, 1], "no-witness-", &[Fault::Dc1Lost, Fault::Dc2Lost]),
        set(Layout::SMALL, [3, 1], "", &between(Fault::BrokerCutOff, Fault::SplitUnderIgnore)),
        Set { single_active: true, ..set(Layout::RECOMMENDED, [1, 1], "", &leased) },
    ]
}

pub(crate) async fn run(tandem: &Path, release: Release, options: &Chaos) -> anyhow::Result<()> {
    let sets = sets(options.seed, release);
    let known: Vec<&str> = sets
        .iter()
        .flat_map(|set| &set.scenarios)
        .map(|(name, _)| name.as_str())
        .chain(["three-brokers", "power-cut", "flood", "systemd"])
        .collect();
    if let Some(unknown) = options.scenarios.iter().find(|name| !known.contains(&name.as_str())) {
        bail!("there is no scenario {unknown:?}; there are {}", known.join(", "));
    }
    let wanted = |name: &str| {
        options.scenarios.is_empty() || options.scenarios.iter().any(|wanted| wanted == name)
    };
    println!("RabbitMQ {}, seed {}", release.name(), options.seed);
    println!(
        "{:<26} {:<6} {:>9} {:>4} {:>5} {:>8} {:>7} {:>5}  NOTES",
        "SCENARIO", "RESULT", "CONFIRMED", "LOST", "DUPL.", "STRANDED", "GAP MS", "OPS"
    );

    let mut rows = Vec::new();
    for set in &sets {
        let mut running = None;
        for (name, faults) in set.scenarios.iter().filter(|(name, _)| wanted(name)) {
            let (mut stand, hosts) = match running.take() {
                Some(running) => running,
                None => set_up(tandem, release, set).await?,
            };
            let result = scenario(&mut stand, &hosts, set, faults).await;
            tandem_lab::network::heal()?;
            // What a failure leaves behind is no fair start for the next scenario.
            match &result {
                Ok(_) => running = Some((stand, hosts)),
                Err(_) => stand.lab.keep(),
            }
            rows.push(report(name, result));
        }
    }
    if wanted("three-brokers") {
        rows.extend(three_brokers(tandem, release).await?);
    }
    if wanted("power-cut") {
        let result = power_cut::run(&Lab::isolated(tandem)?, options.power_cuts).await;
        let notes = format!("{} cuts, no acknowledged change lost", options.power_cuts);
        rows.push(report(
            "power-cut",
            result.map(|operations| json!({ "operations": operations, "notes": notes })),
        ));
    }
    if wanted("flood") {
        rows.push(report("flood", flood::run(&Lab::new(tandem)?).await));
    }
    if wanted("systemd") {
        rows.push(report("systemd", systemd::run(Lab::new(tandem)?, release).await));
    }
    std::fs::write(
        &options.json,
        serde_json::to_string_pretty(
            &json!({ "rabbitmq": release.name(), "seed": options.seed, "scenarios": rows }),
        )?,
    )?;
    ensure!(rows.iter().all(|row| row["passed"] == true), "a promise was broken");
    Ok(())
}

/// Each change starts from the one before, so a failure ends them.
async fn three_brokers(tandem: &Path, release: Release) -> anyhow::Result<Vec<Value>> {
    let mut scene = three_brokers::Scene::start(Lab::new(tandem)?, release).await?;
    let mut rows = Vec::new();
    for (name, change) in [
        ("grow", Change::Grow),
        ("rolling-restart", Change::RollingRestart),
        ("crash", Change::Crash),
        ("shrink", Change::Shrink),
    ] {
        let row = scene.suffer(change).await.map(|Report { proxied, direct }| {
            let total = |count: fn(&Tally) -> usize| proxied.iter().map(count).sum::<usize>();
            let Tally { confirmed, lost, nacked, .. } = direct;
            let notes = format!("directly, {lost} of {confirmed} lost and {nacked} nacked");
            json!({ "confirmed": total(|it| it.confirmed), "lost": total(|it| it.lost), "notes": notes })
        });
        let has_failed = row.is_err();
        rows.push(report(&format!("three-brokers-{name}"), row));
        if has_failed {
            scene.stand.lab.keep();
            break;
        }
    }
    Ok(rows)
}

async fn set_up(tandem: &Path, release: Release, set: &Set) -> anyhow::Result<(Stand, [Host; 2])> {
    let stand = Stand::start(Lab::isolated(tandem)?, set.layout, release, set.brokers).await?;
    let mode = if set.single_active { "single-active" } else { "active-active" };
    let fleet = stand.write_fleet(&format!("{QUICK_RETURN}\nmode = {mode:?}"))?;
    stand.plane.ok(&["apply", "-f", &fleet]).await?;
    stand.ready().await?;
    let hosts = [stand.lab.host(), stand.lab.host()];
    Ok((stand, hosts))
}

fn report(name: &str, result: anyhow::Result<Value>) -> Value {
    let passed = result.is_ok();
    let mut row = result.unwrap_or_else(|error| json!({ "notes": format!("{error:#}") }));
    (row["name"], row["passed"]) = (name.into(), passed.into());
    let [confirmed, lost, duplicated, stranded, gap, operations] =
        ["confirmed", "lost", "duplicated", "stranded", "longest_gap_ms", "operations"]
            .map(|key| row[key].as_u64().map_or("-".into(), |n| n.to_string()));
    let (result, notes) =
        (if passed { "ok" } else { "FAILED" }, row["notes"].as_str().unwrap_or_default());
    println!(
        "{name:<26} {result:<6} {confirmed:>9} {lost:>4} {duplicated:>5} {stranded:>8} {gap:>7} {operations:>5}  {notes}"
    );
    row
}

/// The queue of dc1's application. A classic one lives on the broker that will be cut off.
async fn queue_for(stand: &Stand, host: &Host, faults: &[Fault]) -> anyhow::Result<Queue> {
    let (kind, mirrored) = match faults {
        [Fault::BrokerCutOffMirrored] => ("classic", true),
        [Fault::BrokerCutOffClassic] => ("classic", false),
        _ => return Ok(Queue::new("quorum")),
    };
    let (queue, broker) = (Queue::new(kind), stand.a.brokers.last().context("a has no broker")?);
    if mirrored {
        broker.ctl(&["set_policy", "mirror", &queue.name, r#"{"ha-mode":"all"}"#]).await?;
    }
    let (endpoint, name) = (broker.amqp(), queue.name.clone());
    let declare = async move { tandem_lab::connect(&endpoint, &name, kind).await.map(drop) };
    host.runtime()?.spawn(declare).await??;
    Ok(queue)
}

async fn scenario(
    stand: &mut Stand,
    hosts: &[Host; 2],
    set: &Set,
    faults: &[Fault],
) -> anyhow::Result<Value> {
    let start = async |host: &Host, site: &str, queue: Queue| {
        Traffic::start_on(&host.runtime()?, stand.plane.context("proxy")?, site, queue).await
    };
    let traffic = [
        start(&hosts[0], "dc1", queue_for(stand, &hosts[0], faults).await?).await?,
        start(&hosts[1], "dc2", Queue::new("quorum")).await?,
    ];
    let edges = Edges::start(stand, &hosts[0]).await?;
    let homes = if set.single_active { ["a", "a"] } else { ["a", "b"] };
    // RabbitMQ 3.10 may not recover a quorum queue that it declared just before it was killed.
    for (traffic, cluster) in traffic.iter().zip(homes) {
        traffic
            .until("the queues have been in use for a while", |ledger| {
                ledger.counts(Duration::ZERO, &[]).by_cluster.get(cluster) > Some(&300)
            })
            .await?;
    }
    let register = Register::start(stand.plane.context("admin")?);
    let mut scene =
        Scene { stand, hosts, traffic: &traffic, homes, stranded: 0, notes: Vec::new() };
    for fault in faults {
        scene.suffer(*fault).await.map_err(|error| error.context(format!("{fault:?}")))?;
    }
    scene.notes.push(edges.finish().await?);
    let (notes, stranded) = (scene.notes.join(", "), scene.stranded);
    if set.single_active {
        leases::check_one_at_a_time(&traffic)?;
    }

    let operations = register.finish().await?;
    let counts = futures::future::join_all(traffic.map(Traffic::finish)).await;
    let total = |count: fn(&tandem_ledger::Counts) -> u64| counts.iter().map(count).sum::<u64>();
    ensure!(total(|counts| counts.lost) == 0, "confirmed messages were lost: {counts:?}");

    Ok(json!({
        "confirmed": total(|counts| counts.confirmed),
        "lost": total(|counts| counts.lost),
        "duplicated": total(|counts| counts.duplicated),
        "stranded": stranded,
        "longest_gap_ms": counts.iter().map(|counts| counts.longest_gap).max().unwrap_or(Duration::ZERO).as_millis() as u64,
        "operations": operations,
        "notes": notes,
    }))
}
