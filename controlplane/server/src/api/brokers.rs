//! `tandem.v1.Brokers`: adding, draining, retiring and relocating RocketMQ brokers.

use std::time::Duration;

use tandem_core::access::{Right, TokenSpec};
use tandem_core::command::Command;
use tandem_core::directions::member_view;
use tandem_core::limits;
use tandem_core::names::{BrokerName, check_length, check_text};
use tandem_core::scaling::{
    Assessment, Comparison, Goal, Inventories, Member, Pace, ScaleOrder, ScaleStep, Way, Wish, host,
};
use tandem_core::state::Cluster;
use tandem_proto::v1::{self as api, brokers_server};
use tandem_rocketmq::Trouble;
use tandem_wire::{Wire, optional_name};
use tonic::{Request, Response, Status};

use super::auth::authorize;
use super::desk::{Answer, Desk};
use super::{ROWS, change, check_count, check_given_names, check_name, inspect, invalid, refuse};
use crate::clock;
use crate::rocketmq::others;

/// How long a plan watches the consumers. They commit every 5 s.
const SAMPLE: Duration = Duration::from_secs(6);
const DEFAULT_COPY_RATE: u64 = 100_000_000;
const WAIVER_KINDS: [&str; 6] =
    ["group:", "topic:", "broadcast:", "dead-letters:", "parked-transactions", "pop"];

fn wish(goal: Goal) -> Wish {
    Wish {
        goal,
        successor: None,
        topics: Vec::new(),
        waivers: Default::default(),
        discard_after: None,
        force: false,
    }
}

fn check_wish(wish: &Wish) -> Result<(), Status> {
    wish.successor.iter().try_for_each(|name| check_name("successor", name.as_str()))?;
    check_count("topics", wish.topics.len(), limits::WAIVERS)?;
    check_count("waivers", wish.waivers.len(), limits::WAIVERS)?;
    for (field, text) in wish
        .topics
        .iter()
        .map(|topic| ("topics", topic))
        .chain(wish.waivers.iter().map(|waiver| ("waivers", waiver)))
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
    if let Some(waiver) = wish.waivers.iter().find(|waiver| !is_known(waiver)) {
        return Err(invalid(
            "waivers",
            format!("{waiver:?} is none of {}", WAIVER_KINDS.join(", ").replace(':', ":NAME")),
        ));
    }
    if wish.discard_after > Some(limits::DRAIN_DEADLINE) {
        return Err(invalid("discard_after_ms", "must be at most a year"));
    }
    Ok(())
}

fn status(cluster: &Cluster, name: &BrokerName, member: &Member) -> api::BrokerStatus {
    let status = api::BrokerStatus {
        cluster: cluster.spec.name.to_string(),
        name: name.to_string(),
        master: member.master.clone(),
        host: host(&member.master).to_owned(),
        rocketmq: Some(tandem_wire::member_view(&member_view(name, member))),
        finding: cluster.headline().brokers.get(name).map(Wire::to_wire),
        ..Default::default()
    };
    let Some(task) = &member.task else { return status };
    api::BrokerStatus {
        operation: task.goal.to_wire(),
        order: Some(task.order.to_wire()),
        cancelled: task.cancelled,
        old_address: task.old_address.clone(),
        waivers: task.waivers.to_wire(),
        discard_unix_ms: task.discard_at.to_wire(),
        given_up: task.given_up.clone(),
        ..status
    }
}

fn way(Way { time, obstacle, drawbacks }: Way) -> Option<api::BrokerWay> {
    Some(api::BrokerWay {
        estimate_ms: time.to_wire(),
        obstacle: obstacle.unwrap_or_default(),
        drawbacks,
    })
}

impl Desk {
    fn member(&self, cluster: &str, broker: &str) -> Result<(Cluster, BrokerName, Member), Status> {
        let state = self.node.store.state();
        let (name, member) = state.member(cluster, broker).map_err(refuse)?;
        Ok((state.cluster(cluster).map_err(refuse)?.clone(), name.clone(), member.clone()))
    }

