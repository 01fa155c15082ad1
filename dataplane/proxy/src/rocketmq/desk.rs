//! What all RocketMQ clients of a proxy share: the directions, and the topics' routes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, select_ok};
use parking_lot::Mutex;
use tandem_client::{Client, Directions, Error, Lease, RouteWatch};
use tandem_edge::rocketmq::{Atlas, Broker, Cluster, Routes};
use tandem_proto::v1::{BrokerState, ClusterKind, Health, Target};
use tandem_remoting::code::{self, reply};
use tandem_remoting::{Command, Line, Queues, read_route};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

/// Well within the 3 s that a client waits.
const LOOKUP_LIMIT: Duration = Duration::from_secs(1);
/// The topics whose routes are remembered.
const TOPICS: usize = 100_000;
/// How long a server that has failed is tried last.
const DOUBT: Duration = Duration::from_secs(2);

/// The directions in force.
#[derive(Default)]
pub(super) struct View {
    pub(super) atlas: Atlas,
    /// Set for a single-active pair.
    pub(super) lease: Option<Arc<Lease>>,
    /// The last reset that has been ordered.
    pub(super) reset: u64,
}

/// One topic's routes, and when they were asked for. It is locked while they are.
type Known = tokio::sync::Mutex<(Option<Instant>, Arc<Routes>)>;

pub(crate) struct Desk {
    pub(super) route: String,
    pub(super) advertise: Option<String>,
    pub(super) patience: Duration,
    pub(super) watch: RouteWatch,
    client: Client,
    view: watch::Receiver<Option<Arc<View>>>,
    topics: Mutex<BTreeMap<String, Arc<Known>>>,
    doubted: Mutex<BTreeMap<String, Instant>>,
    _task: AbortOnDropHandle<()>,
}

fn atlas(directions: &Directions) -> Atlas {
    let mut atlas = Atlas { only_topic: directions.rocketmq_topic.clone(), ..Atlas::default() };
    let targets = || directions.publish.iter().chain(&directions.fallback);
    for cluster in &directions.clusters {
        let is_up = cluster.health() != Health::Down;
        atlas.clusters.insert(
            cluster.name.clone(),
            Cluster { name_servers: cluster.name_servers.clone(), is_up },
        );
        for (view, more) in
            cluster.brokers.iter().filter_map(|view| Some((view, view.rocketmq.as_ref()?)))
        {
            let lists = |target: &Target| {
                target.cluster == cluster.name && target.brokers.contains(&view.name)
            };
            let is_away = matches!(view.state(), BrokerState::Stopped | BrokerState::Silent);
            let broker = Broker {
                cluster: cluster.name.clone(),
                name: view.name.clone(),
                master: view.endpoint.clone(),
                reader: more.slaves.first().filter(|_| is_away).unwrap_or(&view.endpoint).clone(),
                rank: targets().position(lists),
                is_allowed: targets().any(|target| target.cluster == cluster.name),
                is_readable: directions.consume.iter().any(lists),
                is_retired: more.stage == "retired",
                successor: more.successor.clone(),
                ordered: more.ordered_topics.clone(),
            };
            atlas.brokers.insert(more.alias.clone(), broker);
        }
    }
    atlas
}

async fn follow(client: Client, mut route: RouteWatch, view: watch::Sender<Option<Arc<View>>>) {
    let (mut follower, mut lease, mut reset) = (route.follower(), None, 0);
    loop {
        tokio::select! {
            next = route.next() => if next == Err(Error::Closed) { return },
            order = follower.reset_ordered() => reset = order,
        }
        let current = route.current();
        let directions =
            current.as_ref().filter(|directions| directions.kind() == ClusterKind::Rocketmq);
        if current.is_some() && directions.is_none() {
            tracing::error!("this proxy's route is not on RocketMQ");
        }
        let leased = directions.and_then(|directions| {
            directions.publish.iter().chain(&directions.consume).find(|target| target.leased)
        });
        lease = leased.map(|target| lease.unwrap_or_else(|| Arc::new(client.lease(&target.pair))));
        view.send_replace(directions.map(|directions| {
            Arc::new(View { atlas: atlas(directions), lease: lease.clone(), reset })
        }));
        directions.into_iter().for_each(|directions| follower.applied(directions));
        follower.reset_done(reset);
    }
}

