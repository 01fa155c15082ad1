//! What a node works out from the state and its own observations, before it proposes a command.
//!
//! Nothing here is replicated, and nothing here changes the state.

mod access_check;
mod balance;
mod drill_tracker;
mod explain;
mod judge;
mod logins;
mod overlay;
mod protection;
mod rate_shares;
mod return_timers;
mod rocketmq_access;
mod rocketmq_sync;
mod scale_in;
mod switchover_timers;

pub use balance::{Balancer, LeaderCounts, is_balanced};
pub use drill_tracker::{DrillAction, DrillTracker};
pub use explain::explain;
pub use judge::{Judge, REPORT_INTERVAL, may_be_cut_off, probe_interval};
pub use logins::{LoginPlan, LoginPlanner};
pub use overlay::{LocalEvidence, Overlay};
pub use protection::{CopyCounts, CopyFailure, QuorumGaps, copy_steps_due, is_trusted_to_be_empty};
pub use rate_shares::{RateShares, ShareClaim};
pub use return_timers::ReturnTimers;
pub use rocketmq_sync::{
    BrokerWrites, PairInventories, RocketmqSyncPlan, advise_on_brokers, advise_on_clients,
};
pub use scale_in::{ScaleInComparison, ScaleInOption};
pub use switchover_timers::SwitchoverTimers;
