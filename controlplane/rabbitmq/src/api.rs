//! A client for a broker's management API.

use std::time::Duration;

use reqwest::{Client, Method, StatusCode};
use rustls::ClientConfig;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use crate::{BrokerAccess, printable};

const CONNECT_LIMIT: Duration = Duration::from_secs(1);
const BODY_BYTES: usize = 64 << 20;

/// Why a call has no answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Trouble {
    /// Nothing accepts the connection.
    #[error("its management API cannot be reached ({0})")]
    Closed(String),
    /// It hangs or fails, as a broker in trouble does.
    #[error("its management API {0}")]
    Failing(String),
    /// The user may not do that.
    #[error("its management API refuses this user ({0})")]
    Denied(String),
    /// The broker will not do that, or has no such thing.
    #[error("its management API refuses ({0})")]
    Refused(String),
    /// Something else answers.
    #[error("what answers at its management URL is not RabbitMQ's management API")]
    NotTheApi,
}

/// One broker's management API.
#[derive(Clone)]
pub struct Api {
    client: Client,
    pub(crate) access: BrokerAccess,
}

impl Api {
    /// A client that gives up on a call after `limit`. The API hangs during a partition.
    pub async fn new(access: &BrokerAccess, limit: Duration) -> Result<Self, Trouble> {
        let tls = access.tls().await.map_err(Trouble::Closed)?;
        // Neither a proxy nor a redirect may take the password elsewhere.
        let client = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .tls_backend_preconfigured(ClientConfig::clone(&tls))
            .connect_timeout(CONNECT_LIMIT)
            .timeout(limit)
            .build();
        Ok(Self { client: client.map_err(classify)?, access: access.clone() })
    }

    /// Each part of `path` stays one segment, whatever it holds.
    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &str,
    ) -> Result<T, Trouble> {
        let body = self.call(Method::GET, path, query, None).await?;
        serde_json::from_slice(&body).map_err(|_| Trouble::NotTheApi)
    }

    pub(crate) async fn call(
        &self,
        method: Method,
        path: &[&str],
        query: &str,
        body: Option<&Value>,
    ) -> Result<Vec<u8>, Trouble> {
        // A URL cannot hold these: they would be taken for steps along the path.
        if path.iter().any(|segment| matches!(*segment, "" | "." | "..")) {
            return Err(Trouble::Refused("no URL can hold that name".into()));
        }
        let mut url = Url::parse(&self.access.management).map_err(|_| Trouble::NotTheApi)?;
        let mut segments = url.path_segments_mut().map_err(|()| Trouble::NotTheApi)?;
        segments.pop_if_empty().push("api").extend(path);
        drop(segments);
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        let request = self.client.request(method, url);
        let request = request.basic_auth(&self.access.username, Some(&self.access.password));
        let request = body.into_iter().fold(request, |request, body| request.json(body));
        let mut response = request.send().await.map_err(classify)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(classify)? {
            body.extend(chunk);
            if body.len() > BODY_BYTES {
                return Err(Trouble::Failing(format!("gives over {} MiB", BODY_BYTES >> 20)));
            }
        }
        let reason = || {
            let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
            answer["reason"].as_str().map_or_else(|| response.status().to_string(), printable)
        };
        match response.status() {
            status if status.is_success() => Ok(body),
            // A failed health check is a 503 with the cause in its body.
            StatusCode::SERVICE_UNAVAILABLE if path.first() == Some(&"health") => Ok(body),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Trouble::Denied(reason())),
            status if status.is_server_error() => {
                Err(Trouble::Failing(format!("fails ({status})")))
            }
            _ => Err(Trouble::Refused(reason())),
        }
    }
}

fn classify(error: reqwest::Error) -> Trouble {
    if error.is_timeout() && !error.is_connect() {
        return Trouble::Failing("does not answer".into());
    }
    let causes = std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
    Trouble::Closed(
        causes.last().map_or_else(|| "no answer".to_owned(), |cause| printable(&cause.to_string())),
    )
}
