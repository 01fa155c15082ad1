//! Converts what a fleet file describes: sites, clusters, pairs and routes.

use std::collections::BTreeMap;

use tandem_core::spec::{
    BrokerSpec, Capacity, ClusterSpec, DEFAULT_ROUTE_REFRESH, Failback, FleetSpec, PairSpec,
    RouteSpec, Sealed, endpoint_address,
};
use tandem_proto::v1 as api;

use crate::{Wire, WireError, vhost_or_default};

/// The passwords are not part of this message but are sent separately, so an export cannot contain one.
impl Wire for FleetSpec {
    type Form = api::Fleet;

    fn to_wire(&self) -> api::Fleet {
        api::Fleet {
            sites: self.sites.iter().map(|site| api::Site { name: site.to_string() }).collect(),
            clusters: self.clusters.to_wire(),
            pairs: self.pairs.to_wire(),
            routes: self.routes.to_wire(),
        }
    }

    fn from_wire(form: api::Fleet) -> Result<Self, WireError> {
        Ok(Self {
            sites: form.sites.into_iter().map(|site| site.name.into()).collect(),
            clusters: Wire::from_wire(form.clusters)?,
            pairs: Wire::from_wire(form.pairs)?,
            routes: Wire::from_wire(form.routes)?,
            passwords: BTreeMap::new(),
        })
    }
}

impl Wire for Sealed {
    type Form = Vec<u8>;

    fn to_wire(&self) -> Vec<u8> {
        self.0.clone()
    }

    fn from_wire(bytes: Vec<u8>) -> Result<Self, WireError> {
        Ok(Self(bytes))
    }
}

impl Wire for ClusterSpec {
    type Form = api::Cluster;

    fn to_wire(&self) -> api::Cluster {
        let Capacity { messages_per_second, queues, connections } = self.capacity;
        api::Cluster {
            name: self.name.to_string(),
            kind: self.kind.to_wire(),
            site: self.site.to_string(),
            split_brain: self.split_brain.to_wire(),
            username: self.username.clone(),
            brokers: self.brokers.to_wire(),
            capacity: Some(api::Capacity { messages_per_second, queues, connections }),
            ca_pem: self.ca_pem.clone(),
            probe_vhost: self.probe_vhost.clone(),
            auto_balance: self.auto_balance,
            link_options: self.link_options.clone(),
            name_servers: self.name_servers.clone(),
            broker_cluster: self.broker_cluster.clone(),
            tls: self.tls.to_wire(),
            quorum_queues: self.makes_quorum_queues,
            route_refresh_ms: Some(self.route_refresh)
                .filter(|time| *time != DEFAULT_ROUTE_REFRESH)
                .to_wire(),
        }
    }

    fn from_wire(form: api::Cluster) -> Result<Self, WireError> {
        let api::Capacity { messages_per_second, queues, connections } =
            form.capacity.unwrap_or_default();
        Ok(Self {
            name: form.name.into(),
            kind: Wire::from_wire(form.kind)?,
            site: form.site.into(),
            split_brain: Wire::from_wire(form.split_brain)?,
            username: form.username,
            probe_vhost: vhost_or_default(form.probe_vhost),
            ca_pem: form.ca_pem,
            auto_balance: form.auto_balance,
            link_options: form.link_options,
            name_servers: form.name_servers,
            broker_cluster: form.broker_cluster,
            tls: Wire::from_wire(form.tls)?,
            makes_quorum_queues: form.quorum_queues,
            route_refresh: form
                .route_refresh_ms
                .map_or(Ok(DEFAULT_ROUTE_REFRESH), Wire::from_wire)?,
            capacity: Capacity { messages_per_second, queues, connections },
            brokers: Wire::from_wire(form.brokers)?,
        })
    }
}

impl Wire for BrokerSpec {
    type Form = api::Broker;

    fn to_wire(&self) -> api::Broker {
        api::Broker {
            name: self.name.to_string(),
            amqp: self.amqp.clone(),
            management: self.management.clone(),
        }
    }

    fn from_wire(api::Broker { name, amqp, management }: api::Broker) -> Result<Self, WireError> {
        // An invalid URL leaves the name empty here. `check_fleet` reports it later, and names the field.
        let name = if name.is_empty() { endpoint_address(&amqp).unwrap_or_default() } else { name };
        Ok(Self { name: name.into(), amqp, management })
    }
}

impl Wire for PairSpec {
    type Form = api::Pair;

    fn to_wire(&self) -> api::Pair {
        api::Pair {
            name: self.name.to_string(),
            clusters: self.clusters.iter().map(ToString::to_string).collect(),
            mode: self.mode.to_wire(),
            federation: self.federation.to_wire(),
            failback_after: self.failback.to_string(),
            drill: Some(self.drill.to_wire()),
            sync: self.sync.to_wire(),
            link_backlog: self.link_backlog,
            ordered_topics: self.ordered_topics.clone(),
            protect: self.protect.to_wire(),
            recover_after: crate::name_or_empty(
                Some(&self.recover_after).filter(|it| **it != Default::default()),
            ),
            topology: Some(self.topology.to_wire()),
        }
    }

    fn from_wire(form: api::Pair) -> Result<Self, WireError> {
        Ok(Self {
            name: form.name.into(),
            clusters: form.clusters.into_iter().map(Into::into).collect(),
            mode: Wire::from_wire(form.mode)?,
            federation: Wire::from_wire(form.federation)?,
            drill: Wire::from_wire(form.drill.unwrap_or_default())?,
            sync: Wire::from_wire(form.sync)?,
            link_backlog: form.link_backlog,
            ordered_topics: form.ordered_topics,
            protect: Wire::from_wire(form.protect)?,
            recover_after: match form.recover_after.as_str() {
                "" => Default::default(),
                text => text.parse().map_err(|_| WireError::Field("recover_after"))?,
            },
            topology: std::sync::Arc::new(Wire::from_wire(form.topology.unwrap_or_default())?),
            failback: match form.failback_after.as_str() {
                "" => Failback::default(),
                text => text.parse().map_err(|_| WireError::Field("failback_after"))?,
            },
        })
    }
}

impl Wire for RouteSpec {
    type Form = api::Route;

    fn to_wire(&self) -> api::Route {
        let pairs = self.pairs.iter().map(|(pair, weight)| (pair.to_string(), *weight));
        api::Route {
            name: self.name.to_string(),
            vhost: self.vhost.clone(),
            pairs: pairs.collect(),
            spread: self.spread.to_wire(),
            topic: self.only_topic.clone().unwrap_or_default(),
        }
    }

    fn from_wire(form: api::Route) -> Result<Self, WireError> {
        let pairs = form.pairs.into_iter().map(|(pair, weight)| (pair.into(), weight));
        Ok(Self {
            name: form.name.into(),
            vhost: vhost_or_default(form.vhost),
            pairs: pairs.collect(),
            spread: Wire::from_wire(form.spread)?,
            only_topic: crate::optional_name(form.topic),
        })
    }
}
