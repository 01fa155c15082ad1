//! Which queues and exchanges get links, and how those are judged.

use serde_json::{Value, json};
use tandem_core::fleet::{Federation, Mode, Sync};
use tandem_core::readiness::LinkState;
use tandem_core::topology::*;

use crate::brokers::*;

const DIRECT: Readers = Readers { direct: 1, edges: 0, unknown: 0 };
const EDGE: Readers = Readers { direct: 0, edges: 1, unknown: 0 };

fn with_a_linked_queue() -> Brokers {
    let mut brokers = Brokers::linked(Federation::Queue);
    brokers.declare("q", "classic", json!({}));
    brokers.sides[0].readers.insert(queue("q"), DIRECT);
    brokers.settle();
    brokers
}

#[test]
fn a_queue_is_linked_only_while_it_has_had_a_direct_consumer_of_late() {
    let mut brokers = with_a_linked_queue();
    for (name, kind, readers) in [
        ("idle", "classic", Readers::default()),
        ("edge", "quorum", EDGE),
        ("log", "stream", DIRECT),
    ] {
        brokers.declare(name, kind, json!({}));
        brokers.sides[0].readers.insert(queue(name), readers);
    }
    brokers.declare("single", "classic", json!({ "x-single-active-consumer": true }));
    // The second is exclusive, and so no object of the survey's.
    brokers.sides[0].readers.extend([(queue("single"), DIRECT), (queue("mine"), DIRECT)]);
    brokers.settle();
    assert_eq!(brokers.links(), ["q", "q"]);
    assert!(brokers.obstacles().ends_with("its single active consumer)"));
    assert_eq!(brokers.sides[0].policies.keys().filter(|key| key.vhost == "/").count(), 1);

    // A new leader keeps what it finds.
    brokers.sides[0].readers.clear();
    brokers.demand = Demand::default();
    assert_eq!([brokers.settle(), brokers.settle_after(599)].concat(), [""; 0]);
    brokers.settle_after(1);
    assert_eq!(brokers.links(), ["", ""]);
}

#[test]
fn a_single_active_pair_has_no_queue_links() {
    let mut brokers = with_a_linked_queue();
    let single =
        synced(|pair| (pair.federation, pair.mode) = (Federation::Queue, Mode::SingleActive));
    brokers.world.apply(single).unwrap();
    brokers.settle();
    assert_eq!((brokers.links(), brokers.obstacles()), (["".into(), "".into()], "".into()));
}

#[test]
fn on_rabbitmq_3_a_quorum_queue_is_linked_only_towards_its_consumer() {
    for (version, links) in [((3, 10), [["q", ""], ["", "q"]]), ((4, 2), [["q", "q"]; 2])] {
        let mut brokers = Brokers::linked(Federation::Queue);
        brokers.sides.iter_mut().for_each(|side| side.version = version);
        brokers.declare("q", "quorum", json!({}));
        for (side, links) in links.into_iter().enumerate() {
            brokers.sides[1 - side].readers.clear();
            brokers.sides[side].readers.insert(queue("q"), DIRECT);
            brokers.settle_after(30);
            assert_eq!(brokers.links(), links);
        }
    }
}

#[test]
fn without_statistics_any_consumer_counts_but_the_links_own() {
    let mut brokers = Brokers::linked(Federation::Queue);
    brokers.declare("q", "quorum", json!({}));
    let one = Readers { unknown: 1, ..Readers::default() };
    for side in [0, 1] {
        brokers.sides[side].readers.insert(queue("q"), one);
        brokers.settle_after(60);
        assert_eq!(brokers.links(), ["q", ""]);
    }
}

#[test]
fn without_statistics_a_link_lasts_as_long_as_its_consumer() {
    let mut brokers = with_a_linked_queue();
    for side in &mut brokers.sides {
        side.readers.insert(queue("q"), Readers { unknown: 1, ..Readers::default() });
    }
    assert_eq!([brokers.settle_after(500), brokers.settle_after(500)].concat(), [""; 0]);
    brokers.sides[0].uncounted.insert("/".into());
    brokers.settle();
    assert!(brokers.obstacles().ends_with("could not be counted"));
}

