//! Reports what a cluster would need after a failover, and Tandem cannot safely copy to it: shovels and
//! upstreams that lead to outside brokers, plugins, and room under its limits.

use std::collections::BTreeSet;

use super::headroom::room_under;
use super::input::{PassInput, SurveyedCluster};
use super::plan::Plan;
use super::shovel::{leads_to, local_vhost, uris};
use crate::fleet::FindingKind;
use crate::objects::{Key, Kind, federates, text};
use crate::spec::Federation;

/// The keys of an operator policy that can make a queue lose messages.
const LOSSY_KEYS: [&str; 4] = ["max-length", "max-length-bytes", "message-ttl", "expires"];

impl PassInput {
    /// Reports what `holder` has and `other` would lack after a failover, and the limits of `holder`
    /// that are too low for both clusters' load.
    pub(super) fn check_standby(
        &self,
        holder: &SurveyedCluster<'_>,
        other: &SurveyedCluster<'_>,
        plan: &mut Plan,
    ) {
        let (has, lacks) = (holder.survey, other.survey);
        for (key, shovel) in has.all(Kind::Shovel) {
            let mut vhosts = uris(shovel).filter_map(local_vhost).chain([key.vhost.clone()]);
            let is_handled = self.copies_shovel(key, shovel) || leads_to(shovel, other);
            if vhosts.any(|it| self.vhosts.contains(&it))
                && !is_handled
                && !lacks.objects.contains_key(key)
            {
                plan.note(FindingKind::OneSided, other.name(), key);
            }
        }
        for vhost in &self.vhosts {
            // An upstream to the other cluster may use a host name that the fleet file does not, and so
            // look like an outside one. The other cluster then has such an upstream too, so compare
            // their numbers.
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

    /// Reports operator policies that may limit the link queues. No policy of Tandem's can override
    /// those.
    fn check_link_limits(&self, side: &SurveyedCluster<'_>, vhost: &str, plan: &mut Plan) {
        let policies = side.survey.all_in(Kind::OperatorPolicy, vhost);
        for (key, policy) in policies.filter(|_| self.pair.federation == Federation::Exchange) {
            if LOSSY_KEYS.iter().any(|limit| !policy["definition"][limit].is_null()) {
                plan.note(FindingKind::LinkLimit, side.name(), key);
            }
        }
    }
}

/// Returns the user's upstreams in `vhost` that are not known to lead to `peer`. Returns none if no
/// policy of the user's federates.
fn outside_upstreams<'a>(
    side: &SurveyedCluster<'a>,
    peer: &SurveyedCluster<'_>,
    vhost: &str,
) -> BTreeSet<&'a Key> {
    let is_used = side.survey.user_policies(vhost).any(|(_, policy)| federates(policy));
    let upstreams = side.survey.all_in(Kind::Upstream, vhost);
    let outside =
        upstreams.filter(|(key, it)| is_used && !key.is_reserved() && !leads_to(it, peer));
    outside.map(|(key, _)| key).collect()
}
