//! Ranks control-plane nodes, so that an edge can choose which one to listen to.

use std::time::Duration;

/// What a node reports about itself. A greater value is a better node: the fields are compared in order,
/// the most important first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeStanding {
    /// A node of an old epoch has been replaced, whatever it believes.
    pub epoch: u64,
    /// A node without a quorum may have missed changes.
    pub quorum: bool,
    /// A node in the edge's own site is still there when the link between the sites breaks.
    pub own_site: bool,
}

impl NodeStanding {
    /// Returns how long `better` must stay the better node before an edge switches to it.
    ///
    /// Just after a broken link heals, the other site's nodes still think that this site's cluster is dead,
    /// and this node is about to regain its quorum. Switching at that moment would move traffic twice.
    pub fn switch_delay(self, better: Self) -> Duration {
        let leaves_site = self.own_site && !better.own_site && self.epoch == better.epoch;
        if leaves_site { Duration::from_secs(4) } else { Duration::ZERO }
    }

    /// Whether the node is so good that the edge need not look for another.
    pub fn is_ideal(self) -> bool {
        self.quorum && self.own_site
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quorum_outweighs_the_site_and_an_epoch_outweighs_both() {
        let node = |epoch, quorum, own_site| NodeStanding { epoch, quorum, own_site };
        let worst_first = [
            node(1, false, false),
            node(1, false, true),
            node(1, true, false),
            node(1, true, true),
            node(2, false, false),
        ];
        assert!(worst_first.is_sorted_by(|worse, better| worse < better));
    }
}
