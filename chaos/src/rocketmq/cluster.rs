//! A name server and its brokers.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tandem_remoting::{Command, RemotingConnection, code, json};

use super::{free_port, java};
use crate::{Host, Lab, Process, eventually};

/// The super user of a cluster that needs keys.
pub const ACCESS_KEY: &str = "tandem";
/// That user's secret.
pub const SECRET_KEY: &str = "s3cret-of-the-lab";
/// The number of queues of each topic on each broker.
const QUEUES: u32 = 2;
const SERVERS: &[&str] = &["servers/target/dependency/*"];
/// Each reading of a broker's statistics scans the timer wheel, which takes a fifth of a second with the
/// JVM's quick compiler. So that one class gets the optimizing compiler.
const COMPILER: &str = r#"[
    { "match": "org/apache/rocketmq/store/timer/TimerWheel.*", "c2": { "Exclude": false } },
    { "match": "*.*", "c2": { "Exclude": true } }
]"#;
/// A small store, short delays and checks, and long timeouts for a busy machine. Each flush of the timer
/// wheel takes a second, and each thread that stores keeps a buffer of `maxMessageSize`.
const SETTINGS: &str = "\
mappedFileSizeCommitLog=16777216
mappedFileSizeConsumeQueue=200000
mappedFileSizeTimerLog=1048576
maxMessageSize=65536
maxHashSlotNum=1000
maxIndexNum=4000
enableCompaction=false
autoCreateTopicEnable=false
messageDelayLevel=1s 3s 3s 3s 3s 3s 3s 3s 3s 3s 3s 3s 3s 3s 3s 3s 3s 3s 1h
transactionCheckInterval=2000
transactionTimeOut=2000
transactionOpBatchInterval=500
waitTimeMillsInSendQueue=20000
osPageCacheBusyTimeOutMills=20000
reviveQueueNum=2
timerFlushIntervalMs=120000
slaveReadEnable=true
";

/// A master or a slave.
pub struct Broker {
    /// Its brokerName.
    pub name: String,
    /// Where it runs.
    pub host: Host,
    /// The folder with its `broker.conf` and its store.
    pub dir: PathBuf,
    port: u16,
    is_signed: bool,
    process: Option<Process>,
}

impl Broker {
    /// Its `host:port`.
    pub fn address(&self) -> String {
        format!("{}:{}", self.host.ip, self.port)
    }

    /// Its process, to freeze, kill or stop.
    pub fn process(&mut self) -> anyhow::Result<&mut Process> {
        self.process.as_mut().context("the broker has not been started")
    }

    /// Starts or restarts the broker, and waits until it has booted.
    pub async fn start(&mut self) -> anyhow::Result<()> {
        self.process = None;
        let mut command = java(&self.host, &self.dir, SERVERS)?;
        std::fs::write(self.dir.join("compiler.json"), COMPILER)?;
        command
            .args(["-XX:TieredStopAtLevel=4", "-XX:+UnlockDiagnosticVMOptions"])
            .arg(format!("-XX:CompilerDirectivesFile={}/compiler.json", self.dir.display()))
            .args(["org.apache.rocketmq.broker.BrokerStartup", "-c"])
            .arg(self.dir.join("broker.conf"));
        self.process
            .insert(Process::spawn(command, &self.dir.with_extension("log"))?)
            .wait_for_output("boot success")
            .await
    }

    /// Copies the broker's folder to a new host, and returns the copy. The copy is not started.
    pub fn copy_to(&self, lab: &Lab) -> anyhow::Result<Self> {
        let (host, port) = (lab.host(), free_port()?);
        let dir = lab.dir().join(format!("{}-{}", self.name, host.ip.octets()[3]));
        ensure!(
            std::process::Command::new("cp").arg("-a").args([&self.dir, &dir]).status()?.success()
        );
        let file = std::fs::read_to_string(dir.join("broker.conf"))?
            .replace(&*self.dir.to_string_lossy(), &dir.to_string_lossy());
        std::fs::write(dir.join("broker.conf"), file + &address_settings(&host, port))?;
        Ok(Self {
            name: self.name.clone(),
            host,
            dir,
            port,
            is_signed: self.is_signed,
            process: None,
        })
    }

    /// Makes a call that must succeed.
    pub async fn call(&self, request: Command) -> anyhow::Result<Command> {
        let request = if self.is_signed { request.signed(ACCESS_KEY, SECRET_KEY) } else { request };
        let answer = RemotingConnection::open(&self.address(), drop).await?.call(request).await?;
        ensure!(
            answer.code == code::reply::OK,
            "{} answers {}: {:?}",
            self.name,
            answer.code,
            answer.remark
        );
        Ok(answer)
    }