    /// Commits the step that `prepare` makes for a broker, as it is once this node has caught up.
    async fn scale(
        &self,
        caller: TokenSpec,
        (options, cluster, broker): (Option<api::ChangeOptions>, String, String),
        prepare: impl AsyncFnOnce(Cluster, BrokerName, Member) -> Result<ScaleStep, Status>,
    ) -> Result<Option<api::Outcome>, Status> {
        let _permit = self.errands.enter()?;
        check_name("cluster", &cluster)?;
        check_name("broker", &broker)?;
        change::prepare(&self.node).await?;
        let (found, name, member) = self.member(&cluster, &broker)?;
        let order =
            ScaleOrder { cluster: cluster.into(), step: prepare(found, name, member).await? };
        self.commit(caller, options, Command::Scale(Box::new(order))).await
    }

    async fn begin(
        &self,
        caller: TokenSpec,
        which: (Option<api::ChangeOptions>, String, String),
        wish: Wish,
    ) -> Result<Option<api::Outcome>, Status> {
        check_wish(&wish)?;
        let prepare = async |cluster: Cluster, name: BrokerName, member: Member| {
            let all = if member.task.is_none() {
                self.node.inventories(&cluster).await
            } else {
                Inventories::new()
            };
            let found = Assessment::new(&wish, (&name, &member), &all);
            Ok(ScaleStep::Begin(name, wish.clone(), found))
        };
        self.scale(caller, which, prepare).await
    }
}

#[tonic::async_trait]
impl brokers_server::Brokers for Desk {
    async fn list_brokers(
        &self,
        request: Request<api::ListBrokersRequest>,
    ) -> Answer<api::ListBrokersResponse> {
        let (_permit, api::ListBrokersRequest { cluster, broker }) =
            self.read(request, Right::Read)?;
        check_given_names([("cluster", &cluster), ("broker", &broker)])?;
        let (quorum, mut progress) =
            tokio::join!(self.node.consensus.catch_up(), self.node.broker_progress());
        let state = self.node.store.state();
        match (cluster.as_str(), broker.as_str()) {
            ("", _) => {}
            (cluster, "") => _ = state.cluster(cluster).map_err(refuse)?,
            (cluster, broker) => _ = state.member(cluster, broker).map_err(refuse)?,
        }
        let is = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
        let mut answer = api::ListBrokersResponse { quorum, ..Default::default() };
        for (name, found) in state.clusters.iter().filter(|(name, _)| is(&cluster, name.as_str())) {
            answer
                .warnings
                .extend(found.roll.trouble.iter().map(|trouble| format!("{name}: {trouble}")));
            answer.warnings.extend(
                state
                    .crowded_hosts(name)
                    .iter()
                    .map(|host| format!("a host of {name} is crowded: {host}")),
            );
            let members = found.roll.members.iter().filter(|(name, _)| is(&broker, name.as_str()));
            answer.brokers.extend(members.take(ROWS - answer.brokers.len()).map(
                |(broker, member)| {
                    api::BrokerStatus {
                        progress: progress
                            .remove(&(name.to_string(), broker.to_string()))
                            .filter(|_| member.task.is_some()),
                        ..status(found, broker, member)
                    }
                },
            ));
        }
        Ok(Response::new(answer))
    }

