//! A running member of the group.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use openraft::type_config::alias;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::peer::client::{Lane, Peer, Peers};
use crate::peer::door::{KNOCK_BYTES, Porter, find_identity};
use crate::peer::gate::Gate;
use crate::peer::network::Network;
use crate::quorum::Quorum;
use crate::recovery::force_membership;
use crate::storage::{Folder, IdentityFile, LogStore};
use crate::types::{Metrics, Opaque, Raft, Types};
use crate::{
    DoorService, Fault, Fence, Machine, Member, NodeId, PeerService, Settings, Tuning, duties, pb,
};

/// How long a change may take, elections and a large fleet included.
const WRITE_LIMIT: Duration = Duration::from_secs(30);
/// How long a read waits to be up to date, and a change for a node that has just started.
const CATCH_UP_LIMIT: Duration = Duration::from_millis(1_500);
/// How long a node waits for a peer that is only asked how it is.
const GREETING_LIMIT: Duration = Duration::from_millis(500);
/// The pause before asking again, while there is no leader.
const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// Unread messages to the leader. More are dropped, which is safe as each repeats the last.
const INBOX: usize = 256;

/// Why a change has no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WriteError {
    /// It was not proposed.
    #[error("this node has no quorum, so nothing was changed")]
    NoQuorum,
    /// It was proposed, and may yet be committed.
    #[error("there is no quorum to confirm the change: it may or may not have been made")]
    Unknown,
}

/// What a node told the leader.
#[derive(Debug)]
pub struct Told {
    /// The node's name, as its certificate proves it.
    pub node: String,
    /// Its site.
    pub site: String,
    /// What it said.
    pub data: Bytes,
}

/// A member, as this node finds it.
#[derive(Clone, Debug)]
pub struct MemberStatus {
    /// Who it is.
    pub member: Member,
    /// Whether it votes.
    pub voter: bool,
    /// The last entry that it has applied, or `None` if it did not answer.
    pub applied: Option<u64>,
    /// The highest machine version that it has, if it answered.
    pub machine_version: Option<u32>,
}

/// What this node has had of the others since it started.
#[derive(Default)]
pub(crate) struct Contact {
    /// Whether it has caught up with a leader, as a voter.
    pub(crate) has_rejoined: bool,
    /// The peers that answered their last greeting.
    pub(crate) answering: BTreeSet<NodeId>,
}

/// A running member of the group.
#[derive(Clone)]
pub struct Consensus {
    pub(crate) raft: Raft,
    pub(crate) metrics: alias::WatchReceiverOf<Types, Metrics>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) quorum: Arc<Quorum>,
    pub(crate) log: LogStore,
    pub(crate) tuning: Tuning,
    pub(crate) stopping: CancellationToken,
    pub(crate) machine: Arc<dyn Machine>,
    /// How long the log would take to replay.
    pub(crate) replay: Arc<Mutex<Duration>>,
    /// When a leader last sent entries or a heartbeat.
    pub(crate) last_append: Arc<Mutex<Instant>>,
    pub(crate) contact: Arc<Mutex<Contact>>,
    inbox: mpsc::Sender<Told>,
    started: Instant,
    _lock: Arc<std::fs::File>,
}

