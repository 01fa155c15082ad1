//! Recovery after a crash or a wipe. A cluster that may lack queues or bindings gets no publishes that
//! it would drop, and stuck links are restarted.

use std::time::Duration;

use serde_json::json;
use tandem_core::health::BrokerState::*;
use tandem_core::objects::{Key, Kind};
use tandem_core::planning::{LocalEvidence, Overlay};
use tandem_core::spec::Federation;
use tandem_core::state::{Command, LostNode};
use tandem_core::topology::{ConsumerCounts, LinkQueue, LinkStatus, Survey};

use crate::fake_brokers::*;
use crate::harness::*;

/// Returns the clusters that dc1 and dc2 would fall back to. A dash means that a site has none.
fn fallbacks(harness: &Harness) -> String {
    ["dc1", "dc2"]
        .map(|site| {
            harness.pair_directions(site).fallback.first().map_or("-", |to| to.cluster.as_str())
        })
        .concat()
}

#[test]
fn a_wiped_cluster_gets_no_publishes_until_it_is_restored_even_if_no_probe_saw_an_outage() {
    let mut brokers = FakeBrokers::new();
    brokers.create_shared_queue();
    (brokers.sides[0], brokers.refused) = (empty_survey(), Some(Kind::Queue));
    brokers.run_pass();
    brokers.run_pass();
    brokers.harness.run_for(100.0);
    assert_eq!(
        (brokers.harness.publishing(), fallbacks(&brokers.harness)),
        ("bb".into(), "--".into())
    );
    brokers.harness.observe("b", Blocked);
    assert_eq!(
        brokers.harness.publishing(),
        "bb",
        "a wiped cluster is no better than a blocked one"
    );
    brokers.harness.observe("b", Confirming);
    brokers.refused = None;
    brokers.run_pass();
    brokers.harness.run_for(30.0);
    assert_eq!(
        (brokers.harness.publishing(), fallbacks(&brokers.harness)),
        ("ab".into(), "ba".into())
    );
}

#[test]
fn a_returning_cluster_is_no_fallback_until_checked_and_a_wipe_is_found_without_its_partner() {
    for is_wiped in [false, true] {
        let mut brokers = FakeBrokers::new();
        brokers.create_shared_queue();
        brokers.harness.observe("a", Stopped);
        brokers.sides[0].objects.retain(|_, _| !is_wiped);
        brokers.harness.observe("a", Confirming);
        assert_eq!(fallbacks(&brokers.harness), "--");
        assert!(brokers.harness.pair_directions("dc1").clusters[0].is_unchecked);
        brokers.failing = Some(1);
        brokers.run_pass();
        brokers.harness.observe("b", Stopped);
        assert_eq!(brokers.harness.publishing(), if is_wiped { "bb" } else { "aa" });
    }
}

#[test]
fn a_site_that_was_only_cut_off_stays_on_its_cluster_when_its_node_catches_up() {
    let (mut harness, mut overlay) = (FakeBrokers::new().harness, Overlay::new("dc1-1".into()));
    harness.run_for(60.0);
    harness.reporting_nodes.retain(|(_, site)| *site == "dc2");
    harness.observe_from("dc2", "a", Silent);
    harness.run_for(30.0);
    let mut served_target = |harness: &Harness| {
        let (observations, now, at) =
            (harness.observations("dc1-1"), harness.now, harness.timestamp());
        overlay.update(&harness.state, LocalEvidence { observations, has_quorum: true, now, at });
        let directions = overlay.directions(&harness.state, "orders", "dc1").unwrap();
        directions.pairs[0].directions.publish.as_ref().unwrap().cluster.to_string()
    };
    assert_eq!(served_target(&harness), "a");

    // After a restart the cluster may be empty.
    harness.observe_from("dc1", "a", Stopped);
    harness.observe_from("dc1", "a", Confirming);
    harness.run_for(120.0);
    assert_eq!(served_target(&harness), "b");
}

