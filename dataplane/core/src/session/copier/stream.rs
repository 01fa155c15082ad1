//! All that one session sends to the holder of one cluster's copies, and the connection for it.

use std::collections::BTreeMap;
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;

use super::copies::Copies;
use super::settlements::Settlements;
use crate::session::backoff::{Backoff, RETRY_PAUSE};
use crate::session::context::Context;
use crate::session::upstreams::{ChannelId, ReplaceReason, UpstreamState};
use crate::session::{Action, CopyReport, Role, UpstreamId, UpstreamLoss};

/// The shortest time between two reports.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Returns how long a holder may confirm nothing before messages go without copies. It is as long as a busy broker gets
/// for an original.
pub(super) fn wait_limit(cx: &Context) -> Duration {
    cx.config.confirm_timeout * 5
}

#[derive(Debug, Default)]
pub(super) struct CopyStream {
    /// The cluster that has the originals.
    cluster: String,
    pub(super) copies: Copies,
    pub(super) settlements: Settlements,
    /// Whether a message needs the connection, although it has no copy to send yet.
    pub(super) is_wanted: bool,
    upstream: Option<UpstreamId>,
    backoff: Backoff,
    /// Why the last connection ended or was refused.
    loss: Option<UpstreamLoss>,
    /// Why the holder is taken to be out of reach. It is cleared by the next connection that opens.
    failure: Option<String>,
    /// Whether the routes are the reason. It then ends as soon as they change.
    is_ruled_out: bool,
    /// When the holder last confirmed something, or had nothing to confirm.
    progress: Duration,
    /// Whether it has had anything to confirm since then.
    is_expected: bool,
    reported: Option<Duration>,
}

impl CopyStream {
    pub(super) fn new(cluster: &str) -> Self {
        let mut this = Self { cluster: cluster.to_owned(), ..Self::default() };
        this.copies.report.cluster = cluster.to_owned();
        this
    }

    pub(super) fn is_idle(&self) -> bool {
        self.copies.size().0 == 0 && (self.settlements.is_empty() || self.failure.is_some())
    }

