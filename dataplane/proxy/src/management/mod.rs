//! Serves RabbitMQ's management API for all the clusters of the proxy's routes, with the caller's own login.
//! `tandem_edge::management` decides where each request goes, and merges the answers.

mod clusters;
mod reads;
mod writes;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use clusters::{Cluster, Clusters};
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tandem_edge::management::{Handling, Parameters, handling, vhost_in};
use tandem_edge::{Account, Charge};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::Proxy;

const MAX_CONNECTIONS: usize = 1_024;
/// The most requests that are served at once, and how long another waits for its turn.
const MAX_REQUESTS: usize = 16;
const TURN_LIMIT: Duration = Duration::from_secs(5);
/// The largest body of a request, which is above a broker's own limit.
const REQUEST_BYTES: usize = 32 << 20;
/// The longest path and query of a request, as on a broker.
const TARGET_BYTES: usize = 8_000;
/// How long a connection is kept open. It then gets time for one more answer, so a caller that does not read is dropped.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(120);
/// How long a caller may be idle, or take over the headers or the body.
const CALLER_LIMIT: Duration = Duration::from_secs(30);
/// How long the clusters get for all the calls that one request needs.
const REQUEST_LIMIT: Duration = Duration::from_secs(60);
/// The header that names the clusters that an answer leaves out.
const PARTIAL: &str = "x-tandem-partial";

/// One answer of a cluster, or one for the caller.
#[derive(Clone)]
struct Answer {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

impl Answer {
    fn json(status: StatusCode, body: &Value) -> Self {
        let headers = [(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))];
        Self { status, headers: headers.into_iter().collect(), body: body.to_string().into() }
    }

    /// Returns an error in the form that a broker gives it.
    fn error(status: StatusCode, reason: &str) -> Self {
        let error = match status {
            StatusCode::NOT_FOUND => "Object Not Found".to_owned(),
            _ => status.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_"),
        };
        Self::json(status, &json!({ "error": error, "reason": reason }))
    }

    fn out_of_memory() -> Self {
        let reason = "this proxy's memory limit leaves no room for the request or its answer";
        Self::error(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    fn value(&self) -> Result<Value, Self> {
        serde_json::from_slice(&self.body)
            .map_err(|_| Self::error(StatusCode::BAD_GATEWAY, "a cluster's answer is not JSON"))
    }

    /// Returns the error to give if no cluster has succeeded. That one lacks the object says least.
    fn first_error(errors: impl IntoIterator<Item = Self>) -> Self {
        let first = errors.into_iter().min_by_key(|it| it.status == StatusCode::NOT_FOUND);
        first.unwrap_or_else(|| Self::error(StatusCode::SERVICE_UNAVAILABLE, "no cluster answers"))
    }
}

/// One request of a caller, while it is served.
struct Call<'a> {
    client: &'a reqwest::Client,
    clusters: &'a Clusters,
    method: Method,
    /// The path from `/api`, as the caller has escaped it.
    path: &'a str,
    parameters: Parameters,
    headers: HeaderMap,
    body: Bytes,
    /// The clusters that the answer leaves out.
    left_out: Mutex<Vec<&'a Cluster>>,
    memory: Account,
    /// The memory for the clusters' answers. `None` once there was not enough.
    charges: Mutex<Option<Vec<Charge>>>,
}

pub(crate) struct Management {
    proxy: Arc<Proxy>,
    client: reqwest::Client,
    turns: Semaphore,
}

impl Management {
    pub(crate) fn new(proxy: Arc<Proxy>) -> anyhow::Result<Arc<Self>> {
        let client = clusters::client(proxy.edge.broker_tls())?;
        Ok(Arc::new(Self { proxy, client, turns: Semaphore::new(MAX_REQUESTS) }))
    }