#[test]
fn a_site_whose_nodes_do_not_report_is_kept_off_its_cluster_until_the_cluster_is_checked() {
    let (mut brokers, mut overlay) = (FakeBrokers::new(), Overlay::new("dc2-1".into()));
    let mut served_target = |harness: &Harness| {
        let (observations, now) = (harness.observations("dc2-1"), harness.now);
        let at = harness.timestamp();
        overlay.update(&harness.state, LocalEvidence { observations, has_quorum: true, now, at });
        let directions = overlay.directions(&harness.state, "orders", "dc1").unwrap();
        directions.pairs[0].directions.publish.as_ref().unwrap().cluster.to_string()
    };
    brokers.harness.reporting_nodes.retain(|(_, site)| *site == "dc2");
    brokers.harness.observe("a", Stopped);
    brokers.harness.run_for(10.0);
    assert_eq!(served_target(&brokers.harness), "b");
    brokers.harness.observe("a", Confirming);
    for _ in 0..3 {
        assert_eq!(served_target(&brokers.harness), "b");
        brokers.harness.run_for(60.0);
    }
    brokers.run_pass();
    brokers.harness.tick();
    assert_eq!(served_target(&brokers.harness), "a");
    assert_eq!(brokers.harness.event_messages(tandem_core::history::EventKind::Moved), [""; 0]);
}

