//! Which node an edge should listen to.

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
