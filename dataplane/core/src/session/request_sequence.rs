//! Sends one client method to several clusters, one after the other.
//!
//! Asking in order means that a method which the first cluster refuses is not carried out on the others. A
//! cluster that is slow still gets the request, but is not waited for. Declarations, `basic.get` and
//! `basic.consume` all work this way.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::context::{Context, Failure};
use super::declarations::DeclarationLog;
use super::{Role, UpstreamId};
use crate::Refusal;

/// How long a method waits while no cluster answers.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(30);

/// The progress of one method through the clusters.
///
/// Call [`Self::next_request`] until it returns `Done`, and remove each upstream from `awaited` when it
/// answers. If no cluster has succeeded by then, call [`Self::retry`].
#[derive(Debug)]
pub(super) struct RequestSequence {
    pub(super) id: u64,
    began: Duration,
    /// The clusters still to be asked.
    pub(super) next: VecDeque<String>,
    /// The upstreams that have been asked, and have not answered.
    pub(super) awaited: BTreeSet<UpstreamId>,
    /// A refusal from a cluster that may only be unable for now. The client gets it only if no other
    /// cluster succeeds.
    tentative_refusal: Option<Refusal>,
}

pub(super) enum NextRequest {
    Wait,
    Ask(UpstreamId),
    /// Every cluster has been asked, and has answered or is slow.
    Done,
}

impl RequestSequence {
    pub(super) fn new(cx: &mut Context, clusters: VecDeque<String>) -> Self {
        let (id, awaited) = (cx.next_serial(), BTreeSet::new());
        Self { id, began: cx.now, next: clusters, awaited, tentative_refusal: None }
    }

    /// Returns what to do next. Set `reads` for a request that reads a queue, so that it does not overtake
    /// the queue's declaration.
    pub(super) fn next_request(
        &mut self,
        cx: &Context,
        log: &DeclarationLog,
        reads: bool,
    ) -> NextRequest {
        if self.awaited.iter().any(|id| !cx.upstreams.is_stalled(*id)) {
            return NextRequest::Wait;
        }
        while let Some(cluster) = self.next.front() {
            let upstream = cx.upstreams.active(cluster, Role::Consuming);
            let is_behind = reads && !log.is_applied(cx, cluster);
            let is_busy = |id: UpstreamId| is_behind || cx.upstreams.is_closing_a_channel(id);
            if upstream.is_some_and(|id| is_busy(id) && !cx.upstreams.is_stalled(id)) {
                return NextRequest::Wait;
            }
            self.next.pop_front();
            if let Some(id) = upstream.filter(|id| !is_behind && self.awaited.insert(*id)) {
                return NextRequest::Ask(id);
            }
        }
        NextRequest::Done
    }

    /// Handles a cluster's refusal. Returns it if it is final, and so must go to the client.
    pub(super) fn filter_refusal(
        &mut self,
        cx: &Context,
        log: &DeclarationLog,
        cluster: &str,
        refusal: Refusal,
    ) -> Option<Refusal> {
        match refusal.code {
            404 if !log.was_tried_on(cluster) => {}
            404 => _ = self.tentative_refusal.get_or_insert(refusal),
            // One cluster may have a key's permissions before the other.
            403 if cx.routes.access.is_some() => _ = self.tentative_refusal.get_or_insert(refusal),
            320 => {}
            _ if refusal.is_brokers_fault() => _ = self.tentative_refusal.get_or_insert(refusal),
            _ => return Some(refusal),
        }
        None
    }

    /// Keeps `refusal` for the client, in case no other cluster succeeds.
    pub(super) fn refuse_tentatively(&mut self, refusal: Refusal) {
        self.tentative_refusal.get_or_insert(refusal);
    }

    pub(super) fn has_tentative_refusal(&self) -> bool {
        self.tentative_refusal.is_some()
    }

    /// Whether the awaited clusters have been silent for too long.
    pub(super) fn is_overdue(&self, cx: &Context) -> bool {
        let awaited = self.awaited.iter().filter(|id| cx.upstreams.get(**id).is_some());
        let heard = awaited.map(|id| cx.upstreams.heard(*id)).fold(self.began, Duration::max);
        cx.has_passed(heard, ANSWER_LIMIT)
    }

    /// Call this when no cluster has succeeded. Either fails the client's method and returns false, or
    /// starts again with the clusters in `next`.
    pub(super) fn retry(&mut self, cx: &mut Context, channel: u16, next: VecDeque<String>) -> bool {
        match self.tentative_refusal.take() {
            Some(refusal) => cx.out.refuse(channel, refusal),
            None if self.is_overdue(cx) => cx.out.fail(Failure::Connection(cx.no_cluster_error())),
            None => {
                self.next = next;
                return true;
            }
        }
        false
    }
}
