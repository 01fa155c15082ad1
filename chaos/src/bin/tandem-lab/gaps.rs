//! What a failover costs a publisher, through the proxy and through a tuned HAProxy, in the same fault.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use lapin::options::{BasicGetOptions, BasicPublishOptions};
use lapin::{BasicProperties, Confirmation};
use serde_json::Value;
use tandem_lab::{
    Alarm, Lab, Layout, PASSWORD, PATIENCE, Process, Proxy, Queue, Release, Stand, USERNAME,
    connect,
};
use tandem_ledger::Ledger;
use tokio::time::{sleep, sleep_until, timeout};

use crate::bench::{Fault, millis, row};

const PACE: Duration = Duration::from_millis(5);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long publishers go on after the fault.
const AFTER: Duration = Duration::from_secs(3);
const HAPROXY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.tools/haproxy/usr/sbin/haproxy");

/// It checks the alarms endpoint every 200 ms, and gives a broker up after two failures.
async fn haproxy(stand: &Stand) -> anyhow::Result<(Process, String)> {
    let host = stand.lab.host();
    let address = format!("{}:21500", host.ip);
    let mut config = format!(
        r#"defaults
    mode tcp
    retries 0
    timeout connect 1s
    timeout client 1h
    timeout server 1h
listen amqp
    bind {address}
    option httpchk
    http-check send meth GET uri /api/health/checks/alarms ver HTTP/1.1 hdr Host mq hdr Authorization "Basic %[str({USERNAME}:{PASSWORD}),base64]"
    default-server check inter 200ms fall 2 rise 2 on-marked-down shutdown-sessions
"#
    );
    for (cluster, role) in [(&stand.a, ""), (&stand.b, "backup")] {
        let (broker, management) = (&cluster.brokers[0], cluster.brokers[0].management());
        let port = management.rsplit(':').next().unwrap_or_default();
        config += &format!("    server {} {} port {port} {role}\n", cluster.name, broker.name());
    }
    let mut command = host.command(HAPROXY);
    command.args(["-db", "-V", "-f", &stand.lab.write("haproxy.cfg", config)?]);
    let mut process = Process::spawn(command, &stand.lab.dir().join("haproxy.log"))?;
    process.prints("polling mechanism").await?;
    Ok((process, format!("amqp://{address}")))
}

/// One message in flight. On an error it connects again, and sends the same number.
struct Publisher {
    endpoint: String,
    queue: Queue,
    began: Instant,
    ledger: Ledger,
    number: u64,
    errors: u64,
}

