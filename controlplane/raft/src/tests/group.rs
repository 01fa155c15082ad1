//! Real members over real TLS, each on a runtime of its own, with links that can be cut or slowed.

use std::collections::BTreeSet;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use parking_lot::Mutex;
use prost::Message;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tandem_credentials::Reloaded;
use tokio::runtime::Runtime;
use tonic::metadata::MetadataMap;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, ClientTlsConfig, Identity, Server, ServerTlsConfig};

use crate::{Consensus, Member, MemberChange, Settings, StateMachine, Tuning, pb};

/// A state machine that concatenates its commands.
#[derive(Default)]
pub(crate) struct RecordingMachine(Mutex<Vec<u8>>);

impl RecordingMachine {
    pub(crate) fn text(&self) -> String {
        String::from_utf8(self.0.lock().clone()).unwrap()
    }
}

impl StateMachine for RecordingMachine {
    fn apply(&self, _: u64, command: &[u8]) -> io::Result<Vec<u8>> {
        let mut machine = self.0.lock();
        // A write may be sent again.
        if !machine.ends_with(command) {
            machine.extend(command);
        }
        Ok(Vec::new())
    }

    fn snapshot(&self) -> io::Result<Vec<u8>> {
        Ok(self.0.lock().clone())
    }

    fn restore(&self, snapshot: bytes::Bytes) -> io::Result<()> {
        *self.0.lock() = snapshot.to_vec();
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct TestNetwork {
    /// Calls from the first node to the second get no answer.
    cut: BTreeSet<(String, String)>,
    pub(crate) round_trip: Duration,
}

pub(crate) struct Running {
    pub(crate) consensus: Consensus,
    pub(crate) machine: Arc<RecordingMachine>,
    runtime: Runtime,
}

pub(crate) struct TestGroup {
    running: Vec<Option<Running>>,
    pub(crate) settings: Vec<Settings>,
    pub(crate) links: Arc<Mutex<TestNetwork>>,
    authority: CertifiedIssuer<'static, KeyPair>,
    _dir: tempfile::TempDir,
}

pub(crate) fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl TestGroup {
    /// Returns a group of nodes n0, n1 and so on, none of them started.
    pub(crate) fn new(size: usize, witness: Option<usize>) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let (dir, block) =
            (tempfile::tempdir().unwrap(), [rand::random_range(16..250), rand::random()]);
        let member = |i: usize| {
            let address = format!("{}:21400", Ipv4Addr::new(127, block[0], block[1], i as u8 + 1));
            Member {
                name: format!("n{i}"),
                site: "dc".into(),
                address,
                witness: witness == Some(i),
            }
        };
        let members = (0..size).map(|i| (i as u64 + 1, member(i))).collect();
        let group = crate::Group { id: "plane".into(), epoch: 1, epoch_id: "e".into(), members };
        let settings = (0..size).map(|i| Settings {
            dir: dir.path().join(i.to_string()),
            me: member(i),
            group: group.clone(),
            seeds: Vec::new(),
            tls: Reloaded::fixed(ClientTlsConfig::new()),
            tuning: Tuning::default(),
        });
        let mut this = Self {
            running: (0..size).map(|_| None).collect(),
            settings: settings.collect(),
            links: Arc::default(),
            authority,
            _dir: dir,
        };
        for i in 0..size {
            this.settings[i].tls =
                Reloaded::fixed(this.client_tls().identity(this.identity(&format!("n{i}"))));
        }
        this
    }

    pub(crate) fn started(size: usize, witness: Option<usize>) -> Self {
        let mut group = Self::new(size, witness);
        (0..size).for_each(|i| group.start(i));
        group
    }

    /// Returns a group in which only the first `founders` nodes are members and running.
    pub(crate) fn founded_by(founders: usize, size: usize) -> Self {
        let mut group = Self::new(size, None);
        for settings in &mut group.settings {
            settings.group.members.retain(|id, _| *id <= founders as u64);
        }
        (0..founders).for_each(|i| group.start(i));
        group
    }

    /// Makes the change through node `i`.
    pub(crate) fn change(&self, i: usize, change: &MemberChange) {
        until("the members change", || {
            self.on(i, async |node| node.change_members(change.clone()).await.ok())
        });
    }

    pub(crate) fn client_tls(&self) -> ClientTlsConfig {
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(self.authority.pem()))
    }

