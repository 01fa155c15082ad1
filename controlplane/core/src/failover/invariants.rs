//! The invariants of the failover state, which hold after every log entry.

use super::{Failover, PairFailover};
use crate::base::Revision;
use crate::fleet::Fleet;
use crate::spec::Mode;

impl Failover {
    /// Panics if the failover state is one that no command should lead to. `revision` is the
    /// revision of the whole state.
    pub(crate) fn check_invariants(&self, fleet: &Fleet, revision: Revision) {
        assert!(
            self.pairs.keys().eq(fleet.pairs().keys()),
            "the failover state and the fleet have different pairs"
        );
        for (name, pair) in fleet.pairs() {
            let PairFailover { sites: by_site, active, drill, .. } = self.for_pair(pair);
            let sites = fleet.traffic_sites().map(|(site, _)| site);
            assert!(
                by_site.keys().eq(sites),
                "{name} must have directions for exactly the sites with traffic"
            );
            assert!(
                active.open.is_none() || active.switchover.is_none(),
                "{name} is open during a switchover"
            );
            assert!(drill.as_ref().is_none_or(|it| it.moves as usize <= it.rounds.len() * 2));
            for (site, site_failover) in by_site {
                let publish =
                    site_failover.directions.publish.as_ref().map(|target| &target.cluster);
                for cluster in publish.into_iter().chain(&site_failover.target) {
                    assert!(
                        pair.spec.clusters.contains(cluster),
                        "{site} publishes outside {name}"
                    );
                    let in_maintenance = fleet.clusters()[cluster].is_in_maintenance();
                    assert!(
                        !in_maintenance,
                        "{site} publishes to {cluster}, which is in maintenance"
                    );
                }
                if pair.spec.mode == Mode::SingleActive {
                    assert_eq!(
                        publish,
                        active.open.as_ref(),
                        "{site} is not on the open cluster of {name}"
                    );
                    assert!(
                        site_failover.directions.fallback.is_empty(),
                        "{name} is single-active with a fallback"
                    );
                }
                assert!(
                    site_failover.revision <= revision,
                    "the directions of {name} have a later revision than the state"
                );
            }
        }
        let mut rebuilt = self.clone();
        rebuilt.rebuild_directions(fleet);
        assert_eq!(
            *self, rebuilt,
            "a node that loads a snapshot would compute different directions"
        );
    }
}
