//! `tandem.v1.Routing`: what edges call.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::stream::BoxStream;
use tandem_core::base::check_text;
use tandem_core::base::limits::{RATE, TEXT_BYTES};
use tandem_core::fleet::Route;
use tandem_core::tokens::Right;
use tandem_names::quorum::RENAMED;
use tandem_proto::v1::{self as api, routing_server};
use tandem_rabbitmq::ManagementClient;
use tonic::{Request, Response, Status};

use super::auth::{Caller, authorize_edge};
use super::connection::Origin;
use super::quota::{ENTRY_BYTES, Quota};
use super::rocketmq_proxies;
use super::validate::{check_count, check_given_names, check_name, invalid, refuse};
use super::watch::{self, Watcher};
use crate::brokers::rabbitmq::call_any_broker;
use crate::limit::Limit;
use crate::node::Node;

const WATCHES: usize = 50_000;
const ROUTES_PER_WATCH: usize = 100_000;
const ROUTES_PER_REPORT: usize = 10_000;
const LOGINS: usize = 10_000;
const ROUTES_FOUND: usize = 10;
const ROUTES_LISTED: usize = 1_000;
/// How many `DescribeQueue` and `GetQueueProgress` calls may run at once. Each calls a broker.
const DESCRIPTIONS: usize = 64;
const QUEUE_NAME_BYTES: usize = 255;
const TROUBLES_PER_REPORT: usize = 100;

pub(super) struct Routing {
    node: Arc<Node>,
    watches: Limit,
    descriptions: Limit,
    resolves: metrics::Counter,
}

impl Routing {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            watches: Limit::new("watches", WATCHES),
            descriptions: Limit::new("descriptions of queues", DESCRIPTIONS),
            resolves: metrics::counter!("tandem_resolves_total"),
        }
    }

    /// Refuses an application that uses the name of another's edge.
    fn check_edge(&self, caller: &Caller, edge: &str) -> Result<(), Status> {
        match caller
            .application()
            .filter(|own| self.node.store.edges.is_foreign(edge, own.as_str()))
        {
            Some(own) => Err(Status::permission_denied(format!(
                "edge {edge} does not belong to application {own}"
            ))),
            None => Ok(()),
        }
    }

    fn check_serving(&self) -> Result<(), Status> {
        let witness =
            self.node.me().witness.then_some("the witness gives no directions; ask another node");
        witness
            .or_else(|| self.node.unready_reason())
            .map_or(Ok(()), |reason| Err(Status::unavailable(reason)))
    }
}

#[tonic::async_trait]
impl routing_server::Routing for Routing {
    type WatchStream = BoxStream<'static, Result<api::WatchResponse, Status>>;

    async fn resolve(
        &self,
        request: Request<api::ResolveRequest>,
    ) -> Result<Response<api::ResolveResponse>, Status> {
        let (caller, request) = authorize_edge(request, Right::Follow)?;
        self.check_serving()?;
        check_name("route", &request.route)?;
        check_name("site", &request.site)?;
        self.node.probes.wait_for_first_results().await;
        let consensus = &self.node.consensus;
        let quorum =
            if request.up_to_date { consensus.catch_up().await } else { consensus.has_quorum() };
        let state = self.node.store.state();
        caller.check_route(&state, &request.route)?;
        let mut overlay = self.node.overlay.lock();
        let directions =
            overlay.directions(&state, &request.route, &request.site).map_err(|refusal| {
                match request.up_to_date && !quorum {
                    true => Status::unavailable(format!(
                        "{refusal}, as far as this node knows without a quorum"
                    )),
                    false => refuse(refusal),
                }
            })?;
        self.resolves.increment(1);
        Ok(Response::new(api::ResolveResponse {
            directions: Some(tandem_wire::directions(&directions, state.epoch(), quorum)),
        }))
    }