impl Publisher {
    async fn run(&mut self) -> anyhow::Result<()> {
        loop {
            let Err(_) = self.connected().await;
            self.errors += 1;
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn connected(&mut self) -> anyhow::Result<std::convert::Infallible> {
        let (_connection, channel) = connect(&self.endpoint, &self.queue.name, "classic").await?;
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        loop {
            let (due, body) = (Instant::now() + PACE, self.number.to_string());
            let persistent = BasicProperties::default().with_delivery_mode(2);
            let sent = channel.basic_publish(
                "".into(),
                self.queue.name.as_str().into(),
                options,
                body.as_bytes(),
                persistent,
            );
            ensure!(matches!(sent.await?.await?, Confirmation::Ack(None)), "it was not taken");
            self.ledger.confirm(self.number, "", self.began.elapsed());
            self.number += 1;
            sleep_until(due.into()).await;
        }
    }

    /// Empties its queue on both clusters, into the ledger.
    async fn audit(&mut self, stand: &Stand) -> anyhow::Result<()> {
        for cluster in [&stand.a, &stand.b] {
            let (_connection, channel) =
                connect(&cluster.brokers[0].amqp(), &self.queue.name, "classic").await?;
            while let Some(got) = channel
                .basic_get(self.queue.name.as_str().into(), BasicGetOptions { no_ack: true })
                .await?
            {
                self.ledger.deliver(std::str::from_utf8(&got.data)?.parse()?);
            }
        }
        Ok(())
    }
}

/// For each endpoint: the longest gap in ms, the errors, and the messages lost.
async fn round(
    stand: &mut Stand,
    endpoints: &[String; 3],
    fault: Fault,
) -> anyhow::Result<Vec<[f64; 3]>> {
    let began = Instant::now();
    let mut publishers = endpoints.clone().map(|endpoint| Publisher {
        endpoint,
        queue: Queue::new("classic"),
        began,
        ledger: Ledger::default(),
        number: 0,
        errors: 0,
    });
    let broker = &mut stand.a.brokers[0];
    let inject = async {
        // Faults fall at any point between two checks.
        sleep(Duration::from_millis(rand::random_range(2_000..2_200))).await;
        match fault {
            Fault::Alarm => _ = broker.raise(Alarm::Memory).await?,
            Fault::Kill => broker.process()?.kill(),
            Fault::Freeze => broker.process()?.freeze(),
        }
        sleep(AFTER).await;
        anyhow::Ok(began.elapsed())
    };
    let end = tokio::select! {
        end = inject => end?,
        failed = try_join_all(publishers.iter_mut().map(Publisher::run)) => return failed.map(|_| Vec::new()),
    };
    match fault {
        Fault::Alarm => broker.clear(Alarm::Memory).await?,
        Fault::Kill => broker.start().await?,
        Fault::Freeze => broker.process()?.thaw(),
    }
    stand.plane.sees("a", "healthy").await?;
    stand.ready().await?;
    stand.plane.ok(&["switch", "main", "--auto"]).await?;
    stand.settled().await?;
    let mut results = Vec::new();
    for publisher in &mut publishers {
        timeout(PATIENCE, publisher.audit(stand)).await??;
        let counts = publisher.ledger.counts(end, &[]);
        ensure!(counts.confirmed > 0, "nothing was confirmed through {}", publisher.endpoint);
        results.push([millis(counts.longest_gap), publisher.errors as f64, counts.lost as f64]);
    }
    Ok(results)
}

pub(crate) async fn run(lab: Lab, release: Release, rounds: u8) -> anyhow::Result<Vec<Value>> {
    let mut stand = Stand::start(lab, Layout::RECOMMENDED, release, [1, 1]).await?;
    stand.apply("").await?;
    let start = async |flags: &[&str]| {
        Proxy::start(&stand.lab, &stand.plane, stand.lab.host(), "dc1", flags).await
    };
    // Two of HAProxy's checks.
    let (usual, tuned) = (start(&[]).await?, start(&["--confirm-timeout", "400ms"]).await?);
    let (_haproxy, peer) = haproxy(&stand).await?;
    let endpoints = [peer, usual.amqp(), tuned.amqp()];

    let mut rows = Vec::new();
    for (name, fault) in
        [("Alarm", Fault::Alarm), ("Broker killed", Fault::Kill), ("Broker frozen", Fault::Freeze)]
    {
        let mut all = Vec::new();
        for _ in 0..rounds {
            all.push(round(&mut stand, &endpoints, fault).await?);
        }
        let samples = |who: usize, what: usize| -> Vec<f64> {
            all.iter().map(|round| round[who][what]).collect()
        };
        let total = |who: usize, what: usize| vec![samples(who, what).iter().sum::<f64>()];
        let peer = row(&format!("{name}: gap through HAProxy"), "ms", None, samples(0, 0));
        let theirs = peer["tandem"].as_f64().context("a row has no median")?;
        let is_frozen = matches!(fault, Fault::Freeze);
        let goal = if is_frozen { 1_500.0 } else { (theirs / 3.0).floor() };
        rows.extend([
            peer,
            row(&format!("{name}: gap through the proxy"), "ms", Some(goal), samples(1, 0)),
        ]);
        if is_frozen {
            rows.push(row(
                &format!("{name}: the same, tuned alike"),
                "ms",
                Some(theirs.floor()),
                samples(2, 0),
            ));
        }
        rows.push(row(&format!("{name}: all errors through HAProxy"), "errors", None, total(0, 1)));
        rows.push(row(
            &format!("{name}: all errors through the proxy"),
            "errors",
            Some(0.0),
            total(1, 1),
        ));
        rows.push(row(
            &format!("{name}: all lost through the proxy"),
            "msgs",
            Some(0.0),
            total(1, 2),
        ));
    }
    Ok(rows)
}
