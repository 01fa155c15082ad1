//! Direct reply-to. A reply comes on the channel that made the request, and so on a publishing upstream.
//!
//! Only the cluster that took a request knows its reply address. RabbitMQ 4 drops a reply to another
//! cluster's address, but RabbitMQ 3 closes the connection. So where one may be in use, the address that
//! a consumer sees ends in dots that count to its cluster. RabbitMQ 3 ignores those.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use amq_protocol::types::ShortString;

use super::Publisher;
use crate::properties::Properties;
use crate::session::context::{Context, Failure};
use crate::session::{Role, UpstreamId};
use crate::{Content, Frame, Refusal, RouteTable};

/// The pseudo-queue of direct reply-to.
pub(in crate::session) const REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// After this long, a reply that can no longer come is no reason to close the channel.
const REPLY_LIMIT: Duration = Duration::from_secs(60);
/// How long an upstream that has been replaced is kept for a request that has had no reply.
const LATE_REPLY_LIMIT: Duration = Duration::from_secs(1_800);
const REQUESTS: usize = 10_000;

/// A channel's consumer of direct replies.
#[derive(Debug)]
pub(super) struct Replies {
    tag: ShortString,
    requests: BTreeMap<UpstreamId, Requests>,
}

/// When the requests were sent whose replies come by one upstream.
#[derive(Debug, Default)]
struct Requests {
    unanswered: VecDeque<Duration>,
    last: Duration,
}

fn is_reply_address(name: &str) -> bool {
    name.strip_prefix(REPLY_TO).is_some_and(|token| token.starts_with('.'))
}

/// Marks the reply address of a request that `cluster` has delivered.
pub(in crate::session) fn name_reply_cluster(cx: &Context, cluster: &str, content: &mut Content) {
    let named = || {
        let properties = Properties::read(&content.properties).filter(Properties::has_reply_to)?;
        let address = properties.reply_to().filter(|it| is_reply_address(it))?;
        let is_new = |name: &str| {
            let upstream = cx.upstreams.active(name, Role::Consuming);
            upstream.is_some_and(|id| cx.upstreams[id].is_at_least((4, 0)))
        };
        let (all, own) = (cx.routes.by_name(), cx.routes.cluster(cluster)?);
        (all.len() > 1 && !all.iter().all(|it| is_new(&it.name))).then_some(())?;
        // Each hop over a link leads to the pair's other cluster.
        let has_crossed = properties.hops() % 2 == 1;
        let origin = all
            .iter()
            .position(|it| it.pair == own.pair && (it.name != own.name) == has_crossed)?;
        properties.with_reply_to(&format!(
            "{}{}",
            address.trim_end_matches('.'),
            ".".repeat(origin + 1)
        ))
    };
    if let Some(properties) = named() {
        content.properties = properties.into();
    }
}

/// Takes that mark off an address, and gives its cluster.
pub(in crate::session) fn take_reply_cluster(
    routes: &RouteTable,
    address: &mut ShortString,
) -> Option<String> {
    let plain = Some(address.as_str()).filter(|it| is_reply_address(it))?.trim_end_matches('.');
    let index = (address.as_str().len() - plain.len()).checked_sub(1)?;
    *address = ShortString::truncated(plain);
    Some(routes.by_name().get(index)?.name.clone())
}

/// The cluster for each copy of a publish. Only a direct reply has a cluster, or more than one copy.
pub(super) fn targets(routes: &RouteTable, frame: &mut Frame) -> Vec<Option<String>> {
    match &mut frame.method {
        AMQPClass::Basic(basic::AMQPMethod::Publish(publish))
            if publish.exchange.is_empty()
                && is_reply_address(publish.routing_key.as_str())
                && !routes.clusters.is_empty() =>
        {
            if let Some(cluster) = take_reply_cluster(routes, &mut publish.routing_key) {
                return vec![Some(cluster)];
            }
            // All clusters but one would return it.
            publish.mandatory &= routes.clusters.len() == 1;
            routes.clusters.iter().map(|cluster| Some(cluster.name.clone())).collect()
        }
        _ => vec![None],
    }
}

impl Replies {
    pub(super) fn consume(&self) -> AMQPClass {
        let (queue, consumer_tag) = (REPLY_TO.into(), self.tag.clone());
        let consume = basic::Consume {
            queue,
            consumer_tag,
            no_ack: true,
            nowait: true,
            ..Default::default()
        };
        AMQPClass::Basic(basic::AMQPMethod::Consume(consume))
    }

