//! What the parts of a running node share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tandem_core::command::{Command, Proposal};
use tandem_core::names::ClusterName;
use tandem_core::overlay::Overlay;
use tandem_core::returns::Returns;
use tandem_core::time::Timestamp;
use tandem_core::upgrade::MACHINE_VERSION;
use tandem_edge::Guesses;
use tandem_raft::{Consensus, Member};
use tokio_util::sync::CancellationToken;

use crate::catch_up::SharedCatchUp;
use crate::config::NodeConfig;
use crate::control::Lookout;
use crate::store::Store;

/// More than a proxy lets through, so that it is the proxy that slows its clients.
const FREE_GUESSES: u32 = 20;

pub(crate) struct Node {
    pub(crate) config: NodeConfig,
    pub(crate) store: Arc<Store>,
    pub(crate) consensus: Consensus,
    pub(crate) lookout: Lookout,
    pub(crate) returns: Mutex<Returns>,
    /// Locked after the state, never before it.
    pub(crate) overlay: Mutex<Overlay>,
    pub(crate) guesses: Mutex<Guesses>,
    pub(crate) shared_catch_up: Arc<SharedCatchUp>,
    /// The messages that each cluster last had, and when.
    pub(crate) backlogs: Mutex<BTreeMap<ClusterName, (u64, Timestamp)>>,
    /// Cancelled when the node begins to stop, and sends its edges elsewhere.
    pub(crate) draining: CancellationToken,
    /// Cancelled when it has left the group.
    pub(crate) stopped: CancellationToken,
}

impl Node {
    pub(crate) fn new(config: NodeConfig, store: Arc<Store>, consensus: Consensus) -> Self {
        let (lookout, returns, draining, stopped) = Default::default();
        let overlay = Mutex::new(Overlay::new(config.raft.me.name.as_str().into()));
        let guesses = Mutex::new(Guesses::new(FREE_GUESSES, Duration::ZERO));
        Self {
            config,
            store,
            consensus,
            lookout,
            returns,
            overlay,
            guesses,
            shared_catch_up: Arc::default(),
            backlogs: Mutex::default(),
            draining,
            stopped,
        }
    }

    /// A command of this node's own.
    pub(crate) fn proposal(&self, command: Command) -> Proposal {
        let actor = format!("node {}", self.me().name);
        Proposal {
            actor,
            at: crate::clock::timestamp(),
            note: String::new(),
            ticket: None,
            if_revision: None,
            command,
        }
    }

    /// Commits a decision that this node took as the leader. Gives whether the state machine accepted
    /// it, or `None` if it may not have been committed.
    pub(crate) async fn decide(&self, command: Command) -> Option<bool> {
        self.propose_as_leader(&self.proposal(command)).await
    }

    /// The same for what somebody else has ordered.
    pub(crate) async fn propose_as_leader(&self, proposal: &Proposal) -> Option<bool> {
        let entry = tandem_wire::encode_proposal(proposal);
        let result = self.consensus.write_as_leader(entry.into()).await;
        let reply =
            result.inspect_err(|error| tracing::debug!(%error, "a decision was not committed"));
        Some(tandem_wire::decode_reply(&reply.ok()?).is_ok())
    }

    /// The members that are not known to have this release's machine version.
    pub(crate) async fn lagging_members(&self) -> Vec<String> {
        let members = self.consensus.members().await.into_iter();
        let lagging = members.filter(|status| status.machine_version < Some(MACHINE_VERSION));
        lagging.map(|status| status.member.name).collect()
    }

    pub(crate) fn me(&self) -> &Member {
        &self.config.raft.me
    }

    /// Why this node should not be sent calls, if it should not. The lack of a quorum is no such
    /// reason: that is when edges need their own site's nodes most.
    pub(crate) fn unready(&self) -> Option<&'static str> {
        if self.draining.is_cancelled() {
            Some("this node is stopping")
        } else if !self.store.state().is_founded() {
            Some("this node has not joined a majority yet")
        } else {
            None
        }
    }
}
