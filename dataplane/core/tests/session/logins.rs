//! A cluster that may have been wiped has no say in a login.

use std::time::Duration;

use tandem_edge::{
    Action, BrokerInfo, CHANNELS, Health, Refusal, RouteCluster, Session, SessionConfig,
    UpstreamLoss,
};

use crate::simulation::{CONFIRM_TIMEOUT, routes};

/// Whether a client can log in, if only the clusters in `accept` know its login. A name with a leading dash
/// is a dead cluster.
fn is_let_in(change: fn(&mut [RouteCluster]), accept: &[&str]) -> bool {
    let config = SessionConfig {
        confirm_timeout: CONFIRM_TIMEOUT,
        leaves_prompt_brokers_sooner: true,
        notify_blocked: true,
        notify_cancel: true,
        channel_max: CHANNELS,
        seed: 0,
        started_at: Duration::ZERO,
    };
    let mut routes = routes(0, false);
    change(&mut routes.clusters);
    let mut session = Session::new(config, routes, Duration::ZERO);
    loop {
        match session.poll_action().unwrap() {
            Action::Connect { upstream, cluster, .. } if accept.contains(&cluster.as_str()) => {
                let broker = BrokerInfo { version: (3, 10), channel_max: CHANNELS };
                session.handle_upstream_opened(upstream, broker);
            }
            Action::Connect { upstream, cluster, .. }
                if accept.contains(&&*format!("-{cluster}")) =>
            {
                session.handle_upstream_lost(upstream, &UpstreamLoss::default());
            }
            Action::Connect { upstream, .. } => {
                let refusal = Some(Refusal::new(403, "ACCESS_REFUSED"));
                session.handle_upstream_lost(
                    upstream,
                    &UpstreamLoss { refusal, ..UpstreamLoss::default() },
                );
            }
            Action::Client(frame) => return Refusal::in_close(&frame.method).is_none(),
            _ => {}
        }
    }
}

#[test]
fn the_cluster_that_is_not_in_doubt_decides() {
    let doubts: [fn(&mut [RouteCluster]); 4] = [
        |all| all[0].is_unchecked = true,
        |all| all[0].is_in_maintenance = true,
        |all| all[0].health = Health::Unknown,
        |all| all[0].health = Health::Failing,
    ];
    for doubt in doubts {
        assert!(is_let_in(doubt, &["b"]) && !is_let_in(doubt, &["a"]) && !is_let_in(doubt, &[]));
    }
}

#[test]
fn a_login_that_the_sites_own_cluster_has_revoked_gets_nowhere() {
    assert!(!is_let_in(|_| {}, &["b"]));
}

#[test]
fn with_the_other_down_an_unchecked_cluster_decides() {
    let alone: fn(&mut [RouteCluster]) =
        |all| (all[0].is_unchecked, all[1].endpoints) = (true, Vec::new());
    assert!(is_let_in(alone, &["a"]) && !is_let_in(alone, &["b"]));
}

#[test]
fn a_split_cluster_outweighs_a_wiped_one() {
    let split: fn(&mut [RouteCluster]) =
        |all| (all[0].is_unchecked, all[1].health) = (true, Health::Failing);
    assert!(is_let_in(split, &["b"]) && !is_let_in(split, &["a"]));
}

#[test]
fn old_directions_lock_nobody_out_when_the_deciding_cluster_dies() {
    let cached: fn(&mut [RouteCluster]) = |all| {
        (all[0].is_unchecked, all[0].health, all[1].health) =
            (true, Health::Unknown, Health::Unknown)
    };
    assert!(is_let_in(cached, &["a", "-b"]) && !is_let_in(cached, &["a"]));
}
