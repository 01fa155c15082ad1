//! Builds the policies that link queues or exchanges. Each policy names its objects exactly.
//!
//! Only one policy applies to an object. So Tandem's policy (the override) must repeat the settings of
//! the user's policy that it displaces (the base).
//!
//! Tandem never evaluates the user's patterns. It learns the base from the broker, which reports the
//! policy that applies before the override exists. The override's name holds a digest of everything
//! that this answer depended on. When the digest changes, the override is deleted, and the next pass
//! reads the broker's new answer.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};
use siphasher::sip::SipHasher13;

use super::survey::Survey;
use crate::objects::{
    Key, Kind, LINK, Objects, PATTERN_BYTES, RESTART_COMMENT, federates, names_in, policy,
    shortest, text,
};

/// The most names in one policy. A broker answers the request for a policy only when its links have
/// started, and starts about 30 a second.
const NAMES_PER_POLICY: usize = 50;
/// Changing a policy restarts its links. So new names go into a new policy, until their base has this
/// many.
const POLICIES_PER_BASE: usize = 50;
/// The prefix of the first release's copies of the user's policies. The original's name follows it.
const OLD_OVERRIDE_PREFIX: &str = "tandem.link.over.";

/// What a group of link policies applies to: queues or exchanges.
pub(super) struct LinkPolicyKind {
    /// The prefix of the policies' names.
    pub(super) prefix: &'static str,
    pub(super) kind: Kind,
}

/// Builds the link policies of one kind, for one vhost of one cluster.
pub(super) struct LinkPolicies<'a> {
    policy_kind: &'a LinkPolicyKind,
    survey: &'a Survey,
    vhost: &'a str,
    /// The priority and definition that go with each digest.
    settings: BTreeMap<String, (i64, Value)>,
    /// The digest for each of the user's policies that does not federate, by name. The name "" stands
    /// for objects that have no policy.
    digests: BTreeMap<&'a str, String>,
}

impl<'a> LinkPolicies<'a> {
    /// `lowest` is a priority that stays below all of the user's even when 1 is added to it.
    pub(super) fn new(
        policy_kind: &'a LinkPolicyKind,
        survey: &'a Survey,
        vhost: &'a str,
        lowest: i64,
    ) -> Self {
        let priority = |policy: &Value| policy["priority"].as_i64().unwrap_or(lowest);
        let mut by_priority: BTreeMap<i64, Vec<&Value>> = BTreeMap::new();
        for (_, policy) in survey.user_policies(vhost) {
            by_priority.entry(priority(policy)).or_default().push(policy);
        }
        let bases = survey.user_policies(vhost).map(|(key, base)| (key.name.as_str(), base));
        let (mut settings, mut digests) = (BTreeMap::new(), BTreeMap::new());
        for (name, base) in bases.chain([("", &Value::Null)]).filter(|(_, base)| !federates(base)) {
            let own = priority(base).saturating_add(1);
            // These policies would win over the base, but not over its override.
            let rivals = by_priority.get(&own);
            let mut inputs = serde_json::json!([name, base, own, rivals]);
            inputs.sort_all_objects();
            let digest =
                format!("{:012x}", SipHasher13::new().hash(inputs.to_string().as_bytes()) >> 16);
            let mut definition: Map<_, _> =
                base["definition"].as_object().cloned().unwrap_or_default();
            definition.insert("federation-upstream".into(), LINK.into());
            settings.insert(digest.clone(), (own, definition.into()));
            digests.insert(name, digest);
        }
        Self { policy_kind, survey, vhost, settings, digests }
    }

    /// Returns the digest in a policy's name, if the policy is of this kind.
    fn digest_in<'n>(&self, policy: &'n str) -> Option<&'n str> {
        Some(policy.strip_prefix(self.policy_kind.prefix)?.split_once('.')?.0)
    }

    /// Returns the digest of the override that the object `name` needs. Returns `None` if the user
    /// links the object, or if its base is unknown until an outdated override has been deleted.
    fn digest_for(&self, name: &str) -> Option<&str> {
        let applied = self.survey.policies.get(&Key::new(self.policy_kind.kind, self.vhost, name));
        let applied = applied.map_or("", String::as_str);
        if let Some(digest) = self.digest_in(applied) {
            return self.settings.get_key_value(digest).map(|(digest, _)| digest.as_str());
        }
        let base = match applied.strip_prefix(OLD_OVERRIDE_PREFIX) {
            None if applied.starts_with(LINK) => "",
            base => base.unwrap_or(applied),
        };
        self.digests.get(base).map(String::as_str)
    }

    /// Returns the policies that link `names`. They differ as little as possible from those on the
    /// cluster.
    pub(super) fn cover(&self, names: &BTreeSet<&str>) -> Objects {
        let mut groups: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
        for (name, digest) in names.iter().filter_map(|name| Some((name, self.digest_for(name)?))) {
            groups.entry(digest).or_default().insert(name);
        }
        let mut policies = Objects::new();
        for (digest, names) in groups {
            let (priority, definition) = &self.settings[digest];
            for (name, members) in self.split(digest, names) {
                let apply_to = format!("{}s", self.policy_kind.kind);
                let settings =
                    policy(&shortest(&members), &apply_to, *priority, definition.clone());
                policies.insert(Key::new(Kind::Policy, self.vhost, &name), settings);
            }
        }
        policies
    }

    /// Divides names that have the same base among policies, and returns the names for each policy. A
    /// name stays in the policy that already lists it.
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
            policies.entry(format!("{}{digest}.{number}", self.policy_kind.prefix)).or_insert_with(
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
