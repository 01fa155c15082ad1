//! Plans the removal of Tandem's objects from clusters that it no longer manages.

use tandem_names::{COPY_VHOST_PREFIX, MOVE_PREFIX};

use super::fence::Fence;
use super::step::Step;
use super::survey::Survey;
use crate::apps::KEY_PREFIX;
use crate::fleet::{Cleanup, Cluster, ClusterUse};
use crate::objects::{
    COPY_USER, GRANTED_PATTERN, Key, Kind, MARKER_EXCHANGE, OWN_VHOST, RECOVERY_DRILL_QUEUE, STAMP,
    is_link_name, is_probe_queue,
};
use crate::state::State;

/// The work that remains in a cleanup.
#[derive(Default)]
pub struct Removal {
    /// The writes, in order of their stages.
    pub steps: Vec<Step>,
    /// What prevents the rest of the cleanup, as messages for an operator.
    pub obstacles: Vec<String>,
}

impl Removal {
    /// Plans `cleanup` from one survey of each of its clusters. The surveys must cover all their vhosts.
    pub fn new(state: &State, cleanup: &Cleanup, surveys: &[Result<Survey, String>]) -> Self {
        let (mut removal, mut is_draining) = (Self::default(), false);
        for (cluster, survey) in cleanup.clusters.iter().zip(surveys) {
            let (name, used) = (&cluster.spec.name, state.fleet().use_of(cluster));
            let survey = match survey {
                _ if used == ClusterUse::Paired => continue,
                Ok(survey) => survey,
                Err(cause) => {
                    removal.obstacles.push(format!("{name} cannot be read: {cause}"));
                    continue;
                }
            };
            let mut gone: Vec<Key> = Vec::new();
            for buffer in survey.link_buffers() {
                if !buffer.has_backlog {
                    gone.extend([buffer.exchange.clone(), buffer.queue]);
                } else if surveys
                    .iter()
                    .flatten()
                    .any(|peer| peer.cluster_name == buffer.reader && peer.is_fed(&buffer.source))
                {
                    removal
                        .obstacles
                        .push(format!("a link is emptying {} on {name}", buffer.queue));
                    is_draining = true;
                } else {
                    removal.obstacles.push(holds_messages(cluster, &buffer.queue));
                }
            }
            for key in survey.objects.keys().filter(|key| is_tandems(cluster, survey, key, used)) {
                match survey.link_queues.get(key).is_some_and(|queue| queue.messages != Some(0)) {
                    true => removal.obstacles.push(holds_messages(cluster, key)),
                    false => gone.push(key.clone()),
                }
            }
            // Deleting Tandem's vhost deletes everything in it.
            gone.retain(|key| {
                let is_inside =
                    used == ClusterUse::None && key.vhost == OWN_VHOST && key.kind != Kind::Vhost;
                survey.objects.contains_key(key) && !is_inside
            });
            let held = &survey.objects;
            removal.steps.extend(gone.iter().map(|key| Step::new(name, key, None, held)));
            let lifted = Fence::lift_all(held).into_iter();
            removal
                .steps
                .extend(lifted.map(|(key, rights)| Step::new(name, &key, Some(rights), held)));
        }
        if is_draining {
            removal.steps.clear();
        } else if !removal.obstacles.is_empty() {
            // Keep Tandem's permissions, which it needs to remove the rest later.
            removal
                .steps
                .retain(|step| step.settings.is_some() || step.key.kind != Kind::Permission);
        }
        removal.steps.sort_by_key(Step::stage);
        removal
    }
}

fn holds_messages(cluster: &Cluster, queue: &Key) -> String {
    format!("{queue} on {} holds messages; take them out, or delete it", cluster.spec.name)
}

/// Whether Tandem created the object and no longer needs it. The permissions of the users that it
/// created are deleted with those users.
fn is_tandems(cluster: &Cluster, survey: &Survey, key: &Key, used: ClusterUse) -> bool {
    match key.kind {
        kind if key.vhost.starts_with(COPY_VHOST_PREFIX) => kind == Kind::Vhost,
        Kind::Vhost => key.vhost == OWN_VHOST && used == ClusterUse::None,
        Kind::User => {
            is_link_name(&key.name) || key.name == COPY_USER || key.name.starts_with(KEY_PREFIX)
        }
        Kind::Permission => {
            let is_granted =
                survey.objects.get(key).is_some_and(|it| it["configure"] == GRANTED_PATTERN);
            key.name == cluster.spec.username && key.vhost != OWN_VHOST && is_granted
        }
        Kind::Upstream | Kind::Policy => is_link_name(&key.name),
        Kind::Exchange => {
            is_link_name(&key.name)
                || key.name == MARKER_EXCHANGE
                || key.name.starts_with(MOVE_PREFIX)
        }
        Kind::Parameter => key.name == STAMP,
        Kind::Queue => {
            is_link_name(&key.name)
                || key.name == RECOVERY_DRILL_QUEUE
                || is_probe_queue(&key.name) && used == ClusterUse::None
        }
        _ => false,
    }
}
