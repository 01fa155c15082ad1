//! A load of as many messages as a broker will take.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::StreamExt;
use lapin::BasicProperties;
use lapin::options::BasicAckOptions;
use tandem_lab::connect;
use tokio::task::JoinSet;

const IN_FLIGHT: usize = 500;
const BODY: [u8; 1024] = [0; 1024];

/// Loads a quorum queue and a classic one, with persistent messages of 1 KiB. Counts deliveries.
pub(crate) fn start(
    endpoint: &str,
    delivered: &Arc<AtomicU64>,
    tasks: &mut JoinSet<anyhow::Result<()>>,
) {
    for kind in ["quorum", "classic"] {
        let (endpoint, delivered) = (endpoint.to_owned(), Arc::clone(delivered));
        tasks.spawn(async move {
            let queue = format!("load.{kind}");
            let (publishing, consuming) =
                (connect(&endpoint, &queue, kind).await?, connect(&endpoint, &queue, kind).await?);
            tokio::try_join!(
                publish(&publishing.1, &queue),
                consume(&consuming.1, &queue, &delivered)
            )
            .map(drop)
        });
    }
}

async fn publish(channel: &lapin::Channel, queue: &str) -> anyhow::Result<()> {
    let mut confirms = std::collections::VecDeque::new();
    loop {
        let persistent = BasicProperties::default().with_delivery_mode(2);
        confirms.push_back(
            channel
                .basic_publish("".into(), queue.into(), Default::default(), &BODY, persistent)
                .await?,
        );
        if confirms.len() >= IN_FLIGHT
            && let Some(oldest) = confirms.pop_front()
        {
            oldest.await?;
        }
    }
}

async fn consume(
    channel: &lapin::Channel,
    queue: &str,
    delivered: &AtomicU64,
) -> anyhow::Result<()> {
    channel.basic_qos(2_000, Default::default()).await?;
    let mut deliveries = channel
        .basic_consume(queue.into(), "".into(), Default::default(), Default::default())
        .await?;
    while let Some(delivery) = deliveries.next().await.transpose()? {
        delivered.fetch_add(1, Ordering::Relaxed);
        if delivery.delivery_tag % 100 == 0 {
            delivery.ack(BasicAckOptions { multiple: true }).await?;
        }
    }
    anyhow::bail!("the broker cancelled the consumer")
}
