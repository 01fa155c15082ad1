//! The `tandem` command.
//!
//! `args` defines the command line, and `commands` has the code of each command. A command calls the
//! control plane through `rpc`, and prints the answer through `render`.

mod args;
mod commands;
mod files;
mod flags;
mod memory_limit;
mod output;
mod process;
mod random;
mod render;
mod rpc;

use std::process::ExitCode;

use args::{Args, Command};
use clap::{CommandFactory, Parser};
use commands::{
    access, app, backlog, backup, broker, broker_conf, check, detach, drill, events, explain,
    fleet, freeze, import, init, key, limit, login, maintenance, moves, node, proxy, reset, route,
    seal_key, serve, status, switch, sync, token,
};
use output::Output;
use rpc::{Remote, load_context};

/// With many small messages, mimalloc is faster than the C library's allocator, and it returns freed memory
/// to the system.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    let _ = tandem_server::tls_provider().install_default();
    let Err(error) = run(Args::parse()).await else { return ExitCode::SUCCESS };
    // A closed pipe, as in `tandem events | head`, is no failure.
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
    let target = || load_context(args.context.as_deref()).map(|it| (it, args.endpoint.clone()));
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
        Command::Sync(command) => sync::run(&remote()?, command, out).await,
        Command::Backlog(command) => backlog::run(&remote()?, command, out).await,
        Command::Status => status::run(&remote()?, out).await,
        Command::Explain(command) => explain::run(&remote()?, command, out).await,
        Command::Events(command) => events::run(&remote()?, command, out).await,
        Command::BrokerConf { cluster } => broker_conf::run(&remote()?, &cluster, out).await,
        Command::Route(command) => route::run(&remote()?, command, out).await,
        Command::Pair(command) => moves::pair(&remote()?, command, out).await,
        Command::Broker(command) => broker::run(&remote()?, command, out).await,
        Command::App(command) => app::run(&remote()?, command, out).await,
        Command::Access(command) => access::run(&remote()?, command, out).await,
        Command::Key(command) => key::run(&remote()?, command, out).await,
        Command::Limit(command) => limit::run(&remote()?, command, out).await,
        Command::Usage(command) => app::usage(&remote()?, command, out).await,
        Command::Switch(command) => switch::run(&remote()?, command, out).await,
        Command::Maintenance(command) => maintenance::run(&remote()?, command, out).await,
        Command::Freeze(command) => freeze::run(&remote()?, command, true, out).await,
        Command::Unfreeze(command) => freeze::run(&remote()?, command, false, out).await,
        Command::Drill(command) => drill::run(&remote()?, command, out).await,
        Command::Token(command) => token::run(&remote()?, command, out).await,
        Command::Login(command) => login::login(target()?, command, out).await,
        Command::Logout => login::logout(target()?, out).await,
        Command::SealKey(command) => seal_key::run(remote, command, out).await,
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
