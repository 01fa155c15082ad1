//! Proves a recovery on a drill's own protected queue, with the same login and the same steps as a real one.

use tandem_core::copies::window_for;
use tandem_core::fleet::ProtectedQueue;
use tandem_core::objects::{Key, Kind, RECOVERY_DRILL_QUEUE as QUEUE};
use tandem_core::spec::DEFAULT_COPY_BYTES;
use tandem_message::properties::ONLY_PERSISTENT;
use tandem_message::{MessageCopy, MessageId, Settlement};
use tandem_names::{SETTLE_EXCHANGE, copy_vhost};
use tokio::time::timeout;

use super::{Keeper, RecoveryStep};
use crate::BrokerAccess;
use crate::amqp::PING_CHANNEL;
use crate::queue_client::{self, ANSWER_LIMIT, Incoming, QueueClient};

/// How many messages are published, and how many of them are settled before the recovery.
const PUBLISHED: u8 = 20;
const SETTLED: u8 = 5;

/// Publishes messages on one cluster and their copies on the other, as an edge would, and settles the first few.
async fn publish(own: &mut QueueClient, holder: &mut QueueClient) -> Result<(), String> {
    let session = rand::random();
    let id = |number: u8| MessageId::new(session, number.into());
    for number in 0..PUBLISHED {
        let (properties, body) = (ONLY_PERSISTENT, &[number]);
        own.publish(("", QUEUE), &id(number).put_on(properties).unwrap_or_default(), body);
        let copy = MessageCopy {
            id: id(number),
            confirmed_at: 0,
            exchange: "",
            routing_key: QUEUE,
            properties,
            body,
        };
        holder.publish(("", QUEUE), properties, &copy.encode());
    }
    let settlement = Settlement::Settled((0..SETTLED).map(id).collect());
    holder.publish((SETTLE_EXCHANGE, QUEUE), ONLY_PERSISTENT, &settlement.encode());
    let confirms = [own.confirms().await?, holder.confirms().await?].concat();
    if confirms.contains(&false) { Err("a message was refused".to_owned()) } else { Ok(()) }
}

/// Returns the numbers of the messages in the queue.
async fn read(client: &mut QueueClient) -> Result<Vec<u8>, String> {
    let (count, mut numbers) = (client.count(QUEUE).await?.message_count, Vec::new());
    queue_client::consume(QUEUE, 100).iter().for_each(|it| client.send(PING_CHANNEL, it));
    while numbers.len() < count.max((PUBLISHED - SETTLED).into()) as usize {
        match timeout(ANSWER_LIMIT, client.next()).await {
            Ok(next) => {
                if let (_, Incoming::Delivery(delivery)) = next? {
                    numbers.extend(delivery.body);
                }
            }
            Err(_) => break,
        }
    }
    Ok(numbers)
}

/// Recovers messages of the cluster `own` on `holder`, and takes them out of `own`. Returns how many they were. The
/// drill's queues must exist in `vhost` and its copy vhost, and be empty.
pub async fn rehearse_recovery(
    own: &[BrokerAccess],
    holder: &[BrokerAccess],
    vhost: &str,
) -> Result<u64, String> {
    let mut source = QueueClient::connect(own, vhost).await?;
    let mut copies = QueueClient::connect(holder, &copy_vhost(vhost)).await?;
    publish(&mut source, &mut copies).await?;

    let queue = Key::new(Kind::Queue, vhost, QUEUE);
    let mut keeper =
        Keeper::connect(holder.to_vec(), &queue, window_for(DEFAULT_COPY_BYTES)).await?;
    keeper.tracker.set_outage(true);
    let mut recovery = keeper.begin_recovery(None).await?;
    while let RecoveryStep::Recovered(_) =
        keeper.recover(&mut recovery, &ProtectedQueue::default()).await?
    {}
    keeper.end_recovery(recovery).await?;
    let mut target = QueueClient::connect(holder, vhost).await?;
    let (numbers, expected) = (read(&mut target).await?, Vec::from_iter(SETTLED..PUBLISHED));
    if numbers != expected {
        return Err(format!("the messages {numbers:?} were recovered, instead of {expected:?}"));
    }

    let mut returning =
        keeper.begin_return(own).await?.ok_or("the recovered messages were forgotten")?;
    let mut removed = 0;
    while let Some(more) = keeper.take_back(&mut returning).await? {
        removed += more;
    }
    let is_whole = returning.has_made_copies() && removed == numbers.len() as u64;
    tokio::try_join!(
        returning.end(),
        keeper.close(),
        source.close(),
        copies.close(),
        target.close()
    )?;
    is_whole
        .then_some(removed)
        .ok_or_else(|| format!("only {removed} of them were taken back, or they got no copies"))
}
