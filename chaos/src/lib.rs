//! The lab starts and breaks real brokers and Tandem nodes, for the demo, the tests and the benchmarks. The
//! product never depends on it.
//!
//! A run begins with a [`Lab`], which hands out a folder and addresses. [`Testbed`] starts the usual set-up
//! in it: two RabbitMQ [`Cluster`]s and a [`ControlPlane`]. A [`Proxy`] and a load ([`Application`],
//! [`Traffic`], [`Publisher`] or [`Flood`]) can be added. Each process is killed when its handle is dropped,
//! and each wait for a condition gives up after [`WAIT_LIMIT`].

mod application;
mod control_plane;
mod host;
mod keys;
pub mod network;
mod orders;
mod pool;
mod process;
mod proxy;
mod publisher;
mod rabbitmq;
mod raw;
pub mod rocketmq;
mod testbed;
pub mod three_brokers;
mod traffic;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

pub use application::Application;
pub use control_plane::{CommandOutput, ControlPlane, Layout, Node};
pub use host::Host;
pub use keys::{Flood, Key};
pub use orders::{Orders, Worker};
pub use process::Process;
pub use proxy::Proxy;
pub use publisher::{PublishCounts, Publisher};
pub use rabbitmq::{Alarm, Broker, Cluster, ClusterOptions, PASSWORD, Release, USERNAME};
pub use raw::call_raw;
pub use tandem_ledger::Counts;
pub use testbed::{SecondPair, Testbed, fleet_file};
pub use traffic::{Queue, Traffic, connect};

/// The longest wait for any condition. It is generous, since only a run that has failed reaches it.
pub const WAIT_LIMIT: Duration = Duration::from_secs(90);

/// A folder and a block of addresses, for one run.
pub struct Lab {
    dir: tempfile::TempDir,
    /// The `tandem` binary that new control planes and proxies run.
    pub tandem: PathBuf,
    /// A random 127.x.y.0/24, so that runs side by side can all use the same ports.
    /// `None` puts each host in a network namespace instead.
    block: Option<[u8; 2]>,
    hosts: AtomicU8,
    shares_brokers: bool,
}

impl Lab {
    /// Makes a lab on loopback addresses, for the `tandem` binary at that path.
    pub fn new(tandem: impl AsRef<Path>) -> anyhow::Result<Self> {
        Ok(Self {
            dir: tempfile::Builder::new().prefix("tandem-lab-").tempdir()?,
            tandem: std::path::absolute(tandem)?,
            block: Some([rand::random_range(16..=250), rand::random()]),
            hosts: AtomicU8::new(0),
            shares_brokers: false,
        })
    }

    /// Like [`Self::new`], for a test. Clusters of one broker come from a pool that the tests of this process
    /// share.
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

    /// Keeps the lab's folder, with every log, and prints its path.
    pub fn keep(&mut self) {
        self.dir.disable_cleanup(true);
        eprintln!("The logs are in {}", self.dir().display());
    }

    /// The lab's folder. It is removed when the lab is dropped, except in a panic.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Returns a new host, with an address of its own.
    ///
    /// # Panics
    ///
    /// If the host's network namespace cannot be made.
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

    /// Writes a file in the lab's folder, and returns its path.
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

/// Returns an HTTP client that trusts only the given certificates.
pub fn http_client(
    trusted: impl IntoIterator<Item = reqwest::Certificate>,
) -> reqwest::Result<reqwest::Client> {
    #[expect(deprecated, reason = "the product's own provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().no_proxy().tls_certs_only(trusted).build()
}

/// Repeats `check` until it succeeds. After [`WAIT_LIMIT`] it fails, with `what` and the last error of
/// `check`.
pub async fn eventually<T>(
    what: &str,
    mut check: impl AsyncFnMut() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let began = Instant::now();
    loop {
        match check().await {
            Ok(value) => return Ok(value),
            Err(error) if began.elapsed() > WAIT_LIMIT => {
                return Err(error.context(format!("gave up waiting until {what}")));
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
