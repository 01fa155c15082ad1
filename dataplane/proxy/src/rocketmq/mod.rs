//! Serves RocketMQ clients. To them, the proxy is both the name server and every broker.

mod ordered_sends;
mod peers;
mod session;
mod shared;
mod upstreams;

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::FuturesUnordered;
use futures::{Sink, SinkExt, StreamExt};
use session::Session;
pub(crate) use shared::SharedState;
use tandem_relay::Stream;
use tandem_remoting::{Command, FRAME_BYTES, code, frames};
use tokio::time::{Instant, sleep_until};

use crate::Proxy;
use crate::registry::Subject;

/// The most requests of one client in flight. A consumer has one for each queue that it reads. At the
/// limit, the proxy stops reading from the client.
const MAX_IN_FLIGHT: usize = 8_192;
/// The most bytes of one client's requests and unsent replies, with the same effect.
const MAX_IN_FLIGHT_BYTES: usize = 2 * FRAME_BYTES;
/// How long a client may be silent, as on a broker. Clients send a heartbeat every 30 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a client may leave a frame unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// The most bytes that may wait to be written to a client. Above this, it is disconnected.
const MAX_UNSENT_BYTES: usize = 256 << 20;
const NOT_READING: &str = "the client is not reading the data that the proxy sends";
/// How long sends in flight get when the proxy stops.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Writes the first frame of `outbox`, and returns its size. Until the frame is flushed, an empty one keeps
/// its place in the queue.
fn write_first(
    sink: &mut (impl Sink<Bytes, Error = io::Error> + Unpin),
    outbox: &mut VecDeque<(Bytes, usize)>,
    cx: &mut Context<'_>,
) -> Poll<io::Result<usize>> {
    if let Some((frame, _)) = outbox.front_mut().filter(|(frame, _)| !frame.is_empty()) {
        ready!(sink.poll_ready_unpin(cx))?;
        sink.start_send_unpin(std::mem::take(frame))?;
    }
    ready!(sink.poll_flush_unpin(cx))?;
    Poll::Ready(Ok(outbox.pop_front().map_or(0, |(_, size)| size)))
}

pub(crate) async fn serve(
    proxy: &Proxy,
    shared: &SharedState,
    stream: Box<dyn Stream>,
    (peer, local): (SocketAddr, SocketAddr),
) {
    let entry =
        proxy.registry.register_named(peer, String::new(), Subject::Route(shared.route.clone()));
    let (session, mut broker_requests) = Session::new(shared, entry, local);
    let ((mut sink, mut socket), mut pending) = (frames(stream).split(), FuturesUnordered::new());
    // Requests keep running while a frame is written, because other clients may be waiting for a route that
    // they fetch.
    let (mut outbox, mut unsent, mut last_write) = (VecDeque::new(), 0, Instant::now());
    let (mut bytes, mut writes, mut deadline, mut is_stopping) =
        (0, 0_usize, Instant::now() + IDLE_TIMEOUT, false);
    let cause = loop {
        if is_stopping && writes == 0 && outbox.is_empty() {
            return;
        }
        let has_room =
            !is_stopping && pending.len() < MAX_IN_FLIGHT && bytes + unsent < MAX_IN_FLIGHT_BYTES;
        let outgoing: Option<Command> = tokio::select! {
            frame = socket.next(), if has_room => {
                let frame = match frame {
                    Some(Ok(frame)) => frame.freeze(),
                    Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => break "a frame is too long".to_owned(),
                    _ => return,
                };
                let size = frame.len();
                let command = match Command::decode(frame) {
                    Ok(command) => command,
                    Err(error) => break format!("a frame is malformed: {error}"),
                };
                let write = usize::from(!matches!(command.code, code::PULL | code::LITE_PULL | code::POP));
                (bytes, writes, deadline) = (bytes + size, writes + write, Instant::now() + IDLE_TIMEOUT);
                let session = &session;
                pending.push(async move { (session.handle_client_command(command).await, size, write) });
                None
            }
            Some((answer, size, write)) = pending.next() => {
                (bytes, writes) = (bytes - size, writes - write);
                answer
            }
            Some(request) = broker_requests.recv() => Some(session.handle_broker_request(request)),
            () = proxy.stopping.cancelled(), if !is_stopping => {
                (is_stopping, deadline) = (true, Instant::now() + STOP_TIMEOUT);
                None
            }
            written = std::future::poll_fn(|cx| write_first(&mut sink, &mut outbox, cx)), if !outbox.is_empty() => {
                let Ok(size) = written else { return };
                (unsent, last_write) = (unsent - size, Instant::now());
                None
            }
            () = sleep_until(last_write + WRITE_TIMEOUT), if !outbox.is_empty() => break NOT_READING.to_owned(),
            () = sleep_until(deadline) => return,
        };
        if let Some(frame) = outgoing.map(|command| command.encode()) {
            last_write = if outbox.is_empty() { Instant::now() } else { last_write };
            unsent += frame.len();
            outbox.push_back((frame.clone(), frame.len()));
        }
        if unsent > MAX_UNSENT_BYTES {
            break NOT_READING.to_owned();
        }
    };
    metrics::counter!("tandem_proxy_closed_total", "code" => "501").increment(1);
    tracing::warn!(%peer, cause, "closed a client's connection");
}
