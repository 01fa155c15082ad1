//! Reads what a cluster holds, into the form in which the core compares it.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tandem_core::topology::{Key, Kind, LinkQueue, LinkStatus, Objects, Survey};

use crate::api::{Api, Trouble, pick, text};
use crate::printable;

const QUEUE_COLUMNS: &str = "name,type,durable,auto_delete,exclusive,arguments,policy";

/// A kind, its path, and the fields that are compared.
type List = (Kind, &'static [&'static str], &'static [&'static str]);

/// What is listed for all vhosts at once.
const SETTINGS: [List; 6] = [
    (Kind::Vhost, &["vhosts"], &["description", "default_queue_type"]),
    (Kind::User, &["users"], &["password_hash", "hashing_algorithm"]),
    (Kind::Permission, &["permissions"], &["configure", "write", "read"]),
    (Kind::TopicPermission, &["topic-permissions"], &["user", "exchange", "write", "read"]),
    (Kind::Upstream, &["parameters", "federation-upstream"], &["value"]),
    (Kind::Policy, &["policies"], &["pattern", "apply-to", "priority", "definition"]),
];

fn note_policy(key: &Key, item: &Value, survey: &mut Survey) {
    let name = Some(text(item, "policy")).filter(|name| !name.is_empty());
    survey.policies.extend(name.map(|name| (key.clone(), name.to_owned())));
}

impl Api {
    /// Surveys the cluster, and what is in `vhosts`. It needs the administrator tag.
    pub async fn survey(&self, vhosts: &BTreeSet<String>) -> Result<Survey, Trouble> {
        let overview: Value = self.get(&["overview"], "disable_stats=true").await?;
        let major = text(&overview, "rabbitmq_version").split('.').next().unwrap_or_default();
        let mut survey = Survey {
            major_version: major.parse().map_err(|_| Trouble::NotTheApi)?,
            cluster_name: text(&overview, "cluster_name").to_owned(),
            load: self.load().await?,
            ..Survey::default()
        };
        self.read_settings(&SETTINGS, &mut survey.objects).await?;
        for vhost in vhosts {
            if survey.objects.contains_key(&Key::new(Kind::Vhost, vhost, "")) {
                self.read_queues(vhost, &mut survey).await?;
                self.read_routing(vhost, &mut survey).await?;
            }
        }
        survey.links = self.links().await?;
        // Last of all: if the cluster was wiped during the survey, the marks are seen to be gone.
        for vhost in vhosts {
            if survey.objects.contains_key(&Key::new(Kind::Vhost, vhost, "")) {
                self.read_exchanges(vhost, &mut survey).await?;
            }
        }
        Ok(survey)
    }

    /// The users and their permissions.
    pub async fn logins(&self) -> Result<Objects, Trouble> {
        let mut objects = Objects::new();
        self.read_settings(&SETTINGS[1..3], &mut objects).await.map(|()| objects)
    }

    async fn read_settings(&self, lists: &[List], objects: &mut Objects) -> Result<(), Trouble> {
        for &(kind, path, fields) in lists {
            for item in self.get::<Vec<Value>>(path, "disable_stats=true").await? {
                let (vhost, name) = (text(&item, "vhost"), text(&item, "name"));
                let mut settings = pick(&item, fields);
                if kind == Kind::User {
                    let tags =
                        item["tags"].as_array().into_iter().flatten().filter_map(Value::as_str);
                    settings.insert("tags".into(), tags.collect::<Vec<_>>().join(",").into());
                }
                settings
                    .retain(|field, value| field != "default_queue_type" || value != "undefined");
                let settings = Value::from(settings);
                let key = match kind {
                    Kind::Vhost => Key::new(kind, name, ""),
                    Kind::Permission => Key::new(kind, vhost, text(&item, "user")),
                    Kind::TopicPermission => Key::of_topic_permission(vhost, &settings),
                    _ => Key::new(kind, vhost, name),
                };
                objects.insert(key, settings);
            }
        }
        Ok(())
    }

