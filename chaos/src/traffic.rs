//! An application that follows the directions: numbered messages in, and a ledger of what comes out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use futures::StreamExt;
use lapin::options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection};
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use tandem_client::{Client, Context, RouteWatch, Target};
use tandem_ledger::{Counts, Ledger};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{PASSWORD, USERNAME, eventually};

/// The pause between a confirm and the next message.
const PACE: Duration = Duration::from_millis(5);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const CONNECT_LIMIT: Duration = Duration::from_secs(10);

/// Connects to `endpoint`, and declares a durable queue of the `kind` "quorum" or "classic".
pub async fn connect(
    endpoint: &str,
    queue: &str,
    kind: &str,
) -> anyhow::Result<(Connection, Channel)> {
    let open = async {
        let url = endpoint.replacen("://", &format!("://{USERNAME}:{PASSWORD}@"), 1);
        let connection = Connection::connect(&format!("{url}/%2f"), Default::default()).await?;
        let channel = connection.create_channel().await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
        channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments).await?;
        channel.confirm_select(Default::default()).await?;
        anyhow::Ok((connection, channel))
    };
    timeout(CONNECT_LIMIT, open).await?
}

/// An application's queue.
pub struct Queue {
    /// Its name.
    pub name: String,
    pub(crate) kind: &'static str,
}

impl Queue {
    /// Returns a queue with a random name, of the `kind` "quorum" or "classic". It is not declared yet.
    pub fn new(kind: &'static str) -> Self {
        Self { name: format!("orders.{}", rand::random::<u32>()), kind }
    }
}

struct Shared {
    client: Client,
    queue: Queue,
    began: Instant,
    ledger: Mutex<Ledger>,
    consuming: watch::Sender<bool>,
}

/// One site's publisher and consumers, on the route `orders`. They connect straight to the brokers that the
/// directions name, so the ledger knows which cluster confirmed each message.
pub struct Traffic {
    shared: Arc<Shared>,
    publisher: AbortOnDropHandle<()>,
    _consumers: AbortOnDropHandle<()>,
}

impl Traffic {
    /// Starts to publish and consume, and waits for the first confirm.
    pub async fn start(context: Context, site: &str) -> anyhow::Result<Self> {
        Self::start_on(&Handle::current(), context, site, Queue::new("quorum")).await
    }

    /// Like [`Self::start`], on a host's runtime and with a given queue.
    pub async fn start_on(
        runtime: &Handle,
        context: Context,
        site: &str,
        queue: Queue,
    ) -> anyhow::Result<Self> {
        let entered = runtime.enter();
        let client = Client::builder(context, site).report_as(format!("lab-{site}")).start()?;
        let (began, consuming) = (Instant::now(), watch::Sender::new(true));
        let shared = Arc::new(Shared { client, queue, began, ledger: Mutex::default(), consuming });
        let publisher = AbortOnDropHandle::new(tokio::spawn(publish(Arc::clone(&shared))));
        let consumers = AbortOnDropHandle::new(tokio::spawn(consume_all(Arc::clone(&shared))));
        drop(entered);
        let traffic = Self { shared, publisher, _consumers: consumers };
        traffic.until("a message is confirmed", |ledger| ledger.last_cluster().is_some()).await?;
        Ok(traffic)
    }

    /// Pauses or resumes the consumers.
    pub fn set_consuming(&self, consuming: bool) {
        self.shared.consuming.send_replace(consuming);
    }

    /// How many confirmed messages wait on `cluster`.
    pub fn waiting_on(&self, cluster: &str) -> u64 {
        self.shared.ledger.lock().waiting_on(cluster)
    }

    /// Waits until the ledger is as wanted.
    pub async fn until(&self, what: &str, wanted: impl Fn(&Ledger) -> bool) -> anyhow::Result<()> {
        eventually(what, async || {
            ensure!(wanted(&self.shared.ledger.lock()), "the ledger shows {:?}", self.counts());
            Ok(())
        })
        .await
    }

    /// Waits until `cluster` has confirmed 20 more messages.
    pub async fn wait_for_confirms_from(&self, cluster: &str) -> anyhow::Result<()> {
        let before = self.confirmed_by(cluster);
        let flows = |ledger: &Ledger| {
            ledger.counts(Duration::ZERO, &[]).by_cluster.get(cluster) >= Some(&(before + 20))
        };
        self.until(&format!("{cluster} confirms messages"), flows).await
    }

    /// How many messages `cluster` has confirmed.
    pub fn confirmed_by(&self, cluster: &str) -> u64 {
        self.counts().by_cluster.get(cluster).copied().unwrap_or_default()
    }

    /// When each message was confirmed, and by which cluster.
    pub fn confirms(&self) -> Vec<(Instant, String)> {
        let ledger = self.shared.ledger.lock();
        ledger
            .confirms()
            .map(|(at, cluster)| (self.shared.began + at, cluster.to_owned()))
            .collect()
    }

    /// Returns this application's lease on the pair `main`.
    pub fn lease(&self) -> tandem_client::Lease {
        self.shared.client.lease("main")
    }

    /// Returns a watch of the directions that this application follows.
    pub fn directions(&self) -> RouteWatch {
        self.shared.client.watch("orders")
    }

    fn counts(&self) -> Counts {
        self.shared.ledger.lock().counts(self.shared.began.elapsed(), &[])
    }

