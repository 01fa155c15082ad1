//! A consumer keeps its place in each cluster's stream.

use amq_protocol::protocol::{AMQPClass, basic};
use amq_protocol::types::{AMQPValue, FieldTable};
use tandem_edge::{Content, QueueInfo, QueueType, Session};

use crate::methods::method;
use crate::script::{SECOND, message, world};
use crate::simulation::World;

/// Returns the `x-stream-offset` of each cluster's last subscription.
fn stream_starts(world: &World) -> [Option<AMQPValue>; 2] {
    world.brokers.each_ref().map(|broker| {
        broker.log.iter().rev().find_map(|frame| match &frame.method {
            AMQPClass::Basic(basic::AMQPMethod::Consume(it)) => {
                Some(it.arguments.inner().get("x-stream-offset").cloned())
            }
            _ => None,
        })?
    })
}

fn at_offset(offset: u8) -> Content {
    let properties =
        [&b"\x20\0\0\0\0\x19\x0fx-stream-offsetl\0\0\0\0\0\0\0"[..], &[offset]].concat();
    Content { properties: properties.into(), ..message(0) }
}

#[test]
fn a_stream_goes_on_where_it_was_on_each_cluster() {
    let mut world = world();
    world.description = Some(QueueInfo { queue_type: QueueType::Stream, ..QueueInfo::default() });
    world.consume(5);
    world.fill(0, [at_offset(7)]);
    world.advance(SECOND);
    world.with(Session::handle_reset).unwrap();
    world.advance(SECOND);
    assert_eq!(stream_starts(&world), [Some(AMQPValue::LongLongInt(8)), None]);
    let (on_b, _) = world.brokers[1].consumers()[0];
    world.brokers[1].cut(on_b);
    world.advance(SECOND);
    assert_eq!(stream_starts(&world)[1], Some(AMQPValue::Timestamp(1_000)));
}

#[test]
fn an_offsets_number_is_used_only_on_the_one_cluster_that_has_messages() {
    let (number, first) = (AMQPValue::LongLongInt(50), AMQPValue::LongString("first".into()));
    for filled in [&[1][..], &[0, 1]] {
        let (mut world, mut arguments) = (world(), FieldTable::default());
        world.description = None;
        arguments.insert("x-stream-offset".into(), number.clone());
        filled.iter().for_each(|at| world.fill(*at, [at_offset(50)]));
        world.call(method!(Basic basic::Consume { queue: "q".into(), arguments }));
        match filled {
            [_] => assert_eq!(stream_starts(&world), [Some(first.clone()), Some(number.clone())]),
            _ => assert_eq!(world.codes(), [406]),
        }
    }
}

#[test]
fn after_a_reset_a_slow_reader_resumes_behind_all_that_was_on_its_way() {
    let mut world = world();
    world.description = Some(QueueInfo { queue_type: QueueType::Stream, ..QueueInfo::default() });
    world.consume(50);
    world.fill(0, [at_offset(1)]);
    world.advance(SECOND);
    let (old, _) = world.brokers[0].consumers()[0];
    world.fill(0, (2..10).map(at_offset));
    world.brokers[0].serve(old, 0).unwrap();
    world.brokers[0].connections.get_mut(&old).unwrap().is_stalled = true;
    world.with(Session::handle_reset).unwrap();
    world.advance(SECOND * 10);
    world.brokers[0].connections.get_mut(&old).unwrap().is_stalled = false;
    world.advance(SECOND);
    assert_eq!(stream_starts(&world)[0], Some(AMQPValue::LongLongInt(10)));
}
