//! Real clients from their registries.

use std::process::Stdio;

use serde_json::Value;
use tandem_lab::{PASSWORD, Proxy, USERNAME, WAIT_LIMIT};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::ProxiedPair;

pub(super) const LIBRARIES: &[&str] = &["pika", "amqplib", "go", "spring"];
pub(super) const FRAMEWORKS: &[&str] = &["celery", "celery-quorum", "spring-boot"];

fn command(client: &str, mode: &str, url: &str) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/clients/run"));
    command.args([client, mode, url]).kill_on_drop(true);
    command
}

pub(in crate::brokers) async fn transcript(client: &str, url: &str) -> String {
    let output = tokio::time::timeout(WAIT_LIMIT, command(client, "scenarios", url).output())
        .await
        .unwrap()
        .unwrap();
    let [printed, errors] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(
        output.status.success() && !printed.is_empty(),
        "{client} at {url}:\n{printed}{errors}"
    );
    printed
}

/// Runs the client's scenarios on a broker and through the proxy. It must print the same both times.
pub(super) async fn assert_same_transcript(client: &str, pair: &ProxiedPair) {
    let direct = format!("amqp://{USERNAME}:{PASSWORD}@{}/%2f", pair.brokers()[0].name());
    assert_eq!(transcript(client, &direct).await, transcript(client, &pair.proxies[0].url()).await);
}

pub(super) async fn pika_sees_no_difference(pair: &ProxiedPair) {
    assert_same_transcript("pika", pair).await;
}

pub(super) async fn amqplib_sees_no_difference(pair: &ProxiedPair) {
    assert_same_transcript("amqplib", pair).await;
}

pub(super) async fn amqp091_go_sees_no_difference(pair: &ProxiedPair) {
    assert_same_transcript("go", pair).await;
}

pub(super) async fn spring_amqp_sees_no_difference(pair: &ProxiedPair) {
    assert_same_transcript("spring", pair).await;
}

/// A running client that publishes and consumes, and never reconnects: its name, process and output.
pub(in crate::brokers) struct Running(&'static str, Child, Lines<BufReader<ChildStdout>>);

pub(in crate::brokers) async fn start(clients: &[&'static str], proxy: &Proxy) -> Vec<Running> {
    let mut all = Vec::new();
    for &client in clients {
        let mut command = command(client, "failover", &proxy.url());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let first = tokio::time::timeout(WAIT_LIMIT, lines.next_line()).await.unwrap().unwrap();
        assert_eq!(first.as_deref(), Some("ready"), "{client}");
        all.push(Running(client, child, lines));
    }
    all
}

pub(in crate::brokers) async fn finish(all: Vec<Running>) {
    for Running(client, mut child, mut lines) in all {
        drop(child.stdin.take());
        let last = tokio::time::timeout(WAIT_LIMIT, lines.next_line()).await.unwrap().unwrap();
        let counts: Value = serde_json::from_str(&last.unwrap()).unwrap();
        assert!(
            counts["confirmed"] != 0 && counts["lost"] == 0 && counts["errors"] == 0,
            "{client}: {counts}"
        );
    }
}