#[test]
fn exchanges_are_not_linked_past_a_vhosts_limit_and_a_passing_queue_makes_an_inner_one() {
    let mut brokers = Brokers::new();
    let limit = |value: u64| {
        (
            Key::new(Kind::VhostLimit, "/", "max-connections"),
            json!({ "limit": "max-connections", "value": value }),
        )
    };
    brokers.add(0, exchange("work"), json!({ "type": "fanout" }));
    brokers.bind(("delay", "fanout"), &queue("waiting"), "");
    brokers.sides[0]
        .passing_queues
        .insert(queue("waiting"), json!({ "arguments": { "x-dead-letter-exchange": "work" } }));
    let (key, mut long) = policy("long", 0, json!({ "alternate-exchange": "none" }));
    long["pattern"] = format!("^delay|{}", "x".repeat(1_000)).into();
    brokers.sides[0].objects.extend([limit(3), (key, long)]);
    brokers.world.apply(synced(|pair| pair.federation = Federation::Exchange)).unwrap();
    brokers.settle();
    assert!(brokers.links() == ["", ""] && brokers.obstacles().contains("links of exchange"));
    brokers.sides.iter_mut().for_each(|side| side.objects.extend([limit(4)]));
    brokers.settle();
    assert_eq!(
        (brokers.links(), brokers.obstacles()),
        (["delay".into(), "delay".into()], "".into())
    );
}

#[test]
fn a_linked_queue_has_the_settings_of_whichever_policy_would_apply() {
    let mut brokers = with_a_linked_queue();
    let mut expect = |change: &dyn Fn(&mut Objects), ttl: Value| {
        brokers.sides.iter_mut().for_each(|side| change(&mut side.objects));
        brokers.settle();
        for side in [0, 1] {
            let settings = brokers.effective(side, &queue("q"));
            assert_eq!(
                (&settings["message-ttl"], &settings["federation-upstream"]),
                (&ttl, &json!(LINK))
            );
        }
    };
    let ttl =
        |name: &str, priority: i64, ttl: u64| policy(name, priority, json!({ "message-ttl": ttl }));
    expect(&|all| all.extend([ttl("first", 0, 1)]), json!(1));
    expect(&|all| all.extend([ttl("first", 0, 2)]), json!(2));
    expect(&|all| all.extend([ttl("a-rival", 1, 3)]), json!(3));
    expect(&|all| all.extend([ttl("high", 9, 4)]), json!(4));
    expect(
        &|all| all.get_mut(&ttl("high", 0, 0).0).unwrap()["pattern"] = "^other".into(),
        json!(3),
    );
    expect(
        &|all| all.retain(|key, _| key.kind != Kind::Policy || key.name.starts_with("tandem.")),
        Value::Null,
    );
}

#[test]
fn many_queues_share_policies_and_a_new_one_restarts_no_link() {
    let mut brokers = Brokers::linked(Federation::Queue);
    let read = |brokers: &mut Brokers, name: String| {
        brokers.declare(&name, "classic", json!({}));
        brokers.sides[0].readers.insert(queue(&name), DIRECT);
    };
    (0..120).for_each(|i| read(&mut brokers, format!("q.{i}")));
    (0..20).for_each(|i| read(&mut brokers, format!("{i}.{}.{i}", "|".repeat(200))));
    let policies =
        |steps: Vec<String>| Vec::from_iter(steps.into_iter().filter(|it| it.starts_with("a:")));
    assert!(policies(brokers.settle()).len() <= 14);
    assert_eq!(brokers.links()[1].split(' ').count(), 140);
    read(&mut brokers, "q.late".into());
    let [step] = &policies(brokers.settle())[..] else { panic!("one policy is written") };
    assert!(step.starts_with("a: create policy"), "{step}");
}

