//! Runs controllers: it repeats their rounds, reports each result in metrics, and cancels the leader's
//! controllers when leadership ends.

use std::collections::BTreeMap;
use std::time::Duration;

use metrics::{Counter, Gauge};
use tandem_raft::Consensus;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::clock;

/// How often leadership is checked. It also ends when the quorum times out, which no event announces.
const LEADERSHIP_POLL: Duration = Duration::from_millis(20);
/// How often an error that keeps recurring is logged as a warning.
const WARN_INTERVAL: Duration = Duration::from_secs(60);

/// A control loop. [`run`] calls `reconcile` and `wait` in turn, for ever.
///
/// A controller can be dropped at any `await`, so every write must be safe to leave half done and to repeat.
/// It spawns tasks only through handles that abort them when dropped, such as [`Workers`], and clears in its
/// `Drop` whatever it shows to the rest of the node.
pub(super) trait Controller: Send + 'static {
    /// The `controller` label of its metrics and log lines.
    const NAME: &'static str;
    /// The pause before the first round.
    const START_DELAY: Duration = Duration::ZERO;

    /// Runs one round: observe, plan in the core, commit, carry out. It is an error if a read, a commit or a
    /// write failed. It is no error to have nothing to do, or to be waiting for something.
    fn reconcile(&mut self) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// Resolves when the next round is due.
    fn wait(&mut self) -> impl Future<Output = ()> + Send;
}

/// The Raft term in which this node is the leader, or `None` while it is not.
pub(super) type Leadership = watch::Receiver<Option<u64>>;

/// Keeps the [`Leadership`] channel up to date.
pub(super) async fn track_leadership(consensus: Consensus, leadership: watch::Sender<Option<u64>>) {
    loop {
        let term = consensus.is_leader().then(|| consensus.term());
        leadership.send_if_modified(|old| std::mem::replace(old, term) != term);
        let _ = timeout(LEADERSHIP_POLL, consensus.leader_changed()).await;
    }
}

/// Runs a controller's rounds until the future is dropped.
pub(super) async fn run<C: Controller>(mut controller: C) {
    let mut reporter = Reporter::new(C::NAME);
    if !C::START_DELAY.is_zero() {
        sleep(C::START_DELAY).await;
    }
    loop {
        reporter.record(&controller.reconcile().await);
        controller.wait().await;
        // A controller whose rounds are always due must not keep Raft's tasks off this thread.
        tokio::task::yield_now().await;
    }
}

/// Runs a controller from `new` while this node is the leader. When leadership ends or the term changes, the
/// controller is dropped, even in mid-round, so that a deposed leader stops writing to brokers. The next
/// leadership gets a new controller, which remembers nothing of the last.
pub(super) async fn run_while_leader<C: Controller>(
    mut leadership: Leadership,
    mut new: impl FnMut() -> C,
) {
    while leadership.wait_for(Option::is_some).await.is_ok() {
        tokio::select! {
            // Leadership goes first, so that a cancelled round is not polled once more.
            biased;
            changed = leadership.changed() => if changed.is_err() { return },
            () = run(new()) => {}
        }
    }
}

/// Records the results of one controller's rounds in metrics and in the log.
pub(super) struct Reporter {
    name: &'static str,
    last_success: Gauge,
    last_error: Gauge,
    errors: Counter,
    /// The last error that was logged as a warning, and when.
    warned: Option<(String, Instant)>,
}

impl Reporter {
    pub(super) fn new(name: &'static str) -> Self {
        let labels = [("controller", name)];
        Self {
            name,
            last_success: metrics::gauge!(
                "tandem_controller_last_success_timestamp_seconds",
                &labels
            ),
            last_error: metrics::gauge!("tandem_controller_last_error_timestamp_seconds", &labels),
            errors: metrics::counter!("tandem_controller_errors_total", &labels),
            warned: None,
        }
    }

    pub(super) fn record(&mut self, result: &anyhow::Result<()>) {
        let now = Duration::from_millis(clock::timestamp().0).as_secs_f64();
        let Err(error) = result else { return self.last_success.set(now) };
        self.last_error.set(now);
        self.errors.increment(1);
        let error = format!("{error:#}");
        if self
            .warned
            .as_ref()
            .is_some_and(|(last, at)| *last == error && at.elapsed() < WARN_INTERVAL)
        {
            tracing::debug!(controller = self.name, error, "a controller's round failed again");
        } else {
            tracing::warn!(controller = self.name, error, "a controller's round failed");
            self.warned = Some((error, Instant::now()));
        }
    }
}

/// Returns the result of a round that went on past its `failures`.
pub(super) fn fail_if_any(failures: &[String]) -> anyhow::Result<()> {
    anyhow::ensure!(failures.is_empty(), "{}", tandem_core::base::short_list(failures));
    Ok(())
}

/// The tasks of a supervisor, one for each key. Dropping it aborts them all.
pub(super) struct Workers<K>(BTreeMap<K, AbortOnDropHandle<()>>);

impl<K: Ord> Workers<K> {
    pub(super) fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Aborts the tasks that are no longer wanted. It also forgets those that have ended, so that they can be
    /// started again.
    pub(super) fn retain(&mut self, is_wanted: impl Fn(&K) -> bool) {
        self.0.retain(|key, task| is_wanted(key) && !task.is_finished());
    }

