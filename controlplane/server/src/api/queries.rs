//! The admin service's reads.

use strum::VariantArray;
use tandem_core::base::{SiteName, Word, limits, parse_word};
use tandem_core::fleet::{Cluster, LinkState};
use tandem_core::health::{Health, Verdict};
use tandem_core::history::EventKind;
use tandem_core::planning::{Overlay, explain};
use tandem_core::state::State;
use tandem_proto::v1 as api;
use tandem_raft::MemberStatus;
use tandem_wire::Wire;
use tonic::Status;

use super::search::Search;
use super::validate::{check_count, check_given_names, check_name, invalid, refuse};
use crate::clock;
use crate::node::Node;
use crate::store::history::EventTag;

const DEFAULT_EVENTS: usize = 50;
const MOST_EVENTS: usize = 10_000;
const EXPLAINED_EVENTS: u32 = 10;

pub(super) async fn status(node: &Node) -> api::StatusResponse {
    let (quorum, members) = tokio::join!(node.consensus.catch_up(), node.consensus.members());
    status_of(node, quorum, members)
}

/// Builds the status from the given members and this node's own state, without waiting for any other node.
pub(crate) fn status_of(
    node: &Node,
    quorum: bool,
    members: Vec<MemberStatus>,
) -> api::StatusResponse {
    let nodes = members.into_iter().map(|status| api::NodeStatus {
        name: status.member.name,
        site: status.member.site,
        address: status.member.address,
        witness: status.member.witness,
        reachable: status.applied.is_some(),
        applied: status.applied.unwrap_or_default(),
        voter: status.voter,
        machine_version: status.machine_version.unwrap_or_default(),
    });
    let mut nodes: Vec<api::NodeStatus> = nodes.collect();
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    let state = node.store.state();
    // A caller who waits for a quorum will go on to make changes, which also need the first entry to be
    // applied.
    let quorum = quorum && state.is_bootstrapped();
    let overlay = node.overlay.lock();
    let pairs =
        state.fleet().pairs().values().map(|pair| tandem_wire::pair_status(&state, &overlay, pair));
    let mut status = api::StatusResponse {
        node: node.me().name.clone(),
        quorum,
        leader: node.consensus.leader().filter(|_| quorum).unwrap_or_default(),
        epoch: state.epoch().number,
        revision: state.revision(),
        nodes,
        clusters: state.fleet().clusters().values().map(tandem_wire::cluster_status).collect(),
        pairs: pairs.collect(),
        freeze: state.failover().freeze().map(Wire::to_wire),
        route_count: state.fleet().routes().len() as u64,
        machine_version: state.fleet().machine_version(),
        expiring: node.expiring.lock().clone(),
        lost_nodes: state.lost_nodes().iter().map(Wire::to_wire).collect(),
    };
    if !quorum {
        show_own_view(&mut status, &state, &overlay, &node.me().site.as_str().into());
    }
    status
}

/// Replaces the committed verdicts with what this node sees itself. Without a quorum nothing is committed, so
/// the stored verdicts and link states may be long out of date.
fn show_own_view(
    status: &mut api::StatusResponse,
    state: &State,
    overlay: &Overlay,
    site: &SiteName,
) {
    let unseen = Verdict {
        detail: "this node has no observation of the cluster".into(),
        ..Verdict::default()
    };
    let own = |cluster: &Cluster| overlay.own_verdict(cluster, site).unwrap_or(&unseen);
    for (row, cluster) in status.clusters.iter_mut().zip(state.fleet().clusters().values()) {
        row.verdict = Some(own(cluster).to_wire());
        for (seen_from, verdict) in &mut row.verdicts {
            let other = Verdict { detail: "no quorum".into(), ..Verdict::default() };
            *verdict = if seen_from == site.as_str() { own(cluster) } else { &other }.to_wire();
        }
    }
    for (row, name) in status.pairs.iter_mut().zip(state.fleet().pairs().keys()) {
        let unwell =
            state.fleet().clusters_of([name]).filter(|it| own(it).health != Health::Healthy);
        row.obstacles =
            unwell.map(|it| format!("{} is {}", it.spec.name, own(it).summary())).collect();
        row.obstacles.push("without a quorum, its topology and links are not checked".into());
        row.ready = false;
        for link in &mut row.links {
            (link.state, link.detail) = (LinkState::Unknown.to_wire(), "there is no quorum".into());
        }
    }
}

