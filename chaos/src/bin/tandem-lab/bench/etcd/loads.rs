//! The loads, which know nothing of who answers them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{interval, sleep};

use crate::bench::grpc::{Call, Line, Target};
use crate::bench::row::{millis, quantile};

/// The connections that calls share.
const LINES: usize = 4;
const IN_FLIGHT: usize = 64;
const WATCHER_LINES: usize = 1_000;
const WATCHERS_PER_LINE: usize = 10;

/// Makes the next call.
pub(super) type Calls = Arc<dyn Fn() -> Call + Send + Sync>;

async fn lines(target: &Target) -> anyhow::Result<Vec<Line>> {
    futures::future::try_join_all((0..LINES).map(|_| target.connect())).await
}

/// Keeps 64 calls in flight for that `time`. Gives how many were answered, and how long they took.
pub(super) async fn saturate(
    target: Target,
    calls: Calls,
    time: Duration,
) -> anyhow::Result<(f64, Duration)> {
    let (lines, began, mut callers) = (lines(&target).await?, Instant::now(), JoinSet::new());
    for line in lines.iter().cycle().take(IN_FLIGHT) {
        let (line, calls) = (line.clone(), Arc::clone(&calls));
        callers.spawn(async move {
            let mut count = 0.0;
            while began.elapsed() < time {
                line.call(&calls()).await?;
                count += 1.0;
            }
            anyhow::Ok(count)
        });
    }
    Ok((callers.join_all().await.into_iter().sum::<anyhow::Result<f64>>()?, began.elapsed()))
}

/// Calls at that `rate`, whether or not answers keep up. Gives each call's milliseconds.
pub(super) async fn pace(
    target: Target,
    calls: Calls,
    rate: f64,
    time: Duration,
) -> anyhow::Result<Vec<f64>> {
    let (lines, began, mut callers) = (lines(&target).await?, Instant::now(), JoinSet::new());
    let (mut ticks, mut times) = (interval(Duration::from_millis(1)), Vec::new());
    while began.elapsed() < time {
        ticks.tick().await;
        for number in times.len() + callers.len()..(began.elapsed().as_secs_f64() * rate) as usize {
            let (line, call, asked) = (lines[number % LINES].clone(), calls(), Instant::now());
            callers.spawn(async move { line.call(&call).await.map(|_| millis(asked.elapsed())) });
        }
        while let Some(time) = callers.try_join_next() {
            times.push(time??);
        }
    }
    callers.join_all().await.into_iter().chain(times.into_iter().map(Ok)).collect()
}

/// Proposes a change every 10 ms from now on, and gives the time until one is committed.
pub(super) async fn first_commit(
    line: Line,
    changes: Calls,
    since: Instant,
) -> anyhow::Result<Duration> {
    let (mut ticks, mut callers) = (interval(Duration::from_millis(10)), JoinSet::new());
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                let (line, call) = (line.clone(), changes());
                callers.spawn(async move { line.call(&call).await });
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
    /// Whether an answer tells of a change.
    pub(super) is_news: fn(Bytes) -> anyhow::Result<bool>,
}

/// 10,000 watchers on 1,000 connections.
pub(super) struct Watchers {
    /// When each heard of a change, or why it has ended.
    heard: mpsc::UnboundedReceiver<anyhow::Result<Instant>>,
    _tasks: JoinSet<()>,
}

impl Watchers {
    pub(super) async fn start(target: Target, watch: Watch) -> anyhow::Result<Self> {
        let per_stream = if watch.shares_stream { WATCHERS_PER_LINE } else { 1 };
        let opened = futures::stream::iter(0..WATCHER_LINES).map(|_| async {
            let (line, mut streams) = (target.connect().await?, Vec::new());
            for _ in 0..WATCHERS_PER_LINE / per_stream {
                let mut answers = line.open(&watch.call, per_stream, !watch.shares_stream).await?;
                for _ in 0..per_stream {
                    answers.next().await?;
                }
                streams.push((line.clone(), answers));
            }
            anyhow::Ok(streams)
        });
        let streams = opened.buffer_unordered(16).try_concat().await?;
        let ((tell, heard), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
        for (line, mut answers) in streams {
            let tell = tell.clone();
            tasks.spawn(async move {
                let _line = line;
                let error = loop {
                    match answers.next().await.and_then(watch.is_news) {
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

    /// Makes `count` changes, one at a time. Gives the p99 of the times from a proposal to a watcher.
    pub(super) async fn follow(
        &mut self,
        target: &Target,
        changes: &Calls,
        count: usize,
    ) -> anyhow::Result<f64> {
        let (line, mut times) = (target.connect().await?, Vec::new());
        for _ in 0..count {
            // Changes fall at any point between two heartbeats.
            sleep(Duration::from_millis(rand::random_range(200..400))).await;
            let began = Instant::now();
            line.call(&changes()).await?;
            for _ in 0..WATCHER_LINES * WATCHERS_PER_LINE {
                let heard =
                    self.heard.recv().await.ok_or_else(|| anyhow::anyhow!("no watcher is left"))?;
                times.push(millis(heard? - began));
            }
        }
        Ok(quantile(&mut times, 0.99))
    }
}
