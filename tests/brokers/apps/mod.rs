//! Applications on two pairs: their access, keys, limits and moves.

mod access;
mod keys;
mod limits;
mod moves;
mod tickets;

use lapin::options::QueueDeclareOptions;
use lapin::{Channel, Connection};
use tandem_lab::{Cluster, Key, Lab, Layout, PASSWORD, Proxy, SecondPair, Testbed, USERNAME};

use self::{access::*, keys::*, limits::*, moves::*, tickets::*};
use super::release;
use crate::support::*;

/// The pairs `main` and `spare`, with a proxy in dc1.
struct TwoPairs {
    /// The key of the application `shop` to the topic `sales`, once the first scene has issued it.
    shop_key: Option<Key>,
    proxy: Proxy,
    second_pair: SecondPair,
    testbed: Testbed,
}

async fn set_up(lab: Lab) -> TwoPairs {
    let (testbed, second_pair) =
        Testbed::with_second_pair(lab, Layout::SMALL, release()).await.unwrap();
    TwoPairs { shop_key: None, proxy: proxy(&testbed, "dc1").await, second_pair, testbed }
}

impl TwoPairs {
    fn shop_key(&self) -> &Key {
        self.shop_key.as_ref().unwrap()
    }

    async fn json_line(&self, line: &str) -> serde_json::Value {
        self.testbed.plane.json_line(line).await.unwrap()
    }

    async fn refused(&self, line: &str) -> String {
        self.testbed.plane.refused(&line.split(' ').collect::<Vec<_>>()).await.unwrap()
    }

    async fn until(
        &self,
        line: &str,
        wanted: impl Fn(&serde_json::Value) -> bool,
    ) -> serde_json::Value {
        self.testbed.plane.until(&line.split(' ').collect::<Vec<_>>(), wanted).await.unwrap()
    }
}

async fn proxy(testbed: &Testbed, site: &str) -> Proxy {
    Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), site, &[]).await.unwrap()
}

/// Opens a channel with confirms, as the brokers' administrator.
async fn admin(address: &str, vhost: &str) -> (Connection, Channel) {
    let url = format!("amqp://{USERNAME}:{PASSWORD}@{address}/{vhost}");
    let connection = Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    (connection, channel)
}

async fn depth(cluster: &Cluster, queue: &str) -> u32 {
    let (_connection, channel) = admin(&cluster.brokers[0].name(), "%2f").await;
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    channel.queue_declare(queue.into(), passive, Default::default()).await.unwrap().message_count()
}

async fn publish(channel: &Channel, exchange: &str, key: &str) -> Result<(), String> {
    let sent = channel.basic_publish(
        exchange.into(),
        key.into(),
        Default::default(),
        key.as_bytes(),
        Default::default(),
    );
    let confirm = async { sent.await?.await }.await.map_err(|error| error.to_string())?;
    confirm.is_ack().then_some(()).ok_or("it was not taken".into())
}

scenes! {
    mod new_topics;
    set_up: set_up;
    access_is_requested_placed_and_approved;
    a_key_reaches_every_granted_topic_and_no_other after access_is_requested_placed_and_approved;
    a_key_gains_nothing_by_bypassing_the_edge after access_is_requested_placed_and_approved;
    a_key_follows_its_applications_grants after a_key_reaches_every_granted_topic_and_no_other;
    spring_boot_works_with_a_key after a_key_follows_its_applications_grants;
    a_key_is_rotated_and_revoked after a_key_follows_its_applications_grants;
    a_repeated_request_never_brings_a_revoked_key_back
        after access_is_requested_placed_and_approved;
    a_ticket_system_decides_a_request;
    a_limit_slows_and_stops_only_its_application;
    messages_follow_the_weights;
    a_binding_to_a_foreign_queue_blocks_the_move_of_an_adopted_topic;
    a_topic_moves_under_load;
    keys_work_and_stay_revoked_without_the_control_plane;
}

scenes! {
    mod existing_topics;
    set_up: set_up;
    an_adopted_topic_waits_for_its_old_producer;
    a_move_is_cancelled_and_a_pair_drained after an_adopted_topic_waits_for_its_old_producer;
    the_console_shows_a_given_up_move_and_tries_it_again after a_move_is_cancelled_and_a_pair_drained;
}
