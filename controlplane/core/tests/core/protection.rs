//! Protected queues: the copy vhosts, and the stages of a recovery.

use std::time::Duration;

use serde_json::json;
use tandem_core::fleet::{Copies, CopyStep, Doubt, Pair, RecoveryProgress, RecoveryStage};
use tandem_core::health::BrokerState;
use tandem_core::history::EventKind;
use tandem_core::objects::{CopyNames, Key, Kind, Part};
use tandem_core::planning::{CopyCounts, QuorumGaps, copy_steps_due, is_trusted_to_be_empty};
use tandem_core::spec::{
    CopyMode, DEFAULT_COPY_BYTES, Federation, FleetSpec, PairSpec, ProtectRule, RecoverAfter, Sync,
    check_fleet,
};
use tandem_core::state::Command;

use crate::fake_brokers::*;
use crate::harness::*;

const COPIES: &str = "tandem.copies./";

fn protected_fleet(change: impl FnOnce(&mut PairSpec)) -> FleetSpec {
    synced_fleet(|pair| {
        let (queues, vhost) = ("^orders".into(), "/".into());
        pair.protect = vec![ProtectRule {
            queues,
            vhost,
            copy: CopyMode::Sync,
            max_bytes: DEFAULT_COPY_BYTES,
        }];
        change(pair);
    })
}

impl FakeBrokers {
    fn protecting_orders(change: impl FnOnce(&mut PairSpec)) -> Self {
        let mut this = Self::with(protected_fleet(change));
        this.declare("orders", "classic", json!({}));
        this.declare("audit", "classic", json!({}));
        this.bind(("shop", "topic"), &queue("orders"), "order.*");
        this.bind(("logs", "fanout"), &queue("audit"), "");
        this.converge();
        this.run_pass();
        this
    }

    fn pair(&self) -> &Pair {
        &self.harness.state.fleet().pairs()["main"]
    }

    fn copies(&self) -> &Copies {
        &self.pair().copies["a"]
    }

    fn stage(&self) -> Option<RecoveryStage> {
        self.copies().stages.get(&queue("orders")).copied()
    }

    fn commit(&mut self, step: CopyStep) -> Result<(), String> {
        self.harness.run(Command::Copies("a".into(), step)).map(drop).map_err(|it| it.to_string())
    }

    /// Lets time pass, and commits what the leader then finds due for a.
    fn review_after(&mut self, seconds: f64) {
        self.harness.run_for(seconds);
        for step in copy_steps_due(&self.harness.state, &"a".into(), None, self.harness.timestamp())
        {
            self.commit(step).unwrap();
        }
    }

    fn finish(&mut self, stage: RecoveryStage, recovered: u64, removed: u64) {
        let (since, queue) = (self.copies().recovery.as_ref().unwrap().since, queue("orders"));
        let progress = RecoveryProgress {
            since,
            queue,
            recovered,
            removed,
            detail: String::new(),
            finished: Some(stage),
        };
        self.commit(CopyStep::Progress(progress)).unwrap();
    }

    /// Brings a back with that many `messages`, while b has that many `copies` of them.
    fn bring_back(&mut self, messages: u64, copies: u64) {
        self.sides[0].counts.insert(queue("orders"), Some(messages));
        for (part, count) in Part::COPIES.into_iter().zip([copies, 0, 0]) {
            self.sides[1].counts.insert(
                Key::new(Kind::Queue, COPIES, &CopyNames::of("orders").queue(part)),
                Some(count),
            );
        }
        self.harness.observe("a", BrokerState::Confirming);
        self.harness.run_for(5.0);
        self.converge();
    }
}

#[test]
fn a_copy_vhost_has_the_paths_to_protected_queues_and_no_others() {
    let mut brokers = FakeBrokers::protecting_orders(|_| {});
    assert_eq!(brokers.pair().protection[&queue("orders")].exchanges, ["shop".into()].into());
    assert_eq!((brokers.pair().protection.len(), brokers.obstacles()), (1, String::new()));
    for side in &brokers.sides {
        let has = |kind, name| side.objects.contains_key(&Key::new(kind, COPIES, name));
        assert!(has(Kind::Exchange, "shop") && has(Kind::Queue, "orders"));
        assert!(!has(Kind::Exchange, "logs") && !has(Kind::Queue, "audit"));
    }

    // Edges hear of a new path only once its copies have somewhere to go.
    brokers.bind(("logs", "fanout"), &exchange("shop"), "");
    brokers.refused = Some(Kind::Binding);
    (0..3).for_each(|_| _ = brokers.run_pass());
    assert_eq!(brokers.pair().protection[&queue("orders")].exchanges.len(), 1);
    assert_ne!(brokers.obstacles(), "");
    brokers.refused = None;
    brokers.converge();
    assert_eq!(brokers.pair().protection[&queue("orders")].exchanges.len(), 2);

    brokers.harness.apply(synced_fleet(|_| {})).unwrap();
    (0..4).for_each(|_| _ = brokers.run_pass());
    assert!(
        !format!("{:?}", brokers.sides.each_ref().map(|it| &it.objects)).contains("tandem.copies")
    );
}

