//! Reads where a shovel or an upstream leads.

use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

use super::input::{PassInput, SurveyedCluster};
use crate::objects::Key;
use crate::spec::endpoint_address;

/// The URIs of a shovel or an upstream.
pub(super) fn uris(settings: &Value) -> impl Iterator<Item = &str> {
    let fields = ["uri", "src-uri", "dest-uri"].into_iter().map(|field| &settings["value"][field]);
    let all =
        fields.flat_map(|one| one.as_array().map_or(std::slice::from_ref(one), Vec::as_slice));
    all.filter_map(Value::as_str)
}

/// Returns the vhost of a URI that has no host. Such a URI means the broker that runs the shovel.
pub(super) fn local_vhost(uri: &str) -> Option<String> {
    let rest = uri.strip_prefix("amqp://")?.split('?').next()?;
    let (authority, vhost) = rest.split_once('/').unwrap_or((rest, "%2f"));
    let vhost = percent_decode_str(vhost).decode_utf8_lossy().into_owned();
    (authority.is_empty() || authority.ends_with('@')).then_some(vhost)
}

/// Whether a shovel is permanent, and has both ends on the broker that runs it, in vhosts that
/// `is_within` accepts. A copy of such a shovel does the same job on another cluster.
pub(super) fn is_shovel_within(settings: &Value, is_within: impl Fn(&str) -> bool) -> bool {
    let ends = ["src-delete-after", "delete-after"].map(|field| &settings["value"][field]);
    uris(settings).all(|uri| local_vhost(uri).is_some_and(|vhost| is_within(&vhost)))
        && ends.iter().all(|end| end.is_null() || *end == "never")
}

/// Whether a shovel or an upstream has the address of one of the brokers of `side`.
pub(super) fn leads_to(settings: &Value, side: &SurveyedCluster<'_>) -> bool {
    let brokers = side.cluster.spec.brokers.iter();
    let addresses: Vec<String> = brokers.filter_map(|it| endpoint_address(&it.amqp).ok()).collect();
    uris(settings).filter_map(|uri| Url::parse(uri).ok()).any(|uri| {
        let port = uri.port().unwrap_or(if uri.scheme() == "amqps" { 5671 } else { 5672 });
        addresses.contains(&format!("{}:{port}", uri.host_str().unwrap_or_default()))
    })
}

impl PassInput {
    /// Whether Tandem copies this shovel to the other cluster.
    pub(super) fn copies_shovel(&self, key: &Key, settings: &Value) -> bool {
        self.vhosts.contains(&key.vhost)
            && is_shovel_within(settings, |it| self.vhosts.contains(it))
    }
}
