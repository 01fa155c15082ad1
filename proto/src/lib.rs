//! Tandem's gRPC API, generated from `tandem/v1/*.proto`.
//!
//! Messages gain fields over time. Build them with `..Default::default()`.

/// The package `tandem.v1`.
#[allow(missing_docs, clippy::too_many_lines, clippy::doc_lazy_continuation)]
pub mod v1 {
    tonic::include_proto!("tandem.v1");

    /// Shows no field, since one of them holds passwords.
    impl std::fmt::Debug for ApplyRequest {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.debug_struct("ApplyRequest").finish_non_exhaustive()
        }
    }
}

/// The encoded `FileDescriptorSet` of the API, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
