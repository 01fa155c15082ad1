//! `tandem.v1.Brokers`: adding, draining, retiring and relocating RocketMQ brokers.

use std::collections::BTreeSet;
use std::time::Duration;

use tandem_core::base::{BrokerName, check_length, check_text, limits};
use tandem_core::failover::registered_broker_view;
use tandem_core::fleet::Cluster;
use tandem_core::planning::{ScaleInComparison, ScaleInOption};
use tandem_core::scaling::{
    Assessment, ClusterReading, DrainRate, OperationKind, OperationSpec, Producers,
    RegisteredBroker, ScaleCommand, ScaleStep, host,
};
use tandem_core::state::Command;
use tandem_core::tokens::{Right, TokenSpec};
use tandem_proto::v1::{self as api, brokers_server};
use tandem_rocketmq::{GroupSurvey, RemotingError};
use tandem_wire::{Wire, optional_name};
use tonic::{Request, Response, Status};

use super::auth::authorize;
use super::service::{ApiResult, ApiService};
use super::validate::{ROWS, check_count, check_given_names, check_name, invalid, refuse};
use super::{change, inspect};
use crate::brokers::rocketmq::others;
use crate::clock;

/// How long `PlanBroker` measures the consumers' rate. Consumers commit their offsets every 5 s.
const SAMPLE: Duration = Duration::from_secs(6);
/// How long consumers get to say whether they are orderly.
pub(super) const SURVEY_LIMIT: Duration = Duration::from_secs(5);
const DEFAULT_COPY_RATE: u64 = 100_000_000;
const WAIVER_KINDS: [&str; 7] =
    ["order:", "group:", "topic:", "broadcast:", "dead-letters:", "parked-transactions", "pop"];

fn default_options(kind: OperationKind) -> OperationSpec {
    OperationSpec {
        kind,
        successor: None,
        topics: Vec::new(),
        waivers: Default::default(),
        discard_after: None,
        force: false,
    }
}

fn check_options(spec: &OperationSpec) -> Result<(), Status> {
    spec.successor.iter().try_for_each(|name| check_name("successor", name.as_str()))?;
    check_count("topics", spec.topics.len(), limits::WAIVERS)?;
    check_count("waivers", spec.waivers.len(), limits::WAIVERS)?;
    for (field, text) in spec
        .topics
        .iter()
        .map(|topic| ("topics", topic))
        .chain(spec.waivers.iter().map(|waiver| ("waivers", waiver)))
    {
        check_length(text, limits::TEXT_BYTES)
            .and_then(|()| check_text(text, limits::TEXT_BYTES))
            .map_err(|message| invalid(field, message))?;
    }
    let is_known = |waiver: &String| {
        WAIVER_KINDS.iter().any(|kind| {
            waiver.strip_prefix(kind).is_some_and(|name| name.is_empty() != kind.ends_with(':'))
        })
    };
    if let Some(waiver) = spec.waivers.iter().find(|waiver| !is_known(waiver)) {
        return Err(invalid(
            "waivers",
            format!(
                "{waiver:?} is not a known waiver; use one of {}",
                WAIVER_KINDS.join(", ").replace(':', ":NAME")
            ),
        ));
    }
    if spec.discard_after > Some(limits::DRAIN_DEADLINE) {
        return Err(invalid("discard_after_ms", "must be at most a year"));
    }
    Ok(())
}

fn status(
    cluster: &Cluster,
    name: &BrokerName,
    registered: &RegisteredBroker,
) -> api::BrokerStatus {
    let status = api::BrokerStatus {
        cluster: cluster.spec.name.to_string(),
        name: name.to_string(),
        master: registered.master.clone(),
        host: host(&registered.master).to_owned(),
        rocketmq: Some(tandem_wire::registered_broker_view(&registered_broker_view(
            name, registered,
        ))),
        finding: cluster.overall_verdict().brokers.get(name).map(Wire::to_wire),
        ..Default::default()
    };
    let Some(operation) = &registered.operation else { return status };
    api::BrokerStatus {
        operation: operation.kind.to_wire(),
        order: Some(operation.attribution.to_wire()),
        cancelled: operation.cancelled,
        old_address: operation.old_address.clone(),
        waivers: operation.waivers.to_wire(),
        discard_unix_ms: operation.discard_at.to_wire(),
        given_up: operation.given_up.clone(),
        ..status
    }
}

fn way(ScaleInOption { time, obstacle, drawbacks }: ScaleInOption) -> Option<api::BrokerWay> {
    Some(api::BrokerWay {
        estimate_ms: time.to_wire(),
        obstacle: obstacle.unwrap_or_default(),
        drawbacks,
    })
}

impl ApiService {
    fn registered_broker(
        &self,
        cluster: &str,
        broker: &str,
    ) -> Result<(Cluster, BrokerName, RegisteredBroker), Status> {
        let state = self.node.store.state();
        let (name, registered) = state.fleet().rocketmq_broker(cluster, broker).map_err(refuse)?;
        Ok((
            state.fleet().cluster(cluster).map_err(refuse)?.clone(),
            name.clone(),
            registered.clone(),
        ))
    }

