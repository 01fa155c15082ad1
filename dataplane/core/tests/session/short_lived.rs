//! Clients that connect, declare, publish and close.

use amq_protocol::protocol::{AMQPClass, queue};
use tandem_edge::Frame;

use crate::methods::method;
use crate::script::{SECOND, message, world};
use crate::simulation::World;

impl World {
    /// Declares `q`, and returns the count of messages that the client is told.
    fn declare(&mut self, passive: bool) -> u32 {
        self.take_received();
        self.call(method!(Queue queue::Declare { queue: "q".into(), durable: true, passive }));
        match self.take_received().as_slice() {
            [AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok))] => ok.message_count,
            other => panic!("{other:?}"),
        }
    }

    fn publish_one(&mut self, id: u64) {
        let method = method!(Basic basic::Publish { routing_key: "q".into() });
        self.send(Frame { channel: 1, method, content: Some(message(id)) }).unwrap();
        self.flush().unwrap();
    }

    fn next_client(&mut self) {
        self.send(Frame::new(0, method!(Connection connection::Close))).unwrap();
        self.advance(SECOND / 10);
        self.reconnect();
        self.call(method!(Channel channel::Open));
    }
}

/// Returns a world in which one client has declared `q` and published message 0, and the next has connected.
fn second_client() -> World {
    let mut world = world();
    // The edge learns nothing from a session whose directions change, as a new world's do.
    world.next_client();
    world.fill(1, [message(100)]);
    world.declare(false);
    world.publish_one(0);
    world.next_client();
    assert!(world.known.is_some());
    world
}

#[test]
fn the_second_client_costs_one_login_and_needs_no_answer_of_the_other_cluster() {
    let mut world = second_client();
    world.brokers[1].is_frozen = true;
    for id in 1..4 {
        assert_eq!(world.declare(false), id + 1);
        world.publish_one(id.into());
        assert_eq!(world.logins, [1, 0]);
        world.next_client();
    }
    assert_eq!(world.ready("q"), [vec![0, 1, 2, 3], vec![100]]);
}

#[test]
fn a_queue_that_has_been_deleted_is_declared_on_both_clusters_again() {
    let mut world = second_client();
    world.brokers.iter_mut().for_each(|broker| _ = broker.queues.remove("q"));
    assert_eq!(world.declare(false), 0);
    assert!(world.brokers.iter().all(|broker| broker.queues.contains_key("q")));
}

#[test]
fn a_deletion_through_the_edge_ends_what_it_knows() {
    let mut world = second_client();
    world.call(method!(Queue queue::Delete { queue: "inner".into() }));
    assert_eq!(world.known, None);
}

#[test]
fn a_passive_declaration_and_a_client_that_only_counts_get_the_present_counts() {
    let mut world = second_client();
    world.fill(1, [message(101)]);
    assert_eq!((world.declare(false), world.declare(true)), (2, 3));
    world.next_client();
    assert_eq!(world.declare(false), 3);
}

#[test]
fn a_short_lived_client_fails_over_at_any_step() {
    for is_declared in [false, true] {
        let mut world = second_client();
        is_declared.then(|| world.declare(false));
        world.brokers[0].is_frozen = true;
        world.call(method!(Queue queue::Declare { queue: "q".into(), durable: true }));
        world.publish_one(1);
        world.advance(SECOND * 8);
        assert_eq!(world.ready("q")[1], [100, 1]);
    }
}

#[test]
fn a_client_that_stays_or_consumes_gets_the_usual_connections() {
    let connections = |world: &World| world.brokers.each_ref().map(|it| it.connections.len());
    let mut world = second_client();
    world.declare(false);
    world.publish_one(1);
    world.advance(SECOND * 6);
    assert_eq!(connections(&world), [2, 2]);

    world.next_client();
    world.declare(false);
    world.consume(10);
    world.advance(SECOND);
    assert_eq!((connections(&world), world.delivered().len()), ([1, 1], 3));
}
