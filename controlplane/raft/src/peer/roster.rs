//! Who counts as a member. A certificate outlasts its node's removal, so it proves only a name.
//!
//! A node that lags or joins may be called by a member that its log does not have yet. It does not take
//! the caller's word for that: it asks the members that it knows.

use std::collections::BTreeMap;

use crate::{Member, NodeId};

/// The members as of one entry of the log.
#[derive(Clone, Default)]
pub(crate) struct Members {
    pub(crate) index: u64,
    pub(crate) all: BTreeMap<NodeId, Member>,
}

#[derive(Default)]
pub(crate) struct Roster {
    pub(crate) me: NodeId,
    pub(crate) committed: Members,
    /// The last in this node's log. It may yet be undone, so the committed ones count too.
    pub(crate) latest: Members,
    /// What other members last said that they have.
    pub(crate) told: Members,
    /// The nodes of the settings, which are all that a new node has to go by.
    pub(crate) seeds: Vec<Member>,
}

impl Roster {
    pub(crate) fn is_behind(&self) -> bool {
        self.told.index > self.latest.index
    }

    /// Each with its id, which a seed does not have.
    pub(crate) fn members(&self) -> impl Iterator<Item = (Option<NodeId>, &Member)> {
        let (known, seeds) = match self.is_behind() {
            true => (vec![&self.told], &[][..]),
            false if self.latest.all.contains_key(&self.me) => {
                (vec![&self.latest, &self.committed], &[][..])
            }
            false => (vec![&self.latest, &self.committed], &self.seeds[..]),
        };
        let known = known.into_iter().flat_map(|members| &members.all);
        known.map(|(id, member)| (Some(*id), member)).chain(seeds.iter().map(|seed| (None, seed)))
    }

    pub(crate) fn find(&self, id: NodeId, name: &str) -> Option<&Member> {
        let mut members = self.members();
        members.find(|(own, member)| own.is_none_or(|own| own == id) && member.name == name).map(|it| it.1)
    }
}
