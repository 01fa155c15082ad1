//! What the planner tells the leader to read, write and wait for in each phase of a move.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use tandem_core::fleet::{Cluster, MoveCommand, MovePhase};
use tandem_core::health::BrokerState;
use tandem_core::moves::{MoveAction, MoveObservations, PhaseTracker, QueueUse, Usage};
use tandem_core::objects::{Key, Kind};
use tandem_core::state::Command;
use tandem_core::topology::{ClientConnection, Survey};

use crate::apps::*;
use crate::harness::*;

/// A leader that moves the vhost of the route `orders` from clusters a and b to c and d, on mock brokers.
struct MoveHarness {
    harness: Harness,
    tracker: PhaseTracker,
    /// What each cluster holds.
    surveys: BTreeMap<String, Survey>,
    /// The queues and clients of each old cluster.
    usage: Usage,
    lagging_edges: Vec<String>,
    /// The cluster whose reads fail.
    failing_cluster: &'static str,
}

impl MoveHarness {
    fn at(phase: MovePhase) -> Self {
        let mut harness = two_pairs();
        let (route, to) = ("orders".into(), "spare".into());
        let start = MoveCommand::Start { route, from: None, to, force: false, loads: loads(0, 0) };
        harness.run(Command::Move(start)).unwrap();
        let moving = |harness: &Harness| {
            tandem_core::moves::MoveSnapshot::new(&harness.state, &"orders".into()).unwrap().moving
        };
        while moving(&harness).phase != phase {
            harness.advance_move("orders");
        }
        let tracker = PhaseTracker::new(moving(&harness).since, Duration::ZERO);
        let (surveys, usage, lagging_edges) = Default::default();
        Self { harness, tracker, surveys, usage, lagging_edges, failing_cluster: "" }
    }

    fn put(&mut self, cluster: &str, kind: Kind, name: &str, settings: serde_json::Value) {
        let survey = self.surveys.entry(cluster.into()).or_default();
        survey.objects.insert(Key::new(kind, "/", name), settings);
    }

    fn stop(&mut self, cluster: &str) {
        self.harness.observe(cluster, BrokerState::Stopped);
        self.harness.run_for(10.0);
    }

    fn read(&self, cluster: &Cluster) -> Result<Survey, String> {
        match cluster.spec.name.as_str() {
            name if name == self.failing_cluster => Err("no answer".into()),
            name => Ok(self.surveys.get(name).cloned().unwrap_or_default()),
        }
    }

    /// Runs one round, `seconds` into the phase, and returns its actions.
    fn round(&mut self, seconds: u64) -> String {
        let snapshot =
            tandem_core::moves::MoveSnapshot::new(&self.harness.state, &"orders".into()).unwrap();
        let (mut observed, mut actions) = (MoveObservations::default(), Vec::new());
        let key = |cluster: &Cluster| (cluster.spec.name.clone(), "/".to_owned());
        self.tracker.start_round();
        while actions.len() < 20 {
            let action =
                snapshot.next_action(&observed, &mut self.tracker, Duration::from_secs(seconds));
            actions.push(match &action {
                MoveAction::ReadTopology(cluster) => {
                    observed.surveys.insert(key(cluster), self.read(cluster));
                    format!("survey {}", cluster.spec.name)
                }
                MoveAction::ReadUsage(cluster) => {
                    observed
                        .usages
                        .insert(key(cluster), self.read(cluster).map(|_| self.usage.clone()));
                    format!("usage {}", cluster.spec.name)
                }
                MoveAction::ReadPermissions(cluster) => {
                    observed
                        .permissions
                        .insert(key(cluster).0, self.read(cluster).map(|objects| objects.objects));
                    format!("permissions {}", cluster.spec.name)
                }
                MoveAction::ListLaggingEdges => {
                    observed.lagging_edges.insert("orders".into(), self.lagging_edges.clone());
                    "edges".to_owned()
                }
                MoveAction::Prepare(cluster, steps) | MoveAction::Fence(cluster, steps) => {
                    let objects =
                        &mut self.surveys.entry(cluster.spec.name.to_string()).or_default().objects;
                    objects.extend(
                        steps.iter().map(|step| (step.key.clone(), step.settings.clone().unwrap())),
                    );
                    let verb =
                        if matches!(action, MoveAction::Fence(..)) { "fence" } else { "prepare" };
                    format!("{verb} {}", cluster.spec.name)
                }
                MoveAction::Disconnect(cluster) => format!("disconnect {}", cluster.spec.name),
                MoveAction::Wait(what) => format!("wait for {what}"),
                MoveAction::EndPhase((route, since, cause)) => {
                    assert_eq!((route.as_str(), *since), ("orders", self.tracker.since()));
                    cause.as_ref().map_or("end".to_owned(), |cause| format!("abandon: {cause}"))
                }
            });
            if matches!(action, MoveAction::Wait(_) | MoveAction::EndPhase(_)) {
                break;
            }
        }
        actions.join("; ")
    }
}

