//! The calls that read the brokers' current state: the check of a pair, the dry run of an apply, and the
//! balance of queue leaders.

use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use tandem_core::base::{ClusterName, PairName};
use tandem_core::failover::NO_STANDBY;
use tandem_core::fleet::{Cluster, Finding};
use tandem_core::objects::{OWN_VHOST, PROBE_QUEUE};
use tandem_core::planning::{advise_on_brokers, advise_on_clients, is_balanced};
use tandem_core::spec::{DEFAULT_VHOST, Sync};
use tandem_core::state::State;
use tandem_core::topology::{
    DirectClientHistory, Inspection, PassInput, Plan, Removal, Step, Survey,
};
use tandem_proto::v1 as api;
use tandem_rabbitmq::ManagementError;
use tandem_wire::Wire;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::validate::{check_name, refuse};
use crate::brokers::rabbitmq::call_any_broker;
use crate::clock;
use crate::crypto::seal::SealKey;
use crate::node::Node;

/// How long the brokers get to answer. This is less than a caller waits.
pub(super) const BROKER_READ_LIMIT: Duration = Duration::from_secs(25);
const PAIRS_AT_ONCE: usize = 8;
/// The most changes that a dry run lists for each pair.
const CHANGES_SHOWN: usize = 1_000;

pub(super) fn seal_key(node: &Node) -> Result<SealKey, Status> {
    node.seal_key().ok_or_else(|| {
        Status::unavailable(match node.me().witness {
            true => "the witness cannot reach the brokers; ask another node",
            false => "this node's seal.key lacks the key that is in use",
        })
    })
}

pub(super) fn check_has_key(node: &Node) -> Result<(), Status> {
    seal_key(node).map(drop)
}

async fn survey_and_plan(
    node: &Node,
    input: &mut PassInput,
    deadline: Instant,
) -> (Vec<Result<Survey, String>>, Plan) {
    let count = input.clusters.len();
    let late = |_| vec![Err("its management API did not answer in time".to_owned()); count];
    let surveys =
        timeout_at(deadline, node.survey(input)).await.map_or_else(late, |(surveys, _)| surveys);
    let logins = node.link_logins(&input.pair.name);
    let plan = logins.map(|logins| {
        block_in_place(|| {
            input.plan(&surveys, &logins, &mut DirectClientHistory::default(), clock::tick())
        })
    });
    (surveys, plan.unwrap_or_default())
}

async fn inspect(node: &Node, cluster: &Cluster) -> Option<Inspection> {
    let identities = cluster.spec.brokers.iter().map(|broker| async move {
        let access = node.rabbitmq_access(cluster, broker).into_iter().collect();
        Some((
            broker.name.clone(),
            call_any_broker(access, async |api| api.node().await).await.ok()?,
        ))
    });
    let (brokers, inspection) = tokio::join!(
        join_all(identities),
        call_any_broker(node.rabbitmq_accesses(cluster), async |api| api.inspect().await)
    );
    Some(Inspection { brokers: brokers.into_iter().flatten().collect(), ..inspection.ok()? })
}

async fn check_rabbitmq(node: &Node, input: &mut PassInput) -> Vec<Finding> {
    let deadline = Instant::now() + BROKER_READ_LIMIT;
    let clusters = input.clusters.clone();
    let inspections = clusters.iter().map(|cluster| async move {
        timeout_at(deadline, inspect(node, cluster)).await.ok().flatten()
    });
    let ((surveys, plan), inspections) =
        tokio::join!(survey_and_plan(node, input, deadline), join_all(inspections));
    [input.advise(&surveys, &inspections), input.findings_now(&plan)].concat()
}

/// Returns what would keep the cluster's ordered topics from moving, and the proxies that are too old for it.
async fn check_rocketmq_clients(node: &Node, pair: &PairName, cluster: &Cluster) -> Vec<Finding> {
    let masters = node.read_masters(cluster).await;
    let survey = (&tandem_rocketmq::GroupSurvey::default(), super::brokers::SURVEY_LIMIT);
    let (ordered, running) = node.ordered_topics(cluster, &masters, survey).await;
    let request = api::ListEdgesRequest { pair: pair.to_string(), ..Default::default() };
    let edges = node.gather_edges(&request).await.into_iter().filter(|edge| edge.connected);
    let edges: Vec<_> = edges.map(|edge| (edge.name, edge.version)).collect();
    advise_on_clients(cluster, &masters.inventories, (&ordered, &running), &edges)
}

async fn check_rocketmq(node: &Node, input: &PassInput) -> Vec<Finding> {
    let clients =
        input.clusters.iter().map(|it| check_rocketmq_clients(node, &input.pair.name, it));
    let (sides, clients) = tokio::join!(node.read_pair(&input.clusters), join_all(clients));
    let state = node.store.state();
    input
        .clusters
        .iter()
        .flat_map(|cluster| advise_on_brokers(state.fleet(), cluster))
        .chain(input.rocketmq_findings(&sides))
        .chain(clients.concat())
        .collect()
}

