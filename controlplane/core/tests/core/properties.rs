//! What must hold after any sequence of faults and orders.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tandem_core::event::EventKind;
use tandem_core::verdict::{BrokerState, Health};

use crate::world::*;

#[derive(Clone, Debug)]
enum Step {
    See(&'static str, &'static str, BrokerState),
    Order(Box<tandem_core::command::Command>),
    Pass(f64),
}

fn step() -> impl Strategy<Value = Step> {
    let order = prop_oneof![
        select(vec![None, Some("a"), Some("b")]).prop_map(|to| switch(to, false)),
        (select(vec![("a", None), ("b", None), ("a", Some("a1"))]), any::<bool>())
            .prop_map(|((cluster, broker), on)| maintenance(cluster, broker, on, false)),
        any::<bool>().prop_map(freeze),
    ];
    prop_oneof![
        3 => (select(vec!["", "dc1", "dc2-1"]), select(vec!["a", "b", "a1", "b2"]), select(BrokerState::ALL)).prop_map(|(nodes, brokers, state)| Step::See(nodes, brokers, state)),
        1 => order.prop_map(|command| Step::Order(Box::new(command))),
        1 => (0.1..40.0).prop_map(Step::Pass),
    ]
}

fn take(world: &mut World, step: Step) -> Result<(), TestCaseError> {
    let sites = ["dc1", "dc2"];
    let view = |world: &World, site| {
        (world.heading(site).clone(), world.state.directions("orders", site).unwrap().revision)
    };
    let (before, seen_events) = (sites.map(|site| view(world, site)), world.events.len());
    let is_one_entry = !matches!(step, Step::Pass(_));
    match step {
        Step::See(nodes, brokers, state) => world.see_from(nodes, brokers, state),
        Step::Order(command) => _ = world.run(*command),
        Step::Pass(seconds) => world.pass(seconds),
    }
    for (site, (heading, revision)) in sites.into_iter().zip(before) {
        let (now, now_revision) = view(world, site);
        prop_assert!(
            now_revision > revision || (now_revision == revision && now == heading),
            "the version does not follow the content"
        );
        let (from, to) = (heading.publish.unwrap().cluster, now.publish.unwrap().cluster);
        if from != to {
            let recorded = |event: &tandem_core::event::Event| {
                event.kind == EventKind::Moved && event.subject.site == Some(site.into())
            };
            prop_assert!(world.events[seen_events..].iter().any(recorded), "a move has no reason");
            let bad = matches!(world.health(to.as_str(), site), Health::Blocked | Health::Down);
            prop_assert!(
                !(is_one_entry && bad),
                "{site} was moved to {to}, which is known to be bad"
            );
        }
        prop_assert!(!world.state.clusters[&to].in_maintenance());
        for cluster in
            ["a", "b"].into_iter().filter(|cluster| world.health(cluster, site) == Health::Blocked)
        {
            prop_assert!(
                world.consuming(site).contains(cluster),
                "consumers left a blocked cluster"
            );
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_promises_hold_and_traffic_comes_home(steps in prop::collection::vec(step(), 1..30)) {
        let mut world = World::new();
        for step in steps {
            take(&mut world, step)?;
        }
        let ends = [maintenance("a", None, false, false), maintenance("b", None, false, false), freeze(false), switch(None, false)];
        ends.into_iter().for_each(|end| _ = world.run(end).unwrap());
        world.see("", BrokerState::Confirming);
        world.now += std::time::Duration::from_secs(480);
        world.tick();
        prop_assert_eq!(world.publishing(), "ab");
    }
}
