//! `tandem check` and `tandem balance`.

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use tandem_proto::v1 as api;

use crate::flags::ChangeFlags;
use crate::output::{Output, table};
use crate::render::{self, outcome};
use crate::rpc::Remote;

/// How many pairs are checked at once. It is below a node's limit for all callers together.
const MAX_CONCURRENT: usize = 4;

/// Returns the name that was `given`, or else the names that `all` picks from the status.
async fn names(
    remote: &Remote,
    given: Option<String>,
    all: fn(api::StatusResponse) -> Vec<String>,
) -> anyhow::Result<Vec<String>> {
    let status = async |node: crate::rpc::Node| node.admin().status(api::StatusRequest {}).await;
    Ok(match given {
        Some(name) => vec![name],
        None => all(remote.read(|status: &api::StatusResponse| status.quorum, status).await?),
    })
}

pub(crate) async fn check(
    remote: &Remote,
    pair: Option<String>,
    out: Output,
) -> anyhow::Result<()> {
    let pairs =
        names(remote, pair, |status| status.pairs.into_iter().map(|pair| pair.name).collect());
    let checks = futures::stream::iter(pairs.await?).map(async |pair| {
        let request = api::CheckRequest { pair: pair.clone() };
        let answer = remote.call(async |node| node.admin().check(request.clone()).await).await;
        answer.map(|answer| (pair, answer))
    });
    let checks: Vec<(String, api::CheckResponse)> =
        checks.buffered(MAX_CONCURRENT).try_collect().await?;
    render::warn_without_quorum(checks.iter().all(|(_, check)| check.quorum));
    out.print(render::check::json(&checks), render::check::text(&checks))?;
    let unready: Vec<&String> = checks
        .iter()
        .filter(|(_, check)| !check.ready && !check.only_lacks_standby)
        .map(|(pair, _)| pair)
        .collect();
    ensure!(unready.is_empty(), "not ready: {}", tandem_core::base::short_list(&unready));
    Ok(())
}

#[derive(clap::Args)]
pub(crate) struct Balance {
    /// The cluster to show or rebalance [default: every RabbitMQ cluster]
    cluster: Option<String>,
    /// Ask RabbitMQ to spread the queue leaders evenly. Refused during a fault, maintenance or a drill
    #[arg(long, requires = "cluster")]
    rebalance: bool,
    #[command(flatten)]
    flags: ChangeFlags,
}

pub(crate) async fn balance(remote: &Remote, command: Balance, out: Output) -> anyhow::Result<()> {
    if let (Some(cluster), true) = (&command.cluster, command.rebalance) {
        let request =
            api::RebalanceRequest { options: command.flags.options(), cluster: cluster.clone() };
        let answer =
            remote.call(async |node| node.admin().rebalance(request.clone()).await).await?;
        return outcome::print(&answer.outcome.unwrap_or_default(), out);
    }
    let all = |status: api::StatusResponse| {
        status
            .clusters
            .into_iter()
            .filter(|cluster| cluster.kind() != api::ClusterKind::Rocketmq)
            .map(|cluster| cluster.name)
            .collect()
    };
    let (mut clusters, mut rows, mut failures) = (Vec::new(), Vec::new(), Vec::new());
    for cluster in names(remote, command.cluster, all).await? {
        let request = api::GetBalanceRequest { cluster: cluster.clone() };
        let answer =
            remote.call(async |node| node.admin().get_balance(request.clone()).await).await;
        let Ok(api::GetBalanceResponse { brokers, even }) =
            answer.map_err(|failure| failures.push(failure.to_string()))
        else {
            continue;
        };
        let mut nodes = Vec::new();
        for api::BrokerLeaders { node, replicated, fixed } in brokers {
            nodes.push(json!({ "node": node, "replicated": replicated, "fixed": fixed }));
            let even = if even { "yes" } else { "no" }.to_owned();
            rows.push([cluster.clone(), even, node, replicated.to_string(), fixed.to_string()]);
        }
        clusters.push(json!({ "name": cluster, "even": even, "brokers": nodes }));
    }
    let header = ["CLUSTER", "EVEN", "BROKER", "LEADS", "HOLDS UNREPLICATED"];
    out.print(json!({ "clusters": clusters }), table(header, rows))?;
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}
