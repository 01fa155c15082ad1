//! A ticket system that gets access requests by webhook, and approves them by a callback.

use std::time::SystemTime;

use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::hmac;
use serde_json::{Value, json};
use tandem_lab::{Application, Key, WAIT_LIMIT};

use super::*;

fn sign(secret: &str, id: &str, timestamp: &str, body: &str) -> String {
    let key = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap()).unwrap();
    let tag = hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, &key),
        format!("{id}.{timestamp}.{body}").as_bytes(),
    );
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}

async fn call_back(
    fixture: &TwoPairs,
    secret: &str,
    id: &str,
    age: u64,
    body: &Value,
) -> (u16, Value) {
    let plane = &fixture.testbed.plane;
    let ca =
        reqwest::Certificate::from_pem(&std::fs::read(plane.dir.join("ca.pem")).unwrap()).unwrap();
    let (timestamp, body) =
        ((SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() - age).to_string(), body.to_string());
    let request = tandem_lab::http_client([ca])
        .unwrap()
        .post(plane.nodes[1].url("/v1/access/callback"))
        .header("webhook-id", id)
        .header("webhook-timestamp", &timestamp)
        .header("webhook-signature", sign(secret, id, &timestamp, &body));
    let response = request.body(body).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

pub(super) async fn a_ticket_system_decides_a_request(fixture: &TwoPairs) {
    let listener = tokio::net::TcpListener::bind((fixture.testbed.lab.host().ip, 0)).await.unwrap();
    let url = format!("http://{}/tickets", listener.local_addr().unwrap());
    let (told, mut hooks) = tokio::sync::mpsc::unbounded_channel();
    let has_failed = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let take = move |headers: HeaderMap, body: String| async move {
        if !has_failed.swap(true, std::sync::atomic::Ordering::Relaxed) {
            return StatusCode::BAD_GATEWAY;
        }
        told.send((headers, body)).map_or(StatusCode::GONE, |()| StatusCode::OK)
    };
    let router = axum::Router::new().route("/tickets", axum::routing::post(take));
    tokio::spawn(axum::serve(listener, router).into_future());

    let secret = fixture.json_line(&format!("access webhook --url {url}")).await["secret"]
        .as_str()
        .unwrap()
        .to_owned();
    fixture.json_line("app create desk").await;
    let flags =
        r#"--topic desk --queue desk.q --producer desk --consumer desk --rate 5 --reason "<&>"#;
    let id = fixture.json_line(&format!("access request {flags}")).await["id"].clone();
    let (headers, body) = tokio::time::timeout(WAIT_LIMIT, hooks.recv()).await.unwrap().unwrap();
    let [name, timestamp, signature] = ["id", "timestamp", "signature"]
        .map(|name| headers[format!("webhook-{name}")].to_str().unwrap());
    assert_eq!(signature, sign(&secret, name, timestamp, &body));
    let told: Value = serde_json::from_str(&body).unwrap();
    assert_eq!([&told["data"]["request"], &told["data"]["reason"]], [&id, &json!("\"<&>")]);

    let approval =
        json!({ "request": id, "decision": "approve", "by": "bob", "return_keys": true });
    let forged = format!("whsec_{}", BASE64_STANDARD.encode([7; 32]));
    assert_eq!(call_back(fixture, &forged, "one", 0, &approval).await.0, 401);
    assert_eq!(call_back(fixture, &secret, "one", 600, &approval).await.0, 401);
    assert_eq!(call_back(fixture, &secret, name, 0, &told).await.0, 400);
    let (status, answer) = call_back(fixture, &secret, "one", 0, &approval).await;
    assert_eq!(status, 200, "{answer}");
    let (status, replayed) = call_back(fixture, &secret, "one", 0, &approval).await;
    assert_contains(format!("{status} {replayed}"), &["409", "taken before"]);
    assert_contains(
        fixture.json_line("events --route desk").await.to_string(),
        &["ticket system (bob)"],
    );

    let [user, secret] = ["topic_key", "secret_key"]
        .map(|field| answer["keys"][0][field].as_str().unwrap().to_owned());
    let key = Key { app: "desk".into(), topic: "desk".into(), user, secret };
    let application = Application::with_key(&fixture.proxy.address(), &key).await.unwrap();
    application.wait_for_confirms().await.unwrap();
    application.finish().await.unwrap();
    fixture.json_line("access webhook --remove").await;
}
