//! A cluster that may lack something is kept from dropping messages.

use std::time::Duration;

use serde_json::json;
use tandem_core::command::Command;
use tandem_core::fleet::Federation;
use tandem_core::overlay::{Evidence, Overlay};
use tandem_core::state::LostNode;
use tandem_core::topology::*;
use tandem_core::verdict::BrokerState::*;

use crate::brokers::*;
use crate::world::*;

/// Where dc1 and dc2 would fall back.
fn fallbacks(world: &World) -> String {
    ["dc1", "dc2"]
        .map(|site| world.heading(site).fallback.first().map_or("-", |to| to.cluster.as_str()))
        .concat()
}

#[test]
fn a_wiped_cluster_takes_no_publish_until_it_is_filled_though_no_probe_saw_it_go() {
    let mut brokers = Brokers::new();
    brokers.shared_queue();
    (brokers.sides[0], brokers.refused) = (blank(), Some(Kind::Queue));
    brokers.pass();
    brokers.pass();
    brokers.world.pass(100.0);
    assert_eq!((brokers.world.publishing(), fallbacks(&brokers.world)), ("bb".into(), "--".into()));
    brokers.world.see("b", Blocked);
    assert_eq!(brokers.world.publishing(), "bb", "it is no better than a blocked cluster");
    brokers.world.see("b", Confirming);
    brokers.refused = None;
    brokers.pass();
    brokers.world.pass(30.0);
    assert_eq!((brokers.world.publishing(), fallbacks(&brokers.world)), ("ab".into(), "ba".into()));
}

#[test]
fn one_that_comes_back_is_no_fallback_until_it_is_checked_and_a_wipe_shows_without_the_other() {
    for is_wiped in [false, true] {
        let mut brokers = Brokers::new();
        brokers.shared_queue();
        brokers.world.see("a", Stopped);
        brokers.sides[0].objects.retain(|_, _| !is_wiped);
        brokers.world.see("a", Confirming);
        assert_eq!(fallbacks(&brokers.world), "--");
        assert!(brokers.world.heading("dc1").clusters[0].unchecked);
        brokers.failing = Some(1);
        brokers.pass();
        brokers.world.see("b", Stopped);
        assert_eq!(brokers.world.publishing(), if is_wiped { "bb" } else { "aa" });
    }
}

#[test]
fn a_site_whose_nodes_are_quiet_is_kept_off_its_cluster_until_that_is_checked() {
    let (mut brokers, mut overlay) = (Brokers::new(), Overlay::new("dc2-1".into()));
    let mut serves = |world: &World| {
        let (observations, now) = (world.observations("dc2-1"), world.now);
        overlay.update(
            &world.state,
            Evidence { observations, quorum: true, now, ..Default::default() },
        );
        let directions = overlay.directions(&world.state, "orders", "dc1").unwrap();
        directions.legs[0].heading.publish.as_ref().unwrap().cluster.to_string()
    };
    brokers.world.reporting.retain(|(_, site)| *site == "dc2");
    brokers.world.see("a", Stopped);
    brokers.world.pass(10.0);
    assert_eq!(serves(&brokers.world), "b");
    brokers.world.see("a", Confirming);
    for _ in 0..3 {
        assert_eq!(serves(&brokers.world), "b");
        brokers.world.pass(60.0);
    }
    brokers.pass();
    brokers.world.tick();
    assert_eq!(serves(&brokers.world), "a");
    assert_eq!(brokers.world.messages(tandem_core::event::EventKind::Moved), [""; 0]);
}

