//! Where a RocketMQ client's requests go.
#![allow(clippy::unwrap_used)]

mod order;
mod peers;

use tandem_edge::rocketmq::{
    Broker, BrokerTable, Dispatch, HalfMessages, NextAttempt, SendAttempts, SendStatus,
    TopicRoutes, reply_for_client, request_for_broker, request_for_client,
};
use tandem_remoting::code::reply;
use tandem_remoting::{Command, code, read_route};

/// Cluster a has brokers x, y and z, and x is draining into z, which has fewer queues. Cluster b has an x
/// too.
fn fleet() -> (BrokerTable, TopicRoutes) {
    let broker = |cluster: &str, name: &str, rank| Broker {
        cluster: cluster.into(),
        name: name.into(),
        rank,
        is_allowed: true,
        is_readable: true,
        ..Default::default()
    };
    let x = Broker { successor: "z".into(), ..broker("a", "x", None) };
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
        BrokerTable {
            brokers: brokers.map(|(alias, broker)| (alias.into(), broker)).into(),
            ..Default::default()
        },
        routes.into(),
    )
}

#[test]
fn only_a_plain_send_leaves_its_broker_and_a_signed_one_keeps_its_queue() {
    let (table, routes) = fleet();
    let goes_to = |request: Command| {
        let Dispatch::Send(named, send) = table.dispatch(&request, None) else {
            panic!("it is no send")
        };
        let all = table.destinations(named, &send, &routes).into_iter();
        all.map(|(broker, queue)| format!("{}/{}/{queue}", broker.cluster, broker.name))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let send =
        Command::request(code::SEND_V2).with("b", "t").with("e", 3).with("f", 0).with("n", "x");
    assert_eq!(goes_to(send.clone()), "a/z/1 a/y/3 b/x/3");
    assert_eq!(goes_to(send.clone().signed("k", "s")), "a/y/3 b/x/3");
    assert_eq!(goes_to(send.with("f", 4)), "a/x/3");
}

#[test]
fn producers_get_one_cluster_and_consumers_both() {
    let (table, mut routes) = fleet();
    let shown = |routes: &TopicRoutes| {
        table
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
    let (mut table, _) = fleet();
    for is_retired in [false, true] {
        table.brokers.get_mut("x").unwrap().is_retired = is_retired;
        for code in (0..400).chain(200_050..200_057) {
            let request = Command::request(code)
                .with("bname", "x")
                .with_body(r#"{"mqSet":[{"brokerName":"x"}]}"#);
            match table.dispatch(&request, None) {
                Dispatch::Forward(broker) => assert!(
                    !is_retired && code != code::SET_CONFIG && broker == &table.brokers["x"]
                ),
                Dispatch::Reply(_) | Dispatch::DelayedReply(_) => {}
                _ => assert!(
                    [
                        code::ROUTE,
                        code::HEARTBEAT,
                        code::UNREGISTER,
                        code::CONSUMERS,
                        code::CHECK_FILTER,
                        code::TOPIC,
                        code::GROUP,
                        code::END_TRANSACTION
                    ]
                    .contains(&code)
                ),
            }
        }
    }
}

#[test]
fn a_route_that_is_one_topic_serves_no_other() {
    let table = BrokerTable { only_topic: "t".into(), ..fleet().0 };
    let is_served = |topic: &str| {
        matches!(
            table.dispatch(&Command::request(code::ROUTE).with("topic", topic), None),
            Dispatch::Route(_)
        )
    };
    assert_eq!(["t", "%RETRY%g", "c_REPLY_TOPIC", "u"].map(is_served), [true, true, true, false]);
}

#[test]
fn a_broker_is_named_to_a_client_by_its_alias() {
    let asked = request_for_client(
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

/// A plain send to queue 3 of the broker `alias`.
fn send_to(alias: &str) -> Command {
    Command::request(code::SEND_V2).with("b", "t").with("e", 3).with("f", 0).with("n", alias)
}

/// The surroundings of one send. Each master's address is its broker's alias.
struct Scenario {
    table: BrokerTable,
    routes: TopicRoutes,
    suspects: Vec<&'static str>,
    /// The cluster whose lease is held, if the pair is single-active.
    lease: Option<&'static str>,
}

impl Scenario {
    fn new() -> Self {
        let (mut table, routes) = fleet();
        table.brokers.iter_mut().for_each(|(alias, broker)| broker.master.clone_from(alias));
        Self { table, routes, suspects: Vec::new(), lease: None }
    }

    fn may_publish(&self, cluster: &str) -> bool {
        self.lease.is_none_or(|leased| leased == cluster)
    }

    /// Runs a send to its end, and returns a line for each step. `respond` gives a master's reply code, or
    /// `None` for a timeout, and may change the scenario meanwhile.
    fn run(
        mut self,
        request: &Command,
        mut respond: impl FnMut(&mut Self, &str) -> Option<i32>,
    ) -> Vec<String> {
        let first = self.table.clone();
        let Dispatch::Send(named, send) = first.dispatch(request, None) else {
            panic!("not a send")
        };
        let (mut attempts, mut steps) = (SendAttempts::new(request, named, &send), Vec::new());
        let last = loop {
            let (table, mut routes) = (self.table.clone(), TopicRoutes::new());
            let is_suspect = |address: &str| self.suspects.contains(&address);
            if attempts.needs_routes(&table, is_suspect) {
                steps.push("look up".to_owned());
                routes = self.routes.clone();
            }
            let next =
                attempts.next_attempt(&table, &routes, is_suspect, |it| self.may_publish(it));
            let broker = match next {
                NextAttempt::Try { broker, request, may_time_out } => {
                    let last = if may_time_out { "" } else { ", the last" };
                    steps.push(format!("{}/{}{last}", broker.master, request.field("e").unwrap()));
                    broker
                }
                NextAttempt::GiveUp(reply) => break reply,
            };
            let result = respond(&mut self, &broker.master).map(|code| request.reply(code));
            let may_publish = self.may_publish(&broker.cluster);
            let outcome = attempts.handle_result(broker, result.ok_or("timed out"), may_publish);
            steps.extend(outcome.is_broker_unavailable.then(|| "suspect".to_owned()));
            match outcome.status {
                SendStatus::Confirmed { resent, .. } => {
                    steps.push(format!("confirmed, {resent} resent"));
                    return steps;
                }
                SendStatus::Unconfirmed(reply) => break reply,
                SendStatus::Retry => {}
            }
        };
        steps.push(last.remark.unwrap_or(format!("code {}", last.code)));
        steps
    }
}

#[test]
fn the_usual_send_goes_to_its_broker_without_a_look_up() {
    let steps = Scenario::new().run(&send_to("y"), |_, _| Some(reply::OK));
    assert_eq!(steps, ["y/3", "confirmed, 0 resent"]);
}

#[test]
fn a_failed_send_tries_its_own_cluster_and_then_the_other() {
    let steps = Scenario::new().run(&send_to("y"), |_, master| match master {
        "y" => Some(reply::BUSY),
        "z" => Some(reply::NO_TOPIC),
        _ => Some(reply::OK),
    });
    let expected =
        ["y/3", "suspect", "look up", "z/1", "look up", "x@b/3, the last", "confirmed, 2 resent"];
    assert_eq!(steps, expected);
}

#[test]
fn a_suspect_broker_is_tried_last_and_the_client_gets_the_last_failure() {
    let scenario = Scenario { suspects: vec!["y"], ..Scenario::new() };
    let mut steps = scenario.run(&send_to("y"), |_, _| None);
    steps.retain(|step| step != "look up");
    assert_eq!(steps, ["z/1", "x@b/3", "y/3, the last", "y of a does not answer: timed out"]);
}

#[test]
fn a_reply_that_another_broker_would_repeat_is_final() {
    const MESSAGE_ILLEGAL: i32 = 13;
    let steps = Scenario::new().run(&send_to("y"), |_, _| Some(MESSAGE_ILLEGAL));
    assert_eq!(steps, ["y/3", "code 13"]);
}

#[test]
fn a_half_message_without_an_id_is_tried_on_its_own_broker_alone() {
    let steps = Scenario::new().run(&send_to("y").with("f", 4), |_, _| None);
    assert_eq!(steps, ["y/3, the last", "look up", "y of a does not answer: timed out"]);
}

#[test]
fn a_retry_follows_the_latest_directions() {
    let steps = Scenario::new().run(&send_to("y"), |scenario, master| {
        for broker in scenario.table.brokers.values_mut() {
            broker.rank = (broker.cluster == "b").then_some(0);
        }
        (master == "x@b").then_some(reply::OK)
    });
    assert_eq!(steps, ["y/3", "look up", "x@b/3, the last", "confirmed, 1 resent"]);
}

#[test]
fn a_send_needs_the_lease_before_the_attempt_and_after_it() {
    let leased = |lease| Scenario { lease: Some(lease), ..Scenario::new() };
    let steps = leased("neither").run(&send_to("y"), |_, _| Some(reply::OK));
    assert_eq!(steps, ["y takes no writes now, and no other broker can take this one"]);

    let steps = leased("a").run(&send_to("y"), |scenario, _| {
        scenario.lease = Some("neither");
        Some(reply::OK)
    });
    assert_eq!(steps, ["y/3", "look up", "this proxy's lease has run out"]);
}

#[test]
fn a_send_is_tried_on_eight_brokers_at_most() {
    let mut scenario = Scenario { routes: TopicRoutes::new(), ..Scenario::new() };
    for name in (0..20).map(|i| format!("n{i}")) {
        let broker = Broker {
            name: name.clone(),
            master: name.clone(),
            ..scenario.table.brokers["y"].clone()
        };
        scenario.table.brokers.insert(name, broker);
    }
    let mut tried = std::collections::BTreeSet::new();
    scenario.run(&send_to("y"), |_, master| {
        assert!(tried.insert(master.to_owned()), "{master} was tried twice");
        None
    });
    assert_eq!(tried.len(), 8);
}

#[test]
fn a_half_message_fails_over_and_is_ended_where_it_was_stored() {
    let half = send_to("y").with("f", 4).with("i", "UNIQ_KEY\u{1}T1\u{2}");
    let steps = Scenario::new().run(&half, |_, master| (master == "x@b").then_some(reply::OK));
    assert_eq!(steps.last().unwrap(), "confirmed, 2 resent");

    let table = BrokerTable { only_topic: "t".into(), ..Scenario::new().table };
    let mut stored = HalfMessages::default();
    let Dispatch::Send(_, send) = table.dispatch(&half, None) else { panic!("not a send") };
    for (alias, position) in [("z", 16), ("x@b", 255)] {
        let reply = half.reply(reply::OK).with("msgId", format!("7F00000100002A9F{position:016X}"));
        stored.record(&send, &table.brokers[alias], &reply);
    }
    let ended_on = |id: &str, position: u64, is_check: bool| {
        let end = Command::request(code::END_TRANSACTION)
            .with("bname", "y")
            .with("topic", "RMQ_SYS_TRANS_HALF_TOPIC")
            .with("msgId", id)
            .with("commitLogOffset", position)
            .with("fromTransactionCheck", is_check);
        match table.dispatch(&end, None) {
            Dispatch::Forward(broker) => Some(broker.master.as_str()),
            Dispatch::EndTransaction => stored.holder(&table, &end).map(|it| it.master.as_str()),
            _ => panic!("it goes to no broker"),
        }
    };
    assert_eq!([ended_on("T1", 255, false), ended_on("T1", 16, false)], [Some("x@b"), Some("z")]);
    assert_eq!([ended_on("T2", 255, false), ended_on("T1", 0, false)], [None, None]);
    assert_eq!(ended_on("T1", 255, true), Some("y"));
}

#[test]
fn assignments_of_both_clusters_are_merged_under_their_aliases() {
    let (table, request) = (fleet().0, Command::request(code::ASSIGNMENT));
    let queue = |name: &str, mode: &str| {
        format!(
            r#"{{"messageQueue":{{"brokerName":"{name}","queueId":-1,"topic":"t"}},"mode":"{mode}"}}"#
        )
    };
    let list =
        |queues: &[String]| format!(r#"{{"messageQueueAssignments":[{}]}}"#, queues.join(","));
    let answer = |body: String| request.reply(reply::OK).with_body(body);
    let merged = |request: &Command, answers: &[(&str, Command)]| {
        let reply = table.merge_assignments(request, answers)?;
        Ok::<_, String>(tandem_remoting::json::read(&reply.body).unwrap())
    };
    let parsed = |body: String| Ok(tandem_remoting::json::read(body.as_bytes()).unwrap());
    let of_a = ("a", answer(list(&[queue("x", "POP"), queue("unknown", "POP")])));
    let both = |mode| [of_a.clone(), ("b", answer(list(&[queue("x", mode)])))];
    assert_eq!(
        merged(&request, &both("POP")),
        parsed(list(&[queue("x", "POP"), queue("x@b", "POP")]))
    );

    let no_list = ("b", answer("{}".into()));
    assert_eq!(
        merged(&request, &[of_a.clone(), no_list.clone()]),
        parsed(list(&[queue("x", "POP")]))
    );
    assert_eq!(merged(&request, &[no_list]), parsed("{}".into()));

    let signed = request.clone().signed("k", "s");
    assert!(merged(&signed, &both("POP")).unwrap_err().contains("cannot pop from x@b"));
    assert_eq!(
        merged(&signed, &both("PULL")),
        parsed(list(&[queue("x", "POP"), queue("x@b", "PULL")]))
    );
}

#[test]
fn a_pop_is_acknowledged_under_the_brokers_own_name() {
    let table = fleet().0;
    for code in [code::ACK, code::CHANGE_INVISIBLE_TIME] {
        let ack = Command::request(code).with("extraInfo", "7 1000 60000 1 0 x@b 3 9");
        let sent = request_for_broker(&ack, &table.brokers["x@b"]);
        assert_eq!(sent.field("extraInfo"), Some("7 1000 60000 1 0 x 3 9"));
    }
}

#[test]
fn a_broker_keeps_its_port_and_gets_the_requests_that_name_no_broker() {
    let mut table = BrokerTable::default();
    for name in ["x", "y", "z"] {
        table.brokers.insert(name.into(), Broker { name: name.into(), ..Default::default() });
    }
    let mut ports = tandem_edge::rocketmq::BrokerPorts::new(100..103);
    for name in ["z", "y", "x"] {
        let port = ports.port_of(&table, name).unwrap();
        let after_restart =
            tandem_edge::rocketmq::BrokerPorts::new(100..103).broker_at(&table, port);
        for code in [code::POP, code::HEARTBEAT] {
            let dispatch = table.dispatch(&Command::request(code), after_restart.as_deref());
            assert!(matches!(dispatch, Dispatch::Forward(broker) if broker.name == name));
        }
    }
    assert_eq!(ports.broker_at(&table, 99), None);
}
