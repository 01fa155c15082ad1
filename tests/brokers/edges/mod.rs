//! The proxy and the SDK. Brokers are slow to start, so one pair serves many steps.

mod clients;
mod differential;
mod faults;
mod frameworks;
mod no_loss;
mod one_broker;
mod overload;
mod refusals;
mod sdk;
mod workers;

use tandem_lab::{ClusterOptions, Layout, Proxy, Stand};

use super::{QUICK_RETURN, release};
use crate::support::*;

/// A pair, with a proxy in each site.
async fn stand() -> (Stand, [Proxy; 2]) {
    let b = ClusterOptions::new(release(), 1);
    let a = ClusterOptions { tls: true, ..ClusterOptions::new(release(), 1) };
    let stand = Stand::start_with(lab(), Layout::SMALL, &a, &b).await.unwrap();
    stand.apply(QUICK_RETURN).await.unwrap();
    let proxies = [proxy(&stand, "dc1", &[]).await, proxy(&stand, "dc2", &[]).await];
    (stand, proxies)
}

async fn proxy(stand: &Stand, site: &str, flags: &[&str]) -> Proxy {
    Proxy::start(&stand.lab, &stand.plane, stand.lab.host(), site, flags).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pair_is_one_broker_that_never_fails() {
    let (mut stand, mut proxies) = stand().await;
    clients::see_no_difference(clients::LIBRARIES, &stand, &proxies[0]).await;
    one_broker::work_queues(&proxies).await;
    one_broker::a_consumer_of_a_quorum_queue_wakes_no_link(&stand, &proxies[0]).await;
    one_broker::fan_out_and_replies(&proxies).await;
    refusals::of_logins(&stand, &proxies[0]).await;
    refusals::of_bad_clients(&stand).await;
    sdk::says_what_became_of_each_message(&stand, &proxies[0]).await;
    faults::are_not_seen(&mut stand, &proxies[0]).await;
    faults::one_of_two_proxies_is_killed(&stand, &proxies[0]).await;
    faults::with_nowhere_to_go_a_client_is_blocked(&stand, &proxies[0]).await;
    faults::a_proxy_that_lags_is_named(&stand, &mut proxies[1]).await;
    refusals::of_all_but_tls(&stand).await;
    faults::without_a_control_plane(&mut stand, &mut proxies[0]).await;
}
