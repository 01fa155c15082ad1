//! Protected queues: no confirmed message is lost while one cluster survives.

use std::collections::BTreeSet;

use amq_protocol::protocol::{AMQPClass, basic, connection};
use rand::prelude::*;
use tandem_edge::{CopyMode, Frame, Protection};
use tandem_message::{MessageCopy, Settlement};
use tandem_names::SETTLE_EXCHANGE;

use crate::broker::Broker;
use crate::client::{Client, id};
use crate::methods::method;
use crate::promises::{Conditions, converge, disturb, end};
use crate::script::{SECOND, message, world};
use crate::simulation::{TOPICS, World, routes};
use crate::{CheckResult, ensure, for_seeds};

/// Returns the messages that a recovery would put in the queues of `holder`.
fn recoverable(holder: &Broker) -> Vec<usize> {
    let (mut settled, mut purges) = (BTreeSet::new(), Vec::new());
    for Frame { method, content, .. } in &holder.log {
        let AMQPClass::Basic(basic::AMQPMethod::Publish(publish)) = method else { continue };
        let stored = content.as_ref().filter(|it| holder.copies[SETTLE_EXCHANGE].contains(it));
        match stored.and_then(|it| Settlement::decode(&it.body)) {
            Some(Settlement::Settled(ids)) => settled.extend(ids),
            Some(Settlement::Purged(at)) => purges.push((publish.routing_key.as_str(), at)),
            _ => {}
        }
    }
    let copies =
        holder.copies.iter().filter(|(name, _)| *name != SETTLE_EXCHANGE).flat_map(|(_, all)| all);
    let live = copies.map(|it| MessageCopy::decode(&it.body).unwrap()).filter(|it| {
        !settled.contains(&it.id)
            && !purges.iter().any(|(queue, at)| *queue == it.routing_key && it.confirmed_at < *at)
    });
    live.map(|it| u64::from_be_bytes(it.body.try_into().unwrap()) as usize).collect()
}

/// Returns the confirmed messages that would be lost if either cluster were destroyed now.
fn at_risk(world: &World) -> BTreeSet<usize> {
    let messages = &world.client.as_ref().unwrap().messages;
    let owed = || {
        world
            .promised
            .iter()
            .copied()
            .filter(|id| messages[*id].consumed == 0 && !messages[*id].may_be_lost)
    };
    let lost = world.brokers.iter().flat_map(|survivor| {
        let kept = BTreeSet::from_iter(survivor.messages().map(id).chain(recoverable(survivor)));
        owed().filter(move |id| !kept.contains(id))
    });
    lost.collect()
}

fn add_copy_vhosts(world: &mut World, queues: &[&str]) {
    for broker in &mut world.brokers {
        broker.copies = queues
            .iter()
            .chain(&[SETTLE_EXCHANGE])
            .map(|name| (name.to_string(), [].into()))
            .collect();
    }
}

/// Runs random traffic, and returns the world with every message that was at risk at some moment.
fn traffic(
    mut rng: StdRng,
    mode: CopyMode,
    conditions: Conditions,
) -> Result<(World, BTreeSet<usize>), String> {
    let (is_leased, is_quorum) = (rng.random(), rng.random());
    let (mut world, mut risked) = (World::new(rng, is_leased), BTreeSet::new());
    (world.has_key, world.has_exchange_links, world.protection) = (true, false, Some(mode));
    add_copy_vhosts(&mut world, &TOPICS);
    for broker in &mut world.brokers {
        (broker.is_quorum, broker.queues) =
            (is_quorum, TOPICS.map(|name| (name.into(), [].into())).into());
    }
    world.heal()?;
    world.client =
        Some(Client::new(&mut world.rng, true, conditions == Conditions::Faults, is_quorum));
    for _ in 0..400 {
        if world.rng.random_ratio(1, 3) {
            world.step_client(true)?;
        }
        world.step()?;
        disturb(&mut world, conditions)?;
        risked.extend(at_risk(&world));
    }
    world.heal()?;
    converge(&mut world)?;
    end(&mut world).map(|()| (world, risked))
}

fn ensure_none(risked: &BTreeSet<usize>) -> CheckResult {
    ensure(risked.is_empty(), || format!("the loss of one cluster would have lost {risked:?}"))
}

#[test]
fn strict_loses_no_confirmed_message_while_one_cluster_survives() {
    for_seeds(40, |rng| ensure_none(&traffic(rng, CopyMode::Strict, Conditions::Faults)?.1));
}

