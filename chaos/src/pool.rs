//! A pool of one-broker clusters that the tests of a process share, since starting a broker takes longer than
//! many tests do.
//!
//! When a passing test drops a cluster, the cluster waits until the test's thread ends. By then none of the
//! test's nodes or tasks can reach it. It is then reset, and reused only if its definitions are those that it
//! started with. Any other cluster is killed.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};

use crate::{Cluster, ClusterOptions, Host};

/// The most clusters that may wait for a test. Beyond this the oldest is killed, since each uses some
/// processor time.
const IDLE_CLUSTERS: usize = 6;
/// The most brokers that may start at once. More would starve the timers of a test that runs beside them.
const CONCURRENT_BOOTS: usize = 2;
/// A reset that takes longer costs more than a new broker.
const RESET_LIMIT: Duration = Duration::from_secs(15);
/// Removes the folder `$0` once standard input closes. The brokers die at that same moment and may still
/// write a file, so it tries three times.
const CLEANUP_SCRIPT: &str = r#"read -r _; for _ in 1 2 3; do rm -rf "$0"; sleep 0.1; done"#;

static POOL: LazyLock<anyhow::Result<Pool>> = LazyLock::new(Pool::new);

thread_local! {
    static RELEASED: Released = const { Released(RefCell::new(Vec::new())) };
}

struct Pool {
    dir: PathBuf,
    /// A runtime that outlives those of the tests.
    runtime: Handle,
    next_address: AtomicU32,
    boots: Semaphore,
    idle: Mutex<Vec<Cluster>>,
    /// Removes `dir` once this process has ended, since a static is never dropped.
    _cleaner: Child,
}

/// What the pool knows of one of its clusters.
pub(crate) struct PoolEntry {
    options: ClusterOptions,
    home: PathBuf,
    fresh_definitions: Value,
    /// Where the cluster's folder would be in the lab of the test that is using it.
    lab_dir: Option<PathBuf>,
}

/// The clusters that this thread has released. They are reset when the thread ends.
struct Released(RefCell<Vec<Cluster>>);

pub(crate) fn can_share(options: &ClusterOptions) -> bool {
    // A reset is checked through the management API, and would not load a file of definitions again.
    options.brokers + options.extra_brokers == 1
        && options.plugins.contains("management")
        && !options.settings.contains("definitions")
        // These name the servers and files of one test.
        && !options.settings.contains("auth_backends")
}

/// Returns an idle cluster with those options, or starts a new one. If the cluster cannot be reused
/// afterwards, its folder moves to `lab_dir`, so that a test that fails keeps the log.
pub(crate) async fn acquire(options: &ClusterOptions, lab_dir: PathBuf) -> anyhow::Result<Cluster> {
    let pool = POOL.as_ref().map_err(|error| anyhow!("there is no pool of brokers: {error}"))?;
    let mut cluster = match pool.take_idle(options) {
        Some(cluster) => cluster,
        None => pool.boot_on_own_thread(options.clone()).await?,
    };
    if let Some(pool_entry) = &mut cluster.pool_entry {
        pool_entry.lab_dir = Some(lab_dir);
    }
    Ok(cluster)
}

/// Called as `cluster` is dropped. If it is the pool's and can be reused, moves its processes out to keep
/// them alive.
pub(crate) fn release(cluster: &mut Cluster) {
    let Some(mut pool_entry) = cluster.pool_entry.take() else { return };
    let lab_dir = pool_entry.lab_dir.take();
    let is_reusable = cluster.brokers.first_mut().is_some_and(|broker| broker.is_reusable());
    if lab_dir.is_some() && is_reusable && !std::thread::panicking() {
        let kept = Cluster {
            name: String::new(),
            site: String::new(),
            brokers: std::mem::take(&mut cluster.brokers),
            extra_brokers: Vec::new(),
            certificate: cluster.certificate.clone(),
            epmds: std::mem::take(&mut cluster.epmds),
            pool_entry: Some(pool_entry),
        };
        let _ = RELEASED.try_with(|released| released.0.borrow_mut().push(kept));
        return;
    }
    cluster.brokers.clear();
    if lab_dir.is_none_or(|lab_dir| std::fs::rename(&pool_entry.home, lab_dir).is_err()) {
        let _ = std::fs::remove_dir_all(&pool_entry.home);
    }
}

