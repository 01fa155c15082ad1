//! On the leader, ends old secrets, notes which grants are in use, and warns of limits that are passed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tandem_core::apps::AppOrder;
use tandem_core::command::Command;
use tandem_core::event::{Event, EventKind, Subject};
use tandem_core::limits::EVENTS_PER_APPLY;
use tandem_core::names::{AppName, RouteName};
use tandem_proto::v1::GetUsageRequest;
use tokio::time::{Instant, sleep};

use crate::clock;
use crate::node::Node;
use crate::questions::rate;

const ROUND: Duration = Duration::from_millis(250);
const USAGE_ROUND: Duration = Duration::from_secs(3);
const WARN_EVERY: Duration = Duration::from_secs(600);
/// The uses in one entry, which is then small enough to be applied in place.
const USES: usize = 100;

pub(super) async fn run(node: Arc<Node>) {
    tokio::join!(expire(&node), review(&node));
}

async fn expire(node: &Node) {
    loop {
        sleep(ROUND).await;
        if node.consensus.is_leader() {
            node.store.shares.lock().lead(node.consensus.term(), clock::tick());
            let overdue = node.store.state().overdue_keys(clock::timestamp());
            if !overdue.is_empty() {
                node.decide(Command::Apps(AppOrder::Expire(overdue))).await;
            }
        }
    }
}

async fn review(node: &Node) {
    let mut warned: BTreeMap<(AppName, RouteName), Instant> = BTreeMap::new();
    loop {
        sleep(USAGE_ROUND).await;
        if !node.consensus.is_leader() || node.store.state().apps.keys.is_empty() {
            continue;
        }
        warned.retain(|_, at| at.elapsed() < WARN_EVERY);
        let (mut used, mut warnings, at) = (Vec::new(), Vec::new(), clock::timestamp());
        for (name, instances) in node.instances(&GetUsageRequest::default()).await {
            let (state, (application, topic)) = (node.store.state(), &name);
            let Ok(grant) = state.grant(application.as_str(), topic.as_str()) else { continue };
            used.extend(grant.is_news(at).then(|| name.clone()));
            let actual = rate(&instances, |usage| usage.publish_rate) as u64;
            let passed = grant.limit.rate.filter(|limit| grant.limit.warn_only && actual > *limit);
            if let Some(limit) =
                passed.filter(|_| !warned.contains_key(&name) && warnings.len() < EVENTS_PER_APPLY)
            {
                let message = format!(
                    "{application} publishes {actual} messages a second to {topic}, over its limit of {limit}, which only warns"
                );
                let subject = Subject { route: Some(topic.clone()), ..Subject::default() };
                let actor = format!("node {}", node.me().name);
                warnings.push(Event {
                    revision: state.revision,
                    at,
                    actor,
                    kind: EventKind::Limit,
                    subject,
                    message,
                    drill: None,
                });
                warned.insert(name, Instant::now());
            }
        }
        if !warnings.is_empty() {
            node.decide(Command::Record(warnings)).await;
        }
        for some in used.chunks(USES) {
            node.decide(Command::Apps(AppOrder::Used(some.to_vec()))).await;
        }
    }
}
