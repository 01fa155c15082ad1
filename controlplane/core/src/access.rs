//! Who may do what.

use crate::names::{AppName, TokenName};
use crate::state::Order;
use crate::words::words;

words! {
    /// What a token is for.
    Role {
        /// Everything.
        Admin = "admin",
        /// Reads, and gives orders: switch, maintenance, freeze, approve, limit, move.
        Operator = "operator",
        /// Reads.
        Viewer = "viewer",
        /// Follows directions and reports.
        Edge = "edge",
        /// Asks for access, and looks after the keys, for the applications that it covers.
        Requester = "requester",
    }
}

/// What a call needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    /// Resolve and watch directions.
    Follow,
    /// Send an edge's report.
    Report,
    /// Read the fleet, its status and its history.
    Read,
    /// List applications, with their requests, keys and usage.
    Review,
    /// Create an application, ask for access, and issue or revoke keys.
    Request,
    /// Give orders.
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
            Self::Edge => matches!(right, Right::Follow | Right::Report),
        }
    }
}

/// The SHA-256 of a token's secret, which is all that is stored of it.
pub type TokenHash = [u8; 32];

/// A token to create.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenSpec {
    /// Recorded as the actor of each change made with it.
    pub name: TokenName,
    /// What it may do.
    pub role: Role,
    /// What it is recognised by.
    pub hash: TokenHash,
    /// The applications that a requester may act for.
    pub applications: Vec<AppName>,
}

impl TokenSpec {
    /// Whether its rights reach that application.
    pub fn covers(&self, application: &AppName) -> bool {
        self.role != Role::Requester || self.applications.contains(application)
    }
}

/// A token in force.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// Its name, role and hash.
    pub spec: TokenSpec,
    /// Who created it, and when.
    pub created: Order,
    /// How often it has signed out of the console. Each time ends all its sessions.
    pub sign_outs: u64,
}
