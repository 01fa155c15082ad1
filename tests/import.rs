//! `tandem import`, on exports and on imitations of the management API.

use std::net::Ipv4Addr;

use axum::http::{HeaderMap, StatusCode, Uri};
use serde_json::{Value, json};
use tandem_lab::{ControlPlane, Lab};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::support::*;

const MANAGEMENT: u16 = 21_673;
/// What `Authorization` holds when there is no user and no password.
const NOBODY: &str = "Basic Og==";

/// Runs `tandem import`, and checks that no output quotes a secret.
struct Importer {
    plane: ControlPlane,
    lab: Lab,
}

/// The fleet that `tandem import` printed, and its warnings.
struct Imported(Value, String);

impl Importer {
    async fn new() -> Self {
        let lab = lab();
        Self { plane: ControlPlane::init(&lab, SINGLE_NODE).await.unwrap(), lab }
    }

    fn file(&self, site: &str, export: &Value, hosts: &str) -> String {
        let path = self.lab.write(&format!("{site}.json"), export.to_string()).unwrap();
        format!("{site}={path}{hosts}")
    }

    async fn import(&self, args: &[&str]) -> Imported {
        let run = self.plane.run(&[&["import", "-o", "json"], args].concat()).await.unwrap();
        assert!(run.ok && !format!("{run:?}").contains("s3cret"), "{run:?}");
        Imported(serde_json::from_str(&run.stdout).unwrap(), run.stderr)
    }

    async fn refused(&self, args: &[&str]) -> String {
        let error = self.plane.refused(&[&["import"], args].concat()).await.unwrap();
        assert!(!error.contains("s3cret"), "{error}");
        error
    }
}

impl Imported {
    fn vhosts(&self) -> Vec<&str> {
        let routes = self.0["route"].as_array().into_iter().flatten();
        routes.map(|route| route["vhost"].as_str().unwrap()).collect()
    }

    fn brokers(&self, cluster: usize, field: &str) -> Vec<&str> {
        let brokers = self.0["cluster"][cluster]["brokers"].as_array().unwrap();
        brokers.iter().map(|broker| broker[field].as_str().unwrap()).collect()
    }

    fn federation(&self) -> &Value {
        &self.0["pair"][0]["federation"]
    }

    fn split_brain(&self) -> &Value {
        &self.0["cluster"][0]["split_brain"]
    }
}

fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

fn export(more: Value) -> Value {
    let base = json!({
        "vhosts": [{ "name": "/" }],
        "users": [{ "name": "tandem", "password_hash": "s3cret", "tags": ["administrator"] }],
        "permissions": [{ "user": "tandem", "vhost": "/" }],
    });
    with(base, more)
}

fn upstream(name: &str, hosts: &[&str]) -> Value {
    let uris: Vec<String> = hosts.iter().map(|host| format!("amqp://u:s3cret@{host}")).collect();
    json!({ "vhost": "/", "component": "federation-upstream", "name": name, "value": { "uri": uris } })
}

/// Returns a federation policy. `from` is an upstream's name, or `set:` and the name of a set of upstreams.
fn policy(name: &str, apply_to: &str, from: &str) -> Value {
    let definition = match from.strip_prefix("set:") {
        Some(set) => json!({ "federation-upstream-set": set }),
        None => json!({ "federation-upstream": from }),
    };
    json!({ "vhost": "/", "name": name, "pattern": name, "apply-to": apply_to, "definition": definition })
}

fn federated(parameters: &[Value], policies: &[Value]) -> Value {
    export(json!({ "parameters": parameters, "policies": policies }))
}

