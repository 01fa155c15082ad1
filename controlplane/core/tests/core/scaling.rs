//! RocketMQ: finding brokers, judging them, and the operations on them.

use std::time::Duration;

use tandem_core::command::{Command, Outcome, Refusal};
use tandem_core::event::EventKind;
use tandem_core::fleet::{ClusterKind, ClusterSpec, FleetSpec, Mode, Sync, check_fleet};
use tandem_core::readiness::FindingKind;
use tandem_core::scaling::*;
use tandem_core::verdict::{BrokerState, Health};

use crate::world::*;

fn rocketmq() -> FleetSpec {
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
    inventory.settings.gates.permission = 6;
    inventory
}

fn wish(goal: Goal) -> Wish {
    Wish {
        goal,
        successor: None,
        topics: vec![],
        waivers: Default::default(),
        discard_after: None,
        force: false,
    }
}

impl World {
    fn scale(&mut self, cluster: &str, step: ScaleStep) -> Result<Outcome, Refusal> {
        self.run(Command::Scale(Box::new(ScaleOrder { cluster: cluster.into(), step })))
    }

    fn find(&mut self, cluster: &str, brokers: &str) {
        let found = brokers.split(' ').map(|name| {
            (
                name.into(),
                Found {
                    master: Some(format!("{cluster}-{name}:1")),
                    slaves: vec![],
                    is_open: Some(true),
                    ordered: vec![],
                },
            )
        });
        self.scale(cluster, ScaleStep::Census(Census { found: found.collect(), trouble: None }))
            .unwrap();
        self.tick();
    }

    fn member(&self, broker: &str) -> &Member {
        self.state.member("a", broker).unwrap().1
    }

    fn drain_of(&self, broker: &str, all: &Inventories) -> ScaleStep {
        let wish = wish(Goal::Drain);
        ScaleStep::Begin(
            broker.into(),
            wish.clone(),
            Assessment::new(&wish, self.state.member("a", broker).unwrap(), all),
        )
    }

    fn reach(&mut self, broker: &str, to: Stage) {
        let (since, marks) =
            (self.member(broker).since, Holdings { log: 0..9, ..Default::default() }.log_mark());
        self.scale(
            "a",
            ScaleStep::Advance { broker: broker.into(), since, to, marks, given_up: vec![] },
        )
        .unwrap();
    }
}

fn world() -> World {
    let mut world = World::with(rocketmq());
    assert_eq!(world.health("a", "dc1"), Health::Unknown);
    world.find("a", "x y z");
    world.find("b", "p");
    world
}

#[test]
fn a_cluster_is_left_only_when_no_broker_takes_writes() {
    let mut world = world();
    world.see("x", BrokerState::Blocked);
    world.see("y", BrokerState::Silent);
    world.tick();
    assert_eq!((world.health("a", "dc1"), world.publishing().as_str()), (Health::Degraded, "ab"));
    let heading = world.heading("dc1");
    assert_eq!(heading.publish.as_ref().unwrap().brokers, ["z".into()]);
    assert_eq!(heading.consume[0].brokers, ["x".into(), "z".into()]);
    world.see("z", BrokerState::Stopped);
    world.tick();
    assert_eq!((world.health("a", "dc1"), world.publishing().as_str()), (Health::Blocked, "bb"));
}

#[test]
fn an_alias_never_passes_to_another_broker() {
    let mut world = world();
    world.find("b", "p x");
    world.find("a", "p");
    let mut swapped = rocketmq();
    swapped.pairs[0].clusters.reverse();
    world.apply(swapped).unwrap();
    let alias =
        |cluster, broker| world.state.member(cluster, broker).unwrap().1.alias.clone().unwrap();
    assert_eq!(
        [alias("a", "x"), alias("b", "x"), alias("a", "p"), alias("b", "p")],
        ["x", "x@b", "p@a", "p"]
    );
}

#[test]
fn a_cluster_that_replaces_another_does_not_get_its_aliases() {
    let (mut world, mut fleet) = (world(), rocketmq());
    (fleet.clusters[1].name, fleet.pairs[0].clusters[1]) = ("c".into(), "c".into());
    fleet.passwords =
        ["a", "c"].map(|name| (name.into(), tandem_core::fleet::Sealed(vec![1]))).into();
    world.apply(fleet).unwrap();
    world.find("c", "p");
    assert_eq!(world.state.member("c", "p").unwrap().1.alias.as_deref(), Some("p@c"));
}

#[test]
fn a_copy_that_reached_one_broker_goes_on_to_the_others() {
    let (mut world, mut fleet) = (world(), rocketmq());
    fleet.pairs[0].sync = Sync::Full;
    world.apply(fleet).unwrap();
    let mut pass = |on_x: &str| {
        let sides = [
            [("x".into(), inventory(on_x)), ("y".into(), inventory(""))].into(),
            [("p".into(), inventory("t"))].into(),
        ];
        let plan = world
            .state
            .brief(&"main".into(), Default::default(), "dc1".into())
            .unwrap()
            .plan_twins(&sides);
        plan.known
            .iter()
            .for_each(|order| _ = world.run(Command::Scale(Box::new(order.clone()))).unwrap());
        plan.steps.iter().map(|(_, broker, _)| broker.to_string()).collect::<String>()
    };
    assert_eq!([pass(""), pass("t")], ["xy", "y"]);
}