    async fn plan_broker(
        &self,
        request: Request<api::PlanBrokerRequest>,
    ) -> Answer<api::PlanBrokerResponse> {
        let ((_, request), _permit) = (authorize(request, Right::Read)?, self.looks.enter()?);
        check_name("cluster", &request.cluster)?;
        check_name("broker", &request.broker)?;
        inspect::check_has_key(&self.node)?;
        self.node.consensus.catch_up().await;
        let (cluster, name, member) = self.member(&request.cluster, &request.broker)?;
        let troubled = |trouble: Trouble| Status::failed_precondition(format!("{name}: {trouble}"));
        let (broker, mut pace) =
            (self.node.open(&cluster, &name).await.map_err(troubled)?, Pace::default());
        pace.read(&broker.holdings().await.map_err(troubled)?, &mut [], clock::tick());
        let (all, ()) = tokio::join!(self.node.inventories(&cluster), tokio::time::sleep(SAMPLE));
        let holdings = broker.holdings().await.map_err(troubled)?;
        pace.read(&holdings, &mut [], clock::tick());

        let (found, remains) = (
            Assessment::new(&wish(Goal::Drain), (&name, &member), &all),
            holdings.remains(&others(&all, &name)),
        );
        let copy_rate = Some(request.copy_bytes_per_second)
            .filter(|rate| *rate > 0)
            .unwrap_or(DEFAULT_COPY_RATE);
        let Comparison { drain, relocate, advice, reason } =
            Comparison::new(&cluster, &found, (&holdings, &remains, &pace), copy_rate);
        Ok(Response::new(api::PlanBrokerResponse {
            recommended: advice.to_wire().unwrap_or_default(),
            reason,
            drain: way(drain),
            relocate: way(relocate),
            backlog: remains.iter().filter(|remain| remain.is_lag).map(|remain| remain.count).sum(),
            consume_rate: pace.rate(),
            disk_bytes: holdings.log.end.saturating_sub(holdings.log.start),
        }))
    }

    async fn add_broker(
        &self,
        request: Request<api::AddBrokerRequest>,
    ) -> Answer<api::AddBrokerResponse> {
        let (caller, api::AddBrokerRequest { options, cluster, broker, topics }) =
            authorize(request, Right::Operate)?;
        let outcome = self
            .begin(caller, (options, cluster, broker), Wish { topics, ..wish(Goal::Add) })
            .await?;
        Ok(Response::new(api::AddBrokerResponse { outcome }))
    }

    async fn drain_broker(
        &self,
        request: Request<api::DrainBrokerRequest>,
    ) -> Answer<api::DrainBrokerResponse> {
        let (caller, request) = authorize(request, Right::Operate)?;
        let wish = Wish {
            successor: optional_name(request.successor),
            waivers: request.waivers.into_iter().collect(),
            discard_after: request.discard_after_ms.map(Duration::from_millis),
            ..wish(Goal::Drain)
        };
        let outcome =
            self.begin(caller, (request.options, request.cluster, request.broker), wish).await?;
        Ok(Response::new(api::DrainBrokerResponse { outcome }))
    }

    async fn retire_broker(
        &self,
        request: Request<api::RetireBrokerRequest>,
    ) -> Answer<api::RetireBrokerResponse> {
        let (caller, api::RetireBrokerRequest { options, cluster, broker, discard }) =
            authorize(request, Right::Operate)?;
        let prepare = async |cluster: Cluster, broker: BrokerName, _: Member| {
            let log_end =
                match async { self.node.open(&cluster, &broker).await?.log_end().await }.await {
                    Err(trouble @ Trouble::Refused(_)) => {
                        return Err(Status::failed_precondition(format!("{broker}: {trouble}")));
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
    ) -> Answer<api::RelocateBrokerResponse> {
        let (caller, api::RelocateBrokerRequest { options, cluster, broker, successor, force }) =
            authorize(request, Right::Operate)?;
        let wish = Wish { successor: optional_name(successor), force, ..wish(Goal::Relocate) };
        let outcome = self.begin(caller, (options, cluster, broker), wish).await?;
        Ok(Response::new(api::RelocateBrokerResponse { outcome }))
    }

    async fn cancel_broker(
        &self,
        request: Request<api::CancelBrokerRequest>,
    ) -> Answer<api::CancelBrokerResponse> {
        let (caller, api::CancelBrokerRequest { options, cluster, broker, force }) =
            authorize(request, Right::Operate)?;
        let prepare =
            async |_: Cluster, broker: BrokerName, _: Member| Ok(ScaleStep::Cancel(broker, force));
        let outcome = self.scale(caller, (options, cluster, broker), prepare).await?;
        Ok(Response::new(api::CancelBrokerResponse { outcome }))
    }
}
