//! Running a pair like one cluster: the merge, the management address, the backlog, and the way from RabbitMQ 3 to 4.

mod backlog;
mod management;
mod merge;
pub(crate) mod migration;

use backlog::*;
use management::*;
use merge::*;
use serde_json::{Value, json};
use tandem_lab::{Broker, Lab, Layout, Proxy, Testbed, eventually};

use super::helpers::*;
use super::{QUICK_RETURN, release};
use crate::support::*;

const MANAGEMENT_PORT: u16 = 25_672;

/// A pair, and a proxy with a management address.
struct Pair {
    proxy: Proxy,
    testbed: Testbed,
}

async fn start_proxy(testbed: &Testbed, more: &[&str]) -> Proxy {
    let host = testbed.lab.host();
    let address = format!("{}:{MANAGEMENT_PORT}", host.ip);
    let flags = [&["--management-listen", &address], more].concat();
    Proxy::start(&testbed.lab, &testbed.plane, host, "dc1", &flags).await.unwrap()
}

async fn set_up(lab: Lab) -> Pair {
    let testbed = Testbed::start(lab, Layout::SMALL, release(), [1, 1]).await.unwrap();
    testbed.apply(QUICK_RETURN).await.unwrap();
    Pair { proxy: start_proxy(&testbed, &[]).await, testbed }
}

impl Pair {
    fn brokers(&self) -> [&Broker; 2] {
        [&self.testbed.a.brokers[0], &self.testbed.b.brokers[0]]
    }

    async fn tandem(&self, line: &str) -> String {
        self.testbed.plane.ok(&Vec::from_iter(line.split(' '))).await.unwrap()
    }

    async fn refused(&self, line: &str) -> String {
        self.testbed.plane.refused(&Vec::from_iter(line.split(' '))).await.unwrap()
    }

    /// Declares a queue on both clusters, with a binding from `amq.topic` by its name and one more word.
    async fn declare(&self, queue: &str, arguments: Value) {
        for broker in self.brokers() {
            declare(broker, queue, arguments.clone()).await;
        }
    }
}

async fn declare(broker: &Broker, queue: &str, arguments: Value) {
    put(broker, &format!("queues/%2F/{queue}"), json!({ "durable": true, "arguments": arguments }))
        .await;
    let binding = json!({ "routing_key": format!("{queue}.*") });
    put(broker, &format!("bindings/%2F/e/amq.topic/q/{queue}"), binding).await;
}

async fn delete(broker: &Broker, path: &str) {
    broker.api("DELETE", path, Value::Null).await.unwrap();
}

async fn wait_until_gone(broker: &Broker, path: &str) {
    let check = async || {
        let answer = broker.get(path).await;
        anyhow::ensure!(
            answer.as_ref().is_err_and(|it| it.to_string().contains("404")),
            "{answer:?}"
        );
        Ok(())
    };
    eventually(&format!("{path} is gone"), check).await.unwrap();
}

scenes! {
    mod one_cluster;
    set_up: set_up;
    each_kind_of_edit_and_deletion_reaches_the_other_cluster;
    a_queue_that_holds_messages_waits_for_an_order_and_so_do_many_deletions;
    counts_are_added_up_and_lists_are_a_brokers_own;
    rabbitmqadmin_and_rabbit_hole_manage_the_pair;
    a_caller_changes_its_own_password_on_both_clusters;
    a_backlog_is_moved_with_its_properties_and_routing;
    a_move_waits_for_room_outlives_its_leader_and_can_be_cancelled;
    a_report_only_pair_shows_a_changed_password_and_is_mended_by_an_order;
    a_dead_cluster_is_left_out_and_gets_its_changes_before_its_traffic;
}
