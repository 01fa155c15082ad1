//! The page for operators' commands. Each one is first previewed on a copy of the state, and carried out only
//! when it is confirmed.

use askama::Template;
use axum::Form;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use tandem_core::tokens::Right;
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;
use tandem_proto::v1::brokers_server::Brokers;
use tandem_proto::v1::placement_server::Placement;
use tonic::Status;

use super::display;
use super::render::{PageResult, ResultPage};
use super::session::Session;
use crate::api::ApiService;

#[derive(Default, Template)]
#[template(path = "orders.html")]
struct Forms {
    sites: Vec<String>,
    pairs: Vec<String>,
    clusters: Vec<String>,
    rocketmq: Vec<String>,
}

pub(super) async fn forms(session: Session) -> PageResult {
    session.needs(Right::Operate)?;
    let state = session.node().store.state();
    let forms = Forms {
        sites: state.fleet().traffic_sites().map(|(site, _)| site.to_string()).collect(),
        pairs: state.fleet().pairs().keys().map(ToString::to_string).collect(),
        clusters: state.fleet().clusters().keys().map(ToString::to_string).collect(),
        rocketmq: state
            .fleet()
            .clusters()
            .iter()
            .filter(|(_, cluster)| cluster.is_rocketmq())
            .map(|(name, _)| name.to_string())
            .collect(),
    };
    drop(state);
    Ok(session.show("Orders", &forms))
}

/// The fields of all the forms for orders. `verb` says which form was sent.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct CommandForm {
    pub(super) verb: String,
    pub(super) pair: String,
    cluster: String,
    broker: String,
    site: String,
    route: String,
    pub(super) to: String,
    pub(super) waivers: String,
    pub(super) force: bool,
    reason: String,
    request_id: String,
}

/// Makes a call, and returns the lines of its outcome.
macro_rules! order {
    ($session:ident, $service:ident.$method:ident($request:expr)) => {
        Ok(display::outcome($service.$method($session.call($request)).await?.into_inner().outcome))
    };
}

impl CommandForm {
    fn options(&self) -> Option<api::ChangeOptions> {
        Some(api::ChangeOptions {
            request_id: self.request_id.clone(),
            if_revision: None,
            note: self.reason.clone(),
        })
    }

    async fn order_for_traffic(
        self,
        session: &Session,
        service: &ApiService,
    ) -> Result<Vec<String>, Status> {
        let (options, broker) = (self.options(), self.broker.trim().to_owned());
        let Self { verb, pair, cluster, site, to, force, .. } = self;
        match verb.as_str() {
            "switch" => {
                let request =
                    api::SwitchRequest { options, pair, to, site, force, old_side_fenced: false };
                order!(session, service.switch(request))
            }
            "start-maintenance" | "end-maintenance" => {
                let request = api::SetMaintenanceRequest {
                    options,
                    cluster,
                    broker,
                    on: verb == "start-maintenance",
                    force,
                };
                order!(session, service.set_maintenance(request))
            }
            "freeze" | "resume" => {
                let request = api::SetFreezeRequest { options, pair, on: verb == "freeze" };
                order!(session, service.set_freeze(request))
            }
            "drill" | "quiet-drill" => {
                let terms = Some(api::DrillTerms {
                    own_messages_only: verb == "quiet-drill",
                    ..Default::default()
                });
                let request = api::StartDrillRequest { options, pair, terms, force };
                order!(session, service.start_drill(request))
            }
            "abort-drill" => {
                order!(session, service.abort_drill(api::AbortDrillRequest { options, pair }))
            }
            _ => Err(Status::invalid_argument("there is no such order")),
        }
    }

    async fn order_for_broker(
        self,
        session: &Session,
        service: &ApiService,
    ) -> Result<Vec<String>, Status> {
        let (options, broker) = (self.options(), self.broker.trim().to_owned());
        let Self { verb, cluster, force, waivers, .. } = self;
        match verb.as_str() {
            "add-broker" => {
                let request =
                    api::AddBrokerRequest { options, cluster, broker, topics: Vec::new() };
                order!(session, service.add_broker(request))
            }
            "drain-broker" => {
                let request = api::DrainBrokerRequest {
                    options,
                    cluster,
                    broker,
                    waivers: display::names(&waivers),
                    ..Default::default()
                };
                order!(session, service.drain_broker(request))
            }
            "relocate-broker" => {
                let request = api::RelocateBrokerRequest {
                    options,
                    cluster,
                    broker,
                    successor: String::new(),
                    force,
                };
                order!(session, service.relocate_broker(request))
            }
            "retire-broker" => {
                let request = api::RetireBrokerRequest { options, cluster, broker, discard: force };
                order!(session, service.retire_broker(request))
            }
            "cancel-broker" => {
                let request = api::CancelBrokerRequest { options, cluster, broker, force };
                order!(session, service.cancel_broker(request))
            }
            _ => Err(Status::invalid_argument("there is no such order")),
        }
    }