pub(super) async fn check(
    node: &Node,
    request: api::CheckRequest,
) -> Result<api::CheckResponse, Status> {
    check_name("pair", &request.pair)?;
    check_has_key(node)?;
    let (name, quorum) = (PairName::from(request.pair), node.consensus.catch_up().await);
    let missing = || Status::not_found(format!("no pair is named {:?}", name.as_str()));
    let mut input = block_in_place(|| {
        let state = node.store.state();
        let vhosts = state.fleet().vhosts().remove(&name).unwrap_or_default();
        PassInput::new(&state, &name, vhosts, node.me().site.as_str().into())
    })
    .ok_or_else(missing)?;

    let mut findings = if input.is_rocketmq() {
        check_rocketmq(node, &input).await
    } else {
        check_rabbitmq(node, &mut input).await
    };
    findings.sort();
    let (stored, overlay) = (node.store.state(), node.overlay.lock());
    let state = overlay.effective_state(&stored);
    let findings = state.diagnose(state.fleet().pairs().get(&name).ok_or_else(missing)?, findings);
    let findings = Vec::from_iter(findings.iter().map(tandem_wire::check_finding));
    let ready = findings.iter().all(|finding| !finding.blocking);
    let only_lacks_standby = input.is_rocketmq()
        && !ready
        && findings.iter().all(|finding| !finding.blocking || finding.message == NO_STANDBY);
    let links = input.readiness.links.to_wire();
    Ok(api::CheckResponse { ready, findings, links, quorum, only_lacks_standby })
}

fn change(cluster: &ClusterName, description: String) -> api::BrokerChange {
    api::BrokerChange { cluster: cluster.to_string(), description }
}

/// Describes the first of one pair's `steps`, and says how many more there are.
pub(super) fn broker_changes(steps: &[Step]) -> Vec<api::BrokerChange> {
    let shown =
        steps.iter().take(CHANGES_SHOWN).map(|step| change(&step.cluster, step.to_string()));
    let more = steps.get(CHANGES_SHOWN).map(|step| {
        change(&step.cluster, format!("and {} more in this pair", steps.len() - CHANGES_SHOWN))
    });
    shown.chain(more).collect()
}

/// Returns what the controllers would change on the brokers if the state were `draft`, and warnings about
/// what could not be determined.
pub(super) async fn preview(
    node: &Node,
    draft: &State,
) -> (Vec<api::BrokerChange>, Vec<api::Problem>) {
    let (mut changes, mut warnings) = (Vec::new(), Vec::new());
    for (name, cluster) in draft.fleet().clusters() {
        if !cluster.is_rocketmq() && !node.store.state().fleet().clusters().contains_key(name) {
            let probe = match cluster.spec.probe_vhost.as_str() {
                DEFAULT_VHOST => {
                    format!("create vhost {OWN_VHOST:?}, and queue {PROBE_QUEUE:?} in it")
                }
                vhost => format!("create queue {PROBE_QUEUE:?} in {vhost:?}"),
            };
            changes.push(change(name, probe));
        }
    }
    let inputs: Vec<PassInput> = (draft.fleet().vhosts().into_iter())
        .filter_map(|(name, vhosts)| {
            PassInput::new(draft, &name, vhosts, node.me().site.as_str().into())
        })
        .filter(|input| input.pair.sync == Sync::Full && !input.is_rocketmq())
        .collect();
    let deadline = Instant::now() + BROKER_READ_LIMIT;
    let plans = futures::stream::iter(inputs)
        .map(async |mut input| survey_and_plan(node, &mut input, deadline).await.1);
    for plan in plans.buffered(PAIRS_AT_ONCE).collect::<Vec<Plan>>().await {
        changes.extend(broker_changes(&plan.steps));
        let findings = plan.findings([]).into_iter();
        warnings.extend(
            findings
                .map(|finding| api::Problem { field: String::new(), message: finding.to_string() }),
        );
    }
    for (_, cleanup) in
        draft.fleet().cleanups().iter().filter(|(_, it)| it.since == draft.revision())
    {
        match timeout_at(deadline, node.survey_all_vhosts(cleanup)).await {
            Ok((surveys, _)) => {
                changes.extend(broker_changes(&Removal::new(draft, cleanup, &surveys).steps))
            }
            Err(_) => break,
        }
    }
    (changes, warnings)
}

pub(super) fn broker_error(cluster: &ClusterName, error: &ManagementError) -> Status {
    Status::failed_precondition(format!("{cluster}: {error}"))
}

pub(super) async fn balance(
    node: &Node,
    cluster: String,
) -> Result<api::GetBalanceResponse, Status> {
    check_name("cluster", &cluster)?;
    check_has_key(node)?;
    node.consensus.catch_up().await;
    let cluster = node.store.state().fleet().cluster(&cluster).map_err(refuse)?.clone();
    if cluster.is_rocketmq() {
        return Err(Status::failed_precondition(format!(
            "{} is RocketMQ, which has no queue leaders",
            cluster.spec.name
        )));
    }
    let spread =
        call_any_broker(node.rabbitmq_accesses(&cluster), async |api| api.leaders().await).await;
    let spread = spread.map_err(|error| broker_error(&cluster.spec.name, &error))?;
    let brokers = spread.iter().map(|(node, leaders)| api::BrokerLeaders {
        node: node.clone(),
        replicated: leaders.replicated,
        fixed: leaders.unreplicated,
    });
    Ok(api::GetBalanceResponse { brokers: brokers.collect(), even: is_balanced(&spread) })
}
