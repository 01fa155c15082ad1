//! Ranks control-plane nodes, so that an edge can choose which one to listen to, and paces its attempts.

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

/// The pauses between an edge's attempts to reach a node. They double twice, and have jitter, so that edges
/// which lost their node together do not come back together.
#[derive(Clone, Copy, Debug)]
pub struct NodeBackoff {
    first: Duration,
    failures: u32,
}

impl NodeBackoff {
    /// How long an attempt may take. A node that many edges call at once is slow, and an attempt that is given
    /// up wastes the work that the node has done for it.
    pub const PATIENCE: Duration = Duration::from_secs(10);
    /// For an edge that has no node.
    pub const RECONNECT: Self = Self { first: Duration::from_millis(400), failures: 0 };
    /// For an edge that looks for a better node than the one it has.
    pub const SEARCH: Self = Self { first: Duration::from_secs(1), failures: 0 };

    /// Returns the pause after one more failure. `draw` is a random number from 0 to 1.
    pub fn pause(&mut self, draw: f64) -> Duration {
        let pause = self.first * (1 << self.failures);
        self.failures = (self.failures + 1).min(2);
        pause.mul_f64(0.5 + draw)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_vary_by_half() {
        let mut backoff = NodeBackoff::RECONNECT;
        let pauses = [0.5, 0.5, 0.5, 0.5, 0.0, 1.0].map(|draw| backoff.pause(draw).as_millis());
        assert_eq!(pauses, [400, 800, 1_600, 1_600, 800, 2_400]);
    }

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
