//! A keeper's regular work: counting the copies, and moving those that are in the way.

use tandem_core::copies::{Mark, Sweep};
use tandem_core::objects::{KEEPER_EXCHANGE, Part};
use tandem_message::properties::ONLY_PERSISTENT;
use tandem_names::copy_vhost;

use super::Keeper;
use crate::queue_client::QueueClient;

/// Where a sweep puts the copies.
struct Target {
    client: QueueClient,
    routing_key: String,
    /// How many more bytes of new copies it may take.
    room: u64,
}

impl Keeper {
    /// Does the work that is due about once a second, and returns how many copies there are. A sweep can take long, so
    /// it ends early if `is_wanted_elsewhere` says so.
    pub async fn maintain(
        &mut self,
        max_bytes: u64,
        is_wanted_elsewhere: impl Fn() -> bool,
    ) -> Result<u64, String> {
        if self.tracker.needs_mark() {
            self.mark().await?;
        }
        let (began, mut unseen) = (self.now(), 0);
        for part in Part::COPIES {
            // While spent copies stream past, a window is seldom full.
            let is_busy =
                self.counted_at.insert(part, self.delivered(part)) != Some(self.delivered(part));
            if is_busy || self.tracker.is_full(part) {
                unseen += self.count(part).await?;
            }
        }
        let copies = self.held() + unseen;
        if unseen == 0 {
            self.tracker.handle_all_seen(began);
        }
        if let Some(sweep) = self.tracker.sweep_due(unseen > 0, self.now()) {
            let has_seen_all = self.sweep(&sweep, max_bytes, &is_wanted_elsewhere).await?;
            self.reading = None;
            self.tracker.handle_swept(sweep, has_seen_all, self.now());
        }
        Ok(copies)
    }

    /// Returns whether it has seen every copy.
    async fn sweep(
        &mut self,
        sweep: &Sweep,
        max_bytes: u64,
        stops: &impl Fn() -> bool,
    ) -> Result<bool, String> {
        let (end, older) = (self.mark().await?, self.older_parts().await?);
        let generation =
            older.first().and_then(|part| self.generations.get(part)).copied().unwrap_or_default();
        let (to, generation, from) = match older[..] {
            // An earlier sweep was cut short.
            [first, second] => (first, generation, Some(second)),
            [Part::OlderA] => (Part::OlderB, generation + 1, Some(Part::OlderA)),
            _ => (Part::OlderA, generation + 1, older.first().copied()),
        };
        let client = QueueClient::connect(&self.accesses, &copy_vhost(&self.queue.vhost)).await?;
        let mut target =
            Target { client, routing_key: self.names.routing_key(to, generation), room: max_bytes };
        let mut has_seen_all = true;
        for part in from.into_iter().chain([Part::New]) {
            self.begin_reading(part);
            while has_seen_all && self.fill_batch(end).await? {
                has_seen_all = self.move_batch(&mut target, (sweep, end), part).await? && !stops();
            }
            if !has_seen_all {
                break;
            }
        }
        target.client.close().await.map(|()| has_seen_all)
    }

    /// Returns whether the sweep is to go on.
    async fn move_batch(
        &mut self,
        target: &mut Target,
        (sweep, end): (&Sweep, Mark),
        part: Part,
    ) -> Result<bool, String> {
        let mut goes_on = true;
        for copy in self.batch().take_while(|it| it.place <= end) {
            goes_on =
                part != Part::New || target.room > 0 && self.tracker.must_move(sweep, copy.place);
            if !goes_on {
                break;
            }
            target.room = target.room.saturating_sub(copy.bytes.len() as u64);
            target.client.publish(
                (KEEPER_EXCHANGE, &target.routing_key),
                ONLY_PERSISTENT,
                &copy.bytes,
            );
        }
        let confirms = target.client.confirms().await?;
        if confirms.contains(&false) {
            return Err("the queue for older copies refuses them".to_owned());
        }
        let moved = Vec::from_iter(self.batch().take(confirms.len()).map(|it| it.at));
        moved.into_iter().for_each(|at| self.tracker.handle_moved(at));
        self.prune_batch();
        Ok(goes_on)
    }
}