    async fn watch(
        &self,
        request: Request<api::WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let connection = Origin::of(&request).serial;
        let quota: Option<Arc<Quota>> = request.extensions().get().cloned();
        let (caller, mut request) = authorize_edge(request, Right::Follow)?;
        self.check_serving()?;
        self.node.probes.wait_for_first_results().await;
        let api::WatchRequest { route, site, routes, edge, application, logins, .. } = &mut request;
        check_name("site", site)?;
        check_given_names([("edge", edge), ("application", application)])?;
        check_count("routes", routes.len(), ROUTES_PER_WATCH)?;
        check_count("logins", logins.len(), LOGINS)?;
        // A name that is invalid in any other way is reported as missing. It must not end a stream that valid
        // routes share.
        routes
            .iter()
            .chain(&*logins)
            .try_for_each(|name| check_text(name, TEXT_BYTES))
            .map_err(|message| invalid("routes", message))?;
        self.node.store.state().fleet().traffic_site(site).map_err(refuse)?;
        if let Caller::Key(holder) = &caller {
            if !application.is_empty() {
                caller.check_application(application)?;
            }
            *application = holder.application.to_string();
            logins.retain(|login| *login == holder.login);
        }
        self.check_edge(&caller, edge)?;
        if !route.is_empty() {
            check_name("route", route)?;
            caller.check_route(&self.node.store.state(), route)?;
            self.node.store.state().fleet().route(route).map_err(refuse)?;
            routes.push(route.clone());
        }
        let mut held = vec![self.watches.enter()?];
        if let Some(quota) = &quota {
            let bytes = routes.iter().chain(&*logins).map(|name| name.len() + ENTRY_BYTES).sum();
            held.extend([quota.watches.enter()?, quota.watch_bytes.enter_many(bytes)?]);
        }
        let watcher =
            Watcher::new(Arc::clone(&self.node), caller, request, connection, (quota, held));
        Ok(Response::new(watcher.into_stream()))
    }

    async fn check_key(
        &self,
        request: Request<api::CheckKeyRequest>,
    ) -> Result<Response<api::CheckKeyResponse>, Status> {
        let source = Origin::of(&request).ip;
        let (caller, api::CheckKeyRequest { topic_key, secret_key }) =
            authorize_edge(request, Right::Report)?;
        self.check_serving()?;
        check_text(&secret_key, TEXT_BYTES).map_err(|message| invalid("secret_key", message))?;
        // The key may have been issued or revoked a moment ago.
        self.node.consensus.catch_up().await;
        let holder = self.node.verify_key(source, Some(&topic_key), &secret_key)?;
        caller.check_application(holder.application.as_str())?;
        let state = self.node.store.state();
        let access = watch::versioned(tandem_wire::key_access(&state, &holder.login), &state);
        Ok(Response::new(api::CheckKeyResponse { access: Some(access) }))
    }

    async fn share(
        &self,
        request: Request<api::ShareRequest>,
    ) -> Result<Response<api::ShareResponse>, Status> {
        let (caller, request) = authorize_edge(request, Right::Report)?;
        self.check_serving()?;
        check_name("edge", &request.edge)?;
        check_count("claims", request.claims.len(), ROUTES_PER_REPORT)?;
        let mut claimed = BTreeSet::new();
        for claim in &request.claims {
            if !claimed.insert((&claim.application, &claim.topic)) {
                return Err(invalid("claims", "names the same application and topic twice"));
            }
            caller.check_application(&claim.application)?;
            check_name("topic", &claim.topic)?;
        }
        let shares = self.node.claim_shares(&request).await;
        shares.map(Response::new).ok_or_else(|| {
            Status::unavailable(
                "the leader does not answer, and only it can divide rate limits among edges",
            )
        })
    }

    async fn describe_queue(
        &self,
        request: Request<api::DescribeQueueRequest>,
    ) -> Result<Response<api::DescribeQueueResponse>, Status> {
        let (caller, api::DescribeQueueRequest { route, site, queue }) =
            authorize_edge(request, Right::Follow)?;
        self.check_serving()?;
        check_name("route", &route)?;
        check_name("site", &site)?;
        check_count("bytes in a queue's name", queue.len(), QUEUE_NAME_BYTES)?;
        let _turn = self.descriptions.enter()?;
        let (vhost, clusters) = {
            let state = self.node.store.state();
            caller.check_route(&state, &route)?;
            let directions = state.directions(&route, &site).map_err(refuse)?;
            // Access to a topic gives no right to look at the other queues of its vhost.
            let pairs = directions.pairs.iter().filter(|_| !directions.is_topic);
            let read = pairs
                .filter(|it| !state.fleet().is_rocketmq(it.pair))
                .flat_map(|it| &it.directions.consume);
            (
                directions.route.vhost.clone(),
                Vec::from_iter(read.map(|target| target.cluster.clone())),
            )
        };
        for cluster in clusters {
            let describe = async |api: ManagementClient| api.describe_queue(&vhost, &queue).await;
            if let Ok(found) =
                call_any_broker(self.node.rabbitmq_accesses_of(&cluster), describe).await
            {
                return Ok(Response::new(api::DescribeQueueResponse {
                    temporary: found.exclusive || found.auto_delete,
                    single_active_consumer: found.arguments["x-single-active-consumer"] == true,
                    // A translated queue is set up to behave as the classic queue that it stands for.
                    queue_type: found.arguments[RENAMED[0].1]
                        .as_str()
                        .unwrap_or(&found.kind)
                        .into(),
                }));
            }
        }
        Err(Status::not_found("no cluster that answers has that queue"))
    }