    pub(super) fn note_sent(&mut self, upstream: UpstreamId, frame: &Frame, now: Duration) {
        let properties = frame.content.as_ref().and_then(|it| Properties::read(&it.properties));
        if properties.is_some_and(|it| it.reply_to() == Some(REPLY_TO)) {
            let Requests { unanswered, last } = self.requests.entry(upstream).or_default();
            if unanswered.len() == REQUESTS {
                unanswered.pop_front();
            }
            unanswered.push_back(now);
            *last = now;
        }
    }

    /// A reply is taken for the newest request's, so that one which never comes grows old.
    pub(super) fn note_answered(&mut self, upstream: UpstreamId) {
        self.requests.entry(upstream).and_modify(|it| _ = it.unanswered.pop_back());
    }

    fn awaited(&self, upstream: UpstreamId, now: Duration) -> usize {
        let sent = self.requests.get(&upstream).into_iter().flat_map(|it| &it.unanswered);
        sent.filter(|sent| now < **sent + REPLY_LIMIT).count()
    }
}

impl Publisher {
    fn send_to_all(&self, cx: &mut Context, channel: u16, method: &AMQPClass) {
        for (_, id) in self.by_use.iter().filter(|((_, it), _)| it.channel() == Some(channel)) {
            cx.upstreams.send(*id, method.clone());
        }
    }

    pub(in crate::session) fn reply_tag(&self, channel: u16) -> Option<&ShortString> {
        Some(&self.senders.get(&channel)?.replies.as_ref()?.tag)
    }

    pub(in crate::session) fn consume_replies(
        &mut self,
        cx: &mut Context,
        channel: u16,
        consume: &basic::Consume,
    ) -> Result<(), Refusal> {
        let mistake = match self.reply_tag(channel) {
            _ if !consume.no_ack => "reply consumer cannot acknowledge",
            Some(_) => "reply consumer already set",
            None => {
                let replies =
                    Replies { tag: consume.consumer_tag.clone(), requests: BTreeMap::new() };
                self.send_to_all(cx, channel, &replies.consume());
                self.senders.entry(channel).or_default().replies = Some(replies);
                return Ok(());
            }
        };
        Err(Refusal::new(406, format!("PRECONDITION_FAILED - {mistake}")))
    }

    pub(in crate::session) fn cancel_replies(&mut self, cx: &mut Context, channel: u16) {
        let replies = self.senders.get_mut(&channel).and_then(|sender| sender.replies.take());
        let cancel =
            basic::Cancel { consumer_tag: replies.expect("it has a tag").tag, nowait: true };
        self.send_to_all(cx, channel, &AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
    }

    /// The upstream for that reply, unless its cluster cannot take it.
    pub(super) fn reply_upstream(&self, cx: &mut Context, id: u64) -> Option<UpstreamId> {
        let cluster = self.outbox.messages[&id].only_to.as_ref().expect("it is a reply");
        cx.routes.cluster(cluster).filter(|it| !it.blocked && !it.endpoints.is_empty())?;
        let upstream = cx.upstreams.connect(&cx.routes, cluster, Role::Publishing)?;
        (cx.upstreams[upstream].is_open() || !cx.upstreams.is_stalled(upstream)).then_some(upstream)
    }

    /// A request that has had a reply may get more.
    pub(super) fn awaits_replies(&self, cx: &Context, upstream: UpstreamId) -> bool {
        let all = self.senders.values().flat_map(|sender| &sender.replies);
        all.filter_map(|replies| replies.requests.get(&upstream)).any(|requests| {
            !cx.has_passed(requests.last, REPLY_LIMIT)
                || requests
                    .unanswered
                    .back()
                    .is_some_and(|at| !cx.has_passed(*at, LATE_REPLY_LIMIT))
        })
    }

    /// No reply can come by that upstream. Requests that are `repeated` will get theirs by another.
    pub(super) fn lose_replies(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        channel: u16,
        repeated: usize,
    ) {
        if let Some(replies) = self.senders.get_mut(&channel).and_then(|it| it.replies.as_mut()) {
            if replies.awaited(upstream, cx.now) > repeated {
                let text = "PRECONDITION_FAILED - a direct reply was lost in a failover; send the request again";
                cx.out.fail(Failure::Channel(channel, Refusal::new(406, text)));
            }
            replies.requests.remove(&upstream);
        }
    }

    /// A cluster that is blocked or down takes no reply.
    pub(super) fn give_up_replies(&mut self, cx: &mut Context) {
        let lost = cx.upstreams.ids(|upstream| {
            let cluster = cx.routes.cluster(&upstream.cluster);
            upstream.role == Role::Publishing
                && cluster.is_some_and(|it| it.blocked || it.endpoints.is_empty())
        });
        for upstream in lost {
            let channels = self.senders.keys().copied().filter(|_| !self.is_sending(upstream));
            for channel in Vec::from_iter(channels) {
                self.lose_replies(cx, upstream, channel, 0);
            }
        }
    }
}
