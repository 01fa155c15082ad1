//! Keeps a socket's memory small: its buffers exist only while they hold bytes.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Poll, ready};

use bytes::BytesMut;
use tandem_edge::Encoder;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

/// The most bytes of one read. A connection that must wait keeps that much in memory.
const READ_BYTES: usize = 32 << 10;

/// The first bytes of every AMQP 0-9-1 connection.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";

/// A socket, with TLS or without.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Reads the available bytes into `unread`, and fails at the end of the stream. It is safe to cancel.
pub async fn read_some(
    stream: &mut (impl AsyncRead + Unpin),
    unread: &mut BytesMut,
) -> io::Result<()> {
    if unread.is_empty() {
        *unread = BytesMut::new();
    }
    poll_fn(|context| {
        let mut space = [const { MaybeUninit::uninit() }; READ_BYTES];
        let mut read = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut *stream).poll_read(context, &mut read))?;
        if read.filled().is_empty() {
            return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
        }
        unread.extend_from_slice(read.filled());
        Poll::Ready(Ok(()))
    })
    .await
}

/// Writes some of what `out` holds. It is safe to cancel.
pub async fn write_some(
    stream: &mut (impl AsyncWrite + Unpin),
    out: &mut Encoder,
) -> io::Result<()> {
    let count = stream.write(out.unsent()).await?;
    out.advance(count);
    if count == 0 && !out.is_empty() { Err(io::ErrorKind::WriteZero.into()) } else { Ok(()) }
}

/// Writes and flushes all that `out` holds.
pub async fn write_all(
    stream: &mut (impl AsyncWrite + Unpin),
    out: &mut Encoder,
) -> io::Result<()> {
    while !out.is_empty() {
        write_some(stream, out).await?;
    }
    stream.flush().await
}
