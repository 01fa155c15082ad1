//! The command line. Each command's own arguments are beside its code.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::commands::{
    access, app, backup, broker, check, detach, drill, fleet, import, init, key, limit, moves,
    node, orders, proxy, reads, reset, route, serve, token,
};
use crate::output::Format;

/// Keeps messaging alive across two data centres.
///
/// Tandem watches your broker clusters, and tells clients which one to use when another is
/// blocked, partitioned or dead.
#[derive(Parser)]
#[command(name = "tandem", version, max_term_width = 100, after_help = EXAMPLE)]
pub(crate) struct Args {
    /// The file with the nodes' addresses and your token, such as admin.toml
    #[arg(
        long,
        global = true,
        env = "TANDEM_CONTEXT",
        value_name = "FILE",
        help_heading = "Global options"
    )]
    pub(crate) context: Option<PathBuf>,
    /// Ask this node only, instead of those in the context
    #[arg(long, global = true, value_name = "HOST:PORT", help_heading = "Global options")]
    pub(crate) endpoint: Option<String>,
    /// Tables for people, or JSON for scripts
    #[arg(
        short,
        long,
        global = true,
        value_enum,
        default_value_t,
        value_name = "FORMAT",
        help_heading = "Global options"
    )]
    pub(crate) output: Format,
    #[command(subcommand)]
    pub(crate) command: Command,
}

const EXAMPLE: &str = "\
To begin:
  tandem init --dir plane --site dc1=10.0.1.1:7400,10.0.1.2:7400 \\
      --site dc2=10.0.2.1:7400,10.0.2.2:7400 --witness dc3=10.0.3.1:7400
  tandem serve --config plane/dc1-1/node.toml      # and so on, for each node
  export TANDEM_CONTEXT=plane/admin.toml
  tandem apply -f fleet.toml
  tandem status";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write the folders, certificates and tokens of a new control plane
    Init(init::Init),
    /// Run one node
    Serve(serve::Serve),
    /// Run an AMQP or RocketMQ proxy, through which ordinary clients ride out failovers
    Proxy(proxy::Proxy),
    /// Write a fleet file for clusters that exist
    Import(import::Import),
    /// Make the fleet match a file
    Apply(fleet::Apply),
    /// Print the fleet as a file that applies with no change
    Export,
    /// Take every object of Tandem's off a pair's brokers, and leave yours
    Detach(detach::Detach),
    /// Show the nodes, the clusters, and where traffic goes
    Status,
    /// Say whether each pair is ready to fail over, and what to mend. It fails if one is not
    Check {
        /// One pair. Without it, every pair
        pair: Option<String>,
    },
    /// Show how queue leaders are spread over the brokers, or even them out
    Balance(check::Balance),
    /// Show, follow, change or move a route
    #[command(subcommand)]
    Route(route::Route),
    /// Show the pairs' room, or move every route off one
    #[command(subcommand)]
    Pair(moves::Pair),
    /// Add, drain, retire and relocate RocketMQ brokers
    #[command(subcommand)]
    Broker(broker::Broker),
    /// Create, list and delete applications
    #[command(subcommand)]
    App(app::App),
    /// Request, approve and withdraw applications' access to topics
    #[command(subcommand)]
    Access(access::Access),
    /// Issue, rotate and revoke applications' keys
    #[command(subcommand)]
    Key(key::Key),
    /// Limit or stop what an application publishes
    #[command(subcommand)]
    Limit(limit::Limit),
    /// Show who publishes and consumes each topic, and how much
    Usage(app::Usage),
    /// Say why a route's directions are what they are
    Explain(reads::Explain),
    /// Show who or what changed things, and when
    Events(reads::Events),
    /// Print the rabbitmq.conf lines that a cluster's split_brain policy needs
    BrokerConf {
        /// The cluster's name
        cluster: String,
    },
    /// Move a pair's publishers to one cluster by hand, or end that
    Switch(orders::Switch),
    /// Take a cluster or broker out of use, or put it back
    #[command(subcommand)]
    Maintenance(orders::Maintenance),
    /// Stop automatic failovers and returns
    Freeze(orders::Freeze),
    /// Resume automatic failovers and returns
    Unfreeze(orders::Freeze),
    /// Make edges rebuild their connections and restart their consumers
    Reset(reset::Reset),
    /// Rehearse a failover, or see how past drills went
    #[command(subcommand)]
    Drill(drill::Drill),
    /// Create, list and revoke tokens
    #[command(subcommand)]
    Token(token::Token),
    /// Add, remove or replace a node, or make one the leader
    #[command(subcommand)]
    Node(node::Node),
    /// Renew the nodes' certificates, or change the CA
    Cert(node::Cert),
    /// Write the whole state and the history to a file
    Backup(backup::Backup),
    /// Replace the state with a backup's
    Restore(backup::Restore),
    /// Promote the survivors of a lost majority
    Recover(backup::Recover),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// What every change takes.
#[derive(clap::Args)]
pub(crate) struct Terms {
    /// Your reason, for the history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Refuse if anything has changed since this revision, as `status` shows it
    #[arg(long, value_name = "N")]
    if_revision: Option<u64>,
    /// Commands with the same id are applied once, however often they are run
    #[arg(long, value_name = "ID")]
    pub(crate) request_id: Option<String>,
}

impl Terms {
    /// There is always a request id, since the command may try several nodes.
    pub(crate) fn options(&self) -> Option<tandem_proto::v1::ChangeOptions> {
        Some(tandem_proto::v1::ChangeOptions {
            request_id: self.request_id.clone().unwrap_or_else(crate::commands::random_id),
            if_revision: self.if_revision,
            note: self.reason.clone().unwrap_or_default(),
        })
    }
}

#[test]
fn the_definition_is_consistent() {
    <Args as clap::CommandFactory>::command().debug_assert();
}
