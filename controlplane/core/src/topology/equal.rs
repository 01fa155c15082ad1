//! What one cluster has and the other lacks: was it added to the one, or deleted from the other?
//!
//! Only a record of what has been on both can tell. A loss counts as a deletion only from a cluster
//! that has been up all along and still has its mark. A deletion is never passed on.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::plan::{Plan, Purpose, Side, Step};
use super::routing::ends;
use super::{Brief, Dialect, Key, Kind, Objects, QueueKind, Survey, parity};
use crate::fleet::{BrokerSpec, Sync};
use crate::names::ClusterName;
use crate::readiness::FindingKind;
use crate::verdict::BrokerState;

/// What is known of each object of a pair.
pub type Record = BTreeMap<Key, Mark>;

/// One object's entry in the record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    /// The cluster that had it first, unless both did.
    pub origin: Option<ClusterName>,
    /// Where it stands.
    pub stage: Stage,
}

/// See [`Mark`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It is to be made on this cluster.
    Copying(ClusterName),
    /// It has been seen on both.
    Shared,
    /// This cluster has lost it, and is to get it back.
    Lost(ClusterName),
    /// Somebody deleted it from this cluster, and the other still has it.
    Deleted(ClusterName),
}

/// Password hashes are salted, so two users cannot be compared. Limits may suit each cluster's size.
fn are_alike(key: &Key, one: &Value, other: &Value) -> bool {
    matches!(key.kind, Kind::Vhost | Kind::User | Kind::VhostLimit | Kind::UserLimit)
        || one == other
}

impl Brief {
    /// Whether `user` may use one of the pair's vhosts, on any of those clusters.
    pub(super) fn has_rights(&self, user: &str, surveys: &[&Survey]) -> bool {
        let mut keys = self.vhosts.iter().map(|vhost| Key::new(Kind::Permission, vhost, user));
        keys.any(|key| surveys.iter().any(|survey| survey.objects.contains_key(&key)))
    }

    /// The objects of `own` that are to be on both clusters.
    fn shared(&self, own: &Survey, all: &[&Survey], dialect: Dialect) -> Objects {
        let is_login =
            |name: &str| self.clusters.iter().any(|cluster| cluster.spec.username == name);
        // A limit that is too low would shut out clients of the cluster that it is copied to.
        let is_safe = |key: &Key| match all {
            [one, other] => {
                all.iter().all(|survey| survey.objects.contains_key(key))
                    || parity::room_under([one, other], key, &own.objects[key]) > Some(0)
            }
            _ => true,
        };
        own.portable_part(dialect, |key| match key.kind {
            kind if kind.machine_version() > self.machine_version => false,
            Kind::User => !is_login(&key.name) && self.has_rights(&key.name, all),
            Kind::UserLimit => is_safe(key),
            Kind::Shovel => self.is_own_shovel(key, &own.objects[key]),
            Kind::VhostLimit => self.vhosts.contains(&key.vhost) && is_safe(key),
            _ => self.vhosts.contains(&key.vhost),
        })
    }

