//! The objects that a broker holds. Every kind has the same form: a [`Key`], and settings as JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use super::names::{OWN_PREFIX, PLUGIN_PREFIX};
use super::settings::text;

/// A kind of object. An object depends only on kinds that come earlier in this list, so objects are
/// created in this order.
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A virtual host.
    Vhost,
    /// A user.
    User,
    /// What a user may do in a vhost. Its name is the user's name.
    Permission,
    /// What a user may do with a topic exchange.
    TopicPermission,
    /// A federation upstream: the brokers that links take messages from.
    Upstream,
    /// A policy.
    Policy,
    /// An exchange.
    Exchange,
    /// A durable queue.
    Queue,
    /// A binding.
    Binding,
    /// An operator policy, which applies in addition to a queue's ordinary policy.
    OperatorPolicy,
    /// A limit on a vhost's connections or queues.
    VhostLimit,
    /// A limit on a user's connections or channels.
    UserLimit,
    /// A dynamic shovel.
    Shovel,
    /// A global parameter. Tandem reads only its own.
    Parameter,
}

impl Kind {
    /// The lowest machine version that knows this kind.
    pub(crate) fn machine_version(self) -> u32 {
        if self > Self::Binding { 2 } else { 1 }
    }
}

/// Identifies an object on a cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// Its kind.
    pub kind: Kind,
    /// Its vhost. It is empty for a user and a user's limit.
    pub vhost: String,
    /// Its name. It is empty for a vhost.
    pub name: String,
}

/// Objects with their settings, in the form that the management API accepts. The settings of users and
/// upstreams hold secrets, so only keys are ever shown.
pub type Objects = BTreeMap<Key, Value>;

impl Key {
    /// The key of an object that has a name.
    pub fn new(kind: Kind, vhost: &str, name: &str) -> Self {
        Self { kind, vhost: vhost.to_owned(), name: name.to_owned() }
    }

    /// The key of a binding. A binding has no name, so one is built from its settings.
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

    /// The key of a topic permission, which is named after its user and exchange.
    pub fn of_topic_permission(vhost: &str, settings: &Value) -> Self {
        let name = format!("{:?} on {:?}", text(settings, "user"), text(settings, "exchange"));
        Self { kind: Kind::TopicPermission, vhost: vhost.to_owned(), name }
    }

    /// The key of a user's limit, which is named after the limit and the user.
    pub fn of_user_limit(settings: &Value) -> Self {
        let name = format!("{} of {:?}", text(settings, "limit"), text(settings, "user"));
        Self { kind: Kind::UserLimit, vhost: String::new(), name }
    }

    /// Returns the objects that must exist before this one can be created, apart from its vhost.
    pub(crate) fn needs(&self, settings: &Value) -> Vec<Self> {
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

    /// Whether the object belongs to Tandem, the federation plugin or the broker itself, and not to the
    /// user.
    pub(crate) fn is_reserved(&self) -> bool {
        let builtin = matches!(self.kind, Kind::Exchange | Kind::Queue)
            && (self.name.is_empty()
                || ["amq.", PLUGIN_PREFIX].iter().any(|start| self.name.starts_with(start)));
        builtin || self.name.starts_with(OWN_PREFIX) || tandem_names::is_own_vhost(&self.vhost)
    }
}

/// Names come from brokers and may contain anything, so they are shown quoted or cut short.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, vhost, name } = self;
        match kind {
            Kind::Vhost => write!(f, "vhost {vhost:?}"),
            Kind::User | Kind::Parameter => write!(f, "{kind} {name:?}"),
            Kind::UserLimit => write!(f, "{kind} {name:.300}"),
            Kind::Binding | Kind::TopicPermission => write!(f, "{kind} {name:.300} in {vhost:?}"),
            _ => write!(f, "{kind} {name:?} in {vhost:?}"),
        }
    }
}
