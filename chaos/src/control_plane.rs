//! A control plane of real `tandem` processes, driven as a user would.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context as _, ensure};
use serde_json::Value;
use tandem_client::{Connection, Context};

use crate::{Host, Lab, PASSWORD, Process, eventually};

const GRPC_PORT: u16 = 21_400;

/// How many nodes there are in dc1 and dc2, and whether dc3 has a witness.
#[derive(Clone, Copy, Debug)]
pub struct Layout(pub usize, pub usize, pub bool);

impl Layout {
    /// 2 + 2 + witness.
    pub const RECOMMENDED: Self = Self(2, 2, true);
    /// 1 + 1 + witness: the smallest layout that survives the loss of a node.
    pub const SMALL: Self = Self(1, 1, true);
}

/// The exit status and output of a `tandem` command.
#[derive(Debug)]
pub struct CommandOutput {
    /// Whether it exited with zero.
    pub ok: bool,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

/// One node.
pub struct Node {
    /// Its name.
    pub name: String,
    /// Its site.
    pub site: String,
    /// Where it runs.
    pub host: Host,
    /// Its folder.
    pub dir: PathBuf,
    /// The binary that its next start runs.
    pub tandem: PathBuf,
    process: Option<Process>,
}

impl Node {
    /// Its gRPC address.
    pub fn address(&self) -> String {
        format!("{}:{GRPC_PORT}", self.host.ip)
    }

    /// The URL of `path` on its HTTPS port.
    pub fn url(&self, path: &str) -> String {
        format!("https://{}:{}{path}", self.host.ip, GRPC_PORT + 100)
    }

    /// Starts the node's process and returns it, without waiting. The caller owns the process.
    pub fn spawn(&self) -> anyhow::Result<Process> {
        let mut command = self.host.command(&self.tandem);
        command.args(["serve", "--config"]).arg(self.dir.join("node.toml"));
        Process::spawn(command, &self.dir.with_extension("log"))
    }

