//! The things that a broker holds, in one form for every kind.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use crate::words::words;

/// What Tandem makes on a broker for itself is named so.
pub const OWN_PREFIX: &str = "tandem.";
/// What the federation plugin makes for itself is named so.
pub const PLUGIN_PREFIX: &str = "federation:";

words! {
    /// A kind of object. Each needs only those before it.
    Kind {
        /// A virtual host.
        Vhost = "vhost",
        /// A user.
        User = "user",
        /// What a user may do in a vhost. It has the user's name.
        Permission = "permission",
        /// What a user may do with a topic exchange.
        TopicPermission = "topic-permission",
        /// Where federation links connect.
        Upstream = "upstream",
        /// A policy.
        Policy = "policy",
        /// An exchange.
        Exchange = "exchange",
        /// A durable queue.
        Queue = "queue",
        /// A binding.
        Binding = "binding",
        /// A policy of the operator's, which applies beside a queue's own.
        OperatorPolicy = "operator-policy",
        /// A limit on a vhost's connections or queues.
        VhostLimit = "vhost-limit",
        /// A limit on a user's connections or channels.
        UserLimit = "user-limit",
        /// A dynamic shovel.
        Shovel = "shovel",
    }
}

impl Kind {
    /// The machine version that a node needs to know it.
    pub(crate) fn machine_version(self) -> u32 {
        if self > Self::Binding { 2 } else { 1 }
    }
}

/// Names an object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// Its kind.
    pub kind: Kind,
    /// Its vhost. It is empty for a user and a user's limit.
    pub vhost: String,
    /// Its name. It is empty for a vhost.
    pub name: String,
}

/// Objects with their settings, as the management API takes them. Those of users and upstreams
/// hold secrets, so only keys are ever shown.
pub type Objects = BTreeMap<Key, Value>;

pub(super) fn text<'a>(settings: &'a Value, field: &str) -> &'a str {
    settings[field].as_str().unwrap_or_default()
}

impl Key {
    /// The key of an object that has a name.
    pub fn new(kind: Kind, vhost: &str, name: &str) -> Self {
        Self { kind, vhost: vhost.to_owned(), name: name.to_owned() }
    }

    /// A binding has no name, and is what its settings say.
    pub fn of_binding(vhost: &str, settings: &Value) -> Self {
        let [source, kind, destination, key] =
            ["source", "destination_type", "destination", "routing_key"]
                .map(|field| text(settings, field));
        let mut name = format!("{source:?} to {kind} {destination:?} by {key:?}");
        let mut arguments = settings["arguments"].clone();
        if arguments.as_object().is_some_and(|arguments| !arguments.is_empty()) {
            arguments.sort_all_objects();
            name += &format!(" with {arguments}");
        }
        Self { kind: Kind::Binding, vhost: vhost.to_owned(), name }
    }

    /// Nor has a topic permission.
    pub fn of_topic_permission(vhost: &str, settings: &Value) -> Self {
        let name = format!("{:?} on {:?}", text(settings, "user"), text(settings, "exchange"));
        Self { kind: Kind::TopicPermission, vhost: vhost.to_owned(), name }
    }

    /// Nor has a user's limit.
    pub fn of_user_limit(settings: &Value) -> Self {
        let name = format!("{} of {:?}", text(settings, "limit"), text(settings, "user"));
        Self { kind: Kind::UserLimit, vhost: String::new(), name }
    }

    /// What must be there before an object with these settings can be, beside its vhost.
    pub(super) fn needs(&self, settings: &Value) -> Vec<Self> {
        let exchange = |name: &str| {
            (!name.starts_with("amq.")).then(|| Self::new(Kind::Exchange, &self.vhost, name))
        };
        match self.kind {
            Kind::Permission => vec![Self::new(Kind::User, "", &self.name)],
            Kind::TopicPermission | Kind::UserLimit => {
                vec![Self::new(Kind::User, "", text(settings, "user"))]
            }
            Kind::Binding => {
                let destination = match text(settings, "destination_type") {
                    "queue" => {
                        Some(Self::new(Kind::Queue, &self.vhost, text(settings, "destination")))
                    }
                    _ => exchange(text(settings, "destination")),
                };
                exchange(text(settings, "source")).into_iter().chain(destination).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether Tandem, the federation plugin or the broker itself made it.
    pub(crate) fn is_reserved(&self) -> bool {
        let builtin = matches!(self.kind, Kind::Exchange | Kind::Queue)
            && (self.name.is_empty()
                || ["amq.", PLUGIN_PREFIX].iter().any(|start| self.name.starts_with(start)));
        builtin || self.name.starts_with(OWN_PREFIX) || self.vhost == super::OWN_VHOST
    }
}

/// Names come from brokers, and may hold anything: they are shown quoted and cut short.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, vhost, name } = self;
        match kind {
            Kind::Vhost => write!(f, "vhost {vhost:?}"),
            Kind::User => write!(f, "user {name:?}"),
            Kind::UserLimit => write!(f, "{kind} {name:.300}"),
            Kind::Binding | Kind::TopicPermission => write!(f, "{kind} {name:.300} in {vhost:?}"),
            _ => write!(f, "{kind} {name:?} in {vhost:?}"),
        }
    }
}
