//! Reads and changes one master's settings, topics and consumer groups.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use serde_json::Value;
use tandem_core::base::BrokerName;
use tandem_core::scaling::{
    BrokerSettings, Inventory, Offsets, ProvisionStep, TopicSettings, WriteSettings,
};
use tandem_names::{REPLY_TOPIC_SUFFIX, RETRY_PREFIX};
use tandem_remoting::{Command, code, json};

use crate::client::{Client, missing_field, parse, printable, table};
use crate::{RemotingError, Transport};

const TOPIC_TABLE: &str = "topicConfigTable";
const GROUP_TABLE: &str = "subscriptionGroupTable";
const PERMISSION: &str = "brokerPermission";
const ACCEPTS_FROM: &str = "startAcceptSendRequestTimeStamp";
/// The most pages of one table. A broker's page has 2,000 entries by default.
const MAX_PAGES: usize = 1_000;
/// RocketMQ's own topics. The last is the one through which RocketMQ's proxies share their clients'
/// heartbeats.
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

/// The address and credentials of a master. It has no `Debug`, because it holds a secret.
#[derive(Clone, PartialEq, Eq)]
pub struct BrokerAccess {
    /// The expected `brokerName`.
    pub name: BrokerName,
    /// The master's `host:port`.
    pub address: String,
    /// How to connect to it.
    pub transport: Transport,
    /// The access key and the secret key, if the broker needs them.
    pub keys: Option<(String, String)>,
}

/// A connection to a master whose `brokerName` has been checked, with the settings that it last reported.
pub struct Broker {
    pub(crate) client: Client,
    config: BTreeMap<String, String>,
}

pub(crate) fn is_own_group(group: &str) -> bool {
    OWN_GROUPS.iter().any(|own| group.starts_with(own))
}

fn parse_config(answer: &Command) -> BTreeMap<String, String> {
    let text = String::from_utf8_lossy(&answer.body);
    let settings = text.lines().filter_map(|line| line.split_once('='));
    settings.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

/// Returns each entry of the table `name`, with the page that its references point into.
fn entries<'a>(
    pages: &'a [Value],
    name: &'a str,
) -> impl Iterator<Item = (&'a Value, &'a String, &'a Value)> {
    pages
        .iter()
        .flat_map(move |page| json::members(&page[name]).map(move |(key, it)| (page, key, it)))
}

/// Parses a table of numbers whose keys are queue ids or delay levels.
pub(crate) fn numbered(table: &Value) -> BTreeMap<u32, u64> {
    json::members(table)
        .filter_map(|(id, number)| Some((id.parse().ok()?, number.as_u64()?)))
        .collect()
}

impl Broker {
    /// Connects and reads the broker's settings. Fails if another broker answers at the address.
    pub async fn open(access: &BrokerAccess) -> Result<Self, RemotingError> {
        let (server, request) =
            ((&*access.address, &access.transport), Command::request(code::CONFIG));
        let (client, config) =
            Client::open_and_call(server, access.keys.clone(), request, &[]).await?;
        let this = Self { config: parse_config(&config), client };
        match this.setting::<String>("brokerName")? {
            name if name == access.name.as_str() => Ok(this),
            name => Err(RemotingError::WrongBroker(printable(&name))),
        }
    }

    pub(crate) fn setting<T: FromStr>(&self, name: &str) -> Result<T, RemotingError> {
        self.config
            .get(name)
            .and_then(|value| value.parse().ok())
            .ok_or_else(|| missing_field(name))
    }

    fn write_settings(&self) -> Result<WriteSettings, RemotingError> {
        Ok(WriteSettings {
            permission: self.setting(PERMISSION)?,
            accepts_from: self.setting(ACCEPTS_FROM)?,
        })
    }

    /// Sets the two settings that open or close the broker to sends, unless they already match. They are read
    /// back, because the broker reports success even if it ignored them.
    pub async fn set_write_settings(&mut self, wanted: WriteSettings) -> Result<(), RemotingError> {
        if self.write_settings()? != wanted {
            let lines = format!(
                "{PERMISSION}={}\n{ACCEPTS_FROM}={}\n",
                wanted.permission, wanted.accepts_from
            );
            self.client.call(Command::request(code::SET_CONFIG).with_body(lines), &[]).await?;
            self.config =
                parse_config(&self.client.call(Command::request(code::CONFIG), &[]).await?);
        }
        (self.write_settings()? == wanted).then_some(()).ok_or_else(|| {
            RemotingError::Refused(format!("it did not apply the new value of {PERMISSION}"))
        })
    }

    fn settings(&self) -> Result<BrokerSettings, RemotingError> {
        let any_on = |names: [&str; 2]| {
            names.into_iter().find(|name| self.setting(name) == Ok(true)).map(str::to_owned)
        };
        let levels: String = self.setting("messageDelayLevel")?;
        Ok(BrokerSettings {
            write_settings: self.write_settings()?,
            election_setting: any_on(["enableControllerMode", "enableDLegerCommitLog"]),
            hidden_pop_setting: any_on(["popConsumerKVServiceEnable", "enablePopBufferMerge"]),
            delays: levels
                .split_whitespace()
                .map(|delay| humantime::parse_duration(delay).unwrap_or_default())
                .collect(),
            max_timer_delay: Duration::from_secs(self.setting("timerMaxDelaySec")?),
        })
    }

