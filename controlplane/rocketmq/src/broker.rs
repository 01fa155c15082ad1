//! One master: its settings, topics and groups.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use serde_json::Value;
use tandem_core::names::BrokerName;
use tandem_core::scaling::{Gates, Inventory, Offsets, Provision, Settings, TopicSettings};
use tandem_remoting::{Command, code, json};

use crate::Trouble;
use crate::server::{Server, lacks, printable, table};

const PERMISSION: &str = "brokerPermission";
const ACCEPTS_FROM: &str = "startAcceptSendRequestTimeStamp";
/// With the one through which RocketMQ's own proxies share their clients' heartbeats.
const OWN_TOPICS: [&str; 7] = [
    "TBW102",
    "SCHEDULE_TOPIC_XXXX",
    "BenchmarkTest",
    "SELF_TEST_TOPIC",
    "OFFSET_MOVED_EVENT",
    "CHECKPOINT_TOPIC",
    "DefaultHeartBeatSyncerTopic",
];
const OWN_GROUPS: [&str; 6] = [
    "TOOLS_CONSUMER",
    "FILTERSRV_CONSUMER",
    "SELF_TEST_C_GROUP",
    "CID_ONS",
    "CID_RMQ_SYS_",
    "CID_DefaultHeartBeatSyncerTopic",
];

/// How to reach a master. It holds a secret, so it has no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct BrokerAccess {
    /// Its brokerName.
    pub name: BrokerName,
    /// Its `host:port`.
    pub address: String,
    /// The access key and the secret key, if it needs them.
    pub keys: Option<(String, String)>,
}

/// A connection to a master that has shown its name.
pub struct Broker {
    pub(crate) server: Server,
    config: BTreeMap<String, String>,
}

fn is_own_group(group: &str) -> bool {
    OWN_GROUPS.iter().any(|own| group.starts_with(own))
}

async fn config(server: &Server) -> Result<BTreeMap<String, String>, Trouble> {
    let answer = server.call(Command::request(code::CONFIG), &[]).await?;
    let text = String::from_utf8_lossy(&answer.body);
    Ok(text
        .lines()
        .filter_map(|line| line.split_once('='))
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect())
}

/// A table of numbers, by queue or level.
pub(crate) fn numbered(table: &Value) -> BTreeMap<u32, u64> {
    json::members(table)
        .filter_map(|(id, number)| Some((id.parse().ok()?, number.as_u64()?)))
        .collect()
}

impl Broker {
    /// Connects, and reads its settings.
    pub async fn open(access: &BrokerAccess) -> Result<Self, Trouble> {
        let server = Server::open(&access.address, access.keys.clone()).await?;
        let this = Self { config: config(&server).await?, server };
        match this.setting::<String>("brokerName")? {
            name if name == access.name.as_str() => Ok(this),
            name => Err(Trouble::Stranger(printable(&name))),
        }
    }

    pub(crate) fn setting<T: FromStr>(&self, name: &str) -> Result<T, Trouble> {
        self.config.get(name).and_then(|value| value.parse().ok()).ok_or_else(|| lacks(name))
    }

    fn gates(&self) -> Result<Gates, Trouble> {
        Ok(Gates {
            permission: self.setting(PERMISSION)?,
            accepts_from: self.setting(ACCEPTS_FROM)?,
        })
    }

    /// Sets its gates, unless they are so. It answers with success whatever it did, so they are read back.
    pub async fn set_gates(&mut self, gates: Gates) -> Result<(), Trouble> {
        if self.gates()? != gates {
            let lines = format!(
                "{PERMISSION}={}\n{ACCEPTS_FROM}={}\n",
                gates.permission, gates.accepts_from
            );
            self.server.call(Command::request(code::SET_CONFIG).with_body(lines), &[]).await?;
            self.config = config(&self.server).await?;
        }
        (self.gates()? == gates)
            .then_some(())
            .ok_or_else(|| Trouble::Refused(format!("it does not keep {PERMISSION}")))
    }

    fn settings(&self) -> Result<Settings, Trouble> {
        let any_on = |names: [&str; 2]| {
            names.into_iter().find(|name| self.setting(name) == Ok(true)).map(str::to_owned)
        };
        let levels: String = self.setting("messageDelayLevel")?;
        Ok(Settings {
            gates: self.gates()?,
            elected_by: any_on(["enableControllerMode", "enableDLegerCommitLog"]),
            hides_pops: any_on(["popConsumerKVServiceEnable", "enablePopBufferMerge"]),
            delays: levels
                .split_whitespace()
                .map(|delay| humantime::parse_duration(delay).unwrap_or_default())
                .collect(),
            longest_timer: Duration::from_secs(self.setting("timerMaxDelaySec")?),
        })
    }

