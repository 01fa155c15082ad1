//! What the services for people share: the node, and the limits on calls at once.

use std::sync::Arc;

use tandem_core::access::{Right, TokenSpec};
use tandem_core::command::Command;
use tandem_proto::v1 as api;
use tandem_wire::Wire;
use tokio::sync::OwnedSemaphorePermit;
use tonic::{Request, Response, Status};

use super::auth::authorize;
use super::{Limit, change};
use crate::node::Node;

/// Reads and changes are limited apart, so that a flood of reads cannot keep an order out.
const READS: usize = 256;
const CHANGES: usize = 1_024;
/// Calls that read the brokers, which is work for those too.
const LOOKS: usize = 16;
/// Approvals, moves and keys, which also wait for the brokers.
const ERRANDS: usize = 128;
/// Each makes every node go through all its edges.
const EDGE_LISTS: usize = 4;
/// Each may copy the routes.
const PREVIEWS: usize = 2;

pub(super) type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct Desk {
    pub(crate) node: Arc<Node>,
    pub(super) reads: Limit,
    pub(super) changes: Limit,
    pub(super) looks: Limit,
    pub(super) errands: Limit,
    pub(super) edge_lists: Limit,
    /// Whether `commit` only says what would happen.
    rehearses: bool,
}

impl Desk {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            reads: Limit::new("reads at once", READS),
            changes: Limit::new("changes at once", CHANGES),
            looks: Limit::new("checks at once", LOOKS),
            errands: Limit::new("approvals, moves and keys at once", ERRANDS),
            edge_lists: Limit::new("lists of edges at once", EDGE_LISTS),
            rehearses: false,
        }
    }

    /// One whose orders change nothing. Only calls that end in [`Self::commit`] may be made on it.
    pub(crate) fn for_previews(node: Arc<Node>) -> Self {
        Self {
            changes: Limit::new("previews at once", PREVIEWS),
            rehearses: true,
            ..Self::new(node)
        }
    }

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
        if self.rehearses {
            return change::rehearse(&self.node, &caller, &options, command).await.map(Some);
        }
        change::commit(&self.node, &caller, options, command).await.map(Some)
    }
}

pub(super) fn from_wire<T: Wire>(form: T::Form) -> Result<T, Status> {
    T::from_wire(form).map_err(|error| Status::invalid_argument(error.to_string()))
}
