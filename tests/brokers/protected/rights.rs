//! What an application's own login can do in a copy vhost.

use tandem_lab::{Application, Key};

use super::*;

/// Opens a channel in the copy vhost of b, which has the copies of a's messages.
async fn open_copies(pair: &ProxiedPair, key: &Key) -> (lapin::Connection, Channel) {
    let url = format!(
        "amqp://{}:{}@{}/tandem.copies.%2f",
        key.user,
        key.secret,
        pair.brokers()[1].name()
    );
    let connection = lapin::Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    (connection, channel)
}

async fn assert_refused<T>(call: impl Future<Output = lapin::Result<T>>) {
    assert_contains(call.await.err().unwrap().to_string(), &["ACCESS_REFUSED"]);
}

pub(super) async fn an_application_cannot_read_copies_or_touch_those_of_another(
    pair: &ProxiedPair,
) {
    let plane = pair.plane();
    let key = plane.create_topic("orders-keyed", "main").await.unwrap();
    let queue = key.queue();
    plane
        .wait_for_protection("a", &queue, |it| it["exchanges"] == json!([key.topic]))
        .await
        .unwrap();
    pair.testbed.wait_until_ready().await.unwrap();
    for is_sdk in [false, true] {
        let application = match is_sdk {
            true => Application::with_sdk_key(plane, "dc1", &key).await.unwrap(),
            false => Application::with_key(&pair.proxies[0].address(), &key).await.unwrap(),
        };
        application.set_consuming(false);
        let has_copies = |it: &Value| it["copies"].as_u64() >= Some(30);
        plane.wait_for_protection("a", &queue, has_copies).await.unwrap();
        application.finish().await.unwrap();
        pair.purge(&queue).await;
    }

    for name in [queue.as_str(), "orders"] {
        let (_connection, channel) = open_copies(pair, &key).await;
        assert_refused(channel.basic_get(name.into(), Default::default())).await;
        let (_connection, channel) = open_copies(pair, &key).await;
        assert_refused(channel.queue_purge(name.into(), Default::default())).await;
    }
    for exchange in ["amq.topic", "", "tandem.settle", "tandem.keeper"] {
        let (_connection, channel) = open_copies(pair, &key).await;
        let sent = channel.basic_publish(
            exchange.into(),
            "orders".into(),
            Default::default(),
            b"",
            Default::default(),
        );
        assert_refused(async { sent.await?.await }).await;
    }
}
