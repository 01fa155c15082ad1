//! Access requests, the placement of topics, keys, and the broker users that are created for keys.

use std::time::Duration;

use tandem_core::apps::{AccessSpec, AppCommand, Approval, IssueKey, KeyId, LimitChange};
use tandem_core::base::Refusal;
use tandem_core::fleet::{MoveCommand, PairLoad, PairLoads, SuggestedMove};
use tandem_core::objects::{Key, Kind, Objects};
use tandem_core::planning::LoginPlanner;
use tandem_core::spec::Sync;
use tandem_core::state::{Command, Outcome};

use crate::harness::*;

/// Returns a control plane with the application "shop" and two pairs. "main" can carry 1,000 messages a
/// second and "spare" 500, because a pair's capacity is that of its smaller cluster.
pub(crate) fn two_pairs() -> Harness {
    let mut fleet = fleet();
    fleet.clusters.extend([cluster("c", "dc1", 3), cluster("d", "dc2", 3)]);
    for (cluster, rate) in fleet.clusters.iter_mut().zip([1_000, 9_000, 9_000, 500]) {
        cluster.capacity.messages_per_second = Some(rate);
        fleet.passwords.insert(cluster.name.clone(), tandem_core::spec::Sealed(vec![1]));
    }
    fleet.pairs[0].sync = Sync::Full;
    fleet.pairs.push(tandem_core::spec::PairSpec {
        name: "spare".into(),
        clusters: vec!["c".into(), "d".into()],
        ..fleet.pairs[0].clone()
    });
    let mut harness = Harness::with(fleet);
    harness.run_app_command(AppCommand::Create("shop".into(), "ann".into())).unwrap();
    harness
}

pub(crate) fn loads(main: u64, spare: u64) -> PairLoads {
    [("main", main), ("spare", spare)]
        .map(|(pair, rate)| (pair.into(), PairLoad { rate, ..Default::default() }))
        .into()
}

pub(crate) fn access_spec(topic: &str, rate: u64) -> AccessSpec {
    AccessSpec {
        topic: topic.into(),
        pair: None,
        vhost: None,
        exchange_type: None,
        queues: vec![format!("{topic}.q")],
        bindings: vec![],
        producers: vec!["shop".into()],
        consumers: vec!["shop".into()],
        rate,
        adopt: false,
    }
}

impl Harness {
    pub(crate) fn run_app_command(&mut self, command: AppCommand) -> Result<Outcome, Refusal> {
        self.run(Command::Apps(command))
    }

    /// Requests access, and returns an approval that has not been committed yet.
    fn request_access(&mut self, spec: AccessSpec, loads: PairLoads) -> Result<Approval, Refusal> {
        self.run_app_command(AppCommand::RequestAccess(spec.clone()))?;
        let (pair, placement) = spec.place(self.state.fleet(), &loads)?;
        Ok(Approval {
            id: self.state.apps().last_request_id(),
            pair: Some(pair),
            placement,
            loads,
            adoption: None,
        })
    }

    /// Ends the phase that the route's move is in.
    pub(crate) fn advance_move(&mut self, route: &str) {
        let since = self.state.fleet().moves()[route].since;
        self.run(Command::Move(MoveCommand::Advance(vec![(route.into(), since, None)]))).unwrap();
    }

    /// Requests and approves access, finishes the move that this starts, and returns the topic's pair.
    pub(crate) fn grant_access(
        &mut self,
        spec: AccessSpec,
        loads: PairLoads,
    ) -> Result<String, Refusal> {
        let approval = self.request_access(spec.clone(), loads)?;
        self.run_app_command(AppCommand::Approve(approval.clone()))?;
        while self.state.fleet().moves().contains_key(&spec.topic) {
            self.advance_move(spec.topic.as_str());
        }
        Ok(approval.pair.unwrap().to_string())
    }

    pub(crate) fn issue_key(
        &mut self,
        topic: &str,
        secret: u8,
        overlap: Option<u64>,
    ) -> Result<Outcome, Refusal> {
        let (id, overlap) = (KeyId([topic.as_bytes()[0]; 12]), overlap.map(Duration::from_secs));
        self.run_app_command(AppCommand::IssueKey(IssueKey {
            lifetime: None,
            application: "shop".into(),
            topic: topic.into(),
            id,
            hash: [secret; 36],
            overlap,
        }))
    }

    /// Plans the users and permissions for a cluster that holds `objects`, applies the plan to them, and
    /// returns its steps.
    pub(crate) fn reconcile_logins(&self, pair: &str, objects: &mut Objects) -> Vec<String> {
        let steps = LoginPlanner::new(&self.state).plan(&pair.into(), &"a".into(), objects).steps;
        for step in &steps {
            match &step.settings {
                Some(settings) => _ = objects.insert(step.key.clone(), settings.clone()),
                None => objects.retain(|key, _| {
                    *key != step.key && (step.key.kind != Kind::User || key.name != step.key.name)
                }),
            }
        }
        steps
            .iter()
            .map(|step| {
                format!(
                    "{} {}",
                    if step.settings.is_some() { "put" } else { "delete" },
                    step.key.kind
                )
            })
            .collect()
    }
}