    pub(crate) async fn serve(self: Arc<Self>, listener: TcpListener) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let (socket, peer) = crate::accept(&listener).await;
            let Ok(permit) = Arc::clone(&room).try_acquire_owned() else { continue };
            let this = Arc::clone(&self);
            tokio::spawn(async move {
                socket.set_nodelay(true).ok()?;
                let socket =
                    tandem_relay::LimitedSocket::new(socket, &this.proxy.edge.memory).ok()?;
                let (stream, _) = this.proxy.acceptor.accept(socket, peer).await?;
                let service = hyper::service::service_fn(|request| this.respond(request));
                let mut builder = http1::Builder::new();
                builder.timer(TokioTimer::new()).header_read_timeout(CALLER_LIMIT);
                let mut served =
                    std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
                if timeout(CONNECTION_LIFETIME, served.as_mut()).await.is_err() {
                    served.as_mut().graceful_shutdown();
                    timeout(CONNECTION_LIFETIME, served).await.ok()?.ok()?;
                }
                Some(permit)
            });
        }
    }

    async fn respond(&self, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let (Ok(answer) | Err(answer)) = self.admit(request).await;
        let status = answer.status.as_str().to_owned();
        metrics::counter!("tandem_proxy_management_requests_total", "status" => status)
            .increment(1);
        let mut response = Response::new(Body::from(answer.body));
        (*response.status_mut(), *response.headers_mut()) = (answer.status, answer.headers);
        Ok(response)
    }

    /// Applies the limits to `request`, and answers it.
    async fn admit(&self, request: Request<Incoming>) -> Result<Answer, Answer> {
        if request.uri().path_and_query().is_some_and(|it| it.as_str().len() > TARGET_BYTES) {
            return Err(Answer::error(
                StatusCode::URI_TOO_LONG,
                "a path and its query may be at most 8,000 bytes",
            ));
        }
        let busy = |_| {
            Answer::error(StatusCode::SERVICE_UNAVAILABLE, "this proxy is at its limit of requests")
        };
        let _turn = timeout(TURN_LIMIT, self.turns.acquire()).await.map_err(busy)?;
        let (parts, body) = request.into_parts();
        let size = body.size_hint().upper().unwrap_or(u64::MAX).min(REQUEST_BYTES as u64) as usize;
        let memory = self.proxy.edge.memory.management.account();
        let _charge = memory.charge_urgently(size).map_err(|_| Answer::out_of_memory())?;
        let body =
            timeout(CALLER_LIMIT, axum::body::to_bytes(Body::new(body), REQUEST_BYTES)).await;
        let body = body.map_err(|_| {
            Answer::error(StatusCode::REQUEST_TIMEOUT, "the request took too long to send")
        })?;
        let body = body.map_err(|_| {
            Answer::error(StatusCode::PAYLOAD_TOO_LARGE, "a request may be at most 32 MiB")
        })?;
        let late =
            |_| Answer::error(StatusCode::GATEWAY_TIMEOUT, "the clusters did not answer in time");
        timeout(REQUEST_LIMIT, self.answer(parts, body, memory)).await.map_err(late)?
    }

    async fn answer(
        &self,
        Parts { method, uri, mut headers, .. }: Parts,
        body: Bytes,
        memory: Account,
    ) -> Result<Answer, Answer> {
        let unserved = |reason| Answer::error(StatusCode::NOT_IMPLEMENTED, reason);
        let path = uri
            .path()
            .strip_prefix("/api/")
            .ok_or_else(|| unserved("Tandem's proxy serves only /api"))?;
        let segments: Vec<_> = path
            .trim_end_matches('/')
            .split('/')
            .map(|it| percent_decode_str(it).decode_utf8_lossy())
            .collect();
        let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
        // A URL would take these for a relative path, and so lead elsewhere than was decided.
        if path.contains('\\') || segments.iter().any(|it| [".", ".."].contains(it)) {
            return Err(Answer::error(
                StatusCode::BAD_REQUEST,
                "that name cannot be used in a URL",
            ));
        }
        let clusters = Clusters::of(self.proxy.routes.served(), vhost_in(&segments));
        let passed_on = [
            header::AUTHORIZATION,
            header::CONTENT_TYPE,
            header::HeaderName::from_static("x-reason"),
        ];
        let call = Call {
            client: &self.client,
            clusters: &clusters,
            path: uri.path(),
            parameters: url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
            headers: passed_on
                .into_iter()
                .filter_map(|name| Some((name.clone(), headers.remove(name)?)))
                .collect(),
            body,
            left_out: Mutex::default(),
            memory,
            charges: Mutex::new(Some(Vec::new())),
            method,
        };
        let (Ok(mut answer) | Err(mut answer)) =
            match handling(call.method.as_str(), &segments, clusters.is_routed) {
                Handling::Read(resource) => call.read(resource).await,
                Handling::ReadOne => Ok(call.read_one().await),
                Handling::WriteOne => Ok(call.write_one(&segments).await),
                Handling::WriteAll => call.write_all(&segments).await,
                Handling::Publish => call.publish().await,
                Handling::GetMessages => call.get_messages().await,
                Handling::Hide => Err(Answer::error(StatusCode::NOT_FOUND, "Not Found")),
                Handling::Refuse(reason) => Err(unserved(reason)),
            };
        if call.charges.lock().is_none() {
            return Err(Answer::out_of_memory());
        }
        // The caller may be slow to read it.
        answer.body = call.memory.charge_anyway(answer.body.len()).cover(answer.body.into());
        let left_out: std::collections::BTreeSet<&str> =
            call.left_out.lock().iter().map(|it| &*it.name).collect();
        if let Ok(names) = HeaderValue::try_from(Vec::from_iter(left_out).join(", "))
            && !names.is_empty()
        {
            answer.headers.insert(PARTIAL, names);
        }
        Ok(answer)
    }
}
