//! A broker that is only busy is not treated as failed.

use std::time::Duration;

use tandem_edge::{Activity, Content, Frame, Health, Session};

use crate::methods::method;
use crate::script::message;
use crate::simulation::{CONFIRM_TIMEOUT, World, routes};

fn publish(world: &mut World, content: Content) {
    let method = method!(Basic basic::Publish { routing_key: "q".into() });
    world.send(Frame { channel: 1, method, content: Some(content) }).unwrap();
}

/// Cluster a has a message, and does not confirm it.
fn slow() -> World {
    let mut world = World::scripted(false, (3, 10), true);
    world.brokers[0].is_slow = true;
    publish(&mut world, message(1));
    world.flush().unwrap();
    world
}

fn is_resent(world: &World) -> bool {
    !world.ready("q")[1].is_empty()
}

#[test]
fn a_broker_that_answers_is_left_only_when_it_has_confirmed_nothing_for_long() {
    let mut world = slow();
    world.advance(CONFIRM_TIMEOUT * 4);
    assert!(!is_resent(&world));
    world.advance(CONFIRM_TIMEOUT * 2);
    assert!(is_resent(&world));
}

#[test]
fn a_broker_that_is_silent_or_failing_is_left_at_the_confirm_timeout() {
    for is_silent in [true, false] {
        let (mut world, mut routes) = (slow(), routes(0, false));
        world.brokers[0].is_frozen = is_silent;
        routes.clusters[0].health = if is_silent { Health::Up } else { Health::Failing };
        world.set_routes(routes);
        world.advance(CONFIRM_TIMEOUT.mul_f32(0.9));
        assert!(!is_resent(&world));
        world.advance(CONFIRM_TIMEOUT.mul_f32(0.2));
        assert!(is_resent(&world));
    }
}

/// Cluster a has confirmed 100 messages at once, and then one after `last_delay`. It is now frozen.
fn frozen_after_confirms(last_delay: Duration) -> World {
    let mut world = World::scripted(false, (3, 10), true);
    for (id, delay) in (0..100).map(|id| (id, Duration::ZERO)).chain([(100, last_delay)]) {
        publish(&mut world, message(id));
        world.wait(delay).and_then(|()| world.flush()).unwrap();
    }
    world.brokers[0].is_frozen = true;
    world
}

#[test]
fn a_silent_broker_is_left_in_half_the_time_only_if_it_was_prompt_and_has_no_backlog() {
    let late = CONFIRM_TIMEOUT / 5;
    for (last_delay, waiting, is_left) in
        [(Duration::ZERO, 1, true), (late, 1, false), (Duration::ZERO, 100, false)]
    {
        let mut world = frozen_after_confirms(last_delay);
        (0..waiting).for_each(|id| publish(&mut world, message(id + 200)));
        world.advance(CONFIRM_TIMEOUT.mul_f32(0.45));
        assert!(!is_resent(&world));
        world.advance(CONFIRM_TIMEOUT.mul_f32(0.15));
        assert_eq!(is_resent(&world), is_left, "{last_delay:?}, {waiting}");
    }
}

#[test]
fn confirms_that_are_late_but_follow_each_other_closely_are_not_prompt() {
    let mut world = frozen_after_confirms(Duration::ZERO);
    world.brokers[0].is_frozen = false;
    (200..250).for_each(|id| publish(&mut world, message(id)));
    for id in 300..450 {
        world.wait(CONFIRM_TIMEOUT / 100).unwrap();
        for (at, upstream) in world.upstreams() {
            world.brokers[at].serve(upstream, 1).unwrap();
            while world.forward_event(at, upstream).unwrap() {}
        }
        publish(&mut world, message(id));
    }
    world.flush().unwrap();
    world.brokers[0].is_frozen = true;
    publish(&mut world, message(500));
    world.advance(CONFIRM_TIMEOUT.mul_f32(0.9));
    assert!(!is_resent(&world));
}

#[test]
fn publishes_that_the_edge_leaves_unread_count_as_a_backlog() {
    let mut world = frozen_after_confirms(Duration::ZERO);
    publish(&mut world, message(200));
    world.with(Session::handle_unread_publish).unwrap();
    world.advance(CONFIRM_TIMEOUT * 4);
    assert!(!is_resent(&world));
}

#[test]
fn a_pause_of_the_edges_own_does_not_count_against_a_prompt_broker() {
    let mut world = frozen_after_confirms(Duration::ZERO);
    publish(&mut world, message(200));
    world.wait(CONFIRM_TIMEOUT.mul_f32(0.6)).unwrap();
    world.advance(CONFIRM_TIMEOUT.mul_f32(0.3));
    assert!(!is_resent(&world));
}

