//! The `tandem` command.

mod args;
mod certificates;
mod commands;
mod files;
mod fleet_file;
mod output;
mod remote;
mod show;

use std::process::ExitCode;

use args::{Args, Command};
use clap::{CommandFactory, Parser};
use commands::{
    access, app, backup, broker, check, detach, drill, fleet, import, init, key, limit, moves,
    node, orders, proxy, reads, reset, route, serve, token,
};
use output::Output;
use remote::Remote;

/// It is quicker than the C library's with many small messages, and gives freed memory back.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    let _ = tandem_server::tls_provider().install_default();
    let Err(error) = run(Args::parse()).await else { return ExitCode::SUCCESS };
    // As in `tandem events | head`.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    for line in format!("{error:#}").lines() {
        eprintln!("error: {line}");
    }
    ExitCode::FAILURE
}

async fn run(args: Args) -> anyhow::Result<()> {
    let out = Output(args.output);
    let remote = || Remote::new(args.context.as_deref(), args.endpoint.clone());
    match args.command {
        Command::Init(command) => init::run(&command, out),
        Command::Serve(command) => serve::run(&command, out).await,
        Command::Apply(command) => fleet::apply(&remote()?, command, out).await,
        Command::Import(command) => import::run(command, out).await,
        Command::Check { pair } => check::check(&remote()?, pair, out).await,
        Command::Balance(command) => check::balance(&remote()?, command, out).await,
        Command::Proxy(command) => proxy::run(remote()?, command, out).await,
        Command::Reset(command) => reset::run(&remote()?, command, out).await,
        Command::Export => fleet::export(&remote()?, out).await,
        Command::Detach(command) => detach::run(&remote()?, command, out).await,
        Command::Status => reads::status(&remote()?, out).await,
        Command::Explain(command) => reads::explain(&remote()?, command, out).await,
        Command::Events(command) => reads::events(&remote()?, command, out).await,
        Command::BrokerConf { cluster } => reads::broker_conf(&remote()?, &cluster, out).await,
        Command::Route(command) => route::run(&remote()?, command, out).await,
        Command::Pair(command) => moves::pair(&remote()?, command, out).await,
        Command::Broker(command) => broker::run(&remote()?, command, out).await,
        Command::App(command) => app::run(&remote()?, command, out).await,
        Command::Access(command) => access::run(&remote()?, command, out).await,
        Command::Key(command) => key::run(&remote()?, command, out).await,
        Command::Limit(command) => limit::run(&remote()?, command, out).await,
        Command::Usage(command) => app::usage(&remote()?, command, out).await,
        Command::Switch(command) => orders::switch(&remote()?, command, out).await,
        Command::Maintenance(command) => orders::maintenance(&remote()?, command, out).await,
        Command::Freeze(command) => orders::freeze(&remote()?, command, true, out).await,
        Command::Unfreeze(command) => orders::freeze(&remote()?, command, false, out).await,
        Command::Drill(command) => drill::run(&remote()?, command, out).await,
        Command::Token(command) => token::run(&remote()?, command, out).await,
        Command::Node(command) => node::run(&remote()?, command, out).await,
        Command::Cert(command) => node::cert(&command, out),
        Command::Backup(command) => backup::backup(&remote()?, command, out).await,
        Command::Restore(command) => backup::restore(&remote()?, command, out).await,
        Command::Recover(command) => backup::recover(&remote()?, command, out).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "tandem", &mut script);
            let script = String::from_utf8(script)?;
            out.print(serde_json::json!({ "script": script }), script.trim_end())
        }
    }
}