    fn is_own_topic(&self, topic: &str) -> bool {
        let named_after = |setting: &str, suffix: &str| {
            self.config.get(setting).is_some_and(|name| topic.strip_suffix(suffix) == Some(name))
        };
        OWN_TOPICS.contains(&topic)
            || topic.to_ascii_lowercase().starts_with("rmq_sys_")
            || topic.strip_prefix(RETRY_PREFIX).is_some_and(is_own_group)
            || named_after("brokerName", "")
            || named_after("brokerClusterName", "")
            || named_after("brokerClusterName", REPLY_TOPIC_SUFFIX)
    }

    /// Returns the pages of the table of topics or of groups. `fields` are the names that the request has for the
    /// first entry wanted, and that the reply has for the total. A broker of 5.3.3 ignores them, and answers with one page.
    async fn pages(
        &self,
        code: i32,
        [first, total, name]: [&str; 3],
    ) -> Result<Vec<Value>, RemotingError> {
        let (mut pages, mut count) = (Vec::<Value>::new(), 0);
        for _ in 0..MAX_PAGES {
            let mut request = Command::request(code).with(first, count);
            if let Some(page) = pages.last() {
                request = request.with("dataVersion", &page["dataVersion"]);
            }
            let answer = self.client.call(request, &[]).await?;
            let page = parse(&answer)?;
            // If the table has changed, the broker answers with its first page again.
            if pages.last().is_some_and(|last| last["dataVersion"] != page["dataVersion"]) {
                (pages, count) = (Vec::new(), 0);
            }
            count += table(&page, name)?.count();
            pages.push(page);
            if answer
                .field(total)
                .and_then(|it| it.parse().ok())
                .is_none_or(|total: usize| count >= total)
            {
                return Ok(pages);
            }
        }
        Err(RemotingError::Refused(format!("its {name} has more than {MAX_PAGES} pages")))
    }

    /// Returns the committed offsets of every consumer group, including RocketMQ's own.
    pub(crate) async fn offsets(&self) -> Result<Offsets, RemotingError> {
        let (body, mut offsets) =
            (self.client.read(Command::request(code::OFFSETS), &[]).await?, Offsets::new());
        for (key, queues) in table(&body, "offsetTable")? {
            let (topic, group) = key.split_once('@').unwrap_or((key, ""));
            offsets
                .entry(topic.to_owned())
                .or_default()
                .insert(printable(group), numbered(json::follow(&body, queues)));
        }
        Ok(offsets)
    }

    /// Returns the broker's settings, topics, groups and offsets, leaving out RocketMQ's own topics and
    /// groups.
    pub async fn inventory(&self) -> Result<Inventory, RemotingError> {
        let (topics, groups, mut offsets) = tokio::try_join!(
            self.pages(code::TOPICS, ["topicSeq", "totalTopicNum", TOPIC_TABLE]),
            self.pages(code::GROUPS, ["groupSeq", "totalGroupNum", GROUP_TABLE]),
            self.offsets()
        )?;
        let topic = |(topics, name, topic): (&Value, &String, &Value)| {
            let number = |name: &str| {
                topic[name].as_u64().and_then(|number| number.try_into().ok()).unwrap_or_default()
            };
            let attributes = json::members(json::follow(topics, &topic["attributes"]));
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
        let group = |(groups, name, group): (&Value, &String, &Value)| {
            let members = json::members(group)
                .map(|(key, value)| (key.clone(), json::follow(groups, value).clone()));
            (printable(name), members.collect())
        };
        offsets.retain(|topic, _| !self.is_own_topic(topic));
        offsets.values_mut().for_each(|groups| groups.retain(|group, _| !is_own_group(group)));
        Ok(Inventory {
            settings: self.settings()?,
            topics: entries(&topics, TOPIC_TABLE)
                .filter(|(_, name, _)| !self.is_own_topic(name))
                .map(topic)
                .collect(),
            groups: entries(&groups, GROUP_TABLE)
                .filter(|(_, name, _)| !is_own_group(name))
                .map(group)
                .collect(),
            offsets,
        })
    }

    /// Carries out one step of a plan: writes a group, a topic, a user, an ACL or a group's starting offset.
    pub async fn apply_step(&self, step: &ProvisionStep) -> Result<(), RemotingError> {
        // The broker lists attributes as plain values, but accepts them only as changes, each starting with
        // `+`.
        let request = match step {
            ProvisionStep::CreateGroup(_, group) => {
                let attributes = json::members(&group["attributes"])
                    .map(|(key, value)| (format!("+{key}"), value.clone()));
                let members = json::members(group).map(|(key, value)| (key.clone(), value.clone()));
                let group: Value =
                    members.chain([("attributes".to_owned(), attributes.collect())]).collect();
                Command::request(code::PUT_GROUP).with_body(group.to_string())
            }
            ProvisionStep::CreateTopic(name, topic) => {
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
            ProvisionStep::CreateUser(name, user) => Command::request(code::CREATE_USER)
                .with("username", name)
                .with_body(user.0.to_string()),
            ProvisionStep::AddRules(subject, acl) => Command::request(code::CREATE_ACL)
                .with("subject", subject)
                .with_body(acl.0.to_string()),
            ProvisionStep::InitOffset { topic, group, queue } => {
                Command::request(code::COMMIT_OFFSET)
                    .with("consumerGroup", group)
                    .with("topic", topic)
                    .with("queueId", queue)
                    .with("commitOffset", 0)
            }
        };
        self.client.call(request, &[]).await.map(drop)
    }
}
