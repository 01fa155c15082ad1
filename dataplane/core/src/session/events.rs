//! Passes the upstreams' events to the handlers, and carries out the handlers' failures.

use super::context::Failure;
use super::upstreams::{Answer, ChannelId, Purpose, Requester, UpstreamEvent};
use super::{Handlers, Role, Session};
use crate::{Health, Refusal};

impl Session {
    /// Works until nothing more can happen without a new frame or the passing of time. Returns whether an
    /// event occurred that every handler must look at, through [`Self::handle_timeout`].
    pub(super) fn run(&mut self) -> bool {
        let mut needs_full_pass = false;
        loop {
            needs_full_pass |= self.dispatch();
            let (cx, handlers) = (&mut self.cx, &mut self.handlers);
            if !self.lifecycle.is_serving() {
                cx.out.runnable.clear();
            } else if let Some(number) = cx.out.runnable.pop_first() {
                if self.channels.step(cx, handlers, number) {
                    cx.out.runnable.insert(number);
                }
                continue;
            } else if !handlers.publisher.dispatch(cx) {
                handlers.publisher.route(cx, &handlers.declarations.log);
            }
            let has_work = cx.upstreams.has_events()
                || !cx.out.runnable.is_empty()
                || !cx.out.failures.is_empty();
            if !has_work && !self.lifecycle.advance(cx, &self.channels, handlers) {
                return needs_full_pass;
            }
        }
    }

    /// Carries out the handlers' failures, and passes the upstreams' events to the handlers. Returns
    /// whether every handler must look at one of those events.
    pub(super) fn dispatch(&mut self) -> bool {
        let mut needs_full_pass = false;
        loop {
            let (cx, handlers) = (&mut self.cx, &mut self.handlers);
            match cx.out.failures.pop_front() {
                Some(Failure::Channel(number, refusal)) => {
                    self.channels.fail(cx, handlers, number, refusal, false)
                }
                Some(Failure::Publish(number, refusal)) => {
                    self.channels.fail(cx, handlers, number, refusal, true)
                }
                Some(Failure::Connection(refusal)) => self.fail(refusal),
                None => match cx.upstreams.poll_event() {
                    Some(event) => needs_full_pass |= self.handle_event(event),
                    None => return needs_full_pass,
                },
            }
        }
    }

    /// Closes the connection with an error. As on a broker, the frames after the failed method are ignored,
    /// and the work before it is still completed.
    pub(super) fn fail(&mut self, refusal: Refusal) {
        if refusal.cause != (0, 0) {
            Vec::from_iter(self.channels.numbers())
                .into_iter()
                .for_each(|it| self.channels.forget_waiting(it));
        }
        self.lifecycle.end(self.cx.now, Some(refusal.close_connection()));
        self.lifecycle.report_failure(refusal);
        self.handlers.consumers.wind_down(&mut self.cx);
    }

    fn handle_event(&mut self, event: UpstreamEvent) -> bool {
        let (cx, Handlers { publisher, consumers, declarations, .. }) =
            (&mut self.cx, &mut self.handlers);
        match event {
            UpstreamEvent::Frame(id, Purpose::Publish, frame) => {
                let reply = publisher.handle_frame(cx, &declarations.log, id, frame);
                reply.into_iter().for_each(|reply| consumers.deliver_reply(cx, reply));
            }
            UpstreamEvent::Frame(id, Purpose::Copy, frame) => {
                publisher.copier.handle_confirm(cx, id, &frame.method)
            }
            UpstreamEvent::Frame(id, _, frame) => {
                consumers.handle_frame(cx, &mut declarations.log, id, frame)
            }
            UpstreamEvent::Answer(id, by, answer) => return self.handle_answer(id, by, answer),
            UpstreamEvent::ChannelClosed(id, purpose, refusal) => {
                match purpose {
                    Purpose::Publish => publisher.handle_channel_closed(cx, id, refusal),
                    Purpose::Copy => publisher.copier.handle_channel_closed(cx, id, refusal),
                    Purpose::Deliver => consumers.handle_channel_closed(cx, id, refusal),
                    Purpose::Declare | Purpose::Inspect | Purpose::Ping => {}
                }
                return true;
            }
            UpstreamEvent::ChannelReleased => return true,
            UpstreamEvent::Closed { id, was_active, was_silent } => {
                publisher.handle_upstream_closed(cx, id);
                let cluster = cx.upstreams[id].cluster.clone();
                if was_active && cx.upstreams[id].role == Role::Consuming
                    || cx.short_life.is_active()
                {
                    declarations.log.mark_lost(&cluster, None);
                    cx.short_life.rule_out();
                }
                let is_up = cx.routes.cluster(&cluster).is_some_and(|it| it.health == Health::Up);
                let lost = declarations.temporary.handle_lost(id, &cluster, was_silent && is_up);
                if let Some(refusal) = lost.filter(|_| self.lifecycle.is_open()) {
                    cx.out.fail(Failure::Connection(refusal));
                }
                return true;
            }
        }
        false
    }

    fn handle_answer(&mut self, id: ChannelId, by: Requester, answer: Answer) -> bool {
        let (cx, Handlers { consumers, declarations, .. }) = (&mut self.cx, &mut self.handlers);
        let cluster = cx.upstreams[id.upstream].cluster.clone();
        match by {
            Requester::Declaration { channel, sequence } => {
                declarations.handle_answer(
                    cx,
                    (channel, sequence),
                    (id.upstream, &cluster),
                    answer,
                );
                return false;
            }
            Requester::Get { channel, sequence } => {
                consumers.handle_get_answer(cx, &declarations.log, (channel, sequence), id, answer)
            }
            Requester::Consumer(consumer, request) => {
                consumers.handle_answer(cx, &mut declarations.log, id, (consumer, request), answer);
            }
            Requester::Backlog(queue, at) => {
                declarations.temporary.handle_count(id.upstream, &queue, at, &answer)
            }
            Requester::Replay(entry) => {
                declarations.log.handle_replayed(cx, &cluster, entry, &answer);
                return !cx.upstreams.is_waiting(id.upstream);
            }
            Requester::LateDeclaration => return true,
            Requester::Nobody => {}
        }
        cx.upstreams[id.upstream].replacement.is_some()
    }
}
