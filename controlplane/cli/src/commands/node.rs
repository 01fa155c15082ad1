//! `tandem node` and `tandem cert`.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::json;
use tandem_proto::v1::change_node_request::Change;
use tandem_proto::v1::{self as api};
use tandem_server::config::{self, NodeFile, Seed};
use tandem_textfile::TextFile;

use crate::args::Terms;
use crate::certificates::Authority;
use crate::files::{replace_private, write_private};
use crate::output::Output;
use crate::remote::Remote;
use crate::show::outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Node {
    /// Add a node. It starts as a learner, and gets its vote when it has caught up
    Add(Add),
    /// Remove a node for good. It stops, and keeps its data
    Remove(Named),
    /// Give a node a new id, so that it can start again with an empty data folder
    Replace(Named),
    /// Make a node the leader
    Lead(Named),
}

#[derive(clap::Args)]
pub(crate) struct Named {
    /// The node's name
    name: String,
    #[command(flatten)]
    terms: Terms,
}

#[derive(clap::Args)]
pub(crate) struct Add {
    /// The node's name, such as dc1-3
    name: String,
    /// Its site
    #[arg(long)]
    site: String,
    /// Where its peers reach it
    #[arg(long, value_name = "HOST:PORT")]
    address: String,
    /// It only votes
    #[arg(long)]
    witness: bool,
    /// The folder that `tandem init` wrote. The node's own folder is made there, unless it exists
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    #[command(flatten)]
    terms: Terms,
}

pub(crate) async fn run(remote: &Remote, command: Node, out: Output) -> anyhow::Result<()> {
    let (change, terms) = match command {
        Node::Add(add) => {
            write_folder(remote, &add).await?;
            (
                Change::Add(api::NewNode {
                    name: add.name,
                    site: add.site,
                    address: add.address,
                    witness: add.witness,
                }),
                add.terms,
            )
        }
        Node::Remove(Named { name, terms }) => (Change::Remove(name), terms),
        Node::Replace(Named { name, terms }) => (Change::Replace(name), terms),
        Node::Lead(Named { name, terms }) => (Change::Lead(name), terms),
    };
    let request = api::ChangeNodeRequest { options: terms.options(), change: Some(change) };
    let answer = remote.call(async |node| node.admin().change_node(request.clone()).await).await?;
    outcome::print(&answer.outcome.unwrap_or_default(), out)
}

/// The nodes' folders in `dir`, with their files.
fn node_folders(dir: &Path) -> anyhow::Result<Vec<(PathBuf, NodeFile)>> {
    let mut folders = Vec::new();
    for entry in std::fs::read_dir(dir).with_context(|| format!("cannot read {}", dir.display()))? {
        let folder = entry?.path();
        if folder.join("node.toml").exists() {
            let file = TextFile::read(&folder.join("node.toml"))?.parse()?;
            folders.push((folder, file));
        }
    }
    ensure!(
        !folders.is_empty(),
        "{} holds no node's folder; give the folder that `tandem init` wrote",
        dir.display()
    );
    Ok(folders)
}

fn authority(dir: &Path) -> anyhow::Result<Authority> {
    Authority::load(
        TextFile::read(&dir.join("ca.pem"))?.text(),
        TextFile::read(&dir.join("ca.key"))?.text(),
    )
}

async fn write_folder(remote: &Remote, add: &Add) -> anyhow::Result<()> {
    config::check_node_name(&add.name).map_err(|why| anyhow::anyhow!("the name {why}"))?;
    tandem_core::names::check_site_name(&add.site)
        .map_err(|why| anyhow::anyhow!("--site {why}"))?;
    config::default_http_address(&add.address).map_err(|why| anyhow::anyhow!("--address {why}"))?;
    let folders = node_folders(&add.dir)?;
    if let Some((folder, file)) = folders.iter().find(|(_, file)| file.name == add.name) {
        let same =
            (&file.site, &file.address, file.witness) == (&add.site, &add.address, add.witness);
        ensure!(
            same,
            "{} is for site {} and address {}; give those, or another name",
            folder.display(),
            file.site,
            file.address
        );
        return Ok(());
    }
    let keyed = folders
        .iter()
        .find_map(|(folder, file)| Some((folder.join(file.seal_key.as_ref()?), file)));
    let (seal_key, template) = keyed.context("no node's folder holds the seal.key")?;
    let status = remote.call(async |node| node.admin().status(api::StatusRequest {}).await).await?;
    let node = NodeFile {
        seed: status
            .nodes
            .into_iter()
            .map(|node| Seed { name: node.name, address: node.address })
            .collect(),
        heartbeat_ms: template.heartbeat_ms,
        ..NodeFile::new(
            &add.name,
            &add.site,
            &add.address,
            add.witness,
            template.control_plane.clone(),
        )
    };
    for (path, content) in super::init::node_files(
        &node,
        &authority(&add.dir)?,
        TextFile::read(&seal_key)?.text().trim(),
    )? {
        write_private(&add.dir.join(path), content.as_bytes())?;
    }
    eprintln!(
        "Copy {} to its host, and start it there with `tandem serve`.",
        add.dir.join(&add.name).display()
    );
    Ok(())
}

#[derive(clap::Args)]
#[command(
    after_help = "After each step, copy the changed files to their hosts and restart the nodes one at a time.\n\
    To change the CA, take all three steps in order, and give every context the new ca.pem after the first."
)]
pub(crate) struct Cert {
    /// What to do
    step: Step,
    /// The folder that `tandem init` wrote
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Step {
    /// Make a new CA, and trust it beside the old one
    AddCa,
    /// Give every node a new certificate and key, from the newest CA
    Renew,
    /// Trust only the newest CA
    DropOldCa,
}

pub(crate) fn cert(Cert { step, dir }: &Cert, out: Output) -> anyhow::Result<()> {
    let (folders, authority) = (node_folders(dir)?, authority(dir)?);
    let mut files = Vec::new();
    let trusted = match step {
        Step::Renew => {
            for (folder, node) in &folders {
                let pem = authority.issue(
                    &node.name,
                    config::split_address(&node.address).map_err(anyhow::Error::msg)?.0,
                )?;
                files.extend([
                    (folder.join(&node.tls.certificate), pem.certificate),
                    (folder.join(&node.tls.key), pem.key),
                ]);
            }
            None
        }
        Step::AddCa => {
            let new = Authority::generate()?.pem;
            files.push((dir.join("ca.key"), new.key));
            Some(new.certificate + &authority.pem.certificate)
        }
        Step::DropOldCa => authority
            .pem
            .certificate
            .split_inclusive("-----END CERTIFICATE-----")
            .next()
            .map(|newest| format!("{newest}\n")),
    };
    if let Some(trusted) = trusted {
        let paths = folders
            .iter()
            .map(|(folder, node)| folder.join(&node.tls.ca))
            .chain([dir.join("ca.pem")]);
        files.extend(paths.map(|path| (path, trusted.clone())));
    }
    files.iter().try_for_each(|(path, content)| replace_private(path, content.as_bytes()))?;
    let paths: Vec<String> = files.iter().map(|(path, _)| path.display().to_string()).collect();
    out.print(
        json!({ "written": paths }),
        format!(
            "Wrote:\n  {}\nCopy them to their hosts, and restart the nodes one at a time.",
            paths.join("\n  ")
        ),
    )
}
