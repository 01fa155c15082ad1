//! The core's decisions, from observations and orders to directions.
#![allow(clippy::unwrap_used)]

mod admission;
mod apps;
mod brokers;
mod detach;
mod drills;
mod failover;
mod fleet;
mod judging;
mod links;
mod moves;
mod orders;
mod overlay;
mod parity;
mod properties;
mod refill;
mod scaling;
mod single_active;
mod topology;
mod upgrade;
mod world;
