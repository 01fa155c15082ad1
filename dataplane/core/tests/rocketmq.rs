//! Where a RocketMQ client's requests go.
#![allow(clippy::unwrap_used)]

use tandem_edge::rocketmq::{Atlas, Broker, Errand, Routes, for_client, reply_for_client};
use tandem_remoting::{Command, code, read_route};

/// In a, x is draining into z, which has fewer queues. In b there is another x.
fn fleet() -> (Atlas, Routes) {
    let broker = |cluster: &str, name: &str, rank| Broker {
        cluster: cluster.into(),
        name: name.into(),
        rank,
        is_allowed: true,
        is_readable: true,
        ..Default::default()
    };
    let x =
        Broker { successor: "z".into(), ordered: vec!["ledger".into()], ..broker("a", "x", None) };
    let brokers = [
        ("x", x),
        ("y", broker("a", "y", Some(0))),
        ("z", broker("a", "z", Some(0))),
        ("x@b", broker("b", "x", Some(1))),
    ];
    let route = |queues: &[(&str, u32)]| {
        let queues = queues.iter().map(|(name, count)| {
            format!(r#"{{"brokerName":"{name}","perm":6,"writeQueueNums":{count}}}"#)
        });
        read_route(
            format!(r#"{{"queueDatas":[{}]}}"#, queues.collect::<Vec<_>>().join(",")).as_bytes(),
        )
        .unwrap()
    };
    let routes =
        [("a".into(), route(&[("x", 4), ("y", 4), ("z", 2)])), ("b".into(), route(&[("x", 4)]))];
    (
        Atlas {
            brokers: brokers.map(|(alias, broker)| (alias.into(), broker)).into(),
            ..Default::default()
        },
        routes.into(),
    )
}

#[test]
fn only_a_plain_send_leaves_its_broker_and_a_signed_one_keeps_its_queue() {
    let (atlas, routes) = fleet();
    let goes_to = |request: Command| {
        let Errand::Send(named, sending) = atlas.errand(&request) else { panic!("it is no send") };
        let all = atlas.destinations(named, &sending, &routes).into_iter();
        all.map(|(broker, queue)| format!("{}/{}/{queue}", broker.cluster, broker.name))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let send =
        Command::request(code::SEND_V2).with("b", "t").with("e", 3).with("f", 0).with("n", "x");
    assert_eq!(goes_to(send.clone()), "a/z/1 a/y/3 b/x/3");
    assert_eq!(goes_to(send.clone().signed("k", "s")), "a/y/3 b/x/3");
    for (field, value) in [("f", "4"), ("i", "__SHARDINGKEY\u{1}k\u{2}"), ("b", "ledger")] {
        assert_eq!(goes_to(send.clone().with(field, value)), "a/x/3");
    }
}

#[test]
fn producers_get_one_cluster_and_consumers_both() {
    let (atlas, mut routes) = fleet();
    let shown = |routes: &Routes| {
        atlas
            .route(routes)
            .iter()
            .map(|(name, queues)| format!("{name}={}", queues.perm))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(shown(&routes), "x=4 x@b=4 y=6 z=6");
    routes.remove("a");
    assert_eq!(shown(&routes), "x@b=6");
}

#[test]
fn nothing_but_a_send_goes_to_another_broker_than_it_names() {
    let (mut atlas, _) = fleet();
    for is_retired in [false, true] {
        atlas.brokers.get_mut("x").unwrap().is_retired = is_retired;
        for code in (0..400).chain(200_050..200_057) {
            let request = Command::request(code)
                .with("bname", "x")
                .with_body(r#"{"mqSet":[{"brokerName":"x"}]}"#);
            match atlas.errand(&request) {
                Errand::Pass(broker) => assert!(
                    !is_retired && code != code::SET_CONFIG && broker == &atlas.brokers["x"]
                ),
                Errand::Answer(_) | Errand::Hold(_) => {}
                _ => assert!(
                    [
                        code::ROUTE,
                        code::HEARTBEAT,
                        code::UNREGISTER,
                        code::CONSUMERS,
                        code::CHECK_FILTER
                    ]
                    .contains(&code)
                ),
            }
        }
    }
}

#[test]
fn a_route_that_is_one_topic_serves_no_other() {
    let atlas = Atlas { only_topic: "t".into(), ..fleet().0 };
    let is_served = |topic: &str| {
        matches!(
            atlas.errand(&Command::request(code::ROUTE).with("topic", topic)),
            Errand::Route(_)
        )
    };
    assert_eq!(["t", "%RETRY%g", "u"].map(is_served), [true, true, false]);
}

#[test]
fn a_broker_is_named_to_a_client_by_its_alias() {
    let asked = for_client(
        Command::request(220).with("bname", "x").with_body(r#"{{"brokerName":"x"}:1}"#),
        "x",
        "x@b",
    );
    assert_eq!(
        (asked.field("bname"), &asked.body[..]),
        (Some("x@b"), &br#"{{"brokerName":"x@b"}:1}"#[..])
    );
}

#[test]
fn a_failed_query_of_an_offset_is_not_shown_to_java_as_a_group_without_one() {
    use code::reply::{BUSY, ERROR, FORBIDDEN, NO_OFFSET, OK, UNAVAILABLE};
    let shown = |language: &str, code: i32, outcome: i32| {
        let header = format!(r#"{{"code":{code},"language":"{language}","opaque":7}}"#);
        let frame = [&(header.len() as u32).to_be_bytes(), header.as_bytes()].concat();
        let request = Command::decode(frame.into()).unwrap();
        let answer = reply_for_client(&request, request.reply(outcome).with("offset", 5));
        assert!(answer.is_reply() && answer.opaque == 7);
        (answer.code, answer.field("offset").is_some())
    };
    for failure in [ERROR, BUSY, UNAVAILABLE] {
        assert_eq!(shown("JAVA", code::QUERY_OFFSET, failure), (OK, false));
        assert_eq!(shown("GO", code::QUERY_OFFSET, failure), (failure, true));
        assert_eq!(shown("JAVA", code::MAX_OFFSET, failure), (failure, true));
    }
    for outcome in [OK, NO_OFFSET, FORBIDDEN] {
        assert_eq!(shown("JAVA", code::QUERY_OFFSET, outcome), (outcome, true));
    }
}
