//! Keeps the other site out of the way of a client that connects, declares, publishes and closes, as PHP does.
//!
//! Such a client does the same on each connection. The first connection is served as usual, and tells the edge
//! which declarations every cluster has carried out. The edge gives those to the login's later sessions, which
//! start **short-lived**: they log in on a publishing upstream, repeat known declarations on that alone, and
//! connect to no fallback. A session that does anything else, or lasts, becomes an ordinary one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, exchange, queue};

use super::Action;
use crate::frame::encode_method;

/// How long a short-lived client stays, and how many messages it publishes, at most.
const LIFETIME: Duration = Duration::from_secs(5);
const MESSAGES: usize = 100;
/// How many declarations are known for one login, and how large each may be.
const DECLARATIONS: usize = 100;
const DECLARATION_BYTES: usize = 512;

/// Declarations that every cluster has carried out for one login.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KnownDeclarations(
    /// By the encoded method, the merged reply of all the clusters but the first.
    BTreeMap<Vec<u8>, Option<AMQPClass>>,
);

impl KnownDeclarations {
    /// Adds those of `other`, as far as there is room.
    pub fn extend(&mut self, other: Self) {
        let room = DECLARATIONS.saturating_sub(self.0.len());
        self.0.extend(other.0.into_iter().take(room));
    }
}

/// Whether `method` makes something that stays on a cluster when no client uses it there. A passive declaration
/// of a queue is never known, since it asks for the counts.
pub(super) fn can_be_known(method: &AMQPClass) -> bool {
    use {exchange::AMQPMethod as E, queue::AMQPMethod as Q};

    match method {
        AMQPClass::Queue(Q::Declare(it)) => {
            !(it.passive
                || it.exclusive
                || it.auto_delete
                || it.arguments.contains_key("x-expires"))
        }
        AMQPClass::Exchange(E::Declare(it)) => !it.auto_delete,
        AMQPClass::Queue(Q::Bind(_)) | AMQPClass::Exchange(E::Bind(_)) => true,
        _ => false,
    }
}

#[derive(Debug)]
pub(super) struct ShortLife {
    began: Duration,
    /// Set while the session is short-lived.
    known: Option<Arc<KnownDeclarations>>,
    /// Whether the session began as a short-lived one, and whether it has relied on a known declaration.
    was_expected: bool,
    has_relied: bool,
    /// What every cluster has carried out for this session. `None` once the client has shown itself to be of
    /// another kind.
    learned: Option<KnownDeclarations>,
    published: usize,
}

impl ShortLife {
    pub(super) fn new(known: Option<Arc<KnownDeclarations>>, now: Duration) -> Self {
        let (was_expected, learned) = (known.is_some(), Some(KnownDeclarations::default()));
        Self { began: now, known, was_expected, has_relied: false, learned, published: 0 }
    }

    pub(super) fn is_active(&self) -> bool {
        self.known.is_some()
    }

    /// Whether the session logged in on a publishing upstream, and has turned out not to need it.
    pub(super) fn was_mistaken(&self) -> bool {
        self.was_expected && !self.is_active() && self.published == 0
    }

    /// Makes the session an ordinary one. The edge may still learn from it.
    pub(super) fn end(&mut self) {
        self.known = None;
    }

    /// Makes the session an ordinary one, from which the edge learns nothing.
    pub(super) fn rule_out(&mut self) {
        (self.known, self.learned) = (None, None);
    }

    pub(super) fn handle_time(&mut self, now: Duration) {
        if now >= self.began + LIFETIME {
            self.rule_out();
        }
    }

    pub(super) fn count_publish(&mut self) {
        self.published += 1;
        if self.published > MESSAGES {
            self.rule_out();
        }
    }

    /// If `method` is known, returns what the other clusters last replied.
    pub(super) fn rely_on(&mut self, method: &AMQPClass) -> Option<Option<AMQPClass>> {
        let others = self.known.as_ref()?.0.get(&encode_method(method).ok()?)?.clone();
        self.has_relied = true;
        Some(others)
    }

    pub(super) fn learn(&mut self, method: &AMQPClass, others: Option<AMQPClass>) {
        if let Some(KnownDeclarations(learned)) = &mut self.learned
            && learned.len() < DECLARATIONS
            && let Ok(bytes) = encode_method(method)
            && bytes.len() <= DECLARATION_BYTES
        {
            learned.insert(bytes, others);
        }
    }

    /// Returns what the edge is to make of the session, now that it ends.
    pub(super) fn conclude(&mut self) -> Option<Action> {
        let learned = self.learned.take()?;
        match self.published {
            // A client that only declares may be reading the counts, or changing the topology.
            0 => self.has_relied.then_some(Action::ForgetDeclarations),
            _ if self.was_expected && learned.0.is_empty() => None,
            _ => Some(Action::RememberDeclarations(learned)),
        }
    }
}
