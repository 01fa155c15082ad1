//! Asks a broker's management API for its version, its plugins and its alarms.

use std::time::Duration;

use serde::Deserialize;
use tandem_core::verdict::BrokerState;
use tokio::time::{Instant, sleep};

use crate::api::{Api, Trouble};
use crate::sightings::{Managed, Sightings, alarm};
use crate::{BrokerAccess, printable};

/// The oldest supported release.
const OLDEST: [u32; 2] = [3, 10];
/// The pause between rounds.
const ROUND: Duration = Duration::from_secs(1);
/// How often the set-up is checked while the probe is confirmed.
const RECHECK: Duration = Duration::from_secs(10);
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// Rounds for which the API may be closed beside a working AMQP port, as at a start or stop.
const CLOSED_ROUNDS: u32 = 3;

#[derive(Deserialize)]
struct Overview {
    rabbitmq_version: String,
    /// These two are shown only to a user with the monitoring tag.
    node: Option<String>,
    #[serde(default)]
    listeners: Vec<Listener>,
}

#[derive(Deserialize)]
struct Listener {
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

pub(crate) async fn run(access: &BrokerAccess, sightings: &Sightings) {
    let api = match Api::new(access, ANSWER_LIMIT).await {
        Ok(api) => api,
        Err(error) => {
            return sightings
                .managed(Managed { config_error: Some(error.to_string()), ..Managed::default() });
        }
    };
    let (mut managed, mut closed_rounds, mut checked) = (Managed::default(), 0, None::<Instant>);
    loop {
        let confirming = sightings.probed() == BrokerState::Confirming;
        if !confirming || checked.is_none_or(|at| at.elapsed() >= RECHECK) {
            let result = api.check_set_up(&mut managed).await;
            let closed = confirming && matches!(result, Err(Trouble::Closed(_)));
            closed_rounds = if closed { closed_rounds + 1 } else { 0 };
            checked = (result == Ok(None)).then(Instant::now);
            match result {
                Ok(mistake) => managed.config_error = mistake,
                Err(Trouble::Denied(_)) => {
                    let error =
                        "its management API refuses the login; the user needs the monitoring tag";
                    managed.config_error = Some(error.into());
                }
                Err(Trouble::Refused(_) | Trouble::NotTheApi) => {
                    managed.config_error = Some(Trouble::NotTheApi.to_string())
                }
                Err(closed @ Trouble::Closed(_)) if closed_rounds >= CLOSED_ROUNDS => {
                    let remedy = "check its management URL, and that the plugin rabbitmq_management is enabled";
                    managed.config_error = Some(format!("{closed}; {remedy}"));
                }
                Err(Trouble::Closed(_) | Trouble::Failing(_)) => {}
            }
        }
        let doubtful = matches!(sightings.probed(), BrokerState::Stalled | BrokerState::Unknown);
        managed.alarm = if doubtful { api.alarm().await.unwrap_or_default() } else { None };
        sightings.managed(managed.clone());
        sleep(if managed.config_error.is_some() { ROUND * 2 } else { ROUND }).await;
    }
}

fn one_or_more(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

impl Api {
    /// Gives what is wrong, if anything.
    async fn check_set_up(&self, managed: &mut Managed) -> Result<Option<String>, Trouble> {
        let listening_since = managed.listening_since.take();
        let overview: Overview =
            self.get(&["overview"], "columns=rabbitmq_version,node,listeners").await?;
        let own = overview
            .listeners
            .iter()
            .filter(|listener| Some(&listener.node) == overview.node.as_ref());
        if own.into_iter().any(|listener| listener.protocol.starts_with("amqp")) {
            managed.listening_since = listening_since.or_else(|| Some(Instant::now()));
        }
        let version = managed.version.insert(printable(&overview.rabbitmq_version));
        let numbers: Vec<u32> =
            version.split('.').map_while(|number| number.parse().ok()).collect();
        if numbers.len() >= 2 && numbers[..2] < OLDEST[..] {
            let [major, minor] = OLDEST;
            return Ok(Some(format!(
                "RabbitMQ {version} is not supported; Tandem needs {major}.{minor} or later"
            )));
        }
        if self.access.is_only_address {
            managed.brokers_behind_address = self.running().await.map_or(0, |all| all.len());
        }
        if self.access.needs_federation {
            let extensions: Vec<serde_json::Value> = self.get(&["extensions"], "").await?;
            // From 4.3.4 on, an extension has a list of scripts.
            let mut scripts = extensions.iter().flat_map(|it| one_or_more(&it["javascript"]));
            if !scripts.any(|script| script == "federation.js") {
                let error = r#"the plugin rabbitmq_federation_management is not enabled; enable it, or give the pair federation = "none""#;
                return Ok(Some(error.into()));
            }
        }
        Ok(None)
    }

    async fn alarm(&self) -> Result<Option<String>, Trouble> {
        let answer: Alarms = self.get(&["health", "checks", "alarms"], "").await?;
        let resources: Vec<String> =
            answer.alarms.into_iter().map(|alarm| alarm.resource).collect();
        Ok((!resources.is_empty()).then(|| alarm(&resources.join(" "))))
    }
}
