//! Sends to an ordered topic.

use std::time::Duration;

use tandem_edge::rocketmq::{OrderStep, OrderedQueue, OrderedTopics, QueueAddress};

use super::*;

/// Like [`fleet`], with `t` as an ordered topic, and with x still serving.
fn ordered_fleet() -> (BrokerTable, TopicRoutes) {
    let (mut table, routes) = fleet();
    table.usual_cluster = "a".into();
    table.brokers.get_mut("x").unwrap().rank = Some(0);
    for broker in table.brokers.values_mut() {
        let count = routes[&broker.cluster][&broker.name].write_queue_nums;
        broker.ordered_queues.insert("t".into(), count);
    }
    (table, routes)
}

fn step(queue: &mut OrderedQueue, table: &BrokerTable, request: &Command) -> String {
    let Dispatch::Send(named, send) = table.dispatch(request, None) else { panic!("not a send") };
    match queue.next_step(table, &TopicRoutes::new(), (request, named, &send)) {
        OrderStep::Send(to, request) => {
            format!("{}/{}/{}", to.cluster, to.name, request.field("e").unwrap())
        }
        OrderStep::Await(old) => format!("await {}/{}/{}", old.cluster, old.broker, old.queue),
        OrderStep::Refuse => "refuse".into(),
    }
}

fn address(cluster: &str, broker: &str, queue: u32) -> QueueAddress {
    QueueAddress { cluster: cluster.into(), broker: broker.into(), queue }
}

fn publish_to(table: &mut BrokerTable, cluster: &str) {
    for broker in table.brokers.values_mut() {
        broker.rank = Some(usize::from(broker.cluster != cluster));
    }
}

#[test]
fn producers_get_the_same_queues_whatever_fails_or_leaves() {
    let (mut table, mut routes) = ordered_fleet();
    let for_producers = |table: &BrokerTable, routes: &TopicRoutes| {
        let route = table.ordered_route("t", routes).into_iter().filter(|(_, it)| it.is_writable());
        Vec::from_iter(route.map(|(name, queues)| format!("{name}={}", queues.write_queue_nums)))
    };
    assert_eq!(for_producers(&table, &routes), ["x=4", "y=4", "z=2"]);
    publish_to(&mut table, "b");
    routes.remove("a");
    let x = table.brokers.get_mut("x").unwrap();
    (x.is_retired, x.is_readable, x.rank) = (true, false, None);
    assert_eq!(for_producers(&table, &routes), ["x=4", "y=4", "z=2"]);
}

#[test]
fn a_key_moves_only_when_its_old_queue_has_been_read_and_so_does_it_return() {
    let ((mut table, _), queue, send) =
        (ordered_fleet(), &mut OrderedQueue::default(), send_to("x"));
    assert_eq!(step(queue, &table, &send), "a/x/3");
    publish_to(&mut table, "b");
    assert_eq!(step(queue, &table, &send), "await a/x/3");
    assert!(!queue.observe(&address("a", "x", 3), 10, 9));
    assert_eq!(step(queue, &table, &send), "await a/x/3");
    // The other site has written on meanwhile.
    assert!(queue.observe(&address("a", "x", 3), 20, 10));
    assert_eq!(step(queue, &table, &send), "b/x/3");
    publish_to(&mut table, "a");
    assert_eq!(step(queue, &table, &send), "await b/x/3");
}

#[test]
fn what_is_sent_after_a_hold_was_called_off_is_awaited_too() {
    let ((mut table, _), queue, send) =
        (ordered_fleet(), &mut OrderedQueue::default(), send_to("x"));
    publish_to(&mut table, "b");
    assert_eq!(step(queue, &table, &send), "await a/x/3", "a new proxy knows of no earlier send");
    assert!(!queue.observe(&address("a", "x", 3), 10, 0));
    publish_to(&mut table, "a");
    assert_eq!(step(queue, &table, &send), "a/x/3");
    publish_to(&mut table, "b");
    assert!(!queue.observe(&address("a", "x", 3), 11, 10));
}

#[test]
fn a_broker_that_is_written_off_is_not_awaited_and_a_signed_send_keeps_its_queue_id() {
    let (mut table, _) = ordered_fleet();
    let x = table.brokers.get_mut("x").unwrap();
    (x.rank, x.is_written_off, x.is_retired) = (None, true, true);
    let first_step =
        |table: &BrokerTable, send: Command| step(&mut OrderedQueue::default(), table, &send);
    assert_eq!(first_step(&table, send_to("x")), "a/z/1");
    assert_eq!(first_step(&table, send_to("x").signed("k", "s")), "a/y/3");
    table.brokers.values_mut().for_each(|broker| broker.rank = None);
    assert_eq!(first_step(&table, send_to("x")), "refuse");
}

#[test]
fn a_new_proxy_does_not_wait_for_the_standby_of_a_single_active_pair() {
    let (mut table, _) = ordered_fleet();
    table.is_single_active = true;
    publish_to(&mut table, "b");
    assert_eq!(step(&mut OrderedQueue::default(), &table, &send_to("x")), "b/x/3");
}

#[test]
fn a_granted_lock_makes_its_topic_ordered_for_a_while() {
    let (table, mut topics, minutes) = (fleet().0, OrderedTopics::default(), Duration::from_mins);
    let lock = Command::request(code::LOCK);
    let locked = |topic: &str| format!(r#"{{"lockOKMQSet":[{{"topic":"{topic}"}}]}}"#);
    topics.record_locks(&lock.reply(reply::OK).with_body(locked("t")), minutes(0));
    topics.record_locks(&lock.reply(reply::OK).with_body(locked("%RETRY%g")), minutes(0));
    topics.record_locks(&lock.reply(reply::FORBIDDEN).with_body(locked("u")), minutes(0));
    assert_eq!(
        ["t", "%RETRY%g", "u"].map(|it| topics.contains(&table, it, minutes(9))),
        [true, false, false]
    );
    assert!(!topics.contains(&table, "t", minutes(11)));
}