#[test]
fn applications_get_their_permissions_last() {
    let mut brokers = FakeBrokers::new();
    brokers.create_shared_queue();
    brokers.add(0, Key::new(Kind::User, "", "app"), json!({}));
    brokers.add(0, Key::new(Kind::Permission, "/", "app"), json!({ "write": ".*" }));
    brokers.converge();
    brokers.sides[0] = empty_survey();
    brokers.add(0, Key::new(Kind::User, "", "tandem"), json!({}));
    let steps = brokers.run_pass();
    let position = |what: &str| steps.iter().position(|step| step.contains(what)).expect(what);
    assert!(
        position(r#"permission "tandem""#) < position("queue")
            && position("queue") < position("binding")
    );
    assert_eq!(position(r#"permission "app""#), steps.len() - 1, "{steps:?}");
}

#[test]
fn a_stopped_broker_moves_publishers_only_where_a_message_could_miss_one_of_its_queues() {
    for (version, kind, keys, publishing) in [
        ((3, 10), "fanout", ["", ""], "bb"),
        ((3, 10), "direct", ["k", "k"], "bb"),
        ((3, 10), "topic", ["order.*", "#.new"], "bb"),
        ((3, 10), "direct", ["k", "other"], "ab"),
        ((3, 10), "topic", ["order.#", "invoice.*"], "ab"),
        ((4, 2), "fanout", ["", ""], "ab"),
    ] {
        let mut brokers = FakeBrokers::new();
        for ((name, queue_type), key) in
            [("one", "classic"), ("other", "quorum")].into_iter().zip(keys)
        {
            brokers.declare(name, queue_type, json!({}));
            brokers.bind(("x", kind), &queue(name), key);
        }
        (brokers.sides[0].version, brokers.sides[0].unreplicated_queues) =
            (version, vec![queue("one")]);
        brokers.converge();
        brokers.harness.observe("a1", Stopped);
        brokers.sides[0].objects.retain(|_, it| it["destination"] != "one");
        assert_eq!(brokers.run_pass(), [""; 0]);
        assert_eq!(
            brokers.harness.event_messages(tandem_core::history::EventKind::Topology),
            [""; 0]
        );
        brokers.harness.run_for(100.0);
        assert_eq!(brokers.harness.publishing(), publishing, "{version:?} {kind} {keys:?}");
    }
}

#[test]
fn a_link_that_stays_starting_makes_the_pair_unready_and_is_restarted() {
    let mut brokers = FakeBrokers::linked(Federation::Queue);
    brokers.converge();
    brokers.starts_links = false;
    brokers.sides[0].links[0].is_running = false;
    let mut restarts = Vec::new();
    for _ in 0..8 {
        brokers.run_pass();
        let (input, surveys) = (brokers.pass_input(), brokers.sides.clone().map(Ok));
        restarts.push(brokers.links.links_to_restart(&input, &surveys, brokers.harness.now).len());
        brokers.harness.now += Duration::from_secs(5);
    }
    assert_eq!(restarts, [0, 0, 0, 1, 0, 0, 1, 0]);
    assert!(brokers.obstacles().contains("has not started"));
}

#[test]
fn a_cluster_that_comes_back_without_tandems_user_is_treated_as_wiped() {
    let mut brokers = FakeBrokers::new();
    brokers.harness.observe("a", Unknown);
    assert_eq!(brokers.harness.publishing(), "ab", "a wrong password alone moves nothing");
    brokers.harness.observe("a", Stopped);
    brokers.harness.observe("a", Unknown);
    brokers.harness.observe("b", Blocked);
    assert_eq!(brokers.harness.publishing(), "bb");

    // Without a quorum, nobody could commit that the cluster was down.
    let mut brokers = FakeBrokers::new();
    let (name, site, address) = ("dc1-1".into(), "dc1".into(), String::new());
    brokers
        .harness
        .run(Command::SetLostNodes(vec![LostNode { name, site, address, witness: false }]))
        .unwrap();
    brokers.harness.observe("a", Unknown);
    assert_eq!(brokers.harness.publishing(), "bb");
}

#[test]
fn a_running_link_is_not_stuck_because_another_broker_lists_a_stale_status() {
    let mut brokers = FakeBrokers::linked(Federation::Queue);
    brokers.converge();
    brokers.starts_links = false;
    let stale =
        LinkStatus { is_running: false, node: "other".into(), ..brokers.sides[0].links[0].clone() };
    brokers.sides[0].links.push(stale);
    brokers.run_pass();
    brokers.converge_after(20);
    assert_eq!(brokers.obstacles(), "");
}

#[test]
fn a_cluster_of_rabbitmq_3_gets_no_link_for_an_unreplicated_queue() {
    for (version, size, reader, links, is_ready) in [
        ((3, 10), 3, 0, [false, true], false),
        ((3, 10), 3, 1, [false, true], true),
        ((3, 10), 1, 0, [true, true], true),
        ((4, 2), 3, 0, [true, true], true),
    ] {
        let mut brokers = FakeBrokers::linked(Federation::Queue);
        brokers.declare("q", "classic", json!({}));
        let a = &mut brokers.sides[0];
        (a.version, a.brokers, a.unreplicated_queues) = (version, size, vec![queue("q")]);
        brokers.sides[reader]
            .consumers
            .insert(queue("q"), ConsumerCounts { direct: 1, ..ConsumerCounts::default() });
        brokers.converge();
        let is_linked = |side: &Survey| side.links.iter().any(|link| link.object == queue("q"));
        assert_eq!(brokers.sides.each_ref().map(is_linked), links);
        assert_eq!(brokers.obstacles().is_empty(), is_ready, "{}", brokers.obstacles());
    }
}

#[test]
fn exchange_links_with_a_backlog_are_restarted_once_after_a_crash_on_rabbitmq_3() {
    for (version, expected) in [((3, 10), ["", "behind", ""]), ((4, 2), [""; 3])] {
        let mut brokers = FakeBrokers::linked(Federation::Exchange);
        brokers.declare("q", "quorum", json!({}));
        for (exchange, messages) in [("behind", 1), ("idle", 0)] {
            brokers.bind((exchange, "fanout"), &queue("q"), "");
            let name = format!("federation: {exchange} -> {}", brokers.sides[0].cluster_name);
            let b = &mut brokers.sides[1];
            b.link_exchanges.insert(Key::new(Kind::Exchange, "/", &format!("{name} A")));
            let waiting = LinkQueue { messages: Some(messages), ..LinkQueue::default() };
            b.link_queues.insert(queue(&name), waiting);
        }
        brokers.converge();
        brokers.converge_after(5);
        (brokers.sides[0].version, brokers.sides[0].brokers) = (version, 3);
        brokers.harness.observe("a1", Stopped);
        let restarts = [(); 3].map(|()| {
            brokers.harness.now += Duration::from_secs(5);
            let (input, surveys) = (brokers.pass_input(), brokers.sides.clone().map(Ok));
            let stuck =
                brokers.links.links_to_restart(&input, &surveys, brokers.harness.now).into_iter();
            let users = stuck.map(|(_, link)| &link.object).filter(|it| it.vhost == "/");
            String::from_iter(users.map(|it| it.name.as_str()))
        });
        assert_eq!(restarts, expected);
    }
}
