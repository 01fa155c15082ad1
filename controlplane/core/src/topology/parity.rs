//! What one cluster has that Tandem cannot safely give the other: shovels and upstreams that lead
//! elsewhere, plugins, and limits that the pair's load does not fit in.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

use super::dialect::federates;
use super::object::{PLUGIN_PREFIX, text};
use super::plan::{Plan, Side};
use super::{Brief, Client, Key, Kind, Survey};
use crate::fleet::{Federation, endpoint_address};
use crate::readiness::FindingKind;

/// Keys of an operator policy by which a queue loses messages.
const LIMITS: [&str; 4] = ["max-length", "max-length-bytes", "message-ttl", "expires"];

/// The URIs of a shovel or an upstream.
fn uris(settings: &Value) -> impl Iterator<Item = &str> {
    let fields = ["uri", "src-uri", "dest-uri"].into_iter().map(|field| &settings["value"][field]);
    let all =
        fields.flat_map(|one| one.as_array().map_or(std::slice::from_ref(one), Vec::as_slice));
    all.filter_map(Value::as_str)
}

/// The vhost of a URI without a host, which stands for the broker that runs the shovel.
fn local_vhost(uri: &str) -> Option<String> {
    let rest = uri.strip_prefix("amqp://")?.split('?').next()?;
    let (authority, vhost) = rest.split_once('/').unwrap_or((rest, "%2f"));
    let vhost = percent_decode_str(vhost).decode_utf8_lossy().into_owned();
    (authority.is_empty() || authority.ends_with('@')).then_some(vhost)
}

/// Whether a shovel lasts, and has both its ends in the broker that runs it, in vhosts that
/// `is_within` picks. On another cluster it then does the same for the messages that are there.
pub(super) fn is_shovel_within(settings: &Value, is_within: impl Fn(&str) -> bool) -> bool {
    let ends = ["src-delete-after", "delete-after"].map(|field| &settings["value"][field]);
    uris(settings).all(|uri| local_vhost(uri).is_some_and(|vhost| is_within(&vhost)))
        && ends.iter().all(|end| end.is_null() || *end == "never")
}

pub(super) fn leads_to(settings: &Value, side: &Side<'_>) -> bool {
    let brokers = side.cluster.spec.brokers.iter();
    let addresses: Vec<String> = brokers.filter_map(|it| endpoint_address(&it.amqp).ok()).collect();
    uris(settings).filter_map(|uri| Url::parse(uri).ok()).any(|uri| {
        let port = uri.port().unwrap_or(if uri.scheme() == "amqps" { 5671 } else { 5672 });
        addresses.contains(&format!("{}:{port}", uri.host_str().unwrap_or_default()))
    })
}

/// The clients that one cluster would have after a failover.
fn clients(surveys: [&Survey; 2]) -> impl Iterator<Item = &Client> {
    let all = surveys.into_iter().enumerate().flat_map(|(i, survey)| {
        // An edge consumes from both clusters already.
        survey.clients.iter().filter(move |client| i == 0 || !client.only_consumes())
    });
    all.filter(|client| !client.is_link())
}

/// What both clusters' load leaves of a vhost's or a user's limit: `None` if it does not fit.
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

