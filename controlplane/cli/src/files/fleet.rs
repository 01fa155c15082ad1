//! The TOML format of a fleet file, and its conversion to and from the API's types.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tandem_core::spec::{
    BindingSpec, Blackout, ClusterKind, CopyMode, DEFAULT_COPY_BYTES, DEFAULT_ROUTE_REFRESH,
    DEFAULT_VHOST, DrillOptions, DrillSchedule, ExchangeSpec, Failback, Federation, FleetSpec,
    Mode, PolicySpec, ProtectRule, QueueSpec, RecoverAfter, SplitBrain, Spread, Sync, TlsMode,
    Topology, endpoint_address,
};
use tandem_proto::v1 as api;
use tandem_textfile::{Mistake, Text, TextFile};
use tandem_wire::Wire;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FleetFile {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    site: Vec<Site>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    cluster: Vec<Cluster>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pair: Vec<Pair>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    route: Vec<Route>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Site {
    name: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Cluster {
    name: String,
    #[serde(default)]
    kind: Text<ClusterKind>,
    site: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    split_brain: Option<Text<SplitBrain>>,
    #[serde(default, alias = "access_key", skip_serializing_if = "String::is_empty")]
    username: String,
    #[serde(skip_serializing, alias = "secret_key")]
    password: Option<String>,
    #[serde(alias = "secret_key_env", skip_serializing_if = "Option::is_none")]
    password_env: Option<String>,
    #[serde(skip_serializing, alias = "secret_key_file")]
    password_file: Option<PathBuf>,
    #[serde(skip_serializing)]
    ca_file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ca_pem: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    probe_vhost: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    capacity: Option<Capacity>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    auto_balance: bool,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    link_options: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    brokers: Vec<Broker>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    name_servers: Vec<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    broker_cluster: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    route_refresh: Option<Text<humantime::Duration>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tls: Option<Text<TlsMode>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue_type: Option<QueueType>,
}

/// What a cluster's durable classic queues become.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum QueueType {
    Quorum,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Capacity {
    messages_per_second: Option<u64>,
    queues: Option<u64>,
    connections: Option<u64>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Broker {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    amqp: String,
    management: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Pair {
    name: String,
    clusters: Vec<String>,
    #[serde(default)]
    mode: Text<Mode>,
    #[serde(default)]
    federation: Text<Federation>,
    #[serde(default)]
    failback_after: Text<Failback>,
    #[serde(default)]
    sync: Text<Sync>,
    #[serde(skip_serializing_if = "Option::is_none")]
    link_backlog: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ordered_topics: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    recover_after: Option<Text<RecoverAfter>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    protect: Vec<Protect>,
    #[serde(skip_serializing_if = "Option::is_none")]
    drill: Option<Drill>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    exchange: Vec<ExchangeSpec>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    queue: Vec<QueueSpec>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    binding: Vec<BindingSpec>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    policy: Vec<PolicySpec>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Protect {
    queues: String,
    #[serde(default)]
    vhost: String,
    #[serde(default)]
    copy: Text<CopyMode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_bytes: Option<u64>,
}

impl From<Protect> for api::ProtectRule {
    fn from(Protect { queues, vhost, copy, max_bytes }: Protect) -> Self {
        Self { queues, vhost, copy: copy.0.to_wire(), max_bytes }
    }
}

impl From<ProtectRule> for Protect {
    fn from(ProtectRule { queues, vhost, copy, max_bytes }: ProtectRule) -> Self {
        Self {
            queues,
            vhost,
            copy: Text(copy),
            max_bytes: Some(max_bytes).filter(|it| *it != DEFAULT_COPY_BYTES),
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
struct Drill {
    every: Option<Text<humantime::Duration>>,
    blackout: Vec<Text<Blackout>>,
    own_messages_only: bool,
    max_gap: Option<Text<humantime::Duration>>,
    hold: Option<Text<humantime::Duration>>,
}

impl From<Drill> for DrillSchedule {
    fn from(Drill { every, blackout, own_messages_only, max_gap, hold }: Drill) -> Self {
        let [every, max_gap, hold] = [every, max_gap, hold].map(|time| time.map(|time| *time.0));
        let blackout = blackout.into_iter().map(|window| window.0).collect();
        Self { every, blackout, options: DrillOptions { own_messages_only, max_gap, hold } }
    }
}

impl From<DrillSchedule> for Drill {
    fn from(DrillSchedule { every, blackout, options }: DrillSchedule) -> Self {
        let [every, max_gap, hold] =
            [every, options.max_gap, options.hold].map(|time| time.map(|time| Text(time.into())));
        let blackout = blackout.into_iter().map(Text).collect();
        Self { every, blackout, own_messages_only: options.own_messages_only, max_gap, hold }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Route {
    name: String,
    #[serde(default)]
    vhost: String,
    pairs: BTreeMap<String, u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    spread: Option<Text<Spread>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    topic: Option<String>,
}

/// Reads a fleet file, with the passwords and certificates that it points to. Returns the fleet, and the
/// passwords by cluster.
pub(crate) fn read(source: &TextFile) -> Result<(api::Fleet, BTreeMap<String, String>), Mistake> {
    let file: FleetFile = source.parse()?;
    let mut passwords = BTreeMap::new();
    let mut fleet = api::Fleet::default();
    for (i, cluster) in file.cluster.into_iter().enumerate() {
        let at = format!("cluster[{i}]");
        passwords.extend(
            cluster.password(source, &at)?.map(|password| (cluster.name.clone(), password)),
        );
        let ca_pem = cluster.ca(source, &at)?;
        fleet.clusters.push(cluster.into_api(ca_pem));
    }
    fleet.sites.extend(file.site.into_iter().map(|Site { name }| api::Site { name }));
    fleet.pairs.extend(file.pair.into_iter().map(|pair| {
        api::Pair {
            name: pair.name,
            clusters: pair.clusters,
            mode: pair.mode.0.to_wire(),
            federation: pair.federation.0.to_wire(),
            failback_after: pair.failback_after.0.to_string(),
            sync: pair.sync.0.to_wire(),
            link_backlog: pair.link_backlog,
            ordered_topics: pair.ordered_topics,
            protect: pair.protect.into_iter().map(Into::into).collect(),
            recover_after: pair.recover_after.map(|it| it.0.to_string()).unwrap_or_default(),
            topology: Some(
                Topology {
                    exchanges: pair.exchange,
                    queues: pair.queue,
                    bindings: pair.binding,
                    policies: pair.policy,
                }
                .to_wire(),
            ),
            drill: pair.drill.map(|drill| DrillSchedule::from(drill).to_wire()),
        }
    }));
    fleet.routes.extend(file.route.into_iter().map(
        |Route { name, vhost, pairs, spread, topic }| api::Route {
            name,
            vhost,
            pairs,
            spread: spread.unwrap_or_default().0.to_wire(),
            topic: topic.unwrap_or_default(),
        },
    ));
    Ok((fleet, passwords))
}

impl Cluster {
    fn password(&self, source: &TextFile, at: &str) -> Result<Option<String>, Mistake> {
        match (&self.password, &self.password_env, &self.password_file) {
            (password, None, None) => Ok(password.clone()),
            (None, Some(variable), None) => {
                std::env::var(variable).ok().filter(|value| !value.is_empty()).map(Some).ok_or_else(
                    || {
                        // Quote the value only if it looks like a variable's name. It may be the password
                        // itself.
                        let looks_like_a_name = variable.contains('_')
                            && variable
                                .chars()
                                .all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
                        let name = if looks_like_a_name { variable } else { "that it names" };
                        source.mistake(
                            &format!("{at}.password_env"),
                            format!("the environment variable {name} is not set, or is empty"),
                        )
                    },
                )
            }
            (None, None, Some(path)) => {
                // Do not quote the path either: it too may be the password.
                let unreadable = |cause: Mistake| {
                    source.mistake(
                        &format!("{at}.password_file"),
                        format!("the file that it names {}", cause.message),
                    )
                };
                let file = TextFile::read(&source.beside(path)).map_err(unreadable)?;
                Ok(Some(file.text().trim_end_matches(['\r', '\n']).to_owned()))
            }
            _ => {
                Err(source.mistake(at, "give only one of password, password_env and password_file"))
            }
        }
    }

    fn ca(&self, source: &TextFile, at: &str) -> Result<String, Mistake> {
        match (&self.ca_file, &self.ca_pem) {
            (None, pem) => Ok(pem.clone().unwrap_or_default()),
            (Some(path), None) => {
                Ok(source.read_named(&format!("{at}.ca_file"), path)?.text().to_owned())
            }
            (Some(_), Some(_)) => Err(source.mistake(at, "give only one of ca_file and ca_pem")),
        }
    }

    fn into_api(self, ca_pem: String) -> api::Cluster {
        let Capacity { messages_per_second, queues, connections } =
            self.capacity.unwrap_or_default();
        let broker = |Broker { name, amqp, management }| api::Broker {
            name: name.unwrap_or_default(),
            amqp,
            management,
        };
        api::Cluster {
            name: self.name,
            kind: self.kind.0.to_wire(),
            site: self.site,
            split_brain: self.split_brain.unwrap_or_default().0.to_wire(),
            username: self.username,
            brokers: self.brokers.into_iter().map(broker).collect(),
            capacity: Some(api::Capacity { messages_per_second, queues, connections }),
            ca_pem,
            probe_vhost: self.probe_vhost.unwrap_or_default(),
            auto_balance: self.auto_balance,
            link_options: self.link_options,
            name_servers: self.name_servers,
            broker_cluster: self.broker_cluster,
            quorum_queues: self.queue_type.is_some(),
            tls: self.tls.unwrap_or_default().0.to_wire(),
            route_refresh_ms: self.route_refresh.map(|time| (*time.0).to_wire()),
        }
    }
}

impl FleetFile {
    pub(crate) fn with_password_env(mut self, variable: &str) -> Self {
        self.cluster
            .iter_mut()
            .for_each(|cluster| cluster.password_env = Some(variable.to_owned()));
        self
    }
}

impl From<FleetSpec> for FleetFile {
    fn from(fleet: FleetSpec) -> Self {
        let clusters = fleet.clusters.into_iter().map(|spec| {
            let tandem_core::spec::Capacity { messages_per_second, queues, connections } =
                spec.capacity;
            let brokers = spec.brokers.into_iter().map(|broker| Broker {
                name: Some(broker.name.to_string())
                    .filter(|name| endpoint_address(&broker.amqp).as_ref() != Ok(name)),
                amqp: broker.amqp,
                management: broker.management,
            });
            Cluster {
                name: spec.name.to_string(),
                kind: Text(spec.kind),
                site: spec.site.to_string(),
                split_brain: (spec.kind == ClusterKind::Rabbitmq).then_some(Text(spec.split_brain)),
                username: spec.username,
                password: None,
                password_env: None,
                password_file: None,
                ca_file: None,
                auto_balance: spec.auto_balance,
                link_options: spec.link_options,
                name_servers: spec.name_servers,
                broker_cluster: spec.broker_cluster,
                queue_type: spec.makes_quorum_queues.then_some(QueueType::Quorum),
                tls: (spec.tls != TlsMode::Off).then_some(Text(spec.tls)),
                route_refresh: (spec.route_refresh != DEFAULT_ROUTE_REFRESH)
                    .then(|| Text(spec.route_refresh.into())),
                ca_pem: Some(spec.ca_pem).filter(|pem| !pem.is_empty()),
                probe_vhost: Some(spec.probe_vhost).filter(|vhost| vhost != DEFAULT_VHOST),
                capacity: Some(Capacity { messages_per_second, queues, connections })
                    .filter(|given| *given != Capacity::default()),
                brokers: brokers.collect(),
            }
        });
        let pairs = fleet.pairs.into_iter().map(|spec| Pair {
            name: spec.name.to_string(),
            clusters: spec.clusters.iter().map(ToString::to_string).collect(),
            mode: Text(spec.mode),
            federation: Text(spec.federation),
            failback_after: Text(spec.failback),
            sync: Text(spec.sync),
            link_backlog: spec.link_backlog,
            ordered_topics: spec.ordered_topics,
            recover_after: (spec.recover_after != RecoverAfter::default())
                .then_some(Text(spec.recover_after)),
            protect: spec.protect.into_iter().map(Into::into).collect(),
            exchange: spec.topology.exchanges.clone(),
            queue: spec.topology.queues.clone(),
            binding: spec.topology.bindings.clone(),
            policy: spec.topology.policies.clone(),
            drill: (spec.drill != DrillSchedule::default()).then(|| spec.drill.into()),
        });
        let routes = fleet.routes.into_iter().map(|spec| Route {
            name: spec.name.to_string(),
            vhost: spec.vhost,
            pairs: spec.pairs.to_wire(),
            spread: (spec.spread != Spread::default()).then_some(Text(spec.spread)),
            topic: spec.only_topic,
        });
        Self {
            site: fleet.sites.iter().map(|site| Site { name: site.to_string() }).collect(),
            cluster: clusters.collect(),
            pair: pairs.collect(),
            route: routes.collect(),
        }
    }
}

#[test]
fn a_ca_saved_on_windows_gives_the_same_fleet() {
    let dir = tempfile::tempdir().unwrap();
    let pem = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    for ca in ["ca_file = \"ca.pem\"".to_owned(), format!("ca_pem = \"\"\"\n{pem}\"\"\"")] {
        let fleet = format!("[[cluster]]\nname = \"a\"\nsite = \"dc1\"\n{ca}\n");
        for line_end in ["\n", "\r\n"] {
            for (name, text) in [("ca.pem", pem), ("fleet.toml", &fleet)] {
                std::fs::write(dir.path().join(name), text.replace('\n', line_end)).unwrap();
            }
            let source = TextFile::read(&dir.path().join("fleet.toml")).unwrap();
            assert_eq!(read(&source).unwrap().0.clusters[0].ca_pem, pem);
        }
    }
}
