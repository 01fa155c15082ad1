//! Reads from every cluster, and has the answers merged.

use std::time::Duration;

use axum::body::Bytes;
use axum::http::StatusCode;
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use serde_json::{Value, json};
use tandem_edge::management::{ListQuery, Merger, PagingError, Parameters, Resource};
use tandem_names::OWN_VHOST;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout, timeout_at};

use super::clusters::Cluster;
use super::{Answer, Call, REQUEST_LIMIT};

/// Once one cluster has answered, the others get three times as long as it took, and this much more.
const GRACE: Duration = Duration::from_secs(3);
/// The same, if that answer is an error. A refusal comes at once, however long the list would have taken.
const GRACE_AFTER_ERROR: Duration = Duration::from_secs(25);
/// How long one cluster gets for a question that any of them can answer.
const TURN_LIMIT: Duration = Duration::from_secs(10);
/// The most pages of a filtered list that are read from one cluster.
const MAX_PAGES: usize = 200;

/// What a cluster has answered, or else its error. That is `None` if it has not answered.
type Reading<T> = Result<T, Option<Answer>>;

fn bad_request((error, reason): PagingError) -> Answer {
    Answer::json(StatusCode::BAD_REQUEST, &json!({ "error": error, "reason": reason }))
}

fn into_list(value: Value) -> Vec<Value> {
    if let Value::Array(items) = value { items } else { Vec::new() }
}

pub(super) fn take_items(page: &mut Value) -> Vec<Value> {
    page.get_mut("items").map(Value::take).map(into_list).unwrap_or_default()
}

impl<'a> Call<'a> {
    async fn value(
        &self,
        cluster: &'a Cluster,
        path: &str,
        parameters: &Parameters,
    ) -> Reading<Value> {
        match self.get(cluster, path, parameters).await {
            // A long list must not hold up the AMQP clients that share this thread.
            Some(answer) if answer.status.is_success() => {
                block_in_place(|| answer.value()).map_err(Some)
            }
            other => Err(other),
        }
    }