#[test]
fn applications_get_their_permissions_last() {
    let mut brokers = Brokers::new();
    brokers.shared_queue();
    brokers.add(0, Key::new(Kind::User, "", "app"), json!({}));
    brokers.add(0, Key::new(Kind::Permission, "/", "app"), json!({ "write": ".*" }));
    brokers.settle();
    brokers.sides[0] = blank();
    let steps = brokers.pass();
    let place = |what: &str| steps.iter().position(|step| step.contains(what)).expect(what);
    assert!(place(r#"permission "tandem""#) < place("queue") && place("queue") < place("binding"));
    assert_eq!(place(r#"permission "app""#), steps.len() - 1, "{steps:?}");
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
        let mut brokers = Brokers::new();
        for ((name, queue_type), key) in
            [("one", "classic"), ("other", "quorum")].into_iter().zip(keys)
        {
            brokers.declare(name, queue_type, json!({}));
            brokers.bind(("x", kind), &queue(name), key);
        }
        (brokers.sides[0].version, brokers.sides[0].unreplicated_queues) =
            (version, vec![queue("one")]);
        brokers.settle();
        brokers.world.see("a1", Stopped);
        brokers.sides[0].objects.retain(|_, it| it["destination"] != "one");
        assert_eq!(brokers.pass(), [""; 0]);
        assert_eq!(brokers.world.messages(tandem_core::event::EventKind::Topology), [""; 0]);
        brokers.world.pass(100.0);
        assert_eq!(brokers.world.publishing(), publishing, "{version:?} {kind} {keys:?}");
    }
}

#[test]
fn a_link_that_stays_starting_makes_the_pair_unready_and_is_restarted() {
    let mut brokers = Brokers::linked(Federation::Queue);
    brokers.settle();
    brokers.starts_links = false;
    brokers.sides[0].links[0].is_running = false;
    let mut restarts = Vec::new();
    for _ in 0..8 {
        brokers.pass();
        let (brief, surveys) = (brokers.brief(), brokers.sides.clone().map(Ok));
        restarts.push(brokers.links.stuck(&brief, &surveys, brokers.world.now).len());
        brokers.world.now += Duration::from_secs(5);
    }
    assert_eq!(restarts, [0, 0, 0, 1, 0, 0, 1, 0]);
    assert!(brokers.obstacles().contains("has not started"));
}

#[test]
fn one_that_comes_back_without_tandems_user_is_taken_for_wiped() {
    let mut brokers = Brokers::new();
    brokers.world.see("a", Unknown);
    assert_eq!(brokers.world.publishing(), "ab", "a wrong password alone moves nothing");
    brokers.world.see("a", Stopped);
    brokers.world.see("a", Unknown);
    brokers.world.see("b", Blocked);
    assert_eq!(brokers.world.publishing(), "bb");

    // Nobody could commit that it was down.
    let mut brokers = Brokers::new();
    let (name, site, address) = ("dc1-1".into(), "dc1".into(), String::new());
    brokers
        .world
        .run(Command::SetLostNodes(vec![LostNode { name, site, address, witness: false }]))
        .unwrap();
    brokers.world.see("a", Unknown);
    assert_eq!(brokers.world.publishing(), "bb");
}

#[test]
fn a_link_that_runs_is_not_stuck_for_what_another_broker_still_lists() {
    let mut brokers = Brokers::linked(Federation::Queue);
    brokers.settle();
    brokers.starts_links = false;
    let stale =
        LinkStatus { is_running: false, node: "other".into(), ..brokers.sides[0].links[0].clone() };
    brokers.sides[0].links.push(stale);
    brokers.pass();
    brokers.settle_after(20);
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
        let mut brokers = Brokers::linked(Federation::Queue);
        brokers.declare("q", "classic", json!({}));
        let a = &mut brokers.sides[0];
        (a.version, a.brokers, a.unreplicated_queues) = (version, size, vec![queue("q")]);
        brokers.sides[reader]
            .readers
            .insert(queue("q"), Readers { direct: 1, ..Readers::default() });
        brokers.settle();
        let is_linked = |side: &Survey| side.links.iter().any(|link| link.object == queue("q"));
        assert_eq!(brokers.sides.each_ref().map(is_linked), links);
        assert_eq!(brokers.obstacles().is_empty(), is_ready, "{}", brokers.obstacles());
    }
}

#[test]
fn exchange_links_with_a_backlog_are_restarted_once_after_a_crash_on_rabbitmq_3() {
    for (version, expected) in [((3, 10), ["", "behind", ""]), ((4, 2), [""; 3])] {
        let mut brokers = Brokers::linked(Federation::Exchange);
        brokers.declare("q", "quorum", json!({}));
        for (exchange, messages) in [("behind", 1), ("idle", 0)] {
            brokers.bind((exchange, "fanout"), &queue("q"), "");
            let name = format!("federation: {exchange} -> {}", brokers.sides[0].cluster_name);
            let b = &mut brokers.sides[1];
            b.link_exchanges.insert(Key::new(Kind::Exchange, "/", &format!("{name} A")));
            let waiting = LinkQueue { messages: Some(messages), ..LinkQueue::default() };
            b.link_queues.insert(queue(&name), waiting);
        }
        brokers.settle();
        brokers.settle_after(5);
        (brokers.sides[0].version, brokers.sides[0].brokers) = (version, 3);
        brokers.world.see("a1", Stopped);
        let restarts = [(); 3].map(|()| {
            brokers.world.now += Duration::from_secs(5);
            let (brief, surveys) = (brokers.brief(), brokers.sides.clone().map(Ok));
            let stuck = brokers.links.stuck(&brief, &surveys, brokers.world.now).into_iter();
            let users = stuck.map(|(_, link)| &link.object).filter(|it| it.vhost == "/");
            String::from_iter(users.map(|it| it.name.as_str()))
        });
        assert_eq!(restarts, expected);
    }
}