#[test]
fn a_queue_is_not_linked_if_its_dead_letters_need_their_routing_key() {
    let by_key = json!({ "x-dead-letter-exchange": "dead" });
    let fixed = json!({ "x-dead-letter-exchange": "dead", "x-dead-letter-routing-key": "k" });
    let cases = [
        (&by_key, ("topic", "order.*"), "topic", false),
        (&fixed, ("topic", "order.*"), "topic", true),
        (&by_key, ("direct", "q"), "topic", true),
        (&by_key, ("topic", "order.*"), "fanout", true),
    ];
    for (arguments, (kind, key), dead_kind, is_linked) in cases {
        let mut brokers = Brokers::linked(Federation::Queue);
        brokers.declare("q", "classic", arguments.clone());
        brokers.declare("graves", "classic", json!({}));
        brokers.bind(("orders", kind), &queue("q"), key);
        brokers.bind(("dead", dead_kind), &queue("graves"), key);
        brokers.sides[0].readers.insert(queue("q"), DIRECT);
        brokers.settle();
        assert_eq!(brokers.links()[0] == "q", is_linked, "{arguments} {kind} {dead_kind}");
        assert_eq!(brokers.obstacles().contains("misroute its dead letters"), !is_linked);
        brokers.sides[1].readers.insert(queue("q"), EDGE);
        brokers.settle();
        assert_eq!(brokers.obstacles(), "");
    }
}