    async fn check_broker(
        &self,
        request: Request<api::CheckBrokerRequest>,
    ) -> Result<Response<api::CheckBrokerResponse>, Status> {
        let (_, api::CheckBrokerRequest { cluster, endpoint }) =
            authorize_edge(request, Right::Report)?;
        self.check_serving()?;
        let broker =
            self.node.store.state().fleet().clusters().get(cluster.as_str()).and_then(|found| {
                let broker = found.spec.brokers.iter().find(|broker| broker.amqp == endpoint);
                broker.map(|broker| broker.name.clone())
            });
        let may_be_cut_off =
            broker.is_some_and(|broker| self.node.probes.may_be_cut_off(&cluster, &broker));
        Ok(Response::new(api::CheckBrokerResponse { may_be_cut_off }))
    }

    async fn announce(
        &self,
        request: Request<api::AnnounceRequest>,
    ) -> Result<Response<api::AnnounceResponse>, Status> {
        let source = Origin::of(&request).ip;
        let (_, request) = authorize_edge(request, Right::Proxy)?;
        self.check_serving()?;
        rocketmq_proxies::announce(&self.node, request, source).await.map(Response::new)
    }

    async fn get_queue_progress(
        &self,
        request: Request<api::GetQueueProgressRequest>,
    ) -> Result<Response<api::GetQueueProgressResponse>, Status> {
        let (_, request) = authorize_edge(request, Right::Proxy)?;
        self.check_serving()?;
        let _turn = self.descriptions.enter()?;
        rocketmq_proxies::queue_progress(&self.node, request).await.map(Response::new)
    }

    async fn find_routes(
        &self,
        request: Request<api::FindRoutesRequest>,
    ) -> Result<Response<api::FindRoutesResponse>, Status> {
        let (caller, api::FindRoutesRequest { vhost }) = authorize_edge(request, Right::Follow)?;
        self.check_serving()?;
        let state = self.node.store.state();
        // A topic is only part of a vhost, so it is not a route for that vhost.
        let whole = state.fleet().routes().values().filter(|route| route.topic.is_none());
        let routes: Vec<_> = match state.fleet().routes().get(vhost.as_str()) {
            Some(route) => vec![route],
            None if vhost.is_empty() => whole.take(ROUTES_LISTED).collect(),
            None => {
                let has_vhosts = |route: &&Route| {
                    !route.spec.pairs.keys().any(|pair| state.fleet().is_rocketmq(pair))
                };
                whole
                    .filter(|route| route.spec.vhost == vhost)
                    .filter(has_vhosts)
                    .take(ROUTES_FOUND)
                    .collect()
            }
        };
        let routes = routes.into_iter().map(|route| route.spec.name.to_string());
        let routes = routes.filter(|route| caller.reaches(&state, route)).collect();
        Ok(Response::new(api::FindRoutesResponse { routes }))
    }

    async fn lease(
        &self,
        request: Request<api::LeaseRequest>,
    ) -> Result<Response<api::LeaseResponse>, Status> {
        let (caller, request) = authorize_edge(request, Right::Report)?;
        self.check_serving()?;
        check_name("pair", &request.pair)?;
        let has_topic_on_pair = |application| {
            let state = self.node.store.state();
            let pairs = state.apps().pairs_of(state.fleet(), application);
            pairs.iter().any(|pair| pair.as_str() == request.pair)
        };
        if let Some(own) = caller.application()
            && !has_topic_on_pair(own)
        {
            return Err(Status::permission_denied(format!(
                "application {own} has no topic on {}",
                request.pair
            )));
        }
        let up_to_date = self.node.consensus.catch_up().await;
        let state = self.node.store.state();
        // Until a new epoch's first entry is applied, the lease state is still that of the old one.
        if !up_to_date || state.epoch().number != self.node.consensus.epoch().0 {
            return Err(Status::unavailable("this node has no quorum, so it grants no lease"));
        }
        let cluster = state
            .failover()
            .leasable_cluster(&request.pair)
            .map(ToString::to_string)
            .unwrap_or_default();
        Ok(Response::new(api::LeaseResponse {
            cluster,
            length_ms: tandem_core::failover::LEASE_DURATION.as_millis() as u64,
        }))
    }

