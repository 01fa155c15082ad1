//! The top level of the command line. Each command's own arguments are in its module under `commands`.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::commands::{
    access, app, backlog, backup, broker, check, detach, drill, events, explain, fleet, freeze,
    import, init, key, limit, login, maintenance, moves, node, proxy, reset, route, seal_key,
    serve, switch, sync, token,
};
use crate::output::Format;

/// Fails RabbitMQ and RocketMQ over between two data centres
///
/// Tandem watches your broker clusters. When one is blocked, partitioned or dead, it directs clients to the
/// other.
#[derive(Parser)]
#[command(name = "tandem", version, max_term_width = 100, after_help = INTRODUCTION)]
pub(crate) struct Args {
    /// The context file, which holds the nodes' addresses, their CA and your token. `tandem init` writes
    /// one as admin.toml
    #[arg(
        long,
        global = true,
        env = "TANDEM_CONTEXT",
        value_name = "FILE",
        help_heading = "Global options"
    )]
    pub(crate) context: Option<PathBuf>,
    /// Send the command to this node only, instead of the nodes in the context file
    #[arg(long, global = true, value_name = "HOST:PORT", help_heading = "Global options")]
    pub(crate) endpoint: Option<String>,
    /// Print tables for people, or JSON for scripts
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

const INTRODUCTION: &str = "\
Glossary:
  site        A data centre
  node        One process of Tandem's control plane
  pair        Two equivalent broker clusters, one in each site, that stand in for each other
  route       What a client asks for by name: a vhost or a topic, placed on one or more pairs
  fleet       All your sites, clusters, pairs and routes
  edge        A Tandem proxy, or an instance of an application that uses the Tandem SDK
  directions  Where edges are told to publish and consume for a route

To begin:
  tandem init --dir plane --site dc1=10.0.1.1:7400,10.0.1.2:7400 \\
      --site dc2=10.0.2.1:7400,10.0.2.2:7400 --witness dc3=10.0.3.1:7400
  tandem serve --config plane/dc1-1/node.toml      # and so on, for each node
  export TANDEM_CONTEXT=plane/admin.toml
  tandem apply -f fleet.toml
  tandem status";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write the configuration, certificates and tokens for a new control plane
    Init(init::Init),
    /// Run one node of the control plane
    Serve(serve::Serve),
    /// Run an AMQP or RocketMQ proxy that hides failovers from ordinary clients
    Proxy(proxy::Proxy),
    /// Read your existing RabbitMQ clusters, and write a fleet file that describes them
    Import(import::Import),
    /// Create or update the sites, clusters, pairs and routes that a fleet file describes
    Apply(fleet::Apply),
    /// Print the current fleet as a fleet file
    Export,
    /// Remove everything that Tandem created on a pair's brokers, and keep your own objects
    Detach(detach::Detach),
    /// Show how a pair's clusters differ, and make one of them match the other
    Sync(sync::Sync),
    /// Show how many messages wait on each cluster, or move them to the other cluster
    #[command(subcommand)]
    Backlog(backlog::Backlog),
    /// Show the nodes, the clusters' health, where traffic goes, and what is left for you to do
    Status,
    /// Check whether each pair is ready to fail over, and say what to fix. Fails if one is not ready
    Check {
        /// The pair to check [default: every pair]
        pair: Option<String>,
    },
    /// Show how queue leaders are spread over a RabbitMQ cluster's brokers, or rebalance them
    Balance(check::Balance),
    /// Show, watch, create, move or delete a route
    #[command(subcommand)]
    Route(route::Route),
    /// Show the pairs' load and capacity, or move every route off a pair
    #[command(subcommand)]
    Pair(moves::Pair),
    /// List, add, drain, retire and relocate RocketMQ brokers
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
    /// Rate-limit or stop an application's publishing
    #[command(subcommand)]
    Limit(limit::Limit),
    /// Show which applications publish to and consume each topic, their rates and their limits
    Usage(app::Usage),
    /// Explain why a route's traffic goes where it does
    Explain(explain::Explain),
    /// Show the history: what happened, when, and who or what caused it
    Events(events::Events),
    /// Print the rabbitmq.conf lines that a cluster's split_brain policy needs
    BrokerConf {
        /// The cluster's name
        cluster: String,
    },
    /// Move a pair's publishers to one cluster by hand, or return them to automatic control
    Switch(switch::Switch),
    /// Take a cluster or a broker out of use for maintenance, or put it back
    #[command(subcommand)]
    Maintenance(maintenance::Maintenance),
    /// Stop automatic failovers and failbacks
    Freeze(freeze::Freeze),
    /// Resume automatic failovers and failbacks
    Unfreeze(freeze::Freeze),
    /// Make proxies and SDK instances reconnect to the brokers and restart their consumers
    Reset(reset::Reset),
    /// Rehearse a failover, or show the results of past drills
    #[command(subcommand)]
    Drill(drill::Drill),
    /// Create, list and revoke the tokens that give access to the control plane
    #[command(subcommand)]
    Token(token::Token),
    /// Sign in with your company's single sign-on
    Login(login::Login),
    /// End the session that `tandem login` began
    Logout,
    /// Add, remove or replace a node of the control plane, or choose its leader
    #[command(subcommand)]
    Node(node::Node),
    /// Renew the nodes' certificates, or replace their CA
    Cert(node::Cert),
    /// Replace the key that encrypts the stored secrets
    SealKey(seal_key::SealKeyCommand),
    /// Save the control plane's state and history to a file
    Backup(backup::Backup),
    /// Replace the control plane's state with a backup
    Restore(backup::Restore),
    /// After a majority of the nodes is lost for good, carry on with the surviving nodes
    Recover(backup::Recover),
    /// Print a script that completes tandem's commands in your shell
    Completions {
        /// The shell to write the script for
        shell: clap_complete::Shell,
    },
}

#[test]
fn the_definition_is_consistent() {
    <Args as clap::CommandFactory>::command().debug_assert();
}
