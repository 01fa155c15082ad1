//! Real RabbitMQ clusters.

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use serde_json::Value;

use crate::pool::{self, PoolEntry};
use crate::{Host, Lab, Process};

/// The user that every broker has.
pub const USERNAME: &str = "tandem";
/// Its password.
pub const PASSWORD: &str = "lab-s3cret-pw";

// Each broker has its own address. The ports are below the range that connections are given, and
// away from those of a RabbitMQ that the machine may run.
const AMQP_PORT: u16 = 21_672;
const MANAGEMENT_PORT: u16 = AMQP_PORT + 1;
const AMQPS_PORT: u16 = AMQP_PORT + 2;
const HTTPS_PORT: u16 = AMQP_PORT + 3;

/// A RabbitMQ release, as `scripts/install` provides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Release {
    /// Debian's.
    #[value(name = "3.10")]
    V3_10,
    /// conda-forge's.
    #[value(name = "4.2")]
    V4_2,
    /// 4.2, denying the deprecated features that 4.3 denies by default.
    #[value(name = "4.2-strict")]
    V4_2Strict,
}

impl Release {
    /// Returns the release that the variable `RABBITMQ` names. The default is 3.10.
    pub fn from_env() -> anyhow::Result<Self> {
        let name = std::env::var("RABBITMQ").unwrap_or_else(|_| "3.10".into());
        clap::ValueEnum::from_str(&name, false)
            .map_err(|_| anyhow::anyhow!("RABBITMQ must be 3.10, 4.2 or 4.2-strict"))
    }

    /// The release's name, such as "3.10".
    pub fn name(self) -> &'static str {
        match self {
            Self::V3_10 => "3.10",
            Self::V4_2 => "4.2",
            Self::V4_2Strict => "4.2-strict",
        }
    }

    /// The major version: 3 or 4.
    pub fn major(self) -> u32 {
        match self {
            Self::V3_10 => 3,
            Self::V4_2 | Self::V4_2Strict => 4,
        }
    }

    fn bin(self) -> anyhow::Result<PathBuf> {
        let name = format!("rabbitmq-{}", self.name().trim_end_matches("-strict"));
        let bin =
            Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(".tools").join(&name).join("bin");
        ensure!(
            bin.join("rabbitmq-server").exists(),
            "RabbitMQ {} is missing: run scripts/install {name}",
            self.name()
        );
        // The scripts find their libraries from their own path.
        Ok(bin.canonicalize()?)
    }
}

/// A resource alarm.
#[derive(Clone, Copy, Debug)]
pub enum Alarm {
    /// The broker uses more memory than it may.
    Memory,
    /// The broker has less free disk space than its limit.
    Disk,
}

/// How to set up a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterOptions {
    /// The RabbitMQ release.
    pub release: Release,
    /// How many brokers.
    pub brokers: usize,
    /// How many further brokers are prepared, for [`Cluster::grow`] to start.
    pub extra_brokers: usize,
    /// Whether it also listens with TLS.
    pub tls: bool,
    /// The plugins to enable.
    pub plugins: &'static str,
    /// Its `cluster_partition_handling`.
    pub partition_handling: &'static str,
    /// More lines for its `rabbitmq.conf`, which override the lab's own.
    pub settings: &'static str,
}

impl ClusterOptions {
    /// Options for that many brokers, with the plugins that Tandem needs.
    pub fn new(release: Release, brokers: usize) -> Self {
        Self {
            release,
            brokers,
            extra_brokers: 0,
            tls: false,
            plugins: "rabbitmq_management,rabbitmq_federation_management",
            partition_handling: "pause_minority",
            settings: "",
        }
    }
}

/// A running cluster.
pub struct Cluster {
    /// Its name.
    pub name: String,
    /// Its site.
    pub site: String,
    /// Its brokers.
    pub brokers: Vec<Broker>,
    pub(crate) extra_brokers: Vec<Broker>,
    /// The certificate that its TLS listeners have, followed by that of its CA.
    pub certificate: PathBuf,
    pub(crate) epmds: Vec<Process>,
    /// Set if the cluster belongs to the pool.
    pub(crate) pool_entry: Option<PoolEntry>,
}

