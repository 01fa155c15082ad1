//! The page for operators' commands. Each one is first previewed on a copy of the state, and carried out only
//! when it is confirmed.

use askama::Template;
use axum::Form;
use serde::Deserialize;
use tandem_core::tokens::Right;
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;
use tandem_proto::v1::brokers_server::Brokers;
use tandem_proto::v1::placement_server::Placement;
use tonic::Status;

use super::display;
use super::render::{ErrorPage, PageResult, ResultPage};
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

/// The fields of all the forms on the page. `verb` says which form was sent.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct CommandForm {
    verb: String,
    pair: String,
    cluster: String,
    broker: String,
    site: String,
    route: String,
    to: String,
    force: bool,
    reason: String,
    request_id: String,
}

impl CommandForm {
    /// Describes what the command leads to, beyond the log entry that the preview shows.
    fn consequences(&self) -> &'static str {
        match self.verb.as_str() {
            "switch" => {
                "Publishers stay on the chosen cluster until you switch them back, or that cluster fails. Consumers keep reading from both clusters."
            }
            "start-maintenance" => {
                "Publishers are moved away. Consumers stay connected, so that the queues drain."
            }
            "freeze" => {
                "Until you resume, Tandem will not fail over or move publishers back automatically, even if a cluster fails."
            }
            "drill" => {
                "The drill moves real publishers to the other cluster and back, one site at a time. It sends numbered test messages to check for loss."
            }
            "quiet-drill" => {
                "Only the drill's test messages move to the other cluster. Real publishers stay where they are."
            }
            "move" | "drain-pair" => {
                "Tandem creates the topology on the new pair, attaches consumers to it, and then moves the publishers. It then blocks publishing to the old pair, and stops using that pair once the old queues are empty."
            }
            "drain-broker" => {
                "The broker stops accepting writes. Once it is empty, it is marked as drained and you can retire it."
            }
            _ => "",
        }
    }

    async fn submit(
        self,
        session: &Session,
        service: &ApiService,
    ) -> Result<Vec<String>, ErrorPage> {
        let Self { verb, pair, cluster, site, to, force, .. } = self;
        let [broker, route] = [self.broker, self.route].map(|name| name.trim().to_owned());
        let options = Some(api::ChangeOptions {
            request_id: self.request_id,
            if_revision: None,
            note: self.reason,
        });
        macro_rules! call {
            ($method:ident, $request:expr) => {
                session.message_of(service.$method(session.call($request)).await)?.outcome
            };
        }
        let drill_options = Some(api::DrillTerms {
            own_messages_only: verb == "quiet-drill",
            ..Default::default()
        });
        Ok(display::outcome(match verb.as_str() {
            "switch" => call!(
                switch,
                api::SwitchRequest { options, pair, to, site, force, old_side_fenced: false }
            ),
            "start-maintenance" | "end-maintenance" => call!(
                set_maintenance,
                api::SetMaintenanceRequest {
                    options,
                    cluster,
                    broker,
                    on: verb == "start-maintenance",
                    force
                }
            ),
            "freeze" | "resume" => {
                call!(set_freeze, api::SetFreezeRequest { options, pair, on: verb == "freeze" })
            }
            "drill" | "quiet-drill" => {
                call!(
                    start_drill,
                    api::StartDrillRequest { options, pair, terms: drill_options, force }
                )
            }
            "abort-drill" => call!(abort_drill, api::AbortDrillRequest { options, pair }),
            "move" => call!(
                start_move,
                api::StartMoveRequest { options, route, to, from: String::new(), force }
            ),
            "cancel-move" => call!(cancel_move, api::CancelMoveRequest { options, route }),
            "drain-pair" => call!(drain_pair, api::DrainPairRequest { options, pair, to, force }),
            "open-pair" => call!(open_pair, api::OpenPairRequest { options, pair }),
            "drain-broker" => call!(
                drain_broker,
                api::DrainBrokerRequest { options, cluster, broker, ..Default::default() }
            ),
            "retire-broker" => call!(
                retire_broker,
                api::RetireBrokerRequest { options, cluster, broker, discard: false }
            ),
            "cancel-broker" => call!(
                cancel_broker,
                api::CancelBrokerRequest { options, cluster, broker, force: false }
            ),
            _ => return Err(session.fail(&Status::invalid_argument("there is no such command"))),
        }))
    }
}

#[derive(Template)]
#[template(path = "preview.html")]
struct Preview {
    form: CommandForm,
    lines: Vec<String>,
}

pub(super) async fn preview(session: Session, Form(form): Form<CommandForm>) -> PageResult {
    let lines = form.clone().submit(&session, &session.console.previews).await?;
    Ok(session.show("Preview", &Preview { form, lines }))
}

pub(super) async fn confirm(session: Session, Form(form): Form<CommandForm>) -> PageResult {
    let lines = form.submit(&session, &session.console.service).await?;
    Ok(session.show("Done", &ResultPage { lines, ..ResultPage::default() }))
}