#[test]
fn links_leave_room_under_a_vhosts_limit() {
    let mut brokers = Brokers::linked(Federation::Queue);
    let limit = json!({ "limit": "max-connections", "value": 10 });
    brokers.add(0, Key::new(Kind::VhostLimit, "/", "max-connections"), limit);
    brokers.sides[0].clients = vec![client("one"), client("two")];
    for name in ["q1", "q2", "q3"] {
        brokers.declare(name, "classic", json!({}));
        brokers.sides[0].readers.insert(queue(name), DIRECT);
    }
    brokers.settle();
    assert_eq!(brokers.links(), ["q1 q2", "q1 q2"]);
    assert!(brokers.obstacles().contains(r#""q3" in "/" (its vhost's max-connections"#));
}

#[test]
fn a_link_is_broken_if_nothing_crosses_or_its_trouble_lasts() {
    let mut brokers = with_a_linked_queue();
    let after = |brokers: &mut Brokers, seconds: u64| {
        brokers.world.now += std::time::Duration::from_secs(seconds);
        brokers.pass();
        Vec::from_iter(
            brokers.world.state.pairs["main"].readiness.links.iter().map(|link| link.state),
        )
    };
    let [up, broken] = [LinkState::Up, LinkState::Broken];
    for (crossing, state) in
        [(Crossing::Awaited, up), (Crossing::Overdue, broken), (Crossing::Seen, up)]
    {
        brokers.crossing = crossing;
        assert_eq!(after(&mut brokers, 1), [state; 2]);
    }
    brokers.starts_links = false;
    let link = brokers.sides[1].links.remove(0);
    assert_eq!(after(&mut brokers, 1), [up, up]);
    assert_eq!([after(&mut brokers, 3), after(&mut brokers, 1)], [[up, up], [broken, up]]);
    assert_eq!(
        brokers.obstacles(),
        r#"the link from a to b is broken (queue "q" in "/" has no link)"#
    );
    // The broker has forgotten it, so its policy is touched.
    let [step] = &brokers.pass()[..] else { panic!("one policy is touched") };
    assert!(step.starts_with(r#"b: update policy "tandem.link.queues."#), "{step}");

    brokers.sides[1].links.push(link);
    brokers.sides[0].links[0].error = Some("econnrefused".into());
    assert_eq!([after(&mut brokers, 1), after(&mut brokers, 4)], [[up, up], [up, broken]]);
}

#[test]
fn an_exchange_keeps_its_policys_settings_and_only_tandems_own_are_ever_deleted() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    let (key, mut theirs) = policy("linked", 1, json!({ "federation-upstream": "x" }));
    theirs["pattern"] = "^q2".into();
    brokers.sides[0].objects.extend([policy("ttl", 0, json!({ "message-ttl": 1 })), (key, theirs)]);
    brokers.add(1, queue("federation: q2 -> a"), json!({}));
    for name in ["q1", "q2"] {
        brokers.add(0, exchange(name), json!({ "type": "fanout" }));
    }
    brokers.settle();
    let ours = json!({ "message-ttl": 1, "federation-upstream": "tandem.link" });
    for (side, name) in [(0, "q1"), (1, "q1"), (1, "q2")] {
        assert_eq!(brokers.effective(side, &exchange(name)), ours);
    }
    assert_eq!(brokers.effective(0, &exchange("q2")), json!({ "federation-upstream": "x" }));
    assert_eq!(told(&brokers), ["q1 q2", ""]);
    // Nothing shows that the user's link reads b any more.
    brokers.sides[1].objects.remove(&queue("federation: q2 -> a"));
    brokers.settle();
    brokers.settle();
    assert_eq!((told(&brokers), &brokers.links()[1]), (["q1", ""].map(String::from), &"q1".into()));

    brokers.world.apply(synced(|_| {})).unwrap();
    let steps = brokers.pass();
    assert!(
        steps.len() > 8
            && steps.iter().all(|step| step.contains("delete") && step.contains("\"tandem.link")),
        "{steps:?}"
    );
}

/// The exchanges that edges know to be linked, and to be changing.
fn told(brokers: &Brokers) -> [String; 2] {
    let directions = brokers.world.state.directions("orders", "dc1").unwrap();
    let Carried { linked, changing } = directions.legs[0].exchange_links.unwrap().clone();
    [linked, changing].map(|names| Vec::from_iter(names).join(" "))
}

#[test]
fn edges_copy_for_a_new_exchange_until_its_links_run() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    brokers.add(0, exchange("new"), json!({ "type": "fanout" }));
    assert_eq!(told(&brokers), ["", ""]);
    brokers.starts_links = false;
    brokers.settle();
    assert_eq!(told(&brokers), ["", "new"]);
    brokers.starts_links = true;
    brokers.settle();
    assert_eq!(told(&brokers), ["new", ""]);
    // What waits for a link that has stopped is not copied as well.
    brokers.starts_links = false;
    brokers.sides[1].links.clear();
    brokers.pass();
    assert_eq!(told(&brokers), ["new", ""]);

    // The header that keeps a message off our links would keep it from an outside broker.
    brokers.add(0, exchange("federation: new -> outside A"), json!({ "internal": true }));
    brokers.add(0, exchange("newer"), json!({ "type": "fanout" }));
    brokers.pass();
    assert_eq!(told(&brokers), ["new", ""]);
}

#[test]
fn a_link_outlasts_a_full_vhost_a_new_policy_and_a_list_that_shifted() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    brokers.add(0, exchange("quotes"), json!({ "type": "fanout" }));
    brokers.settle();
    buffer(&mut brokers, "quotes", 0);
    let limit = Key::new(Kind::VhostLimit, "/", "max-queues");
    brokers.add(0, limit, json!({ "limit": "max-queues", "value": 0 }));
    brokers.sides[0].objects.extend([policy("new", 0, json!({ "alternate-exchange": "none" }))]);
    brokers.settle();
    assert_eq!(
        (brokers.links(), brokers.obstacles()),
        (["quotes"; 2].map(String::from), "".into())
    );

    brokers.sides[1].objects.remove(&exchange("quotes"));
    brokers.sides[1].shifted = true;
    assert_eq!((brokers.pass(), &told(&brokers)[0]), (vec![], &"quotes".into()));
}

#[test]
fn edges_stop_copying_as_soon_as_exchange_federation_ends() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    brokers.world.apply(synced(|pair| pair.sync = Sync::Off)).unwrap();
    let directions = brokers.world.state.directions("orders", "dc1").unwrap();
    assert_eq!(directions.legs[0].exchange_links, None);
}

