//! A ticket system that is told of requests, and decides them.

use std::time::SystemTime;

use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::hmac;
use serde_json::{Value, json};
use tandem_lab::{Application, Key, PATIENCE};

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
    company: &Company,
    secret: &str,
    id: &str,
    age: u64,
    body: &Value,
) -> (u16, Value) {
    let plane = &company.stand.plane;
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

pub(super) async fn decide_requests(company: &Company) {
    let listener = tokio::net::TcpListener::bind((company.stand.lab.host().ip, 0)).await.unwrap();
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

    let secret = company.say(&format!("access webhook --url {url}")).await["secret"]
        .as_str()
        .unwrap()
        .to_owned();
    company.say("app create desk").await;
    let flags =
        r#"--topic desk --queue desk.q --producer desk --consumer desk --rate 5 --reason "<&>"#;
    let id = company.say(&format!("access request {flags}")).await["id"].clone();
    let (headers, body) = tokio::time::timeout(PATIENCE, hooks.recv()).await.unwrap().unwrap();
    let [name, timestamp, signature] = ["id", "timestamp", "signature"]
        .map(|name| headers[format!("webhook-{name}")].to_str().unwrap());
    assert_eq!(signature, sign(&secret, name, timestamp, &body));
    let told: Value = serde_json::from_str(&body).unwrap();
    assert_eq!([&told["data"]["request"], &told["data"]["reason"]], [&id, &json!("\"<&>")]);

    let approval =
        json!({ "request": id, "decision": "approve", "by": "bob", "return_keys": true });
    let forged = format!("whsec_{}", BASE64_STANDARD.encode([7; 32]));
    assert_eq!(call_back(company, &forged, "one", 0, &approval).await.0, 401);
    assert_eq!(call_back(company, &secret, "one", 600, &approval).await.0, 401);
    assert_eq!(call_back(company, &secret, name, 0, &told).await.0, 400);
    let (status, answer) = call_back(company, &secret, "one", 0, &approval).await;
    assert_eq!(status, 200, "{answer}");
    let (status, replayed) = call_back(company, &secret, "one", 0, &approval).await;
    assert_has(format!("{status} {replayed}"), &["409", "taken before"]);
    assert_has(company.say("events --route desk").await.to_string(), &["ticket system (bob)"]);

    let [user, secret] = ["topic_key", "secret_key"]
        .map(|field| answer["keys"][0][field].as_str().unwrap().to_owned());
    let key = Key { app: "desk".into(), topic: "desk".into(), user, secret };
    let application = Application::with_key(&company.proxy.address(), &key).await.unwrap();
    application.flows().await.unwrap();
    application.finish().await.unwrap();
    company.say("access webhook --remove").await;
}
