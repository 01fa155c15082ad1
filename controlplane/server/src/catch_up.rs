//! Catching up with the leader for callers who are not known yet, and so may be any number.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::node::Node;

/// Between two rounds, so that wrong secrets cost the leader at most 50 reads a second from a node.
const PAUSE: Duration = Duration::from_millis(20);

/// Runs one catch-up at a time. All who ask meanwhile share the next, and so wait for two at most.
#[derive(Default)]
pub(crate) struct SharedCatchUp {
    /// The outcome of the round that has not begun. One that has may predate the asker's secret.
    next: Mutex<Option<watch::Receiver<bool>>>,
    turn: tokio::sync::Mutex<()>,
}

impl SharedCatchUp {
    fn join<F: Future<Output = bool> + Send + 'static>(
        self: &Arc<Self>,
        catch_up: impl FnOnce() -> F,
    ) -> impl Future<Output = bool> {
        let begin = || {
            let (this, catch_up) = (Arc::clone(self), catch_up());
            let (done, outcome) = watch::channel(false);
            // A task of its own, so that an asker who hangs up neither ends nor hurries it.
            tokio::spawn(async move {
                let _turn = this.turn.lock().await;
                *this.next.lock() = None;
                done.send_replace(catch_up.await);
                tokio::time::sleep(PAUSE).await;
            });
            outcome
        };
        let mut outcome = self.next.lock().get_or_insert_with(begin).clone();
        async move { outcome.changed().await.is_ok() && *outcome.borrow() }
    }
}

impl Node {
    /// Whether this node now has every secret that was made before the call.
    pub(crate) async fn catch_up_shared(&self) -> bool {
        let catch_up = || {
            let consensus = self.consensus.clone();
            async move { consensus.catch_up().await }
        };
        self.consensus.has_quorum() && self.shared_catch_up.join(catch_up).await
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::{mpsc, oneshot};

    use super::*;

    #[tokio::test]
    async fn askers_share_the_first_round_that_begins_after_they_ask() {
        let shared = Arc::new(SharedCatchUp::default());
        let (begun, mut rounds) = mpsc::unbounded_channel();
        let round = || {
            let begun = begun.clone();
            async move {
                let (end, ended) = oneshot::channel();
                begun.send(end).unwrap();
                ended.await.unwrap()
            }
        };
        let early = shared.join(round);
        let first = rounds.recv().await.unwrap();
        let mut late: Vec<_> = (0..1_000).map(|_| shared.join(round)).collect();
        drop(late.remove(0));

        first.send(false).unwrap();
        assert!(!early.await);
        rounds.recv().await.unwrap().send(true).unwrap();
        assert_eq!(futures::future::join_all(late).await, [true; 999]);
        drop(begun);
        assert!(rounds.recv().await.is_none());
    }
}
