//! Gives a person a role, by the groups that the company's identity provider names.

use std::collections::BTreeSet;

use super::Role;
use crate::base::AppName;

/// What the members of one group may do.
#[derive(Clone, Debug)]
pub struct GroupRule {
    /// The group, as the provider names it.
    pub group: String,
    /// The members' role.
    pub role: Role,
    /// For a requester, the applications that the group covers.
    pub applications: Vec<AppName>,
}

/// Returns the role of the first rule for one of `groups`, or `None` if there is no such rule. A requester covers
/// the applications of all the rules that apply.
pub fn role_for(rules: &[GroupRule], groups: &[String]) -> Option<(Role, Vec<AppName>)> {
    let own = || rules.iter().filter(|rule| groups.contains(&rule.group));
    let role = own().next()?.role;
    let covered = own().filter(|rule| rule.role == role).flat_map(|rule| &rule.applications);
    Some((role, BTreeSet::from_iter(covered).into_iter().cloned().collect()))
}
