//! Makes one call, on whichever node can answer it.

use std::path::Path;
use std::time::Duration;

use anyhow::Context as _;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tandem_client::{Connection, Context, Error};
use tandem_proto::v1::access_client::AccessClient;
use tandem_proto::v1::admin_client::AdminClient;
use tandem_proto::v1::brokers_client::BrokersClient;
use tandem_proto::v1::placement_client::PlacementClient;
use tandem_proto::v1::routing_client::RoutingClient;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::{Code, Response, Status};

/// Longer than a node itself waits for a change.
const CALL_LIMIT: Duration = Duration::from_secs(40);
/// How long the command keeps trying if no node accepts a connection, as just after their start.
const START_LIMIT: Duration = Duration::from_secs(1);
/// After one node has said that it has no quorum, how long another has to accept a connection.
const GRACE: Duration = Duration::from_millis(300);
const ANSWER_BYTES: usize = 256 << 20;

/// One node's services.
pub(crate) struct Node(Connection);

impl Node {
    pub(crate) fn admin(self) -> AdminClient<Connection> {
        AdminClient::new(self.0).max_decoding_message_size(ANSWER_BYTES)
    }

    pub(crate) fn access(self) -> AccessClient<Connection> {
        AccessClient::new(self.0).max_decoding_message_size(ANSWER_BYTES)
    }

    pub(crate) fn brokers(self) -> BrokersClient<Connection> {
        BrokersClient::new(self.0).max_decoding_message_size(ANSWER_BYTES)
    }

    pub(crate) fn placement(self) -> PlacementClient<Connection> {
        PlacementClient::new(self.0).max_decoding_message_size(ANSWER_BYTES)
    }

    pub(crate) fn routing(self) -> RoutingClient<Connection> {
        RoutingClient::new(self.0)
    }
}

/// A call's failure, shown as its message alone.
#[derive(Debug)]
pub(crate) struct Failed(pub(crate) Status);

impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.message())
    }
}

impl std::error::Error for Failed {}

pub(crate) struct Remote {
    pub(crate) context: Context,
}

impl Remote {
    pub(crate) fn new(context: Option<&Path>, endpoint: Option<String>) -> anyhow::Result<Self> {
        let path = context.context("no context: give --context FILE or set TANDEM_CONTEXT (`tandem init` writes admin.toml)")?;
        let context = Context::load(path)?;
        Ok(Self {
            context: endpoint
                .into_iter()
                .try_fold(context, |context, endpoint| context.with_endpoints(vec![endpoint]))?,
        })
    }

    /// For a call that is safe to repeat, as every change with a request id is.
    pub(crate) async fn call<T>(
        &self,
        call: impl AsyncFn(Node) -> Result<Response<T>, Status>,
    ) -> Result<T, Failed> {
        self.read(|_| true, call).await
    }

    /// The same, but an answer that is not `current` is used only if no node has a better one.
    pub(crate) async fn read<T>(
        &self,
        current: impl Fn(&T) -> bool,
        call: impl AsyncFn(Node) -> Result<Response<T>, Status>,
    ) -> Result<T, Failed> {
        let began = Instant::now();
        loop {
            let mut connecting: FuturesUnordered<_> = self
                .context
                .endpoints()
                .iter()
                .map(|address| self.context.connect(address))
                .collect();
            let (mut stale, mut failures, mut unreachable) = (None, Vec::new(), Vec::new());
            let mut deadline = Instant::now() + CALL_LIMIT;
            while let Ok(Some(connection)) = timeout_at(deadline, connecting.next()).await {
                let connection = match connection {
                    Ok(connection) => connection,
                    Err(Error::Unreachable(cause)) => {
                        unreachable.push(cause);
                        continue;
                    }
                    Err(error) => return Err(Failed(Status::invalid_argument(error.to_string()))),
                };
                let answer = timeout(CALL_LIMIT, call(Node(connection))).await;
                match answer.unwrap_or_else(|_| {
                    Err(Status::deadline_exceeded("the node did not answer in time"))
                }) {
                    Ok(response) if current(response.get_ref()) => return Ok(response.into_inner()),
                    Ok(response) => stale = stale.or(Some(response.into_inner())),
                    Err(status) if is_final(&status) => return Err(Failed(status)),
                    Err(status) => failures.push(status),
                }
                deadline = Instant::now() + GRACE;
            }
            match (stale, failures.is_empty()) {
                (Some(stale), _) => return Ok(stale),
                (None, false) => return Err(Failed(sum_up(failures))),
                (None, true) if began.elapsed() < START_LIMIT => {
                    sleep(Duration::from_millis(100)).await
                }
                (None, true) => {
                    return Err(Failed(Status::unavailable(format!(
                        "no node answers: {}",
                        unreachable.join("; ")
                    ))));
                }
            }
        }
    }
}

/// Whether every node would say the same. One that lags may not know a new token yet.
fn is_final(status: &Status) -> bool {
    use Code::{
        Cancelled, DeadlineExceeded, Internal, ResourceExhausted, Unauthenticated, Unavailable,
        Unknown,
    };
    !matches!(
        status.code(),
        Unavailable
            | Unknown
            | Cancelled
            | DeadlineExceeded
            | Internal
            | ResourceExhausted
            | Unauthenticated
    )
}

/// A node that failed after taking the call may have acted on it, whatever later ones say.
fn sum_up(failures: Vec<Status>) -> Status {
    let in_doubt = |status: &&Status| {
        status.code() != Code::Unavailable || std::error::Error::source(*status).is_some()
    };
    match failures.iter().find(in_doubt).unwrap_or(&failures[0]) {
        status
            if matches!(status.code(), Code::Unauthenticated | Code::ResourceExhausted)
                || !in_doubt(&status) =>
        {
            status.clone()
        }
        status => Status::unavailable(format!(
            "{}; if this was a change, it may or may not have been made",
            status.message()
        )),
    }
}