    /// A sync has a dry run of its own, and would be carried out by the service for previews too.
    async fn sync(self, session: &Session, dry_run: bool) -> Result<Vec<String>, Status> {
        let request = api::SyncRequest {
            options: self.options(),
            pair: self.pair,
            from: self.cluster,
            dry_run,
            ..Default::default()
        };
        let api::SyncResponse { differences, count, .. } =
            session.console.service.sync(session.call(request)).await?.into_inner();
        let more = count.saturating_sub(differences.len() as u64);
        let lines = differences.into_iter().map(
            |api::Difference { cluster, action, description, withheld, .. }| {
                let withheld = if withheld {
                    ". This is left as it is, since it may hold messages"
                } else {
                    ""
                };
                format!("On {cluster}: {action} {description}{withheld}")
            },
        );
        let last = [
            (more > 0).then(|| format!("And {more} more.")),
            (count > 0 && !dry_run).then(|| {
                "Tandem is making these changes. Readiness shows any that are left.".into()
            }),
            (count == 0).then(|| "The clusters do not differ.".into()),
        ];
        Ok(lines.chain(last.into_iter().flatten()).collect())
    }

    async fn submit(self, session: &Session, is_preview: bool) -> Result<Vec<String>, Status> {
        let service =
            if is_preview { &session.console.previews } else { &*session.console.service };
        let (options, route) = (self.options(), self.route.trim().to_owned());
        let Self { verb, pair, cluster, to, force, .. } = self.clone();
        let cancel = verb.starts_with("cancel");
        match verb.as_str() {
            "move" => {
                let request =
                    api::StartMoveRequest { options, route, to, from: String::new(), force };
                order!(session, service.start_move(request))
            }
            "cancel-move" => {
                order!(session, service.cancel_move(api::CancelMoveRequest { options, route }))
            }
            "drain-pair" => order!(
                session,
                service.drain_pair(api::DrainPairRequest { options, pair, to, force })
            ),
            "open-pair" => {
                order!(session, service.open_pair(api::OpenPairRequest { options, pair }))
            }
            "move-backlog" | "cancel-backlog-move" => order!(
                session,
                service.move_backlog(api::MoveBacklogRequest { options, cluster, cancel })
            ),
            "recover-backlog" | "cancel-recovery" => {
                let request =
                    api::RecoverBacklogRequest { options, cluster, cancel, dry_run: false };
                order!(session, service.recover_backlog(request))
            }
            "sync" => self.sync(session, is_preview).await,
            _ if verb.ends_with("-broker") => self.order_for_broker(session, service).await,
            _ => self.order_for_traffic(session, service).await,
        }
    }
}

#[derive(Default, Template)]
#[template(path = "preview.html")]
struct Preview {
    form: CommandForm,
    lines: Vec<String>,
    consequences: Vec<&'static str>,
    /// A refusal that force would overrule.
    refusal: Option<String>,
}

pub(super) async fn preview(session: Session, Form(form): Form<CommandForm>) -> PageResult {
    match form.clone().submit(&session, true).await {
        Ok(lines) => {
            let consequences = form.consequences(&session.node().store.state());
            Ok(session.show("Preview", &Preview { form, lines, consequences, refusal: None }))
        }
        Err(status)
            if !form.force && display::for_browser(status.message()).contains("use Force") =>
        {
            let page =
                Preview { form, refusal: Some(status.message().to_owned()), ..Preview::default() };
            Ok((StatusCode::CONFLICT, session.show("Refused", &page)).into_response())
        }
        Err(status) => Err(session.fail(&status)),
    }
}

pub(super) async fn confirm(session: Session, Form(form): Form<CommandForm>) -> PageResult {
    let lines = form.submit(&session, false).await.map_err(|status| session.fail(&status))?;
    Ok(session.show("Done", &ResultPage { lines, ..ResultPage::default() }))
}