impl Cluster {
    /// Starts the brokers, and waits until they have formed a cluster.
    pub async fn start(
        lab: &Lab,
        name: &str,
        site: &str,
        options: &ClusterOptions,
    ) -> anyhow::Result<Self> {
        let home = lab.dir().join(format!("rabbitmq-{name}"));
        let mut cluster = if lab.shares_brokers && pool::can_share(options) {
            pool::acquire(options, home).await?
        } else {
            let hosts: Vec<Host> =
                (0..options.brokers + options.extra_brokers).map(|_| lab.host()).collect();
            Self::boot(&home, &hosts, options).await?
        };
        (cluster.name, cluster.site) = (name.to_owned(), site.to_owned());
        Ok(cluster)
    }

    /// Starts a new cluster in the folder `home`. It has no name or site yet.
    pub(crate) async fn boot(
        home: &Path,
        hosts: &[Host],
        options: &ClusterOptions,
    ) -> anyhow::Result<Self> {
        let bin = options.release.bin()?;
        write_secrets(home, hosts)?;
        let (epmd_port, epmds) = start_epmd(home, &bin, hosts).await?;
        let mut brokers = Vec::new();
        for (i, host) in hosts.iter().enumerate() {
            let dir = home.join(format!("{}", i + 1));
            std::fs::create_dir(&dir)?;
            std::fs::write(dir.join("plugins"), format!("[{}].", options.plugins))?;
            // The first starts alone, and the others join it.
            std::fs::write(
                dir.join("rabbitmq.conf"),
                configuration(home, host, if i == 0 { &[] } else { hosts }, options),
            )?;
            brokers.push(Broker {
                host: host.clone(),
                node: node_name(host),
                bin: bin.clone(),
                home: home.to_owned(),
                dir,
                epmd_port,
                distribution_port: free_port()?,
                process: None,
                is_altered: AtomicBool::new(false),
            });
        }
        let extra_brokers = brokers.split_off(options.brokers);
        let (first, others) = brokers.split_first_mut().context("a cluster needs a broker")?;
        first.start().await?;
        try_join_all(others.iter_mut().map(Broker::start)).await?;
        if !others.is_empty() {
            ensure!(
                first.eval("length(rabbit_nodes:all_running()).").await?
                    == options.brokers.to_string(),
                "the brokers in {} did not form a cluster",
                home.display()
            );
        }
        Ok(Self {
            name: String::new(),
            site: String::new(),
            brokers,
            extra_brokers,
            certificate: home.join("tls.pem"),
            epmds,
            pool_entry: None,
        })
    }

    /// Starts the extra brokers, and checks that they have joined.
    pub async fn grow(&mut self) -> anyhow::Result<()> {
        for mut broker in std::mem::take(&mut self.extra_brokers) {
            broker.start().await?;
            self.brokers.push(broker);
        }
        let running = self.brokers[0].eval("length(rabbit_nodes:all_running()).").await?;
        ensure!(running == self.brokers.len().to_string(), "only {running} brokers have joined");
        Ok(())
    }

    /// Takes a broker out for good, as RabbitMQ's manual says to.
    pub async fn forget(&self, broker: Broker) -> anyhow::Result<()> {
        let first = &self.brokers[0];
        first.eval(&format!("rabbit_quorum_queue:shrink_all('{}').", broker.node)).await?;
        // If it were stopped instead, the last broker would pause as a minority.
        broker.ctl(&["stop_app"]).await?;
        broker.ctl(&["reset"]).await.map(drop)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        pool::release(self);
    }
}

fn node_name(host: &Host) -> String {
    format!("rabbit{}@{}", host.ip.octets()[3], host.ip)
}

/// Returns a free port for a listener that RabbitMQ binds, or checks, on every address. A run never gets the
/// same port twice.
fn free_port() -> anyhow::Result<u16> {
    static NEXT: LazyLock<AtomicU16> =
        LazyLock::new(|| AtomicU16::new(rand::random_range(22_000..31_000)));
    let mut ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed)).take(100);
    ports
        .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .context("no port is free")
}

