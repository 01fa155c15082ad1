//! How a cluster of the lab is set up.

use std::path::Path;
use std::process::Command;

use tandem_remoting::{CertificateCheck, RemotingConnection, Tls};

use super::java;
use crate::Host;

/// What the servers of a cluster show to clients, if they accept only TLS.
#[derive(Clone)]
pub enum Certificate {
    /// The one that each server makes for itself by default.
    SelfSigned,
    /// One from this CA, as PEM, with its key. Like many in the field, it does not name the servers' addresses.
    Signed {
        /// The CA's certificate.
        ca: String,
        /// The servers' certificate.
        own: String,
        /// The servers' key.
        key: String,
    },
}

impl Certificate {
    /// Makes a CA, and a certificate from it.
    pub fn signed() -> anyhow::Result<Self> {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, "RocketMQ CA");
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let ca = rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate()?)?;
        let key = rcgen::KeyPair::generate()?;
        let own =
            rcgen::CertificateParams::new(["rocketmq.test".to_owned()])?.signed_by(&key, &ca)?;
        Ok(Self::Signed { ca: ca.pem(), own: own.pem(), key: key.serialize_pem() })
    }
}

/// The ways in which a cluster can differ from RocketMQ's defaults.
#[derive(Clone, Default)]
pub struct ClusterOptions {
    /// Whether the brokers check users and ACLs. They start with the lab's super user.
    pub has_acls: bool,
    /// The servers' certificate, if they accept only TLS.
    pub tls: Option<Certificate>,
    /// Whether the servers are 5.5.1, not 5.3.3. With `ROCKETMQ=5.5.1` in the environment, all are.
    pub is_newest: bool,
    /// Whether each store is on a file system of its own, for [`Broker::fill_disk`](super::Broker::fill_disk). It
    /// does not outlast the broker's process.
    pub has_small_disk: bool,
    /// Whether the name server runs a controller, which elects each broker's master.
    pub has_controller: bool,
}

impl ClusterOptions {
    /// Returns the command for a JVM with the servers' jars, which `wrapper` runs.
    pub(super) fn server(
        &self,
        host: &Host,
        home: &Path,
        wrapper: &[&str],
    ) -> anyhow::Result<Command> {
        let is_newest = self.is_newest || std::env::var("ROCKETMQ").is_ok_and(|it| it == "5.5.1");
        let jars =
            if is_newest { "newest/target/dependency/*" } else { "servers/target/dependency/*" };
        let mut command = java(host, home, wrapper, &[jars])?;
        // Connecting loads classes too, which can outlast the usual 3 s.
        command.arg("-Dcom.rocketmq.remoting.client.connect.timeout=30000");
        if self.tls.is_some() {
            command.args(["-Dtls.server.mode=enforcing", "-Dtls.enable=true"]);
        }
        if let Some(Certificate::Signed { own, key, .. }) = &self.tls {
            command.arg("-Dtls.test.mode.enable=false");
            for (property, pem) in [("certPath", own), ("keyPath", key)] {
                std::fs::write(home.join(property), pem)?;
                command.arg(format!("-Dtls.server.{property}={}/{property}", home.display()));
            }
        }
        Ok(command)
    }

    /// Makes one call to a server of the cluster.
    pub(super) async fn call(
        &self,
        address: &str,
        request: tandem_remoting::Command,
    ) -> std::io::Result<tandem_remoting::Command> {
        let tls = self.tls.as_ref().map(|_| Tls::new(CertificateCheck::None, "")).transpose()?;
        RemotingConnection::open(address, tls.as_ref(), drop).await?.call(request).await
    }

    /// Returns the lines of a fleet file's `[[cluster]]` that match these options.
    pub(super) fn fleet_lines(&self) -> String {
        let (access_key, secret_key) = (super::ACCESS_KEY, super::SECRET_KEY);
        let keys = format!("access_key = {access_key:?}\nsecret_key = {secret_key:?}\n");
        let tls = match &self.tls {
            Some(Certificate::Signed { ca, .. }) => {
                format!("tls = \"verify-ca\"\nca_pem = {ca:?}\n")
            }
            Some(Certificate::SelfSigned) => "tls = \"unverified\"\n".to_owned(),
            None => String::new(),
        };
        tls + if self.has_acls { &keys } else { "" }
    }
}
