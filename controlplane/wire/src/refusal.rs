//! Converts refusals to gRPC statuses, and encodes the leader's reply to a proposal.

use prost::Message;
use tandem_core::base::{Problem, Refusal};
use tandem_core::state::Outcome;
use tandem_proto::v1 as api;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, FieldViolation, StatusExt};

use crate::store::reply::Result as ReplyResult;
use crate::{WireError, store};

/// The most text that a status may hold. A status is sent in headers, which clients limit to 8 KiB, and
/// a status with details contains its text three times.
const MAX_STATUS_BYTES: usize = 1_800;

/// Returns the gRPC status for a refusal. Text that would not fit in the headers is left out.
pub fn refusal_status(refusal: &Refusal) -> Status {
    let (code, problems) = match refusal {
        Refusal::Invalid(problems) => (Code::InvalidArgument, problems),
        Refusal::Conflict(problems) => (Code::Aborted, problems),
        Refusal::NotFound(message) => return Status::not_found(truncate(message)),
        Refusal::Exists(message) => return Status::already_exists(truncate(message)),
        Refusal::Unsafe(message) => return Status::failed_precondition(truncate(message)),
        Refusal::Stale { .. } => return Status::aborted(refusal.to_string()),
    };
    let mut bytes_left = MAX_STATUS_BYTES;
    let mut shown = Vec::new();
    for (i, problem) in problems.iter().enumerate() {
        let size = problem.field.len() + problem.message.len();
        if i > 0 && size > bytes_left {
            shown.push(Problem::new("", format!("and {} more", problems.len() - i)));
            break;
        }
        bytes_left = bytes_left.saturating_sub(size);
        shown.push(Problem::new(&problem.field, truncate(&problem.message)));
    }
    let violations =
        shown.iter().map(|problem| FieldViolation::new(&problem.field, &problem.message));
    let details = ErrorDetails::with_bad_request(violations.collect::<Vec<_>>());
    Status::with_error_details(code, Refusal::Invalid(shown).to_string(), details)
}

fn truncate(message: &str) -> &str {
    &message[..message.floor_char_boundary(MAX_STATUS_BYTES)]
}

/// Returns the problems that are listed in a status's details.
pub fn problems_of(status: &Status) -> Vec<Problem> {
    let violations =
        status.get_details_bad_request().into_iter().flat_map(|request| request.field_violations);
    violations.map(|violation| Problem::new(violation.field, violation.description)).collect()
}

/// Encodes the result of applying a proposal, for the node that took the call.
pub fn encode_reply(result: &Result<Outcome, Refusal>) -> Vec<u8> {
    let result = match result {
        Ok(outcome) => ReplyResult::Outcome(crate::outcome(outcome)),
        Err(refusal) => {
            let status = refusal_status(refusal);
            let (message, details) = (status.message().to_owned(), status.details().to_vec());
            ReplyResult::Refused(store::Refused { code: status.code().into(), message, details })
        }
    };
    store::Reply { result: Some(result) }.encode_to_vec()
}

/// Decodes what [`encode_reply`] wrote into the response for the API's caller.
pub fn decode_reply(bytes: &[u8]) -> Result<api::Outcome, Status> {
    let reply = store::Reply::decode(bytes).map_err(WireError::from);
    match reply.and_then(|reply| reply.result.ok_or(WireError::Field("result"))) {
        Ok(ReplyResult::Outcome(outcome)) => Ok(outcome),
        Ok(ReplyResult::Refused(refused)) => {
            Err(Status::with_details(refused.code.into(), refused.message, refused.details.into()))
        }
        Err(error) => Err(Status::internal(format!("the leader's reply cannot be read: {error}"))),
    }
}
