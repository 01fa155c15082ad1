//! Classifies a client's request, and rewrites the requests and replies that go back to the client.

use std::fmt::Display;

use tandem_remoting::Command;
use tandem_remoting::code::{self, reply};

use super::pop::broker_in_receipt;
use super::{Broker, BrokerTable, HEARTBEAT_TOPIC};

/// The bits of `sysFlag` that mark a part of a transaction.
const TRANSACTION: u32 = 0b1100;

/// The longest id of a half message that the proxy remembers. Clients make ids of 32 to 56 characters.
const MAX_UNIQUE_KEY_BYTES: usize = 256;

/// The largest body of a lock or unlock request: enough for about 15,000 queues.
const MAX_LOCK_BYTES: usize = 1 << 20;

/// Returns whether `code` is a request that producers or consumers make of one broker. Other requests are
/// refused, because an admin request could reopen a broker that Tandem has closed.
fn is_client_request(code: i32) -> bool {
    const EARLIEST_TIME: i32 = 32;
    let is_pop = matches!(code, code::POP..=200_055 | 200_151);
    is_pop
        || is_read(code)
        || matches!(code, code::SEND_BACK | code::END_TRANSACTION | EARLIEST_TIME)
}

/// Returns whether a slave can answer a request with this `code`.
pub fn is_read(code: i32) -> bool {
    use code::{
        COMMIT_OFFSET, LITE_PULL, MAX_OFFSET, MIN_OFFSET, PULL, QUERY_OFFSET, SEARCH_OFFSET,
    };
    matches!(
        code,
        PULL | LITE_PULL | QUERY_OFFSET | COMMIT_OFFSET | SEARCH_OFFSET | MAX_OFFSET | MIN_OFFSET
    )
}

/// The fields of a send that decide where it may go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SendRequest {
    /// The topic.
    pub topic: String,
    /// The queue id that the client chose.
    pub queue: u32,
    /// Whether it has a sharding key, which shows that its topic is ordered.
    pub has_sharding_key: bool,
    /// Whether any broker may take the send. A half message is tied to its broker if it has no `unique_key`.
    pub is_movable: bool,
    /// Whether it is a half message: the first part of a transaction.
    pub is_half: bool,
    /// The id that the client gave a half message.
    pub unique_key: Option<String>,
    /// Whether it is the reply to a request message. The broker confirms it only when the requester has it,
    /// so a late confirm says nothing about the broker.
    pub is_reply: bool,
    /// Whether the request has a signature, which would break if the queue id were changed.
    pub is_signed: bool,
}

/// Returns the names of the fields that hold a send's topic, queue id, flags and properties.
fn send_fields(request: &Command) -> [&'static str; 4] {
    if matches!(request.code, code::SEND | code::SEND_REPLY) {
        ["topic", "queueId", "sysFlag", "properties"]
    } else {
        ["b", "e", "f", "i"]
    }
}

impl SendRequest {
    fn parse(request: &Command) -> Option<Self> {
        let [topic, queue, flags, properties] =
            send_fields(request).map(|name| request.field(name));
        let property = |wanted: &str| {
            let mut all = properties?.split('\u{2}').filter_map(|one| one.split_once('\u{1}'));
            all.find(|(name, _)| *name == wanted).map(|(_, value)| value)
        };
        let is_half = flags?.parse::<i32>().ok()?.cast_unsigned() & TRANSACTION != 0
            || property("TRAN_MSG").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let unique_key = is_half.then(|| property("UNIQ_KEY")).flatten();
        let unique_key = unique_key.filter(|key| key.len() <= MAX_UNIQUE_KEY_BYTES);
        Some(Self {
            topic: topic?.to_owned(),
            // A negative queue id leaves the choice to the broker.
            queue: queue?.parse::<i32>().ok()?.try_into().unwrap_or_default(),
            has_sharding_key: property("__SHARDINGKEY").is_some(),
            is_movable: !is_half || unique_key.is_some(),
            is_half,
            is_reply: matches!(request.code, code::SEND_REPLY | code::SEND_REPLY_V2),
            unique_key: unique_key.map(str::to_owned),
            is_signed: request.is_signed(),
        })
    }

