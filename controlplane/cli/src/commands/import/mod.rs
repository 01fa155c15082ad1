//! `tandem import`: writes a fleet file that describes existing RabbitMQ clusters.

mod args;
mod federation;
mod source;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, anyhow, ensure};
pub(crate) use args::Import;
use source::SourceCluster;
use tandem_core::base::check_name;
use tandem_core::spec::{FleetSpec, SplitBrain, Sync, check_fleet};
use tandem_proto::v1 as api;
use tandem_textfile::TextFile;
use tandem_wire::Wire;

use crate::files::fleet::FleetFile;
use crate::output::Output;

pub(crate) async fn run(command: Import, out: Output) -> anyhow::Result<()> {
    let ca = command.ca_file.as_deref().map(TextFile::read).transpose()?;
    let ca_pem = ca.map(|file| file.text().to_owned()).unwrap_or_default();
    let mut sites: Vec<Vec<SourceCluster>> = Vec::new();
    for cluster in &command.clusters {
        let found = source::read(cluster, &command, &ca_pem).await?;
        match sites.iter_mut().find(|clusters| clusters[0].site == found.site) {
            Some(clusters) => clusters.push(found),
            None => sites.push(vec![found]),
        }
    }
    ensure!(sites.len() <= 2, "a pair spans two sites, and {} were given", sites.len());

    let mut fleet = api::Fleet::default();
    let pairs = sites.iter().map(Vec::len).max().unwrap_or_default();
    let mut sites: Vec<_> = sites.into_iter().map(Vec::into_iter).collect();
    for i in 0..pairs {
        let name = if pairs == 1 { "main".to_owned() } else { format!("pair-{}", i + 1) };
        let clusters: Vec<SourceCluster> = sites.iter_mut().filter_map(Iterator::next).collect();
        let base = api::Cluster {
            username: command.username.clone(),
            ca_pem: ca_pem.clone(),
            ..Default::default()
        };
        add_pair(&mut fleet, name, &clusters, &base, pairs > 1);
    }
    let fleet = FleetSpec::from_wire(fleet)?;
    check_fleet(&fleet)
        .map_err(|refusal| anyhow!("the imported fleet would be invalid: {refusal}"))?;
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

/// Returns the policy that suits a cluster of this size. No API shows the cluster's real setting.
fn split_brain(brokers: usize) -> SplitBrain {
    match brokers {
        0 | 1 => SplitBrain::Ignore,
        2 => SplitBrain::Autoheal,
        _ => SplitBrain::PauseMinority,
    }
}

/// Turns `wanted` into a valid name that is not among those `taken`.
fn free_name<'a>(wanted: &str, taken: impl Iterator<Item = &'a String>) -> String {
    let valid = |c: char| if check_name(&format!("x{c}")).is_ok() { c } else { '_' };
    let name: String = wanted.trim_start_matches('-').chars().take(60).map(valid).collect();
    let taken: BTreeSet<&String> = taken.collect();
    let numbered = (2..).map(|n| format!("{name}-{n}"));
    let mut names = std::iter::once(name.clone()).chain(numbered);
    names.find(|name| check_name(name).is_ok() && !taken.contains(name)).unwrap_or_default()
}

/// Adds `clusters` to the fleet as the pair `name`, with a route for each vhost. With `qualify`, the
/// routes' names start with the pair's.
fn add_pair(
    fleet: &mut api::Fleet,
    name: String,
    clusters: &[SourceCluster],
    base: &api::Cluster,
    qualify: bool,
) {
    let mut names = Vec::new();
    for found in clusters {
        let brokers = found.addresses.brokers.iter().map(|(amqp, management)| api::Broker {
            name: String::new(),
            amqp: amqp.to_string(),
            management: management.clone(),
        });
        let wanted = found.definitions.cluster_name().filter(|name| !name.contains('@'));
        let taken = fleet.clusters.iter().map(|cluster| &cluster.name);
        names.push(free_name(wanted.unwrap_or(&format!("{name}-{}", found.site)), taken));
        fleet.clusters.push(api::Cluster {
            name: names.last().cloned().unwrap_or_default(),
            site: found.site.clone(),
            split_brain: split_brain(found.addresses.size).to_wire(),
            brokers: brokers.collect(),
            ..base.clone()
        });
    }
    let vhosts: BTreeSet<&String> = clusters.iter().flat_map(|found| &found.vhosts).collect();
    if vhosts.is_empty() {
        eprintln!("warning: {name} has no application vhosts, so it gets no route");
    }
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
        federation: federation::detect(&name, clusters).to_wire(),
        name,
        clusters: names,
        sync: Sync::ReportOnly.to_wire(),
        ..Default::default()
    });
}