    /// Plans all that makes the clusters equal, and like the fleet file.
    pub(super) fn equalise(&self, sides: &[Side<'_>], plan: &mut Plan) {
        let surveys: Vec<&Survey> = sides.iter().map(|side| side.survey).collect();
        let dialect = Dialect::of(surveys.iter().copied());
        let held: Vec<Objects> =
            surveys.iter().map(|own| self.shared(own, &surveys, dialect)).collect();
        let declared = self.declared(sides, dialect, plan);
        let keys = held.iter().chain([&declared]).flat_map(Objects::keys).chain(self.record.keys());
        // Where things stand that one side lacks, for those that need them.
        let mut lacks: BTreeMap<&Key, Stage> = BTreeMap::new();
        for key in keys.collect::<BTreeSet<_>>() {
            let found: Vec<Option<&Value>> = held.iter().map(|objects| objects.get(key)).collect();
            let before = self.record.get(key);
            // A policy that has nothing portable is there all the same, and is not to be replaced.
            // Nor is a shovel that leads elsewhere.
            let hidden = sides.iter().zip(&found).find(|(side, found)| {
                matches!(key.kind, Kind::Policy | Kind::OperatorPolicy | Kind::Shovel)
                    && found.is_none()
                    && side.survey.objects.contains_key(key)
            });
            let mark = match (hidden, declared.get(key), found.as_slice()) {
                (Some((side, _)), wanted, found)
                    if wanted.is_some() || found.iter().any(Option::is_some) =>
                {
                    plan.note(FindingKind::Conflict, side.name(), key);
                    None
                }
                (_, Some(settings), _)
                    if key.kind != Kind::Vhost || found.iter().all(Option::is_none) =>
                {
                    (sides.iter().zip(found))
                        .for_each(|(side, found)| conform(side, key, settings, found, plan));
                    None
                }
                (.., [Some(one), Some(other)]) => {
                    if !are_alike(key, one, other) {
                        plan.note(FindingKind::Conflict, sides[0].name(), key);
                    }
                    Some(Mark {
                        origin: before.and_then(|mark| mark.origin.clone()),
                        stage: Stage::Shared,
                    })
                }
                (.., [Some(settings), None] | [None, Some(settings)]) => {
                    let lacking = usize::from(found[0].is_some());
                    let (holder, lacker) = (&sides[1 - lacking], &sides[lacking]);
                    let needs: Vec<&Stage> =
                        key.needs(settings).iter().filter_map(|need| lacks.get(need)).collect();
                    // What went with a queue or a user comes back with it.
                    let is_orphan = needs.iter().any(|stage| matches!(stage, Stage::Deleted(_)));
                    let lack =
                        Lack { key, settings, holder, lacker, with_another: !needs.is_empty() };
                    (!is_orphan).then(|| self.one_sided(&lack, plan))
                }
                _ => before.filter(|_| sides.iter().any(|side| side.survey.shifted)).cloned(),
            };
            lacks.extend(
                mark.iter()
                    .filter(|mark| mark.stage != Stage::Shared)
                    .map(|mark| (key, mark.stage.clone())),
            );
            if mark.as_ref() != before {
                plan.marks.push((key.clone(), mark));
            }
        }
    }

    /// The vhosts, the topics, and what the fleet file declares as far as the brokers can have it.
    fn declared(&self, sides: &[Side<'_>], dialect: Dialect, plan: &mut Plan) -> Objects {
        let mut declared = self.pair.topology.objects();
        declared.extend(self.topics.iter().flat_map(|(route, topic)| topic.declared(route)));
        let mirrored =
            self.pair.topology.queues.iter().filter(|spec| spec.kind == QueueKind::Mirrored);
        for spec in mirrored.filter(|_| !dialect.mirrors) {
            let key = Key::new(Kind::Queue, &spec.vhost, &spec.name);
            declared
                .retain(|other, settings| *other != key && !other.needs(settings).contains(&key));
            let newer = sides.iter().filter(|side| side.survey.version >= (4, 0));
            newer.for_each(|side| plan.note(FindingKind::Unsupported, side.name(), &key));
        }
        let vhosts = self
            .vhosts
            .iter()
            .map(|vhost| (Key::new(Kind::Vhost, vhost, ""), serde_json::json!({})));
        let usable = |(key, settings): (Key, Value)| {
            dialect.portable(&key, &settings).map(|settings| (key, settings))
        };
        declared.into_iter().filter_map(usable).chain(vhosts).collect()
    }

    fn one_sided(&self, lack: &Lack<'_>, plan: &mut Plan) -> Mark {
        let Lack { key, settings, holder, lacker, .. } = *lack;
        let (from, to) = (holder.name(), lacker.name());
        let before = self.record.get(key);
        let origin = before.map_or(Some(from.clone()), |mark| mark.origin.clone());
        let is_copy = origin.as_ref() == Some(from);
        let expires =
            settings["auto_delete"] == true || holder.survey.expiring_queues.contains(key);
        // An idle copy expires by itself.
        let is_deletion = !(expires && is_copy) && self.can_be_deletion(lack);
        let stage = match before.map(|mark| &mark.stage) {
            Some(stage @ (Stage::Copying(on) | Stage::Lost(on) | Stage::Deleted(on)))
                if on == to =>
            {
                stage.clone()
            }
            None | Some(Stage::Deleted(_)) => Stage::Copying(to.clone()),
            Some(stage) if lacker.survey.shifted && is_deletion || lack.is_hidden() => {
                return Mark { origin, stage: stage.clone() };
            }
            Some(_) if is_deletion => Stage::Deleted(to.clone()),
            Some(_) => Stage::Lost(to.clone()),
        };
        match stage {
            // It may be about to go, and a copy that is never bound would stay for good.
            Stage::Copying(_) if before.is_none() && lack.is_passing() => {}
            // A copy that is left over does no harm. An original without its copy may be in use.
            Stage::Deleted(_) if expires || origin.as_ref() == Some(to) => {
                plan.note(FindingKind::Leftover, from, key)
            }
            Stage::Deleted(_) => plan.note(FindingKind::Deleted, to, key),
            _ if key.kind == Kind::Exchange && !lacker.survey.has_type_of(settings) => {
                let kind = &settings["type"];
                plan.note(FindingKind::Plugin, to, format!("the type {kind} of {key}"))
            }
            _ => {
                let is_lost = matches!(stage, Stage::Lost(_));
                let purpose = if is_lost { Purpose::Refill } else { Purpose::Topology };
                let mut step = Step::put(lacker, key, settings.clone(), purpose);
                step.is_last =
                    key.kind == Kind::Permission && key.name != lacker.cluster.spec.username;
                plan.steps.push(step);
            }
        }
        Mark { origin, stage }
    }

    /// Whether nothing but a deletion explains the lack.
    fn can_be_deletion(
        &self,
        &Lack { key, settings, lacker, with_another, .. }: &Lack<'_>,
    ) -> bool {
        let mut vhosts =
            self.vhosts.iter().filter(|vhost| key.vhost.is_empty() || **vhost == key.vhost);
        // A classic queue goes with the broker that it lives on.
        let verdict = lacker.cluster.headline();
        let is_up = |broker: &BrokerSpec| {
            matches!(verdict.broker(&broker.name), BrokerState::Confirming | BrokerState::Blocked)
        };
        let lost_broker = settings["arguments"]["x-queue-type"] == "classic"
            && !lacker.cluster.spec.brokers.iter().all(is_up);
        key.kind != Kind::Vhost
            && !with_another
            && !lost_broker
            && !self.readiness.unchecked.contains_key(lacker.name())
            && (self.pair.sync != Sync::Full || vhosts.all(|vhost| lacker.is_marked(vhost)))
    }
}

/// Something that only one cluster has.
struct Lack<'a> {
    key: &'a Key,
    settings: &'a Value,
    holder: &'a Side<'a>,
    lacker: &'a Side<'a>,
    /// Whether what it needs is lacking too.
    with_another: bool,
}

impl Lack<'_> {
    /// Whether it is a binding that RabbitMQ 3 does not list, while its queue's broker is out.
    fn is_hidden(&self) -> bool {
        let Survey { down_queues, unreplicated_queues, .. } = self.lacker.survey;
        let queues =
            if self.lacker.cluster.has_broker_out() { unreplicated_queues } else { down_queues };
        self.key.kind == Kind::Binding && queues.contains(&ends(self.key, self.settings)[1])
    }

    /// Whether it is an auto-delete exchange, or needs one.
    fn is_passing(&self) -> bool {
        let needs = self.key.needs(self.settings);
        let mut all = needs.iter().chain([self.key]).filter(|key| key.kind == Kind::Exchange);
        all.any(|key| {
            self.holder.survey.objects.get(key).is_some_and(|it| it["auto_delete"] == true)
        })
    }
}

/// Makes what is declared. Of what is there and differs, only a policy can be changed.
fn conform(side: &Side<'_>, key: &Key, settings: &Value, found: Option<&Value>, plan: &mut Plan) {
    match found {
        Some(found) if are_alike(key, found, settings) => {}
        Some(_) if key.kind != Kind::Policy => plan.note(FindingKind::Conflict, side.name(), key),
        _ => plan.steps.push(Step::put(side, key, settings.clone(), Purpose::Topology)),
    }
}
