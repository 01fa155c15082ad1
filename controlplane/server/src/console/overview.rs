//! The live picture of the sites. It waits for no other node, so it is as quick without a quorum.

use std::sync::Arc;
use std::time::{Duration, Instant};

use askama::Template;
use axum::extract::Query;
use parking_lot::Mutex;
use serde::Deserialize;
use tandem_core::access::Right;
use tandem_core::fleet::Mode;
use tandem_core::readiness::LinkState;
use tandem_core::verdict::Health;
use tandem_proto::v1 as api;
use tandem_raft::MemberStatus;
use tandem_wire::Wire;

use super::session::Visit;
use super::words::{self, Mark};
use super::{PAGE, Page};
use crate::api::queries::status_of;
use crate::node::Node;

const MEMBERS_FRESH: Duration = Duration::from_secs(1);
/// The width of a site in a pair's picture.
const COLUMN: usize = 500;

/// Which nodes answered lately, and when they were last asked.
#[derive(Default)]
pub(super) struct Members(Mutex<(Vec<MemberStatus>, Option<Instant>)>);

async fn members(visit: &Visit) -> Vec<MemberStatus> {
    let (console, node) = (Arc::clone(&visit.console), Arc::clone(visit.node()));
    let (known, age) = {
        let mut members = console.members.0.lock();
        let age = members.1.map_or(Duration::MAX, |asked| asked.elapsed());
        members.1 = members.1.filter(|_| age < MEMBERS_FRESH).or(Some(Instant::now()));
        (members.0.clone(), age)
    };
    if age < MEMBERS_FRESH && !known.is_empty() {
        return known;
    }
    let asked = tokio::spawn(async move {
        let members = node.consensus.members().await;
        console.members.0.lock().0.clone_from(&members);
        members
    });
    // Only the first look in a while waits for the answer.
    if age < MEMBERS_FRESH * 3 && !known.is_empty() {
        known
    } else {
        asked.await.unwrap_or_default()
    }
}

struct Site {
    name: String,
    /// Each with its role and whether it answers.
    nodes: Vec<(String, &'static str, Mark)>,
}

struct ClusterBox {
    name: String,
    site: String,
    x: usize,
    health: Mark,
    brokers: Vec<(String, Mark)>,
    notes: Vec<String>,
}

struct Flow {
    traffic: api::SiteTraffic,
    x: usize,
    /// The middle of the cluster that it goes to.
    to: Option<usize>,
}

impl Flow {
    /// Beside the arrow of that cluster's own site.
    fn landing(&self) -> usize {
        self.to.map_or(self.x, |to| if to > self.x { to - 70 } else { to + 70 })
    }
}

struct Picture {
    pair: api::PairStatus,
    mode: Mode,
    ready: Mark,
    width: usize,
    flows: Vec<Flow>,
    clusters: Vec<ClusterBox>,
    /// Each with the two edges that it joins.
    links: Vec<(usize, usize, Mark)>,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    sites: Vec<Site>,
    freeze: String,
    pictures: Vec<Picture>,
    unshown: usize,
    unpaired: Vec<ClusterBox>,
}

fn cluster_box(node: &Node, cluster: &api::ClusterStatus, x: usize) -> ClusterBox {
    let verdict = words::verdict(&cluster.verdict);
    let mut notes: Vec<String> = [&verdict.detail, &cluster.census_trouble]
        .into_iter()
        .filter(|note| !note.is_empty())
        .cloned()
        .collect();
    if verdict.health == Health::Down {
        notes.push(backlog(node, &cluster.name));
    }
    let seen =
        cluster.verdicts.iter().map(|(site, seen)| (site, words::verdict(&Some(seen.clone()))));
    notes.extend(
        seen.filter(|(_, seen)| seen.health != verdict.health)
            .map(|(site, seen)| format!("from {site}: {}", seen.summary())),
    );
    notes.extend(verdict.config_errors());
    notes.extend(
        cluster
            .maintenance
            .is_some()
            .then(|| format!("in maintenance: {}", words::order(&cluster.maintenance))),
    );
    let brokers = verdict.brokers.iter().map(|(name, finding)| {
        match cluster.broker_maintenance.contains_key(name.as_str()) {
            true => {
                (name.to_string(), Mark::doubtful(format!("{}, in maintenance", finding.state)))
            }
            false => (name.to_string(), Mark::broker(finding.state)),
        }
    });
    ClusterBox {
        name: cluster.name.clone(),
        site: cluster.site.clone(),
        x,
        health: Mark::health(verdict.health),
        brokers: brokers.collect(),
        notes,
    }
}

pub(super) fn backlog(node: &Node, cluster: &str) -> String {
    match node.backlogs.lock().get(cluster) {
        Some((messages, at)) => {
            format!("last known backlog: {messages} messages, at {}", words::time(&at.0))
        }
        None => "this node has not read its backlog".to_owned(),
    }
}

fn picture(node: &Node, status: &api::StatusResponse, pair: &api::PairStatus) -> Picture {
    let middle = |site: &str| {
        pair.traffic.iter().position(|one| one.site == site).unwrap_or_default() * COLUMN
            + COLUMN / 2
    };
    let own = status.clusters.iter().filter(|cluster| pair.clusters.contains(&cluster.name));
    let mut clusters: Vec<ClusterBox> =
        own.map(|cluster| cluster_box(node, cluster, middle(&cluster.site))).collect();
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
            LinkState::Up => Mark::good,
            LinkState::Unknown => Mark::doubtful,
            LinkState::Broken => Mark::bad,
        }(format!("link {state}"));
        Some(if from < to { (from + 130, to - 136, mark) } else { (from - 130, to + 136, mark) })
    });
    let (flows, links) = (flows.collect(), links.collect());
    let ready = if pair.ready {
        Mark::good("ready to fail over")
    } else {
        Mark::bad("not ready to fail over")
    };
    Picture {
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
pub(super) struct Seen {
    #[serde(default)]
    pub(super) seen: String,
}

pub(super) async fn page(visit: Visit, Query(Seen { seen }): Query<Seen>) -> Page {
    visit.needs(Right::Read)?;
    let (node, members) = (visit.node(), members(&visit).await);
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
                if one.reachable { Mark::good("up") } else { Mark::bad("unreachable") },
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
    let overview = Overview {
        sites: sites.collect(),
        freeze: words::order(&status.freeze),
        pictures: pairs.iter().take(PAGE).map(|pair| picture(node, &status, pair)).collect(),
        unshown: pairs.len().saturating_sub(PAGE),
        unpaired: unpaired.take(PAGE).map(|cluster| cluster_box(node, cluster, 0)).collect(),
    };
    Ok(visit.show_live("Overview", &overview, "/", &seen))
}
