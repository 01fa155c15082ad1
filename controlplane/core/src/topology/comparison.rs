//! Compares what the objects of a pair's two clusters mean, and makes the steps that copy one to the other.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use siphasher::sip::SipHasher24;
use tandem_names::quorum;

use super::compatibility::SupportedSettings;
use super::fence::Fence;
use super::headroom::room_under;
use super::input::{PassInput, SurveyedCluster};
use super::routing::binding_ends;
use super::step::{Guard, Step};
use super::survey::Survey;
use super::translation::{are_same_queue, is_classic};
use crate::fleet::SyncEntry;
use crate::objects::{Key, Kind, Objects};

/// The most characters of one setting that a finding shows.
const SHOWN_CHARS: usize = 300;

/// The objects that belong on both clusters of a pair, as each has them.
pub(super) struct Comparison<'a> {
    pub(super) input: &'a PassInput,
    pub(super) sides: [&'a SurveyedCluster<'a>; 2],
    pub(super) supported: SupportedSettings,
    /// What each cluster's objects mean: their portable settings, without fences.
    held: [Objects; 2],
    /// The bindings of each cluster, by the queue or exchange at either end. Only made when they are needed.
    bindings: [std::cell::OnceCell<BTreeMap<Key, Vec<&'a Key>>>; 2],
}

/// One object on both clusters. Each array is in the order of the pair's clusters.
#[derive(Clone, Copy)]
pub(super) struct Copies<'a> {
    pub(super) key: &'a Key,
    pub(super) found: [Option<&'a Value>; 2],
    /// The digests of `found`, with 0 for an absent object.
    pub(super) digests: [u64; 2],
    pub(super) before: Option<&'a SyncEntry>,
}

impl PassInput {
    /// Returns the objects of `own` that belong on both clusters.
    pub(super) fn objects_to_sync(
        &self,
        own: &Survey,
        all: &[&Survey],
        supported: SupportedSettings,
    ) -> Objects {
        let is_login =
            |name: &str| self.clusters.iter().any(|cluster| cluster.spec.username == name);
        // A limit that is too low would shut out clients of the cluster that it is copied to.
        let is_safe = |key: &Key| match all {
            [one, other] => {
                all.iter().all(|survey| survey.objects.contains_key(key))
                    || self.record.get(key).is_some_and(|it| !it.digests.contains(&0))
                    || room_under([one, other], key, &own.objects[key]) > Some(0)
            }
            _ => true,
        };
        let mut objects = own.portable_part(supported, |key| match key.kind {
            kind if kind.machine_version() > self.machine_version => false,
            // A user that has lost its last permission may still have tags, so its deletion must be passed on.
            Kind::User => {
                !is_login(&key.name)
                    && (self.has_rights(&key.name, all) || self.record.contains_key(key))
            }
            Kind::UserLimit => is_safe(key),
            Kind::Shovel => self.copies_shovel(key, &own.objects[key]),
            Kind::VhostLimit => self.vhosts.contains(&key.vhost) && is_safe(key),
            _ => self.vhosts.contains(&key.vhost),
        });
        objects.extend(Fence::lift_all(&objects));
        objects
    }
}

