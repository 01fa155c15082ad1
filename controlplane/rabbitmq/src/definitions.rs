//! What an existing cluster looks like, for writing a fleet file.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;
use tandem_core::fleet::Federation;
use url::Url;

use crate::api::{Api, Trouble, text};

/// The parts of a `definitions.json` that matter here. Upstreams hold passwords, so it has no `Debug`.
#[derive(Deserialize)]
pub struct Definitions {
    vhosts: Vec<Named>,
    #[serde(default)]
    policies: Vec<Value>,
    #[serde(default)]
    parameters: Vec<Value>,
    #[serde(default)]
    global_parameters: Vec<Value>,
    original_cluster_name: Option<String>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

impl Definitions {
    /// Its vhosts.
    pub fn vhosts(&self) -> impl Iterator<Item = &str> {
        self.vhosts.iter().map(|vhost| vhost.name.as_str())
    }

    /// What it calls itself, if it says.
    pub fn cluster_name(&self) -> Option<&str> {
        let set =
            self.global_parameters.iter().find(|parameter| parameter["name"] == "cluster_name");
        set.and_then(|set| set["value"].as_str()).or(self.original_cluster_name.as_deref())
    }

    /// The kinds of federation that its policies ask for.
    pub fn federation(&self) -> BTreeSet<Federation> {
        let federating = self.policies.iter().filter(|policy| {
            let keys = ["federation-upstream", "federation-upstream-set"];
            keys.iter().any(|key| policy["definition"][key].is_string())
        });
        let kinds = federating.flat_map(|policy| match text(policy, "apply-to") {
            "exchanges" => &[Federation::Exchange][..],
            "all" | "" => &[Federation::Queue, Federation::Exchange],
            _ => &[Federation::Queue],
        });
        kinds.copied().collect()
    }

    /// The brokers that its upstreams connect to, as AMQP URLs without a user or a vhost.
    pub fn upstream_endpoints(&self) -> BTreeSet<String> {
        let upstreams =
            self.parameters.iter().filter(|set| set["component"] == "federation-upstream");
        let uris = upstreams.flat_map(|upstream| match &upstream["value"]["uri"] {
            Value::Array(uris) => uris.as_slice(),
            uri => std::slice::from_ref(uri),
        });
        let endpoint = |uri: &Value| {
            let uri = Url::parse(uri.as_str()?).ok()?;
            let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
            Some(format!("{}://{}{port}", uri.scheme(), uri.host_str()?))
        };
        uris.filter_map(endpoint).collect()
    }
}

impl Api {
    /// The cluster's definitions, and the AMQP and management URLs of each running broker.
    pub async fn describe(&self) -> Result<(Definitions, Vec<[String; 2]>), Trouble> {
        let overview: Value =
            self.get(&["overview"], "columns=cluster_name,node,listeners").await?;
        let definitions = Definitions {
            vhosts: self.get(&["vhosts"], "disable_stats=true").await?,
            policies: self.get(&["policies"], "").await?,
            parameters: self.get(&["parameters"], "").await?,
            global_parameters: Vec::new(),
            original_cluster_name: Some(text(&overview, "cluster_name").to_owned()),
        };
        let given = Url::parse(&self.access.management).map_err(|_| Trouble::NotTheApi)?;
        let mut nodes: BTreeMap<&str, BTreeMap<&str, u64>> = BTreeMap::new();
        for listener in overview["listeners"].as_array().into_iter().flatten() {
            let port = listener["port"].as_u64().unwrap_or_default();
            nodes
                .entry(text(listener, "node"))
                .or_default()
                .insert(text(listener, "protocol"), port);
        }
        let schemes = match given.scheme() {
            "https" => [("amqps", "amqp/ssl"), ("amqp", "amqp")],
            _ => [("amqp", "amqp"), ("amqps", "amqp/ssl")],
        };
        let brokers = nodes.iter().filter_map(|(node, ports)| {
            // A node's name has the host by which its peers know it. A lone one's may be of no use.
            let named = node.split_once('@').map(|(_, host)| host).filter(|_| nodes.len() > 1);
            let host = named.or(given.host_str())?;
            let amqp = schemes.iter().find_map(|(scheme, protocol)| {
                Some(format!("{scheme}://{host}:{}", ports.get(protocol)?))
            });
            let mut management = given.clone();
            if named.is_some() {
                management.set_host(Some(host)).ok()?;
                management.set_port((*ports.get(given.scheme())?).try_into().ok()).ok()?;
            }
            Some([amqp?, management.as_str().trim_end_matches('/').to_owned()])
        });
        Ok((definitions, brokers.collect()))
    }
}
