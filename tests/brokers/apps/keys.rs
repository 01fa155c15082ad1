//! What a key reaches, and for how long.

use lapin::ExchangeKind;
use lapin::options::{BasicGetOptions, ExchangeDeclareOptions};
use tandem_lab::{Application, Key, PATIENCE, eventually};
use tandem_proto::v1::ResolveRequest;
use tandem_proto::v1::routing_client::RoutingClient;
use tandem_sdk::{Error, Message};

use super::*;

pub(super) async fn reach_every_granted_topic_and_no_other(company: &Company, shop: &Key) {
    let proxy = company.proxy.address();
    let (connection, channel) = shop.connect(&proxy).await.unwrap();
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    for topic in ["sales", "mail"] {
        let queue = format!("{topic}.q");
        channel
            .exchange_declare(topic.into(), ExchangeKind::Topic, durable, Default::default())
            .await
            .unwrap();
        channel
            .queue_declare(
                queue.as_str().into(),
                QueueDeclareOptions::durable(),
                Default::default(),
            )
            .await
            .unwrap();
        channel
            .queue_bind(
                queue.as_str().into(),
                topic.into(),
                queue.as_str().into(),
                Default::default(),
                Default::default(),
            )
            .await
            .unwrap();
        publish(&channel, topic, &queue).await.unwrap();
    }
    assert_eq!(
        [depth(&company.stand.a, "sales.q").await, depth(&company.spare.c, "mail.q").await],
        [1, 1]
    );
    assert_has(
        publish(&channel, "amq.topic", "x").await.unwrap_err(),
        &["'shop' may not publish to exchange 'amq.topic'"],
    );
    let channel = connection.create_channel().await.unwrap();
    let refusal =
        channel.basic_get("sales.q".into(), BasicGetOptions::default()).await.unwrap_err();
    assert_has(refusal.to_string(), &["'shop' may not consume from queue 'sales.q'"]);
}

pub(super) async fn gain_nothing_by_going_round_the_edge(company: &Company, shop: &Key) {
    let plane = &company.stand.plane;
    let broker = company.stand.a.brokers[0].name();
    let (_direct, channel) = shop.connect(&broker).await.unwrap();
    assert_has(publish(&channel, "", "sales.q").await.unwrap_err(), &["ACCESS_REFUSED"]);
    let (_direct, channel) = shop.connect(&broker).await.unwrap();
    let refusal =
        channel.basic_get("sales.q".into(), BasicGetOptions::default()).await.unwrap_err();
    assert_has(refusal.to_string(), &["ACCESS_REFUSED"]);

    crate::tokens::assert_may_call(plane, &shop.secret, &crate::tokens::EDGE).await;
    let context = plane.context("proxy").unwrap().with_key(&shop.user, &shop.secret).unwrap();
    let mut routing = RoutingClient::new(context.connect(&plane.nodes[0].address()).await.unwrap());
    for (route, is_own) in [("mail", true), ("orders", false)] {
        let request = ResolveRequest { route: route.into(), site: "dc1".into(), up_to_date: true };
        assert_eq!(routing.resolve(request).await.is_ok(), is_own);
    }
}