#[test]
fn sync_loses_none_either_but_those_that_it_reports() {
    for_seeds(40, |rng| {
        let (World { uncopied, .. }, risked) = traffic(rng, CopyMode::Sync, Conditions::Faults)?;
        ensure(risked.len() as u64 <= uncopied, || {
            format!("{risked:?} had no copy, and {uncopied} were reported")
        })
    });
}

#[test]
fn without_faults_every_message_has_a_copy_until_it_is_settled() {
    for_seeds(25, |rng| {
        let (world, risked) = traffic(rng, CopyMode::Sync, Conditions::Planned)?;
        let messages = &world.client.as_ref().unwrap().messages;
        // A purge can take a message whose copy is later than the purge. A node clears that one.
        let left = Vec::from_iter(
            world.brokers.iter().flat_map(recoverable).filter(|id| messages[*id].consumed > 0),
        );
        ensure(left.is_empty(), || format!("the copies of {left:?} are left"))?;
        ensure_none(&risked)
    });
}

#[test]
fn the_check_notices_a_confirm_that_does_not_wait_for_its_copy() {
    let is_noticed = |seed| {
        !traffic(StdRng::seed_from_u64(seed), CopyMode::Async, Conditions::Calm)
            .unwrap()
            .1
            .is_empty()
    };
    assert!((0..10).any(is_noticed));
}

fn protected(mode: CopyMode, held: &[&str]) -> tandem_edge::RouteTable {
    let held = held.iter().map(|cluster| (cluster.to_string(), ["q".into()].into())).collect();
    let protection =
        Protection { queues: [("q".into(), mode)].into(), held, ..Protection::default() };
    tandem_edge::RouteTable { protection: [("pair".into(), protection)].into(), ..routes(0, false) }
}

fn publish_while_b_is_frozen(mode: CopyMode) -> World {
    let mut world = world();
    add_copy_vhosts(&mut world, &["q"]);
    world.set_routes(protected(mode, &[]));
    world.call(method!(Confirm confirm::Select { nowait: true }));
    world.brokers[1].is_frozen = true;
    let method = method!(Basic basic::Publish { routing_key: "q".into() });
    world.send(Frame { channel: 1, method, content: Some(message(7)) }).unwrap();
    world.advance(SECOND);
    world
}

#[test]
fn each_mode_answers_a_holder_that_is_silent_in_its_own_way() {
    let ack = [method!(Basic basic::Ack { delivery_tag: 1 })];
    assert_eq!(publish_while_b_is_frozen(CopyMode::Async).take_received(), ack);

    let mut sync = publish_while_b_is_frozen(CopyMode::Sync);
    assert_eq!(sync.take_received(), []);
    sync.advance(3 * SECOND);
    assert_eq!((sync.take_received(), sync.uncopied), (ack.to_vec(), 1));

    let mut strict = publish_while_b_is_frozen(CopyMode::Strict);
    strict.advance(20 * SECOND);
    assert!(matches!(
        strict.take_received()[..],
        [AMQPClass::Connection(connection::AMQPMethod::Blocked(_))]
    ));
    strict.brokers[1].is_frozen = false;
    strict.advance(20 * SECOND);
    assert!(strict.take_received().contains(&ack[0]));
    assert_eq!((recoverable(&strict.brokers[1]), strict.ready("q")), (vec![7], [vec![7], vec![]]));
}

#[test]
fn a_queue_that_is_held_for_a_return_is_not_read_on_that_cluster() {
    let mut world = world();
    world.set_routes(protected(CopyMode::Sync, &["a"]));
    (0..2).for_each(|at| world.fill(at, [message(at as u64)]));
    world.consume(10);
    world.advance(SECOND);
    assert_eq!(world.delivered(), [(1, 1)]);
    world.set_routes(protected(CopyMode::Sync, &[]));
    world.advance(SECOND);
    assert_eq!(world.delivered(), [(2, 0)]);
}

#[test]
fn a_deletion_ends_the_copies_unless_it_was_only_for_an_empty_queue() {
    for if_empty in [false, true] {
        let mut world = world();
        add_copy_vhosts(&mut world, &["q"]);
        world.set_routes(protected(CopyMode::Sync, &[]));
        world.call(method!(Queue queue::Delete { queue: "q".into(), if_empty }));
        world.advance(SECOND);
        assert_eq!(world.brokers[1].copies[SETTLE_EXCHANGE].len(), usize::from(!if_empty));
    }
}
