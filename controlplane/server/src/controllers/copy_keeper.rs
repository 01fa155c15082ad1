//! Looks after the copies of one protected queue during this node's turn, and carries out its part of a recovery.
//!
//! The log says which stage the queue is in, and the brokers hold everything else. So any node can go on where another
//! has stopped, and a change of leader does not interrupt the work.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use tandem_core::base::Revision;
use tandem_core::copies::{Mark, window_for};
use tandem_core::fleet::{
    CopyStep, Doubt, ProtectedQueue, RecoveryProgress, RecoveryStage, Resolution,
};
use tandem_core::objects::Key;
use tandem_core::state::{Command, Proposal, RequestId};
use tandem_proto::v1::CopyReport;
use tandem_rabbitmq::{Keeper, RecoveryStep};
use tokio::time::{Instant, sleep};

use super::copy_turns::{CopyVhost, SharedCounts};
use super::runner::Controller;
use crate::node::Node;

/// How often the state is read, and how often the copies are counted and progress is committed.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const INTERVAL: Duration = Duration::from_secs(1);
/// More than twice the 5 s after which a quorum queue updates its count.
const QUORUM_COUNT_AGE: Duration = Duration::from_secs(12);
/// How long edges get to send their last settlements, before what is left of a doubted queue's copies is recovered.
const SETTLE_TIME: Duration = Duration::from_secs(5);
/// The shortest time between two ends of a doubt about a queue's count, which a direct consumer keeps raising.
const RESOLVE_PAUSE: Duration = Duration::from_secs(60);

/// What the state says about the queue.
struct Orders {
    settings: ProtectedQueue,
    stage: Option<RecoveryStage>,
    /// The revision at which the latest recovery began.
    since: Revision,
    is_down: bool,
    is_doubted: bool,
}

/// The copies that can go if the real queue is found empty.
#[derive(Clone, Copy)]
struct Marked {
    place: Mark,
    at: Instant,
    as_of: Revision,
    /// When a count first found a quorum queue empty. One that has just got a new leader counts nothing for a moment.
    first_empty: Option<Instant>,
}

pub(super) struct QueueKeeper {
    node: Arc<Node>,
    of: CopyVhost,
    queue: Key,
    counts: Arc<SharedCounts>,
    /// The messages that have been recovered and taken back since the last entry was made.
    uncommitted: (u64, u64),
    /// An entry that may not have been committed. A retry sends the same one, so that nothing is counted twice.
    pending: Option<Bytes>,
    /// When progress was last committed, and with what detail.
    committed: (Instant, String),
    resolved: Option<Instant>,
}

impl Drop for QueueKeeper {
    fn drop(&mut self) {
        self.show_count(None);
    }
}

impl QueueKeeper {
    pub(super) fn new(
        node: Arc<Node>,
        of: CopyVhost,
        queue: Key,
        counts: Arc<SharedCounts>,
    ) -> Self {
        let committed = (Instant::now(), String::new());
        Self {
            node,
            of,
            queue,
            counts,
            uncommitted: (0, 0),
            pending: None,
            committed,
            resolved: None,
        }
    }

    fn show_count(&self, copies: Option<u64>) {
        self.node.store.copies.set_count(&self.of.cluster, &self.queue, copies);
    }

    fn orders(&self) -> Option<Orders> {
        let state = self.node.store.state();
        let pair = state.fleet().pair_of(&self.of.cluster)?;
        let copies = pair.copies.get(&self.of.cluster)?;
        Some(Orders {
            settings: pair.protection.get(&self.queue)?.clone(),
            stage: copies.stages.get(&self.queue).copied(),
            since: copies.recovery.as_ref().map_or(0, |it| it.since),
            is_down: state.fleet().clusters().get(&self.of.cluster)?.is_down(),
            is_doubted: copies.doubts.contains_key(&self.queue),
        })
    }

    fn stage(&self) -> Option<RecoveryStage> {
        self.orders()?.stage
    }

    /// Sends the pending entry, and returns whether none is left.
    async fn flush(&mut self) -> bool {
        if let Some(entry) = self.pending.clone() {
            let is_written = self.node.consensus.write(entry).await.is_ok();
            self.pending.take_if(|_| is_written);
            self.node.consensus.catch_up().await;
        }
        self.pending.is_none()
    }

