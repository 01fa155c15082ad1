//! Generates well-formed frames in no sensible order. They use only a few names, so that methods often
//! refer to the same object.

use std::sync::LazyLock;

use amq_protocol::protocol::{AMQPClass, basic, exchange, parse_class, queue};
use amq_protocol::types::{AMQPValue, ShortString};
use rand::prelude::*;
use tandem_edge::{Content, Frame};

/// `method!(Basic basic::Ack { multiple: true })`, with the other fields at their defaults.
macro_rules! method {
    ($class:ident $module:ident::$name:ident $({ $($field:ident $(: $value:expr)?),* })?) => {{
        use amq_protocol::protocol::{AMQPClass, $module};
        #[allow(clippy::needless_update)]
        let fields = $module::$name { $($($field $(: $value)?,)*)? ..Default::default() };
        AMQPClass::$class($module::AMQPMethod::$name(fields))
    }};
}
pub(crate) use method;

/// Every method of the protocol, with blank fields.
static ALL: LazyLock<Vec<AMQPClass>> = LazyLock::new(|| {
    let blank = |class: u8, method: u8| {
        let mut bytes = [0; 64];
        (bytes[1], bytes[3]) = (class, method);
        parse_class(&bytes[..]).ok().map(|(_, method)| method)
    };
    (0..=90).flat_map(|class| (0..=120).filter_map(move |method| blank(class, method))).collect()
});

pub(crate) fn any_method(rng: &mut StdRng) -> AMQPClass {
    let method = ALL.choose(rng).unwrap().clone();
    fill(method, rng)
}

/// Returns a method that a client may send on an open channel, and so does not end the run at once.
pub(crate) fn client_method(rng: &mut StdRng) -> AMQPClass {
    let method = match rng.random_range(0..36) {
        0..8 => method!(Basic basic::Publish),
        8..13 => method!(Queue queue::Declare),
        13..17 => method!(Basic basic::Consume),
        17..19 => method!(Basic basic::Cancel),
        19..21 => method!(Basic basic::Get),
        21..23 => method!(Basic basic::Ack),
        23 => method!(Basic basic::Nack),
        24 => method!(Basic basic::Reject),
        25 => method!(Basic basic::Recover { requeue: true }),
        26 => method!(Basic basic::Qos),
        27 => method!(Queue queue::Bind),
        28 => method!(Queue queue::Delete),
        29 => method!(Queue queue::Purge),
        30 => method!(Exchange exchange::Declare),
        31 => method!(Confirm confirm::Select { nowait: rng.random() }),
        32 => method!(Tx tx::Select),
        33 => method!(Tx tx::Commit),
        34 => method!(Tx tx::Rollback),
        _ => method!(Channel channel::Close),
    };
    fill(method, rng)
}

fn fill(mut method: AMQPClass, rng: &mut StdRng) -> AMQPClass {
    use AMQPClass::{Basic, Exchange, Queue};
    use {basic::AMQPMethod as B, exchange::AMQPMethod as E, queue::AMQPMethod as Q};

    let names = ["", "p", "p", "p", "p", "q", "q", "amq.rabbitmq.reply-to"];
    let name = ShortString::from(*names.choose(rng).unwrap());
    let tag = ShortString::from(*["", "s", "t", "u", "v"].choose(rng).unwrap());
    let (number, [a, b, c]) = (rng.random_range(0..3), rng.random::<[bool; 3]>());
    match &mut method {
        Basic(B::Publish(m)) => {
            (m.routing_key, m.mandatory) = (name, a);
            m.exchange = if rng.random_ratio(1, 10) { "missing" } else { "" }.into();
        }
        Basic(B::Consume(m)) => {
            (m.queue, m.consumer_tag, m.no_ack, m.nowait) = (name, tag, a, b);
            m.arguments.insert("x-priority".into(), AMQPValue::LongLongInt(rng.random()));
        }
        Basic(B::Cancel(m)) => (m.consumer_tag, m.nowait) = (tag, a),
        Basic(B::Get(m)) => (m.queue, m.no_ack) = (name, a),
        Basic(B::Ack(m)) => (m.delivery_tag, m.multiple) = (number, a || b),
        Basic(B::Nack(m)) => (m.delivery_tag, m.multiple, m.requeue) = (number, a || b, c),
        Basic(B::Reject(m)) => (m.delivery_tag, m.requeue) = (number, a),
        Basic(B::Qos(m)) => (m.prefetch_count, m.global) = (number as u16, a),
        Queue(Q::Declare(m)) => (m.queue, m.durable, m.auto_delete, m.nowait) = (name, a, b, c),
        Queue(Q::Bind(m)) => (m.queue, m.exchange, m.nowait) = (name, tag, a),
        Queue(Q::Delete(m)) => (m.queue, m.nowait) = (name, a),
        Queue(Q::Purge(m)) => (m.queue, m.nowait) = (name, a),
        Exchange(E::Declare(m)) => (m.exchange, m.durable, m.nowait) = (tag, a, b),
        _ => {}
    }
    method
}

pub(crate) fn noise(size: usize, rng: &mut StdRng) -> Vec<u8> {
    let mut bytes = vec![0; size];
    rng.fill_bytes(&mut bytes);
    bytes
}

/// Wraps a method in a frame, with random content if the method needs some.
pub(crate) fn framed(channel: u16, method: AMQPClass, rng: &mut StdRng) -> Frame {
    use basic::AMQPMethod::{Deliver, GetOk, Publish, Return};

    let content =
        matches!(method, AMQPClass::Basic(Publish(_) | Return(_) | Deliver(_) | GetOk(_))).then(
            || {
                let properties = match rng.random() {
                    true => b"\x02\x00\x15amq.rabbitmq.reply-to".to_vec(),
                    false => [b"\x80\x00\x09".to_vec(), noise(9, rng)].concat(),
                };
                let size = rng.random_range(0..700_usize).saturating_sub(100);
                Content { properties: properties.into(), body: noise(size, rng).into() }
            },
        );
    Frame { channel, method, content }
}
