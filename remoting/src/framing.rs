//! Reads and writes frames with their length prefix. No buffer outlives its frame.

use std::io;

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::FRAME_BYTES;

/// Decides when the memory for a frame may be taken.
pub trait FrameMemory: Send + Sync + 'static {
    /// What shows that the memory has been granted.
    type Grant: Send;

    /// Waits until there is room for a frame of `size` bytes.
    fn reserve(&self, size: usize) -> impl Future<Output = io::Result<Self::Grant>> + Send;

    /// Ties the grant to the frame.
    fn cover(grant: Self::Grant, frame: Vec<u8>) -> Bytes;
}

/// Grants every frame at once.
impl FrameMemory for () {
    type Grant = ();

    async fn reserve(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn cover((): (), frame: Vec<u8>) -> Bytes {
        frame.into()
    }
}

/// Reads one frame for [`Command::decode`](crate::Command::decode). It is not safe to cancel.
pub async fn read_frame<M: FrameMemory>(
    reader: &mut (impl AsyncRead + Unpin),
    memory: &M,
) -> io::Result<Bytes> {
    let size = reader.read_u32().await? as usize;
    if size > FRAME_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a frame is too long"));
    }
    let (grant, mut frame) = (memory.reserve(size).await?, vec![0; size]);
    reader.read_exact(&mut frame).await?;
    Ok(M::cover(grant, frame))
}

/// Writes and flushes one frame from [`Command::encode`](crate::Command::encode). It is not safe to cancel.
pub async fn write_frame(writer: &mut (impl AsyncWrite + Unpin), frame: Bytes) -> io::Result<()> {
    let size = (frame.len() as u32).to_be_bytes();
    writer.write_all_buf(&mut Buf::chain(&size[..], frame)).await?;
    writer.flush().await
}
