//! Passes on the management requests that change something.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::StatusCode;
use futures::future::join_all;
use serde_json::Value;
use tandem_edge::management::{for_quorum_cluster, for_second_cluster, is_repeated, vhost_in};
use tokio::time::timeout;

use super::clusters::Cluster;
use super::reads::take_items;
use super::{Answer, Call};

/// How long one cluster gets for a write. The request's own limit leaves time for two.
const WRITE_LIMIT: Duration = Duration::from_secs(25);

impl<'a> Call<'a> {
    /// Passes the request to `cluster`, with `body` as that cluster must get it.
    async fn write(&self, cluster: &'a Cluster, path: &[&str], body: &Bytes) -> Option<Answer> {
        let translated =
            cluster.makes_quorum_queues.then(|| for_quorum_cluster(path, body)).flatten();
        let body = translated.map_or_else(|| body.clone(), Bytes::from);
        timeout(WRITE_LIMIT, self.pass_on(cluster, body))
            .await
            .inspect_err(|_| self.leave_out(cluster))
            .ok()?
    }

    fn pairs(&self) -> BTreeSet<&'a String> {
        self.clusters.all.iter().map(|cluster| &cluster.pair).collect()
    }

    /// Reads back the user `name`, which has just been written to `cluster`.
    async fn written_user(&self, cluster: &'a Cluster, name: &str) -> Option<Bytes> {
        let mut answer = self.get(cluster, self.path, &Vec::new()).await?;
        // The caller has changed its own password, or has taken its own tag away.
        if answer.status == StatusCode::UNAUTHORIZED {
            let user: Value = serde_json::from_slice(&self.body).ok()?;
            if let Some(password) = user["password"].as_str() {
                answer = self.get_as(cluster, name, password).await?;
            }
        }
        Some(if answer.status.is_success() { answer.body } else { self.body.clone() })
    }

    /// Repeats on `other` the write that `first` has taken.
    async fn repeat(
        &self,
        first: &'a Cluster,
        other: &'a Cluster,
        path: &[&str],
    ) -> Option<Answer> {
        let body = match path {
            // The same password would get another hash.
            ["users", name] => self.written_user(first, name).await?,
            ["definitions", ..] => for_second_cluster(&self.body)?.into(),
            _ => self.body.clone(),
        };
        self.write(other, path, &body).await
    }

    async fn write_to_pair(&self, pair: &str, path: &[&str]) -> Answer {
        let (mut clusters, mut errors) =
            (self.clusters.all.iter().filter(|it| it.pair == pair), Vec::new());
        while let Some(cluster) = clusters.next() {
            let Some(answer) = self.write(cluster, path, &self.body).await else { continue };
            // The other cluster may have the object or the password already, and this one not yet.
            if [StatusCode::NOT_FOUND, StatusCode::UNAUTHORIZED].contains(&answer.status) {
                errors.push(answer);
                continue;
            }
            if let Some(other) =
                clusters.next().filter(|_| is_repeated(path, answer.status.as_u16()))
                && !self.repeat(cluster, other, path).await.is_some_and(|it| it.status.is_success())
            {
                self.leave_out(other);
            }
            return answer;
        }
        Answer::first_error(errors)
    }

    pub(super) async fn write_one(&self, path: &[&str]) -> Answer {
        let mut answers =
            join_all(self.pairs().into_iter().map(|pair| self.write_to_pair(pair, path))).await;
        answers.sort_by_key(|answer| answer.status.is_success());
        Answer::first_error(answers.into_iter().take(1))
    }

    fn is_set(&self, flag: &str) -> bool {
        self.parameters.iter().any(|(name, value)| name == flag && value == "true")
    }

    /// Returns why the copy of the queue `name` on `cluster` would refuse a conditional deletion, if it would.
    async fn obstacle_to_deletion(&self, cluster: &'a Cluster, name: &str) -> Option<&'static str> {
        let queue = self
            .get(cluster, self.path, &Vec::new())
            .await
            .filter(|it| it.status.is_success())?
            .value()
            .ok()?;
        if queue["type"] != "classic" {
            return Some("is not a classic queue, and so cannot be deleted on a condition");
        } else if self.is_set("if-unused") && queue["consumers"].as_u64() > Some(0) {
            return Some("is in use");
        }
        // RabbitMQ 3.10 gives live counts only in a list.
        let list = self.path.trim_end_matches('/').rsplit_once('/')?.0;
        let live = [
            ("disable_stats", "true"),
            ("enable_queue_totals", "true"),
            ("page", "1"),
            ("page_size", "500"),
            ("name", name),
        ];
        let live = Vec::from(live.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let queues = take_items(&mut self.get(cluster, list, &live).await?.value().ok()?);
        let has_messages =
            queues.iter().any(|it| it["name"] == name && it["messages_ready"].as_u64() > Some(0));
        (self.is_set("if-empty") && has_messages).then_some("is not empty")
    }

    pub(super) async fn write_all(&self, path: &[&str]) -> Result<Answer, Answer> {
        if vhost_in(path).is_some() && !self.clusters.is_routed && self.pairs().len() > 1 {
            let reason = "no route has that vhost, and this proxy serves several pairs; start it with --route";
            return Err(Answer::error(StatusCode::NOT_IMPLEMENTED, reason));
        }
        // Otherwise one cluster could delete its copy, and the other refuse.
        if let ["queues", _, name] = path
            && (self.is_set("if-empty") || self.is_set("if-unused"))
        {
            for cluster in &self.clusters.all {
                if let Some(why) = self.obstacle_to_deletion(cluster, name).await {
                    return Err(Answer::error(
                        StatusCode::BAD_REQUEST,
                        &format!("the queue on {} {why}", cluster.name),
                    ));
                }
            }
        }
        let writes = self.clusters.all.iter().map(|cluster| self.write(cluster, path, &self.body));
        let mut answers: Vec<Answer> = join_all(writes).await.into_iter().flatten().collect();
        // An error comes before a success, and that before a cluster that lacks the object.
        answers.sort_by_key(|answer| answer.status.is_success());
        Ok(Answer::first_error(answers))
    }

    pub(super) async fn publish(&self) -> Result<Answer, Answer> {
        let target = self.clusters.publish.as_ref();
        if target.is_some_and(|target| target.leased) {
            let reason = "a single-active pair takes publishes only over AMQP";
            return Err(Answer::error(StatusCode::NOT_IMPLEMENTED, reason));
        }
        let cluster = self
            .clusters
            .all
            .iter()
            .find(|it| target.is_some_and(|target| target.cluster == it.name));
        let paused = || {
            Answer::error(
                StatusCode::SERVICE_UNAVAILABLE,
                "no route of that vhost takes publishes now",
            )
        };
        Ok(Answer::first_error(self.pass_on(cluster.ok_or_else(paused)?, self.body.clone()).await))
    }

    pub(super) async fn get_messages(&self) -> Result<Answer, Answer> {
        let request: Option<serde_json::Map<String, Value>> =
            serde_json::from_slice(&self.body).ok();
        let count = request.as_ref().and_then(|it| it.get("count"));
        let count = count.and_then(|it| it.as_u64().or_else(|| it.as_str()?.parse().ok()));
        let invalid = || {
            Answer::error(StatusCode::BAD_REQUEST, "the body must be a JSON object with a count")
        };
        let (mut request, count) = request.zip(count).ok_or_else(invalid)?;
        let (mut messages, mut errors) = (None::<Vec<Value>>, Vec::new());
        for cluster in &self.clusters.all {
            let left = count.saturating_sub(messages.as_ref().map_or(0, Vec::len) as u64);
            if left == 0 && messages.is_some() {
                break;
            }
            request.insert("count".into(), left.into());
            let Some(answer) =
                self.write(cluster, &[], &Value::from(request.clone()).to_string().into()).await
            else {
                continue;
            };
            match answer.value() {
                Ok(Value::Array(more)) => messages.get_or_insert_default().extend(more),
                _ => {
                    if answer.status != StatusCode::NOT_FOUND {
                        self.leave_out(cluster);
                    }
                    errors.push(answer);
                }
            }
        }
        Ok(Answer::json(
            StatusCode::OK,
            &messages.ok_or_else(|| Answer::first_error(errors))?.into(),
        ))
    }
}