pub(super) async fn follow_their_applications_grants(company: &Company, shop: &Key) {
    let (plane, proxy) = (&company.stand.plane, company.proxy.address());
    let till = plane.key("issue", "till", "mail").await.unwrap();
    let sdk = till.sdk(plane, "dc2").unwrap();
    for topic in ["sales", "mail"] {
        let mut consumer = sdk.consumer(topic, &format!("{topic}.q"), 1).await.unwrap();
        let delivery = consumer.next().await.unwrap().unwrap();
        assert_eq!(delivery.message.body, format!("{topic}.q"));
        delivery.ack();
    }
    assert_has(
        sdk.producer("sales").await.unwrap_err().to_string(),
        &["'till' may not publish to exchange 'sales'"],
    );
    sdk.shutdown().await;
    let impostor = Key { app: "till".into(), ..shop.clone() }.sdk(plane, "dc1").unwrap();
    assert_has(impostor.producer("sales").await.unwrap_err().to_string(), &["shop", "till"]);

    // A later grant reaches a connection that is open, and so does its withdrawal.
    let (_connection, channel) = shop.connect(&proxy).await.unwrap();
    plane.grant("--topic mail --consumer shop").await.unwrap();
    let _consumer = channel
        .basic_consume("mail.q".into(), "".into(), Default::default(), Default::default())
        .await
        .unwrap();
    company
        .until("usage --app shop --topic mail", |usage| {
            usage["grants"][0]["instances"][0]["edge"] == company.proxy.name
        })
        .await;
    let (direct, around) = shop.connect(&company.spare.c.brokers[0].name()).await.unwrap();
    let _direct_consumer = around
        .basic_consume("mail.q".into(), "".into(), Default::default(), Default::default())
        .await
        .unwrap();
    company.say("access withdraw --app shop --topic mail").await;
    eventually("the channel is closed", async || {
        (!channel.status().connected() && !direct.status().connected())
            .then_some(())
            .ok_or(anyhow::anyhow!("it is open"))
    })
    .await
    .unwrap();
    plane.grant("--topic mail --producer shop --consumer shop --rate 10").await.unwrap();
    plane.grant("--topic sales --consumer shop").await.unwrap();
}

pub(super) async fn serve_spring_boot(company: &Company, key: &Key) {
    let (host, port) = company
        .proxy
        .address()
        .split_once(':')
        .map(|(host, port)| (host.to_owned(), port.to_owned()))
        .unwrap();
    let settings =
        [("host", &host), ("port", &port), ("username", &key.user), ("password", &key.secret)];
    let mut command = tokio::process::Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/clients/run"
    ));
    command
        .arg("boot")
        .args(settings.map(|(name, value)| format!("--spring.rabbitmq.{name}={value}")));
    let output =
        tokio::time::timeout(PATIENCE, command.kill_on_drop(true).output()).await.unwrap().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && !printed.contains("ERROR"), "{printed}");
    assert_has(printed, &["got a sale", "got a letter"]);
}

pub(super) async fn are_rotated_and_revoked(company: &Company, first: &Key) {
    let (plane, proxy, broker) =
        (&company.stand.plane, company.proxy.address(), company.stand.a.brokers[0].name());
    let old = Application::with_key(&proxy, first).await.unwrap();
    let second = plane.key("rotate --overlap 1h", "shop", "sales").await.unwrap();
    old.flows().await.unwrap();
    second.connect(&proxy).await.unwrap();
    let third = plane.key("rotate --overlap 1s", "shop", "sales").await.unwrap();
    assert_has(
        old.until("its secret runs out", |_| false).await.unwrap_err().to_string(),
        &["run out"],
    );

    let producer = third.sdk(plane, "dc2").unwrap().producer("sales").await.unwrap();
    let (relayed, _channel) = third.connect(&proxy).await.unwrap();
    let url = format!("amqp://{}.3:{}@{broker}/%2f", third.user, third.secret);
    let direct = Connection::connect(&url, Default::default()).await.unwrap();
    let revoked = company.say("key revoke --app shop --topic sales").await;
    assert_eq!(
        [&revoked["pending_clusters"], &revoked["pending_edges"]],
        [&serde_json::json!([]); 2]
    );
    eventually("its connections end", async || {
        let sent = producer.send(Message::new("sales", "sales.q", "0")).await;
        anyhow::ensure!(
            matches!(sent, Err(Error::Refused { code: 403, .. })),
            "the SDK gives {sent:?}"
        );
        anyhow::ensure!(!relayed.status().connected(), "the proxy's client is connected");
        anyhow::ensure!(!direct.status().connected(), "the broker's client is connected");
        Ok(())
    })
    .await
    .unwrap();
    for (key, address) in [(first, &broker), (first, &proxy), (&third, &proxy)] {
        assert!(key.connect(address).await.is_err(), "{address}");
    }

    let right = plane.key("issue", "shop", "sales").await.unwrap();
    let guess = async |number: u32| {
        let wrong = Key { secret: format!("tdk_{number}"), ..right.clone() };
        wrong.connect(&proxy).await.unwrap_err().to_string()
    };
    eventually("guesses are refused unread", async || {
        let first: u16 = rand::random();
        let answers =
            futures::future::join_all((0..20).map(|more| guess(u32::from(first) + more))).await;
        anyhow::ensure!(
            answers.iter().any(|answer| answer.contains("too many wrong keys")),
            "{answers:?}"
        );
        Ok(())
    })
    .await
    .unwrap();
    eventually("the right key works", async || right.connect(&proxy).await).await.unwrap();
    let logs = std::fs::read_to_string(plane.nodes[0].dir.with_extension("log")).unwrap()
        + &company.proxy.process.output();
    assert!(!logs.contains("tdk_"), "{logs}");
}