fn search_path(bin: &Path) -> String {
    format!("{}:{}", bin.display(), std::env::var("PATH").unwrap_or_default())
}

/// Erlang's port mapper must be up before a broker, which would otherwise start one that nobody
/// stops. It always listens on 127.0.0.1 as well, so brokers on loopback share one.
async fn start_epmd(
    home: &Path,
    bin: &Path,
    hosts: &[Host],
) -> anyhow::Result<(u16, Vec<Process>)> {
    let port = free_port()?;
    let mut epmds = Vec::new();
    for (i, sharing) in hosts.chunk_by(|one, next| one.namespace == next.namespace).enumerate() {
        let addresses: Vec<String> = sharing.iter().map(|host| host.ip.to_string()).collect();
        let mut command = sharing[0].command("epmd");
        command.env("PATH", search_path(bin)).args([
            "-debug",
            "-address",
            &addresses.join(","),
            "-port",
            &port.to_string(),
        ]);
        let mut epmd = Process::spawn(command, &home.join(format!("epmd-{i}.log")))?;
        epmd.wait_for_output("epmd running").await?;
        epmds.push(epmd);
    }
    Ok((port, epmds))
}

fn write_secrets(home: &Path, hosts: &[Host]) -> anyhow::Result<()> {
    std::fs::create_dir_all(home)?;
    let mut cookie = std::fs::File::options()
        .write(true)
        .create_new(true)
        .mode(0o400)
        .open(home.join(".erlang.cookie"))?;
    std::io::Write::write_all(&mut cookie, format!("{:032x}", rand::random::<u128>()).as_bytes())?;
    // Erlang takes no self-signed certificate, even if it is told to trust it.
    let mut params = rcgen::CertificateParams::default();
    params.distinguished_name.push(rcgen::DnType::CommonName, "lab CA");
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let authority = rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate()?)?;
    let (key, names) = (rcgen::KeyPair::generate()?, hosts.iter().map(|host| host.ip.to_string()));
    let own = rcgen::CertificateParams::new(Vec::from_iter(names))?.signed_by(&key, &authority)?;
    std::fs::write(home.join("tls.pem"), own.pem() + &authority.pem())?;
    Ok(std::fs::write(home.join("tls.key"), key.serialize_pem())?)
}

fn configuration(home: &Path, host: &Host, members: &[Host], options: &ClusterOptions) -> String {
    let (ip, home) = (host.ip, home.display());
    let mut lines = vec![
        format!("listeners.tcp.1 = {ip}:{AMQP_PORT}"),
        format!("default_user = {USERNAME}\ndefault_pass = {PASSWORD}"),
        format!("cluster_partition_handling = {}", options.partition_handling),
        "log.console = true\nlog.file = false".to_owned(),
    ];
    if options.release == Release::V4_2Strict {
        let denied = ["transient_nonexcl_queues", "global_qos", "queue_master_locator"];
        lines.extend(denied.map(|name| format!("deprecated_features.permit.{name} = false")));
    }
    if options.plugins.contains("management") {
        lines.push(format!("management.tcp.ip = {ip}\nmanagement.tcp.port = {MANAGEMENT_PORT}"));
    }
    if options.tls {
        lines
            .push(format!("listeners.ssl.1 = {ip}:{AMQPS_PORT}\nssl_options.verify = verify_none"));
        lines.push(format!("management.ssl.ip = {ip}\nmanagement.ssl.port = {HTTPS_PORT}"));
        for listener in ["ssl_options", "management.ssl"] {
            lines.push(format!(
                "{listener}.certfile = {home}/tls.pem\n{listener}.keyfile = {home}/tls.key"
            ));
        }
    }
    if !members.is_empty() {
        lines.push("cluster_formation.peer_discovery_backend = classic_config".to_owned());
    }
    for (i, member) in members.iter().enumerate() {
        lines.push(format!(
            "cluster_formation.classic_config.nodes.{} = {}",
            i + 1,
            node_name(member)
        ));
    }
    lines.push(options.settings.to_owned());
    lines.join("\n") + "\n"
}

