//! What the console's handlers share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_proto::v1::Edge;
use tandem_raft::MemberStatus;

use crate::api::ApiService;
use crate::limit::Limit;

const SIGN_ONS: usize = 32;
const PROXIES_FRESH: Duration = Duration::from_secs(5);
/// How long the members' statuses are shown before the nodes are asked again.
const MEMBERS_FRESH: Duration = Duration::from_secs(1);

pub(super) struct Console {
    pub(super) service: Arc<ApiService>,
    /// The same API in dry-run mode, for the preview of a command.
    pub(super) previews: ApiService,
    /// The calls to the identity provider, which anyone can cause.
    pub(super) sign_ons: Limit,
    /// The members' last known statuses, and when the nodes were last asked for them.
    members: Mutex<(Vec<MemberStatus>, Option<Instant>)>,
    /// The same for the proxies that have gone.
    absent_proxies: Mutex<(Vec<Edge>, Option<Instant>)>,
}

impl Console {
    pub(super) fn new(service: Arc<ApiService>) -> Self {
        let previews = ApiService::for_previews(Arc::clone(&service.node));
        let sign_ons = Limit::new("single sign-ons at once", SIGN_ONS);
        Self {
            service,
            previews,
            sign_ons,
            members: Mutex::default(),
            absent_proxies: Mutex::default(),
        }
    }

    /// Returns the proxies that have lately gone, from a cache that is refreshed in the background.
    pub(super) fn absent_proxies(self: &Arc<Self>) -> Vec<Edge> {
        let mut known = self.absent_proxies.lock();
        let age = known.1.map_or(Duration::MAX, |asked| asked.elapsed());
        if age > PROXIES_FRESH * 3 {
            known.0.clear();
        }
        if age > PROXIES_FRESH {
            known.1 = Some(Instant::now());
            let console = Arc::clone(self);
            tokio::spawn(async move {
                let mut edges = console.service.node.gather_edges(&Default::default()).await;
                edges.retain(|it| !it.connected && !it.url.is_empty());
                console.absent_proxies.lock().0 = edges;
            });
        }
        known.0.clone()
    }

    /// Returns the members' statuses from a cache, which is refreshed in the background.
    pub(super) async fn members(self: &Arc<Self>) -> Vec<MemberStatus> {
        let (known, age) = {
            let mut members = self.members.lock();
            let age = members.1.map_or(Duration::MAX, |asked| asked.elapsed());
            members.1 = members.1.filter(|_| age < MEMBERS_FRESH).or(Some(Instant::now()));
            (members.0.clone(), age)
        };
        if age < MEMBERS_FRESH && !known.is_empty() {
            return known;
        }
        let console = Arc::clone(self);
        let refresh = tokio::spawn(async move {
            let members = console.service.node.consensus.members().await;
            console.members.lock().0.clone_from(&members);
            members
        });
        // Only the first request in a while waits for the refresh.
        if age < MEMBERS_FRESH * 3 && !known.is_empty() {
            known
        } else {
            refresh.await.unwrap_or_default()
        }
    }
}
