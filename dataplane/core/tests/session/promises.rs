//! What a session promises its client and its brokers.

use std::collections::BTreeSet;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, channel};
use rand::prelude::*;
use tandem_edge::{Content, Frame, Session};

use crate::broker::Broker;
use crate::client::Client;
use crate::methods::{any_method, client_method, framed, method};
use crate::world::{Sabotage, World};
use crate::{Verdict, ensure, for_seeds};

/// Time passes only with faults, since a slow broker is one. It stays well under an operation's limit.
fn disturb(world: &mut World) -> Verdict {
    match world.rng.random_range(0..100) {
        0..3 => world.fault(),
        3..9 => {
            let time = Duration::from_millis(world.rng.random_range(0..250));
            world.wait(time)
        }
        _ => Ok(()),
    }
}

/// The client goes, and the session must end whatever state the brokers are in.
fn end(world: &mut World) -> Verdict {
    world.with(Session::client_gone)?;
    for _ in 0..40 {
        if world.session.is_done() {
            return ensure(world.legs().is_empty(), || "a leg was left open".into());
        }
        world.flush()?;
        world.wait(Duration::from_secs(1))?;
    }
    Err("the session never ended".into())
}

fn converge(world: &mut World) -> Verdict {
    let mut outstanding = None;
    for _ in 0..600 {
        world.flush()?;
        outstanding = world.client.as_ref().unwrap().outstanding();
        if outstanding.is_none()
            && world.session.unconfirmed() == 0
            && world.brokers.iter().all(Broker::is_empty)
        {
            return Ok(());
        }
        (0..8).try_for_each(|_| world.let_client(false))?;
        world.flush()?;
        world.wait(Duration::from_millis(100))?;
    }
    Err(outstanding.unwrap_or("a message was left behind".into()))
}

fn traffic(rng: StdRng, is_leased: bool, has_faults: bool, sabotage: Option<Sabotage>) -> Verdict {
    let mut world = World::new(rng, is_leased);
    (world.client, world.sabotage) = (Some(Client::new(&mut world.rng)), sabotage);
    for _ in 0..400 {
        if world.rng.random_ratio(1, 3) {
            world.let_client(true)?;
        }
        world.step()?;
        if has_faults {
            disturb(&mut world)?;
        }
    }
    world.heal()?;
    converge(&mut world)?;
    let consumed = &world.client.as_ref().unwrap().consumed;
    ensure(has_faults || consumed.iter().all(|count| *count == 1), || {
        "a message came twice".into()
    })?;
    end(&mut world)
}

#[test]
fn without_faults_each_message_comes_exactly_once() {
    for_seeds(10, |mut rng| {
        let is_leased = rng.random();
        traffic(rng, is_leased, false, None)
    });
}

#[test]
fn faults_lose_nothing_and_close_nothing() {
    for_seeds(55, |rng| traffic(rng, false, true, None));
}

#[test]
fn a_single_active_pair_confirms_only_under_its_lease() {
    for_seeds(55, |rng| traffic(rng, true, true, None));
}

#[test]
fn the_checks_notice_sabotage() {
    for (sabotage, has_faults, complaint) in [
        (Sabotage::LoseMessages, false, "never delivered"),
        (Sabotage::CopyMessages, false, "came twice"),
        (Sabotage::ForgeConfirms, false, "by no broker"),
        (Sabotage::ForgeLease, true, "without the lease"),
        (Sabotage::ForgeTags, false, "unknown tag"),
        (Sabotage::WidenPrefetch, false, "prefetch was exceeded"),
    ] {
        let run =
            |seed| traffic(StdRng::seed_from_u64(seed), true, has_faults, Some(sabotage)).err();
        assert!((0..30).filter_map(run).any(|broken| broken.contains(complaint)), "{sabotage:?}");
    }
}

#[test]
fn a_client_is_not_read_for_ever_while_no_broker_confirms() {
    for (size, most) in [(0, 4_096), (64 << 10, 64)] {
        let mut world = World::new(StdRng::seed_from_u64(0), false);
        let content = Some(Content { body: vec![0; size].into(), ..Content::default() });
        let publish = Frame { channel: 1, method: method!(Basic basic::Publish), content };
        world.send(Frame::new(1, method!(Channel channel::Open))).unwrap();
        world.send(publish.clone()).and_then(|()| world.flush()).unwrap();
        world.brokers.iter_mut().for_each(|broker| broker.is_frozen = true);
        for _ in 0..most {
            if world.session.wants_frames() {
                world.send(publish.clone()).unwrap();
            }
        }
        assert!(!world.session.wants_frames(), "with bodies of {size} bytes");
        world.heal().and_then(|()| world.flush()).unwrap();
        assert!(world.session.wants_frames() && world.session.unconfirmed() == 0);
    }
}

#[test]
fn any_methods_in_any_order_end_in_order() {
    use channel::AMQPMethod::{Close, CloseOk};

    for_seeds(50, |mut rng| {
        let (is_leased, wildness) = (rng.random(), *[0, 0, 1, 20].choose(&mut rng).unwrap());
        let (mut world, mut open, mut closing) =
            (World::new(rng, is_leased), BTreeSet::new(), BTreeSet::new());
        for _ in 0..400 {
            // Channels are mostly opened and closed properly, or the run would end at once.
            for Frame { channel, method, .. } in std::mem::take(&mut world.heard) {
                if let AMQPClass::Channel(end @ (Close(_) | CloseOk(_))) = method {
                    open.remove(&channel);
                    closing.remove(&channel);
                    if matches!(end, Close(_)) {
                        world.send(Frame::new(channel, method!(Channel channel::CloseOk)))?;
                    }
                }
            }
            let (mut number, rng) = (world.rng.random_range(1..4), &mut world.rng);
            let method = if rng.random_ratio(wildness, 100) {
                number = *[0, number, number, number, u16::MAX].choose(rng).unwrap();
                Some(any_method(rng))
            } else if rng.random_ratio(2, 3) || closing.contains(&number) {
                None
            } else if open.insert(number) {
                Some(method!(Channel channel::Open))
            } else {
                Some(client_method(rng))
            };
            if let Some(method) = method.filter(|_| world.session.wants_frames()) {
                closing.extend(matches!(method, AMQPClass::Channel(Close(_))).then_some(number));
                let frame = framed(number, method, &mut world.rng);
                world.send(frame)?;
            }
            world.step()?;
            disturb(&mut world)?;
        }
        end(&mut world)
    });
}