#[test]
fn two_drains_cannot_count_on_each_other() {
    let mut world = world();
    let all = [("x", "t u"), ("y", "t u"), ("z", "t")]
        .map(|(name, topics)| (name.into(), inventory(topics)))
        .into();
    let [first, second] = ["x", "y"].map(|broker| world.drain_of(broker, &all));
    world.scale("a", first).unwrap();
    assert_eq!(world.member("x").task.as_ref().unwrap().successor, Some("y".into()));
    assert!(
        world.scale("a", second).unwrap_err().to_string().contains("last writable broker of u;")
    );
}

#[test]
fn a_retired_name_maps_to_a_live_broker_and_is_not_used_again() {
    let mut world = world();
    let all = ["x", "y", "z"].map(|name| (name.into(), inventory("t"))).into();
    world.scale("a", world.drain_of("x", &all)).unwrap();
    world.reach("x", Stage::Drained);
    let retire = |log_end| ScaleStep::Retire { broker: "x".into(), log_end, discard: false };
    assert!(
        world.scale("a", retire(Some(10))).unwrap_err().to_string().contains("has been written to")
    );
    world.scale("a", retire(Some(9))).unwrap();
    world.scale("a", world.drain_of("y", &all)).unwrap();
    assert_eq!(world.member("x").task.as_ref().unwrap().successor, Some("z".into()));

    let list =
        [("x".into(), Found { master: Some("elsewhere:1".into()), ..Default::default() })].into();
    let census = Census::new(&[Ok(list)], &world.state.clusters["a"].roll);
    assert!(census.found.is_empty() && census.trouble.unwrap().contains("retired name x"));
}

#[test]
fn a_cancelled_drain_restores_the_gates_and_outruns_the_leader() {
    let mut world = world();
    let mut all: Inventories = ["x", "y"].map(|name| (name.into(), inventory("t"))).into();
    let odd = Gates { permission: 7, accepts_from: 12 };
    all.get_mut("x").unwrap().settings.gates = odd;
    world.scale("a", world.drain_of("x", &all)).unwrap();
    assert_eq!(world.member("x").gates(), Some(Gates { permission: 5, accepts_from: 12 }));
    let late = ScaleStep::Advance {
        broker: "x".into(),
        since: world.member("x").since,
        to: Stage::Draining,
        marks: Default::default(),
        given_up: vec![],
    };
    world.scale("a", ScaleStep::Cancel("x".into(), false)).unwrap();
    world.scale("a", late).unwrap();
    assert_eq!(world.member("x").gates(), Some(odd));

    // What was read while it was still closed must not be taken as its former settings.
    let stale = world.drain_of("x", &all);
    world.reach("x", Stage::Serving);
    assert!(world.scale("a", stale).unwrap_err().to_string().contains("just changed"));
}

fn holdings(rows: &[(&str, u64)]) -> Holdings {
    let mut holdings = Holdings {
        log: 0..1,
        queues: [("t".into(), [(0, 4..10)].into())].into(),
        ..Default::default()
    };
    let rows = rows.iter().map(|(group, offset)| (group.to_string(), [(0, *offset)].into()));
    holdings.inventory.offsets.insert("t".into(), rows.collect());
    holdings
}

#[test]
fn what_is_left_includes_groups_without_a_row_and_messages_that_have_expired() {
    let told = |own: Holdings, other: Holdings| -> Vec<String> {
        own.remains(&[&other.inventory])
            .iter()
            .map(|one| format!("{} {}", one.count, one.waiver.clone().unwrap()))
            .collect()
    };
    assert_eq!(told(holdings(&[("g", 10)]), holdings(&[("g", 0)])), [""; 0]);
    assert_eq!(told(holdings(&[("g", 10)]), holdings(&[("h", 99)])), ["6 group:h"]);
    assert_eq!(told(holdings(&[("g", 1)]), holdings(&[])), ["9 group:g"]);
    assert_eq!(told(holdings(&[("g@broadcast", 10)]), holdings(&[])), ["0 broadcast:g"]);
    assert_eq!(told(holdings(&[]), holdings(&[])), ["6 topic:t"]);
}

#[test]
fn a_broker_is_empty_after_two_clean_readings_with_no_write_between() {
    let (mut pace, second) = (Pace::default(), Duration::from_secs);
    let mut read = |at, offset, log_end| {
        let holdings = Holdings { log: 0..log_end, ..holdings(&[("g", offset)]) };
        let mut awaited = holdings.remains(&[]);
        (pace.read(&holdings, &mut awaited, second(at)), pace.estimate(&holdings, &awaited))
    };
    assert_eq!(read(0, 4, 1), (false, None));
    assert_eq!(read(2, 6, 1), (false, Some(second(4))));
    assert_eq!(read(20, 6, 1), (false, None));
    assert_eq!([read(21, 10, 1).0, read(22, 10, 2).0, read(23, 10, 2).0], [false, false, true]);
}

