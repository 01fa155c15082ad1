//! `tandem import`: writes a fleet file for clusters that exist.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use tandem_core::fleet::{DEFAULT_VHOST, Federation, FleetSpec, Sync, check_fleet};
use tandem_core::names::{check_name, check_site_name};
use tandem_proto::v1 as api;
use tandem_rabbitmq::{Api, BrokerAccess, Definitions};
use tandem_textfile::TextFile;
use tandem_wire::Wire;
use url::Url;

use crate::fleet_file::FleetFile;
use crate::output::Output;

const ANSWER_LIMIT: Duration = Duration::from_secs(30);
const MANAGEMENT_PORT: u16 = 15_672;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tandem import dc1=http://mq1.dc1:15672 dc2=http://mq1.dc2:15672 --username admin -f fleet.toml
  tandem import dc1=dc1.json,mq1.dc1,mq2.dc1,mq3.dc1 dc2=dc2.json,mq1.dc2,mq2.dc2,mq3.dc2

The first cluster of one site is paired with the first of the other, and so on. Each vhost becomes a
route. The pairs start as report-only. It changes nothing, and needs no control plane.")]
pub(crate) struct Import {
    /// A cluster: SITE=URL of a broker's management API, or SITE=FILE of its definitions.json. A
    /// file holds no addresses, so its brokers' HOST or HOST:PORT may follow, after commas
    #[arg(required = true, value_name = "SITE=SOURCE")]
    clusters: Vec<String>,
    /// The brokers' user for Tandem. It needs the administrator tag
    #[arg(long, default_value = "tandem")]
    username: String,
    /// The environment variable that holds its password
    #[arg(long, value_name = "NAME", default_value = "RABBIT_PASSWORD")]
    password_env: String,
    /// The CA of the brokers' certificates, as PEM
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Write it to this new file, instead of standard output
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
}

/// A cluster as it was read.
struct Found {
    site: String,
    source: String,
    definitions: Definitions,
    /// The AMQP and management URL of each.
    brokers: Vec<[String; 2]>,
}

pub(crate) async fn run(command: Import, out: Output) -> anyhow::Result<()> {
    let ca = command.ca_file.as_deref().map(TextFile::read).transpose()?;
    let ca_pem = ca.map(|file| file.text().replace("\r\n", "\n")).unwrap_or_default();
    let mut sites: Vec<Vec<Found>> = Vec::new();
    for cluster in &command.clusters {
        let found = read(cluster, &command, &ca_pem).await?;
        match sites.iter_mut().find(|clusters| clusters[0].site == found.site) {
            Some(clusters) => clusters.push(found),
            None => sites.push(vec![found]),
        }
    }
    ensure!(sites.len() <= 2, "a pair spans two sites, and {} were given", sites.len());

    let mut fleet = api::Fleet::default();
    let pairs = sites.iter().map(Vec::len).max().unwrap_or_default();
    for i in 0..pairs {
        let name = if pairs == 1 { "main".to_owned() } else { format!("pair-{}", i + 1) };
        let clusters: Vec<&Found> = sites.iter().filter_map(|clusters| clusters.get(i)).collect();
        let base = api::Cluster {
            username: command.username.clone(),
            ca_pem: ca_pem.clone(),
            ..Default::default()
        };
        add_pair(&mut fleet, name, &clusters, &base, pairs > 1)?;
    }
    let fleet = FleetSpec::from_wire(fleet)?;
    check_fleet(&fleet).map_err(|refusal| anyhow!("the fleet would have mistakes: {refusal}"))?;
    let file = FleetFile::from(fleet).with_password_env(&command.password_env);
    let text = format!("{HEADER}\n{}", toml::to_string(&file)?);
    let Some(path) = &command.file else {
        return out.print(serde_json::to_value(&file)?, text.trim_end());
    };
    let written = std::fs::File::create_new(path)
        .and_then(|mut file| std::io::Write::write_all(&mut file, text.as_bytes()));
    written.with_context(|| format!("cannot write {}", path.display()))?;
    let path = path.display();
    out.print(
        serde_json::to_value(&file)?,
        format!("Wrote {path}. Next: tandem apply -f {path} --dry-run"),
    )
}

const HEADER: &str = "\
# Check each cluster's brokers and split_brain, which no export shows. Once `tandem check` finds
# nothing that you do not expect, set sync = \"full\", and Tandem keeps the pair equal and linked.
";

async fn read(argument: &str, command: &Import, ca_pem: &str) -> anyhow::Result<Found> {
    // The argument is not repeated, since a URL may hold a password.
    let (site, source) =
        argument.split_once('=').context("give each cluster as SITE=URL or SITE=FILE")?;
    check_site_name(site).map_err(|message| anyhow!("a site's name {message}"))?;
    let (definitions, brokers) = if source.contains("://") {
        ensure!(
            !source.contains('@'),
            "the URL for {site} must not hold a user or password: use --username and --password-env"
        );
        let password = std::env::var(&command.password_env)
            .map_err(|_| anyhow!("the variable that --password-env names is not set; by default it is RABBIT_PASSWORD"))?;
        let access = BrokerAccess {
            management: source.trim_end_matches(['#', '/']).to_owned(),
            username: command.username.clone(),
            password,
            ca_pem: ca_pem.to_owned(),
            ..BrokerAccess::default()
        };
        let described = async { Api::new(&access, ANSWER_LIMIT).await?.describe().await };
        described.await.with_context(|| source.to_owned())?
    } else {
        let mut parts = source.split(',').map(str::trim);
        let path = Path::new(parts.next().unwrap_or_default());
        let definitions = serde_json::from_str(TextFile::read(path)?.text()).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            // What it says of a value would repeat it, and the file holds passwords.
            let cause = if error.is_data() {
                "it is not the export of a whole cluster, with its vhosts".to_owned()
            } else {
                error.to_string()
            };
            anyhow!("{}:{line}:{column}: {cause}", path.display())
        })?;
        let brokers =
            parts.filter(|host| !host.is_empty()).map(|host| broker(&format!("amqp://{host}")));
        (definitions, brokers.collect::<anyhow::Result<_>>()?)
    };
    Ok(Found { site: site.to_owned(), source: source.to_owned(), definitions, brokers })
}