#[test]
fn a_queue_that_the_user_links_keeps_its_policy_and_is_named_if_that_leads_outside() {
    let mut brokers = Brokers::linked(Federation::Queue);
    brokers.declare("q", "classic", json!({}));
    brokers.sides[0].readers.insert(queue("q"), DIRECT);
    for side in &mut brokers.sides {
        let upstream = json!({ "value": { "uri": "amqp://partner" } });
        side.objects.insert(Key::new(Kind::Upstream, "/", "x"), upstream);
        side.objects.extend([policy("theirs", 0, json!({ "federation-upstream": "x" }))]);
    }
    brokers.settle();
    assert_eq!(brokers.effective(0, &queue("q")), json!({ "federation-upstream": "x" }));
    assert!(brokers.obstacles().contains("its policy links it to an outside broker"));
}

#[test]
fn an_auto_delete_exchange_is_never_linked_and_direct_publishers_to_it_are_named() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    for side in [0, 1] {
        brokers.add(side, exchange("passing"), json!({ "type": "fanout", "auto_delete": true }));
    }
    assert_eq!(brokers.settle(), [""; 0]);
    assert_eq!((brokers.links(), told(&brokers)), Default::default());
    brokers.sides[0].clients = vec![client("billing")];
    brokers.sides[0].published.insert(exchange("passing"), 1);
    brokers.settle();
    assert!(brokers.obstacles().ends_with(r#""passing" in "/", by direct clients"#));
}

#[test]
fn an_exchange_that_another_feeds_has_no_link_and_edges_are_told() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    let later = |to: &str| json!({ "x-dead-letter-exchange": to });
    for (name, arguments) in
        [("q", json!({})), ("waiting", later("work")), ("unbound", later("alone"))]
    {
        brokers.declare(name, "classic", arguments);
    }
    brokers.bind(("delay", "fanout"), &queue("waiting"), "");
    for name in ["work", "alone", "endpoint", "spare"] {
        brokers.bind((name, "fanout"), &queue("q"), "");
    }
    brokers.bind(("event", "fanout"), &exchange("endpoint"), "");
    let (key, mut alternate) = policy("alternate", 0, json!({ "alternate-exchange": "spare" }));
    alternate["pattern"] = "^e".into();
    brokers.add(0, key, alternate);
    let before = brokers.world.state.directions("orders", "dc1").unwrap().revision;
    brokers.settle();
    assert_eq!(brokers.links(), ["alone delay event"; 2]);
    assert_eq!(told(&brokers), ["alone delay event", ""]);
    assert!(brokers.world.state.directions("orders", "dc1").unwrap().revision > before);
    for name in ["event", "endpoint"] {
        assert_eq!(brokers.effective(1, &exchange(name))["alternate-exchange"], "spare");
    }

    // Edges go on publishing to both clusters until the link is back.
    for side in &mut brokers.sides {
        side.objects.retain(|key, _| !key.name.contains("waiting"));
    }
    brokers.pass();
    assert_eq!(told(&brokers), ["alone delay event", "work"]);
    brokers.settle();
    assert_eq!([&told(&brokers)[0], &brokers.links()[1]], ["alone delay event work"; 2]);

    // And they begin before it goes.
    brokers.bind(("event", "fanout"), &exchange("alone"), "");
    brokers.pass();
    assert_eq!(told(&brokers), ["delay event work", "alone"]);
    buffer(&mut brokers, "alone", 5);
    brokers.add(0, exchange("other"), json!({ "type": "fanout" }));
    brokers.settle();
    assert_eq!(brokers.links(), ["alone delay event other work"; 2]);
    buffer(&mut brokers, "alone", 0);
    brokers.sides.iter_mut().for_each(|side| _ = side.objects.remove(&exchange("other")));
    brokers.settle();
    assert_eq!(told(&brokers), ["delay event work", ""]);
    assert_eq!(brokers.links(), ["delay event work"; 2]);
}

