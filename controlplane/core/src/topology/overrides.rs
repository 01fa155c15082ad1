//! The policies that link queues or exchanges, which name them exactly.
//!
//! Only one policy applies to an object, so each of these has the settings of the user's policy that
//! it displaces: its base. Tandem runs no pattern of the user's. The broker says which policy applies
//! before the override is made, and the override's name holds a digest of what that answer rested on.
//! When that changes, the override goes, and the next pass hears the broker's new answer.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};
use siphasher::sip::SipHasher13;

use super::declared::policy;
use super::dialect::federates;
use super::links::{LINK, RESTART_COMMENT};
use super::object::text;
use super::pattern::{PATTERN_BYTES, names_in, shortest};
use super::{Key, Kind, Objects, Survey};

/// A broker answers a policy only when its links have started, at about 30 a second.
const NAMES_PER_POLICY: usize = 50;
/// Changing a policy restarts its links. So new names get a new one, until a base has this many.
const POLICIES_PER_BASE: usize = 50;
/// The first release's copy of a policy of the user's. The original's name follows.
const SHADOW: &str = "tandem.link.over.";

/// One kind of override.
pub(super) struct Family {
    /// How its policies' names start.
    pub(super) prefix: &'static str,
    pub(super) kind: Kind,
}

/// The overrides of one family in one vhost of one cluster.
pub(super) struct Overrides<'a> {
    family: &'a Family,
    survey: &'a Survey,
    vhost: &'a str,
    /// The priority and definition that go with each digest.
    settings: BTreeMap<String, (i64, Value)>,
    /// The digest for each of the user's policies that has no links of its own, and under "" for none.
    digests: BTreeMap<&'a str, String>,
}

impl<'a> Overrides<'a> {
    /// `lowest` is a priority that is below all the user's, even if one is added.
    pub(super) fn new(family: &'a Family, survey: &'a Survey, vhost: &'a str, lowest: i64) -> Self {
        let priority = |policy: &Value| policy["priority"].as_i64().unwrap_or(lowest);
        let mut by_priority: BTreeMap<i64, Vec<&Value>> = BTreeMap::new();
        for (_, policy) in survey.user_policies(vhost) {
            by_priority.entry(priority(policy)).or_default().push(policy);
        }
        let bases = survey.user_policies(vhost).map(|(key, base)| (key.name.as_str(), base));
        let (mut settings, mut digests) = (BTreeMap::new(), BTreeMap::new());
        for (name, base) in bases.chain([("", &Value::Null)]).filter(|(_, base)| !federates(base)) {
            let own = priority(base).saturating_add(1);
            // These would beat the base, but not its override.
            let rivals = by_priority.get(&own);
            let mut grounds = serde_json::json!([name, base, own, rivals]);
            grounds.sort_all_objects();
            let digest =
                format!("{:012x}", SipHasher13::new().hash(grounds.to_string().as_bytes()) >> 16);
            let mut definition: Map<_, _> =
                base["definition"].as_object().cloned().unwrap_or_default();
            definition.insert("federation-upstream".into(), LINK.into());
            settings.insert(digest.clone(), (own, definition.into()));
            digests.insert(name, digest);
        }
        Self { family, survey, vhost, settings, digests }
    }

    /// The digest in the name of one of the family's policies.
    fn digest_in<'n>(&self, policy: &'n str) -> Option<&'n str> {
        Some(policy.strip_prefix(self.family.prefix)?.split_once('.')?.0)
    }

    /// `None` if the user links it, or if its base is not known until an old override has gone.
    fn digest_for(&self, name: &str) -> Option<&str> {
        let applied = self.survey.policies.get(&Key::new(self.family.kind, self.vhost, name));
        let applied = applied.map_or("", String::as_str);
        if let Some(digest) = self.digest_in(applied) {
            return self.settings.get_key_value(digest).map(|(digest, _)| digest.as_str());
        }
        let base = match applied.strip_prefix(SHADOW) {
            None if applied.starts_with(LINK) => "",
            base => base.unwrap_or(applied),
        };
        self.digests.get(base).map(String::as_str)
    }

    /// The policies that cover `names`, as like those that the cluster has as they can be.
    pub(super) fn cover(&self, names: &BTreeSet<&str>) -> Objects {
        let mut groups: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
        for (name, digest) in names.iter().filter_map(|name| Some((name, self.digest_for(name)?))) {
            groups.entry(digest).or_default().insert(name);
        }
        let mut policies = Objects::new();
        for (digest, names) in groups {
            let (priority, definition) = &self.settings[digest];
            for (name, members) in self.split(digest, names) {
                let apply_to = format!("{}s", self.family.kind);
                let settings =
                    policy(&shortest(&members), &apply_to, *priority, definition.clone());
                policies.insert(Key::new(Kind::Policy, self.vhost, &name), settings);
            }
        }
        policies
    }

    /// Shares out names that have one base among policies, and gives those by name.
    fn split<'n>(
        &self,
        digest: &str,
        mut new: BTreeSet<&'n str>,
    ) -> BTreeMap<String, Vec<&'n str>> {
        let mut policies: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for (key, held) in self.survey.all_in(Kind::Policy, self.vhost) {
            if self.digest_in(&key.name) == Some(digest) {
                let pattern = text(held, "pattern").trim_end_matches(RESTART_COMMENT);
                let names = names_in(pattern).unwrap_or_default();
                let kept: Vec<&str> =
                    names.iter().filter_map(|name| new.take(name.as_str())).collect();
                policies.extend((!kept.is_empty()).then(|| (key.name.clone(), kept)));
            }
        }
        if policies.len() >= POLICIES_PER_BASE {
            policies.values_mut().for_each(|members| fill(members, &mut new));
        }
        for number in 1.. {
            let Some(first) = new.first().copied() else { break };
            policies.entry(format!("{}{digest}.{number}", self.family.prefix)).or_insert_with(
                || {
                    let mut members = Vec::from_iter(new.take(first));
                    fill(&mut members, &mut new);
                    members
                },
            );
        }
        policies
    }
}

/// Moves names from `new` to `members` while they fit in one policy.
fn fill<'n>(members: &mut Vec<&'n str>, new: &mut BTreeSet<&'n str>) {
    while let Some(name) = new.first().copied().filter(|_| members.len() < NAMES_PER_POLICY) {
        members.push(name);
        if shortest(members).len() + RESTART_COMMENT.len() > PATTERN_BYTES {
            members.pop();
            return;
        }
        new.remove(name);
    }
}
