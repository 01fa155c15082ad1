//! The demo, the playground, the benchmark and the chaos run. The Makefile runs them.

mod bench;
mod cgroup;
mod chaos;
mod demo;
mod scale_in;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use rustix::process::{
    Resource, Rlimit, WaitOptions, getpid, getrlimit, set_child_subreaper, setrlimit, wait,
};
use tandem_lab::{Lab, Release};
use tokio::signal::unix::{SignalKind, signal};

/// The load generators share the cores with what they measure, so they get a fast allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs Tandem against real brokers on this machine.
#[derive(Parser)]
struct Args {
    /// The tandem binary
    #[arg(long)]
    tandem: PathBuf,
    /// The RabbitMQ release
    #[arg(long, env = "RABBITMQ", default_value = "3.10")]
    rabbitmq: Release,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show a failover and the return
    Demo(demo::DemoOptions),
    /// Take a RocketMQ cluster from three brokers to two
    DemoRocketmq,
    /// Start the demo's set-up, and leave it running until Ctrl-C
    Play(demo::DemoOptions),
    /// Measure Tandem, beside etcd and HAProxy
    Bench(bench::BenchOptions),
    /// Break sites, links, disks and processes, and check the promises
    Chaos(chaos::ChaosOptions),
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let needs_namespaces = match &args.command {
        Command::Bench(options) => options.needs_namespaces(),
        command => matches!(command, Command::Chaos(_)),
    };
    // The benchmarks open thousands of connections, here and in the processes that inherit this limit.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    if needs_namespaces {
        tandem_lab::network::isolate()?;
    }
    // A broker's helpers end a moment after it. Adopting them lets this process wait for that.
    set_child_subreaper(Some(getpid()))?;
    let result = tokio::runtime::Runtime::new()?.block_on(run(args));
    let began = Instant::now();
    while wait(WaitOptions::NOHANG).is_ok() && began.elapsed() < Duration::from_secs(5) {
        std::thread::sleep(Duration::from_millis(5));
    }
    result
}

async fn run(Args { tandem, rabbitmq, command }: Args) -> anyhow::Result<()> {
    let [interrupt, terminate, hang_up] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate, mut hang_up) = (interrupt?, terminate?, hang_up?);
    let run = async {
        match &command {
            Command::Demo(options) => demo::show(Lab::new(&tandem)?, rabbitmq, options).await,
            Command::DemoRocketmq => scale_in::show(Lab::new(&tandem)?).await,
            Command::Play(options) => demo::play(Lab::new(&tandem)?, rabbitmq, options).await,
            Command::Chaos(options) => chaos::run(&tandem, rabbitmq, options).await,
            Command::Bench(options) => bench::run(&tandem, rabbitmq, options).await,
        }
    };
    // Dropping the run ends its processes and removes its folder.
    tokio::select! {
        result = run => return result,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hang_up.recv() => {}
    }
    eprintln!("\nStopped every process.");
    anyhow::ensure!(matches!(command, Command::Play(_)), "interrupted");
    Ok(())
}
