//! Who gave a command, when and why.

use super::time::Timestamp;

/// Who gave a command, when and why.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attribution {
    /// The name of the token that gave the command.
    pub by: String,
    /// When the command was given.
    pub at: Timestamp,
    /// The operator's note, or empty.
    pub note: String,
}

impl std::fmt::Display for Attribution {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "by {} at {}", self.by, self.at)?;
        if self.note.is_empty() { Ok(()) } else { write!(f, ": {}", self.note) }
    }
}
