//! Which queues are linked under queue federation.
//!
//! An edge reads both clusters, so only a direct consumer needs a link. Each link costs two
//! connections and rewrites what crosses it, and one that fails can hang its broker.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::Value;

use super::dialect::{Dialect, federates};
use super::overrides::Family;
use super::plan::{Plan, Side};
use super::routing::Routing;
use super::{Brief, Key, Kind, Readers, Survey};
use crate::readiness::FindingKind;
use crate::time::Tick;

/// How long a direct client counts after it was last seen. It outlasts a restart or a deployment.
pub(super) const LATELY: Duration = Duration::from_secs(600);
/// The same for a link that must go when the consumer is seen on the other cluster.
const JUST_NOW: Duration = Duration::from_secs(30);

pub(super) const QUEUE_LINKS: Family = Family { prefix: "tandem.link.queues.", kind: Kind::Queue };

/// What the leader remembers of a pair's direct clients, from pass to pass.
#[derive(Debug, Default)]
pub struct Demand {
    /// When each queue last had a direct consumer, on each of the two clusters. `None` before the
    /// first pass.
    consumed: Option<BTreeMap<Key, [Option<Tick>; 2]>>,
    /// When each vhost last had a direct client.
    pub(super) connected: BTreeMap<String, Tick>,
    /// The publishes to each exchange without a link, as of the last pass.
    pub(super) published: BTreeMap<Key, u64>,
    /// Those of them that have had publishes while their vhost had a direct client.
    pub(super) uncopied: BTreeSet<Key>,
}

fn is_linked(survey: &Survey, queue: &Key) -> bool {
    survey.policies.get(queue).is_some_and(|name| name.starts_with(QUEUE_LINKS.prefix))
}

