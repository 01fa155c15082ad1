//! `basic.get`: asks one cluster after another, until one has a message.

use amq_protocol::protocol::{AMQPClass, basic};

use super::channel_pool::ChannelUser;
use super::inbox::SettleKind;
use super::start::reading_order;
use super::{Consumers, link_headers};
use crate::Frame;
use crate::session::context::{Context, Failure};
use crate::session::copier::take_id;
use crate::session::declarations::DeclarationLog;
use crate::session::publisher::tag_reply_address;
use crate::session::request_sequence::{NextRequest, RequestSequence};
use crate::session::upstreams::{Answer, ChannelId, Requester};

/// For how many queues a client channel keeps an upstream channel open for gets.
const MAX_GET_CHANNELS: usize = 16;

#[derive(Debug)]
pub(super) struct Get {
    sequence: RequestSequence,
    method: basic::Get,
    /// Whether any cluster has answered `basic.get-empty`.
    is_empty: bool,
}

impl Consumers {
    pub(in crate::session) fn start_get(
        &mut self,
        cx: &mut Context,
        channel: u16,
        method: basic::Get,
    ) {
        let order = reading_order(cx, method.queue.as_str());
        self.inbox(channel).get =
            Some(Get { sequence: RequestSequence::new(cx, order), method, is_empty: false });
    }

    pub(super) fn advance_get(&mut self, cx: &mut Context, log: &DeclarationLog, channel: u16) {
        let inbox = self.inboxes.get_mut(&channel).expect("an open channel has an inbox");
        let Get { sequence, method, is_empty } = inbox.get.as_mut().expect("a get is in progress");
        loop {
            let upstream = match sequence.next_request(cx, log, true) {
                NextRequest::Wait => return,
                NextRequest::Ask(upstream) => upstream,
                NextRequest::Done => break,
            };
            // A channel that polls one temporary queue after another must not run out of channels.
            let user = ChannelUser::Get(method.queue.to_string());
            if self.pool.gets(upstream, channel) > MAX_GET_CHANNELS {
                self.pool.release_where(cx, |own, client, user| {
                    (own, client) == (upstream, channel) && matches!(user, ChannelUser::Get(_))
                });
            }
            // Always with an acknowledgement, so that a message that arrives too late can be requeued.
            let get = basic::AMQPMethod::Get(basic::Get { no_ack: false, ..method.clone() });
            match self.pool.acquire(cx, upstream, channel, user, false) {
                Ok(id) => cx.upstreams.request(
                    id,
                    Requester::Get { channel, sequence: sequence.id },
                    AMQPClass::Basic(get),
                ),
                Err(refusal) => cx.out.fail(Failure::Connection(refusal)),
            }
        }
        if *is_empty {
            cx.out.send_method(
                channel,
                AMQPClass::Basic(basic::AMQPMethod::GetEmpty(basic::GetEmpty {})),
            );
        } else if sequence.retry(cx, channel, reading_order(cx, method.queue.as_str())) {
            return;
        }
        inbox.get = None;
    }

    pub(in crate::session) fn handle_get_answer(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        (channel, sequence): (u16, u64),
        id: ChannelId,
        answer: Answer,
    ) {
        let inbox = self.inboxes.get_mut(&channel);
        let inbox =
            inbox.filter(|inbox| inbox.get.as_ref().is_some_and(|get| get.sequence.id == sequence));
        let cluster = cx.upstreams[id.upstream].cluster.clone();
        cx.out.runnable.insert(channel);
        match (answer, inbox) {
            (
                Answer::Reply(Frame {
                    method: AMQPClass::Basic(basic::AMQPMethod::GetOk(mut got)),
                    content,
                    ..
                }),
                inbox,
            ) => {
                let source = (id, got.delivery_tag);
                // Another cluster has answered before this slow one.
                let Some(inbox) = inbox else { return self.pool.requeue_unwanted(cx, source) };
                let (get, mut content) = (
                    inbox.get.take().expect("a get is in progress").method,
                    content.unwrap_or_default(),
                );
                self.pool.note_delivered(id, true);
                let protected = take_id(&cx.routes, &cluster, &get.queue, &mut content);
                got.delivery_tag = if get.no_ack {
                    self.pool.settle(cx, source, SettleKind::Ack);
                    cx.out.settled.extend(protected);
                    inbox.next_tag()
                } else {
                    inbox.track(source, None, protected, cx.now)
                };
                tag_reply_address(cx, &cluster, &mut content);
                link_headers::restore_address(
                    &mut got.exchange,
                    &mut got.routing_key,
                    &mut content,
                );
                let method = AMQPClass::Basic(basic::AMQPMethod::GetOk(got));
                cx.out.send(Frame { channel, method, content: Some(content) });
                cx.out.counters.consumed += 1;
                cx.access.count_consumed(cx.routes.access.as_ref(), get.queue.as_str(), 1);
            }
            (answer, Some(inbox)) => {
                let get = inbox.get.as_mut().expect("a get is in progress");
                get.sequence.awaited.remove(&id.upstream);
                match answer {
                    Answer::Reply(_) => get.is_empty = true,
                    Answer::Refused(refusal) | Answer::Ended(refusal) => {
                        if let Some(refusal) = get
                            .sequence
                            .filter_refusal(cx, log, &cluster, refusal)
                            .filter(|_| !get.is_empty)
                        {
                            inbox.get = None;
                            cx.out.refuse(channel, refusal);
                        }
                    }
                    Answer::Lost => {}
                }
            }
            (_, None) => {}
        }
        self.pool.close_if_unused(cx, id);
    }
}
