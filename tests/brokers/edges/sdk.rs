//! The SDK's own interface. Its failovers are tested with the proxy's, in `faults`.

use tandem_lab::{PASSWORD, USERNAME, connect};
use tandem_sdk::{Error, Message, Tandem};

use super::ProxiedPair;
use crate::support::*;

pub(super) async fn the_sdk_says_what_became_of_each_message(pair: &ProxiedPair) {
    let (testbed, proxy) = (&pair.testbed, &pair.proxies[0]);
    let (_connection, channel) = connect(&proxy.amqp(), "orders.new", "classic").await.unwrap();
    let mut example = tokio::process::Command::new(
        std::path::Path::new(TANDEM).with_file_name("examples/orders"),
    );
    example
        .arg(testbed.plane.dir.join("proxy.toml"))
        .arg("dc2")
        .env("RABBIT_USER", USERNAME)
        .env("RABBIT_PASSWORD", PASSWORD);
    assert_contains(
        String::from_utf8(example.output().await.unwrap().stdout).unwrap(),
        &["two coffees"],
    );

    let start = |password: &str| {
        Tandem::builder(testbed.plane.context("proxy").unwrap(), "dc1", "shop")
            .login(USERNAME, password)
            .start()
            .unwrap()
    };
    assert!(matches!(
        start("wrong").producer("orders").await,
        Err(Error::Refused { code: 403, .. })
    ));
    let tandem = start(PASSWORD);
    assert!(matches!(tandem.producer("unknown").await, Err(Error::Directions(_))));
    assert!(matches!(
        tandem.consumer("orders", "unknown", 1).await,
        Err(Error::Refused { code: 404, .. })
    ));
    let producer = tandem.producer("orders").await.unwrap();
    assert_eq!(producer.send(Message::new("", "unknown", "")).await, Err(Error::Unroutable));
    assert_eq!(producer.send(Message::new("", "x".repeat(256), "")).await, Err(Error::TooLarge));
    assert!(matches!(
        producer.send(Message::new("unknown", "", "")).await,
        Err(Error::Refused { code: 404, .. })
    ));

    let mut message = Message::new("", "orders.new", vec![1; 200_000]);
    (message.message_id, message.headers) =
        (Some("7".into()), [("till".into(), "café".into())].into());
    producer.send(message.clone()).await.unwrap();
    let mut consumer = tandem.consumer("orders", "orders.new", 1).await.unwrap();
    let first = consumer.next().await.unwrap().unwrap();
    assert_eq!((&first.message.headers, first.redelivered), (&message.headers, false));
    assert!(first.message == message);
    drop(first);
    let again = consumer.next().await.unwrap().unwrap();
    assert!(again.redelivered);
    again.ack();
    channel.queue_delete("orders.new".into(), Default::default()).await.unwrap();
    assert!(matches!(consumer.next().await, Err(Error::QueueDeleted)));

    tandem.shutdown().await;
    assert_eq!(producer.send(message).await, Err(Error::Closed));
}
