//! `tandem status`.

use tandem_proto::v1 as api;

use crate::output::Output;
use crate::render;
use crate::rpc::{Remote, list_edges};

pub(crate) async fn run(remote: &Remote, out: Output) -> anyhow::Result<()> {
    let status = remote.read(
        |status: &api::StatusResponse| status.quorum,
        async |node| node.admin().status(api::StatusRequest {}).await,
    );
    let all = api::ListEdgesRequest::default();
    let (status, edges) = tokio::try_join!(status, list_edges(remote, &all))?;
    let mut json = render::status::json(&status);
    json["edges"] = render::edges::json(&edges);
    let to_do = tandem_server::to_do::list(&status, &edges);
    json["to_do"] = render::to_do::json(&to_do);
    let text =
        [render::status::text(&status), render::edges::text(&edges), render::to_do::text(&to_do)];
    out.print(json, text.concat())
}
