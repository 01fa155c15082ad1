//! Calls with requests that no generated client would make.

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{DecodeContext, WireType, skip_field};
use tandem_client::Connection;
use tonic::client::Grpc;
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

/// A message that is encoded already.
#[derive(Debug)]
struct Encoded(Bytes);

impl prost::Message for Encoded {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.0);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), prost::DecodeError> {
        skip_field(kind, tag, buffer, context)
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

/// Sends `message` as the encoded request of `method`, such as `Admin/Status`. A watch stays open until the
/// returned stream is dropped.
pub async fn call_raw(
    connection: &Connection,
    method: &str,
    message: Bytes,
) -> Result<Streaming<()>, Status> {
    let path = format!("/tandem.v1.{method}").parse().map_err(|_| Status::internal(method))?;
    let mut grpc = Grpc::new(connection.clone());
    grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
    let call = grpc.server_streaming(Request::new(Encoded(message)), path, ProstCodec::default());
    Ok(call.await?.into_inner())
}
