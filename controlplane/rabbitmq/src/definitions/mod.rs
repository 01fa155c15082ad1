//! What an existing cluster looks like, for writing a fleet file.

mod endpoint;
mod whereabouts;

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tandem_core::fleet::Federation;
use tandem_core::topology::OWN_PREFIX;

use crate::api::{Api, Trouble, text};
pub use endpoint::Endpoint;
pub use whereabouts::Whereabouts;

/// The lists whose entries are each in a vhost.
const IN_VHOSTS: [&str; 7] = [
    "queues",
    "exchanges",
    "bindings",
    "policies",
    "parameters",
    "permissions",
    "topic_permissions",
];

/// A `definitions.json`. It holds passwords, so it has no `Debug`.
pub struct Definitions(Value);

/// One upstream of one policy that federates.
pub struct Feed<'a> {
    /// The policy's name.
    pub policy: &'a str,
    /// What the policy federates.
    pub kinds: &'static [Federation],
    /// The upstream's name.
    pub upstream: &'a str,
    /// Where the upstream is. Empty if it is not defined, or its URI cannot be read.
    pub endpoints: BTreeSet<Endpoint>,
}

/// What a user is on a cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Account {
    /// There is no such user.
    Missing,
    /// It lacks the administrator tag.
    Ordinary,
    /// It has that tag.
    Administrator,
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Older brokers give tags as one text.
fn is_administrator(user: &Value) -> bool {
    let listed = items(&user["tags"]).iter().filter_map(Value::as_str);
    listed.chain(text(user, "tags").split(',')).any(|tag| tag.trim() == "administrator")
}

fn uris(upstream: &Value) -> impl Iterator<Item = &str> {
    let uri = &upstream["value"]["uri"];
    items(uri).iter().chain([uri]).filter_map(Value::as_str)
}

impl Definitions {
    /// Takes the export of a cluster or of one vhost. No error quotes it.
    pub fn from_json(export: Value) -> Result<Self, String> {
        let lists = || IN_VHOSTS.into_iter().chain(["vhosts", "users"]);
        if lists().all(|key| export[key].is_null()) {
            return Err("it is not RabbitMQ's definitions: it lists no vhosts or queues".into());
        }
        for key in lists().filter(|key| !export[key].is_null()) {
            if !export[key].as_array().is_some_and(|list| list.iter().all(Value::is_object)) {
                return Err(format!("{key} must be a list of objects"));
            }
        }
        if items(&export["vhosts"]).iter().any(|vhost| text(vhost, "name").is_empty()) {
            return Err("each of vhosts must have a name".into());
        }
        Ok(Self(export))
    }

    fn list(&self, key: &str) -> &[Value] {
        items(&self.0[key])
    }

    fn named_vhosts(&self) -> impl Iterator<Item = &str> {
        let is_own = |object: &Value| {
            let mut names = ["name", "user", "destination"].into_iter();
            names.any(|field| text(object, field).starts_with(OWN_PREFIX))
        };
        let objects = IN_VHOSTS.iter().flat_map(|key| self.list(key));
        let used = objects.filter(move |object| !is_own(object)).map(|it| text(it, "vhost"));
        let listed = self.list("vhosts").iter().map(|vhost| text(vhost, "name"));
        let only = text(&self.0, "original_vhost_name");
        listed.chain(used).chain([only]).filter(|name| !name.is_empty())
    }

    /// The user's vhosts: those that it lists, and those that its objects are in.
    pub fn vhosts(&self) -> BTreeSet<&str> {
        self.named_vhosts().filter(|name| !name.starts_with(OWN_PREFIX)).collect()
    }

    /// Whether it is the export of one vhost, and does not say of which.
    pub fn hides_its_vhost(&self) -> bool {
        let mut objects = IN_VHOSTS.iter().flat_map(|key| self.list(key));
        self.named_vhosts().next().is_none()
            && (self.0["vhosts"].is_null() && self.0["users"].is_null()
                || objects.any(|object| object["vhost"].is_null()))
    }

    /// What it calls itself, if it says.
    pub fn cluster_name(&self) -> Option<&str> {
        let set = self.list("global_parameters").iter().find(|set| set["name"] == "cluster_name");
        let name = set.map_or(&self.0["original_cluster_name"], |set| &set["value"]);
        name.as_str().filter(|name| !name.is_empty())
    }

