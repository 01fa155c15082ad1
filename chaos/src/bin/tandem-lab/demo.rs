//! A failover and the return, told as it happens.

use std::os::unix::fs::PermissionsExt;

use anyhow::ensure;
use tandem_lab::{Alarm, Broker, Lab, Layout, PASSWORD, Release, Stand, Traffic, USERNAME};

/// Shorter than the default, to keep the demo short.
const FAILBACK: &str = r#"failback_after = "5s""#;
const BACKLOG: u64 = 300;

#[derive(clap::Args)]
pub(crate) struct Demo {
    /// Brokers in each cluster
    #[arg(long, env = "BROKERS", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=7))]
    brokers: u8,
}

fn step(text: &str) {
    println!("\n== {text}");
}

async fn tandem(stand: &Stand, args: &[&str]) -> anyhow::Result<()> {
    println!("$ tandem {}", args.join(" "));
    let run = stand.plane.run(args).await?;
    print!("{}{}", run.stderr, run.stdout);
    ensure!(run.ok, "the command failed");
    Ok(())
}

async fn set_up(lab: Lab, release: Release, options: &Demo) -> anyhow::Result<(Stand, Traffic)> {
    step(&format!(
        "Starting RabbitMQ {} clusters a (dc1) and b (dc2), and five Tandem nodes",
        release.name()
    ));
    let stand =
        Stand::start(lab, Layout::RECOMMENDED, release, [options.brokers.into(); 2]).await?;
    tandem(&stand, &["apply", "-f", &stand.write_fleet(FAILBACK)?]).await?;
    stand.settled().await?;
    tandem(&stand, &["status"]).await?;

    step("An application in dc1 publishes and consumes. It asks Tandem where");
    let traffic = Traffic::start(stand.plane.context("proxy")?, "dc1").await?;
    traffic.flows_to("a").await?;
    tandem(&stand, &["route", "get", "orders", "--site", "dc1"]).await?;
    Ok((stand, traffic))
}

pub(crate) async fn show(lab: Lab, release: Release, options: &Demo) -> anyhow::Result<()> {
    let (stand, traffic) = set_up(lab, release, options).await?;
    let broker = &stand.a.brokers[0];

    step("Its consumers fall behind, and a raises a memory alarm");
    traffic.set_consuming(false);
    traffic.until("a has a backlog", |ledger| ledger.waiting_on("a") >= BACKLOG).await?;
    broker.raise(Alarm::Memory).await?;
    traffic.flows_to("b").await?;
    println!("The publisher has moved: b confirms its messages.");
    tandem(&stand, &["route", "get", "orders", "--site", "dc1"]).await?;

    step("The consumers stay on a, and drain it while it is blocked");
    println!("Waiting on a: {} messages", traffic.waiting_on("a"));
    traffic.set_consuming(true);
    traffic.until("a is drained", |ledger| ledger.waiting_on("a") == 0).await?;
    stand.plane.sees("a", "blocked").await?;
    println!("Waiting on a: {} messages, and it is still blocked", traffic.waiting_on("a"));

    step("The alarm clears. The publisher returns once a has been stable");
    broker.clear(Alarm::Memory).await?;
    traffic.flows_to("a").await?;
    tandem(&stand, &["events", "--pair", "main"]).await?;

    step("What it cost");
    let counts = traffic.finish().await;
    let shares: Vec<String> =
        counts.by_cluster.iter().map(|(cluster, count)| format!("{count} by {cluster}")).collect();
    println!("Longest gap between confirms: {} ms", counts.longest_gap.as_millis());
    println!("Confirmed: {} ({})", counts.confirmed, shares.join(", "));
    println!("Lost: {}", counts.lost);
    println!(
        "Duplicated: {} (delivery is at least once: a message in flight is sent again)",
        counts.duplicated
    );
    ensure!(counts.lost == 0, "confirmed messages were lost");
    Ok(())
}

pub(crate) async fn play(lab: Lab, release: Release, options: &Demo) -> anyhow::Result<()> {
    let (mut stand, _traffic) = set_up(lab, release, options).await?;
    let mut script = format!(
        "export TANDEM_CONTEXT={} RABBIT_PASSWORD={PASSWORD}\n",
        quoted(stand.plane.dir.join("admin.toml"))
    );
    let binary = stand.plane.command(&[]).get_args().last().map(quoted).unwrap_or_default();
    script += &format!("tandem() {{ {binary} \"$@\"; }}\n");
    for cluster in [&stand.a, &stand.b] {
        script +=
            &format!("ctl_{}() {{ {} \"$@\"; }}\n", cluster.name, rabbitmqctl(&cluster.brokers[0]));
    }
    let path = stand.lab.write("play.sh", script)?;
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600))?;

    step("It is yours until you press Ctrl-C. In another terminal:");
    let pid = stand.a.brokers[0].process()?.id();
    println!(
        "  source {path}
  tandem route watch orders --site dc1 &
  ctl_a set_vm_memory_high_watermark absolute 1MB   # raise an alarm
  ctl_a set_vm_memory_high_watermark 0.4            # clear it
  kill -STOP {pid}; sleep 5; kill -CONT {pid}       # freeze a broker of a
  tandem switch main --to b
  tandem explain orders

The fleet file and the logs are in {}.
RabbitMQ's own pages: {} and {}, as {USERNAME} / {PASSWORD}.",
        stand.lab.dir().display(),
        stand.a.brokers[0].management(),
        stand.b.brokers[0].management(),
    );
    std::future::pending().await
}

fn quoted(word: impl AsRef<std::ffi::OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

fn rabbitmqctl(broker: &Broker) -> String {
    let command = broker.command("rabbitmqctl");
    let variables = command
        .get_envs()
        .filter_map(|(name, value)| Some(format!("{}={}", name.display(), quoted(value?))));
    format!("env {} rabbitmqctl", variables.collect::<Vec<_>>().join(" "))
}
