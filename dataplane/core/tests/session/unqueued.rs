//! Returned and nacked messages: no cluster confirms and drops a message that the other would have queued.

use amq_protocol::protocol::{AMQPClass, basic};
use tandem_edge::{Content, Frame, Health, RouteTable};

use crate::broker::STOPPED;
use crate::methods::method;
use crate::script::{SECOND, message, world};
use crate::simulation::{World, routes};

impl World {
    fn confirming() -> Self {
        let mut world = world();
        world.call(method!(Confirm confirm::Select));
        world
    }

    fn put(&mut self, key: &str, content: Content, mandatory: bool) {
        let method = method!(Basic basic::Publish { routing_key: key.into(), mandatory });
        self.send(Frame { channel: 1, method, content: Some(content) }).unwrap();
    }

    /// Publishes a message. Returns the answers that the client gets while no time passes.
    fn publish(&mut self, key: &str, id: u64) -> String {
        self.put(key, message(id), false);
        self.flush().unwrap();
        self.answers()
    }

    /// Returns the answers since the last call: `+` for a confirm, `-` for a nack, `r` for a return and `!`
    /// for a channel method.
    fn answers(&mut self) -> String {
        let answers = self.take_received().into_iter().filter_map(|method| match method {
            AMQPClass::Basic(basic::AMQPMethod::Ack(_)) => Some('+'),
            AMQPClass::Basic(basic::AMQPMethod::Nack(_)) => Some('-'),
            AMQPClass::Basic(basic::AMQPMethod::Return(_)) => Some('r'),
            AMQPClass::Channel(_) => Some('!'),
            _ => None,
        });
        answers.collect()
    }

    /// Applies directions in which publishing has just moved, with `moved_at` set as the relay would set
    /// it.
    fn moves(&mut self, mut routes: RouteTable) {
        routes.publish[0].moved_at = Some(self.now);
        self.set_routes(routes);
    }

    fn make(&mut self, at: usize, queue: &str) {
        self.brokers[at].queues.insert(queue.into(), [].into());
    }
}

/// Returns directions that have moved away from a, which is down.
fn without_a() -> RouteTable {
    let mut routes = routes(1, false);
    routes.publish[0].clusters.truncate(1);
    (routes.clusters[0].endpoints, routes.clusters[0].health) = (Vec::new(), Health::Failing);
    routes
}

fn degraded() -> RouteTable {
    let mut routes = routes(0, false);
    routes.clusters[0].is_degraded = true;
    routes
}

#[test]
fn a_binding_that_only_the_frozen_cluster_has_keeps_its_messages() {
    let mut world = World::confirming();
    world.make(0, "new");
    world.brokers[0].is_frozen = true;
    (0..3).for_each(|id| assert_eq!(world.publish("new", id), ""));
    world.advance(SECOND * 2);
    world.moves(without_a());
    world.advance(SECOND * 4);
    assert_eq!(world.answers(), "");
    world.brokers[0].is_frozen = false;
    world.set_routes(routes(1, false));
    world.advance(SECOND * 8);
    assert_eq!((world.answers(), world.ready("new")), ("+++".into(), [vec![0, 1, 2], vec![]]));
}

#[test]
fn a_held_message_is_offered_again_and_in_the_end_refused_for_as_long_as_the_outage_lasts() {
    let mut world = World::confirming();
    world.moves(without_a());
    assert_eq!(world.publish("late", 1) + &world.publish("never", 2), "");
    world.make(1, "late");
    world.advance(SECOND);
    assert_eq!((world.answers(), world.ready("late")), ("+".into(), [vec![], vec![1]]));
    world.advance(SECOND * 15);
    assert_eq!(world.answers(), "-");
    world.advance(SECOND * 600);
    assert_eq!(world.publish("never", 3), "-");
    world.publish("other", 4);
    world.advance(SECOND / 8);
    assert_eq!(world.answers(), "+", "nothing suggests that a had a queue for it");
}

#[test]
fn what_the_lost_cluster_has_just_routed_is_never_dropped() {
    let mut world = World::confirming();
    world.make(0, "new");
    assert_eq!(world.publish("new", 1), "+");
    world.moves(without_a());
    world.advance(SECOND * 100);
    assert_eq!(world.publish("new", 2), "");
    world.advance(SECOND * 16);
    assert_eq!(world.answers(), "-");
}

#[test]
fn what_matches_no_queue_on_either_cluster_is_not_held_up() {
    let mut in_maintenance = routes(1, false);
    in_maintenance.publish[0].clusters.truncate(1);
    in_maintenance.clusters[0].is_in_maintenance = true;
    for routes in [routes(0, false), routes(1, false), degraded(), in_maintenance] {
        let mut world = World::confirming();
        world.set_routes(routes);
        assert_eq!(world.publish("nobody", 1) + &world.publish("nobody", 2), "++");
        world.put("none", message(3), true);
        world.flush().unwrap();
        assert_eq!(world.answers(), "r+");
    }
    let mut world = World::confirming();
    assert_eq!(world.publish("nobody", 1), "+");
    world.moves(without_a());
    assert_eq!(world.publish("nobody", 2) + &world.publish("nobody.else", 3), "++");
}

