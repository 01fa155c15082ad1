//! From 4.3, a quorum queue ends a consumer that is late with an acknowledgement by `basic.cancel`.
//! A queue that is deleted, or whose broker stops, sends the same frame. It is taken for a timeout
//! if the client has had one of that broker's deliveries for a while, and the queue still answers.

use std::collections::BTreeSet;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic, queue};

use super::Session;
use super::lanes::{Asker, Job, LaneId};
use crate::Refusal;

/// A broker accepts any timeout. This allows for one of a second, less the delivery's time under way.
const SHORTEST: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(super) struct Timeouts {
    /// The clusters that tell of a timeout by a cancel.
    by_cancel: BTreeSet<String>,
    closes_channel: bool,
}

impl Timeouts {
    pub(super) fn note_version(&mut self, cluster: &str, version: &str) {
        let mut numbers = version.split(['.', '-', '+']).map(|part| part.parse::<u32>().ok());
        let cancels = (numbers.next().flatten(), numbers.next().flatten()) >= (Some(4), Some(3));
        self.by_cancel.remove(cluster);
        self.by_cancel.extend(cancels.then(|| cluster.to_owned()));
    }
}

impl Session {
    /// Makes a consumer's timeout close its channel with 406, so that a cancel always means a deletion.
    pub fn close_on_timeout(&mut self) {
        self.timeouts.closes_channel = true;
    }

    /// The broker has cancelled the lane's consumer. Gives whether [`Self::on_queue_checked`] will
    /// decide what follows.
    pub(super) fn check_for_timeout(&mut self, id: LaneId, consume: &basic::Consume) -> bool {
        let leg = self.legs.get(&id.leg);
        let may_time_out = leg.is_some_and(|leg| self.timeouts.by_cancel.contains(&leg.cluster))
            && !consume.arguments.contains_key("x-stream-offset");
        let Some(lane) = self.lane_mut(id).filter(|_| may_time_out) else { return false };
        // Each delivery that times out brings a cancel.
        if lane.questions.iter().any(|(asker, _)| matches!(asker, Asker::Timeout { .. })) {
            return true;
        }
        let job = lane.job.clone();
        let Job::Consume(number, tag) = &job else { return false };
        // The broker has only suspended the consumer, and late answers would bring it back.
        let cancel = basic::Cancel { consumer_tag: consume.consumer_tag.clone(), nowait: false };
        let cancel = AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel));
        self.ask(id.leg, job.clone(), Asker::Nobody, cancel);
        self.give_back_held(*number, tag, id);
        // What timed out while it waited in the edge is not the client's fault.
        let oldest = self.channels.get(number).and_then(|channel| channel.inbox.oldest_from(id));
        if oldest.is_none_or(|handed| self.now < handed + SHORTEST) {
            return false;
        }
        let look =
            queue::Declare { queue: consume.queue.clone(), passive: true, ..Default::default() };
        let look = AMQPClass::Queue(queue::AMQPMethod::Declare(look));
        self.ask(id.leg, job, Asker::Timeout { since: self.now }, look);
        true
    }

    /// The queue has answered a look that was asked for at `since`. A late answer is from a classic
    /// queue that has started again, since a broker waits for that.
    pub(super) fn on_queue_checked(&mut self, id: LaneId, since: Duration) {
        let Some(job) = self.lane_mut(id).map(|lane| lane.job.clone()) else { return };
        let Job::Consume(number, tag) = &job else { return };
        if self.lane_for(id.leg, &job) != Some(id) {
            return;
        }
        self.dismiss(id);
        if self.now >= since + self.terms.patience {
            return self.consume_again(id.leg, &job);
        }
        self.cancel(*number, tag, Asker::Nobody);
        self.end_consumer(*number, tag);
        if self.terms.notify_cancel && !self.timeouts.closes_channel {
            return self.tell_cancelled(*number, tag);
        }
        let text =
            format!("PRECONDITION_FAILED - delivery acknowledgement on channel {number} timed out");
        self.fail_channel(*number, Refusal::new(406, text), false);
    }
}
