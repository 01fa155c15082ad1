//! `tandem key`.

use std::time::Duration;

use anyhow::ensure;
use serde_json::json;
use tandem_proto::v1 as api;
use tandem_wire::Wire;

use crate::args::Terms;
use crate::output::Output;
use crate::remote::Remote;
use crate::show::apps;

#[derive(clap::Subcommand)]
pub(crate) enum Key {
    /// Issue an application's key to a topic, and print it. The secret cannot be shown again
    Issue(Grant),
    /// Give a key a new secret, and print it
    Rotate {
        #[command(flatten)]
        grant: Grant,
        /// How long the old secret goes on working, up to 90 days
        #[arg(long, value_name = "TIME", default_value = "24h", value_parser = humantime::parse_duration)]
        overlap: Duration,
    },
    /// Revoke a key, on open connections too
    Revoke(Grant),
    /// Show the keys, and where a change is still pending
    List {
        /// Only this application's
        #[arg(long, value_parser = super::name())]
        app: Option<String>,
        /// Only this topic's
        #[arg(long, value_parser = super::name())]
        topic: Option<String>,
    },
}

#[derive(clap::Args)]
pub(crate) struct Grant {
    /// The application
    #[arg(long)]
    pub(super) app: String,
    /// The topic
    #[arg(long)]
    pub(super) topic: String,
    #[command(flatten)]
    pub(super) terms: Terms,
}

pub(crate) async fn run(remote: &Remote, command: Key, out: Output) -> anyhow::Result<()> {
    match command {
        Key::Issue(grant) => issue(remote, grant, None, out).await,
        Key::Rotate { grant, overlap } => issue(remote, grant, Some(overlap), out).await,
        Key::Revoke(Grant { app, topic, terms }) => {
            let request =
                api::RevokeKeyRequest { options: terms.options(), application: app, topic };
            let answer =
                remote.call(async |node| node.access().revoke_key(request.clone()).await).await?;
            let key = answer.key.unwrap_or_default();
            out.print(
                apps::key_json(&key),
                format!(
                    "The key of {} for {} is {}.",
                    key.application,
                    key.topic,
                    apps::key_state(&key)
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

async fn issue(
    remote: &Remote,
    Grant { app, topic, terms }: Grant,
    overlap: Option<Duration>,
    out: Output,
) -> anyhow::Result<()> {
    ensure!(
        terms.request_id.is_none(),
        "--request-id would let the secret be shown again, so give none"
    );
    let request = api::IssueKeyRequest {
        options: terms.options(),
        application: app,
        topic,
        overlap_ms: overlap.to_wire(),
    };
    let answer = remote.call(async |node| node.access().issue_key(request.clone()).await).await?;
    let api::IssueKeyResponse { topic_key, secret_key, vhost, pending_clusters, .. } = answer;
    if !pending_clusters.is_empty() {
        eprintln!("warning: it is still pending on {}", pending_clusters.join(", "));
    }
    out.print(
        json!({ "topic_key": topic_key, "secret_key": secret_key, "vhost": vhost, "pending_clusters": pending_clusters }),
        format!("Topic key (user name):  {topic_key}\nSecret key (password):  {secret_key}\nVhost:                  {vhost}"),
    )
}
