//! Observes RabbitMQ brokers, and carries out the core's plans on them. This crate makes no decisions.
//!
//! [`BrokerWatch`] tracks one broker's health. RabbitMQ's own health checks pass on a partitioned minority,
//! and an idle connection is never told of an alarm. So the probe does what an application does: it publishes
//! to a replicated queue and waits for the confirm. The management API adds alarms and configuration errors.
//!
//! [`ManagementClient`] reads and changes a cluster's topology. [`MessageClient`] sends and receives Tandem's
//! own test messages, [`Mover`] moves a backlog, and a [`Keeper`] looks after the copies of a protected queue.

mod access;
mod amqp;
mod consumers;
mod copies;
mod declare_probe;
mod definitions;
mod description;
mod management_client;
mod management_poll;
mod message_client;
mod mover;
mod objects;
mod probe;
mod probe_queues;
mod queue_client;
mod steps;
mod survey;
mod tracker;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use tandem_core::health::Observation;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

pub use access::{BrokerAccess, check_ca};
pub use copies::{Keeper, Recovery, RecoveryStep, Return, Turn, rehearse_recovery};
pub use definitions::{Account, BrokerAddresses, Definitions, Endpoint, FederationSource};
pub use description::QueueDescription;
pub use management_client::{ManagementClient, ManagementError};
pub use management_poll::PLUGINS;
pub use message_client::MessageClient;
pub use mover::Mover;
use tracker::ObservationTracker;

/// Watches one broker's health in a background task, until it is dropped.
pub struct BrokerWatch {
    tracker: Arc<ObservationTracker>,
    pace: Arc<probe::Pace>,
    _task: AbortOnDropHandle<()>,
}

impl BrokerWatch {
    /// Starts watching. `changed` is notified whenever the observation changes.
    pub fn start(access: BrokerAccess, changed: Arc<Notify>) -> Self {
        let interval = tandem_core::planning::probe_interval(1).into();
        let pace = Arc::new(probe::Pace { interval, probe_now: Notify::new() });
        let tracker = Arc::new(ObservationTracker::new(changed));
        let (shared_tracker, shared_pace) = (Arc::clone(&tracker), Arc::clone(&pace));
        let task = tokio::spawn(async move {
            match access.tls().await {
                Ok(tls) => {
                    _ = tokio::join!(
                        probe::run(&access, &tls, &shared_tracker, &shared_pace),
                        declare_probe::run(&access, &tls, &shared_tracker),
                        management_poll::run(&access, &shared_tracker)
                    )
                }
                Err(error) => shared_tracker.record_config_error(error),
            }
        });
        Self { tracker, pace, _task: AbortOnDropHandle::new(task) }
    }

    /// Returns the current observation, or `None` if the broker's state is not known yet.
    pub fn observation(&self) -> Option<Observation> {
        self.tracker.observation()
    }

    /// Probes now rather than at the next interval.
    pub fn probe_now(&self) {
        self.pace.probe_now.notify_one();
    }

    /// Sets the pause between two probes.
    pub fn set_interval(&self, interval: Duration) {
        *self.pace.interval.lock() = interval;
    }
}

/// Makes a broker's text safe to store and to show. The text may repeat a URI with its password, so
/// everything after the first `://` is dropped.
fn printable(text: &str) -> String {
    let (text, cut) = text.split_once("://").map_or((text, ""), |(start, _)| (start, "://..."));
    let words: Vec<&str> = text.split_whitespace().collect();
    words.join(" ").chars().filter(|c| !c.is_control()).take(200).collect::<String>() + cut
}

#[test]
fn what_a_broker_says_of_a_uri_loses_its_password() {
    let said = "Validation failed\n\n\"amqp://tandem.link:s3cret@mq/v\" not a valid URI: s3cret";
    assert_eq!(printable(said), "Validation failed \"amqp://...");
}
