//! Asks the clusters in turn, so that what the first refuses is not done on the others. One that is
//! slow is not waited for, but still gets the request.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::context::{Context, Failure};
use super::declarations::DeclarationLog;
use super::{Role, UpstreamId};
use crate::Refusal;

/// How long a method waits for a cluster that says nothing.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct Round {
    pub(super) id: u64,
    began: Duration,
    /// The clusters still to be asked.
    pub(super) next: VecDeque<String>,
    /// The upstreams that have been asked, and have not answered.
    pub(super) awaited: BTreeSet<UpstreamId>,
    /// What a cluster said that cannot do it for now. It counts only if no other does it.
    lack: Option<Refusal>,
}

pub(super) enum Turn {
    Wait,
    Ask(UpstreamId),
    /// Every cluster has been asked, and has answered or is slow.
    Over,
}

impl Round {
    pub(super) fn new(cx: &mut Context, clusters: VecDeque<String>) -> Self {
        let (id, awaited) = (cx.next_serial(), BTreeSet::new());
        Self { id, began: cx.now, next: clusters, awaited, lack: None }
    }

    /// A request that `reads` a queue must not overtake that queue's declaration.
    pub(super) fn turn(&mut self, cx: &Context, log: &DeclarationLog, reads: bool) -> Turn {
        if self.awaited.iter().any(|id| !cx.upstreams.is_stalled(*id)) {
            return Turn::Wait;
        }
        while let Some(cluster) = self.next.front() {
            let upstream = cx.upstreams.active(cluster, Role::Consuming);
            let is_behind = reads && !log.is_applied(cx, cluster);
            let is_busy = |id: UpstreamId| is_behind || cx.upstreams.is_closing_a_channel(id);
            if upstream.is_some_and(|id| is_busy(id) && !cx.upstreams.is_stalled(id)) {
                return Turn::Wait;
            }
            self.next.pop_front();
            if let Some(id) = upstream.filter(|id| !is_behind && self.awaited.insert(*id)) {
                return Turn::Ask(id);
            }
        }
        Turn::Over
    }

    /// Takes a cluster's refusal, and gives it back if it is the client's answer.
    pub(super) fn weigh(
        &mut self,
        cx: &Context,
        log: &DeclarationLog,
        cluster: &str,
        refusal: Refusal,
    ) -> Option<Refusal> {
        match refusal.code {
            404 if !log.has_been_put_to(cluster) => {}
            404 => _ = self.lack.get_or_insert(refusal),
            // One cluster may have a key's permissions before the other.
            403 if cx.routes.access.is_some() => _ = self.lack.get_or_insert(refusal),
            320 => {}
            _ if refusal.is_brokers_fault() => _ = self.lack.get_or_insert(refusal),
            _ => return Some(refusal),
        }
        None
    }

    pub(super) fn has_lack(&self) -> bool {
        self.lack.is_some()
    }

    /// Whether the clusters that it waits for have been silent for too long.
    pub(super) fn is_overdue(&self, cx: &Context) -> bool {
        let awaited = self.awaited.iter().filter(|id| cx.upstreams.get(**id).is_some());
        let heard = awaited.map(|id| cx.upstreams.heard(*id)).fold(self.began, Duration::max);
        cx.has_passed(heard, ANSWER_LIMIT)
    }

    /// No cluster has done it. Gives false if the client has been refused, and otherwise begins again.
    pub(super) fn retry(&mut self, cx: &mut Context, channel: u16, next: VecDeque<String>) -> bool {
        match self.lack.take() {
            Some(lack) => cx.out.refuse(channel, lack),
            None if self.is_overdue(cx) => cx.out.fail(Failure::Connection(cx.no_cluster())),
            None => {
                self.next = next;
                return true;
            }
        }
        false
    }
}