#[test]
fn the_check_names_what_defeats_protection() {
    let mut brokers = FakeBrokers::protecting_orders(|_| {});
    brokers.sides.iter_mut().for_each(|it| _ = it.exchange_types.insert("x-random".into()));
    brokers.bind(("dice", "x-random"), &queue("orders"), "");
    brokers.declare("retry", "classic", json!({ "x-dead-letter-exchange": "shop" }));
    brokers.declare("orders.log", "stream", json!({}));
    brokers.converge();
    let advice = brokers.pass_input().advise(&brokers.sides.clone().map(Ok), &[None, None]);
    let advice = Vec::from_iter(advice.iter().map(ToString::to_string)).join("; ");
    for text in [r#"the x-random exchange "dice""#, r#"dead letters of "retry""#, "is a stream"] {
        assert!(advice.contains(text), "{advice}");
    }
}

#[test]
fn rules_that_cannot_work_are_refused() {
    type Change = fn(&mut PairSpec);
    let changes: [(Change, &str); 5] = [
        (|it| it.protect[0].queues = "(".into(), "queues"),
        (|it| it.protect[0].max_bytes = 1, "max_bytes"),
        (|it| it.sync = Sync::Off, r#"needs sync = "full""#),
        (|it| it.federation = Federation::Exchange, "exchange federation"),
        (|it| it.recover_after = RecoverAfter(Some(Duration::ZERO)), "recover_after"),
    ];
    for (change, text) in changes {
        assert!(
            check_fleet(&protected_fleet(change)).unwrap_err().to_string().contains(text),
            "{text}"
        );
    }
}

#[test]
fn a_recovery_begins_after_its_delay_and_holds_the_return_until_it_is_done() {
    let mut brokers = FakeBrokers::protecting_orders(|_| {});
    assert!(brokers.commit(CopyStep::Recover).unwrap_err().contains("has its messages"));
    brokers.harness.observe("a", BrokerState::Stopped);
    brokers.review_after(55.0);
    assert_eq!(brokers.stage(), None);
    assert!(brokers.harness.admit(Command::Detach("main".into())).is_err());
    brokers.review_after(20.0);
    assert_eq!(brokers.stage(), Some(RecoveryStage::Recovering));
    brokers.finish(RecoveryStage::Recovering, 10, 0);
    brokers.review_after(100.0);
    assert_eq!(brokers.stage(), Some(RecoveryStage::Recovered));

    brokers.bring_back(8, 0);
    brokers.harness.run_for(600.0);
    assert_eq!(
        (brokers.stage(), brokers.harness.publishing()),
        (Some(RecoveryStage::Returning), "bb".into())
    );
    brokers.finish(RecoveryStage::Returning, 0, 8);
    brokers.harness.run_for(600.0);
    assert_eq!(
        (brokers.copies().recovery_state(), brokers.harness.publishing()),
        ("done", "ab".into())
    );
    assert!(
        brokers.harness.event_messages(EventKind::Recovery).last().unwrap().contains("the other 2")
    );
}

#[test]
fn never_and_a_freeze_leave_a_recovery_to_an_operator() {
    let (never, mut frozen) = (
        FakeBrokers::protecting_orders(|it| it.recover_after = RecoverAfter(None)),
        FakeBrokers::protecting_orders(|_| {}),
    );
    frozen.harness.run(freeze(true)).unwrap();
    for mut brokers in [never, frozen] {
        brokers.harness.observe("a", BrokerState::Stopped);
        brokers.review_after(600.0);
        assert_eq!(brokers.stage(), None);
        brokers.commit(CopyStep::Recover).unwrap();
        assert_eq!(brokers.stage(), Some(RecoveryStage::Recovering));
    }
}

#[test]
fn after_an_outage_an_empty_queue_does_not_show_that_its_messages_were_consumed() {
    for (messages, doubt) in [(5, Doubt::Loss), (4, Doubt::Shortfall), (0, Doubt::Shortfall)] {
        let mut brokers = FakeBrokers::protecting_orders(|_| {});
        let is_trusted =
            |it: &FakeBrokers| is_trusted_to_be_empty(&it.harness.state, it.pair(), &"a".into());
        assert!(is_trusted(&brokers));
        brokers.harness.observe("a", BrokerState::Stopped);
        brokers.harness.run_for(30.0);
        brokers.harness.observe("a", BrokerState::Confirming);
        brokers.harness.run_for(5.0);
        assert!(!is_trusted(&brokers));
        brokers.bring_back(messages, 5);
        assert!(is_trusted(&brokers));
        assert_eq!(brokers.copies().doubts.get(&queue("orders")).copied(), Some(doubt));
        // Copies that are probably all that is left outlast the rule, and a detach.
        let is_short = doubt == Doubt::Shortfall;
        assert_eq!(
            brokers
                .harness
                .state
                .dry_run(brokers.harness.proposal(Command::Detach("main".into())))
                .is_err(),
            is_short
        );
        brokers.harness.apply(synced_fleet(|_| {})).unwrap();
        (0..3).for_each(|_| _ = brokers.run_pass());
        assert_eq!(brokers.pair().protection.len(), usize::from(is_short));
    }
}

#[test]
fn what_has_no_copy_is_counted_only_while_every_copy_is_known_to_be_live() {
    let mut brokers = FakeBrokers::protecting_orders(|_| {});
    let counts = |it: &FakeBrokers, messages| {
        CopyCounts::new(it.pair().protection.iter().next().unwrap(), it.copies(), messages, Some(7))
    };
    assert_eq!(counts(&brokers, Some(10)), CopyCounts { uncopied: Some(3), at_least: 3 });
    assert_eq!(counts(&brokers, None).uncopied, None);
    brokers.harness.observe("b", BrokerState::Blocked);
    brokers.review_after(10.0);
    assert!(
        brokers
            .harness
            .event_messages(EventKind::Protection)
            .last()
            .unwrap()
            .contains("b is blocked")
    );
    assert_eq!(counts(&brokers, Some(10)), CopyCounts { uncopied: None, at_least: 3 });
}

#[test]
fn a_time_without_a_quorum_is_noticed_but_an_election_is_not() {
    let (mut gaps, at) = (QuorumGaps::default(), Duration::from_secs);
    assert_eq!(gaps.recent(at(100)), Some(at(100)));
    (100..120).chain(121..130).for_each(|second| gaps.note_quorum(at(second)));
    assert_eq!(gaps.recent(at(130)), None);
    (140..145).for_each(|second| gaps.note_quorum(at(second)));
    assert_eq!(gaps.recent(at(145)), Some(at(140)));

    let mut brokers = FakeBrokers::protecting_orders(|_| {});
    brokers.commit(CopyStep::Doubt).unwrap();
    assert_eq!(brokers.copies().doubts[&queue("orders")], Doubt::Loss);
}

#[test]
fn rights_that_are_withdrawn_during_an_outage_end_in_the_copy_vhost_too() {
    let mut brokers = FakeBrokers::protecting_orders(|_| {});
    let [real, copies] = ["/", COPIES].map(|vhost| Key::new(Kind::Permission, vhost, "app"));
    brokers.add(0, Key::new(Kind::User, "", "app"), json!({}));
    brokers.add(0, real.clone(), json!({ "configure": "", "write": "^shop$", "read": "" }));
    brokers.converge();
    assert!(brokers.sides[1].objects[&copies]["write"].to_string().contains("shop"));
    brokers.harness.observe("a", BrokerState::Stopped);
    brokers.harness.run_for(30.0);
    brokers.add(1, real.clone(), json!({ "configure": "", "write": "^logs$", "read": "" }));
    brokers.converge();
    assert!(!brokers.sides[1].objects[&copies]["write"].to_string().contains("shop"));
    brokers.delete(1, &real);
    brokers.converge();
    assert!(!brokers.sides[1].objects.contains_key(&copies));
}

#[test]
fn the_reader_of_copies_gets_its_new_password_during_an_outage() {
    let mut brokers = FakeBrokers::protecting_orders(|_| {});
    let user = Key::new(Kind::User, "", "tandem.copies");
    let wanted = brokers.sides[1].objects[&user].clone();
    brokers.harness.observe("a", BrokerState::Stopped);
    brokers.harness.run_for(30.0);
    brokers.add(1, user.clone(), json!({ "password_hash": "from the old seal key" }));
    brokers.converge();
    assert_eq!(brokers.sides[1].objects[&user], wanted);
}