/// The least room that either cluster has under that limit of `vhost`.
fn vhost_room(sides: [&Side<'_>; 2], vhost: &str, limit: &str) -> u64 {
    let (surveys, key) = (sides.map(|side| side.survey), Key::new(Kind::VhostLimit, vhost, limit));
    let limits = surveys.iter().filter_map(|survey| survey.objects.get(&key));
    limits.map(|it| room_under(surveys, &key, it).unwrap_or_default()).min().unwrap_or(u64::MAX)
}

/// How many objects of `vhost` may be linked. Each takes two connections on a cluster, and links get
/// half of what the applications leave.
pub(super) fn room_for_links(sides: [&Side<'_>; 2], vhost: &str) -> u64 {
    vhost_room(sides, vhost, "max-connections") / 4
}

/// The same for exchanges, each of which takes a queue too.
pub(super) fn room_for_exchange_links(sides: [&Side<'_>; 2], vhost: &str) -> u64 {
    room_for_links(sides, vhost).min(vhost_room(sides, vhost, "max-queues") / 2)
}

impl Brief {
    /// Whether Tandem copies that shovel.
    pub(super) fn is_own_shovel(&self, key: &Key, settings: &Value) -> bool {
        self.vhosts.contains(&key.vhost)
            && is_shovel_within(settings, |it| self.vhosts.contains(it))
    }

    /// Reports what `holder` has, and `other` would need after a failover.
    pub(super) fn check_parity(&self, holder: &Side<'_>, other: &Side<'_>, plan: &mut Plan) {
        let (has, lacks) = (holder.survey, other.survey);
        for (key, shovel) in has.all(Kind::Shovel) {
            let mut vhosts = uris(shovel).filter_map(local_vhost).chain([key.vhost.clone()]);
            let is_handled = self.is_own_shovel(key, shovel) || leads_to(shovel, other);
            if vhosts.any(|it| self.vhosts.contains(&it))
                && !is_handled
                && !lacks.objects.contains_key(key)
            {
                plan.note(FindingKind::OneSided, other.name(), key);
            }
        }
        for vhost in &self.vhosts {
            // An upstream to the other cluster may use a name that the fleet file does not. Then
            // that cluster has one too.
            let (own, others) =
                (outside_upstreams(holder, other, vhost), outside_upstreams(other, holder, vhost));
            for key in own.difference(&others).filter(|_| own.len() > others.len()) {
                plan.note(FindingKind::OneSided, other.name(), key);
            }
            self.check_link_limits(holder, vhost, plan);
        }
        for (key, limit) in has.all(Kind::VhostLimit).chain(has.all(Kind::UserLimit)) {
            let matters = self.vhosts.contains(&key.vhost)
                || self.has_rights(text(limit, "user"), &[has, lacks]);
            if matters && room_under([has, lacks], key, limit).is_none() {
                plan.note(FindingKind::Room, holder.name(), format!("load under its {key}"));
            }
        }
        for name in has.static_shovels.difference(&lacks.static_shovels) {
            plan.note(FindingKind::OneSided, other.name(), format!("the static shovel {name:?}"));
        }
        if let Some((own, others)) = has.plugins.as_ref().zip(lacks.plugins.as_ref()) {
            for plugin in
                own.difference(others).filter(|plugin| plugin.starts_with("rabbitmq_auth_"))
            {
                plan.note(FindingKind::Plugin, other.name(), format!("logins by {plugin}"));
            }
        }
    }

    /// No policy of Tandem's can keep an operator policy off the queues of its links.
    fn check_link_limits(&self, side: &Side<'_>, vhost: &str, plan: &mut Plan) {
        let policies = side.survey.all_in(Kind::OperatorPolicy, vhost);
        for (key, policy) in policies.filter(|_| self.pair.federation == Federation::Exchange) {
            if LIMITS.iter().any(|limit| !policy["definition"][limit].is_null()) {
                plan.note(FindingKind::LinkLimit, side.name(), key);
            }
        }
    }
}

/// The user's upstreams in `vhost` that are not known to lead to `peer`, if any policy uses upstreams.
fn outside_upstreams<'a>(side: &Side<'a>, peer: &Side<'_>, vhost: &str) -> BTreeSet<&'a Key> {
    let is_used = side.survey.user_policies(vhost).any(|(_, policy)| federates(policy));
    let upstreams = side.survey.all_in(Kind::Upstream, vhost);
    let outside =
        upstreams.filter(|(key, it)| is_used && !key.is_reserved() && !leads_to(it, peer));
    outside.map(|(key, _)| key).collect()
}