#[tokio::test]
async fn each_vhost_except_the_probes_becomes_a_route() {
    let importer = Importer::new().await;
    let objects = json!({
        "queues": [
            { "name": "q", "vhost": "a" },
            { "name": "tandem.probe", "vhost": "/" },
            { "name": "q", "vhost": "tandem.probe" },
        ],
        "exchanges": [{ "name": "e", "vhost": "b" }],
        "bindings": [{ "source": "amq.topic", "destination": "q", "vhost": "c" }],
        "policies": [{ "name": "p", "vhost": "d" }],
        "permissions": [{ "user": "u", "vhost": "e" }, { "user": "tandem", "vhost": "tandem.probe" }],
        "parameters": [{ "name": "s", "vhost": "f" }],
    });
    for list in
        [json!({}), json!({ "vhosts": [] }), json!({ "vhosts": [{ "name": "tandem.probe" }] })]
    {
        let file = importer.file("dc1", &with(objects.clone(), list), ",mq");
        assert_eq!(importer.import(&[&file]).await.vhosts(), ["a", "b", "c", "d", "e", "f"]);
    }

    let one = json!({ "queues": [{ "name": "q" }] });
    let file = importer.file("dc1", &one, ",mq");
    assert_contains(importer.refused(&[&file]).await, &["export of one vhost", "--vhost"]);
    assert_eq!(importer.import(&[&file, "--vhost", "shop"]).await.vhosts(), ["shop"]);
    let file = importer.file("dc1", &with(one, json!({ "original_vhost_name": "eu" })), ",mq");
    assert_eq!(importer.import(&[&file]).await.vhosts(), ["eu"]);
    let empty = importer.import(&[&importer.file("dc1", &json!({ "vhosts": [] }), ",mq")]).await;
    assert_contains(empty.1, &["gets no route"]);

    for (content, expected) in [
        (json!({ "name": "s3cret" }), "not RabbitMQ's definitions"),
        (json!(["s3cret"]), "not RabbitMQ's definitions"),
        (json!({ "vhosts": "s3cret" }), "vhosts must be a list of objects"),
        (json!({ "vhosts": [{}] }), "must have a name"),
    ] {
        assert_contains(
            importer.refused(&[&importer.file("dc1", &content, ",mq")]).await,
            &[expected],
        );
    }
    let file = importer.file("dc1", &export(json!({})), ",u:s3cret@mq");
    assert_contains(importer.refused(&[&file]).await, &["give each broker of dc1 as HOST"]);
}

#[tokio::test]
async fn only_upstreams_to_the_other_cluster_are_the_pairs_federation() {
    let importer = Importer::new().await;
    let set = |name: &str, upstream: &str| {
        let value = [json!({ "upstream": upstream })];
        json!({ "vhost": "/", "component": "federation-upstream-set", "name": name, "value": value })
    };
    let parameters = [
        upstream("peer", &["B2.dc2:5672/%2f"]),
        upstream("partner", &["partner.example"]),
        upstream("neighbour", &["b1.dc2:5673"]),
        upstream("longer", &["b1.dc2.example"]),
        with(upstream("odd", &[]), json!({ "value": { "uri": "amqp://u:x@s3cret/y@b1.dc2" } })),
        with(upstream("elsewhere", &["b1.dc2"]), json!({ "vhost": "other" })),
        set("ours", "peer"),
        set("theirs", "partner"),
    ];
    let b = importer.file("dc2", &export(json!({})), ",b1.dc2,b2.dc2");
    for (apply_to, from, federation, warning) in [
        ("quorum_queues", "peer", "queue", ""),
        ("exchanges", "set:ours", "exchange", ""),
        ("queues", "set:all", "queue", "amqp://partner.example:5672 is no known address"),
        ("exchanges", "partner", "none", "taken for an outside broker (policy \"p\")"),
        ("exchanges", "set:theirs", "none", "taken for an outside broker"),
        ("queues", "neighbour", "none", "taken for an outside broker"),
        ("queues", "longer", "queue", "whose name is like it"),
        ("queues", "odd", "none", "cannot be told where the upstream \"odd\" leads"),
        ("queues", "elsewhere", "none", "cannot be told"),
    ] {
        let a =
            importer.file("dc1", &federated(&parameters, &[policy("p", apply_to, from)]), ",a1");
        let imported = importer.import(&[&a, &b]).await;
        assert_eq!(imported.federation(), federation, "{from}");
        assert_eq!(imported.1.contains("warning"), !warning.is_empty(), "{}", imported.1);
        assert_contains(imported.1, &[warning]);
    }
}

