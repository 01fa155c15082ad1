//! The listener for RocketMQ's clients, to which it is the name server and every broker.

mod desk;
mod lines;
mod session;

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
pub(crate) use desk::Desk;
use futures::stream::FuturesUnordered;
use futures::{Sink, SinkExt, StreamExt};
use session::Session;
use tandem_relay::Stream;
use tandem_remoting::{Command, FRAME_BYTES, code, frames};
use tokio::time::{Instant, sleep_until};

use crate::Proxy;
use crate::roster::Subject;

/// One client's requests under way. Each queue that it reads has one. Past this it is not read.
const IN_FLIGHT: usize = 8_192;
/// The same for their bytes.
const IN_FLIGHT_BYTES: usize = 2 * FRAME_BYTES;
/// As in a broker. Clients send a heartbeat every 30 s.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
/// How long a client may leave a frame untaken.
const WRITE_LIMIT: Duration = Duration::from_secs(30);
/// The replies that wait for it. Past this it is closed.
const UNSENT_BYTES: usize = 256 << 20;
const NOT_TAKEN: &str = "it does not take what it is sent";
/// How long sends in flight get when the proxy stops.
const STOP_LIMIT: Duration = Duration::from_secs(5);

/// Writes the first frame, and gives its size. An empty one stands in for it until it is flushed.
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
    desk: &Desk,
    stream: Box<dyn Stream>,
    (peer, local): (SocketAddr, SocketAddr),
) {
    let entry = proxy.roster.enter_as(peer, String::new(), Subject::Route(desk.route.clone()));
    let (session, mut asked) = Session::new(desk, entry, local);
    let ((mut sink, mut socket), mut pending) = (frames(stream).split(), FuturesUnordered::new());
    // Requests go on while a frame is written, since other clients may wait for what they look up.
    let (mut outbox, mut unsent, mut taken) = (VecDeque::new(), 0, Instant::now());
    let (mut bytes, mut writes, mut deadline, mut is_stopping) =
        (0, 0_usize, Instant::now() + IDLE_LIMIT, false);
    let cause = loop {
        if is_stopping && writes == 0 && outbox.is_empty() {
            return;
        }
        let has_room =
            !is_stopping && pending.len() < IN_FLIGHT && bytes + unsent < IN_FLIGHT_BYTES;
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
                let write = usize::from(!matches!(command.code, code::PULL | code::LITE_PULL));
                (bytes, writes, deadline) = (bytes + size, writes + write, Instant::now() + IDLE_LIMIT);
                let session = &session;
                pending.push(async move { (session.take(command).await, size, write) });
                None
            }
            Some((answer, size, write)) = pending.next() => {
                (bytes, writes) = (bytes - size, writes - write);
                answer
            }
            Some(request) = asked.recv() => Some(session.ask_client(request)),
            () = proxy.stopping.cancelled(), if !is_stopping => {
                (is_stopping, deadline) = (true, Instant::now() + STOP_LIMIT);
                None
            }
            written = std::future::poll_fn(|cx| write_first(&mut sink, &mut outbox, cx)), if !outbox.is_empty() => {
                let Ok(size) = written else { return };
                (unsent, taken) = (unsent - size, Instant::now());
                None
            }
            () = sleep_until(taken + WRITE_LIMIT), if !outbox.is_empty() => break NOT_TAKEN.to_owned(),
            () = sleep_until(deadline) => return,
        };
        if let Some(frame) = outgoing.map(|command| command.encode()) {
            taken = if outbox.is_empty() { Instant::now() } else { taken };
            unsent += frame.len();
            outbox.push_back((frame.clone(), frame.len()));
        }
        if unsent > UNSENT_BYTES {
            break NOT_TAKEN.to_owned();
        }
    };
    metrics::counter!("tandem_proxy_closed_total", "code" => "501").increment(1);
    tracing::warn!(%peer, cause, "closed a client's connection");
}
