//! Keeps a recovery from overflowing a queue's length limit, which would drop the queue's oldest messages.

/// What a recovery knows about the contents of the real queue. A broker counts its messages at once, but not its bytes.
#[derive(Debug, Default)]
pub struct Room {
    ready: u64,
    /// The messages and bytes that have been put in since it was last empty.
    added: (u64, u64),
}

impl Room {
    /// Notes a fresh count of the queue's ready messages.
    pub fn note_ready(&mut self, ready: u64) {
        self.ready = ready;
        if ready == 0 {
            self.added = (0, 0);
        }
    }

    /// Takes the room for one message with a body of `bytes`, if the limits on messages and bytes leave any.
    pub fn take(&mut self, (most, most_bytes): (Option<u64>, Option<u64>), bytes: u64) -> bool {
        let are_sizes_known = self.ready <= self.added.0;
        let fits = most.is_none_or(|most| self.ready < most)
            && most_bytes.is_none_or(|most| {
                self.ready == 0 || are_sizes_known && self.added.1 + bytes <= most
            });
        if fits {
            (self.ready, self.added) = (self.ready + 1, (self.added.0 + 1, self.added.1 + bytes));
        }
        fits
    }
}
