//! Discovers the addresses at which this machine can reach a cluster's brokers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use reqwest::Method;
use serde_json::Value;
use tandem_core::base::{limits, short_list};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use url::Url;

use super::endpoint::{Endpoint, Listener};
use super::items;
use crate::BrokerAccess;
use crate::management_client::{ManagementClient, ManagementError, text};

const PORT_CHECK_LIMIT: Duration = Duration::from_secs(3);
/// The most ports of one broker that are tested for AMQP.
const MAX_PORT_CHECKS: usize = 8;
const ADVICE: &str = "give the right ones after the URL, as SITE=URL,HOST:PORT,HOST:PORT";

/// The addresses of a cluster's brokers.
#[derive(Default)]
pub struct BrokerAddresses {
    /// The AMQP address and management URL of each broker that a fleet file should list.
    pub brokers: Vec<(Endpoint, String)>,
    /// How many brokers the cluster has. This exceeds `brokers.len()` if one address stands for them all.
    pub size: usize,
    /// The cluster's other addresses, which the other cluster's upstreams may use.
    pub aliases: Vec<Endpoint>,
    /// What is uncertain, for the user to check.
    pub warnings: Vec<String>,
}

/// What one broker listens on.
#[derive(Clone, Default)]
struct Ports {
    /// The AMQP listeners, the preferred one first.
    amqp: Vec<Listener>,
    management: Option<u16>,
    is_guess: bool,
}

struct Node {
    host: String,
    ports: Ports,
}

impl BrokerAddresses {
    /// Lists `endpoints` without duplicates, assuming that each has its management API on the default port.
    pub fn at(endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        let mut brokers: Vec<(Endpoint, String)> = Vec::new();
        for endpoint in endpoints {
            if !brokers.iter().any(|(listed, _)| listed.is(&endpoint)) {
                let management = format!("http://{}:15672", endpoint.host);
                brokers.push((endpoint, management));
            }
        }
        Self { size: brokers.len(), brokers, ..Self::default() }
    }
}

pub(super) async fn find(
    api: &ManagementClient,
    overview: &Value,
    hosts: &[&str],
) -> Result<BrokerAddresses, ManagementError> {
    let url = Url::parse(&api.access.management).map_err(|_| ManagementError::NotTheApi)?;
    let (own, nodes) = nodes(api, overview, &url).await;
    let addresses = |host: &str, ports: &Ports| -> Vec<Endpoint> {
        ports.amqp.iter().map(|listener| listener.on(host)).collect()
    };
    let given_addresses = addresses(url.host_str().unwrap_or_default(), &own);
    let aliases = nodes.iter().flat_map(|node| addresses(&node.host, &node.ports));
    let aliases = aliases.chain(given_addresses.iter().cloned()).collect();
    let mut found = BrokerAddresses { size: nodes.len(), aliases, ..BrokerAddresses::default() };
    let given = api.access.management.clone();
    if !hosts.is_empty() {
        for amqp in hosts.iter().filter_map(|host| Endpoint::parse_among(host, &own.amqp)) {
            let management = with_address(&url, &amqp.host, url.port()).filter(|_| hosts.len() > 1);
            found.brokers.push((amqp, management.unwrap_or_else(|| given.clone())));
        }
        found.size = found.size.max(hosts.len());
        return Ok(found);
    }
    if nodes.len() > 1 {
        found.list_by_name(api, &url, &nodes).await;
    }
    let mut is_mapped = false;
    if found.brokers.is_empty() {
        found.brokers.extend(given_addresses.into_iter().take(1).map(|amqp| (amqp, given.clone())));
        is_mapped = own.management != url.port_or_known_default();
    }
    let amqp: Vec<&Endpoint> = found.brokers.iter().map(|(amqp, _)| amqp).collect();
    let cause = match (own.is_guess, is_mapped) {
        (true, _) => {
            "the broker does not report its AMQP port, which happens when statistics are off"
        }
        (_, true) => {
            "the management API is reached through a different port than the one it listens on"
        }
        _ => return Ok(found),
    };
    found
        .warnings
        .push(format!("{cause}, so {} is a guess; check it, or {ADVICE}", short_list(&amqp)));
    Ok(found)
}

