//! Reads a cluster's topology and settings into the form that the core compares.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use tandem_core::objects::{
    Key, Kind, OVERFLOW_QUEUE, OWN_VHOST, Objects, PLUGIN_PREFIX, STAMP, is_link_name,
};
use tandem_core::topology::{CountedSurvey, LinkQueue, LinkStatus, Survey};
use tandem_names::is_own_vhost;
use url::form_urlencoded;

use crate::management_client::{ManagementClient, ManagementError, pick, text};
use crate::objects::objects_in;
use crate::printable;
use crate::usage::{LIVE_COUNTS, live_count};

const QUEUE_COLUMNS: &str = "name,type,state,durable,auto_delete,exclusive,arguments,policy";

/// The kinds that the API lists for all vhosts at once, each with the path of its list.
const SETTINGS: [(Kind, &[&str]); 8] = [
    (Kind::Vhost, &["vhosts"]),
    (Kind::User, &["users"]),
    (Kind::Permission, &["permissions"]),
    (Kind::TopicPermission, &["topic-permissions"]),
    (Kind::Upstream, &["parameters", "federation-upstream"]),
    (Kind::Policy, &["policies"]),
    (Kind::OperatorPolicy, &["operator-policies"]),
    (Kind::Shovel, &["parameters", "shovel"]),
];

/// Returns the strings in a list, or in `field` of each of its items.
fn texts<'a>(list: &'a Value, field: &'a str) -> impl Iterator<Item = String> {
    let items = list.as_array().into_iter().flatten();
    items.filter_map(move |item| item.get(field).unwrap_or(item).as_str()).map(printable)
}

fn note_policy(key: &Key, item: &Value, survey: &mut Survey) {
    let name = Some(text(item, "policy")).filter(|name| !name.is_empty());
    survey.policies.extend(name.map(|name| (key.clone(), name.to_owned())));
}

impl ManagementClient {
    /// Reads the cluster's settings, and the objects in `vhosts` and in Tandem's own vhosts. Needs the
    /// administrator tag.
    pub async fn survey(&self, vhosts: &BTreeSet<String>) -> Result<Survey, ManagementError> {
        self.survey_where(|vhost| vhosts.contains(vhost) || is_own_vhost(vhost)).await
    }

