//! RocketMQ brokers: their discovery, the verdicts on them, and operations such as drains.

mod access;
mod order;

use std::time::Duration;

use tandem_core::base::Refusal;
use tandem_core::fleet::FindingKind;
use tandem_core::health::{BrokerState, Health};
use tandem_core::history::EventKind;
use tandem_core::planning::{RocketmqSyncPlan, ScaleInComparison};
use tandem_core::scaling::{
    Assessment, BrokerContents, BrokerRegistry, BrokerStage, ClusterReading, DiscoveredBroker,
    Discovery, DrainRate, Inventories, Inventory, OperationKind, OperationSpec, RegisteredBroker,
    ScaleCommand, ScaleStep, TopicSettings, WriteSettings,
};
use tandem_core::spec::{ClusterKind, ClusterSpec, FleetSpec, Mode, Sync, check_fleet};
use tandem_core::state::{Command, Outcome};
use tandem_core::topology::PassInput;

use crate::harness::*;

/// Plans a pass over the pair, and commits the plan's commands.
fn sync(harness: &mut Harness, sides: [Inventories; 2]) -> RocketmqSyncPlan {
    let input = PassInput::new(&harness.state, &"main".into(), Default::default(), "dc1".into());
    let plan = input.unwrap().plan_rocketmq_sync(&sides.map(|side| (side, Default::default())));
    for command in &plan.commands {
        harness.run(Command::Scale(Box::new(command.clone()))).unwrap();
    }
    plan
}

fn rocketmq_fleet() -> FleetSpec {
    let mut fleet = fleet();
    for cluster in &mut fleet.clusters {
        *cluster = ClusterSpec {
            kind: ClusterKind::Rocketmq,
            brokers: vec![],
            name_servers: vec![format!("{}:9876", cluster.name)],
            ..cluster.clone()
        };
    }
    fleet
}

fn inventory(topics: &str) -> Inventory {
    let topic =
        TopicSettings { read_queues: 1, write_queues: 1, permission: 6, ..Default::default() };
    let mut inventory = Inventory {
        topics: topics.split_whitespace().map(|name| (name.into(), topic.clone())).collect(),
        ..Default::default()
    };
    inventory.settings.write_settings.permission = 6;
    inventory
}

fn operation_spec(goal: OperationKind) -> OperationSpec {
    OperationSpec {
        kind: goal,
        successor: None,
        topics: vec![],
        waivers: Default::default(),
        discard_after: None,
        force: false,
    }
}

/// A reading of brokers that check no keys.
fn reading(inventories: &Inventories) -> ClusterReading {
    let access =
        inventories.keys().map(|name| ((name.clone(), String::new()), Ok(Default::default())));
    ClusterReading {
        inventories: inventories.clone(),
        access: access.collect(),
        ..Default::default()
    }
}

impl Harness {
    fn scale(&mut self, cluster: &str, step: ScaleStep) -> Result<Outcome, Refusal> {
        self.run(Command::Scale(Box::new(ScaleCommand { cluster: cluster.into(), step })))
    }

    fn discover(&mut self, cluster: &str, brokers: &str) {
        let found = brokers.split(' ').map(|name| {
            (
                name.into(),
                DiscoveredBroker {
                    master: Some(format!("{cluster}-{name}:1")),
                    is_open: Some(true),
                    ..Default::default()
                },
            )
        });
        self.scale(
            cluster,
            ScaleStep::RecordDiscovery(Discovery { brokers: found.collect(), problem: None }),
        )
        .unwrap();
        self.tick();
    }

    fn registered_broker(&self, broker: &str) -> &RegisteredBroker {
        self.state.fleet().rocketmq_broker("a", broker).unwrap().1
    }

    fn drain_step(&self, broker: &str, inventories: &Inventories) -> ScaleStep {
        let spec = operation_spec(OperationKind::Drain);
        ScaleStep::Begin(
            broker.into(),
            spec.clone(),
            Assessment::new(
                &spec,
                self.state.fleet().rocketmq_broker("a", broker).unwrap(),
                &reading(inventories),
            ),
        )
    }

    fn advance_to(&mut self, broker: &str, to: BrokerStage) {
        let (since, marks) = (
            self.registered_broker(broker).since,
            BrokerContents { log: 0..9, ..Default::default() }.log_mark(),
        );
        self.scale(
            "a",
            ScaleStep::Advance { broker: broker.into(), since, to, marks, given_up: vec![] },
        )
        .unwrap();
    }
}

fn with_discovered_brokers() -> Harness {
    let mut harness = Harness::with(rocketmq_fleet());
    assert_eq!(harness.health("a", "dc1"), Health::Unknown);
    harness.discover("a", "x y z");
    harness.discover("b", "p");
    harness
}

