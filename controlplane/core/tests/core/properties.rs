//! Properties that must hold after any sequence of faults and operators' commands.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tandem_core::base::VariantArray;
use tandem_core::health::{BrokerState, Health};
use tandem_core::history::EventKind;

use crate::harness::*;

#[derive(Clone, Debug)]
enum Step {
    Observe(&'static str, &'static str, BrokerState),
    Command(Box<tandem_core::state::Command>),
    Wait(f64),
}

fn step() -> impl Strategy<Value = Step> {
    let command = prop_oneof![
        select(vec![None, Some("a"), Some("b")]).prop_map(|to| switch(to, false)),
        (select(vec![("a", None), ("b", None), ("a", Some("a1"))]), any::<bool>())
            .prop_map(|((cluster, broker), on)| maintenance(cluster, broker, on, false)),
        any::<bool>().prop_map(freeze),
    ];
    prop_oneof![
        3 => (select(vec!["", "dc1", "dc2-1"]), select(vec!["a", "b", "a1", "b2"]), select(BrokerState::VARIANTS)).prop_map(|(nodes, brokers, state)| Step::Observe(nodes, brokers, state)),
        1 => command.prop_map(|command| Step::Command(Box::new(command))),
        1 => (0.1..40.0).prop_map(Step::Wait),
    ]
}

/// Applies one step, and checks the properties that must hold after it.
fn apply_and_check(harness: &mut Harness, step: Step) -> Result<(), TestCaseError> {
    let sites = ["dc1", "dc2"];
    let view = |harness: &Harness, site| {
        (
            harness.pair_directions(site).clone(),
            harness.state.directions("orders", site).unwrap().revision,
        )
    };
    let (before, seen_events) = (sites.map(|site| view(harness, site)), harness.events.len());
    let is_one_entry = !matches!(step, Step::Wait(_));
    match step {
        Step::Observe(nodes, brokers, state) => harness.observe_from(nodes, brokers, state),
        Step::Command(command) => _ = harness.run(*command),
        Step::Wait(seconds) => harness.run_for(seconds),
    }
    for (site, (previous, revision)) in sites.into_iter().zip(before) {
        let (now, now_revision) = view(harness, site);
        prop_assert!(
            now_revision > revision || (now_revision == revision && now == previous),
            "the revision went back, or the directions changed without a new revision"
        );
        let (from, to) = (previous.publish.unwrap().cluster, now.publish.unwrap().cluster);
        if from != to {
            let is_move_event = |event: &tandem_core::history::Event| {
                event.kind == EventKind::Moved && event.subject.site == Some(site.into())
            };
            prop_assert!(
                harness.events[seen_events..].iter().any(is_move_event),
                "publishers moved without an event that says why"
            );
            let is_bad =
                matches!(harness.health(to.as_str(), site), Health::Blocked | Health::Down);
            prop_assert!(
                !(is_one_entry && is_bad),
                "{site} was moved to {to}, which is known to be bad"
            );
        }
        prop_assert!(!harness.state.fleet().clusters()[&to].is_in_maintenance());
        for cluster in ["a", "b"]
            .into_iter()
            .filter(|cluster| harness.health(cluster, site) == Health::Blocked)
        {
            prop_assert!(
                harness.consuming(site).contains(cluster),
                "consumers left a blocked cluster"
            );
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_properties_hold_and_each_site_returns_to_its_own_cluster(steps in prop::collection::vec(step(), 1..30)) {
        let mut harness = Harness::new();
        for step in steps {
            apply_and_check(&mut harness, step)?;
        }
        let ends = [maintenance("a", None, false, false), maintenance("b", None, false, false), freeze(false), switch(None, false)];
        ends.into_iter().for_each(|end| _ = harness.run(end).unwrap());
        harness.observe("", BrokerState::Confirming);
        harness.now += std::time::Duration::from_secs(480);
        harness.tick();
        prop_assert_eq!(harness.publishing(), "ab");
    }
}
