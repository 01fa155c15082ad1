//! Polls a broker's management API for its version, its plugins and its alarms.

use std::time::Duration;

use serde::Deserialize;
use tandem_core::health::BrokerState;
use tokio::time::{Instant, sleep};

use crate::management_client::{ManagementClient, ManagementError};
use crate::tracker::{ManagementStatus, ObservationTracker, describe_alarm};
use crate::{BrokerAccess, printable};

const MANAGEMENT_PLUGIN: &str = "rabbitmq_management";
const FEDERATION_PLUGIN: &str = "rabbitmq_federation_management";

/// The plugins that Tandem uses. A broker's configuration error names the one that seems to be missing.
pub const PLUGINS: [&str; 2] = [MANAGEMENT_PLUGIN, FEDERATION_PLUGIN];

/// The oldest supported release.
const OLDEST_VERSION: [u32; 2] = [3, 10];
/// The pause between polls.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often the broker's set-up is checked while it confirms the probe's messages.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// After this many polls with the API closed and AMQP working, a configuration error is reported. A shorter
/// spell is normal while a broker starts or stops.
const CLOSED_POLLS: u32 = 3;

#[derive(Deserialize)]
struct Overview {
    rabbitmq_version: String,
    /// `node` and `listeners` are shown only to a user with the monitoring tag.
    node: Option<String>,
    #[serde(default)]
    listeners: Vec<ListenerEntry>,
}

#[derive(Deserialize)]
struct ListenerEntry {
    node: String,
    protocol: String,
}

#[derive(Deserialize)]
struct Alarms {
    #[serde(default)]
    alarms: Vec<Alarm>,
}

#[derive(Deserialize)]
struct Alarm {
    resource: String,
}

pub(crate) async fn run(access: &BrokerAccess, tracker: &ObservationTracker) {
    let api = match ManagementClient::new(access, ANSWER_LIMIT).await {
        Ok(api) => api,
        Err(error) => {
            return tracker.record_management(ManagementStatus {
                config_error: Some(error.to_string()),
                ..ManagementStatus::default()
            });
        }
    };
    let (mut status, mut closed_polls, mut checked) =
        (ManagementStatus::default(), 0, None::<Instant>);
    loop {
        let confirming = tracker.probe_state() == BrokerState::Confirming;
        if !confirming || checked.is_none_or(|at| at.elapsed() >= RECHECK_INTERVAL) {
            let result = api.check_set_up(&mut status).await;
            let closed = confirming && matches!(result, Err(ManagementError::Closed(_)));
            closed_polls = if closed { closed_polls + 1 } else { 0 };
            checked = (result == Ok(None)).then(Instant::now);
            match result {
                Ok(error) => status.config_error = error,
                Err(ManagementError::Denied(_)) => {
                    let error =
                        "its management API refuses the login; the user needs the monitoring tag";
                    status.config_error = Some(error.into());
                }
                Err(ManagementError::Refused(_) | ManagementError::NotTheApi) => {
                    status.config_error = Some(ManagementError::NotTheApi.to_string())
                }
                Err(closed @ ManagementError::Closed(_)) if closed_polls >= CLOSED_POLLS => {
                    let remedy = format!(
                        "check its management URL, and that the plugin {MANAGEMENT_PLUGIN} is enabled"
                    );
                    status.config_error = Some(format!("{closed}; {remedy}"));
                }
                Err(
                    ManagementError::Closed(_)
                    | ManagementError::Failing(_)
                    | ManagementError::Withheld(_),
                ) => {}
            }
        }
        let is_unconfirmed =
            matches!(tracker.probe_state(), BrokerState::Stalled | BrokerState::Unknown);
        status.alarm = if is_unconfirmed { api.alarm().await.unwrap_or_default() } else { None };
        tracker.record_management(status.clone());
        sleep(if status.config_error.is_some() { POLL_INTERVAL * 2 } else { POLL_INTERVAL }).await;
    }
}

fn one_or_more(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

impl ManagementClient {
    /// Checks the broker's version and plugins, and updates `status`. Returns the configuration error, if
    /// there is one.
    async fn check_set_up(
        &self,
        status: &mut ManagementStatus,
    ) -> Result<Option<String>, ManagementError> {
        let listening_since = status.listening_since.take();
        let overview: Overview =
            self.get(&["overview"], "columns=rabbitmq_version,node,listeners").await?;
        let own = overview
            .listeners
            .iter()
            .filter(|listener| Some(&listener.node) == overview.node.as_ref());
        if own.into_iter().any(|listener| listener.protocol.starts_with("amqp")) {
            status.listening_since = listening_since.or_else(|| Some(Instant::now()));
        }
        let version = status.version.insert(printable(&overview.rabbitmq_version));
        let numbers: Vec<u32> =
            version.split('.').map_while(|number| number.parse().ok()).collect();
        if numbers.len() >= 2 && numbers[..2] < OLDEST_VERSION[..] {
            let [major, minor] = OLDEST_VERSION;
            return Ok(Some(format!(
                "RabbitMQ {version} is not supported; Tandem needs {major}.{minor} or later"
            )));
        }
        if self.access.is_only_address {
            status.brokers_behind_address = self.running().await.map_or(0, |all| all.len());
        }
        if self.access.needs_federation {
            let extensions: Vec<serde_json::Value> = self.get(&["extensions"], "").await?;
            // From 4.3.4 on, an extension has a list of scripts.
            let mut scripts = extensions.iter().flat_map(|it| one_or_more(&it["javascript"]));
            if !scripts.any(|script| script == "federation.js") {
                let error = format!(
                    r#"the plugin {FEDERATION_PLUGIN} is not enabled; enable it, or give the pair federation = "none""#
                );
                return Ok(Some(error));
            }
        }
        Ok(None)
    }

    async fn alarm(&self) -> Result<Option<String>, ManagementError> {
        let answer: Alarms = self.get(&["health", "checks", "alarms"], "").await?;
        let resources: Vec<String> =
            answer.alarms.into_iter().map(|alarm| alarm.resource).collect();
        Ok((!resources.is_empty()).then(|| describe_alarm(&resources.join(" "))))
    }
}
