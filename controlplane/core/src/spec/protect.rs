//! What a fleet file says about a pair's protected queues.

use std::fmt;
use std::time::Duration;

use fancy_regex::Regex;

use super::problems::Problems;
use super::types::{Failback, Federation, PairSpec, Sync};
use crate::base::{check_length, check_text, limits};

/// How many bytes of copies a queue may have, unless its rule says otherwise.
pub const DEFAULT_COPY_BYTES: u64 = 1 << 30;
/// The longest vhost whose copy vhost still has a name that AMQP can carry.
const VHOST_BYTES: usize = limits::SHORT_TEXT_BYTES - tandem_names::COPY_VHOST_PREFIX.len();

/// How a message's confirm depends on its copy. The variants are ordered from weakest to strongest.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CopyMode {
    /// The confirm does not wait for the copy.
    Async,
    /// The confirm waits for the copy, unless none can be made.
    #[default]
    Sync,
    /// The confirm waits until a copy can be made.
    Strict,
}

crate::base::impl_from_word!(CopyMode);

/// Names some queues to protect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProtectRule {
    /// A regular expression, which may match any part of a queue's name.
    pub queues: String,
    /// The queues' vhost.
    pub vhost: String,
    /// When a message is confirmed.
    pub copy: CopyMode,
    /// How many bytes of copies each queue may have.
    pub max_bytes: u64,
}

impl fmt::Display for ProtectRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { queues, vhost, copy, max_bytes } = self;
        write!(f, "{queues:?} in {vhost:?} ({copy}, {max_bytes} bytes)")
    }
}

/// A pair's rules, with their patterns compiled.
pub(crate) struct ProtectRules<'a>(Vec<(&'a ProtectRule, Regex)>);

impl<'a> ProtectRules<'a> {
    pub(crate) fn of(pair: &'a PairSpec) -> Self {
        Self(
            pair.protect.iter().filter_map(|it| Some((it, Regex::new(&it.queues).ok()?))).collect(),
        )
    }

    /// Returns the first rule that matches the queue.
    pub(crate) fn find(&self, vhost: &str, queue: &str) -> Option<&'a ProtectRule> {
        let mut own = self.0.iter().filter(|(rule, _)| rule.vhost == vhost);
        // A pattern that takes too long to run is taken to match, which is the safer mistake.
        own.find(|(_, pattern)| pattern.is_match(queue).unwrap_or(true)).map(|(rule, _)| *rule)
    }
}

/// How long a cluster must be down before its protected queues are recovered. With `None`, only an operator starts that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecoverAfter(pub Option<Duration>);

impl Default for RecoverAfter {
    fn default() -> Self {
        Self(Some(Duration::from_secs(60)))
    }
}

impl fmt::Display for RecoverAfter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Failback::Never, Failback::After).fmt(f)
    }
}

impl std::str::FromStr for RecoverAfter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.parse()? {
            Failback::After(period) => Self(Some(period)),
            Failback::Never => Self(None),
        })
    }
}

pub(super) fn check_protection(spec: &PairSpec, at: &str, problems: &mut Problems) {
    let (min, max) = (limits::RECOVER_AFTER_MIN, limits::RECOVER_AFTER_MAX);
    if spec.recover_after.0.is_some_and(|period| !(min..=max).contains(&period)) {
        let [min, max] = [min, max].map(Failback::After);
        problems.add(at, "recover_after", format!(r#"must be from {min} to {max}, or "never""#));
    }
    problems.check_count(at, "protect", spec.protect.len(), limits::PROTECT_RULES);
    for (is_wrong, why) in [
        (spec.clusters.len() == 1, "needs a pair of two clusters"),
        (
            spec.sync != Sync::Full,
            r#"needs sync = "full", since Tandem must make the queues for the copies"#,
        ),
        (
            spec.federation == Federation::Exchange,
            "does not go with exchange federation, which gives each site its own copy of a message",
        ),
    ] {
        if is_wrong && !spec.protect.is_empty() {
            problems.add(at, "protect", why);
        }
    }
    for (i, rule) in spec.protect.iter().take(limits::PROTECT_RULES).enumerate() {
        let at = format!("{at}.protect[{i}]");
        let pattern = check_text(&rule.queues, limits::TEXT_BYTES).and_then(|()| {
            Regex::new(&rule.queues)
                .map_err(|error| format!("must be a regular expression: {error}"))
        });
        problems.add_if_err(&at, "queues", pattern);
        problems.add_if_err(&at, "vhost", check_length(&rule.vhost, VHOST_BYTES));
        problems.add_if_err(&at, "vhost", check_text(&rule.vhost, limits::TEXT_BYTES));
        if tandem_names::is_own_vhost(&rule.vhost) {
            problems.add(&at, "vhost", "is Tandem's own");
        }
        let (min, max) = (limits::COPY_BYTES_MIN, limits::COPY_BYTES);
        if !(min..=max).contains(&rule.max_bytes) {
            problems.add(&at, "max_bytes", format!("must be from {min} to {max}"));
        }
    }
}
