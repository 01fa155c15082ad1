//! The calls that look at the brokers as they are now: a check, a dry run, and the balance.

use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use tandem_core::balance::is_even;
use tandem_core::fleet::{DEFAULT_VHOST, Sync};
use tandem_core::names::{ClusterName, PairName};
use tandem_core::readiness::{Finding, FindingKind};
use tandem_core::state::{Cluster, State};
use tandem_core::topology::{
    Brief, Demand, Inspection, OWN_VHOST, PROBE_QUEUE, Plan, Step, Survey,
};
use tandem_proto::v1 as api;
use tandem_rabbitmq::Trouble;
use tandem_wire::Wire;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::{check_name, refuse};
use crate::SealKey;
use crate::brokers::ask;
use crate::clock;
use crate::node::Node;

/// How long the brokers get, which is less than a caller waits.
pub(super) const LOOK_LIMIT: Duration = Duration::from_secs(25);
const PAIRS_AT_ONCE: usize = 8;
/// The changes that a dry run lists for each pair.
const CHANGES_SHOWN: usize = 1_000;

pub(super) fn seal_key(node: &Node) -> Result<&SealKey, Status> {
    let refusal = || Status::unavailable("the witness cannot reach the brokers; ask another node");
    node.config.seal_key.as_ref().ok_or_else(refusal)
}

pub(super) fn check_has_key(node: &Node) -> Result<(), Status> {
    seal_key(node).map(drop)
}

async fn look(
    node: &Node,
    brief: &mut Brief,
    deadline: Instant,
) -> (Vec<Result<Survey, String>>, Plan) {
    let count = brief.clusters.len();
    let late = |_| vec![Err("its management API takes too long".to_owned()); count];
    let surveys =
        timeout_at(deadline, node.survey(brief)).await.map_or_else(late, |(surveys, _)| surveys);
    let logins = node.link_logins(&brief.pair.name);
    let plan = logins.map(|logins| {
        block_in_place(|| brief.plan(&surveys, &logins, &mut Demand::default(), clock::tick()))
    });
    (surveys, plan.unwrap_or_default())
}

async fn inspect(node: &Node, cluster: &Cluster) -> Option<Inspection> {
    let identities = cluster.spec.brokers.iter().map(|broker| async move {
        let access = node.access(cluster, broker).into_iter().collect();
        Some((broker.name.clone(), ask(access, async |api| api.node().await).await.ok()?))
    });
    let (brokers, inspection) = tokio::join!(
        join_all(identities),
        ask(node.accesses(cluster), async |api| api.inspect().await)
    );
    Some(Inspection { brokers: brokers.into_iter().flatten().collect(), ..inspection.ok()? })
}

async fn check_rabbitmq(node: &Node, brief: &mut Brief) -> Vec<Finding> {
    let deadline = Instant::now() + LOOK_LIMIT;
    let clusters = brief.clusters.clone();
    let inspections = clusters.iter().map(|cluster| async move {
        timeout_at(deadline, inspect(node, cluster)).await.ok().flatten()
    });
    let ((surveys, plan), inspections) =
        tokio::join!(look(node, brief, deadline), join_all(inspections));
    [brief.advise(&surveys, &inspections), brief.findings_now(&plan)].concat()
}

async fn check_rocketmq(node: &Node, brief: &Brief) -> Vec<Finding> {
    let sides = join_all(brief.clusters.iter().map(|cluster| node.inventories(cluster))).await;
    let state = node.store.state();
    brief
        .clusters
        .iter()
        .flat_map(|cluster| state.advise_on_brokers(cluster))
        .chain(brief.twin_findings(&sides))
        .collect()
}

pub(super) async fn check(
    node: &Node,
    request: api::CheckRequest,
) -> Result<api::CheckResponse, Status> {
    check_name("pair", &request.pair)?;
    check_has_key(node)?;
    let (name, quorum) = (PairName::from(request.pair), node.consensus.catch_up().await);
    let (mut brief, ailments) = block_in_place(|| {
        let state = node.store.state();
        let vhosts = state.vhosts().remove(&name).unwrap_or_default();
        let brief = state.brief(&name, vhosts, node.me().site.as_str().into());
        brief.zip(state.pairs.get(&name).map(|pair| state.ailments(pair)))
    })
    .ok_or_else(|| Status::not_found(format!("no pair is named {:?}", name.as_str())))?;

    let mut findings = if brief.is_rocketmq() {
        check_rocketmq(node, &brief).await
    } else {
        check_rabbitmq(node, &mut brief).await
    };
    findings.extend(ailments.into_iter().map(|detail| Finding {
        kind: FindingKind::Health,
        cluster: "".into(),
        detail,
    }));
    findings.sort();
    let findings: Vec<api::CheckFinding> =
        findings.iter().map(tandem_wire::check_finding).collect();
    let ready = findings.iter().all(|finding| !finding.blocking);
    Ok(api::CheckResponse { ready, findings, links: brief.readiness.links.to_wire(), quorum })
}