/// Returns the ports of the broker that answers, and a list of all brokers, running or not.
async fn nodes(api: &ManagementClient, overview: &Value, url: &Url) -> (Ports, Vec<Node>) {
    let mut reported: BTreeMap<&str, Ports> = BTreeMap::new();
    for listener in items(&overview["listeners"]) {
        let ports = reported.entry(text(listener, "node")).or_default();
        match (text(listener, "protocol"), port(&listener["port"])) {
            ("amqp", Some(port)) => ports.amqp.push(Listener { tls: false, port }),
            ("amqp/ssl", Some(port)) => ports.amqp.push(Listener { tls: true, port }),
            (protocol, port) if protocol == url.scheme() => ports.management = port,
            _ => {}
        }
        ports.amqp.sort_by_key(|listener| listener.tls != (url.scheme() == "https"));
    }
    let listed: Value = api.get(&["nodes"], "columns=name").await.unwrap_or_default();
    let names = items(&listed).iter().map(|node| text(node, "name"));
    let names: BTreeSet<&str> = names.chain(reported.keys().copied()).collect();
    reported.retain(|_, ports| !ports.amqp.is_empty());
    let answering = text(overview, "node");
    let own = match reported.get(answering).or(reported.values().next()) {
        Some(ports) => ports.clone(),
        None => ports_by_health_checks(api, url).await,
    };
    let node = |name: &str| Node {
        host: host_of(name, answering, url.host_str().unwrap_or_default()),
        ports: reported.get(name).unwrap_or(&own).clone(),
    };
    let nodes = names.into_iter().take(limits::BROKERS + 1).map(node).collect();
    (own, nodes)
}

fn port(number: &Value) -> Option<u16> {
    number.as_u64()?.try_into().ok()
}

/// Returns the host of `node`. A node's name holds the host by which its peers know it. If that is a short
/// name, this adds the domain of `asked`, the host under which the `answering` node was reached.
fn host_of(node: &str, answering: &str, asked: &str) -> String {
    let [host, answering] =
        [node, answering].map(|name| name.rsplit('@').next().unwrap_or(name).to_lowercase());
    let domain = asked.strip_prefix(&answering);
    let domain = domain.filter(|domain| domain.starts_with('.') && !host.contains('.'));
    host + domain.unwrap_or_default()
}

/// Finds a broker's ports when its statistics are off, and the overview lists no listeners. A health check
/// for a listener that does not exist fails with a list of the ports or of the protocols, though not with
/// which port has which protocol.
async fn ports_by_health_checks(api: &ManagementClient, url: &Url) -> Ports {
    let missing = async |check: &str, what: &str| -> Value {
        api.get(&["health", "checks", check, what], "").await.unwrap_or_default()
    };
    let ports = missing("port-listener", "0").await;
    let ports: Vec<u16> = items(&ports["ports"]).iter().filter_map(port).collect();
    let protocols = missing("protocol-listener", "none").await;
    let speaks = |tls| {
        items(&protocols["protocols"]).contains(&if tls { "amqp/ssl" } else { "amqp" }.into())
    };
    let is_https = url.scheme() == "https";
    let usual = [url.port_or_known_default(), Some(if is_https { 15_671 } else { 15_672 })];
    let management = usual.into_iter().flatten().find(|port| ports.contains(port)).or(usual[0]);
    let usual = [is_https, !is_https].map(Listener::usual).into_iter();
    let amqp: Vec<Listener> = usual.filter(|usual| ports.contains(&usual.port)).collect();
    if !amqp.is_empty() {
        return Ports { amqp, management, is_guess: false };
    }
    // AMQP listeners are listed last, so trying the ports in reverse seldom disturbs the others.
    let others = ports.iter().rev().copied().filter(|port| Some(*port) != management);
    let others: Vec<u16> = others.take(MAX_PORT_CHECKS).collect();
    for &port in others.iter().filter(|_| speaks(false)) {
        if speaks_amqp(url.host_str().unwrap_or_default(), port).await {
            return Ports {
                amqp: vec![Listener { tls: false, port }],
                management,
                is_guess: false,
            };
        }
    }
    let usual =
        Listener::usual(if speaks(false) == speaks(true) { is_https } else { speaks(true) });
    let port = others.first().copied().unwrap_or(usual.port);
    Ports { amqp: vec![Listener { port, ..usual }], management, is_guess: true }
}

