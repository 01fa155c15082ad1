//! A failover, the return and a recovery, told as it happens.

use std::os::unix::fs::PermissionsExt;

use anyhow::ensure;
use tandem_lab::{
    Alarm, Application, Broker, Lab, Layout, PASSWORD, Proxy, Queue, Release, Testbed, USERNAME,
    connect,
};

/// The times are shorter than the defaults, to keep the demo short.
const SETTINGS: &str = r#"failback_after = "5s"
recover_after = "5s"
protect = [{ queues = "^orders" }]"#;
const BACKLOG: u64 = 300;

#[derive(clap::Args)]
pub(crate) struct DemoOptions {
    /// Brokers in each cluster
    #[arg(long, env = "BROKERS", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=7))]
    brokers: u8,
}

/// All that the demo runs. The fields are in the order in which they must stop.
struct Demo {
    application: Application,
    queue: Queue,
    proxy: Proxy,
    testbed: Testbed,
}

impl Demo {
    /// Asks cluster a directly how many messages wait in the application's queue.
    async fn waiting_on_a(&self) -> anyhow::Result<u32> {
        let (connection, channel) =
            connect(&self.testbed.a.brokers[0].amqp(), &self.queue.name, "quorum").await?;
        let passive = lapin::options::QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = channel
            .queue_declare(self.queue.name.as_str().into(), passive, Default::default())
            .await?;
        connection.close(200, "done".into()).await?;
        Ok(queue.message_count())
    }
}

pub(crate) fn step(text: &str) {
    println!("\n== {text}");
}

async fn tandem(testbed: &Testbed, args: &[&str]) -> anyhow::Result<()> {
    println!("$ tandem {}", args.join(" "));
    let run = testbed.plane.run(args).await?;
    print!("{}{}", run.stderr, run.stdout);
    ensure!(run.ok, "the command failed");
    Ok(())
}

async fn set_up(lab: Lab, release: Release, options: &DemoOptions) -> anyhow::Result<Demo> {
    step(&format!(
        "Starting RabbitMQ {} clusters a (dc1) and b (dc2), and five Tandem nodes",
        release.name()
    ));
    let testbed =
        Testbed::start(lab, Layout::RECOMMENDED, release, [options.brokers.into(); 2]).await?;
    tandem(&testbed, &["apply", "-f", &testbed.write_fleet(SETTINGS)?]).await?;
    testbed.wait_until_settled().await?;
    tandem(&testbed, &["status"]).await?;

    step("An ordinary AMQP client in dc1 publishes and consumes, through `tandem proxy`");
    let proxy = Proxy::start(&testbed.lab, &testbed.plane, testbed.lab.host(), "dc1", &[]).await?;
    let queue = Queue::new("quorum");
    let _declared = connect(&proxy.amqp(), &queue.name, "quorum").await?;
    testbed.plane.wait_for_copies("a", &queue.name, 0).await?;
    testbed.wait_until_ready().await?;
    let application = Application::with_client(&proxy.amqp(), &queue).await?;
    proxy.wait_for_confirms_from("a").await?;
    tandem(&testbed, &["route", "get", "orders", "--site", "dc1"]).await?;
    Ok(Demo { application, queue, proxy, testbed })
}

async fn destroy_a(Demo { application, queue, testbed, .. }: &mut Demo) -> anyhow::Result<()> {
    step(
        "The consumer falls behind again. The queue is protected, so b holds a copy of each message",
    );
    application.set_consuming(false);
    let has_backlog = |it: &serde_json::Value| it["copies"].as_u64() >= Some(BACKLOG);
    testbed.plane.wait_for_protection("a", &queue.name, has_backlog).await?;
    tandem(testbed, &["backlog", "status", "a"]).await?;

    step("a is destroyed with its disks. Its messages are recovered on b");
    testbed.a.brokers.iter_mut().try_for_each(Broker::wipe)?;
    testbed.plane.wait_for_recovery("a", "recovered").await?;
    tandem(testbed, &["events", "--kind", "recovery"]).await
}