#[tokio::test]
async fn the_brokers_of_an_export_are_never_guessed() {
    let importer = Importer::new().await;
    let own = [upstream("tandem.link", &["a1.dc1"])];
    let linked = federated(&own, &[policy("tandem.link.default", "exchanges", "tandem.link")]);
    let linked = with(linked, json!({ "original_cluster_name": "rabbit@a1" }));
    let files = |hosts: [&str; 2]| {
        [importer.file("dc1", &linked, hosts[0]), importer.file("dc2", &linked, hosts[1])]
    };
    let [a, b] = files(["", ",b1"]);
    assert_contains(
        importer.refused(&[&a, &b]).await,
        &["does not say where its brokers are", ",HOST,HOST"],
    );
    let [a, b] = files([",a1", ",b1"]);
    assert_eq!(importer.import(&[&a, &b]).await.federation(), "exchange");
}

#[tokio::test]
async fn split_brain_suits_the_number_of_brokers() {
    let importer = Importer::new().await;
    for (hosts, expected) in [(",a", "ignore"), (",a,b", "autoheal"), (",a,b,c", "pause-minority")]
    {
        let imported = importer.import(&[&importer.file("dc1", &export(json!({})), hosts)]).await;
        assert_eq!((imported.split_brain(), &*imported.1), (&json!(expected), ""));
    }
}

/// Serves a management API on `ip`, with `more` in place of the usual answers.
async fn mock_management_api(ip: Ipv4Addr, more: Value) -> String {
    let usual = json!({
        "overview": { "node": "rabbit@inner" },
        "nodes": [{ "name": "rabbit@inner" }],
        "whoami": { "name": "tandem", "tags": ["administrator"] },
        "vhosts": [{ "name": "shop" }, { "name": "tandem.probe" }],
        "users/tandem/permissions": [{ "user": "tandem", "vhost": "shop" }],
        "policies": [],
        "parameters": [],
    });
    let answers = with(usual, more);
    let app = axum::Router::new().fallback(async move |uri: Uri| {
        let path = uri.path().trim_start_matches("/api/");
        let status = match &answers[path] {
            Value::Null => StatusCode::NOT_FOUND,
            answer if answer["error"] == "not_authorised" => StatusCode::UNAUTHORIZED,
            _ if path.starts_with("health") => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::OK,
        };
        (status, answers[path].to_string())
    });
    let listener = TcpListener::bind((ip, MANAGEMENT)).await.unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());
    format!("dc1=http://{ip}:{MANAGEMENT}")
}

fn statistics_off(ports: &[u16]) -> Value {
    json!({
        "health/checks/port-listener/0": { "ports": ports },
        "health/checks/protocol-listener/none": { "protocols": ["amqp", "clustering", "http"] },
    })
}

#[tokio::test]
async fn a_user_that_is_missing_or_lacks_rights_is_reported() {
    let importer = Importer::new().await;
    let user = |name: &str, tags: &str| json!({ "users": [{ "name": name, "tags": tags }] });
    let no_rights = json!({ "permissions": [] });
    for (change, expected) in [
        (user("other", "administrator"), &["has no user tandem", "add_user tandem"][..]),
        (user("tandem", "monitoring"), &["compare the clusters. ", "set_user_tags tandem"]),
        (with(user("tandem", ""), no_rights.clone()), &["administrator tag", "no rights in /"]),
        (with(user("tandem", "x, administrator"), no_rights), &["note: ", "Tandem grants them"]),
        (json!({ "users": [] }), &["lists no users"]),
    ] {
        let imported = importer.import(&[&importer.file("dc1", &export(change), ",mq")]).await;
        assert!(imported.0["cluster"][0]["probe_vhost"].is_null());
        assert_contains(imported.1, expected);
    }

    let live =
        mock_management_api(importer.lab.host().ip, statistics_off(&[MANAGEMENT, 5672])).await;
    let imported = importer.import(&[&format!("{live}/api/#/queues")]).await;
    assert_eq!((imported.vhosts(), &*imported.1), (vec!["shop"], ""));
    assert!(imported.0["cluster"][0]["probe_vhost"].is_null());
    for (change, cause) in [
        (json!({ "whoami": { "tags": ["policymaker"] } }), "lacks the administrator tag"),
        (json!({ "overview": { "error": "not_authorised", "reason": "Login failed" } }), "Login"),
    ] {
        let live = mock_management_api(importer.lab.host().ip, change).await;
        assert_contains(
            importer.refused(&[&live]).await,
            &[cause, "set_user_tags tandem administrator"],
        );
    }
    let secret = live.replace("//", "//u:a,s3cret@");
    assert_contains(importer.refused(&[&secret]).await, &["must not hold a user or password"]);
}