/// `None` if no name server knows the topic. One that has just started may not.
async fn look_up(cluster: &Cluster, topic: &str) -> Result<Option<BTreeMap<String, Queues>>, ()> {
    let is_denied = &Mutex::new(false);
    let ask = async |address: &String| {
        let request = Command::request(code::ROUTE).with("topic", topic);
        let answer =
            Line::open(address, drop).await.map_err(drop)?.call(request).await.map_err(drop)?;
        *is_denied.lock() |= answer.code == reply::NO_TOPIC;
        read_route(&answer.body).map_err(drop)
    };
    let asked: Vec<_> = cluster.name_servers.iter().map(|address| Box::pin(ask(address))).collect();
    if asked.is_empty() || !cluster.is_up {
        return Err(());
    }
    match timeout(LOOKUP_LIMIT, select_ok(asked)).await {
        Ok(Ok((route, _))) => Ok(Some(route)),
        _ => is_denied.lock().then_some(None).ok_or(()),
    }
}

impl Desk {
    pub(crate) fn new(
        client: Client,
        route: &str,
        advertise: Option<String>,
        patience: Duration,
    ) -> Self {
        let (watch, (sender, view)) = (client.watch(route), watch::channel(None));
        let task =
            AbortOnDropHandle::new(tokio::spawn(follow(client.clone(), watch.clone(), sender)));
        Self {
            route: route.to_owned(),
            advertise,
            patience,
            watch,
            client,
            view,
            topics: Mutex::default(),
            doubted: Mutex::default(),
            _task: task,
        }
    }

    /// It waits a moment for the first directions.
    pub(super) async fn view(&self) -> Option<Arc<View>> {
        let mut view = self.view.clone();
        timeout(LOOKUP_LIMIT * 2, view.wait_for(Option::is_some)).await.ok()?.ok()?.clone()
    }

    /// The topic's routes, asked for anew if they are older than `fresh`. A cluster whose name servers
    /// do not answer keeps its last.
    pub(super) async fn routes(&self, atlas: &Atlas, topic: &str, fresh: Duration) -> Arc<Routes> {
        let known = {
            let mut topics = self.topics.lock();
            if topics.len() >= TOPICS {
                topics.pop_first();
            }
            Arc::clone(topics.entry(topic.chars().take(512).collect()).or_default())
        };
        let mut known = known.lock().await;
        if known.0.is_none_or(|asked| asked.elapsed() >= fresh) {
            let found =
                join_all(atlas.clusters.values().map(|cluster| look_up(cluster, topic))).await;
            let mut routes = Routes::clone(&known.1);
            routes.extend(
                atlas.clusters.keys().zip(found).filter_map(|(name, found)| {
                    Some((name.clone(), found.ok()?.unwrap_or_default()))
                }),
            );
            *known = (Some(Instant::now()), Arc::new(routes));
        }
        Arc::clone(&known.1)
    }

    /// What clients call that broker.
    pub(super) fn alias(&self, cluster: &str, name: &str) -> String {
        let view = self.view.borrow();
        let mut all = view.iter().flat_map(|view| &view.atlas.brokers);
        all.find(|(_, broker)| broker.cluster == cluster && broker.name == name)
            .map_or(name, |(alias, _)| alias)
            .to_owned()
    }

    /// That server of `broker` has failed this proxy.
    pub(super) fn doubt(&self, broker: &Broker, address: &str, cause: &str) {
        let mut doubted = self.doubted.lock();
        doubted.retain(|_, since| since.elapsed() < DOUBT);
        doubted.insert(address.to_owned(), Instant::now());
        self.client.report_trouble(&broker.cluster, &format!("{}: {cause}", broker.name));
    }

    pub(super) fn doubts(&self, address: &str) -> bool {
        self.doubted.lock().get(address).is_some_and(|since| since.elapsed() < DOUBT)
    }
}
