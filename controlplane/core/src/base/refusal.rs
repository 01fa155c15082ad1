//! The error that a command gets when it is not applied.

use std::fmt;

use super::time::Revision;

/// The reason why a command was refused. A refused command changes nothing.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// The command contains mistakes.
    #[error("{}", join_problems(.0))]
    Invalid(Vec<Problem>),
    /// The command would undo a later change.
    #[error("{}", join_problems(.0))]
    Conflict(Vec<Problem>),
    /// The command names something that does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The command would create something that already exists.
    #[error("{0}")]
    Exists(String),
    /// The command would do harm in the current state.
    #[error("{0}")]
    Unsafe(String),
    /// The state is no longer at the revision that the command was based on.
    #[error("the change was based on revision {expected}, but the revision is now {actual}")]
    Stale {
        /// The revision that the caller gave.
        expected: Revision,
        /// The current revision.
        actual: Revision,
    },
}

impl Refusal {
    pub(crate) fn missing(kind: &str, name: impl std::fmt::Display) -> Self {
        Self::NotFound(format!("no {kind} is named {:?}", name.to_string()))
    }

    /// Returns a refusal for a single mistake in `field`.
    pub fn invalid(field: &str, message: impl Into<String>) -> Self {
        Self::Invalid(vec![Problem::new(field, message)])
    }
}

fn join_problems(problems: &[Problem]) -> String {
    let lines: Vec<String> = problems.iter().map(Problem::to_string).collect();
    lines.join("; ")
}

/// A mistake or a warning, with the field that it is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The field's path in the fleet file, such as `cluster[0].brokers[1].amqp`. It is empty if the
    /// problem is not about one field.
    pub field: String,
    /// What is wrong.
    pub message: String,
}

impl Problem {
    /// Creates a problem about `field`.
    pub fn new(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self { field: field.into(), message: message.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.field.is_empty() {
            write!(f, "{}: ", self.field)?;
        }
        f.write_str(&self.message)
    }
}