#[test]
fn an_inner_exchange_is_ready_only_while_new_edges_alone_publish_to_it() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    brokers.add(0, exchange("endpoint"), json!({ "type": "fanout" }));
    brokers.bind(("event", "fanout"), &exchange("endpoint"), "");
    (brokers.sides[0].clients, brokers.edges) = (vec![client("billing")], vec![("p".into(), 2)]);
    brokers.settle();
    assert_eq!(brokers.obstacles(), "");
    brokers.sides[0].published.insert(exchange("endpoint"), 1);
    brokers.settle();
    assert!(brokers.obstacles().ends_with(r#""endpoint" in "/", by direct clients"#));
    brokers.sides[0].clients = vec![client("tandem p, publishing")];
    brokers.settle_after(600);
    assert_eq!(brokers.obstacles(), "");
    brokers.edges.push(("old".into(), 1));
    brokers.settle();
    assert!(brokers.obstacles().ends_with("by the old edges old"));
}

#[test]
fn a_direct_client_is_not_blamed_for_what_was_published_before_it_came() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    brokers.add(0, exchange("endpoint"), json!({ "type": "fanout" }));
    brokers.bind(("event", "fanout"), &exchange("endpoint"), "");
    brokers.edges = vec![("p".into(), 2)];
    brokers.sides[0].published.insert(exchange("endpoint"), 100);
    brokers.settle();
    brokers.sides[0].clients = vec![client("billing")];
    brokers.settle();
    assert_eq!(brokers.obstacles(), "");
    // Also where a restart has set the count back.
    brokers.sides[0].published.insert(exchange("endpoint"), 1);
    brokers.settle();
    brokers.settle_after(3600);
    assert!(brokers.obstacles().ends_with(r#""endpoint" in "/", by direct clients"#));
}

/// The plugin's exchange and queue on a, for b's link of `name`.
pub(crate) fn buffer(brokers: &mut Brokers, name: &str, ready: u64) {
    let (front, name) =
        (exchange(&format!("federation: {name} -> b A")), format!("federation: {name} -> b"));
    brokers.add(0, front.clone(), json!({ "internal": true }));
    brokers.add(0, queue(&name), json!({}));
    brokers.sides[0].link_exchanges.insert(front);
    brokers.sides[0]
        .link_queues
        .insert(queue(&name), LinkQueue { messages: Some(ready), ..LinkQueue::default() });
}

#[test]
fn a_links_queue_has_no_limit_and_goes_only_when_it_is_empty() {
    let mut brokers = Brokers::linked(Federation::Exchange);
    let (key, mut limit) = policy(
        "limit",
        5,
        json!({ "max-length": 1, "overflow": "reject-publish", "alternate-exchange": "y" }),
    );
    limit["pattern"] = ".*".into();
    brokers.add(0, key, limit);
    brokers.add(0, exchange("x"), json!({ "type": "fanout" }));
    brokers.settle();
    buffer(&mut brokers, "x", 7);
    assert_eq!(brokers.settle(), [""; 0]);
    let settings = brokers.effective(0, &queue("federation: x -> b"));
    assert_eq!(settings, json!({ "overflow": "drop-head", "queue-mode": "lazy" }));
    assert!(
        brokers.effective(0, &exchange("federation: x -> b A"))["alternate-exchange"].is_null()
    );

    brokers.world.apply(synced(|_| {})).unwrap();
    assert_eq!(brokers.settle(), [""; 0]);
    buffer(&mut brokers, "x", 0);
    let steps = brokers.settle();
    assert!(
        steps.iter().all(|step| step.contains("delete")
            && (step.contains("\"tandem.link") || step.contains("federation: x"))),
        "{steps:?}"
    );
    assert!(brokers.sides[0].link_queues.is_empty() && brokers.links() == ["", ""]);
}

#[test]
fn drops_that_cannot_be_counted_are_unknown() {
    let bounded =
        synced(|pair| (pair.federation, pair.link_backlog) = (Federation::Exchange, Some(100)));
    let mut brokers = Brokers::with(bounded);
    brokers.add(0, exchange("x"), json!({ "type": "fanout" }));
    brokers.settle();
    buffer(&mut brokers, "x", 1);
    for (kept, expected) in [(40, "about 40"), (1_000, "at least 1000")] {
        let overflow = LinkQueue { messages: Some(kept), ..LinkQueue::default() };
        brokers.sides[0].link_queues.insert(queue(OVERFLOW_QUEUE), overflow);
        brokers.settle();
        assert!(brokers.findings().ends_with(expected), "{}", brokers.findings());
    }
}
