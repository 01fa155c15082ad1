//! The move of a cluster's backlog.

use serde_json::json;
use tandem_core::fleet::{BacklogProgress, BacklogStep};
use tandem_core::health::BrokerState::Stopped;
use tandem_core::spec::Federation;
use tandem_core::state::Command;
use tandem_core::topology::BacklogPlan;

use crate::fake_brokers::*;
use crate::harness::*;

fn step(harness: &mut Harness, cluster: &str, step: BacklogStep) -> Result<(), String> {
    harness.run(Command::Backlog(cluster.into(), step)).map(drop).map_err(|it| it.to_string())
}

#[test]
fn a_move_counts_its_messages_and_an_old_leader_cannot_end_a_newer_one() {
    let harness = &mut Harness::with(synced_fleet(|_| {}));
    let latest =
        |harness: &Harness| harness.state.fleet().clusters()["a"].backlog_move.clone().unwrap();
    step(harness, "a", BacklogStep::Start).unwrap();
    let done = BacklogStep::Progress(BacklogProgress {
        since: latest(harness).since,
        moved: 7,
        is_done: true,
        ..Default::default()
    });
    assert!(step(harness, "b", BacklogStep::Start).unwrap_err().ends_with("cancel that first"));
    step(harness, "a", BacklogStep::Cancel).unwrap();
    step(harness, "a", done.clone()).unwrap();
    assert_eq!((latest(harness).moved, latest(harness).is_done), (7, false));
    step(harness, "a", BacklogStep::Start).unwrap();
    step(harness, "a", done).unwrap();
    assert!(latest(harness).is_running() && latest(harness).moved == 0);
}

#[test]
fn a_move_is_refused_from_a_dead_cluster_and_where_it_would_repeat_messages() {
    let harness = &mut Harness::with(synced_fleet(|pair| pair.federation = Federation::Exchange));
    assert!(step(harness, "a", BacklogStep::Start).unwrap_err().contains("its own copy"));
    let harness = &mut Harness::with(synced_fleet(|_| {}));
    harness.observe("a", Stopped);
    assert!(step(harness, "a", BacklogStep::Start).unwrap_err().contains("a is down"));
}

#[test]
fn a_queue_waits_while_its_copy_could_drop_a_message() {
    let brokers = &mut FakeBrokers::new();
    brokers.declare("full", "classic", json!({ "x-max-length": 3 }));
    brokers.declare("sized", "classic", json!({ "x-max-length-bytes": 900 }));
    brokers.declare("log", "stream", json!({}));
    ["q", "down", "tandem.link.overflow"]
        .iter()
        .for_each(|name| brokers.declare(name, "classic", json!({})));
    brokers.sides[0].objects.extend([policy("short", 0, json!({ "max-length": 10 }))]);
    brokers.converge();
    brokers.declare("new", "classic", json!({}));
    let [source, target] = brokers.sides.clone().map(|survey| {
        let queues = survey.all(tandem_core::objects::Kind::Queue);
        let counts =
            queues.map(|(key, _)| (key.clone(), (key.name != "down").then_some(3))).collect();
        (survey, counts)
    });
    let plan = BacklogPlan::new(&source, &target);
    assert_eq!(
        Vec::from_iter(plan.queues.iter().map(|it| (&*it.queue.name, it.room(3, 0)))),
        [("q", 7)]
    );
    let causes = Vec::from_iter(plan.waiting.iter().map(|it| it.split('"').nth(1).unwrap()));
    assert_eq!((causes, plan.left.len()), (vec!["down", "full", "new", "sized"], 1));
}
