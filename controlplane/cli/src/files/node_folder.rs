//! The folder that `tandem init` writes, which holds the CA and one folder for each node.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tandem_server::config::{self, NodeFile};
use tandem_textfile::TextFile;

use super::certificates::Authority;

/// Issues a certificate for `node`, and returns the path and content of each file in its folder.
pub(crate) fn node_files(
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

/// Returns each node's folder in `dir`, with its parsed `node.toml`.
pub(crate) fn node_folders(dir: &Path) -> anyhow::Result<Vec<(PathBuf, NodeFile)>> {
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

pub(crate) fn load_authority(dir: &Path) -> anyhow::Result<Authority> {
    Authority::load(
        TextFile::read(&dir.join("ca.pem"))?.text(),
        TextFile::read(&dir.join("ca.key"))?.text(),
    )
}
