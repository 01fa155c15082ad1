//! Tests of the core's decisions, from observations and commands to directions.
//!
//! `harness` is an in-memory control plane, and `fake_brokers` adds a pair of RabbitMQ clusters to it.
#![allow(clippy::unwrap_used)]

mod admission;
mod apps;
mod backlog;
mod broker_settings;
mod cluster_recovery;
mod copy_tracker;
mod detach;
mod drills;
mod failover;
mod fake_brokers;
mod fleet;
mod harness;
mod invariants;
mod links;
mod merge;
mod merge_properties;
mod move_phases;
mod moves;
mod operator_commands;
mod overlay;
mod properties;
mod protection;
mod scaling;
mod single_active;
mod tokens;
mod topology;
mod translation;
mod upgrade;
mod verdicts;
