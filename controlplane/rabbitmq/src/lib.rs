//! Observes RabbitMQ brokers, and carries out plans on them. It makes no choices.
//!
//! Stock health checks pass on a partitioned minority, and an idle connection is never told of an
//! alarm. So the probe does what an application does: it publishes to a replicated queue and waits
//! for the confirm. The management API backs it up, and shows what is wrong with a set-up.

mod access;
mod amqp;
mod api;
mod definitions;
mod description;
mod mailbox;
mod management;
mod probe;
mod probe_queues;
mod readers;
mod sightings;
mod steps;
mod survey;
mod trial;
mod usage;

use std::sync::Arc;

use tandem_core::verdict::Observation;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

pub use access::{BrokerAccess, check_ca};
pub use api::{Api, Trouble};
pub use definitions::{Account, Definitions, Endpoint, Feed, Whereabouts};
pub use description::Description;
pub use mailbox::Mailbox;
use sightings::Sightings;

/// Watches one broker until it is dropped.
pub struct BrokerWatch {
    sightings: Arc<Sightings>,
    nudge: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl BrokerWatch {
    /// Starts to watch. `changed` is notified when the observation has changed.
    pub fn start(access: BrokerAccess, changed: Arc<Notify>) -> Self {
        let (sightings, nudge) = (Arc::new(Sightings::new(changed)), Arc::new(Notify::new()));
        let (seen, nudged) = (Arc::clone(&sightings), Arc::clone(&nudge));
        let task = tokio::spawn(async move {
            match access.tls().await {
                Ok(tls) => {
                    _ = tokio::join!(
                        probe::run(&access, &tls, &seen, &nudged),
                        trial::run(&access, &tls, &seen),
                        management::run(&access, &seen)
                    )
                }
                Err(error) => seen.misconfigured(error),
            }
        });
        Self { sightings, nudge, _task: AbortOnDropHandle::new(task) }
    }

    /// What is seen now. `None` until there is something to say.
    pub fn observation(&self) -> Option<Observation> {
        self.sightings.observation()
    }

    /// Probes now rather than at the next interval.
    pub fn nudge(&self) {
        self.nudge.notify_one();
    }
}

/// What a broker said, made safe to store and to show. It may repeat a URI, password and all, so
/// nothing from the first URI on is kept.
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
