//! Says how much of a protected queue's backlog has a copy, and how a node reaches the copies.

use std::collections::BTreeMap;

use tandem_core::base::ClusterName;
use tandem_core::fleet::RecoveryStage;
use tandem_core::objects::{COPY_USER, Key, Kind};
use tandem_core::planning::CopyCounts;
use tandem_proto::v1 as api;
use tandem_rabbitmq::BrokerAccess;
use tandem_wire::Wire;

use super::Node;
use crate::brokers::rabbitmq::link_logins;

fn key(it: &api::QueueBacklog) -> Key {
    Key::new(Kind::Queue, &it.vhost, &it.queue)
}

impl Node {
    /// Returns how to reach the brokers of `cluster` as the user that reads and recovers copies.
    pub(crate) fn copy_accesses(&self, cluster: &ClusterName) -> Vec<BrokerAccess> {
        let pair = self.store.state().fleet().pair_of(cluster).map(|it| it.spec.name.clone());
        let Some((pair, keys)) = pair.zip(self.seal_keys()) else { return Vec::new() };
        let (mut keys, in_use) = (keys.all().to_vec(), self.seal_key().map(|key| key.id()));
        // A broker has the password from the old seal key until a pass has changed it.
        keys.sort_by_key(|key| Some(key.id()) != in_use);
        let logins = keys.iter().filter_map(|key| link_logins(key, &pair));
        let accesses = self.rabbitmq_accesses_of(cluster);
        let with = |password: String| {
            accesses.iter().map(move |access| BrokerAccess {
                username: COPY_USER.to_owned(),
                password: password.clone(),
                ..access.clone()
            })
        };
        logins.flat_map(|logins| with(logins(COPY_USER).password)).collect()
    }

    /// Adds to a cluster's `backlog` what is known about the copies of its protected queues, and lists those first.
    pub(crate) async fn add_protection(&self, backlog: &mut api::ClusterBacklog) {
        let name = ClusterName::from(backlog.cluster.as_str());
        let pair = self
            .store
            .state()
            .fleet()
            .pair_of(&name)
            .filter(|it| !it.protection.is_empty())
            .cloned();
        let Some((pair, holder)) = pair.as_ref().and_then(|it| Some((it, it.holder(&name)?)))
        else {
            return;
        };
        let (figures, state) =
            (self.copy_figures(&name).await, pair.copies.get(&name).cloned().unwrap_or_default());
        let copies = BTreeMap::from_iter(figures.queues.iter().map(|it| (key(it), it.messages)));
        let listed = backlog.queues.extract_if(.., |it| pair.protection.contains_key(&key(it)));
        let messages = BTreeMap::from_iter(listed.map(|it| (key(&it), it.messages)));
        let protected = pair.protection.iter().map(|(queue, settings)| {
            let [messages, copies] =
                [&messages, &copies].map(|all| all.get(queue).copied().flatten());
            let current = messages.filter(|_| backlog.error.is_empty());
            let counts = CopyCounts::new((queue, settings), &state, current, copies);
            let stage = state
                .stages
                .get(queue)
                .map(|it| if it.recovers() { RecoveryStage::Recovering } else { *it });
            let protection = api::QueueProtection {
                copy: settings.copy.to_wire(),
                exchanges: settings.exchanges.to_wire(),
                copies,
                uncopied: counts.uncopied,
                uncopied_at_least: counts.at_least,
                stage: stage.to_wire().unwrap_or_default(),
            };
            let (vhost, queue) = (queue.vhost.clone(), queue.name.clone());
            api::QueueBacklog { vhost, queue, messages, protection: Some(protection) }
        });
        let protected = Vec::from_iter(protected);
        backlog.queues.splice(..0, protected);
        backlog.recovery = tandem_wire::backlog_recovery(&state, holder);
        (backlog.no_copies, backlog.copy_lag_ms) = (state.gap.unwrap_or_default(), figures.lag_ms);
    }
}