    /// Commits `step`, unless an earlier entry still cannot be. Returns whether it has been taken on.
    async fn commit(&mut self, step: CopyStep) -> bool {
        if !self.flush().await {
            return false;
        }
        let request_id = Some(RequestId { key: rand::random(), fingerprint: 0 });
        let proposal = self.node.proposal(Command::Copies(self.of.cluster.clone(), step));
        self.pending =
            Some(tandem_wire::encode_proposal(&Proposal { request_id, ..proposal }).into());
        self.flush().await;
        true
    }

    /// Commits the progress of a recovery, if it has `finished` a stage or has news that are due.
    async fn report(&mut self, since: Revision, detail: &str, finished: Option<RecoveryStage>) {
        let has_news = self.uncommitted != (0, 0) || detail != self.committed.1;
        if finished.is_some() || has_news && self.committed.0.elapsed() >= INTERVAL {
            let ((recovered, removed), queue, detail) =
                (self.uncommitted, self.queue.clone(), detail.to_owned());
            self.committed = (Instant::now(), detail.clone());
            let progress = RecoveryProgress { since, queue, recovered, removed, detail, finished };
            if self.commit(CopyStep::Progress(progress)).await {
                self.uncommitted = (0, 0);
            }
        }
    }

    /// Works until the turn is over, or the queue is no longer protected in the same way.
    async fn work(&mut self) -> Result<(), String> {
        let Some(window) = self.orders().map(|it| window_for(it.settings.max_bytes)) else {
            return Ok(());
        };
        let mut keeper =
            Keeper::connect(self.node.copy_accesses(&self.of.holder), &self.queue, window).await?;
        let (mut maintained, mut mark) = (Instant::now(), None);
        while let Some(orders) =
            self.orders().filter(|it| window_for(it.settings.max_bytes) == window)
            && !self.counts.is_turn_over.load(Ordering::Relaxed)
        {
            keeper.tracker.set_outage(orders.is_down || orders.stage.is_some());
            match orders.stage {
                _ if self.pending.is_some() => {}
                Some(stage @ (RecoveryStage::Recovering | RecoveryStage::Lost)) => {
                    self.recover(&mut keeper, stage, &orders).await?
                }
                // These were on their way when the cluster went down.
                Some(stage @ RecoveryStage::Recovered) if orders.is_down && keeper.held() > 0 => {
                    self.recover(&mut keeper, stage, &orders).await?
                }
                Some(RecoveryStage::Returning) => self.take_back(&mut keeper, orders.since).await?,
                _ => {}
            }
            keeper.trim_for(POLL_INTERVAL).await?;
            if maintained.elapsed() >= INTERVAL {
                let has_new_stage = || self.stage() != orders.stage;
                self.show_count(Some(
                    keeper.maintain(orders.settings.max_bytes, has_new_stage).await?,
                ));
                self.flush().await;
                self.clear_if_empty(&mut keeper, &mut mark, &orders).await?;
                maintained = Instant::now();
            }
        }
        keeper.close().await
    }

    async fn recover(
        &mut self,
        keeper: &mut Keeper,
        stage: RecoveryStage,
        orders: &Orders,
    ) -> Result<(), String> {
        self.show_count(None);
        let (mut recovery, mut finished) = (keeper.begin_recovery(None).await?, None);
        while finished.is_none()
            && let Some(now) = self.orders().filter(|it| it.stage == Some(stage))
        {
            let mut detail = "";
            match keeper.recover(&mut recovery, &now.settings).await? {
                RecoveryStep::Recovered(count) => {
                    metrics::counter!("tandem_recovered_messages_total").increment(count);
                    self.uncommitted.0 += count;
                }
                RecoveryStep::NoRoom => {
                    (detail, ()) = ("it is at its length limit", sleep(POLL_INTERVAL).await)
                }
                RecoveryStep::Done => finished = Some(stage),
            }
            self.report(orders.since, detail, None).await;
        }
        keeper.end_recovery(recovery).await?;
        // If the stage has changed meanwhile, only the count is taken from this.
        self.report(
            orders.since,
            "",
            finished.or(Some(stage).filter(|it| self.stage() != Some(*it))),
        )
        .await;
        Ok(())
    }

    async fn take_back(&mut self, keeper: &mut Keeper, since: Revision) -> Result<(), String> {
        let (accesses, stage) =
            (self.node.copy_accesses(&self.of.cluster), Some(RecoveryStage::Returning));
        if let Some(mut returning) = keeper.begin_return(&accesses).await? {
            while let Some(removed) = keeper.take_back(&mut returning).await? {
                self.uncommitted.1 += removed;
                self.report(since, "", None).await;
                if self.stage() != stage {
                    return returning.end().await;
                }
            }
            if !returning.has_made_copies() {
                let cause = format!("{} took no copies of the recovered messages", self.of.cluster);
                let report =
                    CopyReport { cluster: self.of.holder.to_string(), cause, ..Default::default() };
                self.node.store.copies.reported(&report);
            }
            returning.end().await?;
        }
        self.report(since, "", stage).await;
        Ok(())
    }

