//! A name server and its brokers.

use std::path::PathBuf;

use anyhow::ensure;
use futures::future::try_join_all;
use serde_json::json;
use tandem_remoting::{Command, code};

use super::broker::QUEUES;
use super::{Broker, ClusterOptions, free_port};
use crate::{Host, Lab, Process, eventually};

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
    /// How it is set up.
    pub options: ClusterOptions,
    /// The `route_refresh` of [`Self::fleet_table`]. By default, a little more than a client's 30 s.
    pub route_refresh: &'static str,
    controller: String,
    host: Host,
    dir: PathBuf,
}

impl Cluster {
    /// Starts a name server, and a master for each name in `masters`.
    pub async fn start(
        lab: &Lab,
        name: &str,
        masters: &[&str],
        options: ClusterOptions,
    ) -> anyhow::Result<Self> {
        let (host, dir) = (lab.host(), lab.dir().join(format!("rocketmq-{name}")));
        let mut command = options.server(&host, &dir, &[])?;
        let (ip, port) = (host.ip, free_port()?);
        let mut settings = format!(
            "bindAddress={ip}
listenPort=9876
"
        );
        if options.has_controller {
            settings += &format!(
                "enableControllerInNamesrv=true
controllerDLegerGroup=lab
controllerDLegerSelfId=n0
\
                 controllerDLegerPeers=n0-{ip}:{port}
controllerStorePath={}/controller
",
                dir.display()
            );
        }
        std::fs::write(dir.join("namesrv.conf"), settings)?;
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
            options,
            route_refresh: "35s",
            controller: format!("{ip}:{port}"),
        };
        this.brokers =
            try_join_all(masters.iter().map(|master| this.start_broker(lab, master, ""))).await?;
        Ok(this)
    }

    /// Starts one more broker, with further `lines` in its `broker.conf`.
    pub async fn start_broker(&self, lab: &Lab, name: &str, lines: &str) -> anyhow::Result<Broker> {
        let mut lines = format!(
            "namesrvAddr={}
{lines}",
            self.name_server
        );
        if self.options.has_controller {
            lines += &format!(
                "enableControllerMode=true
controllerAddr={}
",
                self.controller
            );
        }
        let mut broker = Broker::new(lab, name, &self.options, &lines)?;
        broker.start().await?;
        self.wait_until_listed(&broker).await?;
        Ok(broker)
    }

    /// A broker boots even if its first registration fails, and tries again after 10 s. A control plane
    /// that started in between would take it for a newcomer, and keep it closed.
    async fn wait_until_listed(&self, broker: &Broker) -> anyhow::Result<()> {
        eventually("the name server lists the broker", async || {
            let answer =
                self.options.call(&self.name_server, Command::request(code::CLUSTERS)).await?;
            let listed = String::from_utf8_lossy(&answer.body);
            ensure!(listed.contains(&broker.address()), "it lists {listed}");
            Ok(())
        })
        .await
    }

    /// Creates each topic and its group on every broker, and waits until the name server has them.
    pub async fn create_topics(&self, topics: &[&str]) -> anyhow::Result<()> {
        for topic in topics {
            try_join_all(self.brokers.iter().map(|broker| broker.create_topic(topic, ""))).await?;
            self.read_from_start(topic).await?;
            self.wait_for_route(topic, self.brokers.len()).await?;
        }
        Ok(())
    }

    /// Commits offset 0 for `TOPIC-readers` on every queue. A group without offsets starts at a queue's
    /// end, and so RocketMQ itself skips a message that is stored while its consumer starts.
    async fn read_from_start(&self, topic: &str) -> anyhow::Result<()> {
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

    /// Returns the cluster's table for a fleet file.
    pub fn fleet_table(&self, site: &str) -> String {
        let Self { name, name_server, route_refresh, .. } = self;
        format!(
            "[[cluster]]
name = {name:?}
kind = \"rocketmq\"
site = {site:?}
name_servers = [{name_server:?}]
\
             route_refresh = {route_refresh:?}
{}
",
            self.options.fleet_lines()
        )
    }

    /// Starts RocketMQ's own proxy, and returns its process and its gRPC address. It finds the brokers of the
    /// cluster `cluster_name` through `name_server`.
    pub async fn start_proxy(
        &self,
        lab: &Lab,
        name_server: &str,
        cluster_name: &str,
    ) -> anyhow::Result<(Process, String)> {
        let (host, port, dir) = (lab.host(), free_port()?, self.dir.join("proxy"));
        let mut command = self.options.server(&host, &dir, &[])?;
        let settings = json!({
            "rocketMQClusterName": cluster_name,
            "namesrvAddr": name_server,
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
                name_server,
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
        let mut command = self.options.server(&self.host, &self.dir.join("mqadmin"), &[])?;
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
            let request = Command::request(code::ROUTE).with("topic", topic);
            let answer = self.options.call(&self.name_server, request).await?;
            ensure!(tandem_remoting::read_route(&answer.body)?.len() == brokers);
            Ok(())
        })
        .await
    }
}
