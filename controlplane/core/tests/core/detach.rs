//! Removing Tandem's objects from the brokers of a pair that is detached or pruned.

use serde_json::json;
use tandem_core::objects::{Key, Kind, LINK, OWN_VHOST, Objects};
use tandem_core::spec::{ApplyOptions, Federation, FleetSpec};
use tandem_core::state::Command;
use tandem_core::topology::ConsumerCounts;

use crate::fake_brokers::*;
use crate::links::set_link_buffer;

const PRUNE: ApplyOptions = ApplyOptions { prune: true, overwrite: false };

/// Returns a linked pair that is in use, and the objects on it that belong to the user.
fn pair_in_use(federation: Federation) -> (FakeBrokers, Objects) {
    let mut brokers = FakeBrokers::linked(federation);
    let tandem_objects = brokers.sides[0].objects.clone();
    brokers.declare("q", "classic", json!({}));
    brokers.bind(("x", "fanout"), &queue("q"), "");
    brokers.add(0, Key::new(Kind::User, "", "app"), json!({}));
    brokers.add(0, Key::new(Kind::Permission, "/", "app"), json!({ "write": "^(a|b)$" }));
    brokers.sides[0].objects.extend([policy("ttl", 0, json!({ "message-ttl": 1 }))]);
    let mut user_objects = brokers.sides[0].objects.clone();
    user_objects.retain(|key, _| {
        !tandem_objects.contains_key(key) || *key == Key::new(Kind::Vhost, "/", "")
    });
    brokers.sides[0]
        .consumers
        .insert(queue("q"), ConsumerCounts { direct: 1, ..ConsumerCounts::default() });
    brokers.converge();
    (brokers, user_objects)
}

/// Plans and applies one round of the cleanup, and returns its obstacles.
fn run_cleanup(brokers: &mut FakeBrokers) -> Vec<String> {
    let state = &brokers.harness.state;
    let removal = tandem_core::topology::Removal::new(
        state,
        &state.fleet().cleanups()["main"],
        &brokers.sides.clone().map(Ok),
    );
    removal.steps.iter().for_each(|step| brokers.apply_step(step));
    removal.obstacles
}

#[test]
fn a_detached_or_pruned_pair_keeps_only_the_users_objects() {
    for federation in [Federation::Queue, Federation::Exchange] {
        for command in [Command::Detach("main".into()), Command::Apply(FleetSpec::default(), PRUNE)]
        {
            let (mut brokers, user_objects) = pair_in_use(federation);
            brokers.add(0, Key::new(Kind::User, "", "tandem.key.00.1"), json!({}));
            let fenced =
                r"(?#fenced by tandem)^(?!).*?(?:(?#fenced by tandem)^(?!^x\z).*?(?:^(a|b)$))";
            brokers.add(1, Key::new(Kind::Permission, "/", "app"), json!({ "write": fenced }));
            brokers.harness.admit(command).unwrap();
            assert_eq!(run_cleanup(&mut brokers), [""; 0]);
            assert_eq!([&brokers.sides[0].objects, &brokers.sides[1].objects], [&user_objects; 2]);
            assert_eq!(brokers.harness.state.fleet().monitored_clusters().count(), 0);
        }
    }
}

#[test]
fn a_detached_pair_keeps_its_directions_until_a_file_attaches_it_again() {
    let (mut brokers, _) = pair_in_use(Federation::Queue);
    brokers.harness.run(Command::Detach("main".into())).unwrap();
    brokers.harness.tick();
    assert_eq!(brokers.harness.publishing(), "ab");
    assert!(brokers.obstacles().starts_with("it was detached by ann"));

    let outcome =
        brokers.harness.apply(synced_fleet(|pair| pair.federation = Federation::Queue)).unwrap();
    assert!(outcome.changes[0].to_string().contains("detached: true -> false"));
    let before = brokers.sides[0].objects.clone();
    run_cleanup(&mut brokers);
    assert_eq!(brokers.sides[0].objects, before);
}

#[test]
fn a_cluster_that_is_renamed_or_still_probed_keeps_what_is_in_use() {
    let (mut brokers, _) = pair_in_use(Federation::Queue);
    let mut fleet =
        synced_fleet(|pair| (pair.name, pair.clusters) = ("new".into(), vec!["first".into()]));
    fleet.clusters[0].name = "first".into();
    fleet.passwords.insert("first".into(), Default::default());
    fleet.routes.clear();
    brokers.harness.apply_with(fleet, PRUNE).unwrap();
    let before = brokers.sides[0].objects.clone();
    run_cleanup(&mut brokers);
    assert_eq!(brokers.sides[0].objects, before);
    let b = &brokers.sides[1].objects;
    assert!(
        b.contains_key(&Key::new(Kind::Vhost, OWN_VHOST, ""))
            && b.keys().all(|key| !key.name.starts_with(LINK))
    );
}

#[test]
fn a_links_messages_are_not_deleted_with_it() {
    let (mut brokers, user_objects) = pair_in_use(Federation::Exchange);
    set_link_buffer(&mut brokers, "x", 5);
    brokers.harness.run(Command::Detach("main".into())).unwrap();
    let before = brokers.sides[1].objects.clone();
    assert!(
        run_cleanup(&mut brokers)[0].starts_with("a link is emptying")
            && brokers.sides[1].objects == before
    );
    brokers.sides[1].links.clear();
    assert!(run_cleanup(&mut brokers)[0].contains("holds messages"));
    assert!(brokers.sides[0].objects.contains_key(&queue("federation: x -> b")));
    set_link_buffer(&mut brokers, "x", 0);
    assert_eq!((run_cleanup(&mut brokers).len(), &brokers.sides[0].objects), (0, &user_objects));
}
