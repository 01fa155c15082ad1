//! Tracks who counts as a member. A certificate stays valid after its node is removed, so it proves only a
//! name.
//!
//! A node that lags or joins may be called by a member that is not in its log yet. It does not take the
//! caller's word for that, but asks the members that it does know.

use std::collections::BTreeMap;

use crate::{Member, NodeId};

/// The members as of one entry of the log.
#[derive(Clone, Default)]
pub(crate) struct MemberSet {
    pub(crate) index: u64,
    pub(crate) all: BTreeMap<NodeId, Member>,
}

/// The members according to this node's log, its peers and its settings.
#[derive(Default)]
pub(crate) struct KnownMembers {
    pub(crate) me: NodeId,
    pub(crate) committed: MemberSet,
    /// The last membership in this node's log. It may yet be rolled back, so the committed members count too.
    pub(crate) latest: MemberSet,
    /// The membership that other members last reported.
    pub(crate) reported: MemberSet,
    /// The nodes in the settings, which a new node asks first. Some may have been removed since.
    pub(crate) seeds: Vec<Member>,
    /// Set if every peer that answers runs the first release, which does not report the members.
    pub(crate) peers_omit_members: bool,
}

impl KnownMembers {
    /// Whether the log has reached a membership with this node. A new node's log starts with older ones.
    fn has_joined(&self) -> bool {
        self.latest.all.contains_key(&self.me)
    }

    /// Whether this node must rely on the reported members, rather than on its own log.
    pub(crate) fn is_behind(&self) -> bool {
        !self.has_joined() || self.reported.index > self.latest.index
    }

    fn members(&self) -> impl Iterator<Item = (&NodeId, &Member)> {
        let known = match self.is_behind() {
            true => vec![&self.reported],
            false => vec![&self.latest, &self.committed],
        };
        known.into_iter().flat_map(|members| &members.all)
    }

    /// Returns the nodes to ask for the current membership, by name.
    pub(crate) fn sources(&self) -> BTreeMap<String, Member> {
        let mut all = Vec::from_iter(self.members().map(|(_, member)| member));
        if all.is_empty() {
            all.extend(&self.seeds);
        }
        all.into_iter().map(|member| (member.name.clone(), member.clone())).collect()
    }

    pub(crate) fn find(&self, id: NodeId, name: &str) -> Option<&Member> {
        let known = self.members().filter(|(own, _)| **own == id).map(|(_, member)| member);
        let seeds = self.seeds.iter().filter(|_| self.peers_omit_members && !self.has_joined());
        known.chain(seeds).find(|member| member.name == name)
    }
}