/// Tests a port for AMQP. An AMQP server answers an unknown protocol version with its own, and disconnects.
async fn speaks_amqp(host: &str, port: u16) -> bool {
    let handshake = async {
        let mut stream = TcpStream::connect(format!("{host}:{port}")).await?;
        stream.write_all(b"AMQP\0\0\0\0").await?;
        let mut answer = [0; 4];
        stream.read_exact(&mut answer).await.map(|_| answer == *b"AMQP")
    };
    matches!(tokio::time::timeout(PORT_CHECK_LIMIT, handshake).await, Ok(Ok(true)))
}

fn with_address(url: &Url, host: &str, port: Option<u16>) -> Option<String> {
    let mut url = url.clone();
    url.set_host(Some(host)).ok()?;
    url.set_port(port).ok()?;
    Some(url.as_str().trim_end_matches('/').to_owned())
}

/// Whether anything answers at `management`. The password is not sent, because a cluster's internal name may
/// resolve to somebody else's host on this machine.
async fn answers(api: &ManagementClient, management: &str) -> bool {
    let (management, ca_pem) = (management.to_owned(), api.access.ca_pem.clone());
    let certificate = api.access.certificate.clone();
    let access = BrokerAccess { management, ca_pem, certificate, ..BrokerAccess::default() };
    let Ok(api) = ManagementClient::new(&access, PORT_CHECK_LIMIT).await else { return false };
    let answer = api.call(Method::GET, &["index.html"], "", None).await;
    !matches!(answer, Err(ManagementError::Closed(_) | ManagementError::Failing(_)))
}

impl BrokerAddresses {
    /// Lists the brokers under their nodes' host names, unless none of those can be reached from this
    /// machine.
    async fn list_by_name(&mut self, api: &ManagementClient, url: &Url, nodes: &[Node]) {
        let named = nodes.iter().filter_map(|Node { host, ports }| {
            Some((ports.amqp.first()?.on(host), with_address(url, host, Some(ports.management?))?))
        });
        let named: BTreeMap<Endpoint, String> = named.collect();
        let answered = join_all(named.values().map(|management| answers(api, management))).await;
        let count = nodes.len();
        if !answered.contains(&true) {
            self.warnings.push(format!(
                "its {count} brokers cannot be reached from here under their own names, so only \
                 the given address is listed, as a load balancer for them all. Tandem will not see \
                 which broker answers there. If they have addresses of their own, {ADVICE}"
            ));
            return;
        }
        let silent = named.values().zip(answered).filter(|(_, answered)| !answered);
        let silent: Vec<&String> = silent.map(|(management, _)| management).collect();
        if !silent.is_empty() {
            self.warnings.push(format!(
                "nothing answers at {}, which is listed anyway; start it, or {ADVICE}",
                short_list(&silent)
            ));
        }
        if named.len() < count {
            self.warnings.push(format!(
                "the addresses of only {} of its {count} brokers could be found; {ADVICE}",
                named.len()
            ));
        }
        self.brokers = named.into_iter().collect();
    }
}

#[test]
fn a_short_node_name_gets_the_domain_that_was_asked() {
    assert_eq!(host_of("rabbit@MQ2", "rabbit@MQ1", "mq1.dc1.example"), "mq2.dc1.example");
    assert_eq!(host_of("rabbit@mq2", "rabbit@mq1", "mq10.dc1.example"), "mq2");
    assert_eq!(host_of("rabbit@mq2.inner", "rabbit@mq1", "mq1.dc1.example"), "mq2.inner");
}