    /// Returns a copy of `request`, the send that this was read from, addressed to `queue`.
    pub(super) fn to_queue(&self, request: &Command, queue: u32) -> Command {
        if queue == self.queue {
            request.clone()
        } else {
            request.clone().with(send_fields(request)[1], queue)
        }
    }
}

/// Returns whether a send that gets this reply should be tried on another broker.
pub(super) fn is_retryable(answer: &Command) -> bool {
    [reply::ERROR, reply::BUSY, reply::UNAVAILABLE, reply::FORBIDDEN, reply::NO_TOPIC]
        .contains(&answer.code)
}

/// Adapts the `answer` to `request` before it goes to the client.
///
/// A Java 4.9 client takes any error from an offset query to mean that the group has no offset, and skips
/// to the end of the queue. So Java clients get a success without an `offset` field instead, which makes
/// them throw and ask again. Other clients get the error, because they might read a missing field as offset
/// 0.
pub fn reply_for_client(request: &Command, answer: Command) -> Command {
    let has_failed = [reply::ERROR, reply::BUSY, reply::UNAVAILABLE].contains(&answer.code);
    if has_failed && request.code == code::QUERY_OFFSET && request.is_from_java() {
        request.refuse(reply::OK, answer.remark.unwrap_or_default())
    } else {
        answer
    }
}

/// Returns the reply for a client whose `request` got no answer from `broker`.
pub fn reply_for_unanswered(request: &Command, broker: &Broker, cause: &impl Display) -> Command {
    request.refuse(
        reply::UNAVAILABLE,
        format!("{} of {} does not answer: {cause}", broker.name, broker.cluster),
    )
}

/// What to do with a request.
pub enum Dispatch<'a> {
    /// Reply with the route of this topic.
    Route(String),
    /// A send addressed to this broker. [`super::SendAttempts`] decides where it goes or, if its topic is
    /// ordered, [`super::OrderedQueue`].
    Send(&'a Broker, SendRequest),
    /// Forward it to this broker, which the request names, and to no other.
    Forward(&'a Broker),
    /// Forward it to every readable broker.
    Broadcast,
    /// Forward it to any one readable broker.
    AnyBroker,
    /// A consumer asks for its queues. Ask one readable broker of each cluster, and pass the answers to
    /// [`BrokerTable::merge_assignments`].
    EachCluster,
    /// A producer ends a transaction. Forward it to the broker that [`super::HalfMessages`] names.
    EndTransaction,
    /// Send this reply without asking a broker.
    Reply(Command),
    /// Send this reply after a delay, as a broker does for a pull that finds no message.
    DelayedReply(Command),
}

impl BrokerTable {
    /// Decides what to do with `request`. `at_port` is the broker whose own port it came to, if it came to one.
    pub fn dispatch(&self, request: &Command, at_port: Option<&str>) -> Dispatch<'_> {
        let is_send = matches!(
            request.code,
            code::SEND | code::SEND_V2 | code::SEND_BATCH | code::SEND_REPLY | code::SEND_REPLY_V2
        );
        let topic = request.field(if is_send { send_fields(request)[0] } else { "topic" });
        let refuse = |code: i32, remark: &str| Dispatch::Reply(request.refuse(code, remark));
        let alias = match request.code {
            // The end of a transaction may name the topic of half messages, or leave out a namespace.
            code if code != code::END_TRANSACTION && topic.is_some_and(|it| !self.serves(it)) => {
                return refuse(reply::NO_TOPIC, "this proxy's route serves another topic");
            }
            code::ROUTE => return Dispatch::Route(topic.unwrap_or_default().to_owned()),
            // Such a client sends these to each broker, and takes a check of a transaction to be from this one.
            code::HEARTBEAT | code::UNREGISTER if at_port.is_some() => None,
            code::HEARTBEAT | code::UNREGISTER => return Dispatch::Broadcast,
            code::CONSUMERS | code::CHECK_FILTER | code::TOPIC | code::GROUP => {
                return Dispatch::AnyBroker;
            }
            // RocketMQ's own proxy does not start unless it can create this topic.
            code::PUT_TOPIC if topic == Some(HEARTBEAT_TOPIC) => return Dispatch::Broadcast,
            code::ASSIGNMENT => return Dispatch::EachCluster,
            // The answer to a broker's check names that broker, and so goes the usual way.
            code::END_TRANSACTION if request.field("fromTransactionCheck") != Some("true") => {
                return Dispatch::EndTransaction;
            }
            code::LOCK | code::UNLOCK if request.body.len() > MAX_LOCK_BYTES => {
                return refuse(reply::ERROR, "a lock request may be at most 1 MiB");
            }
            // These requests name their broker in the body. The broker does not check that name, so the
            // alias can stay.
            code::LOCK | code::UNLOCK => tandem_remoting::json::read(&request.body)
                .ok()
                .and_then(|body| Some(body["mqSet"][0]["brokerName"].as_str()?.to_owned())),
            code if !is_send && !is_client_request(code) => {
                return refuse(
                    reply::UNSUPPORTED,
                    "Tandem's proxy serves only producers and consumers",
                );
            }
            _ => {
                let in_send = request.field("n").filter(|_| is_send);
                request.field("bname").or(in_send).or(broker_in_receipt(request)).map(str::to_owned)
            }
        };
        let Some(alias) = alias.as_deref().or(at_port) else {
            return refuse(
                reply::UNSUPPORTED,
                "Tandem's proxy needs each request to name its broker, as Java clients do from 4.9.5, unless it has --broker-ports",
            );
        };
        match self.named(alias) {
            None => refuse(reply::UNAVAILABLE, "no broker of this proxy's route has that name"),
            Some(broker) if is_send => SendRequest::parse(request).map_or_else(
                || refuse(reply::ERROR, "the send has no valid topic, queue id or flags"),
                |send| Dispatch::Send(broker, send),
            ),
            Some(broker) if broker.is_retired => reply_for_retired(request),
            Some(broker) => Dispatch::Forward(broker),
        }
    }
}