    /// Stops publishing, lets the consumers finish, and returns the counts.
    pub async fn finish(mut self) -> Counts {
        self.publisher.abort();
        // Until it has ended it may record one more confirm.
        let _ = (&mut self.publisher).await;
        let end = self.shared.began.elapsed();
        // If they never finish, the counts say what is missing.
        let _ = self.until("all is consumed", |ledger| ledger.counts(end, &[]).lost == 0).await;
        self.shared.ledger.lock().counts(end, &[])
    }
}

fn any_endpoint(target: &Target) -> anyhow::Result<String> {
    target.endpoints.choose(&mut rand::rng()).cloned().context("the directions have no endpoint")
}

/// Resolves when `endpoint` is no longer among those that `pick` takes from the directions.
async fn withdrawn(
    route: &mut RouteWatch,
    endpoint: &String,
    pick: fn(&tandem_client::Directions) -> &[Target],
) {
    while route.current().is_some_and(|directions| {
        pick(&directions).iter().any(|target| target.endpoints.contains(endpoint))
    }) {
        let _ = route.next().await;
    }
}

/// One message is in flight at a time, and is sent again until some broker confirms it.
async fn publish(shared: Arc<Shared>) {
    let mut route = shared.client.watch("orders");
    let mut number = 0;
    loop {
        let target = route.current().and_then(|directions| directions.publish.first().cloned());
        let Some((endpoint, target)) =
            target.and_then(|target| Some((any_endpoint(&target).ok()?, target)))
        else {
            let _ = route.next().await;
            continue;
        };
        let counter = route.clone();
        tokio::select! {
            () = withdrawn(&mut route, &endpoint, |directions| &directions.publish) => {}
            Err(error) = publish_to(&shared, &counter, &target, &endpoint, &mut number) => {
                shared.client.report_trouble(&target.cluster, &error.to_string());
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

async fn publish_to(
    shared: &Shared,
    route: &RouteWatch,
    target: &Target,
    endpoint: &str,
    number: &mut u64,
) -> anyhow::Result<()> {
    let (_connection, channel) = connect(endpoint, &shared.queue.name, shared.queue.kind).await?;
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    let (cluster, lease) =
        (target.cluster.as_str(), target.leased.then(|| shared.client.lease(&target.pair)));
    let permitted = || lease.as_ref().is_none_or(|lease| lease.permits(cluster));
    loop {
        while !permitted() {
            sleep(PACE).await;
        }
        let (body, persistent) =
            (number.to_string(), BasicProperties::default().with_delivery_mode(2));
        let confirm = channel
            .basic_publish(
                "".into(),
                shared.queue.name.as_str().into(),
                options,
                body.as_bytes(),
                persistent,
            )
            .await?
            .await?;
        ensure!(
            matches!(confirm, lapin::Confirmation::Ack(None)),
            "the broker did not take the message"
        );
        if !permitted() {
            continue;
        }
        shared.ledger.lock().confirm(*number, cluster, shared.began.elapsed());
        route.count_published(1);
        *number += 1;
        sleep(PACE).await;
    }
}

/// Keeps a consumer on each cluster that the directions name.
async fn consume_all(shared: Arc<Shared>) {
    let mut route = shared.client.watch("orders");
    let mut consumers = BTreeMap::new();
    loop {
        let Ok(directions) = route.next().await else { continue };
        consumers.retain(|cluster, _| {
            directions.consume.iter().any(|target| target.cluster == *cluster)
        });
        for Target { cluster, .. } in &directions.consume {
            let consumer = || {
                AbortOnDropHandle::new(tokio::spawn(consume(Arc::clone(&shared), cluster.clone())))
            };
            consumers.entry(cluster.clone()).or_insert_with(consumer);
        }
    }
}

async fn consume(shared: Arc<Shared>, cluster: String) {
    let mut route = shared.client.watch("orders");
    loop {
        let target = route.current().and_then(|directions| {
            directions.consume.iter().find(|target| target.cluster == cluster).cloned()
        });
        if let Some(endpoint) = target.and_then(|target| any_endpoint(&target).ok()) {
            let counter = route.clone();
            tokio::select! {
                () = withdrawn(&mut route, &endpoint, |directions| &directions.consume) => {}
                _ = consume_from(&shared, &counter, &endpoint) => {}
            }
        }
        sleep(RETRY_PAUSE * 5).await;
    }
}

/// Consumes on a connection of its own, since during an alarm a broker stops reading a connection that
/// publishes.
async fn consume_from(shared: &Shared, route: &RouteWatch, endpoint: &str) -> anyhow::Result<()> {
    let (_connection, channel) = connect(endpoint, &shared.queue.name, shared.queue.kind).await?;
    channel.basic_qos(20, Default::default()).await?;
    let mut deliveries = channel
        .basic_consume(
            shared.queue.name.as_str().into(),
            "".into(),
            Default::default(),
            Default::default(),
        )
        .await?;
    while let Some(delivery) = deliveries.next().await.transpose()? {
        shared.consuming.subscribe().wait_for(|consuming| *consuming).await?;
        shared.ledger.lock().deliver(std::str::from_utf8(&delivery.data)?.parse()?);
        route.count_consumed(1);
        delivery.ack(BasicAckOptions::default()).await?;
    }
    Ok(())
}
