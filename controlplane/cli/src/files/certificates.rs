//! The control plane's own certificate authority, which issues the nodes' certificates.

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

const DAY: std::time::Duration = std::time::Duration::from_secs(24 * 3600);
const CA_DAYS: u32 = 20 * 365;
const NODE_DAYS: u32 = 5 * 365;

/// Generates a P-256 key. A handshake with rcgen's default, P-384, costs many times more, and thousands of
/// edges may reconnect at once.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// A certificate and its key, as PEM.
pub(crate) struct Pem {
    pub(crate) certificate: String,
    pub(crate) key: String,
}

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub(crate) pem: Pem,
}

fn params(common_name: &str, names: Vec<String>, days: u32) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    // Valid from yesterday, for hosts whose clocks are behind.
    params.not_before = (std::time::SystemTime::now() - DAY).into();
    params.not_after = params.not_before + DAY * days;
    Ok(params)
}

fn authority_params() -> anyhow::Result<CertificateParams> {
    let mut params = params("Tandem CA", Vec::new(), CA_DAYS)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

impl Authority {
    pub(crate) fn generate() -> anyhow::Result<Self> {
        let (params, key) = (authority_params()?, new_key()?);
        let pem = Pem { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() };
        Ok(Self { issuer: Issuer::new(params, key), pem })
    }

    /// Loads a CA that [`Self::generate`] made. `trusted` holds its certificate, and may hold older CAs
    /// after it.
    pub(crate) fn load(trusted: &str, key: &str) -> anyhow::Result<Self> {
        let issuer = Issuer::new(
            authority_params()?,
            KeyPair::from_pem(key).context("ca.key cannot be used")?,
        );
        Ok(Self { issuer, pem: Pem { certificate: trusted.to_owned(), key: key.to_owned() } })
    }

    /// Issues a certificate for the node's name, which other nodes check, and for its host, which clients
    /// check.
    pub(crate) fn issue(&self, node: &str, host: &str) -> anyhow::Result<Pem> {
        let mut params = params(node, vec![node.to_owned(), host.to_owned()], NODE_DAYS)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = new_key()?;
        Ok(Pem {
            certificate: params.signed_by(&key, &self.issuer)?.pem(),
            key: key.serialize_pem(),
        })
    }
}
