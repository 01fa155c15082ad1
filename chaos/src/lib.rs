//! The lab: starts and breaks real brokers and Tandem nodes, for the demo, the tests and
//! the benchmarks. The product never depends on it.

mod application;
mod apps;
mod fleet;
mod host;
pub mod network;
mod plane;
mod pool;
mod process;
mod proxy;
mod publisher;
mod rabbitmq;
mod raw;
pub mod rocketmq;
pub mod three_brokers;
mod traffic;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

pub use application::Application;
pub use apps::{Flood, Key};
pub use fleet::{Spare, Stand, fleet_file};
pub use host::Host;
pub use plane::{Layout, Node, Plane, Run};
pub use process::Process;
pub use proxy::Proxy;
pub use publisher::{Publisher, Tally};
pub use rabbitmq::{Alarm, Broker, Cluster, ClusterOptions, PASSWORD, Release, USERNAME};
pub use raw::call_raw;
pub use tandem_ledger::Counts;
pub use traffic::{Queue, Traffic, connect};

/// How long any condition may take. It is generous, since it only bounds a run that has failed.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// A folder and a block of addresses, for one run.
pub struct Lab {
    dir: tempfile::TempDir,
    /// The binary that planes and proxies get when they are made.
    pub tandem: PathBuf,
    /// A random 127.x.y.0/24, so that runs side by side can all use the same ports.
    /// `None` puts each host in a network namespace instead.
    block: Option<[u8; 2]>,
    hosts: AtomicU8,
    shares_brokers: bool,
}

impl Lab {
    /// A lab on loopback, for the `tandem` binary at that path.
    pub fn new(tandem: impl AsRef<Path>) -> anyhow::Result<Self> {
        Ok(Self {
            dir: tempfile::Builder::new().prefix("tandem-lab-").tempdir()?,
            tandem: std::path::absolute(tandem)?,
            block: Some([rand::random_range(16..=250), rand::random()]),
            hosts: AtomicU8::new(0),
            shares_brokers: false,
        })
    }

    /// The same for a test. Its clusters of one broker may have served earlier tests of this process,
    /// and may serve later ones.
    pub fn sharing_brokers(tandem: impl AsRef<Path>) -> anyhow::Result<Self> {
        let mut lab = Self::new(tandem)?;
        lab.shares_brokers = true;
        Ok(lab)
    }

    /// A lab whose hosts are network namespaces. Call [`network::isolate`] first.
    pub fn isolated(tandem: impl AsRef<Path>) -> anyhow::Result<Self> {
        let mut lab = Self::new(tandem)?;
        lab.block = None;
        Ok(lab)
    }

    /// Keeps the folder, with every log, and says where it is.
    pub fn keep(&mut self) {
        self.dir.disable_cleanup(true);
        eprintln!("The logs are in {}", self.dir().display());
    }

    /// The lab's folder, which goes when the lab does.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A new host.
    ///
    /// # Panics
    ///
    /// If its namespace cannot be made.
    pub fn host(&self) -> Host {
        // Namespaces last as long as the process, and so outlive a lab.
        static NAMESPACES: AtomicU8 = AtomicU8::new(1);
        let Some([x, y]) = self.block else {
            let (name, ip) =
                network::add_host(NAMESPACES.fetch_add(1, Ordering::Relaxed)).expect("a namespace");
            return Host { ip, namespace: Some(name) };
        };
        Host {
            ip: [127, x, y, 1 + self.hosts.fetch_add(1, Ordering::Relaxed)].into(),
            namespace: None,
        }
    }

    /// Writes a file in the lab's folder, and gives its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> anyhow::Result<String> {
        let path = self.dir().join(name);
        std::fs::write(&path, content)?;
        Ok(path.display().to_string())
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.keep();
        }
    }
}

/// The `tandem` binary of the first release, for tests of an upgrade.
pub fn released_binary() -> anyhow::Result<PathBuf> {
    let prefix = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(".tools").join("release-1");
    anyhow::ensure!(
        prefix.join(".complete").exists(),
        "the released binary is missing: run scripts/install release-1"
    );
    Ok(prefix.join("bin/tandem"))
}

/// A client that trusts only those certificates.
pub fn http_client(
    trusted: impl IntoIterator<Item = reqwest::Certificate>,
) -> reqwest::Result<reqwest::Client> {
    #[expect(deprecated, reason = "the product's own provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().no_proxy().tls_certs_only(trusted).build()
}

/// Repeats `check` until it succeeds. If it never does, the error says `what` and its last word.
pub async fn eventually<T>(
    what: &str,
    mut check: impl AsyncFnMut() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let began = Instant::now();
    loop {
        match check().await {
            Ok(value) => return Ok(value),
            Err(error) if began.elapsed() > PATIENCE => {
                return Err(error.context(format!("gave up waiting until {what}")));
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
