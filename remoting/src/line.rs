//! A connection to a broker or a name server.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::codec::{Framed, LengthDelimitedCodec};
use tokio_util::task::AbortOnDropHandle;

use crate::{Command, FRAME_BYTES};

/// The frames that wait for the socket. Callers wait behind them.
const UNSENT: usize = 16;

/// Cuts a stream into what [`Command::decode`] reads.
pub fn frames<S: tokio::io::AsyncRead + tokio::io::AsyncWrite>(
    stream: S,
) -> Framed<S, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().max_frame_length(FRAME_BYTES).new_framed(stream)
}

/// `None` once the connection has ended.
type Waiting = Mutex<Option<BTreeMap<i32, oneshot::Sender<Command>>>>;

/// Carries any number of calls at once, and closes when it is dropped. It has no time limits.
pub struct Line {
    unsent: mpsc::Sender<Bytes>,
    waiting: Arc<Waiting>,
    last: AtomicI32,
    _task: AbortOnDropHandle<()>,
}

/// Forgets a call that is given up.
struct Call<'a>(&'a Waiting, i32);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.lock().as_mut().map(|waiting| waiting.remove(&self.1));
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, "the connection was closed")
}

impl Line {
    /// Connects. `on_request` gets what the server itself asks.
    pub async fn open(
        address: &str,
        on_request: impl Fn(Command) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (mut sink, mut stream) = frames(socket).split();
        let (unsent, mut to_send) = mpsc::channel(UNSENT);
        let waiting = Arc::new(Waiting::new(Some(BTreeMap::new())));
        let calls = Arc::clone(&waiting);
        let task = tokio::spawn(async move {
            let read = async {
                loop {
                    let command = Command::decode(stream.next().await?.ok()?.freeze()).ok()?;
                    if !command.is_reply() {
                        on_request(command);
                    } else if let Some(caller) = calls.lock().as_mut()?.remove(&command.opaque) {
                        let _ = caller.send(command);
                    }
                }
            };
            let mut frames = futures::stream::poll_fn(|cx| to_send.poll_recv(cx)).map(Ok);
            tokio::select! {
                _ = sink.send_all(&mut frames) => {}
                None::<()> = read => {}
            }
            *calls.lock() = None;
        });
        Ok(Self { unsent, waiting, last: AtomicI32::new(0), _task: AbortOnDropHandle::new(task) })
    }

    /// Whether the connection has ended.
    pub fn is_closed(&self) -> bool {
        self.waiting.lock().is_none()
    }

    /// Sends what gets no reply.
    pub async fn send(&self, command: &Command) -> io::Result<()> {
        self.unsent.send(command.encode()).await.map_err(|_| closed())
    }

    /// Sends a request, and gives its reply with the request's own `opaque`.
    pub async fn call(&self, mut request: Command) -> io::Result<Command> {
        let call = Call(&self.waiting, self.last.fetch_add(1, Ordering::Relaxed));
        let (own, (caller, reply)) =
            (std::mem::replace(&mut request.opaque, call.1), oneshot::channel());
        self.waiting.lock().as_mut().ok_or_else(closed)?.insert(call.1, caller);
        self.send(&request).await?;
        let mut reply = reply.await.map_err(|_| closed())?;
        reply.opaque = own;
        Ok(reply)
    }
}
