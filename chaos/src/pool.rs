//! Lends clusters of one broker to the tests of a process, since starting a broker takes longer than
//! many a test.
//!
//! A cluster that a passing test drops is set aside until the test's thread ends, when none of the
//! test's nodes or tasks can reach it any more. It is then reset, and lent again only if its
//! definitions are those that it started with. Any other cluster is killed.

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

/// The clusters that wait for a test. Past this the oldest is killed, as each uses some processor time.
const IDLE_CLUSTERS: usize = 6;
/// Brokers that start at once. More would starve the timers of a test that runs beside them.
const BOOTS: usize = 2;
/// A reset that takes longer costs more than a new broker.
const RESET_LIMIT: Duration = Duration::from_secs(15);
/// Waits until its input ends. The brokers die at that same moment, and may still write a file.
const JANITOR: &str = r#"read -r _; for _ in 1 2 3; do rm -rf "$0"; sleep 0.1; done"#;

static POOL: LazyLock<anyhow::Result<Pool>> = LazyLock::new(Pool::new);

thread_local! {
    static SET_ASIDE: SetAside = const { SetAside(RefCell::new(Vec::new())) };
}

struct Pool {
    dir: PathBuf,
    /// It outlasts the tests' own.
    runtime: Handle,
    next_address: AtomicU32,
    boots: Semaphore,
    idle: Mutex<Vec<Cluster>>,
    /// Removes `dir` once this process has ended, since a static is never dropped.
    _janitor: Child,
}

/// What the pool knows of one of its clusters.
pub(crate) struct Loan {
    options: ClusterOptions,
    home: PathBuf,
    fresh_definitions: Value,
    /// Where the borrower's lab would have had its folder.
    in_lab: Option<PathBuf>,
}

/// The clusters that this thread has given back.
struct SetAside(RefCell<Vec<Cluster>>);

pub(crate) fn can_share(options: &ClusterOptions) -> bool {
    // A reset is checked through the management API, and would not load a file of definitions again.
    options.brokers + options.spare == 1
        && options.plugins.contains("management")
        && !options.settings.contains("definitions")
}

/// An idle cluster with those options, or else a new one. If it is not given back in good order, its
/// folder moves to `in_lab`, so that a test that fails keeps the log.
pub(crate) async fn borrow(options: &ClusterOptions, in_lab: PathBuf) -> anyhow::Result<Cluster> {
    let pool = POOL.as_ref().map_err(|error| anyhow!("there is no pool of brokers: {error}"))?;
    let mut cluster = match pool.take_idle(options) {
        Some(cluster) => cluster,
        None => pool.boot_on_own_thread(options.clone()).await?,
    };
    if let Some(loan) = &mut cluster.loan {
        loan.in_lab = Some(in_lab);
    }
    Ok(cluster)
}

/// Takes the processes out of a cluster that is being dropped, if they are the pool's and can serve again.
pub(crate) fn give_back(cluster: &mut Cluster) {
    let Some(mut loan) = cluster.loan.take() else { return };
    let in_lab = loan.in_lab.take();
    let is_reusable = cluster.brokers.first_mut().is_some_and(|broker| broker.is_reusable());
    if in_lab.is_some() && is_reusable && !std::thread::panicking() {
        let kept = Cluster {
            name: String::new(),
            site: String::new(),
            brokers: std::mem::take(&mut cluster.brokers),
            spare: Vec::new(),
            certificate: cluster.certificate.clone(),
            epmds: std::mem::take(&mut cluster.epmds),
            loan: Some(loan),
        };
        let _ = SET_ASIDE.try_with(|aside| aside.0.borrow_mut().push(kept));
        return;
    }
    cluster.brokers.clear();
    if in_lab.is_none_or(|in_lab| std::fs::rename(&loan.home, in_lab).is_err()) {
        let _ = std::fs::remove_dir_all(&loan.home);
    }
}

impl Drop for SetAside {
    /// Blocks, so that the next test finds them in the pool.
    fn drop(&mut self) {
        let (Ok(pool), clusters) = (&*POOL, self.0.take()) else { return };
        // This thread's own runtime context may be gone already.
        let _ = std::thread::spawn(|| pool.runtime.block_on(pool.restock(clusters))).join();
    }
}

impl Pool {
    fn new() -> anyhow::Result<Self> {
        let dir = tempfile::Builder::new().prefix("tandem-lab-pool-").tempdir()?;
        let mut janitor = Command::new("sh");
        janitor.args(["-c", JANITOR]).arg(dir.path()).process_group(0);
        janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // Above the blocks that labs take.
        let first = Ipv4Addr::new(127, rand::random_range(251..=254), rand::random(), 1);
        Ok(Self {
            runtime: Host { ip: first, namespace: None }.runtime()?,
            next_address: AtomicU32::new(first.to_bits()),
            boots: Semaphore::new(BOOTS),
            idle: Mutex::default(),
            _janitor: janitor.spawn()?,
            dir: dir.keep(),
        })
    }

    fn take_idle(&self, options: &ClusterOptions) -> Option<Cluster> {
        let mut idle = self.idle.lock();
        idle.retain_mut(|cluster| cluster.brokers[0].is_reusable());
        let fits =
            |cluster: &Cluster| cluster.loan.as_ref().is_some_and(|loan| loan.options == *options);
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
        // If its settings hide them, it serves this test alone.
        let fresh_definitions = definitions(&cluster).await.unwrap_or_default();
        cluster.loan = Some(Loan { options, home, fresh_definitions, in_lab: None });
        Ok(cluster)
    }

    /// None is lent before all are reset or dead, since one may have links to another.
    async fn restock(&self, clusters: Vec<Cluster>) {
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
    let fresh = cluster.loan.as_ref().map_or(&Value::Null, |loan| &loan.fresh_definitions);
    ensure!(now == *fresh, "it started with {fresh}, and has {now}");
    Ok(())
}

async fn definitions(cluster: &Cluster) -> anyhow::Result<Value> {
    let mut all = cluster.brokers[0].get("definitions").await?;
    // It has a new salt. That this call was answered shows that the password is the same.
    all["users"][0]["password_hash"].take();
    Ok(all)
}
