//! Looks after the copies of one protected queue, on the cluster that holds them. `tandem_core::copies` has the method.
//!
//! A node first takes its [`Turn`] for the copy vhost. It then has a [`Keeper`] for each queue, which removes the copies
//! that are no longer needed, and carries out a [`Recovery`] and a [`Return`] when it is told to.

mod drill;
mod recovery;
mod returning;
mod sweep;
mod turn;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, channel, queue};
pub use drill::rehearse_recovery;
pub use recovery::{Recovery, RecoveryStep};
pub use returning::Return;
use tandem_core::copies::{CopyTracker, Mark, SETTLEMENT_WINDOW};
use tandem_core::objects::{CopyNames, KEEPER_EXCHANGE, Key, Part};
use tandem_message::properties::Properties;
use tandem_message::{MessageCopy, Settlement};
use tandem_names::{SETTLE_EXCHANGE, copy_vhost};
use tokio::time::{Instant, timeout_at};
pub use turn::Turn;

use crate::BrokerAccess;
use crate::amqp::PING_CHANNEL;
use crate::queue_client::{self, ANSWER_LIMIT, Delivery, Incoming, QueueClient};

/// The most bytes in one batch of copies, beyond its last.
const BATCH_BYTES: usize = 8 << 20;
/// A queue that has delivered nothing for this long is asked whether it has more.
const IDLE: Duration = Duration::from_millis(20);
/// How many acknowledgements may wait while deliveries keep coming.
const ACK_EVERY: u64 = 256;

/// A delivered copy that is still needed.
struct LiveCopy {
    at: (Part, u64),
    place: Mark,
    bytes: Vec<u8>,
}

/// The part whose copies are being passed on, with those that have been delivered.
struct Reading {
    part: Part,
    copies: VecDeque<LiveCopy>,
    bytes: usize,
}

/// Consumes the four queues that one protected queue has in the copy vhost. After an error it must be dropped.
pub struct Keeper {
    /// How to reach the brokers that hold the copies.
    accesses: Vec<BrokerAccess>,
    queue: Key,
    names: CopyNames,
    client: QueueClient,
    window: u16,
    /// What is known about the copies.
    pub tracker: CopyTracker,
    began: Instant,
    /// The parts whose channels are closing, to be opened again.
    closing: BTreeSet<Part>,
    /// How many deliveries each part has had.
    delivered: BTreeMap<Part, u64>,
    /// How many each had at the last [maintenance](Self::maintain).
    counted_at: BTreeMap<Part, u64>,
    /// The answer to the count that is being waited for.
    counted: Option<queue::DeclareOk>,
    /// The generation of the copies in each of the older parts.
    generations: BTreeMap<Part, u64>,
    reading: Option<Reading>,
}

fn channel_of(part: Part) -> u16 {
    PING_CHANNEL + 1 + part as u16
}

impl Keeper {
    /// Connects to the holder of the copies of `queue`, and consumes up to `window` of them from each part.
    pub async fn connect(
        accesses: Vec<BrokerAccess>,
        queue: &Key,
        window: u16,
    ) -> Result<Self, String> {
        let client = QueueClient::connect(&accesses, &copy_vhost(&queue.vhost)).await?;
        let (closing, delivered, counted_at, counted, generations, reading) = Default::default();
        let mut this = Self {
            accesses,
            queue: queue.clone(),
            names: CopyNames::of(&queue.name),
            client,
            window,
            tracker: CopyTracker::new(window),
            began: Instant::now(),
            closing,
            delivered,
            counted_at,
            counted,
            generations,
            reading,
        };
        Part::ALL.into_iter().for_each(|part| this.subscribe(part));
        Ok(this)
    }

