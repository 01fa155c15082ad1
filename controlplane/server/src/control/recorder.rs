//! Adds the moves that this node made outside the log to the history, once it has a quorum.

use std::sync::Arc;
use std::time::Duration;

use tandem_core::command::{Command, Proposal};
use tandem_core::receipts::Ticket;

use crate::node::Node;

const ROUND: Duration = Duration::from_millis(250);

pub(super) async fn run(node: Arc<Node>) {
    loop {
        tokio::time::sleep(ROUND).await;
        let events = node.overlay.lock().unrecorded().to_vec();
        if events.is_empty() {
            continue;
        }
        let (count, ticket) = (events.len(), Some(Ticket { key: rand::random(), fingerprint: 0 }));
        let entry = bytes::Bytes::from(tandem_wire::encode_proposal(&Proposal {
            ticket,
            ..node.proposal(Command::Record(events))
        }));
        // The same entry each time, so that one which was committed after all is not recorded twice.
        while node.consensus.write(entry.clone()).await.is_err() {
            tokio::time::sleep(ROUND).await;
        }
        node.overlay.lock().recorded(count);
    }
}
