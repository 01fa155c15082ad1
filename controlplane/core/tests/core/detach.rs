//! Leaving a pair's brokers.

use serde_json::json;
use tandem_core::command::Command;
use tandem_core::fleet::{ApplyOptions, Federation, FleetSpec};
use tandem_core::topology::*;

use crate::brokers::*;
use crate::links::buffer;

const PRUNE: ApplyOptions = ApplyOptions { prune: true, overwrite: false };

/// Gives the user's objects too.
fn adopted(federation: Federation) -> (Brokers, Objects) {
    let mut brokers = Brokers::linked(federation);
    let own = brokers.sides[0].objects.clone();
    brokers.declare("q", "classic", json!({}));
    brokers.bind(("x", "fanout"), &queue("q"), "");
    brokers.add(0, Key::new(Kind::User, "", "app"), json!({}));
    brokers.add(0, Key::new(Kind::Permission, "/", "app"), json!({ "write": "^(a|b)$" }));
    brokers.sides[0].objects.extend([policy("ttl", 0, json!({ "message-ttl": 1 }))]);
    let mut theirs = brokers.sides[0].objects.clone();
    theirs.retain(|key, _| !own.contains_key(key) || *key == Key::new(Kind::Vhost, "/", ""));
    brokers.sides[0].readers.insert(queue("q"), Readers { direct: 1, ..Readers::default() });
    brokers.settle();
    (brokers, theirs)
}

/// Takes the steps of one look, and gives its obstacles.
fn clean(brokers: &mut Brokers) -> Vec<String> {
    let state = &brokers.world.state;
    let removal = state.removal(&state.cleanups["main"], &brokers.sides.clone().map(Ok));
    removal.steps.iter().for_each(|step| brokers.take(step));
    removal.obstacles
}

#[test]
fn a_detached_or_pruned_pair_keeps_only_the_users_objects() {
    for federation in [Federation::Queue, Federation::Exchange] {
        for command in [Command::Detach("main".into()), Command::Apply(FleetSpec::default(), PRUNE)]
        {
            let (mut brokers, theirs) = adopted(federation);
            brokers.add(0, Key::new(Kind::User, "", "tandem.key.00.1"), json!({}));
            let fenced =
                r"(?#fenced by tandem)^(?!).*?(?:(?#fenced by tandem)^(?!^x\z).*?(?:^(a|b)$))";
            brokers.add(1, Key::new(Kind::Permission, "/", "app"), json!({ "write": fenced }));
            brokers.world.admit(command).unwrap();
            assert_eq!(clean(&mut brokers), [""; 0]);
            assert_eq!([&brokers.sides[0].objects, &brokers.sides[1].objects], [&theirs; 2]);
            assert_eq!(brokers.world.state.watched().count(), 0);
        }
    }
}

#[test]
fn a_detached_pair_keeps_its_directions_until_a_file_attaches_it_again() {
    let (mut brokers, _) = adopted(Federation::Queue);
    brokers.world.run(Command::Detach("main".into())).unwrap();
    brokers.world.tick();
    assert_eq!(brokers.world.publishing(), "ab");
    assert!(brokers.obstacles().starts_with("it was detached by ann"));

    let outcome = brokers.world.apply(synced(|pair| pair.federation = Federation::Queue)).unwrap();
    assert!(outcome.changes[0].to_string().contains("detached: true -> false"));
    let before = brokers.sides[0].objects.clone();
    clean(&mut brokers);
    assert_eq!(brokers.sides[0].objects, before);
}

#[test]
fn a_cluster_that_is_renamed_or_still_probed_keeps_what_is_in_use() {
    let (mut brokers, _) = adopted(Federation::Queue);
    let mut fleet =
        synced(|pair| (pair.name, pair.clusters) = ("new".into(), vec!["first".into()]));
    fleet.clusters[0].name = "first".into();
    fleet.passwords.insert("first".into(), Default::default());
    fleet.routes.clear();
    brokers.world.apply_with(fleet, PRUNE).unwrap();
    let before = brokers.sides[0].objects.clone();
    clean(&mut brokers);
    assert_eq!(brokers.sides[0].objects, before);
    let b = &brokers.sides[1].objects;
    assert!(
        b.contains_key(&Key::new(Kind::Vhost, OWN_VHOST, ""))
            && b.keys().all(|key| !key.name.starts_with(LINK))
    );
}

#[test]
fn a_links_messages_are_not_deleted_with_it() {
    let (mut brokers, theirs) = adopted(Federation::Exchange);
    buffer(&mut brokers, "x", 5);
    brokers.world.run(Command::Detach("main".into())).unwrap();
    let before = brokers.sides[1].objects.clone();
    assert!(
        clean(&mut brokers)[0].starts_with("a link is emptying")
            && brokers.sides[1].objects == before
    );
    brokers.sides[1].links.clear();
    assert!(clean(&mut brokers)[0].contains("holds messages"));
    assert!(brokers.sides[0].objects.contains_key(&queue("federation: x -> b")));
    buffer(&mut brokers, "x", 0);
    assert_eq!((clean(&mut brokers).len(), &brokers.sides[0].objects), (0, &theirs));
}
