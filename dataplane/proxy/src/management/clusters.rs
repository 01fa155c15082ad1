//! Finds the clusters that a management request is for, and calls their APIs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{Method, header};
use rustls::ClientConfig;
use tandem_client::Directions;
use tandem_edge::management::Parameters;
use tandem_proto::v1::{BrokerState, ClusterView, Health, Target};
use url::Url;

use super::{Answer, Call};

const CONNECT_LIMIT: Duration = Duration::from_secs(2);
/// A broker closes an idle connection after 5 s, which a request could cross.
const IDLE_LIMIT: Duration = Duration::from_secs(2);
/// The largest answer of a cluster. It holds about 100,000 queues.
const ANSWER_BYTES: usize = 256 << 20;
/// How many times its size an answer takes in memory while it is parsed and merged.
const PARSED_FACTOR: usize = 8;

pub(super) fn client(tls: &ClientConfig) -> reqwest::Result<reqwest::Client> {
    // Allow no proxy and no redirect, since either could send the caller's password elsewhere.
    reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_backend_preconfigured(tls.clone())
        .connect_timeout(CONNECT_LIMIT)
        .pool_idle_timeout(IDLE_LIMIT)
        .build()
}

pub(super) struct Cluster {
    pub(super) name: String,
    pub(super) pair: String,
    pub(super) makes_quorum_queues: bool,
    /// The management URLs of its brokers, best first. It has none while it is known to be down.
    urls: Vec<String>,
}

/// The clusters that one request is for.
pub(super) struct Clusters {
    /// In the order in which they are written to. Every proxy has the same order, so that two writes do not conflict.
    pub(super) all: Vec<Cluster>,
    /// Whether the request names the vhost of a route.
    pub(super) is_routed: bool,
    pub(super) links_exchanges: bool,
    /// Where that route's publishers go.
    pub(super) publish: Option<Target>,
}

impl Cluster {
    fn new(view: &ClusterView, is_current: bool) -> Self {
        let is_down = is_current && view.health() == Health::Down;
        let mut brokers: Vec<_> = view.brokers.iter().filter(|_| !is_down).collect();
        brokers.sort_by_key(|it| {
            !matches!(it.state(), BrokerState::Confirming | BrokerState::Blocked)
        });
        let urls = brokers.into_iter().map(|broker| broker.management.clone()).collect();
        Self {
            name: view.name.clone(),
            pair: view.pair.clone(),
            makes_quorum_queues: view.quorum_queues,
            urls,
        }
    }
}

impl Clusters {
    /// Returns the clusters of the `routes` in `vhost` or, if none is in it, of them all.
    pub(super) fn of(mut routes: Vec<Arc<Directions>>, vhost: Option<&str>) -> Self {
        let is_routed = routes.iter().any(|it| Some(it.vhost.as_str()) == vhost);
        routes.retain(|it| !is_routed || Some(it.vhost.as_str()) == vhost);
        let views = routes.iter().flat_map(|route| {
            route.clusters.iter().map(|view| (&view.name, (view, route.quorum || route.overlay)))
        });
        let mut views: Vec<_> = BTreeMap::from_iter(views).into_values().collect();
        views.sort_by_key(|(it, _)| {
            (it.unchecked, it.health() == Health::Partitioned, it.maintenance, it.quorum_queues)
        });
        let mut targets = routes.iter().filter(|_| is_routed).flat_map(|it| &it.publish);
        Self {
            all: views
                .into_iter()
                .map(|(view, is_current)| Cluster::new(view, is_current))
                .collect(),
            is_routed,
            links_exchanges: routes.iter().any(|it| !it.exchange_links.is_empty()),
            publish: targets.find(|target| target.weight > 0).cloned(),
        }
    }
}

impl<'a> Call<'a> {
    pub(super) fn leave_out(&self, cluster: &'a Cluster) {
        self.left_out.lock().push(cluster);
    }

    pub(super) async fn get(
        &self,
        cluster: &'a Cluster,
        path: &str,
        parameters: &Parameters,
    ) -> Option<Answer> {
        let request = |url| self.client.get(url).headers(self.headers.clone());
        self.send(cluster, path, parameters, request).await
    }

    /// Reads the request's own path with another login than the caller's.
    pub(super) async fn get_as(
        &self,
        cluster: &'a Cluster,
        user: &str,
        password: &str,
    ) -> Option<Answer> {
        let request = |url| self.client.get(url).basic_auth(user, Some(password));
        self.send(cluster, self.path, &Vec::new(), request).await
    }

    /// Passes the caller's request to `cluster`, with this `body`.
    pub(super) async fn pass_on(&self, cluster: &'a Cluster, body: Bytes) -> Option<Answer> {
        let request = |url| {
            let request = self.client.request(self.method.clone(), url);
            request.headers(self.headers.clone()).body(body.clone())
        };
        self.send(cluster, self.path, &self.parameters, request).await
    }

    /// Charges `bytes` of an answer. Returns `None` if there is no room.
    fn charge(&self, bytes: usize) -> Option<()> {
        let mut charges = self.charges.lock();
        let charge = match self.method {
            Method::GET => self.memory.charge_urgently(bytes * PARSED_FACTOR),
            // A write has happened by now, and the caller must hear so.
            _ => Ok(self.memory.charge_anyway(bytes)),
        };
        match charge {
            Ok(charge) => charges.as_mut()?.push(charge),
            Err(_) => *charges = None,
        }
        charges.as_ref().map(drop)
    }

    /// Returns the answer of the first of the cluster's brokers that can be reached. Without one, the cluster is left out.
    async fn send(
        &self,
        cluster: &'a Cluster,
        path: &str,
        parameters: &Parameters,
        request: impl Fn(Url) -> reqwest::RequestBuilder,
    ) -> Option<Answer> {
        for base in &cluster.urls {
            let Ok(mut url) = Url::parse(&format!("{}{path}", base.trim_end_matches('/'))) else {
                continue;
            };
            if !parameters.is_empty() {
                url.query_pairs_mut().extend_pairs(parameters);
            }
            match request(url).send().await {
                Ok(response) => match read(response, |bytes| self.charge(bytes)).await {
                    Some(answer) => return Some(answer),
                    None => break,
                },
                Err(error) if error.is_connect() => {}
                // The broker may have carried the request out.
                Err(_) => break,
            }
        }
        self.leave_out(cluster);
        None
    }
}

async fn read(
    mut response: reqwest::Response,
    charge: impl Fn(usize) -> Option<()>,
) -> Option<Answer> {
    let passed_on =
        [header::CONTENT_TYPE, header::WWW_AUTHENTICATE, header::LOCATION, header::ALLOW];
    let headers = passed_on
        .into_iter()
        .filter_map(|name| Some((name.clone(), response.headers().get(name)?.clone())));
    let (headers, mut body) = (headers.collect(), Vec::new());
    while let Some(chunk) = response.chunk().await.ok()? {
        charge(chunk.len())?;
        body.extend_from_slice(&chunk);
        if body.len() > ANSWER_BYTES {
            return None;
        }
    }
    Some(Answer { status: response.status(), headers, body: body.into() })
}
