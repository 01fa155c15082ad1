//! The users and ACLs of a pair's servers.

use serde_json::json;
use tandem_core::scaling::{AccessControl, AccessControls, AccessDefinition, AccessObject};
use tandem_core::topology::PassInput;

use super::*;

/// Returns a server with the users in `words`, each as `name=password`. `?` is one that does not answer.
/// In a pass, `moved` gives the server another address, and `-` leaves it out.
fn server(words: &str) -> Result<AccessControl, String> {
    let users = words.split_whitespace().filter_map(|word| word.split_once('='));
    let objects = users.map(|(name, password)| {
        (AccessObject::User(name.into()), AccessDefinition(json!(password)))
    });
    let access =
        AccessControl { checks_users: true, objects: objects.collect(), ..Default::default() };
    (words != "?").then_some(access).ok_or("it does not answer".into())
}

fn synced_pair() -> Harness {
    let (mut harness, mut fleet) = (Harness::with(rocketmq_fleet()), rocketmq_fleet());
    harness.discover("a", "x y");
    harness.discover("b", "p");
    fleet.pairs[0].sync = Sync::Full;
    harness.apply(fleet).unwrap();
    harness
}

/// Runs a pass that reads these users on x and y of a, and on p of b. Returns its writes and findings.
fn pass(harness: &mut Harness, [x, y, p]: [&str; 3]) -> String {
    let side = |cluster: &str, servers: &[(&str, &str)]| {
        let access: AccessControls = servers
            .iter()
            .filter(|(_, users)| *users != "-")
            .map(|(name, users)| {
                let port = 1 + usize::from(users.contains("moved"));
                (((*name).into(), format!("{cluster}-{name}:{port}")), server(users))
            })
            .collect();
        (servers.iter().map(|(name, _)| ((*name).into(), inventory("t"))).collect(), access)
    };
    let input =
        PassInput::new(&harness.state, &"main".into(), Default::default(), "dc1".into()).unwrap();
    let plan =
        input.plan_rocketmq_sync(&[side("a", &[("x", x), ("y", y)]), side("b", &[("p", p)])]);
    for command in &plan.commands {
        harness.run(Command::Scale(Box::new(command.clone()))).unwrap();
    }
    let writes = plan
        .writes
        .iter()
        .flat_map(|it| it.steps.iter().map(|step| format!("{}: {step}", it.broker)));
    let findings = plan
        .findings([].into_iter())
        .into_iter()
        .map(|it| format!("{} {}: {}", it.kind, it.cluster, it.detail));
    Vec::from_iter(writes.chain(findings)).join("; ")
}

#[test]
fn a_user_is_copied_to_every_server_but_a_revoked_one_to_none() {
    let harness = &mut synced_pair();
    assert_eq!(pass(harness, ["u=1", "", ""]), "y: create user u; p: create user u");
    assert_eq!(pass(harness, ["u=1"; 3]), "");
    assert_eq!(pass(harness, ["", "u=1", "u=1"]), "deleted a: user u");
    assert_eq!(pass(harness, ["", "", "u=1"]), "deleted a: user u");
    assert_eq!(pass(harness, ["", "", "?"]), "unreadable b: the users of p: it does not answer");
    assert_eq!(pass(harness, ["", "", "u=1"]), "deleted a: user u");
    assert_eq!(pass(harness, [""; 3]), "");
    assert_eq!(pass(harness, ["", "", "u=2"]), "x: create user u; y: create user u");
}

#[test]
fn a_revoked_user_does_not_return_when_a_server_changes_its_address() {
    let harness = &mut synced_pair();
    pass(harness, ["u=1"; 3]);
    assert_eq!(pass(harness, ["u=1", "u=1", ""]), "deleted b: user u");
    assert_eq!(pass(harness, ["u=1", "u=1", "moved"]), "deleted b: user u");
    assert_eq!(pass(harness, ["u=1", "u=1", "moved u=1"]), "");
}

#[test]
fn a_server_that_missed_a_deletion_does_not_spread_the_user() {
    let harness = &mut synced_pair();
    pass(harness, ["u=1"; 3]);
    assert_eq!(pass(harness, ["", "-", ""]), "");
    for _ in 0..3 {
        assert_eq!(pass(harness, ["", "u=1", ""]), "deleted a: user u; deleted b: user u");
    }
    assert_eq!(pass(harness, [""; 3]), "");
    assert_eq!(pass(harness, ["", "u=2", ""]), "x: create user u; p: create user u");
}

#[test]
fn a_server_that_was_away_gets_what_the_others_got_meanwhile() {
    let harness = &mut synced_pair();
    pass(harness, ["u=1"; 3]);
    pass(harness, ["u=1 v=1", "?", "u=1 v=1"]);
    assert_eq!(pass(harness, ["u=1 v=1", "u=1", "u=1 v=1"]), "y: create user v");
}

#[test]
fn two_passwords_are_a_conflict_and_neither_is_copied() {
    assert_eq!(pass(&mut synced_pair(), ["u=1", "", "u=2"]), "conflict b: user u");
}

#[test]
fn a_drain_is_refused_if_another_broker_would_refuse_its_clients() {
    let harness = with_discovered_brokers();
    let obstacle = |on_y: &str| {
        let inventories = ["x", "y"].map(|name| (name.into(), inventory("t"))).into();
        let access = [("x", "u=1"), ("y", on_y)]
            .map(|(name, users)| ((name.into(), String::new()), server(users)));
        let reading = ClusterReading { inventories, access: access.into(), ..Default::default() };
        let broker = harness.state.fleet().rocketmq_broker("a", "x").unwrap();
        Assessment::new(&operation_spec(OperationKind::Drain), broker, &reading).obstacle
    };
    assert_eq!(obstacle("u=1 v=1"), None);
    for on_y in ["", "u=2"] {
        assert!(obstacle(on_y).unwrap().ends_with("lacks or differs in user u"));
    }
}

#[test]
fn what_the_brokers_do_not_agree_on_is_disputed() {
    let servers = ["u=1 v=1 w=1", "u=1 v=2"].map(|users| server(users).unwrap());
    let disputed = AccessControl::disputed(&servers).into_iter().map(ToString::to_string);
    assert_eq!(Vec::from_iter(disputed), ["user v", "user w"]);
}
