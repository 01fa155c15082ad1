//! Which topics are ordered, and what that means for a drain.

use std::collections::BTreeSet;

use tandem_core::scaling::{Producers, RunningGroup, RunningGroups, ordered_topics, read_offset};

use super::*;

fn inventories() -> Inventories {
    let mut inventories: Inventories =
        ["x", "y"].map(|name| (name.into(), inventory("t u"))).into();
    let readers = [("g".into(), [(0, 0)].into())].into();
    inventories.get_mut("x").unwrap().offsets.insert("t".into(), readers);
    inventories
}

impl Harness {
    fn record_ordered(&mut self, inventories: &Inventories, ordered: &BTreeSet<String>) {
        let registry = &self.state.fleet().clusters()["a"].registry;
        let found = inventories.keys().map(|name| {
            (
                name.clone(),
                DiscoveredBroker { master: Some(format!("a-{name}:1")), ..Default::default() },
            )
        });
        let mut discovery = Discovery { brokers: found.collect(), problem: None };
        discovery.add_inventories(inventories, [registry; 2]);
        discovery.add_ordered_topics(inventories, ordered, true);
        self.scale("a", ScaleStep::RecordDiscovery(discovery)).unwrap();
    }
}

#[test]
fn a_topic_stays_ordered_while_its_orderly_consumer_is_away() {
    let (mut harness, inventories) = (with_discovered_brokers(), inventories());
    let mut survey = |is_orderly: Option<bool>| {
        let topics = BTreeSet::from(["t".into(), "%RETRY%g".into()]);
        let groups: RunningGroups = is_orderly
            .map(|is_orderly| ("g".into(), RunningGroup { topics, is_orderly }))
            .into_iter()
            .collect();
        let registry = &harness.state.fleet().clusters()["a"].registry;
        let ordered = ordered_topics(registry, &inventories, &groups, &["u".into()]);
        harness.record_ordered(&inventories, &ordered);
        harness.registered_broker("y").ordered.concat()
    };
    assert_eq!([None, Some(true), None, Some(false)].map(&mut survey), ["u", "tu", "tu", "u"]);
}

#[test]
fn a_drain_needs_every_producer_behind_a_proxy_and_leaves_the_queues_listed() {
    let (mut harness, mut inventories) = (with_discovered_brokers(), inventories());
    let ordered = BTreeSet::from(["t".to_owned()]);
    harness.record_ordered(&inventories, &ordered);
    let assess = |proxied: &[&str], direct: &[&str], waivers: &[&str]| {
        let owned = |all: &[&str]| Vec::from_iter(all.iter().map(|it| it.to_string()));
        let producers = Producers {
            proxied_topics: owned(proxied).into_iter().collect(),
            direct: owned(direct),
        };
        let reading =
            ClusterReading { ordered: ordered.clone(), producers, ..reading(&inventories) };
        let spec = OperationSpec {
            waivers: owned(waivers).into_iter().collect(),
            ..operation_spec(OperationKind::Drain)
        };
        Assessment::new(&spec, harness.state.fleet().rocketmq_broker("a", "x").unwrap(), &reading)
    };
    assert!(
        assess(&[], &[], &[]).obstacle.unwrap().contains("the order of t cannot be kept: no proxy")
    );
    assert!(assess(&["t"], &["p1"], &[]).obstacle.unwrap().contains("may send to it: p1"));
    assert_eq!(assess(&["t"], &["p1"], &["order:t"]).obstacle, None);
    let drain = ScaleStep::Begin(
        "x".into(),
        operation_spec(OperationKind::Drain),
        assess(&["t"], &[], &[]),
    );
    harness.scale("a", drain).unwrap();

    inventories.get_mut("x").unwrap().settings.write_settings.permission = 4;
    harness.record_ordered(&inventories, &ordered);
    assert_eq!(harness.registered_broker("x").ordered_queues, [("t".into(), 1)].into());
}

#[test]
fn a_queue_is_read_as_far_as_its_slowest_group_that_is_not_waived() {
    let read = |offsets: &[(&str, u64)], waiver: &str| {
        let readers =
            offsets.iter().map(|(group, at)| (group.to_string(), [(0, *at)].into())).collect();
        read_offset(&readers, ("t", 0, &(4..10)), &[waiver.to_owned()].into()).0
    };
    assert_eq!(read(&[("g", 9), ("h", 6), ("i@broadcast", 5)], ""), 6);
    assert_eq!(read(&[("g", 9), ("h", 6)], "group:h"), 9);
    assert_eq!(read(&[("g", 0)], ""), 4, "what has expired cannot be read");
    assert_eq!([read(&[], ""), read(&[], "topic:t")], [4, 10]);
}

#[test]
fn groups_that_a_switch_would_wait_for_in_vain_are_named() {
    let mut broker = inventory("t u");
    let readers = ["live", "old", "all@broadcast"].map(|it| (it.to_owned(), Default::default()));
    broker.offsets.insert("t".into(), readers.into());
    let running = [("live".to_owned(), RunningGroup::default())].into();
    let (inventories, ordered) = ([("x".into(), broker)].into(), ["t".into(), "u".into()].into());
    assert_eq!(
        tandem_core::scaling::obstacles_to_order(&inventories, &ordered, &running),
        ["t (all is a broadcast group)", "t (old has no consumer)", "u (no group reads it)"]
    );
}