#[test]
fn a_cluster_is_left_only_when_no_broker_takes_writes() {
    let mut harness = with_discovered_brokers();
    harness.observe("x", BrokerState::Blocked);
    harness.observe("y", BrokerState::Silent);
    harness.tick();
    assert_eq!(
        (harness.health("a", "dc1"), harness.publishing().as_str()),
        (Health::Degraded, "ab")
    );
    let heading = harness.pair_directions("dc1");
    assert_eq!(heading.publish.as_ref().unwrap().brokers, ["z".into()]);
    assert_eq!(heading.consume[0].brokers, ["x".into(), "z".into()]);
    harness.observe("z", BrokerState::Stopped);
    harness.tick();
    assert_eq!(
        (harness.health("a", "dc1"), harness.publishing().as_str()),
        (Health::Blocked, "bb")
    );
}

#[test]
fn an_alias_never_passes_to_another_broker() {
    let mut harness = with_discovered_brokers();
    harness.discover("b", "p x");
    harness.discover("a", "p");
    let mut swapped = rocketmq_fleet();
    swapped.pairs[0].clusters.reverse();
    harness.apply(swapped).unwrap();
    let alias = |cluster, broker| {
        harness.state.fleet().rocketmq_broker(cluster, broker).unwrap().1.alias.clone().unwrap()
    };
    assert_eq!(
        [alias("a", "x"), alias("b", "x"), alias("a", "p"), alias("b", "p")],
        ["x", "x@b", "p@a", "p"]
    );
}

#[test]
fn a_cluster_that_replaces_another_does_not_get_its_aliases() {
    let (mut harness, mut fleet) = (with_discovered_brokers(), rocketmq_fleet());
    (fleet.clusters[1].name, fleet.pairs[0].clusters[1]) = ("c".into(), "c".into());
    fleet.passwords =
        ["a", "c"].map(|name| (name.into(), tandem_core::spec::Sealed(vec![1]))).into();
    harness.apply(fleet).unwrap();
    harness.discover("c", "p");
    assert_eq!(
        harness.state.fleet().rocketmq_broker("c", "p").unwrap().1.alias.as_deref(),
        Some("p@c")
    );
}

#[test]
fn a_copy_that_reached_one_broker_goes_on_to_the_others() {
    let (mut harness, mut fleet) = (with_discovered_brokers(), rocketmq_fleet());
    fleet.pairs[0].sync = Sync::Full;
    harness.apply(fleet).unwrap();
    let mut pass = |on_x: &str| {
        let sides = [
            [("x".into(), inventory(on_x)), ("y".into(), inventory(""))].into(),
            [("p".into(), inventory("t"))].into(),
        ];
        let plan = sync(&mut harness, sides);
        plan.writes.iter().map(|writes| writes.broker.to_string()).collect::<String>()
    };
    assert_eq!([pass(""), pass("t")], ["xy", "y"]);
}

#[test]
fn two_drains_cannot_count_on_each_other() {
    let mut harness = with_discovered_brokers();
    let inventories = [("x", "t u"), ("y", "t u"), ("z", "t")]
        .map(|(name, topics)| (name.into(), inventory(topics)))
        .into();
    let [first, second] = ["x", "y"].map(|broker| harness.drain_step(broker, &inventories));
    harness.scale("a", first).unwrap();
    assert_eq!(
        harness.registered_broker("x").operation.as_ref().unwrap().successor,
        Some("y".into())
    );
    assert!(
        harness.scale("a", second).unwrap_err().to_string().contains("last writable broker of u;")
    );
}

#[test]
fn a_retired_name_maps_to_a_live_broker_and_is_not_used_again() {
    let mut harness = with_discovered_brokers();
    let inventories = ["x", "y", "z"].map(|name| (name.into(), inventory("t"))).into();
    harness.scale("a", harness.drain_step("x", &inventories)).unwrap();
    harness.advance_to("x", BrokerStage::Drained);
    let retire = |log_end| ScaleStep::Retire { broker: "x".into(), log_end, discard: false };
    assert!(
        harness
            .scale("a", retire(Some(10)))
            .unwrap_err()
            .to_string()
            .contains("has been written to")
    );
    harness.scale("a", retire(Some(9))).unwrap();
    harness.scale("a", harness.drain_step("y", &inventories)).unwrap();
    assert_eq!(
        harness.registered_broker("x").operation.as_ref().unwrap().successor,
        Some("z".into())
    );

    let list = [(
        "x".into(),
        DiscoveredBroker { master: Some("elsewhere:1".into()), ..Default::default() },
    )]
    .into();
    let discovery = Discovery::new(&[Ok(list)], &harness.state.fleet().clusters()["a"].registry);
    assert!(discovery.brokers.is_empty() && discovery.problem.unwrap().contains("retired name x"));
}