/// One RabbitMQ server.
pub struct Broker {
    /// Where it runs.
    pub host: Host,
    bin: PathBuf,
    home: PathBuf,
    dir: PathBuf,
    pub(crate) node: String,
    epmd_port: u16,
    distribution_port: u16,
    process: Option<Process>,
    /// Whether it has been restarted, or may have been changed in a way that no reset undoes.
    is_altered: AtomicBool,
}

impl Broker {
    /// Its name in a fleet that gives it none.
    pub fn name(&self) -> String {
        format!("{}:{AMQP_PORT}", self.host.ip)
    }

    /// Its AMQP URL.
    pub fn amqp(&self) -> String {
        format!("amqp://{}", self.name())
    }

    /// Its management URL.
    pub fn management(&self) -> String {
        format!("http://{}:{MANAGEMENT_PORT}", self.host.ip)
    }

    /// Its AMQP and management URLs with TLS.
    pub fn tls_urls(&self) -> (String, String) {
        (
            format!("amqps://{}:{AMQPS_PORT}", self.host.ip),
            format!("https://{}:{HTTPS_PORT}", self.host.ip),
        )
    }

    /// Returns a command for one of RabbitMQ's programs, set up for this broker. The pool does not reuse the
    /// broker afterwards.
    pub fn command(&self, program: &str) -> Command {
        self.is_altered.store(true, Ordering::Relaxed);
        self.program(program)
    }

    fn program(&self, program: &str) -> Command {
        let (ip, dir) = (self.host.ip, &self.dir);
        // One scheduler that never spins, so that many brokers fit on a small machine.
        let erlang = format!(
            "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -kernel inet_dist_use_interface {{{}}}",
            ip.to_string().replace('.', ",")
        );
        let mut command = self.host.command(program);
        command
            .env("PATH", search_path(&self.bin))
            .env("HOME", &self.home)
            .env("LANG", "C.UTF-8")
            .env("ERL_EPMD_ADDRESS", ip.to_string())
            .env("ERL_EPMD_PORT", self.epmd_port.to_string())
            .env("ERL_CRASH_DUMP_SECONDS", "0")
            // Makes the start script become the broker, so that signals reach it.
            .env("RUNNING_UNDER_SYSTEMD", "true")
            .env("RABBITMQ_NODENAME", &self.node)
            .env("RABBITMQ_USE_LONGNAME", "true")
            .env("RABBITMQ_DIST_PORT", self.distribution_port.to_string())
            .env("RABBITMQ_CONF_ENV_FILE", dir.join("env.conf"))
            .env("RABBITMQ_CONFIG_FILE", dir.join("rabbitmq.conf"))
            .env("RABBITMQ_ADVANCED_CONFIG_FILE", dir.join("advanced.config"))
            .env("RABBITMQ_ENABLED_PLUGINS_FILE", dir.join("plugins"))
            .env("RABBITMQ_MNESIA_BASE", dir.join("data"))
            .env("RABBITMQ_LOG_BASE", dir.join("log"))
            .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", &erlang)
            .env("RABBITMQ_CTL_ERL_ARGS", &erlang)
            .current_dir(dir);
        command
    }

    /// Starts the broker, or restarts it on its old data, and waits until it is up.
    pub async fn start(&mut self) -> anyhow::Result<()> {
        *self.is_altered.get_mut() |= self.process.take().is_some();
        let process =
            Process::spawn(self.program("rabbitmq-server"), &self.dir.join("broker.log"))?;
        self.process.insert(process).wait_for_output("Server startup complete").await?;
        // 3.10 opens its listeners only after it has printed that line.
        let listening = format!("started TCP listener on {}", self.name());
        self.process()?.wait_for_output(&listening).await
    }

    /// Returns how many logins it has logged with `text`, such as a part of a connection's name.
    pub fn logins_with(&self, text: &str) -> usize {
        let log = self.process.as_ref().map(Process::output).unwrap_or_default();
        log.lines().filter(|line| line.contains(text) && line.contains("granted access")).count()
    }

