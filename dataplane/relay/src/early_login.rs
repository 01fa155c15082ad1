//! Talks to a broker before a proxy's client has named its vhost.
//!
//! AMQP sends the server's properties and checks the password before the vhost is known, so the proxy must
//! get both from a broker before it can start a session.

use std::sync::Arc;

use amq_protocol::protocol::connection::StartOk;
use amq_protocol::types::{AMQPValue, FieldTable};
use tandem_client::Directions;
use tandem_edge::{Refusal, Role};
use tokio::time::timeout;

use crate::login::Login;
use crate::route_table::route_table;
use crate::{Edge, capabilities, upstream_login};

/// The version that clients are told while no broker has been seen: the oldest that Tandem supports.
const OLDEST_RELEASE: &str = "3.10.0";

/// A connection on which a broker has accepted the client's password. The session reuses it if it needs an
/// upstream in that role to that broker, and otherwise it is closed.
pub struct EarlyLogin {
    pub(crate) seed: u64,
    pub(crate) endpoint: String,
    pub(crate) role: Role,
    pub(crate) login: Option<Login>,
}

impl EarlyLogin {
    /// Returns the highest channel number that the broker allows.
    pub fn channel_max(&self) -> Option<u16> {
        self.login.as_ref().map(|login| login.tuning.channel_max)
    }
}

impl Drop for EarlyLogin {
    fn drop(&mut self) {
        if let Some(login) = self.login.take() {
            tokio::spawn(timeout(crate::DEFAULT_CONFIRM_TIMEOUT, login.abandon()));
        }
    }
}

/// Returns the broker that a session with this `seed` tries first.
fn first_endpoint(directions: &Directions, seed: u64) -> Option<String> {
    let routes = route_table(directions);
    let mut clusters = routes.clusters.iter().filter(|cluster| routes.decides_logins(cluster));
    clusters.find_map(|it| it.endpoints_from(seed).next().cloned())
}

impl Edge {
    /// Returns the server properties to send to a client of `routes`. Clients choose their behaviour by the
    /// product and version, so the oldest broker's are used.
    pub async fn server_properties(&self, routes: &[Arc<Directions>]) -> FieldTable {
        let brokers = || routes.iter().flat_map(|it| &it.clusters).flat_map(|it| &it.brokers);
        let is_wanted =
            |endpoint: &String| routes.is_empty() || brokers().any(|it| it.endpoint == *endpoint);
        let mut known = self.brokers.oldest(is_wanted);
        if known.is_none()
            && let Some(endpoint) = routes.iter().find_map(|it| first_endpoint(it, 0))
            && let Ok(Ok(login)) =
                timeout(self.confirm_timeout, Login::begin(self, &endpoint)).await
        {
            known = Some(login.server);
            self.brokers.get(&endpoint).properties.lock().clone_from(&known);
        }
        let text = |text: &str| AMQPValue::LongString(text.into());
        let mut properties = known.unwrap_or_else(|| {
            let mut assumed = FieldTable::default();
            assumed.insert("product".into(), text("RabbitMQ"));
            assumed.insert("version".into(), text(OLDEST_RELEASE));
            assumed
        });
        properties.insert("capabilities".into(), capabilities());
        properties.insert("proxy".into(), text(concat!("Tandem ", env!("CARGO_PKG_VERSION"))));
        properties
    }

    /// Tries the client's login on the route's first broker. Fails only if the broker refuses the password.
    /// Returns `None` if the broker cannot be used, or does not answer within the confirm timeout.
    pub async fn log_in_early(
        &self,
        directions: &Directions,
        login: &StartOk,
        name: &str,
    ) -> Result<Option<EarlyLogin>, Refusal> {
        let seed = rand::random();
        let Some(endpoint) = first_endpoint(directions, seed) else { return Ok(None) };
        let role =
            if self.short_lived.contains(login) { Role::Publishing } else { Role::Consuming };
        let attempt = async {
            let mut begun = Login::begin(self, &endpoint).await?;
            begun.authenticate(upstream_login(login.clone(), name, role)).await.map(|()| begun)
        };
        match timeout(self.confirm_timeout, attempt).await.map(|it| it.map_err(|loss| loss.refusal))
        {
            Ok(Ok(login)) => Ok(Some(EarlyLogin { seed, endpoint, role, login: Some(login) })),
            Ok(Err(Some(refusal @ Refusal { code: 403, .. }))) => Err(refusal),
            _ => Ok(None),
        }
    }
}
