//! The client's task: listens to the best node, and moves when there is a better one.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tandem_edge::NodeStanding;
use tandem_proto::v1::{KeyAccess, WatchRequest};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::cache::{Cache, CachedKey};
use crate::client::Shared;
use crate::scout::{self, Found};
use crate::{Error, cache, report};

/// The pause after a round in which no node answered. It is varied, so that edges spread out.
const RETRY_PAUSE: Duration = Duration::from_millis(400);
/// How often a client on a second-best node looks for a better one.
const SCOUT_INTERVAL: Duration = Duration::from_secs(1);
/// How long new directions wait for the disk. A disk that hangs must not stop a failover.
const SAVE_LIMIT: Duration = Duration::from_millis(250);

pub(crate) async fn run(shared: Arc<Shared>) {
    let mut next = None;
    loop {
        let found = match next.take() {
            Some(found) => Ok(found),
            None => scout::scout(&shared, None).await,
        };
        match found {
            Ok(node) => match listen(&shared, &node).await {
                Ok(better) => next = Some(better),
                Err(error) => {
                    tracing::warn!(node = node.name, %error, "left a node");
                    // Another node would refuse as well, and be left as quickly.
                    if matches!(error, Error::Refused(_)) {
                        wait_after(&shared, &error).await;
                    }
                    sleep(varied(RETRY_PAUSE / 20)).await;
                }
            },
            Err(error) => wait_after(&shared, &error).await,
        }
    }
}

async fn wait_after(shared: &Shared, error: &Error) {
    *shared.node.lock() = None;
    shared.board.lock().lose_touch(error);
    if matches!(error, Error::Refused(_))
        && shared.context.is_key
        && shared.board.lock().keys.revoke_all()
    {
        save_and_show(shared, &[], true).await;
    }
    sleep(varied(RETRY_PAUSE)).await;
}

fn varied(pause: Duration) -> Duration {
    pause.mul_f64(rand::random_range(0.5..1.5))
}

/// Listens to `node` until it fails, or a better one is found.
async fn listen(shared: &Shared, node: &Found) -> Result<Found, Error> {
    tracing::info!(node = node.name, address = node.address, "following a node");
    *shared.node.lock() = Some(node.clone());
    shared.board.lock().outage = None;
    let standing = watch::Sender::new(node.standing);
    tokio::select! {
        error = read(shared, node, &standing) => Err(error),
        better = find_better(shared, node, &standing) => Ok(better),
        never = report::run(shared, node) => match never {},
    }
}

async fn read(shared: &Shared, node: &Found, standing: &watch::Sender<NodeStanding>) -> Error {
    loop {
        let mut added = pin!(shared.route_added.notified());
        added.as_mut().enable();
        let routes = shared.board.lock().watched().map(|(route, _)| route.clone()).collect();
        let (edge, application) =
            (shared.edge.clone().unwrap_or_default(), shared.application.clone());
        let logins = shared.board.lock().keys.live().iter().map(|key| key.login.clone()).collect();
        let request = WatchRequest {
            site: shared.site.clone(),
            routes,
            logins,
            edge,
            application,
            route: String::new(),
            edge_version: tandem_proto::EDGE_VERSION,
        };
        let mut stream = match scout::open(&mut node.routing.clone(), &node.address, request).await
        {
            Ok(stream) => stream,
            Err(error) => return error,
        };
        let mut is_first = true;
        loop {
            let response = tokio::select! {
                biased;
                response = scout::receive(shared, &node.address, &mut stream) => response,
                () = &mut added => break,
            };
            match response {
                Ok(mut response) => {
                    standing.send_replace(scout::standing(&response, &shared.site));
                    let is_reset = shared.board.lock().take_resets(&response);
                    let has_keys = take_accesses(shared, std::mem::take(&mut response.accesses));
                    let changed = shared.board.lock().take(response);
                    save_and_show(shared, &changed, has_keys).await;
                    if std::mem::take(&mut is_first) || is_reset || has_keys || !changed.is_empty()
                    {
                        shared.news.notify_one();
                    }
                }
                Err(error) => return error,
            }
        }
    }
}

/// Gives whether there were any.
fn take_accesses(shared: &Shared, accesses: Vec<KeyAccess>) -> bool {
    let mut board = shared.board.lock();
    let taken = accesses
        .into_iter()
        .map(|access| board.keys.take(access))
        .filter(|is_taken| *is_taken)
        .count();
    if taken > 0 && board.follow_topics() {
        shared.route_added.notify_one();
    }
    taken > 0
}

/// Saved first, so that a restart cannot take the edge back behind what it has acted on.
pub(crate) async fn save_and_show(shared: &Shared, changed: &[String], has_keys: bool) {
    /// Shows the routes even if the wait for the disk is cancelled.
    struct Show<'a>(&'a Shared, &'a [String]);
    impl Drop for Show<'_> {
        fn drop(&mut self) {
            self.0.board.lock().show(self.1);
        }
    }

    let _show = Show(shared, changed);
    if shared.cache_file.is_some() && (has_keys || !changed.is_empty()) {
        shared.unsaved.send_modify(|generation| *generation += 1);
        let wanted = *shared.unsaved.borrow();
        let _ =
            timeout(SAVE_LIMIT, shared.saved.subscribe().wait_for(|saved| *saved >= wanted)).await;
    }
}

/// Writes the cache, one write at a time, whenever there is something new.
pub(crate) async fn save(shared: Arc<Shared>) {
    let Some(path) = &shared.cache_file else { return };
    let mut unsaved = shared.unsaved.subscribe();
    while let Ok(generation) = unsaved
        .wait_for(|unsaved| *unsaved > *shared.saved.borrow())
        .await
        .map(|generation| *generation)
    {
        let (file, held) = {
            let board = shared.board.lock();
            let keys =
                board.keys.all().map(|(fingerprint, access)| CachedKey { fingerprint, access });
            (path.clone(), Cache { held: board.to_cache(), keys: keys.collect() })
        };
        if let Ok(Err(error)) =
            tokio::task::spawn_blocking(move || cache::write(&file, &held)).await
        {
            tracing::warn!(path = %path.display(), %error, "cannot save the directions");
        }
        shared.saved.send_replace(generation);
    }
}

async fn find_better(
    shared: &Shared,
    node: &Found,
    standing: &watch::Sender<NodeStanding>,
) -> Found {
    let mut standings = standing.subscribe();
    let mut better_since = None;
    loop {
        if standings.borrow_and_update().is_ideal() {
            better_since = None;
            let _ = standings.wait_for(|standing| !standing.is_ideal()).await;
        }
        let found = scout::scout(shared, Some(&node.address)).await.ok();
        let current = *standing.borrow();
        match found.filter(|found| found.standing > current) {
            Some(found)
                if better_since.get_or_insert_with(Instant::now).elapsed()
                    >= current.patience(found.standing) =>
            {
                return found;
            }
            Some(_) => {}
            None => better_since = None,
        }
        sleep(varied(SCOUT_INTERVAL)).await;
    }
}
