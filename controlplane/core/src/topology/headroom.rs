//! How much room both clusters' load leaves under a vhost's or a user's limits, and so how many links fit.

use std::collections::BTreeSet;

use serde_json::Value;

use super::client::ClientConnection;
use super::input::SurveyedCluster;
use super::survey::Survey;
use crate::objects::{Key, Kind, PLUGIN_PREFIX, text};

/// Returns the connections that one cluster would have after a failover.
fn clients(surveys: [&Survey; 2]) -> impl Iterator<Item = &ClientConnection> {
    let all = surveys.into_iter().enumerate().flat_map(|(i, survey)| {
        // An edge consumes from both clusters already.
        survey.clients.iter().filter(move |client| i == 0 || !client.only_consumes())
    });
    all.filter(|client| !client.is_link())
}

/// Returns how much of a vhost's or a user's limit would be left under both clusters' load. Returns
/// `None` if that load exceeds the limit.
pub(super) fn room_under(surveys: [&Survey; 2], key: &Key, settings: &Value) -> Option<u64> {
    let of_user = clients(surveys).filter(|client| client.user == text(settings, "user"));
    let needed = match (key.kind, text(settings, "limit")) {
        (Kind::VhostLimit, "max-queues") => {
            let queues = surveys.iter().flat_map(|survey| survey.every_queue(&key.vhost));
            let queues = queues.filter(|queue| !queue.name.starts_with(PLUGIN_PREFIX));
            queues.collect::<BTreeSet<_>>().len() as u64
        }
        (Kind::VhostLimit, _) => clients(surveys).filter(|it| it.vhost == key.vhost).count() as u64,
        (_, "max-channels") => of_user.map(|client| client.channels.max(1)).sum(),
        _ => of_user.count() as u64,
    };
    // Below zero means no limit.
    settings["value"].as_u64().map_or(Some(u64::MAX), |limit| limit.checked_sub(needed))
}

/// Returns the room under one limit of `vhost`, on the cluster that has less.
fn vhost_room(sides: [&SurveyedCluster<'_>; 2], vhost: &str, limit: &str) -> u64 {
    let (surveys, key) = (sides.map(|side| side.survey), Key::new(Kind::VhostLimit, vhost, limit));
    let limits = surveys.iter().filter_map(|survey| survey.objects.get(&key));
    limits.map(|it| room_under(surveys, &key, it).unwrap_or_default()).min().unwrap_or(u64::MAX)
}

/// Returns how many objects of `vhost` may be linked. Each takes two connections on a cluster, and
/// links may use half of what the applications leave.
pub(super) fn room_for_links(sides: [&SurveyedCluster<'_>; 2], vhost: &str) -> u64 {
    vhost_room(sides, vhost, "max-connections") / 4
}

/// Returns how many exchanges of `vhost` may be linked. Each takes a queue as well as the connections.
pub(super) fn room_for_exchange_links(sides: [&SurveyedCluster<'_>; 2], vhost: &str) -> u64 {
    room_for_links(sides, vhost).min(vhost_room(sides, vhost, "max-queues") / 2)
}