#[test]
fn a_cancelled_drain_restores_the_write_settings_and_ignores_a_late_advance() {
    let mut harness = with_discovered_brokers();
    let mut inventories: Inventories = ["x", "y"].map(|name| (name.into(), inventory("t"))).into();
    let custom_settings = WriteSettings { permission: 7, accepts_from: 12 };
    inventories.get_mut("x").unwrap().settings.write_settings = custom_settings;
    harness.scale("a", harness.drain_step("x", &inventories)).unwrap();
    assert_eq!(
        harness.registered_broker("x").desired_write_settings(),
        Some(WriteSettings { permission: 5, accepts_from: 12 })
    );
    let late = ScaleStep::Advance {
        broker: "x".into(),
        since: harness.registered_broker("x").since,
        to: BrokerStage::Draining,
        marks: Default::default(),
        given_up: vec![],
    };
    harness.scale("a", ScaleStep::Cancel("x".into(), false)).unwrap();
    harness.scale("a", late).unwrap();
    assert_eq!(harness.registered_broker("x").desired_write_settings(), Some(custom_settings));

    // Settings that were read while the broker was still closed must not be saved as its former ones.
    let stale = harness.drain_step("x", &inventories);
    harness.advance_to("x", BrokerStage::Serving);
    assert!(harness.scale("a", stale).unwrap_err().to_string().contains("just changed"));
}

fn contents(rows: &[(&str, u64)]) -> BrokerContents {
    let mut contents = BrokerContents {
        log: 0..1,
        queues: [("t".into(), [(0, 4..10)].into())].into(),
        ..Default::default()
    };
    let rows = rows.iter().map(|(group, offset)| (group.to_string(), [(0, *offset)].into()));
    contents.inventory.offsets.insert("t".into(), rows.collect());
    contents
}

#[test]
fn the_backlog_includes_groups_without_an_offset_and_expired_messages() {
    let remaining = |own: BrokerContents, other: BrokerContents| -> Vec<String> {
        own.remainders(&[&other.inventory])
            .iter()
            .map(|backlog| format!("{} {}", backlog.count, backlog.waiver.clone().unwrap()))
            .collect()
    };
    assert_eq!(remaining(contents(&[("g", 10)]), contents(&[("g", 0)])), [""; 0]);
    assert_eq!(remaining(contents(&[("g", 10)]), contents(&[("h", 99)])), ["6 group:h"]);
    assert_eq!(remaining(contents(&[("g", 1)]), contents(&[])), ["9 group:g"]);
    assert_eq!(remaining(contents(&[("g@broadcast", 10)]), contents(&[])), ["0 broadcast:g"]);
    assert_eq!(remaining(contents(&[]), contents(&[])), ["6 topic:t"]);
}

#[test]
fn a_broker_is_empty_after_two_clean_readings_with_no_write_between() {
    let (mut rate, second) = (DrainRate::default(), Duration::from_secs);
    let mut read = |at, offset, log_end| {
        let contents = BrokerContents { log: 0..log_end, ..contents(&[("g", offset)]) };
        let mut awaited = contents.remainders(&[]);
        (rate.observe(&contents, &mut awaited, second(at)), rate.estimate(&contents, &awaited))
    };
    assert_eq!(read(0, 4, 1), (false, None));
    assert_eq!(read(2, 6, 1), (false, Some(second(4))));
    assert_eq!(read(20, 6, 1), (false, None));
    assert_eq!([read(21, 10, 1).0, read(22, 10, 2).0, read(23, 10, 2).0], [false, false, true]);
}

#[test]
fn scale_in_advice_depends_on_the_backlog_and_its_drain_rate() {
    let harness = with_discovered_brokers();
    let inventories = ["x", "y"].map(|name| (name.into(), inventory("t"))).into();
    let assessment = Assessment::new(
        &operation_spec(OperationKind::Drain),
        harness.state.fleet().rocketmq_broker("a", "x").unwrap(),
        &reading(&inventories),
    );
    let advice = |read: u64, end: u64| {
        let (mut rate, mut now) = (DrainRate::default(), contents(&[("g", 4 + read)]));
        now.queues.insert("t".into(), [(0, 4..end)].into());
        rate.observe(&contents(&[("g", 4)]), &mut [], Duration::ZERO);
        rate.observe(&now, &mut [], Duration::from_secs(1));
        ScaleInComparison::new(
            &harness.state.fleet().clusters()["a"],
            [&assessment; 2],
            (&now, &now.remainders(&[]), &rate),
            1,
        )
        .advice
        .unwrap()
    };
    assert_eq!(
        [advice(1, 100), advice(1, 1_000_000), advice(0, 100)],
        [OperationKind::Drain, OperationKind::Relocate, OperationKind::Relocate]
    );
}

