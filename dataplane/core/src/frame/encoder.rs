//! Turns frames into bytes a little at a time, so that a slow reader causes no second copy of its messages.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::{
    BODY, Content, END, FRAME_BYTES, Frame, HEARTBEAT, USUAL_METHOD_BYTES, body_bytes, put,
    put_frame_header,
};

/// How much is encoded ahead of the socket.
const BUFFER_BYTES: usize = 31 << 10;

/// The frames that wait to be written to one connection. Write [`Self::unsent`], and then call
/// [`Self::advance`].
#[derive(Debug)]
pub struct Encoder {
    /// The largest frame that the peer accepts.
    pub frame_max: u32,
    waiting: VecDeque<Frame>,
    waiting_bytes: usize,
    /// The rest of the body that is being encoded, its channel, and how much of it the open frame still takes.
    body: (Bytes, u16, usize),
    buffer: BytesMut,
}

impl Default for Encoder {
    fn default() -> Self {
        let (waiting, waiting_bytes, body, buffer) = Default::default();
        Self { frame_max: FRAME_BYTES, waiting, waiting_bytes, body, buffer }
    }
}

fn estimated_size(frame: &Frame) -> usize {
    USUAL_METHOD_BYTES + frame.content.as_ref().map_or(0, Content::size)
}

impl Encoder {
    /// Queues a frame.
    pub fn push(&mut self, frame: Frame) {
        self.waiting_bytes += estimated_size(&frame);
        self.waiting.push_back(frame);
    }

    /// Queues a heartbeat, unless other bytes wait and so serve as one.
    pub fn push_heartbeat(&mut self) {
        if self.is_empty() {
            put(&mut self.buffer, HEARTBEAT, 0, &[]);
        }
    }

    /// Returns roughly how many bytes wait.
    pub fn len(&self) -> usize {
        self.buffer.len() + self.body.0.len() + self.waiting_bytes
    }

    /// Whether nothing waits.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the next bytes to write.
    pub fn unsent(&mut self) -> &[u8] {
        if self.buffer.is_empty() {
            self.buffer.reserve(self.len().min(BUFFER_BYTES) + 4 * USUAL_METHOD_BYTES);
            while self.buffer.len() < BUFFER_BYTES && self.encode_more() {}
        }
        &self.buffer
    }

    /// Drops `count` bytes that have been written.
    pub fn advance(&mut self, count: usize) {
        self.buffer.advance(count);
        if self.is_empty() {
            self.buffer = BytesMut::new();
            self.waiting.shrink_to(16);
        }
    }

    /// Encodes the start of a frame, or a piece of its body. Returns false if nothing is left.
    fn encode_more(&mut self) -> bool {
        let (body, channel, open) = &mut self.body;
        if body.is_empty() {
            let Some(frame) = self.waiting.pop_front() else { return false };
            self.waiting_bytes -= estimated_size(&frame);
            // Encoding cannot fail for a frame that was decoded from a peer or built by the edge.
            if frame.encode_up_to_body(&mut self.buffer).is_ok() {
                (*body, *channel) = (frame.content.unwrap_or_default().body, frame.channel);
            }
        } else {
            if *open == 0 {
                *open = body.len().min(body_bytes(self.frame_max));
                put_frame_header(&mut self.buffer, BODY, *channel, *open);
            }
            let count = (*open).min(BUFFER_BYTES.saturating_sub(self.buffer.len()));
            self.buffer.extend_from_slice(&body[..count]);
            body.advance(count);
            *open -= count;
            if *open == 0 {
                self.buffer.put_u8(END);
            }
        }
        if body.is_empty() {
            // Even an empty slice keeps its message in memory.
            *body = Bytes::new();
        }
        true
    }
}
