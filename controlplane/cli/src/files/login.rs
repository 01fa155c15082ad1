//! The file in which `tandem login` keeps a person's session.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};
use tandem_client::Context;
use tandem_textfile::TextFile;

use super::private::{state_folder, write_private};

const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
struct LoginFile {
    format: u32,
    token: String,
}

/// Each list of nodes has a file of its own, so that a session is never sent to another control plane.
pub(crate) fn path(context: &Context) -> anyhow::Result<PathBuf> {
    let hash = tandem_server::token_hash(&context.endpoints().join(" "));
    let folder = state_folder().context("there is no home folder to keep a sign-in in")?;
    Ok(folder.join(format!("login-{}.toml", hex::encode(&hash[..8]))))
}

/// Returns the session's token.
pub(crate) fn read(path: &Path) -> anyhow::Result<String> {
    ensure!(path.exists(), "the context has no token; run `tandem login`, or add a token to it");
    let file: LoginFile = TextFile::read(path)?.parse()?;
    ensure!(
        file.format == FORMAT,
        "{} is from a later release; run `tandem login`",
        path.display()
    );
    Ok(file.token)
}

pub(crate) fn write(path: &Path, token: String) -> anyhow::Result<()> {
    let _ = std::fs::remove_file(path);
    write_private(path, toml::to_string(&LoginFile { format: FORMAT, token })?.as_bytes())
}