    /// Runs `read` on all `clusters` at once. Returns what those that succeed have read, in their order.
    async fn read_each<T, F: Future<Output = Reading<T>>>(
        &self,
        clusters: impl IntoIterator<Item = &'a Cluster>,
        read: impl Fn(&'a Cluster) -> F,
    ) -> Result<Vec<(&'a Cluster, T)>, Answer> {
        let mut results: Vec<(&Cluster, Reading<T>)> =
            clusters.into_iter().map(|it| (it, Err(None))).collect();
        let mut reads = FuturesUnordered::new();
        for (i, (cluster, _)) in results.iter().enumerate() {
            let reading = read(cluster);
            reads.push(async move { (i, reading.await) });
        }
        let began = Instant::now();
        let mut deadline = began + REQUEST_LIMIT;
        while let Ok(Some((i, result))) = timeout_at(deadline, reads.next()).await {
            if !matches!(result, Err(None)) {
                let grace = if result.is_ok() { GRACE } else { GRACE_AFTER_ERROR };
                deadline = deadline.min(Instant::now() + began.elapsed() * 3 + grace);
            }
            results[i].1 = result;
        }
        let (mut found, mut errors, mut failed) = (Vec::new(), Vec::new(), Vec::new());
        for (cluster, result) in results {
            match result {
                Ok(value) => found.push((cluster, value)),
                Err(None) => self.leave_out(cluster),
                Err(Some(error)) => {
                    failed.extend((error.status != StatusCode::NOT_FOUND).then_some(cluster));
                    errors.push(error);
                }
            }
        }
        if found.is_empty() {
            return Err(Answer::first_error(errors));
        }
        failed.into_iter().for_each(|cluster| self.leave_out(cluster));
        Ok(found)
    }

    pub(super) async fn read(&self, resource: Resource) -> Result<Answer, Answer> {
        let merger = Merger { resource, links_exchanges: self.clusters.links_exchanges };
        let query = ListQuery::new(merger, self.parameters.clone()).map_err(bad_request)?;
        let merged = match (query.filtered_page_size(), query.for_names()) {
            (Some(size), _) => self.read_filtered(&query, size).await?,
            (_, Some(names)) => self.read_page(&query, merger, &names).await?,
            _ => self.read_whole(&query, merger).await?,
        };
        Ok(block_in_place(|| Answer::json(StatusCode::OK, &query.with_columns(merged))))
    }

    async fn read_whole(&self, query: &ListQuery, merger: Merger) -> Result<Value, Answer> {
        let parameters = &query.for_cluster(None);
        let read = |cluster| async move {
            let mut value = self.value(cluster, self.path, parameters).await?;
            if merger.resource == Resource::Overview
                && let Ok(own) =
                    self.value(cluster, &format!("/api/vhosts/{OWN_VHOST}"), &Vec::new()).await
            {
                Merger::leave_out_own_messages(&mut value, &own);
            }
            Ok(value)
        };
        let (_, values): (Vec<_>, Vec<Value>) =
            self.read_each(&self.clusters.all, read).await?.into_iter().unzip();
        block_in_place(|| match values.iter().all(Value::is_array) {
            true => {
                query.merge(values.into_iter().map(into_list).collect(), 0).map_err(bad_request)
            }
            false => Ok(merger.merge_objects(values)),
        })
    }

    async fn read_filtered(&self, query: &ListQuery, size: usize) -> Result<Value, Answer> {
        let read = |cluster| async move {
            let mut items = Vec::new();
            for number in 1..=MAX_PAGES {
                let mut page = self
                    .value(cluster, self.path, &query.for_cluster(Some((number, size))))
                    .await?;
                items.extend(take_items(&mut page));
                if page["page_count"].as_u64() <= Some(number as u64) {
                    return Ok((items, page["total_count"].as_u64().unwrap_or_default() as usize));
                }
            }
            let reason = format!("a filter may match at most {} objects", MAX_PAGES * size);
            Err(Some(Answer::error(StatusCode::BAD_REQUEST, &reason)))
        };
        let all = self.read_each(&self.clusters.all, read).await?;
        let (lists, totals): (Vec<_>, Vec<usize>) = all.into_iter().map(|(_, read)| read).unzip();
        block_in_place(|| query.merge(lists, totals.into_iter().max().unwrap_or_default()))
            .map_err(bad_request)
    }

    /// Finds the page's queues by their names, and then reads only those of each cluster's pages that hold them.
    async fn read_page(
        &self,
        query: &ListQuery,
        merger: Merger,
        for_names: &Parameters,
    ) -> Result<Value, Answer> {
        let names =
            self.read_each(&self.clusters.all, |it| self.value(it, self.path, for_names)).await?;
        if !names.iter().all(|(_, it)| it.is_array()) {
            return self.read_whole(query, merger).await;
        }
        let names: Vec<(&Cluster, Vec<Value>)> =
            names.into_iter().map(|(it, all)| (it, into_list(all))).collect();
        let merge = || query.merge(names.iter().map(|(_, all)| all.clone()).collect(), 0);
        let mut page = block_in_place(merge).map_err(bad_request)?;
        let read = |cluster: &'a Cluster| {
            let own = names.iter().filter(|(it, _)| it.name == cluster.name);
            let reads =
                own.flat_map(|(_, all)| query.pages_with(&page, all)).map(|place| async move {
                    let mut page =
                        self.value(cluster, self.path, &query.for_cluster(Some(place))).await?;
                    Reading::Ok(take_items(&mut page))
                });
            try_join_all(Vec::from_iter(reads))
        };
        let lists = self.read_each(Vec::from_iter(names.iter().map(|(it, _)| *it)), read).await?;
        query.fill_page(&mut page, lists.into_iter().flat_map(|(_, pages)| pages).collect());
        Ok(page)
    }

    pub(super) async fn read_one(&self) -> Answer {
        let mut errors = Vec::new();
        for cluster in &self.clusters.all {
            match timeout(TURN_LIMIT, self.pass_on(cluster, Bytes::new())).await {
                Ok(Some(answer)) if answer.status.is_success() => return answer,
                Ok(answer) => errors.extend(answer),
                Err(_) => self.leave_out(cluster),
            }
        }
        Answer::first_error(errors)
    }
}
