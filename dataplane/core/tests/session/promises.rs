//! Seeded runs that check what a session promises its client and its brokers.

use std::collections::BTreeSet;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, channel};
use rand::prelude::*;
use tandem_edge::{CHANNELS, Content, Frame, Session};

use crate::broker::Broker;
use crate::client::Client;
use crate::methods::{any_method, client_method, framed, method};
use crate::simulation::{Sabotage, TOPICS, World};
use crate::{CheckResult, ensure, for_seeds};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Conditions {
    Calm,
    /// Resets, switches, maintenance and slow reading.
    Planned,
    Faults,
}

/// Randomly lets time pass or injects an event. A slow broker counts as a fault, so without faults the
/// brokers catch up before time passes. The total time stays well under a method's time limit.
pub(crate) fn disturb(world: &mut World, conditions: Conditions) -> CheckResult {
    let time = Duration::from_millis(world.rng.random_range(0..250));
    match (conditions, world.rng.random_range(0..100)) {
        (Conditions::Faults, 0..3) => world.fault(),
        (Conditions::Faults, 3..9) => world.wait(time),
        (Conditions::Planned, 0..3) => world.planned_act(),
        (_, 3..6) if !world.is_backed_up => world.flush().and_then(|()| world.wait(time)),
        _ => Ok(()),
    }
}

/// Disconnects the client, and checks that the session ends whatever state the brokers are in.
pub(crate) fn end(world: &mut World) -> CheckResult {
    world.with(Session::handle_client_gone)?;
    // Without a shutdown, the session would wait out a pause for much longer.
    world.with(Session::handle_shutdown)?;
    for _ in 0..40 {
        if world.session.is_done() {
            return ensure(world.upstreams().is_empty(), || "an upstream was left open".into());
        }
        world.flush()?;
        world.wait(Duration::from_secs(1))?;
    }
    Err("the session never ended".into())
}

pub(crate) fn converge(world: &mut World) -> CheckResult {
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
        (0..8).try_for_each(|_| world.step_client(false))?;
        world.flush()?;
        world.wait(Duration::from_millis(100))?;
    }
    Err(outstanding.unwrap_or("a message was left behind".into()))
}

fn traffic(
    rng: StdRng,
    is_leased: bool,
    conditions: Conditions,
    sabotage: Option<Sabotage>,
) -> CheckResult {
    let (mut world, has_faults) = (World::new(rng, is_leased), conditions == Conditions::Faults);
    world.has_key = world.rng.random_ratio(1, 4);
    world.has_exchange_links = world.rng.random();
    let is_quorum = world.rng.random();
    world.brokers.iter_mut().for_each(|broker| broker.is_quorum = is_quorum);
    world.channel_max = *[CHANNELS, 12].choose(&mut world.rng).unwrap();
    world
        .brokers
        .iter_mut()
        .for_each(|it| it.queues.extend(TOPICS.map(|name| (name.into(), [].into()))));
    world.heal()?;
    (world.client, world.sabotage) =
        (Some(Client::new(&mut world.rng, world.has_key, has_faults, is_quorum)), sabotage);
    for _ in 0..400 {
        if world.rng.random_ratio(1, 3) {
            world.step_client(true)?;
        }
        world.step()?;
        disturb(&mut world, conditions)?;
    }
    world.heal()?;
    converge(&mut world)?;
    let twice = world.client.as_ref().unwrap().messages.iter().position(|it| it.consumed > 1);
    ensure(has_faults || twice.is_none(), || format!("message {twice:?} came twice"))?;
    end(&mut world)
}

#[test]
fn without_faults_each_message_comes_exactly_once() {
    for_seeds(10, |mut rng| {
        let is_leased = rng.random();
        traffic(rng, is_leased, Conditions::Calm, None)
    });
}

#[test]
fn planned_acts_lose_nothing_and_repeat_nothing() {
    for_seeds(55, |mut rng| {
        let is_leased = rng.random();
        traffic(rng, is_leased, Conditions::Planned, None)
    });
}

#[test]
fn faults_lose_nothing_and_close_only_a_channel_whose_purge_is_in_doubt() {
    for_seeds(55, |rng| traffic(rng, false, Conditions::Faults, None));
}

#[test]
fn a_single_active_pair_confirms_only_under_its_lease() {
    for_seeds(55, |rng| traffic(rng, true, Conditions::Faults, None));
}

#[test]
fn the_checks_notice_sabotage() {
    for (sabotage, conditions, complaint) in [
        (Sabotage::LoseMessages, Conditions::Calm, "never delivered"),
        (Sabotage::CopyMessages, Conditions::Calm, "came twice"),
        (Sabotage::ForgeConfirms, Conditions::Calm, "by no broker"),
        (Sabotage::ForgeLease, Conditions::Faults, "without the lease"),
        (Sabotage::ForgeTags, Conditions::Calm, "unknown tag"),
        (Sabotage::WidenPrefetch, Conditions::Calm, "prefetch was exceeded"),
    ] {
        let run =
            |seed| traffic(StdRng::seed_from_u64(seed), true, conditions, Some(sabotage)).err();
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
            if world.session.wants_publishes() {
                world.send(publish.clone()).unwrap();
            }
        }
        assert!(!world.session.wants_publishes(), "with bodies of {size} bytes");
        world.heal().and_then(|()| world.flush()).unwrap();
        assert!(world.session.wants_publishes() && world.session.unconfirmed() == 0);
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
            for Frame { channel, method, .. } in std::mem::take(&mut world.received) {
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
            if let Some(method) = method.filter(|_| world.session.wants_publishes()) {
                closing.extend(matches!(method, AMQPClass::Channel(Close(_))).then_some(number));
                let frame = framed(number, method, &mut world.rng);
                world.send(frame)?;
            }
            world.step()?;
            disturb(&mut world, Conditions::Faults)?;
        }
        end(&mut world)
    });
}
