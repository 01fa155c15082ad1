//! Carries out sends to ordered topics, and holds them while their key's old queue is being read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_edge::rocketmq::{
    Broker, OrderStep, OrderedQueue, QueueAddress, SendRequest, reply_for_unanswered,
};
use tandem_proto::v1::GetQueueProgressRequest;
use tandem_remoting::Command;
use tandem_remoting::code::reply;
use tokio::sync::RwLock;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::session::{REPLY_TIMEOUT, SEND_MAX_AGE, Session};
use super::shared::View;

/// How long a send is held before it is refused. A client gives up after 3 s, and a message that was stored after that
/// could overtake the client's next one.
const HOLD_LIMIT: Duration = Duration::from_secs(2);
/// The same for a one-way send. Its client does not wait, and would not hear of a refusal.
const ONE_WAY_HOLD_LIMIT: Duration = Duration::from_secs(60);
/// How long a queue must have had no send before its end is read. A broker adds a message to its queue only after it
/// has confirmed it, and other proxies get the same directions a moment later.
const SETTLE_TIME: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_TOPICS: usize = 10_000;
const MAX_QUEUES_PER_TOPIC: usize = 4_096;

/// One queue in a producer's list.
#[derive(Default)]
struct ListedQueue {
    /// A send keeps this while it is held, so that later ones wait behind it. The lock is fair.
    turn: tokio::sync::Mutex<()>,
    /// Each send in flight holds a read lock, so the write lock waits for them all.
    in_flight: RwLock<()>,
    order: Mutex<OrderedQueue>,
    last_send: Mutex<Option<Instant>>,
}

/// A topic's listed queues, by cluster, broker and id.
type ListedQueues = BTreeMap<(String, String, u32), Arc<ListedQueue>>;

/// The queues of ordered topics that this proxy's clients have sent to.
#[derive(Default)]
pub(super) struct OrderedQueues(Mutex<BTreeMap<String, ListedQueues>>);

impl OrderedQueues {
    pub(super) fn topics(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }

    /// Returns the queue that `send` names, or `None` if there is no room for it.
    fn get(&self, named: &Broker, send: &SendRequest) -> Option<Arc<ListedQueue>> {
        let mut topics = self.0.lock();
        if topics.len() >= MAX_TOPICS && !topics.contains_key(&send.topic) {
            return None;
        }
        let queues = topics.entry(send.topic.clone()).or_default();
        let key = (named.cluster.clone(), named.name.clone(), send.queue);
        (queues.len() < MAX_QUEUES_PER_TOPIC || queues.contains_key(&key))
            .then(|| Arc::clone(queues.entry(key).or_default()))
    }

    /// Forgets a queue to which no send has ever been confirmed, so that refused sends cannot fill the table.
    fn forget_if_unused(&self, topic: &str, queue: Arc<ListedQueue>) {
        let mut topics = self.0.lock();
        if queue.last_send.lock().is_none()
            && Arc::strong_count(&queue) == 2
            && let Some(queues) = topics.get_mut(topic)
        {
            queues.retain(|_, other| !Arc::ptr_eq(other, &queue));
            if queues.is_empty() {
                topics.remove(topic);
            }
        }
    }
}

fn is_stored(answer: &Command) -> bool {
    answer.code == reply::OK || reply::PARTLY_STORED.contains(&answer.code)
}

fn refuse_held(request: &Command, cause: &str) -> Command {
    metrics::counter!("tandem_proxy_messages_total", "what" => "held").increment(1);
    request.refuse(reply::UNAVAILABLE, format!("this send would overtake older ones: {cause}"))
}

