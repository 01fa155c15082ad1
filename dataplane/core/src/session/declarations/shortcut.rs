//! Carries out a [known declaration](crate::session::short_lived) on one cluster alone.
//!
//! A passive declaration comes first. If the object is gone, someone has deleted it, and the other clusters
//! need it again too.

use std::collections::VecDeque;

use amq_protocol::protocol::{AMQPClass, exchange, queue};

use crate::session::context::Context;
use crate::session::upstreams::{Answer, Purpose, Requester};
use crate::session::{Action, Role, UpstreamId};

#[derive(Debug)]
pub(super) struct Shortcut {
    upstream: UpstreamId,
    /// The methods that the cluster has yet to answer, last first.
    unanswered: Vec<AMQPClass>,
    is_asked: bool,
    /// What the other clusters last replied.
    others: Option<AMQPClass>,
}

/// Returns the passive form of a declaration that is not passive.
fn check_for(method: &AMQPClass) -> Option<AMQPClass> {
    use {exchange::AMQPMethod as E, queue::AMQPMethod as Q};

    match method {
        AMQPClass::Queue(Q::Declare(it)) if !it.passive => {
            let queue = it.queue.clone();
            let check = queue::Declare { queue, passive: true, ..Default::default() };
            Some(AMQPClass::Queue(Q::Declare(check)))
        }
        AMQPClass::Exchange(E::Declare(it)) if !it.passive => {
            Some(AMQPClass::Exchange(E::Declare(exchange::Declare { passive: true, ..it.clone() })))
        }
        _ => None,
    }
}

pub(super) enum ShortcutOutcome {
    Pending,
    /// The reply for the client.
    Done(AMQPClass),
    /// The method must go to every cluster after all.
    Failed,
}

impl Shortcut {
    /// Starts `method` on the first of its `clusters`, if it is known, and if that cluster gets all the messages.
    /// Any other could have lost the object unnoticed, and would then drop them.
    pub(super) fn new(
        cx: &mut Context,
        clusters: &VecDeque<String>,
        method: &AMQPClass,
    ) -> Option<Self> {
        let cluster = clusters.front()?;
        let gets_all = |other: &String| {
            let order = cx.routes.cluster(other).and_then(|it| cx.routes.publish_order(&it.pair));
            order.is_some_and(|it| it.clusters[0] == *cluster)
        };
        if !clusters.iter().all(gets_all) {
            return None;
        }
        let others = cx.short_life.rely_on(method)?;
        let upstream = cx.upstreams.connect(&cx.routes, cluster, Role::Publishing)?;
        let method = super::translation::for_cluster(&cx.routes, cluster, method, false);
        let check = check_for(&method);
        let unanswered = [method].into_iter().chain(check).collect();
        Some(Self { upstream, unanswered, is_asked: false, others })
    }

    pub(super) fn advance(&mut self, cx: &mut Context, by: Requester) -> ShortcutOutcome {
        if !cx.short_life.is_active() || cx.upstreams.is_stalled(self.upstream) {
            return ShortcutOutcome::Failed;
        }
        if let Some(method) = self.unanswered.last().filter(|_| !self.is_asked) {
            cx.upstreams.request_for(self.upstream, Purpose::Declare, by, method.clone());
            self.is_asked = true;
        }
        ShortcutOutcome::Pending
    }

    pub(super) fn handle_answer(&mut self, cx: &mut Context, answer: Answer) -> ShortcutOutcome {
        let Answer::Reply(mut reply) = answer else {
            cx.out.actions.push_back(Action::ForgetDeclarations);
            return ShortcutOutcome::Failed;
        };
        self.unanswered.pop();
        self.is_asked = false;
        if !self.unanswered.is_empty() {
            return ShortcutOutcome::Pending;
        }
        self.others.iter().for_each(|others| super::merge(&mut reply.method, others));
        ShortcutOutcome::Done(reply.method)
    }
}
