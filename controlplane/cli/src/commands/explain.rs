//! `tandem explain`.

use serde_json::json;
use tandem_proto::v1 as api;

use crate::output::Output;
use crate::render::{self, directions, events};
use crate::rpc::Remote;

#[derive(clap::Args)]
pub(crate) struct Explain {
    /// The route's name
    route: String,
    /// Explain only for clients in this site [default: every site]
    #[arg(long)]
    site: Option<String>,
}

pub(crate) async fn run(remote: &Remote, command: Explain, out: Output) -> anyhow::Result<()> {
    let request =
        api::ExplainRequest { route: command.route, site: command.site.unwrap_or_default() };
    let current = |answer: &api::ExplainResponse| {
        answer.explanations.iter().flat_map(|one| &one.directions).all(|one| one.quorum)
    };
    let answer =
        remote.read(current, async |node| node.admin().explain(request.clone()).await).await?;

    let (mut sites, mut text) = (Vec::new(), String::new());
    for api::Explanation { directions: found, facts } in &answer.explanations {
        let Some(found) = found else { continue };
        sites.push(
            json!({ "site": found.site, "directions": directions::json(found), "facts": facts }),
        );
        text += &format!("{}\n{}\n\n", directions::text(found), render::bullets(facts));
    }
    text += &events::table(&answer.events);
    out.print(
        json!({ "route": request.route, "sites": sites, "events": events::json(&answer.events) }),
        text,
    )
}
