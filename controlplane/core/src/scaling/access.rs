//! A RocketMQ server's users and ACLs, and the steps that copy them to another server.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Value, json};

use super::inventory::ProvisionStep;

/// A user, or one rule of an ACL. Users sort first, because a rule cannot be created before its user.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccessObject {
    /// The user of this name.
    User(String),
    /// What one subject may do with one resource.
    Rule {
        /// The subject, such as `User:billing`.
        subject: String,
        /// The type of the rule's policy: `Custom` or `Default`.
        policy_type: String,
        /// The resource, such as `Topic:orders`.
        resource: String,
    },
}

impl fmt::Display for AccessObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(name) => write!(f, "user {name}"),
            Self::Rule { subject, policy_type, resource } => {
                write!(f, "{} ACL of {subject} on {resource}", policy_type.to_lowercase())
            }
        }
    }
}

/// The JSON that creates a user or a rule. A user's has its password, so `Debug` shows nothing.
#[derive(Clone, PartialEq, Eq)]
pub struct AccessDefinition(pub Value);

impl fmt::Debug for AccessDefinition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AccessDefinition")
    }
}

/// Who may use one server. Each master and each slave has its own users and ACLs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AccessControl {
    /// `authenticationEnabled`: whether the server checks users.
    pub checks_users: bool,
    /// `authorizationEnabled`: whether the server checks ACLs.
    pub checks_rules: bool,
    /// `aclEnable`: whether the server has accounts in `plain_acl.yml`, which Tandem does not read.
    pub has_account_file: bool,
    /// The users and rules, except those of Tandem and of the brokers themselves.
    pub objects: BTreeMap<AccessObject, AccessDefinition>,
}

impl AccessControl {
    /// Whether the server would refuse a client for want of `object`.
    pub(crate) fn lacks(&self, object: &AccessObject) -> bool {
        let is_checked = match object {
            AccessObject::User(_) => self.checks_users,
            AccessObject::Rule { .. } => self.checks_users && self.checks_rules,
        };
        is_checked && !self.objects.contains_key(object)
    }

    /// Returns the objects that one of `servers` lacks, or has with other settings. One of those may be revoked.
    pub fn disputed(servers: &[Self]) -> Vec<&AccessObject> {
        let all: BTreeMap<_, _> = servers.iter().flat_map(|server| &server.objects).collect();
        let disputed = all.into_iter().filter(|(object, definition)| {
            servers.iter().any(|server| {
                server.lacks(object)
                    || server.objects.get(object).is_some_and(|it| it != *definition)
            })
        });
        disputed.map(|(object, _)| object).collect()
    }

    /// Returns the steps that give this server those of the `wanted` objects that it lacks.
    ///
    /// A subject's rules are created in one step, so that one which allows is never in force without one that denies.
    pub fn steps_to_copy<'a>(
        &self,
        wanted: impl IntoIterator<Item = (&'a AccessObject, &'a AccessDefinition)>,
    ) -> Vec<ProvisionStep> {
        let lacking: BTreeMap<_, _> =
            wanted.into_iter().filter(|(object, _)| self.lacks(object)).collect();
        let mut rules: BTreeMap<&String, BTreeMap<&String, Vec<&Value>>> = BTreeMap::new();
        let mut steps = Vec::new();
        for (object, definition) in lacking {
            match object {
                AccessObject::User(name) => {
                    steps.push(ProvisionStep::CreateUser(name.clone(), definition.clone()))
                }
                AccessObject::Rule { subject, policy_type, .. } => rules
                    .entry(subject)
                    .or_default()
                    .entry(policy_type)
                    .or_default()
                    .push(&definition.0),
            }
        }
        steps.extend(rules.into_iter().map(|(subject, policies)| {
            let policies = policies
                .into_iter()
                .map(|(kind, entries)| json!({ "policyType": kind, "entries": entries }));
            let acl = json!({ "subject": subject, "policies": policies.collect::<Value>() });
            ProvisionStep::AddRules(subject.clone(), AccessDefinition(acl))
        }));
        steps
    }
}
