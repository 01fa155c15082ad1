//! Checks of the fields of a request, and the statuses for requests that are refused.

use tonic::Status;

/// The most rows in one response.
pub(super) const ROWS: usize = 10_000;

pub(super) fn refuse(refusal: tandem_core::base::Refusal) -> Status {
    tandem_wire::refusal_status(&refusal)
}

pub(super) fn invalid(field: &str, message: impl Into<String>) -> Status {
    refuse(tandem_core::base::Refusal::invalid(field, message))
}

/// Checks a name that a caller gives, before it is looked up, logged or repeated in an error.
pub(super) fn check_name(field: &str, name: &str) -> Result<(), Status> {
    tandem_core::base::check_name(name).map_err(|message| invalid(field, message))
}

/// Like [`check_name`], for optional fields. An empty name is not checked.
pub(super) fn check_given_names<const N: usize>(names: [(&str, &String); N]) -> Result<(), Status> {
    names
        .into_iter()
        .filter(|(_, name)| !name.is_empty())
        .try_for_each(|(field, name)| check_name(field, name))
}

pub(super) fn check_count(field: &str, count: usize, limit: usize) -> Result<(), Status> {
    if count <= limit {
        Ok(())
    } else {
        Err(invalid(field, format!("has {count} entries; the limit is {limit}")))
    }
}