#[test]
fn a_plan_goes_by_the_backlog_and_its_rate() {
    let world = world();
    let all = ["x", "y"].map(|name| (name.into(), inventory("t"))).into();
    let found = Assessment::new(&wish(Goal::Drain), world.state.member("a", "x").unwrap(), &all);
    let advice = |read: u64, end: u64| {
        let (mut pace, mut now) = (Pace::default(), holdings(&[("g", 4 + read)]));
        now.queues.insert("t".into(), [(0, 4..end)].into());
        pace.read(&holdings(&[("g", 4)]), &mut [], Duration::ZERO);
        pace.read(&now, &mut [], Duration::from_secs(1));
        Comparison::new(&world.state.clusters["a"], &found, (&now, &now.remains(&[]), &pace), 1)
            .advice
            .unwrap()
    };
    assert_eq!(
        [advice(1, 100), advice(1, 1_000_000), advice(0, 100)],
        [Goal::Drain, Goal::Relocate, Goal::Relocate]
    );
}

#[test]
fn what_was_deleted_from_one_side_is_not_copied_back() {
    let mut world = world();
    let mut fleet = rocketmq();
    fleet.pairs[0].sync = Sync::Full;
    world.apply(fleet).unwrap();
    let mut pass = |on_b: &str| {
        let sides = [
            ["x", "y", "z"].map(|name| (name.into(), inventory("t u"))).into(),
            [("p".into(), inventory(on_b))].into(),
        ];
        let plan = world
            .state
            .brief(&"main".into(), Default::default(), "dc1".into())
            .unwrap()
            .plan_twins(&sides);
        plan.known
            .iter()
            .for_each(|order| _ = world.run(Command::Scale(Box::new(order.clone()))).unwrap());
        let steps: Vec<String> =
            plan.steps.iter().flat_map(|(.., steps)| steps).map(ToString::to_string).collect();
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
fn a_file_does_not_mix_the_kinds() {
    let refusal = |change: fn(&mut FleetSpec)| {
        let mut fleet = rocketmq();
        change(&mut fleet);
        check_fleet(&fleet).and_then(|()| World::empty().apply(fleet)).unwrap_err().to_string()
    };
    assert!(
        refusal(|fleet| fleet.clusters[0].name_servers = vec!["a:1;b:1".into()])
            .contains("must be one HOST:PORT")
    );
    assert!(
        refusal(|fleet| fleet.clusters[0].auto_balance = true).contains("auto_balance: is not for")
    );
    assert!(refusal(|fleet| fleet.clusters[1] = cluster("b", "dc2", 1)).contains("of one kind"));
    assert!(refusal(|fleet| fleet.routes[0].vhost = "shop".into()).contains("no vhosts"));
    assert!(
        World::new().apply(rocketmq()).unwrap_err().to_string().contains("kind: cannot be changed")
    );
}

#[test]
fn a_broker_without_topics_is_new_unless_they_are_being_copied_to_it() {
    let mut world = World::with(rocketmq());
    world.find("b", "one two");
    let calm = Roll::clone(&world.state.clusters["b"].roll);
    let copying = Roll { known: ["copying topic orders".into()].into(), ..calm.clone() };
    let inventories = [("one".into(), inventory("orders")), ("two".into(), inventory(""))].into();
    for (rolls, is_open) in
        [([&calm, &calm], false), ([&calm, &copying], true), ([&copying; 2], true)]
    {
        let found = [("two".into(), Found::default())].into();
        let mut census = Census { found, trouble: None };
        census.weigh(&inventories, rolls);
        assert_eq!(census.found["two"].is_open, Some(is_open));
    }
}

fn single_active() -> World {
    let mut fleet = rocketmq();
    fleet.pairs[0].mode = Mode::SingleActive;
    let mut world = World::with(fleet);
    world.find("a", "x");
    world.find("b", "p");
    world
}

#[test]
fn a_planned_switch_lets_the_old_cluster_drain_and_can_be_taken_back() {
    let mut world = single_active();
    world.run(switch(Some("b"), true)).unwrap();
    world.pass(20.0);
    assert_eq!((world.publishing().as_str(), world.consuming("dc2").as_str()), ("--", "a"));
    world.run(switch(None, true)).unwrap();
    assert_eq!(world.publishing(), "aa");

    world.empty = true;
    world.run(switch(Some("b"), true)).unwrap();
    world.pass(8.0);
    assert_eq!(world.publishing(), "--", "a count can be older than the last publish");
    world.pass(1.0);
    assert_eq!(world.publishing(), "bb");
}

#[test]
fn a_cluster_that_never_drains_is_given_up_and_that_is_recorded() {
    let mut world = single_active();
    world.run(maintenance("a", None, true, true)).unwrap();
    world.pass(60.0);
    assert_eq!(world.publishing(), "bb");
    assert!(world.messages(EventKind::Switch)[0].contains("order is not kept"));
}
