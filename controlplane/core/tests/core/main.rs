//! The core's decisions, from observations and orders to directions.
#![allow(clippy::unwrap_used)]

mod apps;
mod drills;
mod failover;
mod fleet;
mod judging;
mod moves;
mod orders;
mod overlay;
mod properties;
mod scaling;
mod single_active;
mod topology;
mod world;