    pub(crate) fn identity(&self, name: &str) -> Identity {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([name.to_owned()])
            .unwrap()
            .signed_by(&key, &self.authority)
            .unwrap();
        Identity::from_pem(certificate.pem(), key.serialize_pem())
    }

    pub(crate) fn start(&mut self, i: usize) {
        let settings = self.settings[i].clone();
        let (me, links) = (settings.me.clone(), Arc::clone(&self.links));
        let tls = ServerTlsConfig::new()
            .identity(self.identity(&me.name))
            .client_ca_root(Certificate::from_pem(self.authority.pem()));
        let mut server = Server::builder().tls_config(tls.client_auth_optional(true)).unwrap();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let machine = Arc::new(RecordingMachine::default());
        let (consensus, _) = runtime.block_on(Consensus::start(settings, machine.clone())).unwrap();
        let incoming = runtime.block_on(async {
            TcpIncoming::bind(me.address.parse().unwrap()).unwrap().with_nodelay(Some(true))
        });
        let link = from_fn(move |request: Request, next: Next| {
            let header = MetadataMap::from_headers(request.headers().clone())
                .get_bin("tandem-peer-bin")
                .map(|header| header.to_bytes().unwrap())
                .unwrap_or_default();
            let (from, links) = (pb::Header::decode(header).unwrap().from_name, links.lock());
            let delay = if links.cut.contains(&(from, me.name.clone())) {
                Duration::from_secs(3600)
            } else {
                links.round_trip
            };
            async move {
                tokio::time::sleep(delay).await;
                next.run(request).await
            }
        });
        let routes = Routes::new(consensus.peer_service()).add_service(consensus.join_service());
        let routes = Routes::from(routes.into_axum_router().layer(link));
        runtime.spawn(server.add_routes(routes).serve_with_incoming(incoming));
        self.running[i] = Some(Running { consensus, machine, runtime });
    }

    pub(crate) fn kill(&mut self, i: usize) {
        self.running[i] = None;
    }

    pub(crate) fn node(&self, i: usize) -> &Running {
        self.running[i].as_ref().unwrap()
    }

    pub(crate) fn on<T>(&self, i: usize, call: impl AsyncFnOnce(&Consensus) -> T) -> T {
        self.node(i).runtime.block_on(call(&self.node(i).consensus))
    }

    pub(crate) fn cut(&self, some: &[usize], others: &[usize]) {
        for (a, b) in
            some.iter().flat_map(|a| others.iter().map(move |b| (format!("n{a}"), format!("n{b}"))))
        {
            self.links.lock().cut.extend([(a.clone(), b.clone()), (b, a)]);
        }
    }

    pub(crate) fn heal(&self) {
        self.links.lock().cut.clear();
    }

    /// Waits until one of `among` leads.
    pub(crate) fn leader(&self, among: &[usize]) -> usize {
        until("there is a leader", || {
            among.iter().copied().find(|i| self.node(*i).consensus.is_leader())
        })
    }

    /// Commits `text` through node `i`.
    pub(crate) fn write(&self, i: usize, text: &str) {
        until("a write commits", || {
            self.on(i, async |node| node.write(text.to_owned().into()).await.ok())
        });
    }

    pub(crate) fn applied(&self, nodes: &[usize], text: &str) {
        nodes.iter().for_each(|i| {
            until("a node has applied it all", || {
                (self.node(*i).machine.text() == text).then_some(())
            })
        });
    }
}

pub(crate) fn except(size: usize, left_out: &[usize]) -> Vec<usize> {
    (0..size).filter(|i| !left_out.contains(i)).collect()
}
