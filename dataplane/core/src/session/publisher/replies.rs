//! RabbitMQ's direct reply-to, across clusters.
//!
//! A broker delivers a direct reply on the channel that published the request. So the client's reply
//! consumer is started on the publishing upstreams, and handled here.
//!
//! A reply address works only on the cluster that took the request. RabbitMQ 4 drops a reply to another
//! cluster's address, so the reply can simply go to all clusters. RabbitMQ 3 closes the connection instead.
//! So if any cluster may run RabbitMQ 3, the session appends dots to the address that the responder sees,
//! and their number identifies the cluster. RabbitMQ 3 ignores the dots.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use amq_protocol::types::ShortString;
use tandem_message::properties::Properties;

use super::Publisher;
use crate::session::context::{Context, Failure};
use crate::session::{Role, UpstreamId};
use crate::{Content, Frame, Refusal, RouteTable};

/// The pseudo-queue of direct reply-to.
pub(in crate::session) const REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// Once a request is this old, losing its reply is no reason to close the channel.
const REPLY_LIMIT: Duration = Duration::from_secs(60);
/// How long a replaced upstream is kept open for a request that has had no reply.
const LATE_REPLY_LIMIT: Duration = Duration::from_secs(1_800);
/// How many unanswered requests are remembered for one channel on one upstream.
const MAX_REQUESTS: usize = 10_000;

/// A channel's consumer of direct replies.
#[derive(Debug)]
pub(super) struct ReplyConsumer {
    tag: ShortString,
    requests: BTreeMap<UpstreamId, PendingRequests>,
}

/// When the requests on one upstream were sent: those that are unanswered, and the last of all.
#[derive(Debug, Default)]
struct PendingRequests {
    unanswered: VecDeque<Duration>,
    last: Duration,
}

fn is_reply_address(name: &str) -> bool {
    name.strip_prefix(REPLY_TO).is_some_and(|token| token.starts_with('.'))
}

