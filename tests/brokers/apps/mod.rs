//! Applications on two pairs. Brokers are slow to start, so one set-up serves many steps.

mod access;
mod keys;
mod limits;
mod moves;
mod tickets;

use lapin::options::QueueDeclareOptions;
use lapin::{Channel, Connection};
use tandem_lab::{Cluster, Layout, PASSWORD, Proxy, Spare, Stand, USERNAME};

use super::release;
use crate::support::*;

struct Company {
    proxy: Proxy,
    spare: Spare,
    stand: Stand,
}

impl Company {
    async fn start() -> Self {
        let (stand, spare) = Stand::with_spare(lab(), Layout::SMALL, release()).await.unwrap();
        Self { proxy: proxy(&stand, "dc1").await, spare, stand }
    }

    async fn say(&self, line: &str) -> serde_json::Value {
        self.stand.plane.say(line).await.unwrap()
    }

    async fn refused(&self, line: &str) -> String {
        self.stand.plane.refused(&line.split(' ').collect::<Vec<_>>()).await.unwrap()
    }

    async fn until(
        &self,
        line: &str,
        wanted: impl Fn(&serde_json::Value) -> bool,
    ) -> serde_json::Value {
        self.stand.plane.until(&line.split(' ').collect::<Vec<_>>(), wanted).await.unwrap()
    }
}

async fn proxy(stand: &Stand, site: &str) -> Proxy {
    Proxy::start(&stand.lab, &stand.plane, stand.lab.host(), site, &[]).await.unwrap()
}

/// As the brokers' administrator.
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

#[tokio::test(flavor = "multi_thread")]
async fn applications_get_access_limits_and_moves() {
    let mut company = Company::start().await;
    let key = access::is_requested_placed_and_approved(&company).await;
    keys::reach_every_granted_topic_and_no_other(&company, &key).await;
    keys::gain_nothing_by_going_round_the_edge(&company, &key).await;
    keys::follow_their_applications_grants(&company, &key).await;
    keys::serve_spring_boot(&company, &key).await;
    keys::are_rotated_and_revoked(&company, &key).await;
    keys::a_repeated_request_never_brings_one_back(&company).await;
    tickets::decide_requests(&company).await;
    limits::slow_and_stop_one_application(&company).await;
    moves::messages_follow_the_weights(&company).await;
    moves::a_tie_blocks_an_adopted_topic(&company).await;
    moves::a_topic_moves_under_load(&mut company).await;
    keys::outlast_the_control_plane(&mut company).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_was_there_before_moves_too() {
    let company = Company::start().await;
    moves::an_adopted_topic_waits_for_its_old_producer(&company).await;
    moves::a_move_is_cancelled_and_a_pair_drained(&company).await;
}
