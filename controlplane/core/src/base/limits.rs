//! The limits on what is stored. Each is a maximum unless its name ends in `_MIN`.
//! `docs/configuration.md` lists them for users.

use std::time::Duration;

/// The length of a name, in bytes.
pub const NAME_BYTES: usize = 255;
/// The length of a site's name, in bytes. It is short because it becomes part of folder and certificate
/// names.
pub const SITE_NAME_BYTES: usize = 48;
/// The length of a user name or vhost, in bytes. This is the limit of AMQP's short string.
pub const SHORT_TEXT_BYTES: usize = 255;
/// The length of a URL, a password, an operator's note or a message from a broker, in bytes.
pub const TEXT_BYTES: usize = 1024;
/// The size of one cluster's CA certificates, in bytes.
pub const CA_BYTES: usize = 256 * 1024;
/// The number of sites.
pub const SITES: usize = 16;
/// The number of clusters, and also of pairs.
pub const CLUSTERS: usize = 1_000;
/// The number of brokers in a RabbitMQ cluster.
pub const BROKERS: usize = 32;
/// The number of routes.
pub const ROUTES: usize = 250_000;
/// The number of pairs that one route is placed on.
pub const PAIRS_PER_ROUTE: usize = 16;
/// A route's weight on a pair.
pub const WEIGHT: u32 = 1_000_000;
/// The number of tokens.
pub const TOKENS: usize = 10_000;
/// The shortest `failback_after`.
pub const FAILBACK_MIN: Duration = Duration::from_millis(100);
/// The longest `failback_after`.
pub const FAILBACK_MAX: Duration = Duration::from_secs(7 * 24 * 3600);
/// The number of applied requests that are remembered, so that a retry is not applied twice.
pub const APPLIED_REQUESTS: usize = 100_000;
/// The number of events kept in the history.
pub const EVENTS: u64 = 50_000;
/// The number of changed objects in one `apply` that each get their own event, so that a large file
/// cannot push everything else out of the history.
pub const EVENTS_PER_APPLY: usize = 100;
/// The number of traffic moves that a node remembers while it has no quorum, to add to the history
/// later.
pub const UNRECORDED_EVENTS: usize = 1_000;
/// The number of problems reported for one fleet file.
pub const PROBLEMS: usize = 100;
/// The number of drills that run at the same time.
pub const DRILLS: usize = 16;
/// The longest `max_gap` or `hold` of a drill.
pub const DRILL_TIME: Duration = Duration::from_secs(600);
/// The shortest time between scheduled drills.
pub const DRILL_EVERY_MIN: Duration = Duration::from_secs(1);
/// The longest time between scheduled drills.
pub const DRILL_EVERY_MAX: Duration = Duration::from_secs(366 * 24 * 3600);
/// The number of blackout windows of one pair.
pub const BLACKOUTS: usize = 100;
/// The number of vhosts on one pair. The topology of a pair with more is not checked.
pub const VHOSTS: usize = 1_000;
/// The number of exchanges that Tandem links on one pair.
pub const LINKED_EXCHANGES: usize = 10_000;
/// The total number of exchanges, queues, bindings and policies that one pair declares.
pub const DECLARED: usize = 50_000;
/// The size of the settings of one declared exchange, queue, binding or policy, in bytes.
pub const SETTINGS_BYTES: usize = 16 * 1024;
/// The largest `link_backlog`.
pub const LINK_BACKLOG: u64 = 1_000_000_000;
/// The number of resets that are kept for edges that have not received them yet.
pub const RESETS: usize = 100;
/// The number of applications.
pub const APPLICATIONS: usize = 100_000;
/// The number of topics that one application has access to.
pub const GRANTS: usize = 256;
/// The number of revoked tokens and secret keys that are remembered, so that restoring a backup does
/// not make them valid again.
pub const REVOKED: usize = 100_000;
/// The number of secrets of one key that are valid at the same time.
pub const SECRETS: usize = 4;
/// The longest time for which an old secret stays valid after a new one is issued.
pub const OVERLAP: Duration = Duration::from_secs(90 * 24 * 3600);
/// The shortest lifetime of a token or a key.
pub const LIFETIME_MIN: Duration = Duration::from_secs(1);
/// The longest lifetime of a token or a key that expires.
pub const LIFETIME_MAX: Duration = Duration::from_secs(3_660 * 24 * 3600);
/// The number of sessions of one person. A further one ends the oldest.
pub const SESSIONS: usize = 20;
/// The size of a cluster's password, which may be an OAuth 2 token.
pub const PASSWORD_BYTES: usize = 16 * 1024;
/// The number of access requests that are stored, whether pending or decided.
pub const REQUESTS: usize = 10_000;
/// The number of producers, and the number of consumers, in one access request.
pub const REQUEST_APPLICATIONS: usize = 100;
/// The number of applications that one token covers.
pub const TOKEN_APPLICATIONS: usize = 1_000;
/// The messages per second in an access request or a rate limit.
pub const RATE: u64 = 100_000_000;
/// The number of queues of one topic.
pub const TOPIC_QUEUES: usize = 100;
/// The number of bindings of one topic.
pub const TOPIC_BINDINGS: usize = 500;

/// The number of name servers of a RocketMQ cluster.
pub const NAME_SERVERS: usize = 16;
/// The number of brokers of a RocketMQ cluster, including retired ones.
pub const ROCKETMQ_BROKERS: usize = 256;
/// The number of topics that a fleet file declares ordered for one pair.
pub const ORDERED_TOPICS: usize = 10_000;
/// The longest `route_refresh`.
pub const ROUTE_REFRESH_MAX: Duration = Duration::from_secs(3600);
/// The number of waivers in one drain, and the number of topics named for a new broker.
pub const WAIVERS: usize = 10_000;
/// How far in the future the deadline of a drain may be.
pub const DRAIN_DEADLINE: Duration = Duration::from_secs(366 * 24 * 3600);
/// The number of `protect` rules of one pair.
pub const PROTECT_RULES: usize = 100;
/// The number of protected queues on one pair.
pub const PROTECTED_QUEUES: usize = 1_000;
/// The number of exchanges that lead to one protected queue.
pub const PROTECTED_EXCHANGES: usize = 100;
/// The number of copies of one protected queue.
pub const COPIES: u64 = 2_000_000;
/// The smallest `max_bytes` of a protected queue's copies.
pub const COPY_BYTES_MIN: u64 = 1 << 10;
/// The largest `max_bytes` of a protected queue's copies.
pub const COPY_BYTES: u64 = 1 << 40;
/// The shortest `recover_after`.
pub const RECOVER_AFTER_MIN: Duration = Duration::from_secs(1);
/// The longest `recover_after`.
pub const RECOVER_AFTER_MAX: Duration = Duration::from_secs(7 * 24 * 3600);
