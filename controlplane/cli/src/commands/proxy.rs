//! `tandem proxy`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use tandem_client::Client;
use tandem_core::names::{check_name, check_site_name};
use tandem_textfile::TextFile;

use crate::output::Output;
use crate::remote::Remote;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
enum Protocol {
    #[default]
    Amqp,
    Rocketmq,
}

#[derive(clap::Args)]
#[command(
    after_help = "Clients log in as they would to a broker. The vhost that they give is a route's name, or the vhost\n\
    of just one route. SIGTERM finishes what is in flight, and then closes their connections."
)]
pub(crate) struct Proxy {
    /// The site that this proxy is in
    #[arg(long)]
    site: String,
    /// Where clients connect
    #[arg(long, value_name = "HOST:PORT")]
    listen: String,
    /// What they speak. RocketMQ's clients use --listen as their name server
    #[arg(long, value_enum, default_value_t)]
    protocol: Protocol,
    /// The address that RocketMQ's clients are given for every broker [default: the one that they connected to]
    #[arg(long, value_name = "HOST:PORT", value_parser = super::name())]
    advertise: Option<String>,
    /// Serve this route alone
    #[arg(long, value_name = "NAME", required_if_eq("protocol", "rocketmq"))]
    route: Option<String>,
    /// Its name in `tandem status` [default: this host's name and --listen]
    #[arg(long)]
    name: Option<String>,
    /// Where /healthz, /readyz, /metrics and /connections are served [default: 100 ports above
    /// --listen, once that is free]
    #[arg(long, value_name = "HOST:PORT")]
    http_listen: Option<String>,
    /// Where the last directions are kept [default: under $XDG_STATE_HOME or ~/.local/state]
    #[arg(long, value_name = "FILE")]
    cache_file: Option<PathBuf>,
    /// Take TLS connections, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The CAs of the brokers' certificates, as PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    broker_ca: Option<PathBuf>,
    /// How long a broker may be silent before its unconfirmed messages go to the other cluster
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    confirm_timeout: Duration,
    /// The most clients at once. Each can take five file descriptors, which may make it fewer
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_connections: u32,
    /// How long after SIGTERM it fails /readyz and still takes clients, for a load balancer to notice
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
    stop_delay: Duration,
}

pub(crate) async fn run(remote: Remote, command: Proxy, out: Output) -> anyhow::Result<()> {
    let stop = super::termination()?;
    let Proxy { site, listen, route, confirm_timeout, stop_delay, .. } = command;
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let name = command.name.unwrap_or_else(|| format!("{host}/{listen}"));
    check_site_name(&site).map_err(|message| anyhow!("--site {message}"))?;
    check_name(&name)
        .map_err(|message| anyhow!("--name, which by default holds --listen, {message}"))?;
    route
        .iter()
        .try_for_each(|route| check_name(route))
        .map_err(|message| anyhow!("--route {message}"))?;
    let allowed = Duration::from_millis(100)..=Duration::from_secs(60);
    ensure!(allowed.contains(&confirm_timeout), "--confirm-timeout must be from 100ms to 1m");
    ensure!(stop_delay <= Duration::from_secs(600), "--stop-delay must be at most 10m");
    let protocol = match (command.protocol, command.advertise) {
        (Protocol::Amqp, None) => tandem_proxy::Protocol::Amqp,
        (Protocol::Amqp, Some(_)) => anyhow::bail!("--advertise is for --protocol rocketmq"),
        (Protocol::Rocketmq, _) if command.broker_ca.is_some() => {
            anyhow::bail!("--broker-ca is for AMQP; RocketMQ's brokers are reached without TLS")
        }
        (Protocol::Rocketmq, advertise) => tandem_proxy::Protocol::Rocketmq { advertise },
    };
    let read = |path: Option<PathBuf>| {
        path.map(|path| TextFile::read(&path).map(|file| file.text().to_owned())).transpose()
    };
    let (identity, broker_ca) =
        (read(command.tls_cert)?.zip(read(command.tls_key)?), read(command.broker_ca)?);

    // One for each control plane, site and listener, so that proxies need no flag to share a host.
    let key = format!("{:?} {site} {listen}", remote.context.endpoints());
    let file = format!("proxy-{}.cache", hex::encode(&tandem_server::token_hash(&key)[..8]));
    let state = std::env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let cache_file = command.cache_file.or_else(|| Some(state?.join("tandem").join(file)));
    let cache_file =
        cache_file.ok_or_else(|| anyhow!("there is no home folder; give --cache-file"))?;

    super::serve::start_logging(out)?;
    let client =
        Client::builder(remote.context, site).report_as(name).cache_file(cache_file).start()?;
    let (http_listen, most_connections) = (command.http_listen, command.max_connections as usize);
    let settings = tandem_proxy::Settings {
        protocol,
        listen,
        http_listen,
        route,
        identity,
        broker_ca,
        confirm_timeout,
        most_connections,
        stop_delay,
    };
    tandem_proxy::serve(client, settings, stop).await
}