#[test]
fn a_broker_that_the_probe_waits_for_too_is_left_at_the_confirm_timeout_but_not_with_a_backlog() {
    for (backlog, is_left) in [(0, true), (100, false)] {
        let mut world = slow();
        (0..backlog).for_each(|id| publish(&mut world, message(id + 2)));
        world.advance(CONFIRM_TIMEOUT.mul_f32(0.9));
        assert_eq!(world.is_broker_checked, is_left);
        let activity = Activity { doubted: CONFIRM_TIMEOUT.mul_f32(0.9), ..Activity::default() };
        for (_, id) in world.upstreams().into_iter().filter(|(at, _)| *at == 0) {
            world.with(|session| session.handle_upstream_activity(id, activity)).unwrap();
        }
        world.advance(CONFIRM_TIMEOUT.mul_f32(0.05));
        assert!(!is_resent(&world));
        world.advance(CONFIRM_TIMEOUT.mul_f32(0.15));
        assert_eq!(is_resent(&world), is_left);
    }
}

#[test]
fn a_broker_that_confirms_for_others_or_takes_bytes_is_waited_for() {
    for (is_reading, rounds) in [(false, 25), (true, 100)] {
        let mut world = slow();
        world.brokers[0].is_frozen = true;
        for round in 0..rounds {
            let now = CONFIRM_TIMEOUT * round;
            let activity = match is_reading {
                true => Activity { written: now + CONFIRM_TIMEOUT, ..Activity::default() },
                false => {
                    Activity { heard: now + CONFIRM_TIMEOUT, confirmed: now, ..Activity::default() }
                }
            };
            world.wait(CONFIRM_TIMEOUT / 2).unwrap();
            for (_, id) in world.upstreams().into_iter().filter(|(at, _)| *at == 0) {
                world.with(|session| session.handle_upstream_activity(id, activity)).unwrap();
            }
            world.wait(CONFIRM_TIMEOUT / 2).and_then(|()| world.flush()).unwrap();
        }
        assert!(!is_resent(&world));
    }
}

#[test]
fn a_message_is_sent_again_for_lateness_three_times_at_most() {
    let mut world = slow();
    world.brokers[1].is_slow = true;
    (0..20).for_each(|_| world.advance(Duration::from_secs(10)));
    assert_eq!((world.ready("q").concat().len(), world.session.poll_counters().resent), (4, 3));
}

/// Both clusters are blocked, and the client has published until it is no longer read.
fn blocked(is_consuming: bool) -> (World, usize) {
    let (mut world, mut routes) = (World::scripted(false, (3, 10), true), routes(0, false));
    world.brokers.iter_mut().for_each(|broker| broker.has_alarm = true);
    routes.clusters.iter_mut().for_each(|cluster| cluster.blocked = true);
    world.set_routes(routes);
    is_consuming.then(|| world.call(method!(Basic basic::Consume { queue: "q".into() })));
    let mut count = 0;
    while world.session.wants_publishes() {
        publish(&mut world, Content { body: vec![0; 1 << 20].into(), ..message(0) });
        count += 1;
    }
    (world, count)
}

#[test]
fn a_blocked_client_that_consumes_is_read_for_longer_and_always_up_to_its_next_publish() {
    let [(world, plain), (_, consuming)] = [false, true].map(blocked);
    assert_eq!((plain, consuming, world.session.wants_frames()), (4, 64, true));
}

#[test]
fn while_memory_is_short_a_blocked_client_that_has_gone_is_let_go() {
    let (mut world, _) = blocked(false);
    world.with(Session::handle_client_unwritable).unwrap();
    world.advance(CONFIRM_TIMEOUT);
    assert!(!world.session.is_done());
    world.session.handle_memory(true);
    world.advance(CONFIRM_TIMEOUT * 2);
    assert!(world.session.is_done());
}

#[test]
fn a_slow_login_moves_a_backlog_only_when_its_broker_has_long_been_silent() {
    for (messages, is_heard, timeouts) in [(1, true, 1), (100, false, 5), (100, true, 30)] {
        let mut world = World::scripted(false, (3, 10), true);
        (0..messages).for_each(|id| publish(&mut world, message(id)));
        let connections = world.brokers[0].connections.values_mut();
        connections
            .for_each(|connection| connection.is_stalled = !(is_heard && connection.is_consuming));
        world.advance((CONFIRM_TIMEOUT * timeouts).mul_f32(0.9));
        assert!(!is_resent(&world), "within {timeouts} timeouts");
        world.advance((CONFIRM_TIMEOUT * timeouts).mul_f32(0.2));
        assert!(is_resent(&world), "after {timeouts} timeouts");
    }
}

#[test]
fn a_slow_login_is_waited_for_while_the_broker_answers_others() {
    let mut world = World::scripted(false, (3, 10), true);
    publish(&mut world, message(1));
    world.brokers[0].connections.values_mut().for_each(|it| it.is_stalled = true);
    world.advance(CONFIRM_TIMEOUT.mul_f32(0.9));
    let activity = Activity { heard: CONFIRM_TIMEOUT.mul_f32(0.9), ..Activity::default() };
    for (_, id) in world.upstreams().into_iter().filter(|(at, _)| *at == 0) {
        world.with(|session| session.handle_upstream_activity(id, activity)).unwrap();
    }
    world.advance(CONFIRM_TIMEOUT.mul_f32(0.9));
    assert!(!is_resent(&world));
    world.advance(CONFIRM_TIMEOUT.mul_f32(0.2));
    assert!(is_resent(&world));
}