    /// Its process, to freeze, kill or stop.
    pub fn process(&mut self) -> anyhow::Result<&mut Process> {
        self.process.as_mut().context("the broker has not been started")
    }

    /// Adds a line to its `rabbitmq.conf`, for its next start. The line overrides an earlier one.
    pub fn configure(&self, line: &str) -> anyhow::Result<()> {
        let path = self.dir.join("rabbitmq.conf");
        Ok(std::fs::write(&path, format!("{}{line}\n", std::fs::read_to_string(&path)?))?)
    }

    /// Kills the broker, and deletes its data.
    pub fn wipe(&mut self) -> anyhow::Result<()> {
        (self.process, self.is_altered) = (None, true.into());
        Ok(std::fs::remove_dir_all(self.dir.join("data"))?)
    }

    /// Whether it still runs as it was first started, so that a reset makes it as good as new.
    pub(crate) fn is_reusable(&mut self) -> bool {
        !*self.is_altered.get_mut() && self.process.as_mut().is_some_and(Process::is_running)
    }

    /// Calls its management API. `path` is as it stands in the URL, after `/api/`.
    pub async fn api(&self, method: &str, path: &str, body: Value) -> anyhow::Result<Value> {
        let client = crate::http_client([])?;
        let request = client.request(method.parse()?, format!("{}/api/{path}", self.management()));
        let request = if body.is_null() { request } else { request.json(&body) };
        let response = request.basic_auth(USERNAME, Some(PASSWORD)).send().await?;
        let (status, text) = (response.status(), response.text().await?);
        ensure!(status.is_success(), "{method} {path}: {status} {text}");
        Ok(serde_json::from_str(&text).unwrap_or_default())
    }

    /// Gets `path` from its management API.
    pub async fn get(&self, path: &str) -> anyhow::Result<Value> {
        self.api("GET", path, Value::Null).await
    }

    /// Runs `rabbitmqctl`, and returns what it printed.
    pub async fn ctl(&self, args: &[&str]) -> anyhow::Result<String> {
        let alters = |arg: &&str| {
            ["eval", "eval_file", "enable_feature_flag", "set_log_level", "stop_app"].contains(arg)
        };
        self.is_altered.fetch_or(args.iter().any(alters), Ordering::Relaxed);
        self.ctl_reversible(args).await
    }

    /// Like [`Self::ctl`], for a command that the pool's reset can undo. The broker stays reusable.
    pub(crate) async fn ctl_reversible(&self, args: &[&str]) -> anyhow::Result<String> {
        let mut command = self.program("rabbitmqctl");
        command.arg("--quiet").args(args);
        let output = tokio::process::Command::from(command).kill_on_drop(true).output().await?;
        ensure!(
            output.status.success(),
            "rabbitmqctl {args:?} failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    /// Has the broker evaluate an Erlang expression, and returns its value.
    pub async fn eval(&self, erlang: &str) -> anyhow::Result<String> {
        self.ctl(&["eval", erlang]).await
    }

    /// Raises an alarm, by setting a limit that the broker cannot meet. Returns the moment at which the
    /// broker set the limit, since `rabbitmqctl` takes most of a second to start.
    pub async fn raise(&self, alarm: Alarm) -> anyhow::Result<SystemTime> {
        let call = match alarm {
            Alarm::Memory => "vm_memory_monitor:set_vm_memory_high_watermark({absolute, 1000000})",
            Alarm::Disk => "rabbit_disk_monitor:set_disk_free_limit(1000000000000000000)",
        };
        let erlang = format!("Now = os:system_time(microsecond), ok = {call}, Now.");
        let micros = self.ctl_reversible(&["eval", &erlang]).await?;
        Ok(SystemTime::UNIX_EPOCH + Duration::from_micros(micros.parse()?))
    }

    /// Clears an alarm, by setting its limit back.
    pub async fn clear(&self, alarm: Alarm) -> anyhow::Result<()> {
        let args = match alarm {
            Alarm::Memory => ["set_vm_memory_high_watermark", "0.4"],
            Alarm::Disk => ["set_disk_free_limit", "50MB"],
        };
        self.ctl(&args).await.map(drop)
    }
}
