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
    /// The nodes of the settings, whom a new node asks at first. Some may have been removed since.
    pub(crate) seeds: Vec<Member>,
    /// Set if all that answer are of the first release, which does not say who the members are.
    pub(crate) is_untold: bool,
}

impl Roster {
    /// A new node's log begins with members of long ago.
    fn has_joined(&self) -> bool {
        self.latest.all.contains_key(&self.me)
    }

    /// Whether it goes by what it is told, rather than by its own log.
    pub(crate) fn is_behind(&self) -> bool {
        !self.has_joined() || self.told.index > self.latest.index
    }

    fn members(&self) -> impl Iterator<Item = (&NodeId, &Member)> {
        let known = match self.is_behind() {
            true => vec![&self.told],
            false => vec![&self.latest, &self.committed],
        };
        known.into_iter().flat_map(|members| &members.all)
    }

    /// Those that are asked who the members are, by name.
    pub(crate) fn sources(&self) -> BTreeMap<String, Member> {
        let mut all = Vec::from_iter(self.members().map(|(_, member)| member));
        if all.is_empty() {
            all.extend(&self.seeds);
        }
        all.into_iter().map(|member| (member.name.clone(), member.clone())).collect()
    }

    pub(crate) fn find(&self, id: NodeId, name: &str) -> Option<&Member> {
        let known = self.members().filter(|(own, _)| **own == id).map(|(_, member)| member);
        let seeds = self.seeds.iter().filter(|_| self.is_untold && !self.has_joined());
        known.chain(seeds).find(|member| member.name == name)
    }
}
