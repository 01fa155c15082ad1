//! The limits on what is stored. `docs/configuration.md` lists them for users.

use std::time::Duration;

/// Bytes in a name.
pub const NAME_BYTES: usize = 255;
/// Bytes in a site's name, which is part of its nodes' folder and certificate names.
pub const SITE_NAME_BYTES: usize = 48;
/// Bytes in a user name or vhost: AMQP's short string.
pub const SHORT_TEXT_BYTES: usize = 255;
/// Bytes in a URL, a password, an operator's note or what a broker said.
pub const TEXT_BYTES: usize = 1024;
/// Bytes of CA certificates for one cluster.
pub const CA_BYTES: usize = 256 * 1024;
/// Sites.
pub const SITES: usize = 16;
/// Clusters, and so pairs.
pub const CLUSTERS: usize = 1_000;
/// Brokers in a cluster.
pub const BROKERS: usize = 32;
/// Routes.
pub const ROUTES: usize = 250_000;
/// Pairs that one route is placed on.
pub const PAIRS_PER_ROUTE: usize = 16;
/// A route's weight on a pair.
pub const WEIGHT: u32 = 1_000_000;
/// Tokens.
pub const TOKENS: usize = 10_000;
/// The shortest `failback_after`.
pub const FAILBACK_MIN: Duration = Duration::from_millis(100);
/// The longest `failback_after`.
pub const FAILBACK_MAX: Duration = Duration::from_secs(7 * 24 * 3600);
/// Changes remembered so that a retry is applied once.
pub const RECEIPTS: usize = 100_000;
/// Events kept in the history.
pub const EVENTS: u64 = 50_000;
/// Objects of one `apply` that get an event each, so that a large file cannot flush the history.
pub const EVENTS_PER_APPLY: usize = 100;
/// Moves that a node remembers for the history while it has no quorum.
pub const UNRECORDED_EVENTS: usize = 1_000;
/// Problems reported for one fleet.
pub const PROBLEMS: usize = 100;
/// Drills at once.
pub const DRILLS: usize = 16;
/// A drill's `max_gap` and `hold`.
pub const DRILL_TIME: Duration = Duration::from_secs(600);
/// The shortest time between scheduled drills.
pub const DRILL_EVERY_MIN: Duration = Duration::from_secs(1);
/// The longest.
pub const DRILL_EVERY_MAX: Duration = Duration::from_secs(366 * 24 * 3600);
/// A pair's blackout windows.
pub const BLACKOUTS: usize = 100;
/// Vhosts on one pair, if it is to be checked.
pub const VHOSTS: usize = 1_000;
/// The exchanges that Tandem links on one pair.
pub const LINKED_EXCHANGES: usize = 10_000;
/// Exchanges, queues, bindings and policies that one pair declares.
pub const DECLARED: usize = 50_000;
/// Bytes in the settings of one of those.
pub const SETTINGS_BYTES: usize = 16 * 1024;
/// The largest `link_backlog`.
pub const LINK_BACKLOG: u64 = 1_000_000_000;
/// The resets that are kept for edges which are out of touch.
pub const RESETS: usize = 100;
/// Applications.
pub const APPLICATIONS: usize = 100_000;
/// The topics of one application.
pub const GRANTS: usize = 256;
/// The ended tokens and secret keys that are remembered, so that no restore brings them back.
pub const REVOKED: usize = 100_000;
/// The secrets of one key that work at once.
pub const SECRETS: usize = 4;
/// The longest that an old secret works beside a new one.
pub const OVERLAP: Duration = Duration::from_secs(90 * 24 * 3600);
/// Requests that wait or are remembered.
pub const REQUESTS: usize = 10_000;
/// The producers, and the consumers, in one request.
pub const REQUEST_APPLICATIONS: usize = 100;
/// The applications that one token covers.
pub const TOKEN_APPLICATIONS: usize = 1_000;
/// Messages a second, in a request or a limit.
pub const RATE: u64 = 100_000_000;
/// The queues of a topic.
pub const TOPIC_QUEUES: usize = 100;
/// Its bindings.
pub const TOPIC_BINDINGS: usize = 500;

/// A RocketMQ cluster's name servers.
pub const NAME_SERVERS: usize = 16;
/// Its brokers, with those that are retired.
pub const ROCKETMQ_BROKERS: usize = 256;
/// The longest `route_refresh`.
pub const ROUTE_REFRESH_MAX: Duration = Duration::from_secs(3600);
/// The waivers of one drain, and the topics that are named for a new broker.
pub const WAIVERS: usize = 10_000;
/// The furthest deadline of a drain.
pub const DRAIN_DEADLINE: Duration = Duration::from_secs(366 * 24 * 3600);
