//! Tells an application's team how to connect to a topic, with programs that run.

use askama::Template;
use tandem_core::apps::Grant;
use tandem_core::base::RouteName;
use tandem_core::fleet::Topic;
use tandem_core::tokens::TokenSpec;
use tandem_proto::v1 as api;
use tandem_wire::Wire;
use tonic::Status;

use super::auth::check_covered;
use super::validate::{check_name, refuse};
use crate::node::Node;
use crate::node::keys::key_id;

/// What stands in a program while no proxy runs.
const UNKNOWN_PROXY: &str = "amqp://PROXY-HOST:5672";
const PROXIES_SHOWN: usize = 100;

/// What the programs use. A producer has a `routing_key`, and a consumer a `queue`.
#[derive(Clone, Copy)]
struct Names<'a> {
    url: &'a str,
    site: &'a str,
    application: &'a str,
    topic_key: &'a str,
    topic: &'a str,
    routing_key: Option<&'a str>,
    queue: Option<&'a str>,
}

/// Returns a string literal for Python and Java.
fn text(value: &str) -> String {
    serde_json::Value::from(value).to_string()
}

#[derive(Template)]
#[template(path = "snippets/python.txt")]
struct Python<'a> {
    it: Names<'a>,
}

#[derive(Template)]
#[template(path = "snippets/spring.txt")]
struct Spring<'a> {
    it: Names<'a>,
}

#[derive(Template)]
#[template(path = "snippets/sdk.txt")]
struct Sdk<'a> {
    it: Names<'a>,
}

/// Returns a routing key that reaches a queue of the topic: one that the grant may read, if there is any.
fn example_key(topic: &Topic, grant: &Grant) -> String {
    let own = topic.bindings.iter().find(|it| Some(&it.queue) == grant.queues.first());
    let key = own.or(topic.bindings.first()).map_or("", |it| &it.routing_key);
    let is_wildcard = |word: &str| topic.exchange_type == "topic" && ["*", "#"].contains(&word);
    Vec::from_iter(key.split('.').map(|word| if is_wildcard(word) { "example" } else { word }))
        .join(".")
}

pub(super) async fn describe(
    node: &Node,
    caller: &TokenSpec,
    request: api::DescribeAccessRequest,
) -> Result<api::DescribeAccessResponse, Status> {
    check_name("topic", &request.topic)?;
    let (application, name) =
        (check_covered(caller, request.application)?, RouteName::from(request.topic));
    let all = api::ListEdgesRequest::default();
    let (_, edges, members) =
        tokio::join!(node.consensus.catch_up(), node.gather_edges(&all), node.consensus.members());
    let proxies = edges.into_iter().filter(|it| it.connected && !it.url.is_empty());
    let mut proxies =
        Vec::from_iter(proxies.map(|it| api::ProxyAddress { site: it.site, url: it.url }));
    proxies.sort_by_cached_key(|it| (it.site.clone(), it.url.clone()));
    proxies.dedup();
    proxies.truncate(PROXIES_SHOWN);

    let state = node.store.state();
    let grant = state.apps().grant(application.as_str(), name.as_str()).map_err(refuse)?;
    let route = state.fleet().route(name.as_str()).map_err(refuse)?;
    let topic =
        route.topic.as_deref().ok_or_else(|| Status::not_found("that route is not a topic"))?;
    let (topic_key, routing_key) =
        (key_id(&application, &name).to_string(), example_key(topic, grant));
    let first_site = state.fleet().traffic_sites().next().map_or("", |(site, _)| site.as_str());
    let it = Names {
        url: proxies.first().map_or(UNKNOWN_PROXY, |it| &it.url),
        site: proxies.first().map_or(first_site, |it| &it.site),
        application: application.as_str(),
        topic_key: &topic_key,
        topic: name.as_str(),
        routing_key: grant.produces.then_some(&routing_key),
        queue: grant.queues.first().map(String::as_str),
    };
    let nodes = members.iter().filter(|it| !it.member.witness).map(|it| text(&it.member.address));
    let context = format!("endpoints = [{}]\nca = \"ca.pem\"", Vec::from_iter(nodes).join(", "));
    let snippets = [
        ("spring", "Hello.java", Spring { it }.to_string()),
        ("python", "hello.py", Python { it }.to_string()),
        ("sdk", "main.rs", Sdk { it }.to_string()),
        ("sdk-context", "tandem.toml", context),
    ];
    Ok(api::DescribeAccessResponse {
        vhost: route.spec.vhost.clone(),
        exchange: name.to_string(),
        exchange_type: topic.exchange_type.clone(),
        bindings: topic.bindings.to_wire(),
        produces: grant.produces,
        consumes: grant.queues.clone(),
        snippets: snippets
            .map(|(kind, file, text)| api::Snippet { kind: kind.into(), file: file.into(), text })
            .into(),
        topic_key,
        routing_key,
        proxies,
    })
}
