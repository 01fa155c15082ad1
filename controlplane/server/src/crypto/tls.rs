//! The TLS algorithms that nodes and their clients use.

use rustls::ServerConfig;
use rustls::crypto::ring::kx_group;
use rustls::crypto::{CryptoProvider, SupportedKxGroup};

/// The key exchanges that a node accepts. P-384, which rustls would try first, costs many times more. With
/// it, when all edges reconnect at once, they time out faster than the node can let them in.
const KEY_EXCHANGES: [&dyn SupportedKxGroup; 2] = [kx_group::X25519, kx_group::SECP256R1];

/// Returns the TLS provider for clients of a node. It offers the node's key exchanges first, which saves a
/// round trip.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
)]
pub fn tls_provider() -> CryptoProvider {
    let kx_groups = [&KEY_EXCHANGES[..], &[kx_group::SECP384R1]].concat();
    CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() }
}

pub(crate) fn tls_builder()
-> Result<rustls::ConfigBuilder<ServerConfig, rustls::WantsVerifier>, rustls::Error> {
    let provider = CryptoProvider { kx_groups: KEY_EXCHANGES.into(), ..tls_provider() };
    ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()
}