pub(super) async fn explain_route(
    node: &Node,
    request: api::ExplainRequest,
) -> Result<api::ExplainResponse, Status> {
    check_name("route", &request.route)?;
    check_given_names([("site", &request.site)])?;
    let latest = api::ListEventsRequest {
        limit: EXPLAINED_EVENTS,
        route: request.route.clone(),
        ..Default::default()
    };
    let api::ListEventsResponse { events, quorum } = events(node, latest).await?;

    let state = node.store.state();
    state.fleet().route(&request.route).map_err(refuse)?;
    let sites: Vec<&str> = match request.site.as_str() {
        "" => state.fleet().traffic_sites().map(|(site, _)| site.as_str()).collect(),
        site => vec![site],
    };
    let mut explanations = Vec::new();
    for site in sites {
        let mut overlay = node.overlay.lock();
        let directions = overlay.directions(&state, &request.route, site).map_err(refuse)?;
        let facts = explain(&state, &directions, &node.returns.lock(), clock::tick());
        explanations.push(api::Explanation {
            directions: Some(tandem_wire::directions(&directions, state.epoch(), quorum)),
            facts,
        });
    }
    Ok(api::ExplainResponse { explanations, events })
}

pub(super) async fn events(
    node: &Node,
    request: api::ListEventsRequest,
) -> Result<api::ListEventsResponse, Status> {
    check_given_names([
        ("cluster", &request.cluster),
        ("pair", &request.pair),
        ("route", &request.route),
    ])?;
    check_count("limit", request.limit as usize, MOST_EVENTS)?;
    check_count("kinds", request.kinds.len(), EventKind::VARIANTS.len())?;
    let kinds = request.kinds.iter().map(|kind| parse_word(kind).map(EventKind::word));
    let kinds = kinds.collect::<Result<Vec<_>, String>>().map_err(|why| invalid("kinds", why))?;
    let times =
        request.since_unix_ms..Some(request.until_unix_ms).filter(|it| *it > 0).unwrap_or(u64::MAX);
    check_count("bytes in search", request.search.len(), limits::TEXT_BYTES)?;
    let search = Search::new(&request.search);
    let is_picked = |event: &api::Event| {
        search.finds([event.message.as_str(), &event.actor])
            && times.contains(&event.unix_ms)
            && (kinds.is_empty() || kinds.contains(&event.kind.as_str()))
    };
    let quorum = node.consensus.catch_up().await;

    let route = node.store.state().fleet().route(&request.route).map(|route| route.spec.clone());
    let mut pairs: Vec<&str> =
        route.iter().flat_map(|route| route.pairs.keys()).map(|pair| pair.as_str()).collect();
    pairs.extend(given(&request.pair));
    let mut tags: Vec<EventTag<'_>> = pairs.iter().map(|pair| EventTag::Pair(pair)).collect();
    tags.extend((!pairs.is_empty()).then_some(EventTag::AllPairs));
    tags.extend(given(&request.cluster).map(EventTag::Cluster));
    tags.extend(given(&request.route).map(EventTag::Route));
    if request.drill_results {
        tags = vec![EventTag::Drills(&request.pair)];
    }

    let before = if request.before == 0 { u64::MAX } else { request.before };
    let limit = if request.limit == 0 { DEFAULT_EVENTS } else { request.limit as usize };
    let events = node
        .store
        .long_reads
        .run(|| node.store.history()?.latest(&tags, is_picked, before, limit))?;
    let mut events =
        events.map_err(|error| Status::internal(format!("the history cannot be read: {error}")))?;
    if request.before == 0 && !request.drill_results {
        let unrecorded: Vec<api::Event> =
            node.overlay.lock().unrecorded_events().iter().map(tandem_wire::event).collect();
        let wanted = |event: &api::Event| {
            tags.is_empty()
                || pairs.contains(&event.pair.as_str())
                || event.cluster == request.cluster
        };
        events.extend(unrecorded.into_iter().filter(wanted).filter(is_picked));
        events.drain(..events.len().saturating_sub(limit));
    }
    Ok(api::ListEventsResponse { events, quorum })
}

fn given(name: &str) -> Option<&str> {
    Some(name).filter(|name| !name.is_empty())
}

pub(super) async fn export(node: &Node) -> Result<api::ExportResponse, Status> {
    let quorum = node.consensus.catch_up().await;
    // A node that has not joined yet would export an empty fleet, and applying that with `--prune` would be
    // dangerous.
    if let Some(reason) = node.unready_reason() {
        return Err(Status::unavailable(reason));
    }
    node.store.long_reads.run(|| {
        let state = node.store.state();
        let (fleet, revision) = (state.fleet().export(), state.revision());
        drop(state);
        api::ExportResponse { fleet: Some(fleet.to_wire()), revision, quorum }
    })
}
