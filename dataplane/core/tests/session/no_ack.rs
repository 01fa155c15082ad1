//! A broker forgets a `no-ack` delivery as soon as it is sent, so each one must reach the client.

use tandem_edge::{Frame, QueueInfo, Session};

use crate::methods::method;
use crate::script::{SECOND, message, world};
use crate::simulation::{World, routes};

#[test]
fn a_reset_waits_for_a_reader_without_acknowledgements_however_slow() {
    let mut world = world();
    world.call(method!(Basic basic::Consume { queue: "q".into(), no_ack: true }));
    world.is_backed_up = true;
    world.fill(0, (0..5).map(message));
    world.flush().unwrap();
    world.with(Session::handle_reset).unwrap();
    world.advance(SECOND * 100);
    world.is_backed_up = false;
    world.advance(SECOND);
    assert_eq!(world.delivered().len(), 5);
}

#[test]
fn a_client_that_waits_to_close_is_given_no_more() {
    let mut world = World::scripted(true, (3, 10), true);
    world.call(method!(Basic basic::Consume { queue: "q".into(), no_ack: true }));
    world.lease = None;
    let method = method!(Basic basic::Publish { routing_key: "inner".into() });
    world.send(Frame { channel: 1, method, content: Some(message(1)) }).unwrap();
    world.send(Frame::new(0, method!(Connection connection::Close))).unwrap();
    world.advance(SECOND);
    world.fill(0, [message(2)]);
    world.advance(SECOND);
    assert_eq!(world.ready("q"), [vec![2], vec![]]);
}

#[test]
fn what_was_on_its_way_comes_before_an_error() {
    let missing = method!(Basic basic::Publish { exchange: "missing".into() });
    let immediate = method!(Basic basic::Publish { immediate: true });
    for (method, code) in [(missing, 404), (immediate, 540)] {
        let mut world = world();
        world.call(method!(Basic basic::Consume { queue: "q".into(), no_ack: true }));
        world
            .send(Frame {
                channel: 1,
                method: method!(Basic basic::Publish),
                content: Some(message(9)),
            })
            .unwrap();
        world.advance(SECOND);
        world.take_received();
        world.is_backed_up = true;
        world.fill(0, (0..5).map(message));
        world.flush().unwrap();
        world.send(Frame { channel: 1, method, content: Some(message(9)) }).unwrap();
        world.advance(SECOND * 10);
        world.is_backed_up = false;
        world.advance(SECOND);
        assert_eq!((world.received.len(), world.codes()), (6, vec![code]));
    }
}

#[test]
fn what_waits_for_a_single_active_pairs_old_cluster_outlasts_the_edge() {
    let mut world = World::scripted(true, (3, 10), true);
    world.description = Some(QueueInfo { is_single_active: true, ..QueueInfo::default() });
    world.call(method!(Basic basic::Consume { queue: "q".into(), no_ack: true }));
    world.advance(SECOND);
    world.brokers[0].is_frozen = true;
    world.lease = Some(1);
    world.set_routes(routes(1, true));
    world.fill(1, (0..5).map(message));
    world.flush().unwrap();
    world.with(Session::handle_shutdown).unwrap();
    world.brokers[0].is_frozen = false;
    world.advance(SECOND * 10);
    assert!(world.session.is_done());
    assert_eq!(world.delivered().len() + world.ready("q")[1].len(), 5);
}
