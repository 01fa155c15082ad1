//! Converts the move of a cluster's backlog, and the commands that change it.

use tandem_core::base::ClusterName;
use tandem_core::fleet::{BacklogMove, BacklogProgress, BacklogStep};
use tandem_proto::v1 as api;

use crate::primitives::wire_struct;
use crate::store::backlog_order::{Progress, Step};
use crate::{Wire, WireError, store};

wire_struct!(
    BacklogMove as api::BacklogMove:
    since, to, moved, detail, is_done = done, is_cancelled = cancelled; order
);
wire_struct!(BacklogProgress as Progress: since, moved, detail, is_done = done);

pub(crate) fn order_to_wire(cluster: &ClusterName, step: &BacklogStep) -> store::BacklogOrder {
    let step = match step {
        BacklogStep::Start => Step::Start(true),
        BacklogStep::Cancel => Step::Cancel(true),
        BacklogStep::Progress(progress) => Step::Progress(progress.to_wire()),
    };
    store::BacklogOrder { cluster: cluster.to_string(), step: Some(step) }
}

pub(crate) fn step_from_wire(step: Option<Step>) -> Result<BacklogStep, WireError> {
    Ok(match step.ok_or(WireError::Field("a backlog's step"))? {
        Step::Start(_) => BacklogStep::Start,
        Step::Cancel(_) => BacklogStep::Cancel,
        Step::Progress(progress) => BacklogStep::Progress(Wire::from_wire(progress)?),
    })
}
