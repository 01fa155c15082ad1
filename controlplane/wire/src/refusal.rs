//! Refusals as gRPC statuses, and the reply that carries one back from the leader.

use prost::Message;
use tandem_core::command::{Outcome, Refusal};
use tandem_core::fleet::Problem;
use tandem_proto::v1 as api;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, FieldViolation, StatusExt};

use crate::store::reply::Result as Replied;
use crate::{WireError, store};

/// A status travels in headers, thrice over with its details, and clients cap those at 8 KiB.
const STATUS_BYTES: usize = 1_800;

/// The status for a refusal.
pub fn status(refusal: &Refusal) -> Status {
    let (code, problems) = match refusal {
        Refusal::Invalid(problems) => (Code::InvalidArgument, problems),
        Refusal::Conflict(problems) => (Code::Aborted, problems),
        Refusal::NotFound(message) => return Status::not_found(clip(message)),
        Refusal::Exists(message) => return Status::already_exists(clip(message)),
        Refusal::Unsafe(message) => return Status::failed_precondition(clip(message)),
        Refusal::Stale { .. } => return Status::aborted(refusal.to_string()),
    };
    let mut room = STATUS_BYTES;
    let mut shown = Vec::new();
    for (i, problem) in problems.iter().enumerate() {
        let size = problem.field.len() + problem.message.len();
        if i > 0 && size > room {
            shown.push(Problem::new("", format!("and {} more", problems.len() - i)));
            break;
        }
        room = room.saturating_sub(size);
        shown.push(Problem::new(&problem.field, clip(&problem.message)));
    }
    let violations =
        shown.iter().map(|problem| FieldViolation::new(&problem.field, &problem.message));
    let details = ErrorDetails::with_bad_request(violations.collect::<Vec<_>>());
    Status::with_error_details(code, Refusal::Invalid(shown).to_string(), details)
}

fn clip(message: &str) -> &str {
    &message[..message.floor_char_boundary(STATUS_BYTES)]
}

/// The problems that a status carries, if any.
pub fn problems_of(status: &Status) -> Vec<Problem> {
    let violations =
        status.get_details_bad_request().into_iter().flat_map(|request| request.field_violations);
    violations.map(|violation| Problem::new(violation.field, violation.description)).collect()
}

/// Encodes what the state machine made of a proposal.
pub fn encode_reply(result: &Result<Outcome, Refusal>) -> Vec<u8> {
    let result = match result {
        Ok(outcome) => Replied::Outcome(crate::outcome(outcome)),
        Err(refusal) => {
            let status = status(refusal);
            let (message, details) = (status.message().to_owned(), status.details().to_vec());
            Replied::Refused(store::Refused { code: status.code().into(), message, details })
        }
    };
    store::Reply { result: Some(result) }.encode_to_vec()
}

/// The answer for the caller.
pub fn decode_reply(bytes: &[u8]) -> Result<api::Outcome, Status> {
    let reply = store::Reply::decode(bytes).map_err(WireError::from);
    match reply.and_then(|reply| reply.result.ok_or(WireError::Field("result"))) {
        Ok(Replied::Outcome(outcome)) => Ok(outcome),
        Ok(Replied::Refused(refused)) => {
            Err(Status::with_details(refused.code.into(), refused.message, refused.details.into()))
        }
        Err(error) => Err(Status::internal(format!("the leader's reply cannot be read: {error}"))),
    }
}
