//! `tandem key`: the keys with which applications log in.

use std::time::Duration;

use anyhow::ensure;
use serde_json::json;
use tandem_core::base::limits;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::apps;
use crate::rpc::{CallError, Remote, check_knows_expiry};

#[derive(clap::Subcommand)]
pub(crate) enum Key {
    /// Issue an application's key for a topic, and print it. The secret cannot be shown again
    Issue(IssueArgs),
    /// Give a key a new secret, and print it
    Rotate {
        #[command(flatten)]
        key: IssueArgs,
        /// How long the old secret keeps working, up to 90 days
        #[arg(long, value_name = "TIME", default_value = "24h", value_parser = humantime::parse_duration)]
        overlap: Duration,
    },
    /// Revoke a key, and close the connections that use it
    ///
    /// Each key of an application opens all its topics. To shut an application out, use --all.
    Revoke {
        /// The application's name
        #[arg(long)]
        app: String,
        /// The topic that the key was issued for
        #[arg(long, required_unless_present = "all")]
        topic: Option<String>,
        /// Revoke every key of the application
        #[arg(long, conflicts_with = "topic")]
        all: bool,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// Show how an application connects to a topic: the proxies, the exchange, the routing keys and the queues
    Guide {
        /// The application's name
        #[arg(long)]
        app: String,
        /// The topic's name
        #[arg(long)]
        topic: String,
        /// Print only this program or file. A producer's program publishes a real message. Each program reads the secret key from TANDEM_SECRET_KEY
        #[arg(long, value_parser = ["spring", "python", "sdk", "sdk-context"])]
        snippet: Option<String>,
    },
    /// List the keys, and the clusters and edges that a change has not reached yet
    List {
        /// Show only this application's keys
        #[arg(long, value_parser = non_empty())]
        app: Option<String>,
        /// Show only the keys for this topic
        #[arg(long, value_parser = non_empty())]
        topic: Option<String>,
    },
}

#[derive(clap::Args)]
pub(crate) struct GrantArgs {
    /// The application's name
    #[arg(long)]
    pub(super) app: String,
    /// The topic's name
    #[arg(long)]
    pub(super) topic: String,
    #[command(flatten)]
    pub(super) flags: ChangeFlags,
}

#[derive(clap::Args)]
pub(crate) struct IssueArgs {
    #[command(flatten)]
    grant: GrantArgs,
    /// How long this secret and later ones work, such as 90d, or never [default: as the key's last secret, or never]
    #[arg(long, value_name = "TIME", value_parser = parse_lifetime)]
    expires_in: Option<Duration>,
}

/// To the API, zero means never.
fn parse_lifetime(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        _ if text == "never" => Ok(Duration::ZERO),
        Ok(lifetime) if lifetime >= limits::LIFETIME_MIN => Ok(lifetime),
        _ => Err("must be a time of at least 1s, such as 90d, or never".to_owned()),
    }
}

pub(crate) async fn run(remote: &Remote, command: Key, out: Output) -> anyhow::Result<()> {
    match command {
        Key::Issue(key) => issue(remote, key, None, out).await,
        Key::Rotate { key, overlap } => issue(remote, key, Some(overlap), out).await,
        Key::Revoke { app, topic, all, flags } => {
            let request = api::RevokeKeyRequest {
                options: flags.options(),
                application: app,
                topic: topic.unwrap_or_default(),
                all,
            };
            let answer =
                remote.call(async |node| node.access().revoke_key(request.clone()).await).await?;
            apps::revoked(&request.application, &answer, out)
        }
        Key::Guide { app, topic, snippet } => {
            let answer = describe(remote, app, topic).await?;
            let (json, text) = apps::guide(&answer);
            let snippet = answer.snippets.into_iter().find(|it| Some(&it.kind) == snippet.as_ref());
            out.print(
                json,
                snippet.map_or(
                    format!("Topic key (user name):  {}\n{text}", answer.topic_key),
                    |it| it.text,
                ),
            )
        }
        Key::List { app, topic } => {
            let request = api::ListKeysRequest {
                application: app.unwrap_or_default(),
                topic: topic.unwrap_or_default(),
            };
            let current = |answer: &api::ListKeysResponse| answer.quorum;
            apps::keys(
                &remote
                    .read(current, async |node| node.access().list_keys(request.clone()).await)
                    .await?,
                out,
            )
        }
    }
}

async fn describe(
    remote: &Remote,
    application: String,
    topic: String,
) -> Result<api::DescribeAccessResponse, CallError> {
    let request = api::DescribeAccessRequest { application, topic };
    remote.call(async |node| node.access().describe_access(request.clone()).await).await
}

async fn issue(
    remote: &Remote,
    IssueArgs { grant: GrantArgs { app, topic, flags }, expires_in }: IssueArgs,
    overlap: Option<Duration>,
    out: Output,
) -> anyhow::Result<()> {
    ensure!(
        flags.request_id.is_none(),
        "--request-id cannot be used here, because repeating the request would show the secret again"
    );
    let request = api::IssueKeyRequest {
        options: flags.options(),
        application: app,
        topic,
        overlap_ms: overlap.to_wire(),
        lifetime_ms: expires_in.to_wire(),
    };
    if expires_in.is_some() {
        check_knows_expiry(remote).await?;
    }
    let answer = remote.call(async |node| node.access().issue_key(request.clone()).await).await?;
    let api::IssueKeyResponse { topic_key, secret_key, vhost, pending_clusters, .. } = answer;
    if !pending_clusters.is_empty() {
        eprintln!("warning: the key is still pending on {}", pending_clusters.join(", "));
    }
    // The secret must be shown even if this fails.
    let guide =
        describe(remote, request.application, request.topic).await.map(|it| apps::guide(&it).1);
    let guide = guide
        .map(|it| format!("\n{it}\n\n`tandem key guide --snippet` prints a program that connects."))
        .unwrap_or_default();
    out.print(
        json!({ "topic_key": topic_key, "secret_key": secret_key, "vhost": vhost, "pending_clusters": pending_clusters }),
        format!("Topic key (user name):  {topic_key}\nSecret key (password):  {secret_key}\nVhost:                  {vhost}{guide}"),
    )
}