    /// Starts or restarts the node, and waits until it listens.
    pub async fn start(&mut self) -> anyhow::Result<()> {
        self.process = None;
        self.process.insert(self.spawn()?).wait_for_output(r#""message":"serving""#).await
    }

    /// Its process, to freeze, kill or stop.
    pub fn process(&mut self) -> anyhow::Result<&mut Process> {
        self.process.as_mut().context("the node has not been started")
    }

    /// Adds tables to its `node.toml`.
    pub fn append(&self, lines: &str) -> anyhow::Result<()> {
        let path = self.dir.join("node.toml");
        Ok(std::fs::write(&path, format!("{}{lines}\n", std::fs::read_to_string(&path)?))?)
    }

    /// Makes it show that certificate to brokers.
    pub fn show_to_brokers(&self, certificate: &str, key: &str) -> anyhow::Result<()> {
        let path = self.dir.join("node.toml");
        let table = format!("[tls]\nbroker_certificate = {certificate:?}\nbroker_key = {key:?}");
        Ok(std::fs::write(&path, std::fs::read_to_string(&path)?.replace("[tls]", &table))?)
    }

    /// Returns what it has logged.
    pub fn log(&self) -> String {
        self.process.as_ref().map(Process::output).unwrap_or_default()
    }

    /// Adds a top-level setting to its `node.toml`.
    pub fn configure(&self, line: &str) -> anyhow::Result<()> {
        let path = self.dir.join("node.toml");
        Ok(std::fs::write(&path, format!("{line}\n{}", std::fs::read_to_string(&path)?))?)
    }
}

/// The nodes of a control plane, and the admin's command line.
///
/// [`Self::start`] makes a running one. To change a node's settings first, call [`Self::init`], then
/// [`Node::configure`], then [`Self::start_all`].
pub struct ControlPlane {
    /// The folder that `tandem init` wrote.
    pub dir: PathBuf,
    /// The nodes, site by site.
    pub nodes: Vec<Node>,
    /// The binary that runs commands, and that a node gets when it is added.
    pub tandem: PathBuf,
    /// Where commands are run.
    admin: Host,
}

impl ControlPlane {
    /// Runs `tandem init`, and starts nothing.
    pub async fn init(lab: &Lab, layout: Layout) -> anyhow::Result<Self> {
        let admin = lab.host();
        let dir = lab.dir().join(format!("plane-{}", admin.ip.octets()[3]));
        let mut plane = Self { dir, nodes: Vec::new(), tandem: lab.tandem.clone(), admin };
        let mut args = vec!["init".to_owned(), format!("--dir={}", plane.dir.display())];
        let sites = [
            ("--site", "dc1", layout.0),
            ("--site", "dc2", layout.1),
            ("--witness", "dc3", layout.2.into()),
        ];
        for (flag, site, count) in sites.into_iter().filter(|(.., count)| *count > 0) {
            let nodes: Vec<Node> =
                (1..=count).map(|n| plane.new_node(lab, &format!("{site}-{n}"), site)).collect();
            args.push(format!(
                "{flag}={site}={}",
                nodes.iter().map(Node::address).collect::<Vec<_>>().join(",")
            ));
            plane.nodes.extend(nodes);
        }
        plane.ok(&args.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        Ok(plane)
    }

    fn new_node(&self, lab: &Lab, name: &str, site: &str) -> Node {
        Node {
            name: name.into(),
            site: site.into(),
            host: lab.host(),
            dir: self.dir.join(name),
            tandem: self.tandem.clone(),
            process: None,
        }
    }

    /// Runs `tandem node add`, and does not start the node.
    pub async fn add_node(&mut self, lab: &Lab, name: &str, site: &str) -> anyhow::Result<()> {
        let (node, dir) = (self.new_node(lab, name, site), self.dir.display().to_string());
        self.ok(&[
            "node",
            "add",
            name,
            "--site",
            site,
            "--address",
            &node.address(),
            "--dir",
            &dir,
        ])
        .await?;
        self.nodes.push(node);
        Ok(())
    }

    /// Runs `tandem init`, starts every node, and waits for a leader.
    pub async fn start(lab: &Lab, layout: Layout) -> anyhow::Result<Self> {
        let mut plane = Self::init(lab, layout).await?;
        plane.start_all().await?;
        Ok(plane)
    }

    /// Starts every node, and waits until each has a quorum.
    pub async fn start_all(&mut self) -> anyhow::Result<()> {
        futures::future::try_join_all(self.nodes.iter_mut().map(Node::start)).await?;
        for node in &self.nodes {
            self.until(&["status", "--endpoint", &node.address()], |status| {
                status["quorum"] == true
            })
            .await?;
        }
        self.leader().await.map(drop)
    }

    /// The node of that name.
    pub fn node(&mut self, name: &str) -> anyhow::Result<&mut Node> {
        self.nodes
            .iter_mut()
            .find(|node| node.name == name)
            .with_context(|| format!("no node is named {name}"))
    }

    /// Waits for a leader that is not the witness, and returns its name.
    pub async fn leader(&self) -> anyhow::Result<String> {
        let led = |status: &Value| {
            status["leader"].as_str().is_some_and(|leader| !leader.starts_with("dc3"))
        };
        Ok(self.until(&["status"], led).await?["leader"].as_str().unwrap_or_default().to_owned())
    }

    /// Like [`Self::leader`], and returns the leader's index in `nodes`.
    pub async fn leader_index(&self) -> anyhow::Result<usize> {
        let leader = self.leader().await?;
        self.nodes.iter().position(|node| node.name == leader).context("who leads?")
    }

    /// Connects as the admin to the node at that index in `nodes`.
    pub async fn connect(&self, node: usize) -> anyhow::Result<Connection> {
        Ok(self.context("admin")?.connect(&self.nodes[node].address()).await?)
    }

    /// Like [`Self::connect`], with a token or a secret key as `bearer`.
    pub async fn connect_as(&self, node: usize, bearer: &str) -> anyhow::Result<Connection> {
        Ok(self.context_as(node, bearer)?.connect(&self.nodes[node].address()).await?)
    }

    /// Returns a context that has only that node, with a token or a secret key as `bearer`.
    pub fn context_as(&self, node: usize, bearer: &str) -> anyhow::Result<Context> {
        let ca = std::fs::read_to_string(self.dir.join("ca.pem"))?;
        Ok(Context::new(vec![self.nodes[node].address()], &ca, bearer)?)
    }

    /// Creates a token of that name and role, and returns its secret.
    pub async fn token(&self, name: &str, role: &str) -> anyhow::Result<String> {
        let created = self.json(&["token", "create", name, "--role", role]).await?;
        created["token"].as_str().map(str::to_owned).context("it gave no token")
    }

    /// Loads a context that `tandem init` wrote. `name` is "admin" or "proxy".
    pub fn context(&self, name: &str) -> anyhow::Result<Context> {
        Ok(Context::load(self.dir.join(format!("{name}.toml")))?)
    }

    /// A `tandem` command, with the admin's context and the brokers' password in its environment.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.admin.command(&self.tandem);
        command
            .args(args)
            .env("TANDEM_CONTEXT", self.dir.join("admin.toml"))
            .env("RABBIT_PASSWORD", PASSWORD);
        command
    }

