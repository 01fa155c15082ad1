//! A node's memory with 100,000 topics and 10,000 applications. No machine of the lab has room for
//! their brokers, so the fleet names addresses at which nothing listens.

use anyhow::Context;
use serde_json::Value;
use tandem_core::apps::{AccessSpec, AppCommand, Approval, IssueKey, KeyId};
use tandem_core::base::{AppName, PairName, RouteName};
use tandem_core::fleet::{MoveCommand, PairLoad};
use tandem_core::state::{Command, Proposal, State};
use tandem_lab::{ControlPlane, Lab, Layout, Process, eventually};

use super::row::row;

const TOPICS: usize = 100_000;
const APPLICATIONS: usize = 10_000;
const PAIRS: usize = 20;
/// The allocator keeps freed memory for a while before it gives it back.
const REST: std::time::Duration = std::time::Duration::from_secs(10);

fn fleet(lab: &Lab) -> String {
    let ip = lab.host().ip;
    let pairs = (0..PAIRS).map(|pair| {
        let clusters = [1, 2].map(|site| {
            let port = 22_000 + pair * 10 + site;
            format!(
                "[[cluster]]\nname = \"c{pair}-{site}\"\nsite = \"dc{site}\"\nusername = \"tandem\"\npassword = \"none\"\n\
                 brokers = [{{ amqp = \"amqp://{ip}:{port}\", management = \"http://{ip}:1{}\" }}]\n",
                port % 10_000
            )
        });
        format!("{}[[pair]]\nname = \"p{pair}\"\nclusters = [\"c{pair}-1\", \"c{pair}-2\"]\n", clusters.concat())
    });
    pairs.collect()
}

fn run_on(state: &mut State, command: Command) -> anyhow::Result<()> {
    let (actor, (at, note, request_id, if_revision)) = ("admin".to_owned(), Default::default());
    state.apply(
        state.revision() + 1,
        Proposal { actor, at, note, request_id, if_revision, command },
    )?;
    Ok(())
}

/// Each topic has a queue, a producer and a consumer, and each of those a key.
fn fill(state: &mut State) -> anyhow::Result<()> {
    let application = |i: usize| AppName::from(format!("application-{}", i % APPLICATIONS));
    for i in 0..APPLICATIONS {
        run_on(
            state,
            Command::Apps(AppCommand::Create(application(i), format!("team-{}", i / 10))),
        )?;
    }
    for i in 0..TOPICS {
        let (topic, pair) = (
            RouteName::from(format!("department.topic-{i}")),
            PairName::from(format!("p{}", i % PAIRS)),
        );
        let spec = AccessSpec {
            topic: topic.clone(),
            pair: None,
            vhost: None,
            exchange_type: None,
            queues: vec![format!("{topic}.queue")],
            bindings: Vec::new(),
            producers: vec![application(i)],
            consumers: vec![application(i + 1)],
            rate: 10,
            adopt: false,
        };
        run_on(state, Command::Apps(AppCommand::RequestAccess(spec)))?;
        let (id, loads) =
            (state.apps().last_request_id(), [(pair.clone(), PairLoad::default())].into());
        run_on(
            state,
            Command::Apps(AppCommand::Approve(Approval {
                id,
                pair: Some(pair),
                loads,
                ..Approval::default()
            })),
        )?;
        while let Some(since) = state.fleet().moves().get(&topic).map(|moving| moving.since) {
            run_on(state, Command::Move(MoveCommand::Advance(vec![(topic.clone(), since, None)])))?;
        }
        for application in [application(i), application(i + 1)] {
            let issue = IssueKey {
                lifetime: None,
                application,
                topic: topic.clone(),
                id: KeyId(rand::random()),
                hash: rand::random(),
                overlap: None,
            };
            run_on(state, Command::Apps(AppCommand::IssueKey(issue)))?;
        }
    }
    Ok(())
}

/// Returns the largest node's memory now, once it has rested, and at its peak.
async fn memory(plane: &mut ControlPlane, when: &str) -> anyhow::Result<[Value; 3]> {
    let mut largest = |measure: fn(&Process) -> anyhow::Result<f64>| {
        let mut all = plane.nodes.iter_mut().map(|node| measure(node.process()?));
        all.try_fold(0.0_f64, |most, one| anyhow::Ok(most.max(one?))).map(|most| vec![most])
    };
    let at_once = largest(Process::resident_mib)?;
    tokio::time::sleep(REST).await;
    let name = |what: &str| format!("100,000 topics, {when}: {what}");
    Ok([
        row(&name("the largest node"), "MiB", None, at_once),
        row(&name("the same, 10 s later"), "MiB", Some(300.0), largest(Process::resident_mib)?),
        row(&name("its peak"), "MiB", Some(512.0), largest(Process::peak_mib)?),
    ])
}

pub(crate) async fn run(lab: Lab) -> anyhow::Result<Vec<Value>> {
    let mut plane = ControlPlane::start(&lab, Layout::SMALL).await?;
    plane.ok(&["apply", "-f", &lab.write("fleet.toml", fleet(&lab))?]).await?;
    let file = lab.dir().join("tandem.backup").display().to_string();
    plane.ok(&["backup", "-f", &file]).await?;
    let (mut state, history) = tandem_wire::decode_backup(&std::fs::read(&file)?)?;
    fill(&mut state)?;
    std::fs::write(
        &file,
        tandem_wire::encode_backup(&state, history.into_iter().map(Into::into).collect()),
    )?;
    drop(state);
    let size = std::fs::metadata(&file)?.len() as f64 / f64::from(1 << 20);
    let mut rows =
        vec![row("The backup of 100,000 topics and 200,000 keys", "MiB", None, vec![size])];
    plane.ok(&["restore", "-f", &file, "--yes"]).await?;
    work(&plane, "restored").await?;
    rows.extend(memory(&mut plane, "restored").await?);

    for node in &mut plane.nodes {
        node.process()?.terminate().await?;
        node.configure("snapshot_every = 10")?;
    }
    plane.start_all().await?;
    work(&plane, "restarted").await?;
    rows.extend(memory(&mut plane, "restarted").await?);
    Ok(rows)
}

/// Makes the largest reads on each node, and enough changes for a snapshot.
async fn work(plane: &ControlPlane, name: &str) -> anyhow::Result<()> {
    for node in plane.nodes.iter().filter(|node| node.site != "dc3") {
        for line in ["usage", "key list", "app list", "access list", "pair list"] {
            eventually(line, async || {
                plane.json_line(&format!("{line} --endpoint {}", node.address())).await
            })
            .await?;
        }
    }
    for i in 0..25 {
        eventually("a change is taken", async || {
            plane.json_line(&format!("app create {name}-{i} --request-id {name}-{i}")).await
        })
        .await?;
    }
    let status = plane.json_line("status").await?;
    (status["route_count"] == TOPICS)
        .then_some(())
        .with_context(|| format!("the status is {status}"))
}
