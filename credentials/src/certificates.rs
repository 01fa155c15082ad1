//! Reads PEM files. No error quotes one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::{ResolvesClientCert, Resumption, WantsClientCert};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ConfigBuilder, SignatureScheme};
use tandem_textfile::{Mistake, TextFile};

use crate::{Reloaded, Validity};

/// Reads a file of one or more certificates.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Mistake> {
    let file = TextFile::read(path)?;
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(file.text().as_bytes()).collect();
    let all = all.ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| file.mistake("", "the file must hold PEM certificates"))
}

/// Reads a certificate chain and its private key, and checks that they belong together.
pub fn read_identity(chain: &Path, key: &Path) -> Result<CertifiedKey, Mistake> {
    let (chain, file) = (read_certificates(chain)?, TextFile::read(key)?);
    let key = PrivateKeyDer::from_pem_slice(file.text().as_bytes())
        .map_err(|_| file.mistake("", "the key file holds no PEM private key"))?;
    #[expect(deprecated, reason = "ring builds with a C compiler alone")]
    let provider = rustls::crypto::ring::default_provider();
    CertifiedKey::from_der(chain, key, &provider).map_err(|error| {
        file.mistake("", format!("the certificate and key cannot be used: {error}"))
    })
}

/// Returns the common name of the certificate's subject, if it has exactly one.
pub fn common_name(certificate: &CertificateDer<'_>) -> Option<String> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let [name] = Vec::from_iter(parsed.subject().iter_common_name())[..] else { return None };
    name.as_str().ok().map(str::to_owned)
}

/// The certificate that is shown to a broker that asks for one. Each handshake uses the newest in its files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientCertificate(Reloaded<CertifiedKey>);

impl ClientCertificate {
    /// Reads the chain and its key, and follows both files.
    pub fn follow(chain: PathBuf, key: PathBuf) -> Result<Self, Mistake> {
        Reloaded::new(vec![chain.clone(), key.clone()], move || read_identity(&chain, &key))
            .map(Self)
    }

    /// Returns when the current chain is valid.
    pub fn validity(&self) -> Option<Validity> {
        Validity::of_chain(&self.0.get().cert)
    }

    /// Finishes a client's TLS settings, with `certificate` or with none.
    pub fn configure(
        certificate: Option<&Self>,
        builder: ConfigBuilder<ClientConfig, WantsClientCert>,
    ) -> ClientConfig {
        let Some(certificate) = certificate else { return builder.with_no_client_auth() };
        let mut config = builder.with_client_cert_resolver(Arc::new(certificate.clone()));
        // A resumed session would keep the identity of the certificate that it began with.
        config.resumption = Resumption::disabled();
        config
    }
}

impl ResolvesClientCert for ClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.0.get())
    }

    fn has_certs(&self) -> bool {
        true
    }
}