#[tokio::test]
async fn the_amqp_port_is_found_with_statistics_off() {
    let importer = Importer::new().await;
    let ip = importer.lab.host().ip;
    let amqp = TcpListener::bind((ip, 21_672)).await.unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = amqp.accept().await {
            stream.read_exact(&mut [0; 8]).await.unwrap();
            stream.write_all(b"AMQP\0\0\x09\x01").await.unwrap();
        }
    });
    let live = mock_management_api(ip, statistics_off(&[MANAGEMENT, 21_672, 21_675])).await;
    let imported = importer.import(&[&live]).await;
    assert_eq!(imported.brokers(0, "amqp"), [format!("amqp://{ip}:21672")]);
    assert_eq!((imported.split_brain(), &*imported.1), (&json!("ignore"), ""));

    let ip = importer.lab.host().ip;
    let mute = mock_management_api(ip, json!({})).await;
    let imported = importer.import(&[&mute]).await;
    assert_eq!(imported.brokers(0, "amqp"), [format!("amqp://{ip}:5672")]);
    assert_contains(imported.1, &["is a guess", "SITE=URL,HOST:PORT"]);
    let imported = importer.import(&[&format!("{mute},amqps://{ip}:7000")]).await;
    assert_eq!(imported.brokers(0, "amqp"), [format!("amqps://{ip}:7000")]);
    assert_eq!(imported.brokers(0, "management"), [format!("http://{ip}:{MANAGEMENT}")]);
    assert_eq!(imported.1, "");
}

#[tokio::test]
async fn brokers_are_listed_by_name_only_if_they_can_be_reached() {
    let importer = Importer::new().await;
    for has_statistics in [true, false] {
        let [front, inner @ ..] = [(); 4].map(|()| importer.lab.host().ip);
        let names = inner.map(|ip| format!("rabbit@{ip}"));
        let listeners = names.iter().flat_map(|node| {
            [("amqp", 5672), ("http", MANAGEMENT)]
                .map(|(protocol, port)| json!({ "node": node, "protocol": protocol, "port": port }))
        });
        let cluster = json!({
            "nodes": names.iter().map(|name| json!({ "name": name })).collect::<Value>(),
            "overview": {
                "node": names[0],
                "listeners": has_statistics.then(|| listeners.collect::<Value>()),
            },
        });
        let live =
            mock_management_api(front, with(cluster, statistics_off(&[MANAGEMENT, 5672]))).await;
        let back = [upstream("a", &[&inner[1].to_string()])];
        let b = importer.file("dc2", &federated(&back, &[policy("p", "queues", "a")]), ",b1");
        let balanced = importer.import(&[&live, &b]).await;
        assert_eq!(balanced.brokers(0, "amqp"), [format!("amqp://{front}:5672")]);
        assert_eq!(balanced.brokers(0, "management"), [format!("http://{front}:{MANAGEMENT}")]);
        assert_eq!(balanced.split_brain(), "pause-minority");
        assert_eq!(balanced.federation(), "queue");
        assert_contains(balanced.1, &["its 3 brokers cannot be reached", "load balancer"]);

        // These brokers answer with an error if they are sent the password, and would then count as out of
        // reach.
        let app = axum::Router::new().fallback(async |headers: HeaderMap| {
            let is_nobody = headers.get("authorization").is_none_or(|login| login == NOBODY);
            if is_nobody { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR }
        });
        for ip in &inner[..2] {
            let listener = TcpListener::bind((*ip, MANAGEMENT)).await.unwrap();
            tokio::spawn(axum::serve(listener, app.clone()).into_future());
        }
        let direct = importer.import(&[&live]).await;
        let mut expected = inner.map(|ip| format!("amqp://{ip}:5672"));
        expected.sort();
        assert_eq!(direct.brokers(0, "amqp"), expected);
        assert_contains(
            direct.1,
            &[&format!("nothing answers at http://{}:{MANAGEMENT},", inner[2])],
        );
    }
}
