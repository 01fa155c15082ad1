//! Who may do what in a copy vhost.
//!
//! An application writes copies with its own login, to the exchanges that it may write to in the queues' own vhost. It
//! may settle the queues that it may read there. It may read nothing, and declare nothing.

use serde_json::{Value, json};
use tandem_names::{SETTLE_EXCHANGE, copy_vhost};

use super::fence::Fence;
use super::input::SurveyedCluster;
use crate::objects::{COPY_USER, Key, Kind, OWN_PREFIX, Objects, escape, exactly, text};

const NOTHING: &str = "^$";

/// To a broker, an empty pattern matches nothing.
fn pattern<'a>(rights: &'a Value, right: &str) -> &'a str {
    Some(text(rights, right)).filter(|it| !it.is_empty()).unwrap_or(NOTHING)
}

fn is_application(side: &SurveyedCluster<'_>, user: &str) -> bool {
    user != side.cluster.spec.username && user != COPY_USER && !crate::objects::is_link_name(user)
}

/// Returns the new rights of the applications that can use the copy vhost of `vhost` already. `None` deletes a permission.
pub(super) fn changed_rights(side: &SurveyedCluster<'_>, vhost: &str) -> Vec<(Key, Option<Value>)> {
    let (copies, (wanted, _)) = (copy_vhost(vhost), copy_rights(side, vhost));
    let users = side
        .survey
        .all_in(Kind::Permission, &copies)
        .map(|(key, _)| key)
        .filter(|it| is_application(side, &it.name));
    let keys = users.flat_map(|user| {
        let topics = wanted.iter().filter(move |(key, it)| {
            key.kind == Kind::TopicPermission && text(it, "user") == user.name
        });
        topics.map(|(key, _)| key).chain([user])
    });
    keys.filter(|key| wanted.get(key) != side.survey.objects.get(key))
        .map(|key| (key.clone(), wanted.get(key).cloned()))
        .collect()
}

/// Returns the permissions in the copy vhost of `vhost` on `side`, and whether any must wait for the next pass.
pub(super) fn copy_rights(side: &SurveyedCluster<'_>, vhost: &str) -> (Objects, bool) {
    let (copies, held) = (copy_vhost(vhost), &side.survey.objects);
    let is_application = |user: &str| is_application(side, user);
    let (mut wanted, mut waits) = (Objects::new(), false);
    for (_, rights) in side.survey.all_in(Kind::TopicPermission, vhost) {
        if is_application(text(rights, "user")) && !text(rights, "exchange").starts_with(OWN_PREFIX)
        {
            let mut own = rights.clone();
            (own["write"], own["read"]) =
                (pattern(rights, "write").replace("{vhost}", vhost).into(), NOTHING.into());
            wanted.insert(Key::of_topic_permission(&copies, &own), own);
        }
    }
    for (key, rights) in
        side.survey.all_in(Kind::Permission, vhost).filter(|(key, _)| is_application(&key.name))
    {
        let rights = Fence::lifted(rights).unwrap_or_else(|| rights.clone());
        // The routing key of a settlement is its queue's name, so the user's own pattern for reading checks it.
        let settling = json!({
            "user": key.name, "exchange": SETTLE_EXCHANGE, "write": pattern(&rights, "read"), "read": NOTHING,
        });
        wanted.insert(Key::of_topic_permission(&copies, &settling), settling);
        let write = format!(
            "{}|^(?!{}).*?(?:{})",
            exactly(SETTLE_EXCHANGE),
            escape(OWN_PREFIX),
            pattern(&rights, "write")
        );
        let own = json!({ "configure": NOTHING, "write": write, "read": NOTHING });
        wanted.insert(Key::new(Kind::Permission, &copies, &key.name), own);
    }
    // A broker lets a user publish with any key until its topic permission exists, so that comes first.
    let unlimited = wanted
        .iter()
        .filter(|(key, _)| key.kind == Kind::TopicPermission && !held.contains_key(key));
    for user in Vec::from_iter(
        unlimited.map(|(_, it)| Key::new(Kind::Permission, &copies, text(it, "user"))),
    ) {
        if !held.contains_key(&user) {
            waits |= wanted.remove(&user).is_some();
        }
    }
    // For the same reason a topic permission outlasts the user's permission.
    for (key, rights) in side.survey.all_in(Kind::TopicPermission, &copies) {
        let user = Key::new(Kind::Permission, &copies, text(rights, "user"));
        if held.contains_key(&user) && !wanted.contains_key(&user) {
            wanted.entry(key.clone()).or_insert_with(|| rights.clone());
        }
    }
    (wanted, waits)
}
