//! Asks a broker's management API for its version, its plugins and its alarms.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{Client, StatusCode};
use rustls::ClientConfig;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tandem_core::verdict::BrokerState;
use tokio::time::{Instant, sleep};

use crate::sightings::{Managed, Sightings, alarm};
use crate::{BrokerAccess, printable};

/// The oldest supported release.
const OLDEST: [u32; 2] = [3, 10];
/// The pause between rounds.
const ROUND: Duration = Duration::from_secs(1);
/// How often the set-up is checked while the probe is confirmed.
const RECHECK: Duration = Duration::from_secs(10);
const CONNECT_LIMIT: Duration = Duration::from_secs(1);
/// The API hangs during a partition.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
const BODY_BYTES: usize = 16 << 20;
/// Rounds for which the API may be closed beside a working AMQP port, as at a start or stop.
const CLOSED_ROUNDS: u32 = 3;

enum Trouble {
    /// Nothing accepts the connection.
    Closed(String),
    /// It hangs or fails, as a broker in trouble does. That is for the probe to find.
    Failing,
    Misconfigured(String),
}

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

pub(crate) async fn run(access: &BrokerAccess, tls: &Arc<ClientConfig>, sightings: &Sightings) {
    let api = match Api::new(access, tls) {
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
            checked = result.is_ok().then(Instant::now);
            match result {
                Ok(()) => managed.config_error = None,
                Err(Trouble::Misconfigured(error)) => managed.config_error = Some(error),
                Err(Trouble::Closed(cause)) if closed_rounds >= CLOSED_ROUNDS => {
                    let remedy = "check its management URL, and that the plugin rabbitmq_management is enabled";
                    managed.config_error =
                        Some(format!("its management API cannot be reached ({cause}); {remedy}"));
                }
                Err(Trouble::Closed(_) | Trouble::Failing) => {}
            }
        }
        let doubtful = matches!(sightings.probed(), BrokerState::Stalled | BrokerState::Unknown);
        managed.alarm = if doubtful { api.alarm().await.unwrap_or_default() } else { None };
        sightings.managed(managed.clone());
        sleep(if managed.config_error.is_some() { ROUND * 2 } else { ROUND }).await;
    }
}

struct Api<'a> {
    client: Client,
    access: &'a BrokerAccess,
}

/// The messages, ready or unacknowledged, in the queues of `vhosts`. `None` if that cannot be told.
pub async fn backlog(access: &BrokerAccess, vhosts: &BTreeSet<String>) -> Option<u64> {
    #[derive(Deserialize)]
    struct Queue {
        vhost: String,
        name: String,
        /// Missing until the queue's first statistics.
        messages: Option<u64>,
    }

    let api = Api::new(access, &access.tls().await.ok()?).ok()?;
    let queues: Vec<Queue> = api.get("queues?columns=vhost,name,messages").await.ok()?;
    queues
        .iter()
        .filter(|queue| vhosts.contains(&queue.vhost) && queue.name != crate::probe::QUEUE)
        .map(|queue| queue.messages)
        .sum()
}

impl<'a> Api<'a> {
    fn new(access: &'a BrokerAccess, tls: &Arc<ClientConfig>) -> reqwest::Result<Self> {
        // Neither a proxy nor a redirect may take the password elsewhere.
        let builder = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let builder = builder
            .tls_backend_preconfigured(ClientConfig::clone(tls))
            .connect_timeout(CONNECT_LIMIT)
            .timeout(ANSWER_LIMIT);
        Ok(Self { client: builder.build()?, access })
    }

    async fn check_set_up(&self, managed: &mut Managed) -> Result<(), Trouble> {
        let listening_since = managed.listening_since.take();
        let overview: Overview =
            self.get("overview?columns=rabbitmq_version,node,listeners").await?;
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
            return Err(Trouble::Misconfigured(format!(
                "RabbitMQ {version} is not supported; Tandem needs {major}.{minor} or later"
            )));
        }
        if self.access.needs_federation {
            let extensions: Vec<serde_json::Value> = self.get("extensions").await?;
            if !extensions.iter().any(|extension| extension["javascript"] == "federation.js") {
                let error = r#"the plugin rabbitmq_federation_management is not enabled; enable it, or give the pair federation = "none""#;
                return Err(Trouble::Misconfigured(error.into()));
            }
        }
        Ok(())
    }

    async fn alarm(&self) -> Result<Option<String>, Trouble> {
        let answer: Alarms = self.get("health/checks/alarms").await?;
        let resources: Vec<String> =
            answer.alarms.into_iter().map(|alarm| alarm.resource).collect();
        Ok((!resources.is_empty()).then(|| alarm(&resources.join(" "))))
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Trouble> {
        let not_the_api = || {
            Trouble::Misconfigured(
                "what answers at its management URL is not RabbitMQ's management API".into(),
            )
        };
        let url = format!("{}/api/{path}", self.access.management.trim_end_matches('/'));
        let request =
            self.client.get(url).basic_auth(&self.access.username, Some(&self.access.password));
        let mut response = request.send().await.map_err(classify)?;
        match response.status() {
            // A failed health check is a 503 with the alarms in its body.
            status
                if status.is_success()
                    || (status == StatusCode::SERVICE_UNAVAILABLE
                        && path.starts_with("health")) => {}
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                return Err(Trouble::Misconfigured(
                    "its management API refuses the login; the user needs the monitoring tag"
                        .into(),
                ));
            }
            status if status.is_server_error() => return Err(Trouble::Failing),
            _ => return Err(not_the_api()),
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(classify)? {
            body.extend(chunk);
            if body.len() > BODY_BYTES {
                return Err(not_the_api());
            }
        }
        serde_json::from_slice(&body).map_err(|_| not_the_api())
    }
}

fn classify(error: reqwest::Error) -> Trouble {
    if error.is_timeout() && !error.is_connect() {
        return Trouble::Failing;
    }
    let causes = std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
    Trouble::Closed(
        causes.last().map_or_else(|| "no answer".to_owned(), |cause| printable(&cause.to_string())),
    )
}
