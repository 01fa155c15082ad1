//! One caller cannot take all that a node has.

use prost::Message;
use tandem_client::Connection;
use tandem_lab::{call_raw, eventually};
use tandem_proto::v1::{ReportRequest, WatchRequest};
use tonic::{Code, Status, Streaming};

use crate::support::*;

async fn watch(connection: &Connection, routes: Vec<String>) -> Result<Streaming<()>, Status> {
    let request = WatchRequest { site: "dc1".into(), routes, ..Default::default() };
    call_raw(connection, "Routing/Watch", request.encode_to_vec().into()).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_that_has_used_up_its_quota_leaves_room_for_another() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let connect = async |name: &str, role: &str| {
        testbed.plane.connect_as(0, &testbed.plane.token(name, role).await.unwrap()).await.unwrap()
    };
    let (greedy, other) = (connect("greedy", "edge").await, connect("other", "edge").await);
    let long = || Vec::from_iter((0..7_000).map(|i| format!("{i:>1000}")));
    let mut held = Vec::new();
    let fill = async || match watch(&greedy, long()).await {
        Err(refusal) if refusal.message().contains("bytes of watches for one caller") => Ok(()),
        answer => {
            held.extend(answer.ok());
            assert!(held.len() < 20, "it has {} watches of 7 MB", held.len());
            anyhow::bail!("it is not refused yet")
        }
    };
    eventually("its watches are refused", fill).await.unwrap();
    assert_eq!(held.len(), 16);
    watch(&other, long()).await.unwrap();
    held.clear();
    eventually("it has room again", async || Ok(watch(&greedy, long()).await?)).await.unwrap();

    let empty_entries = [0x1a, 0].repeat(1 << 20);
    let refusal = call_raw(&other, "Routing/Report", empty_entries.into()).await.unwrap_err();
    assert_eq!(
        (refusal.code(), refusal.message()),
        (Code::OutOfRange, "a request may have 120000 entries")
    );
    let viewer = connect("viewer", "viewer").await;
    let refusal = call_raw(&viewer, "Admin/Status", vec![0; 2 << 20].into()).await.unwrap_err();
    assert_contains(refusal.message(), &["may have 1048576 bytes"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_node_remembers_of_a_tokens_edges_is_bounded() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let token = testbed.plane.token("greedy", "edge").await.unwrap();
    let (greedy, mut taken) = (testbed.plane.connect_as(0, &token).await.unwrap(), 0);
    let report = async || {
        let (edge, site) = (format!("edge-{taken}"), "dc1".to_owned());
        let watch = WatchRequest { edge: edge.clone(), site: site.clone(), ..Default::default() };
        call_raw(&greedy, "Routing/Watch", watch.encode_to_vec().into()).await?;
        let logins = vec!["x".repeat(1_000); 8_000];
        let report = ReportRequest { edge, site, logins, ..Default::default() };
        match call_raw(&greedy, "Routing/Report", report.encode_to_vec().into()).await {
            Err(refusal) if refusal.message().contains("bytes of reports") => return Ok(()),
            answer => taken += answer.map(|_| 1)?,
        }
        assert!(taken < 20, "it keeps {taken} reports of 8 MB");
        anyhow::bail!("it is not refused yet")
    };
    eventually("its reports are refused", report).await.unwrap();
}
