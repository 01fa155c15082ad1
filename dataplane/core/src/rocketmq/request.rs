//! What a request is for.

use tandem_remoting::Command;
use tandem_remoting::code::{self, reply};

use super::{Atlas, Broker};

/// The bits of `sysFlag` that mark a part of a transaction.
const TRANSACTION: u32 = 0b1100;

/// About 15,000 queues.
const LOCK_BYTES: usize = 1 << 20;

/// Whether producers or consumers make that request of one broker. Others could lift its fence.
fn is_clients(code: i32) -> bool {
    const EARLIEST_TIME: i32 = 32;
    let is_pop = matches!(code, 200_050..=200_055 | 200_151);
    is_pop
        || is_read(code)
        || matches!(code, code::SEND_BACK | code::END_TRANSACTION | EARLIEST_TIME)
}

/// Whether a slave can stand in for that request.
pub fn is_read(code: i32) -> bool {
    use code::{
        COMMIT_OFFSET, LITE_PULL, MAX_OFFSET, MIN_OFFSET, PULL, QUERY_OFFSET, SEARCH_OFFSET,
    };
    matches!(
        code,
        PULL | LITE_PULL | QUERY_OFFSET | COMMIT_OFFSET | SEARCH_OFFSET | MAX_OFFSET | MIN_OFFSET
    )
}

/// What matters of a send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sending {
    /// Its topic.
    pub topic: String,
    /// Its queue.
    pub queue: u32,
    /// Whether any broker will do: it is of no transaction, and has no key to be ordered by.
    pub is_plain: bool,
    /// Whether its queue cannot be changed.
    pub is_signed: bool,
}

/// The fields for a send's topic, queue, flags and properties.
fn send_fields(request: &Command) -> [&'static str; 4] {
    if request.code == code::SEND {
        ["topic", "queueId", "sysFlag", "properties"]
    } else {
        ["b", "e", "f", "i"]
    }
}

impl Sending {
    fn of(request: &Command) -> Option<Self> {
        let [topic, queue, flags, properties] =
            send_fields(request).map(|name| request.field(name));
        let mut properties =
            properties.unwrap_or_default().split('\u{2}').filter_map(|one| one.split_once('\u{1}'));
        let is_bound = properties.any(|(name, value)| {
            name == "__SHARDINGKEY" || name == "TRAN_MSG" && value.eq_ignore_ascii_case("true")
        });
        Some(Self {
            topic: topic?.to_owned(),
            // Below zero, the broker picks one.
            queue: queue?.parse::<i32>().ok()?.try_into().unwrap_or_default(),
            is_plain: !is_bound && flags?.parse::<i32>().ok()?.cast_unsigned() & TRANSACTION == 0,
            is_signed: request.is_signed(),
        })
    }

    /// The `request` that this was read from, for that queue.
    pub fn to_queue(&self, request: &Command, queue: u32) -> Command {
        if queue == self.queue {
            request.clone()
        } else {
            request.clone().with(send_fields(request)[1], queue)
        }
    }
}

/// Whether a send that gets this reply is worth trying on another broker.
pub fn is_refusal(answer: &Command) -> bool {
    [reply::ERROR, reply::BUSY, reply::UNAVAILABLE, reply::FORBIDDEN, reply::NO_TOPIC]
        .contains(&answer.code)
}

/// The `answer` to `request`, as its client is to get it.
///
/// Java clients of 4.9 take any error from a query of an offset to mean that the group has none, and skip
/// to the queue's end. A success that lacks its `offset` makes every Java client throw, and ask again.
/// A client in another language might read that as offset 0.
pub fn reply_for_client(request: &Command, answer: Command) -> Command {
    let has_failed = [reply::ERROR, reply::BUSY, reply::UNAVAILABLE].contains(&answer.code);
    if has_failed && request.code == code::QUERY_OFFSET && request.is_from_java() {
        request.refuse(reply::OK, answer.remark.unwrap_or_default())
    } else {
        answer
    }
}

/// What to do with a request.
pub enum Errand<'a> {
    /// Give the route of that topic.
    Route(String),
    /// Pass it to a broker that takes writes. It names this one.
    Send(&'a Broker, Sending),
    /// Pass it to that broker, which it names, and to no other.
    Pass(&'a Broker),
    /// Pass it to every broker.
    Announce,
    /// Pass it to any one.
    Ask,
    /// Give this answer.
    Answer(Command),
    /// The same after a while, as to a pull that finds nothing.
    Hold(Command),
}

impl Atlas {
    /// What to do with `request`.
    pub fn errand(&self, request: &Command) -> Errand<'_> {
        let is_send = matches!(request.code, code::SEND | code::SEND_V2 | code::SEND_BATCH);
        let topic = request.field(if is_send { send_fields(request)[0] } else { "topic" });
        let refuse = |code: i32, remark: &str| Errand::Answer(request.refuse(code, remark));
        let alias = match request.code {
            _ if topic.is_some_and(|topic| !self.serves(topic)) => {
                return refuse(reply::NO_TOPIC, "this proxy's route is another topic");
            }
            code::ROUTE => return Errand::Route(topic.unwrap_or_default().to_owned()),
            code::HEARTBEAT | code::UNREGISTER => return Errand::Announce,
            code::CONSUMERS | code::CHECK_FILTER => return Errand::Ask,
            code::LOCK | code::UNLOCK if request.body.len() > LOCK_BYTES => {
                return refuse(reply::ERROR, "a lock may have 1 MiB");
            }
            // A broker takes the names in these as they are.
            code::LOCK | code::UNLOCK => tandem_remoting::json::read(&request.body)
                .ok()
                .and_then(|body| Some(body["mqSet"][0]["brokerName"].as_str()?.to_owned())),
            code if !is_send && !is_clients(code) => {
                return refuse(
                    reply::UNSUPPORTED,
                    "Tandem's proxy serves producers and consumers alone",
                );
            }
            _ => {
                request.field("bname").or(request.field("n").filter(|_| is_send)).map(str::to_owned)
            }
        };
        let Some(alias) = alias else {
            return refuse(
                reply::UNSUPPORTED,
                "Tandem's proxy takes only what names a broker, as Java clients do from 4.9.5",
            );
        };
        match self.brokers.get(&alias) {
            None => refuse(reply::UNAVAILABLE, "no broker of this proxy's route has that name"),
            Some(broker) if is_send => Sending::of(request).map_or_else(
                || refuse(reply::ERROR, "the send lacks a field"),
                |send| Errand::Send(broker, send),
            ),
            Some(broker) if broker.is_retired => for_retired(request),
            Some(broker) => Errand::Pass(broker),
        }
    }
}

/// An offset is stored by topic, group and queue, with no broker's name. On another broker, a pull
/// or a commit would be taken as one for that broker's own queue, and move its offset.
fn for_retired(request: &Command) -> Errand<'static> {
    Errand::Answer(match request.code {
        code::PULL | code::LITE_PULL => {
            let offset = request.field("queueOffset").unwrap_or("0");
            let empty = request.reply(reply::NO_MESSAGE).with("suggestWhichBrokerId", 0);
            return Errand::Hold(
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

/// What the broker `name` asks of a client, which knows it as `alias`.
pub fn for_client(mut request: Command, name: &str, alias: &str) -> Command {
    /// It has new offsets for queues, each named with its broker.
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
