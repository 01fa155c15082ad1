//! The history of events, in sled.
//!
//! sled's flush is not an fsync, so nothing here is trusted across a restart. The history is part
//! of each snapshot, and the database is built anew from that and the log at every start.
//!
//! Events are stored and indexed in blocks, since a write to sled costs more than the rest of a change.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;

use parking_lot::Mutex;
use prost::Message;
use tandem_core::base::Word;
use tandem_proto::v1::Event;

const CACHE_BYTES: u64 = 1 << 20;
const BLOCK_EVENTS: usize = 64;

/// Something that an event is about. The history is indexed by these tags.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum EventTag<'a> {
    Cluster(&'a str),
    Pair(&'a str),
    Route(&'a str),
    /// Events that affect every pair: a freeze of all automation.
    AllPairs,
    /// The results of one pair's drills or, with an empty name, of all.
    Drills(&'a str),
}

fn tags_of(event: &Event) -> impl Iterator<Item = EventTag<'_>> {
    let freezes_all =
        event.kind == tandem_core::history::EventKind::Freeze.word() && event.pair.is_empty();
    let tags = [
        (!event.cluster.is_empty(), EventTag::Cluster(&event.cluster)),
        (!event.pair.is_empty(), EventTag::Pair(&event.pair)),
        (!event.route.is_empty(), EventTag::Route(&event.route)),
        (freezes_all, EventTag::AllPairs),
        (event.drill.is_some(), EventTag::Drills(&event.pair)),
        (event.drill.is_some(), EventTag::Drills("")),
    ];
    tags.into_iter().filter(|(applies, _)| *applies).map(|(_, tag)| tag)
}

#[derive(Message)]
struct Block {
    #[prost(message, repeated, tag = 1)]
    events: Vec<Event>,
}

/// The events that do not fill a block yet.
#[derive(Default)]
struct Tail {
    events: Vec<Event>,
    last_sequence: u64,
}

pub(crate) struct History {
    /// The blocks, keyed by the sequence number of their first event.
    blocks: sled::Db,
    /// For each key of `blocks`, the hashes of the tags in that block.
    index: sled::Tree,
    hasher: RandomState,
    tail: Mutex<Tail>,
    retention: u64,
}

impl History {
    /// Creates an empty history that keeps the last `retention` events. It deletes whatever is in `dir`.
    pub(crate) fn create(dir: &Path, retention: u64) -> io::Result<Self> {
        if dir.exists() {
            std::fs::remove_dir_all(dir)?;
        }
        let blocks = sled::Config::new()
            .path(dir)
            .cache_capacity(CACHE_BYTES)
            .flush_every_ms(Some(5_000))
            .open()?;
        let (hasher, tail) = Default::default();
        Ok(Self { index: blocks.open_tree("index")?, blocks, hasher, tail, retention })
    }

    fn hash(&self, tag: EventTag<'_>) -> [u8; 8] {
        self.hasher.hash_one(tag).to_be_bytes()
    }

    /// Gives `event` the next sequence number, and stores it.
    pub(crate) fn append(&self, event: Event) -> io::Result<()> {
        let mut tail = self.tail.lock();
        let sequence = tail.last_sequence + 1;
        self.push(&mut tail, Event { sequence, ..event })
    }

    fn push(&self, tail: &mut Tail, event: Event) -> io::Result<()> {
        tail.last_sequence = event.sequence;
        tail.events.push(event);
        if tail.events.len() < BLOCK_EVENTS {
            return Ok(());
        }
        let block = Block { events: std::mem::take(&mut tail.events) };
        let key = block.events[0].sequence.to_be_bytes();
        let hashes: Vec<u8> =
            block.events.iter().flat_map(tags_of).flat_map(|tag| self.hash(tag)).collect();
        self.blocks.insert(key, block.encode_to_vec())?;
        self.index.insert(key, hashes)?;
        let kept = tail.last_sequence.saturating_sub(self.retention + BLOCK_EVENTS as u64);
        for expired in self.index.range(..kept.to_be_bytes()).keys() {
            let expired = expired?;
            self.index.remove(&expired)?;
            self.blocks.remove(expired)?;
        }
        Ok(())
    }

    pub(crate) fn replace(&self, events: Vec<Event>) -> io::Result<()> {
        let mut tail = self.tail.lock();
        *tail = Tail::default();
        self.index.clear()?;
        self.blocks.clear()?;
        events.into_iter().try_for_each(|event| self.push(&mut tail, event))
    }

    pub(crate) fn all<T: From<Event>>(&self) -> io::Result<Vec<T>> {
        self.latest(&[], |_| true, u64::MAX, usize::MAX)
    }

    /// Returns, oldest first, the last `limit` events that have a sequence number below `before`, pass
    /// `is_picked`, and have one of `tags`. If `tags` is empty, events of any tag match.
    pub(crate) fn latest<T: From<Event>>(
        &self,
        tags: &[EventTag<'_>],
        is_picked: impl Fn(&Event) -> bool,
        before: u64,
        limit: usize,
    ) -> io::Result<Vec<T>> {
        let (tail, last) = {
            let tail = self.tail.lock();
            (tail.events.clone(), tail.last_sequence)
        };
        // A block that is stored after this point would repeat the tail that has just been copied.
        let stored =
            ..tail.first().map_or(last + 1, |first| first.sequence).min(before).to_be_bytes();
        let is_wanted = |event: &Event| {
            (last.saturating_sub(self.retention) + 1..before).contains(&event.sequence)
                && is_picked(event)
                && (tags.is_empty() || tags_of(event).any(|tag| tags.contains(&tag)))
        };
        let wanted: Vec<[u8; 8]> = tags.iter().map(|tag| self.hash(*tag)).collect();
        let pick = |events: Vec<Event>| events.into_iter().rev().filter(is_wanted).map(T::from);
        let mut events: Vec<T> = pick(tail).collect();
        for entry in self.index.range(stored).rev() {
            if events.len() >= limit {
                break;
            }
            let (key, hashes) = entry?;
            let has_any =
                tags.is_empty() || hashes.as_chunks().0.iter().any(|hash| wanted.contains(hash));
            // The block may have expired since the index was read.
            if has_any && let Some(block) = self.blocks.get(key)? {
                events.extend(pick(Block::decode(&*block)?.events));
            }
        }
        events.truncate(limit);
        events.reverse();
        Ok(events)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_answers_as_a_list_of_the_last_events_would() {
        let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [history, restored] =
            dirs.each_ref().map(|dir| History::create(&dir.path().join("history"), 150).unwrap());
        let mut list: Vec<Event> = Vec::new();
        for sequence in 1..=500 {
            let pair =
                if sequence % 97 == 0 { "rare" } else { ["p", "pp", "q"][sequence as usize % 3] };
            list.push(Event { sequence, pair: pair.into(), ..Event::default() });
            list.retain(|event| event.sequence + 150 > sequence);
            history.append(Event { pair: pair.into(), ..Event::default() }).unwrap();
            if sequence % 64 > 1 && sequence != 500 {
                continue;
            }
            restored.replace(history.all().unwrap()).unwrap();
            for pairs in [&[][..], &["p"], &["rare"], &["p", "q"]] {
                for (before, limit) in
                    [(u64::MAX, 1_000), (u64::MAX, 70), (sequence, 2), (sequence * 3 / 4, 9)]
                {
                    let mut wanted = list.clone();
                    wanted.retain(|it| {
                        it.sequence < before && (pairs.is_empty() || pairs.contains(&&*it.pair))
                    });
                    wanted.drain(..wanted.len().saturating_sub(limit));
                    let tags: Vec<_> = pairs.iter().map(|pair| EventTag::Pair(pair)).collect();
                    assert_eq!(
                        history.latest::<Event>(&tags, |_| true, before, limit).unwrap(),
                        wanted
                    );
                    assert_eq!(
                        restored.latest::<Event>(&tags, |_| true, before, limit).unwrap(),
                        wanted
                    );
                }
            }
        }
        assert_eq!(
            history.latest::<Event>(&[EventTag::Route("p")], |_| true, u64::MAX, 10).unwrap(),
            []
        );
        assert_eq!((history.blocks.len(), history.index.len()), (3, 3));
    }
}
