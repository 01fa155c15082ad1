//! Tokens, sessions, and the roles that groups give.

use std::time::Duration;

use tandem_core::base::{Epoch, Refusal, limits};
use tandem_core::state::{Command, Restore};
use tandem_core::tokens::{GroupRule, Role, TokenSpec, role_for};

use crate::harness::*;

const MINUTE: Option<Duration> = Some(Duration::from_secs(60));

fn admin(name: &str, secret: u8, lifetime: Option<Duration>) -> TokenSpec {
    TokenSpec { lifetime, ..TokenSpec::new(name.into(), Role::Admin, [secret; 32]) }
}

#[test]
fn the_last_admin_token_that_never_expires_cannot_be_revoked() {
    let mut harness = Harness::without_fleet();
    let revoke = Command::RevokeToken("admin".into());
    assert!(matches!(harness.run(revoke.clone()), Err(Refusal::Unsafe(_))));
    harness.run(Command::CreateToken(admin("brief", 101, MINUTE))).unwrap();
    assert!(matches!(harness.run(revoke.clone()), Err(Refusal::Unsafe(_))));
    harness.run(Command::CreateToken(admin("next", 102, None))).unwrap();
    harness.run(revoke).unwrap();
    assert_eq!(harness.state.tokens().iter().count(), 2);
}

#[test]
fn an_expired_token_frees_its_name() {
    let mut harness = Harness::without_fleet();
    harness.run(Command::CreateToken(admin("ci", 101, MINUTE))).unwrap();
    let again = Command::CreateToken(admin("ci", 102, MINUTE));
    assert!(matches!(harness.run(again.clone()), Err(Refusal::Exists(_))));
    harness.run_for(61.0);
    harness.run(again).unwrap();
    assert!(harness.state.tokens().get(&[101; 32]).is_none());
}

#[test]
fn a_persons_oldest_session_makes_room_and_revoking_the_person_ends_them_all() {
    let mut harness = Harness::without_fleet();
    for secret in 100..=100 + limits::SESSIONS as u8 {
        let session = TokenSpec { is_session: true, ..admin("sso:ann", secret, MINUTE) };
        harness.run(Command::CreateToken(session)).unwrap();
        harness.run_for(0.5);
    }
    assert_eq!(harness.state.tokens().iter().count(), 1 + limits::SESSIONS);
    assert!(harness.state.tokens().get(&[100; 32]).is_none());
    harness.run(Command::RevokeToken("sso:ann".into())).unwrap();
    assert_eq!(harness.state.tokens().iter().count(), 1);
}

#[test]
fn the_first_rule_that_applies_gives_the_role_and_a_requester_covers_all_its_groups() {
    let rule = |group: &str, role| GroupRule {
        group: group.into(),
        role,
        applications: Vec::from_iter((role == Role::Requester).then(|| group.into())),
    };
    let rules =
        [rule("ops", Role::Operator), rule("shop", Role::Requester), rule("bank", Role::Requester)];
    let role = |groups: &str| role_for(&rules, &Vec::from_iter(groups.split(' ').map(Into::into)));
    assert_eq!(role("shop ops"), Some((Role::Operator, vec![])));
    assert_eq!(role("shop bank"), Some((Role::Requester, vec!["bank".into(), "shop".into()])));
    assert_eq!(role("Ops visitors"), None);
}

#[test]
fn a_restore_leaves_an_admin_token_that_never_expires() {
    let mut harness = Harness::without_fleet();
    let backup = harness.state.clone();
    harness.run(Command::CreateToken(admin("next", 101, None))).unwrap();
    harness.run(Command::CreateToken(admin("ann", 102, MINUTE))).unwrap();
    harness.run(Command::RevokeToken("admin".into())).unwrap();
    let epoch = Epoch { number: backup.epoch().number + 1, id: "later".into() };
    let restore = Restore { epoch, state: backup, history: Vec::new() };
    harness.run(Command::Restore(Box::new(restore))).unwrap();
    let names = Vec::from_iter(harness.state.tokens().iter().map(|it| it.spec.name.as_str()));
    assert_eq!(names, ["next", "ann"]);
}
