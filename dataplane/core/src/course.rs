//! A route's directions, as a session follows them.

/// Where to publish, declare and consume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Course {
    /// One for each pair that is not paused.
    pub ways: Vec<Way>,
    /// Every cluster, in the order in which consumers prefer them.
    pub places: Vec<Place>,
    /// Whether a node has altered it on its own evidence, which yields to the session's.
    pub overlay: bool,
    /// Why it is so, for people.
    pub reason: String,
}

/// Where one pair takes publishes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Way {
    /// The pair.
    pub pair: String,
    /// Its share.
    pub weight: u32,
    /// Whether publishing needs a lease.
    pub leased: bool,
    /// The cluster to use, and then those to fall back on.
    pub clusters: Vec<String>,
}

/// A cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// Its name.
    pub name: String,
    /// The brokers to use. There are none if it is known to be down.
    pub endpoints: Vec<String>,
    /// Whether consumers read it.
    pub consume: bool,
    /// Whether they read only what has no copy on the pair's other cluster.
    pub has_copies: bool,
    /// Whether an alarm is known to block it.
    pub blocked: bool,
}

impl Course {
    /// The way for a session that drew `lot`. Sessions are spread over the pairs by weight.
    pub(crate) fn way(&self, lot: u64) -> Option<&Way> {
        let total: u64 = self.ways.iter().map(|way| u64::from(way.weight)).sum();
        let mut left = lot.checked_rem(total)?;
        self.ways.iter().find(|way| {
            let is_it = left < way.weight.into();
            left = left.saturating_sub(way.weight.into());
            is_it
        })
    }

    pub(crate) fn place(&self, name: &str) -> Option<&Place> {
        self.places.iter().find(|place| place.name == name)
    }
}