    /// Removes the copies that are older than a count which found the real queue empty. They are of messages that
    /// expired, were purged, or went to a direct consumer. If the queue may have been lost, they are recovered instead.
    async fn clear_if_empty(
        &mut self,
        keeper: &mut Keeper,
        mark: &mut Option<Marked>,
        orders: &Orders,
    ) -> Result<(), String> {
        let has_work =
            keeper.held() > 0 || orders.is_doubted || keeper.tracker.remembers_recovery();
        if !has_work || orders.stage.is_some() {
            *mark = None;
            return Ok(());
        }
        self.counts.is_wanted.store(true, Ordering::Relaxed);
        let Some(Marked { place, at: marked, as_of, first_empty }) = *mark else {
            let as_of = self.node.store.state().revision();
            *mark = Some(Marked {
                place: keeper.mark().await?,
                at: Instant::now(),
                as_of,
                first_empty: None,
            });
            return Ok(());
        };
        let age = if orders.settings.is_quorum { QUORUM_COUNT_AGE } else { Duration::ZERO };
        let Some(counts) = self.counts.latest.lock().clone().filter(|it| it.began >= marked + age)
        else {
            return Ok(());
        };
        // A mark from before a loss would leave out the copies of some lost messages.
        if counts.copies.doubted_at > as_of
            || counts.copies.stages.contains_key(&self.queue)
            || self.stage().is_some()
        {
            *mark = None;
            return Ok(());
        }
        keeper.tracker.forget_recovery();
        // A quorum queue's mark is kept for longer, so that a queue which is seldom empty is still found so.
        let is_empty = counts.empty.contains(&self.queue);
        let first_empty = first_empty.or(is_empty.then_some(counts.began));
        let is_empty = is_empty && first_empty.is_some_and(|first| counts.began >= first + age / 2);
        mark.iter_mut().for_each(|it| it.first_empty = first_empty);
        mark.take_if(|_| is_empty || marked.elapsed() >= age * 4);
        let recovered = match counts.copies.doubts.get(&self.queue) {
            _ if !is_empty => return Ok(()),
            Some(Doubt::Loss | Doubt::Shortfall) => {
                self.recover_rest(keeper, place, &orders.settings).await?
            }
            doubt => {
                keeper.tracker.clear(place);
                let is_due = self.resolved.is_none_or(|at| at.elapsed() >= RESOLVE_PAUSE);
                (doubt.is_some() && is_due && counts.copies.gap.is_none()).then_some(0)
            }
        };
        if let Some(recovered) = recovered {
            self.resolved = Some(Instant::now());
            self.commit(CopyStep::Resolve(Resolution {
                queue: self.queue.clone(),
                as_of: counts.as_of,
                recovered,
            }))
            .await;
        }
        Ok(())
    }

    /// Recovers the copies up to `end`. Returns how many they were, or `None` if some are left.
    async fn recover_rest(
        &self,
        keeper: &mut Keeper,
        end: Mark,
        settings: &ProtectedQueue,
    ) -> Result<Option<u64>, String> {
        if keeper.held() == 0 {
            return Ok(Some(0));
        }
        keeper.trim_for(SETTLE_TIME).await?;
        let (mut recovery, mut total) = (keeper.begin_recovery(Some(end)).await?, 0);
        let is_done = loop {
            match keeper.recover(&mut recovery, settings).await? {
                RecoveryStep::Recovered(count) => total += count,
                step => break step == RecoveryStep::Done,
            }
        };
        metrics::counter!("tandem_recovered_messages_total").increment(total);
        keeper.end_recovery(recovery).await.map(|()| is_done.then_some(total))
    }
}

impl Controller for QueueKeeper {
    const NAME: &'static str = "copy_keeper";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let result = self.work().await;
        self.show_count(None);
        if let (Err(error), Some(Orders { stage: Some(_), since, .. })) = (&result, self.orders()) {
            self.report(since, error, None).await;
        }
        result.map_err(|error| {
            anyhow::anyhow!("the copies of {} on {}: {error}", self.queue, self.of.holder)
        })
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}
