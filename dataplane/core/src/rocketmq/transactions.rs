//! Remembers which broker holds each half message, so that its transaction is ended there.

use std::collections::{BTreeMap, VecDeque};

use tandem_remoting::Command;

use super::broker_table::{Broker, BrokerTable};
use super::request::SendRequest;

/// How many of the latest half messages are remembered.
const MAX_HALF_MESSAGES: usize = 100_000;

/// A half message's id, and its position in the commit log. A client that retries stores one id twice.
type HalfMessageKey = (String, u64);

/// The brokers that hold the half messages which were sent through this proxy.
///
/// A producer ends a transaction on the broker that it addressed, but the proxy may have stored the message
/// on another. The request to end it names only a position in the log, and on the wrong broker that could be
/// another transaction.
#[derive(Debug, Default)]
pub struct HalfMessages {
    /// The cluster and the name of each message's broker.
    holders: BTreeMap<HalfMessageKey, (String, String)>,
    oldest_first: VecDeque<HalfMessageKey>,
}

impl HalfMessages {
    /// Records that `broker` gave `reply` to `send`. Does nothing unless it stored a half message.
    pub fn record(&mut self, send: &SendRequest, broker: &Broker, reply: &Command) {
        let Some(key) = stored_as(send, reply) else { return };
        self.holders.insert(key.clone(), (broker.cluster.clone(), broker.name.clone()));
        self.oldest_first.push_back(key);
        if self.oldest_first.len() > MAX_HALF_MESSAGES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.holders.remove(&oldest);
        }
    }

    /// Returns the broker that holds the message which `end` commits or rolls back.
    ///
    /// If that is unknown, as after a restart of the proxy, the request must be dropped. That is safe: a
    /// broker asks the producer about every transaction that has not ended.
    pub fn holder<'a>(&self, table: &'a BrokerTable, end: &Command) -> Option<&'a Broker> {
        let key = (end.field("msgId")?.to_owned(), end.field("commitLogOffset")?.parse().ok()?);
        let (cluster, name) = self.holders.get(&key)?;
        table.find(cluster, name).map(|(_, broker)| broker).filter(|broker| !broker.is_retired)
    }
}

fn stored_as(send: &SendRequest, reply: &Command) -> Option<HalfMessageKey> {
    // The broker's id for a message is its address and then the position, in 16 hex digits.
    let offset_id = reply.field("msgId").filter(|_| send.is_half)?;
    let position = offset_id.get(offset_id.len().checked_sub(16)?..)?;
    let id = send.unique_key.as_deref().unwrap_or(offset_id);
    Some((id.to_owned(), u64::from_str_radix(position, 16).ok()?))
}
