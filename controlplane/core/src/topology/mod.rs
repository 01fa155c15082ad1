//! Keeps the two RabbitMQ clusters of a pair equal and federated.
//!
//! The leader works in passes. Each pass is one round of these four parts:
//!
//! 1. **Observe.** It takes a [`PassInput`] from the state, and reads a [`Survey`] of each cluster.
//! 2. **Plan.** [`PassInput::plan`] compares the surveys with each other, with the fleet file, and with
//!    the [`SyncRecord`] of what earlier passes saw. It returns a [`Plan`].
//! 3. **Commit.** The plan's changes to the sync record enter the log.
//! 4. **Carry out.** Each [`Step`] of the plan is written to a broker. Whatever is still wrong is then
//!    committed as findings, with the links' state from a [`LinkMonitor`].
//!
//! This module only plans; the server does the I/O. Every step is safe to repeat. One that changes or
//! deletes an object of the user's has a [`Guard`].
//!
//! | Job | Files |
//! |---|---|
//! | What a cluster holds | `client`, `survey`, `link_buffer`, `compatibility` |
//! | A pass's input and output | `direct_clients`, `input`, `from_state`, `step`, `plan` |
//! | Shared analysis | `shovel`, `routing`, `headroom` |
//! | Planning a pass | `pass`, which calls `sync`, `links`, `standby_checks` and `partial_routing` |
//! | The merge | `sync`, which uses `comparison`, `merge`, `stamp` and `translation`; `sync_order` |
//! | Federation links | `queue_links`, `exchange_links`, `link_policies`, `link_health` |
//! | Protected queues | `protection`, which uses `copy_objects` and `copy_rights` |
//! | Work outside a pass | `advice`, `protection_advice`, `backlog`, `move_topology`, `fence`, `queue_repair`, `removal` |

mod advice;
mod backlog;
mod client;
mod comparison;
mod compatibility;
mod copy_objects;
mod copy_rights;
mod direct_clients;
mod exchange_links;
mod fence;
mod from_state;
mod headroom;
mod input;
mod link_buffer;
mod link_health;
mod link_policies;
mod links;
mod merge;
mod move_topology;
mod partial_routing;
mod pass;
mod plan;
mod protection;
mod protection_advice;
mod queue_links;
mod queue_repair;
mod removal;
mod routing;
mod shovel;
mod stamp;
mod standby_checks;
mod step;
mod survey;
mod sync;
mod sync_order;
mod translation;

pub use advice::Inspection;
pub use backlog::{BacklogPlan, CountedSurvey, QueueMove};
pub use client::ClientConnection;
pub(crate) use compatibility::SupportedSettings;
pub use copy_objects::recovery_drill_steps;
pub use direct_clients::DirectClientHistory;
pub(crate) use fence::Fence;
pub use input::PassInput;
pub use link_health::{Canary, CanaryStatus, LinkMonitor};
pub use links::{LinkLogin, LinkLogins};
pub use plan::Plan;
pub use removal::Removal;
pub use step::{Guard, QueueCondition, Step};
pub use survey::{ConsumerCounts, LinkQueue, LinkStatus, Survey};
pub use sync_order::{Difference, SyncOrder};
