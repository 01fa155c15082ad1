//! `tandem init`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{bail, ensure};
use serde_json::json;
use tandem_core::access::Role;
use tandem_core::names::check_site_name;
use tandem_server::config::{self, ControlPlane, MemberEntry, NodeFile, TokenEntry};
use tandem_server::{SealKey, token_hash};
use tandem_textfile::Text;

use super::random_id;
use super::token::new_secret;
use crate::certificates::Authority;
use crate::files::write_private;
use crate::output::{Output, table};

#[derive(clap::Args)]
#[command(
    after_help = "Two nodes in each of two sites and a witness in a third survive the loss of any site.\n\
    Each node also serves HTTPS, 100 ports above the one given."
)]
pub(crate) struct Init {
    /// Where to write. Nothing in it is overwritten
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// A site and its nodes' addresses. Give it once for each site
    #[arg(long, required = true, value_name = "NAME=HOST:PORT,...")]
    site: Vec<SiteNodes>,
    /// A site with one node that only votes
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
        // Certificates' names do not tell upper case from lower.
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
        true => format!("{site} holds a majority by itself: if it is lost, changes stop, and the latest may be lost with it"),
        false => format!("if {site} is lost, changes stop; a witness in a third site prevents that"),
    });
    warnings.collect()
}

/// Every file to write, by its path in the folder.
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

/// One node's files.
pub(super) fn node_files(
    node: &NodeFile,
    authority: &Authority,
    seal_key: &str,
) -> anyhow::Result<Vec<(PathBuf, String)>> {
    let (host, _) = config::split_address(&node.address).map_err(anyhow::Error::msg)?;
    let (pem, folder) = (authority.issue(&node.name, host)?, Path::new(&node.name));
    let mut files = vec![
        (folder.join(&node.tls.ca), authority.pem.certificate.clone()),
        (folder.join(&node.tls.certificate), pem.certificate),
        (folder.join(&node.tls.key), pem.key),
    ];
    files.extend(node.seal_key.iter().map(|path| (folder.join(path), format!("{seal_key}\n"))));
    files.push((folder.join("node.toml"), toml::to_string(node)?));
    Ok(files)
}
