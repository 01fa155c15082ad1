//! The invariants that a registry of brokers must satisfy after every log entry.

use super::registry::{BrokerRegistry, BrokerStage, OperationKind};
use crate::base::{ClusterName, limits};

impl BrokerRegistry {
    /// Panics if the registry of `cluster` is in a state that no command should lead to.
    pub(crate) fn check_invariants(&self, cluster: &ClusterName) {
        for (name, broker) in &self.brokers {
            let stage = broker.stage;
            assert_eq!(
                broker.operation.is_none(),
                matches!(stage, BrokerStage::Closed | BrokerStage::Serving),
                "{name} of {cluster} is {stage}; a broker has an operation in every stage but closed and serving"
            );
            let Some(operation) = &broker.operation else { continue };
            if let Some(successor) = &operation.successor {
                assert!(
                    self.brokers.contains_key(successor),
                    "{name} of {cluster} has the unknown successor {successor}"
                );
                assert!(
                    operation.kind != OperationKind::Add,
                    "{name} of {cluster} is being added, but has a successor"
                );
            }
            assert!(
                operation.waivers.len() <= limits::WAIVERS,
                "{name} of {cluster} has too many waivers"
            );
            assert!(
                operation.given_up.len() <= limits::WAIVERS,
                "{name} of {cluster} lists too much as given up"
            );
        }
    }
}