    fn is_own_topic(&self, topic: &str) -> bool {
        let named_after = |setting: &str, suffix: &str| {
            self.config.get(setting).is_some_and(|name| topic.strip_suffix(suffix) == Some(name))
        };
        OWN_TOPICS.contains(&topic)
            || topic.to_ascii_lowercase().starts_with("rmq_sys_")
            || topic.strip_prefix("%RETRY%").is_some_and(is_own_group)
            || named_after("brokerName", "")
            || named_after("brokerClusterName", "")
            || named_after("brokerClusterName", "_REPLY_TOPIC")
    }

    /// Every group's, RocketMQ's own too.
    pub(crate) async fn offsets(&self) -> Result<Offsets, Trouble> {
        let (body, mut offsets) =
            (self.server.read(Command::request(code::OFFSETS), &[]).await?, Offsets::new());
        for (key, queues) in table(&body, "offsetTable")? {
            let (topic, group) = key.split_once('@').unwrap_or((key, ""));
            offsets
                .entry(topic.to_owned())
                .or_default()
                .insert(printable(group), numbered(json::follow(&body, queues)));
        }
        Ok(offsets)
    }

    /// What it is set up with.
    pub async fn inventory(&self) -> Result<Inventory, Trouble> {
        let read = async |code: i32| self.server.read(Command::request(code), &[]).await;
        let (topics, groups, mut offsets) =
            tokio::try_join!(read(code::TOPICS), read(code::GROUPS), self.offsets())?;
        let topic = |(name, topic): (&String, &Value)| {
            let number = |name: &str| {
                topic[name].as_u64().and_then(|number| number.try_into().ok()).unwrap_or_default()
            };
            let attributes = json::members(json::follow(&topics, &topic["attributes"]));
            let settings = TopicSettings {
                read_queues: number("readQueueNums"),
                write_queues: number("writeQueueNums"),
                permission: number("perm"),
                order: topic["order"] == true,
                attributes: attributes
                    .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())))
                    .collect(),
                is_static: topics["topicQueueMappingDetailMap"][name].is_object(),
            };
            (name.clone(), settings)
        };
        let group = |(name, group): (&String, &Value)| {
            let members = json::members(group)
                .map(|(key, value)| (key.clone(), json::follow(&groups, value).clone()));
            (printable(name), members.collect())
        };
        offsets.retain(|topic, _| !self.is_own_topic(topic));
        offsets.values_mut().for_each(|groups| groups.retain(|group, _| !is_own_group(group)));
        Ok(Inventory {
            settings: self.settings()?,
            topics: table(&topics, "topicConfigTable")?
                .filter(|(name, _)| !self.is_own_topic(name))
                .map(topic)
                .collect(),
            groups: table(&groups, "subscriptionGroupTable")?
                .filter(|(name, _)| !is_own_group(name))
                .map(group)
                .collect(),
            offsets,
        })
    }

    /// Makes one write.
    pub async fn provide(&self, step: &Provision) -> Result<(), Trouble> {
        // Attributes are read as they are, and written as changes.
        let request = match step {
            Provision::Group(_, group) => {
                let attributes = json::members(&group["attributes"])
                    .map(|(key, value)| (format!("+{key}"), value.clone()));
                let members = json::members(group).map(|(key, value)| (key.clone(), value.clone()));
                let group: Value =
                    members.chain([("attributes".to_owned(), attributes.collect())]).collect();
                Command::request(code::PUT_GROUP).with_body(group.to_string())
            }
            Provision::Topic(name, topic) => {
                let attributes: Vec<String> =
                    topic.attributes.iter().map(|(key, value)| format!("+{key}={value}")).collect();
                Command::request(code::PUT_TOPIC)
                    .with("topic", name)
                    .with("defaultTopic", "TBW102")
                    .with("readQueueNums", topic.read_queues)
                    .with("writeQueueNums", topic.write_queues)
                    .with("perm", topic.permission)
                    .with("topicFilterType", "SINGLE_TAG")
                    .with("order", topic.order)
                    .with("attributes", attributes.join(","))
            }
            Provision::Start { topic, group, queue } => Command::request(code::COMMIT_OFFSET)
                .with("consumerGroup", group)
                .with("topic", topic)
                .with("queueId", queue)
                .with("commitOffset", 0),
        };
        self.server.call(request, &[]).await.map(drop)
    }
}
