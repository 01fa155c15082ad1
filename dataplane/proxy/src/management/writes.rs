//! Passes on the management requests that change something.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{Method, StatusCode};
use futures::future::join_all;
use serde_json::Value;
use tandem_edge::management::{for_quorum_cluster, vhost_in};
use tokio::time::timeout;

use super::clusters::Cluster;
use super::reads::take_items;
use super::{Answer, Call};

/// How long one cluster gets for a write that goes to them all.
const WRITE_LIMIT: Duration = Duration::from_secs(30);

impl<'a> Call<'a> {
    fn body_for(&self, cluster: &Cluster, path: &[&str]) -> Bytes {
        let declares_queue = self.method == Method::PUT && matches!(path, ["queues", _, _]);
        let translated =
            (declares_queue && cluster.makes_quorum_queues).then(|| for_quorum_cluster(&self.body));
        translated.flatten().map_or_else(|| self.body.clone(), Bytes::from)
    }

    fn pairs(&self) -> BTreeSet<&'a String> {
        self.clusters.all.iter().map(|cluster| &cluster.pair).collect()
    }

    pub(super) async fn write_one(&self, path: &[&str]) -> Answer {
        let mut answers = Vec::new();
        for pair in self.pairs() {
            let mut errors = Vec::new();
            for cluster in self.clusters.all.iter().filter(|cluster| cluster.pair == *pair) {
                let Some(answer) = self.pass_on(cluster, self.body_for(cluster, path)).await else {
                    continue;
                };
                // The other cluster may have the object or the password already, and this one not yet.
                if ![StatusCode::NOT_FOUND, StatusCode::UNAUTHORIZED].contains(&answer.status) {
                    errors = vec![answer];
                    break;
                }
                errors.push(answer);
            }
            answers.push(Answer::first_error(errors));
        }
        answers.sort_by_key(|answer| answer.status.is_success());
        Answer::first_error(answers.into_iter().take(1))
    }

    /// Refuses to delete a queue with `if-empty` if any cluster's copy holds messages. Otherwise one cluster could delete
    /// its copy, and the other refuse.
    async fn check_empty(&self, name: &str) -> Result<(), Answer> {
        // RabbitMQ 3.10 gives live counts only in a list.
        let list = self.path.trim_end_matches('/').rsplit_once('/').unwrap_or_default().0;
        let live = [
            ("disable_stats", "true"),
            ("enable_queue_totals", "true"),
            ("page", "1"),
            ("page_size", "500"),
            ("name", name),
        ];
        let live = Vec::from(live.map(|(name, value)| (name.to_owned(), value.to_owned())));
        for cluster in &self.clusters.all {
            let page = self.get(cluster, list, &live).await.and_then(|answer| answer.value().ok());
            let queues = take_items(&mut page.unwrap_or_default());
            if queues.iter().any(|it| it["name"] == name && it["messages_ready"].as_u64() > Some(0))
            {
                return Err(Answer::error(
                    StatusCode::BAD_REQUEST,
                    &format!("the queue is not empty on {}", cluster.name),
                ));
            }
        }
        Ok(())
    }

    pub(super) async fn write_all(&self, path: &[&str]) -> Result<Answer, Answer> {
        if vhost_in(path).is_some() && !self.clusters.is_routed && self.pairs().len() > 1 {
            let reason = "no route has that vhost, and this proxy serves several pairs; start it with --route";
            return Err(Answer::error(StatusCode::NOT_IMPLEMENTED, reason));
        }
        if let ["queues", _, name] = path
            && self.parameters.contains(&("if-empty".into(), "true".into()))
        {
            self.check_empty(name).await?;
        }
        let writes = self.clusters.all.iter().map(|cluster| async move {
            let answer =
                timeout(WRITE_LIMIT, self.pass_on(cluster, self.body_for(cluster, path))).await;
            answer.inspect_err(|_| self.leave_out(cluster)).ok().flatten()
        });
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
                self.pass_on(cluster, Value::from(request.clone()).to_string().into()).await
            else {
                continue;
            };
            match answer.value() {
                Ok(Value::Array(more)) => messages.get_or_insert_default().extend(more),
                _ => errors.push(answer),
            }
        }
        Ok(Answer::json(
            StatusCode::OK,
            &messages.ok_or_else(|| Answer::first_error(errors))?.into(),
        ))
    }
}
