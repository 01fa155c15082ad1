//! `tandem init`: writes the files of a new control plane.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{bail, ensure};
use serde_json::json;
use tandem_core::base::check_site_name;
use tandem_core::tokens::Role;
use tandem_server::config::{self, ControlPlane, MemberEntry, NodeFile, TokenEntry};
use tandem_server::{SealKey, token_hash};
use tandem_textfile::Text;

use crate::files::certificates::Authority;
use crate::files::node_folder::node_files;
use crate::files::private::write_private;
use crate::output::{Output, table};
use crate::random::{new_secret, random_id};

#[derive(clap::Args)]
#[command(
    after_help = "With two nodes in each of two sites and a witness in a third, the control plane survives \
        the loss of any one site. Each node also serves HTTPS, 100 ports above the port that you \
        give."
)]
pub(crate) struct Init {
    /// The folder to write to. No existing file is overwritten
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// A site (a data centre) and the addresses of its nodes. Repeat for each site
    #[arg(long, required = true, value_name = "NAME=HOST:PORT,...")]
    site: Vec<SiteNodes>,
    /// A third site, with no brokers and one node that only votes
    #[arg(long, value_name = "NAME=HOST:PORT")]
    witness: Option<SiteNodes>,
}

#[derive(Clone)]
struct SiteNodes {
    name: String,
    addresses: Vec<String>,
}

impl FromStr for SiteNodes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, addresses) = text.split_once('=').ok_or("must be NAME=HOST:PORT,HOST:PORT")?;
        check_site_name(name).map_err(|why| format!("the site's name {why}"))?;
        let addresses: Vec<String> =
            addresses.split(',').map(|address| address.trim().to_owned()).collect();
        for address in &addresses {
            config::default_http_address(address).map_err(|why| format!("{address:?} {why}"))?;
        }
        Ok(Self { name: name.to_owned(), addresses })
    }
}

pub(crate) fn run(command: &Init, out: Output) -> anyhow::Result<()> {
    let members = members(command)?;
    let files = files(&members)?;
    let dir = &command.dir;
    if let Some((taken, _)) = files.iter().find(|(path, _)| dir.join(path).exists()) {
        bail!(
            "{} exists: a control plane has been set up there already",
            dir.join(taken).display()
        );
    }
    for (path, content) in &files {
        write_private(&dir.join(path), content.as_bytes())?;
    }

    let warnings = layout_warnings(&members);
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let config =
        |member: &MemberEntry| dir.join(&member.name).join("node.toml").display().to_string();
    let nodes = members.iter().map(|member| {
        json!({ "name": member.name, "site": member.site, "address": member.address, "witness": member.witness, "config": config(member) })
    });
    let [admin, proxy] =
        ["admin.toml", "proxy.toml"].map(|name| dir.join(name).display().to_string());
    let rows = members.iter().map(|member| {
        [
            member.name.clone(),
            member.address.clone(),
            format!("tandem serve --config {}", config(member)),
        ]
    });
    let console = members
        .first()
        .and_then(|first| config::default_http_address(&first.address).ok())
        .unwrap_or_default();
    let text = format!(
        "{}\n\nCopy each node's folder to its host and start it there. Then:\n  export TANDEM_CONTEXT={admin}\n  tandem status\n\nThe console is at https://{console}.\n\
         Give edges {proxy} and ca.pem. Keep ca.key off the nodes, and safe.",
        table(["NODE", "ADDRESS", "START IT WITH"], rows),
    );
    out.print(json!({ "nodes": nodes.collect::<Vec<_>>(), "admin": admin, "proxy": proxy, "warnings": warnings }), text)
}

fn members(command: &Init) -> anyhow::Result<Vec<MemberEntry>> {
    ensure!(
        command.witness.as_ref().is_none_or(|witness| witness.addresses.len() == 1),
        "a witness site has one node"
    );
    let sites = command
        .site
        .iter()
        .map(|site| (site, false))
        .chain(command.witness.iter().map(|site| (site, true)));
    let (mut members, mut names, mut ports) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for (site, witness) in sites {
        // Names in certificates are case-insensitive.
        ensure!(names.insert(site.name.to_lowercase()), "the site {} is given twice", site.name);
        for (i, address) in site.addresses.iter().enumerate() {
            for port in [
                address.clone(),
                config::default_http_address(address).map_err(anyhow::Error::msg)?,
            ] {
                ensure!(
                    ports.insert(port.clone()),
                    "{port} would be used twice: each node takes its own port, and the one 100 higher"
                );
            }
            let (id, name) = (members.len() as u64 + 1, format!("{}-{}", site.name, i + 1));
            members.push(MemberEntry {
                id,
                name,
                site: site.name.clone(),
                address: address.clone(),
                witness,
            });
        }
    }
    ensure!(members.len() <= config::NODES, "a control plane has at most {} nodes", config::NODES);
    Ok(members)
}

fn layout_warnings(members: &[MemberEntry]) -> Vec<String> {
    let sites: BTreeSet<&str> = members.iter().map(|member| member.site.as_str()).collect();
    let nodes_in = |site: &str| members.iter().filter(|member| member.site == site).count();
    let vital = sites.iter().filter(|site| nodes_in(site) * 2 >= members.len());
    let warnings = vital.map(|site| match nodes_in(site) * 2 > members.len() {
        true => format!("{site} holds a majority by itself: if that site is lost, nothing can be changed, and the latest changes may be lost"),
        false => format!("if {site} is lost, nothing can be changed; a witness in a third site prevents that"),
    });
    warnings.collect()
}

/// Returns the path, relative to the folder, and the content of every file to write.
fn files(members: &[MemberEntry]) -> anyhow::Result<Vec<(PathBuf, String)>> {
    let (authority, seal_key) = (Authority::generate()?, SealKey::generate());
    let mut files = vec![
        ("ca.pem".into(), authority.pem.certificate.clone()),
        ("ca.key".into(), authority.pem.key.clone()),
    ];

    let endpoints: Vec<&str> = members
        .iter()
        .filter(|member| !member.witness)
        .map(|member| member.address.as_str())
        .collect();
    let mut tokens = Vec::new();
    for (name, role) in [("admin", Role::Admin), ("proxy", Role::Edge)] {
        let secret = new_secret();
        tokens.push(TokenEntry {
            name: name.into(),
            role: Text(role),
            sha256: hex::encode(token_hash(&secret)),
        });
        let context = json!({ "endpoints": endpoints, "ca": "ca.pem", "token": secret });
        files.push((format!("{name}.toml").into(), toml::to_string(&context)?));
    }

    let epoch = std::time::SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    let control_plane = ControlPlane {
        id: random_id(),
        epoch,
        epoch_id: random_id(),
        member: members.to_vec(),
        token: tokens,
    };
    for MemberEntry { name, site, address, witness, .. } in members {
        files.extend(node_files(
            &NodeFile::new(name, site, address, *witness, control_plane.clone()),
            &authority,
            &seal_key,
        )?);
    }
    Ok(files)
}
