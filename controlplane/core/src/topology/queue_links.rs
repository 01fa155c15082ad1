//! Chooses the queues to link under queue federation.
//!
//! An edge consumes from both clusters, so only a queue with a direct consumer needs a link. Other
//! queues get none, because each link costs two connections and rewrites the messages that cross it,
//! and a failing link can hang its broker.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::compatibility::SupportedSettings;
use super::direct_clients::{CLIENT_MEMORY, DirectClientHistory};
use super::headroom::room_for_links;
use super::input::{PassInput, SurveyedCluster};
use super::link_policies::LinkPolicyKind;
use super::plan::Plan;
use super::routing::Routing;
use super::survey::{ConsumerCounts, Survey};
use super::translation::are_same_queue;
use crate::base::Tick;
use crate::fleet::FindingKind;
use crate::objects::{Key, Kind, federates};

/// How long a one-way link stays after its consumer has moved to the other cluster.
const ONE_WAY_LINK_GRACE: Duration = Duration::from_secs(30);

/// The policies that link queues.
pub(super) const QUEUE_LINKS: LinkPolicyKind =
    LinkPolicyKind { prefix: "tandem.link.queues.", kind: Kind::Queue };

fn is_linked(survey: &Survey, queue: &Key) -> bool {
    survey.policies.get(queue).is_some_and(|name| name.starts_with(QUEUE_LINKS.prefix))
}

/// Whether a queue may be linked only towards its consumer. On RabbitMQ 3, the two links of a quorum
/// queue wake each other, and pass its messages back and forth.
fn is_one_way(sides: [&SurveyedCluster<'_>; 2], queue: &Key) -> bool {
    sides.iter().any(|side| {
        let settings = side.survey.objects.get(queue);
        side.survey.version < (4, 0)
            && settings.is_some_and(|it| it["arguments"]["x-queue-type"] == "quorum")
    })
}

/// Whether a link for `queue` could stop all federation on this cluster.
///
/// When a broker crashes, another broker starts its links. If one of them finds its queue gone,
/// RabbitMQ 3 stops the supervisor of all queue links on every broker, and only a restart of the
/// brokers brings it back.
fn would_stop_federation(side: &SurveyedCluster<'_>, queue: &Key) -> bool {
    side.survey.is_version_3_cluster() && side.survey.unreplicated_queues.contains(queue)
}

fn consumers(side: &SurveyedCluster<'_>, queue: &Key) -> ConsumerCounts {
    side.survey.consumers.get(queue).copied().unwrap_or_default()
}

/// Whether the user's policies give `queue` the same upstream URI on both clusters. That upstream must
/// then be an outside broker.
fn shares_upstream(sides: [&SurveyedCluster<'_>; 2], queue: &Key) -> bool {
    let [one, other] = sides.map(|side| {
        let name = side.survey.policy_of(queue)?.1["definition"]["federation-upstream"].as_str()?;
        Some(&side.survey.objects.get(&Key::new(Kind::Upstream, &queue.vhost, name))?["value"]["uri"])
    });
    one.is_some() && one == other
}

impl DirectClientHistory {
    /// Records this pass's direct consumers, and returns when each queue last had one on each cluster.
    fn observe(
        &mut self,
        sides: [&SurveyedCluster<'_>; 2],
        now: Tick,
    ) -> &BTreeMap<Key, [Option<Tick>; 2]> {
        let is_first = self.consumed.is_none();
        let consumed = self.consumed.get_or_insert_default();
        for (i, side) in sides.into_iter().enumerate() {
            let peer = sides[1 - i];
            for (queue, _) in side.survey.all(Kind::Queue) {
                let ConsumerCounts { direct, unknown, .. } = consumers(side, queue);
                // The peer's link consumes here while the peer has a consumer. That matters only
                // where links go one way.
                let link = is_one_way(sides, queue)
                    && is_linked(peer.survey, queue)
                    && consumers(peer, queue).unknown > 0;
                // A new leader has no history, so it takes an existing link as a sign of a consumer.
                if direct > 0 || unknown > link.into() || is_first && is_linked(side.survey, queue)
                {
                    consumed.entry(queue.clone()).or_default()[i] = Some(now);
                }
            }
        }
        consumed.retain(|_, seen| seen.iter().flatten().any(|at| now < *at + CLIENT_MEMORY));
        consumed
    }
}

impl PassInput {
    /// Returns, for each cluster, the queues that get a link which takes messages from the other
    /// cluster.
    pub(super) fn choose_queues(
        &self,
        sides: [&SurveyedCluster<'_>; 2],
        direct_clients: &mut DirectClientHistory,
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
        let supported = SupportedSettings::of(sides.map(|side| side.survey));
        let mut routings: BTreeMap<&String, [Routing<'_>; 2]> = BTreeMap::new();
        let mut room: BTreeMap<&String, u64> = BTreeMap::new();
        let mut linked: [BTreeSet<Key>; 2] = Default::default();
        for (queue, seen) in direct_clients.observe(sides, now) {
            let copies = sides.map(|it| supported.portable(queue, it.survey.objects.get(queue)?));
            let [Some(settings), Some(_)] = &copies else { continue };
            let is_linked_by_user = |side: &SurveyedCluster<'_>| {
                side.survey
                    .policy_of(queue)
                    .is_some_and(|(key, it)| !key.is_reserved() && federates(it))
            };
            let Some(vhost) = self.vhosts.get(&queue.vhost) else { continue };
            if queue.is_reserved()
                || settings["arguments"]["x-queue-type"] == "stream"
                || !are_same_queue(sides, queue, copies.each_ref().map(Option::as_ref))
            {
                continue;
            }
            if sides.into_iter().all(is_linked_by_user) {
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
            let room = room.entry(vhost).or_insert_with(|| room_for_links(sides, vhost));
            let obstacle = if plan.protection.contains_key(queue) {
                Some("a link would take its messages away from their copies")
            } else if routing.iter().any(|routing| routing.needs_routing_keys(queue)) {
                Some("a link would misroute its dead letters")
            } else if settings["arguments"]["x-single-active-consumer"] == true {
                Some("a link could become its single active consumer")
            } else {
                (*room == 0).then_some("its vhost's max-connections has no room")
            };
            if let Some(why) = obstacle {
                self.note_unlinked(sides, queue, why, plan);
            } else {
                *room -= 1;
                let latest = usize::from(seen[1] > seen[0]);
                for (i, queues) in linked.iter_mut().enumerate() {
                    let is_read =
                        i == latest || seen[i].is_some_and(|at| now < at + ONE_WAY_LINK_GRACE);
                    if !would_stop_federation(sides[i], queue) {
                        queues
                            .extend((is_read || !is_one_way(sides, queue)).then(|| queue.clone()));
                    } else if is_read {
                        let why = "its link could stop all federation there if its broker crashed";
                        self.note_unlinked(sides, queue, why, plan);
                    }
                }
            }
        }
        linked
    }

    /// Reports a queue that cannot be linked, if it has consumers and none is known to be an edge's.
    /// Without a link, only an edge's consumer gets the messages on the other cluster.
    fn note_unlinked(
        &self,
        sides: [&SurveyedCluster<'_>; 2],
        queue: &Key,
        why: &str,
        plan: &mut Plan,
    ) {
        let all = sides.map(|side| consumers(side, queue));
        let read = sides.iter().zip(all).find(|(_, it)| it.direct + it.unknown > 0);
        match read.filter(|_| all.iter().all(|consumers| consumers.edges == 0)) {
            Some((side, ConsumerCounts { direct: 0, .. })) if !self.edges.is_empty() => {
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
