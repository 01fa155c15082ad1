//! Posts failovers, lost quorums and failed drills to the alert webhook in `node.toml`.
//!
//! This needs neither the log nor a leader. Every node queues the alerts that it learns of. The leader sends
//! them at once, and the other nodes a little later, unless a peer says that it has sent them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::json;
use tandem_core::history::Subject;
use tokio::time::{Instant, sleep};

use super::runner::Controller;
use crate::node::Node;
use crate::store::alerts::Alert;
use crate::{clock, webhook};

const INTERVAL: Duration = Duration::from_millis(100);
/// How long nodes that have just started get to find each other, before the lack of a quorum is an alert.
const STARTUP_GRACE: Duration = Duration::from_secs(30);

/// Queues an alert when this node loses or regains its quorum.
pub(super) struct QuorumMonitor {
    node: Arc<Node>,
    started: Instant,
    had_quorum: Option<bool>,
}

impl QuorumMonitor {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, started: Instant::now(), had_quorum: None }
    }
}

impl Controller for QuorumMonitor {
    const NAME: &'static str = "quorum_monitor";
    const START_DELAY: Duration = INTERVAL;

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let node = &self.node;
        let (has_quorum, name) = (node.consensus.has_quorum(), &node.me().name);
        let alert = match (self.had_quorum, has_quorum) {
            (None, false) if self.started.elapsed() < STARTUP_GRACE => return Ok(()),
            (None | Some(true), false) => {
                Some(("quorum.lost", format!("{name} cannot reach a majority of the nodes")))
            }
            (Some(false), true) => {
                Some(("quorum.regained", format!("{name} reaches a majority again")))
            }
            _ => None,
        };
        if let Some((kind, text)) = alert.filter(|_| !node.draining.is_cancelled()) {
            let subject =
                Subject { site: Some(node.me().site.as_str().into()), ..Subject::default() };
            node.store.alerts.queue(kind, clock::timestamp(), subject, text, false);
        }
        self.had_quorum = Some(has_quorum);
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}

/// Posts the queued alerts, oldest first.
pub(super) struct AlertSender {
    node: Arc<Node>,
    /// How long this node, as a follower, leaves an alert to the leader.
    follower_delay: Duration,
    /// The pause before the next attempt, if the last one failed.
    backoff: Option<Duration>,
}

impl AlertSender {
    pub(super) fn new(node: Arc<Node>) -> Self {
        // Different on each node, so that one of them is first.
        let follower_delay = Duration::from_millis(rand::random_range(3_000..8_000));
        Self { node, follower_delay, backoff: None }
    }
}

impl Controller for AlertSender {
    const NAME: &'static str = "alert_sender";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let (node, alerts, mut backoff) =
            (&self.node, &self.node.store.alerts, self.backoff.take());
        let Some((url, signer)) = &node.config.alerts else {
            alerts.discard_waiting();
            return Ok(());
        };
        let is_due = |alert: &Alert| {
            alert.shared.is_none_or(|since| {
                node.consensus.is_leader() || since.elapsed() >= self.follower_delay
            })
        };
        while let Some(alert) = alerts.first_due(is_due) {
            let is_sent = alerts.has_sent(&alert.id)
                || alert.shared.is_some() && node.any_has_sent(&alert.id).await;
            if !is_sent {
                let sent = webhook::send(url, signer.as_ref(), &alert.id, body(node, &alert)).await;
                self.backoff = sent.is_err().then(|| webhook::next_pause(backoff));
                sent.context("the webhook did not accept an alert")?;
            }
            backoff = None;
            alerts.mark_sent(alert.id);
        }
        Ok(())
    }

    async fn wait(&mut self) {
        let idle = if self.node.config.alerts.is_some() { INTERVAL } else { INTERVAL * 10 };
        sleep(self.backoff.unwrap_or(idle)).await;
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
