//! `tandem access`: requests for access to topics, and the decisions on them.

use std::path::PathBuf;

use anyhow::ensure;
use base64::Engine;
use serde_json::json;
use tandem_proto::v1 as api;
use tandem_textfile::TextFile;

use super::key::GrantArgs;
use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::{apps, outcome};
use crate::rpc::Remote;

#[derive(clap::Subcommand)]
pub(crate) enum Access {
    /// Request a new topic, or more access to an existing one. The request waits for approval
    Request(Request),
    /// List the requests, and whether each was approved or rejected
    List {
        /// Show only the requests that wait for a decision
        #[arg(long)]
        pending: bool,
    },
    /// Approve a request, and wait until its topic can be used
    Approve {
        #[command(flatten)]
        decision: Decision,
        /// Show what would be granted and where the topic would be placed, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Reject a request. --reason is required
    Reject(Decision),
    /// Take away an application's access to a topic, and revoke its key for that topic
    Withdraw(GrantArgs),
    /// Post each request to a ticket system, which can then approve or reject it
    Webhook(Webhook),
}

#[derive(clap::Args)]
pub(crate) struct Request {
    /// The topic's name, which is also the name of its exchange
    #[arg(long)]
    topic: String,
    /// A queue of the topic that the consumers may read. Repeat for each queue [default: all the topic's
    /// queues]
    #[arg(long)]
    queue: Vec<String>,
    /// Bind a queue to the exchange with this routing key. Repeat for each binding. A new queue without one
    /// is bound by its own name
    #[arg(long, value_name = "QUEUE=KEY", value_parser = binding)]
    bind: Vec<api::TopicBinding>,
    /// An application that may publish to the topic. Repeat for each application
    #[arg(long, value_name = "APP")]
    producer: Vec<String>,
    /// An application that may consume from the topic. Repeat for each application
    #[arg(long, value_name = "APP")]
    consumer: Vec<String>,
    /// How many messages a second the producers expect to send, in total
    #[arg(long, value_name = "N")]
    rate: Option<u64>,
    /// The pair to place the topic on [default: Tandem chooses]
    #[arg(long)]
    pair: Option<String>,
    /// The vhost to create the topic in [default: /]
    #[arg(long)]
    vhost: Option<String>,
    /// The exchange's type: topic, direct or fanout [default: topic]
    #[arg(long = "type", value_name = "TYPE")]
    exchange_type: Option<String>,
    /// Take over an exchange and queues that already exist, as they are and with their messages
    #[arg(long)]
    adopt: bool,
    #[command(flatten)]
    flags: ChangeFlags,
}

#[derive(clap::Args)]
pub(crate) struct Decision {
    /// The request's id, as `tandem access list` shows it
    id: u64,
    #[command(flatten)]
    flags: ChangeFlags,
}

#[derive(clap::Args)]
pub(crate) struct Webhook {
    /// The URL to post each request to
    #[arg(long, required_unless_present = "remove", value_parser = non_empty())]
    url: Option<String>,
    /// A file with the secret that signs the calls in both directions [default: generate a secret, and
    /// print it]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Stop posting requests to a ticket system
    #[arg(long, conflicts_with_all = ["url", "secret_file"])]
    remove: bool,
    #[command(flatten)]
    flags: ChangeFlags,
}

fn binding(text: &str) -> Result<api::TopicBinding, &'static str> {
    let (queue, key) = text.split_once('=').ok_or("must be QUEUE=KEY")?;
    Ok(api::TopicBinding { queue: queue.to_owned(), routing_key: key.to_owned() })
}

