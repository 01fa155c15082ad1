//! [`Node`], which the API and the controllers share. The submodules add methods to it, grouped by subject.

mod catch_up;
pub(crate) mod keys;
pub(crate) mod peer_queries;
pub(crate) mod probes;
mod protection;
mod recent_work;
pub(crate) mod sealing;
pub(crate) mod tickets;
pub(crate) mod trends;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use catch_up::SharedCatchUp;
use parking_lot::Mutex;
use probes::Probes;
use tandem_core::base::{ClusterName, Revision};
use tandem_core::fleet::MACHINE_VERSION;
use tandem_core::history::markers::node_actor;
use tandem_core::planning::{Overlay, ReturnTimers, SwitchoverTimers};
use tandem_core::state::{Command, Proposal};
use tandem_core::tokens::TokenHash;
use tandem_edge::LoginThrottle;
use tandem_raft::{Consensus, Member};
use tokio_util::sync::CancellationToken;

use crate::config::NodeConfig;
use crate::store::Store;

/// How many wrong secrets a sender may try before it is slowed down. This is more than a proxy allows, so
/// that it is the proxy that slows its own clients.
const FREE_GUESSES: u32 = 20;

/// A running node: its configuration, its store, its Raft handle, and what it has observed for itself.
pub(crate) struct Node {
    pub(crate) config: NodeConfig,
    pub(crate) store: Arc<Store>,
    pub(crate) consensus: Consensus,
    pub(crate) probes: Probes,
    /// When this node first saw each stable period begin. Lock it after the state.
    pub(crate) returns: Mutex<ReturnTimers>,
    /// When this node first saw each switchover begin. Lock it after the state.
    pub(crate) switchovers: Mutex<SwitchoverTimers>,
    /// The directions that this node gives in place of the committed ones while it has no quorum. Lock it
    /// after the state, never before.
    pub(crate) overlay: Mutex<Overlay>,
    /// The wrong secrets that each sender has tried.
    pub(crate) guesses: Mutex<LoginThrottle>,
    /// The tokens whose use is still to be recorded.
    pub(crate) used_tokens: Mutex<BTreeSet<TokenHash>>,
    /// The tokens, keys and certificates that end soon.
    pub(crate) expiring: Mutex<Vec<tandem_proto::v1::Expiry>>,
    pub(crate) shared_catch_up: Arc<SharedCatchUp>,
    pub(crate) trends: Mutex<BTreeMap<ClusterName, trends::Trend>>,
    /// The latest events about work, with the revision at which they were read.
    recent_work: Mutex<(Revision, Arc<[tandem_proto::v1::Event]>)>,
    /// What was last read of each cluster's protected queues, for the metrics.
    pub(crate) protected_backlogs: Mutex<Vec<tandem_proto::v1::ClusterBacklog>>,
    pub(crate) quorum_gaps: Mutex<tandem_core::planning::QuorumGaps>,
    /// Cancelled when the node begins to stop, and sends its edges elsewhere.
    pub(crate) draining: CancellationToken,
    /// Cancelled when Raft has stopped on this node.
    pub(crate) stopped: CancellationToken,
}

impl Node {
    pub(crate) fn new(config: NodeConfig, store: Arc<Store>, consensus: Consensus) -> Self {
        let (probes, returns, draining, stopped) = Default::default();
        let overlay = Mutex::new(Overlay::new(config.raft.me.name.as_str().into()));
        let guesses = Mutex::new(LoginThrottle::new(FREE_GUESSES, Duration::ZERO));
        Self {
            config,
            store,
            consensus,
            probes,
            returns,
            switchovers: Mutex::default(),
            overlay,
            guesses,
            used_tokens: Mutex::default(),
            expiring: Mutex::default(),
            shared_catch_up: Arc::default(),
            trends: Mutex::default(),
            recent_work: Mutex::default(),
            protected_backlogs: Mutex::default(),
            quorum_gaps: Mutex::default(),
            draining,
            stopped,
        }
    }

    /// Wraps `command` in a proposal that names this node as the actor.
    pub(crate) fn proposal(&self, command: Command) -> Proposal {
        let actor = node_actor(&self.me().name);
        Proposal {
            actor,
            at: crate::clock::timestamp(),
            note: String::new(),
            request_id: None,
            if_revision: None,
            command,
        }
    }

    /// Commits a decision that this node made as the leader, and returns whether the state machine accepted
    /// it. After an error the entry may or may not have been committed. It is never forwarded to another
    /// leader, which must make its own decisions.
    pub(crate) async fn commit_as_leader(&self, command: Command) -> anyhow::Result<bool> {
        self.propose_as_leader(&self.proposal(command)).await
    }

    /// Like [`Self::commit_as_leader`], for a proposal that may name another actor.
    pub(crate) async fn propose_as_leader(&self, proposal: &Proposal) -> anyhow::Result<bool> {
        let entry = tandem_wire::encode_proposal(proposal);
        let reply = self.consensus.write_as_leader(entry.into()).await;
        Ok(tandem_wire::decode_reply(&reply.context("cannot commit a decision")?).is_ok())
    }

    /// Waits until this node has applied every entry that was committed before the call. A controller calls
    /// this before it writes to a broker, so that it never acts on an outdated state.
    pub(crate) async fn require_current_state(&self) -> anyhow::Result<()> {
        ensure!(
            self.consensus.catch_up().await,
            "cannot confirm that this node's state is current"
        );
        Ok(())
    }

    /// Returns the members that are not known to have this release's state-machine version.
    pub(crate) async fn lagging_members(&self) -> Vec<String> {
        let members = self.consensus.members().await.into_iter();
        let lagging = members.filter(|status| status.machine_version < Some(MACHINE_VERSION));
        lagging.map(|status| status.member.name).collect()
    }

    /// Catches up with the leader on behalf of a caller who is not authenticated yet. Returns whether this
    /// node has every secret that was made before the call.
    pub(crate) async fn catch_up_shared(&self) -> bool {
        let catch_up = || {
            let consensus = self.consensus.clone();
            async move { consensus.catch_up().await }
        };
        self.consensus.has_quorum() && self.shared_catch_up.join(catch_up).await
    }

    pub(crate) fn me(&self) -> &Member {
        &self.config.raft.me
    }

    /// Returns why this node should not be sent calls, or `None` if it is ready. The lack of a quorum is not
    /// such a reason: that is when edges most need the nodes of their own site.
    pub(crate) fn unready_reason(&self) -> Option<&'static str> {
        if self.draining.is_cancelled() {
            Some("this node is stopping")
        } else if !self.store.state().is_bootstrapped() {
            Some("this node has not joined a majority yet")
        } else {
            None
        }
    }
}