impl Session<'_> {
    /// Passes a send to the one queue that may store it. It is never tried on another.
    pub(super) async fn send_in_order(
        &self,
        view: &View,
        (request, named, send): (&Command, &Broker, &SendRequest),
    ) -> Command {
        let Some(queue) = self.shared.ordered_queues.get(named, send) else {
            return request.refuse(reply::ERROR, "this proxy is at its limit of ordered queues");
        };
        let answer = self.send_when_due(&queue, view, (request, named, send)).await;
        if !is_stored(&answer) && answer.code != reply::UNAVAILABLE {
            self.shared.ordered_queues.forget_if_unused(&send.topic, queue);
        }
        answer
    }

    async fn send_when_due(
        &self,
        queue: &ListedQueue,
        first_view: &View,
        (request, named, send): (&Command, &Broker, &SendRequest),
    ) -> Command {
        let deadline =
            Instant::now() + if request.wants_reply() { HOLD_LIMIT } else { ONE_WAY_HOLD_LIMIT };
        let mut cause = "an earlier send of its queue is still under way".to_owned();
        let Ok(turn) = timeout_at(deadline, queue.turn.lock()).await else {
            return refuse_held(request, &cause);
        };
        while let Ok(in_flight) = timeout_at(deadline, queue.in_flight.read()).await {
            let latest = self.shared.view().await;
            let view = latest.as_deref().unwrap_or(first_view);
            let named = view.table.find(&named.cluster, &named.name).map_or(named, |(_, it)| it);
            let routes = match named.rank {
                Some(0) => Arc::default(),
                _ => self.shared.routes(view, &send.topic, SEND_MAX_AGE).await,
            };
            let step = queue.order.lock().next_step(&view.table, &routes, (request, named, send));
            let old = match step {
                OrderStep::Send(broker, request) if view.may_publish(&broker.cluster) => {
                    drop(turn);
                    let answer = self.store(view, broker, (&request, send)).await;
                    if is_stored(&answer) {
                        *queue.last_send.lock() = Some(Instant::now());
                    }
                    return answer;
                }
                OrderStep::Await(old) => old,
                _ => return request.refuse(reply::UNAVAILABLE, "no broker takes this send now"),
            };
            drop(in_flight);
            match timeout_at(deadline, self.check_read(queue, view, &send.topic, &old)).await {
                Ok(Ok(())) => continue,
                Ok(Err(why)) => cause = why,
                Err(_) => break,
            }
            sleep(POLL_INTERVAL).await;
            if Instant::now() >= deadline {
                break;
            }
        }
        refuse_held(request, &cause)
    }

    /// Succeeds if `old` has been read, and otherwise says why not.
    async fn check_read(
        &self,
        queue: &ListedQueue,
        view: &View,
        topic: &str,
        old: &QueueAddress,
    ) -> Result<(), String> {
        let _no_sends = queue.in_flight.write().await;
        let last_change = queue.last_send.lock().map_or(view.since, |at| at.max(view.since));
        sleep_until(last_change + SETTLE_TIME).await;
        let QueueAddress { cluster, broker, queue: id } = old.clone();
        let name = format!("queue {id} on {broker} of {cluster}");
        let request = GetQueueProgressRequest { cluster, broker, topic: topic.to_owned() };
        let progress = self.shared.client.queue_progress(request, id).await;
        let progress = progress.map_err(|error| format!("{name} cannot be checked: {error}"))?;
        match (
            queue.order.lock().observe(old, progress.end, progress.read),
            &*progress.slowest_group,
        ) {
            (true, _) => Ok(()),
            (_, "") => Err(format!("no group has read {name}")),
            (_, group) => Err(format!("{group} has not yet read {name}")),
        }
    }

    async fn store(
        &self,
        view: &View,
        broker: &Broker,
        (request, send): (&Command, &SendRequest),
    ) -> Command {
        let answer = match self.forward(view, broker, &broker.master, request, REPLY_TIMEOUT).await
        {
            Ok(answer) => answer,
            Err(error) => return reply_for_unanswered(request, broker, &error),
        };
        self.shared.half_messages.lock().record(send, broker, &answer);
        match answer.code {
            _ if !view.may_publish(&broker.cluster) => {
                return request.refuse(reply::UNAVAILABLE, "this proxy's lease has run out");
            }
            reply::BUSY | reply::UNAVAILABLE => {
                self.shared.mark_suspect(broker, &broker.master, "it refuses sends")
            }
            reply::OK => self.count_confirm(broker, 0),
            _ => {}
        }
        if answer.code == reply::OK && send.has_sharding_key {
            self.shared.ordered_topics.lock().record(&send.topic, self.shared.now());
        }
        answer
    }
}
