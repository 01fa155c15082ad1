//! The flags and value parsers that many commands share.

use clap::builder::NonEmptyStringValueParser;
use tandem_proto::v1::ChangeOptions;

use crate::random::random_id;

/// The flags of every command that changes the control plane's state.
#[derive(clap::Args)]
pub(crate) struct ChangeFlags {
    /// Why you are doing this. It is recorded in the history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Fail if anything has changed since this revision. `tandem status` shows the current one
    #[arg(long, value_name = "N")]
    if_revision: Option<u64>,
    /// An id of your choice that makes the command safe to repeat: changes with the same id are applied once
    #[arg(long, value_name = "ID")]
    pub(crate) request_id: Option<String>,
}

impl ChangeFlags {
    /// Returns the flags in the API's form. A request id is generated if none was given, because the command
    /// may send the change to several nodes.
    pub(crate) fn options(&self) -> Option<ChangeOptions> {
        Some(ChangeOptions {
            request_id: self.request_id.clone().unwrap_or_else(random_id),
            if_revision: self.if_revision,
            note: self.reason.clone().unwrap_or_default(),
        })
    }
}

/// Refuses an empty value, as from a shell variable that is not set. The API would take it to mean "all".
pub(crate) fn non_empty() -> NonEmptyStringValueParser {
    NonEmptyStringValueParser::new()
}