#[test]
fn a_queue_that_is_deleted_on_the_working_cluster_does_not_fill_up_on_the_standby() {
    let mut world = World::confirming();
    assert_eq!(world.publish("q", 1), "+");
    world.brokers[0].queues.remove("q");
    world.publish("q", 2);
    world.advance(SECOND);
    assert_eq!(world.answers() + &world.publish("q", 3), "++");
    assert_eq!(world.ready("q")[1], [0; 0]);
}

#[test]
fn the_messages_of_a_queue_whose_broker_stops_go_to_the_other_cluster() {
    // RabbitMQ 3 returns them, and RabbitMQ 4 nacks them. Both do so before there is a verdict.
    for nacks in [false, true] {
        let mut world = World::confirming();
        assert_eq!(world.publish("q", 1), "+");
        world.brokers[0].is_full = nacks;
        world.brokers[0].queues.retain(|_, _| nacks);
        assert_eq!(world.publish("q", 2), "");
        world.advance(SECOND / 10);
        world.set_routes(degraded());
        assert_eq!(world.answers() + &world.publish("q", 3), "++");
        assert_eq!(world.ready("q")[1], [2, 3]);
    }
}

#[test]
fn a_full_queues_nacks_are_passed_on() {
    let mut world = World::confirming();
    assert_eq!(world.publish("q", 1), "+");
    world.brokers[0].is_full = true;
    world.publish("q", 2);
    world.advance(SECOND);
    assert_eq!(world.answers() + &world.publish("q", 3), "--");
    assert_eq!(world.ready("q")[1], [0; 0]);
}

#[test]
fn a_cluster_that_refuses_a_declaration_gets_none_of_that_clients_messages() {
    let mut world = World::confirming();
    world.make(0, STOPPED);
    world.call(method!(Queue queue::Declare { queue: "homeless".into(), durable: true }));
    assert_eq!(world.publish("homeless", 1) + &world.publish("q", 2), "++");
    assert_eq!((world.ready("homeless"), world.ready("q")), ([vec![], vec![1]], [vec![], vec![2]]));
    world.brokers[0].queues.remove(STOPPED);
    world.advance(SECOND * 5);
    assert_eq!((world.publish("homeless", 3), &world.ready("homeless")[0]), ("+".into(), &vec![3]));
}

#[test]
fn a_return_is_matched_with_its_own_message_among_equal_bodies() {
    let mut world = World::confirming();
    world.set_routes(degraded());
    let marked = |mark: u8| Content { properties: vec![0x10, 0, mark].into(), ..message(7) };
    world.brokers[0].is_slow = true;
    world.put("q", marked(1), false);
    world.flush().unwrap();
    world.brokers[0].queues.remove("q");
    world.put("q", marked(2), false);
    world.flush().unwrap();
    world.brokers[0].is_slow = false;
    world.flush().unwrap();
    assert_eq!(
        (world.answers(), &world.brokers[1].queues["q"]),
        ("++".into(), &[marked(2)].into())
    );
}

#[test]
fn after_a_single_active_pairs_switch_a_return_waits_for_the_sync() {
    let mut world = World::scripted(true, (3, 10), true);
    world.call(method!(Confirm confirm::Select));
    world.lease = Some(1);
    world.moves(routes(1, true));
    assert_eq!(world.publish("late", 1) + &world.publish("nobody", 2), "");
    world.advance(SECOND * 4);
    world.make(1, "late");
    world.advance(SECOND * 3);
    assert_eq!((world.answers(), world.ready("late")), ("++".into(), [vec![], vec![1]]));
}

#[test]
fn a_cluster_that_is_back_and_unchecked_may_still_have_the_binding() {
    let (mut world, mut back) = (World::confirming(), routes(1, false));
    world.moves(without_a());
    world.publish("new", 1);
    world.advance(SECOND * 60);
    back.publish[0].clusters.truncate(1);
    (back.publish[0].moved_at, back.clusters[0].is_unchecked) =
        (Some(world.now - SECOND * 60), true);
    world.set_routes(back);
    assert_eq!(world.answers() + &world.publish("new", 2), "--");
}

#[test]
fn a_held_message_is_not_answered_with_an_old_return() {
    let (mut world, mut lacking) = (World::scripted(true, (3, 10), true), routes(1, true));
    world.call(method!(Confirm confirm::Select));
    (world.lease, lacking.clusters[1].is_incomplete) = (Some(1), true);
    world.set_routes(lacking);
    assert_eq!(world.publish("late", 1), "");
    world.make(1, "late");
    world.set_routes(routes(1, true));
    world.advance(SECOND);
    assert_eq!((world.answers(), world.ready("late")), ("+".into(), [vec![], vec![1]]));
}

#[test]
fn what_a_standby_has_beyond_the_usual_cluster_holds_nothing_up() {
    let (mut world, mut lacking) = (World::scripted(true, (3, 10), true), routes(0, true));
    world.call(method!(Confirm confirm::Select));
    lacking.clusters[0].is_incomplete = true;
    world.set_routes(lacking);
    assert_eq!(world.publish("nobody", 1), "+");
}
