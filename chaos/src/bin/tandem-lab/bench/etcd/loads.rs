//! The loads that are run against both Tandem and etcd.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{interval, sleep};

use crate::bench::grpc::{Call, GrpcConnection, Target};
use crate::bench::row::{millis, quantile};

/// How many connections the calls share.
const CONNECTIONS: usize = 4;
const IN_FLIGHT: usize = 64;
const WATCHER_CONNECTIONS: usize = 1_000;
const WATCHERS_PER_CONNECTION: usize = 10;

/// A function that returns the next call to make.
pub(super) type Calls = Arc<dyn Fn() -> Call + Send + Sync>;

async fn connections(target: &Target) -> anyhow::Result<Vec<GrpcConnection>> {
    futures::future::try_join_all((0..CONNECTIONS).map(|_| target.connect())).await
}

/// Keeps 64 calls in flight for `time`. Returns how many were answered, and the total time.
pub(super) async fn saturate(
    target: Target,
    calls: Calls,
    time: Duration,
) -> anyhow::Result<(f64, Duration)> {
    let (connections, began, mut callers) =
        (connections(&target).await?, Instant::now(), JoinSet::new());
    for connection in connections.iter().cycle().take(IN_FLIGHT) {
        let (connection, calls) = (connection.clone(), Arc::clone(&calls));
        callers.spawn(async move {
            let mut count = 0.0;
            while began.elapsed() < time {
                connection.call(&calls()).await?;
                count += 1.0;
            }
            anyhow::Ok(count)
        });
    }
    Ok((callers.join_all().await.into_iter().sum::<anyhow::Result<f64>>()?, began.elapsed()))
}

/// Makes `rate` calls a second, whether or not the answers keep up. Returns each call's latency in
/// milliseconds.
pub(super) async fn pace(
    target: Target,
    calls: Calls,
    rate: f64,
    time: Duration,
) -> anyhow::Result<Vec<f64>> {
    let (connections, began, mut callers) =
        (connections(&target).await?, Instant::now(), JoinSet::new());
    let (mut ticks, mut times) = (interval(Duration::from_millis(1)), Vec::new());
    while began.elapsed() < time {
        ticks.tick().await;
        for number in times.len() + callers.len()..(began.elapsed().as_secs_f64() * rate) as usize {
            let (connection, call, asked) =
                (connections[number % CONNECTIONS].clone(), calls(), Instant::now());
            callers.spawn(
                async move { connection.call(&call).await.map(|_| millis(asked.elapsed())) },
            );
        }
        while let Some(time) = callers.try_join_next() {
            times.push(time??);
        }
    }
    callers.join_all().await.into_iter().chain(times.into_iter().map(Ok)).collect()
}

/// Proposes a change every 10 ms from now on, and returns the time until one is committed.
pub(super) async fn first_commit(
    connection: GrpcConnection,
    changes: Calls,
    since: Instant,
) -> anyhow::Result<Duration> {
    let (mut ticks, mut callers) = (interval(Duration::from_millis(10)), JoinSet::new());
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                let (connection, call) = (connection.clone(), changes());
                callers.spawn(async move { connection.call(&call).await });
            }
            Some(answer) = callers.join_next() => if answer?.is_ok() { return Ok(since.elapsed()) },
        }
    }
}

/// How a server is watched.
#[derive(Clone)]
pub(super) struct Watch {
    pub(super) call: Call,
    /// Whether a connection's watchers share a stream, as those of etcd's own client do.
    pub(super) shares_stream: bool,
    /// Whether a response reports a change.
    pub(super) has_change: fn(Bytes) -> anyhow::Result<bool>,
}

/// 10,000 watchers on 1,000 connections.
pub(super) struct Watchers {
    /// The time at which each watcher received a change, or the error that ended it.
    heard: mpsc::UnboundedReceiver<anyhow::Result<Instant>>,
    _tasks: JoinSet<()>,
}

impl Watchers {
    pub(super) async fn start(target: Target, watch: Watch) -> anyhow::Result<Self> {
        let per_stream = if watch.shares_stream { WATCHERS_PER_CONNECTION } else { 1 };
        let opened = futures::stream::iter(0..WATCHER_CONNECTIONS).map(|_| async {
            let (connection, mut streams) = (target.connect().await?, Vec::new());
            for _ in 0..WATCHERS_PER_CONNECTION / per_stream {
                let mut answers =
                    connection.open(&watch.call, per_stream, !watch.shares_stream).await?;
                for _ in 0..per_stream {
                    answers.next().await?;
                }
                streams.push((connection.clone(), answers));
            }
            anyhow::Ok(streams)
        });
        let streams = opened.buffer_unordered(16).try_concat().await?;
        let ((tell, heard), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
        for (connection, mut answers) in streams {
            let tell = tell.clone();
            tasks.spawn(async move {
                let _connection = connection;
                let error = loop {
                    match answers.next().await.and_then(watch.has_change) {
                        Ok(true) => _ = tell.send(Ok(Instant::now())),
                        Ok(false) => {}
                        Err(error) => break error,
                    }
                };
                let _ = tell.send(Err(error));
            });
        }
        Ok(Self { heard, _tasks: tasks })
    }

    /// Makes `count` changes, one at a time. Returns the p99 of the times from a proposal to a watcher.
    pub(super) async fn follow(
        &mut self,
        target: &Target,
        changes: &Calls,
        count: usize,
    ) -> anyhow::Result<f64> {
        let (connection, mut times) = (target.connect().await?, Vec::new());
        for _ in 0..count {
            // Changes fall at any point between two heartbeats.
            sleep(Duration::from_millis(rand::random_range(200..400))).await;
            let began = Instant::now();
            connection.call(&changes()).await?;
            for _ in 0..WATCHER_CONNECTIONS * WATCHERS_PER_CONNECTION {
                let heard =
                    self.heard.recv().await.ok_or_else(|| anyhow::anyhow!("no watcher is left"))?;
                times.push(millis(heard? - began));
            }
        }
        Ok(quantile(&mut times, 0.99))
    }
}
