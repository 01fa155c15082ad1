//! Three members of etcd 3.7, at its defaults but for TLS, and the part of its API that is used.

use std::path::PathBuf;

use anyhow::Context;
use bytes::Bytes;
use prost::Message;
use tandem_lab::{Host, Lab, Process, eventually};

use crate::bench::grpc::{Call, Target};

const ETCD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.tools/etcd/etcd");
const CLIENT_PORT: u16 = 21_379;
const PEER_PORT: u16 = 21_380;

#[derive(Message)]
struct RangeRequest {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(bool, tag = 7)]
    serializable: bool,
}

#[derive(Message)]
struct PutRequest {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(bytes, tag = 2)]
    value: Vec<u8>,
}

#[derive(Message)]
struct WatchRequest {
    /// In etcd's request to create a watch, the key has the same field number as in a range request.
    #[prost(message, optional, tag = 1)]
    create_request: Option<RangeRequest>,
}

#[derive(Message)]
struct WatchResponse {
    #[prost(bytes = "bytes", repeated, tag = 11)]
    events: Vec<Bytes>,
}

#[derive(Message)]
struct Header {
    #[prost(uint64, tag = 2)]
    member_id: u64,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(message, required, tag = 1)]
    header: Header,
    #[prost(uint64, tag = 4)]
    leader: u64,
}

pub(super) fn get(key: String) -> Call {
    Call::new("/etcdserverpb.KV/Range", &RangeRequest { key, serializable: true })
}

pub(super) fn put(key: String, bytes: usize) -> Call {
    let value = std::iter::repeat_with(rand::random).take(bytes).collect();
    Call::new("/etcdserverpb.KV/Put", &PutRequest { key, value })
}

pub(super) fn watch(key: String) -> Call {
    let create_request = Some(RangeRequest { key, serializable: false });
    Call::new("/etcdserverpb.Watch/Watch", &WatchRequest { create_request })
}

pub(super) fn has_events(answer: Bytes) -> anyhow::Result<bool> {
    Ok(!WatchResponse::decode(answer)?.events.is_empty())
}

pub(super) struct Etcd {
    pub(super) targets: Vec<Target>,
    pub(super) processes: Vec<Process>,
    hosts: [Host; 3],
    dir: PathBuf,
}

impl Etcd {
    pub(super) async fn start(lab: &Lab) -> anyhow::Result<Self> {
        let hosts = [lab.host(), lab.host(), lab.host()];
        // etcd checks a peer's certificate against its source address, which on loopback is 127.0.0.1.
        let names = hosts.iter().map(|host| host.ip.to_string()).chain(["127.0.0.1".to_owned()]);
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate =
            rcgen::CertificateParams::new(names.collect::<Vec<_>>())?.self_signed(&key)?;
        let ca = PathBuf::from(lab.write("etcd.pem", certificate.pem())?);
        lab.write("etcd.key", key.serialize_pem())?;
        let targets =
            hosts.iter().map(|host| Target::new(format!("{}:{CLIENT_PORT}", host.ip), &ca));
        let targets = targets.collect::<anyhow::Result<_>>()?;
        let mut this = Self { targets, processes: Vec::new(), hosts, dir: lab.dir().to_owned() };
        this.processes = (0..3).map(|member| this.spawn(member)).collect::<anyhow::Result<_>>()?;
        this.leader().await?;
        Ok(this)
    }

    pub(super) fn spawn(&self, member: usize) -> anyhow::Result<Process> {
        let url = |member: usize, port: u16| format!("https://{}:{port}", self.hosts[member].ip);
        let all = [0, 1, 2].map(|member| format!("etcd-{member}={}", url(member, PEER_PORT)));
        let (client, peer) = (url(member, CLIENT_PORT), url(member, PEER_PORT));
        let mut command = self.hosts[member].command(ETCD);
        command.current_dir(&self.dir).args([
            format!("--name=etcd-{member}"),
            format!("--listen-client-urls={client}"),
            format!("--advertise-client-urls={client}"),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster={}", all.join(",")),
        ]);
        command.args(["--cert-file=etcd.pem", "--key-file=etcd.key", "--peer-client-cert-auth"]);
        command.args([
            "--peer-cert-file=etcd.pem",
            "--peer-key-file=etcd.key",
            "--peer-trusted-ca-file=etcd.pem",
        ]);
        Process::spawn(command, &self.dir.join(format!("etcd-{member}.log")))
    }

    /// Waits until every member knows the leader.
    pub(super) async fn leader(&self) -> anyhow::Result<usize> {
        let call = Call::new("/etcdserverpb.Maintenance/Status", &());
        eventually("etcd has a leader", async || {
            let mut all = Vec::new();
            for target in &self.targets {
                all.push(StatusResponse::decode(target.connect().await?.call(&call).await?)?);
            }
            let leads =
                |one: &StatusResponse| all.iter().all(|other| other.leader == one.header.member_id);
            all.iter().position(leads).context("its members do not agree")
        })
        .await
    }
}