/// Tags the reply address of a request that `cluster` has delivered with the cluster where it was
/// published.
pub(in crate::session) fn tag_reply_address(cx: &Context, cluster: &str, content: &mut Content) {
    let named = || {
        let properties = Properties::read(&content.properties).filter(Properties::has_reply_to)?;
        let address = properties.reply_to().filter(|it| is_reply_address(it))?;
        let is_new = |name: &str| {
            let upstream = cx.upstreams.active(name, Role::Consuming);
            upstream.is_some_and(|id| cx.upstreams[id].is_at_least((4, 0)))
        };
        let (all, own) = (cx.routes.sorted_by_name(), cx.routes.cluster(cluster)?);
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

/// Removes the tag from a reply address, and returns the cluster that the tag named.
pub(in crate::session) fn untag_reply_address(
    routes: &RouteTable,
    address: &mut ShortString,
) -> Option<String> {
    let plain = Some(address.as_str()).filter(|it| is_reply_address(it))?.trim_end_matches('.');
    let index = (address.as_str().len() - plain.len()).checked_sub(1)?;
    *address = ShortString::truncated(plain);
    Some(routes.sorted_by_name().get(index)?.name.clone())
}

/// Returns one entry for each time that the publish must be sent. An ordinary message has a single `None`.
/// A direct reply has its cluster, or every cluster if its address has no tag.
pub(super) fn targets(routes: &RouteTable, frame: &mut Frame) -> Vec<Option<String>> {
    match &mut frame.method {
        AMQPClass::Basic(basic::AMQPMethod::Publish(publish))
            if publish.exchange.is_empty()
                && is_reply_address(publish.routing_key.as_str())
                && !routes.clusters.is_empty() =>
        {
            if let Some(cluster) = untag_reply_address(routes, &mut publish.routing_key) {
                return vec![Some(cluster)];
            }
            // With `mandatory`, every cluster but the right one would return the reply.
            publish.mandatory &= routes.clusters.len() == 1;
            routes.clusters.iter().map(|cluster| Some(cluster.name.clone())).collect()
        }
        _ => vec![None],
    }
}

impl ReplyConsumer {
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
            let PendingRequests { unanswered, last } = self.requests.entry(upstream).or_default();
            if unanswered.len() == MAX_REQUESTS {
                unanswered.pop_front();
            }
            unanswered.push_back(now);
            *last = now;
        }
    }

    /// Counts a reply as the answer to the newest request, so that a request which is never answered ages
    /// out.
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
        Some(&self.client_channels.get(&channel)?.replies.as_ref()?.tag)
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
                    ReplyConsumer { tag: consume.consumer_tag.clone(), requests: BTreeMap::new() };
                self.send_to_all(cx, channel, &replies.consume());
                self.client_channels.entry(channel).or_default().replies = Some(replies);
                return Ok(());
            }
        };
        Err(Refusal::new(406, format!("PRECONDITION_FAILED - {mistake}")))
    }

    pub(in crate::session) fn cancel_replies(&mut self, cx: &mut Context, channel: u16) {
        let replies =
            self.client_channels.get_mut(&channel).and_then(|publishes| publishes.replies.take());
        let cancel =
            basic::Cancel { consumer_tag: replies.expect("it has a tag").tag, nowait: true };
        self.send_to_all(cx, channel, &AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
    }

    /// Returns the upstream for a direct reply, or `None` if its cluster cannot take it.
    pub(super) fn reply_upstream(&self, cx: &mut Context, id: u64) -> Option<UpstreamId> {
        let cluster = self.outbox.messages[&id].only_to.as_ref().expect("it is a reply");
        cx.routes.cluster(cluster).filter(|it| !it.blocked && !it.endpoints.is_empty())?;
        let upstream = cx.upstreams.connect(&cx.routes, cluster, Role::Publishing)?;
        (cx.upstreams[upstream].is_open() || !cx.upstreams.is_stalled(upstream)).then_some(upstream)
    }

    /// Whether replies may still arrive on the upstream. A request that has had one reply may get more.
    pub(super) fn awaits_replies(&self, cx: &Context, upstream: UpstreamId) -> bool {
        let all = self.client_channels.values().flat_map(|publishes| &publishes.replies);
        all.filter_map(|replies| replies.requests.get(&upstream)).any(|requests| {
            !cx.has_passed(requests.last, REPLY_LIMIT)
                || requests
                    .unanswered
                    .back()
                    .is_some_and(|at| !cx.has_passed(*at, LATE_REPLY_LIMIT))
        })
    }

    /// Closes the client's channel if it awaits replies that can no longer arrive on `upstream`. `repeated`
    /// is the number of messages being resent, whose replies will arrive elsewhere.
    pub(super) fn lose_replies(
        &mut self,
        cx: &mut Context,
        upstream: UpstreamId,
        channel: u16,
        repeated: usize,
    ) {
        if let Some(replies) =
            self.client_channels.get_mut(&channel).and_then(|it| it.replies.as_mut())
        {
            if replies.awaited(upstream, cx.now) > repeated {
                let text = "PRECONDITION_FAILED - a direct reply was lost in a failover; send the request again";
                cx.out.fail(Failure::Channel(channel, Refusal::new(406, text)));
            }
            replies.requests.remove(&upstream);
        }
    }

    /// Gives up on the replies from clusters that are blocked or down, since nobody can publish a reply
    /// there.
    pub(super) fn give_up_replies(&mut self, cx: &mut Context) {
        let lost = cx.upstreams.ids(|upstream| {
            let cluster = cx.routes.cluster(&upstream.cluster);
            upstream.role == Role::Publishing
                && cluster.is_some_and(|it| it.blocked || it.endpoints.is_empty())
        });
        for upstream in lost {
            let channels =
                self.client_channels.keys().copied().filter(|_| !self.is_sending(upstream));
            for channel in Vec::from_iter(channels) {
                self.lose_replies(cx, upstream, channel, 0);
            }
        }
    }
}