pub(crate) async fn run(remote: &Remote, command: Access, out: Output) -> anyhow::Result<()> {
    let changed = match command {
        Access::Request(command) => return request(remote, command, out).await,
        Access::Approve { decision, dry_run: true } => return plan(remote, decision.id, out).await,
        Access::Approve { decision, .. } => return approve(remote, decision, out).await,
        Access::Webhook(command) => return webhook(remote, command, out).await,
        Access::List { pending } => {
            let current = |answer: &api::ListRequestsResponse| answer.quorum;
            let answer = remote.read(current, async |node| {
                node.access().list_requests(api::ListRequestsRequest { pending }).await
            });
            return apps::requests(&answer.await?, out);
        }
        Access::Reject(Decision { id, flags }) => {
            let request = api::RejectRequest { options: flags.options(), id };
            remote.call(async |node| node.access().reject(request.clone()).await).await?.outcome
        }
        Access::Withdraw(GrantArgs { app, topic, flags }) => {
            let request =
                api::WithdrawRequest { options: flags.options(), application: app, topic };
            remote.call(async |node| node.access().withdraw(request.clone()).await).await?.outcome
        }
    };
    outcome::print(&changed.unwrap_or_default(), out)
}

async fn request(remote: &Remote, command: Request, out: Output) -> anyhow::Result<()> {
    let Request {
        topic,
        queue,
        bind,
        producer,
        consumer,
        rate,
        pair,
        vhost,
        exchange_type,
        adopt,
        flags,
    } = command;
    let spec = api::Wish {
        topic,
        pair,
        vhost,
        exchange_type,
        queues: queue,
        bindings: bind,
        producers: producer,
        consumers: consumer,
        rate: rate.unwrap_or_default(),
        adopt,
    };
    let request = api::RequestAccessRequest { options: flags.options(), wish: Some(spec) };
    let id =
        remote.call(async |node| node.access().request_access(request.clone()).await).await?.id;
    out.print(json!({ "id": id }), format!("Request {id} waits for `tandem access approve {id}`."))
}

async fn plan(remote: &Remote, id: u64, out: Output) -> anyhow::Result<()> {
    let answer = remote
        .call(async |node| node.access().plan_approval(api::PlanApprovalRequest { id }).await)
        .await?;
    let api::PlanApprovalResponse { mut effects, placement, obstacle } = answer;
    let json = json!({ "id": id, "effects": effects, "placement": placement, "dry_run": true });
    effects.extend((!placement.is_empty()).then(|| format!("It would be {placement}.")));
    out.print(json, effects.join("\n") + "\nDry run: nothing was changed.")?;
    ensure!(obstacle.is_empty(), "the approval would be refused: {obstacle}");
    Ok(())
}

async fn approve(
    remote: &Remote,
    Decision { id, flags }: Decision,
    out: Output,
) -> anyhow::Result<()> {
    let request = api::ApproveRequest { options: flags.options(), id };
    let answer = remote.call(async |node| node.access().approve(request.clone()).await).await?;
    let api::ApproveResponse { topic, pairs, placement, waiting_for, total_rate, .. } = answer;
    let why =
        if placement.is_empty() { format!("on {}", pairs.join(", ")) } else { placement.clone() };
    out.print(
        json!({ "id": id, "topic": topic, "pairs": pairs, "placement": placement, "total_rate": total_rate, "usable": waiting_for.is_empty() }),
        format!("Approved request {id}: {topic} is {why}. It is promised {total_rate} messages a second in all."),
    )?;
    ensure!(
        waiting_for.is_empty(),
        "the topic cannot be used yet; Tandem continues in the background, and waits for {waiting_for}"
    );
    Ok(())
}

async fn webhook(
    remote: &Remote,
    Webhook { url, secret_file, flags, .. }: Webhook,
    out: Output,
) -> anyhow::Result<()> {
    let given = secret_file.map(|path| TextFile::read(&path)).transpose()?;
    let made = (given.is_none() && url.is_some()).then(|| {
        format!("whsec_{}", base64::prelude::BASE64_STANDARD.encode(rand::random::<[u8; 32]>()))
    });
    let secret = given.map(|file| file.text().trim().to_owned()).or(made.clone());
    let request = api::SetWebhookRequest {
        options: flags.options(),
        url: url.unwrap_or_default(),
        secret: secret.unwrap_or_default(),
    };
    let answer = remote.call(async |node| node.access().set_webhook(request.clone()).await).await?;
    match made {
        Some(secret) => out.print(json!({ "secret": secret }), &secret),
        None => outcome::print(&answer.outcome.unwrap_or_default(), out),
    }
}
