//! The control plane's own CA.

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

const DAY: std::time::Duration = std::time::Duration::from_secs(24 * 3600);
const CA_DAYS: u32 = 20 * 365;
const NODE_DAYS: u32 = 5 * 365;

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
    // From yesterday, for hosts whose clocks are behind.
    params.not_before = (std::time::SystemTime::now() - DAY).into();
    params.not_after = params.not_before + DAY * days;
    Ok(params)
}

impl Authority {
    pub(crate) fn generate() -> anyhow::Result<Self> {
        let mut params = params("Tandem CA", Vec::new(), CA_DAYS)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        let pem = Pem { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() };
        Ok(Self { issuer: Issuer::new(params, key), pem })
    }

    /// Peers check a node's name, and everyone else its host.
    pub(crate) fn issue(&self, node: &str, host: &str) -> anyhow::Result<Pem> {
        let mut params = params(node, vec![node.to_owned(), host.to_owned()], NODE_DAYS)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok(Pem {
            certificate: params.signed_by(&key, &self.issuer)?.pem(),
            key: key.serialize_pem(),
        })
    }
}
