//! Sends failovers, lost quorums and failed drills to the webhook in `node.toml`.
//!
//! None of it needs the log or a leader. Every node queues what it learns; the leader sends at once,
//! and the others a little later, unless a peer says that it has been sent.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tandem_core::event::{Event, EventKind, Subject};
use tandem_core::time::Timestamp;
use tokio::time::{Instant, sleep};

use crate::api::auth::sha256;
use crate::node::Node;
use crate::{clock, webhook};

const ROUND: Duration = Duration::from_millis(100);
/// The alerts that wait, and those remembered as sent. Past that, the oldest goes.
const KEPT: usize = 1_000;
/// How long nodes that have just been started get to find each other.
const FORMING: Duration = Duration::from_secs(30);
/// A node that catches up after an absence learns of much that is old news.
const NEWS: Duration = Duration::from_secs(600);

#[derive(Clone)]
struct Alert {
    id: String,
    kind: &'static str,
    at: Timestamp,
    subject: Subject,
    text: String,
    /// When it was queued, if other nodes know of it too.
    shared: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Alerts {
    waiting: Mutex<VecDeque<Alert>>,
    sent: Mutex<VecDeque<String>>,
}

fn push<T>(queue: &Mutex<VecDeque<T>>, item: T) {
    let mut queue = queue.lock();
    if queue.len() == KEPT {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl Alerts {
    /// Takes an event that is `committed`, or that this node alone knows of.
    pub(crate) fn hear(&self, event: &Event, committed: bool) {
        let kind = match (event.kind, &event.drill) {
            (EventKind::Moved, _) => "traffic.moved",
            (_, Some(report)) if !report.failures.is_empty() => "drill.failed",
            _ => return,
        };
        if Duration::from_millis(clock::timestamp().0.saturating_sub(event.at.0)) < NEWS {
            self.queue(kind, event.at, event.subject.clone(), event.message.clone(), committed);
        }
    }

    fn queue(
        &self,
        kind: &'static str,
        at: Timestamp,
        subject: Subject,
        text: String,
        is_shared: bool,
    ) {
        // A move made outside the log has the same id when it is recorded.
        let id =
            format!("alert_{}", hex::encode(&sha256(format!("{} {text}", at.0).as_bytes())[..16]));
        push(
            &self.waiting,
            Alert { id, kind, at, subject, text, shared: is_shared.then(Instant::now) },
        );
    }

    pub(crate) fn has_sent(&self, id: &String) -> bool {
        self.sent.lock().contains(id)
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.lock().len()
    }
}

pub(crate) async fn run(node: Arc<Node>) {
    tokio::join!(watch_quorum(&node), deliver(&node));
}

async fn watch_quorum(node: &Node) {
    let (began, mut last) = (Instant::now(), None);
    loop {
        sleep(ROUND).await;
        let (has, name) = (node.consensus.has_quorum(), &node.me().name);
        let news = match (last, has) {
            (None, false) if began.elapsed() < FORMING => continue,
            (None | Some(true), false) => {
                Some(("quorum.lost", format!("{name} cannot reach a majority of the nodes")))
            }
            (Some(false), true) => {
                Some(("quorum.regained", format!("{name} reaches a majority again")))
            }
            _ => None,
        };
        if let Some((kind, text)) = news.filter(|_| !node.draining.is_cancelled()) {
            let subject =
                Subject { site: Some(node.me().site.as_str().into()), ..Subject::default() };
            node.store.alerts.queue(kind, clock::timestamp(), subject, text, false);
        }
        last = Some(has);
    }
}

fn body(node: &Node, Alert { kind, at, subject, text, .. }: &Alert) -> String {
    let Subject { site, cluster, pair, .. } = subject;
    let data = json!({
        "node": node.me().name,
        "site": site.as_ref().map(ToString::to_string),
        "cluster": cluster.as_ref().map(ToString::to_string),
        "pair": pair.as_ref().map(ToString::to_string),
    });
    json!({ "type": kind, "timestamp": at.to_string(), "text": text, "data": data }).to_string()
}

async fn deliver(node: &Node) {
    let (alerts, mut pause) = (&node.store.alerts, None);
    // Different on each node, so that one of them is first.
    let deference = Duration::from_millis(rand::random_range(3_000..8_000));
    loop {
        let Some((url, signer)) = &node.config.alerts else {
            alerts.waiting.lock().clear();
            sleep(ROUND * 10).await;
            continue;
        };
        let is_due = |alert: &&Alert| {
            alert
                .shared
                .is_none_or(|since| node.consensus.is_leader() || since.elapsed() >= deference)
        };
        let Some(alert) = alerts.waiting.lock().iter().find(is_due).cloned() else {
            sleep(ROUND).await;
            continue;
        };
        let is_sent = alerts.has_sent(&alert.id)
            || alert.shared.is_some() && node.any_has_sent(&alert.id).await;
        if !is_sent
            && let Err(error) =
                webhook::send(url, signer.as_ref(), &alert.id, body(node, &alert)).await
        {
            tracing::warn!(%error, "the webhook has not taken an alert");
            sleep(*pause.insert(webhook::next_pause(pause))).await;
            continue;
        }
        pause = None;
        alerts.waiting.lock().retain(|waiting| waiting.id != alert.id);
        push(&alerts.sent, alert.id);
    }
}

#[test]
fn a_drill_is_an_alert_only_if_it_has_failed() {
    let (alerts, subject, message) = (Alerts::default(), Subject::default(), String::new());
    for (failures, waiting) in [(vec![], 0), (vec!["messages were lost".to_owned()], 1)] {
        let (order, max_gap, rounds) = Default::default();
        let report = tandem_core::drill::DrillReport {
            id: 1,
            order,
            own_messages_only: false,
            max_gap,
            rounds,
            failures,
        };
        let event = Event {
            revision: 1,
            at: clock::timestamp(),
            actor: String::new(),
            kind: EventKind::Drill,
            subject: subject.clone(),
            message: message.clone(),
            drill: Some(Box::new(report)),
        };
        alerts.hear(&event, true);
        assert_eq!(alerts.waiting(), waiting);
    }
}
