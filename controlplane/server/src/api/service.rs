//! The type behind the Admin, Access, Placement and Brokers services, with its limits on concurrent calls.

use std::sync::Arc;

use tandem_core::state::Command;
use tandem_core::tokens::{Right, TokenSpec};
use tandem_proto::v1 as api;
use tandem_wire::Wire;
use tokio::sync::OwnedSemaphorePermit;
use tonic::{Request, Response, Status};

use super::auth::authorize;
use super::change;
use crate::limit::Limit;
use crate::node::Node;

/// Reads and changes have separate limits, so that a flood of reads cannot keep an operator's command out.
const READS: usize = 256;
const CHANGES: usize = 1_024;
/// Calls that read the brokers, and so put load on the brokers too.
const BROKER_READS: usize = 16;
/// Approvals, moves and changes of keys, which also wait for the brokers.
const SLOW_CHANGES: usize = 128;
/// Listings of edges. Each makes every node go through all its edges.
const EDGE_LISTS: usize = 4;
/// Previews in the console. Each may copy all the routes.
const PREVIEWS: usize = 2;

pub(super) type ApiResult<T> = Result<Response<T>, Status>;

/// Implements every gRPC service but Routing. The console calls it directly.
pub(crate) struct ApiService {
    pub(crate) node: Arc<Node>,
    pub(super) reads: Limit,
    pub(super) changes: Limit,
    pub(super) broker_reads: Limit,
    pub(super) slow_changes: Limit,
    pub(super) edge_lists: Limit,
    /// Whether [`Self::commit`] only reports what would happen.
    is_dry_run: bool,
}

impl ApiService {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            reads: Limit::new("reads at once", READS),
            changes: Limit::new("changes at once", CHANGES),
            broker_reads: Limit::new("checks at once", BROKER_READS),
            slow_changes: Limit::new("approvals, moves and keys at once", SLOW_CHANGES),
            edge_lists: Limit::new("lists of edges at once", EDGE_LISTS),
            is_dry_run: false,
        }
    }

    /// Returns a service in dry-run mode. Use it only for calls that make their change through
    /// [`Self::commit`]: any other call would really be carried out.
    pub(crate) fn for_previews(node: Arc<Node>) -> Self {
        Self {
            changes: Limit::new("previews at once", PREVIEWS),
            is_dry_run: true,
            ..Self::new(node)
        }
    }

    /// Checks that the caller has `right`, and takes a permit for a read.
    pub(super) fn read<T>(
        &self,
        request: Request<T>,
        right: Right,
    ) -> Result<(OwnedSemaphorePermit, T), Status> {
        let (_, request) = authorize(request, right)?;
        Ok((self.reads.enter()?, request))
    }

    pub(super) async fn commit(
        &self,
        caller: TokenSpec,
        options: Option<api::ChangeOptions>,
        command: Command,
    ) -> Result<Option<api::Outcome>, Status> {
        let _permit = self.changes.enter()?;
        if self.is_dry_run {
            return change::dry_run(&self.node, &caller, &options, command).await.map(Some);
        }
        change::commit(&self.node, &caller, options, command).await.map(Some)
    }
}

pub(super) fn from_wire<T: Wire>(form: T::Form) -> Result<T, Status> {
    T::from_wire(form).map_err(|error| Status::invalid_argument(error.to_string()))
}
