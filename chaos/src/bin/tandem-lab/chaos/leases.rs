//! Faults that bear on a single-active pair.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use tandem_lab::{Traffic, eventually, network};

use super::faults::FaultInjector;

impl FaultInjector<'_> {
    /// The active cluster's site is cut off, while the application in that site can still reach the cluster.
    pub(super) async fn isolate_active_site(&mut self) -> anyhow::Result<()> {
        let others = [self.addresses("dc2"), self.addresses("dc3")].concat();
        let lose_leader = self.testbed.plane.leader().await?.starts_with("dc1");
        network::cut(&self.addresses("dc1"), &others)?;
        let began = Instant::now();
        self.traffic[1].until("b confirms", |ledger| ledger.last_cluster() == Some("b")).await?;
        self.note_time("b opened", began, if lose_leader { 10 } else { 6 });
        self.traffic[1].wait_for_confirms_from("b").await?;
        let confirmed = self.traffic[0].confirmed_by("a");
        self.traffic[1].wait_for_confirms_from("b").await?;
        ensure!(self.traffic[0].confirmed_by("a") == confirmed, "the minority did not pause");
        network::heal()
    }

    /// Fails if a lease runs out while the leader is lost and another takes over.
    pub(super) async fn change_leader_under_lease(&mut self) -> anyhow::Result<()> {
        let leases = self.traffic.each_ref().map(Traffic::lease);
        let held = || leases.iter().all(|lease| lease.permits("a"));
        eventually("both sites have a lease", async || {
            ensure!(held(), "one has none");
            Ok(())
        })
        .await?;
        let lapse = async {
            while held() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let change = async {
            let leader = self.testbed.plane.leader().await?;
            self.testbed.plane.node(&leader)?.process()?.kill();
            self.wait_for_commit().await?;
            tokio::time::sleep(super::faults::HOLD).await;
            self.testbed.plane.node(&leader)?.start().await
        };
        tokio::select! {
            () = lapse => bail!("a lease ran out"),
            changed = change => changed,
        }
    }
}

/// Fails if one application took confirms from a cluster while another took them from the other.
pub(super) fn check_one_at_a_time(traffic: &[Traffic; 2]) -> anyhow::Result<()> {
    let [ours, theirs] = traffic.each_ref().map(Traffic::confirms);
    let mut all: Vec<_> = ours.into_iter().chain(theirs).collect();
    all.sort();
    // No switchover is this quick, so confirms that are closer together overlapped.
    let apart = Duration::from_millis(100);
    let clash = all.windows(2).find(|two| two[0].1 != two[1].1 && two[1].0 - two[0].0 < apart);
    ensure!(clash.is_none(), "both clusters confirmed at once: {clash:?}");
    Ok(())
}
