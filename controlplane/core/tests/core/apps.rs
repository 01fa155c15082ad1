//! Requests, placement, keys, and the users that brokers get for them.

use std::time::Duration;

use tandem_core::apps::*;
use tandem_core::command::{Command, Outcome, Refusal};
use tandem_core::fleet::Sync;
use tandem_core::moves::MoveOrder;
use tandem_core::topology::{Key, Kind, Objects};

use crate::world::*;

/// main can carry 1,000 messages a second and spare 500, since that is their smaller clusters'.
pub(crate) fn company() -> World {
    let mut fleet = fleet();
    fleet.clusters.extend([cluster("c", "dc1", 3), cluster("d", "dc2", 3)]);
    for (cluster, rate) in fleet.clusters.iter_mut().zip([1_000, 9_000, 9_000, 500]) {
        cluster.capacity.messages_per_second = Some(rate);
        fleet.passwords.insert(cluster.name.clone(), tandem_core::fleet::Sealed(vec![1]));
    }
    fleet.pairs[0].sync = Sync::Full;
    fleet.pairs.push(tandem_core::fleet::PairSpec {
        name: "spare".into(),
        clusters: vec!["c".into(), "d".into()],
        ..fleet.pairs[0].clone()
    });
    let mut world = World::with(fleet);
    world.order(AppOrder::Create("shop".into(), "ann".into())).unwrap();
    world
}

pub(crate) fn loads(main: u64, spare: u64) -> Loads {
    [("main", main), ("spare", spare)]
        .map(|(pair, rate)| (pair.into(), Measured { rate, ..Default::default() }))
        .into()
}

