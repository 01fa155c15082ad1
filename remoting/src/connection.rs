//! A connection to a broker or a name server.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

use crate::{Command, FrameMemory, Tls, read_frame, write_frame};

/// How many frames may wait for the socket. Further senders wait for room.
const SEND_QUEUE_FRAMES: usize = 16;

/// The calls that wait for a reply, by `opaque`. It is `None` once the connection has ended.
type PendingCalls = Mutex<Option<BTreeMap<i32, oneshot::Sender<Command>>>>;

/// A connection that carries any number of calls at once, and closes when it is dropped. It sets no time
/// limits, so callers must.
pub struct RemotingConnection {
    send_queue: mpsc::Sender<Command>,
    pending: Arc<PendingCalls>,
    next_opaque: AtomicI32,
    _task: AbortOnDropHandle<()>,
}

/// Removes a call from the pending ones when its caller finishes or gives up.
struct CallGuard<'a>(&'a PendingCalls, i32);

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.0.lock().as_mut().map(|pending| pending.remove(&self.1));
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, "the connection was closed")
}

impl RemotingConnection {
    /// Connects to `address`. `on_request` is called with each request that the server sends.
    pub async fn open(
        address: &str,
        tls: Option<&Tls>,
        on_request: impl Fn(Command) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        Self::open_within((), Ok, address, tls, on_request).await
    }

    /// Like [`Self::open`], but each frame is read only when `memory` has room for it, and `wrap` gets the
    /// socket first.
    pub async fn open_within<S: AsyncRead + AsyncWrite + Send + Unpin + 'static>(
        memory: impl FrameMemory,
        wrap: impl FnOnce(TcpStream) -> io::Result<S>,
        address: &str,
        tls: Option<&Tls>,
        on_request: impl Fn(Command) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let socket = wrap(socket)?;
        let socket = match tls {
            Some(tls) => Either::Left(Box::new(tls.connect(address, socket).await?)),
            None => Either::Right(socket),
        };
        let (mut reader, mut writer) = tokio::io::split(BufReader::new(socket));
        let (send_queue, mut to_send) = mpsc::channel::<Command>(SEND_QUEUE_FRAMES);
        let pending = Arc::new(PendingCalls::new(Some(BTreeMap::new())));
        let calls = Arc::clone(&pending);
        let task = tokio::spawn(async move {
            let read = async {
                loop {
                    let command =
                        Command::decode(read_frame(&mut reader, &memory).await.ok()?).ok()?;
                    if !command.is_reply() {
                        on_request(command);
                    } else if let Some(caller) = calls.lock().as_mut()?.remove(&command.opaque) {
                        let _ = caller.send(command);
                    }
                }
            };
            let write = async {
                loop {
                    let command = to_send.recv().await?;
                    write_frame(&mut writer, command.encode()).await.ok()?;
                }
            };
            tokio::select! {
                None::<()> = write => {}
                None::<()> = read => {}
            }
            *calls.lock() = None;
        });
        Ok(Self {
            send_queue,
            pending,
            next_opaque: AtomicI32::new(0),
            _task: AbortOnDropHandle::new(task),
        })
    }

    /// Whether the connection has ended.
    pub fn is_closed(&self) -> bool {
        self.pending.lock().is_none()
    }

    /// Sends a command without waiting for a reply.
    pub async fn send(&self, command: &Command) -> io::Result<()> {
        self.send_queue.send(command.clone()).await.map_err(|_| closed())
    }

    /// Sends a request, and returns its reply. The connection uses its own `opaque` on the wire, and puts the
    /// caller's back in the reply.
    pub async fn call(&self, mut request: Command) -> io::Result<Command> {
        let call = CallGuard(&self.pending, self.next_opaque.fetch_add(1, Ordering::Relaxed));
        let (own, (caller, reply)) =
            (std::mem::replace(&mut request.opaque, call.1), oneshot::channel());
        self.pending.lock().as_mut().ok_or_else(closed)?.insert(call.1, caller);
        self.send(&request).await?;
        let mut reply = reply.await.map_err(|_| closed())?;
        reply.opaque = own;
        Ok(reply)
    }
}
