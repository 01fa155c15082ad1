//! Clients that connect, declare, publish and close.

use anyhow::ensure;
use serde_json::Value;
use tandem_lab::{Broker, eventually};

use super::super::helpers::*;
use crate::raw_client::{RawClient, message, method};

async fn visit(address: &str) {
    let mut client = RawClient::open(address).await;
    for declaration in [
        method!(Exchange exchange::Declare { exchange: "php".into(), kind: "fanout".into(), durable: true }),
        method!(Queue queue::Declare { queue: "php".into(), durable: true }),
        method!(Queue queue::Bind { queue: "php".into(), exchange: "php".into() }),
    ] {
        client.call(1, declaration).await.unwrap();
    }
    client.send(message("php", "", vec![7])).await;
    client.confirmed().await;
    client.call(0, method!(Connection connection::Close)).await.unwrap();
}

pub(super) async fn a_short_lived_client_stays_in_its_site_until_its_queue_is_deleted(
    pair: &ProxiedPair,
) {
    let proxy = super::proxy(&pair.testbed, "dc1", &[]).await;
    let [a, b] = [&pair.testbed.a.brokers[0], &pair.testbed.b.brokers[0]];
    let logins = |broker: &Broker| broker.logins_with("tandem proxy");
    let (address, mut visits) = (proxy.address(), 0);
    // Any change of the directions sends one client to both clusters again.
    eventually("ten clients in a row need no more than ten logins", async || {
        let before = [logins(a), logins(b)];
        for _ in 0..10 {
            visit(&address).await;
            visits += 1;
        }
        let needed = [logins(a) - before[0], logins(b) - before[1]];
        ensure!(needed == [10, 0], "they have needed {needed:?}");
        Ok(())
    })
    .await
    .unwrap();
    wait_for_depth(&[a], "php", visits).await;

    for broker in [a, b] {
        broker.api("DELETE", "queues/%2f/php", Value::Null).await.unwrap();
    }
    visit(&address).await;
    for broker in [a, b] {
        let bindings = broker.get("bindings/%2f/e/php/q/php").await.unwrap();
        assert_eq!(bindings.as_array().unwrap().len(), 1);
    }
}