    /// Reads what an assessment of the broker `name` needs.
    async fn read_cluster(
        &self,
        cluster: &Cluster,
        name: &BrokerName,
    ) -> Result<ClusterReading, Status> {
        let node = &*self.node;
        let (masters, access) =
            tokio::join!(node.read_masters(cluster), node.access_controls(cluster, false));
        let (ordered, _) =
            node.ordered_topics(cluster, &masters, (&GroupSurvey::default(), SURVEY_LIMIT)).await;
        let mut producers = Producers::default();
        if let Some(broker) = masters.connections.get(name).filter(|_| !ordered.is_empty()) {
            let listed = broker.producers().await;
            producers.direct =
                listed.map_err(|error| Status::failed_precondition(format!("{name}: {error}")))?;
            let proxied = node.proxied_clients(&cluster.spec.name).await;
            let digests: BTreeSet<u64> = proxied.producers.into_iter().collect();
            producers.direct.retain(|id| !digests.contains(&tandem_rocketmq::client_digest(id)));
            producers.proxied_topics = proxied.ordered_topics.into_iter().collect();
        }
        Ok(ClusterReading { inventories: masters.inventories, access, ordered, producers })
    }

    /// Catches up with the leader, has `prepare` make a step from the broker's current state, and commits
    /// that step.
    async fn scale(
        &self,
        caller: TokenSpec,
        (options, cluster, broker): (Option<api::ChangeOptions>, String, String),
        prepare: impl AsyncFnOnce(Cluster, BrokerName, RegisteredBroker) -> Result<ScaleStep, Status>,
    ) -> Result<Option<api::Outcome>, Status> {
        let _permit = self.slow_changes.enter()?;
        check_name("cluster", &cluster)?;
        check_name("broker", &broker)?;
        change::prepare(&self.node).await?;
        let (found, name, registered) = self.registered_broker(&cluster, &broker)?;
        let command =
            ScaleCommand { cluster: cluster.into(), step: prepare(found, name, registered).await? };
        self.commit(caller, options, Command::Scale(Box::new(command))).await
    }

    async fn begin(
        &self,
        caller: TokenSpec,
        which: (Option<api::ChangeOptions>, String, String),
        spec: OperationSpec,
    ) -> Result<Option<api::Outcome>, Status> {
        check_options(&spec)?;
        let prepare = async |cluster: Cluster, name: BrokerName, registered: RegisteredBroker| {
            let reading = match registered.operation {
                None => self.read_cluster(&cluster, &name).await?,
                Some(_) => ClusterReading::default(),
            };
            let found = Assessment::new(&spec, (&name, &registered), &reading);
            Ok(ScaleStep::Begin(name, spec.clone(), found))
        };
        self.scale(caller, which, prepare).await
    }
}

#[tonic::async_trait]
impl brokers_server::Brokers for ApiService {
    async fn list_brokers(
        &self,
        request: Request<api::ListBrokersRequest>,
    ) -> ApiResult<api::ListBrokersResponse> {
        let (_permit, api::ListBrokersRequest { cluster, broker }) =
            self.read(request, Right::Read)?;
        check_given_names([("cluster", &cluster), ("broker", &broker)])?;
        let (quorum, mut progress) =
            tokio::join!(self.node.consensus.catch_up(), self.node.broker_progress());
        let state = self.node.store.state();
        match (cluster.as_str(), broker.as_str()) {
            ("", _) => {}
            (cluster, "") => _ = state.fleet().cluster(cluster).map_err(refuse)?,
            (cluster, broker) => {
                _ = state.fleet().rocketmq_broker(cluster, broker).map_err(refuse)?
            }
        }
        let is = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
        let mut answer = api::ListBrokersResponse { quorum, ..Default::default() };
        for (name, found) in
            state.fleet().clusters().iter().filter(|(name, _)| is(&cluster, name.as_str()))
        {
            answer
                .warnings
                .extend(found.registry.problem().iter().map(|error| format!("{name}: {error}")));
            answer.warnings.extend(
                state
                    .fleet()
                    .crowded_hosts(name)
                    .iter()
                    .map(|host| format!("a host of {name} is crowded: {host}")),
            );
            let brokers =
                found.registry.brokers().iter().filter(|(name, _)| is(&broker, name.as_str()));
            answer.brokers.extend(brokers.take(ROWS - answer.brokers.len()).map(
                |(broker, registered)| {
                    api::BrokerStatus {
                        progress: progress
                            .remove(&(name.to_string(), broker.to_string()))
                            .filter(|_| registered.operation.is_some()),
                        ..status(found, broker, registered)
                    }
                },
            ));
        }
        Ok(Response::new(answer))
    }

