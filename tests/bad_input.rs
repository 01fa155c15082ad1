//! Mistakes are reported with their line and field, quote no secret, and change nothing.

use tandem_lab::ControlPlane;

use crate::support::*;

#[tokio::test]
async fn a_mistake_in_a_fleet_file_is_reported_with_its_line_and_field() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let revision = testbed.revision().await;
    let password = r#"password_env = "RABBIT_PASSWORD""#;
    let long = format!("name = \"{}\"", "x".repeat(256));
    let cases = [
        (
            r#"kind = "rabbitmq""#,
            r#"kind = "kafka""#,
            "line 3: cluster[0].kind: must be one of rabbitmq",
        ),
        (
            r#"site = "dc1""#,
            r#"site = "dc9""#,
            "line 4: cluster[0].site: dc9 is not a site for brokers; those are dc1, dc2",
        ),
        ("split_brain", "split_brian", "line 5: cluster[0].split_brian: unknown field"),
        ("username = \"tandem\"\n", "", "line 1: cluster[0].username: must not be empty"),
        (
            password,
            r#"password_env = "NOT_SET""#,
            "line 7: cluster[0].password_env: the environment variable NOT_SET is not set",
        ),
        (password, r#"password_file = "hunter2""#, "line 7: cluster[0].password_file: "),
        (password, "password = hunter2", "line 7: password: "),
        (password, "password = \"hunter2", "line 7: password: "),
        (password, "password = 20262026", "line 7: cluster[0].password: must be text in quotes"),
        (password, r#"password_env = "hunter2""#, "line 7: cluster[0].password_env: "),
        (password, "ca_pem = \"hunter2\"", "line 7: cluster[0].ca_pem: holds no PEM certificate"),
        (
            "amqp://",
            "amqp://guest:hunter2@",
            "line 8: cluster[0].brokers[0].amqp: must not hold a user or password",
        ),
        (
            "brokers = [",
            "brokers = [\"amqp://guest:hunter2@h\", ",
            "line 8: cluster[0].brokers[0]: must be a table",
        ),
        (r#"["a", "b"]"#, r#"["a", "c"]"#, "line 21: pair[0].clusters: no cluster is named c"),
        (r#""30s""#, r#""soon""#, "line 22: pair[0].failback_after: must be a time such as"),
        (r#""30s""#, r#""100years""#, "line 22: pair[0].failback_after: must be from"),
        (r#"name = "orders""#, &long, "line 26: route[0].name: has 256 bytes; the limit is 255"),
        ("main = 100", "main = -1", "line 28: route[0].pairs.main: must be a whole number"),
        ("main = 100", "mian = 100", "line 28: route[0].pairs: no pair is named mian"),
    ];
    for (old, new, expected) in cases {
        // The new route shows that nothing of a refused file is applied.
        let text = testbed.fleet.replacen(old, new, 1)
            + "[[route]]\nname = \"new\"\npairs = { main = 1 }\n";
        let error = testbed
            .plane
            .refused(&["apply", "-f", &testbed.lab.write("bad.toml", text).unwrap()])
            .await
            .unwrap();
        assert_contains(&error, &[&format!("bad.toml, {expected}")]);
        assert!(!error.contains("hunter2") && !error.contains("20262026"), "{error}");
    }
    assert_eq!(testbed.revision().await, revision);
}

#[tokio::test]
async fn an_unreadable_empty_or_huge_fleet_file_is_refused() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let revision = testbed.revision().await;
    let many: String = (0..5_000)
        .map(|i| format!("[[route]]\nname = \"r{i}\"\npairs = {{ none = 1 }}\n"))
        .collect();
    let nested = format!("a = {}", "[".repeat(100_000));
    for (content, expected) in [
        (&b"# caf\xe9\n"[..], "line 1: is not UTF-8"),
        ("[[site]]\nname\u{a0}= \"dc2\"\n".as_bytes(), "no-break"),
        ("[[site]]\nname = “dc2”\n".as_bytes(), "curly quotes"),
        (many.as_bytes(), " more"),
        (nested.as_bytes(), "line 1"),
        (b" \n", "is empty"),
    ] {
        assert_contains(
            testbed
                .plane
                .refused(&[
                    "apply",
                    "--prune",
                    "-f",
                    &testbed.lab.write("bad.toml", content).unwrap(),
                ])
                .await
                .unwrap(),
            &[expected],
        );
    }
    assert_contains(
        testbed.plane.refused(&["apply", "-f", "/dev/zero"]).await.unwrap(),
        &["larger than the limit"],
    );
    assert_eq!(testbed.revision().await, revision);
}

#[tokio::test]
async fn a_mistake_in_a_node_file_is_reported_before_any_data_is_written() {
    let lab = lab();
    let plane = ControlPlane::init(&lab, tandem_lab::Layout::SMALL).await.unwrap();
    let path = plane.nodes[0].dir.join("node.toml");
    let whole = std::fs::read_to_string(&path).unwrap();
    let cases = [
        ("format = 1", "format = 2", "line 1: format: this release reads format 1"),
        ("format = 1", "format = 1\nheartbeat_ms = 1", "line 2: heartbeat_ms: must be from"),
        ("format = 1", "format = 1\nlisten = \"nowhere\"", "line 2: listen: must be HOST:PORT"),
        ("data_dir", "datadir", "line 5: datadir: unknown field"),
        (":21400", ":21401", "line 4: address: differs from this node's entry"),
        ("seal.key", "ca.pem", "line 6: seal_key: the file must hold 128 hex digits"),
        ("node.pem", "../dc2-1/node.pem", "line 10: tls.certificate: "),
        ("node.key", "../dc2-1/node.key", "line 11: tls.key: "),
    ];
    for (old, new, expected) in cases {
        std::fs::write(&path, whole.replacen(old, new, 1)).unwrap();
        assert_contains(
            plane.refused(&["serve", "--config", path.to_str().unwrap()]).await.unwrap(),
            &[&format!("node.toml, {expected}")],
        );
    }
    assert!(!plane.nodes[0].dir.join("data").exists());
}

#[tokio::test]
async fn a_mistake_in_the_flags_of_init_writes_nothing() {
    let lab = lab();
    let plane = ControlPlane::init(&lab, SINGLE_NODE).await.unwrap();
    let (taken, fresh) = (plane.dir.to_str().unwrap(), lab.dir().join("fresh"));
    assert_contains(
        plane.refused(&["init", "--dir", taken, "--site", "dc1=127.0.0.1:1"]).await.unwrap(),
        &["set up there already"],
    );
    let cases = [
        (&["--site", "dc1=localhost"][..], "must be HOST:PORT"),
        (&["--site", "../x=127.0.0.1:1"], "the site's name"),
        (&["--site", "dc1=127.0.0.1:65500"], "no room for HTTPS"),
        (&["--site", "dc1=127.0.0.1:7000,127.0.0.1:7100"], "would be used twice"),
        (&["--site", "dc1=127.0.0.1:1", "--witness", "dc1=127.0.0.1:2"], "given twice"),
    ];
    for (args, expected) in cases {
        assert_contains(
            plane
                .refused(&[&["init", "--dir", fresh.to_str().unwrap()], args].concat())
                .await
                .unwrap(),
            &[expected],
        );
    }
    assert!(!fresh.exists());
}

#[tokio::test]
async fn a_keyword_is_read_in_any_case_and_with_any_separator() {
    let testbed = BrokerlessTestbed::start(SINGLE_NODE).await;
    let file = |[kind, split, mode, links, sync, back, exchange, queue, to, spread]: [&str; 10]| {
        let pair = format!(
            r#"mode = "{mode}"
federation = "{links}"
sync = "{sync}"
failback_after = "{back}"
exchange = [{{ name = "e", type = "{exchange}" }}, {{ name = "f", type = "x-Mine" }}]
queue = [{{ name = "q", type = "{queue}" }}]
policy = [{{ name = "p", pattern = "^q", apply_to = "{to}", definition = {{ max-length = 9 }} }}]

[[pair]]
name = "second"
clusters = ["c"]
mode = "Single_Active"
federation = "None"
failback_after = "45 Seconds"
"#
        );
        let third = testbed.fleet.split("\n\n").next().unwrap_or_default();
        let text = format!("{}\n{}", testbed.fleet, third.replace("\"a\"", "\"c\""))
            .replace("rabbitmq", kind)
            .replace("autoheal", split)
            .replace("failback_after = \"30s\"\nsync = \"off\"\n", &pair)
            .replace("vhost = \"/\"", &format!("spread = \"{spread}\""));
        testbed.lab.write("words.toml", text).unwrap()
    };
    let typed = [
        "RabbitMQ",
        "pause_minority",
        "Active Active",
        " QUEUE ",
        "Report_Only",
        "Never ",
        "Topic",
        "Mirrored",
        "Classic-Queues",
        "ROUTING_KEY",
    ];
    let plain = [
        "rabbitmq",
        "pause-minority",
        "active-active",
        "queue",
        "report-only",
        "never",
        "topic",
        "mirrored",
        "classic_queues",
        "routing-key",
    ];
    testbed.plane.ok(&["apply", "-f", &file(typed)]).await.unwrap();
    let export = testbed.plane.ok(&["export"]).await.unwrap();
    for word in plain.iter().chain(&["single-active", "none", "45s", "x-Mine"]) {
        assert_contains(&export, &[&format!("= \"{word}\"")]);
    }
    assert_contains(
        testbed.plane.ok(&["apply", "-f", &file(plain)]).await.unwrap(),
        &["No changes"],
    );
}
