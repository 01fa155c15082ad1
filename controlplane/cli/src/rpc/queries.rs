//! The reads that several commands make. Each prefers a node with a quorum.

use tandem_proto::v1 as api;

use super::remote::{CallError, Remote};

pub(crate) async fn list_events(
    remote: &Remote,
    request: &api::ListEventsRequest,
) -> Result<api::ListEventsResponse, CallError> {
    let current = |answer: &api::ListEventsResponse| answer.quorum;
    remote.read(current, async |node| node.admin().list_events(request.clone()).await).await
}

pub(crate) async fn list_edges(
    remote: &Remote,
    request: &api::ListEdgesRequest,
) -> Result<Vec<api::Edge>, CallError> {
    let current = |answer: &api::ListEdgesResponse| answer.quorum;
    Ok(remote
        .read(current, async |node| node.admin().list_edges(request.clone()).await)
        .await?
        .edges)
}

pub(crate) async fn list_brokers(
    remote: &Remote,
    cluster: &str,
    broker: &str,
) -> Result<api::ListBrokersResponse, CallError> {
    let request =
        api::ListBrokersRequest { cluster: cluster.to_owned(), broker: broker.to_owned() };
    let current = |answer: &api::ListBrokersResponse| answer.quorum;
    remote.read(current, async |node| node.brokers().list_brokers(request.clone()).await).await
}

/// Fails during an upgrade from the first release, whose nodes would ignore a lifetime.
pub(crate) async fn check_knows_expiry(remote: &Remote) -> anyhow::Result<()> {
    let own =
        remote.call(async |node| node.admin().get_own_token(api::GetOwnTokenRequest {}).await);
    match own.await {
        Err(error) if error.0.code() == tonic::Code::Unimplemented => {
            anyhow::bail!("--expires-in needs every node to run this release")
        }
        answer => Ok(answer.map(drop)?),
    }
}
