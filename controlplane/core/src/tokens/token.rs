//! Tokens, their roles, and the rights of each role.

use std::time::Duration;

use crate::base::{AppName, Attribution, Timestamp, TokenName};

/// The name of a session's token is this, followed by the person's name.
pub const SESSION_PREFIX: &str = "sso:";
/// A token's last use is stored this often at most.
const LAST_USE_PRECISION: Duration = Duration::from_secs(3600);

/// The role of a token, which decides its rights.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// May do everything.
    Admin,
    /// May read, and give operators' commands: switch, maintenance, freeze, approve, limit and move.
    Operator,
    /// May only read.
    Viewer,
    /// May follow directions and send reports, as an SDK or a proxy does.
    Edge,
    /// May request access and manage keys, for the applications that the token covers.
    Requester,
}

/// A permission that an API call requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    /// Resolve and watch directions.
    Follow,
    /// Send an edge's report.
    Report,
    /// Act as a RocketMQ proxy. An application's key may not, or anyone could have clients sent to an address of theirs.
    Proxy,
    /// Read the fleet, its status and its history.
    Read,
    /// List applications, with their requests, keys and usage.
    Review,
    /// Create an application, ask for access, and issue or revoke keys.
    Request,
    /// Give operators' commands, such as switch or freeze.
    Operate,
    /// Change the fleet and the tokens.
    Administer,
}

impl Role {
    /// Whether this role has `right`.
    pub fn has(self, right: Right) -> bool {
        match self {
            Self::Admin => true,
            Self::Operator => right != Right::Administer,
            Self::Viewer => matches!(right, Right::Follow | Right::Read | Right::Review),
            Self::Requester => matches!(right, Right::Request | Right::Review),
            Self::Edge => matches!(right, Right::Follow | Right::Report | Right::Proxy),
        }
    }
}

/// The SHA-256 hash of a token's secret. The secret itself is never stored.
pub type TokenHash = [u8; 32];

/// A token to create.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenSpec {
    /// The token's name, which is recorded as the author of each change made with it.
    pub name: TokenName,
    /// The role that decides what the token may do.
    pub role: Role,
    /// The hash by which the token is recognised.
    pub hash: TokenHash,
    /// The applications that a requester may act for.
    pub applications: Vec<AppName>,
    /// How long the token works, if not for ever.
    pub lifetime: Option<Duration>,
    /// Whether single sign-on has made it. The sessions of one person share a name.
    pub is_session: bool,
}

impl TokenSpec {
    /// Returns a token that never expires, and covers no application.
    pub fn new(name: TokenName, role: Role, hash: TokenHash) -> Self {
        Self { name, role, hash, applications: Vec::new(), lifetime: None, is_session: false }
    }

    /// Only such a token lets an admin in once the others have expired and the identity provider is down.
    pub(super) fn is_lasting_admin(&self) -> bool {
        self.role == Role::Admin && self.lifetime.is_none()
    }

    /// Whether the token's rights apply to `application`.
    pub fn covers(&self, application: &AppName) -> bool {
        self.role != Role::Requester || self.applications.contains(application)
    }
}

/// A token that has not been revoked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// The token's name, role and hash.
    pub spec: TokenSpec,
    /// Who created the token, and when.
    pub created: Attribution,
    /// How many times the token has signed out of the console. Each sign-out ends all of its sessions.
    pub sign_outs: u64,
    /// When a node last accepted the token, to within an hour.
    pub last_used: Option<Timestamp>,
}

impl Token {
    /// Returns when the token expires, if it does.
    pub fn expires_at(&self) -> Option<Timestamp> {
        self.spec.lifetime.map(|lifetime| self.created.at.plus(lifetime))
    }

    /// Whether the token has expired by time `at`.
    pub fn has_expired(&self, at: Timestamp) -> bool {
        self.expires_at().is_some_and(|end| at >= end)
    }

    /// Whether a use at time `at` should be stored.
    pub fn should_record_use(&self, at: Timestamp) -> bool {
        self.last_used.is_none_or(|used| at.since(used) >= LAST_USE_PRECISION)
    }
}

crate::base::impl_from_word!(Role);
