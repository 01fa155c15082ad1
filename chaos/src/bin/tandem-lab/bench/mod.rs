//! The benchmark: its parts, and what they share.

mod amqp;
mod applications;
mod etcd;
mod flow;
mod gaps;
mod grpc;
mod haproxy;
mod load;
mod many_apps;
mod many_links;
mod many_queues;
mod memory;
mod protection;
mod reactions;
mod rocketmq_watch;
mod routes;
mod row;
mod scale;
mod short_lived;

use std::path::{Path, PathBuf};

use tandem_lab::{Lab, Release};

#[derive(clap::Args)]
pub(crate) struct BenchOptions {
    /// The parts to run
    #[arg(
        long,
        env = "PARTS",
        value_delimiter = ',',
        default_value = "etcd,haproxy,short-lived,memory,scale,reactions,gaps,applications,many-queues,many-links,many-apps,protection,rocketmq-watch"
    )]
    parts: Vec<Part>,
    /// How many times each measurement is taken
    #[arg(long, env = "ROUNDS", default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// How long the brokers are loaded
    #[arg(long, env = "LOAD_SECONDS", default_value_t = 600)]
    load_seconds: u64,
    /// How long the parts `soak` and `protection-soak` each run
    #[arg(long, env = "SOAK_SECONDS", default_value_t = 1_800, value_parser = clap::value_parser!(u64).range(60..))]
    soak_seconds: u64,
    /// The Python program that publishes in the `gaps` part
    #[arg(long, env = "GAP_CLIENT", default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/gap_client.py"))]
    gap_client: PathBuf,
    /// Where to write the results
    #[arg(long)]
    json: PathBuf,
}

impl BenchOptions {
    pub(crate) fn needs_namespaces(&self) -> bool {
        self.parts
            .iter()
            .any(|part| matches!(part, Part::Gaps | Part::Protection | Part::ShortLived))
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Etcd,
    Haproxy,
    ShortLived,
    Memory,
    Scale,
    Soak,
    Reactions,
    Gaps,
    Applications,
    ManyQueues,
    ManyLinks,
    ManyApps,
    Protection,
    ProtectionSoak,
    RocketmqWatch,
}

/// Runs the chosen parts. If one fails, the others still run and are recorded.
pub(crate) async fn run(
    tandem: &Path,
    release: Release,
    options: &BenchOptions,
) -> anyhow::Result<()> {
    let rounds = options.rounds;
    println!("RabbitMQ {}. The median and range of {rounds} rounds.", release.name());
    row::print_heading();
    let (mut rows, mut failures) = (Vec::new(), 0);
    for part in &options.parts {
        let lab = Lab::new(tandem)?;
        let result = match part {
            Part::Etcd => etcd::run(lab, release, rounds).await,
            Part::Haproxy => haproxy::run(lab, release, rounds).await,
            Part::ShortLived => short_lived::run(tandem, release, rounds).await,
            Part::Memory => memory::run(lab, release).await,
            Part::Scale => scale::run(tandem, rounds).await,
            Part::Soak => scale::soak(lab, release, options.soak_seconds).await,
            Part::Reactions => reactions::run(lab, release, options).await,
            Part::Gaps => gaps::run(tandem, release, rounds, &options.gap_client).await,
            Part::Applications => applications::run(lab, release, rounds).await,
            Part::ManyApps => many_apps::run(lab).await,
            Part::Protection => protection::run(tandem, release, rounds).await,
            Part::ProtectionSoak => protection::soak(lab, release, options.soak_seconds).await,
            Part::RocketmqWatch => rocketmq_watch::run(lab, rounds).await,
            Part::ManyLinks => many_links::run(lab, release, rounds).await,
            Part::ManyQueues => many_queues::run(lab, release, rounds).await,
        };
        match result {
            Ok(more) => rows.extend(more),
            Err(error) => {
                eprintln!("A part failed: {error:#}");
                failures += 1;
            }
        }
        std::fs::write(&options.json, serde_json::to_string_pretty(&rows)?)?;
    }
    anyhow::ensure!(failures == 0, "{failures} of the parts failed");
    Ok(())
}

/// Runs a load generator. `runtime` has one thread, on which a generator's writes share system calls.
async fn generate<T: Send + 'static>(
    runtime: &tokio::runtime::Handle,
    work: impl Future<Output = anyhow::Result<T>> + Send + 'static,
) -> anyhow::Result<T> {
    let work = tokio_util::task::AbortOnDropHandle::new(runtime.spawn(work));
    tokio::time::timeout(tandem_lab::WAIT_LIMIT, work).await??
}