/// A broker whose management API is at the usual port.
fn broker(amqp: &str) -> anyhow::Result<[String; 2]> {
    let url = Url::parse(amqp).context("a broker must be given as HOST or HOST:PORT")?;
    Ok([
        amqp.to_owned(),
        format!("http://{}:{MANAGEMENT_PORT}", url.host_str().unwrap_or_default()),
    ])
}

impl Found {
    /// Those that were given, or else those that the other cluster's links connect to.
    fn brokers(&self, pair: &[&Self]) -> anyhow::Result<Vec<[String; 2]>> {
        if !self.brokers.is_empty() {
            return Ok(self.brokers.clone());
        }
        let peers = pair.iter().filter(|peer| peer.site != self.site);
        let mut endpoints: BTreeSet<String> =
            peers.flat_map(|peer| peer.definitions.upstream_endpoints()).collect();
        if endpoints.is_empty() {
            let node = self.definitions.cluster_name().and_then(|name| name.split_once('@'));
            endpoints.extend(node.map(|(_, host)| format!("amqp://{host}")));
        }
        let Self { site, source, .. } = self;
        if endpoints.is_empty() {
            bail!(
                "{source} does not say where its brokers are; give them as {site}={source},HOST,HOST"
            );
        }
        eprintln!(
            "warning: {source} does not list its brokers, so their addresses are a guess; check them"
        );
        endpoints.iter().map(|endpoint| broker(endpoint)).collect()
    }
}

/// `wanted` as a name that is valid, and not `taken`.
fn free_name<'a>(wanted: &str, taken: impl Iterator<Item = &'a String>) -> String {
    let valid = |c: char| if check_name(&format!("x{c}")).is_ok() { c } else { '_' };
    let name: String = wanted.trim_start_matches('-').chars().take(60).map(valid).collect();
    let taken: BTreeSet<&String> = taken.collect();
    let numbered = (2..).map(|n| format!("{name}-{n}"));
    let mut names = std::iter::once(name.clone()).chain(numbered);
    names.find(|name| check_name(name).is_ok() && !taken.contains(name)).unwrap_or_default()
}

fn add_pair(
    fleet: &mut api::Fleet,
    name: String,
    clusters: &[&Found],
    base: &api::Cluster,
    qualify: bool,
) -> anyhow::Result<()> {
    let mut names = Vec::new();
    for found in clusters {
        let vhosts: Vec<&str> = found.definitions.vhosts().collect();
        let probe_vhost = vhosts.iter().find(|vhost| **vhost == DEFAULT_VHOST).or(vhosts.first());
        let brokers = found.brokers(clusters)?.into_iter();
        let wanted =
            found.definitions.cluster_name().filter(|name| !name.is_empty() && !name.contains('@'));
        let taken = fleet.clusters.iter().map(|cluster| &cluster.name);
        names.push(free_name(wanted.unwrap_or(&format!("{name}-{}", found.site)), taken));
        fleet.clusters.push(api::Cluster {
            name: names.last().cloned().unwrap_or_default(),
            site: found.site.clone(),
            brokers: brokers
                .map(|[amqp, management]| api::Broker { name: String::new(), amqp, management })
                .collect(),
            probe_vhost: probe_vhost.copied().unwrap_or_default().to_owned(),
            ..base.clone()
        });
    }
    let kinds: BTreeSet<Federation> =
        clusters.iter().flat_map(|found| found.definitions.federation()).collect();
    if kinds.len() > 1 {
        eprintln!(
            "warning: {name} federates both queues and exchanges; it is imported as exchange federation"
        );
    }
    let vhosts: BTreeSet<&str> =
        clusters.iter().flat_map(|found| found.definitions.vhosts()).collect();
    for vhost in vhosts {
        let short = Some(vhost.trim_matches(['/', '-']))
            .filter(|name| !name.is_empty())
            .unwrap_or("default");
        let wanted = if qualify { format!("{name}.{short}") } else { short.to_owned() };
        let route = free_name(&wanted, fleet.routes.iter().map(|route| &route.name));
        fleet.routes.push(api::Route {
            name: route,
            vhost: vhost.to_owned(),
            pairs: BTreeMap::from([(name.clone(), 100)]),
            ..Default::default()
        });
    }
    fleet.pairs.push(api::Pair {
        name,
        clusters: names,
        federation: kinds.last().unwrap_or(&Federation::None).to_wire(),
        sync: Sync::ReportOnly.to_wire(),
        ..Default::default()
    });
    Ok(())
}
