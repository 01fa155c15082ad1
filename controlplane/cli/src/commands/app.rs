//! `tandem app` and `tandem usage`.

use std::time::Duration;

use tandem_proto::v1 as api;
use tandem_wire::Wire;

use crate::flags::{ChangeFlags, non_empty};
use crate::output::Output;
use crate::render::{apps, outcome};
use crate::rpc::Remote;

#[derive(clap::Subcommand)]
pub(crate) enum App {
    /// Create an application, which can then be given access to topics
    Create {
        /// The application's name
        name: String,
        /// The team or person responsible for the application [default: your token's name]
        #[arg(long)]
        owner: Option<String>,
        #[command(flatten)]
        flags: ChangeFlags,
    },
    /// List the applications, with their owners and topics
    List,
    /// Delete an application. Withdraw its access to all topics first
    Delete {
        /// The application's name
        name: String,
        #[command(flatten)]
        flags: ChangeFlags,
    },
}

pub(crate) async fn run(remote: &Remote, command: App, out: Output) -> anyhow::Result<()> {
    let changed = match command {
        App::Create { name, owner, flags } => {
            let request = api::CreateApplicationRequest {
                options: flags.options(),
                name,
                owner: owner.unwrap_or_default(),
            };
            remote
                .call(async |node| node.access().create_application(request.clone()).await)
                .await?
                .outcome
        }
        App::Delete { name, flags } => {
            let request = api::DeleteApplicationRequest { options: flags.options(), name };
            remote
                .call(async |node| node.access().delete_application(request.clone()).await)
                .await?
                .outcome
        }
        App::List => {
            let current = |answer: &api::ListApplicationsResponse| answer.quorum;
            let answer = remote.read(current, async |node| {
                node.access().list_applications(api::ListApplicationsRequest {}).await
            });
            return apps::applications(&answer.await?, out);
        }
    };
    outcome::print(&changed.unwrap_or_default(), out)
}

#[derive(clap::Args)]
pub(crate) struct Usage {
    /// Show only this application
    #[arg(long, value_parser = non_empty())]
    app: Option<String>,
    /// Show only this topic
    #[arg(long, value_parser = non_empty())]
    topic: Option<String>,
    /// Show only topics and applications with this text in their names, in any letter case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Show only access that has not been used for this long. Without a value, 30 days
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    unused: Option<Option<Duration>>,
}

pub(crate) async fn usage(
    remote: &Remote,
    Usage { app, topic, search, unused }: Usage,
    out: Output,
) -> anyhow::Result<()> {
    let request = api::GetUsageRequest {
        application: app.unwrap_or_default(),
        topic: topic.unwrap_or_default(),
        unused_for_ms: unused.flatten().to_wire(),
        only_unused: unused.is_some(),
        search: search.unwrap_or_default(),
    };
    let current = |answer: &api::GetUsageResponse| answer.quorum;
    apps::usage(
        &remote.read(current, async |node| node.access().get_usage(request.clone()).await).await?,
        out,
    )
}
