//! Clients that two proxies share.

use std::time::Duration;

use tandem_edge::rocketmq::{HeartbeatAction, Membership, Route, is_peer_name, share_with_peer};
use tandem_remoting::{Queues, READ};

use super::*;

/// Returns the list from which a Java producer picks a queue.
fn producers_list(route: &Route) -> Vec<(String, u32)> {
    let writable = route.iter().filter(|(_, queues)| queues.is_writable());
    writable.flat_map(|(name, it)| (0..it.write_queue_nums).map(|id| (name.clone(), id))).collect()
}

#[test]
fn sharing_moves_no_key_and_lets_three_tries_reach_both_proxies() {
    let names = ["b-1", "b-10", "b-1@x", "b-2", "b.3"];
    for count in 1..=names.len() {
        let mut queues = Queues::write_only(3);
        (queues.perm, queues.read_queue_nums) = (6, 3);
        let plain: Route = names[..count].iter().map(|name| (name.to_string(), queues)).collect();
        let mut shared = plain.clone();
        share_with_peer("t", &mut shared);
        let (before, after) = (producers_list(&plain), producers_list(&shared));
        for key in 0..100 {
            let (name, id) = &after[key % after.len()];
            assert_eq!((name.replace("#2", ""), *id), before[key % before.len()]);
        }
        let mut tried = Vec::from_iter(after.iter().map(|(name, _)| name));
        tried.dedup();
        for first in 0..tried.len() {
            let on_peer =
                (first..first + 3).filter(|i| is_peer_name(tried[i % tried.len()])).count();
            assert!((1..3).contains(&on_peer), "{tried:?}");
        }
        let readable = shared.iter().filter(|(_, queues)| queues.perm & READ != 0);
        assert!(readable.map(|(name, _)| name).eq(plain.keys()));
    }
}

#[test]
fn a_peers_name_for_a_broker_leads_to_that_broker() {
    let steps = Scenario::new().run(&send_to("y#2"), |_, _| Some(reply::OK));
    assert_eq!(steps, ["y/3", "confirmed, 0 resent"]);
}

#[test]
fn a_consumer_is_a_member_only_through_the_proxy_that_it_uses() {
    let (mut membership, seconds) = (Membership::default(), Duration::from_secs);
    let heartbeat = Command::request(code::HEARTBEAT)
        .with_body(r#"{"clientID":"me","consumerDataSet":[{"groupName":"g"}]}"#);
    let ask = Command::request(code::CONSUMERS).with("consumerGroup", "g");
    let shown = |membership: &Membership, answer: Command| {
        String::from_utf8(membership.members_for_client(&ask, answer).body.into()).unwrap()
    };
    let listing =
        |ids: &str| ask.reply(reply::OK).with_body(format!(r#"{{"consumerIdList":[{ids}]}}"#));

    assert_eq!(membership.handle_heartbeat(&heartbeat, seconds(0)), HeartbeatAction::Withhold);
    assert_eq!(shown(&membership, listing(r#""you","you""#)), r#"{"consumerIdList":["me","you"]}"#);
    let nobody = ask.refuse(reply::ERROR, "no consumer for this group, g");
    assert_eq!(shown(&membership, nobody), r#"{"consumerIdList":["me"]}"#);
    assert_eq!(shown(&membership, ask.refuse(reply::ERROR, "another failure")), "");

    assert!(membership.record_use(seconds(1)) == Some(heartbeat.clone()));
    let actions = [30, 100, 130].map(|at| membership.handle_heartbeat(&heartbeat, seconds(at)));
    assert_eq!(
        actions,
        [HeartbeatAction::Broadcast, HeartbeatAction::Leave, HeartbeatAction::Withhold]
    );

    let producer =
        heartbeat.with_body(r#"{"clientID":"me","producerDataSet":[{"groupName":"p"}]}"#);
    assert_eq!(membership.handle_heartbeat(&producer, seconds(140)), HeartbeatAction::Broadcast);
    assert_eq!(membership.producer_id(), Some("me"));
}