/// Returns every permission's pattern for `access`, which is "read" or "write".
pub(crate) fn permission_patterns(objects: &Objects, access: &str) -> String {
    let permissions = objects.iter().filter(|(key, _)| key.kind == Kind::Permission);
    permissions
        .map(|(_, patterns)| patterns[access].as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_topic_is_placed_where_one_cluster_has_room_after_granted_rates_and_measured_load() {
    let mut harness = two_pairs();
    assert_eq!(harness.grant_access(access_spec("first", 100), loads(800, 0)).unwrap(), "spare");
    assert_eq!(harness.grant_access(access_spec("second", 600), loads(0, 0)).unwrap(), "main");
    let refusal =
        harness.grant_access(access_spec("third", 401), loads(0, 0)).unwrap_err().to_string();
    assert!(refusal.contains("600 of its 1000") && refusal.contains("100 of its 500"), "{refusal}");
    assert!(
        harness
            .grant_access(access_spec("fourth", 1), PairLoads::new())
            .unwrap_err()
            .to_string()
            .contains("cannot be read")
    );
}

#[test]
fn two_approvals_cannot_both_use_the_remaining_capacity() {
    let mut harness = two_pairs();
    let [one, other] = ["one", "other"]
        .map(|topic| harness.request_access(access_spec(topic, 600), loads(0, 0)).unwrap());
    harness.run_app_command(AppCommand::Approve(one)).unwrap();
    assert!(
        harness
            .run_app_command(AppCommand::Approve(other))
            .unwrap_err()
            .to_string()
            .contains("no room")
    );
}

#[test]
fn a_busy_pair_gets_a_suggestion_to_move_a_topic_that_fits_elsewhere() {
    let mut harness = two_pairs();
    for (topic, rate) in [("large", 600), ("small", 250)] {
        harness
            .grant_access(
                AccessSpec { pair: Some("main".into()), ..access_spec(topic, rate) },
                loads(0, 0),
            )
            .unwrap();
    }
    let expected =
        SuggestedMove { route: "small".into(), from: "main".into(), to: "spare".into(), rate: 250 };
    assert_eq!(harness.state.fleet().suggest_moves(&loads(0, 0), &Default::default()), [expected]);
    assert_eq!(harness.state.fleet().suggest_moves(&loads(0, 200), &Default::default()), []);
}

#[test]
fn a_name_belongs_to_one_topic_whatever_its_kind() {
    let mut harness = two_pairs();
    harness.grant_access(access_spec("pay", 1), loads(0, 0)).unwrap();
    for (topic, queue) in [("mine", "pay"), ("mine", "pay.q"), ("pay.q", "mine")] {
        let refusal = harness.run_app_command(AppCommand::RequestAccess(AccessSpec {
            queues: vec![queue.into()],
            ..access_spec(topic, 1)
        }));
        assert!(
            refusal.unwrap_err().to_string().contains("belongs to topic pay"),
            "{topic} and {queue}"
        );
    }
    let mut survey = tandem_core::topology::Survey::default();
    survey.objects.insert(Key::new(Kind::Exchange, "/", "mine.q"), Default::default());
    let (_, new, members) =
        harness.state.apps().additions(harness.state.fleet(), &access_spec("mine", 1)).unwrap();
    assert!(
        access_spec("mine", 1).check_against_cluster(&"a".into(), &survey, &new, &members).is_err()
    );
}

#[test]
fn an_old_secret_lasts_for_its_overlap() {
    let (mut harness, mut objects) = (two_pairs(), Objects::new());
    harness.grant_access(access_spec("sales", 1), loads(0, 0)).unwrap();
    assert!(harness.issue_key("sales", 1, Some(60)).is_err());
    harness.issue_key("sales", 1, None).unwrap();
    harness.issue_key("sales", 2, Some(60)).unwrap();
    assert_eq!(
        harness.reconcile_logins("main", &mut objects),
        ["put user", "put user", "put permission", "put permission"]
    );
    let overdue = |harness: &Harness| {
        harness.state.apps().keys_with_expired_secrets(harness.proposal(freeze(true)).at)
    };
    harness.now += Duration::from_secs(59);
    assert_eq!(overdue(&harness), []);
    harness.now += Duration::from_secs(1);
    harness.run_app_command(AppCommand::ExpireSecrets(overdue(&harness))).unwrap();
    assert_eq!(harness.reconcile_logins("main", &mut objects), ["delete user"]);

    let key = harness.state.apps().keys().values().next().unwrap().clone();
    harness
        .run_app_command(AppCommand::MarkLoginsSynced("a".into(), harness.state.revision()))
        .unwrap();
    assert_eq!(harness.state.apps().pending_clusters(harness.state.fleet(), &key), ["b".into()]);
}

#[test]
fn a_withdrawal_ends_the_connections_of_other_keys_and_a_stop_does_not() {
    let (mut harness, mut objects) = (two_pairs(), Objects::new());
    let foreign = (Key::new(Kind::User, "", "legacy"), serde_json::Value::Null);
    objects.extend([foreign.clone()]);
    for topic in ["a.b", "sales"] {
        harness
            .grant_access(
                AccessSpec { pair: Some("main".into()), ..access_spec(topic, 1) },
                loads(0, 0),
            )
            .unwrap();
    }
    harness.issue_key("sales", 1, None).unwrap();
    harness.reconcile_logins("main", &mut objects);
    assert_eq!(permission_patterns(&objects, "write"), r"^a\.b\z|^sales\z");

    harness
        .run_app_command(AppCommand::SetLimit(
            "shop".into(),
            Some("sales".into()),
            LimitChange::Stop(true),
        ))
        .unwrap();
    assert_eq!(harness.reconcile_logins("main", &mut objects), ["put permission"]);
    harness.run_app_command(AppCommand::Withdraw("shop".into(), "a.b".into())).unwrap();
    assert_eq!(
        harness.reconcile_logins("main", &mut objects),
        ["delete user", "put user", "put permission"]
    );
    assert_eq!(
        [permission_patterns(&objects, "write"), permission_patterns(&objects, "read")],
        ["^$", r"^sales\.q\z"]
    );
    assert!(
        harness.reconcile_logins("main", &mut objects).is_empty()
            && objects.contains_key(&foreign.0)
    );
}

#[test]
fn a_new_leader_knows_who_is_stopped_after_the_permissions_were_written() {
    let (mut harness, mut objects) = (two_pairs(), Objects::new());
    let access = AccessSpec { pair: Some("main".into()), ..access_spec("sales", 1) };
    harness.grant_access(access, loads(0, 0)).unwrap();
    harness.issue_key("sales", 1, None).unwrap();
    harness.reconcile_logins("main", &mut objects);
    assert!(LoginPlanner::new(&harness.state).all_stopped_users(&"main".into()).is_empty());

    let stop = AppCommand::SetLimit("shop".into(), Some("sales".into()), LimitChange::Stop(true));
    harness.run_app_command(stop).unwrap();
    let (planner, pair, cluster) = (LoginPlanner::new(&harness.state), "main".into(), "a".into());
    let stopped = planner.plan(&pair, &cluster, &objects).stopped_users;
    assert_eq!(stopped.len(), 1);
    harness.reconcile_logins("main", &mut objects);
    assert!(planner.plan(&pair, &cluster, &objects).stopped_users.is_empty());
    assert_eq!(planner.all_stopped_users(&pair), stopped);
    assert!(planner.all_stopped_users(&"other".into()).is_empty());
}

#[test]
fn a_repeated_callback_is_refused() {
    let mut harness = two_pairs();
    harness.run_app_command(AppCommand::RecordCallback("one".into())).unwrap();
    assert!(matches!(
        harness.run_app_command(AppCommand::RecordCallback("one".into())),
        Err(Refusal::Exists(_))
    ));
}

#[test]
fn no_restore_brings_back_a_secret_that_has_ended_or_lengthens_an_overlap() {
    use tandem_core::base::Epoch;
    use tandem_core::state::Restore;

    let mut harness = two_pairs();
    for (topic, secret) in [("gone", 1), ("rotated", 2), ("overlapping", 3), ("kept", 4)] {
        let approval = harness.request_access(access_spec(topic, 1), loads(0, 0)).unwrap();
        harness.run_app_command(AppCommand::Approve(approval)).unwrap();
        harness.issue_key(topic, secret, None).unwrap();
    }
    let backup = harness.state.clone();
    harness.run_app_command(AppCommand::RevokeKey("shop".into(), "gone".into())).unwrap();
    harness.issue_key("rotated", 5, Some(0)).unwrap();
    harness.issue_key("overlapping", 6, Some(60)).unwrap();
    for number in [20, 21] {
        let epoch = Epoch { number, id: number.to_string() };
        let restore = Restore { epoch, state: backup.clone(), history: vec![] };
        harness.run(Command::Restore(Box::new(restore))).unwrap();
        let secrets = harness.state.apps().keys().values().flat_map(|key| &key.secrets);
        let secrets = Vec::from_iter(secrets.map(|it| (it.hash[0], it.expires_at.is_some())));
        assert_eq!(secrets, [(4, false), (3, true)]);
    }
    let (_, credentials) = Harness::new().state.without_revoked(backup.clone());
    assert_eq!(credentials.brought_back[0], "key of shop for gone, secret 1");
}
