//! `basic.get` asks the clusters in turn, until one has a message.

use amq_protocol::protocol::{AMQPClass, basic};

use super::channel_pool::User;
use super::inbox::Verb;
use super::start::reading_order;
use super::{Consumers, crossed};
use crate::Frame;
use crate::session::context::{Context, Failure};
use crate::session::declarations::DeclarationLog;
use crate::session::publisher::name_reply_cluster;
use crate::session::round::{Round, Turn};
use crate::session::upstreams::{Answer, ChannelId, Requester};

/// The queues for which one client channel keeps an upstream channel for gets.
const GET_CHANNELS: usize = 16;

#[derive(Debug)]
pub(super) struct Get {
    round: Round,
    method: basic::Get,
    /// Whether any cluster has said that it has no message.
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
            Some(Get { round: Round::new(cx, order), method, is_empty: false });
    }

    pub(super) fn advance_get(&mut self, cx: &mut Context, log: &DeclarationLog, channel: u16) {
        let inbox = self.inboxes.get_mut(&channel).expect("an open channel has an inbox");
        let Get { round, method, is_empty } = inbox.get.as_mut().expect("it is under way");
        loop {
            let upstream = match round.turn(cx, log, true) {
                Turn::Wait => return,
                Turn::Ask(upstream) => upstream,
                Turn::Over => break,
            };
            // A channel that polls one temporary queue after another must not run out of channels.
            let user = User::Get(method.queue.to_string());
            if self.pool.gets(upstream, channel) > GET_CHANNELS {
                self.pool.release_where(cx, |own, client, user| {
                    (own, client) == (upstream, channel) && matches!(user, User::Get(_))
                });
            }
            // With an acknowledgement, so that an answer that comes too late loses nothing.
            let get = basic::AMQPMethod::Get(basic::Get { no_ack: false, ..method.clone() });
            match self.pool.acquire(cx, upstream, channel, user, false) {
                Ok(id) => cx.upstreams.request(
                    id,
                    Requester::Get { channel, round: round.id },
                    AMQPClass::Basic(get),
                ),
                Err(refusal) => cx.out.fail(Failure::Connection(refusal)),
            }
        }
        if *is_empty {
            cx.out.tell(channel, AMQPClass::Basic(basic::AMQPMethod::GetEmpty(basic::GetEmpty {})));
        } else if round.retry(cx, channel, reading_order(cx, method.queue.as_str())) {
            return;
        }
        inbox.get = None;
    }

    pub(in crate::session) fn handle_got(
        &mut self,
        cx: &mut Context,
        log: &DeclarationLog,
        (channel, round): (u16, u64),
        id: ChannelId,
        answer: Answer,
    ) {
        let inbox = self.inboxes.get_mut(&channel);
        let inbox =
            inbox.filter(|inbox| inbox.get.as_ref().is_some_and(|get| get.round.id == round));
        let cluster = cx.upstreams[id.upstream].cluster.clone();
        cx.out.woken.insert(channel);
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
                let Some(inbox) = inbox else { return self.pool.turn_away(cx, source) };
                let (get, mut content) = (
                    inbox.get.take().expect("it is under way").method,
                    content.unwrap_or_default(),
                );
                self.pool.note_delivered(id, true);
                got.delivery_tag =
                    if get.no_ack { inbox.next_tag() } else { inbox.hand(source, None, cx.now) };
                if get.no_ack {
                    self.pool.answer(cx, source, Verb::Ack);
                }
                name_reply_cluster(cx, &cluster, &mut content);
                crossed::restore(&mut got.exchange, &mut got.routing_key, &mut content);
                let method = AMQPClass::Basic(basic::AMQPMethod::GetOk(got));
                cx.out.send(Frame { channel, method, content: Some(content) });
                cx.out.counters.consumed += 1;
                cx.access.count_consumed(cx.routes.access.as_ref(), get.queue.as_str(), 1);
            }
            (answer, Some(inbox)) => {
                let get = inbox.get.as_mut().expect("it is under way");
                get.round.awaited.remove(&id.upstream);
                match answer {
                    Answer::Reply(_) => get.is_empty = true,
                    Answer::Refused(refusal) | Answer::Ended(refusal) => {
                        if let Some(refusal) =
                            get.round.weigh(cx, log, &cluster, refusal).filter(|_| !get.is_empty)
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
        self.pool.close_if_spent(cx, id);
    }
}
