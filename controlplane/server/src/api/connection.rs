//! Serves one gRPC connection in one task.
//!
//! tonic's own server uses a task for each call, and a system call for each response. Here all the calls that
//! are ready are polled together, and their output goes out in one write.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::future::{BoxFuture, poll_fn};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};
use tonic::body::Body;

const STREAMS: u32 = 2_048;
/// After how much silence a caller is pinged. An idle edge reports sooner than that, and so needs no ping.
const PING_AFTER: Duration = Duration::from_secs(17);
const PING_LIMIT: Duration = Duration::from_secs(10);

pub(super) type ResponseFuture = BoxFuture<'static, Result<Response<Body>, Infallible>>;

/// The connection that a call came on.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) ip: IpAddr,
    pub(super) serial: u64,
}

/// A call from within this node has no connection, and gets this blank origin.
impl Default for Origin {
    fn default() -> Self {
        Self { ip: Ipv4Addr::UNSPECIFIED.into(), serial: 0 }
    }
}

impl Origin {
    pub(super) fn of<T>(request: &tonic::Request<T>) -> Self {
        request.extensions().get().copied().unwrap_or_default()
    }
}

/// hyper's executor. It collects new calls for [`serve`] to poll, in place of spawning them.
#[derive(Clone, Default)]
struct NewCalls(Arc<Mutex<Vec<BoxFuture<'static, ()>>>>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for NewCalls {
    fn execute(&self, call: F) {
        self.0.lock().push(call.boxed());
    }
}

/// The socket as hyper sees it. hyper flushes after each large frame; this ignores those flushes, and
/// [`serve`] flushes once.
struct CorkedSocket<S>(Arc<Mutex<BufWriter<S>>>);

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for CorkedSocket<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for CorkedSocket<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_shutdown(context)
    }
}

/// Serves until the caller disconnects, or until `stop` has resolved and the open calls have ended. A handler
/// that blocks holds up the whole connection.
pub(super) async fn serve(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    answer: impl Fn(Request<Incoming>) -> ResponseFuture,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let (socket, new_calls) = (Arc::new(Mutex::new(BufWriter::new(socket))), NewCalls::default());
    let mut builder = http2::Builder::new(new_calls.clone());
    builder.timer(TokioTimer::new()).auto_date_header(false).max_concurrent_streams(STREAMS);
    builder.keep_alive_interval(PING_AFTER).keep_alive_timeout(PING_LIMIT);
    // A caller may cancel all its calls at once.
    builder.max_pending_accept_reset_streams(STREAMS as usize);
    let io = TokioIo::new(CorkedSocket(Arc::clone(&socket)));
    let mut connection = pin!(builder.serve_connection(io, hyper::service::service_fn(answer)));
    let (mut calls, mut stop) = (FuturesUnordered::new(), pin!(stop.fuse()));
    poll_fn(|context| {
        if stop.poll_unpin(context).is_ready() {
            connection.as_mut().graceful_shutdown();
        }
        // Twice at most, so that a caller who never pauses cannot keep the thread.
        for _ in 0..2 {
            calls.extend(new_calls.0.lock().drain(..));
            while let Poll::Ready(Some(())) = calls.poll_next_unpin(context) {}
            if let Poll::Ready(ended) = connection.as_mut().poll(context) {
                return Poll::Ready(Ok(ended?));
            }
            if new_calls.0.lock().is_empty() {
                break;
            }
        }
        if !new_calls.0.lock().is_empty() {
            context.waker().wake_by_ref();
        }
        ready!(Pin::new(&mut *socket.lock()).poll_flush(context))?;
        Poll::Pending
    })
    .await
}