/// Answers a request for a retired broker locally.
///
/// It must not go to another broker. Offsets are stored by topic, group and queue id, without a broker
/// name, so that broker would apply a pull or a commit to its own queue and move its own offset.
fn reply_for_retired(request: &Command) -> Dispatch<'static> {
    Dispatch::Reply(match request.code {
        code::PULL | code::LITE_PULL => {
            let offset = request.field("queueOffset").unwrap_or("0");
            let empty = request.reply(reply::NO_MESSAGE).with("suggestWhichBrokerId", 0);
            return Dispatch::DelayedReply(
                ["nextBeginOffset", "minOffset", "maxOffset"]
                    .iter()
                    .fold(empty, |empty, name| empty.with(name, offset)),
            );
        }
        code::COMMIT_OFFSET | code::UNLOCK => request.reply(reply::OK),
        code::QUERY_OFFSET => request.reply(reply::NO_OFFSET),
        code::SEARCH_OFFSET | code::MAX_OFFSET | code::MIN_OFFSET => {
            request.reply(reply::OK).with("offset", 0)
        }
        code::LOCK => request.reply(reply::OK).with_body(r#"{"lockOKMQSet":[]}"#),
        _ => request.refuse(reply::ERROR, "that broker has been retired"),
    })
}

/// Rewrites a request from the broker `name` to a client, which knows that broker as `alias`.
pub fn request_for_client(mut request: Command, name: &str, alias: &str) -> Command {
    /// The body of this request lists queues with their broker's name.
    const RESET_OFFSETS: i32 = 220;
    if let Some(own) = request.fields.get_mut("bname") {
        alias.clone_into(own);
    }
    if request.code == RESET_OFFSETS {
        let [from, to] = [name, alias].map(|name| format!(r#""brokerName":"{name}""#));
        request.body = String::from_utf8_lossy(&request.body).replace(&from, &to).into();
    }
    request
}
