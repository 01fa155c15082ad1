//! What one cluster has that Tandem cannot safely give the other: shovels and upstreams that lead
//! elsewhere, plugins, and limits that the pair's load does not fit in.

use std::collections::BTreeSet;

use serde_json::Value;
use url::Url;

use super::dialect::federates;
use super::object::text;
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

/// Whether both its ends are in the broker that runs it, and it lasts. On the other cluster it then
/// does the same for the messages that are there.
pub(super) fn is_local_shovel(settings: &Value) -> bool {
    let has_no_host = |uri: &str| {
        let authority = uri.strip_prefix("amqp://").and_then(|rest| rest.split(['/', '?']).next());
        authority.is_some_and(|authority| authority.is_empty() || authority.ends_with('@'))
    };
    let ends = ["src-delete-after", "delete-after"].map(|field| &settings["value"][field]);
    uris(settings).all(has_no_host) && ends.iter().all(|end| end.is_null() || *end == "never")
}

fn leads_to(settings: &Value, side: &Side<'_>) -> bool {
    let brokers = side.cluster.spec.brokers.iter();
    let addresses: Vec<String> = brokers.filter_map(|it| endpoint_address(&it.amqp).ok()).collect();
    uris(settings).filter_map(|uri| Url::parse(uri).ok()).any(|uri| {
        let port = uri.port().unwrap_or(if uri.scheme() == "amqps" { 5671 } else { 5672 });
        addresses.contains(&format!("{}:{port}", uri.host_str().unwrap_or_default()))
    })
}

/// The connections that `is` picks out, as one cluster would have them after a failover.
fn connections(surveys: [&Survey; 2], is: impl Fn(&Client) -> bool) -> u64 {
    let all = surveys.iter().enumerate().flat_map(|(i, survey)| {
        // An edge consumes from both clusters already.
        survey.clients.iter().filter(move |client| i == 0 || !client.only_consumes())
    });
    all.filter(|client| !client.is_link() && is(client)).count() as u64
}

/// Whether both clusters' load fits in a vhost's or a user's limit.
pub(super) fn fits(surveys: [&Survey; 2], key: &Key, settings: &Value) -> bool {
    let needed = match (key.kind, text(settings, "limit")) {
        (Kind::VhostLimit, "max-connections") => connections(surveys, |it| it.vhost == key.vhost),
        (Kind::VhostLimit, _) => {
            let queues = surveys.iter().flat_map(|it| it.all_in(Kind::Queue, &key.vhost));
            queues.map(|(key, _)| key).collect::<BTreeSet<_>>().len() as u64
        }
        // Each connection has a channel at least.
        _ => connections(surveys, |client| client.user == text(settings, "user")),
    };
    // Below zero means none. Zero closes the vhost, or shuts the user out.
    settings["value"].as_u64().is_none_or(|limit| limit > 0 && needed <= limit)
}

/// How many queues of `vhost` may be linked. Their connections count towards its limit, and get half
/// of what the applications leave.
pub(super) fn room_for_links(sides: [&Side<'_>; 2], vhost: &str) -> u64 {
    let (surveys, key) =
        (sides.map(|side| side.survey), Key::new(Kind::VhostLimit, vhost, "max-connections"));
    let limit =
        surveys.iter().filter_map(|survey| survey.objects.get(&key)?["value"].as_u64()).min();
    limit.map_or(u64::MAX, |limit| {
        limit.saturating_sub(connections(surveys, |client| client.vhost == vhost)) / 4
    })
}

impl Brief {
    /// Reports what `holder` has, and `other` would need after a failover.
    pub(super) fn check_parity(&self, holder: &Side<'_>, other: &Side<'_>, plan: &mut Plan) {
        let (has, lacks) = (holder.survey, other.survey);
        for vhost in &self.vhosts {
            for (key, shovel) in has.all_in(Kind::Shovel, vhost) {
                let is_handled = is_local_shovel(shovel) || leads_to(shovel, other);
                if !is_handled && !lacks.objects.contains_key(key) {
                    plan.note(FindingKind::OneSided, other.name(), key);
                }
            }
            // An upstream to the other cluster may use a name that the fleet file does not. Then
            // that cluster has one too.
            let (own, others) =
                (outside_upstreams(holder, other, vhost), outside_upstreams(other, holder, vhost));
            for key in own.difference(&others).filter(|_| own.len() > others.len()) {
                plan.note(FindingKind::OneSided, other.name(), key);
            }
            let limits = has.all_in(Kind::VhostLimit, vhost);
            for (key, _) in limits.filter(|(key, settings)| !fits([has, lacks], key, settings)) {
                plan.note(FindingKind::Room, holder.name(), format!("load under its {key}"));
            }
            self.check_link_limits(holder, vhost, plan);
        }
        for (key, settings) in has.all(Kind::UserLimit) {
            if self.has_rights(text(settings, "user"), &[has, lacks])
                && !fits([has, lacks], key, settings)
            {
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