    async fn report(
        &self,
        request: Request<api::ReportRequest>,
    ) -> Result<Response<api::ReportResponse>, Status> {
        let quota: Option<Arc<Quota>> = request.extensions().get().cloned();
        let (caller, mut report) = authorize_edge(request, Right::Report)?;
        self.check_serving()?;
        check_name("edge", &report.edge)?;
        check_name("site", &report.site)?;
        check_count("routes", report.routes.len(), ROUTES_PER_REPORT)?;
        check_count("troubles", report.troubles.len(), TROUBLES_PER_REPORT)?;
        check_count("copies", report.copies.len(), TROUBLES_PER_REPORT)?;
        check_count("usage", report.usage.len(), ROUTES_PER_REPORT)?;
        check_count("logins", report.logins.len(), LOGINS)?;
        check_count("used_logins", report.used_logins.len(), LOGINS)?;
        self.check_edge(&caller, &report.edge)?;
        let state = self.node.store.state();
        report.routes.retain(|route| caller.reaches(&state, &route.route));
        report.logins.retain(|login| match &caller {
            Caller::Key(holder) => *login == holder.login,
            Caller::Token(_) => login.len() <= TEXT_BYTES,
        });
        // Other teams are told to send their secrets there.
        if matches!(caller, Caller::Key(_)) || check_text(&report.url, TEXT_BYTES).is_err() {
            report.url.clear();
        }
        report.usage.retain(|usage| {
            let is_sane = |rate: &f64| (0.0..=RATE as f64).contains(rate);
            caller.check_application(&usage.application).is_ok()
                && state.apps().grant(&usage.application, &usage.topic).is_ok()
                && [usage.publish_rate, usage.consume_rate].iter().all(is_sane)
        });
        let site = ("site", state.fleet().traffic_site(&report.site).map_err(refuse)?.to_string());

        for failure in report
            .troubles
            .iter()
            .filter(|failure| state.fleet().clusters().contains_key(failure.cluster.as_str()))
        {
            tracing::debug!(edge = report.edge, cluster = failure.cluster, detail = ?failure.detail.chars().take(200).collect::<String>(), "an edge reports a cluster failure");
            metrics::counter!(
                "tandem_edge_troubles_total",
                &[site.clone(), ("cluster", failure.cluster.clone())]
            )
            .increment(1);
            self.node.probes.probe_now(&failure.cluster);
        }
        for copies in report
            .copies
            .iter()
            .filter(|it| state.fleet().clusters().contains_key(it.cluster.as_str()))
        {
            metrics::counter!("tandem_uncopied_messages_total", "cluster" => copies.cluster.clone()).increment(copies.uncopied);
            self.node.store.copies.reported(copies);
        }
        for usage in report.usage.iter().filter(|it| it.unroutable > 0) {
            metrics::counter!("tandem_unroutable_messages_total").increment(usage.unroutable);
            self.node.store.edges.count_unroutable(usage);
        }
        self.node.store.edges.reported(&report, &state, quota.as_ref().map(|it| &it.edge_bytes))?;
        let lagging = report.routes.iter().any(|route| {
            let current = state.directions(&route.route, &report.site);
            current.is_ok_and(|current| {
                (route.epoch, route.revision) < (state.epoch().number, current.revision)
            })
        });
        metrics::counter!(
            "tandem_edge_reports_total",
            &[site.clone(), ("lagging", lagging.to_string())]
        )
        .increment(1);
        let total = |count: fn(&api::RouteReport) -> u64| {
            report.routes.iter().map(count).fold(0, u64::saturating_add)
        };
        for (direction, count) in [
            ("published", total(|route| route.published)),
            ("consumed", total(|route| route.consumed)),
        ] {
            metrics::counter!(
                "tandem_edge_messages_total",
                &[site.clone(), ("direction", direction.to_owned())]
            )
            .increment(count);
        }
        Ok(Response::new(api::ReportResponse {}))
    }
}
