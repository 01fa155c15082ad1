//! Reads the usage that edges report. It commits which grants and keys are in use, and records a warning when an
//! application publishes faster than a limit that is set to warn only.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tandem_core::apps::{AppCommand, KEY_PREFIX, KeyId};
use tandem_core::base::limits::EVENTS_PER_APPLY;
use tandem_core::base::{AppName, RouteName};
use tandem_core::history::markers::node_actor;
use tandem_core::history::{Event, EventKind, Subject};
use tandem_core::state::Command;
use tandem_proto::v1::GetUsageRequest;
use tokio::time::{Instant, sleep};

use super::runner::Controller;
use crate::clock;
use crate::node::Node;
use crate::node::peer_queries::rate;

const INTERVAL: Duration = Duration::from_secs(3);
/// How often the warning for one grant is repeated.
const WARN_INTERVAL: Duration = Duration::from_secs(600);
/// Keeps an entry small enough to be applied without a copy of the state.
const USES_PER_ENTRY: usize = 100;

pub(super) struct GrantUsage {
    node: Arc<Node>,
    /// When each grant was last warned of.
    warned: BTreeMap<(AppName, RouteName), Instant>,
}

impl GrantUsage {
    pub(super) fn new(node: Arc<Node>) -> Self {
        // Starts the warm-up in which a new leader raises no edge's share of a rate limit.
        node.store.shares.lock().set_leader_term(node.consensus.term(), clock::tick());
        Self { node, warned: BTreeMap::new() }
    }
}

async fn newly_used_keys(node: &Node) -> Vec<KeyId> {
    let (edges, at) = (node.key_edges().await, clock::timestamp());
    let state = node.store.state();
    let used = edges.iter().filter(|(_, it)| state.fleet().is_upgraded() && !it.using.is_empty());
    let ids = used.filter_map(|(key, _)| KeyId::from_hex(key.strip_prefix(KEY_PREFIX)?));
    ids.filter(|id| state.apps().keys().get(id).is_some_and(|it| it.should_record_use(at)))
        .collect()
}

impl Controller for GrantUsage {
    const NAME: &'static str = "grant_usage";
    const START_DELAY: Duration = INTERVAL;

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let Self { node, warned } = self;
        if node.store.state().apps().keys().is_empty() {
            return Ok(());
        }
        warned.retain(|_, at| at.elapsed() < WARN_INTERVAL);
        let (mut used, mut warnings, at) = (Vec::new(), Vec::new(), clock::timestamp());
        for (name, instances) in node.instances(&GetUsageRequest::default()).await {
            let (state, (application, topic)) = (node.store.state(), &name);
            let Ok(grant) = state.apps().grant(application.as_str(), topic.as_str()) else {
                continue;
            };
            used.extend(grant.should_record_use(at).then(|| name.clone()));
            let actual = rate(&instances, |usage| usage.publish_rate) as u64;
            let exceeded =
                grant.limit.rate.filter(|limit| grant.limit.warn_only && actual > *limit);
            if let Some(limit) = exceeded
                .filter(|_| !warned.contains_key(&name) && warnings.len() < EVENTS_PER_APPLY)
            {
                let message = format!(
                    "{application} publishes {actual} messages a second to {topic}, over its limit of {limit}, which only warns"
                );
                let subject = Subject { route: Some(topic.clone()), ..Subject::default() };
                let actor = node_actor(&node.me().name);
                warnings.push(Event {
                    revision: state.revision(),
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
            node.commit_as_leader(Command::RecordEvents(warnings)).await?;
        }
        for chunk in used.chunks(USES_PER_ENTRY) {
            node.commit_as_leader(Command::Apps(AppCommand::RecordUse(chunk.to_vec()))).await?;
        }
        for chunk in newly_used_keys(node).await.chunks(USES_PER_ENTRY) {
            node.commit_as_leader(Command::Apps(AppCommand::RecordKeyUse(chunk.to_vec()))).await?;
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}