impl Consensus {
    /// Opens the data folder, replays it into `machine`, and takes part in the group. Also gives
    /// what nodes tell this one while it leads. Serve [`Self::service`] for peers to reach it.
    pub async fn start(
        settings: Settings,
        machine: Arc<dyn Machine>,
    ) -> Result<(Self, mpsc::Receiver<Told>), Fault> {
        let fresh = match IdentityFile::path(&settings.dir).exists() {
            true => pb::Identity {
                control_plane: settings.group.id.clone(),
                name: settings.me.name.clone(),
                ..pb::Identity::default()
            },
            false => find_identity(&settings, machine.version()).await?,
        };
        let seeds = settings.first_contacts();
        let Settings { dir, me, group, tls, tuning, .. } = settings;
        let Folder { lock, identity, mut log, state } =
            Folder::open(&dir, fresh, Arc::clone(&machine))?;
        let pb::Identity { id, epoch, fenced, .. } = identity.get().clone();
        if let Ok(why) = Fence::try_from(fenced) {
            return Err(Fault::fenced(why, &me.name));
        }
        force_membership(&identity, &mut log).await.map_err(Fault::stopped)?;

        let gate = Arc::new(Gate::new(me, identity, Arc::clone(&machine), seeds));
        let peers = Arc::new(Peers::new(Arc::clone(&gate), tls));
        let quorum = Arc::new(Quorum::new(tuning.quorum_lost_after()));
        let network = Network { peers: Arc::clone(&peers), quorum: Arc::clone(&quorum) };
        let config =
            tuning.openraft().validate().map_err(|error| Fault::Settings(error.to_string()))?;
        let replay = Arc::clone(&state.replay);
        let raft = Raft::new(id, Arc::new(config), network, log.clone(), state)
            .await
            .map_err(Fault::stopped)?;
        // Every founder proposes the same first entry, so none has to go first.
        let is_founder = epoch == group.epoch && group.members.contains_key(&id);
        // Its answer also shows that the metrics have the log's members.
        if !raft.is_initialized().await.map_err(Fault::stopped)? && is_founder {
            raft.initialize(group.members).await.map_err(Fault::stopped)?;
        }

        let (inbox, told) = mpsc::channel(INBOX);
        let (metrics, stopping, started) =
            (raft.metrics(), CancellationToken::new(), Instant::now());
        let consensus = Self {
            raft,
            metrics,
            peers,
            quorum,
            log,
            tuning,
            stopping,
            machine,
            replay,
            last_append: Arc::new(Mutex::new(started)),
            contact: Arc::default(),
            inbox,
            started,
            _lock: Arc::new(lock),
        };
        duties::start(&consensus);
        Ok((consensus, told))
    }

    /// The gRPC service for peers.
    pub fn service(&self) -> PeerService {
        crate::peer::server::service(self.clone(), Arc::clone(&self.peers.gate))
    }

    /// The gRPC service for nodes that have yet to join.
    pub fn door(&self) -> DoorService {
        DoorService::new(Porter(Arc::clone(&self.peers.gate)))
            .max_decoding_message_size(KNOCK_BYTES)
    }

    /// Whether this node has lately had word of a majority.
    pub fn has_quorum(&self) -> bool {
        self.quorum.holds()
    }

    /// The leader's name, while there is a quorum.
    pub fn leader(&self) -> Option<String> {
        self.leader_peer().filter(|_| self.has_quorum()).map(|peer| peer.member.name)
    }

    /// Whether this node leads a majority.
    pub fn is_leader(&self) -> bool {
        self.has_quorum() && self.metrics.borrow_watched().state.is_leader()
    }

    /// The Raft term.
    pub fn term(&self) -> u64 {
        self.metrics.borrow_watched().current_term
    }

    /// The index of the last entry applied here.
    pub fn applied(&self) -> u64 {
        self.metrics.borrow_watched().last_applied.map_or(0, |id| id.index)
    }

    /// The size of the log's files.
    pub fn log_bytes(&self) -> u64 {
        self.log.bytes_on_disk()
    }

    pub(crate) fn leader_peer(&self) -> Option<Peer> {
        let metrics = self.metrics.borrow_watched();
        let id = metrics.current_leader?;
        Some(Peer { id, member: metrics.membership_config.get_node(&id)?.clone() })
    }

    pub(crate) fn all_peers(&self) -> Vec<Peer> {
        let metrics = self.metrics.borrow_watched();
        metrics
            .membership_config
            .nodes()
            .map(|(id, member)| Peer { id: *id, member: member.clone() })
            .collect()
    }

    pub(crate) fn is_me(&self, peer: &Peer) -> bool {
        peer.id == *self.raft.node_id()
    }