pub(crate) async fn show(lab: Lab, release: Release, options: &DemoOptions) -> anyhow::Result<()> {
    let mut demo = set_up(lab, release, options).await?;
    let Demo { application, proxy, testbed, .. } = &demo;
    let broker = &testbed.a.brokers[0];

    step("Its consumer falls behind, and a raises a memory alarm");
    application.set_consuming(false);
    application.until("a has a backlog", |counts| counts.lost >= BACKLOG).await?;
    broker.raise(Alarm::Memory).await?;
    proxy.wait_for_confirms_from("b").await?;
    println!("The client's connection is still open, and b confirms its messages.");
    tandem(testbed, &["route", "get", "orders", "--site", "dc1"]).await?;

    step("The consumer reads both clusters, and drains a while it is blocked");
    println!("Waiting on a: {} messages", demo.waiting_on_a().await?);
    application.set_consuming(true);
    application.until("a is drained", |counts| counts.lost == 0).await?;
    testbed.plane.wait_for_health("a", "blocked").await?;
    println!("Waiting on a: {} messages, and it is still blocked", demo.waiting_on_a().await?);

    step("The alarm clears. The messages return once a has been stable");
    broker.clear(Alarm::Memory).await?;
    proxy.wait_for_confirms_from("a").await?;
    tandem(testbed, &["events", "--pair", "main"]).await?;

    destroy_a(&mut demo).await?;

    step("What it cost");
    let counts = demo.application.finish().await?;
    println!("The client saw no error, and never connected again.");
    println!("Longest gap between confirms: {} ms", counts.longest_gap.as_millis());
    println!("Confirmed: {}", counts.confirmed);
    println!("Lost: {}", counts.lost);
    println!(
        "Duplicated: {} (delivery is at least once: a message in flight is sent again)",
        counts.duplicated
    );
    Ok(())
}

pub(crate) async fn play(lab: Lab, release: Release, options: &DemoOptions) -> anyhow::Result<()> {
    let Demo { testbed, proxy, .. } = &mut set_up(lab, release, options).await?;
    let mut script = format!(
        "export TANDEM_CONTEXT={} RABBIT_PASSWORD={PASSWORD}\n",
        quoted(testbed.plane.dir.join("admin.toml"))
    );
    let binary = testbed.plane.command(&[]).get_args().last().map(quoted).unwrap_or_default();
    script += &format!("tandem() {{ {binary} \"$@\"; }}\n");
    for cluster in [&testbed.a, &testbed.b] {
        script +=
            &format!("ctl_{}() {{ {} \"$@\"; }}\n", cluster.name, rabbitmqctl(&cluster.brokers[0]));
    }
    let path = testbed.lab.write("play.sh", script)?;
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600))?;

    step("It is yours until you press Ctrl-C. In another terminal:");
    let pid = testbed.a.brokers[0].process()?.id();
    println!(
        "  source {path}
  tandem route watch orders --site dc1 &
  ctl_a set_vm_memory_high_watermark absolute 1MB   # raise an alarm
  ctl_a set_vm_memory_high_watermark 0.4            # clear it
  kill -STOP {pid}; sleep 5; kill -CONT {pid}       # freeze a broker of a
  tandem switch main --to b
  tandem explain orders

Your own client can use the proxy: {}
The fleet file and the logs are in {}.
RabbitMQ's own pages: {} and {}, as {USERNAME} / {PASSWORD}.",
        proxy.url(),
        testbed.lab.dir().display(),
        testbed.a.brokers[0].management(),
        testbed.b.brokers[0].management(),
    );
    std::future::pending().await
}

fn quoted(word: impl AsRef<std::ffi::OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

fn rabbitmqctl(broker: &Broker) -> String {
    let command = broker.command("rabbitmqctl");
    let variables = command
        .get_envs()
        .filter_map(|(name, value)| Some(format!("{}={}", name.display(), quoted(value?))));
    format!("env {} rabbitmqctl", variables.collect::<Vec<_>>().join(" "))
}
