//! A pair of clusters.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::copies::Copies;
use super::protection::Protection;
use super::readiness::Readiness;
use super::sync_record::ExchangeLinks;
use crate::base::{Attribution, ClusterName};
use crate::history::Journal;
use crate::spec::PairSpec;

/// A pair's spec and status. Applying a fleet file sets only `spec`.
#[derive(Clone, Debug, PartialEq)]
pub struct Pair {
    /// What the fleet file says.
    pub spec: PairSpec,
    /// Whether the pair's clusters are equal and linked.
    pub readiness: Readiness,
    /// Which of the pair's exchanges have links, under exchange federation.
    pub exchange_links: Arc<ExchangeLinks>,
    /// The pair's protected queues.
    pub protection: Arc<Protection>,
    /// While it has any, the state of the copies of each cluster's messages.
    pub copies: BTreeMap<ClusterName, Copies>,
    /// Who detached the pair. It is cleared when a fleet file that names the pair is applied.
    pub detached: Option<Attribution>,
    /// Every alias that a RocketMQ broker has ever had in this pair, with that broker's cluster.
    pub aliases: BTreeMap<String, ClusterName>,
}

impl Pair {
    /// Stores the exchange links. A change is noted in the journal, because the links are part of every
    /// site's directions.
    pub(crate) fn set_exchange_links(&mut self, exchanges: ExchangeLinks, journal: &mut Journal) {
        if *self.exchange_links != exchanges {
            (self.exchange_links, journal.has_changed) = (Arc::new(exchanges), true);
            journal.redirected.insert(self.spec.name.clone());
        }
    }
}
