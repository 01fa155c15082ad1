//! Which node an edge should listen to.

use std::time::Duration;

/// What a node has said of itself. A greater one is a better one: the fields are in the order of
/// their weight.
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
    /// For how long `better` must have been better before an edge leaves this node for it.
    ///
    /// Just after a cut heals, the other site's nodes still think this site's cluster dead, and
    /// this node is about to have a quorum again. Leaving it then would move traffic twice.
    pub fn patience(self, better: Self) -> Duration {
        let leaves_site = self.own_site && !better.own_site && self.epoch == better.epoch;
        if leaves_site { Duration::from_secs(4) } else { Duration::ZERO }
    }

    /// Whether there is no use in looking for a better node.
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
