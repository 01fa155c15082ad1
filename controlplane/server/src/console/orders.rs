//! Operators' orders. Each is first rehearsed on a copy of the state, and given only when confirmed.

use askama::Template;
use axum::Form;
use serde::Deserialize;
use tandem_core::access::Right;
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;
use tandem_proto::v1::brokers_server::Brokers;
use tandem_proto::v1::placement_server::Placement;
use tonic::Status;

use super::session::Visit;
use super::{Failure, Page, Told, words};
use crate::api::Desk;

#[derive(Default, Template)]
#[template(path = "orders.html")]
struct Forms {
    sites: Vec<String>,
    pairs: Vec<String>,
    clusters: Vec<String>,
    rocketmq: Vec<String>,
}

pub(super) async fn forms(visit: Visit) -> Page {
    visit.needs(Right::Operate)?;
    let state = visit.node().store.state();
    let forms = Forms {
        sites: state.traffic_sites().map(|(site, _)| site.to_string()).collect(),
        pairs: state.pairs.keys().map(ToString::to_string).collect(),
        clusters: state.clusters.keys().map(ToString::to_string).collect(),
        rocketmq: state
            .clusters
            .iter()
            .filter(|(_, cluster)| cluster.is_rocketmq())
            .map(|(name, _)| name.to_string())
            .collect(),
    };
    drop(state);
    Ok(visit.show("Orders", &forms))
}

/// The fields of every form.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Order {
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

impl Order {
    /// What follows, beyond the entry that the rehearsal shows.
    fn sequel(&self) -> &'static str {
        match self.verb.as_str() {
            "switch" => {
                "Publishers stay there until you switch them back, or that cluster fails. Consumers go on reading both clusters."
            }
            "start-maintenance" => "Its publishers leave. Its consumers stay, so that it drains.",
            "freeze" => {
                "No failover and no return is made until you resume, whatever happens to a cluster."
            }
            "drill" => {
                "The real publishers of one site at a time go to the other cluster and come back, while numbered messages are counted."
            }
            "quiet-drill" => "Only the drill's own messages change clusters.",
            "move" | "drain-pair" => {
                "The topology is made on the new pair, consumers attach, and publishers shift. The old pair is then fenced, and left when it is empty."
            }
            "drain-broker" => {
                "Its writes stop. It is called drained when it holds nothing, and can then be retired."
            }
            _ => "",
        }
    }

    async fn give(self, visit: &Visit, desk: &Desk) -> Result<Vec<String>, Failure> {
        let Self { verb, pair, cluster, site, to, force, .. } = self;
        let [broker, route] = [self.broker, self.route].map(|name| name.trim().to_owned());
        let options = Some(api::ChangeOptions {
            request_id: self.request_id,
            if_revision: None,
            note: self.reason,
        });
        macro_rules! call {
            ($method:ident, $request:expr) => {
                visit.take(desk.$method(visit.call($request)).await)?.outcome
            };
        }
        let terms = Some(api::DrillTerms {
            own_messages_only: verb == "quiet-drill",
            ..Default::default()
        });
        Ok(words::outcome(match verb.as_str() {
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
                call!(start_drill, api::StartDrillRequest { options, pair, terms, force })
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
            _ => return Err(visit.fail(&Status::invalid_argument("there is no such order"))),
        }))
    }
}

#[derive(Template)]
#[template(path = "preview.html")]
struct Preview {
    order: Order,
    lines: Vec<String>,
}

pub(super) async fn preview(visit: Visit, Form(order): Form<Order>) -> Page {
    let lines = order.clone().give(&visit, &visit.console.previews).await?;
    Ok(visit.show("Preview", &Preview { order, lines }))
}

pub(super) async fn confirm(visit: Visit, Form(order): Form<Order>) -> Page {
    let lines = order.give(&visit, &visit.console.desk).await?;
    Ok(visit.show("Done", &Told { lines, ..Told::default() }))
}
