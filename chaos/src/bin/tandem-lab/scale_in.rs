//! A RocketMQ cluster goes from three brokers to two, told as it happens.

use std::time::Duration;

use anyhow::{Context, ensure};
use tandem_core::history::markers::is_node_actor;
use tandem_lab::rocketmq::ScaleInTestbed;
use tandem_lab::{ControlPlane, Lab};
use tandem_proto::v1::ListEventsRequest;
use tandem_proto::v1::admin_client::AdminClient;

use crate::demo::step;

/// Runs a `tandem` command, and shows its output as it comes.
async fn tandem(plane: &ControlPlane, line: &str) -> anyhow::Result<()> {
    println!("$ tandem {line}");
    let command = plane.command(&line.split(' ').collect::<Vec<_>>());
    ensure!(
        tokio::process::Command::from(command).kill_on_drop(true).status().await?.success(),
        "the command failed"
    );
    Ok(())
}

/// Returns the Unix time of the first order for a broker. The command's own checks come before that moment.
async fn first_command(plane: &ControlPlane) -> anyhow::Result<Duration> {
    let connection = plane.connect(0).await?;
    let request = ListEventsRequest { limit: 10_000, ..Default::default() };
    let events = AdminClient::new(connection).list_events(request).await?.into_inner().events;
    let event = events.iter().find(|it| it.kind == "broker" && !is_node_actor(&it.actor));
    Ok(Duration::from_millis(event.context("the history has no order")?.unix_ms))
}

pub(crate) async fn show(lab: Lab) -> anyhow::Result<()> {
    step("Starting a name server, three brokers, RocketMQ's proxy, Tandem and three Java clients");
    let mut testbed = ScaleInTestbed::start(&lab).await?;
    let ScaleInTestbed { plane, cluster, loads, .. } = &mut testbed;
    println!(
        "They send plain, delayed, timed, retried and transactional messages. One is pinned to broker-c."
    );
    tandem(plane, "broker list").await?;
    tandem(plane, "broker plan a broker-c").await?;

    step("Draining broker-c, under that load");
    tandem(plane, "broker drain a broker-c --wait 5m").await?;
    tandem(plane, "broker retire a broker-c").await?;
    cluster.brokers[2].process()?.terminate().await?;
    println!("Its process has been stopped.");
    for (_, load) in loads.iter() {
        load.wait_for_confirms().await?;
    }
    tandem(plane, "broker list").await?;

    step("What it cost");
    let ordered = first_command(plane).await?;
    let (ledger, retired) = (loads[0].1.ledger(), cluster.brokers[2].address());
    let last = ledger.confirms().filter(|(_, store)| *store == retired).map(|(at, _)| at).max();
    println!(
        "Through Tandem's proxy, broker-c stored its last plain send {} ms after the order.",
        last.unwrap_or_default().saturating_sub(ordered).as_millis()
    );
    println!(
        "{:32}{:>10}{:>6}{:>12}{:>13}",
        "CLIENT", "CONFIRMED", "LOST", "DUPLICATED", "SEND ERRORS"
    );
    let mut failures = Vec::new();
    for (what, load) in loads {
        let (counts, errors) = (load.finish().await?, load.errors());
        println!(
            "{what:32}{:>10}{:>6}{:>12}{:>13}",
            counts.confirmed,
            counts.lost,
            counts.duplicated,
            errors.len()
        );
        failures.extend(
            (counts.lost > 0).then(|| format!("{what} lost messages")).into_iter().chain(errors),
        );
    }
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}