    /// Returns the holder's name, or why the routes rule it out.
    fn holder<'a>(&self, cx: &'a Context) -> Result<&'a String, String> {
        match cx.routes.cluster(&self.cluster).and_then(|own| cx.routes.other(own)) {
            None => Err("the pair has no other cluster".to_owned()),
            Some(it) if it.endpoints.is_empty() => Err("the other cluster is down".to_owned()),
            Some(it) if it.blocked => Err("the other cluster is blocked".to_owned()),
            Some(it) => Ok(&it.name),
        }
    }

    /// Returns why a copy would fail now, if that is known.
    pub(super) fn obstacle(&mut self, cx: &Context) -> Option<String> {
        self.is_wanted = true;
        let known = self.failure.as_ref().or(self.copies.stuck_on());
        let cause = self.holder(cx).err().or_else(|| known.cloned())?;
        self.copies.note_failure(&cause, 0);
        Some(cause)
    }

    /// Does the work that is due. Returns false once the stream has ended, because its cluster has left the routes.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context,
        is_ending: bool,
        first_unconfirmed: &impl Fn() -> BTreeMap<u16, u64>,
    ) -> bool {
        if cx.routes.cluster(&self.cluster).is_none() {
            self.upstream.into_iter().for_each(|id| cx.upstreams.abort(id));
            self.copies.abandon();
            return false;
        }
        // An upstream that has been ended gives its copies back with its events.
        if self.upstream.is_some_and(|id| cx.upstreams[id].state == UpstreamState::Closing) {
            return true;
        }
        let is_ruled_out = self.holder(cx).is_err();
        if std::mem::replace(&mut self.is_ruled_out, is_ruled_out) && !is_ruled_out {
            (self.failure, self.backoff, self.is_expected) = Default::default();
        }
        let has_work = self.copies.size().0 > 0 || !self.settlements.is_empty();
        if !std::mem::replace(&mut self.is_expected, has_work) {
            self.progress = cx.now;
        }
        // Otherwise the first message after a quiet time would go without a copy, though the holder is back.
        self.is_wanted |=
            self.failure.is_some() && self.loss.as_ref().is_none_or(|it| it.refusal.is_none());
        match (self.upstream, self.find_failure(cx)) {
            (Some(id), Some(failure)) => {
                self.failure = Some(failure);
                cx.upstreams.abort(id);
            }
            (None, Some(failure)) => self.failure = Some(failure),
            (Some(id), None) if cx.upstreams[id].is_open() => {
                self.send(cx, id, is_ending, first_unconfirmed)
            }
            (None, None) if (has_work || self.is_wanted) && !self.backoff.is_waiting(cx.now) => {
                self.connect(cx)
            }
            (_, None) => {}
        }
        if let Some(failure) = &self.failure {
            self.copies.fail_unsent(cx, failure);
        }
        self.report(cx, is_ending);
        true
    }

    fn connect(&mut self, cx: &mut Context) {
        let Ok(holder) = self.holder(cx).cloned() else { return };
        (self.upstream, self.is_wanted) =
            (cx.upstreams.connect(&cx.routes, &holder, Role::Copying), false);
        if self.upstream.is_none() {
            self.failure = Some("the other cluster cannot be reached".to_owned());
        }
    }

    /// Returns a new reason to take the holder for out of reach.
    fn find_failure(&self, cx: &Context) -> Option<String> {
        let upstream = self.upstream.map(|id| &cx.upstreams[id]);
        let moved = upstream.map_or(self.progress, |it| self.progress.max(it.activity.written));
        let is_late =
            self.failure.is_none() && self.is_expected && cx.has_passed(moved, wait_limit(cx));
        // One queue of copies can be stuck while the holder confirms others.
        let is_stuck =
            self.copies.waiting_since().is_some_and(|sent| cx.has_passed(sent, wait_limit(cx) * 6));
        let late = (is_late || is_stuck).then(|| {
            match self.loss.as_ref().and_then(|it| it.refusal.as_ref()) {
                Some(refusal) => refusal.text.clone(),
                None => "the other cluster does not confirm".to_owned(),
            }
        });
        let blocked = upstream.and_then(|it| it.blocked.as_ref());
        let blocked = blocked.map(|reason| format!("the other cluster is blocked ({reason})"));
        self.holder(cx).err().or(blocked).or(late)
    }

    fn send(
        &mut self,
        cx: &mut Context,
        id: UpstreamId,
        is_ending: bool,
        first_unconfirmed: &impl Fn() -> BTreeMap<u16, u64>,
    ) {
        let is_waiting = self.copies.waiting_since().is_some() || self.settlements.is_waiting();
        if !is_waiting {
            self.progress = cx.now;
        }
        (self.failure, self.loss) = (None, None);
        match cx.upstreams[id].replacement {
            Some((_, ReplaceReason::Failure)) => cx.upstreams.abort(id),
            Some(_) if is_waiting => {}
            Some(_) => cx.upstreams.close(id),
            None => {
                self.copies.send(cx, id, first_unconfirmed);
                self.settlements.send(cx, id, is_ending);
            }
        }
    }

    fn report(&mut self, cx: &mut Context, is_ending: bool) {
        if !is_ending && self.reported.is_some_and(|at| !cx.has_passed(at, REPORT_INTERVAL)) {
            return;
        }
        let waiting = if is_ending { Duration::ZERO } else { self.copies.lag(cx.now) };
        let report = &mut self.copies.report;
        report.lag = report.lag.max(waiting);
        if !report.lag.is_zero() || !report.cause.is_empty() {
            let next = CopyReport { cluster: self.cluster.clone(), ..CopyReport::default() };
            cx.out.actions.push_back(Action::ReportCopies(std::mem::replace(report, next)));
            self.reported = Some(cx.now);
        }
    }

    pub(super) fn handle_confirm(&mut self, cx: &Context, id: ChannelId, method: &AMQPClass) {
        if self.copies.handle_confirm(cx, id, method) || self.settlements.handle_confirm(id, method)
        {
            (self.progress, self.backoff) = (cx.now, Backoff::default());
        }
    }

    pub(super) fn note_loss(&mut self, upstream: UpstreamId, loss: &UpstreamLoss) {
        if self.upstream == Some(upstream) {
            self.loss = Some(loss.clone());
        }
    }

    pub(super) fn handle_upstream_closed(&mut self, cx: &Context, upstream: UpstreamId) {
        let is_own = self.upstream.take_if(|id| *id == upstream).is_some();
        if is_own && (self.loss.is_some() || self.failure.is_some()) {
            self.backoff.add(cx.now, RETRY_PAUSE);
        }
    }
}
