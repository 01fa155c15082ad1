//! The codes of requests, as in RocketMQ's `RequestCode`.

/// A message, with long field names.
pub const SEND: i32 = 10;
/// Messages from an offset on.
pub const PULL: i32 = 11;
/// A group's offset.
pub const QUERY_OFFSET: i32 = 14;
/// Sets a group's offset.
pub const COMMIT_OFFSET: i32 = 15;
/// Creates or changes a topic.
pub const PUT_TOPIC: i32 = 17;
/// Every topic.
pub const TOPICS: i32 = 21;
/// Changes a broker's settings, and its file.
pub const SET_CONFIG: i32 = 25;
/// Its settings.
pub const CONFIG: i32 = 26;
/// Its figures.
pub const RUNTIME: i32 = 28;
/// A queue's offset at a time.
pub const SEARCH_OFFSET: i32 = 29;
/// A queue's end.
pub const MAX_OFFSET: i32 = 30;
/// A queue's start.
pub const MIN_OFFSET: i32 = 31;
/// A client's groups and subscriptions.
pub const HEARTBEAT: i32 = 34;
/// A client leaves a group.
pub const UNREGISTER: i32 = 35;
/// A message is to be tried again.
pub const SEND_BACK: i32 = 36;
/// A commit or a rollback.
pub const END_TRANSACTION: i32 = 37;
/// A group's clients.
pub const CONSUMERS: i32 = 38;
/// Takes queues for ordered consuming.
pub const LOCK: i32 = 41;
/// Gives them up.
pub const UNLOCK: i32 = 42;
/// Every group's offsets.
pub const OFFSETS: i32 = 43;
/// How far each delay level has been delivered.
pub const DELAY_OFFSETS: i32 = 45;
/// Checks a subscription's expression.
pub const CHECK_FILTER: i32 = 46;
/// From a name server, a topic's queues.
pub const ROUTE: i32 = 105;
/// From a name server, every broker.
pub const CLUSTERS: i32 = 106;
/// Creates or changes a group.
pub const PUT_GROUP: i32 = 200;
/// Every group.
pub const GROUPS: i32 = 201;
/// The starts and ends of a topic's queues.
pub const TOPIC_OFFSETS: i32 = 202;
/// A message, with short field names.
pub const SEND_V2: i32 = 310;
/// Several, the same way.
pub const SEND_BATCH: i32 = 320;
/// A pull by a lite consumer.
pub const LITE_PULL: i32 = 361;

/// The codes of replies, as in `ResponseCode`.
pub mod reply {
    /// Done.
    pub const OK: i32 = 0;
    /// Any failure, and a send before the broker accepts any.
    pub const ERROR: i32 = 1;
    /// The store is busy.
    pub const BUSY: i32 = 2;
    /// The request is not known.
    pub const UNSUPPORTED: i32 = 3;
    /// The store takes no writes.
    pub const UNAVAILABLE: i32 = 14;
    /// A permission is lacking.
    pub const FORBIDDEN: i32 = 16;
    /// The topic is not known.
    pub const NO_TOPIC: i32 = 17;
    /// A pull is at the end of its queue.
    pub const NO_MESSAGE: i32 = 19;
    /// A pull has passed over messages that it does not want.
    pub const NO_MATCH: i32 = 20;
    /// A pull is outside its queue.
    pub const OFFSET_MOVED: i32 = 21;
    /// The group has no offset.
    pub const NO_OFFSET: i32 = 22;
}
