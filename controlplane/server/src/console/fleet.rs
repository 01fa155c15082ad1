//! The pages for routes and readiness.

use askama::Template;
use axum::extract::Query;
use axum::http::Uri;
use serde::Deserialize;
use tandem_core::base::Word;
use tandem_core::fleet::FindingKind;
use tandem_core::tokens::Right;
use tandem_proto::v1 as api;
use tandem_proto::v1::admin_server::Admin;

use super::display;
use super::paging::{ListQuery, Page};
use super::render::PageResult;
use super::session::Session;
use super::summary::last_backlog;

#[derive(Template)]
#[template(path = "routes.html")]
struct Routes {
    q: String,
    /// Each route's directions, for each site.
    page: Page<(String, Vec<api::Directions>)>,
}

pub(super) async fn routes(
    session: Session,
    uri: Uri,
    Query(query): Query<ListQuery>,
) -> PageResult {
    session.needs(Right::Read)?;
    let (node, search) = (session.node(), query.search());
    let page = tokio::task::block_in_place(|| {
        let state = node.store.state();
        let names = state
            .fleet()
            .routes()
            .keys()
            .map(|it| it.as_str())
            .filter(|name| search.finds([*name]));
        Page::of(names, &uri).map(|name| {
            let mut overlay = node.overlay.lock();
            let sites = state.fleet().traffic_sites().filter_map(|(site, _)| {
                let directions = overlay.directions(&state, name, site.as_str()).ok()?;
                Some(tandem_wire::directions(&directions, state.epoch(), true))
            });
            (name.to_owned(), sites.collect())
        })
    });
    Ok(session.show("Routes", &Routes { q: query.q, page }))
}

#[derive(Template)]
#[template(path = "route.html")]
struct Route {
    name: String,
    answer: api::ExplainResponse,
}

#[derive(Deserialize)]
pub(super) struct NameQuery {
    #[serde(default)]
    name: String,
}

pub(super) async fn route(
    session: Session,
    Query(NameQuery { name }): Query<NameQuery>,
) -> PageResult {
    let request = api::ExplainRequest { route: name.clone(), site: String::new() };
    let answer =
        session.message_of(session.console.service.explain(session.call(request)).await)?;
    Ok(session.show(&format!("Route {name}"), &Route { name, answer }))
}

struct PairFindings {
    name: String,
    findings: Vec<api::CheckFinding>,
    /// If the clusters differ and the user may mend that, the clusters to choose from.
    sources: Vec<String>,
}

#[derive(Template)]
#[template(path = "readiness.html")]
struct Readiness {
    /// Each cluster that is down, with its backlog.
    down: Vec<(String, String)>,
    page: Page<PairFindings>,
    is_checked: bool,
}

fn is_ready(findings: &[api::CheckFinding]) -> bool {
    findings.iter().all(|it| !it.blocking)
}

fn is_drift(finding: &api::CheckFinding) -> bool {
    use FindingKind::{Conflict, Deleted, Held, Leftover, Missing};

    [Conflict, Deleted, Held, Leftover, Missing].iter().any(|it| finding.kind == it.word())
}

/// Shows the findings that the leader has committed or, if a pair is named, checks that pair now.
pub(super) async fn readiness(
    session: Session,
    uri: Uri,
    Query(NameQuery { name }): Query<NameQuery>,
) -> PageResult {
    session.needs(Right::Read)?;
    let check =
        session.console.service.check(session.call(api::CheckRequest { pair: name.clone() }));
    let checked =
        if name.is_empty() { None } else { Some(session.message_of(check.await)?.findings) };
    let (node, is_checked) = (session.node(), checked.is_some());
    let (stored, overlay) = (node.store.state(), node.overlay.lock());
    let state = overlay.effective_state(&stored);
    let pairs = state.fleet().pairs().iter().filter(|(own, _)| !is_checked || own.as_str() == name);
    let mut pairs = Vec::from_iter(pairs.map(|(name, pair)| {
        let committed = || {
            state
                .diagnose(pair, pair.readiness.all_findings())
                .iter()
                .map(tandem_wire::check_finding)
                .collect()
        };
        let findings: Vec<_> = checked.clone().unwrap_or_else(committed);
        let may_mend = session.may(Right::Administer)
            && !state.fleet().is_rocketmq(name)
            && findings.iter().any(is_drift);
        let sources =
            pair.spec.clusters.iter().filter(|_| may_mend).map(ToString::to_string).collect();
        PairFindings { name: name.to_string(), findings, sources }
    }));
    pairs.sort_by_key(|it| is_ready(&it.findings));
    let down = state.fleet().clusters().iter().filter(|(_, cluster)| cluster.is_down());
    let down =
        down.map(|(name, _)| (name.to_string(), last_backlog(node, name.as_str()))).collect();
    drop((overlay, stored));
    Ok(session.show("Readiness", &Readiness { down, page: Page::of(pairs, &uri), is_checked }))
}
