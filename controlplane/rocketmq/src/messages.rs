//! Sends and reads Tandem's own messages: those of the probe, and those of drills.
//!
//! They go to a topic that every broker has for tests, so that nothing is created and no application reads them.

use std::time::{Duration, SystemTime};

use tandem_remoting::code::{self, reply};
use tandem_remoting::{Command, message_bodies};

use crate::client::missing_field;
use crate::{Broker, RemotingError};

pub(crate) const TEST_TOPIC: &str = "BenchmarkTest";
pub(crate) const PROBE_QUEUE: u32 = 0;
const DRILL_QUEUE: u32 = 1;
/// How long a broker holds a drill's pull while there is no message.
const PULL_WAIT: Duration = Duration::from_secs(1);

/// Returns the request that sends `body` to a queue of the test topic.
pub(crate) fn send_request(queue: u32, body: &str) -> Command {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    // Without WAIT, a broker would not wait for its disk or its slave, as it does for an application.
    let fields = [
        ("a", "tandem"),
        ("b", TEST_TOPIC),
        ("c", "TBW102"),
        ("d", "1"),
        ("f", "0"),
        ("h", "0"),
        ("i", "WAIT\u{1}true\u{2}"),
    ];
    let request = fields
        .iter()
        .fold(Command::request(code::SEND_V2), |it, (name, value)| it.with(name, value));
    request.with("e", queue).with("g", now).with_body(body.to_owned())
}

/// Returns the request that pulls up to `most` messages with `tag`. It commits no offset.
pub(crate) fn pull_request(
    (topic, queue, offset): (&str, u32, u64),
    tag: &str,
    most: u32,
    wait: Duration,
) -> Command {
    const MAY_WAIT: u32 = 2;
    const WITH_SUBSCRIPTION: u32 = 4;
    Command::request(code::PULL)
        .with("consumerGroup", "TOOLS_CONSUMER")
        .with("topic", topic)
        .with("queueId", queue)
        .with("queueOffset", offset)
        .with("subscription", tag)
        .with("expressionType", "TAG")
        .with("subVersion", 0)
        .with("maxMsgNums", most)
        .with("commitOffset", 0)
        .with("suspendTimeoutMillis", wait.as_millis())
        .with("sysFlag", WITH_SUBSCRIPTION | if wait.is_zero() { 0 } else { MAY_WAIT })
}

/// The reply codes of a pull that found no message.
pub(crate) const NOTHING_PULLED: [i32; 3] =
    [reply::NO_MESSAGE, reply::NO_MATCH, reply::OFFSET_MOVED];

pub(crate) fn next_offset(pulled: &Command) -> Result<u64, RemotingError> {
    let next = pulled.field("nextBeginOffset").and_then(|next| next.parse().ok());
    next.ok_or_else(|| missing_field("nextBeginOffset"))
}

impl Broker {
    /// Sends one message of a drill, and returns once it is stored.
    pub async fn send_drill_message(&self, body: &str) -> Result<(), RemotingError> {
        self.client.call(send_request(DRILL_QUEUE, body), &reply::PARTLY_STORED).await.map(drop)
    }
}

/// A position among one broker's drill messages. It outlasts a connection.
#[derive(Default)]
pub struct DrillReader {
    offset: Option<u64>,
}

impl DrillReader {
    /// Returns the next messages, of which there may be none. The first call returns none, and finds the queue's end.
    pub async fn read(&mut self, broker: &Broker) -> Result<Vec<String>, RemotingError> {
        let Some(offset) = self.offset else {
            let end = broker.offset(Command::request(code::MAX_OFFSET), TEST_TOPIC, DRILL_QUEUE);
            self.offset = Some(end.await?);
            return Ok(Vec::new());
        };
        let request = pull_request((TEST_TOPIC, DRILL_QUEUE, offset), "*", 32, PULL_WAIT);
        let pulled = match broker.client.call(request, &NOTHING_PULLED).await {
            // A broker looks for pulls that have waited long enough only every 5 s.
            Err(RemotingError::Silent) => {
                broker.offset(Command::request(code::MAX_OFFSET), TEST_TOPIC, DRILL_QUEUE).await?;
                return Ok(Vec::new());
            }
            pulled => pulled?,
        };
        let bodies = message_bodies(&pulled.body).ok_or_else(|| missing_field("whole messages"))?;
        self.offset = Some(next_offset(&pulled)?);
        Ok(bodies.into_iter().map(|body| String::from_utf8_lossy(body).into_owned()).collect())
    }
}