#[test]
fn checking_only_reads_and_abandons_the_move_on_a_conflict() {
    let mut mover = MoveHarness::at(MovePhase::Checking);
    mover.put("a", Kind::Exchange, "sales", json!({ "type": "topic", "durable": true }));
    assert_eq!(mover.round(0), "survey a; survey c; survey d; end");

    mover.put("c", Kind::Exchange, "sales", json!({ "type": "fanout", "durable": true }));
    let actions = mover.round(1);
    assert!(actions.starts_with("survey a; survey c; abandon: c has another"), "{actions}");
}

#[test]
fn a_move_waits_after_a_failed_or_incomplete_survey() {
    let mut mover = MoveHarness::at(MovePhase::Checking);
    mover.failing_cluster = "c";
    assert_eq!(mover.round(0), "survey a; survey c; wait for c: no answer");
    mover.surveys.entry("a".into()).or_default().may_be_incomplete = true;
    assert_eq!(mover.round(1), "survey a; wait for a to list its queues whole");
}

#[test]
fn preparing_creates_only_what_is_missing() {
    let mut mover = MoveHarness::at(MovePhase::Preparing);
    mover.put("a", Kind::Exchange, "sales", json!({ "type": "topic", "durable": true }));
    assert_eq!(mover.round(0), "survey a; survey c; prepare c; survey d; prepare d; end");
    assert!(mover.surveys["d"].objects.contains_key(&Key::new(Kind::Exchange, "/", "sales")));
    assert_eq!(mover.round(1), "survey a; survey c; survey d; end");

    mover.surveys.remove("d");
    assert_eq!(mover.round(2), "survey a; survey c; survey d; prepare d; end");
}

#[test]
fn a_new_cluster_that_is_down_is_skipped_only_while_its_partner_is_up() {
    let mut mover = MoveHarness::at(MovePhase::Preparing);
    mover.stop("c");
    assert_eq!(mover.round(0), "survey a; survey d; prepare d; end");
    mover.stop("d");
    assert_eq!(mover.round(1), "survey a; wait for c, which is down");
}

#[test]
fn a_lagging_edge_is_waited_for_but_not_for_ever() {
    let mut mover = MoveHarness::at(MovePhase::Attaching);
    assert_eq!(mover.round(0), "edges; end");
    mover.lagging_edges = vec!["proxy-1".into()];
    assert_eq!(mover.round(10), "edges; wait for edges to follow: proxy-1");
    assert_eq!(mover.round(11), "end");
}

#[test]
fn shifting_waits_for_direct_clients_but_not_for_a_cluster_that_is_down() {
    let mut mover = MoveHarness::at(MovePhase::Shifting);
    let client = ClientConnection {
        user: "legacy".into(),
        name: Some(String::new()),
        ..ClientConnection::default()
    };
    mover.usage = Usage { clients: vec![client], has_statistics: true, ..Usage::default() };
    let actions = mover.round(0);
    assert!(
        actions.starts_with("edges; usage a; usage b; wait for these clients to disconnect"),
        "{actions}"
    );

    mover.usage.clients.clear();
    mover.stop("a");
    assert_eq!(mover.round(1), "edges; usage b; end");
}

#[test]
fn clients_are_disconnected_only_once_the_whole_fence_has_stood_for_a_while() {
    const LISTING: &str = "wait for the brokers to list the connections from before the fence";
    let mut mover = MoveHarness::at(MovePhase::Fencing);
    for cluster in ["a", "b"] {
        mover.put(cluster, Kind::Permission, "legacy", json!({ "write": ".*" }));
    }
    mover.failing_cluster = "b";
    assert_eq!(mover.round(0), "permissions a; fence a; permissions b; wait for b: no answer");
    mover.failing_cluster = "";
    assert_eq!(mover.round(20), format!("permissions a; permissions b; fence b; {LISTING}"));
    assert_eq!(mover.round(25), format!("permissions a; permissions b; {LISTING}"));
    // The second round is the retry after a commit that failed.
    for seconds in [26, 27] {
        assert_eq!(
            mover.round(seconds),
            "permissions a; permissions b; disconnect a; disconnect b; end"
        );
    }
}

#[test]
fn draining_fences_new_users_and_needs_every_old_cluster_empty_and_quiet() {
    const READS: &str = "permissions a; permissions b; usage a; usage b";
    let mut mover = MoveHarness::at(MovePhase::Draining);
    mover.put("b", Kind::Permission, "newcomer", json!({ "write": ".*" }));
    mover.usage.queues = vec![QueueUse { name: "q".into(), messages: Some(3), published: 3 }];
    let actions = mover.round(0);
    assert!(
        actions.contains("fence b; usage a; usage b; wait for consumers to take 3"),
        "{actions}"
    );

    mover.usage.queues[0].messages = Some(0);
    assert_eq!(mover.round(30), format!("{READS}; wait for the old queues to stay quiet"));
    assert_eq!(mover.round(41), format!("{READS}; end"));
    mover.stop("b");
    assert_eq!(mover.round(42), "permissions a; wait for b, which is down");
}