    async fn plan_broker(
        &self,
        request: Request<api::PlanBrokerRequest>,
    ) -> ApiResult<api::PlanBrokerResponse> {
        let ((_, request), _permit) =
            (authorize(request, Right::Read)?, self.broker_reads.enter()?);
        check_name("cluster", &request.cluster)?;
        check_name("broker", &request.broker)?;
        inspect::check_has_key(&self.node)?;
        self.node.consensus.catch_up().await;
        let (cluster, name, registered) =
            self.registered_broker(&request.cluster, &request.broker)?;
        let refused =
            |error: RemotingError| Status::failed_precondition(format!("{name}: {error}"));
        let (broker, mut pace) = (
            self.node.connect_rocketmq(&cluster, &name).await.map_err(refused)?,
            DrainRate::default(),
        );
        pace.observe(&broker.contents().await.map_err(refused)?, &mut [], clock::tick());
        let (reading, ()) =
            tokio::join!(self.read_cluster(&cluster, &name), tokio::time::sleep(SAMPLE));
        let reading = reading?;
        let contents = broker.contents().await.map_err(refused)?;
        pace.observe(&contents, &mut [], clock::tick());

        let assessments = [OperationKind::Drain, OperationKind::Relocate]
            .map(|kind| Assessment::new(&default_options(kind), (&name, &registered), &reading));
        let remainders = contents.remainders(&others(&reading.inventories, &name));
        let copy_rate = Some(request.copy_bytes_per_second)
            .filter(|rate| *rate > 0)
            .unwrap_or(DEFAULT_COPY_RATE);
        let ScaleInComparison { drain, relocate, advice, reason } = ScaleInComparison::new(
            &cluster,
            assessments.each_ref(),
            (&contents, &remainders, &pace),
            copy_rate,
        );
        Ok(Response::new(api::PlanBrokerResponse {
            recommended: advice.to_wire().unwrap_or_default(),
            reason,
            drain: way(drain),
            relocate: way(relocate),
            backlog: remainders
                .iter()
                .filter(|remainder| remainder.is_lag)
                .map(|remainder| remainder.count)
                .sum(),
            consume_rate: pace.rate(),
            disk_bytes: contents.log.end.saturating_sub(contents.log.start),
        }))
    }

    async fn add_broker(
        &self,
        request: Request<api::AddBrokerRequest>,
    ) -> ApiResult<api::AddBrokerResponse> {
        let (caller, api::AddBrokerRequest { options, cluster, broker, topics }) =
            authorize(request, Right::Operate)?;
        let outcome = self
            .begin(
                caller,
                (options, cluster, broker),
                OperationSpec { topics, ..default_options(OperationKind::Add) },
            )
            .await?;
        Ok(Response::new(api::AddBrokerResponse { outcome }))
    }

    async fn drain_broker(
        &self,
        request: Request<api::DrainBrokerRequest>,
    ) -> ApiResult<api::DrainBrokerResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        let spec = OperationSpec {
            successor: optional_name(request.successor),
            waivers: request.waivers.into_iter().collect(),
            discard_after: request.discard_after_ms.map(Duration::from_millis),
            ..default_options(OperationKind::Drain)
        };
        let outcome =
            self.begin(caller, (request.options, request.cluster, request.broker), spec).await?;
        Ok(Response::new(api::DrainBrokerResponse { outcome }))
    }

    async fn retire_broker(
        &self,
        request: Request<api::RetireBrokerRequest>,
    ) -> ApiResult<api::RetireBrokerResponse> {
        let (caller, api::RetireBrokerRequest { options, cluster, broker, discard }) =
            authorize(request, Right::Operate)?;
        let prepare = async |cluster: Cluster, broker: BrokerName, _: RegisteredBroker| {
            let log_end = match async {
                self.node.connect_rocketmq(&cluster, &broker).await?.log_end().await
            }
            .await
            {
                Err(error @ RemotingError::Refused(_)) => {
                    return Err(Status::failed_precondition(format!("{broker}: {error}")));
                }
                answer => answer.ok(),
            };
            Ok(ScaleStep::Retire { broker, log_end, discard })
        };
        let outcome = self.scale(caller, (options, cluster, broker), prepare).await?;
        Ok(Response::new(api::RetireBrokerResponse { outcome }))
    }

    async fn relocate_broker(
        &self,
        request: Request<api::RelocateBrokerRequest>,
    ) -> ApiResult<api::RelocateBrokerResponse> {
        let (caller, api::RelocateBrokerRequest { options, cluster, broker, successor, force }) =
            authorize(request, Right::Operate)?;
        let spec = OperationSpec {
            successor: optional_name(successor),
            force,
            ..default_options(OperationKind::Relocate)
        };
        let outcome = self.begin(caller, (options, cluster, broker), spec).await?;
        Ok(Response::new(api::RelocateBrokerResponse { outcome }))
    }

    async fn cancel_broker(
        &self,
        request: Request<api::CancelBrokerRequest>,
    ) -> ApiResult<api::CancelBrokerResponse> {
        let (caller, api::CancelBrokerRequest { options, cluster, broker, force }) =
            authorize(request, Right::Operate)?;
        let prepare = async |_: Cluster, broker: BrokerName, _: RegisteredBroker| {
            Ok(ScaleStep::Cancel(broker, force))
        };
        let outcome = self.scale(caller, (options, cluster, broker), prepare).await?;
        Ok(Response::new(api::CancelBrokerResponse { outcome }))
    }
}
