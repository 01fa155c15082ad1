//! Lets unauthenticated callers share one catch-up with the leader. There can be any number of them, so they
//! must not each cost the leader a read.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

/// The pause between two catch-ups, so that wrong secrets cost the leader at most 50 reads a second from each
/// node.
const PAUSE: Duration = Duration::from_millis(20);

/// Runs one catch-up at a time. All callers who arrive during one share the next, so each waits for two at
/// most.
#[derive(Default)]
pub(crate) struct SharedCatchUp {
    /// The outcome of the catch-up that has not begun yet. One that has begun may be older than the caller's
    /// secret.
    next: Mutex<Option<watch::Receiver<bool>>>,
    turn: tokio::sync::Mutex<()>,
}

impl SharedCatchUp {
    pub(super) fn join<F: Future<Output = bool> + Send + 'static>(
        self: &Arc<Self>,
        catch_up: impl FnOnce() -> F,
    ) -> impl Future<Output = bool> {
        let begin = || {
            let (this, catch_up) = (Arc::clone(self), catch_up());
            let (done, outcome) = watch::channel(false);
            // It runs in its own task, so that a caller who disconnects neither cancels it nor skips the
            // pause.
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
