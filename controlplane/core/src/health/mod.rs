//! What nodes observe of brokers, and the verdicts on clusters.

mod load;
mod verdict;

pub use load::{Load, Shortfall, shortfalls};
pub use verdict::{
    BrokerState, BrokerStatus, CommittedVerdict, Health, Observation, Observations, Verdict,
    VerdictChange,
};

/// RabbitMQ's word for a refused login or permission, as it appears in a verdict's configuration errors.
pub const ACCESS_REFUSED: &str = "ACCESS_REFUSED";
