//! Declares and deletes a queue, again and again. A broker can confirm publishes while those hang.

use std::sync::Arc;
use std::time::Duration;

use amq_protocol::frame::AMQPFrame;
use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::{AMQPValue, FieldTable};
use rustls::ClientConfig;
use tandem_core::topology::{OWN_VHOST, TRIAL_QUEUE_PREFIX};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::BrokerAccess;
use crate::amqp::{Connection, Failure, PUBLISHING};
use crate::sightings::Sightings;

const INTERVAL: Duration = Duration::from_secs(5);
/// How long a declaration and a deletion may take together. A busy broker needs a second or two.
const HANG_LIMIT: Duration = Duration::from_secs(10);
const LOGIN_LIMIT: Duration = Duration::from_secs(5);
/// Half of what the broker was promised.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// It runs only in Tandem's own vhost, where no policy of the user's can give the queue a link.
pub(crate) async fn run(access: &BrokerAccess, tls: &Arc<ClientConfig>, sightings: &Sightings) {
    loop {
        sleep(INTERVAL).await;
        if sightings.confirms_in_own_vhost()
            && let Ok(Ok(connection)) =
                timeout(LOGIN_LIMIT, Connection::open(access, OWN_VHOST, tls)).await
        {
            let _ = repeat(connection, sightings).await;
        }
        sightings.declarations_hang(false);
    }
}

/// A trial that hangs is waited for, since another would only hang beside it.
async fn repeat(mut connection: Connection, sightings: &Sightings) -> Result<(), Failure> {
    use queue::AMQPMethod::{Declare, Delete, DeleteOk};

    let name = format!("{TRIAL_QUEUE_PREFIX}{:016x}", rand::random::<u64>());
    // A broker's default type may be one that cannot be exclusive.
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
    let trial = [
        Declare(queue::Declare {
            queue: name.as_str().into(),
            exclusive: true,
            arguments,
            ..Default::default()
        }),
        Delete(queue::Delete { queue: name.as_str().into(), ..Default::default() }),
    ];
    let trial = trial.map(|method| AMQPFrame::Method(PUBLISHING, AMQPClass::Queue(method)));
    let (mut asked, mut next, mut beat) = (None, Instant::now(), Instant::now());
    loop {
        tokio::select! {
            biased;
            method = connection.receive() => if let Some(AMQPClass::Queue(DeleteOk(_))) = method? {
                (asked, next) = (None, Instant::now() + INTERVAL);
                sightings.declarations_hang(false);
            },
            () = sleep_until(beat) => {
                beat = Instant::now() + HEARTBEAT;
                connection.send(&[AMQPFrame::Heartbeat]).await?;
                match asked {
                    // The probe has other trouble to report, which explains the wait.
                    Some(_) if !sightings.confirms_in_own_vhost() => asked = Some(Instant::now()),
                    Some(at) => sightings.declarations_hang(at + HANG_LIMIT < Instant::now()),
                    None if Instant::now() >= next => {
                        connection.send(&trial).await?;
                        asked = Some(Instant::now());
                    }
                    None => {}
                }
            }
        }
    }
}
