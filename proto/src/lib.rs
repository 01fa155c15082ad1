//! Tandem's gRPC API, generated from `tandem/v1/*.proto`.
//!
//! Messages gain fields over time. Build them with `..Default::default()`.

mod codec;

/// The package `tandem.v1`.
#[allow(missing_docs, clippy::too_many_lines, clippy::doc_lazy_continuation)]
pub mod v1 {
    tonic::include_proto!("tandem.v1");

    macro_rules! secret {
        ($($message:ident),+) => {$(
            /// Shows no field, since one of them holds a secret.
            impl std::fmt::Debug for $message {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    f.debug_struct(stringify!($message)).finish_non_exhaustive()
                }
            }
        )+};
    }

    secret!(ApplyRequest, CheckKeyRequest, IssueKeyResponse, SetWebhookRequest);
}

/// The encoded `FileDescriptorSet` of the API, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The `edge_version` of this release's proxy and SDK.
pub const EDGE_VERSION: u32 = 2;
