//! TLS to a broker or a name server.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// What a server's certificate must show.
///
/// Name servers list brokers by IP address, and RocketMQ's own clients do not check a certificate's names. So the
/// certificates of many clusters would fail the full check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CertificateCheck {
    /// That a trusted CA has signed it, for the server's address.
    Full,
    /// That a trusted CA has signed it.
    Ca,
    /// Nothing. A broker without a certificate of its own makes a new one each time it starts.
    None,
}

/// The settings of a TLS client. Clones share them.
#[derive(Clone)]
pub struct Tls(TlsConnector);

impl Tls {
    /// Returns settings that trust the CAs in `ca_pem` or, if that is empty and the check is full, the system's. Those
    /// sign for anyone, so their signature alone shows nothing.
    pub fn new(check: CertificateCheck, ca_pem: &str) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match ca_pem {
            "" if check == CertificateCheck::Full => rustls_native_certs::load_native_certs().certs,
            pem => CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect(),
        });
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let verifier =
            Verifier { check, roots, algorithms: provider.signature_verification_algorithms };
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        Ok(Self(Arc::new(config).into()))
    }

    /// Makes the handshake with the server at `address`. A refused certificate is an `InvalidData` error.
    pub(crate) async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        address: &str,
        socket: S,
    ) -> io::Result<TlsStream<S>> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        self.0.connect(name.map_err(io::Error::other)?, socket).await
    }
}

#[derive(Debug)]
struct Verifier {
    check: CertificateCheck,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.check != CertificateCheck::None {
            let (parsed, algorithms) =
                (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                algorithms,
            )?;
            if self.check == CertificateCheck::Full {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