    async fn read_queues(&self, vhost: &str, survey: &mut Survey) -> Result<(), Trouble> {
        let query = format!("disable_stats=true&columns={QUEUE_COLUMNS}");
        let (queues, shifted) = self.pages(&["queues", vhost], &query).await?;
        survey.shifted |= shifted;
        let mut has_link_queues = false;
        for queue in queues.iter().filter(|queue| queue["exclusive"] != true) {
            let key = Key::new(Kind::Queue, vhost, text(queue, "name"));
            has_link_queues |= key.name == tandem_core::topology::OVERFLOW_QUEUE;
            if queue["durable"] != true || queue["auto_delete"] == true {
                survey.transient_queues.push(key);
                continue;
            }
            note_policy(&key, queue, survey);
            let policy = survey.objects.get(&Key::new(Kind::Policy, vhost, text(queue, "policy")));
            let mirrored = policy.is_some_and(|policy| policy["definition"]["ha-mode"].is_string());
            if queue["arguments"]["x-expires"].is_number()
                || policy.is_some_and(|policy| policy["definition"]["expires"].is_number())
            {
                survey.expiring_queues.insert(key.clone());
            }
            if queue["type"] == "classic" && !mirrored {
                survey.unreplicated_queues.push(key.clone());
            }
            // Some versions add this argument by themselves, and some do not.
            let mut arguments = queue["arguments"].as_object().cloned().unwrap_or_default();
            arguments.insert("x-queue-type".into(), queue["type"].clone());
            survey.objects.insert(key, json!({ "durable": true, "arguments": arguments }));
        }
        if has_link_queues {
            survey.link_queues.extend(self.link_queues(vhost).await?);
        }
        Ok(())
    }

    async fn link_queues(&self, vhost: &str) -> Result<Vec<LinkQueue>, Trouble> {
        // The regular expression is ^(federation: (?!tandem\.)|tandem\.link\.overflow$).
        let query = "use_regex=true&name=%5E(federation:%20(?!tandem%5C.)%7Ctandem%5C.link%5C.overflow$)\
            &columns=name,messages,message_bytes,message_stats";
        let (queues, _) = self.pages(&["queues", vhost], query).await?;
        let queues = queues.iter().map(|queue| {
            let stats = &queue["message_stats"];
            let [messages, bytes, published, acked] =
                [&queue["messages"], &queue["message_bytes"], &stats["publish"], &stats["ack"]]
                    .map(|count| count.as_u64().unwrap_or_default());
            let unaccounted = published.saturating_sub(acked).saturating_sub(messages);
            LinkQueue { name: text(queue, "name").to_owned(), messages, bytes, unaccounted }
        });
        Ok(queues.collect())
    }

    /// The API cannot page through bindings.
    async fn read_routing(&self, vhost: &str, survey: &mut Survey) -> Result<(), Trouble> {
        let fields = ["source", "destination", "destination_type", "routing_key", "arguments"];
        let bindings: Vec<Value> = self.get(&["bindings", vhost], "").await?;
        for binding in bindings.iter().filter(|binding| binding["source"] != "") {
            let settings = pick(binding, &fields).into();
            survey.objects.insert(Key::of_binding(vhost, &settings), settings);
        }
        Ok(())
    }

    async fn read_exchanges(&self, vhost: &str, survey: &mut Survey) -> Result<(), Trouble> {
        let (exchanges, shifted) = self.pages(&["exchanges", vhost], "disable_stats=true").await?;
        survey.shifted |= shifted;
        for exchange in &exchanges {
            let settings =
                pick(exchange, &["type", "durable", "auto_delete", "internal", "arguments"]);
            let key = Key::new(Kind::Exchange, vhost, text(exchange, "name"));
            note_policy(&key, exchange, survey);
            survey.objects.insert(key, settings.into());
        }
        Ok(())
    }

    async fn links(&self) -> Result<Vec<LinkStatus>, Trouble> {
        let query = "columns=vhost,type,queue,exchange,upstream,status,error";
        let links: Vec<Value> = match self.get(&["federation-links"], query).await {
            // Without the plugin, which the probe reports if it is needed.
            Err(Trouble::Refused(_)) => Vec::new(),
            links => links?,
        };
        let links = links.iter().map(|link| {
            let kind = if link["type"] == "queue" { Kind::Queue } else { Kind::Exchange };
            let (status, error) = (text(link, "status"), text(link, "error"));
            LinkStatus {
                object: Key::new(kind, text(link, "vhost"), text(link, kind.word())),
                upstream: text(link, "upstream").to_owned(),
                error: (!["running", "starting"].contains(&status))
                    .then(|| printable(&format!("{status} {error}"))),
            }
        });
        Ok(links.collect())
    }
}
