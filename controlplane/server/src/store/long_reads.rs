//! Reads whose work grows with the fleet or the history.
//!
//! They run one at a time, each after a pause as long as the previous read took. Otherwise a flood of them
//! would take every core, and keep the state locked so that no change could be applied.

use std::time::Instant;

use parking_lot::Mutex;
use tonic::Status;

use crate::limit::Limit;

/// How many reads may wait. Each blocks a thread while it does.
const WAITING: usize = 16;

pub(crate) struct LongReads {
    waiting: Limit,
    rested: Mutex<Instant>,
}

impl Default for LongReads {
    fn default() -> Self {
        Self {
            waiting: Limit::new("long reads at once", WAITING),
            rested: Mutex::new(Instant::now()),
        }
    }
}

impl LongReads {
    /// Blocks until it is this read's turn, and then runs `read`.
    pub(crate) fn run<T>(&self, read: impl FnOnce() -> T) -> Result<T, Status> {
        let _place = self.waiting.enter()?;
        tokio::task::block_in_place(|| {
            let mut rested = self.rested.lock();
            std::thread::sleep(rested.saturating_duration_since(Instant::now()));
            let began = Instant::now();
            let result = read();
            *rested = Instant::now() + began.elapsed();
            Ok(result)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_more_than_may_wait_is_refused_until_there_is_room() {
        let reads = LongReads::default();
        let places: Vec<_> = (0..WAITING).map(|_| reads.waiting.enter().unwrap()).collect();
        assert_eq!(reads.run(|| 1).unwrap_err().code(), tonic::Code::ResourceExhausted);
        drop(places);
        assert!(reads.run(|| reads.rested.is_locked()).unwrap());
    }
}
