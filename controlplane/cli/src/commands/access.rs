//! `tandem access`.

use std::path::PathBuf;

use anyhow::ensure;
use base64::Engine;
use serde_json::json;
use tandem_proto::v1 as api;
use tandem_textfile::TextFile;

use super::key::Grant;
use crate::args::Terms;
use crate::output::Output;
use crate::remote::Remote;
use crate::show::{apps, outcome};

#[derive(clap::Subcommand)]
pub(crate) enum Access {
    /// Ask for a new topic, or for more access to one
    Request(Request),
    /// Show the requests, and what came of them
    List {
        /// Only those that wait
        #[arg(long)]
        pending: bool,
    },
    /// Grant a request. It returns when the topic can be used
    Approve(Decision),
    /// Refuse a request. It needs a --reason
    Reject(Decision),
    /// Take an application's access to a topic away, and revoke that key
    Withdraw(Grant),
    /// Send requests to a ticket system, and let it decide them
    Webhook(Webhook),
}

#[derive(clap::Args)]
pub(crate) struct Request {
    /// The topic, and so the name of its exchange
    #[arg(long)]
    topic: String,
    /// A queue of it, which the consumers may read. Give it once for each [default: all that it has]
    #[arg(long)]
    queue: Vec<String>,
    /// A binding. A new queue that has none is bound by its own name
    #[arg(long, value_name = "QUEUE=KEY", value_parser = binding)]
    bind: Vec<api::TopicBinding>,
    /// An application that may publish. Give it once for each
    #[arg(long, value_name = "APP")]
    producer: Vec<String>,
    /// One that may consume
    #[arg(long, value_name = "APP")]
    consumer: Vec<String>,
    /// The messages a second that the producers expect to send, together
    #[arg(long, value_name = "N")]
    rate: Option<u64>,
    /// The pair [default: Tandem chooses]
    #[arg(long)]
    pair: Option<String>,
    /// The vhost [default: /]
    #[arg(long)]
    vhost: Option<String>,
    /// The exchange's type: topic, direct or fanout [default: topic]
    #[arg(long = "type", value_name = "TYPE")]
    exchange_type: Option<String>,
    /// The exchange and the queues exist: take them as they are, with their messages
    #[arg(long)]
    adopt: bool,
    #[command(flatten)]
    terms: Terms,
}

#[derive(clap::Args)]
pub(crate) struct Decision {
    /// The request's id
    id: u64,
    #[command(flatten)]
    terms: Terms,
}

#[derive(clap::Args)]
pub(crate) struct Webhook {
    /// Where each request is posted
    #[arg(long, required_unless_present = "remove", value_parser = super::name())]
    url: Option<String>,
    /// The file with the secret that signs both ways [default: one is made, and printed]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Use no ticket system
    #[arg(long, conflicts_with_all = ["url", "secret_file"])]
    remove: bool,
    #[command(flatten)]
    terms: Terms,
}

fn binding(text: &str) -> Result<api::TopicBinding, &'static str> {
    let (queue, key) = text.split_once('=').ok_or("must be QUEUE=KEY")?;
    Ok(api::TopicBinding { queue: queue.to_owned(), routing_key: key.to_owned() })
}

pub(crate) async fn run(remote: &Remote, command: Access, out: Output) -> anyhow::Result<()> {
    let changed = match command {
        Access::Request(command) => return request(remote, command, out).await,
        Access::Approve(command) => return approve(remote, command, out).await,
        Access::Webhook(command) => return webhook(remote, command, out).await,
        Access::List { pending } => {
            let current = |answer: &api::ListRequestsResponse| answer.quorum;
            let answer = remote.read(current, async |node| {
                node.access().list_requests(api::ListRequestsRequest { pending }).await
            });
            return apps::requests(&answer.await?, out);
        }
        Access::Reject(Decision { id, terms }) => {
            let request = api::RejectRequest { options: terms.options(), id };
            remote.call(async |node| node.access().reject(request.clone()).await).await?.outcome
        }
        Access::Withdraw(Grant { app, topic, terms }) => {
            let request =
                api::WithdrawRequest { options: terms.options(), application: app, topic };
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
        terms,
    } = command;
    let wish = api::Wish {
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
    let request = api::RequestAccessRequest { options: terms.options(), wish: Some(wish) };
    let id =
        remote.call(async |node| node.access().request_access(request.clone()).await).await?.id;
    out.print(json!({ "id": id }), format!("Request {id} waits for `tandem access approve {id}`."))
}

async fn approve(
    remote: &Remote,
    Decision { id, terms }: Decision,
    out: Output,
) -> anyhow::Result<()> {
    let request = api::ApproveRequest { options: terms.options(), id };
    let answer = remote.call(async |node| node.access().approve(request.clone()).await).await?;
    let api::ApproveResponse { topic, pairs, placement, waiting_for, .. } = answer;
    let why =
        if placement.is_empty() { format!("on {}", pairs.join(", ")) } else { placement.clone() };
    out.print(
        json!({ "id": id, "topic": topic, "pairs": pairs, "placement": placement, "usable": waiting_for.is_empty() }),
        format!("Approved request {id}: {topic} is {why}."),
    )?;
    ensure!(
        waiting_for.is_empty(),
        "it cannot be used yet; Tandem goes on, and waits for {waiting_for}"
    );
    Ok(())
}

async fn webhook(
    remote: &Remote,
    Webhook { url, secret_file, terms, .. }: Webhook,
    out: Output,
) -> anyhow::Result<()> {
    let given = secret_file.map(|path| TextFile::read(&path)).transpose()?;
    let made = (given.is_none() && url.is_some()).then(|| {
        format!("whsec_{}", base64::prelude::BASE64_STANDARD.encode(rand::random::<[u8; 32]>()))
    });
    let secret = given.map(|file| file.text().trim().to_owned()).or(made.clone());
    let request = api::SetWebhookRequest {
        options: terms.options(),
        url: url.unwrap_or_default(),
        secret: secret.unwrap_or_default(),
    };
    let answer = remote.call(async |node| node.access().set_webhook(request.clone()).await).await?;
    match made {
        Some(secret) => out.print(json!({ "secret": secret }), &secret),
        None => outcome::print(&answer.outcome.unwrap_or_default(), out),
    }
}