    /// Spawns the future from `start`, unless `key` has a task already.
    pub(super) fn ensure<F>(&mut self, key: K, start: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.0.entry(key).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(start())));
    }
}

#[cfg(test)]
mod tests {
    use metrics_exporter_prometheus::PrometheusBuilder;
    use tokio::sync::{mpsc, oneshot};

    use super::*;

    /// A round in progress. It ends when the test sends its result.
    struct OpenRound {
        /// How many rounds the same controller has run before.
        number: u32,
        result: oneshot::Sender<anyhow::Result<()>>,
        /// Closed once the worker that the round spawned is gone.
        worker: oneshot::Sender<()>,
    }

    struct Scripted {
        rounds: mpsc::UnboundedSender<OpenRound>,
        count: u32,
        workers: Workers<u32>,
    }

    impl Controller for Scripted {
        const NAME: &'static str = "scripted";

        async fn reconcile(&mut self) -> anyhow::Result<()> {
            let ((result, ended), (worker, held)) = (oneshot::channel(), oneshot::channel());
            self.workers.ensure(self.count, || async { _ = held.await });
            let _ = self.rounds.send(OpenRound { number: self.count, result, worker });
            self.count += 1;
            ended.await?
        }

        async fn wait(&mut self) {}
    }

    fn start() -> (watch::Sender<Option<u64>>, mpsc::UnboundedReceiver<OpenRound>) {
        let ((term, leadership), (sender, rounds)) =
            (watch::channel(None), mpsc::unbounded_channel());
        let new = move || Scripted { rounds: sender.clone(), count: 0, workers: Workers::new() };
        tokio::spawn(run_while_leader(leadership, new));
        (term, rounds)
    }

    async fn soon<T>(future: impl Future<Output = T>) -> T {
        timeout(Duration::from_secs(10), future).await.unwrap()
    }

    async fn assert_idle(rounds: &mut mpsc::UnboundedReceiver<OpenRound>) {
        assert!(timeout(Duration::from_millis(20), rounds.recv()).await.is_err());
    }

    #[tokio::test]
    async fn losing_leadership_cancels_the_round_in_progress_and_its_workers() {
        let (term, mut rounds) = start();
        assert_idle(&mut rounds).await;
        term.send_replace(Some(1));
        let mut round = soon(rounds.recv()).await.unwrap();
        assert!(!round.result.is_closed() && !round.worker.is_closed());

        term.send_replace(None);
        soon(round.result.closed()).await;
        soon(round.worker.closed()).await;
        assert_idle(&mut rounds).await;
    }

    #[tokio::test]
    async fn each_leadership_gets_a_fresh_controller() {
        let (term, mut rounds) = start();
        // A new term with no gap, and then a quorum that is lost and regained within one term.
        let changes: [&[Option<u64>]; 3] = [&[Some(1)], &[Some(2)], &[None, Some(2)]];
        let mut open: Option<OpenRound> = None;
        for terms in changes {
            terms.iter().for_each(|next| _ = term.send_replace(*next));
            let first = soon(rounds.recv()).await.unwrap();
            assert!(open.is_none_or(|round| round.result.is_closed()));
            first.result.send(Ok(())).unwrap();
            let second = soon(rounds.recv()).await.unwrap();
            assert_eq!([first.number, second.number], [0, 1]);
            open = Some(second);
        }
    }

    #[tokio::test]
    async fn a_controller_that_never_waits_lets_other_tasks_run() {
        struct Busy(u32);
        impl Controller for Busy {
            const NAME: &'static str = "busy";

            async fn reconcile(&mut self) -> anyhow::Result<()> {
                self.0 += 1;
                assert!(self.0 < 1_000, "no other task has run");
                Ok(())
            }

            async fn wait(&mut self) {}
        }
        tokio::select! {
            () = run(Busy(0)) => unreachable!(),
            other = tokio::spawn(async {}) => other.unwrap(),
        }
    }

    #[tokio::test]
    async fn successes_and_errors_are_recorded_apart() {
        let recorder = PrometheusBuilder::new().build_recorder();
        let _guard = metrics::set_default_local_recorder(&recorder);
        let read = || {
            let text = recorder.handle().render();
            ["last_success_timestamp_seconds", "last_error_timestamp_seconds", "errors_total"].map(
                |name| {
                    let series = format!("tandem_controller_{name}{{controller=\"scripted\"}} ");
                    text.lines()
                        .find_map(|line| line.strip_prefix(&series))
                        .unwrap()
                        .parse::<f64>()
                        .unwrap()
                },
            )
        };
        let began = (clock::timestamp().0 / 1_000) as f64;
        let (term, mut rounds) = start();
        term.send_replace(Some(1));
        let first = soon(rounds.recv()).await.unwrap();
        assert_eq!(read(), [0.0; 3]);

        first.result.send(Err(anyhow::anyhow!("the broker is unreachable"))).unwrap();
        let second = soon(rounds.recv()).await.unwrap();
        let [success, error, errors] = read();
        assert!(success == 0.0 && error >= began && errors == 1.0);

        second.result.send(Ok(())).unwrap();
        let mut third = soon(rounds.recv()).await.unwrap();
        let after = read();
        assert!(after[0] >= began && after[1..] == [error, 1.0]);

        // A cancelled round is neither.
        term.send_replace(None);
        soon(third.result.closed()).await;
        assert_eq!(read(), after);
    }
}
