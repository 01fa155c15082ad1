//! A client for a broker's management API.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Client, Method, StatusCode};
use rustls::ClientConfig;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use url::Url;

use crate::{BrokerAccess, printable};

const CONNECT_LIMIT: Duration = Duration::from_secs(1);
/// How long a change of a policy or an upstream may take. The broker answers when it has started or
/// stopped the links, and starts no more if the caller hangs up.
const LINKING_LIMIT: Duration = Duration::from_secs(300);
const BODY_BYTES: usize = 64 << 20;
/// The most that the API gives at once.
const PAGE_SIZE: usize = 500;
const PAGES: usize = 500;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const NO_ANSWER: &str = "does not answer";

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

impl Trouble {
    /// Whether the next call would most likely get no answer either.
    pub fn is_silence(&self) -> bool {
        matches!(self, Self::Closed(_)) || *self == Self::Failing(NO_ANSWER.into())
    }
}

/// A field's text, or none.
pub(crate) fn text<'a>(item: &'a Value, field: &str) -> &'a str {
    item[field].as_str().unwrap_or_default()
}

/// Those of `fields` that it has.
pub(crate) fn pick(item: &Value, fields: &[&str]) -> Map<String, Value> {
    let values = fields.iter().map(|field| ((*field).to_owned(), item[field].clone()));
    values.filter(|(_, value)| !value.is_null()).collect()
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
    pub(crate) async fn get<T: DeserializeOwned + Send + 'static>(
        &self,
        path: &[&str],
        query: &str,
    ) -> Result<T, Trouble> {
        let body = self.call(Method::GET, path, query, None).await?;
        // A long list would hold up the probes that share this thread.
        let is_large = body.len() > 64 << 10;
        let parse = move || serde_json::from_slice(&body).map_err(|_| Trouble::NotTheApi);
        if is_large {
            tokio::task::spawn_blocking(parse).await.unwrap_or(Err(Trouble::NotTheApi))
        } else {
            parse()
        }
    }

    /// A whole list, a page at a time, and whether its length changed meanwhile.
    pub(crate) async fn pages(
        &self,
        path: &[&str],
        query: &str,
    ) -> Result<(Vec<Value>, bool), Trouble> {
        #[derive(Deserialize)]
        struct Page {
            items: Vec<Value>,
            page_count: usize,
            filtered_count: usize,
        }

        let (mut items, mut length, mut shifted) = (Vec::new(), None, false);
        for number in 1..=PAGES {
            let page: Page = match self
                .get(path, &format!("page={number}&page_size={PAGE_SIZE}&{query}"))
                .await
            {
                Err(Trouble::Refused(reason)) if number > 1 && reason.contains("out of range") => {
                    return Ok((items, true));
                }
                page => page?,
            };
            shifted |= *length.get_or_insert(page.filtered_count) != page.filtered_count;
            items.extend(page.items);
            if number >= page.page_count {
                return Ok((items, shifted));
            }
        }
        Err(Trouble::Refused(format!("it lists over {} of a kind", PAGES * PAGE_SIZE)))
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
        // The URL library leaves characters such as `|` in a path, for which the API answers 400.
        let segments =
            path.iter().map(|segment| format!("/{}", utf8_percent_encode(segment, ESCAPED)));
        url.set_path(&format!(
            "{}/api{}",
            url.path().trim_end_matches('/'),
            segments.collect::<String>()
        ));
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        let is_linking = method != Method::GET
            && ["policies", "parameters"].map(Some).contains(&path.first().copied());
        let request = self.client.request(method, url);
        let request = if is_linking { request.timeout(LINKING_LIMIT) } else { request };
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
        return Trouble::Failing(NO_ANSWER.into());
    }
    let causes = std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
    Trouble::Closed(
        causes.last().map_or_else(|| "no answer".to_owned(), |cause| printable(&cause.to_string())),
    )
}
