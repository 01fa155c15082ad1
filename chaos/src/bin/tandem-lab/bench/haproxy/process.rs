//! Debian's HAProxy, in TCP mode in front of a pair.

use tandem_lab::{PASSWORD, Process, Testbed, USERNAME};

const HAPROXY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.tools/haproxy/usr/sbin/haproxy");

pub(in crate::bench) struct Haproxy {
    pub(super) process: Process,
    pub(in crate::bench) address: String,
}

impl Haproxy {
    /// Starts HAProxy. If `checks` is set, it polls the alarms endpoint every 200 ms, and marks a broker down
    /// after two failures.
    pub(in crate::bench) async fn start(testbed: &Testbed, checks: bool) -> anyhow::Result<Self> {
        let host = testbed.lab.host();
        let (address, check) =
            (format!("{}:21500", host.ip), if checks { "check" } else { "no-check" });
        let mut config = format!(
            r#"defaults
    mode tcp
    retries 0
    timeout connect 1s
    timeout client 1h
    timeout server 1h
listen amqp
    bind {address}
    option httpchk
    http-check send meth GET uri /api/health/checks/alarms ver HTTP/1.1 hdr Host mq hdr Authorization "Basic %[str({USERNAME}:{PASSWORD}),base64]"
    default-server {check} inter 200ms fall 2 rise 2 on-marked-down shutdown-sessions
"#
        );
        for (cluster, role) in [(&testbed.a, ""), (&testbed.b, "backup")] {
            let (broker, management) = (&cluster.brokers[0], cluster.brokers[0].management());
            let port = management.rsplit(':').next().unwrap_or_default();
            config +=
                &format!("    server {} {} port {port} {role}\n", cluster.name, broker.name());
        }
        let mut command = host.command(HAPROXY);
        command.args(["-db", "-V", "-f", &testbed.lab.write("haproxy.cfg", config)?]);
        let mut process = Process::spawn(command, &testbed.lab.dir().join("haproxy.log"))?;
        process.wait_for_output("polling mechanism").await?;
        tandem_lab::eventually("HAProxy listens", async || {
            Ok(tokio::net::TcpStream::connect(&address).await?)
        })
        .await?;
        Ok(Self { process, address })
    }
}