impl<'a> Comparison<'a> {
    pub(super) fn new(input: &'a PassInput, sides: &'a [SurveyedCluster<'a>; 2]) -> Self {
        let (supported, sides) = (input.supported_settings(sides), sides.each_ref());
        let surveys = sides.map(|side| side.survey);
        let held = surveys.map(|own| input.objects_to_sync(own, &surveys, supported));
        Self { input, sides, supported, held, bindings: Default::default() }
    }

    /// Returns the keys of both clusters' objects. An object comes after those that it depends on.
    pub(super) fn keys(&self) -> BTreeSet<&Key> {
        self.held.iter().flat_map(Objects::keys).collect()
    }

    pub(super) fn copies<'b>(&'b self, key: &'b Key) -> Copies<'b> {
        let found = self.held.each_ref().map(|objects| objects.get(key));
        let first = self.digest(key, found[0]);
        let second = if found[0] == found[1] { first } else { self.digest(key, found[1]) };
        Copies { key, found, digests: [first, second], before: self.input.record.get(key) }
    }

    /// Until every node can store digests, each is 0, and so no object is known to be unchanged.
    fn digest(&self, key: &Key, settings: Option<&Value>) -> u64 {
        let Some(settings) = settings.filter(|_| self.input.is_upgraded()) else { return 0 };
        // Each cluster has its own settings for a vhost.
        let mut settings = if key.kind == Kind::Vhost { Value::Null } else { settings.clone() };
        settings.sort_all_objects();
        let hasher = SipHasher24::new_with_key(&self.input.digest_key);
        hasher.hash(settings.to_string().as_bytes()).max(1)
    }

    /// Whether both clusters have the object, and it means the same on both.
    pub(super) fn are_same(&self, &Copies { key, found, .. }: &Copies<'_>) -> bool {
        found.iter().all(Option::is_some)
            && match key.kind {
                Kind::Vhost => true,
                Kind::Queue => are_same_queue(self.sides, key, found),
                _ => found[0] == found[1],
            }
    }

    /// Whether the cluster `i` has an object of that name which is not compared: a policy with no portable keys, or a
    /// shovel that leads to another broker.
    pub(super) fn is_hidden(&self, copies: &Copies<'_>, i: usize) -> bool {
        matches!(copies.key.kind, Kind::Policy | Kind::OperatorPolicy | Kind::Shovel)
            && copies.found[i].is_none()
            && self.sides[i].survey.objects.contains_key(copies.key)
    }

    /// Describes how the object differs, with both values. It shows no secret.
    pub(super) fn describe(&self, &Copies { key, found, .. }: &Copies<'_>) -> String {
        let fields =
            found.iter().flatten().filter_map(|it| it.as_object()).flat_map(|it| it.keys());
        let differs = |field: &&String| match found {
            [Some(one), Some(other)] => one[*field] != other[*field],
            _ => false,
        };
        let fields: BTreeSet<&String> = fields.filter(differs).collect();
        let [one, other] = [0, 1].map(|i| {
            let shown = found[i].map_or("absent".to_owned(), |settings| {
                let all = fields.iter().map(|field| match field.as_str() {
                    "password_hash" => format!("password #{}", i + 1),
                    _ => format!(
                        "{field} = {:.SHOWN_CHARS$}",
                        without_uris(&settings[*field]).to_string()
                    ),
                });
                let all: Vec<String> = all.collect();
                if all.is_empty() { "present".to_owned() } else { all.join(", ") }
            });
            format!("{}: {shown}", self.sides[i].name())
        });
        format!("{key} ({one}; {other})")
    }

    /// Returns the bindings of the cluster `i` that would go with the queue or exchange `end`.
    fn bindings_of(&self, i: usize, end: &Key) -> Vec<(Key, Value)> {
        let survey = self.sides[i].survey;
        let by_end = self.bindings[i].get_or_init(|| {
            let mut by_end = BTreeMap::<Key, Vec<&Key>>::new();
            for (key, settings) in survey.all(Kind::Binding) {
                binding_ends(key, settings)
                    .into_iter()
                    .for_each(|it| by_end.entry(it).or_default().push(key));
            }
            by_end
        });
        let keys = by_end.get(end).into_iter().flatten();
        keys.map(|key| ((*key).clone(), survey.objects[*key].clone())).collect()
    }

    /// Returns the step that makes the object on the cluster `to` match the other's. That cluster keeps its fences, and
    /// the keys of a policy that are its own.
    pub(super) fn step(&self, &Copies { key, found, .. }: &Copies<'_>, to: usize) -> Step {
        let (source, target) = (self.sides[1 - to], self.sides[to]);
        let held = target.survey.objects.get(key);
        let mut settings = found[1 - to].map(|settings| match key.kind {
            Kind::Permission => Fence::kept(settings, held.unwrap_or(&source.survey.objects[key])),
            _ => target.translated(source, key, settings),
        });
        // RabbitMQ 3 shows whether a queue was declared with a type, and a later pair goes by that.
        if target.survey.version < (4, 0)
            && !target.survey.defaults_to_quorum(&key.vhost)
            && !source.survey.classic_by_choice.contains(key)
            && let Some(queue) =
                settings.as_mut().filter(|it| key.kind == Kind::Queue && is_classic(it))
        {
            queue["arguments"].as_object_mut().map(|all| all.remove(quorum::TYPE));
        }
        let own_keys = held.map(|it| self.supported.own_keys(it)).unwrap_or_default();
        if !own_keys.is_empty()
            && let Some(held) = held
        {
            let settings = settings.get_or_insert_with(|| {
                let mut emptied = held.clone();
                emptied["definition"] = Value::Null;
                emptied
            });
            own_keys.into_iter().for_each(|(name, value)| settings["definition"][name] = value);
        }
        let mut step = Step::new(target.name(), key, settings, &target.survey.objects);
        step.is_last = key.kind == Kind::Permission;
        step.guard =
            held.map(|held| Box::new(Guard { expected: held.clone(), ..Guard::default() }));
        let bindings = if step.remakes() { self.bindings_of(to, key) } else { Vec::new() };
        if let Some(guard) = &mut step.guard {
            let is_gone = !source.survey.objects.contains_key(key);
            (guard.absent_from, guard.bindings) =
                (is_gone.then(|| source.name().clone()), bindings);
        }
        step
    }
}

/// Returns `value` without its URIs, which may hold a password.
fn without_uris(value: &Value) -> Value {
    match value {
        Value::String(text) if text.contains("://") => "(a URI)".into(),
        Value::Array(all) => all.iter().map(without_uris).collect(),
        Value::Object(all) => {
            all.iter().map(|(name, it)| (name.clone(), without_uris(it))).collect()
        }
        other => other.clone(),
    }
}