    /// What `user` is, if users are listed.
    pub fn account(&self, user: &str) -> Option<Account> {
        let users = self.list("users");
        match users.iter().find(|listed| listed["name"] == user) {
            Some(user) if is_administrator(user) => Some(Account::Administrator),
            Some(_) => Some(Account::Ordinary),
            None => (!users.is_empty()).then_some(Account::Missing),
        }
    }

    /// The vhosts in which `user` has permissions, if permissions are listed.
    pub fn vhosts_of(&self, user: &str) -> Option<BTreeSet<&str>> {
        let own = self.0["permissions"].as_array()?.iter().filter(|it| it["user"] == user);
        Some(own.map(|permission| text(permission, "vhost")).collect())
    }

    fn parameters(&self, component: &'static str) -> impl Iterator<Item = &Value> {
        self.list("parameters").iter().filter(move |set| set["component"] == component)
    }

    /// Where the upstreams of that name are, whatever their vhost.
    pub fn upstreams(&self, name: &str) -> BTreeSet<Endpoint> {
        let named = self.parameters("federation-upstream").filter(|it| it["name"] == name);
        named.flat_map(uris).filter_map(Endpoint::of_uri).collect()
    }

    /// What its policies federate, and from where.
    pub fn feeds(&self) -> Vec<Feed<'_>> {
        self.list("policies").iter().flat_map(|policy| self.feeds_of(policy)).collect()
    }

    fn feeds_of<'a>(&'a self, policy: &'a Value) -> Vec<Feed<'a>> {
        let (vhost, definition) = (text(policy, "vhost"), &policy["definition"]);
        let here = |component| self.parameters(component).filter(|it| text(it, "vhost") == vhost);
        let names: Vec<&str> = match definition["federation-upstream-set"].as_str() {
            None => definition["federation-upstream"].as_str().into_iter().collect(),
            Some("all") => here("federation-upstream").map(|it| text(it, "name")).collect(),
            Some(set) => match here("federation-upstream-set").find(|it| it["name"] == set) {
                Some(set) => items(&set["value"]).iter().map(|it| text(it, "upstream")).collect(),
                None => vec![set],
            },
        };
        let kinds = match text(policy, "apply-to") {
            "exchanges" => &[Federation::Exchange][..],
            "all" | "" => &[Federation::Queue, Federation::Exchange],
            _ => &[Federation::Queue],
        };
        let feed = |upstream: &'a str| {
            let defined = here("federation-upstream").filter(|it| it["name"] == upstream);
            let uris: Vec<&str> = defined.flat_map(uris).collect();
            // A URI without a host is the broker itself.
            let is_local = |uri: &&str| *uri == "amqp://" || uri.starts_with("amqp:///");
            (uris.is_empty() || !uris.iter().all(is_local)).then(|| Feed {
                policy: text(policy, "name"),
                kinds,
                upstream,
                endpoints: uris.into_iter().filter_map(Endpoint::of_uri).collect(),
            })
        };
        names.into_iter().filter_map(feed).collect()
    }
}

impl Api {
    /// The cluster's definitions, and where its brokers are. `hosts` are those that the user gave.
    pub async fn describe(&self, hosts: &[&str]) -> Result<(Definitions, Whereabouts), Trouble> {
        let overview: Value =
            self.get(&["overview"], "columns=cluster_name,node,listeners").await?;
        // Anyone else is shown only a part of the cluster, with no sign that it is a part.
        if !is_administrator(&self.get::<Value>(&["whoami"], "").await?) {
            return Err(Trouble::Denied("it lacks the administrator tag".into()));
        }
        let user = &self.access.username;
        // One from LDAP or OAuth has none that the broker could list.
        let permissions = self.get::<Value>(&["users", user, "permissions"], "").await.ok();
        let definitions = Definitions::from_json(json!({
            "original_cluster_name": overview["cluster_name"],
            "users": [{ "name": user, "tags": "administrator" }],
            "permissions": permissions,
            "vhosts": self.get::<Value>(&["vhosts"], "disable_stats=true").await?,
            "policies": self.get::<Value>(&["policies"], "").await?,
            "parameters": self.get::<Value>(&["parameters"], "").await?,
        }));
        let definitions = definitions.map_err(|_| Trouble::NotTheApi)?;
        Ok((definitions, whereabouts::find(self, &overview, hosts).await?))
    }
}
