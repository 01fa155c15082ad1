//! The page of events, and the paging of any list of them.

use askama::Template;
use axum::extract::Query;
use axum::http::Uri;
use serde::Deserialize;
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;

use super::display;
use super::paging::{Page, with_parameter};
use super::render::{ErrorPage, PageResult};
use super::session::Session;

/// How many events are counted and paged at a time.
const EVENTS_READ: usize = 5_000;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct EventFilter {
    pub(super) before: u64,
    q: String,
    pair: String,
    route: String,
}

/// One page of events, newest first.
pub(super) struct History {
    pub(super) page: Page<api::Event>,
    /// On the last page, the address of any events that were too old to be counted.
    pub(super) older: Option<String>,
}

impl History {
    pub(super) async fn read(
        session: &Session,
        uri: &Uri,
        request: api::ListEventsRequest,
    ) -> Result<Self, ErrorPage> {
        let request = api::ListEventsRequest { limit: EVENTS_READ as u32, ..request };
        let events = session
            .message_of(session.console.service.list_events(session.call(request)).await)?
            .events;
        let at = |uri: &Uri, before: u64| with_parameter(uri, "before", before).parse::<Uri>().ok();
        // New events must not shift the pages.
        let pinned =
            events.iter().map(|it| it.sequence).max().and_then(|newest| at(uri, newest + 1));
        let older = events
            .first()
            .filter(|_| events.len() == EVENTS_READ)
            .and_then(|oldest| at(uri, oldest.sequence));
        let page = Page::of(events.into_iter().rev(), pinned.as_ref().unwrap_or(uri));
        let older =
            older.filter(|_| page.next.is_none()).map(|uri| with_parameter(&uri, "page", 0));
        Ok(Self { page, older })
    }
}

#[derive(Template)]
#[template(path = "events.html")]
struct Events {
    filter: EventFilter,
    pairs: Vec<String>,
    history: History,
}

pub(super) async fn events(
    session: Session,
    uri: Uri,
    Query(filter): Query<EventFilter>,
) -> PageResult {
    let (search, pair, route) = (filter.q.clone(), filter.pair.clone(), filter.route.clone());
    let request =
        api::ListEventsRequest { before: filter.before, search, pair, route, ..Default::default() };
    let history = History::read(&session, &uri, request).await?;
    let pairs =
        session.node().store.state().fleet().pairs().keys().map(ToString::to_string).collect();
    Ok(session.show("Events", &Events { filter, pairs, history }))
}
