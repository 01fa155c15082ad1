//! Merging the answers of two management APIs.
#![allow(clippy::unwrap_used)]

use serde_json::{Value, json};
use tandem_edge::management::{
    Handling, ListQuery, Merger, Resource, for_quorum_cluster, for_second_cluster, handling,
};

fn query(resource: Resource, text: &str) -> Result<ListQuery, (&'static str, String)> {
    let parameters = text
        .split('&')
        .filter_map(|it| it.split_once('='))
        .map(|(name, it)| (name.into(), it.into()));
    ListQuery::new(Merger { resource, links_exchanges: false }, parameters.collect())
}

fn queues(all: &[(&str, u64)]) -> Vec<Value> {
    all.iter()
        .map(|(name, messages)| json!({ "vhost": "/", "name": name, "messages": messages }))
        .collect()
}

#[test]
fn figures_are_added_and_settings_are_the_first_clusters() {
    let queue = |kind: &str, messages: u64, rate: f64| {
        json!({
            "type": kind, "messages": messages, "consumers": 1, "arguments": { "x-max-length": 9 },
            "message_stats": { "publish_details": { "rate": rate, "samples": [{ "timestamp": 5, "sample": messages }] } },
        })
    };
    let merger = Merger { resource: Resource::Queues, links_exchanges: false };
    let mut expected = queue("classic", 57, 2.0);
    expected["consumers"] = 2.into();
    assert_eq!(
        merger.merge_objects(vec![queue("classic", 50, 1.5), queue("quorum", 7, 0.5)]),
        expected
    );
    assert_eq!(merger.merge_objects(vec![json!({}), json!({ "messages": 7 })])["messages"], 7);
}

#[test]
fn a_list_is_sorted_and_paged_after_it_is_merged() {
    let lists = || {
        vec![
            queues(&[("a", 4), ("b", 1), ("tandem.link.overflow", 9)]),
            queues(&[("b", 5), ("tandem.gen-c", 2)]),
        ]
    };
    let query = |text| query(Resource::Queues, text);
    let page = query("page=1&page_size=2&sort=messages&sort_reverse=true&columns=name").unwrap();
    let expected = json!({
        "total_count": 3, "item_count": 2, "filtered_count": 3, "page": 1, "page_size": 2, "page_count": 2,
        "items": [{ "name": "b" }, { "name": "a" }],
    });
    assert_eq!(page.with_columns(page.merge(lists(), 0).unwrap()), expected);
    assert!(
        query("page=3&page_size=2")
            .unwrap()
            .merge(lists(), 0)
            .unwrap_err()
            .1
            .starts_with("Page out of range")
    );
    assert!(query("page=18446744073709551615").unwrap().merge(lists(), 0).is_err());
    assert!(["page=0", "page=x", "page=1&page_size=501"].iter().all(|text| query(text).is_err()));

    let second = query("page=2&page_size=1").unwrap();
    let mut page = second.merge(lists(), 0).unwrap();
    assert_eq!(
        Vec::from_iter(lists().iter().flat_map(|it| second.pages_with(&page, it))),
        [(2, 1), (1, 1)]
    );
    second.fill_page(&mut page, lists());
    assert_eq!(page["items"], json!(queues(&[("b", 6)])));
}

#[test]
fn a_translated_queue_is_shown_as_it_was_declared() {
    let declared = json!({ "durable": true, "arguments": { "x-queue-mode": "lazy" } });
    let stored: Value = serde_json::from_slice(
        &for_quorum_cluster(&["queues", "/", "q"], declared.to_string().as_bytes()).unwrap(),
    )
    .unwrap();
    assert_eq!(stored["arguments"]["x-queue-type"], "quorum");
    assert_eq!(
        Merger { resource: Resource::Queues, links_exchanges: false }.merge_objects(vec![stored]),
        declared
    );

    let definitions = json!({
        "queues": [{ "name": "transient" }],
        "policies": [{ "definition": { "ha-mode": "all" } }, { "definition": { "queue-mode": "lazy", "expires": 1 } }],
    });
    let translated =
        for_quorum_cluster(&["definitions"], definitions.to_string().as_bytes()).unwrap();
    assert_eq!(
        translated,
        br#"{"queues":[{"name":"transient"}],"policies":[{"definition":{"expires":1}}]}"#
    );
}

#[test]
fn each_request_goes_where_it_takes_effect_once() {
    let handle = |line: &str| {
        let (method, path) = line.split_once(' ').unwrap();
        handling(method, &Vec::from_iter(path.split('/')), path.contains("/v"))
    };
    for (line, expected) in [
        ("PUT policies/v/p", Handling::WriteOne),
        ("PUT users/u", Handling::WriteOne),
        ("PUT policies/other/p", Handling::WriteAll),
        ("PUT parameters/shovel/other/s", Handling::WriteOne),
        ("DELETE parameters/shovel/other/s", Handling::WriteAll),
        ("DELETE parameters/federation-upstream/v/u", Handling::WriteAll),
        ("DELETE queues/v/q/contents", Handling::WriteAll),
        ("DELETE bindings/v/e/x/q/q/tandem.key", Handling::WriteAll),
        ("GET queues/v/q/bindings", Handling::Read(Resource::Bindings)),
        ("GET queues/v/tandem.gen-1", Handling::Read(Resource::Queues)),
        ("GET users/tandem.link.1", Handling::Hide),
        ("GET feature-flags", Handling::ReadOne),
    ] {
        assert_eq!(handle(line), expected, "{line}");
    }
    for line in [
        "PUT cluster-name",
        "POST rebalance/queues",
        "DELETE vhosts/v",
        "PUT exchanges/v/tandem.synced",
        "POST queues/v/q/actions",
    ] {
        assert!(matches!(handle(line), Handling::Refuse(_)), "{line}");
    }
}

#[test]
fn an_import_gives_the_second_cluster_no_shovel_and_no_name() {
    let global = [json!({ "name": "cluster_name" }), json!({ "name": "mqtt" })];
    let definitions = json!({ "parameters": [{}], "global_parameters": global }).to_string();
    assert_eq!(
        for_second_cluster(definitions.as_bytes()).unwrap(),
        br#"{"global_parameters":[{"name":"mqtt"}]}"#
    );
}
