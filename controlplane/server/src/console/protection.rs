//! The page for protected queues.

use askama::Template;
use tandem_core::spec::CopyMode;
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;
use tandem_wire::Wire;

use super::render::PageResult;
use super::session::Session;

#[derive(Template)]
#[template(path = "protection.html")]
struct Protection {
    /// The clusters that have protected queues, each with only those.
    clusters: Vec<api::ClusterBacklog>,
}

fn count(count: &Option<u64>) -> String {
    count.map_or("unknown".to_owned(), |count| count.to_string())
}

fn mode(protection: &api::QueueProtection) -> CopyMode {
    Wire::from_wire(protection.copy).unwrap_or_default()
}

pub(super) async fn page(session: Session) -> PageResult {
    let request = session.call(api::GetBacklogRequest::default());
    let mut clusters =
        session.message_of(session.console.service.get_backlog(request).await)?.clusters;
    clusters.iter_mut().for_each(|it| it.queues.retain(|queue| queue.protection.is_some()));
    clusters.retain(|it| !it.queues.is_empty());
    Ok(session.show("Protected queues", &Protection { clusters }))
}
