//! Properties of the merge under any order of edits, deletions, passes and faults.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tandem_core::health::BrokerState::*;
use tandem_core::objects::{Key, Kind};

use crate::fake_brokers::*;

const OBJECTS: usize = 5;

#[derive(Clone, Debug)]
enum Action {
    /// Gives an object on one side one of its values, where 0 deletes it.
    Set {
        side: usize,
        object: usize,
        value: u64,
    },
    /// Puts messages in the classic queue on one side.
    Fill(usize),
    Pass,
    /// A pass whose leader stops before it has recorded its steps, and the next leader's.
    NewLeader,
    /// A pass in which one side cannot be read.
    Unreadable(usize),
    /// Replaces one side with an empty cluster.
    Wipe(usize),
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        12 => (0..2_usize, 0..OBJECTS, 0..4_u64).prop_map(|(side, object, value)| Action::Set { side, object, value }),
        1 => (0..2_usize).prop_map(Action::Fill),
        8 => Just(Action::Pass),
        1 => Just(Action::NewLeader),
        1 => (0..2_usize).prop_map(Action::Unreadable),
        1 => (0..2_usize).prop_map(Action::Wipe),
    ]
}

fn object(object: usize, value: u64) -> (Key, Value) {
    let with_length =
        |kind: &str| json!({ "arguments": { "x-queue-type": kind, "x-max-length": value } });
    match object {
        0 => policy("p", 0, json!({ "message-ttl": value })),
        1 => (exchange("x"), json!({ "type": "fanout", "arguments": { "n": value } })),
        2 => (queue("classic"), with_length("classic")),
        3 => (queue("quorum"), with_length("quorum")),
        _ => {
            let binding = json!({ "source": "amq.topic", "destination": "amq.fanout", "destination_type": "exchange" });
            (Key::of_binding("/", &binding), binding)
        }
    }
}

fn values(brokers: &FakeBrokers) -> Vec<[Option<Value>; 2]> {
    let keys = (0..OBJECTS).map(|i| object(i, 0).0);
    keys.map(|key| brokers.sides.each_ref().map(|side| side.objects.get(&key).cloned())).collect()
}

struct Model {
    brokers: FakeBrokers,
    /// Each object's value when a pass last left the clusters agreeing on it.
    agreed: Vec<Option<Value>>,
}

impl Model {
    /// Runs a pass, which must neither undo a change of the user's nor touch a queue that holds messages.
    fn pass(&mut self) -> Result<(), TestCaseError> {
        let (before, busy) = (values(&self.brokers), self.brokers.busy.clone());
        self.brokers.run_pass();
        prop_assert_eq!(&busy, &self.brokers.busy);
        for (i, (before, after)) in before.iter().zip(values(&self.brokers)).enumerate() {
            for side in (0..2).filter(|side| before[*side] != after[*side]) {
                // Deleting a queue that waits to be replaced is one way to let it be.
                let makes_way = object(i, 0).0.kind == Kind::Queue
                    && before[side].is_none()
                    && before[1 - side] != self.agreed[i];
                prop_assert!(
                    before[side] == self.agreed[i] || makes_way,
                    "{before:?} became {after:?}"
                );
                prop_assert_eq!(&after[side], &before[1 - side]);
            }
            if after[0] == after[1] && self.brokers.failing.is_none() {
                self.agreed[i].clone_from(&after[0]);
            }
        }
        Ok(())
    }

    /// Runs passes until nothing changes. Whatever differs then must be reported.
    fn settle(&mut self) -> Result<(), TestCaseError> {
        (0..2).try_for_each(|_| self.pass())?;
        let (settled, revision) = (values(&self.brokers), self.brokers.harness.state.revision());
        self.pass()?;
        prop_assert_eq!(
            (&settled, revision),
            (&values(&self.brokers), self.brokers.harness.state.revision())
        );
        for (i, [one, other]) in settled.iter().enumerate() {
            prop_assert_eq!(
                one != other,
                self.brokers.findings().contains(&object(i, 0).0.to_string())
            );
        }
        Ok(())
    }

    fn act(&mut self, action: Action) -> Result<(), TestCaseError> {
        match action {
            Action::Set { side, object: i, value } => {
                let (key, settings) = object(i, value);
                self.brokers.delete(side, &key);
                self.brokers.sides[side].objects.extend((value > 0).then_some((key, settings)));
            }
            Action::Fill(side) => {
                let exists = self.brokers.sides[side].objects.contains_key(&queue("classic"));
                self.brokers.busy.extend(exists.then(|| (side, queue("classic"))));
            }
            Action::Pass => self.pass()?,
            Action::NewLeader => {
                self.brokers.stops_after_steps = true;
                (0..2).try_for_each(|_| self.pass())?;
            }
            Action::Unreadable(side) => {
                self.brokers.failing = Some(side);
                self.pass()?;
                self.brokers.failing = None;
            }
            Action::Wipe(side) => {
                self.settle()?;
                let (before, name) = (values(&self.brokers), ["a", "b"][side]);
                self.brokers.harness.observe(name, Stopped);
                self.brokers.sides[side] = empty_survey();
                self.brokers.busy.retain(|(own, _)| *own != side);
                self.brokers.harness.observe(name, Confirming);
                (0..2).for_each(|_| _ = self.brokers.run_pass());
                for (i, (before, after)) in before.iter().zip(values(&self.brokers)).enumerate() {
                    prop_assert_eq!(&after[1 - side], &before[1 - side], "a wipe was passed on");
                    prop_assert!(before[0] != before[1] || after == *before);
                    if after[0] == after[1] {
                        self.agreed[i].clone_from(&after[0]);
                    }
                }
            }
        }
        Ok(())
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_clusters_converge_and_no_edit_is_undone(actions in prop::collection::vec(action(), 1..60), from in 0..2_usize) {
        let mut model = Model { brokers: FakeBrokers::new(), agreed: vec![None; OBJECTS] };
        actions.into_iter().try_for_each(|action| model.act(action))?;
        model.settle()?;

        let Model { mut brokers, .. } = model;
        let wanted = values(&brokers).into_iter().map(|it| [it[from].clone(), it[from].clone()]);
        brokers.order_sync(["a", "b"][from], &[], true);
        brokers.converge();
        prop_assert_eq!((values(&brokers), brokers.findings()), (wanted.collect(), String::new()));
    }
}