    /// The window is the same each time, so a new consumer gets all that the last one held, and gets it first.
    fn subscribe(&mut self, part: Part) {
        let prefetch = if part == Part::Settlements { SETTLEMENT_WINDOW } else { self.window };
        let open = AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {}));
        for method in
            [open].into_iter().chain(queue_client::consume(&self.names.queue(part), prefetch))
        {
            self.client.send(channel_of(part), &method);
        }
    }

    fn now(&self) -> Duration {
        self.began.elapsed()
    }

    fn delivered(&self, part: Part) -> u64 {
        self.delivered.get(&part).copied().unwrap_or_default()
    }

    /// Returns how many copies it holds. The broker may have more.
    pub fn held(&self) -> u64 {
        Part::COPIES.into_iter().map(|part| self.tracker.held(part) as u64).sum()
    }

    /// Sends the acknowledgements that are due. One for many costs a quorum queue far less.
    fn acknowledge(&mut self) {
        let (mut up_to, mut singly) = (BTreeMap::new(), Vec::new());
        for (part, tag) in self.tracker.take_acks(self.now()) {
            if part != Part::Settlements
                && self.tracker.first_held(part).is_none_or(|first| tag < first)
            {
                up_to.entry(part).and_modify(|last| *last = tag.max(*last)).or_insert(tag);
            } else {
                singly.push((part, tag));
            }
        }
        let all =
            up_to.into_iter().map(|it| (it, true)).chain(singly.into_iter().map(|it| (it, false)));
        for ((part, tag), multiple) in all {
            self.client.send(channel_of(part), &queue_client::ack(tag, multiple));
        }
        self.client.flush();
    }

    /// Handles the next thing that the broker sends. Returns false if nothing has come by `deadline`.
    async fn step(&mut self, deadline: Instant) -> Result<bool, String> {
        if !self.client.has_unread() {
            self.acknowledge();
        }
        let Ok(next) = timeout_at(deadline, self.client.next()).await else { return Ok(false) };
        let (channel, incoming) = next?;
        let Some(part) = Part::ALL.into_iter().find(|part| channel_of(*part) == channel) else {
            return Ok(true);
        };
        match incoming {
            Incoming::Method(AMQPClass::Channel(channel::AMQPMethod::CloseOk(_))) => {
                self.closing.remove(&part);
                self.subscribe(part);
            }
            _ if self.closing.contains(&part) => {}
            Incoming::Method(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(counts))) => {
                self.counted = Some(counts)
            }
            Incoming::Method(_) => {}
            Incoming::Delivery(delivery) => {
                let at = (part, delivery.deliver.delivery_tag);
                if self.admit(at, *delivery).is_none() {
                    self.tracker.discard(at);
                }
                *self.delivered.entry(part).or_default() += 1;
                if self.delivered(part).is_multiple_of(ACK_EVERY) {
                    self.acknowledge();
                }
            }
        }
        Ok(true)
    }

    /// Tells the tracker of a delivery. Returns `None` for one that its sender had no right to send.
    ///
    /// An application that may use the default exchange can reach every queue of the copy vhost. So what counts is the
    /// exchange that a message came through, and the routing key and the user that the broker has checked.
    fn admit(
        &mut self,
        (part, tag): (Part, u64),
        Delivery { deliver, properties, body }: Delivery,
    ) -> Option<()> {
        let (exchange, key, now) =
            (deliver.exchange.as_str(), deliver.routing_key.as_str(), self.now());
        let is_from_node = exchange == KEEPER_EXCHANGE;
        if part == Part::Settlements {
            let settlement = Settlement::decode(&body)?;
            let is_from_reader = (exchange, key) == (SETTLE_EXCHANGE, &self.queue.name);
            let is_allowed =
                is_from_node || is_from_reader && !matches!(settlement, Settlement::Recovered(_));
            return is_allowed.then(|| self.tracker.add_settlement(tag, settlement, now));
        }
        let copy = MessageCopy::decode(&body)?;
        let [outer, inner] =
            [&properties[..], copy.properties].map(|it| Properties::read(it)?.user_id());
        if !(is_from_node
            || part == Part::New
                && (exchange, key, outer) == (copy.exchange, copy.routing_key, inner))
        {
            return None;
        } else if part != Part::New {
            self.generations.insert(part, key.rsplit('.').next()?.parse().ok()?);
        }
        let place = self.tracker.add_copy((part, tag), copy.id, copy.confirmed_at, now);
        if let Some((place, reading)) =
            place.zip(self.reading.as_mut().filter(|it| it.part == part))
        {
            reading.bytes += body.len();
            reading.copies.push_back(LiveCopy { at: (part, tag), place, bytes: body });
        }
        Some(())
    }

    /// Removes the copies that are spent, for that long.
    pub async fn trim_for(&mut self, time: Duration) -> Result<(), String> {
        let deadline = Instant::now() + time;
        while self.step(deadline).await? && Instant::now() < deadline {}
        Ok(())
    }

    /// Returns how many messages of `part` have not been delivered.
    async fn count(&mut self, part: Part) -> Result<u64, String> {
        let deadline = Instant::now() + ANSWER_LIMIT;
        let mut is_asked = false;
        while Instant::now() < deadline {
            if !is_asked && !self.closing.contains(&part) {
                self.client.send(channel_of(part), &queue_client::count(&self.names.queue(part)));
                is_asked = true;
            }
            self.step(deadline).await?;
            match self.counted.take() {
                Some(queue::DeclareOk { message_count, consumer_count: 1, .. }) => {
                    return Ok(message_count.into());
                }
                // A quorum queue that is slow answers zeros, and an earlier consumer may still hold messages.
                Some(_) => (is_asked, _) = (false, self.trim_for(IDLE).await?),
                None => {}
            }
        }
        Err(format!("{} does not answer, or has another consumer", self.names.queue(part)))
    }

    /// Like [`Self::count`], once the deliveries that were on their way have arrived too.
    async fn catch_up(&mut self, part: Part) -> Result<u64, String> {
        Ok(self.count(part).await?.max(self.count(part).await?))
    }

    /// Returns the place of the last copy that the broker has now.
    pub async fn mark(&mut self) -> Result<Mark, String> {
        let deadline = Instant::now() + ANSWER_LIMIT;
        loop {
            if let Some(last) = self.tracker.last_arrival() {
                let asked = self.now();
                let ready = self.count(Part::New).await?;
                self.count(Part::New).await?;
                // What was on its way during the count is in neither figure, but has arrived by now.
                let arrived = self.tracker.last_arrival().unwrap_or(last);
                let mark = self.tracker.mark(last, ready, asked);
                return Ok(mark.max(self.tracker.mark(arrived, 0, asked)));
            } else if !self.step(deadline).await? {
                return Err("the copies are not delivered again".to_owned());
            }
        }
    }

    /// Returns the older parts that have copies, in the order of those.
    async fn older_parts(&mut self) -> Result<Vec<Part>, String> {
        let mut parts = Vec::new();
        for part in [Part::OlderA, Part::OlderB] {
            while self.catch_up(part).await? > 0 && self.tracker.held(part) == 0 {}
            parts.extend((self.tracker.held(part) > 0).then_some(part));
        }
        parts.sort_by_key(|part| std::cmp::Reverse(self.generations.get(part)));
        Ok(parts)
    }

    /// Starts to read `part` from its head. The held copies have no bodies here, so the broker delivers them again.
    fn begin_reading(&mut self, part: Part) {
        self.acknowledge();
        let close = channel::Close { reply_code: 200, ..Default::default() };
        if self.closing.insert(part) {
            self.client
                .send(channel_of(part), &AMQPClass::Channel(channel::AMQPMethod::Close(close)));
        }
        self.tracker.give_back(part);
        self.reading = Some(Reading { part, copies: VecDeque::new(), bytes: 0 });
    }

    /// Waits for the next copies of the part that is being read. Returns false if there are no more up to `end`.
    async fn fill_batch(&mut self, end: Mark) -> Result<bool, String> {
        loop {
            let Some(reading) = &mut self.reading else { return Ok(false) };
            let part = reading.part;
            let has_passed_end = reading.copies.back().is_some_and(|it| it.place > end)
                || part == Part::New
                    && self.tracker.last_arrival() >= Some(end)
                    && !self.closing.contains(&part);
            if !(has_passed_end || reading.bytes >= BATCH_BYTES || self.tracker.is_full(part)) {
                let (before, deadline) = (self.delivered(part), Instant::now() + IDLE);
                while self.delivered(part) == before
                    && Instant::now() < deadline
                    && self.step(deadline).await?
                {}
                if self.delivered(part) > before {
                    continue;
                }
            }
            self.prune_batch();
            let before = self.delivered(part);
            match self.batch().next() {
                Some(first) => return Ok(first.place <= end),
                None if has_passed_end => return Ok(false),
                None => {}
            }
            if self.catch_up(part).await? == 0 && self.delivered(part) == before {
                return Ok(false);
            }
        }
    }

    fn batch(&self) -> impl Iterator<Item = &LiveCopy> {
        self.reading.iter().flat_map(|it| &it.copies)
    }

    /// Acknowledges the copies that are no longer needed, and takes them out of the batch.
    fn prune_batch(&mut self) {
        self.acknowledge();
        if let Some(reading) = &mut self.reading {
            reading.copies.retain(|it| self.tracker.holds(it.at));
            reading.bytes = reading.copies.iter().map(|it| it.bytes.len()).sum();
        }
    }

    /// Closes the connection, once the broker has read the last acknowledgements.
    pub async fn close(mut self) -> Result<(), String> {
        self.tracker.handle_ending();
        self.acknowledge();
        self.client.close().await
    }
}