pub(super) async fn outlast_the_control_plane(company: &mut Company) {
    let plane = &company.stand.plane;
    let (kept, revoked) =
        (plane.topic("kept", "main").await.unwrap(), plane.topic("gone", "main").await.unwrap());
    let address = company.proxy.address();
    Application::with_key(&address, &kept).await.unwrap().finish().await.unwrap();
    let open = Application::with_key(&address, &revoked).await.unwrap();
    // It is the proxy's report that says which keys it lets in.
    company.until("usage --app gone", |usage| usage["grants"][0]["instances"][0].is_object()).await;
    company.proxy.process.freeze();
    let answer = company.say("key revoke --app gone --topic gone").await;
    assert_eq!(answer["pending_edges"][0], company.proxy.name);
    company.proxy.process.thaw();
    open.until("it is closed", |_| false).await.unwrap_err();
    company
        .until("key list --app gone", |list| list["keys"][0]["pending_edges"][0].is_null())
        .await;

    company.stand.plane.nodes.iter_mut().for_each(|node| node.process().unwrap().kill());
    company.proxy.restart().await.unwrap();
    let application = Application::with_key(&address, &kept).await.unwrap();
    application.flows().await.unwrap();
    application.finish().await.unwrap();
    let wrong = Key { secret: "tdk_0".into(), ..kept };
    let (wrong, revoked) = tokio::join!(wrong.connect(&address), revoked.connect(&address));
    assert!(wrong.is_err() && revoked.is_err());
}

pub(super) async fn a_repeated_request_never_brings_one_back(company: &Company) {
    use tandem_proto::v1::access_client::AccessClient;
    use tandem_proto::v1::admin_client::AdminClient;
    use tandem_proto::v1::{ChangeOptions, CreateTokenRequest, IssueKeyRequest, Role};

    let plane = &company.stand.plane;
    company.say("key revoke --app shop --topic sales").await;
    let secret = plane.token("first", "operator").await.unwrap();
    let issue = async || {
        let options = Some(ChangeOptions { request_id: "once".into(), ..Default::default() });
        let request = IssueKeyRequest {
            options,
            application: "shop".into(),
            topic: "sales".into(),
            overlap_ms: None,
        };
        let mut access = AccessClient::new(plane.connect_as(0, &secret).await.unwrap());
        access.issue_key(request).await.map(|answer| answer.into_inner().secret_key)
    };
    let issued = issue().await.unwrap();
    assert_eq!(issue().await.unwrap(), issued);
    let connection = plane.connect_as(0, &issued).await.unwrap();
    let large = tandem_lab::call_raw(&connection, "Routing/Watch", vec![0; 1 << 20].into()).await;
    assert_has(large.unwrap_err().message(), &["may have 262144 bytes"]);
    company.say("key revoke --app shop --topic sales").await;
    assert_has(issue().await.unwrap_err().message(), &["has ended"]);

    // Receipts go by a token's name, so this is as if 100,000 changes had pushed that one out.
    company.say("token revoke first").await;
    let (name, secret_sha256) = ("second".into(), tandem_server::token_hash(&secret).into());
    let request = CreateTokenRequest {
        name,
        role: Role::Operator.into(),
        secret_sha256,
        ..Default::default()
    };
    AdminClient::new(plane.connect(0).await.unwrap()).create_token(request).await.unwrap();
    assert_ne!(issue().await.unwrap(), issued);
    company.say("key revoke --app shop --topic sales").await;
}