impl Drop for Released {
    /// Blocks until the clusters are reset, so that the next test finds them in the pool.
    fn drop(&mut self) {
        let (Ok(pool), clusters) = (&*POOL, self.0.take()) else { return };
        // This thread's own runtime context may be gone already.
        let _ = std::thread::spawn(|| pool.runtime.block_on(pool.reset_all(clusters))).join();
    }
}

impl Pool {
    fn new() -> anyhow::Result<Self> {
        let dir = tempfile::Builder::new().prefix("tandem-lab-pool-").tempdir()?;
        let mut cleaner = Command::new("sh");
        cleaner.args(["-c", CLEANUP_SCRIPT]).arg(dir.path()).process_group(0);
        cleaner.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // The pool's addresses are above the blocks that labs use.
        let first = Ipv4Addr::new(127, rand::random_range(251..=254), rand::random(), 1);
        Ok(Self {
            runtime: Host { ip: first, namespace: None }.runtime()?,
            next_address: AtomicU32::new(first.to_bits()),
            boots: Semaphore::new(CONCURRENT_BOOTS),
            idle: Mutex::default(),
            _cleaner: cleaner.spawn()?,
            dir: dir.keep(),
        })
    }

    fn take_idle(&self, options: &ClusterOptions) -> Option<Cluster> {
        let mut idle = self.idle.lock();
        idle.retain_mut(|cluster| cluster.brokers[0].is_reusable());
        let fits = |cluster: &Cluster| {
            cluster.pool_entry.as_ref().is_some_and(|pool_entry| pool_entry.options == *options)
        };
        idle.iter().position(fits).map(|place| idle.remove(place))
    }

    /// A process dies with the thread that started it, so that thread must never end.
    async fn boot_on_own_thread(&'static self, options: ClusterOptions) -> anyhow::Result<Cluster> {
        let (booted, cluster) = oneshot::channel();
        std::thread::spawn(move || {
            drop(booted.send(self.runtime.block_on(self.boot(options))));
            loop {
                std::thread::park();
            }
        });
        cluster.await?
    }

    async fn boot(&self, options: ClusterOptions) -> anyhow::Result<Cluster> {
        let _turn = self.boots.acquire().await?;
        let ip = Ipv4Addr::from_bits(self.next_address.fetch_add(1, Ordering::Relaxed));
        let home = self.dir.join(ip.to_string());
        let mut cluster = Cluster::boot(&home, &[Host { ip, namespace: None }], &options).await?;
        // If the cluster's settings hide its definitions, it serves this test alone.
        let fresh_definitions = definitions(&cluster).await.unwrap_or_default();
        cluster.pool_entry = Some(PoolEntry { options, home, fresh_definitions, lab_dir: None });
        Ok(cluster)
    }

    /// Resets the clusters and returns them to the pool. None is handed out before all are reset or dead,
    /// since one may have links to another.
    async fn reset_all(&self, clusters: Vec<Cluster>) {
        let resets = clusters.into_iter().map(|mut cluster| async move {
            let outcome = tokio::time::timeout(RESET_LIMIT, reset(&mut cluster)).await;
            let outcome = outcome.unwrap_or_else(|late| Err(late.into()));
            outcome.inspect_err(|error| eprintln!("A broker is not used again: {error:#}")).ok()?;
            Some(cluster)
        });
        let ready = futures::future::join_all(resets).await;
        let mut idle = self.idle.lock();
        idle.extend(ready.into_iter().flatten());
        let surplus = idle.len().saturating_sub(IDLE_CLUSTERS);
        idle.drain(..surplus);
    }
}

async fn reset(cluster: &mut Cluster) -> anyhow::Result<()> {
    let broker = &mut cluster.brokers[0];
    broker.process()?.thaw();
    let alarms = broker.ctl_reversible(&["eval", include_str!("reset.erl")]).await?;
    ensure!(alarms == "[]", "it has the alarms {alarms}");
    let now = definitions(cluster).await?;
    let fresh = cluster
        .pool_entry
        .as_ref()
        .map_or(&Value::Null, |pool_entry| &pool_entry.fresh_definitions);
    ensure!(now == *fresh, "it started with {fresh}, and has {now}");
    Ok(())
}

async fn definitions(cluster: &Cluster) -> anyhow::Result<Value> {
    let mut all = cluster.brokers[0].get("definitions").await?;
    // The hash has a new salt after a reset. This call's login shows that the password is the same.
    all["users"][0]["password_hash"].take();
    Ok(all)
}