    /// Sends a request without arguments, and returns the JSON body of the answer.
    pub async fn read(&self, code: i32) -> anyhow::Result<Value> {
        Ok(json::read(&self.call(Command::request(code)).await?.body)?)
    }

    /// Creates a topic with two queues, and the group `TOPIC-readers`.
    pub async fn create_topic(&self, topic: &str, attributes: &str) -> anyhow::Result<()> {
        let queues = QUEUES.to_string();
        let fields = [
            ("topic", topic),
            ("defaultTopic", "TBW102"),
            ("readQueueNums", &queues),
            ("writeQueueNums", &queues),
            ("perm", "6"),
            ("topicFilterType", "SINGLE_TAG"),
            ("order", "false"),
            ("attributes", attributes),
        ];
        self.call(
            fields.iter().fold(Command::request(code::PUT_TOPIC), |request, (name, value)| {
                request.with(name, value)
            }),
        )
        .await?;
        let group = json!({ "groupName": format!("{topic}-readers") });
        self.call(Command::request(code::PUT_GROUP).with_body(group.to_string())).await.map(drop)
    }
}

fn address_settings(host: &Host, port: u16) -> String {
    format!(
        "\nbrokerIP1={0}\nbrokerIP2={0}\nbindAddress={0}\nlistenPort={port}\nhaListenPort={1}\n",
        host.ip,
        port + 1
    )
}

/// A RocketMQ cluster: one name server, and its brokers.
pub struct Cluster {
    /// Its name in the fleet.
    pub name: String,
    /// Its name server's address.
    pub name_server: String,
    /// Its servers, in the order of their start.
    pub brokers: Vec<Broker>,
    /// Its name server's process.
    pub process: Process,
    host: Host,
    dir: PathBuf,
    is_signed: bool,
}

impl Cluster {
    /// Starts a name server, and a master for each name in `masters`. If `is_signed` is set, the brokers
    /// require the lab's keys.
    pub async fn start(
        lab: &Lab,
        name: &str,
        masters: &[&str],
        is_signed: bool,
    ) -> anyhow::Result<Self> {
        let (host, dir) = (lab.host(), lab.dir().join(format!("rocketmq-{name}")));
        let mut command = java(&host, &dir, SERVERS)?;
        std::fs::write(
            dir.join("namesrv.conf"),
            format!("bindAddress={}\nlistenPort=9876\n", host.ip),
        )?;
        command
            .args(["org.apache.rocketmq.namesrv.NamesrvStartup", "-c"])
            .arg(dir.join("namesrv.conf"));
        let mut process = Process::spawn(command, &dir.with_extension("log"))?;
        process.wait_for_output("boot success").await?;
        let mut this = Self {
            name: name.to_owned(),
            name_server: format!("{}:9876", host.ip),
            brokers: Vec::new(),
            process,
            host,
            dir,
            is_signed,
        };
        this.brokers =
            try_join_all(masters.iter().map(|master| this.start_broker(lab, master, ""))).await?;
        Ok(this)
    }

    /// Starts one more broker, with further `lines` in its `broker.conf`.
    pub async fn start_broker(&self, lab: &Lab, name: &str, lines: &str) -> anyhow::Result<Broker> {
        let (host, port) = (lab.host(), free_port()?);
        let dir = lab.dir().join(format!("{name}-{}", host.ip.octets()[3]));
        let mut file = format!(
            "{SETTINGS}brokerClusterName=lab\nbrokerName={name}\nnamesrvAddr={}\n",
            self.name_server
        );
        file += &format!("storePathRootDir={}/store\n", dir.display());
        if self.is_signed {
            file += "authenticationEnabled=true\nauthenticationMetadataProvider=org.apache.rocketmq.auth.authentication.provider.LocalAuthenticationMetadataProvider\n";
            file += &format!(
                "initAuthenticationUser={}\n",
                json!({ "username": ACCESS_KEY, "password": SECRET_KEY })
            );
        }
        std::fs::create_dir_all(&dir)?;
        std::fs::write(dir.join("broker.conf"), file + lines + &address_settings(&host, port))?;
        let mut broker = Broker {
            name: name.to_owned(),
            host,
            dir,
            port,
            is_signed: self.is_signed,
            process: None,
        };
        broker.start().await?;
        self.wait_until_listed(&broker).await?;
        Ok(broker)
    }