pub(crate) fn wish(topic: &str, rate: u64) -> Wish {
    Wish {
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

impl World {
    pub(crate) fn order(&mut self, order: AppOrder) -> Result<Outcome, Refusal> {
        self.run(Command::Apps(order))
    }

    fn ask(&mut self, wish: Wish, loads: Loads) -> Result<Approval, Refusal> {
        self.order(AppOrder::Ask(wish.clone()))?;
        let (pair, placement) = self.state.place(&wish, &loads)?;
        Ok(Approval {
            id: self.state.apps.last_request,
            pair: Some(pair),
            placement,
            loads,
            adoption: None,
        })
    }

    /// Ends the phase that the route's move is in.
    pub(crate) fn advance(&mut self, route: &str) {
        let since = self.state.moves[route].since;
        self.run(Command::Move(MoveOrder::Advance(vec![(route.into(), since, None)]))).unwrap();
    }

    /// Gives the pair.
    pub(crate) fn grant(&mut self, wish: Wish, loads: Loads) -> Result<String, Refusal> {
        let approval = self.ask(wish.clone(), loads)?;
        self.order(AppOrder::Approve(approval.clone()))?;
        while self.state.moves.contains_key(&wish.topic) {
            self.advance(wish.topic.as_str());
        }
        Ok(approval.pair.unwrap().to_string())
    }

    pub(crate) fn issue(
        &mut self,
        topic: &str,
        secret: u8,
        overlap: Option<u64>,
    ) -> Result<Outcome, Refusal> {
        let (id, overlap) = (KeyId([topic.as_bytes()[0]; 12]), overlap.map(Duration::from_secs));
        self.order(AppOrder::Issue(Issue {
            application: "shop".into(),
            topic: topic.into(),
            id,
            hash: [secret; 36],
            overlap,
        }))
    }

    /// Carries out the plan for a cluster that holds `held`, and gives its steps.
    pub(crate) fn settle(&self, pair: &str, held: &mut Objects) -> Vec<String> {
        let steps = self.state.login_plan(&pair.into(), &"a".into(), held).steps;
        for step in &steps {
            match &step.settings {
                Some(settings) => _ = held.insert(step.key.clone(), settings.clone()),
                None => held.retain(|key, _| {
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

pub(crate) fn rights(held: &Objects, right: &str) -> String {
    let permissions = held.iter().filter(|(key, _)| key.kind == Kind::Permission);
    permissions.map(|(_, rights)| rights[right].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_topic_goes_where_one_site_has_room_beside_promises_and_load() {
    let mut world = company();
    assert_eq!(world.grant(wish("first", 100), loads(800, 0)).unwrap(), "spare");
    assert_eq!(world.grant(wish("second", 600), loads(0, 0)).unwrap(), "main");
    let refusal = world.grant(wish("third", 401), loads(0, 0)).unwrap_err().to_string();
    assert!(refusal.contains("600 of its 1000") && refusal.contains("100 of its 500"), "{refusal}");
    assert!(
        world
            .grant(wish("fourth", 1), Loads::new())
            .unwrap_err()
            .to_string()
            .contains("cannot be read")
    );
}

#[test]
fn two_approvals_cannot_both_have_the_last_room() {
    let mut world = company();
    let [one, other] =
        ["one", "other"].map(|topic| world.ask(wish(topic, 600), loads(0, 0)).unwrap());
    world.order(AppOrder::Approve(one)).unwrap();
    assert!(world.order(AppOrder::Approve(other)).unwrap_err().to_string().contains("no room"));
}

#[test]
fn a_hot_pair_is_told_to_move_what_fits_elsewhere() {
    let mut world = company();
    for (topic, rate) in [("large", 600), ("small", 250)] {
        world.grant(Wish { pair: Some("main".into()), ..wish(topic, rate) }, loads(0, 0)).unwrap();
    }
    let expected =
        Suggestion { route: "small".into(), from: "main".into(), to: "spare".into(), rate: 250 };
    assert_eq!(world.state.suggest(&loads(0, 0), &Default::default()), [expected]);
    assert_eq!(world.state.suggest(&loads(0, 200), &Default::default()), []);
}

#[test]
fn a_name_belongs_to_one_topic_whatever_its_kind() {
    let mut world = company();
    world.grant(wish("pay", 1), loads(0, 0)).unwrap();
    for (topic, queue) in [("mine", "pay"), ("mine", "pay.q"), ("pay.q", "mine")] {
        let refusal =
            world.order(AppOrder::Ask(Wish { queues: vec![queue.into()], ..wish(topic, 1) }));
        assert!(
            refusal.unwrap_err().to_string().contains("belongs to topic pay"),
            "{topic} and {queue}"
        );
    }
    let mut survey = tandem_core::topology::Survey::default();
    survey.objects.insert(Key::new(Kind::Exchange, "/", "mine.q"), Default::default());
    let (_, new, members) = world.state.additions(&wish("mine", 1)).unwrap();
    assert!(wish("mine", 1).check_on(&"a".into(), &survey, &new, &members).is_err());
}

#[test]
fn an_old_secret_lasts_for_its_overlap() {
    let (mut world, mut held) = (company(), Objects::new());
    world.grant(wish("sales", 1), loads(0, 0)).unwrap();
    assert!(world.issue("sales", 1, Some(60)).is_err());
    world.issue("sales", 1, None).unwrap();
    world.issue("sales", 2, Some(60)).unwrap();
    assert_eq!(
        world.settle("main", &mut held),
        ["put user", "put user", "put permission", "put permission"]
    );
    let overdue = |world: &World| world.state.overdue_keys(world.proposal(freeze(true)).at);
    world.now += Duration::from_secs(59);
    assert_eq!(overdue(&world), []);
    world.now += Duration::from_secs(1);
    world.order(AppOrder::Expire(overdue(&world))).unwrap();
    assert_eq!(world.settle("main", &mut held), ["delete user"]);

    let key = world.state.apps.keys.values().next().unwrap().clone();
    world.order(AppOrder::Settled("a".into(), world.state.revision)).unwrap();
    assert_eq!(world.state.pending_on(&key), ["b".into()]);
}

#[test]
fn a_withdrawal_ends_the_connections_of_other_keys_and_a_stop_does_not() {
    let (mut world, mut held) = (company(), Objects::new());
    let foreign = (Key::new(Kind::User, "", "legacy"), serde_json::Value::Null);
    held.extend([foreign.clone()]);
    for topic in ["a.b", "sales"] {
        world.grant(Wish { pair: Some("main".into()), ..wish(topic, 1) }, loads(0, 0)).unwrap();
    }
    world.issue("sales", 1, None).unwrap();
    world.settle("main", &mut held);
    assert_eq!(rights(&held, "write"), r"^a\.b\z|^sales\z");

    world
        .order(AppOrder::Limit("shop".into(), Some("sales".into()), LimitChange::Stop(true)))
        .unwrap();
    assert_eq!(world.settle("main", &mut held), ["put permission"]);
    world.order(AppOrder::Withdraw("shop".into(), "a.b".into())).unwrap();
    assert_eq!(world.settle("main", &mut held), ["delete user", "put user", "put permission"]);
    assert_eq!([rights(&held, "write"), rights(&held, "read")], ["^$", r"^sales\.q\z"]);
    assert!(world.settle("main", &mut held).is_empty() && held.contains_key(&foreign.0));
}

#[test]
fn a_callback_is_taken_once() {
    let mut world = company();
    world.order(AppOrder::Callback("one".into())).unwrap();
    assert!(matches!(world.order(AppOrder::Callback("one".into())), Err(Refusal::Exists(_))));
}

#[test]
fn no_restore_brings_back_a_secret_that_has_ended_or_lengthens_an_overlap() {
    use tandem_core::command::Restore;
    use tandem_core::time::Epoch;

    let mut world = company();
    for (topic, secret) in [("gone", 1), ("rotated", 2), ("overlapping", 3), ("kept", 4)] {
        let approval = world.ask(wish(topic, 1), loads(0, 0)).unwrap();
        world.order(AppOrder::Approve(approval)).unwrap();
        world.issue(topic, secret, None).unwrap();
    }
    let backup = world.state.clone();
    world.order(AppOrder::Revoke("shop".into(), "gone".into())).unwrap();
    world.issue("rotated", 5, Some(0)).unwrap();
    world.issue("overlapping", 6, Some(60)).unwrap();
    for number in [20, 21] {
        let epoch = Epoch { number, id: number.to_string() };
        let restore = Restore { epoch, state: backup.clone(), history: vec![] };
        world.run(Command::Restore(Box::new(restore))).unwrap();
        let secrets = world.state.apps.keys.values().flat_map(|key| &key.secrets);
        let secrets = Vec::from_iter(secrets.map(|it| (it.hash[0], it.until.is_some())));
        assert_eq!(secrets, [(4, false), (3, true)]);
    }
    let credentials = World::new().state.keep_revoked(&mut backup.clone());
    assert_eq!(credentials.brought_back[0], "key of shop for gone, secret 1");
}