fn change(cluster: &ClusterName, description: String) -> api::BrokerChange {
    api::BrokerChange { cluster: cluster.to_string(), description }
}

/// The first of one pair's `steps`, and how many more there are.
pub(super) fn broker_changes(steps: &[Step]) -> Vec<api::BrokerChange> {
    let shown =
        steps.iter().take(CHANGES_SHOWN).map(|step| change(&step.cluster, step.to_string()));
    let more = steps.get(CHANGES_SHOWN).map(|step| {
        change(&step.cluster, format!("and {} more in this pair", steps.len() - CHANGES_SHOWN))
    });
    shown.chain(more).collect()
}

/// What the first pass would do if the state were `draft`, and what keeps that from being known.
pub(super) async fn preview(
    node: &Node,
    draft: &State,
) -> (Vec<api::BrokerChange>, Vec<api::Problem>) {
    let (mut changes, mut warnings) = (Vec::new(), Vec::new());
    for (name, cluster) in &draft.clusters {
        if !cluster.is_rocketmq() && !node.store.state().clusters.contains_key(name) {
            let probe = match cluster.spec.probe_vhost.as_str() {
                DEFAULT_VHOST => {
                    format!("create vhost {OWN_VHOST:?}, and queue {PROBE_QUEUE:?} in it")
                }
                vhost => format!("create queue {PROBE_QUEUE:?} in {vhost:?}"),
            };
            changes.push(change(name, probe));
        }
    }
    let briefs: Vec<Brief> = (draft.vhosts().into_iter())
        .filter_map(|(name, vhosts)| draft.brief(&name, vhosts, node.me().site.as_str().into()))
        .filter(|brief| brief.pair.sync == Sync::Full && !brief.is_rocketmq())
        .collect();
    let deadline = Instant::now() + LOOK_LIMIT;
    let plans = futures::stream::iter(briefs)
        .map(async |mut brief| look(node, &mut brief, deadline).await.1);
    for plan in plans.buffered(PAIRS_AT_ONCE).collect::<Vec<Plan>>().await {
        changes.extend(broker_changes(&plan.steps));
        let findings = plan.findings([]).into_iter();
        warnings.extend(
            findings
                .map(|finding| api::Problem { field: String::new(), message: finding.to_string() }),
        );
    }
    for (_, cleanup) in draft.cleanups.iter().filter(|(_, it)| it.since == draft.revision) {
        match timeout_at(deadline, node.survey_whole(cleanup)).await {
            Ok((surveys, _)) => {
                changes.extend(broker_changes(&draft.removal(cleanup, &surveys).steps))
            }
            Err(_) => break,
        }
    }
    (changes, warnings)
}

pub(super) fn broker_trouble(cluster: &ClusterName, trouble: &Trouble) -> Status {
    Status::failed_precondition(format!("{cluster}: {trouble}"))
}

pub(super) async fn balance(
    node: &Node,
    cluster: String,
) -> Result<api::GetBalanceResponse, Status> {
    check_name("cluster", &cluster)?;
    check_has_key(node)?;
    node.consensus.catch_up().await;
    let cluster = node.store.state().cluster(&cluster).map_err(refuse)?.clone();
    if cluster.is_rocketmq() {
        return Err(Status::failed_precondition(format!(
            "{} is RocketMQ, which has no queue leaders",
            cluster.spec.name
        )));
    }
    let spread = ask(node.accesses(&cluster), async |api| api.leaders().await).await;
    let spread = spread.map_err(|trouble| broker_trouble(&cluster.spec.name, &trouble))?;
    let brokers = spread.iter().map(|(node, leaders)| api::BrokerLeaders {
        node: node.clone(),
        replicated: leaders.replicated,
        fixed: leaders.fixed,
    });
    Ok(api::GetBalanceResponse { brokers: brokers.collect(), even: is_even(&spread) })
}