    /// A broker boots even if its first registration fails, and tries again after 10 s. A control plane
    /// that started in between would take it for a newcomer, and keep it closed.
    async fn wait_until_listed(&self, broker: &Broker) -> anyhow::Result<()> {
        eventually("the name server lists the broker", async || {
            let line = RemotingConnection::open(&self.name_server, drop).await?;
            let answer = line.call(Command::request(code::CLUSTERS)).await?;
            let listed = String::from_utf8_lossy(&answer.body);
            ensure!(listed.contains(&broker.address()), "it lists {listed}");
            Ok(())
        })
        .await
    }

    /// Creates a topic and its group on every broker.
    pub async fn create_topic(&self, topic: &str) -> anyhow::Result<()> {
        try_join_all(self.brokers.iter().map(|broker| broker.create_topic(topic, "")))
            .await
            .map(drop)
    }

    /// Commits offset 0 for `TOPIC-readers` on every queue. A group without offsets starts at a queue's
    /// end, and so RocketMQ itself skips a message that is stored while its consumer starts.
    pub async fn read_from_start(&self, topic: &str) -> anyhow::Result<()> {
        for broker in &self.brokers {
            for queue in 0..QUEUES {
                let commit = Command::request(code::COMMIT_OFFSET)
                    .with("consumerGroup", format!("{topic}-readers"))
                    .with("topic", topic)
                    .with("queueId", queue)
                    .with("commitOffset", 0);
                broker.call(commit).await?;
            }
        }
        Ok(())
    }

    /// Returns the cluster's table for a fleet file. The lab's clients ask for routes every 2 s.
    pub fn fleet_table(&self, site: &str) -> String {
        let keys = if self.is_signed {
            format!("access_key = {ACCESS_KEY:?}\nsecret_key = {SECRET_KEY:?}\n")
        } else {
            String::new()
        };
        format!(
            "[[cluster]]\nname = {:?}\nkind = \"rocketmq\"\nsite = {site:?}\nname_servers = [{:?}]\nroute_refresh = \"8s\"\n{keys}\n",
            self.name, self.name_server
        )
    }

    /// Starts RocketMQ's own proxy, and returns its process and its gRPC address.
    pub async fn start_proxy(&self, lab: &Lab) -> anyhow::Result<(Process, String)> {
        let (host, port, dir) = (lab.host(), free_port()?, self.dir.join("proxy"));
        let mut command = java(&host, &dir, SERVERS)?;
        let settings = json!({
            "rocketMQClusterName": "lab",
            "namesrvAddr": self.name_server,
            "localServeAddr": host.ip.to_string(),
            "grpcServerPort": port,
            "remotingListenPort": port + 1,
            "remotingAccessAddr": host.ip.to_string(),
            "rocketmqMQClientNum": 1,
            "topicRouteServiceCacheRefreshSeconds": 2,
            "enableTopicMessageTypeCheck": false,
            "enablePrintJstack": false,
            "minInvisibleTimeMillsForRecv": 1000,
            "grpcClientConsumerMinLongPollingTimeoutMillis": 500,
        });
        std::fs::write(dir.join("proxy.json"), settings.to_string())?;
        command
            .args([
                "org.apache.rocketmq.proxy.ProxyStartup",
                "-pm",
                "cluster",
                "-n",
                &self.name_server,
                "-pc",
            ])
            .arg(dir.join("proxy.json"));
        let mut process = Process::spawn(command, &dir.with_extension("log"))?;
        process.wait_for_output("startup successfully").await?;
        Ok((process, format!("{}:{port}", host.ip)))
    }

    /// Runs mqadmin with the arguments in `words`, and returns its output. It retries, since the first call
    /// loads classes and can time out.
    pub async fn mqadmin(&self, words: &str) -> anyhow::Result<String> {
        eventually("mqadmin answers", async || self.try_mqadmin(words).await).await
    }

    /// mqadmin exits with zero even when it fails, so this looks for an exception in its output.
    async fn try_mqadmin(&self, words: &str) -> anyhow::Result<String> {
        let mut command = java(&self.host, &self.dir.join("mqadmin"), SERVERS)?;
        command
            .arg("org.apache.rocketmq.tools.command.MQAdminStartup")
            .args(words.split(' '))
            .args(["-n", &self.name_server]);
        let output = tokio::process::Command::from(command).kill_on_drop(true).output().await?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(!text.contains("Exception"), "mqadmin {words}: {text}");
        Ok(text)
    }

    /// Waits until its name server has the topic on that many brokers.
    pub async fn wait_for_route(&self, topic: &str, brokers: usize) -> anyhow::Result<()> {
        eventually("the name server has the topic", async || {
            let answer = RemotingConnection::open(&self.name_server, drop)
                .await?
                .call(Command::request(code::ROUTE).with("topic", topic))
                .await?;
            ensure!(tandem_remoting::read_route(&answer.body)?.len() == brokers);
            Ok(())
        })
        .await
    }
}