#[test]
fn what_was_deleted_from_one_side_is_not_copied_back() {
    let mut harness = with_discovered_brokers();
    let mut fleet = rocketmq_fleet();
    fleet.pairs[0].sync = Sync::Full;
    harness.apply(fleet).unwrap();
    let mut pass = |on_b: &str| {
        let sides = [
            ["x", "y", "z"].map(|name| (name.into(), inventory("t u"))).into(),
            [("p".into(), inventory(on_b))].into(),
        ];
        let plan = sync(&mut harness, sides);
        let steps: Vec<String> =
            plan.writes.iter().flat_map(|writes| &writes.steps).map(ToString::to_string).collect();
        (
            steps.join(", "),
            plan.findings([].into_iter()).iter().map(|finding| finding.kind).collect::<Vec<_>>(),
        )
    };
    assert_eq!(pass("t"), ("create topic u".into(), vec![]));
    assert_eq!(pass("t u"), (String::new(), vec![]));
    assert_eq!(pass("t"), (String::new(), vec![FindingKind::Deleted]));
    assert_eq!(pass(""), ("create topic t, create topic u".into(), vec![]));
}

#[test]
fn a_fleet_file_cannot_mix_rabbitmq_and_rocketmq_settings() {
    let refusal = |change: fn(&mut FleetSpec)| {
        let mut fleet = rocketmq_fleet();
        change(&mut fleet);
        check_fleet(&fleet)
            .and_then(|()| Harness::without_fleet().apply(fleet))
            .unwrap_err()
            .to_string()
    };
    assert!(
        refusal(|fleet| fleet.clusters[0].name_servers = vec!["a:1;b:1".into()])
            .contains("must be one HOST:PORT")
    );
    assert!(
        refusal(|fleet| fleet.clusters[0].auto_balance = true)
            .contains("auto_balance: cannot be set")
    );
    assert!(refusal(|fleet| fleet.clusters[1] = cluster("b", "dc2", 1)).contains("of one kind"));
    assert!(refusal(|fleet| fleet.routes[0].vhost = "shop".into()).contains("no vhosts"));
    assert!(
        Harness::new()
            .apply(rocketmq_fleet())
            .unwrap_err()
            .to_string()
            .contains("kind: cannot be changed")
    );
}

#[test]
fn a_broker_without_topics_is_new_unless_they_are_being_copied_to_it() {
    let mut harness = Harness::with(rocketmq_fleet());
    harness.discover("b", "one two");
    let idle = BrokerRegistry::clone(&harness.state.fleet().clusters()["b"].registry);
    let copying = BrokerRegistry::from_stored(
        idle.brokers().clone(),
        None,
        ["copying topic orders".into()].into(),
    );
    let inventories = [("one".into(), inventory("orders")), ("two".into(), inventory(""))].into();
    for (registries, is_open) in
        [([&idle, &idle], false), ([&idle, &copying], true), ([&copying; 2], true)]
    {
        let found = [("two".into(), DiscoveredBroker::default())].into();
        let mut discovery = Discovery { brokers: found, problem: None };
        discovery.add_inventories(&inventories, registries);
        assert_eq!(discovery.brokers["two"].is_open, Some(is_open));
    }
}

fn single_active() -> Harness {
    let mut fleet = rocketmq_fleet();
    fleet.pairs[0].mode = Mode::SingleActive;
    let mut harness = Harness::with(fleet);
    harness.discover("a", "x");
    harness.discover("b", "p");
    harness
}

#[test]
fn a_planned_switch_lets_the_old_cluster_drain_and_can_be_taken_back() {
    let mut harness = single_active();
    harness.run(switch(Some("b"), true)).unwrap();
    harness.run_for(20.0);
    assert_eq!((harness.publishing().as_str(), harness.consuming("dc2").as_str()), ("--", "a"));
    harness.run(switch(None, true)).unwrap();
    assert_eq!(harness.publishing(), "aa");

    harness.queues_are_empty = true;
    harness.run(switch(Some("b"), true)).unwrap();
    harness.run_for(8.0);
    assert_eq!(harness.publishing(), "--", "a count can be older than the last publish");
    harness.run_for(1.0);
    assert_eq!(harness.publishing(), "bb");
}

#[test]
fn a_cluster_that_never_drains_is_given_up_and_that_is_recorded() {
    let mut harness = single_active();
    harness.run(maintenance("a", None, true, true)).unwrap();
    harness.run_for(60.0);
    assert_eq!(harness.publishing(), "bb");
    assert!(harness.event_messages(EventKind::Switch)[0].contains("order is not kept"));
}
