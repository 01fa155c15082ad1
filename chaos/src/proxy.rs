//! A `tandem proxy` process.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use serde_json::Value;

use crate::{ControlPlane, Host, Lab, PASSWORD, Process, USERNAME, eventually, http_client};

const AMQP_PORT: u16 = 21_500;

/// One proxy.
pub struct Proxy {
    /// Where it runs.
    pub host: Host,
    /// Its name in the status.
    pub name: String,
    /// Its process.
    pub process: Process,
    /// A runtime on the proxy's host, since some HTTP pages are served only to that host.
    runtime: tokio::runtime::Handle,
    /// The binary that [`Self::restart`] runs.
    pub tandem: PathBuf,
    dir: PathBuf,
    args: Vec<String>,
}

fn command(host: &Host, tandem: &Path, dir: &Path, args: &[String]) -> Command {
    let mut command = host.command(tandem);
    command.args(args).env("XDG_STATE_HOME", dir);
    command
}

impl Proxy {
    /// Starts a proxy on `host`, with further `flags`, and waits until it accepts clients.
    pub async fn start(
        lab: &Lab,
        plane: &ControlPlane,
        host: Host,
        site: &str,
        flags: &[&str],
    ) -> anyhow::Result<Self> {
        let (name, listen) =
            (format!("proxy-{site}-{}", host.ip.octets()[3]), format!("{}:{AMQP_PORT}", host.ip));
        let context = plane.dir.join("proxy.toml").display().to_string();
        let args =
            ["proxy", "--context", &context, "--site", site, "--listen", &listen, "--name", &name];
        let args: Vec<String> = args.iter().chain(flags).map(ToString::to_string).collect();
        let (tandem, dir) = (lab.tandem.clone(), lab.dir().to_owned());
        let mut process =
            Process::spawn(command(&host, &tandem, &dir, &args), &dir.join(format!("{name}.log")))?;
        process.wait_for_output("serving").await?;
        Ok(Self { runtime: host.runtime()?, host, name, process, tandem, dir, args })
    }

    /// Kills the proxy if it is running, and starts it again.
    pub async fn restart(&mut self) -> anyhow::Result<()> {
        self.process.kill();
        let command = command(&self.host, &self.tandem, &self.dir, &self.args);
        self.process = Process::spawn(command, &self.dir.join(format!("{}.log", self.name)))?;
        self.process.wait_for_output("serving").await
    }

    /// The `HOST:PORT` at which it accepts clients.
    pub fn address(&self) -> String {
        format!("{}:{AMQP_PORT}", self.host.ip)
    }

    /// Its AMQP URL, without a login.
    pub fn amqp(&self) -> String {
        format!("amqp://{}", self.address())
    }

    /// Its AMQP URL, with the lab's login and the vhost `/`.
    pub fn url(&self) -> String {
        format!("amqp://{USERNAME}:{PASSWORD}@{}/%2f", self.address())
    }

    /// Gets `path` from the proxy's HTTP port, and returns the body.
    pub async fn http(&self, path: &str) -> anyhow::Result<String> {
        let url = format!("http://{}:{}{path}", self.host.ip, AMQP_PORT + 100);
        let get =
            async { http_client([])?.get(url).send().await?.error_for_status()?.text().await };
        Ok(self.runtime.spawn(get).await??)
    }

    /// Returns the proxy's client connections, as `/connections` lists them.
    pub async fn connections(&self) -> anyhow::Result<Vec<Value>> {
        let page: Value = serde_json::from_str(&self.http("/connections").await?)?;
        page["connections"].as_array().cloned().context("there is no list of connections")
    }

    /// Waits until every client that has published is sent to `cluster`, and 20 more messages have been
    /// published.
    pub async fn wait_for_confirms_from(&self, cluster: &str) -> anyhow::Result<()> {
        let mut before = None;
        eventually(&format!("the proxy publishes to {cluster}"), async || {
            let mut all = self.connections().await?;
            all.retain(|line| line["published"] != 0);
            ensure!(
                !all.is_empty() && all.iter().all(|line| line["publishes_to"][0] == cluster),
                "it has {all:?}"
            );
            let now: u64 = all.iter().filter_map(|line| line["published"].as_u64()).sum();
            ensure!(now >= *before.get_or_insert(now) + 20, "it has {all:?}");
            Ok(())
        })
        .await
    }
}