    /// Runs a command, which may succeed or fail.
    pub async fn run(&self, args: &[&str]) -> anyhow::Result<CommandOutput> {
        let output =
            tokio::process::Command::from(self.command(args)).kill_on_drop(true).output().await?;
        Ok(CommandOutput {
            ok: output.status.success(),
            stdout: String::from_utf8(output.stdout)?,
            stderr: String::from_utf8(output.stderr)?,
        })
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub async fn ok(&self, args: &[&str]) -> anyhow::Result<String> {
        let run = self.run(args).await?;
        ensure!(run.ok, "tandem {} failed: {}", args.join(" "), run.stderr);
        Ok(run.stdout)
    }

    /// Runs a command that must fail, and returns its standard error.
    pub async fn refused(&self, args: &[&str]) -> anyhow::Result<String> {
        let run = self.run(args).await?;
        ensure!(!run.ok, "tandem {} did not fail: {}", args.join(" "), run.stdout);
        Ok(run.stderr)
    }

    /// Runs a command that must succeed with `-o json`, and parses its output.
    pub async fn json(&self, args: &[&str]) -> anyhow::Result<Value> {
        Ok(serde_json::from_str(&self.ok(&[args, &["-o", "json"]].concat()).await?)?)
    }

    /// Repeats a command until `wanted` accepts its JSON, and returns that JSON.
    pub async fn until(
        &self,
        args: &[&str],
        wanted: impl Fn(&Value) -> bool,
    ) -> anyhow::Result<Value> {
        eventually(&format!("tandem {} gives what is wanted", args.join(" ")), async || {
            let answer = self.json(args).await?;
            ensure!(wanted(&answer), "it gives {answer}");
            Ok(answer)
        })
        .await
    }

    /// Waits until the route `orders` sends the publishers of `site` to `cluster`, and returns the
    /// directions.
    pub async fn wait_for_target(&self, site: &str, cluster: &str) -> anyhow::Result<Value> {
        self.until(&["route", "get", "orders", "--site", site], |directions| {
            directions["publish"][0]["cluster"] == cluster
        })
        .await
    }

    /// Waits until every site's verdict on `cluster` is `health`, and returns its row of the status.
    pub async fn wait_for_health(&self, cluster: &str, health: &str) -> anyhow::Result<Value> {
        let row = |status: &Value| {
            status["clusters"].as_array()?.iter().find(|row| row["name"] == cluster).cloned()
        };
        let agreed = |row: Value| {
            ["dc1", "dc2"].iter().all(|site| row["seen_from"][site]["health"] == health)
        };
        let status = self.until(&["status"], |status| row(status).is_some_and(agreed)).await?;
        row(&status).context("the cluster has gone")
    }

    /// Gets `path` from a node's HTTPS port, and returns the status and the body.
    pub async fn https(&self, node: &Node, path: &str) -> anyhow::Result<(u16, String)> {
        let ca = reqwest::Certificate::from_pem(&std::fs::read(self.dir.join("ca.pem"))?)?;
        let response = crate::http_client([ca])?.get(node.url(path)).send().await?;
        Ok((response.status().as_u16(), response.text().await?))
    }

    /// Reads metrics from the leader. Each name includes its labels, as `/metrics` prints them.
    pub async fn leader_metrics<const N: usize>(
        &self,
        names: [&str; N],
    ) -> anyhow::Result<[f64; N]> {
        let node = &self.nodes[self.leader_index().await?];
        let (_, metrics) = self.https(node, "/metrics").await?;
        let mut values = [0.0; N];
        for (name, value) in names.iter().zip(&mut values) {
            let text = metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
            *value = text.with_context(|| format!("no {name} in {metrics}"))?.parse()?;
        }
        Ok(values)
    }

    /// Returns the messages of the history's events of one kind, oldest first.
    pub async fn events(&self, kind: &str) -> anyhow::Result<Vec<String>> {
        let history = self.json(&["events", "-n", "10000"]).await?;
        let events = history["events"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|event| event["kind"] == kind);
        Ok(events.map(|event| event["message"].as_str().unwrap_or_default().to_owned()).collect())
    }
}
