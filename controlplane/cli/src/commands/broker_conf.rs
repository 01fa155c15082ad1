//! `tandem broker-conf`.

use anyhow::Context;
use serde_json::json;
use tandem_core::spec::SplitBrain;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use crate::output::Output;
use crate::rpc::Remote;

pub(crate) async fn run(remote: &Remote, name: &str, out: Output) -> anyhow::Result<()> {
    let status = remote.call(async |node| node.admin().status(api::StatusRequest {}).await).await?;
    let cluster = status
        .clusters
        .into_iter()
        .find(|cluster| cluster.name == name)
        .with_context(|| format!("no cluster is named {name:?}"))?;
    anyhow::ensure!(
        cluster.kind() != api::ClusterKind::Rocketmq,
        "{name} is RocketMQ, which has no split_brain policy"
    );
    let version = cluster
        .verdict
        .unwrap_or_default()
        .brokers
        .into_values()
        .find_map(|finding| finding.version);
    let lines = SplitBrain::from_wire(cluster.split_brain)?.rabbitmq_conf(version.as_deref());
    out.print(json!({ "cluster": name, "version": version, "lines": lines }), lines.join("\n"))
}
