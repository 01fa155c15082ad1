//! `tandem app` and `tandem usage`.

use std::time::Duration;

use tandem_proto::v1 as api;
use tandem_wire::Wire;

use crate::args::Terms;
use crate::output::Output;
use crate::remote::Remote;
use crate::show::{apps, outcome};

#[derive(clap::Subcommand)]
pub(crate) enum App {
    /// Create an application
    Create {
        /// Its name
        name: String,
        /// The team or person to ask about it [default: your token's name]
        #[arg(long)]
        owner: Option<String>,
        #[command(flatten)]
        terms: Terms,
    },
    /// Show the applications, their owners and their topics
    List,
    /// Remove one that has no access
    Delete {
        /// Its name
        name: String,
        #[command(flatten)]
        terms: Terms,
    },
}

pub(crate) async fn run(remote: &Remote, command: App, out: Output) -> anyhow::Result<()> {
    let changed = match command {
        App::Create { name, owner, terms } => {
            let request = api::CreateApplicationRequest {
                options: terms.options(),
                name,
                owner: owner.unwrap_or_default(),
            };
            remote
                .call(async |node| node.access().create_application(request.clone()).await)
                .await?
                .outcome
        }
        App::Delete { name, terms } => {
            let request = api::DeleteApplicationRequest { options: terms.options(), name };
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
    /// Only this application's
    #[arg(long, value_parser = super::name())]
    app: Option<String>,
    /// Only this topic's
    #[arg(long, value_parser = super::name())]
    topic: Option<String>,
    /// Only the grants that have not been used for this long [default: 30days]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    unused: Option<Option<Duration>>,
}

pub(crate) async fn usage(
    remote: &Remote,
    Usage { app, topic, unused }: Usage,
    out: Output,
) -> anyhow::Result<()> {
    let request = api::GetUsageRequest {
        application: app.unwrap_or_default(),
        topic: topic.unwrap_or_default(),
        unused_for_ms: unused.flatten().to_wire(),
        only_unused: unused.is_some(),
    };
    let current = |answer: &api::GetUsageResponse| answer.quorum;
    apps::usage(
        &remote.read(current, async |node| node.access().get_usage(request.clone()).await).await?,
        out,
    )
}
