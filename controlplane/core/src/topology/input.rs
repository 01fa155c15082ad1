//! What a pass starts from: a copy of the committed state, and each cluster with its survey.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::fence::Fence;
use super::survey::Survey;
use crate::base::{ClusterName, Revision, SiteName, limits};
use crate::fleet::{Cluster, Copies, ExchangeLinks, Protection, Readiness, SyncRecord, Topic};
use crate::health::Health;
use crate::objects::{Key, Kind, MARKER_EXCHANGE};
use crate::spec::{PairSpec, RouteSpec};

/// A copy of the committed state that one pass over a pair needs.
///
/// Take it with [`State::pass_input`](crate::state::State::pass_input), then survey the clusters, then
/// call [`Self::plan`].
#[derive(Clone, Debug)]
pub struct PassInput {
    /// The revision at which this copy was taken, before the clusters were surveyed.
    pub as_of: Revision,
    /// The pair.
    pub pair: PairSpec,
    /// The pair's clusters.
    pub clusters: Vec<Cluster>,
    /// The vhosts of the pair's routes and of its declared topology.
    pub vhosts: BTreeSet<String>,
    /// The pair's readiness, as earlier passes committed it.
    pub readiness: Readiness,
    /// What edges have been told about the pair's exchange links.
    pub exchange_links: Arc<ExchangeLinks>,
    /// The protected queues, as earlier passes committed them.
    pub protection: Arc<Protection>,
    /// The state of their copies, for each cluster.
    pub copies: BTreeMap<ClusterName, Copies>,
    /// The name and version of each edge that follows the pair's routes. The state does not hold these,
    /// so the caller fills them in if [`Self::needs_edges`] says so.
    pub edges: Vec<(String, u32)>,
    /// The key of the sync record's digests, which must not help anyone to guess a password. The caller fills it in.
    pub digest_key: [u8; 16],
    pub(super) machine_version: u32,
    pub(super) record: Arc<SyncRecord>,
    pub(super) topics: Vec<(RouteSpec, Arc<Topic>)>,
    /// The fences of the routes that are not being moved. An earlier move may have left one in place,
    /// and the pass lifts it.
    pub(super) fences: Vec<Fence>,
    /// The site of the node that does the surveying.
    pub(super) site: SiteName,
}

/// One side of a pair: a cluster and its survey.
pub(super) struct SurveyedCluster<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) survey: &'a Survey,
}

impl<'a> SurveyedCluster<'a> {
    pub(super) fn name(&self) -> &'a ClusterName {
        &self.cluster.spec.name
    }

    pub(super) fn has_marker(&self, vhost: &str) -> bool {
        self.survey.objects.contains_key(&Key::new(Kind::Exchange, vhost, MARKER_EXCHANGE))
    }
}

impl PassInput {
    /// Returns the reason not to survey `cluster`, if there is one. A partitioned cluster is skipped
    /// because it might answer with the view of either part.
    pub fn reason_to_skip(&self, cluster: &Cluster) -> Option<String> {
        if self.vhosts.len() > limits::VHOSTS {
            return Some(format!("the pair has over {} vhosts", limits::VHOSTS));
        }
        let mut verdicts = [cluster.overall_verdict(), cluster.verdict(&self.site)].into_iter();
        let bad = verdicts
            .find(|verdict| matches!(verdict.health, Health::Down | Health::Partitioned))?;
        Some(format!("it is {}", bad.health))
    }

    /// Returns the clusters whose survey succeeded, each with its survey.
    pub(super) fn sides<'a>(
        &'a self,
        surveys: &'a [Result<Survey, String>],
    ) -> Vec<SurveyedCluster<'a>> {
        let all = self.clusters.iter().zip(surveys);
        all.filter_map(|(cluster, survey)| {
            Some(SurveyedCluster { cluster, survey: survey.as_ref().ok()? })
        })
        .collect()
    }

    /// Whether every node supports machine version 2. Until then links are left as they are.
    pub fn is_upgraded(&self) -> bool {
        self.machine_version >= 2
    }

    /// Whether a plan from these surveys depends on [`Self::edges`].
    pub fn needs_edges(&self, surveys: &[Result<Survey, String>]) -> bool {
        let lacks_rates = surveys.iter().flatten().any(|survey| !survey.has_rates());
        self.pair.has_monitored_links() && (lacks_rates || !self.exchange_links.is_empty())
            || !self.protection.is_empty()
            || self.clusters.iter().any(|cluster| cluster.spec.makes_quorum_queues)
    }

    /// Whether `user` has permissions in one of the pair's vhosts, on any of these clusters.
    pub(super) fn has_rights(&self, user: &str, surveys: &[&Survey]) -> bool {
        let mut keys = self.vhosts.iter().map(|vhost| Key::new(Kind::Permission, vhost, user));
        keys.any(|key| surveys.iter().any(|survey| survey.objects.contains_key(&key)))
    }
}
