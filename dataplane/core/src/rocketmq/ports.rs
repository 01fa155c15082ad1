//! Gives each broker a port of its own on the proxy, for clients whose requests do not name their broker.

use std::collections::BTreeMap;
use std::ops::Range;

use tandem_remoting::client_digest;

use super::BrokerTable;

/// The ports that a proxy has for brokers, and the alias of the broker at each.
#[derive(Debug, Default)]
pub struct BrokerPorts {
    ports: Range<u16>,
    brokers: BTreeMap<u16, String>,
}

impl BrokerPorts {
    /// Returns a table for `ports`, which may be none.
    pub fn new(ports: Range<u16>) -> Self {
        Self { ports, brokers: BTreeMap::new() }
    }

    /// Gives a port to each broker that has none. It follows from the alias, so that a client's routes are still right
    /// after the proxy has restarted.
    fn assign(&mut self, table: &BrokerTable) {
        for alias in table.brokers.keys() {
            let Some(start) = client_digest(alias).checked_rem(self.ports.len() as u64) else {
                return;
            };
            let mut ports = self.ports.clone().cycle().skip(start as usize).take(self.ports.len());
            if let Some(port) = ports.find(|it| self.brokers.get(it).is_none_or(|it| it == alias)) {
                self.brokers.entry(port).or_insert_with(|| alias.clone());
            }
        }
    }

    /// Returns the port of the broker `alias`, or `None` if none is free.
    pub fn port_of(&mut self, table: &BrokerTable, alias: &str) -> Option<u16> {
        self.assign(table);
        self.brokers.iter().find(|(_, it)| *it == alias).map(|(port, _)| *port)
    }

    /// Returns the alias of the broker at `port`.
    pub fn broker_at(&mut self, table: &BrokerTable, port: u16) -> Option<String> {
        if self.ports.contains(&port) && !self.brokers.contains_key(&port) {
            self.assign(table);
        }
        self.brokers.get(&port).cloned()
    }
}
