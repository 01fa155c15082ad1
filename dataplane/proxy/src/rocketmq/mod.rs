//! The listener for RocketMQ's clients, to which it is the name server and every broker.

mod desk;
mod lines;
mod session;

use std::net::SocketAddr;
use std::time::Duration;

pub(crate) use desk::Desk;
use futures::stream::FuturesUnordered;
use futures::{SinkExt, StreamExt};
use session::Session;
use tandem_relay::Stream;
use tandem_remoting::{Command, FRAME_BYTES, code, frames};
use tokio::time::{Instant, sleep_until, timeout};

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
/// How long sends in flight get when the proxy stops.
const STOP_LIMIT: Duration = Duration::from_secs(5);

pub(crate) async fn serve(
    proxy: &Proxy,
    desk: &Desk,
    stream: Box<dyn Stream>,
    (peer, local): (SocketAddr, SocketAddr),
) {
    let entry = proxy.roster.enter_as(peer, String::new(), Subject::Route(desk.route.clone()));
    let (session, mut asked) = Session::new(desk, entry, local);
    let (mut socket, mut pending) = (frames(stream), FuturesUnordered::new());
    let (mut bytes, mut writes, mut deadline, mut is_stopping) =
        (0, 0_usize, Instant::now() + IDLE_LIMIT, false);
    let cause = loop {
        if is_stopping && writes == 0 {
            return;
        }
        let has_room = !is_stopping && pending.len() < IN_FLIGHT && bytes < IN_FLIGHT_BYTES;
        let outgoing: Option<Command> = tokio::select! {
            frame = socket.next(), if has_room => {
                let frame = match frame {
                    Some(Ok(frame)) => frame.freeze(),
                    Some(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => break "a frame is too long".to_owned(),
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
            () = sleep_until(deadline) => return,
        };
        if let Some(command) = outgoing
            && !matches!(timeout(WRITE_LIMIT, socket.send(command.encode())).await, Ok(Ok(())))
        {
            break "it does not take what it is sent".to_owned();
        }
    };
    metrics::counter!("tandem_proxy_closed_total", "code" => "501").increment(1);
    tracing::warn!(%peer, cause, "closed a client's connection");
}
