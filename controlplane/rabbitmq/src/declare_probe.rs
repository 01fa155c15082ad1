//! The declare probe: it declares and deletes a queue in a loop. A broker can still confirm publishes while
//! those operations hang.

use std::sync::Arc;
use std::time::Duration;

use amq_protocol::frame::AMQPFrame;
use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::{AMQPValue, FieldTable};
use rustls::ClientConfig;
use tandem_core::objects::{OWN_VHOST, TRIAL_QUEUE_PREFIX};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::BrokerAccess;
use crate::amqp::{Connection, ConnectionError, PUBLISH_CHANNEL};
use crate::tracker::ObservationTracker;

const INTERVAL: Duration = Duration::from_secs(5);
/// How long a declaration and a deletion may take together. A busy broker needs a second or two.
const HANG_LIMIT: Duration = Duration::from_secs(10);
const LOGIN_LIMIT: Duration = Duration::from_secs(5);
/// Half the heartbeat interval that was agreed with the broker.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Probes forever, but only while the publish probe works in Tandem's own vhost. There, no user's policy can
/// federate the queue.
pub(crate) async fn run(
    access: &BrokerAccess,
    tls: &Arc<ClientConfig>,
    tracker: &ObservationTracker,
) {
    loop {
        sleep(INTERVAL).await;
        if tracker.confirms_in_own_vhost()
            && let Ok(Ok(connection)) =
                timeout(LOGIN_LIMIT, Connection::open(access, OWN_VHOST, tls)).await
        {
            let _ = repeat(connection, tracker).await;
        }
        tracker.set_declarations_hang(false);
    }
}

/// Probes on one connection until it fails. An attempt that hangs is waited for, since a second would hang
/// too.
async fn repeat(
    mut connection: Connection,
    tracker: &ObservationTracker,
) -> Result<(), ConnectionError> {
    use queue::AMQPMethod::{Declare, Delete, DeleteOk};

    let name = format!("{TRIAL_QUEUE_PREFIX}{:016x}", rand::random::<u64>());
    // Set the type, since the broker's default may be one that cannot be exclusive.
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
    let frames = [
        Declare(queue::Declare {
            queue: name.as_str().into(),
            exclusive: true,
            arguments,
            ..Default::default()
        }),
        Delete(queue::Delete { queue: name.as_str().into(), ..Default::default() }),
    ];
    let frames = frames.map(|method| AMQPFrame::Method(PUBLISH_CHANNEL, AMQPClass::Queue(method)));
    let (mut asked, mut next, mut heartbeat_at) = (None, Instant::now(), Instant::now());
    loop {
        tokio::select! {
            biased;
            method = connection.receive() => if let Some(AMQPClass::Queue(DeleteOk(_))) = method? {
                (asked, next) = (None, Instant::now() + INTERVAL);
                tracker.set_declarations_hang(false);
            },
            () = sleep_until(heartbeat_at) => {
                heartbeat_at = Instant::now() + HEARTBEAT;
                connection.send(&[AMQPFrame::Heartbeat]).await?;
                match asked {
                    // The publish probe is failing too, which explains the wait, so restart the clock.
                    Some(_) if !tracker.confirms_in_own_vhost() => asked = Some(Instant::now()),
                    Some(at) => tracker.set_declarations_hang(at + HANG_LIMIT < Instant::now()),
                    None if Instant::now() >= next => {
                        connection.send(&frames).await?;
                        asked = Some(Instant::now());
                    }
                    None => {}
                }
            }
        }
    }
}
