//! One master or slave.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tandem_remoting::{Command, code, json};

use super::{ACCESS_KEY, APPLICATION_KEYS, ClusterOptions, SECRET_KEY, free_port};
use crate::{Host, Lab, Process};

/// The number of queues of each topic on each broker.
pub(super) const QUEUES: u32 = 2;
/// The size of a small disk. A broker's store takes less than half of it.
const SMALL_DISK_BYTES: usize = 256 << 20;
/// Each reading of a broker's statistics scans the timer wheel, which takes a fifth of a second with the
/// JVM's quick compiler. So that one class gets the optimizing compiler.
const COMPILER: &str = r#"[
    { "match": "org/apache/rocketmq/store/timer/TimerWheel.*", "c2": { "Exclude": false } },
    { "match": "*.*", "c2": { "Exclude": true } }
]"#;
/// A small store, short delays and checks, and long timeouts for a busy machine. Each flush of the timer
/// wheel takes a second, and each thread that stores keeps a buffer of `maxMessageSize`. A release that
/// lists its topics and groups in pages needs several.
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
splitMetadataSize=7
enableSplitMetadata=true
";
const ACL_SETTINGS: &str = "\
authenticationEnabled=true
authenticationMetadataProvider=org.apache.rocketmq.auth.authentication.provider.LocalAuthenticationMetadataProvider
authorizationEnabled=true
authorizationMetadataProvider=org.apache.rocketmq.auth.authorization.provider.LocalAuthorizationMetadataProvider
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
    options: ClusterOptions,
    process: Option<Process>,
}

impl Broker {
    /// Writes the configuration of a broker, with further `lines`. The broker is not started.
    pub(super) fn new(
        lab: &Lab,
        name: &str,
        options: &ClusterOptions,
        lines: &str,
    ) -> anyhow::Result<Self> {
        let (host, port) = (lab.host(), free_port()?);
        let dir = lab.dir().join(format!("{name}-{}", host.ip.octets()[3]));
        let mut file = format!(
            "{SETTINGS}brokerClusterName=lab\nbrokerName={name}\nstorePathRootDir={}/store\n",
            dir.display()
        );
        if options.has_acls {
            let user = json!({ "username": ACCESS_KEY, "password": SECRET_KEY });
            let inner = json!({ "accessKey": ACCESS_KEY, "secretKey": SECRET_KEY });
            file += &format!(
                "{ACL_SETTINGS}initAuthenticationUser={user}\ninnerClientAuthenticationCredentials={inner}\n"
            );
        }
        std::fs::create_dir_all(dir.join("store"))?;
        std::fs::write(dir.join("broker.conf"), file + lines + &address_settings(&host, port))?;
        Ok(Self { name: name.to_owned(), host, dir, port, options: options.clone(), process: None })
    }

    /// The folder of its store, which only its own process sees if it has a small disk.
    pub fn store(&self) -> PathBuf {
        let id = self.process.as_ref().map_or(std::process::id(), Process::id);
        format!("/proc/{id}/root{}/store", self.dir.display()).into()
    }

    /// Fills three fifths of a small disk, or frees that room again. The broker stops writes at a half.
    pub fn fill_disk(&self, is_full: bool) -> std::io::Result<()> {
        let size = if is_full { SMALL_DISK_BYTES / 5 * 3 } else { 0 };
        std::fs::write(self.store().join("filler"), vec![0; size])
    }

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
        let mount = format!(r#"mount -t tmpfs -o size={SMALL_DISK_BYTES} store "$0" && exec "$@""#);
        let store = self.dir.join("store").display().to_string();
        let small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", &mount, &store];
        let wrapper = if self.options.has_small_disk { &small_disk[..] } else { &[] };
        let mut command = self.options.server(&self.host, &self.dir, wrapper)?;
        command.args(
            self.options
                .has_small_disk
                .then_some("-Drocketmq.broker.diskSpaceWarningLevelRatio=0.5"),
        );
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
            options: self.options.clone(),
            process: None,
        })
    }

    /// Makes a call that must succeed.
    pub async fn call(&self, request: Command) -> anyhow::Result<Command> {
        let request =
            if self.options.has_acls { request.signed(ACCESS_KEY, SECRET_KEY) } else { request };
        let answer = self.options.call(&self.address(), request).await?;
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

    /// Lets the application's user send to `topic` and read it as `TOPIC-readers`. Creates the user if need be.
    pub async fn grant(&self, topic: &str) -> anyhow::Result<()> {
        let (name, password) = APPLICATION_KEYS;
        let users = self.call(Command::request(code::USERS)).await?.body;
        if !String::from_utf8_lossy(&users).contains(password) {
            let user = json!({ "password": password, "userType": "Normal" }).to_string();
            self.call(Command::request(code::CREATE_USER).with("username", name).with_body(user))
                .await?;
        }
        // The answer to a broker's check of a transaction names the topic of half messages.
        let entries = [&format!("Topic:{topic}"), &format!("Group:{topic}-readers"), "Topic:RMQ_SYS_TRANS_HALF_TOPIC"]
            .map(|resource| json!({ "resource": resource, "actions": ["Pub", "Sub"], "decision": "Allow" }));
        let subject = format!("User:{name}");
        let acl = json!({ "subject": subject, "policies": [{ "policyType": "Custom", "entries": entries }] });
        let request = Command::request(code::CREATE_ACL).with("subject", subject);
        self.call(request.with_body(acl.to_string())).await.map(drop)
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
