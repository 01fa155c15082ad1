//! Request codes, as in RocketMQ's `RequestCode`.

/// Sends a message, with long field names.
pub const SEND: i32 = 10;
/// Pulls messages from an offset on.
pub const PULL: i32 = 11;
/// Gets a group's offset.
pub const QUERY_OFFSET: i32 = 14;
/// Sets a group's offset.
pub const COMMIT_OFFSET: i32 = 15;
/// Creates or changes a topic.
pub const PUT_TOPIC: i32 = 17;
/// Lists every topic.
pub const TOPICS: i32 = 21;
/// Changes a broker's settings, in memory and in its configuration file.
pub const SET_CONFIG: i32 = 25;
/// Gets a broker's settings.
pub const CONFIG: i32 = 26;
/// Gets a broker's runtime statistics.
pub const RUNTIME: i32 = 28;
/// Gets a queue's offset at a given time.
pub const SEARCH_OFFSET: i32 = 29;
/// Gets the offset at which a queue ends.
pub const MAX_OFFSET: i32 = 30;
/// Gets the offset at which a queue starts.
pub const MIN_OFFSET: i32 = 31;
/// Registers a client's groups and subscriptions.
pub const HEARTBEAT: i32 = 34;
/// Removes a client from a group.
pub const UNREGISTER: i32 = 35;
/// Hands a message back, to be delivered again.
pub const SEND_BACK: i32 = 36;
/// Commits or rolls back a transaction.
pub const END_TRANSACTION: i32 = 37;
/// Lists a group's clients.
pub const CONSUMERS: i32 = 38;
/// Locks queues for ordered consuming.
pub const LOCK: i32 = 41;
/// Releases locked queues.
pub const UNLOCK: i32 = 42;
/// Gets every group's offsets.
pub const OFFSETS: i32 = 43;
/// Gets how far each delay level has been delivered.
pub const DELAY_OFFSETS: i32 = 45;
/// Checks a subscription's expression.
pub const CHECK_FILTER: i32 = 46;
/// Gets a topic's queues from a name server.
pub const ROUTE: i32 = 105;
/// Gets every broker from a name server.
pub const CLUSTERS: i32 = 106;
/// Creates or changes a group.
pub const PUT_GROUP: i32 = 200;
/// Lists every group.
pub const GROUPS: i32 = 201;
/// Gets the first and last offsets of a topic's queues.
pub const TOPIC_OFFSETS: i32 = 202;
/// Lists a group's clients, and its subscriptions.
pub const CONSUMER_CONNECTIONS: i32 = 203;
/// Has a broker ask one consumer for its settings and its progress.
pub const CONSUMER_INFO: i32 = 307;
/// Sends a message, with short field names.
pub const SEND_V2: i32 = 310;
/// Sends several messages, with short field names.
pub const SEND_BATCH: i32 = 320;
/// Sends the reply to a request message, with long field names.
pub const SEND_REPLY: i32 = 324;
/// Sends the reply to a request message, with short field names.
pub const SEND_REPLY_V2: i32 = 325;
/// Lists the clients of every producer group.
pub const PRODUCERS: i32 = 328;
/// Gets one topic's settings.
pub const TOPIC: i32 = 351;
/// Gets one group's settings.
pub const GROUP: i32 = 352;
/// Pulls messages for a lite consumer.
pub const LITE_PULL: i32 = 361;
/// Gets the queues that a consumer should read, and whether to pull or to pop each.
pub const ASSIGNMENT: i32 = 400;
/// Creates a user.
pub const CREATE_USER: i32 = 3_001;
/// Lists every user, with its password.
pub const USERS: i32 = 3_005;
/// Creates a subject's ACL, or adds rules to it.
pub const CREATE_ACL: i32 = 3_006;
/// Lists every ACL.
pub const ACLS: i32 = 3_010;
/// Takes messages, which stay invisible to other consumers until they are acknowledged or a time has passed.
pub const POP: i32 = 200_050;
/// Acknowledges a popped message.
pub const ACK: i32 = 200_051;
/// Changes how long a popped message stays invisible.
pub const CHANGE_INVISIBLE_TIME: i32 = 200_053;

/// Reply codes, as in RocketMQ's `ResponseCode`.
pub mod reply {
    /// The request succeeded.
    pub const OK: i32 = 0;
    /// A general failure. It is also the reply to a send before `startAcceptSendRequestTimeStamp`.
    pub const ERROR: i32 = 1;
    /// The store is busy.
    pub const BUSY: i32 = 2;
    /// The request code is not known.
    pub const UNSUPPORTED: i32 = 3;
    /// The message is stored on the master, but not yet on its disk or on a slave.
    pub const PARTLY_STORED: [i32; 3] = [10, 11, 12];
    /// The store accepts no writes.
    pub const UNAVAILABLE: i32 = 14;
    /// The request is not permitted.
    pub const FORBIDDEN: i32 = 16;
    /// The topic is not known.
    pub const NO_TOPIC: i32 = 17;
    /// A pull is at the end of its queue.
    pub const NO_MESSAGE: i32 = 19;
    /// A pull skipped messages that do not match its subscription.
    pub const NO_MATCH: i32 = 20;
    /// A pull's offset is outside its queue.
    pub const OFFSET_MOVED: i32 = 21;
    /// The group has no offset.
    pub const NO_OFFSET: i32 = 22;
    /// No client of the group is connected.
    pub const NO_CONSUMER: i32 = 206;
}
