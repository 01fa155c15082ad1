//! What must hold after every step, after every entry, and at the end.

use tandem_core::health::Health;
use tandem_core::history::EventKind;
use tandem_core::state::{Outcome, State};

use crate::sim::{CLUSTERS, Edge, SITES};

pub(crate) type Checked = Result<(), String>;

fn require(holds: bool, broken: &str) -> Checked {
    if holds { Ok(()) } else { Err(broken.to_owned()) }
}

pub(crate) fn edges(edges: &[Edge], now: std::time::Duration) -> Checked {
    let in_use =
        |cluster: &&str| edges.iter().any(|edge| edge.lease.permits(cluster, edge.clock.read(now)));
    require(
        !CLUSTERS[2..].iter().all(in_use),
        "edges may publish to both clusters of a single-active pair",
    )?;
    require(
        edges.iter().all(|edge| edge.version.revision >= edge.highest_revision),
        "an edge went back to a lower version",
    )?;
    require(
        edges.iter().all(|edge| edge.publishes_to.is_some()),
        "an edge of an active-active pair has nowhere to publish",
    )
}

pub(crate) fn entry(before: &State, after: &State, outcome: &Outcome) -> Checked {
    for site in SITES {
        let [Ok(old), Ok(new)] = [before, after].map(|state| state.directions("orders", site))
        else {
            continue;
        };
        let (old, new) = (old.pairs[0].directions, new.pairs[0].directions);
        for view in new.clusters.iter().filter(|view| view.health == Health::Blocked) {
            require(
                new.consume.iter().any(|target| target.cluster == view.name),
                "consumers left a blocked cluster",
            )?;
        }
        let [from, to] =
            [old, new].map(|directions| directions.publish.as_ref().map(|target| &target.cluster));
        if from != to {
            require(
                outcome.events.iter().any(|event| event.kind == EventKind::Moved),
                "a move has no recorded reason",
            )?;
            let bad = new.clusters.iter().any(|view| {
                Some(&view.name) == to && matches!(view.health, Health::Blocked | Health::Down)
            });
            require(!bad, "traffic was moved to a cluster known to be bad")?;
        }
    }
    Ok(())
}

pub(crate) fn converged(edges: &[Edge], now: std::time::Duration) -> Checked {
    require(
        edges.iter().all(|edge| edge.publishes_to.as_deref() == Some(CLUSTERS[edge.site])),
        "an edge did not come home",
    )?;
    require(
        edges.iter().all(|edge| edge.lease.permits(CLUSTERS[2], edge.clock.read(now))),
        "an edge has no lease on the first cluster",
    )
}
