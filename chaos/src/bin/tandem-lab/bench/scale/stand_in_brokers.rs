//! Stand-in brokers. They answer the probes and list nothing, so that 200 fit on one machine.

use std::net::{Ipv4Addr, SocketAddr};

use amq_protocol::protocol::basic::{self, AMQPMethod as Basic};
use amq_protocol::protocol::channel::{self, AMQPMethod as Channel};
use amq_protocol::protocol::connection::{self, AMQPMethod as Connection};
use amq_protocol::protocol::queue::AMQPMethod as Queue;
use amq_protocol::protocol::{AMQPClass, confirm};
use serde_json::json;
use tandem_edge::Frame;
use tandem_lab::Host;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::bench::amqp::{FrameSocket, PROTOCOL_HEADER};

const MANAGEMENT_PORT: u16 = 21_999;

type Task = AbortOnDropHandle<std::io::Result<()>>;

/// The clusters `cN-1` and `cN-2` of each pair `pN`, with one broker each.
pub(super) struct StandInBrokers {
    ip: Ipv4Addr,
    /// The brokers have a thread of their own, or busy edges would make them look frozen.
    runtime: Handle,
    brokers: Vec<Option<Task>>,
    _management: Task,
}

impl StandInBrokers {
    pub(super) async fn start(host: &Host, clusters: usize) -> anyhow::Result<Self> {
        let (ip, runtime) = (host.ip, host.runtime()?);
        let listener = runtime.spawn(TcpListener::bind((ip, MANAGEMENT_PORT))).await??;
        let api = axum::serve(listener, axum::Router::new().fallback(serve_management));
        let _management = AbortOnDropHandle::new(runtime.spawn(api.into_future()));
        let mut this =
            Self { ip, runtime, brokers: (0..clusters).map(|_| None).collect(), _management };
        for broker in 0..clusters {
            this.start_broker(broker).await?;
        }
        Ok(this)
    }

    fn address(&self, broker: usize) -> SocketAddr {
        (self.ip, MANAGEMENT_PORT + 1 + broker as u16).into()
    }

    pub(super) async fn start_broker(&mut self, broker: usize) -> anyhow::Result<()> {
        let listener = self.runtime.spawn(TcpListener::bind(self.address(broker))).await??;
        self.brokers[broker] = Some(AbortOnDropHandle::new(self.runtime.spawn(listen(listener))));
        Ok(())
    }

    /// Closes the broker's port and its connections, as the death of a real broker does.
    pub(super) fn kill(&mut self, broker: usize) {
        self.brokers[broker] = None;
    }

    /// Returns the fleet file's tables for these clusters and their pairs.
    pub(super) fn tables(&self) -> String {
        let tables = (0..self.brokers.len()).map(|broker| {
            let (pair, site, amqp) = (broker / 2, broker % 2 + 1, self.address(broker));
            let mut table = format!(
                "[[cluster]]\nname = \"c{pair}-{site}\"\nsite = \"dc{site}\"\nusername = \"tandem\"\npassword = \"none\"\n\
                 brokers = [{{ amqp = \"amqp://{amqp}\", management = \"http://{}:{MANAGEMENT_PORT}/{broker}\" }}]\n",
                self.ip
            );
            if site == 2 {
                table += &format!(
                    "[[pair]]\nname = \"p{pair}\"\nclusters = [\"c{pair}-1\", \"c{pair}-2\"]\n\
                     federation = \"none\"\nsync = \"report-only\"\nfailback_after = \"1s\"\n"
                );
            }
            table
        });
        tables.collect()
    }
}

async fn serve_management(uri: http::Uri) -> String {
    let (broker, path) = uri.path().split_once("/api/").unwrap_or_default();
    let answer = match path {
        "overview" => json!({ "rabbitmq_version": "3.10.0", "cluster_name": broker }),
        "health/checks/alarms" => json!({ "status": "ok" }),
        "vhosts" => json!([{ "name": "/" }]),
        _ if uri.query().is_some_and(|query| query.starts_with("page=")) => {
            json!({ "items": [], "page_count": 0, "filtered_count": 0 })
        }
        _ => json!([]),
    };
    answer.to_string()
}

async fn listen(listener: TcpListener) -> std::io::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        connections.spawn(serve_amqp(listener.accept().await?.0));
        while connections.try_join_next().is_some() {}
    }
}

async fn serve_amqp(mut socket: TcpStream) -> anyhow::Result<()> {
    socket.read_exact(&mut [0; PROTOCOL_HEADER.len()]).await?;
    let (mut socket, mut delivery_tag) = (FrameSocket::new(socket)?, 0);
    let start =
        connection::Start { version_minor: 9, mechanisms: "PLAIN".into(), ..Default::default() };
    socket.put(&Frame::new(0, AMQPClass::Connection(Connection::Start(start))))?;
    loop {
        let Frame { channel, method, .. } = socket.next().await?;
        let reply = match method {
            AMQPClass::Connection(Connection::StartOk(_)) => {
                AMQPClass::Connection(Connection::Tune(Default::default()))
            }
            AMQPClass::Connection(Connection::Open(_)) => {
                AMQPClass::Connection(Connection::OpenOk(connection::OpenOk {}))
            }
            AMQPClass::Channel(Channel::Open(_)) => {
                AMQPClass::Channel(Channel::OpenOk(channel::OpenOk {}))
            }
            AMQPClass::Confirm(_) => {
                AMQPClass::Confirm(confirm::AMQPMethod::SelectOk(confirm::SelectOk {}))
            }
            AMQPClass::Basic(Basic::Qos(_)) => AMQPClass::Basic(Basic::QosOk(basic::QosOk {})),
            AMQPClass::Basic(Basic::Publish(_)) => {
                delivery_tag += 1;
                AMQPClass::Basic(Basic::Ack(basic::Ack { delivery_tag, multiple: false }))
            }
            AMQPClass::Queue(Queue::Declare(_)) => {
                AMQPClass::Queue(Queue::DeclareOk(Default::default()))
            }
            AMQPClass::Queue(Queue::Delete(_)) => {
                AMQPClass::Queue(Queue::DeleteOk(Default::default()))
            }
            _ => continue,
        };
        socket.put(&Frame::new(channel, reply))?;
    }
}
