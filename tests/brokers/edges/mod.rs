//! The proxy and the SDK.

pub(super) mod clients;
mod differential;
pub(crate) mod faults;
pub(crate) mod frameworks;
pub(crate) mod no_loss;
mod one_broker;
pub(crate) mod overload;
pub(crate) mod refusals;
mod sdk;
mod short_lived;
mod workers;

use tandem_lab::{ClusterOptions, Lab, Layout, Proxy, Testbed};

use self::{clients::*, faults::*, one_broker::*, refusals::*, sdk::*, short_lived::*};
use super::helpers::ProxiedPair;
use super::{QUICK_RETURN, release};
use crate::support::*;

/// Cluster a also listens with TLS.
async fn set_up(lab: Lab) -> ProxiedPair {
    let b = ClusterOptions::new(release(), 1);
    let a = ClusterOptions { tls: true, ..ClusterOptions::new(release(), 1) };
    let testbed = Testbed::start_with(lab, Layout::SMALL, &a, &b).await.unwrap();
    testbed.apply(QUICK_RETURN).await.unwrap();
    ProxiedPair::start(testbed).await
}

async fn proxy(testbed: &Testbed, site: &str, flags: &[&str]) -> Proxy {
    Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), site, flags).await.unwrap()
}

scenes! {
    mod proxy_and_sdk;
    set_up: set_up;
    pika_sees_no_difference;
    amqplib_sees_no_difference;
    amqp091_go_sees_no_difference;
    spring_amqp_sees_no_difference;
    a_work_queue_spans_both_sites;
    a_consumer_of_a_quorum_queue_wakes_no_link;
    fan_out_and_replies_cross_sites;
    a_refused_login_says_why;
    a_short_lived_client_stays_in_its_site_until_its_queue_is_deleted;
    the_sdk_says_what_became_of_each_message;
    a_client_of_a_killed_proxy_goes_on_through_another;
    with_nowhere_to_go_a_client_is_blocked;
    a_proxy_that_lags_is_named;
    the_proxy_speaks_tls_to_clients_and_brokers;
    the_proxy_works_without_a_control_plane;
}
