//! The live overview of the sites and pairs. It waits for no other node, so it is just as quick without a
//! quorum.

use askama::Template;
use axum::extract::Query;
use serde::Deserialize;
use tandem_core::fleet::LinkState;
use tandem_core::spec::Mode;
use tandem_core::tokens::Right;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use super::display::{self, Badge};
use super::paging::PAGE_ROWS;
use super::render::PageResult;
use super::session::Session;
use super::summary::Summary;
use super::trend_chart::{self, TrendChart};
use crate::api::queries::status_of;
use crate::node::Node;
use crate::to_do::verdict;

/// The width of one site in a pair's diagram.
const COLUMN: usize = 500;

struct Site {
    name: String,
    /// Each node's name, its role, and whether it answers.
    nodes: Vec<(String, &'static str, Badge)>,
}

struct ClusterBox {
    name: String,
    site: String,
    x: usize,
    health: Badge,
    brokers: Vec<(String, Badge)>,
    notes: Vec<String>,
    charts: Vec<TrendChart>,
}

/// The arrow from one site's publishers to the cluster that they use.
struct Flow {
    traffic: api::SiteTraffic,
    x: usize,
    /// The x coordinate of the middle of that cluster.
    to: Option<usize>,
}

impl Flow {
    /// Returns where an arrow to the other site ends: beside the arrow from that site's own publishers.
    fn landing(&self) -> usize {
        self.to.map_or(self.x, |to| if to > self.x { to - 70 } else { to + 70 })
    }
}

struct PairDiagram {
    pair: api::PairStatus,
    mode: Mode,
    ready: Badge,
    width: usize,
    flows: Vec<Flow>,
    clusters: Vec<ClusterBox>,
    /// Each link's start and end on the x axis, and its state.
    links: Vec<(usize, usize, Badge)>,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    summary: Summary,
    sites: Vec<Site>,
    freeze: String,
    diagrams: Vec<PairDiagram>,
    unshown: usize,
    unpaired: Vec<ClusterBox>,
}

fn cluster_box(cluster: &api::ClusterStatus, x: usize, charts: Vec<TrendChart>) -> ClusterBox {
    let seen = cluster.verdicts.iter().map(|(site, seen)| (site, verdict(Some(seen))));
    let verdict = verdict(cluster.verdict.as_ref());
    let mut notes: Vec<String> = [&verdict.detail, &cluster.census_trouble]
        .into_iter()
        .filter(|note| !note.is_empty())
        .cloned()
        .collect();
    notes.extend(
        seen.filter(|(_, seen)| seen.health != verdict.health)
            .map(|(site, seen)| format!("from {site}: {}", seen.summary())),
    );
    notes.extend(verdict.config_errors());
    notes.extend(
        cluster
            .maintenance
            .is_some()
            .then(|| format!("in maintenance: {}", display::attribution(&cluster.maintenance))),
    );
    let brokers = verdict.brokers.iter().map(|(name, finding)| {
        match cluster.broker_maintenance.contains_key(name.as_str()) {
            true => {
                (name.to_string(), Badge::doubtful(format!("{}, in maintenance", finding.state)))
            }
            false => (name.to_string(), Badge::broker(finding.state)),
        }
    });
    let health = match Badge::health(verdict.health) {
        health if cluster.maintenance.is_none() && cluster.broker_maintenance.is_empty() => health,
        health @ Badge { class: "bad", .. } => health,
        _ if cluster.maintenance.is_some() => Badge::doubtful("in maintenance"),
        _ => Badge::doubtful("partly in maintenance"),
    };
    ClusterBox {
        name: cluster.name.clone(),
        site: cluster.site.clone(),
        x,
        health,
        charts,
        brokers: brokers.collect(),
        notes,
    }
}

fn diagram(
    node: &Node,
    status: &api::StatusResponse,
    pair: &api::PairStatus,
    recent: &[api::Event],
) -> PairDiagram {
    let middle = |site: &str| {
        pair.traffic.iter().position(|one| one.site == site).unwrap_or_default() * COLUMN
            + COLUMN / 2
    };
    let own = status.clusters.iter().filter(|cluster| pair.clusters.contains(&cluster.name));
    let mut clusters: Vec<ClusterBox> = own
        .map(|cluster| {
            cluster_box(
                cluster,
                middle(&cluster.site),
                trend_chart::charts(node, (&pair.name, &cluster.name), recent).into(),
            )
        })
        .collect();
    clusters.sort_by_key(|cluster| cluster.x);
    let place =
        |name: &str| clusters.iter().find(|cluster| cluster.name == name).map(|cluster| cluster.x);
    let flows = pair.traffic.iter().map(|traffic| Flow {
        x: middle(&traffic.site),
        to: place(&traffic.cluster),
        traffic: traffic.clone(),
    });
    let links = pair.links.iter().filter_map(|link| {
        let (from, to, state) =
            (place(&link.from)?, place(&link.to)?, LinkState::from_wire(link.state).ok()?);
        let mark = match state {
            LinkState::Up => Badge::good,
            LinkState::Unknown => Badge::doubtful,
            LinkState::Broken => Badge::bad,
        }(format!("link {state}"));
        Some(if from < to { (from + 130, to - 136, mark) } else { (from - 130, to + 136, mark) })
    });
    let (flows, links) = (flows.collect(), links.collect());
    let ready = if pair.ready {
        Badge::good("ready to fail over")
    } else {
        Badge::bad("not ready to fail over")
    };
    PairDiagram {
        pair: pair.clone(),
        mode: Wire::from_wire(pair.mode).unwrap_or_default(),
        ready,
        width: pair.traffic.len() * COLUMN,
        flows,
        clusters,
        links,
    }
}

#[derive(Deserialize)]
pub(super) struct LiveQuery {
    #[serde(default)]
    pub(super) seen: String,
}

pub(super) async fn page(
    session: Session,
    Query(LiveQuery { seen }): Query<LiveQuery>,
) -> PageResult {
    session.needs(Right::Read)?;
    let (node, members) = (session.node(), session.console.members().await);
    let mut status = status_of(node, node.consensus.has_quorum(), members);
    status.nodes.sort_by_cached_key(|one| (one.witness, one.site.clone()));
    let sites = status.nodes.chunk_by(|one, next| one.site == next.site).map(|nodes| {
        let row = |one: &api::NodeStatus| {
            let roles = [
                (one.name == status.leader, "leader"),
                (!one.voter, "learner"),
                (one.witness, "witness"),
            ];
            let role = roles.into_iter().find(|(is, _)| *is).map_or("follower", |(_, role)| role);
            (
                one.name.clone(),
                role,
                if one.reachable { Badge::good("up") } else { Badge::bad("unreachable") },
            )
        };
        Site { name: nodes[0].site.clone(), nodes: nodes.iter().map(row).collect() }
    });
    let mut pairs: Vec<&api::PairStatus> = status.pairs.iter().collect();
    pairs.sort_by_key(|pair| pair.ready);
    let unpaired = status
        .clusters
        .iter()
        .filter(|cluster| pairs.iter().all(|pair| !pair.clusters.contains(&cluster.name)));
    let (work, start) = (node.recent_work(), trend_chart::start());
    let unrecorded =
        Vec::from_iter(node.overlay.lock().unrecorded_events().iter().map(tandem_wire::event));
    let recent =
        Vec::from_iter(work.iter().chain(&unrecorded).filter(|it| it.unix_ms >= start.0).cloned());
    let overview = Overview {
        summary: Summary::new(node, &status, &recent, &session.console.absent_proxies()),
        sites: sites.collect(),
        freeze: display::attribution(&status.freeze),
        diagrams: pairs
            .iter()
            .take(PAGE_ROWS)
            .map(|pair| diagram(node, &status, pair, &recent))
            .collect(),
        unshown: pairs.len().saturating_sub(PAGE_ROWS),
        unpaired: unpaired
            .take(PAGE_ROWS)
            .map(|cluster| cluster_box(cluster, 0, Vec::new()))
            .collect(),
    };
    Ok(session.show_live("Overview", &overview, "/", &seen))
}
