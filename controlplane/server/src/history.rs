//! The history of events, in sled.
//!
//! sled's flush is not an fsync, so nothing here is trusted across a restart. The history is part
//! of each snapshot, and the database is built anew from that and the log at every start.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use prost::Message;
use tandem_proto::v1::Event;

const CACHE_BYTES: u64 = 1 << 20;

/// A cluster, pair or route whose events are wanted.
#[derive(Clone, Copy)]
pub(crate) enum Topic<'a> {
    Cluster(&'a str),
    Pair(&'a str),
    Route(&'a str),
    /// What bears on every pair: a freeze of all automation.
    AllPairs,
    /// The results of one pair's drills or, with an empty name, of all.
    Drills(&'a str),
}

impl Topic<'_> {
    fn key(self, sequence: u64) -> Vec<u8> {
        let (tag, name) = match self {
            Self::Cluster(name) => (b'c', name),
            Self::Pair(name) => (b'p', name),
            Self::Route(name) => (b'r', name),
            Self::AllPairs => (b'*', ""),
            Self::Drills(name) => (b'd', name),
        };
        [&[tag], name.as_bytes(), &[0], &sequence.to_be_bytes()].concat()
    }
}

fn index_keys(event: &Event) -> impl Iterator<Item = Vec<u8>> {
    let freezes_all =
        event.kind == tandem_core::event::EventKind::Freeze.word() && event.pair.is_empty();
    let topics = [
        (!event.cluster.is_empty(), Topic::Cluster(&event.cluster)),
        (!event.pair.is_empty(), Topic::Pair(&event.pair)),
        (!event.route.is_empty(), Topic::Route(&event.route)),
        (freezes_all, Topic::AllPairs),
        (event.drill.is_some(), Topic::Drills(&event.pair)),
        (event.drill.is_some(), Topic::Drills("")),
    ];
    topics.into_iter().filter(|(applies, _)| *applies).map(|(_, topic)| topic.key(event.sequence))
}

pub(crate) struct History {
    /// Sequence to event.
    events: sled::Db,
    /// Topic and sequence, to nothing.
    index: sled::Tree,
    retention: u64,
}

impl History {
    /// An empty history that keeps the last `retention` events.
    pub(crate) fn create(dir: &Path, retention: u64) -> io::Result<Self> {
        if dir.exists() {
            std::fs::remove_dir_all(dir)?;
        }
        let events = sled::Config::new()
            .path(dir)
            .cache_capacity(CACHE_BYTES)
            .flush_every_ms(Some(5_000))
            .open()?;
        Ok(Self { index: events.open_tree("index")?, events, retention })
    }

    /// Gives `event` the next sequence number, and stores it.
    pub(crate) fn append(&self, event: Event) -> io::Result<()> {
        let sequence = self.events.last()?.map_or(0, |(key, _)| sequence_of(&key)) + 1;
        self.insert(&Event { sequence, ..event })?;
        if let Some(expired) = sequence.checked_sub(self.retention)
            && let Some(bytes) = self.events.remove(expired.to_be_bytes())?
        {
            for key in index_keys(&Event::decode(&*bytes)?) {
                self.index.remove(key)?;
            }
        }
        Ok(())
    }

    fn insert(&self, event: &Event) -> io::Result<()> {
        self.events.insert(event.sequence.to_be_bytes(), event.encode_to_vec())?;
        index_keys(event).try_for_each(|key| self.index.insert(key, &[]).map(drop))?;
        Ok(())
    }

    pub(crate) fn replace(&self, events: &[Event]) -> io::Result<()> {
        self.index.clear()?;
        self.events.clear()?;
        events.iter().try_for_each(|event| self.insert(event))
    }

    pub(crate) fn oldest(&self) -> io::Result<Option<Event>> {
        Ok(self.events.first()?.map(|(_, bytes)| Event::decode(&*bytes)).transpose()?)
    }

    pub(crate) fn all(&self) -> io::Result<Vec<Event>> {
        self.events.iter().values().map(|bytes| Ok(Event::decode(&*bytes?)?)).collect()
    }

    /// The last `limit` events below `before`, oldest first: those of any of `topics`, or all.
    pub(crate) fn latest(
        &self,
        topics: &[Topic<'_>],
        before: u64,
        limit: usize,
    ) -> io::Result<Vec<Event>> {
        let mut scans: Vec<sled::Iter> =
            topics.iter().map(|topic| self.index.range(topic.key(0)..topic.key(before))).collect();
        if topics.is_empty() {
            scans.push(self.events.range(..before.to_be_bytes()));
        }
        let mut sequences = BTreeSet::new();
        for key in scans.into_iter().flat_map(|scan| scan.keys().rev().take(limit)) {
            sequences.insert(sequence_of(&key?));
        }
        let mut events = Vec::new();
        for sequence in sequences.iter().skip(sequences.len().saturating_sub(limit)) {
            // It may have expired since the scan.
            if let Some(bytes) = self.events.get(sequence.to_be_bytes())? {
                events.push(Event::decode(&*bytes)?);
            }
        }
        Ok(events)
    }
}

fn sequence_of(key: &[u8]) -> u64 {
    key.last_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sequences(events: io::Result<Vec<Event>>) -> Vec<u64> {
        events.unwrap().iter().map(|event| event.sequence).collect()
    }

    #[test]
    fn keeps_the_last_events_and_finds_them_by_topic() {
        let dir = tempfile::tempdir().unwrap();
        let history = History::create(&dir.path().join("history"), 5).unwrap();
        for pair in ["p", "pp", "p", "q", "p", "pp", "q"] {
            history.append(Event { pair: pair.into(), ..Event::default() }).unwrap();
        }

        assert_eq!(sequences(history.all()), [3, 4, 5, 6, 7]);
        assert_eq!(history.index.len(), 5);
        assert_eq!(sequences(history.latest(&[], 7, 2)), [5, 6]);
        assert_eq!(sequences(history.latest(&[Topic::Pair("p")], u64::MAX, 10)), [3, 5]);
        assert_eq!(
            sequences(history.latest(&[Topic::Pair("p"), Topic::Pair("q")], u64::MAX, 3)),
            [4, 5, 7]
        );
        assert_eq!(sequences(history.latest(&[Topic::Route("p")], u64::MAX, 10)), [0; 0]);
    }
}