    /// Reads the cluster's settings, and the objects in the vhosts for which `is_wanted` returns true.
    pub async fn survey_where(
        &self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Survey, ManagementError> {
        let mut survey = self.read_features().await?;
        self.read_settings(&SETTINGS, &mut survey.objects).await?;
        self.read_limits(&mut survey.objects).await?;
        let vhosts = survey.all(Kind::Vhost).map(|(key, _)| key.vhost.clone());
        let vhosts: Vec<String> = vhosts.filter(|vhost| is_wanted(vhost)).collect();
        for vhost in &vhosts {
            self.read_queues(vhost, &mut survey).await?;
            self.read_routing(vhost, &mut survey).await?;
        }
        survey.links = self.links().await?;
        // Read the exchanges last: if the cluster was wiped during the survey, Tandem's marker exchanges are
        // then seen to be gone.
        for vhost in &vhosts {
            self.read_exchanges(vhost, &mut survey).await?;
        }
        Ok(survey)
    }

    /// Gets a list that needs a plugin or a newer version. Returns an empty list if the broker does not have
    /// it.
    pub(crate) async fn optional_list(
        &self,
        path: &[&str],
        query: &str,
    ) -> Result<Vec<Value>, ManagementError> {
        match self.get(path, query).await {
            Err(ManagementError::Refused(_)) => Ok(Vec::new()),
            list => list,
        }
    }

    /// Starts a survey with the cluster's version, plugins, features and load.
    async fn read_features(&self) -> Result<Survey, ManagementError> {
        let columns = "columns=rabbitmq_version,cluster_name,disable_stats,default_queue_type,exchange_types.name";
        let overview: Value = self.get(&["overview"], columns).await?;
        let mut numbers = text(&overview, "rabbitmq_version").split('.').map(|it| it.parse().ok());
        let version = numbers.next().flatten().zip(numbers.next().flatten());
        let nodes: Vec<Value> = self.get(&["nodes"], "columns=enabled_plugins").await?;
        let plugins: BTreeSet<String> =
            nodes.iter().flat_map(|node| texts(&node["enabled_plugins"], "")).collect();
        let parameters = self.optional_list(&["global-parameters"], "").await?;
        let stamp = parameters.iter().filter(|it| it["name"] == STAMP);
        let deprecated = self.optional_list(&["deprecated-features"], "").await?;
        // Brokers before 4.1 do not report `state`, so the deprecation phase stands in for it.
        let denied = deprecated.iter().filter(|feature| match text(feature, "state") {
            "" => text(feature, "deprecation_phase") != "permitted_by_default",
            state => state == "denied",
        });
        let shovels = self.optional_list(&["shovels"], "columns=name,type").await?;
        let static_shovels = shovels.iter().filter(|shovel| shovel["type"] == "static");
        Ok(Survey {
            version: version.ok_or(ManagementError::NotTheApi)?,
            cluster_name: text(&overview, "cluster_name").to_owned(),
            is_named: parameters.iter().any(|it| it["name"] == "cluster_name"),
            objects: stamp.flat_map(|it| objects_in(Kind::Parameter, "", it)).collect(),
            default_queue_type: text(&overview, "default_queue_type").to_owned(),
            brokers: nodes.len(),
            has_statistics: overview["disable_stats"] != true,
            exchange_types: texts(&overview["exchange_types"], "name").collect(),
            // An empty list means unknown: the management plugin at least is enabled, or this call would
            // fail.
            plugins: Some(plugins).filter(|plugins| !plugins.is_empty()),
            denied_features: denied.map(|feature| printable(text(feature, "name"))).collect(),
            static_shovels: static_shovels.map(|shovel| printable(text(shovel, "name"))).collect(),
            load: self.load().await?,
            ..Survey::default()
        })
    }

    async fn read_limits(&self, objects: &mut Objects) -> Result<(), ManagementError> {
        for (kind, path) in [(Kind::VhostLimit, "vhost-limits"), (Kind::UserLimit, "user-limits")] {
            let owners = self.optional_list(&[path], "").await?;
            objects.extend(
                owners.iter().flat_map(|owner| objects_in(kind, text(owner, "vhost"), owner)),
            );
        }
        Ok(())
    }

    /// Returns the users and their permissions.
    pub async fn logins(&self) -> Result<Objects, ManagementError> {
        let mut objects = Objects::new();
        self.read_settings(&SETTINGS[1..3], &mut objects).await.map(|()| objects)
    }

    async fn read_settings(
        &self,
        lists: &[(Kind, &[&str])],
        objects: &mut Objects,
    ) -> Result<(), ManagementError> {
        for &(kind, path) in lists {
            let items: Vec<Value> = self.get(path, "disable_stats=true").await?;
            objects
                .extend(items.iter().flat_map(|item| objects_in(kind, text(item, "vhost"), item)));
        }
        Ok(())
    }

    async fn read_queues(&self, vhost: &str, survey: &mut Survey) -> Result<(), ManagementError> {
        let query = format!("disable_stats=true&columns={QUEUE_COLUMNS}");
        // A broker lists every queue to serve each page, so one call is many times quicker.
        let queues: Vec<Value> = self.get(&["queues", vhost], &query).await?;
        let expiring = self.expire_by_operator(vhost, survey).await?;
        let mut has_link_queues = false;
        for queue in &queues {
            let key = Key::new(Kind::Queue, vhost, text(queue, "name"));
            has_link_queues |= vhost != OWN_VHOST
                && (key.name == OVERFLOW_QUEUE || key.name.starts_with(PLUGIN_PREFIX));
            note_policy(&key, queue, survey);
            if queue["durable"] != true
                || queue["auto_delete"] == true
                || queue["exclusive"] == true
            {
                survey.transient_queues.extend((queue["exclusive"] != true).then(|| key.clone()));
                survey.transient_queue_settings.insert(key, pick(queue, &["arguments"]).into());
                continue;
            }
            let policy = survey.objects.get(&Key::new(Kind::Policy, vhost, text(queue, "policy")));
            let mirrored = policy.is_some_and(|policy| policy["definition"]["ha-mode"].is_string());
            if expiring.contains(&key)
                || queue["arguments"]["x-expires"].is_number()
                || policy.is_some_and(|policy| policy["definition"]["expires"].is_number())
            {
                survey.expiring_queues.insert(key.clone());
            }
            if queue["type"] == "classic" && !mirrored {
                survey.unreplicated_queues.push(key.clone());
                let is_down = ["down", "stopped", "crashed"].contains(&text(queue, "state"));
                survey.down_queues.extend(is_down.then(|| key.clone()));
            }
            // RabbitMQ 4 adds this argument by itself.
            if survey.version < (4, 0) && queue["arguments"]["x-queue-type"] == "classic" {
                survey.classic_by_choice.insert(key);
            }
            survey.objects.extend(objects_in(Kind::Queue, vhost, queue));
        }
        if has_link_queues {
            self.read_link_queues(vhost, survey).await?;
        }
        Ok(())
    }

    /// Returns the queues of `vhost` that match an operator policy with `expires`.
    async fn expire_by_operator(
        &self,
        vhost: &str,
        survey: &Survey,
    ) -> Result<BTreeSet<Key>, ManagementError> {
        let mut queues = BTreeSet::new();
        for (key, policy) in survey.all(Kind::OperatorPolicy) {
            if key.vhost == vhost && policy["definition"]["expires"].is_number() {
                queues.extend(self.queues_matching(vhost, policy).await?);
            }
        }
        Ok(queues)
    }

    /// Surveys `vhosts` for the move of a backlog.
    pub async fn counted_survey(
        &self,
        vhosts: &BTreeSet<String>,
    ) -> Result<CountedSurvey, ManagementError> {
        let mut survey = self.survey(vhosts).await?;
        let mut limits = BTreeMap::<Key, Vec<Key>>::new();
        for (key, policy) in survey.all(Kind::OperatorPolicy) {
            let limits_length = ["max-length", "max-length-bytes"]
                .iter()
                .any(|it| policy["definition"][it].is_number());
            if vhosts.contains(&key.vhost) && limits_length {
                for queue in self.queues_matching(&key.vhost, policy).await? {
                    limits.entry(queue).or_default().push(key.clone());
                }
            }
        }
        survey.operator_limits = limits;
        Ok((survey, self.message_counts(vhosts).await?))
    }

    /// Returns the queues of `vhost` that match `policy`. RabbitMQ 3.10 does not say which operator policy applies, so
    /// the broker is asked to run the pattern. `(?-i)` stops it from ignoring case.
    async fn queues_matching(
        &self,
        vhost: &str,
        policy: &Value,
    ) -> Result<Vec<Key>, ManagementError> {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("disable_stats", "true"), ("columns", "name"), ("use_regex", "true")])
            .append_pair("name", &format!("(?-i){}", text(policy, "pattern")))
            .finish();
        let queues = self.pages(&["queues", vhost], &query).await?;
        Ok(queues.iter().map(|queue| Key::new(Kind::Queue, vhost, text(queue, "name"))).collect())
    }

    async fn read_link_queues(
        &self,
        vhost: &str,
        survey: &mut Survey,
    ) -> Result<(), ManagementError> {
        // The regular expression is ^(federation: (?!tandem\.)|tandem\.link\.overflow$).
        let names =
            "use_regex=true&name=%5E(federation:%20(?!tandem%5C.)%7Ctandem%5C.link%5C.overflow$)";
        let key = |queue: &Value| Key::new(Kind::Queue, vhost, text(queue, "name"));
        let queues = self.pages(&["queues", vhost], &format!("{names}&{LIVE_COUNTS}")).await?;
        for queue in &queues {
            let messages = live_count(queue);
            survey.link_queues.insert(key(queue), LinkQueue { messages, ..LinkQueue::default() });
        }
        if !survey.has_statistics {
            return Ok(());
        }
        let has_rates = survey.load.messages_per_second.is_some();
        let query = format!("{names}&columns=name,messages,message_bytes,message_stats");
        for queue in self.pages(&["queues", vhost], &query).await? {
            let stats = &queue["message_stats"];
            let [messages, published, acked] =
                [&queue["messages"], &stats["publish"], &stats["ack"]]
                    .map(|count| count.as_u64().unwrap_or_default());
            survey.link_queues.entry(key(&queue)).and_modify(|known| {
                known.bytes = queue["message_bytes"].as_u64();
                known.unaccounted =
                    has_rates.then(|| published.saturating_sub(acked).saturating_sub(messages));
            });
        }
        Ok(())
    }

    /// Reads the bindings of `vhost` in one call, since the API cannot page through them.
    async fn read_routing(&self, vhost: &str, survey: &mut Survey) -> Result<(), ManagementError> {
        let bindings: Vec<Value> = self.get(&["bindings", vhost], "").await?;
        let bindings = bindings.iter().filter(|binding| binding["source"] != "");
        survey.objects.extend(bindings.flat_map(|it| objects_in(Kind::Binding, vhost, it)));
        Ok(())
    }

    async fn read_exchanges(
        &self,
        vhost: &str,
        survey: &mut Survey,
    ) -> Result<(), ManagementError> {
        let exchanges: Vec<Value> = self.get(&["exchanges", vhost], "disable_stats=true").await?;
        survey.may_be_incomplete |= !exchanges.iter().any(|exchange| exchange["name"] == "");
        for exchange in &exchanges {
            let key = Key::new(Kind::Exchange, vhost, text(exchange, "name"));
            note_policy(&key, exchange, survey);
            if is_link_name(text(exchange, "user_who_performed_action"))
                && key.name.starts_with(PLUGIN_PREFIX)
            {
                survey.link_exchanges.insert(key);
            }
            survey.objects.extend(objects_in(Kind::Exchange, vhost, exchange));
        }
        Ok(())
    }

    async fn links(&self) -> Result<Vec<LinkStatus>, ManagementError> {
        let query = "columns=node,id,vhost,type,queue,exchange,upstream,status,error";
        // The list is empty without the plugin. The management poll reports that, if the pair needs it.
        let links = self.optional_list(&["federation-links"], query).await?;
        let links = links.iter().map(|link| {
            let kind = if link["type"] == "queue" { Kind::Queue } else { Kind::Exchange };
            let (status, error) = (text(link, "status"), text(link, "error"));
            LinkStatus {
                object: Key::new(kind, text(link, "vhost"), text(link, kind.into())),
                node: text(link, "node").to_owned(),
                id: text(link, "id").to_owned(),
                upstream: text(link, "upstream").to_owned(),
                is_running: status == "running",
                error: (!["running", "starting"].contains(&status))
                    .then(|| printable(&format!("{status} {error}"))),
            }
        });
        Ok(links.collect())
    }
}
