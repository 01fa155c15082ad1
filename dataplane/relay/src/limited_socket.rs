//! Limits what the kernel holds for a stalled socket, which is otherwise megabytes, and is charged to the control group.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::SockRef;
use tandem_edge::{Charge, MemoryBudget, MemoryPool};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Instant;

const SMALL_BYTES: usize = 64 << 10;
/// The most that Linux allows by default.
const LARGE_BYTES: usize = 416 << 10;
/// How much may wait unsent in the kernel. What is in flight is not limited.
const UNSENT_BYTES: u32 = 16 << 10;
/// A socket is busy if it brings that many bytes in that time.
const BUSY: (usize, Duration) = (256 << 10, Duration::from_secs(1));

mod option {
    use nix::{libc, setsockopt_impl, sockopt_impl};

    sockopt_impl!(WindowClamp, SetOnly, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, usize);
}

/// A socket with a small receive buffer. While it is busy it has a large one, if the budget has one left.
pub struct LimitedSocket {
    socket: TcpStream,
    /// With `None`, the kernel sizes the buffers.
    pool: Option<MemoryPool>,
    large: Option<Charge>,
    /// The bytes that have been read since that time.
    read: (usize, Instant),
}

impl LimitedSocket {
    /// Limits the buffers of `socket`, if `memory` asks for that.
    pub fn new(socket: TcpStream, memory: &MemoryBudget) -> io::Result<Self> {
        let pool = memory.large_sockets.clone();
        let this = Self { socket, pool, large: None, read: (0, Instant::now()) };
        if this.pool.is_some() {
            SockRef::from(&this.socket).set_tcp_notsent_lowat(UNSENT_BYTES)?;
            this.resize()?;
        }
        Ok(this)
    }

    fn resize(&self) -> io::Result<()> {
        let bytes = if self.large.is_some() { LARGE_BYTES } else { SMALL_BYTES };
        // Linux doubles the size that it is given, and does not widen the window to match.
        SockRef::from(&self.socket).set_recv_buffer_size(bytes / 2)?;
        Ok(nix::sys::socket::setsockopt(&self.socket, option::WindowClamp, &bytes)?)
    }

    /// An idle socket gives its large buffer back at its next heartbeat.
    fn count(&mut self, bytes: usize) -> io::Result<()> {
        let Some(pool) = &self.pool else { return Ok(()) };
        self.read.0 += bytes;
        let (is_busy, was_large) = (self.read.0 >= BUSY.0, self.large.is_some());
        if !is_busy && self.read.1.elapsed() < BUSY.1 {
            return Ok(());
        }
        self.read = (0, Instant::now());
        if is_busy != was_large {
            self.large =
                is_busy.then(|| pool.account().charge_urgently(LARGE_BYTES).ok()).flatten();
        }
        if self.large.is_some() == was_large { Ok(()) } else { self.resize() }
    }
}

impl AsyncRead for LimitedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        Poll::Ready(self.count(buffer.filled().len() - before))
    }
}

impl AsyncWrite for LimitedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
#[tokio::test]
async fn only_a_busy_socket_has_a_large_buffer() -> io::Result<()> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let socket = TcpStream::connect(listener.local_addr()?).await?;
    let mut socket = LimitedSocket::new(socket, &MemoryBudget::new(512 << 20))?;
    let sizes = |it: &LimitedSocket| {
        let charged = it.pool.as_ref().map(MemoryPool::used);
        (SockRef::from(&it.socket).recv_buffer_size().ok(), charged)
    };
    socket.count(1_000)?;
    assert_eq!(sizes(&socket), (Some(SMALL_BYTES), Some(0)));
    socket.count(BUSY.0)?;
    assert_eq!(sizes(&socket), (Some(LARGE_BYTES), Some(LARGE_BYTES)));
    socket.read.1 -= BUSY.1;
    socket.count(8)?;
    assert_eq!(sizes(&socket), (Some(SMALL_BYTES), Some(0)));
    Ok(())
}