    /// Asks every member how it is.
    pub async fn members(&self) -> Vec<MemberStatus> {
        let statuses = self.all_peers().into_iter().map(|peer| async move {
            let told = match self.is_me(&peer) {
                true => Some((self.applied(), self.machine.version())),
                false => {
                    let greeting = self.peers.greet(&peer, GREETING_LIMIT).await.ok();
                    greeting.map(|greeting| (greeting.applied, greeting.machine_version.max(1)))
                }
            };
            let (applied, machine_version) = told.unzip();
            MemberStatus {
                voter: self.is_voter(peer.id),
                member: peer.member,
                applied,
                machine_version,
            }
        });
        futures::future::join_all(statuses).await
    }

    /// Resolves when another node leads, or none does.
    pub async fn leader_changed(&self) {
        self.leader_is_not(self.leader_peer().map(|peer| peer.id)).await;
    }

    async fn leader_is_not(&self, leader: Option<u64>) {
        let mut roles = self.raft.server_metrics();
        while roles.borrow_watched().current_leader == leader {
            if roles.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    async fn quorum_lost(&self) {
        while self.has_quorum() {
            sleep(self.tuning.heartbeat / 2).await;
        }
    }

    /// Commits `command` through whichever node leads, and gives the machine's reply. It is sent
    /// again after a change of leader, so the machine must recognise a repeat.
    pub async fn write(&self, command: Bytes) -> Result<Bytes, WriteError> {
        self.await_first_quorum().await;
        if !self.has_quorum() {
            return Err(WriteError::NoQuorum);
        }
        let applied =
            self.ask_leader(WRITE_LIMIT, async |leader: Peer| match self.is_me(&leader) {
                true => self.propose_here(command.clone()).await,
                false => {
                    let payload = pb::Payload { data: command.clone() };
                    self.peers
                        .call(
                            &leader,
                            Lane::Bulk,
                            WRITE_LIMIT,
                            payload,
                            async |mut peer, request| peer.propose(request).await,
                        )
                        .await
                }
            });
        let applied = applied.await.ok_or(WriteError::Unknown)?;
        // So that the caller's next read here sees it. It is committed either way.
        self.await_applied(applied.index).await;
        Ok(applied.reply)
    }

    /// Commits `command` only if this node leads, and only once: for decisions that a former
    /// leader must not pass on to the next.
    pub async fn write_as_leader(&self, command: Bytes) -> Result<Bytes, WriteError> {
        tokio::select! {
            applied = self.propose_here(command) => applied.map(|applied| applied.reply).map_err(|_| WriteError::Unknown),
            () = self.quorum_lost() => Err(WriteError::Unknown),
        }
    }

    /// Waits until this node has applied all that was committed before the call. False if it
    /// cannot be sure of that.
    pub async fn catch_up(&self) -> bool {
        let read =
            self.ask_leader(CATCH_UP_LIMIT, async |leader: Peer| match self.is_me(&leader) {
                true => self.read_index_here().await,
                false => {
                    let (peers, empty) = (&self.peers, pb::Empty {});
                    peers
                        .call(
                            &leader,
                            Lane::Control,
                            CATCH_UP_LIMIT,
                            empty,
                            async |mut peer, request| peer.read_index(request).await,
                        )
                        .await
                }
            });
        match read.await {
            Some(read) => self.await_applied(read.index).await,
            None => false,
        }
    }

    /// Repeats `ask` until a leader answers, the quorum is lost or `limit` is over.
    pub(crate) async fn ask_leader<T, F: Future<Output = Result<T, Status>>>(
        &self,
        limit: Duration,
        ask: impl Fn(Peer) -> F,
    ) -> Option<T> {
        let attempts = async {
            loop {
                if let Some(leader) = self.leader_peer() {
                    tokio::select! {
                        biased;
                        answer = ask(leader.clone()) => if let Ok(applied) = answer { return applied },
                        () = self.leader_is_not(Some(leader.id)) => {}
                    }
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        tokio::select! {
            biased;
            () = self.quorum_lost() => None,
            applied = timeout(limit, attempts) => applied.ok(),
        }
    }

    /// A node that has only just started has not lost its quorum: it has yet to find it.
    async fn await_first_quorum(&self) {
        while self.quorum.age().is_none() && self.started.elapsed() < CATCH_UP_LIMIT * 2 {
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn await_applied(&self, index: u64) -> bool {
        self.applied() >= index
            || self
                .raft
                .wait(Some(CATCH_UP_LIMIT))
                .applied_index_at_least(Some(index), "read")
                .await
                .is_ok()
    }

    pub(crate) async fn propose_here(&self, command: Bytes) -> Result<pb::Applied, Status> {
        let response = self
            .raft
            .client_write(Opaque(command))
            .await
            .map_err(|error| Status::unavailable(error.to_string()))?;
        Ok(pb::Applied { index: response.log_id.index, reply: response.data.0 })
    }

    pub(crate) async fn read_index_here(&self) -> Result<pb::Applied, Status> {
        let read = self.raft.get_read_log_id(ReadPolicy::ReadIndex).await;
        let (id, _) = read.map_err(|error| Status::unavailable(error.to_string()))?;
        Ok(pb::Applied { index: id.index(), reply: Bytes::new() })
    }

    /// Sends `data` to the leader, outside the log. It may be lost.
    pub async fn tell_leader(&self, data: Bytes) {
        let Some(leader) = self.leader_peer() else { return };
        if self.is_me(&leader) {
            return self.deliver(Told { node: leader.member.name, site: leader.member.site, data });
        }
        let payload = pb::Payload { data };
        let call = self.peers.call(
            &leader,
            Lane::Control,
            GREETING_LIMIT,
            payload,
            async |mut peer, request| peer.tell(request).await,
        );
        if let Err(error) = call.await {
            tracing::debug!(leader = %leader.member, %error, "the leader was not told");
        }
    }

    /// The answer of each member that gives one in time, this one's included.
    pub async fn ask_all(&self, question: Bytes) -> Vec<Bytes> {
        let answers = self.all_peers().into_iter().map(|peer| self.ask(peer, question.clone()));
        futures::future::join_all(answers).await.into_iter().flatten().collect()
    }

    /// The leader's answer, if there is a quorum and it gives one in time.
    pub async fn ask_the_leader(&self, question: Bytes) -> Option<Bytes> {
        self.ask(self.leader_peer().filter(|_| self.has_quorum())?, question).await
    }

    async fn ask(&self, peer: Peer, data: Bytes) -> Option<Bytes> {
        if self.is_me(&peer) {
            return self.answer(data).await;
        }
        let call = self.peers.call(
            &peer,
            Lane::Bulk,
            GREETING_LIMIT,
            pb::Payload { data },
            async |mut peer, request| peer.ask(request).await,
        );
        call.await.ok().map(|answer| answer.data)
    }

    /// Off the async threads, since a long answer would hold up heartbeats.
    pub(crate) async fn answer(&self, question: Bytes) -> Option<Bytes> {
        let machine = Arc::clone(&self.machine);
        tokio::task::spawn_blocking(move || machine.answer(&question).into()).await.ok()
    }

    pub(crate) fn deliver(&self, told: Told) {
        let _ = self.inbox.try_send(told);
    }

    /// Resolves when this node can no longer take part, and says why.
    pub async fn failed(&self) -> Fault {
        self.peers.gate.failed().await
    }

    /// Hands leadership on if this node has it, and stops. Keep serving peers until it returns.
    pub async fn stop(&self) {
        self.raft.runtime_config().elect(false);
        if self.is_leader() {
            duties::hand_over(self, None).await;
        }
        self.stopping.cancel();
        if let Err(error) = self.raft.shutdown().await {
            tracing::warn!(%error, "replication did not stop cleanly");
        }
    }
}
