//! A node without a quorum still steers its own site's traffic, outside the log. This controller adds the
//! events of those moves to the history, once the node has a quorum again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use tandem_core::state::{Command, Proposal, RequestId};
use tokio::time::sleep;

use super::runner::Controller;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct EventRecorder {
    node: Arc<Node>,
    /// The entry that is being committed, and how many events it holds. A retry sends the same entry, so that
    /// one which was committed after all is not recorded twice.
    pending: Option<(Bytes, usize)>,
}

impl EventRecorder {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, pending: None }
    }
}

impl Controller for EventRecorder {
    const NAME: &'static str = "event_recorder";

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        self.pending = self.pending.take().or_else(|| next_entry(&self.node));
        let Some((entry, count)) = self.pending.clone() else { return Ok(()) };
        let written = self.node.consensus.write(entry).await;
        written.context(
            "cannot record in the history the failovers that were made without a quorum",
        )?;
        self.node.overlay.lock().mark_recorded(count);
        self.pending = None;
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}

fn next_entry(node: &Node) -> Option<(Bytes, usize)> {
    let events = node.overlay.lock().unrecorded_events().to_vec();
    if events.is_empty() {
        return None;
    }
    let (count, request_id) =
        (events.len(), Some(RequestId { key: rand::random(), fingerprint: 0 }));
    let proposal = Proposal { request_id, ..node.proposal(Command::RecordEvents(events)) };
    Some((tandem_wire::encode_proposal(&proposal).into(), count))
}
