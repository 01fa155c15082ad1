//! Counts how many numbered test messages were confirmed, lost or duplicated. It has no I/O and no clock.

use std::collections::BTreeMap;
use std::time::Duration;

/// The record of one publisher's messages.
///
/// Call [`Self::confirm`] and [`Self::deliver`] as confirms and deliveries arrive, in any order, and
/// [`Self::counts`] at the end. Times are measured from any fixed moment.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    /// When each message was first confirmed, and by which cluster.
    confirms: BTreeMap<u64, (Duration, String)>,
    /// How many copies of each message were delivered.
    deliveries: BTreeMap<u64, u64>,
}

/// What became of one publisher's messages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Messages that a broker confirmed.
    pub confirmed: u64,
    /// Confirmed messages that were never delivered, although their cluster could be read.
    pub lost: u64,
    /// Undelivered messages whose cluster could not be read. They may still be waiting there.
    pub stranded: u64,
    /// Deliveries beyond the first of each message.
    pub duplicated: u64,
    /// The longest time without a confirm, from the first confirm to the end of publishing.
    pub longest_gap: Duration,
    /// How many messages each cluster confirmed.
    pub by_cluster: BTreeMap<String, u64>,
}

impl Ledger {
    /// Records that `cluster` confirmed message `number`. Only the first confirm of a message counts.
    pub fn confirm(&mut self, number: u64, cluster: &str, at: Duration) {
        self.confirms.entry(number).or_insert_with(|| (at, cluster.to_owned()));
    }

    /// Records that a consumer received message `number`.
    pub fn deliver(&mut self, number: u64) {
        *self.deliveries.entry(number).or_default() += 1;
    }

    /// Returns the cluster that confirmed the highest-numbered message.
    pub fn last_cluster(&self) -> Option<&str> {
        self.confirms.values().next_back().map(|(_, cluster)| cluster.as_str())
    }

    /// Returns when each message was confirmed and by which cluster, in the order of the messages' numbers.
    pub fn confirms(&self) -> impl Iterator<Item = (Duration, &str)> {
        self.confirms.values().map(|(at, cluster)| (*at, cluster.as_str()))
    }

    /// Returns how many of the messages that `cluster` confirmed have not been delivered.
    pub fn waiting_on(&self, cluster: &str) -> u64 {
        self.undelivered().filter(|confirmer| *confirmer == cluster).count() as u64
    }

    fn undelivered(&self) -> impl Iterator<Item = &str> {
        let waiting =
            self.confirms.iter().filter(|(number, _)| !self.deliveries.contains_key(number));
        waiting.map(|(_, (_, cluster))| cluster.as_str())
    }

    /// Returns the totals, given that publishing ended at `end`. Call it once every cluster has been drained,
    /// except those in `unreadable`.
    pub fn counts(&self, end: Duration, unreadable: &[&str]) -> Counts {
        let mut times: Vec<Duration> =
            self.confirms.values().map(|(at, _)| *at).chain([end]).collect();
        times.sort();
        let stranded =
            self.undelivered().filter(|cluster| unreadable.contains(cluster)).count() as u64;
        let mut by_cluster = BTreeMap::new();
        for (_, cluster) in self.confirms.values() {
            *by_cluster.entry(cluster.clone()).or_default() += 1;
        }
        Counts {
            confirmed: self.confirms.len() as u64,
            lost: self.undelivered().count() as u64 - stranded,
            stranded,
            duplicated: self.deliveries.values().map(|copies| copies - 1).sum(),
            longest_gap: times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default(),
            by_cluster,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_lost_from_stranded_and_counts_a_stall_at_the_end() {
        let ms = Duration::from_millis;
        let mut ledger = Ledger::default();
        for (number, cluster, at) in [(0, "a", 100), (1, "a", 110), (2, "b", 400), (3, "b", 410)] {
            ledger.confirm(number, cluster, ms(at));
        }
        // Message 9 was never confirmed, so nothing was promised about it.
        [0, 2, 2, 2, 9].into_iter().for_each(|number| ledger.deliver(number));

        let counts = ledger.counts(ms(420), &["a"]);
        assert_eq!(
            (counts.confirmed, counts.lost, counts.stranded, counts.duplicated),
            (4, 1, 1, 2)
        );
        assert_eq!(counts.longest_gap, ms(290));
        assert_eq!(ledger.counts(ms(1410), &[]).longest_gap, ms(1000));
        assert_eq!(ledger.counts(ms(420), &[]).lost, 2);
    }
}
