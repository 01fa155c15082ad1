//! The webhook for alerts.

use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use serde_json::Value;
use tandem_lab::{ControlPlane, Layout, eventually};

use crate::support::*;

#[tokio::test]
async fn alerts_are_sent_until_they_are_taken_also_without_a_leader() {
    let (lab, taken) = (lab(), Arc::new(Mutex::new(Vec::<(String, Value)>::new())));
    let (seen, tried) = (Arc::clone(&taken), Arc::new(Mutex::new(Vec::new())));
    let receive = async move |headers: HeaderMap, body: String| {
        let id = headers["webhook-id"].to_str().unwrap().to_owned();
        assert!(headers.contains_key("webhook-signature"));
        let mut tried = tried.lock().unwrap();
        if !tried.contains(&id) {
            tried.push(id);
            return StatusCode::SERVICE_UNAVAILABLE;
        }
        seen.lock().unwrap().push((id, serde_json::from_str(&body).unwrap()));
        StatusCode::OK
    };
    let listener = tokio::net::TcpListener::bind((lab.host().ip, 0)).await.unwrap();
    let url = format!("http://{}/hook", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/hook", axum::routing::post(receive)))
            .into_future(),
    );

    let mut plane = ControlPlane::init(&lab, Layout::SMALL).await.unwrap();
    let secret = lab.write("secret", format!("whsec_{}\r\n", "A".repeat(32))).unwrap();
    plane.nodes.iter().for_each(|node| {
        node.configure(&format!("alert_url = {url:?}\nalert_secret_file = {secret:?}")).unwrap()
    });
    plane.start_all().await.unwrap();
    let mut testbed = BrokerlessTestbed::on(plane, lab).await;
    let told = async |kind: &str, text: &str| {
        let find = async || {
            let taken = taken.lock().unwrap();
            anyhow::ensure!(
                taken.iter().any(|(_, alert)| alert["type"] == kind
                    && alert["text"].as_str().unwrap().contains(text)),
                "{taken:?}"
            );
            Ok(())
        };
        eventually(text, find).await.unwrap();
    };

    // The leader is refused once, and dies before it can try again.
    let leader = testbed.plane.leader().await.unwrap();
    testbed.force_switch("b").await;
    testbed.plane.node(&leader).unwrap().process().unwrap().kill();
    told("traffic.moved", "moved from a to b").await;

    testbed.plane.node("dc3-1").unwrap().process().unwrap().kill();
    told("quorum.lost", "cannot reach a majority").await;
    testbed.plane.node(&leader).unwrap().start().await.unwrap();
    told("quorum.regained", "reaches a majority again").await;
}
