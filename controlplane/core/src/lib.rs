//! The control plane's model, and every decision that it takes.
//!
//! This crate has no I/O, clock or randomness. The server passes in what it has observed and the time, and
//! carries out what comes back. Data runs one way:
//!
//! ```text
//! observe          judge               commit           direct
//! Observation  ->  Judge::verdicts  -> State::apply ->  State::directions
//!                  ReturnTimers::due
//! ```
//!
//! [`state::State::apply`] is the replicated state machine. It also moves traffic, so a verdict or an operator's
//! command and the failover that it causes are one log entry.
//!
//! The modules are layers. Each imports only from those in the rows above its own.
//!
//! | Modules | Job |
//! |---|---|
//! | [`base`] | Names, time, limits and errors |
//! | [`objects`], [`copies`] | The objects on a RabbitMQ broker; which copies of a protected queue are still needed |
//! | [`spec`], [`history`] | What a fleet file says; the events of the history |
//! | [`health`], [`scaling`], [`tokens`] | Verdicts; the areas of the state for RocketMQ's brokers and for tokens |
//! | [`fleet`] | The area for sites, clusters, pairs and routes |
//! | [`failover`], [`apps`] | The areas for where publishers go, and for applications |
//! | [`state`] | All the areas together, and the commands that change them |
//! | [`topology`] | Plans a pass over a RabbitMQ pair |
//! | [`moves`], [`planning`] | Plan a route's move; plan everything else that a node proposes |

pub mod apps;
pub mod base;
pub mod copies;
pub mod failover;
pub mod fleet;
pub mod health;
pub mod history;
pub mod moves;
pub mod objects;
pub mod planning;
pub mod scaling;
pub mod spec;
pub mod state;
pub mod tokens;
pub mod topology;
