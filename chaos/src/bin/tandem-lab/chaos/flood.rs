//! A caller with an edge's token floods the leader, whose memory is limited. Another caller must be served
//! throughout, and there must be no election.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use prost::Message;
use serde_json::{Value, json};
use tandem_client::Connection;
use tandem_lab::{ControlPlane, Lab, Layout, call_raw};
use tandem_proto::v1::routing_client::RoutingClient;
use tandem_proto::v1::{FindRoutesRequest, WatchRequest};
use tokio::task::JoinSet;

use crate::cgroup::Cgroup;

const MEMORY: u64 = 768 << 20;
const TIME: Duration = Duration::from_secs(15);
/// How many of each kind of request are under way at once.
const SENDERS: usize = 3;

/// Returns the flood's requests: the method, the encoded request, and how many of its streams a connection
/// keeps open.
fn requests() -> [(&'static str, Bytes, usize); 4] {
    let watch = |count: usize| {
        let routes = (0..count).map(|i| i.to_string()).collect();
        WatchRequest { site: "dc1".into(), routes, ..Default::default() }.encode_to_vec().into()
    };
    [
        // A field of bytes, 96 MiB long.
        (
            "Admin/Restore",
            [&[0x12, 0x80, 0x80, 0x80, 0x30][..], &vec![0; 96 << 20]].concat().into(),
            0,
        ),
        ("Routing/Report", [0x1a, 0].repeat(4_000_000).into(), 0),
        ("Routing/Watch", watch(100_000), 100),
        ("Routing/Watch", watch(1), 2_000),
    ]
}

async fn send(connection: Connection, (method, request, most): (&str, Bytes, usize)) {
    let mut held = Vec::new();
    loop {
        held.extend(call_raw(&connection, method, request.clone()).await);
        held.truncate(most);
    }
}

/// The median and the 99th percentile of a call's time, in milliseconds.
async fn latency(connection: &Connection, time: Duration) -> anyhow::Result<[f64; 2]> {
    let (mut routing, began, mut times) =
        (RoutingClient::new(connection.clone()), Instant::now(), Vec::new());
    while began.elapsed() < time {
        let asked = Instant::now();
        routing
            .find_routes(FindRoutesRequest::default())
            .await
            .context("another caller was refused")?;
        times.push(asked.elapsed());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    times.sort();
    Ok([50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e3))
}

pub(super) async fn run(lab: &Lab) -> anyhow::Result<Value> {
    let cgroup = Cgroup::new(&["memory"])?;
    let mut plane = ControlPlane::start(lab, Layout::SMALL).await?;
    let (greedy, other) =
        (plane.token("greedy", "edge").await?, plane.token("other", "edge").await?);
    let (leader, [term]) =
        (plane.leader_index().await?, plane.leader_metrics(["tandem_raft_term"]).await?);
    let id = plane.nodes[leader].process()?.id().to_string();
    cgroup.limit_memory(MEMORY)?;
    cgroup.procs_files().try_for_each(|file| std::fs::write(file, &id))?;

    let other = plane.connect_as(leader, &other).await?;
    let quiet = latency(&other, TIME / 5).await?;
    // The flood has its own thread, so that its work in this process is not measured as the node's delay.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let mut senders = JoinSet::new();
    for request in requests().iter().flat_map(|request| [request; SENDERS]) {
        let (context, request) = (plane.context_as(leader, &greedy)?, request.clone());
        let sending = async move {
            send(context.connect(&context.endpoints()[0]).await?, request).await;
            anyhow::Ok(())
        };
        senders.spawn_on(sending, runtime.handle());
    }
    let flooded = latency(&other, TIME).await;
    let watch = WatchRequest { site: "dc1".into(), ..Default::default() };
    let watched = RoutingClient::new(other).watch(watch).await;
    let ended = senders.try_join_next();
    runtime.shutdown_background();

    let process = plane.nodes[leader].process()?;
    ensure!(process.is_running(), "the leader was killed");
    ensure!(ended.is_none(), "a sender has ended: {ended:?}");
    let (peak, flooded, _) = (process.peak_mib()?, flooded?, watched?);
    ensure!(plane.leader_metrics(["tandem_raft_term"]).await? == [term], "an election was held");
    let notes = format!(
        "peak {peak:.0} MiB of {}; another caller's median and p99 {flooded:.1?} ms, against {quiet:.1?}",
        MEMORY >> 20
    );
    Ok(json!({ "notes": notes }))
}
