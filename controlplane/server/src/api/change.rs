//! Turns a caller's request into a log entry, and the reply into an answer.

use std::time::{Duration, Instant};

use tandem_core::access::TokenSpec;
use tandem_core::command::{Command, Outcome, Proposal};
use tandem_core::fleet::{ApplyOptions, FleetSpec, check_fleet};
use tandem_core::limits;
use tandem_core::names::{check_length, check_text};
use tandem_core::receipts::Ticket;
use tandem_proto::v1 as api;
use tandem_raft::WriteError;
use tandem_wire::Wire;
use tonic::Status;

use super::auth::sha256;
use super::{founded, inspect, invalid, refuse};
use crate::clock;
use crate::node::Node;

/// How long a change waits for nodes that have just been started to form their group.
const FOUNDING_LIMIT: Duration = Duration::from_millis(1_500);

pub(super) async fn commit(
    node: &Node,
    caller: &TokenSpec,
    options: Option<api::ChangeOptions>,
    command: Command,
) -> Result<api::Outcome, Status> {
    check_options(&options)?;
    let api::ChangeOptions { request_id, if_revision, note } = options.unwrap_or_default();
    check_ready(node).await?;

    let began = Instant::now();
    let is_large = matches!(command, Command::Apply(..) | Command::Restore(_));
    let encode = || {
        let ticket = Some(ticket(caller, &request_id, &command));
        let (actor, at) = (caller.name.to_string(), clock::timestamp());
        tandem_wire::encode_proposal(&Proposal { actor, at, note, ticket, if_revision, command })
    };
    // It can take seconds, in which this thread's connections would go unanswered.
    let entry = if is_large { tokio::task::block_in_place(encode) } else { encode() };
    let reply = node.consensus.write(entry.into()).await;
    metrics::histogram!("tandem_change_seconds").record(began.elapsed());
    tandem_wire::decode_reply(&reply.map_err(|error| Status::unavailable(error.to_string()))?)
}

pub(super) async fn rehearse(
    node: &Node,
    caller: &TokenSpec,
    options: &Option<api::ChangeOptions>,
    command: Command,
) -> Result<api::Outcome, Status> {
    let proposal = Proposal {
        actor: caller.name.to_string(),
        note: check_options(options)?,
        ..node.proposal(command)
    };
    prepare(node).await?;
    let outcome = tokio::task::block_in_place(|| node.store.state().rehearse(proposal));
    Ok(tandem_wire::outcome(&outcome.map_err(refuse)?))
}

/// Gives the note.
pub(super) fn check_options(options: &Option<api::ChangeOptions>) -> Result<String, Status> {
    let api::ChangeOptions { request_id, note, .. } = options.clone().unwrap_or_default();
    check_text(&request_id, limits::NAME_BYTES)
        .map_err(|message| invalid("request_id", message))?;
    check_text(&note, limits::TEXT_BYTES).map_err(|message| invalid("note", message))?;
    Ok(note)
}

/// For a change that is prepared from the state and from the brokers.
pub(super) async fn prepare(node: &Node) -> Result<(), Status> {
    check_ready(node).await?;
    if !node.consensus.catch_up().await {
        return Err(Status::unavailable(WriteError::NoQuorum.to_string()));
    }
    inspect::check_has_key(node)
}

async fn check_ready(node: &Node) -> Result<(), Status> {
    let _ = tokio::time::timeout(FOUNDING_LIMIT, founded(node)).await;
    node.unready().map_or(Ok(()), |reason| Err(Status::unavailable(reason)))
}

/// A change without a request id gets a ticket too, since this node itself sends it again if the
/// leader changes.
fn ticket(caller: &TokenSpec, request_id: &str, command: &Command) -> Ticket {
    let first_half =
        |hash: [u8; 32]| hash.iter().take(16).fold(0, |key, byte| key << 8 | u128::from(*byte));
    let key = match request_id {
        "" => rand::random(),
        id => first_half(sha256(format!("{}\0{id}", caller.name).as_bytes())),
    };
    let asked = tandem_wire::encode_command(command.as_asked().as_ref().unwrap_or(command));
    Ticket { key, fingerprint: first_half(sha256(&asked)) as u64 }
}

pub(super) async fn apply(
    node: &Node,
    caller: &TokenSpec,
    mut request: api::ApplyRequest,
) -> Result<api::ApplyResponse, Status> {
    let options = ApplyOptions { prune: request.prune, overwrite: request.overwrite };
    // A large fleet takes long enough to check that it would hold up heartbeats.
    let fleet = tokio::task::block_in_place(|| read_fleet(node, &mut request))?;
    if !request.dry_run {
        let outcome = commit(node, caller, request.options, Command::Apply(fleet, options)).await?;
        return Ok(api::ApplyResponse { outcome: Some(outcome), broker_changes: Vec::new() });
    }
    prepare(node).await?;
    let if_revision = request.options.and_then(|options| options.if_revision);
    let proposal = Proposal { if_revision, ..node.proposal(Command::Apply(fleet, options)) };
    let (draft, mut outcome) = tokio::task::block_in_place(|| {
        let mut draft = node.store.state().clone();
        let revision = draft.revision;
        let outcome = draft.apply(revision + 1, proposal).map_err(refuse)?;
        Ok::<_, Status>((
            draft,
            tandem_wire::outcome(&Outcome { revision, events: Vec::new(), ..outcome }),
        ))
    })?;
    let (broker_changes, warnings) = inspect::preview(node, &draft).await;
    outcome.warnings.extend(warnings);
    Ok(api::ApplyResponse { outcome: Some(outcome), broker_changes })
}

/// Checks the fleet, and seals its passwords.
fn read_fleet(node: &Node, request: &mut api::ApplyRequest) -> Result<FleetSpec, Status> {
    let fleet = request.fleet.take().ok_or_else(|| invalid("fleet", "is missing"))?;
    let mut fleet =
        FleetSpec::from_wire(fleet).map_err(|error| invalid("fleet", error.to_string()))?;
    check_fleet(&fleet).map_err(refuse)?;
    for (i, cluster) in fleet.clusters.iter().enumerate() {
        let mistake =
            |field: &str, message: String| invalid(&format!("cluster[{i}].{field}"), message);
        if !cluster.ca_pem.is_empty() {
            tandem_rabbitmq::check_ca(&cluster.ca_pem)
                .map_err(|message| mistake("ca_pem", message))?;
        }
        let Some(password) = request.passwords.remove(cluster.name.as_str()) else { continue };
        let checked = check_length(&password, limits::TEXT_BYTES)
            .and_then(|()| check_text(&password, limits::TEXT_BYTES));
        checked.map_err(|message| mistake("password", message))?;
        let key = node.config.seal_key.as_ref();
        let key = key.ok_or_else(|| {
            Status::unavailable("the witness cannot seal passwords; ask another node")
        })?;
        let sealed = key
            .seal(&cluster.name, &password)
            .map_err(|error| Status::internal(error.to_string()))?;
        fleet.passwords.insert(cluster.name.clone(), sealed);
    }
    if !request.passwords.is_empty() {
        return Err(invalid("passwords", "names a cluster that is not in the fleet"));
    }
    Ok(fleet)
}
