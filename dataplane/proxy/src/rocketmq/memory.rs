//! Charges RocketMQ's frames to the proxy's memory limit.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use tandem_edge::{Account, Charge, Shortage};
use tandem_remoting::FrameMemory;

/// How often a connection that waits for memory tries again.
const PAUSE: Duration = Duration::from_millis(50);
/// What a request costs while it is handled, beside its bytes.
const REQUEST_OVERHEAD: usize = 4 << 10;

/// The memory of one connection. A frame counts twice, since it is copied when it is passed on.
pub(super) struct ConnectionMemory(pub(super) Account);

impl FrameMemory for ConnectionMemory {
    type Grant = Charge;

    async fn reserve(&self, size: usize) -> io::Result<Charge> {
        loop {
            match self.0.charge(2 * size + REQUEST_OVERHEAD) {
                Ok(charge) => return Ok(charge),
                Err(Shortage::Wait) => tokio::time::sleep(PAUSE).await,
                Err(Shortage::TooLarge(_)) => {
                    let text = "a frame is too long for this proxy's memory limit";
                    return Err(io::Error::new(io::ErrorKind::InvalidData, text));
                }
            }
        }
    }

    fn cover(charge: Charge, frame: Vec<u8>) -> Bytes {
        charge.cover(frame)
    }
}
