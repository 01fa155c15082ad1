//! Finds the best node to listen to.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rand::seq::SliceRandom;
use tandem_edge::NodeStanding;
use tandem_proto::v1::routing_client::RoutingClient;
use tandem_proto::v1::{WatchRequest, WatchResponse};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Code, Status, Streaming};

use crate::client::Shared;
use crate::{Connection, Error};

/// A node sends something at least twice a second, so this much silence means that it is gone.
pub(crate) const SILENCE_LIMIT: Duration = Duration::from_secs(2);
/// After one node has answered, how long a better one has to do so.
const GRACE: Duration = Duration::from_millis(200);

/// The grants of one key, at their limits, are over gRPC's default.
const MESSAGE_BYTES: usize = 96 << 20;

/// A node that has answered.
#[derive(Clone)]
pub(crate) struct Found {
    pub(crate) address: String,
    pub(crate) name: String,
    pub(crate) routing: RoutingClient<Connection>,
    pub(crate) standing: NodeStanding,
}

pub(crate) fn standing(response: &WatchResponse, site: &str) -> NodeStanding {
    NodeStanding {
        epoch: response.epoch,
        quorum: response.quorum,
        own_site: response.node_site == site,
    }
}

/// Asks every node but `except` at once, so that dead ones cost no time.
pub(crate) async fn scout(shared: &Shared, except: Option<&str>) -> Result<Found, Error> {
    let mut addresses: Vec<&String> = shared
        .context
        .endpoints()
        .iter()
        .filter(|address| Some(address.as_str()) != except)
        .collect();
    // Among equals the quickest wins, and the one asked first should not always be that.
    addresses.shuffle(&mut rand::rng());
    let mut asked: FuturesUnordered<_> =
        addresses.into_iter().map(|address| ask(shared, address)).collect();
    let (mut best, mut errors) = (None::<Found>, Vec::new());
    let mut deadline = Instant::now() + SILENCE_LIMIT * 3;
    while let Ok(Some(answer)) = timeout_at(deadline, asked.next()).await {
        match answer {
            Ok(found) if found.standing.is_ideal() => return Ok(found),
            Ok(found) => {
                deadline = deadline.min(Instant::now() + GRACE);
                best = best.into_iter().chain([found]).max_by_key(|found| found.standing);
            }
            Err(error) => errors.push(error),
        }
    }
    best.ok_or_else(|| sum_up(errors))
}

fn sum_up(errors: Vec<Error>) -> Error {
    let mut causes = Vec::new();
    for error in errors {
        match error {
            Error::Unreachable(cause) => causes.push(cause),
            refusal => return refusal,
        }
    }
    causes.sort();
    Error::Unreachable(causes.join("; "))
}

async fn ask(shared: &Shared, address: &str) -> Result<Found, Error> {
    let mut routing = RoutingClient::new(shared.context.connect(address).await?)
        .max_decoding_message_size(MESSAGE_BYTES);
    let mut stream = open(
        &mut routing,
        address,
        WatchRequest { site: shared.site.clone(), ..WatchRequest::default() },
    )
    .await?;
    let response = receive(shared, address, &mut stream).await?;
    Ok(Found {
        address: address.to_owned(),
        standing: standing(&response, &shared.site),
        name: response.node,
        routing,
    })
}

pub(crate) async fn open(
    routing: &mut RoutingClient<Connection>,
    address: &str,
    request: WatchRequest,
) -> Result<Streaming<WatchResponse>, Error> {
    Ok(promptly(address, routing.watch(request)).await?.into_inner())
}

pub(crate) async fn receive(
    shared: &Shared,
    address: &str,
    stream: &mut Streaming<WatchResponse>,
) -> Result<WatchResponse, Error> {
    match promptly(address, stream.message()).await? {
        Some(response) if shared.board.lock().admits(&response) => Ok(response),
        Some(_) => {
            Err(Error::Unreachable(format!("{address}: it is in an epoch that has been replaced")))
        }
        None => Err(Error::Unreachable(format!("{address}: it ended the stream"))),
    }
}

pub(crate) async fn promptly<T>(
    address: &str,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, Error> {
    let answer = timeout(SILENCE_LIMIT, call)
        .await
        .unwrap_or_else(|_| Err(Status::deadline_exceeded("it is silent")));
    answer.map_err(|status| match status.code() {
        Code::Unauthenticated | Code::PermissionDenied | Code::NotFound | Code::InvalidArgument => {
            Error::Refused(status.message().to_owned())
        }
        _ => Error::Unreachable(format!("{address}: {}", status.message())),
    })
}
