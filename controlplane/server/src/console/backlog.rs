//! The page of what waits in each queue, how much of it has a copy, and the moves and recoveries of backlogs.

use askama::Template;
use axum::extract::Query;
use axum::http::Uri;
use tandem_core::spec::CopyMode;
use tandem_core::tokens::Right;
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;
use tandem_wire::Wire;

use super::display;
use super::paging::{ListQuery, Page};
use super::render::PageResult;
use super::session::Session;

/// One cluster, without its queues.
struct Summary {
    it: api::ClusterBacklog,
    is_protected: bool,
}

struct Row {
    cluster: String,
    is_last_known: bool,
    queue: api::QueueBacklog,
}

#[derive(Template)]
#[template(path = "backlog.html")]
struct Backlog {
    q: String,
    clusters: Vec<Summary>,
    page: Page<Row>,
    may_operate: bool,
}

fn count(count: &Option<u64>) -> String {
    count.map_or("unknown".to_owned(), |count| count.to_string())
}

fn mode(protection: &api::QueueProtection) -> CopyMode {
    Wire::from_wire(protection.copy).unwrap_or_default()
}

pub(super) async fn page(session: Session, uri: Uri, Query(query): Query<ListQuery>) -> PageResult {
    let answer = session.console.service.get_backlog(session.call(Default::default())).await;
    let (mut clusters, mut rows, search) = (Vec::new(), Vec::new(), query.search());
    for mut it in session.message_of(answer)?.clusters {
        let is_protected = it.queues.iter().any(|queue| queue.protection.is_some());
        let queues = std::mem::take(&mut it.queues)
            .into_iter()
            .filter(|queue| search.finds([&*queue.queue, &queue.vhost]));
        rows.extend(queues.map(|queue| Row {
            cluster: it.cluster.clone(),
            is_last_known: !it.error.is_empty(),
            queue,
        }));
        clusters.push(Summary { it, is_protected });
    }
    rows.sort_by_key(|it| std::cmp::Reverse((it.queue.messages, it.queue.protection.is_some())));
    let (page, may_operate) = (Page::of(rows, &uri), session.may(Right::Operate));
    Ok(session.show("Backlog", &Backlog { q: query.q, clusters, page, may_operate }))
}
