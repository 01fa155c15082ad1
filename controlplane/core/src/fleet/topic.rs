//! Topics. A topic is a route that consists of one exchange and its queues.

use serde_json::Map;

use crate::base::PairName;
use crate::objects::{Key, Kind, Objects};
use crate::spec::{BindingSpec, ExchangeSpec, QueueKind, QueueSpec, RouteSpec, Topology};

/// The exchange, queues and bindings of a route that is a topic. The exchange has the route's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topic {
    /// The exchange's type.
    pub exchange_type: String,
    /// The names of the queues.
    pub queues: Vec<String>,
    /// The bindings of the queues to the exchange.
    pub bindings: Vec<Binding>,
    /// Whether the exchange and queues existed before the topic did. If so, their owners define them
    /// and Tandem does not.
    pub adopted: bool,
    /// The messages per second for which capacity is reserved.
    pub rate: u64,
    /// The pairs on which an exchange and queues with these names are known to belong to this topic.
    pub known_on: Vec<PairName>,
}

impl Topic {
    /// Returns the objects that Tandem creates for the topic, and creates again if they are lost.
    pub(crate) fn declared_objects(&self, route: &RouteSpec) -> Objects {
        if self.adopted {
            return Objects::new();
        }
        let (vhost, name) = (|| route.vhost.clone(), || route.name.to_string());
        let (kind, arguments) = (self.exchange_type.clone(), Map::new);
        let queues = self.queues.iter().cloned().map(|name| QueueSpec {
            vhost: vhost(),
            name,
            kind: QueueKind::Quorum,
            arguments: arguments(),
        });
        let bindings =
            self.bindings.iter().cloned().map(|Binding { queue, routing_key }| BindingSpec {
                vhost: vhost(),
                exchange: name(),
                queue,
                routing_key,
                arguments: arguments(),
            });
        let exchange = ExchangeSpec { vhost: vhost(), name: name(), kind, arguments: arguments() };
        let (queues, bindings) = (queues.collect(), bindings.collect());
        Topology { exchanges: vec![exchange], queues, bindings, policies: Vec::new() }.objects()
    }

    /// Returns the keys of the topic's exchange and queues.
    pub(crate) fn object_keys<'a>(&'a self, route: &'a RouteSpec) -> impl Iterator<Item = Key> {
        let queues = self.queues.iter().map(|name| Key::new(Kind::Queue, &route.vhost, name));
        std::iter::once(Key::new(Kind::Exchange, &route.vhost, route.name.as_str())).chain(queues)
    }
}

/// Binds a queue to its topic's exchange.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The queue.
    pub queue: String,
    /// The routing key, or the pattern.
    pub routing_key: String,
}