/// On RabbitMQ 3, two links of a quorum queue wake each other, and pass its messages to and fro.
fn is_one_way(sides: [&Side<'_>; 2], settings: &Value) -> bool {
    settings["arguments"]["x-queue-type"] == "quorum"
        && sides.iter().any(|side| side.survey.version < (4, 0))
}

/// When a broker crashes, another starts its links. If one finds its queue gone, RabbitMQ 3 stops the
/// supervisor of all queue links on every broker, and only a restart of those brings it back.
fn would_stop_federation(side: &Side<'_>, queue: &Key) -> bool {
    side.survey.is_version_3_cluster() && side.survey.unreplicated_queues.contains(queue)
}

fn readers(side: &Side<'_>, queue: &Key) -> Readers {
    side.survey.readers.get(queue).copied().unwrap_or_default()
}

/// Whether the user's policies give `queue` one and the same upstream on both clusters, which then
/// leads to neither.
fn shares_upstream(sides: [&Side<'_>; 2], queue: &Key) -> bool {
    let [one, other] = sides.map(|side| {
        let name = side.survey.policy_of(queue)?.1["definition"]["federation-upstream"].as_str()?;
        Some(&side.survey.objects.get(&Key::new(Kind::Upstream, &queue.vhost, name))?["value"]["uri"])
    });
    one.is_some() && one == other
}

impl Demand {
    fn observe(&mut self, sides: [&Side<'_>; 2], now: Tick) -> &BTreeMap<Key, [Option<Tick>; 2]> {
        let is_first = self.consumed.is_none();
        let consumed = self.consumed.get_or_insert_default();
        for (i, side) in sides.into_iter().enumerate() {
            let peer = sides[1 - i];
            for (queue, settings) in side.survey.all(Kind::Queue) {
                let Readers { direct, unknown, .. } = readers(side, queue);
                // The peer's link consumes here while the peer has a consumer. That matters only
                // where links go one way.
                let link = is_one_way(sides, settings)
                    && is_linked(peer.survey, queue)
                    && readers(peer, queue).unknown > 0;
                // An earlier leader had its reasons for a link.
                if direct > 0 || unknown > link.into() || is_first && is_linked(side.survey, queue)
                {
                    consumed.entry(queue.clone()).or_default()[i] = Some(now);
                }
            }
        }
        consumed.retain(|_, seen| seen.iter().flatten().any(|at| now < *at + LATELY));
        consumed
    }
}

impl Brief {
    /// The queues that each of the two clusters is to drain the other of.
    pub(super) fn linked_queues(
        &self,
        sides: [&Side<'_>; 2],
        demand: &mut Demand,
        now: Tick,
        plan: &mut Plan,
    ) -> [BTreeSet<Key>; 2] {
        for (side, vhost) in
            sides.iter().flat_map(|side| side.survey.uncounted.iter().map(move |it| (side, it)))
        {
            let kind = if self.edges.is_empty() {
                FindingKind::Unlinked
            } else {
                FindingKind::NoStatistics
            };
            plan.note(
                kind,
                side.name(),
                format!("queues in {vhost:?} whose consumers could not be counted"),
            );
        }
        let dialect = Dialect::of(sides.map(|side| side.survey));
        let mut routings: BTreeMap<&String, [Routing<'_>; 2]> = BTreeMap::new();
        let mut room: BTreeMap<&String, u64> = BTreeMap::new();
        let mut linked: [BTreeSet<Key>; 2] = Default::default();
        for (queue, seen) in demand.observe(sides, now) {
            let [Some(settings), Some(other)] = sides.map(|side| side.survey.objects.get(queue))
            else {
                continue;
            };
            let is_theirs = |side: &Side<'_>| {
                side.survey
                    .policy_of(queue)
                    .is_some_and(|(key, it)| !key.is_reserved() && federates(it))
            };
            let Some(vhost) = self.vhosts.get(&queue.vhost) else { continue };
            if queue.is_reserved()
                || settings["arguments"]["x-queue-type"] == "stream"
                || dialect.portable(queue, settings) != dialect.portable(queue, other)
            {
                continue;
            }
            if sides.into_iter().all(is_theirs) {
                if shares_upstream(sides, queue) {
                    self.note_unlinked(
                        sides,
                        queue,
                        "its policy links it to an outside broker",
                        plan,
                    );
                }
                continue;
            }
            let routing = routings
                .entry(vhost)
                .or_insert_with(|| sides.map(|side| Routing::of(side.survey, vhost)));
            let room =
                room.entry(vhost).or_insert_with(|| super::parity::room_for_links(sides, vhost));
            if routing.iter().any(|routing| routing.needs_routing_keys(queue)) {
                self.note_unlinked(sides, queue, "a link would misroute its dead letters", plan);
            } else if settings["arguments"]["x-single-active-consumer"] == true {
                self.note_unlinked(
                    sides,
                    queue,
                    "a link could become its single active consumer",
                    plan,
                );
            } else if *room == 0 {
                self.note_unlinked(sides, queue, "its vhost's max-connections has no room", plan);
            } else {
                *room -= 1;
                let latest = usize::from(seen[1] > seen[0]);
                for (i, queues) in linked.iter_mut().enumerate() {
                    let is_read = i == latest || seen[i].is_some_and(|at| now < at + JUST_NOW);
                    if !would_stop_federation(sides[i], queue) {
                        queues.extend(
                            (is_read || !is_one_way(sides, settings)).then(|| queue.clone()),
                        );
                    } else if is_read {
                        let why = "its link could stop all federation there if its broker crashed";
                        self.note_unlinked(sides, queue, why, plan);
                    }
                }
            }
        }
        linked
    }

    /// The messages of a queue without a link wait for an edge's consumer.
    fn note_unlinked(&self, sides: [&Side<'_>; 2], queue: &Key, why: &str, plan: &mut Plan) {
        let all = sides.map(|side| readers(side, queue));
        let read = sides.iter().zip(all).find(|(_, it)| it.direct + it.unknown > 0);
        match read.filter(|_| all.iter().all(|readers| readers.edges == 0)) {
            Some((side, Readers { direct: 0, .. })) if !self.edges.is_empty() => {
                let what = format!("whether an edge reads {queue}, which has no link");
                plan.note(FindingKind::NoStatistics, side.name(), what);
            }
            Some((side, _)) => {
                plan.note(FindingKind::Unlinked, side.name(), format!("{queue} ({why})"))
            }
            None => {}
        }
    }
}
